//! What a queue's owner notes of the groups that pull it, and of its traffic. None of it is logged.

use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use crate::log::{QueueKey, TopicId};
use crate::state::Name;
use crate::state::members::ConnectionId;
use crate::state::meters::Flow;

/// Longer than any pull is held.
const PULL_LASTS: Duration = Duration::from_secs(30);
/// A reset waits this long for a pull to tell, and then again for that consumer to come back.
const RESET_LASTS: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, Debug)]
pub struct LastPull {
    pub member: ConnectionId,
    at: Instant,
    /// Where its answer told it to go on.
    pub next: u64,
}

/// An offset that an operator has set, and that the queue's consumer would commit over if it did not hear of it.
struct Reset {
    offset: u64,
    /// Who had the queue then, or else pulled it first since. The next field speaks of this member.
    member: Option<ConnectionId>,
    is_told: bool,
    until: Instant,
}

pub struct Activity {
    pulls: FxHashMap<(QueueKey, Name), LastPull>,
    pulls_max: usize,
    /// At most one for each offset.
    resets: FxHashMap<(QueueKey, Name), Reset>,
    /// Since the registrar was last told.
    counts: FxHashMap<Flow, u64>,
}

impl Activity {
    pub fn new(pulls_max: usize) -> Activity {
        let (pulls, resets, counts) = Default::default();
        Activity { pulls, pulls_max, resets, counts }
    }

    /// Call as a pull arrives, before its commit.
    pub fn handle_pull(
        &mut self,
        key: QueueKey,
        group: &Name,
        member: ConnectionId,
        offset: u64,
        now: Instant,
    ) {
        let key = (key, group.clone());
        // A member that has taken the queue since starts from the new offset by itself.
        let knows =
            |reset: &Reset| if reset.member == Some(member) { reset.is_told } else { reset.offset == offset };
        if self.resets.get(&key).is_some_and(knows) {
            self.resets.remove(&key);
        }
        if self.pulls.len() < self.pulls_max || self.pulls.contains_key(&key) {
            self.pulls.insert(key, LastPull { member, at: now, next: offset });
        }
    }

    pub fn handle_served(&mut self, key: QueueKey, group: &Name, next: u64, messages: usize) {
        self.pulls.entry((key, group.clone())).and_modify(|pull| pull.next = next);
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

    pub fn handle_reset(&mut self, key: QueueKey, group: &Name, offset: u64, now: Instant) {
        let key = (key, group.clone());
        let member = self.pulls.get_mut(&key).map(|pull| (pull.next = offset, pull.member).1);
        self.resets.insert(key, Reset { offset, member, is_told: false, until: now + RESET_LASTS });
    }

    /// The offset that the queue's consumer has not taken up yet. Its commits are stale until it has.
    pub fn reset(&self, key: QueueKey, group: &Name) -> Option<u64> {
        (!self.resets.is_empty())
            .then(|| self.resets.get(&(key, group.clone())))
            .flatten()
            .map(|it| it.offset)
    }

    /// The same, for a pull that is about to be sent there.
    pub fn tell_reset(
        &mut self,
        key: QueueKey,
        group: &Name,
        member: ConnectionId,
        now: Instant,
    ) -> Option<u64> {
        let reset =
            (!self.resets.is_empty()).then(|| self.resets.get_mut(&(key, group.clone()))).flatten()?;
        if *reset.member.get_or_insert(member) == member {
            (reset.is_told, reset.until) = (true, now + RESET_LASTS);
        }
        Some(reset.offset)
    }

    /// Returns the counts of the last second.
    pub fn handle_second(&mut self, now: Instant) -> Vec<(Flow, u64)> {
        self.pulls.retain(|_, pull| now - pull.at < PULL_LASTS);
        self.resets.retain(|_, reset| now < reset.until);
        self.counts.drain().collect()
    }
}
