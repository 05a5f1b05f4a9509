//! Keeps each key of an ordered topic in order while the topic is resized.
//!
//! A change in the number of active queues moves keys from one queue to another. So the queues' owner first logs a
//! [`Cut`]: the offset at which every queue ends at that moment. A group that consumes everything before a cut, on
//! every queue, before it reads anything after the cut, sees each key's messages in order.

use std::collections::VecDeque;

use super::change::Cut;
use crate::model::QueueOffset;

/// Beyond this, the oldest cut is forgotten.
const CUTS_MAX: usize = 256;

/// The cuts of one ordered topic that a group may still have to pass. [`Queues`](super::Queues) owns them.
#[derive(Debug, Default)]
pub struct Cuts {
    /// Oldest first. The last one says how many queues are active, so it is always kept.
    cuts: VecDeque<Cut>,
    /// The number of active queues in the last cut that this process has staged, which may not be committed yet.
    staged: Option<u32>,
}

impl Cuts {
    /// Notes the number of queues onto which sends are about to be mapped. Returns whether a new cut must be logged.
    pub fn stage(&mut self, active_queues: u32) -> bool {
        let last = self.staged.replace(active_queues).or(self.cuts.back().map(|last| last.active_queues));
        last != Some(active_queues)
    }

    /// Adds a cut, and drops those that retention has passed. `min_offset` gives that of a queue, by its id.
    pub fn apply(&mut self, cut: Cut, min_offset: impl Fn(u32) -> QueueOffset) {
        while self.cuts.len() >= CUTS_MAX || self.cuts.front().is_some_and(|old| has_passed(old, &min_offset))
        {
            self.cuts.pop_front();
        }

        self.cuts.push_back(cut);
    }

    pub fn iter(&self) -> impl Iterator<Item = &Cut> {
        self.cuts.iter()
    }

    /// Where the oldest cut that a group has not passed lies on `queue`. `reached` gives the group's offset on a queue.
    pub fn fence(&self, queue: u32, reached: impl Fn(u32) -> QueueOffset) -> Option<QueueOffset> {
        // Offsets only rise, so a group that has passed a cut has passed all earlier ones.
        let unpassed = self.cuts.iter().rev().take_while(|cut| !has_passed(cut, &reached));
        unpassed.last().map(|oldest| oldest.ends.get(queue as usize).copied().unwrap_or_default())
    }
}

fn has_passed(cut: &Cut, reached: &impl Fn(u32) -> QueueOffset) -> bool {
    (0..).zip(&cut.ends).all(|(queue, &end)| reached(queue) >= end)
}
