//! What the log's threads share: positions that each have one writer, and the reservation that has many.
//!
//! ```text
//! reclaimable <= start <= indexed <= committed <= durable <= reserved, and writes end at or below limit <= named_end
//! ```

use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use arc_swap::{ArcSwap, ArcSwapOption};
use crossbeam_queue::{ArrayQueue, SegQueue};
use crossbeam_utils::CachePadded;

use super::archiver::{Expiry, Snapshot};
use super::damage::Damage;
use super::frame::{Frame, Header, Origin};
use super::index::times::Times;
use super::steady::Steady;
use super::{Geometry, Position, Segment};
use crate::runtime::buffer::BLOCK_BYTES;
use crate::runtime::disk::{Disk, File, Op};
use crate::runtime::doorbell::Doorbell;

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// `None` takes the log's own, or a default for a new log.
    pub segment_bytes: Option<usize>,
    pub memory_bytes: usize,
    pub retention: Duration,
    pub retention_bytes: Option<u64>,
}

pub struct Log {
    pub geometry: Geometry,
    pub settings: Settings,
    pub disk: Arc<dyn Disk>,
    pub(super) epoch: AtomicU64,
    /// The end of the last frame that has a place.
    pub(super) reserved: SharedPosition,
    /// Everything below is synced on this node. The flush core moves it.
    pub durable: SharedPosition,
    /// Everything below is synced on every required copy. Consumers see nothing beyond, and no checkpoint stands
    /// beyond. In a group it starts as a lower bound.
    pub committed: SharedPosition,
    /// The local mark vouches for everything below. The allocator moves it.
    pub(super) marked: SharedPosition,
    /// How far the flush core waits for the mark to reach, and its bell.
    pub(super) awaited_mark: (SharedPosition, OnceLock<Arc<Doorbell>>),
    /// The first position that retention has not given up. The apply of a logged record moves it.
    pub start: SharedPosition,
    /// Everything below has an index file and lies behind a checkpoint.
    pub indexed: SharedPosition,
    /// Segments below are needed by no reader and no checkpoint.
    pub(super) reclaimable: SharedPosition,
    /// No write may end beyond it; the allocator has the space beyond to itself.
    pub(super) limit: SharedPosition,
    /// The end of the last segment whose name is durable.
    pub(super) named_end: SharedPosition,
    /// The allocator could not make the next segment.
    pub(super) is_full: AtomicBool,
    /// The archiver could not write an index or a checkpoint, for want of space.
    pub(super) is_archive_full: AtomicBool,
    /// How many frames wait to be written again, because a file system that copies on write had no space for them.
    frames_without_space: AtomicUsize,
    /// As the allocator last measured it, so that no shard has to ask the disk. `None` if that failed.
    space: ArcSwapOption<Space>,
    /// The segments from the durable position to `named_end`.
    pub(super) writable: ArcSwap<Vec<(Segment, File)>>,
    /// One per shard and segment. Sends wait for the archiver, so few are ever queued.
    pub(super) snapshots: SegQueue<Snapshot>,
    /// Indexes that a reader found missing or damaged. When it is full, readers ask again later.
    pub(super) rebuilds: ArrayQueue<Segment>,
    /// Rises before and after an index file is replaced, so it is odd meanwhile. A rebuilt file may be laid out
    /// differently, and readers must not mix its pages with the old one's.
    pub(super) index_generation: AtomicU64,
    pub(super) times: Times,
    /// What retention wants to give up next, for the shard that logs it.
    pub expiry: ArrayQueue<Expiry>,
    /// The pending messages, which retention must write again: about how many bytes, and where the first lies.
    pub(super) pending_bytes: AtomicU64,
    pub(super) first_pending: AtomicU64,
    /// The archiver moves it.
    pub clock: ArcSwap<Steady>,
    pub damage: Damage,
    pub allocator_bell: Arc<Doorbell>,
    pub archiver_bell: Arc<Doorbell>,
}

/// The size of the file system that holds the log, and what is left of it.
#[derive(Clone, Copy, Debug)]
pub struct Space {
    pub free_bytes: u64,
    pub total_bytes: u64,
}

/// Bookkeeping may use the space that is kept in reserve, and messages may not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Messages,
    Bookkeeping,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NoRoom {
    /// A sync, a segment or a checkpoint is on its way.
    Wait,
    Full,
}

/// A place that must now be written, or the log stops for everyone.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Place {
    /// Where a skip frame goes, if the frame did not fit in the current segment.
    pub skip: Option<Origin>,
    pub frame: Origin,
}

impl Log {
    pub(super) fn new(
        disk: Arc<dyn Disk>,
        geometry: Geometry,
        settings: Settings,
        is_in_group: bool,
    ) -> io::Result<Log> {
        Ok(Log {
            geometry,
            settings,
            disk,
            epoch: AtomicU64::new(0),
            reserved: SharedPosition::default(),
            durable: SharedPosition::default(),
            committed: SharedPosition::default(),
            marked: SharedPosition::default(),
            awaited_mark: Default::default(),
            start: SharedPosition::default(),
            indexed: SharedPosition::default(),
            reclaimable: SharedPosition::default(),
            limit: SharedPosition::default(),
            named_end: SharedPosition::default(),
            is_full: AtomicBool::new(false),
            is_archive_full: AtomicBool::new(false),
            frames_without_space: AtomicUsize::new(0),
            space: ArcSwapOption::empty(),
            times: Times::default(),
            writable: ArcSwap::default(),
            snapshots: SegQueue::new(),
            rebuilds: ArrayQueue::new(64),
            index_generation: AtomicU64::new(0),
            expiry: ArrayQueue::new(1),
            pending_bytes: AtomicU64::new(0),
            first_pending: AtomicU64::new(u64::MAX),
            clock: ArcSwap::default(),
            damage: Damage::new(is_in_group),
            allocator_bell: Doorbell::new()?,
            archiver_bell: Doorbell::new()?,
        })
    }

    pub fn epoch(&self) -> u64 {
        self.epoch.load(SeqCst)
    }

    /// Takes the next `span` bytes, or the first of the next segment if they do not fit in this one.
    pub fn reserve(&self, span: usize, purpose: Purpose) -> Result<Place, NoRoom> {
        assert!(span <= self.geometry.frame_bytes_max(), "a frame of {span} bytes");
        loop {
            let (start, durable) = (self.reserved.get(), self.durable.get());
            let segment_end = self.geometry.segment_end(start);
            let position = if start + span <= segment_end { start } else { segment_end };
            let end = position + span;
            self.check_room(end, purpose)?;
            if position - self.committed.get() >= self.geometry.window_bytes() {
                return Err(NoRoom::Wait);
            }
            if self.reserved.advance(start, end) {
                if self.limit.get() - end < self.geometry.frame_bytes_max() || end >= segment_end {
                    self.allocator_bell.ring();
                }
                let origin = |position| Origin { position, epoch: self.epoch(), durable };
                return Ok(Place {
                    skip: (position != start).then(|| origin(start)),
                    frame: origin(position),
                });
            }
        }
    }

    /// How far the mark vouches for the log. If that is short of the durable position, the allocator writes it at once
    /// and then rings `bell`, which is the same at every call.
    pub fn hurry_mark(&self, bell: &Arc<Doorbell>) -> Position {
        let (durable, (awaited, waiter)) = (self.durable.get(), &self.awaited_mark);
        if awaited.get() < durable {
            waiter.get_or_init(|| bell.clone());
            awaited.raise(durable);
            self.allocator_bell.ring();
        }
        self.marked.get()
    }

    pub fn has_unsynced_writes(&self) -> bool {
        self.reserved.get() > self.durable.get()
    }

    /// On a replica: takes the place of the primary's next frame, if there is room for it yet.
    pub fn admit(&self, frame: &Header) -> bool {
        let position = frame.origin.position;
        let is_in_window = position - self.durable.get() < self.geometry.window_bytes();
        let is_archived = self.committed.get() - self.indexed.get() <= self.unindexed_bytes_max();
        let has_room = is_in_window && is_archived && position + frame.written_bytes() <= self.limit.get();
        has_room.then(|| self.reserved.raise(frame.end())).is_some()
    }

    /// On a replica: everything up to this frame's end is synced.
    pub fn handle_copied(&self, last: &Header) {
        self.epoch.store(last.origin.epoch, SeqCst);
        self.durable.raise(last.end());
    }

    /// Takes the rest of `segment` for a skip frame, if the log is at rest in it and the next one is ready.
    pub fn reserve_rest(&self, segment: Segment) -> Option<Origin> {
        let position = self.durable.get();
        let end = self.geometry.segment_end(position);
        let is_free = self.geometry.segment(position) == segment
            && position + BLOCK_BYTES <= self.limit.get()
            && end < self.named_end.get()
            && self.leaves_room_to_carry(segment)
            && self.reserved.advance(position, end);
        is_free.then(|| {
            self.allocator_bell.ring();
            Origin { position, epoch: self.epoch(), durable: position }
        })
    }

    /// The file of a segment that is reserved and not yet wholly durable.
    pub fn writable(&self, segment: Segment) -> File {
        let writable = self.writable.load();
        let found = writable.iter().find(|(open, _)| *open == segment);
        found.unwrap_or_else(|| panic!("{segment:?} is not open for writing")).1.clone()
    }

    /// What puts `frame` in its reserved place.
    pub fn write_of(&self, frame: &Frame) -> (File, Op) {
        let segment = self.geometry.segment(frame.position());
        let write = Op::Write { at: segment.offset_of(frame.position()), data: frame.bytes.clone() };
        (self.writable(segment), write)
    }

    /// At most a second old.
    pub fn space(&self) -> Option<Space> {
        self.space.load().as_deref().copied()
    }

    /// It blocks.
    pub(super) fn measure_space(&self) {
        let measured = self.disk.free_bytes().ok().zip(self.disk.total_bytes().ok());
        self.space
            .store(measured.map(|(free_bytes, total_bytes)| Arc::new(Space { free_bytes, total_bytes })));
    }

    /// Whether a frame that has its place cannot be written until the disk has space. Nothing commits meanwhile.
    pub fn awaits_space(&self) -> bool {
        self.frames_without_space.load(SeqCst) > 0
    }

    /// The write of a frame has found no space, for the first time. Its writer keeps trying.
    pub fn report_no_space(&self) {
        if self.frames_without_space.fetch_add(1, SeqCst) == 0 {
            tracing::error!(
                "the disk is full, and its file system needs space even to overwrite; waiting for some"
            );
        }
    }

    /// Such a frame has been written after all.
    pub fn report_space_found(&self) {
        if self.frames_without_space.fetch_sub(1, SeqCst) == 1 {
            tracing::info!("the disk takes writes again");
        }
    }

    /// Whether the disk is full and half of the reserve is used. The rest is for retention, deletes and restarts,
    /// without which the disk could never empty. A file system that needs space to overwrite keeps no reserve for us.
    pub fn is_reserve_low(&self) -> bool {
        let is_low = || {
            self.named_end.get() - self.reserved.get()
                <= self.geometry.segment_bytes / 8 + self.carry_reserve_bytes()
        };
        self.awaits_space() || (self.is_full.load(SeqCst) && is_low())
    }

    /// The part of the reserve that is kept for pending messages. Retention must write those of a segment again before
    /// it can reuse that segment, so without this room a full disk could never empty.
    pub(super) fn carry_reserve_bytes(&self) -> usize {
        let (pending, segment_bytes) =
            (self.pending_bytes.load(SeqCst) as usize, self.geometry.segment_bytes);
        let skipped = pending.min(self.geometry.frame_bytes_max());
        // The copies may be packed less tightly than the originals, and that adds up over several segments.
        let padding = (pending / 8).min(segment_bytes);
        pending.min(segment_bytes) + skipped + padding
    }

    /// Whether the pending messages that lie before `segment` could still be written again after its end.
    fn leaves_room_to_carry(&self, segment: Segment) -> bool {
        self.first_pending.load(SeqCst) >= segment.0.0
            || self.named_end.get() - self.geometry.segment_end(segment.0) >= self.carry_reserve_bytes()
    }

    /// Whether `bytes` of pending messages may be written again now. They may use most of the reserve, so that a full
    /// disk can empty, but leave room for retention's own records, and do not outrun the archiver.
    pub fn has_room_to_carry(&self, bytes: usize) -> bool {
        let (segment_bytes, reserved) = (self.geometry.segment_bytes, self.reserved.get());
        // A frame that does not fit in its segment skips the rest of it.
        let rest = self.geometry.segment_end(reserved) - reserved;
        let skipped = if rest < bytes + BLOCK_BYTES { rest.min(self.geometry.frame_bytes_max()) } else { 0 };
        let has_space = self.named_end.get() - reserved > segment_bytes / 32 + skipped + bytes;
        has_space && reserved - self.indexed.get() <= self.unindexed_bytes_max()
    }

    pub fn report_pending_bytes(&self, bytes: u64) {
        self.pending_bytes.store(bytes, SeqCst);
    }

    pub fn report_pending(&self, bytes: u64, first: Option<Position>) {
        self.report_pending_bytes(bytes);
        self.first_pending.store(first.map_or(u64::MAX, |first| first.0), SeqCst);
    }

    /// Hands the archiver one shard's share of a segment that is wholly committed.
    pub fn archive(&self, snapshot: Snapshot) {
        self.snapshots.push(snapshot);
        self.archiver_bell.ring();
    }

    /// Bounds the index entries in memory.
    fn unindexed_bytes_max(&self) -> usize {
        (2 * self.geometry.segment_bytes).max(self.settings.memory_bytes / 3)
    }

    fn check_room(&self, end: Position, purpose: Purpose) -> Result<(), NoRoom> {
        let segment_bytes = self.geometry.segment_bytes;
        let (reserve_bytes, unindexed_bytes_max) = match purpose {
            Purpose::Messages => (segment_bytes / 4 + self.carry_reserve_bytes(), self.unindexed_bytes_max()),
            Purpose::Bookkeeping => (0, usize::MAX),
        };
        if end + reserve_bytes > self.named_end.get() && self.is_full.load(SeqCst) {
            return Err(NoRoom::Full);
        }
        if end + reserve_bytes > self.named_end.get() || end > self.limit.get() {
            self.allocator_bell.ring();
            return Err(NoRoom::Wait);
        }
        if end - self.indexed.get() > unindexed_bytes_max {
            return Err(if self.is_archive_full.load(SeqCst) { NoRoom::Full } else { NoRoom::Wait });
        }
        Ok(())
    }
}

/// A position that only rises, on a cache line of its own.
#[derive(Debug, Default)]
pub struct SharedPosition(CachePadded<AtomicU64>);

impl SharedPosition {
    pub fn get(&self) -> Position {
        Position(self.0.load(SeqCst))
    }

    pub fn raise(&self, position: Position) {
        self.0.fetch_max(position.0, SeqCst);
    }

    fn advance(&self, from: Position, to: Position) -> bool {
        self.0.compare_exchange(from.0, to.0, SeqCst, SeqCst).is_ok()
    }
}
