//! One shard's part in a fan-out: the records for the queues that it owns.

use std::ops::Range;

use super::offsets::OffsetContext;
use crate::engine::mailbox::{Fanout, Mailbox};
use crate::log::QueueKey;
use crate::model::Name;
use crate::state::{StartRule, reader};

/// Stages this shard's records. Apart from the tombstones, none is for a topic that is being deleted.
pub fn stage(fanout: &Fanout, cx: &mut OffsetContext, mailbox: &Mailbox) {
    let catalog = cx.catalog;
    let is_live = |topic| catalog.topic_by_id(topic).is_some();
    let is_ours = |key: &QueueKey| mailbox.owner(*key) == mailbox.shard && is_live(key.topic);
    let ours = |topic, queues: &Range<u32>| {
        queues.clone().map(move |queue| QueueKey { topic, queue }).filter(is_ours)
    };
    match fanout {
        Fanout::Tombstones(topic) => {
            cx.tracker.resets.forget(|key, _| key.topic == *topic);
            // A lease record that is still on its way would bring its queue into being after the tombstones.
            for key in cx.leases.queues_of(*topic) {
                cx.queues.get_mut(key);
            }
            cx.queues.log_tombstones(*topic, cx.appender.staged());
        }
        Fanout::MinOffsets(offsets) => cx.queues.log_min_offsets(offsets, cx.appender.staged(), is_live),
        Fanout::LocalOffsets(offsets) => cx.queues.log_local_offsets(offsets, cx.appender.staged(), is_live),
        Fanout::Open { topic, queues, groups } => {
            ours(*topic, queues).for_each(|key| open(key, groups, cx));
            cx.queues.log_offsets(cx.appender.staged());
        }
        Fanout::Close { topic, queues } => {
            ours(*topic, queues).for_each(|key| cx.queues.log_close(key, cx.appender.staged()));
        }
        Fanout::Retire { topic, queues, readers } => {
            ours(*topic, queues).for_each(|key| retire(key, readers, cx));
            cx.queues.log_offsets(cx.appender.staged());
        }
        Fanout::Reset(readers, all) => {
            let own: Vec<_> = all.iter().copied().filter(|(key, _)| is_ours(key)).collect();
            readers.iter().for_each(|reader| cx.reset(reader, &own));
        }
        Fanout::ForgetGroup(group) => forget(|name| *reader::group(name) == **group, cx),
        Fanout::ForgetMembers(names) => forget(|name| names.contains(name), cx),
    }
}

/// Starts each group that has no offset at the queue's first message. On a queue that comes back with old messages, a
/// group with an origin is left to that instead.
fn open(key: QueueKey, groups: &[Name], cx: &mut OffsetContext) {
    let topic = &cx.catalog.topic_by_id(key.topic).expect("the topic is live").name;
    for group in groups {
        let queue = cx.queues.get(key);
        let has_rule = || StartRule::of(&cx.consumers.tentative, topic, group, Default::default()).is_some();
        if queue.offset(group).is_none() && (queue.min_offset() == queue.max_offset() || !has_rule()) {
            cx.queues.commit_offset(key, group, queue.min_offset());
        }
    }
}

/// Moves every group's offset to the queue's end, and those of the `given_up` readers too.
fn retire(key: QueueKey, given_up: &[Name], cx: &mut OffsetContext) {
    let queue = cx.queues.get(key);
    let end = queue.max_offset();
    let groups = queue.offsets().map(|(name, _)| name).filter(|name| !reader::is_member(name));
    let mut names: Vec<_> = groups.cloned().collect();
    if queue.min_offset() < end {
        names.extend_from_slice(given_up);
    }
    for name in names {
        let has_offset = cx.queues.get(key).offset(&name).is_some();
        if has_offset || cx.shared.check_offset_room(cx.queues, 1).is_ok() {
            cx.tracker.resets.end(key, &name);
            cx.queues.commit_offset(key, &name, end);
        }
    }
}

/// Deletes the offsets of the readers that `is_meant` picks.
fn forget(is_meant: impl Fn(&str) -> bool, cx: &mut OffsetContext) {
    cx.tracker.resets.forget(|_, name| is_meant(name));
    let is_live = |topic| cx.catalog.topic_by_id(topic).is_some();
    cx.queues.log_forgetting(is_meant, cx.appender.staged(), is_live);
}
