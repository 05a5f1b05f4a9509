//! What a queue's owner notes of the groups that pull it, and of its traffic. Only the resets are logged.

use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::beginnings::Beginnings;
use super::resets::Resets;
use crate::log::{QueueKey, TopicId};
use crate::metrics::meters::Flow;
use crate::model::{Name, QueueOffset};
use crate::state::members::ConnectionId;

/// Longer than any pull is held.
const PULL_LASTS: Duration = Duration::from_secs(30);
const PAUSE_MAX: Duration = Duration::from_secs(6 * 3600);

#[derive(Clone, Copy, Debug)]
pub struct LastPull {
    pub member: ConnectionId,
    /// When it is forgotten.
    until: Instant,
    /// Where its answer told it to go on.
    pub next: QueueOffset,
}

pub struct Activity {
    pulls: FxHashMap<(QueueKey, Name), LastPull>,
    pulls_max: usize,
    /// Since the coordinator was last told.
    counts: FxHashMap<Flow, u64>,
    pub resets: Resets,
    pub beginnings: Beginnings,
    /// How many commits have been refused because the table of offsets was full, and when that was last logged.
    pub dropped_commits: u64,
    pub full_table_logged: Option<Instant>,
}

impl Activity {
    pub fn new(pulls_max: usize, resets: Resets) -> Activity {
        let (pulls, counts, beginnings) =
            (FxHashMap::default(), FxHashMap::default(), Beginnings::new(pulls_max));
        Activity { pulls, pulls_max, counts, resets, beginnings, dropped_commits: 0, full_table_logged: None }
    }

    pub fn handle_pull(
        &mut self,
        key: QueueKey,
        reader: &Name,
        member: ConnectionId,
        offset: QueueOffset,
        now: Instant,
    ) {
        let key = (key, reader.clone());
        if self.pulls.len() < self.pulls_max || self.pulls.contains_key(&key) {
            self.pulls.insert(key, LastPull { member, until: now + PULL_LASTS, next: offset });
        }
    }

    pub fn forget_pull(&mut self, key: QueueKey, reader: &Name) {
        self.pulls.remove(&(key, reader.clone()));
    }

    /// For a reader whose application may pause a queue for long, and then seek in it.
    pub fn remember_through_pauses(&mut self, key: QueueKey, reader: &Name, now: Instant) {
        if let Some(pull) = self.pulls.get_mut(&(key, reader.clone())) {
            pull.until = now + PAUSE_MAX;
        }
    }

    /// Notes where a reader goes on, and returns the member that has the queue.
    pub fn handle_moved(&mut self, key: QueueKey, reader: &Name, next: QueueOffset) -> Option<ConnectionId> {
        let pull = self.pulls.get_mut(&(key, reader.clone()))?;
        pull.next = next;
        Some(pull.member)
    }

    pub fn handle_served(&mut self, key: QueueKey, group: &Name, next: QueueOffset, messages: usize) {
        self.handle_moved(key, group, next);
        *self.counts.entry((key.topic, Some(group.clone()))).or_default() += messages as u64;
    }

    pub fn handle_stored(&mut self, (topic, messages): (TopicId, u64)) {
        if messages > 0 {
            *self.counts.entry((topic, None)).or_default() += messages;
        }
    }

    /// `None` if nobody pulls it.
    pub fn last_pull(&self, key: QueueKey, group: &Name) -> Option<LastPull> {
        self.pulls.get(&(key, group.clone())).copied()
    }

    /// Whether pulls may have gone unnoted.
    pub fn is_full(&self) -> bool {
        self.pulls.len() >= self.pulls_max
    }

    /// Returns the counts of the last second.
    pub fn handle_second(&mut self, now: Instant) -> Vec<(Flow, u64)> {
        self.pulls.retain(|_, pull| now < pull.until);
        self.beginnings.expire(now);
        self.resets.expire(now);
        self.counts.drain().collect()
    }
}
