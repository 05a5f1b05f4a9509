//! Keeps segments ready ahead of the writers, and the local mark close behind them.
//!
//! A segment has its full size and a durable name before anyone writes to it, so a sync of its data is all that
//! a commit needs. Space that was written before syncs faster than space that was only allocated: expired
//! segments are reused, and fresh ones are filled with zeros while the log is quiet.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use crate::log::format::{Mark, files};
use crate::log::{Log, Position, Segment};
use crate::runtime::buffer::{self, BLOCK_BYTES};
use crate::runtime::{DiskError, File, disk};

/// How often to look for work that nobody rings for.
const TICK: Duration = Duration::from_millis(100);
/// How often to look while nothing is written. Most writes ring no bell, so a longer rest would delay their mark.
const QUIET_TICK: Duration = MARK_INTERVAL;
const QUIET_AFTER: Duration = Duration::from_millis(200);
const MARK_INTERVAL: Duration = Duration::from_secs(1);
const MEASURE_INTERVAL: Duration = Duration::from_secs(1);
const ZERO_BYTES: usize = 1 << 20;
/// A removed segment gives its space back this much at a time, with a pause while the log is busy. Freeing a whole
/// one holds up the writes for 50 ms on a disk that discards.
const SHRINK_BYTES: u64 = 2 << 20;
const SHRINK_PAUSE: Duration = Duration::from_millis(5);
/// Expired segments that are kept for reuse, beyond those needed now.
const SPARES_MAX: usize = 2;

/// Creates, reuses and removes segment files, and writes the mark. It alone moves the log's `limit`, `named_end` and
/// `marked`. Its calls block, so a background thread calls [`Allocator::step`] whenever the allocator's bell rings or
/// its rest is over.
pub struct Allocator {
    log: Arc<Log>,
    mark: Mark,
    marked_at: Instant,
    measured_at: Instant,
    /// Every segment that is on disk or should be, oldest first.
    segments: VecDeque<Segment>,
    /// The reserved position, and when it was first seen there.
    last_move: (Position, Instant),
    /// A removed segment that is still giving its space back, with its size and when it shrinks next.
    shrinking: Option<(File, u64, Instant)>,
    is_failing: bool,
}

impl Allocator {
    pub(crate) fn new(log: Arc<Log>, mark: Mark, segments: Vec<Segment>, now: Instant) -> Allocator {
        let last_move = (log.reserved.get(), now);
        log.measure_space();
        Allocator {
            log,
            mark,
            marked_at: now,
            measured_at: now,
            segments: segments.into(),
            last_move,
            shrinking: None,
            is_failing: false,
        }
    }

    /// Does a bounded amount of work, and returns how long the caller may wait before the next step.
    pub fn step(&mut self, now: Instant) -> Duration {
        let reserved = self.log.reserved.get();
        if reserved != self.last_move.0 {
            self.last_move = (reserved, now);
        }
        if now - self.measured_at >= MEASURE_INTERVAL {
            self.measured_at = now;
            self.log.measure_space();
        }
        let is_quiet = now - self.last_move.1 >= QUIET_AFTER;
        let provided = self.provide();
        let is_awaited = self.log.awaited_mark.get() > self.log.marked.get();
        let is_mark_due = is_quiet || is_awaited || now - self.marked_at >= MARK_INTERVAL;
        let marked = if is_mark_due { self.mark(now) } else { Ok(()) };
        let tidied = self.reclaim(is_quiet, now).and_then(|busy| Ok(busy || is_quiet && self.zero_ahead()?));
        let outcome = provided.and(marked).and(tidied);
        match (&outcome, self.is_failing) {
            (Err(error), false) => tracing::error!(%error, "cannot look after the log's files; trying again"),
            (Ok(_), true) => tracing::info!("the log's files are in order again"),
            _ => {}
        }
        self.is_failing = outcome.is_err();
        match (outcome, &self.shrinking) {
            (_, Some((.., due))) => *due - now,
            (Ok(true), None) => Duration::ZERO,
            (Ok(false), None) if is_quiet && self.mark.durable() >= reserved => QUIET_TICK,
            _ => TICK,
        }
    }

    /// Brings the local mark up to the durable position.
    pub fn mark(&mut self, now: Instant) -> disk::Result<()> {
        self.marked_at = now;
        if self.log.durable.get() != self.mark.durable() {
            self.write_mark()?;
        }
        if self.mark.durable() > self.log.marked.get() {
            self.log.marked.raise_up_to(self.mark.durable(), &self.log.durable);
            if let Some(bell) = self.log.mark_bell.get() {
                bell.ring();
            }
        }
        if self.log.damage.must_rewrite_mark.load(SeqCst) {
            self.mark.rewrite(&*self.log.disk)?;
            self.log.damage.must_rewrite_mark.store(false, SeqCst);
            self.log.disk.health().count_mended();
            tracing::warn!("the mark was missing or damaged, and has been written again");
        }
        Ok(())
    }

    /// Writes the mark even if only its clock has moved, which is needed at a stop.
    pub fn write_mark(&mut self) -> disk::Result<()> {
        self.mark.set_clock(**self.log.clock.load());
        self.mark.advance(&*self.log.disk, self.log.epoch(), self.log.durable.get())
    }

    /// Adds segments until a whole one and a few frames lie ready beyond the writers, and raises the writers' limit.
    pub(crate) fn provide(&mut self) -> disk::Result<()> {
        let mut outcome = Ok(());
        loop {
            let lead = self.log.reserved.get() + 3 * self.log.geometry.frame_bytes_max();
            let named_end = self.log.named_end.get();
            self.log.limit.raise(lead.min(named_end));
            if outcome.is_err() || named_end >= self.wanted_end() {
                self.log.is_full.store(outcome.is_err(), SeqCst);
                return outcome;
            }
            outcome = self.add_segment();
        }
    }

    fn wanted_end(&self) -> Position {
        let geometry = &self.log.geometry;
        self.log.reserved.get()
            + geometry.segment_bytes
            + 3 * geometry.frame_bytes_max()
            + self.log.relocation_reserve_bytes()
    }

    fn oldest_reclaimable(&self) -> Option<Segment> {
        self.segments.front().copied().filter(|oldest| oldest.0 < self.log.reclaimable.get())
    }

    /// Whether the disk could take `bytes` more, and still an index and a checkpoint.
    fn has_room(&self, bytes: usize) -> disk::Result<bool> {
        Ok(self.log.disk.free_bytes()? >= (bytes + self.log.geometry.segment_bytes / 2) as u64)
    }

    /// Opens the next segment, which may be left from an earlier run, reused or new. If the expired segment to reuse
    /// has gone missing or is not worth reusing, the call only drops that segment.
    fn add_segment(&mut self) -> disk::Result<()> {
        let log = self.log.clone();
        let (disk, segment_bytes) = (&*log.disk, log.geometry.segment_bytes);
        let segment = Segment(log.named_end.get());
        let name = files::segment(segment);
        if let Err(place) = self.segments.binary_search(&segment) {
            if let Some(oldest) = self.oldest_reclaimable() {
                files::remove_if_present(disk, &files::index(oldest))?;
                if !disk.is_worth_reusing(&files::segment(oldest)) {
                    files::remove_if_present(disk, &files::segment(oldest))?;
                }
                match disk.rename(&files::segment(oldest), &name) {
                    Err(error) if error.is_not_found() => {
                        self.segments.pop_front();
                        return Ok(());
                    }
                    renamed => renamed?,
                }
                self.segments.insert(place, segment);
                self.segments.pop_front();
            } else if self.has_room(segment_bytes)? {
                files::publish(disk, &name, |file| disk.allocate(file, segment_bytes as u64))?;
                self.segments.insert(place, segment);
            } else {
                return Err(DiskError::new("allocate", &name, ErrorKind::StorageFull));
            }
        }
        let file = disk.open(&name)?;
        files::extend(disk, &file, segment_bytes as u64)?;
        disk.sync_names()?;
        let first_needed = log.geometry.segment(log.durable.get());
        let mut writable = Vec::clone(&log.writable.load());
        writable.retain(|(open, _)| *open >= first_needed);
        writable.push((segment, file));
        log.writable.store(Arc::new(writable));
        log.named_end.raise(segment.0 + segment_bytes);
        Ok(())
    }

    /// Reuses or removes one expired segment, and returns whether there was one.
    fn reclaim(&mut self, is_quiet: bool, now: Instant) -> disk::Result<bool> {
        if self.shrinking.as_ref().is_some_and(|(.., due)| is_quiet || *due <= now) {
            return self.shrink(is_quiet, now).map(|()| true);
        }
        let Some(oldest) = self.oldest_reclaimable() else { return Ok(false) };
        let spare_bytes = self.log.named_end.get() - self.wanted_end();
        if spare_bytes < SPARES_MAX * self.log.geometry.segment_bytes && self.has_room(0)? {
            self.add_segment()?;
        } else if self.shrinking.is_none() {
            let (disk, name) = (&*self.log.disk, files::segment(oldest));
            let held = disk.open(&name).and_then(|file| Ok((disk.size(&file)?, file)));
            files::remove_if_present(disk, &files::index(oldest))?;
            files::remove_if_present(disk, &name)?;
            self.segments.pop_front();
            if let Some((size, file)) = held.ok().filter(|(size, _)| *size > SHRINK_BYTES) {
                // Without this sync, a power cut could bring the name back on a file that has shrunk.
                disk.sync_names()?;
                self.shrinking = Some((file, size, now));
            }
        }
        Ok(true)
    }

    /// Frees one piece, or more while the log is quiet or the disk is short of room. After a failure the file is closed,
    /// which frees it all the same.
    fn shrink(&mut self, is_quiet: bool, now: Instant) -> disk::Result<()> {
        while let Some((file, size, _)) = self.shrinking.take()
            && let Some(size) = size.checked_sub(SHRINK_BYTES)
        {
            self.log.disk.truncate(&file, size)?;
            let is_short = !self.has_room(self.log.geometry.segment_bytes)?;
            self.shrinking = Some((file, size, now + SHRINK_PAUSE));
            if !is_short && (!is_quiet || self.log.reserved.get() != self.last_move.0) {
                break;
            }
        }
        Ok(())
    }

    /// Zeroes the first unwritten stretch beyond the limit, where no writer can be, and raises the limit past it.
    /// Returns whether there was one.
    fn zero_ahead(&mut self) -> disk::Result<bool> {
        let log = &*self.log;
        let from = log.limit.get();
        if from >= log.named_end.get() {
            return Ok(false);
        }
        let segment = log.geometry.segment(from);
        let file = log.writable(segment);
        let unwritten = log.disk.first_unwritten(&file, segment.offset_of(from))? as usize;
        let at = unwritten.next_multiple_of(BLOCK_BYTES).min(log.geometry.segment_bytes);
        let len = ZERO_BYTES.min(log.geometry.segment_bytes - at);
        if len > 0 {
            log.disk.write(&file, at as u64, &buffer::zeroed(len))?;
        }
        log.limit.raise_up_to(segment.0 + at + len, &log.named_end);
        Ok(true)
    }
}
