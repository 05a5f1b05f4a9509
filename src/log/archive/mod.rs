//! Looks after the segments that are full: writes their indexes and checkpoints, and picks those to expire. The
//! scrub and the mending of segments share its thread.

mod mend;
mod rebuild;
pub(super) mod saved_tails;
mod scrub;

use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use bytes::BytesMut;

use super::error::LogError;
use super::format::checkpoint::Checkpoint;
use super::format::files;
use super::format::steady_clock::JUMP_MS_MIN;
use super::index::file::{self as index_file, IndexFile};
use super::position::{Position, Segment};
use super::shared::{Expiry, Log, Snapshot};
use crate::runtime::clock::Now;
use crate::runtime::doorbell::Doorbell;
use mend::Mender;
use rebuild::rebuild;
use saved_tails::SavedTails;
use scrub::Scrub;

const TICK: Duration = Duration::from_millis(500);
/// How long an index that could not be rebuilt is left alone.
const REBUILD_PAUSE: Duration = Duration::from_secs(10);
/// Index files whose first page is read in one step after a start.
const TIMES_PER_STEP: usize = 16;
const CHECKPOINTS_KEPT: usize = 2;
/// Segments given up by one retention record.
const EXPIRY_SEGMENTS_MAX: usize = 64;

pub struct Archiver {
    log: Arc<Log>,
    /// Wakes the shard that logs an [`Expiry`].
    expiry_bell: Option<Arc<Doorbell>>,
    shares: BTreeMap<Position, Vec<Snapshot>>,
    /// The next boundary's index and checkpoint, until both are on disk.
    unwritten: Option<(BytesMut, BytesMut)>,
    checkpoints: Vec<Position>,
    suspect_indexes: BTreeSet<Segment>,
    unrebuildable: BTreeMap<Segment, Instant>,
    /// Until this is committed, the log's start may come from a record that will be truncated.
    pub(crate) replayed_to: Position,
    /// The store times of the indexed segments from here on are in memory.
    timed_from: Position,
    /// The start that was last proposed.
    proposed: Position,
    /// The newest store times of the oldest segments, so that waiting for them to age costs no IO.
    newest_ms: BTreeMap<Segment, i64>,
    /// When damage was first seen to hide a segment's newest store time. Nothing in it is younger.
    unknown_since_ms: BTreeMap<Segment, i64>,
    /// The moment that the log's steady clock shows.
    clocked_at: Option<Instant>,
    /// The log's end and the steady time when the wall clock was last behind. What was stored then counts as that
    /// young, or it would expire as soon as the clock is put right.
    behind: Option<(Position, i64)>,
    pub(crate) saved_tails: SavedTails,
    scrub: Scrub,
    mender: Mender,
    is_failing: bool,
}

impl Archiver {
    pub(crate) fn new(log: Arc<Log>, checkpoints: Vec<Position>) -> Archiver {
        let (clock, timed_from) = (**log.clock.load(), log.indexed.get());
        Archiver {
            log,
            expiry_bell: None,
            shares: BTreeMap::new(),
            unwritten: None,
            checkpoints,
            suspect_indexes: BTreeSet::new(),
            unrebuildable: BTreeMap::new(),
            replayed_to: Position(0),
            timed_from,
            proposed: Position(0),
            newest_ms: BTreeMap::new(),
            unknown_since_ms: BTreeMap::new(),
            clocked_at: None,
            behind: (clock.skew_ms < 0).then_some((Position(u64::MAX), clock.ms)),
            saved_tails: SavedTails::default(),
            scrub: Scrub::default(),
            mender: Mender::default(),
            is_failing: false,
        }
    }

    pub fn report_expiry_to(&mut self, bell: Arc<Doorbell>) {
        self.expiry_bell = Some(bell);
    }

    pub(crate) fn suspect(&mut self, segment: Segment) {
        if !self.unrebuildable.contains_key(&segment) {
            self.suspect_indexes.insert(segment);
        }
    }

    /// Does a little work, and says how long it can rest.
    pub fn step(&mut self, now: Now) -> Duration {
        let steady_ms = self.advance_clock(now);
        let is_busy = self.archive() | self.rebuild_next_index(now.instant) | self.load_times();
        self.propose_expiry(Now { wall_ms: now.wall_ms.min(steady_ms), ..now }, now.wall_ms.max(steady_ms));
        let rest = self.scrub.step(&self.log, &self.checkpoints, now);
        self.saved_tails.step(&self.log, now.instant);
        let mut damage = self.scrub.damage(&self.log);
        damage.extend(self.saved_tails.damage());
        self.log.disk.health().set_damage(damage);
        let is_busy = is_busy | self.mender.step(&self.log, now.instant);
        // The log is kept from the older checkpoint on. The log's own beginning serves as the first of them.
        let older = self.checkpoints.iter().rev().nth(CHECKPOINTS_KEPT - 1).copied().unwrap_or_default();
        if self.log.committed.get() >= self.replayed_to {
            self.log.reclaimable.raise(older.min(self.log.start.get()));
        }
        if is_busy { Duration::ZERO } else { TICK.min(rest) }
    }

    fn advance_clock(&mut self, now: Now) -> i64 {
        let clocked_at = self.clocked_at.get_or_insert(now.instant);
        let elapsed_ms = (now.instant - *clocked_at).as_millis() as u64;
        *clocked_at += Duration::from_millis(elapsed_ms);
        let before = **self.log.clock.load();
        let clock = before.advanced(elapsed_ms as i64, now.wall_ms, self.log.settings.retention);
        if clock.skew_ms != 0 && before.skew_ms == 0 {
            tracing::info!(
                seconds = clock.skew_ms / 1000,
                "the clock has jumped, or the broker was down; messages age by that only after a whole --retention"
            );
        }
        if before.skew_ms.min(clock.skew_ms) < 0 {
            self.behind = Some((self.log.reserved.get(), clock.ms));
        }
        self.log.clock.store(Arc::new(clock));
        clock.ms
    }

    /// Archives the next segment, if all its shares are in. After a failure it is tried again.
    pub(crate) fn archive(&mut self) -> bool {
        let outcome = self.try_archive();
        if let (Err(error), false) = (&outcome, self.is_failing) {
            tracing::error!(%error, "cannot write an index or checkpoint; sends will wait for it");
        }
        self.is_failing = outcome.is_err();
        let is_full = matches!(&outcome, Err(LogError::Disk(it)) if it.kind() == ErrorKind::StorageFull);
        self.log.is_archive_full.store(is_full, SeqCst);
        outcome.unwrap_or(false)
    }

    fn try_archive(&mut self) -> Result<bool, LogError> {
        while let Some(share) = self.log.snapshots.pop() {
            self.shares.entry(share.boundary).or_default().push(share);
        }
        let (disk, geometry) = (&*self.log.disk, &self.log.geometry);
        let segment = Segment(self.log.indexed.get());
        let position = segment.0 + geometry.segment_bytes;
        let is_committed = position <= self.log.committed.get();
        if is_committed && self.shares.get(&position).is_some_and(|shares| shares.len() == shares[0].shares) {
            let (mut records, mut runs, mut epoch) = (Vec::new(), Vec::new(), 0);
            for share in self.shares.remove(&position).into_iter().flatten() {
                // The first share can be large, and is not copied.
                match (share.state)() {
                    first if records.is_empty() => records = first,
                    more => records.extend(more),
                }
                runs.push(share.runs);
                epoch = share.epoch;
            }
            if let Some((first, (_, ms))) =
                runs.first_mut().zip(self.behind.filter(|(end, _)| segment.0 < *end))
            {
                first.newest_pending_ms = first.newest_pending_ms.max(ms);
            }
            let checkpoint = Checkpoint { position, epoch, records: records.into() };
            self.unwritten =
                Some((index_file::encode(geometry, segment, &runs), checkpoint.encode(geometry)));
        }
        let Some((index, checkpoint)) = &self.unwritten else { return Ok(false) };
        files::publish_bytes(disk, &files::index(segment), index)?;
        files::publish_bytes(disk, &files::checkpoint(position), checkpoint)?;
        self.log.times.set(segment, index_file::times_of(index));
        self.unwritten = None;
        self.checkpoints.push(position);
        self.log.indexed.raise(position);
        while self.checkpoints.len() > CHECKPOINTS_KEPT {
            files::remove_if_present(disk, &files::checkpoint(self.checkpoints[0]))?;
            self.checkpoints.remove(0);
        }
        Ok(true)
    }

    /// Reads the store times of a few segments that were indexed before this start, from the newest on. Tells whether
    /// any are left.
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
                log.times.set(segment, index_file::times_of(&page));
            }
            self.timed_from = segment.0;
        }
        true
    }

    /// Checks one suspect index and rebuilds it if need be. A rebuild starts from the index before.
    fn rebuild_next_index(&mut self, now: Instant) -> bool {
        while let Some(segment) = self.log.rebuilds.pop() {
            self.suspect(segment);
        }
        self.unrebuildable.retain(|_, failed_at| now - *failed_at < REBUILD_PAUSE);
        let Some(segment) = self.suspect_indexes.pop_first() else { return false };
        let (log, start) = (&*self.log, self.log.start.get());
        if !(start..log.indexed.get()).contains(&segment.0) {
            return true;
        }
        let fault = match IndexFile::read(&*log.disk, &log.geometry, segment) {
            Ok(index) if !index.is_partial() || log.damage.suspects().contains_key(&segment) => return true,
            Ok(_) => {
                // The next one may have been rebuilt from it.
                self.suspect_indexes.insert(Segment(log.geometry.segment_end(segment.0)));
                LogError::damaged(files::index(segment), "it was built while the log was damaged")
            }
            Err(fault) => fault,
        };
        let before = (segment.0 > start).then(|| log.geometry.segment(Position(segment.0.0 - 1)));
        let rebuilt = match before.map(|before| (before, IndexFile::read(&*log.disk, &log.geometry, before)))
        {
            Some((before, Err(_))) if !self.unrebuildable.contains_key(&before) => {
                self.suspect_indexes.extend([before, segment]);
                return true;
            }
            other => {
                other.map(|(_, index)| index).transpose().and_then(|before| rebuild(log, segment, before))
            }
        };
        match rebuilt {
            Ok(()) => {
                log.disk.health().count_mended();
                tracing::warn!(%fault, "rebuilt an index from the log");
            }
            Err(error) => {
                tracing::error!(%fault, %error, "cannot rebuild an index");
                self.unrebuildable.insert(segment, now);
            }
        }
        true
    }

    /// Finds the last segment that is too old, or that makes the log too large, and proposes to start after it.
    /// `now` is by the slower of the two clocks, and `latest_ms` by the faster.
    fn propose_expiry(&mut self, now: Now, latest_ms: i64) {
        let log = self.log.clone();
        let start = log.start.get();
        let Some(bell) = self.expiry_bell.clone().filter(|_| start >= self.proposed) else { return };
        self.newest_ms.retain(|segment, _| segment.0 >= start);
        self.unknown_since_ms.retain(|segment, _| segment.0 >= start);
        // One of unknown age goes together with a later segment whose messages have aged.
        let (mut last, mut left, mut follows_unknown) = (None, EXPIRY_SEGMENTS_MAX, false);
        for segment in log.geometry.segments(start, log.indexed.get()) {
            // Pending messages are written again one segment at a time, so that a full disk gains room as it goes.
            let has_pending = log.first_pending.load(SeqCst) < log.geometry.segment_end(segment.0).0;
            if left == 0 || (last.is_some() && has_pending) {
                break;
            }
            // If they counted, a log that they fill would copy them for ever.
            let allowance = 2 * log.pending_bytes.load(SeqCst);
            let bytes_from_here = ((log.durable.get() - segment.0) as u64).saturating_sub(allowance);
            let is_surplus = log.settings.retention_bytes.is_some_and(|max| bytes_from_here > max);
            let newest_ms = match self.newest_ms.get(&segment) {
                Some(&newest_ms) => Ok(Some(newest_ms)),
                None => IndexFile::read_newest_ms(&*log.disk, &log.geometry, segment),
            };
            match newest_ms {
                Ok(_) if is_surplus => (last, follows_unknown) = (Some(segment), false),
                Ok(Some(0)) if follows_unknown => continue,
                Ok(Some(newest_ms)) if now.has_aged(newest_ms, log.settings.retention) => {
                    (last, follows_unknown) = (Some(segment), false);
                }
                Ok(Some(newest_ms)) => {
                    self.newest_ms.insert(segment, newest_ms);
                    if newest_ms <= latest_ms.saturating_add(JUMP_MS_MIN) {
                        break;
                    }
                    // It was stored by a clock that had jumped ahead.
                    follows_unknown = true;
                    continue;
                }
                Ok(None) => {
                    let since_ms = *self.unknown_since_ms.entry(segment).or_insert(latest_ms);
                    follows_unknown = !now.has_aged(since_ms, log.settings.retention);
                    if follows_unknown {
                        continue;
                    }
                    last = Some(segment);
                }
                Err(_) => {
                    self.suspect(segment);
                    follows_unknown = true;
                }
            }
            left -= 1;
        }
        let Some(last) = last else { return };
        if self.unrebuildable.contains_key(&last) {
            return;
        }
        let Ok(index) = IndexFile::read(&*log.disk, &log.geometry, last) else { return self.suspect(last) };
        self.proposed = last.0 + log.geometry.segment_bytes;
        let mut min_offsets: BTreeMap<_, _> = index.rows().map(|row| (row.key, row.end())).collect();
        // Where damage hides a queue's end, the next segment knows where it goes on.
        if index.is_partial()
            && let Ok(next) = IndexFile::read(&*log.disk, &log.geometry, Segment(self.proposed))
        {
            min_offsets.extend(next.rows().map(|row| (row.key, row.first)));
        }
        log.expiry
            .force_push(Expiry { start: self.proposed, min_offsets: min_offsets.into_iter().collect() });
        bell.ring();
    }
}
