//! A replica: writes the primary's frames where the primary wrote them, syncs, acknowledges, and applies them once
//! they are committed. Its state serves only its checkpoints; a promotion opens the log anew.
//!
//! Its calls block on the disk. While one batch of frames is synced, the next gathers in the socket.
//!
//! If its log is too damaged to open, it changes nothing and passes for a stranger, whom nobody elects, until a primary
//! answers. That one has all that was committed, so the replica then gives up what it cannot read and fetches it again.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use super::group::{LogStatus, Member};
use super::link::{Item, Link, LinkFault, Message, check_frame};
use crate::log::frame::Frame;
use crate::log::recovery::{self, DamagedLog, Replay, Role, Seed};
use crate::log::{Allocator, Archiver, Log, LogError, Position, Settings, random_id, write_frames};
use crate::runtime::disk::{Disk, DiskError};

#[derive(Debug, thiserror::Error)]
pub enum ReplicaError {
    /// Connect again.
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

#[derive(Clone)]
pub struct ReplicaConfig {
    pub disk: Arc<dyn Disk>,
    pub settings: Settings,
    pub empty_state: fn() -> Box<dyn Replay + Send>,
    pub address: String,
    pub incarnation: u64,
    /// The highest format level whose records that state can apply.
    pub format_level: u32,
}

struct Open {
    log: Arc<Log>,
    node: u64,
    allocator: Allocator,
    state: Box<dyn Replay + Send>,
    /// Synced, and not yet known to be committed. The primary's window bounds them.
    unapplied: VecDeque<Frame>,
}

pub struct Replica {
    config: ReplicaConfig,
    /// One of these three, between calls. A wreck comes with the node id that it goes by.
    open: Option<Open>,
    seed: Option<Seed>,
    wreck: Option<(DamagedLog, u64)>,
    /// Another thread steps it, so that indexing never delays an acknowledgement.
    pub archiver: Arc<Mutex<Option<Archiver>>>,
    pub link: Link,
    /// The epoch whose primary is at the other end.
    epoch: u64,
    /// Checked and not yet written, up to `next`.
    arrived: Vec<Frame>,
    next: Position,
    committed: Position,
}

impl Replica {
    pub fn open(config: ReplicaConfig, now: Instant) -> Result<Replica, LogError> {
        let (archiver, link, arrived, next, committed) = Default::default();
        let mut replica = Replica {
            config,
            open: None,
            seed: None,
            wreck: None,
            archiver,
            link,
            epoch: 0,
            arrived,
            next,
            committed,
        };
        // A read that fails once must not cost it its log.
        let opened = match replica.reopen(now) {
            Err(LogError::NeedsRepair { .. }) => replica.reopen(now),
            other => other,
        };
        let Err(error) = opened else { return Ok(replica) };
        let LogError::NeedsRepair { intact_to, .. } = error else { return Err(error) };
        let Some(wreck) = DamagedLog::read(&*replica.config.disk, intact_to) else { return Err(error) };
        tracing::error!(%error, "cannot open the log; waiting for a primary to mend it from");
        replica.config.disk.health().set_damage(vec![error.to_string()]);
        replica.wreck = Some((wreck, random_id()));
        Ok(replica)
    }

    /// `None` while it is being seeded.
    pub fn status(&self) -> Option<LogStatus> {
        if let Some((DamagedLog { log_id, epoch, end, .. }, node)) = self.wreck {
            return Some(LogStatus { node, log_id, epoch, end, is_damaged: true });
        }
        let Open { log, node, .. } = self.open.as_ref()?;
        Some(LogStatus {
            node: *node,
            log_id: log.geometry.log_id,
            epoch: log.epoch(),
            end: log.durable.get(),
            is_damaged: false,
        })
    }

    /// Forgets the old link, and all that came by it and is not written. Call it when a link ends too.
    pub fn reset_link(&mut self, now: Instant) -> Result<(), LogError> {
        (self.link, self.committed) = Default::default();
        self.arrived.clear();
        match &self.open {
            Some(open) => self.next = open.log.durable.get(),
            None if self.wreck.is_some() => {}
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
        if let Some(Open { state, unapplied, .. }) = &self.open {
            epochs = state.epochs();
            epochs.extend(
                unapplied.iter().flat_map(Frame::records).filter_map(|record| state.epoch_in(&record)),
            );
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
        while let Some(item) = self.link.receive()? {
            match item {
                Item::Frame(bytes) => self.receive_frame(bytes)?,
                Item::Message(message) => self.receive(message, now)?,
                Item::Parcel(parcel) => {
                    self.open.iter().for_each(|open| open.log.handle_mend_message(0, parcel.clone()))
                }
            }
        }
        if let Some(seed) = &mut self.seed {
            seed.write(&std::mem::take(&mut self.arrived))?;
        }
        while self.write()? {}
        let Some(open) = &mut self.open else { return Ok(()) };
        open.apply(self.committed)?;
        open.allocator.step(now);
        // Between links, or before the primary has accepted this one, nobody would listen.
        while let Some((_, parcel)) = open.log.damage.outbox.pop() {
            (self.committed > Position(0)).then(|| self.link.send_parcel(parcel));
        }
        Ok(())
    }

    /// Writes the mark a last time.
    pub fn close(mut self, now: Instant) -> Result<(), DiskError> {
        self.set_archiver(None);
        self.open
            .as_mut()
            .map_or(Ok(()), |open| open.allocator.write_mark().and_then(|()| open.allocator.mark(now)))
    }

    fn receive_frame(&mut self, bytes: bytes::Bytes) -> Result<(), LinkFault> {
        let geometry =
            self.open.as_ref().map(|open| open.log.geometry).or(self.seed.as_ref().map(|seed| seed.geometry));
        let geometry = geometry.ok_or_else(|| LinkFault("the primary sent a frame out of turn".into()))?;
        let frame = check_frame(bytes, &geometry, self.next)?;
        let before = self
            .arrived
            .last()
            .map(|last| last.header.stamp.epoch)
            .or(self.status().map(|status| status.epoch));
        if !(before.unwrap_or(0)..=self.epoch).contains(&frame.header.stamp.epoch) {
            return Err(LinkFault(format!("a frame of epoch {} out of order", frame.header.stamp.epoch)));
        }
        self.next = frame.header.end();
        self.arrived.push(frame);
        Ok(())
    }

    fn receive(&mut self, message: Message, now: Instant) -> Result<(), ReplicaError> {
        if matches!(message, Message::Truncate(_) | Message::Seed { .. })
            && let Some((wreck, _)) = self.wreck.take_if(|(wreck, _)| wreck.epoch <= self.epoch)
        {
            wreck.abandon(&*self.config.disk)?;
            self.reopen(now)?;
            self.config.disk.health().count_mended();
            return Err(LinkFault("we have given up what was damaged, and will fetch it again".into()).into());
        }
        match (message, &self.open, &mut self.seed) {
            // After a restart we may hear of an old primary first. What it lacks is not for it to take away.
            (_, Some(open), _) if open.log.epoch() > self.epoch => {
                let (theirs, ours) = (self.epoch, open.log.epoch());
                return Err(LinkFault(format!(
                    "the primary of epoch {theirs} is behind our log's epoch {ours}"
                ))
                .into());
            }
            (Message::Committed(position), ..) => self.committed = position,
            (Message::Truncate(at), Some(open), _) if self.arrived.is_empty() => {
                let (committed, end) = (open.log.committed.get(), open.log.durable.get());
                if !(committed..end).contains(&at) || !at.is_on_a_block() {
                    return Err(LinkFault(format!(
                        "asked to truncate at {at}, though up to {committed} of {end} is committed"
                    ))
                    .into());
                }
                self.shut();
                recovery::intend_truncation(&*self.config.disk, at, end)?;
                self.reopen(now)?;
                self.follow(self.epoch);
            }
            (Message::Seed { geometry, start, end }, Some(_), _) if self.arrived.is_empty() => {
                if !geometry.is_sound() || geometry.segment(start).0 != start {
                    return Err(LinkFault("the primary's log has an impossible shape".into()).into());
                }
                geometry
                    .check_fit(&self.config.settings)
                    .map_err(|error| LinkFault(format!("cannot copy the group's log: {error}")))?;
                tracing::info!(bytes = end - start, "copying the primary's log");
                self.shut();
                (self.seed, self.next) = (Some(Seed::begin(self.config.disk.clone(), geometry, end)?), start);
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
                self.seed.take().map_or(Ok(()), Seed::finish)?;
                self.reopen(now)?;
                self.follow(self.epoch);
            }
            (Message::Refuse(cause), ..) => {
                return Err(LinkFault(format!("the primary refuses us: {cause}")).into());
            }
            _ => return Err(LinkFault("the primary sent something out of turn".into()).into()),
        }
        Ok(())
    }

    /// Writes, syncs and acknowledges as many frames as there is room for, and tells whether there were any.
    fn write(&mut self) -> Result<bool, DiskError> {
        let Some(Open { log, unapplied, .. }) = &mut self.open else { return Ok(false) };
        let count = self.arrived.iter().take_while(|frame| log.admit(&frame.header)).count();
        let Some(last) = self.arrived[..count].last().map(|frame| frame.header) else { return Ok(false) };
        let frames = &self.arrived[..count];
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

    fn shut(&mut self) {
        self.set_archiver(None);
        (self.open, self.seed) = (None, None);
    }

    fn reopen(&mut self, now: Instant) -> Result<(), LogError> {
        self.shut();
        let mut state = (self.config.empty_state)();
        let opened =
            recovery::open(self.config.disk.clone(), self.config.settings, Role::Replica, &mut *state, now)?;
        self.next = opened.log.durable.get();
        self.set_archiver(Some(opened.archiver));
        self.open = Some(Open {
            log: opened.log,
            node: opened.node,
            allocator: opened.allocator,
            state,
            unapplied: VecDeque::new(),
        });
        Ok(())
    }

    /// Waits for a step that is under way.
    fn set_archiver(&self, archiver: Option<Archiver>) {
        *self.archiver.lock().expect("no holder panics") = archiver;
    }
}

impl Open {
    fn apply(&mut self, committed: Position) -> Result<(), LogError> {
        let committed = committed.min(self.log.durable.get());
        while let Some(frame) = self.unapplied.pop_front_if(|frame| frame.header.end() <= committed) {
            recovery::apply(&self.log, &mut *self.state, &frame)?;
        }
        self.log.raise_committed(committed);
        self.log.start.raise(self.state.log_start());
        Ok(())
    }
}
