//! Accounts for the disk's space, so that a full disk can always empty again.
//!
//! The *reserve* is the last part of the allocated segments, which messages may not use. It is kept for metadata, and
//! for the pending messages that retention must *relocate*: write again before it drops their segment.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use crate::log::{Log, Position, Segment, Space};
use crate::runtime::buffer::BLOCK_BYTES;

impl Log {
    /// The disk's space, measured at most a second ago.
    pub fn space(&self) -> Option<Space> {
        self.space.load().as_deref().copied()
    }

    /// Asks the disk for its space, which blocks.
    pub(crate) fn measure_space(&self) {
        self.space.store(match (self.disk.free_bytes(), self.disk.total_bytes()) {
            (Ok(free_bytes), Ok(total_bytes)) => Some(Arc::new(Space { free_bytes, total_bytes })),
            _ => None,
        });
    }

    /// Whether a frame that has its place cannot be written until the disk has space. Nothing commits meanwhile.
    pub fn awaits_space(&self) -> bool {
        self.frames_without_space.load(SeqCst) > 0
    }

    /// Call when the write of a frame first fails for lack of space. Its writer keeps trying.
    pub fn report_no_space(&self) {
        if self.frames_without_space.fetch_add(1, SeqCst) == 0 {
            tracing::error!(
                "the disk is full, and its file system needs space even to overwrite; waiting for some"
            );
        }
    }

    /// Call when a frame that [`Log::report_no_space`] reported has been written after all.
    pub fn report_space_found(&self) {
        if self.frames_without_space.fetch_sub(1, SeqCst) == 1 {
            tracing::info!("the disk takes writes again");
        }
    }

    /// Whether the disk is full, and the log is within a frame of the reserve that sends may not use.
    pub fn refuses_sends(&self) -> bool {
        let left_bytes = || self.named_end.get() - self.reserved.get();
        self.awaits_space()
            || (self.is_full.load(SeqCst)
                && left_bytes() <= self.send_reserve_bytes() + self.geometry.frame_bytes_max())
    }

    /// The space at the end of a full disk that messages may not take.
    pub(super) fn send_reserve_bytes(&self) -> usize {
        self.geometry.segment_bytes / 4 + self.relocation_reserve_bytes()
    }

    /// Whether the disk is full and half of the reserve is used. The rest is for retention, deletes and restarts,
    /// without which the disk could never empty. A file system that needs space to overwrite keeps no reserve for us.
    pub fn is_reserve_low(&self) -> bool {
        let low_bytes = || self.geometry.segment_bytes / 8 + self.relocation_reserve_bytes();
        self.awaits_space()
            || (self.is_full.load(SeqCst) && self.named_end.get() - self.reserved.get() <= low_bytes())
    }

    /// The part of the reserve that is kept for pending messages. Retention must write those of a segment again before
    /// it can reuse that segment, so without this room a full disk could never empty.
    pub(crate) fn relocation_reserve_bytes(&self) -> usize {
        let pending = self.pending_bytes.load(SeqCst) as usize;
        let segment_bytes = self.geometry.segment_bytes;
        let skipped = pending.min(self.geometry.frame_bytes_max());
        // The copies may be packed less tightly than the originals, and that adds up over several segments.
        let padding = (pending / 8).min(segment_bytes);
        pending.min(segment_bytes) + skipped + padding
    }

    /// Whether the pending messages that lie before `segment` could still be written again after its end.
    pub(crate) fn leaves_room_to_relocate(&self, segment: Segment) -> bool {
        self.first_pending.load(SeqCst) >= segment.0.0
            || self.named_end.get() - self.geometry.segment_end(segment.0) >= self.relocation_reserve_bytes()
    }

    /// Whether `bytes` of pending messages may be written again now. They may use most of the reserve, so that a full
    /// disk can empty, but leave room for retention's own records, and do not outrun the archiver.
    pub fn has_room_to_relocate(&self, bytes: usize) -> bool {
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

    /// Bounds the index entries in memory.
    pub(crate) fn unindexed_bytes_max(&self) -> usize {
        (2 * self.geometry.segment_bytes).max(self.settings.memory_bytes / 3)
    }
}
