//! What a shard keeps of the tier in memory. Everything in it has passed its checksum.

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;
use rustc_hash::FxHashMap;

use crate::log::index::Entry;
use crate::log::tier::pages::TableId;
use crate::log::{Position, QueueKey};
use crate::model::QueueOffset;

/// The memory that finding one record takes.
const RECORD_BYTES_EXTRA: usize = 96;
/// These many stay whatever their size. A receive needs two chunks at once, and a search needs a group for each step.
const CHUNKS_MIN: usize = 2;
pub const GROUPS_MIN: usize = 64;
/// Beyond that, groups take this part of the budget.
pub const GROUPS_SHARE: usize = 8;

/// Names a group of a table's pages, which are read together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct GroupId {
    pub table: TableId,
    pub number: usize,
}

/// Records that were read together: a queue's chunk, or a single record that was sought by its position.
pub struct Records {
    /// The queue and the first offset of a chunk.
    pub chunk: Option<(QueueKey, QueueOffset)>,
    pub entries: Vec<Entry>,
    /// The record of each entry. There are none if their pack has expired.
    pub bytes: Vec<Bytes>,
}

/// Two caches, each evicted oldest first, so that records cannot push out the pages of a search that is under way.
#[derive(Default)]
pub struct Cache {
    /// `None` stands for the pages of a pack that has expired.
    groups: FxHashMap<GroupId, Option<Vec<u64>>>,
    group_order: VecDeque<(GroupId, usize)>,
    group_bytes: usize,
    chunks: BTreeMap<(QueueKey, QueueOffset), Vec<Entry>>,
    records: FxHashMap<Position, Bytes>,
    record_order: VecDeque<Held>,
    record_bytes: usize,
}

/// What to remove when some records are evicted.
struct Held {
    chunk: Option<(QueueKey, QueueOffset)>,
    positions: Vec<Position>,
    bytes: usize,
}

impl Cache {
    pub fn held_bytes(&self) -> usize {
        self.group_bytes + self.record_bytes
    }

    pub fn group(&self, id: GroupId) -> Option<&Option<Vec<u64>>> {
        self.groups.get(&id)
    }

    pub fn insert_group(&mut self, id: GroupId, words: Option<Vec<u64>>) {
        let bytes = RECORD_BYTES_EXTRA + 8 * words.as_ref().map_or(0, Vec::len);
        self.groups.insert(id, words);
        self.group_order.push_back((id, bytes));
        self.group_bytes += bytes;
    }

    /// Has the group read again the next time.
    pub fn discard_group(&mut self, id: GroupId) {
        self.groups.remove(&id);
    }

    /// Has all of a table read again the next time, which then shows that its pack has expired.
    pub fn forget_table(&mut self, table: TableId) {
        self.groups.retain(|id, _| id.table != table);
    }

    /// The entries of a chunk, from `offset` on.
    pub fn entries(&self, key: QueueKey, offset: QueueOffset) -> Option<&[Entry]> {
        let ((_, first), entries) =
            self.chunks.range((key, QueueOffset::ZERO)..=(key, offset)).next_back()?;
        entries.get(offset.count_from(*first) as usize..).filter(|rest| !rest.is_empty())
    }

    pub fn record(&self, position: Position) -> Option<&[u8]> {
        self.records.get(&position).map(|bytes| &bytes[..])
    }

    pub fn insert_records(&mut self, Records { chunk, entries, bytes: records }: Records) {
        let positions: Vec<_> = entries.iter().map(|entry| entry.position).collect();
        let bytes = entries.iter().map(|entry| entry.len as usize + RECORD_BYTES_EXTRA).sum();
        self.records.extend(positions.iter().copied().zip(records));
        self.chunks.extend(chunk.map(|chunk| (chunk, entries)));
        self.record_order.push_back(Held { chunk, positions, bytes });
        self.record_bytes += bytes;
    }

    pub fn trim(&mut self, budget_bytes: usize) {
        while self.group_bytes > budget_bytes / GROUPS_SHARE
            && self.group_order.len() > GROUPS_MIN
            && let Some((id, bytes)) = self.group_order.pop_front()
        {
            self.groups.remove(&id);
            self.group_bytes -= bytes;
        }
        while self.held_bytes() > budget_bytes
            && self.record_order.len() > CHUNKS_MIN
            && let Some(Held { chunk, positions, bytes }) = self.record_order.pop_front()
        {
            if let Some(chunk) = chunk {
                self.chunks.remove(&chunk);
            }
            for position in positions {
                self.records.remove(&position);
            }
            self.record_bytes -= bytes;
        }
    }
}
