//! Works out who had not read the messages that have just expired.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::log::QueueKey;
use crate::model::{Name, QueueOffset};
use crate::state::queues::Queue;
use crate::state::{Catalog, reader};

/// How many of the `expired` offsets each group had not reached. For a broadcast group, its slowest member counts.
pub fn unread_by_group(
    key: QueueKey,
    queue: &Queue,
    expired: Range<QueueOffset>,
    catalog: &Catalog,
) -> BTreeMap<Name, u64> {
    let mut unread = BTreeMap::new();
    let Some(topic) = catalog.topic_by_id(key.topic) else { return unread };
    // A group that has never committed on this queue counts as being at its start, as it does for its lag.
    let readers = catalog.origins_on(&topic.name, &Name::default()).map(|(name, _)| name);
    let without_offset = readers.filter(|name| !reader::is_member(name) && queue.offset(name).is_none());
    for (name, offset) in queue.offsets().chain(without_offset.map(|name| (name, expired.start))) {
        let messages = expired.end.count_from(offset.max(expired.start));
        if messages > 0 {
            let most = unread.entry(reader::group(name).into()).or_default();
            *most = messages.max(*most);
        }
    }
    unread
}
