//! Gives each frame its place at the end of the log. Any shard may reserve at any time, without a lock.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use crate::log::format::{Frame, Header, Stamp};
use crate::log::{Log, Position, Segment};
use crate::runtime::buffer::BLOCK_BYTES;
use crate::runtime::{Doorbell, File, Op};

/// Why space is reserved, which decides whether a frame may use the last of a full disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// The frame must leave the reserve free, and waits if the archiver is behind.
    Messages,
    /// The frame may use the reserve.
    Metadata,
}

/// Why a frame cannot have a place now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NoRoom {
    /// A sync, a segment or a checkpoint is under way, and will make room.
    Wait,
    /// The disk is full.
    Full,
}

/// A frame's place in the log. The holder must write it: the log commits in order, so an unwritten place stops all
/// writers.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Reservation {
    /// Where a skip frame goes, if the frame did not fit in the current segment.
    pub skip: Option<Stamp>,
    pub frame: Stamp,
}

impl Log {
    /// Takes the next `span` bytes, or the first of the next segment if they do not fit in this one.
    pub fn reserve(&self, span: usize, purpose: Purpose) -> Result<Reservation, NoRoom> {
        assert!(span <= self.geometry.frame_bytes_max(), "a frame of {span} bytes");
        debug_assert!(span.is_multiple_of(BLOCK_BYTES), "a frame of {span} bytes");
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
                let stamp = |position| Stamp { position, epoch: self.epoch(), durable };
                return Ok(Reservation {
                    skip: (position != start).then(|| stamp(start)),
                    frame: stamp(position),
                });
            }
        }
    }

    /// Takes the rest of `segment` for a skip frame, if the log is at rest in it and the next one is ready.
    pub fn reserve_rest(&self, segment: Segment) -> Option<Stamp> {
        let position = self.durable.get();
        let end = self.geometry.segment_end(position);
        let is_free = self.geometry.segment(position) == segment
            && position + BLOCK_BYTES <= self.limit.get()
            && end < self.named_end.get()
            && self.leaves_room_to_relocate(segment)
            && self.reserved.advance(position, end);
        if !is_free {
            return None;
        }
        self.allocator_bell.ring();
        Some(Stamp { position, epoch: self.epoch(), durable: position })
    }

    /// On a replica: reserves the place of the primary's next frame, and returns false if there is no room for it yet.
    pub fn admit(&self, frame: &Header) -> bool {
        let position = frame.stamp.position;
        let is_in_window = position - self.durable.get() < self.geometry.window_bytes();
        let is_archived = self.committed.get() - self.indexed.get() <= self.unindexed_bytes_max();
        let has_room = is_in_window && is_archived && position + frame.written_bytes() <= self.limit.get();
        if has_room {
            self.reserved.raise(frame.end());
        }
        has_room
    }

    /// On a replica: notes that everything up to this frame's end is synced.
    pub fn handle_copied(&self, last: &Header) {
        self.epoch.store(last.stamp.epoch, SeqCst);
        self.raise_durable(last.end());
    }

    fn check_room(&self, end: Position, purpose: Purpose) -> Result<(), NoRoom> {
        let (reserve_bytes, unindexed_bytes_max) = match purpose {
            Purpose::Messages => (self.send_reserve_bytes(), self.unindexed_bytes_max()),
            Purpose::Metadata => (0, usize::MAX),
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

    pub fn has_unsynced_writes(&self) -> bool {
        self.reserved.get() > self.durable.get()
    }

    /// The file of a segment that is reserved and not yet wholly durable.
    pub fn writable(&self, segment: Segment) -> File {
        let writable = self.writable.load();
        let found = writable.iter().find(|(open, _)| *open == segment);
        found.unwrap_or_else(|| panic!("{segment:?} is not open for writing")).1.clone()
    }

    /// The file and the operation that put `frame` in its reserved place.
    pub fn write_of(&self, frame: &Frame) -> (File, Op) {
        let segment = self.geometry.segment(frame.position());
        debug_assert!(frame.header.end() <= self.reserved.get().min(self.geometry.segment_end(segment.0)));
        debug_assert!(frame.position() + frame.bytes.len() <= self.limit.get());
        let write = Op::Write { at: segment.offset_of(frame.position()), data: frame.bytes.clone() };
        (self.writable(segment), write)
    }

    /// Returns how far the mark vouches for the log. If that is short of the durable position, the allocator writes the
    /// mark at once and then rings `bell`, which must be the same at every call.
    pub fn hurry_mark(&self, bell: &Arc<Doorbell>) -> Position {
        let durable = self.durable.get();
        if self.awaited_mark.get() < durable {
            self.mark_bell.get_or_init(|| bell.clone());
            self.awaited_mark.raise(durable);
            self.allocator_bell.ring();
        }
        self.marked.get()
    }
}
