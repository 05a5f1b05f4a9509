//! A shard's view of the index files: searches them through a cache of pages, without ever blocking on a read.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use bytes::{Buf, Bytes};
use rustc_hash::FxHashMap;

use super::Entry;
use super::file::{self, Head, KEYS_PER_SLOT, Row, SLOT_BYTES};
use super::keys::{self, Search};
use crate::log::cache::OpenFiles;
use crate::log::{Log, LogError, Position, QueueKey, Segment, files};
use crate::runtime::buffer::BLOCK_BYTES;
use crate::runtime::disk::{self, File};

/// Pages are read and cached in groups of this size.
const GROUP_BYTES: usize = 4 * BLOCK_BYTES;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct GroupId {
    segment: Segment,
    generation: u64,
    pub at: usize,
}

/// What a search needs before it can go on.
pub enum Need {
    Read {
        group: GroupId,
        file: File,
        len: usize,
    },
    /// The archivist has been asked for it.
    Rebuild,
    Failed(LogError),
}

pub struct Pages {
    log: Arc<Log>,
    /// With their sizes.
    open: OpenFiles<(File, usize)>,
    /// The log's index generation when the open files were opened.
    generation: u64,
    groups: FxHashMap<GroupId, Bytes>,
    oldest_first: VecDeque<GroupId>,
    groups_max: usize,
    /// Where the last search ended. The next mostly ends there too.
    hint: Position,
}

impl Pages {
    pub fn new(log: Arc<Log>, budget_bytes: usize) -> Pages {
        let groups_max = (budget_bytes / (GROUP_BYTES + BLOCK_BYTES)).max(128);
        let (groups, oldest_first) = Default::default();
        Pages {
            log,
            open: OpenFiles::default(),
            generation: 0,
            groups,
            oldest_first,
            groups_max,
            hint: Position(0),
        }
    }

    /// Appends up to `max` entries from `offset` on, all from one file. It may append some and still fail.
    pub fn locate(
        &mut self,
        key: QueueKey,
        offset: u64,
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
                    let first = row.start as usize + (offset - row.first) as usize;
                    let count = max.min((row.end() - offset) as usize);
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
        let known = self.log.damage.spots().range(..=after).next_back().map(|(_, spot)| spot.at);
        let position = known.unwrap_or(start + low.saturating_sub(1) * segment_bytes);
        Err(Need::Failed(self.log.damage_at(position, &format!("or near it, offset {offset} is missing"))))
    }

    /// The newest positions in an indexed segment that the search may be after: [`keys::ROUND`] for each hash at most.
    pub fn find(&mut self, segment: Segment, search: &Search) -> Result<Vec<Position>, Need> {
        self.follow_generation()?;
        let (head, mut found) = (self.slot(segment, 0, Head::decode)?, Vec::new());
        if head.times.end() < search.times.start() || search.times.end() < head.times.start() {
            return Ok(found);
        }
        let mut key_at = |index: usize| {
            let (slot, at) = (head.first_key_slot() + index / KEYS_PER_SLOT, index % KEYS_PER_SLOT * 8);
            self.slot(segment, slot, |slot| (&slot[at..]).get_u64())
        };
        for hash in search.hashes {
            let bound = u64::from(hash) << 32 | segment.offset_of(search.before);
            let end = keys::count_below(bound, head.keys, &mut key_at)?;
            for index in (end.saturating_sub(keys::ROUND)..end).rev() {
                match key_at(index)? {
                    key if key >> 32 == u64::from(hash) => found.push(segment.0 + key as u32 as usize),
                    _ => break,
                }
            }
        }
        Ok(found)
    }

    /// When an indexed segment's first message was stored, if it has one.
    pub fn oldest_ms(&mut self, segment: Segment) -> Result<Option<i64>, Need> {
        self.follow_generation()?;
        let Head { entries, times, .. } = self.slot(segment, 0, Head::decode)?;
        Ok((entries > 0).then(|| *times.start().max(&(times.end() - i64::from(u32::MAX)))))
    }

    pub fn handle_read(&mut self, group: GroupId, result: disk::Result<Bytes>) {
        match result {
            Ok(pages) if file::check(&self.log.geometry, group.segment, group.at, &pages).is_ok() => {
                self.groups.insert(group, pages);
                self.oldest_first.push_back(group);
            }
            _ => drop(self.ask_for_rebuild(group.segment)),
        }
    }

    /// Evicts down to the budget, and closes the files of expired segments.
    pub fn trim(&mut self) {
        for group in self.oldest_first.drain(..self.oldest_first.len().saturating_sub(self.groups_max)) {
            self.groups.remove(&group);
        }
        self.open.close_below(self.log.start.get());
    }

    fn follow_generation(&mut self) -> Result<(), Need> {
        let generation = self.log.index_generation.load(SeqCst);
        if generation % 2 == 1 {
            return Err(Need::Rebuild);
        } else if generation != self.generation {
            (self.generation, self.open) = (generation, OpenFiles::default());
        }
        Ok(())
    }

    fn row(&mut self, segment: Segment, key: QueueKey) -> Result<Option<Row>, Need> {
        let (mut low, mut high) = (1, 1 + self.slot(segment, 0, Head::decode)?.rows);
        while low < high {
            let middle = low.midpoint(high);
            let row = self.slot(segment, middle, Row::decode)?;
            match row.key.cmp(&key) {
                std::cmp::Ordering::Less => low = middle + 1,
                std::cmp::Ordering::Equal => return Ok(Some(row)),
                std::cmp::Ordering::Greater => high = middle,
            }
        }
        Ok(None)
    }

    fn slot<T>(&mut self, segment: Segment, slot: usize, decode: impl FnOnce(&[u8]) -> T) -> Result<T, Need> {
        self.slots(segment, slot..slot + 1, decode)
    }

    /// They lie in one page.
    fn slots<T>(
        &mut self,
        segment: Segment,
        slots: Range<usize>,
        decode: impl FnOnce(&[u8]) -> T,
    ) -> Result<T, Need> {
        let at = file::slot_at(slots.start);
        let group = GroupId { segment, generation: self.generation, at: at - at % GROUP_BYTES };
        if let Some(slot) = self
            .groups
            .get(&group)
            .and_then(|pages| pages.get(at - group.at..at - group.at + slots.len() * SLOT_BYTES))
        {
            return Ok(decode(slot));
        }
        let disk = &self.log.disk;
        let opened = self.open.get_or_open(segment, || {
            let file = disk.open(&files::index(segment))?;
            disk.size(&file).map(|size| (file, size as usize / BLOCK_BYTES * BLOCK_BYTES))
        });
        Err(match opened.cloned().map_err(LogError::from) {
            _ if self.log.index_generation.load(SeqCst) != self.generation => Need::Rebuild,
            Ok((file, size)) if at < size => {
                Need::Read { group, file, len: GROUP_BYTES.min(size - group.at) }
            }
            Err(error) if !error.is_missing_file() => Need::Failed(error),
            _ => self.ask_for_rebuild(segment),
        })
    }

    fn ask_for_rebuild(&mut self, segment: Segment) -> Need {
        self.open.close(segment);
        if self.log.rebuilds.push(segment).is_ok() {
            self.log.archivist_bell.ring();
        }
        Need::Rebuild
    }
}
