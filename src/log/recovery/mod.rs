//! Opens a log: loads a checkpoint, replays the frames after it, cuts a torn tail and begins a new epoch.
//!
//! Replay ends at the first gap: a frame that is missing, is not intact, or is of an earlier epoch than the one
//! before it. What that means depends on who vouches for the place:
//!
//! | A position beyond the gap was durable, says | Verdict |
//! |---|---|
//! | nobody, and no trace of a frame is at the gap | Frames in the window beyond it were never acknowledged: they are saved, then zeroed |
//! | nobody, and a broken frame is at the gap | A torn write, or damage. A standalone broker [repairs](super::repair::open) it. A group member cuts it and reports it |
//! | the local mark, a later frame or a later checkpoint | Damage. The start stops and no segment is changed |
//!
//! In a group, the durable position in a frame does not count, because it is that of its writer's disk and not of ours.

pub(super) mod intent;
mod seed;
pub(super) mod torn_tail;

pub use intent::{DamagedLog, intend_truncation};
pub use seed::Seed;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use super::archive::saved_tails::{self, SavedTails};
use super::damage::Damage;
use super::format::{
    Builder, Checkpoint, Frame, Listing, Mark, Record, Scanner, Slot, Stamp, files, identity, record,
};
use super::{
    Allocator, ApplyError, Archiver, Epoch, Geometry, Log, LogError, Position, Result, Segment, Settings,
    Snapshot,
};
use crate::log::{RetentionLimits, TopicRetentions};
use crate::model::account::AccountRecord;
use crate::runtime::buffer::BLOCK_BYTES;
use crate::runtime::{Disk, DiskError};
use torn_tail::{cut, frames_beyond};

/// The state that the log's records build. The `state` layer implements it, so that recovery need not know what records
/// mean.
pub trait Replay {
    fn apply(&mut self, record: &Record) -> Result<(), ApplyError>;
    /// The whole state, when every record of `segment` has been applied and none after.
    fn snapshot(&mut self, log: &Log, segment: Segment) -> Snapshot;
    /// The first position that retention has not given up.
    fn log_start(&self) -> Position;
    /// What the log has to say of its own retention, where the options say `configured`.
    fn retention(&self, configured: RetentionLimits) -> RetentionLimits;
    fn topic_retentions(&self) -> TopicRetentions;
    /// Whether the log is a migration's copy that has served nobody. What is cut from it is simply copied again.
    fn is_being_copied(&self) -> bool;
    fn accounts(&self) -> Vec<Arc<AccountRecord>>;
    fn epochs(&self) -> Vec<Epoch>;
    /// The epoch that a record opens, if it is of that kind.
    fn epoch_in(&self, record: &Record) -> Option<Epoch>;
    /// The unsealed records, at most a block of them, with which an epoch begins.
    fn open_epoch(&self, number: u64, position: Position) -> Vec<u8>;
}

/// What the node that opens the log is going to be, which decides the epoch that it writes in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// All that the log holds is committed, and the broker takes the next epoch.
    Standalone,
    /// The node opens the epoch that the controller has given it.
    Primary { epoch: u64 },
    /// The node opens no epoch, because it only copies a primary's frames.
    Replica,
}

/// An open log, with the two workers that the caller must keep stepping.
pub struct Opened {
    /// The id of this copy of the log, from its mark.
    pub node: u64,
    pub log: Arc<Log>,
    pub allocator: Allocator,
    pub archiver: Archiver,
}

/// Opens the log on `disk`, or creates one. `state` must start empty. On success it holds all that the log does, and
/// all of that is synced.
pub fn open(
    disk: Arc<dyn Disk>,
    settings: Settings,
    role: Role,
    state: &mut dyn Replay,
    now: Instant,
) -> Result<Opened> {
    let opened = try_open(disk, settings, role, state, IfBroken::Cut, now).map_err(advise_repair)?;
    Ok(opened.expect("a broken frame has been cut"))
}

/// What to do if the log ends in a broken frame that nobody vouches for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum IfBroken {
    Cut,
    /// Change no segment, and do not open the log. The state is then of no use.
    Stop,
}

/// Turns damage that has stopped a start into an error that tells the operator what to do.
pub(super) fn advise_repair(error: LogError) -> LogError {
    match error {
        LogError::Damaged { file, cause } => LogError::NeedsRepair { file, cause, intact_to: None },
        LogError::Disk(error) if error.is_failed_read() => LogError::NeedsRepair {
            file: error.name,
            cause: format!("a read failed: {}", error.cause),
            intact_to: None,
        },
        other => other,
    }
}

/// Like [`open`], but returns `None` where `if_broken` says to stop.
pub(super) fn try_open(
    disk: Arc<dyn Disk>,
    settings: Settings,
    role: Role,
    state: &mut dyn Replay,
    if_broken: IfBroken,
    now: Instant,
) -> Result<Option<Opened>> {
    intent::finish(&*disk)?;
    let listing = Listing::read(&*disk)?;
    let geometry = identity::open(&*disk, &listing, &settings)?;
    let marked = Slot::read(&*disk, &geometry)?;
    if marked.is_none() && !listing.segments.is_empty() {
        tracing::warn!("the mark is missing or damaged, so nothing vouches for the last frames");
    }
    // A killed broker may have left names unsynced, and from here on we rely on what we see.
    disk.sync_names()?;
    // Listed again, because writing the identity uses up a draft that an earlier start left.
    Listing::read(&*disk)?.drafts.iter().try_for_each(|draft| disk.remove(draft))?;

    let log = Log::new(disk, geometry, settings, Damage::new(role != Role::Standalone));
    let log = Arc::new(log.map_err(|cause| DiskError::new("open", "the log", cause))?);
    log.clock.store(Arc::new(marked.map(|slot| slot.clock).unwrap_or_default()));
    let checkpoint = load_checkpoint(&log, &listing)?;
    for record in record::iter(&checkpoint.records, Position(0)) {
        apply_record(state, &record, || files::checkpoint(checkpoint.position))?;
    }
    log.indexed.raise(checkpoint.position);
    log.checkpointed.raise(checkpoint.position);
    log.committed.raise(checkpoint.position);
    log.epoch.store(checkpoint.epoch, SeqCst);
    let kept = listing.checkpoints.iter().copied().filter(|&position| position <= checkpoint.position);
    let mut replay = Replayer {
        archiver: Archiver::new(
            log.clone(),
            kept.collect(),
            checkpoint.records.len(),
            role != Role::Standalone,
        ),
        log: &log,
        state,
        role,
        end: checkpoint.position,
        now,
    };
    drop(checkpoint.records);
    replay.run(&listing)?;

    let (gap, start) = (replay.end, replay.state.log_start());
    if start > gap || geometry.segment(start).0 != start {
        let cause = format!("a record says that the log starts at position {start}, which it cannot");
        return Err(LogError::damaged(files::segment(geometry.segment(gap)), cause));
    }
    let beyond =
        frames_beyond(&*log.disk, geometry, gap, &listing).map_err(|error| unreadable_from(gap, error))?;
    let vouched = [marked.map(|slot| slot.durable), listing.checkpoints.last().copied()];
    let by_frames = beyond.iter().filter(|_| role == Role::Standalone).map(|frame| frame.stamp.durable);
    check_not_vouched(&geometry, gap, vouched.into_iter().flatten().chain(by_frames))?;
    let is_broken = torn_tail::end_of_broken_frame(&*log.disk, geometry, gap, log.epoch(), &beyond)
        .map_err(|error| unreadable_from(gap, error))?
        .is_some();
    if is_broken && if_broken == IfBroken::Stop && !replay.state.is_being_copied() {
        return Ok(None);
    }
    let epochs = beyond.iter().map(|frame| frame.stamp.epoch).chain(marked.map(|slot| slot.epoch));
    let epoch = match role {
        Role::Standalone => 1 + epochs.fold(log.epoch(), u64::max),
        Role::Primary { epoch } if epoch > log.epoch() => epoch,
        Role::Primary { epoch } => {
            return Err(LogError::Unfit(format!("epoch {epoch} is not after this log's {}", log.epoch())));
        }
        Role::Replica => log.epoch(),
    };
    let mut stretches = torn_tail::stretches(&*log.disk, geometry, gap, &beyond, &listing)
        .map_err(|error| unreadable_from(gap, error))?;
    if is_broken {
        if stretches.first().is_none_or(|first| first.start > gap) {
            stretches.insert(0, gap..gap + BLOCK_BYTES);
        }
        tracing::error!(at = gap.0, "found damage, or a write that a crash tore, at the end of the log");
        cut(&*log.disk, geometry, &saved_tails::suspect_name(gap, epoch), &stretches)?;
    } else {
        cut(&*log.disk, geometry, &files::cut(gap, epoch), &stretches)?;
    }

    log.reserved.raise(gap);
    log.raise_durable(gap);
    log.named_end.raise(geometry.segment(gap).0);
    let mark = Mark::open(&*log.disk, &geometry, marked)?;
    let node = mark.node();
    // A missing one may be mended, and must then expire like any other.
    let retained = geometry.segments(start, checkpoint.position);
    let segments: BTreeSet<_> = retained.chain(listing.segments.iter().copied()).collect();
    let mut allocator = Allocator::new(log.clone(), mark, segments.into_iter().collect(), now);
    // On a full disk, the current segment is enough to start with.
    if let Err(error) = allocator.provide()
        && log.named_end.get() <= gap
    {
        return Err(error.into());
    }
    if role != Role::Replica {
        replay.open_epoch(epoch)?;
    }
    // On a full disk that copies on write, the allocator writes the mark later.
    if let Err(error) = allocator.mark(now)
        && !error.is_out_of_space()
    {
        return Err(error.into());
    }

    let Replayer { mut archiver, state, .. } = replay;
    log.start.raise(state.log_start());
    log.set_retention(state.retention(log.settings.retention_limits()));
    log.set_topic_retentions(&state.topic_retentions());
    archiver.replayed_to = gap;
    archiver.saved_tails = SavedTails::read(&*log.disk, (role == Role::Replica).then_some(gap))?;
    log.disk.health().set_damage(archiver.saved_tails.damage().collect());
    for segment in geometry.segments(log.start.get(), checkpoint.position) {
        if !listing.has(segment) {
            log.damage.suspect(segment, segment.0);
        } else if listing.indexes.binary_search(&segment).is_err() {
            archiver.rebuilder.suspect(segment);
        }
    }
    let is_orphan = |index: &&Segment| Some(*index) < listing.segments.first() && index.0 < log.start.get();
    for &orphan in listing.indexes.iter().filter(is_orphan) {
        files::remove_if_present(&*log.disk, &files::index(orphan))?;
    }
    tracing::info!(epoch, end = gap.0, replayed_bytes = gap - checkpoint.position, "opened the log");
    Ok(Some(Opened { node, log, allocator, archiver }))
}

/// The newest intact checkpoint, or an empty one if the log is there from its beginning.
fn load_checkpoint(log: &Log, listing: &Listing) -> Result<Checkpoint> {
    let mut fault = LogError::damaged("*.checkpoint", "there is none, and the log's first segments are gone");
    for &position in listing.checkpoints.iter().rev() {
        match Checkpoint::read(&*log.disk, &log.geometry, position) {
            Err(error) if error.is_damage() => {
                tracing::warn!(%error, "replaying from an earlier point");
                fault = error;
            }
            other => return other,
        }
    }
    if listing.segments.first().is_some_and(|first| first.0 > Position(0)) {
        return Err(fault);
    }
    Ok(Checkpoint::default())
}

/// Applies the frames after the checkpoint to the state, and archives the segments that they fill.
struct Replayer<'a> {
    log: &'a Log,
    state: &'a mut dyn Replay,
    archiver: Archiver,
    role: Role,
    /// The end of the last frame that has been applied.
    end: Position,
    now: Instant,
}

impl Replayer<'_> {
    fn run(&mut self, listing: &Listing) -> Result<()> {
        let (disk, geometry) = (&*self.log.disk, self.log.geometry);
        let mut scanner = Scanner::new(disk, geometry);
        loop {
            // After a kill, what we read may never have been synced. It must be before anything builds on it.
            if listing.has(Segment(self.end)) {
                disk.sync(&disk.open(&files::segment(Segment(self.end)))?)?;
            }
            match scanner.frame(self.end).map_err(|error| unreadable_from(self.end, error))? {
                Some(frame) if frame.header.stamp.epoch >= self.log.epoch() => self.apply(&frame)?,
                _ => return Ok(()),
            }
        }
    }

    fn apply(&mut self, frame: &Frame) -> Result<()> {
        apply(self.log, self.state, frame)?;
        self.log.epoch.store(frame.header.stamp.epoch, SeqCst);
        self.end = frame.header.end();
        if self.role == Role::Standalone {
            self.log.committed.raise(self.end);
        }
        if self.log.geometry.segment(self.end).0 == self.end {
            self.archiver.archive(self.now);
        }
        Ok(())
    }

    fn open_epoch(&mut self, epoch: u64) -> Result<()> {
        let (log, position) = (self.log, self.end);
        let records = self.state.open_epoch(epoch, position);
        let frame =
            Builder::with_records(log.geometry, Stamp { position, epoch, durable: position }, &records)
                .finish();
        assert_eq!(frame.bytes.len(), BLOCK_BYTES, "only one block is sure to fit in the segment");
        let segment = log.geometry.segment(position);
        let file = log.writable(segment);
        log.disk.write(&file, segment.offset_of(position), &frame.bytes)?;
        log.disk.sync(&file)?;
        log.reserved.raise(frame.header.end());
        log.raise_durable(frame.header.end());
        self.apply(&frame)
    }
}

/// Applies a frame to the whole state, and hands the archiver a snapshot if it ends its segment.
pub fn apply(log: &Log, state: &mut dyn Replay, frame: &Frame) -> Result<()> {
    let segment = log.geometry.segment(frame.position());
    for record in frame.cold_records() {
        apply_record(state, &record, || files::segment(segment))?;
    }
    if frame.header.end() == log.geometry.segment_end(segment.0) {
        log.archive(Snapshot { epoch: frame.header.stamp.epoch, ..state.snapshot(log, segment) });
    }
    Ok(())
}

fn unreadable_from(position: Position, error: LogError) -> LogError {
    match error {
        LogError::Disk(error) if error.is_failed_read() => LogError::NeedsRepair {
            file: error.name,
            cause: format!("at position {position} or soon after, a read failed: {}", error.cause),
            intact_to: Some(position),
        },
        other => other,
    }
}

/// Applies one record. If the state refuses it, the error names `file`.
fn apply_record(state: &mut dyn Replay, record: &Record<'_>, file: impl Fn() -> String) -> Result<()> {
    state.apply(record).map_err(|error| match error {
        ApplyError::Invalid(cause) => {
            LogError::damaged(file(), format!("at position {}, {cause}", record.position))
        }
        unknown => unknown.in_file(file()),
    })
}

/// Fails if any of the positions that were known to be durable lies beyond the gap.
fn check_not_vouched(
    geometry: &Geometry,
    gap: Position,
    vouched: impl Iterator<Item = Position>,
) -> Result<()> {
    match vouched.max() {
        Some(durable) if durable > gap => Err(LogError::NeedsRepair {
            file: files::segment(geometry.segment(gap)),
            cause: format!(
                "at position {gap}, a frame is missing or fails its checksum, though the log was synced up to {durable}"
            ),
            intact_to: Some(gap),
        }),
        _ => Ok(()),
    }
}
