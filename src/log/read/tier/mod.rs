//! A shard's reads of the messages that have left the disk. Like those from disk, none of them blocks.
//!
//! The tier has no index entries of its own. To locate an offset is to read its whole chunk, and the entries are then made
//! from the records.

mod cache;
mod fetcher;
mod search;

use std::ops::Range;
use std::sync::Arc;
use std::task::Waker;

use rustc_hash::FxHashMap;

use super::disk_reads::Urgency;
use super::miss::Miss;
use crate::log::index::Entry;
use crate::log::index::keys::Search;
use crate::log::tier::manifest::Row;
use crate::log::tier::pages::TableId;
use crate::log::{Log, Position, QueueKey, Segment};
use crate::model::QueueOffset;
use fetcher::{Fetcher, Want};

/// The widest window that is read ahead of one queue. The last request can end beyond it.
const AHEAD_BYTES_MAX: usize = 8 << 20;
/// A request to the store costs about as much as moving 512 KiB, so read-ahead asks for up to this many chunks with one.
const CHUNKS_PER_REQUEST: usize = 4;
/// How many manifests are read at once, ahead of a queue or of a search by key.
const MANIFESTS_AHEAD: usize = 8;
/// A search by key needs about half this many groups of pages for each pack, so what it reads ahead stays in the cache.
const GROUPS_PER_PACK: usize = 6;
/// After this many seconds without a read, a queue's place is forgotten. With the last one, the cache is freed.
const IDLE_SECONDS_MAX: u32 = 10;

/// One shard's access to the tier.
pub(super) struct TierReader {
    fetcher: Fetcher,
    places: FxHashMap<QueueKey, Place>,
    /// How many queues were read ahead of in the last second. They share the memory for that.
    draining: usize,
    idle_seconds: u32,
}

/// Where a queue is being read.
#[derive(Default)]
struct Place {
    /// The segment in which its last search ended. The next mostly ends there too.
    segment: Option<Segment>,
    /// The offsets that have been read ahead, and the segment in which they end.
    ahead: Range<QueueOffset>,
    ahead_segment: Option<Segment>,
    idle_seconds: u32,
}

impl TierReader {
    pub fn new(log: Arc<Log>, waker: Waker, budget_bytes: usize) -> TierReader {
        let fetcher = Fetcher::new(log, waker, budget_bytes);
        TierReader { fetcher, places: FxHashMap::default(), draining: 0, idle_seconds: 0 }
    }

    pub fn poll(&mut self) -> bool {
        let has_read = self.fetcher.poll();
        if has_read {
            self.idle_seconds = 0;
        }
        has_read
    }

    pub fn held_bytes(&self) -> usize {
        self.fetcher.cache.held_bytes()
    }

    pub fn set_budget(&mut self, bytes: usize) {
        self.fetcher.budget_bytes = bytes;
    }

    pub fn handle_second(&mut self) {
        self.draining =
            self.places.values().filter(|it| it.idle_seconds == 0 && !it.ahead.is_empty()).count();
        self.places.values_mut().for_each(|place| place.idle_seconds += 1);
        self.places.retain(|_, place| place.idle_seconds <= IDLE_SECONDS_MAX);
        self.idle_seconds = self.idle_seconds.saturating_add(1);
        if self.places.is_empty() && self.idle_seconds > IDLE_SECONDS_MAX {
            self.fetcher.cache = Default::default();
        }
    }

    /// A record that is in memory.
    pub fn cached(&self, position: Position) -> Option<&[u8]> {
        self.fetcher.cache.record(position)
    }

    /// Appends up to `max` entries from `offset` on, all from one chunk. Their records are then in memory too.
    pub fn locate(
        &mut self,
        key: QueueKey,
        offset: QueueOffset,
        max: usize,
        out: &mut Vec<Entry>,
    ) -> Result<(), Miss> {
        if let Some(entries) = self.fetcher.cache.entries(key, offset) {
            out.extend_from_slice(&entries[..max.min(entries.len())]);
            return Ok(());
        }
        let place = self.places.entry(key).or_default();
        place.idle_seconds = 0;
        let (segment, row) = self.fetcher.find_chunk(key, offset, place.segment)?;
        place.segment = Some(segment);
        Err(self.fetcher.request(Want::Chunk(row), TableId { segment, object: row.pack }, row.bytes()))
    }

    /// Starts to read the chunks of the first of `offsets`, whose messages have about `message_bytes` each.
    pub fn read_ahead(&mut self, key: QueueKey, offsets: Range<QueueOffset>, message_bytes: usize) {
        let window_bytes =
            (self.fetcher.budget_bytes / 2 / self.draining.max(self.places.len().min(8)).max(1))
                .min(AHEAD_BYTES_MAX);
        let window = (window_bytes / message_bytes.max(1)) as u64;
        // A request that begins within the window may go on for half a window more.
        let (end, reach) =
            (offsets.end.min(offsets.start + window), offsets.end.min(offsets.start + window * 3 / 2));
        let place = self.places.entry(key).or_default();
        place.idle_seconds = 0;
        if !place.ahead.contains(&offsets.start) {
            place.ahead = offsets.start..offsets.start;
            place.ahead_segment = place.segment;
        }
        place.ahead.start = offsets.start;
        self.fetcher.urgency = Urgency::Ahead;
        while place.ahead.end < end && read_next_chunks(&mut self.fetcher, key, place, reach) {}
        self.fetcher.urgency = Urgency::Awaited;
    }

    /// Brings the record at a position into memory. Returns false if no retained message is there.
    pub fn load(&mut self, position: Position) -> Result<bool, Miss> {
        if self.cached(position).is_some() {
            return Ok(true);
        }
        let extent = self.fetcher.log.tier.extent();
        if !(extent.start..extent.end).contains(&position) {
            return Ok(false);
        }
        match self.fetcher.find_record(position)? {
            Some((pack, bytes)) => Err(self.fetcher.request(Want::Record(position), pack, bytes)),
            None => Ok(false),
        }
    }

    /// Starts to read a record that [`TierReader::load`] will be asked for.
    pub fn prefetch(&mut self, position: Position) {
        self.fetcher.urgency = Urgency::Ahead;
        // A failure is met again, and reported, when the record is needed.
        let _ = self.load(position);
        self.fetcher.urgency = Urgency::Awaited;
    }

    /// Like [`LogReader::find`](super::LogReader::find), for a search that has left the local log behind.
    pub fn find(&mut self, search: &mut Search) -> Result<Option<(Segment, Vec<Position>)>, Miss> {
        let mut packs_ahead = self.fetcher.groups_max() / GROUPS_PER_PACK;
        let outcome = self.find_next(search, &mut packs_ahead);
        if let Err(Miss::Pending(_)) = outcome {
            self.fetcher.urgency = Urgency::Ahead;
            let mut ahead = search.clone();
            for _ in 0..MANIFESTS_AHEAD {
                ahead.before =
                    self.fetcher.log.geometry.segment(Position(ahead.before.0.saturating_sub(1))).0;
                let _ = self.find_next(&mut ahead, &mut packs_ahead);
            }
            self.fetcher.urgency = Urgency::Awaited;
        }
        outcome
    }

    fn find_next(
        &mut self,
        search: &mut Search,
        packs_ahead: &mut usize,
    ) -> Result<Option<(Segment, Vec<Position>)>, Miss> {
        let (extent, geometry) = (self.fetcher.log.tier.extent(), self.fetcher.log.geometry);
        search.before = search.before.min(extent.end);
        while search.before > extent.start {
            let segment = geometry.segment(Position(search.before.0 - 1));
            let head = self.fetcher.head(segment)?;
            match head.times.rules_out(&geometry, segment, &search.times) {
                Some(from) => search.before = from,
                None => {
                    return Ok(Some((segment, self.fetcher.find_keys(segment, &head, search, packs_ahead)?)));
                }
            }
        }
        Ok(None)
    }
}

/// Moves a queue's read-ahead on by at least one chunk, and returns whether it could. It adds the chunks that follow
/// to the same request, as long as they do not go beyond the offset `reach`.
fn read_next_chunks(fetcher: &mut Fetcher, key: QueueKey, place: &mut Place, reach: QueueOffset) -> bool {
    if let Some(entries) = fetcher.cache.entries(key, place.ahead.end) {
        place.ahead.end += entries.len() as u64;
        return true;
    }
    let Ok((segment, row)) = fetcher.find_chunk(key, place.ahead.end, place.ahead_segment) else {
        return false;
    };
    if place.ahead_segment.replace(segment) != Some(segment) {
        // A queue with few messages in each segment would otherwise wait for one manifest after another.
        let (end, geometry) = (fetcher.log.tier.extent().end, fetcher.log.geometry);
        for later in geometry.segments(segment.0, end).skip(1).take(MANIFESTS_AHEAD) {
            let _ = fetcher.head(later);
        }
    }
    if fetcher.is_requested(Want::Chunk(row)) {
        place.ahead.end = row.end();
        return true;
    }
    let (mut parts, mut last) = (vec![(Want::Chunk(row), row.bytes())], row);
    while parts.len() < CHUNKS_PER_REQUEST
        && let Some(next) = missing_neighbour(fetcher, segment, last).filter(|next| next.end() <= reach)
    {
        parts.push((Want::Chunk(next), next.bytes()));
        last = next;
    }
    fetcher.request_together(TableId { segment, object: row.pack }, &parts);
    let has_begun = fetcher.is_requested(Want::Chunk(row));
    if has_begun {
        place.ahead.end = last.end();
    }
    has_begun
}

/// The queue's next chunk, if it lies right behind this one in its pack, and is neither cached nor on its way.
fn missing_neighbour(fetcher: &mut Fetcher, segment: Segment, row: Row) -> Option<Row> {
    let next = fetcher.chunk_in(segment, row.key, row.end())?;
    let is_adjacent = next.pack == row.pack && next.bytes().start == row.bytes().end;
    let is_missing =
        fetcher.cache.entries(next.key, next.first).is_none() && !fetcher.is_requested(Want::Chunk(next));
    (is_adjacent && is_missing).then_some(next)
}
