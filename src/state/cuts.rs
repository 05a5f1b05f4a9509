//! The cuts of an ordered topic: every queue's end at each cut of its active count.
//!
//! A cut moves keys between queues. A group that finishes all that lies before a cut, on every queue, before it
//! reads anything behind it, sees each key's messages in order.

use std::collections::VecDeque;

use super::change::Cut;
use crate::model::QueueOffset;

/// Beyond this, the oldest cut is forgotten.
const CUTS_MAX: usize = 256;

#[derive(Debug, Default)]
pub struct Cuts {
    /// Oldest first. The last says how sends are mapped, so it always stays.
    cuts: VecDeque<Cut>,
    /// The active count of the last cut that this run has staged.
    staged: Option<u32>,
}

impl Cuts {
    /// Notes the count with which sends are about to be mapped, and tells whether that takes a cut.
    pub fn stage(&mut self, active_queues: u32) -> bool {
        let last = self.staged.replace(active_queues).or(self.cuts.back().map(|last| last.active_queues));
        last != Some(active_queues)
    }

    /// `min_offset` is a queue's first retained offset.
    pub fn apply(&mut self, cut: Cut, min_offset: impl Fn(u32) -> QueueOffset) {
        while self.cuts.len() >= CUTS_MAX || self.cuts.front().is_some_and(|old| has_passed(old, &min_offset))
        {
            self.cuts.pop_front();
        }

        self.cuts.push_back(cut);
    }

    pub fn cuts(&self) -> impl Iterator<Item = &Cut> {
        self.cuts.iter()
    }

    /// How far a group may read `queue`, if there is a cut that it has not passed. `reached` is its offset on a queue.
    pub fn fence(&self, queue: u32, reached: impl Fn(u32) -> QueueOffset) -> Option<QueueOffset> {
        // Ends only rise, so whoever has passed a cut has passed those before it.
        let unpassed = self.cuts.iter().rev().take_while(|cut| !has_passed(cut, &reached));
        unpassed.last().map(|oldest| oldest.ends.get(queue as usize).copied().unwrap_or_default())
    }
}

fn has_passed(cut: &Cut, reached: &impl Fn(u32) -> QueueOffset) -> bool {
    (0..).zip(&cut.ends).all(|(queue, &end)| reached(queue) >= end)
}
