//! The cuts of an ordered topic: every queue's end at each switch of its active count.
//!
//! A switch moves keys between queues. A group that finishes all that lies before a cut, on every queue, before it
//! reads anything behind it, sees each key's messages in order.

use std::collections::VecDeque;

use super::change::Switch;
use crate::model::QueueOffset;

/// Beyond this, the oldest cut is forgotten.
const CUTS_MAX: usize = 256;

#[derive(Debug, Default)]
pub struct Cuts {
    /// Oldest first. The last says how sends are mapped, so it always stays.
    switches: VecDeque<Switch>,
    /// The active count of the last switch that this run has staged.
    staged: Option<u32>,
}

impl Cuts {
    /// Notes the count with which sends are about to be mapped, and tells whether that takes a switch.
    pub fn stage(&mut self, active_queues: u32) -> bool {
        let last = self.staged.replace(active_queues).or(self.switches.back().map(|last| last.active_queues));
        last != Some(active_queues)
    }

    /// `min_offset` is a queue's first retained offset.
    pub fn apply(&mut self, switch: Switch, min_offset: impl Fn(u32) -> QueueOffset) {
        while self.switches.len() >= CUTS_MAX
            || self.switches.front().is_some_and(|old| has_passed(old, &min_offset))
        {
            self.switches.pop_front();
        }

        self.switches.push_back(switch);
    }

    pub fn switches(&self) -> impl Iterator<Item = &Switch> {
        self.switches.iter()
    }

    /// How far a group may read `queue`, if there is a cut that it has not passed. `reached` is its offset on a queue.
    pub fn fence(&self, queue: u32, reached: impl Fn(u32) -> QueueOffset) -> Option<QueueOffset> {
        // Ends only rise, so whoever has passed a cut has passed those before it.
        let unpassed = self.switches.iter().rev().take_while(|switch| !has_passed(switch, &reached));
        unpassed.last().map(|oldest| oldest.ends.get(queue as usize).copied().unwrap_or_default())
    }
}

fn has_passed(switch: &Switch, reached: &impl Fn(u32) -> QueueOffset) -> bool {
    (0..).zip(&switch.ends).all(|(queue, &end)| reached(queue) >= end)
}
