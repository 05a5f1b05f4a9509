//! A replica: writes the primary's frames where the primary wrote them, syncs, acknowledges, and applies them once
//! they are committed. Its state serves only its checkpoints; a promotion opens the log anew.
//!
//! Its calls block on the disk. While one batch of frames is synced, the next gathers in the socket.
//!
//! If its log is too damaged to open, it changes nothing and reports a made-up node id, so that it is not elected. A
//! primary has all that was committed, so once one answers, the replica gives up what it cannot read and copies it again.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::group::{LogStatus, Member};
use super::link::{Item, Link, LinkFault, Message, check_frame};
use crate::log::recovery::{self, Role};
use crate::log::{
    Allocator, Archiver, DamagedLog, Frame, Log, LogError, Opened, Position, Replay, Seed, Settings,
    random_id, write_frames,
};
use crate::model::account::AccountRecord;
use crate::runtime::{Disk, DiskError};

/// How often a replica says that it is receiving, while a frame or a whole copy takes long to arrive.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(1);

/// Owns a replica's log and its end of the link. One thread fills the link's input and calls [`Replica::step`].
///
/// It acknowledges only what it has synced, and never truncates what it knows to be committed.
pub struct Replica {
    config: ReplicaConfig,
    /// Between calls, one of these three is set. A damaged log comes with the made-up node id.
    open: Option<OpenLog>,
    seed: Option<Seed>,
    damaged: Option<(DamagedLog, u64)>,
    /// Another thread steps the archiver, so that indexing never delays an acknowledgement.
    pub archiver: Arc<Mutex<Option<Archiver>>>,
    pub link: Link,
    /// The epoch whose primary is at the other end.
    epoch: u64,
    /// Frames that are checked and not yet written. They end at `next`.
    arrived: Vec<Frame>,
    next: Position,
    /// What the primary has last said is committed.
    committed: Position,
    /// When the primary was last told that bytes are arriving. `None` unless it has asked for that.
    progress_told_at: Option<Instant>,
    /// The size of the incomplete item that the last step left in the link's input.
    partial_bytes: usize,
}

/// Why a step of a replica has failed.
#[derive(Debug, thiserror::Error)]
pub enum ReplicaError {
    /// Only the link is at fault: connect again.
    #[error(transparent)]
    Link(#[from] LinkFault),
    /// The replica is of no further use.
    #[error(transparent)]
    Log(#[from] LogError),
}

impl From<DiskError> for ReplicaError {
    fn from(error: DiskError) -> ReplicaError {
        ReplicaError::Log(error.into())
    }
}

/// Who a replica is, and what it needs to open its log, which it does again after each truncation or seed.
pub struct ReplicaConfig {
    pub disk: Arc<dyn Disk>,
    pub settings: Settings,
    pub empty_state: fn() -> Box<dyn Replay + Send>,
    pub address: String,
    pub incarnation: u64,
    /// The highest format level whose records that state can apply.
    pub format_level: u32,
}

/// A replica's log, with the state that its committed frames add up to.
struct OpenLog {
    log: Arc<Log>,
    node: u64,
    allocator: Allocator,
    state: Box<dyn Replay + Send>,
    /// Synced, and not yet known to be committed. The primary's window bounds them.
    unapplied: VecDeque<Frame>,
}

impl Replica {
    pub fn open(config: ReplicaConfig, now: Instant) -> Result<Replica, LogError> {
        let (archiver, link, arrived, next, committed) = Default::default();
        let mut replica = Replica {
            config,
            open: None,
            seed: None,
            damaged: None,
            archiver,
            link,
            epoch: 0,
            arrived,
            next,
            committed,
            progress_told_at: None,
            partial_bytes: 0,
        };
        // A read that fails once must not cost the replica its log.
        let opened = match replica.reopen(now) {
            Err(LogError::NeedsRepair { .. }) => replica.reopen(now),
            other => other,
        };
        let Err(error) = opened else { return Ok(replica) };
        let LogError::NeedsRepair { intact_to, .. } = error else { return Err(error) };
        let Some(damaged) = DamagedLog::read(&*replica.config.disk, intact_to) else { return Err(error) };
        tracing::error!(%error, "cannot open the log; waiting for a primary to mend it from");
        replica.config.disk.health().set_damage(vec![error.to_string()]);
        replica.damaged = Some((damaged, random_id()));
        Ok(replica)
    }

    /// `None` while it is being seeded.
    pub fn status(&self) -> Option<LogStatus> {
        if let Some((DamagedLog { log_id, epoch, end, .. }, node)) = self.damaged {
            return Some(LogStatus { node, log_id, epoch, end, is_damaged: true });
        }
        let OpenLog { log, node, .. } = self.open.as_ref()?;
        let (log_id, epoch, end) = (log.geometry.log_id, log.epoch(), log.durable.get());
        Some(LogStatus { node: *node, log_id, epoch, end, is_damaged: false })
    }

    /// The accounts in the committed part of the log, if that is open.
    pub fn accounts(&self) -> Option<Vec<Arc<AccountRecord>>> {
        Some(self.open.as_ref()?.state.accounts())
    }

    /// Forgets the old link, and all that came by it and is not written. Call it when a link ends too.
    pub fn reset_link(&mut self, now: Instant) -> Result<(), LogError> {
        (self.link, self.committed, self.progress_told_at, self.partial_bytes) = Default::default();
        self.arrived.clear();
        match &self.open {
            Some(open) => self.next = open.log.durable.get(),
            None if self.damaged.is_some() => {}
            None => self.reopen(now)?,
        }
        Ok(())
    }

    /// Begins a fresh link to the primary of `epoch`.
    pub fn follow(&mut self, epoch: u64) {
        self.epoch = epoch;
        let Some(LogStatus { node, log_id, end, .. }) = self.status() else { return };
        let member =
            Member { address: self.config.address.clone(), node, incarnation: self.config.incarnation };
        let mut epochs = Vec::new();
        if let Some(OpenLog { state, unapplied, .. }) = &self.open {
            epochs = state.epochs();
            let records = unapplied.iter().flat_map(Frame::records);
            epochs.extend(records.filter_map(|record| state.epoch_in(&record)));
        }
        let format_level = self.config.format_level;
        self.link.send(&Message::Follow { member, epoch, log_id, epochs, end, format_level });
    }

    /// Whether to read more from the socket. Frames that wait for disk space hold the rest back.
    pub fn wants_input(&self) -> bool {
        self.arrived.is_empty()
    }

    /// Handles all the link's input, and looks after the log. Call it now and then even with no link.
    pub fn step(&mut self, now: Instant) -> Result<(), ReplicaError> {
        self.store(now)?;
        self.maintain(now)
    }

    /// The first half of a step, after which the link has the acknowledgements that the primary waits for.
    pub fn store(&mut self, now: Instant) -> Result<(), ReplicaError> {
        let has_input = self.link.input.len() > self.partial_bytes;
        while let Some(item) = self.link.receive()? {
            match item {
                Item::Frame(bytes) => self.receive_frame(bytes)?,
                Item::Message(message) => self.receive(message, now)?,
                Item::Mend(message) if let Some(open) = &self.open => {
                    open.log.handle_mend_message(0, message)
                }
                Item::Mend(_) => {}
            }
        }
        self.partial_bytes = self.link.input.len();
        if has_input && (self.partial_bytes > 0 || self.seed.is_some()) {
            self.tell_progress(now);
        }
        if let Some(seed) = &mut self.seed {
            seed.write(&std::mem::take(&mut self.arrived))?;
        }
        while self.write()? {}
        Ok(())
    }

    /// The second half of a step: applies what is committed, and prepares segments.
    pub fn maintain(&mut self, now: Instant) -> Result<(), ReplicaError> {
        let Some(open) = &mut self.open else { return Ok(()) };
        open.apply(self.committed)?;
        open.allocator.step(now);
        // Between links, or before the primary has accepted this one, nobody would listen.
        while let Some((_, message)) = open.log.damage.outbox.pop() {
            if self.committed > Position(0) {
                self.link.send_mend(message);
            }
        }
        Ok(())
    }

    /// Writes the mark a last time.
    pub fn close(mut self, now: Instant) -> Result<(), DiskError> {
        self.set_archiver(None);
        let Some(open) = &mut self.open else { return Ok(()) };
        open.allocator.write_mark()?;
        open.allocator.mark(now)
    }

    /// Keeps the primary from taking a slow link for a dead one, and from sending the same bytes again on a new link.
    fn tell_progress(&mut self, now: Instant) {
        if self.progress_told_at.is_some_and(|at| now - at >= PROGRESS_INTERVAL) {
            self.progress_told_at = Some(now);
            self.link.send(&Message::Receiving);
        }
    }

    fn receive_frame(&mut self, bytes: bytes::Bytes) -> Result<(), LinkFault> {
        let (geometry, log_epoch) = match (&self.open, &self.seed) {
            (Some(open), _) => (open.log.geometry, open.log.epoch()),
            (None, Some(seed)) => (seed.geometry, 0),
            (None, None) => end_link!("the primary sent an unexpected frame"),
        };
        let frame = check_frame(bytes, &geometry, self.next)?;
        let before = self.arrived.last().map_or(log_epoch, |last| last.header.stamp.epoch);
        if !(before..=self.epoch).contains(&frame.header.stamp.epoch) {
            end_link!("a frame of epoch {} out of order", frame.header.stamp.epoch);
        }
        self.next = frame.header.end();
        self.arrived.push(frame);
        Ok(())
    }

    fn receive(&mut self, message: Message, now: Instant) -> Result<(), ReplicaError> {
        if matches!(message, Message::Truncate(_) | Message::Seed { .. })
            && let Some((damaged, _)) = self.damaged.take_if(|(damaged, _)| damaged.epoch <= self.epoch)
        {
            damaged.abandon(&*self.config.disk)?;
            self.reopen(now)?;
            self.config.disk.health().count_mended();
            end_link!("we have given up what was damaged, and will fetch it again");
        }
        match (message, &self.open, &mut self.seed) {
            // After a restart we may hear of an old primary first. It must not make us cut off a newer epoch.
            (_, Some(open), _) if open.log.epoch() > self.epoch => {
                let (theirs, ours) = (self.epoch, open.log.epoch());
                end_link!("the primary of epoch {theirs} is behind our log's epoch {ours}");
            }
            (Message::Committed(position), ..) => self.committed = position,
            (Message::AskForProgress, ..) => self.progress_told_at = Some(now),
            (Message::Truncate(at), Some(open), _) if self.arrived.is_empty() => {
                let (committed, end) = (open.log.committed.get(), open.log.durable.get());
                if !(committed..end).contains(&at) || !at.is_on_a_block() {
                    end_link!("asked to truncate at {at}, though up to {committed} of {end} is committed");
                }
                self.release_log();
                recovery::intend_truncation(&*self.config.disk, at, end)?;
                self.reopen(now)?;
                self.follow(self.epoch);
            }
            (Message::Seed { geometry, start, end }, Some(_), _) if self.arrived.is_empty() => {
                if !geometry.is_sound() || geometry.segment(start).0 != start {
                    end_link!("the primary's log has an impossible shape");
                }
                geometry
                    .check_fit(&self.config.settings)
                    .map_err(|error| LinkFault(format!("cannot copy the group's log: {error}")))?;
                tracing::info!(bytes = end - start, "copying the primary's log");
                self.release_log();
                self.seed = Some(Seed::begin(self.config.disk.clone(), geometry, end)?);
                self.next = start;
            }
            (Message::Extend { end }, Some(open), _) if self.arrived.is_empty() => {
                let geometry = open.log.geometry;
                if end <= self.next || geometry.segment(end).0 != end {
                    end_link!("asked to copy up to {end}, though our log ends at {}", self.next);
                }
                tracing::warn!(
                    bytes = end - self.next,
                    "copying the primary's log up to a checkpoint beyond its damage"
                );
                self.release_log();
                self.seed = Some(Seed::extend(self.config.disk.clone(), geometry, self.next, end)?);
            }
            (Message::Blocks(blocks), _, Some(seed)) => {
                let end = self.next + blocks.len();
                if !end.is_on_a_block()
                    || blocks.is_empty()
                    || end > seed.end.min(seed.geometry.segment_end(self.next))
                {
                    end_link!(
                        "{} bytes of a damaged segment do not fit at position {}",
                        blocks.len(),
                        self.next
                    );
                }
                seed.write(&std::mem::take(&mut self.arrived))?;
                seed.write_blocks(self.next, &blocks)?;
                self.next = end;
            }
            (Message::Checkpoint(chunk), _, Some(seed))
                if seed.checkpoint.len() < self.config.settings.memory_bytes =>
            {
                seed.checkpoint.extend(chunk);
            }
            (Message::SkipTo(position), _, Some(seed))
                if position > self.next && seed.geometry.segment(position).0 == position =>
            {
                seed.write(&std::mem::take(&mut self.arrived))?;
                self.next = position;
            }
            (Message::SeedEnd, _, Some(seed)) if self.next == seed.end => {
                seed.check_checkpoint().map_err(|error| LinkFault(format!("the primary's {error}")))?;
                seed.write(&std::mem::take(&mut self.arrived))?;
                self.seed.take().expect("it has just matched").finish()?;
                let mut archiver = self.open_log(now)?;
                archiver.expect_missing_indexes();
                self.set_archiver(Some(archiver));
                self.follow(self.epoch);
            }
            (Message::Refuse(cause), ..) => end_link!("the primary refuses us: {cause}"),
            _ => end_link!("the primary sent an unexpected message"),
        }
        Ok(())
    }

    /// Writes, syncs and acknowledges as many frames as there is room for, and tells whether there were any.
    fn write(&mut self) -> Result<bool, DiskError> {
        let Some(OpenLog { log, unapplied, .. }) = &mut self.open else { return Ok(false) };
        let count = self.arrived.iter().take_while(|frame| log.admit(&frame.header)).count();
        let Some(last) = self.arrived[..count].last().map(|frame| frame.header) else { return Ok(false) };
        let frames = &self.arrived[..count];
        debug_assert_eq!(frames[0].position(), log.durable.get(), "a replica's log has no gap");
        let files = match write_frames(&*log.disk, &log.geometry, frames, |it| Ok(log.writable(it))) {
            // A file system that copies on write is full. The frames wait, as they would for a segment.
            Err(error) if error.is_out_of_space() => return Ok(false),
            written => written?,
        };
        for file in files {
            if !is_disabled!(SyncOnReplica) {
                log.disk.sync(&file)?;
            }
        }
        log.handle_copied(&last);
        unapplied.extend(self.arrived.drain(..count));
        self.link.send(&Message::Synced(last.end()));
        Ok(true)
    }

    fn release_log(&mut self) {
        self.set_archiver(None);
        (self.open, self.seed) = (None, None);
    }

    fn reopen(&mut self, now: Instant) -> Result<(), LogError> {
        let archiver = self.open_log(now)?;
        self.set_archiver(Some(archiver));
        Ok(())
    }

    /// Returns the log's archiver, which has not been set to work yet.
    fn open_log(&mut self, now: Instant) -> Result<Archiver, LogError> {
        self.release_log();
        let mut state = (self.config.empty_state)();
        let Opened { log, node, allocator, archiver, .. } =
            recovery::open(self.config.disk.clone(), self.config.settings, Role::Replica, &mut *state, now)?;
        self.next = log.durable.get();
        self.open = Some(OpenLog { log, node, allocator, state, unapplied: VecDeque::new() });
        Ok(archiver)
    }

    /// Waits for a step of the old archiver that is under way.
    fn set_archiver(&self, archiver: Option<Archiver>) {
        *self.archiver.lock().expect("no holder panics") = archiver;
    }
}

impl OpenLog {
    fn apply(&mut self, committed: Position) -> Result<(), LogError> {
        let committed = committed.min(self.log.durable.get());
        while let Some(frame) = self.unapplied.pop_front_if(|frame| frame.header.end() <= committed) {
            recovery::apply(&self.log, &mut *self.state, &frame)?;
        }
        self.log.raise_committed(committed);
        self.log.start.raise(self.state.log_start());
        self.log.set_retention(self.state.retention(self.log.settings.retention_limits()));
        self.log.set_topic_retentions(&self.state.topic_retentions());
        Ok(())
    }
}
