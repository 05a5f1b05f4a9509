//! A shard's reads of committed messages.
//!
//! No call blocks. One that lacks something starts the read and answers [`Miss::Pending`], and the caller asks
//! again after [`LogReader::poll`] has reported progress. The frames that the shard wrote last and the stretches that
//! it read from disk have separate budgets, so a backlog cannot push out what live consumers need. What has left
//! the disk is read from the `tier`, within the backlog's budget.

mod ahead;
mod cache;
mod cursor;
mod disk_reads;
mod index_pages;
mod miss;
mod tier;

use std::ops::{AddAssign, Range};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::task::Waker;

use ahead::Drains;
use bytes::Buf;
pub use cursor::Cursor;
use disk_reads::{DiskReads, Read, Source, Urgency};

use super::format::{ENVELOPE_BYTES, Frame, Record};
use super::index::keys::Search;
use super::index::{Entry, Tail};
use super::{Log, LogError, Position, QueueKey, Segment};
use crate::model::QueueOffset;
use crate::runtime::buffer::BLOCK_BYTES;
use crate::runtime::{DiskError, Ring};
use cache::Extents;
use index_pages::{GROUP_BYTES, IndexPages, Need};
pub use miss::{Medium, Miss};
use tier::TierReader;

/// Two stretches this close are read as one.
const GAP_BYTES_MAX: usize = 16 << 10;
const READ_BYTES_MAX: usize = 512 << 10;
/// A search by key reads this many index files at once.
const INDEXES_AHEAD: usize = 16;
/// Each single record takes a request of its own to the tier.
const TIER_RECORDS_AHEAD: usize = 32;

/// The memory for one shard's caches: of the frames that it wrote last, of what it read from disk, and of index pages.
#[derive(Clone, Copy, Debug)]
pub struct CacheBudget {
    pub tail_bytes: usize,
    pub backlog_bytes: usize,
    pub index_bytes: usize,
}

/// A reader's metrics. Each pair holds the figure for the tail cache, and then that for the backlog cache.
#[derive(Clone, Copy, Debug, Default)]
pub struct CacheFigures {
    pub held_bytes: [u64; 2],
    pub served_messages: [u64; 2],
    pub read_bytes: u64,
}

impl AddAssign for CacheFigures {
    fn add_assign(&mut self, other: CacheFigures) {
        for cache in 0..2 {
            self.held_bytes[cache] += other.held_bytes[cache];
            self.served_messages[cache] += other.served_messages[cache];
        }
        self.read_bytes += other.read_bytes;
    }
}

/// One shard's access to committed records and to the index files. It owns the shard's caches and its reads from disk.
///
/// A pull calls [`LogReader::locate`] to turn offsets into entries, [`LogReader::load`] to bring their records into memory,
/// and then takes the messages from a [`LogReader::cursor`].
pub struct LogReader {
    log: Arc<Log>,
    disk_reads: DiskReads,
    /// The frames that this shard wrote last.
    tail: Extents,
    /// What this shard has read from disk.
    backlog: Extents,
    pages: IndexPages,
    tier: TierReader,
    /// Reads that failed in the last poll, for those who waited for them.
    failures: Vec<(Range<Position>, DiskError)>,
    /// The queues that are being read from disk, which share the backlog's budget.
    drains: Drains,
    figures: CacheFigures,
    /// The log's count of restorations when the backlog cache was last dropped.
    restorations: u64,
}

impl LogReader {
    /// The `waker` must ring the same bell as the ring does.
    pub fn new(log: Arc<Log>, ring: Box<dyn Ring>, waker: Waker, budget: CacheBudget) -> LogReader {
        LogReader {
            tier: TierReader::new(log.clone(), waker, budget.backlog_bytes / 2),
            pages: IndexPages::new(log.clone(), budget.index_bytes),
            log,
            disk_reads: DiskReads::new(ring, budget.backlog_bytes / 4),
            tail: Extents::new(budget.tail_bytes),
            backlog: Extents::new(budget.backlog_bytes),
            failures: Vec::new(),
            drains: Drains::default(),
            figures: CacheFigures::default(),
            restorations: 0,
        }
    }

    /// Keeps a committed frame for the consumers that are about to ask for it.
    pub fn keep(&mut self, frame: Frame) {
        self.tail.insert(frame.position(), frame.bytes);
        self.tail.trim();
    }

    /// Takes in finished reads, and tells whether there were any. They stay cached at least until the next poll.
    pub fn poll(&mut self) -> bool {
        self.backlog.trim();
        self.pages.trim();
        self.failures.clear();
        let mut has_read = false;
        while let Some(completion) = self.disk_reads.poll_completion() {
            has_read = true;
            match completion {
                (Read::Index(group), result) => {
                    if !self.pages.handle_read(group, result) {
                        self.disk_reads.close(group.segment);
                    }
                }
                (Read::Messages(range), Ok(bytes)) => self.backlog.insert(range.start, bytes),
                (Read::Messages(range), Err(error)) => self.failures.push((range, error)),
            }
        }
        has_read
    }

    /// The same for the reads of the tier.
    pub fn poll_tier(&mut self) -> bool {
        self.tier.poll()
    }

    pub fn figures(&self) -> CacheFigures {
        CacheFigures {
            held_bytes: [self.tail.held_bytes, self.backlog.held_bytes + self.tier.held_bytes()]
                .map(|bytes| bytes as u64),
            ..self.figures
        }
    }

    /// Counts the messages of one answer under the cache that `first` came from.
    pub fn count_served(&mut self, first: &Entry, messages: usize) {
        let is_backlog = self.tail.get(first.position, first.len as usize).is_none();
        self.figures.served_messages[usize::from(is_backlog)] += messages as u64;
    }

    /// Call once a second. Closes expired files, and drops what was cached from a segment that has been mended since.
    pub fn handle_second(&mut self) {
        self.drains.handle_second();
        self.tier.handle_second();
        self.disk_reads.close_below(self.log.start.get());
        let restorations = self.log.damage.restorations.load(SeqCst);
        if std::mem::replace(&mut self.restorations, restorations) != restorations {
            self.backlog = Extents::new(self.backlog.budget_bytes);
            self.disk_reads.close_below(Position(u64::MAX));
        }
    }

    /// Replaces `out` with the entries of `offsets`, which are retained, or with as many of the first as are at hand.
    pub fn locate(
        &mut self,
        key: QueueKey,
        tail: &Tail,
        offsets: Range<QueueOffset>,
        out: &mut Vec<Entry>,
    ) -> Result<(), Miss> {
        out.clear();
        loop {
            let next = offsets.start + out.len() as u64;
            let mut wanted = offsets.end.count_from(next) as usize;
            match tail.gap_from(next) {
                _ if wanted == 0 => return Ok(()),
                Some(gap) if gap.from <= next => {
                    out.extend(std::iter::repeat_n(
                        gap.entry(),
                        wanted.min(gap.to.count_from(next) as usize),
                    ));
                    continue;
                }
                Some(gap) => wanted = wanted.min(gap.from.count_from(next) as usize),
                None => {}
            }
            if next < tail.local_offset() {
                match self.tier.locate(
                    key,
                    next,
                    wanted.min(tail.local_offset().count_from(next) as usize),
                    out,
                ) {
                    Ok(()) => continue,
                    Err(miss) => return if out.is_empty() { Err(miss) } else { Ok(()) },
                }
            } else if next >= tail.first() {
                out.extend(tail.from(next).take(wanted));
                return Ok(());
            }
            let miss = match self.pages.locate(key, next, wanted, out) {
                Ok(()) => continue,
                Err(need) => self.handle_need(need),
            };
            return if out.is_empty() { Err(miss) } else { Ok(()) };
        }
    }

    /// Moves the search past the indexed segments whose times rule them out, and returns the next one, if any is left.
    /// The positions are those of [`IndexPages::find`].
    pub fn find(&mut self, search: &mut Search) -> Result<Option<(Segment, Vec<Position>)>, Miss> {
        let Some(&segment) = self.segments_for(search, 1).first() else {
            search.before = search.before.min(self.log.start.get());
            return self.tier.find(search);
        };
        search.before = search.before.min(self.log.geometry.segment_end(segment.0));
        let found = self.pages.find(segment, search).map_err(|need| self.handle_need(need))?;
        Ok(Some((segment, found)))
    }

    /// Starts the reads of index files that the next calls of [`LogReader::find`] will need. Returns up to `count` of the
    /// positions that they will find, as far as those are known by now.
    pub fn find_ahead(&mut self, search: &Search, count: usize) -> Vec<Position> {
        let mut positions = Vec::new();
        for segment in self.segments_for(search, INDEXES_AHEAD) {
            if positions.len() >= count {
                break;
            }
            let mut there = search.clone();
            there.before = there.before.min(self.log.geometry.segment_end(segment.0));
            match self.pages.find(segment, &there) {
                Ok(found) => positions.extend(found),
                // A failure is met again, and reported, when the search gets there.
                Err(need) => _ = self.handle_need(need),
            }
        }
        positions.truncate(count);
        positions
    }

    /// The next `count` segments that may hold what a search is after, newest first.
    fn segments_for(&self, search: &Search, count: usize) -> Vec<Segment> {
        let (start, segment_bytes) = (self.log.start.get(), self.log.geometry.segment_bytes);
        let numbers = 0..(search.before - start).div_ceil(segment_bytes);
        let segments = numbers.rev().map(|number| Segment(start + number * segment_bytes));
        self.log.times.select(segments, &search.times, count)
    }

    /// See [`IndexPages::oldest_ms`].
    pub fn oldest_ms(&mut self, segment: Segment) -> Result<Option<i64>, Miss> {
        self.pages.oldest_ms(segment).map_err(|need| self.handle_need(need))
    }

    /// The record at any position, if one is there that is committed, retained and intact.
    pub fn record(&mut self, position: Position) -> Result<Option<Record<'_>>, Miss> {
        if position < self.log.start.get() {
            self.tier.load(position)?;
            return Ok(self.tier.cached(position).and_then(|bytes| Record::decode(bytes, position)));
        }
        let Some(envelope) = self.stretch(position, ENVELOPE_BYTES) else { return Ok(None) };
        self.load(&[envelope])?;
        let len = self.cached(&envelope).map_or(0, |bytes| (&bytes[4..]).get_u32() as usize);
        let Some(whole) = self.stretch(position, len) else { return self.no_record(position) };
        self.load(&[whole])?;
        let record = self.cached(&whole).and_then(|bytes| Record::decode(bytes, position));
        if !record.is_some_and(|record| record.is_intact(&self.log.geometry)) {
            return self.no_record(position);
        }
        Ok(self.cached(&whole).and_then(|bytes| Record::decode(bytes, position)))
    }

    /// The answer when no intact record is at `position`. It is a failure while a peer could still supply the record,
    /// so that the caller does not give the record up for lost.
    fn no_record(&mut self, position: Position) -> Result<Option<Record<'static>>, Miss> {
        if self.log.damage.awaits_peer(self.log.geometry.segment(position)) {
            return Err(Miss::Failed(self.damage_at(position).to_string()));
        }
        Ok(None)
    }

    /// Starts to read records that [`LogReader::record`] will be asked for, given their positions and rough lengths.
    pub fn prefetch(&mut self, records: impl Iterator<Item = (Position, usize)>) {
        let (in_tier, on_disk): (Vec<_>, Vec<_>) =
            records.partition(|(position, _)| *position < self.log.start.get());
        in_tier.into_iter().take(TIER_RECORDS_AHEAD).for_each(|(position, _)| self.tier.prefetch(position));
        let missing = on_disk.into_iter().filter_map(|(position, len)| {
            self.stretch(position, ENVELOPE_BYTES).filter(|envelope| !self.is_cached(envelope))?;
            self.stretch(position, len.min(self.readable_end(position) - position))
        });
        let mut entries: Vec<_> = missing.collect();
        entries.sort_unstable_by_key(|entry| entry.position);
        self.fetch(&entries, Urgency::Ahead);
    }

    /// Resizes the tail cache, so that something else can borrow its memory.
    pub fn set_budgets(&mut self, tail_bytes: usize, backlog_bytes: usize) {
        self.tier.set_budget(backlog_bytes / 2);
        self.backlog.budget_bytes = backlog_bytes - self.tier.held_bytes().min(backlog_bytes / 2);
        self.tail.budget_bytes = tail_bytes;
        self.tail.trim();
    }

    /// Starts to read the messages of `entries` that are not in memory, and says how many of the first ones are.
    ///
    /// Waiting for all of them could last for ever: in a small cache, the last would push out the first.
    pub fn load(&mut self, entries: &[Entry]) -> Result<usize, Miss> {
        let mut cursor = self.cursor();
        let ready = entries.iter().take_while(|entry| cursor.seek(entry).is_some()).count();
        let Some(missing) = entries.get(ready) else { return Ok(ready) };
        if missing.position < self.log.start.get() {
            // Its segment has left the disk since it was located.
            return match self.tier.load(missing.position) {
                _ if ready > 0 => Ok(ready),
                Err(miss) => Err(miss),
                Ok(_) => Err(Miss::Failed("the message has just expired".into())),
            };
        }
        self.disk_reads.hurry(missing.position);
        let failed = self.failures.iter().filter(|(range, _)| range.contains(&missing.position));
        let failure = match failed.min_by_key(|(range, _)| (*range != blocks_of(missing), range.start)) {
            // The fault may lie in what was only read along with it.
            Some((range, error)) if error.is_failed_read() && *range != blocks_of(missing) => {
                self.fetch(std::slice::from_ref(missing), Urgency::Awaited);
                None
            }
            Some((_, error)) => Some(self.explain(missing.position, error)),
            None => {
                self.fetch(&entries[ready..], Urgency::Awaited);
                None
            }
        };
        match failure {
            _ if ready > 0 => Ok(ready),
            Some(cause) if !self.is_being_read(missing) => Err(Miss::Failed(cause)),
            _ => Err(Miss::Pending(Medium::Disk)),
        }
    }

    /// Says why `position` could not be read, and reports damage if the file is at fault.
    fn explain(&self, position: Position, error: &DiskError) -> String {
        if error.is_failed_read() {
            self.log.damage_at(position, &format!("a read failed: {}", error.cause)).to_string()
        } else if error.is_not_found() {
            self.log.damage_at(position, "the file is missing").to_string()
        } else {
            error.to_string()
        }
    }

    /// A cursor for the messages that [`LogReader::load`] has just reported ready.
    pub fn cursor(&self) -> Cursor<'_> {
        Cursor::new(self)
    }

    /// Says what is wrong where a record should have been found, and forgets the bad bytes.
    pub fn damage_at(&mut self, position: Position) -> LogError {
        self.backlog.discard(position);
        self.disk_reads.close(self.log.geometry.segment(position));
        self.log.damage_at(position, "a record is not intact")
    }

    fn read_bytes_max(&self) -> usize {
        READ_BYTES_MAX.min(self.backlog.budget_bytes / 4)
    }

    /// Starts what a search of the index files needs.
    fn handle_need(&mut self, need: Need) -> Miss {
        match need {
            Need::Read(group) => {
                if !self.disk_reads.has(&Read::Index(group)) {
                    let source = Source::Index(group.segment, group.generation);
                    self.start(Read::Index(group), source, group.at as u64, GROUP_BYTES, Urgency::Awaited);
                }
                Miss::Pending(Medium::Disk)
            }
            Need::Rebuild => Miss::Pending(Medium::Disk),
            Need::Failed(cause) => Miss::Failed(cause),
        }
    }

    /// An entry for `len` bytes that no index vouches for, if a record could lie there.
    fn stretch(&self, position: Position, len: usize) -> Option<Entry> {
        let fits = (self.log.start.get()..self.log.committed.get()).contains(&position)
            && (ENVELOPE_BYTES..=self.log.geometry.frame_bytes_max()).contains(&len)
            && position + len <= self.readable_end(position);
        fits.then_some(Entry { position, len: len as u32, tag_hash: 0, store_ms: 0 })
    }

    fn readable_end(&self, position: Position) -> Position {
        self.log.committed.get().min(self.log.geometry.segment_end(position))
    }

    fn cached(&self, entry: &Entry) -> Option<&[u8]> {
        self.cursor().seek(entry)
    }

    fn is_cached(&self, entry: &Entry) -> bool {
        self.cached(entry).is_some()
    }

    fn is_being_read(&self, entry: &Entry) -> bool {
        self.disk_reads.covering(entry.position..entry.end()).is_some()
    }

    /// Starts reads for the entries that are neither cached nor on their way, and tells whether all had room.
    fn fetch(&mut self, entries: &[Entry], urgency: Urgency) -> bool {
        for range in self.missing(entries) {
            let segment = self.log.geometry.segment(range.start);
            let (at, len) = (segment.offset_of(range.start), range.end - range.start);
            if !self.start(Read::Messages(range), Source::Segment(segment), at, len, urgency) {
                return false;
            }
        }
        true
    }

    /// Each entry lies whole in one range, so two ranges can share a block.
    fn missing(&self, entries: &[Entry]) -> Vec<Range<Position>> {
        let bytes_max = self.read_bytes_max();
        let (mut cursor, mut coming) = (self.cursor(), Position(0)..Position(0));
        let mut ranges: Vec<Range<Position>> = Vec::new();
        for entry in entries {
            let holds = |range: &Range<Position>| range.start <= entry.position && entry.end() <= range.end;
            if holds(&coming) || ranges.last().is_some_and(holds) || cursor.seek(entry).is_some() {
                continue;
            } else if let Some(range) = self.disk_reads.covering(entry.position..entry.end()) {
                coming = range;
                continue;
            }
            let Range { start, end } = blocks_of(entry);
            let is_near = |range: &&mut Range<Position>| {
                start - range.end <= GAP_BYTES_MAX && end <= self.log.geometry.segment_end(range.start)
            };
            match ranges.last_mut().filter(is_near) {
                Some(range) if end - range.start <= bytes_max => range.end = range.end.max(end),
                _ => ranges.push(start..end),
            }
        }
        ranges
    }

    fn start(&mut self, read: Read, source: Source, at: u64, len: usize, urgency: Urgency) -> bool {
        let has_room = self.disk_reads.start(read, source, at, len, urgency);
        if has_room {
            self.figures.read_bytes += len as u64;
        }
        has_room
    }
}

fn blocks_of(entry: &Entry) -> Range<Position> {
    let block = BLOCK_BYTES as u64;
    Position(entry.position.0 - entry.position.0 % block)..Position(entry.end().0.next_multiple_of(block))
}
