//! Binary searches over a queue's index. Each keeps its range, so that it can go on after a wait for the disk.

use std::ops::Range;

use crate::model::QueueOffset;

/// A binary search for the first message after a reader's origin.
pub struct OriginSearch {
    pub candidates: Range<QueueOffset>,
    pub has_tried_last: bool,
}

impl Default for OriginSearch {
    fn default() -> OriginSearch {
        OriginSearch { candidates: ALL_OFFSETS, has_tried_last: false }
    }
}

const ALL_OFFSETS: Range<QueueOffset> = QueueOffset(0)..QueueOffset(u64::MAX);

/// A binary search for a time in one queue.
pub struct TimeSearch {
    pub time_ms: i64,
    /// It looks for the last message stored at or before the time, instead of the first at or after it.
    pub is_upper: bool,
    pub candidates: Range<QueueOffset>,
}

impl TimeSearch {
    pub fn new(time_ms: i64, is_upper: bool) -> TimeSearch {
        TimeSearch { time_ms, is_upper, candidates: ALL_OFFSETS }
    }
}
