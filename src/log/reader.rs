//! A shard's reads of committed messages.
//!
//! No call blocks. One that lacks something starts the read and answers [`Miss::Pending`], and the caller asks
//! again after [`Reader::poll`] has reported progress. The frames that the shard wrote last and the stretches that
//! it read from disk have separate budgets, so a backlog cannot push out what live consumers need.

use std::ops::{AddAssign, Range};
use std::sync::Arc;

use bytes::Buf;
use rustc_hash::{FxHashMap, FxHashSet};

use super::cache::{Extents, OpenFiles};
use super::frame::Frame;
use super::index::keys::Search;
use super::index::pages::{GroupId, Need, Pages};
use super::index::{Entry, Tail};
use super::record::{ENVELOPE_BYTES, Record};
use super::{Log, LogError, Position, QueueKey, Segment, files};
use crate::runtime::buffer::BLOCK_BYTES;
use crate::runtime::disk::{File, Op, RING_DEPTH, Ring};
use crate::wire::message::Message;

const READS_MAX: usize = RING_DEPTH / 2;
/// Two stretches this close are read as one.
const GAP_BYTES_MAX: usize = 16 << 10;
const READ_BYTES_MAX: usize = 512 << 10;
const AHEAD_BYTES_MAX: usize = 1 << 20;
const AHEAD_ENTRIES_MAX: usize = 2048;

#[derive(Debug)]
pub enum Miss {
    Pending,
    Failed(String),
}

#[derive(Clone, Copy, Debug)]
pub struct CacheBudget {
    pub tail_bytes: usize,
    pub backlog_bytes: usize,
    pub index_bytes: usize,
}

/// The pairs are of the newest frames and of what came from disk.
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

#[derive(PartialEq)]
enum Read {
    Messages(Range<Position>),
    Index(GroupId),
}

pub struct Reader {
    log: Arc<Log>,
    ring: Box<dyn Ring>,
    tail: Extents,
    backlog: Extents,
    pages: Pages,
    segments: OpenFiles<File>,
    in_flight: FxHashMap<u64, (Read, usize)>,
    in_flight_bytes: usize,
    next_ticket: u64,
    /// Reads that failed in the last poll, for those who waited for them.
    failures: Vec<(Range<Position>, String)>,
    /// The queues that read ahead in this second, and how many did in the last. They share the backlog's budget.
    draining: (FxHashSet<QueueKey>, usize),
    figures: CacheFigures,
}

impl Reader {
    pub fn new(log: Arc<Log>, ring: Box<dyn Ring>, budget: CacheBudget) -> Reader {
        Reader {
            pages: Pages::new(log.clone(), budget.index_bytes),
            log,
            ring,
            tail: Extents::new(budget.tail_bytes),
            backlog: Extents::new(budget.backlog_bytes),
            segments: OpenFiles::default(),
            in_flight: FxHashMap::default(),
            in_flight_bytes: 0,
            next_ticket: 0,
            failures: Vec::new(),
            draining: Default::default(),
            figures: CacheFigures::default(),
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
        let waiting = self.in_flight.len();
        while !self.in_flight.is_empty()
            && let Some(completion) = self.ring.poll_completion()
        {
            let (read, len) = self.in_flight.remove(&completion.ticket).expect("a read for each ticket");
            self.in_flight_bytes -= len;
            match (read, completion.result) {
                (Read::Index(group), result) => self.pages.handle_read(group, result),
                (Read::Messages(range), Ok(bytes)) => self.backlog.insert(range.start, bytes),
                (Read::Messages(range), Err(error)) => self.failures.push((range, error.to_string())),
            }
        }
        self.in_flight.len() < waiting
    }

    pub fn figures(&self) -> CacheFigures {
        CacheFigures {
            held_bytes: [&self.tail, &self.backlog].map(|cache| cache.held_bytes as u64),
            ..self.figures
        }
    }

    /// Counts the messages of one answer under the cache that `first` came from.
    pub fn count_served(&mut self, first: &Entry, messages: usize) {
        let is_backlog = self.tail.get(first.position, first.len as usize).is_none();
        self.figures.served_messages[usize::from(is_backlog)] += messages as u64;
    }

    pub fn handle_second(&mut self) {
        self.draining.1 = std::mem::take(&mut self.draining.0).len();
        self.segments.close_below(self.log.start.get());
    }

    /// Replaces `out` with the entries of `offsets`, which are retained, or with as many of the first as are at hand.
    pub fn locate(
        &mut self,
        key: QueueKey,
        tail: &Tail,
        offsets: Range<u64>,
        out: &mut Vec<Entry>,
    ) -> Result<(), Miss> {
        out.clear();
        loop {
            let next = offsets.start + out.len() as u64;
            let wanted = offsets.end.saturating_sub(next) as usize;
            if wanted == 0 {
                return Ok(());
            } else if next >= tail.first() {
                out.extend(tail.from(next).take(wanted));
                return Ok(());
            }
            let miss = match self.pages.locate(key, next, wanted, out) {
                Ok(()) => continue,
                Err(need) => self.meet(need),
            };
            return if out.is_empty() { Err(miss) } else { Ok(()) };
        }
    }

    /// See [`Pages::find`].
    pub fn find(&mut self, segment: Segment, search: &Search) -> Result<Vec<Position>, Miss> {
        self.pages.find(segment, search).map_err(|need| self.meet(need))
    }

    /// See [`Pages::oldest_ms`].
    pub fn oldest_ms(&mut self, segment: Segment) -> Result<Option<i64>, Miss> {
        self.pages.oldest_ms(segment).map_err(|need| self.meet(need))
    }

    /// The record at any position, if one is there that is committed, retained and intact.
    pub fn record(&mut self, position: Position) -> Result<Option<Record<'_>>, Miss> {
        let Some(envelope) = self.stretch(position, ENVELOPE_BYTES) else { return Ok(None) };
        self.load(&[envelope])?;
        let len = self.cached(&envelope).map_or(0, |bytes| (&bytes[4..]).get_u32() as usize);
        let Some(whole) = self.stretch(position, len) else { return Ok(None) };
        self.load(&[whole])?;
        let record = self.cached(&whole).and_then(|bytes| Record::decode(bytes, position));
        Ok(record.filter(|record| record.is_intact(&self.log.geometry)))
    }

    /// Starts to read records that [`Reader::record`] will be asked for, given their positions and rough lengths.
    pub fn prefetch(&mut self, records: impl Iterator<Item = (Position, usize)>) {
        let missing = records.filter_map(|(position, len)| {
            self.stretch(position, ENVELOPE_BYTES).filter(|envelope| !self.is_cached(envelope))?;
            self.stretch(position, len.min(self.readable_end(position) - position))
        });
        let mut entries: Vec<_> = missing.collect();
        entries.sort_unstable_by_key(|entry| entry.position);
        // A failure is met again, and reported, by the read that needs the record.
        let _ = self.fetch(&entries);
    }

    /// Lets the newest frames make way for something else that needs their memory.
    pub fn set_tail_budget(&mut self, bytes: usize) {
        self.tail.budget_bytes = bytes;
        self.tail.trim();
    }

    /// Starts to read the messages of `entries` that are not in memory, and says how many of the first ones are.
    ///
    /// Waiting for all of them could last for ever: in a small cache, the last would push out the first.
    pub fn load(&mut self, entries: &[Entry]) -> Result<usize, Miss> {
        let ready = entries.iter().take_while(|entry| self.is_cached(entry)).count();
        let Some(missing) = entries.get(ready) else { return Ok(ready) };
        let failure = self.failures.iter().find(|(range, _)| range.contains(&missing.position));
        let failure = failure.map(|(_, error)| error.clone());
        let failure = failure.or_else(|| self.fetch(&entries[ready..]).err().map(|error| error.to_string()));
        match failure {
            _ if ready > 0 => Ok(ready),
            Some(error) if !self.is_being_read(missing) => Err(Miss::Failed(error)),
            _ => Err(Miss::Pending),
        }
    }

    /// A message that [`Reader::load`] has just reported ready. What came from disk is checked first.
    pub fn message(&self, key: QueueKey, offset: u64, entry: &Entry) -> Option<Message<'_>> {
        let record = |bytes| Record::decode(bytes, entry.position);
        let record = match self.tail.get(entry.position, entry.len as usize) {
            Some(bytes) => record(bytes)?,
            None => record(self.backlog.get(entry.position, entry.len as usize)?)
                .filter(|record| record.is_intact(&self.log.geometry))?,
        };
        let message = Message::decode(&mut record.payload())?;
        let place = message.place();
        let is_the_one = record.is_queued()
            && (record.topic, place.queue_id, place.queue_offset) == (key.topic, key.queue, offset);
        is_the_one.then_some(message)
    }

    /// Says what is wrong where a record should have been found, and forgets the bad bytes.
    pub fn damage_at(&mut self, position: Position) -> LogError {
        self.backlog.discard(position);
        let file = files::segment(self.log.geometry.segment(position));
        LogError::damaged(file, format!("the record at position {position} is not intact"))
    }

    /// If `last` came from disk, starts to read the `wanted` messages among those at `offsets`, which follow it.
    pub fn read_ahead(
        &mut self,
        key: QueueKey,
        tail: &Tail,
        last: &Entry,
        offsets: Range<u64>,
        wanted: impl Fn(&Entry) -> bool,
    ) {
        if offsets.is_empty() || self.tail.get(last.position, last.len as usize).is_some() {
            return;
        }
        self.draining.0.insert(key);
        let share = self.backlog.budget_bytes / 4 / self.draining.0.len().max(self.draining.1);
        let count = (share.min(AHEAD_BYTES_MAX) / last.len as usize).min(AHEAD_ENTRIES_MAX) as u64;
        let end = offsets.end.min(offsets.start + count);
        // While the middle of the window is at hand there is no hurry, and later reads will be larger.
        let middle = offsets.start.midpoint(end);
        let mut entries = Vec::new();
        if self.locate(key, tail, middle..end.min(middle + 1), &mut entries).is_ok()
            && entries.iter().any(|entry| !self.is_cached(entry) && !self.is_being_read(entry))
            && self.locate(key, tail, offsets.start..end, &mut entries).is_ok()
        {
            entries.retain(wanted);
            // A failure is met again, and reported, by the pull that needs these messages.
            let _ = self.fetch(&entries);
        }
    }

    /// Starts what a search of the index files needs.
    fn meet(&mut self, need: Need) -> Miss {
        match need {
            Need::Read { group, file, len } => {
                if !self.in_flight.values().any(|(read, _)| *read == Read::Index(group)) {
                    self.start(Read::Index(group), &file, group.at as u64, len);
                }
                Miss::Pending
            }
            Need::Rebuild => Miss::Pending,
            Need::Failed(error) => Miss::Failed(error.to_string()),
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
        [&self.tail, &self.backlog].iter().find_map(|cache| cache.get(entry.position, entry.len as usize))
    }

    fn is_cached(&self, entry: &Entry) -> bool {
        self.cached(entry).is_some()
    }

    fn is_being_read(&self, entry: &Entry) -> bool {
        let covers = |range: &Range<Position>| range.start <= entry.position && entry.end() <= range.end;
        self.in_flight.values().any(|(read, _)| matches!(read, Read::Messages(range) if covers(range)))
    }

    /// Starts reads for the entries that are neither cached nor on their way, as far as the limits allow.
    fn fetch(&mut self, entries: &[Entry]) -> Result<(), LogError> {
        let geometry = self.log.geometry;
        let mut ranges: Vec<Range<Position>> = Vec::new();
        for entry in entries.iter().filter(|entry| !self.is_cached(entry) && !self.is_being_read(entry)) {
            let start = Position(entry.position.0 - entry.position.0 % BLOCK_BYTES as u64);
            let end = Position(entry.end().0.next_multiple_of(BLOCK_BYTES as u64));
            match ranges.last_mut() {
                Some(range)
                    if start - range.end <= GAP_BYTES_MAX
                        && end - range.start <= READ_BYTES_MAX.min(self.backlog.budget_bytes / 4)
                        && end <= geometry.segment_end(range.start) =>
                {
                    range.end = range.end.max(end);
                }
                _ => ranges.push(start..end),
            }
        }
        for range in ranges {
            let segment = geometry.segment(range.start);
            let file =
                self.segments.get_or_open(segment, || self.log.disk.open(&files::segment(segment)))?.clone();
            let (at, len) = (segment.offset_of(range.start), range.end - range.start);
            if !self.start(Read::Messages(range), &file, at, len) {
                break;
            }
        }
        Ok(())
    }

    fn start(&mut self, read: Read, file: &File, at: u64, len: usize) -> bool {
        let has_room =
            self.in_flight.len() < READS_MAX && self.in_flight_bytes + len <= self.backlog.budget_bytes / 4;
        if !has_room && !self.in_flight.is_empty() {
            return false;
        }
        self.next_ticket += 1;
        self.in_flight.insert(self.next_ticket, (read, len));
        self.in_flight_bytes += len;
        self.figures.read_bytes += len as u64;
        self.ring.submit(self.next_ticket, file, Op::Read { at, len });
        true
    }
}
