//! A shard's writes: what waits for a frame, the frames in flight, and who waits for their commit.
//!
//! A send that has no place yet can be refused as "not stored". Once it has one, its outcome is success or
//! "unknown". Bookkeeping that was staged is always written, in order, because its owner has acted on it; only
//! the answer that waits for it can fail.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::Shared;
use super::batch::{AppendBatch, Timing, refuse_all, refuse_unplaced};
use super::mailbox::Mailbox;
use super::reroute::{Router, SendGate};
use super::seal::{self, Placed};
use super::session::{Permit, ReplyTo};
use super::settings::DISK_DEADLINE;
use super::tour::GroupProgressScan;
use crate::flush::{Completion, FrameTimes, Stage, Unconfirmed};
use crate::log::frame::{self, Builder, Frame};
use crate::log::{JUMP_MS_MIN, NoRoom, Position, Purpose, QueueKey, Reservation, Segment, TopicId, record};
use crate::metrics::latency::Trace;
use crate::model::{ErrorKind, RequestError};
use crate::runtime::clock::Now;
use crate::runtime::disk::{RING_DEPTH, Ring};
use crate::state::{Catalog, Queues};

/// Less than this waits for the last frame's commit. With 64 sends in flight, that takes a quarter less CPU.
const FRAME_BYTES_OVERLAPPED: usize = 32 << 10;
/// With this much waiting, a frame is sealed without regard to those in flight.
const FRAME_BYTES_EAGER: usize = 128 << 10;
const WRITES_MAX: usize = RING_DEPTH / 4;
/// Past this, requests that would stage more are refused. It has room for the largest pending message.
const BOOKKEEPING_BYTES_MAX: usize = 10 << 20;
/// How long a changed offset waits for a frame to ride in. With the sync, it is durable within a second.
const OFFSET_DELAY: Duration = Duration::from_millis(900);

/// What to do once the bookkeeping that was staged before it has been applied.
pub enum Then {
    /// Append this answer.
    Answer(ReplyTo, Vec<u8>),
    /// Answer with success once the name servers know.
    Announce(ReplyTo),
    /// Let a connection go on that waits for its topic.
    Resume(Permit),
    /// Give this reset back to the coordinator.
    Reset(ReplyTo, GroupProgressScan),
    /// Tell the coordinator that this shard has done its part of a sweep.
    Swept(u64),
    /// Log the tombstones of a topic whose deletion is now certain.
    Tombstone(TopicId),
}

pub struct Appender {
    shared: Arc<Shared>,
    shard: usize,
    ring: Box<dyn Ring>,
    waker: Waker,
    batches: VecDeque<AppendBatch>,
    batch_bytes: usize,
    /// How many of the first batches have been routed by the current catalog.
    routed_batches: usize,
    gate: SendGate,
    /// Unsealed records that need no offset in a queue, and whose owner has acted on them.
    bookkeeping: Vec<u8>,
    /// How many bytes of bookkeeping have ever been sealed, and applied.
    sealed_mark: u64,
    applied_mark: u64,
    /// By mark, and those with a deadline by that too.
    barriers: VecDeque<(u64, Instant, Then)>,
    patient_barriers: VecDeque<(u64, Then)>,
    offsets_due: Option<Instant>,
    retry_at: Option<Instant>,
    /// The frames being written on `ring`, by position.
    writes: FxHashMap<u64, (Frame, Arc<FrameTimes>)>,
    has_unpolled_frame: bool,
    /// Frames that are not applied yet, with the mark that each reaches and the queues that it adds to.
    frames: VecDeque<(Frame, u64, Vec<QueueKey>)>,
    unanswered: VecDeque<Unanswered>,
    /// No queue has a later store time.
    latest_ms: i64,
}

/// The sends of one frame.
struct Unanswered {
    /// Its deadline is the earliest of `deadlines`.
    completion: Completion,
    placed: Vec<Placed>,
    /// One for each of `placed`.
    deadlines: Vec<Instant>,
    sealed: Instant,
    passage: Arc<FrameTimes>,
}

impl Unanswered {
    /// Takes out the batches whose own deadline has come. Younger ones in the same frame wait on.
    fn take_overdue(&mut self, now: Instant) -> Vec<Placed> {
        let mut overdue = Vec::new();
        let batches = std::mem::take(&mut self.placed).into_iter().zip(std::mem::take(&mut self.deadlines));
        for (placed, deadline) in batches {
            if deadline <= now {
                overdue.push(placed);
            } else {
                self.placed.push(placed);
                self.deadlines.push(deadline);
            }
        }
        self.completion.deadline = self.deadlines.iter().min().copied();
        overdue
    }
}

impl Appender {
    pub fn new(shared: Arc<Shared>, shard: usize, ring: Box<dyn Ring>, waker: Waker) -> Appender {
        assert_ne!(
            shared.settings.acknowledge_at,
            Stage::Committed,
            "that stage's completion is for applying"
        );
        Appender {
            shared,
            shard,
            ring,
            waker,
            batches: VecDeque::new(),
            batch_bytes: 0,
            routed_batches: 0,
            gate: SendGate::OPEN,
            bookkeeping: Vec::new(),
            sealed_mark: 0,
            applied_mark: 0,
            barriers: VecDeque::new(),
            patient_barriers: VecDeque::new(),
            offsets_due: None,
            retry_at: None,
            writes: FxHashMap::default(),
            has_unpolled_frame: false,
            frames: VecDeque::new(),
            unanswered: VecDeque::new(),
            latest_ms: i64::MAX,
        }
    }

    pub fn push_sends(&mut self, mut batch: AppendBatch, now: Instant) {
        batch.timing.iter_mut().for_each(|timing| timing.arrived = Some(now));
        self.batch_bytes += batch.record_bytes();
        self.batches.push_back(batch);
    }

    pub fn handle_new_catalog(&mut self) {
        self.routed_batches = 0;
    }

    /// Ask before acting on a request that will stage bookkeeping.
    pub fn check_open(&self) -> Result<(), RequestError> {
        self.check_open_to_free_space()?;
        if self.shared.log.is_reserve_low() { Err(not_stored("the disk is full")) } else { Ok(()) }
    }

    /// The same, for what may use the last of the reserve.
    pub fn check_open_to_free_space(&self) -> Result<(), RequestError> {
        match self.shared.progress.failure() {
            Some(cause) => Err(not_stored(&cause.to_string())),
            None if self.bookkeeping.len() > BOOKKEEPING_BYTES_MAX => {
                Err(not_stored("the disk is full or stalled"))
            }
            None => Ok(()),
        }
    }

    /// Append unsealed records here. They go into the log before any send that has no place yet.
    pub fn stage(&mut self) -> &mut Vec<u8> {
        &mut self.bookkeeping
    }

    /// Stands for all the bookkeeping staged so far.
    pub fn mark(&self) -> u64 {
        self.sealed_mark + self.bookkeeping.len() as u64
    }

    pub fn has_applied(&self, mark: u64) -> bool {
        self.applied_mark >= mark
    }

    /// Whether `position` lies in a frame of ours that has not been applied yet.
    pub fn is_unapplied(&self, position: Position) -> bool {
        self.frames.iter().any(|(frame, ..)| (frame.position()..frame.header.end()).contains(&position))
    }

    /// Every frame that this shard has sealed lies below this, and every later one at or above it.
    pub fn sealed_end(&self) -> Position {
        self.frames.back().map_or_else(|| self.shared.log.durable.get(), |(frame, ..)| frame.header.end())
    }

    /// What a client waits for has a deadline; the steps of a sweep wait as long as it takes.
    pub fn after_staged(&mut self, then: Then, now: Instant) {
        match then {
            Then::Swept(_) | Then::Tombstone(_) => self.patient_barriers.push_back((self.mark(), then)),
            _ => self.barriers.push_back((self.mark(), now + DISK_DEADLINE, then)),
        }
    }

    pub fn is_committing(&self) -> bool {
        !self.frames.is_empty()
    }

    /// The flush core writes a frame whose completions have not been polled, so nothing would wake the shard for it.
    pub fn has_unpolled_frame(&self) -> bool {
        self.has_unpolled_frame
    }

    pub fn is_empty(&self) -> bool {
        self.batches.is_empty() && self.bookkeeping.is_empty() && self.frames.is_empty()
    }

    pub fn poll_deadline(&self) -> Option<Instant> {
        let sends = self.unanswered.front().and_then(|sends| sends.completion.deadline);
        let waiting = self.batches.front().map(|batch| batch.deadline);
        let barriers = self.barriers.front().map(|(_, deadline, _)| *deadline);
        [sends, waiting, barriers, self.offsets_due, self.retry_at].into_iter().flatten().min()
    }

    /// Tells the flush core of finished writes, and answers the sends whose outcome is known.
    pub fn poll_sends(&mut self, mailbox: &mut Mailbox, now: Instant) {
        self.has_unpolled_frame = false;
        let progress = &self.shared.progress;
        while !self.writes.is_empty()
            && let Some(completion) = self.ring.poll_completion()
        {
            let (frame, passage) = self.writes.remove(&completion.ticket).expect("a write for each reply_to");
            passage.written.get_or_init(|| now);
            match completion.result {
                Ok(_) => progress.report_written(frame, passage),
                Err(error) => progress.report_unwritten(frame, passage, &error),
            }
        }
        while let Some(sends) = self.unanswered.front_mut()
            && let Poll::Ready(outcome) = sends.completion.poll(progress, &self.waker, now)
        {
            let placed = match outcome {
                Err(Unconfirmed::Deadline) => sends.take_overdue(now),
                _ => std::mem::take(&mut sends.placed),
            };
            let (sealed, FrameTimes { written, durable, committed }) = (sends.sealed, &*sends.passage);
            let [written, durable, committed] = [written, durable, committed].map(|time| time.get().copied());
            if sends.placed.is_empty() {
                self.unanswered.pop_front();
            }
            for Placed { permit, timing, receipts, opaques } in placed {
                match &outcome {
                    Ok(()) => {
                        let ends =
                            |it: Timing| [it.decoded, it.arrived, Some(sealed), written, durable, committed];
                        let trace =
                            timing.map(|timing| Trace::of_sends(timing.read, ends(timing), opaques.len()));
                        mailbox.output_traced(&permit.session().clone(), receipts, Some(permit), trace);
                    }
                    Err(cause) => refuse_all(permit, opaques.into_iter(), &unknown(cause), mailbox),
                }
            }
        }
    }

    /// The next frame to apply, and its queues. The caller applies it before it asks for anything else.
    pub fn pop_committed(&mut self, now: Instant) -> Option<(Frame, Vec<QueueKey>)> {
        let end = self.frames.front()?.0.header.end();
        let completion = Completion { shard: self.shard, end, stage: Stage::Committed, deadline: None };
        if completion.poll(&self.shared.progress, &self.waker, now) != Poll::Ready(Ok(())) {
            return None;
        }
        let (frame, mark, keys) = self.frames.pop_front()?;
        self.applied_mark = mark;
        Some((frame, keys))
    }

    pub fn pop_barrier(&mut self, now: Instant) -> Option<(Then, Result<(), RequestError>)> {
        if let Some((_, then)) = self.patient_barriers.pop_front_if(|(mark, _)| *mark <= self.applied_mark) {
            return Some((then, Ok(())));
        }
        let &(mark, deadline, _) = self.barriers.front()?;
        let outcome = match self.shared.progress.failure() {
            _ if self.has_applied(mark) => Ok(()),
            Some(cause) => Err(unknown(&Unconfirmed::Failed(cause.clone()))),
            None if deadline <= now => Err(unknown(&Unconfirmed::Deadline)),
            None => return None,
        };
        self.barriers.pop_front().map(|(_, _, then)| (then, outcome))
    }

    /// Seals and submits as many frames as are due. With `hurry`, changed offsets do not wait for company.
    pub fn write(
        &mut self,
        queues: &mut Queues,
        catalog: &Catalog,
        mailbox: &mut Mailbox,
        hurry: bool,
        now: Now,
    ) {
        self.retry_at = None;
        if self.shared.progress.failure().is_some() {
            let error = self.check_open().expect_err("the log has failed");
            self.offsets_due = None;
            return self.refuse_waiting(&error, mailbox, |_| true);
        }
        if self.shared.progress.is_short_of_copies() {
            self.refuse_waiting(&not_stored("fewer copies are in sync than --min-in-sync"), mailbox, |_| {
                true
            });
        }
        if self.shared.log.awaits_space() {
            self.refuse_waiting(&not_stored("the disk is full"), mailbox, |_| true);
        }
        let late = not_stored("the disk or a replica did not take it in time");
        self.refuse_waiting(&late, mailbox, |batch| batch.deadline <= now.instant);
        self.route(queues, catalog, mailbox);
        if queues.has_unlogged_offsets() {
            let due = *self.offsets_due.get_or_insert(now.instant + OFFSET_DELAY);
            if hurry || due <= now.instant || self.is_frame_due() {
                self.offsets_due = None;
                // On a full disk they wait in memory, and leave the last of the reserve to what frees space.
                if self.check_open().is_ok() {
                    queues.log_offsets(&mut self.bookkeeping);
                }
            }
        } else {
            self.offsets_due = None;
        }
        while self.is_frame_due() {
            if let Err(no_room) = self.write_frame(queues, mailbox, now) {
                let pause_ms = if no_room == NoRoom::Full { 100 } else { 1 };
                self.retry_at = Some(now.instant + Duration::from_millis(pause_ms));
                break;
            }
        }
    }

    /// Ends `segment` early, if the log is at rest in it, so that retention can get at its messages.
    pub fn roll(&mut self, segment: Segment) {
        if self.check_open_to_free_space().is_ok()
            && let Some(origin) = self.shared.log.reserve_rest(segment)
        {
            self.submit(Frame::skip(&self.shared.log.geometry, origin), Vec::new());
        }
    }

    /// No timer decides this. A lone send goes at once, and whatever arrives until it is synced makes the next frame.
    /// Under load, one frame is written while the one before is synced.
    fn is_frame_due(&self) -> bool {
        let bytes = self.batch_bytes + self.bookkeeping.len();
        let unsynced_max = usize::from(bytes >= FRAME_BYTES_OVERLAPPED);
        let is_early =
            self.frames.len() > unsynced_max && self.shared.settings.acknowledge_at != Stage::Written;
        let is_due = bytes >= FRAME_BYTES_EAGER || (self.writes.is_empty() && !is_early);
        bytes > 0 && is_due && self.writes.len() < WRITES_MAX
    }

    fn route(&mut self, queues: &mut Queues, catalog: &Catalog, mailbox: &mut Mailbox) {
        let mut router =
            Router { catalog, queues, bookkeeping: &mut self.bookkeeping, gate: &mut self.gate, mailbox };
        while let Some(batch) = self.batches.get_mut(self.routed_batches) {
            self.batch_bytes -= batch.record_bytes();
            router.route(batch);
            self.batch_bytes += batch.record_bytes();
            match self.batches[self.routed_batches]
                .sends
                .is_empty()
                .then(|| self.batches.remove(self.routed_batches))
            {
                Some(Some(AppendBatch { permit, .. })) => {
                    router.mailbox.output(&permit.session().clone(), Vec::new(), Some(permit))
                }
                _ => self.routed_batches += 1,
            }
        }
    }

    fn write_frame(&mut self, queues: &mut Queues, mailbox: &mut Mailbox, now: Now) -> Result<(), NoRoom> {
        let (log, bytes_max) = (self.shared.log.clone(), self.shared.record_bytes_max());
        let ends =
            record::iter(&self.bookkeeping, Position(0)).map(|r| r.position.0 as usize + r.bytes.len());
        let bookkeeping_bytes = ends.take_while(|&end| end <= bytes_max).last().unwrap_or(0);
        let (mut batch_count, mut bytes) = (0, bookkeeping_bytes);
        // Releases that retention waits for may use the reserve, so they share no frame with other sends.
        let frees_space = self.batches.front().is_some_and(AppendBatch::frees_space);
        while bookkeeping_bytes == self.bookkeeping.len()
            && self.gate.admits(bytes)
            && let Some(batch) = self.batches.get(batch_count).filter(|it| it.frees_space() == frees_space)
            && let more = batch.record_bytes()
            && bytes + more <= bytes_max
        {
            (batch_count, bytes) = (batch_count + 1, bytes + more);
        }

        let mut place = Err(NoRoom::Wait);
        if batch_count > 0 {
            let purpose = if frees_space { Purpose::Metadata } else { Purpose::Messages };
            place = log.reserve(frame::span_for(bytes), purpose);
        } else if self.gate.reopen(self.mark(), self.applied_mark) {
            // The caller tries again, and the sends get in.
            return Ok(());
        }
        if matches!(place, Err(NoRoom::Full)) {
            self.refuse_waiting(&not_stored("the disk is full"), mailbox, |it| {
                frees_space || !it.frees_space()
            });
        }
        if place.is_err() && bookkeeping_bytes > 0 {
            (batch_count, bytes) = (0, bookkeeping_bytes);
            place = log.reserve(frame::span_for(bytes), Purpose::Metadata);
        }
        let Reservation { skip, frame: origin } = place?;

        // A fall of the wall clock is a correction if it ends no earlier than the steady clock.
        let allowed_ms = now.wall_ms + JUMP_MS_MIN;
        if allowed_ms < self.latest_ms && allowed_ms >= log.clock.load().ms {
            queues.forget_future(now.wall_ms);
            self.latest_ms = now.wall_ms;
        }
        self.latest_ms = self.latest_ms.max(now.wall_ms);
        let mut builder = Builder::new(log.geometry, origin, bytes);
        builder.push_all(&self.bookkeeping[..bookkeeping_bytes]);
        let batches: Vec<_> = self.batches.drain(..batch_count).collect();
        let deadlines: Vec<_> = batches.iter().map(|batch| batch.deadline).collect();
        let (placed, keys) =
            seal::place(batches, &mut builder, queues, &self.shared.routes.local().name, now.wall_ms);
        let frame = builder.finish();
        let (end, stage) = (frame.header.end(), self.shared.settings.acknowledge_at);
        skip.inspect(|&skip| _ = self.submit(Frame::skip(&log.geometry, skip), Vec::new()));
        self.bookkeeping = self.bookkeeping.split_off(bookkeeping_bytes);
        self.batch_bytes -= bytes - bookkeeping_bytes;
        self.routed_batches -= batch_count;
        self.sealed_mark += bookkeeping_bytes as u64;
        let passage = self.submit(frame, keys);
        if !placed.is_empty() {
            let completion =
                Completion { shard: self.shard, end, stage, deadline: deadlines.iter().min().copied() };
            self.unanswered.push_back(Unanswered {
                completion,
                placed,
                deadlines,
                sealed: now.instant,
                passage,
            });
        }
        Ok(())
    }

    fn submit(&mut self, frame: Frame, keys: Vec<QueueKey>) -> Arc<FrameTimes> {
        let (passage, reply_to) = (Arc::<FrameTimes>::default(), frame.position().0);
        let is_small = frame.bytes.len() < FRAME_BYTES_OVERLAPPED;
        if is_small && self.shared.progress.hand_over(&frame, &passage) {
            self.has_unpolled_frame = true;
        } else {
            let (file, write) = self.shared.log.write_of(&frame);
            self.ring.submit(reply_to, &file, write);
            self.writes.insert(reply_to, (frame.clone(), passage.clone()));
        }
        self.frames.push_back((frame, self.sealed_mark, keys));
        passage
    }

    fn refuse_waiting(
        &mut self,
        error: &RequestError,
        mailbox: &mut Mailbox,
        is_meant: impl Fn(&AppendBatch) -> bool,
    ) {
        while let Some(batch) = self.batches.pop_front_if(|batch| is_meant(batch)) {
            self.routed_batches = self.routed_batches.saturating_sub(1);
            self.batch_bytes -= batch.record_bytes();
            refuse_unplaced(batch.permit, &batch.sends, error, mailbox);
        }
    }
}

pub fn not_stored(cause: &str) -> RequestError {
    ErrorKind::NotStored.because(format!("not stored: {cause}"))
}

/// Never codes 10 to 12, which Java and Go clients take for success.
pub fn unknown(cause: &Unconfirmed) -> RequestError {
    ErrorKind::Unknown.because(format!("outcome unknown: {cause}"))
}
