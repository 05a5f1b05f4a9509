//! The offset of a message in its queue.

use std::fmt;
use std::ops::{Add, AddAssign, Sub};

use serde::{Deserialize, Serialize};

/// The number of a message within its queue. A queue's messages are numbered from 0, one after another.
///
/// It is not a place in the log, which is a `Position`. A plain `u64` beside it is a count of messages. It is stored
/// and printed as the bare number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct QueueOffset(pub u64);

impl QueueOffset {
    pub const ZERO: QueueOffset = QueueOffset(0);
    /// Beyond the end of every queue.
    pub const MAX: QueueOffset = QueueOffset(u64::MAX);

    /// How many messages lie from `start` up to this offset, or 0 if `start` is the later one.
    pub fn count_from(self, start: QueueOffset) -> u64 {
        self.0.saturating_sub(start.0)
    }

    /// The offset `count` messages earlier, or 0.
    pub fn saturating_sub(self, count: u64) -> QueueOffset {
        QueueOffset(self.0.saturating_sub(count))
    }

    pub fn midpoint(self, other: QueueOffset) -> QueueOffset {
        QueueOffset(self.0.midpoint(other.0))
    }

    /// This offset and all later ones, in order. Stable Rust cannot iterate a range of offsets.
    pub fn onwards(self) -> impl Iterator<Item = QueueOffset> {
        (self.0..).map(QueueOffset)
    }
}

impl Add<u64> for QueueOffset {
    type Output = QueueOffset;

    fn add(self, count: u64) -> QueueOffset {
        QueueOffset(self.0 + count)
    }
}

impl AddAssign<u64> for QueueOffset {
    fn add_assign(&mut self, count: u64) {
        self.0 += count;
    }
}

impl Sub<u64> for QueueOffset {
    type Output = QueueOffset;

    fn sub(self, count: u64) -> QueueOffset {
        QueueOffset(self.0 - count)
    }
}

impl fmt::Display for QueueOffset {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}
