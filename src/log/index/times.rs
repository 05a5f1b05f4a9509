//! Keeps each indexed segment's store times in memory, so that a search by time reads no index outside its range.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::{Mutex, MutexGuard};

use crate::log::{Position, Segment};

/// The range of store times of each indexed segment. The archiver fills it in, for old segments soon after a start.
/// Only lookups read it, so sends and pulls never take its lock.
#[derive(Default)]
pub struct Times(Mutex<BTreeMap<Segment, RangeInclusive<i64>>>);

impl Times {
    pub fn set(&self, segment: Segment, times: RangeInclusive<i64>) {
        self.lock().insert(segment, times);
    }

    pub fn forget_below(&self, start: Position) {
        let mut known = self.lock();
        while known.first_key_value().is_some_and(|(segment, _)| segment.0 < start) {
            known.pop_first();
        }
    }

    /// The first `count` of `segments` that are not known to lie outside `wanted`.
    pub fn select(
        &self,
        segments: impl Iterator<Item = Segment>,
        wanted: &RangeInclusive<i64>,
        count: usize,
    ) -> Vec<Segment> {
        let known = self.lock();
        let may_overlap = |segment: &Segment| known.get(segment).is_none_or(|times| overlap(times, wanted));
        segments.filter(may_overlap).take(count).collect()
    }

    fn lock(&self) -> MutexGuard<'_, BTreeMap<Segment, RangeInclusive<i64>>> {
        self.0.lock().expect("no holder panics")
    }
}

pub fn overlap(a: &RangeInclusive<i64>, b: &RangeInclusive<i64>) -> bool {
    a.start() <= b.end() && b.start() <= a.end()
}
