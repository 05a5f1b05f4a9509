//! A change that takes a record from the owner of each queue, before the catalog's own.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use super::mailbox::Mailbox;
use super::offsets::Offsets;
use crate::log::{QueueKey, TopicId};
use crate::model::{Name, QueueOffset};
use crate::state::reader;
use crate::state::start::StartRule;

#[derive(Clone)]
pub enum Fanout {
    /// The topic is being deleted.
    Tombstone(TopicId),
    MinOffsets(Arc<[(QueueKey, QueueOffset)]>),
    /// These queues are about to enter the route.
    Open {
        topic: TopicId,
        queues: Range<u32>,
        groups: Arc<[Name]>,
    },
    /// These queues get no more messages.
    Close {
        topic: TopicId,
        queues: Range<u32>,
    },
    /// These queues are about to leave the route. See [`crate::state::resize::Step::Retire`].
    Retire {
        topic: TopicId,
        queues: Range<u32>,
        readers: Arc<[Name]>,
    },
    /// An operator sets these offsets, for each of the readers.
    Reset(Arc<[Name]>, Arc<[(QueueKey, QueueOffset)]>),
    /// All of a group's offsets go, with those of its broadcast members.
    Forget(Name),
    ForgetMembers(Arc<BTreeSet<Name>>),
}

impl Fanout {
    /// Stages this shard's records. Apart from the tombstones, none is for a topic that is being deleted.
    pub fn log(&self, offsets: &mut Offsets<'_>, mailbox: &Mailbox, now: Instant) {
        let catalog = offsets.catalog;
        let is_served = |topic| catalog.topic_by_id(topic).is_some();
        let is_ours = |key: &QueueKey| mailbox.owner(*key) == mailbox.shard && is_served(key.topic);
        let ours = |topic, queues: &Range<u32>| {
            queues.clone().map(move |queue| QueueKey { topic, queue }).filter(is_ours)
        };
        match self {
            Fanout::Tombstone(topic) => {
                offsets.activity.resets.forget(|key, _| key.topic == *topic);
                offsets.queues.log_tombstones(*topic, offsets.appender.stage());
            }
            Fanout::MinOffsets(min_offsets) => {
                offsets.queues.log_min_offsets(min_offsets, offsets.appender.stage(), is_served)
            }
            Fanout::Open { topic, queues, groups } => {
                ours(*topic, queues).for_each(|key| open(key, groups, offsets));
                offsets.queues.log_offsets(offsets.appender.stage());
            }
            Fanout::Close { topic, queues } => {
                ours(*topic, queues).for_each(|key| offsets.queues.log_close(key, offsets.appender.stage()));
            }
            Fanout::Retire { topic, queues, readers } => {
                ours(*topic, queues).for_each(|key| retire(key, readers, offsets));
                offsets.queues.log_offsets(offsets.appender.stage());
            }
            Fanout::Reset(readers, all) => {
                let own: Vec<_> = all.iter().copied().filter(|(key, _)| is_ours(key)).collect();
                readers.iter().for_each(|reader| offsets.reset(reader, &own, now));
            }
            Fanout::Forget(group) => forget(|name| *reader::group(name) == **group, offsets),
            Fanout::ForgetMembers(names) => forget(|name| names.contains(name), offsets),
        }
    }
}

/// Starts each group that has no offset at the queue's first message. On a queue that comes back with old messages, a
/// group with an origin is left to that instead.
fn open(key: QueueKey, groups: &[Name], offsets: &mut Offsets<'_>) {
    let topic = &offsets.catalog.topic_by_id(key.topic).expect("the topic is served").name;
    for group in groups {
        let queue = offsets.queues.get(key);
        let has_rule =
            || StartRule::of(&offsets.consumers.catalog, topic, group, Default::default()).is_some();
        if queue.offset(group).is_none() && (queue.min_offset() == queue.max_offset() || !has_rule()) {
            offsets.queues.commit_offset(key, group, queue.min_offset());
        }
    }
}

/// Moves every group's offset to the queue's end, and those of the `given_up` readers too.
fn retire(key: QueueKey, given_up: &[Name], offsets: &mut Offsets<'_>) {
    let queue = offsets.queues.get(key);
    let groups = queue.offsets().map(|(name, _)| name).filter(|name| !reader::is_member(name));
    let (max_offset, is_empty) = (queue.max_offset(), queue.min_offset() == queue.max_offset());
    let names: Vec<_> = groups.chain(given_up.iter().filter(|_| !is_empty)).cloned().collect();
    for name in names {
        let new = usize::from(offsets.queues.get(key).offset(&name).is_none());
        if offsets.shared.check_offset_room(offsets.queues, new).is_ok() {
            offsets.activity.resets.end(key, &name);
            offsets.queues.commit_offset(key, &name, max_offset);
        }
    }
}

fn forget(is_meant: impl Fn(&str) -> bool, offsets: &mut Offsets<'_>) {
    offsets.activity.resets.forget(|_, name| is_meant(name));
    let is_served = |topic| offsets.catalog.topic_by_id(topic).is_some();
    offsets.queues.log_forgetting(is_meant, offsets.appender.stage(), is_served);
}
