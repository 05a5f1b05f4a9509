//! Background work on the segments that are full.
//!
//! The [`Archiver`] writes their indexes and checkpoints. It also steps the other jobs of its thread: `retention`, the
//! `rebuild` of bad indexes, the `scrub`, `mend`ing from a peer, and the expiry of `saved_tails`.

mod checkpoints;
mod mend;
mod rebuild;
mod retention;
pub(super) mod saved_tails;
mod scrub;

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use bytes::BytesMut;

use super::format::files;
use super::index::file::{self as index_file, Head, IndexFile};
use super::{Log, LogError, Position, Result, Segment, Snapshot};
use crate::runtime::{Doorbell, Now};
use checkpoints::Checkpoints;
use mend::Mender;
use rebuild::Rebuilder;
use retention::Retention;
use saved_tails::SavedTails;
use scrub::Scrub;

const TICK: Duration = Duration::from_millis(500);
/// Index files whose first page is read in one step after a start.
const TIMES_PER_STEP: usize = 16;

/// Turns the shards' snapshots of each full segment into an index file and, as a rule, a
/// checkpoint. It alone moves the log's `indexed` and `reclaimable`. Its calls block, so a background thread calls
/// [`Archiver::step`] whenever the archiver's bell rings or its rest is over.
pub struct Archiver {
    log: Arc<Log>,
    /// The snapshots that have arrived, by the end of their segment.
    shares: BTreeMap<Position, Vec<Snapshot>>,
    /// The next boundary's index, until it and any checkpoint that is due are on disk.
    unwritten: Option<BytesMut>,
    checkpoints: Checkpoints,
    /// Until this is committed, the log's start may come from a record that will be truncated.
    pub(crate) replayed_to: Position,
    /// The store times of the indexed segments from here on are in memory.
    timed_from: Position,
    retention: Retention,
    pub(crate) rebuilder: Rebuilder,
    pub(crate) saved_tails: SavedTails,
    scrub: Scrub,
    mender: Mender,
    is_failing: bool,
}

impl Archiver {
    /// `checkpoints` are those on disk, and `newest_bytes` is the size of the last.
    pub(crate) fn new(
        log: Arc<Log>,
        checkpoints: Vec<Position>,
        newest_bytes: usize,
        is_replicated: bool,
    ) -> Archiver {
        let checkpoints = Checkpoints::new(&log, checkpoints, newest_bytes, is_replicated);
        let (clock, timed_from) = (**log.clock.load(), log.indexed.get());
        Archiver {
            log,
            shares: BTreeMap::new(),
            unwritten: None,
            checkpoints,
            replayed_to: Position(0),
            timed_from,
            retention: Retention::new(clock),
            rebuilder: Rebuilder::default(),
            saved_tails: SavedTails::default(),
            scrub: Scrub::default(),
            mender: Mender::default(),
            is_failing: false,
        }
    }

    /// Call this on a log that has just been copied. A copy comes without indexes, so their absence is no damage.
    pub fn expect_missing_indexes(&mut self) {
        self.rebuilder.take_suspects_as_never_built();
    }

    pub fn report_expiry_to(&mut self, bell: Arc<Doorbell>) {
        self.retention.bell = Some(bell);
    }

    /// Does a bounded amount of work, and returns how long the caller may wait before the next step.
    pub fn step(&mut self, now: Now) -> Duration {
        let steady_ms = self.retention.advance_clock(&self.log, now);
        let is_busy =
            self.archive(now.instant) | self.rebuilder.step(&self.log, now.instant) | self.load_times();
        self.retention.propose_expiry(&self.log, &mut self.rebuilder, now, steady_ms);
        let rest = self.scrub.step(&self.log, &self.checkpoints.on_disk, now);
        self.saved_tails.step(&self.log, now.instant);
        let mut damage = self.scrub.damage(&self.log);
        damage.extend(self.saved_tails.damage());
        self.log.disk.health().set_damage(damage);
        let is_busy = is_busy | self.mender.step(&self.log, now.instant);
        let older = self.checkpoints.older();
        if self.log.committed.get() >= self.replayed_to {
            self.log.reclaimable.raise_up_to(older.min(self.log.start.get()), &self.log.indexed);
        }
        if is_busy { Duration::ZERO } else { TICK.min(rest) }
    }

    /// Archives the next segment if all its shares are in, and returns whether it did. After a failure, the next call
    /// tries again.
    pub(crate) fn archive(&mut self, now: Instant) -> bool {
        let outcome = self.try_archive(now);
        if let Err(error) = &outcome
            && !self.is_failing
        {
            tracing::error!(%error, "cannot write an index or checkpoint; sends will wait for it");
        }
        self.is_failing = outcome.is_err();
        let is_full = matches!(&outcome, Err(LogError::Disk(it)) if it.kind() == ErrorKind::StorageFull);
        self.log.is_archive_full.store(is_full, SeqCst);
        outcome.unwrap_or(false)
    }

    fn try_archive(&mut self, now: Instant) -> Result<bool> {
        while let Some(share) = self.log.snapshots.pop() {
            self.shares.entry(share.boundary).or_default().push(share);
        }
        let (disk, geometry) = (&*self.log.disk, &self.log.geometry);
        let segment = Segment(self.log.indexed.get());
        let position = segment.0 + geometry.segment_bytes;
        let is_committed = position <= self.log.committed.get();
        if is_committed && self.shares.get(&position).is_some_and(|shares| shares.len() == shares[0].shares) {
            let (mut states, mut runs, mut epoch) = (Vec::new(), Vec::new(), 0);
            for share in self.shares.remove(&position).into_iter().flatten() {
                states.push(share.state);
                runs.push(share.runs);
                epoch = share.epoch;
            }
            if let Some(ms) = self.retention.stored_no_earlier_than(segment)
                && let Some(first) = runs.first_mut()
            {
                first.newest_written_ms = first.newest_written_ms.max(ms);
            }
            self.checkpoints.push(position, epoch, states);
            self.unwritten = Some(index_file::encode(geometry, segment, &runs));
        }
        let Some(index) = &self.unwritten else {
            self.checkpoints.write_if_due(&self.log)?;
            self.checkpoints.write_if_at_rest(&self.log, now)?;
            return Ok(false);
        };
        files::publish_bytes(disk, &files::index(segment), index)?;
        self.checkpoints.write_if_due(&self.log)?;
        self.log.times.set(segment, Head::of(index).times);
        self.unwritten = None;
        self.log.indexed.raise_up_to(position, &self.log.committed);
        Ok(true)
    }

    /// Reads the store times of a few segments that were indexed before this start, from the newest on, and tells
    /// the scrub of those that were damaged then. Returns whether any are left.
    fn load_times(&mut self) -> bool {
        let (log, start) = (&*self.log, self.log.start.get());
        log.times.forget_below(start);
        for _ in 0..TIMES_PER_STEP {
            if self.timed_from <= start {
                return false;
            }
            let segment = log.geometry.segment(Position(self.timed_from.0 - 1));
            // A search reads an index whose times are not known, and so meets whatever is wrong with it.
            if let Ok(page) = IndexFile::read_first_page(&*log.disk, &log.geometry, segment) {
                log.times.set(segment, Head::of(&page).times);
                if IndexFile::tells_of_holes(&page) {
                    log.damage.suspect(segment, segment.0);
                }
            }
            self.timed_from = segment.0;
        }
        true
    }
}
