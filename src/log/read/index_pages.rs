//! A shard's view of the index files: searches them through a cache of pages, without ever blocking on a read.

use std::cmp::Ordering;
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use bytes::{Buf, Bytes};
use rustc_hash::FxHashMap;

use crate::log::index::file::{self, Head, KEYS_PER_SLOT, Row, SLOT_BYTES};
use crate::log::index::keys::{self, Search};
use crate::log::index::{Entry, times};
use crate::log::{Log, LogError, Position, QueueKey, Segment};
use crate::model::QueueOffset;
use crate::runtime::buffer::BLOCK_BYTES;
use crate::runtime::disk;

/// Pages are read and cached in groups of this size.
pub const GROUP_BYTES: usize = 4 * BLOCK_BYTES;

/// Names one group of pages: its file, and the byte at which it begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct GroupId {
    pub segment: Segment,
    pub generation: u64,
    pub at: usize,
}

/// Why a search of the index files cannot go on.
pub enum Need {
    /// The caller must read this group, and pass it to [`IndexPages::handle_read`].
    Read(GroupId),
    /// The archiver is rebuilding the file, or has been asked to.
    Rebuild,
    Failed(String),
}

/// One shard's cache of index pages, and the searches that run on it. A search that lacks a page returns a [`Need`],
/// and starts from its beginning when it is called again.
pub struct IndexPages {
    log: Arc<Log>,
    /// The indexes that could not be read in the last poll, each with the cause if a rebuild cannot help.
    failures: Vec<(Segment, Option<String>)>,
    /// The log's index generation when the current search began.
    generation: u64,
    groups: FxHashMap<GroupId, Bytes>,
    oldest_first: VecDeque<GroupId>,
    groups_max: usize,
    /// Where the last search ended. The next mostly ends there too.
    hint: Position,
}

impl IndexPages {
    pub fn new(log: Arc<Log>, budget_bytes: usize) -> IndexPages {
        let groups_max = (budget_bytes / (GROUP_BYTES + BLOCK_BYTES)).max(128);
        let (failures, groups, oldest_first) = Default::default();
        IndexPages { log, failures, generation: 0, groups, oldest_first, groups_max, hint: Position(0) }
    }

    /// Appends up to `max` entries from `offset` on, all from one file. It may append some and still fail.
    pub fn locate(
        &mut self,
        key: QueueKey,
        offset: QueueOffset,
        max: usize,
        out: &mut Vec<Entry>,
    ) -> Result<(), Need> {
        self.follow_generation()?;
        let (start, segment_bytes) = (self.log.start.get(), self.log.geometry.segment_bytes);
        let (mut low, mut high) = (0, (self.log.indexed.get() - start) / segment_bytes);
        let mut hint = Some((self.hint - start) / segment_bytes).filter(|&hint| hint < high);
        while low < high {
            let middle = hint.take().unwrap_or(low.midpoint(high));
            let segment = Segment(start + middle * segment_bytes);
            match self.row(segment, key)? {
                Some(row) if offset < row.first => high = middle,
                Some(row) if offset < row.end() => {
                    let first = row.start as usize + offset.count_from(row.first) as usize;
                    let count = max.min(row.end().count_from(offset) as usize);
                    self.hint = segment.0;
                    return file::page_runs(first..first + count).try_for_each(|slots| {
                        let decode =
                            |bytes: &[u8]| out.extend(bytes.chunks(SLOT_BYTES).map(file::decode_entry));
                        self.slots(segment, slots, decode)
                    });
                }
                _ => low = middle + 1,
            }
        }
        // Only an index that was rebuilt from a damaged segment lacks an offset.
        let after = Segment(start + low * segment_bytes);
        let known =
            self.log.damage.suspects().range(..=after).rev().find_map(|(_, suspect)| suspect.first_hole());
        let position = known.unwrap_or(start + low.saturating_sub(1) * segment_bytes);
        let damage = self.log.damage_at(position, &format!("or near it, offset {offset} is missing"));
        Err(Need::Failed(damage.to_string()))
    }

    /// The newest positions in an indexed segment that the search may be after: [`keys::ROUND`] for each hash at most.
    pub fn find(&mut self, segment: Segment, search: &Search) -> Result<Vec<Position>, Need> {
        self.follow_generation()?;
        let head = self.slot(segment, 0, Head::decode)?;
        if !times::overlap(&head.times, &search.times) {
            return Ok(Vec::new());
        }
        let mut key_at = |index: usize| {
            let (slot, at) = (head.first_key_slot() + index / KEYS_PER_SLOT, index % KEYS_PER_SLOT * 8);
            self.slot(segment, slot, |slot| (&slot[at..]).get_u64())
        };
        keys::find_sorted(segment, search, head.keys, &mut key_at)
    }

    /// When an indexed segment's first message was stored, if it has one.
    pub fn oldest_ms(&mut self, segment: Segment) -> Result<Option<i64>, Need> {
        self.follow_generation()?;
        let Head { entries, times, .. } = self.slot(segment, 0, Head::decode)?;
        Ok((entries > 0).then(|| *times.start().max(&(times.end() - i64::from(u32::MAX)))))
    }

    /// Caches a group that has been read. Returns false if the read failed, or the pages are damaged or out of date.
    pub fn handle_read(&mut self, group: GroupId, result: disk::Result<Bytes>) -> bool {
        match result.map_err(LogError::from) {
            // The file may have been replaced before it was opened.
            _ if self.log.index_generation.load(SeqCst) != group.generation => {}
            Ok(pages) if file::check(&self.log.geometry, group.segment, group.at, &pages).is_ok() => {
                self.groups.insert(group, pages);
                self.oldest_first.push_back(group);
                return true;
            }
            Err(error) if !error.is_damage() => self.failures.push((group.segment, Some(error.to_string()))),
            _ => {
                self.ask_for_rebuild(group.segment);
                self.failures.push((group.segment, None));
            }
        }
        false
    }

    /// Evicts down to the budget, and lets the reads that have failed be tried again.
    pub fn trim(&mut self) {
        for group in self.oldest_first.drain(..self.oldest_first.len().saturating_sub(self.groups_max)) {
            self.groups.remove(&group);
        }
        self.failures.clear();
    }

    fn follow_generation(&mut self) -> Result<(), Need> {
        let generation = self.log.index_generation.load(SeqCst);
        if generation % 2 == 1 {
            return Err(Need::Rebuild);
        }
        self.generation = generation;
        Ok(())
    }

    fn row(&mut self, segment: Segment, key: QueueKey) -> Result<Option<Row>, Need> {
        let (mut low, mut high) = (1, 1 + self.slot(segment, 0, Head::decode)?.rows);
        while low < high {
            let middle = low.midpoint(high);
            let row = self.slot(segment, middle, Row::decode)?;
            match row.key.cmp(&key) {
                Ordering::Less => low = middle + 1,
                Ordering::Equal => return Ok(Some(row)),
                Ordering::Greater => high = middle,
            }
        }
        Ok(None)
    }

    fn slot<T>(&mut self, segment: Segment, slot: usize, decode: impl FnOnce(&[u8]) -> T) -> Result<T, Need> {
        self.slots(segment, slot..slot + 1, decode)
    }

    /// Decodes `slots`, which must lie in one page.
    fn slots<T>(
        &mut self,
        segment: Segment,
        slots: Range<usize>,
        decode: impl FnOnce(&[u8]) -> T,
    ) -> Result<T, Need> {
        let at = file::slot_at(slots.start);
        let group = GroupId { segment, generation: self.generation, at: at - at % GROUP_BYTES };
        if let Some(pages) = self.groups.get(&group) {
            let slots = pages.get(at - group.at..at - group.at + slots.len() * SLOT_BYTES);
            // Slots that are not there mean that the file is cut short.
            return slots.map(decode).ok_or_else(|| self.ask_for_rebuild(segment));
        }
        Err(match self.failures.iter().find(|(failed, _)| *failed == segment) {
            Some((_, Some(cause))) => Need::Failed(cause.clone()),
            Some((_, None)) => Need::Rebuild,
            None => Need::Read(group),
        })
    }

    fn ask_for_rebuild(&self, segment: Segment) -> Need {
        if self.log.rebuilds.push(segment).is_ok() {
            self.log.archiver_bell.ring();
        }
        Need::Rebuild
    }
}
