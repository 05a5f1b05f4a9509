//! Pending messages: timers, retries and the half messages of transactions.
//!
//! All that the scheduler does starts by reading a message back, so its work is one line of jobs, done in order: a timer
//! or a check that is due, a client's decision, a message that retention needs moved, or one whose topic may be gone.
//! Whatever decides a message first sets its stage to decided, so nothing can decide it a second time.
//!
//! A message is *released* when it is appended to its queue. The shard that owns the queue by then writes the release,
//! and tells the scheduler once it has committed. A checkpoint must not list a message that was released before it, so
//! the scheduler holds back its shard's share until it has heard of every release that was under way at the segment's end.

mod decisions;
mod due;
mod jumps;
mod purge;
mod relocate;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};

use super::api::Response;
use super::append::{Appender, encode, fits};
use super::coordinator::CatalogWriter;
use super::mailbox::{Append, DecisionJob, Delivery, Mailbox, SchedulerMessage};
use super::session::{Pool, ReplyTo, Session};
use super::shared::{Shared, not_stored, unknown};
use crate::flush::Unconfirmed;
use crate::log::record::KIND_TIMER;
use crate::log::{LogReader, Miss, Position, Record, Snapshot, TopicId};
use crate::message::schedule::note_firing;
use crate::message::{Draft, Message};
use crate::runtime::Now;
use crate::state::change::PendingChange;
use crate::state::pending::{Item, Stage};
use crate::state::{Catalog, Frozen, Pending, Producers, Topic};
use jumps::ClockWatch;
use purge::Purge;
use relocate::Relocation;

/// How many due or expiring messages are lined up at a time.
const JOBS_MAX: usize = 256;
const PREFETCH_BYTES: usize = 2 << 20;
/// How long nothing falls due after the log has refused a release.
const PAUSE: Duration = Duration::from_secs(1);

/// The one owner of the pending messages. It lives on the first shard, which polls it in every round. It promises that
/// each message is released once or dropped once, and that no timer is released early.
pub struct Scheduler {
    shared: Arc<Shared>,
    /// Each job with the id of its message.
    jobs: VecDeque<(Position, Job)>,
    /// Releases whose outcome is not known yet, and who waits to hear it until when.
    releasing: FxHashMap<Position, Option<(ReplyTo, Instant)>>,
    /// This shard's shares of checkpoints, oldest first, each with the releases that it waits for.
    shares: VecDeque<(Snapshot, Frozen, FxHashSet<Position>)>,
    relocation: Relocation,
    clock_watch: ClockWatch,
    purge: Purge,
    started: Instant,
    paused_until: Instant,
    wake_at: Option<Instant>,
}

/// What the scheduler borrows from its shard for one call.
pub struct Context<'a> {
    pub pending: &'a mut Pending,
    /// The committed catalog.
    pub catalog: &'a Catalog,
    /// It is only asked to raise the log's format level.
    pub writer: &'a mut CatalogWriter,
    pub producers: &'a Producers<Arc<Session>>,
    pub appender: &'a mut Appender,
    pub mailbox: &'a mut Mailbox,
    pub now: Now,
}

/// Why a pending message is read back.
enum Job {
    Due,
    Decide(ReplyTo, DecisionJob),
    Relocate,
    Purge,
}

/// A pending message that has been read back from the log.
struct Found<'a> {
    item: Item,
    record: Record<'a>,
    message: Message<'a>,
}

/// Why a pending message could not be read back from the log.
enum ReadError {
    /// Its record fails its check.
    Damaged(String),
    /// The disk gave an error.
    Failed(String),
}

impl Scheduler {
    pub fn new(shared: Arc<Shared>, pending: &Pending, now: Now) -> Scheduler {
        let scheduler = Scheduler {
            jobs: VecDeque::new(),
            releasing: FxHashMap::default(),
            shares: VecDeque::new(),
            relocation: Relocation::new(now.instant),
            clock_watch: ClockWatch::new(shared.settings.boot, pending, &shared.log, now),
            purge: Purge::new(pending, now.instant),
            started: now.instant,
            paused_until: now.instant,
            wake_at: None,
            shared,
        };
        scheduler.report(pending);
        scheduler
    }

    pub fn handle(&mut self, message: SchedulerMessage, cx: &mut Context) {
        match message {
            SchedulerMessage::Decide(reply_to, job) => {
                self.jobs.push_back((job.id, Job::Decide(reply_to, job)))
            }
            SchedulerMessage::Released(releases) => {
                for (id, position) in releases {
                    cx.pending.remove(id);
                    if let Some(reply_to) = self.end_release(id, Some(position)) {
                        cx.mailbox.respond(reply_to, Response::Done);
                    }
                }
            }
            SchedulerMessage::NotReleased(id, error) => {
                self.put_back(id, cx);
                self.relocation.handle_not_released(id, self.paused_until);
                if let Some(reply_to) = self.end_release(id, None) {
                    cx.mailbox.fail(reply_to, error);
                }
            }
        }
    }

    /// Takes this shard's share of a checkpoint, which lacks the pending messages, and hands it in when it is complete.
    pub fn archive(&mut self, snapshot: Snapshot, pending: &Pending) {
        self.shares.push_back((snapshot, pending.freeze(), self.releasing.keys().copied().collect()));
        self.hand_in_shares();
    }

    /// Lines up the jobs that are due, and does as many as it can without waiting.
    pub fn poll(&mut self, reader: &mut LogReader, cx: &mut Context) {
        // A new primary can read nothing beyond its checkpoint until its epoch has committed.
        let is_working = self.shared.is_established()
            && !self.shared.is_stopping()
            && self.shared.progress.failure().is_none();
        if is_working {
            self.clock_watch.poll(&self.shared, cx);
            self.line_up_due(cx);
            self.line_up_expiring(cx);
            self.line_up_deleted(cx);
        } else if let Some(failure) = self.shared.progress.failure() {
            self.fail_releasing(&Unconfirmed::Failed(failure.clone()), |_| true, cx.mailbox);
        }
        while self.work(reader, cx) {}
        for (count, table) in self.shared.pending_counts.iter().zip(cx.pending.tables()) {
            if count.load(Relaxed) != table.count() {
                count.store(table.count(), Relaxed);
                // The reserve on the disk must keep up with a flood of timers.
                self.shared.log.report_pending_bytes(cx.pending.tables().iter().map(|it| it.bytes()).sum());
            }
        }
        // A job that waits is woken by what it waits for.
        self.wake_at = if is_working && self.jobs.is_empty() { self.next_job_at(cx) } else { None };
    }

    fn next_job_at(&self, cx: &Context) -> Option<Instant> {
        let purge_at = self.purge.poll_deadline(cx.now.instant);
        let due_ms = cx.pending.tables().iter().filter_map(|table| table.next_due_ms()).min();
        let (Some(due_ms), true) = (due_ms, self.clock_watch.is_settled(cx)) else { return purge_at };
        // Even when more is due, the extra millisecond lets the sockets go first.
        let wait = Duration::from_millis((due_ms - cx.now.wall_ms).max(0) as u64 + 1);
        let due_at = self.paused_until.max(cx.now.instant + wait);
        Some(due_at.min(purge_at.unwrap_or(due_at)))
    }

    pub fn poll_deadline(&self) -> Option<Instant> {
        self.wake_at
    }

    pub fn handle_second(&mut self, cx: &mut Context) {
        self.report(cx.pending);
        self.report_charges(cx.pending);
        self.look_back_if_short(cx);
        self.fail_releasing(&Unconfirmed::Deadline, |deadline| deadline <= cx.now.instant, cx.mailbox);
        for (id, job) in std::mem::take(&mut self.jobs) {
            match job {
                Job::Decide(reply_to, job) if job.deadline <= cx.now.instant => {
                    cx.mailbox.fail(reply_to, not_stored("the disk or a replica did not take it in time"));
                }
                job => self.jobs.push_back((id, job)),
            }
        }
    }

    /// Tells the accounts how many pending messages they have.
    fn report_charges(&self, pending: &Pending) {
        self.shared.charged_count.store(pending.charges.total(), Relaxed);
        if let Some(directory) = &self.shared.settings.accounts {
            for account in directory.load().iter() {
                account.usage.pending.store(pending.charges.count(&account.name), Relaxed);
            }
        }
    }

    /// Tells the clients that `is_late` picks by their deadlines that the outcome is unknown. Their releases go on.
    fn fail_releasing(
        &mut self,
        cause: &Unconfirmed,
        is_late: impl Fn(Instant) -> bool,
        mailbox: &mut Mailbox,
    ) {
        for client in self.releasing.values_mut() {
            if let Some((reply_to, _)) = client.take_if(|(_, deadline)| is_late(*deadline)) {
                mailbox.fail(reply_to, unknown(cause));
            }
        }
    }

    /// Tells retention how much is pending, and where the oldest of it lies.
    fn report(&self, pending: &Pending) {
        let tables = pending.tables();
        let first = tables.iter().filter_map(|table| table.first_position()).min();
        self.shared.log.report_pending(tables.iter().map(|table| table.bytes()).sum(), first);
    }

    /// Does the first job, and tells whether it could.
    fn work(&mut self, reader: &mut LogReader, cx: &mut Context) -> bool {
        let Some(&(id, ref job)) = self.jobs.front() else { return false };
        let is_open = match job {
            Job::Relocate => cx.appender.check_open_to_free_space(),
            _ => cx.appender.check_open(),
        };
        if let Err(error) = is_open {
            match self.jobs.pop_front() {
                Some((_, Job::Decide(reply_to, _))) => cx.mailbox.fail(reply_to, error),
                Some((_, Job::Due)) if cx.pending.get(id).is_some_and(|item| item.stage == Stage::Taken) => {
                    self.put_back(id, cx)
                }
                _ => {}
            }
            return true;
        }
        // With async durability a verdict can be here before its half message has committed.
        if cx.appender.is_unapplied(id) || !self.shared.own_session.has_room(Pool::Sends, false) {
            return false;
        }
        let mut found = None;
        if let Some(item) = cx.pending.get(id).filter(|item| item.stage != Stage::Decided) {
            found = Some(match reader.record(item.position) {
                Ok(Some(record)) if let Some(message) = record.message() => {
                    Ok(Found { item: cx.pending.classify(item, &record), record, message })
                }
                Ok(_) => Err(ReadError::Damaged(reader.damage_at(item.position).to_string())),
                Err(Miss::Failed(cause)) => Err(ReadError::Failed(cause)),
                Err(Miss::Pending(_)) => {
                    let items = self.jobs.iter().take(JOBS_MAX).filter_map(|(id, _)| cx.pending.get(*id));
                    reader.prefetch(within(PREFETCH_BYTES, items).map(|item| (item.position, item.bytes)));
                    return false;
                }
            });
        }
        let (_, job) = self.jobs.pop_front().expect("the job that was looked at");
        match (job, found) {
            (Job::Decide(reply_to, job), found) => self.decide(reply_to, &job, found, cx),
            (Job::Due, Some(found)) => self.handle_due(id, found, cx),
            (Job::Relocate, Some(found)) => self.relocate(id, found, cx),
            (Job::Purge, Some(found)) => self.purge(found, cx),
            // Another job has decided the message meanwhile.
            (_, None) => {}
        }
        true
    }

    /// Appends `message` to the queue of `to` that its sender's choice is mapped to now.
    fn release(
        &mut self,
        found: &Found,
        message: Draft,
        to: (TopicId, &Topic),
        client: Option<(ReplyTo, Instant)>,
        cx: &mut Context,
    ) {
        let id = found.item.id;
        let delivery = if self.relocation.has_released(id) {
            Delivery::ReleaseExpiring(id)
        } else {
            Delivery::Release(id)
        };
        let noted = if found.record.kind == KIND_TIMER { note_firing(message.properties) } else { None };
        let mut message: Draft<'_> = message;
        if let Some(properties) = &noted
            && fits(&Draft { properties, ..message }, self.shared.record_bytes_max())
        {
            message.properties = properties;
        }
        let mut record = Vec::new();
        encode(&message, (to.0, delivery), &mut record);
        let append = Append::own(delivery, to, found.message.place().queue_id);
        cx.mailbox.append_alone(append, record, &self.shared.own_session, cx.now.instant);
        cx.pending.update(id, |item| item.stage = Stage::Decided);
        let earlier = self.releasing.insert(id, client);
        debug_assert!(earlier.is_none(), "the pending message {id} is released twice");
    }

    /// Ends a message's wait without delivering it.
    fn drop_message(id: Position, cx: &mut Context) {
        PendingChange::Dropped(id).encode(TopicId::NONE, cx.appender.staged());
        cx.pending.update(id, |item| item.stage = Stage::Decided);
    }

    /// Lets a message wait again, because the log has no room for what was to become of it.
    fn put_back(&mut self, id: Position, cx: &mut Context) {
        cx.pending.update(id, |item| item.stage = Stage::Waiting);
        self.paused_until = cx.now.instant + PAUSE;
    }

    /// Notes where a release has committed, or that it never will, and returns the client that waits to hear it.
    fn end_release(&mut self, id: Position, position: Option<Position>) -> Option<ReplyTo> {
        for (snapshot, frozen, awaited) in &mut self.shares {
            if awaited.remove(&id) && position.is_some_and(|position| position < snapshot.boundary) {
                frozen.omit(id);
            }
        }
        self.hand_in_shares();
        self.releasing.remove(&id).flatten().map(|(reply_to, _)| reply_to)
    }

    fn hand_in_shares(&mut self) {
        while let Some((snapshot, frozen, _)) = self.shares.pop_front_if(|(.., awaited)| awaited.is_empty()) {
            self.shared.log.archive(frozen.add_to(snapshot));
        }
    }
}

/// The first item, and those after it that fit in `bytes_max` with it.
fn within(bytes_max: usize, items: impl Iterator<Item = Item>) -> impl Iterator<Item = Item> {
    let mut bytes = 0;
    items.take_while(move |item| {
        let is_first = bytes == 0;
        bytes += item.bytes;
        is_first || bytes <= bytes_max
    })
}
