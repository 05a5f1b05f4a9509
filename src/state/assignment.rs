//! The list of client ids from which a member of a group works out its own queues.
//!
//! A stock client sorts the list, finds its own id in it, and takes that share of every topic that it reads. Given one
//! list for all, some queues would have two readers and some none. So each member gets a list of its own:
//!
//! - It has only the members that read the same topics. Otherwise a queue could fall to a member that does not read
//!   its topic.
//! - Connections that share a client id each have an entry, and each finds the id at its own place.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use super::members::Member;

/// *Twins* are connections that have the same client id. The older twin may be a dead connection of the same client, so
/// it keeps its entry only if it asks for the list within this time, as a live client does when it is notified.
pub const TWIN_ANSWERS_WITHIN: Duration = Duration::from_secs(10);

/// The list of client ids to give to `asker`.
///
/// `asker` is `None` if the request did not come on a member's connection, and `host` gives a member's address.
pub fn client_ids<'a, P: 'a>(
    members: impl Iterator<Item = &'a Member<P>>,
    asker: Option<&Member<P>>,
    host: impl Fn(&P) -> IpAddr,
    now: Instant,
) -> Vec<String> {
    let mut by_id = BTreeMap::<&str, Vec<&Member<P>>>::new();
    for member in members.filter(|member| asker.is_none_or(|asker| asker.reads_same_topics(member))) {
        by_id.entry(&member.client_id).or_default().push(member);
    }
    let mut entries = Vec::new();
    for (id, mut twins) in by_id {
        // A client may ask any broker of its topic, so the order must be one that they all see.
        twins.sort_by_key(|twin| (host(&twin.session), twin.joined));
        let last_joined = twins.iter().map(|twin| twin.joined).max().expect("an id has a member");
        let is_alive = |twin: &&Member<P>| {
            twin.joined == last_joined
                || now < last_joined + TWIN_ANSWERS_WITHIN
                || twin.asked_for_members.is_some_and(|at| at >= last_joined)
        };
        for (number, twin) in twins.into_iter().filter(is_alive).enumerate() {
            let name = if number == 0 { id.to_owned() } else { format!("{id}#twin{number}") };
            entries.push((name, asker.is_some_and(|asker| std::ptr::eq(asker, twin))));
        }
    }
    entries.sort_unstable();
    let own_place = entries.iter().position(|(_, is_asker)| *is_asker);
    let mut ids: Vec<_> = entries.into_iter().map(|(name, _)| name).collect();
    if let (Some(asker), Some(own_place)) = (asker, own_place) {
        // The client sorts the list again, so whatever stands before its place must sort before its id.
        for id in ids[..own_place].iter_mut().filter(|id| id.as_str() >= &*asker.client_id) {
            id.insert(0, ' ');
        }
        ids[own_place] = asker.client_id.to_string();
    }
    ids
}
