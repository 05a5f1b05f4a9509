//! A change that takes a record from the owner of each queue, before the catalog's own.

use std::ops::Range;
use std::sync::Arc;

use super::post::Post;
use crate::log::{QueueKey, TopicId};
use crate::state::{Catalog, Name, Queues};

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
}

impl Sweep {
    /// Appends this shard's records. Apart from the seals, none is for a topic that is being deleted.
    pub fn log(&self, own: &mut Queues, catalog: &Catalog, post: &Post, out: &mut Vec<u8>) {
        let is_served = |topic| catalog.topic_by_id(topic).is_some();
        let ours = |topic, queues: &Range<u32>| {
            let keys = queues.clone().map(move |queue| QueueKey { topic, queue });
            keys.filter(|key| post.owner(*key) == post.shard && is_served(key.topic))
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
        }
    }
}
