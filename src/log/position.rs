//! The numbers that name places in the log, and the geometry that divides it into segments.

use std::fmt;
use std::ops::{Add, Sub};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use crossbeam_utils::CachePadded;
use serde::{Deserialize, Serialize};

use crate::runtime::buffer::BLOCK_BYTES;

/// Counts bytes from the start of the log. A message's position is the protocol's physical offset.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Position(pub u64);

impl Position {
    pub fn is_on_a_block(self) -> bool {
        self.0.is_multiple_of(BLOCK_BYTES as u64)
    }
}

impl Add<usize> for Position {
    type Output = Position;

    fn add(self, bytes: usize) -> Position {
        Position(self.0 + bytes as u64)
    }
}

/// The bytes from `earlier` up to `self`, or 0 if `earlier` lies beyond `self`.
impl Sub for Position {
    type Output = usize;

    fn sub(self, earlier: Position) -> usize {
        self.0.saturating_sub(earlier.0) as usize
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A position that several threads read and that only rises. It has a cache line of its own.
#[derive(Debug, Default)]
pub struct SharedPosition(CachePadded<AtomicU64>);

impl SharedPosition {
    pub fn get(&self) -> Position {
        Position(self.0.load(SeqCst))
    }

    pub fn raise(&self, position: Position) {
        self.0.fetch_max(position.0, SeqCst);
    }

    /// Like `raise`, for a position that must never pass `bound`. The bound only rises, so no other thread can make
    /// the assertion fail.
    #[track_caller]
    pub(super) fn raise_up_to(&self, position: Position, bound: &SharedPosition) {
        assert!(position <= bound.get(), "log position {position} would pass {}", bound.get());
        self.raise(position);
    }

    /// Moves to `to` if no other thread has moved the position away from `from`, and returns whether it did.
    pub(super) fn advance(&self, from: Position, to: Position) -> bool {
        self.0.compare_exchange(from.0, to.0, SeqCst, SeqCst).is_ok()
    }
}

/// One file of the log, named by the position of its first byte. All segments have the same size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Segment(pub Position);

impl Segment {
    /// Where `position` lies in this segment's file.
    pub fn offset_of(self, position: Position) -> u64 {
        position.0 - self.0.0
    }
}

/// Identifies a topic from its creation to its deletion: a topic that is created again gets a new id. Numbers start at
/// 1 and are never reused; the top bit marks an ordered topic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TopicId(pub u32);

impl TopicId {
    /// In the envelope of a record that belongs to no topic.
    pub const NONE: TopicId = TopicId(0);
    const ORDERED: u32 = 1 << 31;

    pub fn new(number: u32, is_ordered: bool) -> Option<TopicId> {
        (number < TopicId::ORDERED).then_some(TopicId(number | if is_ordered { TopicId::ORDERED } else { 0 }))
    }

    pub fn number(self) -> u32 {
        self.0 & !TopicId::ORDERED
    }

    pub fn is_ordered(self) -> bool {
        self.0 & TopicId::ORDERED != 0
    }
}

/// Identifies one queue among those of all topics.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct QueueKey {
    pub topic: TopicId,
    pub queue: u32,
}

/// The run of frames that one writer has appended: a standalone broker between two starts, or one primary. It is stored
/// in the log, so its fields are part of the format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Epoch {
    pub number: u64,
    /// A random number, which tells apart two epochs that were given the same `number`.
    pub nonce: u64,
    /// The position of its first frame.
    pub start: Position,
}

/// The id and the segment size of a log. Both are fixed when the log is created, and all other sizes follow from them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Geometry {
    pub log_id: u64,
    pub segment_bytes: usize,
}

impl Geometry {
    /// Whether a log can have this segment size. Check any geometry that comes from a peer.
    pub fn is_sound(&self) -> bool {
        (8 * BLOCK_BYTES..=1 << 30).contains(&self.segment_bytes)
            && self.segment_bytes.is_multiple_of(BLOCK_BYTES)
    }

    /// 8 MiB, except in the tiny segments of simulations.
    pub fn frame_bytes_max(&self) -> usize {
        (self.segment_bytes / 2).min(8 << 20)
    }

    /// No write starts this far beyond the durable position, so recovery need look no further past a gap.
    pub fn window_bytes(&self) -> usize {
        4 * self.frame_bytes_max()
    }

    pub fn segment(&self, position: Position) -> Segment {
        Segment(Position(position.0 - position.0 % self.segment_bytes as u64))
    }

    /// The first position after the segment that holds `position`.
    pub fn segment_end(&self, position: Position) -> Position {
        self.segment(position).0 + self.segment_bytes
    }

    /// The segments that hold any of `start..end`.
    pub fn segments(&self, start: Position, end: Position) -> impl Iterator<Item = Segment> + use<> {
        let first = if start < end { self.segment(start).0 } else { end };
        (first.0..end.0).step_by(self.segment_bytes).map(|base| Segment(Position(base)))
    }

    /// A checksum that holds only in this log and at this position.
    #[inline]
    pub(super) fn checksum(&self, position: Position, bytes: &[u8]) -> u32 {
        let mut seed = [0; 16];
        seed[..8].copy_from_slice(&self.log_id.to_be_bytes());
        seed[8..].copy_from_slice(&position.0.to_be_bytes());
        let mut hasher = crc32fast::Hasher::new();
        hasher.update(&seed);
        hasher.update(bytes);
        hasher.finalize()
    }
}
