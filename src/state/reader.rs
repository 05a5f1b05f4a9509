//! The names of readers. A *reader* is whoever is owed each message of a topic once: a clustering group as a whole, or
//! one member of a broadcast group. Consumer offsets and origins are kept for each reader.
//!
//! A clustering group's name as a reader is its own, and a broadcast member's is `group@client-id`. No group's name has
//! an `@`, so both kinds can share one table.

use crate::model::Name;

const SEPARATOR: char = '@';

pub fn of_member(group: &str, client_id: &str) -> Name {
    format!("{group}{SEPARATOR}{client_id}").into()
}

pub fn group(reader: &str) -> &str {
    reader.split_once(SEPARATOR).map_or(reader, |(group, _)| group)
}

/// `None` if the reader is a whole group.
pub fn client_id(reader: &str) -> Option<&str> {
    reader.split_once(SEPARATOR).map(|(_, client_id)| client_id)
}

pub fn is_member(reader: &str) -> bool {
    reader.contains(SEPARATOR)
}
