//! Puts a topic's resize and its groups into words.

use super::count;
use crate::model::{Blocker, Phase, Reason, TopicStatus};

pub fn phase(status: &TopicStatus) -> String {
    let (read, target) = (status.read_queues, status.target_read_queues);
    match status.phase {
        Phase::Steady => "steady".into(),
        Phase::Opening => format!("opening, from {read} to {target} queues"),
        Phase::AwaitingReaders => {
            let (active, target) = (status.active_queues, status.target_active_queues);
            format!("awaiting readers, before writes go from {active} to {target} queues")
        }
        Phase::Draining => format!("draining, before reads go from {read} to {target} queues"),
    }
}

pub fn blocker(blocker: &Blocker) -> String {
    let who = who(blocker);
    let messages = count(blocker.messages, "message");
    match blocker.reason {
        Reason::NotPulling => format!("{who} has not pulled every new queue"),
        Reason::Behind => format!("{who} has {messages} to go"),
        Reason::Offline => format!("{who} is offline, with {messages} to go"),
        Reason::Silent => format!("{who} has not said how far it is, and has up to {messages} to go"),
        Reason::Vanished if blocker.messages == 0 => format!("{who} is gone, and may be back"),
        Reason::Vanished => format!("{who} is gone, and may be back for up to {messages}"),
        Reason::NoGroup => format!("no group reads this topic, and the retiring queues hold {messages}"),
        Reason::NoMemory => "the groups' offsets on the new queues would not fit: raise --memory".into(),
    }
}

/// Names the group or member that holds up a resize. A client can choose any id, so the id is quoted and escaped.
pub fn who(blocker: &Blocker) -> String {
    match (&blocker.group, &blocker.member) {
        (Some(group), Some(member)) => format!("member {member:?} of broadcast group {group}"),
        (Some(group), None) if blocker.reason == Reason::Vanished => {
            format!("any earlier member of broadcast group {group}")
        }
        (Some(group), None) => format!("group {group}"),
        (None, _) => "any later group".into(),
    }
}

pub fn group_kind(is_broadcast: bool, is_orderly: bool) -> &'static str {
    match (is_broadcast, is_orderly) {
        (true, _) => "broadcast",
        (_, true) => "orderly",
        _ => "concurrent",
    }
}
