//! A change that takes a record from the owner of each queue, before the catalog's own.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use super::offsets::Offsets;
use super::post::Post;
use super::reads::Wait;
use crate::log::{QueueKey, TopicId};
use crate::state::Name;

#[derive(Clone)]
pub enum Sweep {
    /// The topic is being deleted.
    Seal(TopicId),
    Floors(Arc<[(QueueKey, u64)]>),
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
    /// An operator sets these offsets of a group.
    Reset(Name, Arc<[(QueueKey, u64)]>),
    /// All of a group's offsets go.
    Forget(Name),
}

impl Sweep {
    /// Stages this shard's records. Apart from the seals, none is for a topic that is being deleted.
    pub fn log(&self, offsets: &mut Offsets<'_>, post: &Post, now: Instant) {
        let Offsets { catalog, queues: own, journal, activity, reads, .. } = offsets;
        let (out, is_served) = (journal.stage(), |topic| catalog.topic_by_id(topic).is_some());
        let is_ours = |key: &QueueKey| post.owner(*key) == post.shard && is_served(key.topic);
        let ours = |topic, queues: &Range<u32>| {
            queues.clone().map(move |queue| QueueKey { topic, queue }).filter(is_ours)
        };
        match self {
            Sweep::Seal(topic) => own.log_seals(*topic, out),
            Sweep::Floors(floors) => own.log_floors(floors, out, is_served),
            Sweep::Open { topic, queues, groups } => {
                for key in ours(*topic, queues) {
                    groups.iter().for_each(|group| own.commit_offset(key, group, own.get(key).end()));
                }
                own.log_offsets(out);
            }
            Sweep::Close { topic, queues } => ours(*topic, queues).for_each(|key| own.log_close(key, out)),
            Sweep::Reset(group, offsets) => {
                for &(key, offset) in offsets.iter().filter(|(key, _)| is_ours(key)) {
                    own.commit_offset(key, group, offset);
                    own.restate_offset(key, group);
                    activity.handle_reset(key, group, offset, now);
                    [Wait::Message(key), Wait::Cut(key.topic)].into_iter().for_each(|wait| reads.stir(wait));
                }
                own.log_offsets(out);
            }
            Sweep::Forget(group) => own.log_forgetting(group, out, is_served),
        }
    }
}
