//! What a queue's owner remembers of the consumers that use it. Only the resets are logged.

mod matches;
mod pulls;
mod receives;
mod resets;
mod resizes;
mod starts;
mod unread;

pub use matches::{PausedMatch, PausedMatches};
pub use pulls::LastPulls;
pub use receives::Receives;
pub use resets::Resets;
pub use resizes::ResizeWatch;
pub use starts::{StartHints, StartLimit};

use std::time::Instant;

use rustc_hash::FxHashMap;

use crate::log::{QueueKey, TopicId};
use crate::metrics::{Flow, Measure};
use crate::model::{Name, QueueOffset};
use crate::state::queues::Queue;
use crate::state::{Catalog, Queues};

/// One shard's tables about consumers, each of them bounded. Pulls and offset requests fill them, and the shard has them
/// forget what is stale once a second.
pub struct Tracker {
    pub pulls: LastPulls,
    pub receives: Receives,
    pub starts: StartHints,
    pub resets: Resets,
    pub resizes: ResizeWatch,
    pub matches: PausedMatches,
    /// The messages and bytes that were stored in each topic, or pulled by a group, since the coordinator was last told.
    traffic: FxHashMap<(TopicId, Option<Name>), [u64; 2]>,
    /// The other counts since then.
    counts: FxHashMap<Flow, u64>,
    /// The messages that have expired since then before a group had read them, by group and topic.
    pub expired_unread: FxHashMap<(Name, TopicId), u64>,
    /// How many commits have been refused because the table of offsets was full, and when that was last logged.
    pub dropped_commits: u64,
    pub full_table_logged: Option<Instant>,
}

impl Tracker {
    pub fn new(entries_max: usize, queues: &Queues, now: Instant) -> Tracker {
        Tracker {
            pulls: LastPulls::new(entries_max),
            receives: Receives::new(entries_max / 8),
            starts: StartHints::new(entries_max),
            resets: Resets::recover(queues, now),
            resizes: ResizeWatch::default(),
            matches: PausedMatches::default(),
            traffic: FxHashMap::default(),
            counts: FxHashMap::default(),
            expired_unread: FxHashMap::default(),
            dropped_commits: 0,
            full_table_logged: None,
        }
    }

    pub fn count_stored(&mut self, topic: TopicId, messages: usize, bytes: usize) {
        self.count_traffic(topic, None, messages, bytes);
    }

    pub fn count_pulled(&mut self, topic: TopicId, group: &Name, messages: usize, bytes: usize) {
        self.count_traffic(topic, Some(group), messages, bytes);
    }

    /// Call when a queue's min offset has risen from `before`.
    pub fn count_expired(&mut self, key: QueueKey, queue: &Queue, before: QueueOffset, catalog: &Catalog) {
        for (group, messages) in unread::unread_by_group(key, queue, before..queue.min_offset(), catalog) {
            *self.expired_unread.entry((group, key.topic)).or_default() += messages;
        }
    }

    pub fn count_one(&mut self, flow: Flow) {
        *self.counts.entry(flow).or_default() += 1;
    }

    fn count_traffic(&mut self, topic: TopicId, group: Option<&Name>, messages: usize, bytes: usize) {
        if messages > 0 {
            let counts = self.traffic.entry((topic, group.cloned())).or_default();
            *counts = [counts[0] + messages as u64, counts[1] + bytes as u64];
        }
    }

    /// Forgets what is stale, and returns the counts of the last second.
    pub fn handle_second(&mut self, catalog: &Catalog, now: Instant) -> Vec<(Flow, u64)> {
        self.pulls.expire(now);
        self.receives.expire(now);
        self.starts.expire(now);
        self.resets.expire(now);
        self.resizes.expire(catalog, now);
        self.matches.expire(now);
        let mut flows: Vec<_> = self.counts.drain().collect();
        for ((topic, group), counts) in self.traffic.drain() {
            let measures = if group.is_none() {
                [Measure::Stored, Measure::StoredBytes]
            } else {
                [Measure::Pulled, Measure::PulledBytes]
            };
            flows.extend(measures.map(|measure| (measure, topic, group.clone())).into_iter().zip(counts));
        }
        flows
    }
}
