//! The index: from a queue offset to a message's position, tag and time, and from a key to positions.
//!
//! The newest entries are in memory, in each queue's [`Tail`]. When a segment is full, its entries become one
//! immutable [`file`], which is derived from the log and rebuilt from it when it is missing or damaged.

pub(crate) mod audit;
pub mod file;
pub mod keys;
pub(crate) mod times;

use std::collections::VecDeque;
use std::sync::Arc;

use keys::Keys;

use super::format::Record;
use super::{Position, QueueKey, Segment};
use crate::message::properties::{self, KEYS, TAGS, UNIQUE_KEY};
use crate::model::QueueOffset;
use crate::runtime::buffer;

/// Where one queued message lies, with enough to filter it by tag or time without reading it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    pub position: Position,
    /// The length of the whole record.
    pub len: u32,
    pub tag_hash: u32,
    /// The store time rises along a queue, except where a clock that had jumped ahead was put right.
    pub store_ms: i64,
}

impl Entry {
    /// The queue, offset and entry of a queued message's record. Its keys are added to `keys`.
    #[inline]
    pub fn of(record: &Record, keys: &mut Keys) -> Option<(QueueKey, QueueOffset, Entry)> {
        let message = record.message()?;
        let (place, mut tag, mut unique_key, mut words) = (message.place(), None, None, None);
        for (name, value) in properties::iter(message.properties) {
            match name {
                TAGS => tag = Some(value),
                UNIQUE_KEY => unique_key = Some(value),
                KEYS => words = Some(value),
                _ => {}
            }
        }
        keys.push(record, unique_key, words);
        let entry = Entry {
            position: record.position,
            len: record.bytes.len() as u32,
            tag_hash: tag.map_or(0, tag_hash),
            store_ms: place.store_ms,
        };
        Some((QueueKey { topic: record.topic, queue: place.queue_id }, place.queue_offset, entry))
    }

    pub fn end(&self) -> Position {
        self.position + self.len as usize
    }

    /// Whether it stands for an offset in a [`Gap`].
    pub fn is_lost(&self) -> bool {
        self.len == 0
    }
}

/// The offsets `from..to` of one queue, which a repair has given up. They name no message, and readers pass over them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gap {
    pub from: QueueOffset,
    pub to: QueueOffset,
    /// The store time of a neighbouring message, for searches by time.
    pub store_ms: i64,
}

impl Gap {
    pub(crate) fn entry(&self) -> Entry {
        Entry { position: Position(0), len: 0, tag_hash: 0, store_ms: self.store_ms }
    }
}

/// The tag hash of a message that is lost to damage. Every filter must match it, so that the pull meets the damage.
pub const TAG_UNKNOWN: u32 = u32::MAX;

/// Hashes a tag with FNV-1a.
pub fn tag_hash(tag: &[u8]) -> u32 {
    tag.iter().fold(0x811C_9DC5, |hash, &byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193))
}

/// The part of one queue's index that is in memory: the entries that no index file holds yet, and the queue's gaps. The
/// shard that owns the queue owns its tail.
#[derive(Debug, Default)]
pub struct Tail {
    /// The offset of the first entry.
    first: QueueOffset,
    entries: VecDeque<Entry>,
    /// In order, and never touching. Each stays until retention has passed it.
    gaps: Vec<Gap>,
    /// The offsets below have left the disk, and are in the tier.
    local_offset: QueueOffset,
}

impl Tail {
    /// An empty tail whose next entry is for `offset`.
    pub fn at(offset: QueueOffset) -> Tail {
        Tail { first: offset, ..Tail::default() }
    }

    pub fn first(&self) -> QueueOffset {
        self.first
    }

    pub fn end(&self) -> QueueOffset {
        self.first + self.entries.len() as u64
    }

    pub fn push(&mut self, entry: Entry) {
        self.entries.push_back(entry);
    }

    /// The first offset that is read from the disk, and not from the tier. It can be below the queue's min offset.
    pub fn local_offset(&self) -> QueueOffset {
        self.local_offset
    }

    pub fn raise_local_offset(&mut self, offset: QueueOffset) {
        self.local_offset = offset.clamp(self.local_offset, self.end());
    }

    pub fn gaps(&self) -> &[Gap] {
        &self.gaps
    }

    /// The gap that holds `offset`, or else the next one.
    pub fn gap_from(&self, offset: QueueOffset) -> Option<&Gap> {
        self.gaps.get(self.gaps.partition_point(|gap| gap.to <= offset))
    }

    /// Records a gap. One that moves the end lies in a segment without messages, so the entries before it are in index
    /// files.
    pub fn lose(&mut self, mut gap: Gap) {
        if gap.to > self.end() {
            (self.first, self.entries) = (gap.to, VecDeque::new());
        }
        let first = self.gaps.partition_point(|it| it.to < gap.from);
        for joined in self.gaps.drain(first..self.gaps.partition_point(|it| it.from <= gap.to)) {
            (gap.from, gap.to) = (gap.from.min(joined.from), gap.to.max(joined.to));
        }
        self.gaps.insert(first, gap);
    }

    pub fn forget_gaps(&mut self, min_offset: QueueOffset) {
        self.gaps.retain(|gap| gap.to > min_offset);
    }

    /// Asks the CPU to fetch the place of the next entry.
    pub fn prefetch_end(&self) {
        if let Some(last) = self.entries.back() {
            buffer::prefetch_after(last);
        }
    }

    /// The entries from `offset` on, which lies between `first` and `end`.
    pub fn from(&self, offset: QueueOffset) -> impl ExactSizeIterator<Item = &Entry> {
        debug_assert!((self.first..=self.end()).contains(&offset));
        self.entries.range(offset.count_from(self.first) as usize..)
    }

    /// The offset of the first entry at or beyond `position`.
    pub fn offset_at(&self, position: Position) -> QueueOffset {
        self.first + self.entries.partition_point(|entry| entry.position < position) as u64
    }

    /// Drops the entries below `indexed`, and the memory that a burst left behind.
    pub fn forget(&mut self, indexed: Position) {
        let (first, held) = (self.offset_at(indexed), self.entries.len());
        self.entries.drain(..first.count_from(self.first) as usize);
        self.first = first;
        if self.entries.capacity() > 2 * held {
            self.entries.shrink_to_fit();
        }
    }
}

/// One shard's share of a segment's index, on its way to the archiver: for each queue, the run of its entries in that
/// segment.
#[derive(Debug, Default)]
pub struct Runs {
    rows: Vec<file::Row>,
    entries: Vec<Entry>,
    keys: Arc<Vec<u64>>,
    /// When the last pending message or import was written. It counts for the segment's age.
    pub newest_written_ms: i64,
    /// The runs come from a damaged log, and may lack entries.
    pub(crate) is_partial: bool,
    /// That damage is in this very segment.
    pub(crate) has_holes: bool,
}

impl Runs {
    /// Adds a queue, even one with nothing in this segment: its row tells a search which way to go.
    pub fn push(&mut self, key: QueueKey, tail: &Tail, segment: Segment) {
        let (first, start) = (tail.offset_at(segment.0), self.entries.len() as u32);
        self.entries.extend(tail.from(first));
        self.rows.push(file::Row { key, first, count: self.entries.len() as u32 - start, start });
    }
}
