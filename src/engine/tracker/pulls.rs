//! Who pulled each queue last, and where that pull ended.

use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use crate::log::QueueKey;
use crate::model::{Name, QueueOffset};
use crate::state::ConnectionId;

/// Longer than any pull is held.
const PULL_LASTS: Duration = Duration::from_secs(30);
const PAUSE_MAX: Duration = Duration::from_secs(6 * 3600);

/// The last pull of each reader on each of one shard's queues. While the table is full, new readers are not noted.
pub struct LastPulls {
    pulls: FxHashMap<(QueueKey, Name), LastPull>,
    pulls_max: usize,
}

/// What is remembered of one pull.
#[derive(Clone, Copy, Debug)]
pub struct LastPull {
    pub member: ConnectionId,
    /// Where its response told it to go on.
    pub next: QueueOffset,
    forget_at: Instant,
}

impl LastPulls {
    pub fn new(pulls_max: usize) -> LastPulls {
        LastPulls { pulls: FxHashMap::default(), pulls_max }
    }

    pub fn note(
        &mut self,
        key: QueueKey,
        reader: &Name,
        member: ConnectionId,
        offset: QueueOffset,
        now: Instant,
    ) {
        let key = (key, reader.clone());
        if !self.is_full() || self.pulls.contains_key(&key) {
            self.pulls.insert(key, LastPull { member, next: offset, forget_at: now + PULL_LASTS });
        }
    }

    pub fn forget(&mut self, key: QueueKey, reader: &Name) {
        self.pulls.remove(&(key, reader.clone()));
    }

    /// For a reader whose application may pause a queue for long, and then seek in it.
    pub fn remember_through_pauses(&mut self, key: QueueKey, reader: &Name, now: Instant) {
        if let Some(pull) = self.pulls.get_mut(&(key, reader.clone())) {
            pull.forget_at = now + PAUSE_MAX;
        }
    }

    /// Notes where a reader goes on, and returns the member that has the queue.
    pub fn move_to(&mut self, key: QueueKey, reader: &Name, next: QueueOffset) -> Option<ConnectionId> {
        let pull = self.pulls.get_mut(&(key, reader.clone()))?;
        pull.next = next;
        Some(pull.member)
    }

    /// `None` if the reader has not pulled the queue lately.
    pub fn last(&self, key: QueueKey, reader: &Name) -> Option<LastPull> {
        self.pulls.get(&(key, reader.clone())).copied()
    }

    /// Whether pulls may have gone unnoted.
    pub fn is_full(&self) -> bool {
        self.pulls.len() >= self.pulls_max
    }

    pub fn expire(&mut self, now: Instant) {
        self.pulls.retain(|_, pull| now < pull.forget_at);
    }
}
