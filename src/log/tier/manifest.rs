//! One segment's manifest: a table of [`pages`](super::pages) that lists its packs and says where each queue's messages are.
//!
//! ```text
//! head   version | u32 packs, u32 rows | for each of the SPANS: oldest store time | newest store time
//! pack   u32 first, u32 last offset of a record in the segment | u32 byte of its table, u32 class | u32 records, u32 keys
//! row    u32 topic id, u32 queue id | first offset | u32 messages, u32 pack | u32 byte in the pack, u32 length
//! ```
//! Rows are sorted by queue and offset. A queue that has retained messages in an earlier segment and none in this one has
//! an empty row, so a binary search over the manifests finds any offset.

use std::ops::{Range, RangeInclusive};

use super::pages::{TableId, join, split};
use crate::log::{Geometry, Position, QueueKey, Segment, TopicId};
use crate::model::QueueOffset;

pub const VERSION: u64 = 1;
/// Segments are counted off in blocks of these sizes. A manifest has the store times of each of its blocks up to its own
/// segment, so that a search by time can pass over whole blocks.
const SPANS: [u64; 5] = [1, 16, 256, 4096, 65_536];
pub const HEAD_WORDS: usize = 2 + 2 * SPANS.len();
pub const PACK_WORDS: usize = 3;
pub const ROW_WORDS: usize = 4;

/// The oldest and the newest of some store times. The oldest is the greater while there are none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Times {
    pub oldest_ms: i64,
    pub newest_ms: i64,
}

impl Times {
    pub const NONE: Times = Times { oldest_ms: i64::MAX, newest_ms: i64::MIN };
    pub const UNKNOWN: Times = Times { oldest_ms: i64::MIN, newest_ms: i64::MAX };

    pub fn add(&mut self, store_ms: i64) {
        self.oldest_ms = self.oldest_ms.min(store_ms);
        self.newest_ms = self.newest_ms.max(store_ms);
    }

    fn overlaps(&self, wanted: &RangeInclusive<i64>) -> bool {
        self.oldest_ms.max(*wanted.start()) <= self.newest_ms.min(*wanted.end())
    }
}

/// The store times of a segment's blocks, from its own on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockTimes([Times; SPANS.len()]);

impl BlockTimes {
    pub fn all(times: Times) -> BlockTimes {
        BlockTimes([times; SPANS.len()])
    }

    pub fn of_segment(&self) -> Times {
        self.0[0]
    }

    /// The times for the next segment, whose own are `own`.
    pub fn followed_by(&self, geometry: &Geometry, segment: Segment, own: Times) -> BlockTimes {
        BlockTimes(std::array::from_fn(|level| {
            if block_start(geometry, segment, level) == segment.0 {
                return own;
            }
            let Times { oldest_ms, newest_ms } = self.0[level];
            Times { oldest_ms: oldest_ms.min(own.oldest_ms), newest_ms: newest_ms.max(own.newest_ms) }
        }))
    }

    /// If this segment holds nothing of these times, the position from which no earlier one does either.
    pub fn rules_out(
        &self,
        geometry: &Geometry,
        segment: Segment,
        wanted: &RangeInclusive<i64>,
    ) -> Option<Position> {
        let level = self.0.iter().rposition(|times| !times.overlaps(wanted))?;
        Some(block_start(geometry, segment, level))
    }
}

fn block_start(geometry: &Geometry, segment: Segment, level: usize) -> Position {
    Position(segment.0.0 - segment.0.0 % (SPANS[level] * geometry.segment_bytes as u64))
}

/// The first words of a manifest, which say how many packs and rows follow.
#[derive(Clone, Copy, Debug)]
pub struct Head {
    pub packs: usize,
    pub rows: usize,
    pub times: BlockTimes,
}

impl Head {
    /// `None` if it has a version that only a newer release writes.
    pub fn decode(words: [u64; HEAD_WORDS]) -> Option<Head> {
        let (packs, rows) = split(words[1]);
        let times = std::array::from_fn(|level| Times {
            oldest_ms: words[2 + 2 * level] as i64,
            newest_ms: words[3 + 2 * level] as i64,
        });
        (words[0] == VERSION).then_some(Head {
            packs: packs as usize,
            rows: rows as usize,
            times: BlockTimes(times),
        })
    }

    pub fn pack_at(&self, number: usize) -> usize {
        HEAD_WORDS + number * PACK_WORDS
    }

    pub fn row_at(&self, index: usize) -> usize {
        self.pack_at(self.packs) + index * ROW_WORDS
    }
}

/// What a manifest says of one pack.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PackInfo {
    /// Where its records begin in the segment.
    pub offsets: RangeInclusive<u32>,
    /// The byte of the pack at which its table begins, and how many places and keys that has.
    pub table_at: u32,
    pub records: u32,
    pub keys: u32,
    /// The packs of one class expire in about the order in which they were written.
    pub class: u32,
}

impl PackInfo {
    pub fn decode(words: [u64; PACK_WORDS]) -> PackInfo {
        let [(first, last), (table_at, class), (records, keys)] = words.map(split);
        PackInfo { offsets: first..=last, table_at, records, keys, class }
    }

    fn encode(&self) -> [u64; PACK_WORDS] {
        [
            join(*self.offsets.start(), *self.offsets.end()),
            join(self.table_at, self.class),
            join(self.records, self.keys),
        ]
    }
}

/// Locates one *chunk*: `count` messages of a queue, for the offsets from `first` on, that lie together in a pack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Row {
    pub key: QueueKey,
    pub first: QueueOffset,
    pub count: u32,
    pub pack: u32,
    pub at: u32,
    pub len: u32,
}

impl Row {
    /// The row of a queue that ends at `end`, and has no message in the segment.
    pub fn empty(key: QueueKey, end: QueueOffset) -> Row {
        Row { key, first: end, count: 0, pack: 0, at: 0, len: 0 }
    }

    pub fn end(&self) -> QueueOffset {
        self.first + u64::from(self.count)
    }

    pub fn bytes(&self) -> Range<u64> {
        u64::from(self.at)..u64::from(self.at) + u64::from(self.len)
    }

    pub fn decode([key, first, count_and_pack, place]: [u64; ROW_WORDS]) -> Row {
        let [(topic, queue), (count, pack), (at, len)] = [key, count_and_pack, place].map(split);
        Row {
            key: QueueKey { topic: TopicId(topic), queue },
            first: QueueOffset(first),
            count,
            pack,
            at,
            len,
        }
    }

    fn encode(&self) -> [u64; ROW_WORDS] {
        [
            join(self.key.topic.0, self.key.queue),
            self.first.0,
            join(self.count, self.pack),
            join(self.at, self.len),
        ]
    }
}

/// A whole manifest. It is for the thread that writes the tier; shards read a few pages at a time.
#[derive(Debug)]
pub struct Manifest {
    pub times: BlockTimes,
    pub packs: Vec<PackInfo>,
    pub rows: Vec<Row>,
}

impl Manifest {
    pub fn encode(&self, geometry: &Geometry, segment: Segment) -> Vec<u8> {
        let mut words = vec![VERSION, join(self.packs.len() as u32, self.rows.len() as u32)];
        words.extend(self.times.0.iter().flat_map(|times| [times.oldest_ms as u64, times.newest_ms as u64]));
        words.extend(self.packs.iter().flat_map(PackInfo::encode));
        words.extend(self.rows.iter().flat_map(Row::encode));
        let mut out = Vec::new();
        TableId::of_manifest(segment).encode(geometry, &words, &mut out);
        out
    }

    /// `None` if the object is damaged, cut short or of a newer version.
    pub fn decode(geometry: &Geometry, segment: Segment, object: &[u8]) -> Option<Manifest> {
        let words = TableId::of_manifest(segment).decode(geometry, 0, object)?;
        let head = Head::decode(*words.first_chunk()?)?;
        let packs = words.get(head.pack_at(0)..head.row_at(0))?.as_chunks().0;
        let rows = words.get(head.row_at(0)..head.row_at(head.rows))?.as_chunks().0;
        Some(Manifest {
            times: head.times,
            packs: packs.iter().copied().map(PackInfo::decode).collect(),
            rows: rows.iter().copied().map(Row::decode).collect(),
        })
    }
}
