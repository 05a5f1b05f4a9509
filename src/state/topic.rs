//! A topic's queue counts. The phase of a resize follows from the counts, so logging them logs the resize.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::model::{Name, Phase, QueueState, Queues};

pub const QUEUES_MAX: u32 = 65_536;
pub const SLOTS_MAX: u32 = 1024;

/// Bits of [`Topic::perm`], from format level 2 on, that make the route show a count of 0. Operators set that to take a
/// broker out of use. The queues themselves stay, with their messages and offsets.
pub const HIDE_WRITE_QUEUES: u8 = 0x10;
pub const HIDE_READ_QUEUES: u8 = 0x20;
pub const HIDE_MASK: u8 = HIDE_WRITE_QUEUES | HIDE_READ_QUEUES;

/// One topic, as the catalog holds it and the log stores it: see [`super::change`]. The catalog accepts only a topic
/// whose counts are in this order:
///
/// ```text
/// 1 <= active_queues <= read_queues <= opened_queues <= QUEUES_MAX
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Topic {
    pub name: Name,
    pub perm: u8,
    /// How many queues the route offers to consumers.
    pub read_queues: u32,
    /// How many queues receive messages.
    pub active_queues: u32,
    /// How many queues were ever in the route. Those beyond `read_queues` are *retired*: they keep their messages and
    /// offsets, for late pulls and in case they are opened again.
    pub opened_queues: u32,
    pub target: Target,
    /// Set only for an ordered topic. It is the write count in the route, which never changes, so that producers always
    /// hash a key to the same slot.
    pub slots: Option<u32>,
}

/// The queue counts that an operator has asked for. A resize moves the topic's counts towards them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Target {
    pub read_queues: u32,
    pub write_queues: u32,
    /// Retire queues whether or not they are consumed.
    pub is_forced: bool,
}

impl Target {
    pub fn of(queues: u32) -> Target {
        Target { read_queues: queues, write_queues: queues, is_forced: false }
    }

    /// The lower of the two counts, because no message may land where no consumer reads.
    pub fn active_queues(&self) -> u32 {
        self.read_queues.min(self.write_queues)
    }
}

impl Topic {
    pub fn new(name: Name, perm: u8, target: Target, slots: Option<u32>) -> Topic {
        let (read_queues, active_queues) = (target.read_queues, target.active_queues());
        Topic { name, perm, read_queues, active_queues, opened_queues: read_queues, target, slots }
    }

    /// Whether the counts are in order, as all other methods assume.
    pub fn is_sound(&self) -> bool {
        [1, self.active_queues, self.read_queues, self.opened_queues, QUEUES_MAX].is_sorted()
            && [self.active_queues, self.target.active_queues(), self.target.read_queues, QUEUES_MAX]
                .is_sorted()
    }

    /// The topic with a new target, which replaces the old one in any phase. Only a lower number of active queues takes
    /// effect at once.
    pub fn retarget(&self, target: Target) -> Topic {
        let target =
            Target { is_forced: target.is_forced && target.read_queues < self.read_queues, ..target };
        Topic { target, active_queues: self.active_queues.min(target.active_queues()), ..self.clone() }
    }

    pub fn phase(&self) -> Phase {
        if self.read_queues < self.target.read_queues {
            Phase::Opening
        } else if self.active_queues < self.target.active_queues() {
            Phase::AwaitingReaders
        } else if self.read_queues > self.target.read_queues {
            Phase::Draining
        } else {
            Phase::Steady
        }
    }

    /// The ids of the queues that the current phase opens, activates or drains.
    pub fn changing_queues(&self) -> Range<u32> {
        match self.phase() {
            Phase::Opening => self.read_queues..self.target.read_queues,
            Phase::AwaitingReaders => self.active_queues..self.target.active_queues(),
            Phase::Draining | Phase::Steady => self.target.read_queues..self.read_queues,
        }
    }

    /// The topic once its current phase has ended.
    pub fn advanced(&self) -> Topic {
        let mut topic = self.clone();
        if self.phase() == Phase::AwaitingReaders {
            topic.active_queues = self.target.active_queues();
        } else {
            topic.read_queues = self.target.read_queues;
            topic.opened_queues = self.opened_queues.max(topic.read_queues);
            topic.target.is_forced = false;
        }
        assert!(topic.is_sound(), "a step of a resize keeps the counts in order: {topic:?}");
        topic
    }

    pub fn queue_state(&self, queue: u32) -> QueueState {
        match queue {
            _ if queue < self.active_queues => QueueState::Active,
            _ if queue >= self.read_queues => QueueState::Retired,
            _ if queue >= self.target.read_queues => QueueState::Draining,
            _ if queue < self.target.active_queues() => QueueState::Opening,
            _ => QueueState::Idle,
        }
    }

    /// The queue that gets a send to the queue `asked`. A stale route may name any queue. No client would retry after
    /// an error, and every client accepts another queue in the response.
    pub fn queue_for(&self, asked: u32) -> u32 {
        asked % if is_disabled!(MapSends) { self.opened_queues } else { self.active_queues }
    }

    /// The counts and permissions that the route shows for this topic.
    pub fn offer(&self) -> Queues {
        let read_queue_nums = if self.perm & HIDE_READ_QUEUES == 0 { self.read_queues } else { 0 };
        let write_queue_nums = match self.slots {
            _ if self.perm & HIDE_WRITE_QUEUES != 0 => 0,
            Some(slots) if !is_disabled!(FixSlots) => slots,
            _ if self.active_queues == self.target.active_queues() => self.target.write_queues,
            _ => self.active_queues,
        };
        Queues { perm: self.perm & !HIDE_MASK, read_queue_nums, topic_sys_flag: 0, write_queue_nums }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_run_of_targets_keeps_the_counts_in_order_and_ends_at_the_last() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut topic = Topic::new("t".into(), 6, Target::of(4), None);
        for _ in 0..2000 {
            let target =
                Target { read_queues: rng.u32(1..9), write_queues: rng.u32(1..9), is_forced: rng.bool() };
            topic = topic.retarget(target);
            let steps = rng.usize(..4);
            for _ in 0..steps {
                assert!(topic.is_sound(), "{topic:?}");
                assert_eq!(topic.changing_queues().is_empty(), topic.phase() == Phase::Steady, "{topic:?}");
                topic = topic.advanced();
            }
            if steps >= 2 {
                let offer = topic.offer();
                assert_eq!(
                    (offer.read_queue_nums, offer.write_queue_nums),
                    (target.read_queues, target.write_queues)
                );
                assert!(!topic.target.is_forced);
            }
        }
    }
}
