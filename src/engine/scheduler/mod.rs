//! The one owner of the pending messages: timers and half messages. It lives on the first shard.
//!
//! All that it does starts by reading a message back, so its work is one line of jobs, done in order: a timer or a
//! check that is due, a client's verdict, a message that retention needs written again, or one whose topic may be gone.
//! Whatever decides a message first marks it, so nothing can decide it a second time.
//!
//! A release is written by the shard that owns the message's queue by then, which tells the scheduler once it has
//! committed. A checkpoint must not list a message that was released before it, so the scheduler holds back its shard's
//! share until it has heard of every release that was under way when the segment ended.

mod carry;
mod due;
mod jumps;
mod purge;
pub mod verdicts;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};

use super::Shared;
use super::appender::{Appender, not_stored, unknown};
use super::batch::{Append, AppendBatch, Delivery};
use super::coordinator::Coordinator;
use super::fit::fits;
use super::mailbox::Mailbox;
use super::session::{Pool, ReplyTo};
use crate::flush::Unconfirmed;
use crate::log::read::{Miss, Reader};
use crate::log::record::{self, KIND_TIMER, Record};
use crate::log::{Position, Snapshot, TopicId};
use crate::message::schedule::note_firing;
use crate::message::{Draft, Message};
use crate::model::RequestError;
use crate::runtime::clock::Now;
use crate::state::change::PendingChange;
use crate::state::pending::{Frozen, Item, Stage};
use crate::state::topic::Topic;
use crate::state::{Catalog, Pending};

/// The most by which a half message's record, or its properties, can grow on release or in a check.
pub const RELEASE_GROWTH_BYTES: usize = 64;
/// How many due or expiring messages are lined up at a time.
const JOBS_MAX: usize = 256;
const PREFETCH_BYTES: usize = 2 << 20;
/// After the log has refused a release.
const PAUSE: Duration = Duration::from_secs(1);

pub enum News {
    Verdict(ReplyTo, verdicts::Verdict),
    /// Releases that have committed: each one's id and position.
    Released(Vec<(Position, Position)>),
    Unplaced(Position, RequestError),
}

enum Job {
    Due,
    Verdict(ReplyTo, verdicts::Verdict),
    Carry,
    Purge,
}

/// What the scheduler borrows from its shard.
pub struct Context<'a> {
    pub pending: &'a mut Pending,
    pub catalog: &'a Catalog,
    pub coordinator: &'a mut Coordinator,
    pub appender: &'a mut Appender,
    pub mailbox: &'a mut Mailbox,
    pub now: Now,
}

/// A pending message that has been read back.
struct Found<'a> {
    item: Item,
    record: Record<'a>,
    message: Message<'a>,
}

/// Why it has not.
enum Unread {
    Damaged(String),
    Failed(String),
}

pub struct Scheduler {
    shared: Arc<Shared>,
    jobs: VecDeque<(Position, Job)>,
    /// Releases whose outcome is not known yet, and who waits to hear it until when.
    releasing: FxHashMap<Position, Option<(ReplyTo, Instant)>>,
    /// Shares of checkpoints, oldest first, each with the releases that it waits for.
    shares: VecDeque<(Snapshot, Frozen, FxHashSet<Position>)>,
    carry: carry::Carry,
    jumps: jumps::Jumps,
    purge: purge::Purge,
    started: Instant,
    paused_until: Instant,
    wake_at: Option<Instant>,
}

impl Scheduler {
    pub fn new(shared: Arc<Shared>, pending: &Pending, now: Now) -> Scheduler {
        let (jumps, now) = (jumps::Jumps::new(shared.settings.boot, pending, &shared.log, now), now.instant);
        let (jobs, releasing, shares) = Default::default();
        let scheduler = Scheduler {
            shared,
            jobs,
            releasing,
            shares,
            carry: carry::Carry::new(now),
            jumps,
            purge: purge::Purge::new(pending, now),
            started: now,
            paused_until: now,
            wake_at: None,
        };
        scheduler.report(pending);
        scheduler
    }

    pub fn handle(&mut self, news: News, cx: &mut Context<'_>) {
        match news {
            News::Verdict(reply_to, verdict) => {
                self.jobs.push_back((verdict.id, Job::Verdict(reply_to, verdict)))
            }
            News::Released(releases) => {
                for (id, position) in releases {
                    cx.pending.remove(id);
                    if let Some(reply_to) = self.settle(id, Some(position)) {
                        cx.mailbox.succeed(reply_to, |answer| answer.finish());
                    }
                }
            }
            News::Unplaced(id, error) => {
                self.put_back(id, cx);
                self.carry.handle_unplaced(id, self.paused_until);
                self.settle(id, None).into_iter().for_each(|reply_to| cx.mailbox.refuse(reply_to, &error));
            }
        }
    }

    /// Takes this shard's share of a checkpoint, which lacks the pending messages.
    pub fn archive(&mut self, snapshot: Snapshot, pending: &Pending) {
        self.shares.push_back((snapshot, pending.freeze(), self.releasing.keys().copied().collect()));
        self.hand_in_shares();
    }

    pub fn poll(&mut self, reader: &mut Reader, cx: &mut Context<'_>) {
        // A new primary can read nothing beyond its checkpoint until its epoch has committed.
        let is_working = self.shared.is_established()
            && !self.shared.is_stopping()
            && self.shared.progress.failure().is_none();
        if is_working {
            self.jumps.poll(cx);
            self.line_up_due(cx);
            self.line_up_expiring(cx);
            self.line_up_deleted(cx);
        } else if let Some(failure) = self.shared.progress.failure() {
            self.refuse_releasing(&Unconfirmed::Failed(failure.clone()), None, cx.mailbox);
        }
        while self.work(reader, cx) {}
        for (count, table) in self.shared.pending_counts.iter().zip(cx.pending.tables()) {
            if count.load(Relaxed) != table.count() {
                count.store(table.count(), Relaxed);
                // The reserve on the disk must keep up with a flood of timers.
                self.shared.log.report_pending_bytes(cx.pending.tables().iter().map(|it| it.bytes()).sum());
            }
        }
        // A job that waits is woken by what it waits for. Even when more is due, the sockets get a turn first.
        let due_ms = cx.pending.tables().iter().filter_map(|table| table.next_due_ms()).min();
        let may_line_up = is_working && self.jobs.is_empty();
        self.wake_at = due_ms.filter(|_| may_line_up && self.jumps.is_settled(cx)).map(|due_ms| {
            let wait = Duration::from_millis((due_ms - cx.now.wall_ms).max(0) as u64 + 1);
            self.paused_until.max(cx.now.instant + wait)
        });
        if may_line_up && let Some(at) = self.purge.poll_deadline(cx.now.instant) {
            self.wake_at = Some(self.wake_at.map_or(at, |due| due.min(at)));
        }
    }

    pub fn poll_deadline(&self) -> Option<Instant> {
        self.wake_at
    }

    pub fn handle_second(&mut self, cx: &mut Context<'_>) {
        self.report(cx.pending);
        self.look_back_if_short(cx);
        self.refuse_releasing(&Unconfirmed::Deadline, Some(cx.now.instant), cx.mailbox);
        for (id, job) in std::mem::take(&mut self.jobs) {
            match job {
                Job::Verdict(reply_to, verdict) if verdict.deadline <= cx.now.instant => {
                    cx.mailbox.refuse(reply_to, &not_stored("the disk or a replica did not take it in time"));
                }
                job => self.jobs.push_back((id, job)),
            }
        }
    }

    /// Answers those who wait for a release: all of them, or those whose deadline has come by `now`. It goes on.
    fn refuse_releasing(&mut self, cause: &Unconfirmed, now: Option<Instant>, mailbox: &mut Mailbox) {
        let is_late = |(_, deadline): &mut (ReplyTo, Instant)| now.is_none_or(|now| *deadline <= now);
        let late = self.releasing.values_mut().filter_map(|waiting| waiting.take_if(is_late));
        late.for_each(|(reply_to, _)| mailbox.refuse(reply_to, &unknown(cause)));
    }

    /// Tells retention what it has to reckon with.
    fn report(&self, pending: &Pending) {
        let tables = pending.tables();
        let first = tables.iter().filter_map(|table| table.first_position()).min();
        self.shared.log.report_pending(tables.iter().map(|table| table.bytes()).sum(), first);
    }

    /// Does the first job, and tells whether it could.
    fn work(&mut self, reader: &mut Reader, cx: &mut Context<'_>) -> bool {
        let Some(&(id, ref job)) = self.jobs.front() else { return false };
        let is_open = if let Job::Carry = job {
            cx.appender.check_open_to_free_space()
        } else {
            cx.appender.check_open()
        };
        if let Err(error) = is_open {
            match self.jobs.pop_front().map(|(_, job)| job) {
                Some(Job::Verdict(reply_to, _)) => cx.mailbox.refuse(reply_to, &error),
                Some(Job::Due) if cx.pending.get(id).is_some_and(|item| item.stage == Stage::Taken) => {
                    self.put_back(id, cx)
                }
                _ => {}
            }
            return true;
        } else if cx.appender.is_unapplied(id) || !self.shared.own_session.has_room(Pool::Sends, false) {
            // With async durability a verdict can be here before its half message has committed.
            return false;
        }
        let item = cx.pending.get(id).filter(|item| item.stage != Stage::Decided);
        let found = match item.map(|item| (item, reader.record(item.position))) {
            None => None,
            Some((_, Err(Miss::Pending))) => {
                let items = self.jobs.iter().take(JOBS_MAX).filter_map(|(id, _)| cx.pending.get(*id));
                reader.prefetch(within(PREFETCH_BYTES, items).map(|item| (item.position, item.bytes)));
                return false;
            }
            Some((_, Err(Miss::Failed(cause)))) => Some(Err(Unread::Failed(cause))),
            Some((item, Ok(record))) => {
                Some(match record.and_then(|record| Some((record, record.message()?))) {
                    Some((record, message)) => {
                        Ok(Found { item: cx.pending.classify(item, &record), record, message })
                    }
                    None => Err(Unread::Damaged(reader.damage_at(item.position).to_string())),
                })
            }
        };
        match (self.jobs.pop_front().map(|(_, job)| job), found) {
            (Some(Job::Verdict(reply_to, verdict)), found) => self.judge(reply_to, &verdict, found, cx),
            (Some(Job::Due), Some(found)) => self.handle_due(id, found, cx),
            (Some(Job::Carry), Some(found)) => self.carry(id, found, cx),
            (Some(Job::Purge), Some(found)) => self.purge(found, cx),
            _ => {}
        }
        true
    }

    /// Sends `message` to the queue of `to` that its sender's choice is mapped to now.
    fn release(
        &mut self,
        found: &Found<'_>,
        message: &Draft<'_>,
        to: (TopicId, &Topic),
        reply_to: Option<(ReplyTo, Instant)>,
        cx: &mut Context<'_>,
    ) {
        let (id, mut records) = (found.item.id, Vec::new());
        let delivery =
            if self.carry.has_released(id) { Delivery::ReleaseExpiring(id) } else { Delivery::Release(id) };
        let (kind, trailer) = delivery.kind_and_trailer();
        let noted = if found.record.kind == KIND_TIMER { note_firing(message.properties) } else { None };
        let with_note = noted.as_ref().map(|properties| Draft { properties, ..*message });
        let with_note = with_note.filter(|it| fits(it, self.shared.record_bytes_max()));
        record::build_message(&mut records, kind, to.0, with_note.as_ref().unwrap_or(message), trailer);
        let send = Append::own(delivery, to, found.message.place().queue_id);
        AppendBatch::post_alone(send, records, &self.shared.own_session, cx.mailbox, cx.now.instant);
        cx.pending.update(id, |item| item.stage = Stage::Decided);
        self.releasing.insert(id, reply_to);
    }

    /// Ends a message's wait without delivering it.
    fn drop_message(id: Position, cx: &mut Context<'_>) {
        PendingChange::Dropped(id).encode(TopicId::NONE, cx.appender.stage());
        cx.pending.update(id, |item| item.stage = Stage::Decided);
    }

    /// The log has no room for what was to become of it.
    fn put_back(&mut self, id: Position, cx: &mut Context<'_>) {
        cx.pending.update(id, |item| item.stage = Stage::Waiting);
        self.paused_until = cx.now.instant + PAUSE;
    }

    /// Notes where a release has committed, or that it never will, and returns whom to tell.
    fn settle(&mut self, id: Position, position: Option<Position>) -> Option<ReplyTo> {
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
    items.scan(0, move |bytes, item| {
        let before = std::mem::replace(bytes, *bytes + item.bytes);
        (before == 0 || *bytes <= bytes_max).then_some(item)
    })
}
