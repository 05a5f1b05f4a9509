//! Runs a shard's reads, and holds those that must wait: for a message, a subscription, the disk or the client.
//!
//! A read is simply attempted again whenever what it waits for may have happened, and one last time at its deadline.
//!
//! Reads must not keep a shard from its sockets. Each attempt stops after a slice of [`Effort`], and a turn spends one
//! slice on attempts as they come up. The rest are deferred in a line for each connection, and the turn spends one more
//! slice on those lines, taking the connections in rotation.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::api::{Output, PullStatus, Response};
use super::append::AfterCommit;
use super::mailbox::{Mailbox, Read, ReadKind, ShardMessage};
use super::read::{Attempt, Done, ReadContext, Unready, Wait, scans};
use super::session::{Pool, ReplyTo};
use super::settings::DISK_DEADLINE;
use super::shared::{output_unread, stopping};
use crate::log::TopicId;
use crate::metrics::Measure;
use crate::model::ErrorKind;
use crate::state::Effort;

/// How many reads may wait for the disk at once, and for the tier. The rest wait behind them, so that the cache is not thrashed.
const ON_DISK_MAX: usize = 64;
/// How often a read is retried for what rings no bell: an index being rebuilt, or a client on another shard reading.
const RETRY: Duration = Duration::from_millis(5);
/// How long a read waits for one slice. After the longest hold, this still ends within a client's 30 s.
const SLICE_WAIT_MAX: Duration = Duration::from_secs(4);
/// The [`Effort`] of an attempt that finds nothing to do.
const ATTEMPT_STEPS: usize = 4 << 10;

/// Owns the reads that wait on one shard, and promises that each gets one answer by its deadline. The shard starts
/// reads as they arrive, and polls it in every round.
#[derive(Default)]
pub struct WaitingReads {
    /// By number. Numbers rise, so each line is in order of arrival.
    waiting: FxHashMap<u64, Waiting>,
    /// A line is all the reads that wait for the same thing.
    lines: BTreeSet<(Wait, u64)>,
    deadlines: BTreeSet<(Instant, u64)>,
    next_number: u64,
    retry_at: Option<Instant>,
    /// How many reads wait for a slice. It is nearly always 0, and then no such line need be looked for.
    deferred: usize,
    /// What this turn has spent on reads as they came up, and on deferred ones.
    effort_at_once: Effort,
    effort_deferred: Effort,
    /// The line that was given a slice last.
    last_served: Option<Wait>,
}

/// A read that waits.
struct Waiting {
    read: Box<Read>,
    wait: Wait,
    since: Instant,
    until: Instant,
    /// When its wait for the disk or for room fails. A wait for a slice in between does not put that off.
    stuck_until: Option<Instant>,
}

impl WaitingReads {
    pub fn start(&mut self, read: Box<Read>, cx: &mut ReadContext) {
        if self.waiting.is_empty() {
            // This attempt sees all that has happened so far.
            cx.wakeups.clear();
        }
        self.next_number += 1;
        self.attempt_or_defer(self.next_number, read, None, cx);
    }

    pub fn begin_turn(&mut self) {
        self.effort_at_once = Effort::default();
        self.effort_deferred = Effort::default();
    }

    /// Whether any read waits for a slice.
    pub fn has_deferred(&self) -> bool {
        self.deferred > 0
    }

    pub fn poll_deadline(&self) -> Option<Instant> {
        self.deadlines.first().map(|(until, _)| *until).into_iter().chain(self.retry_at).min()
    }

    /// Attempts the reads that have been woken, those whose deadline has come, and then deferred ones.
    pub fn poll(&mut self, cx: &mut ReadContext) {
        let now = cx.now.instant;
        if self.retry_at.take_if(|at| *at <= now).is_some() {
            cx.wakeups.wake(Wait::Disk);
            cx.wakeups.wake(Wait::Tier);
            self.share_room(cx);
        }
        if self.waiting.is_empty() {
            return cx.wakeups.clear();
        }
        for wait in cx.wakeups.take(&self.lines) {
            let (mut after, mut held_up) = (0, 0);
            while let Some(&(_, number)) = self.lines.range((wait, after)..=(wait, u64::MAX)).next()
                && (!matches!(wait, Wait::Disk | Wait::Tier) || held_up < ON_DISK_MAX)
            {
                if self.retry_is_held_up(wait, number, cx) {
                    held_up += 1;
                }
                if let Wait::Lease(..) = wait {
                    // If this one gets messages, it wakes the next.
                    break;
                }
                after = number + 1;
            }
        }
        while let Some(&(_, number)) = self.deadlines.first().filter(|(until, _)| *until <= now) {
            if matches!(self.waiting[&number].wait, Wait::Slice(_)) {
                let error =
                    ErrorKind::OverLimit.because("the broker is too busy with other reads: try again");
                cx.mailbox.fail(self.take(number, now).read.reply_to, error);
            } else {
                self.retry(number, cx);
            }
        }
        self.serve_deferred(cx);
    }

    /// For a shard that stops. A client that got no answer would wait 30 s before it pulls again.
    pub fn fail_all(&mut self, mailbox: &mut Mailbox) {
        for waiting in std::mem::take(self).waiting.into_values() {
            mailbox.fail(waiting.read.reply_to, stopping());
        }
    }

    /// Retries the reads that wait for room, one for each connection in rotation. Connections with the least unread
    /// output go first, and of those the oldest, so that a crowd of newcomers cannot keep an established client waiting.
    fn share_room(&mut self, cx: &mut ReadContext) {
        // These lines sort after all others.
        let (mut lines, mut after) = (Vec::new(), Wait::Disk);
        while let Some(&(wait, number)) = self.lines.range((after, u64::MAX)..).next() {
            lines.push((self.waiting[&number].read.reply_to.session().held(Pool::Output), wait));
            after = wait;
        }
        lines.sort_unstable();
        while !lines.is_empty() {
            lines.retain(|&(_, wait)| {
                self.first_in(wait).is_some_and(|number| !self.retry_is_held_up(wait, number, cx))
            });
        }
    }

    /// Gives each connection in rotation a slice for its deferred reads, until the turn has spent one.
    fn serve_deferred(&mut self, cx: &mut ReadContext) {
        while self.has_deferred()
            && !self.effort_deferred.fills_slice()
            && let Some(line) = self.deferred_after(self.last_served).or_else(|| self.deferred_after(None))
        {
            self.last_served = Some(line);
            let mut spent = Effort::default();
            while !spent.fills_slice()
                && let Some(number) = self.first_in(line)
            {
                let Waiting { read, stuck_until, .. } = self.take(number, cx.now.instant);
                self.attempt(number, read, stuck_until, cx);
                spent.add(cx.effort.steps());
            }
            self.effort_deferred.add(spent.steps());
        }
    }

    /// The line of deferred reads after this one, or the first.
    fn deferred_after(&self, line: Option<Wait>) -> Option<Wait> {
        // These lines sort right after the catalog's.
        let next = self.lines.range((line.unwrap_or(Wait::Catalog), u64::MAX)..).next();
        next.map(|(wait, _)| *wait).filter(|wait| matches!(wait, Wait::Slice(_)))
    }

    fn first_in(&self, line: Wait) -> Option<u64> {
        self.lines.range((line, 0)..=(line, u64::MAX)).next().map(|(_, number)| *number)
    }

    fn take(&mut self, number: u64, now: Instant) -> Waiting {
        let mut waiting = self.waiting.remove(&number).expect("listed reads are waiting");
        self.lines.remove(&(waiting.wait, number));
        self.deadlines.remove(&(waiting.until, number));
        if let Wait::Slice(_) = waiting.wait {
            self.deferred -= 1;
        }
        if let ReadKind::Pull(pull) = &mut waiting.read.kind {
            pull.add_wait(waiting.wait, now - waiting.since);
        }
        waiting
    }

    fn put(&mut self, number: u64, waiting: Waiting) -> Wait {
        let wait = waiting.wait;
        self.lines.insert((wait, number));
        self.deadlines.insert((waiting.until, number));
        self.waiting.insert(number, waiting);
        assert!(self.lines.len() == self.waiting.len() && self.deadlines.len() == self.waiting.len());
        wait
    }

    /// Puts a read at the end of its connection's line for slices.
    fn defer(&mut self, read: Box<Read>, stuck_until: Option<Instant>, now: Instant) -> Wait {
        let wait = Wait::Slice(read.reply_to.session().id);
        self.deferred += 1;
        self.next_number += 1;
        self.put(
            self.next_number,
            Waiting { read, wait, since: now, until: now + SLICE_WAIT_MAX, stuck_until },
        )
    }

    fn retry(&mut self, number: u64, cx: &mut ReadContext) -> Option<Wait> {
        let Waiting { read, stuck_until, .. } = self.take(number, cx.now.instant);
        self.attempt_or_defer(number, read, stuck_until, cx)
    }

    /// Retries a read, and tells whether it waits for the same thing again or has been deferred.
    fn retry_is_held_up(&mut self, wait: Wait, number: u64, cx: &mut ReadContext) -> bool {
        self.retry(number, cx).is_some_and(|next| next == wait || matches!(next, Wait::Slice(_)))
    }

    /// Returns what the read now waits for, if it is not answered.
    fn attempt_or_defer(
        &mut self,
        number: u64,
        read: Box<Read>,
        stuck_until: Option<Instant>,
        cx: &mut ReadContext,
    ) -> Option<Wait> {
        let (now, line) = (cx.now.instant, Wait::Slice(read.reply_to.session().id));
        let may_be_costly = match read.kind {
            ReadKind::Pull(_) | ReadKind::Receive(_) | ReadKind::Lookup(_) | ReadKind::Fetch(_) => true,
            ReadKind::Start(_) | ReadKind::SendBack(_) | ReadKind::Search(_) | ReadKind::GroupProgress(_) => {
                false
            }
        };
        if may_be_costly
            && (self.effort_at_once.fills_slice() || (self.has_deferred() && self.first_in(line).is_some()))
        {
            if stuck_until.is_some() {
                // The reads that waited behind this one may not have been tried.
                self.retry_at.get_or_insert(now + RETRY);
            }
            return Some(self.defer(read, stuck_until, now));
        }
        let wait = self.attempt(number, read, stuck_until, cx);
        self.effort_at_once.add(cx.effort.steps());
        wait
    }

    /// Returns what the read now waits for, if it is not answered. It leaves what the read has spent in `cx`.
    fn attempt(
        &mut self,
        number: u64,
        mut read: Box<Read>,
        stuck_until: Option<Instant>,
        cx: &mut ReadContext,
    ) -> Option<Wait> {
        let now = cx.now.instant;
        cx.effort = Effort::default();
        cx.effort.add(ATTEMPT_STEPS);
        let error = match run(&mut read, cx) {
            Ok(done) => {
                finish(read.reply_to, done, cx);
                return None;
            }
            Err(Unready::Elsewhere(shard)) => {
                cx.mailbox.send(shard, ShardMessage::Read(read));
                return None;
            }
            Err(Unready::Paused) => {
                // If it waited for the disk or for room, the reads behind it may not have been tried.
                self.retry_at.get_or_insert(now + RETRY);
                return Some(self.defer(read, None, now));
            }
            Err(Unready::Until(wait, until)) => {
                return Some(self.put(number, Waiting { read, wait, since: now, until, stuck_until: None }));
            }
            Err(Unready::Stuck(wait)) if stuck_until.is_none_or(|until| now < until) => {
                self.retry_at.get_or_insert(now + RETRY);
                let until = stuck_until.unwrap_or(now + DISK_DEADLINE);
                return Some(
                    self.put(number, Waiting { read, wait, since: now, until, stuck_until: Some(until) }),
                );
            }
            Err(Unready::Stuck(Wait::Room(..))) => output_unread(),
            Err(Unready::Stuck(Wait::Tier)) => ErrorKind::Failed
                .because("the tier could not be read in time: try again, or search a shorter range of time"),
            Err(Unready::Stuck(_)) => {
                ErrorKind::Failed.because("the messages or their index could not be read in time")
            }
            Err(Unready::Failed(error)) => error,
        };
        cx.mailbox.fail(read.reply_to, error);
        None
    }
}

/// The one list of the kinds of read.
fn run(Read { reply_to, kind }: &mut Read, cx: &mut ReadContext) -> Attempt<Done> {
    let session = reply_to.session();
    match kind {
        // A client that never read can leave thousands of these behind, at a mebibyte of work each.
        ReadKind::Pull(_) | ReadKind::Lookup(_) if session.is_closed.load(Relaxed) => Ok(Done::NoResponse),
        ReadKind::Pull(pull) => pull.attempt(reply_to, cx),
        ReadKind::Receive(receive) => receive.attempt(reply_to.session(), cx),
        ReadKind::Start(query) => query.attempt(session.id, cx),
        ReadKind::SendBack(send_back) => send_back.attempt(reply_to, cx),
        ReadKind::Search(search) => search.attempt(session.id, cx),
        ReadKind::Fetch(fetch) => fetch.attempt(session, cx),
        ReadKind::Lookup(lookup) => lookup.attempt(session, cx),
        ReadKind::GroupProgress(scan) => scans::visit_group(scan, &mut reply_to.permit, cx),
    }
}

fn finish(reply_to: ReplyTo, done: Done, cx: &mut ReadContext) {
    let mailbox = &mut *cx.mailbox;
    match done {
        Done::RespondOnceCommitted(response) => {
            cx.appender.after_commit(AfterCommit::Respond(reply_to, response), cx.now.instant);
        }
        Done::Respond(response) => mailbox.respond(reply_to, response),
        Done::Pulled(pulled, trace) => {
            let measure =
                if pulled.status == PullStatus::Found { Measure::FullPulls } else { Measure::EmptyPulls };
            cx.tracker.count_one((measure, TopicId::NONE, None));
            let output = Output::response(reply_to.request, Response::Pulled(pulled));
            mailbox.finish(reply_to.permit, output, Some(trace));
        }
        Done::ToCoordinator(message) => mailbox.tell_coordinator(message(reply_to)),
        Done::NoResponse => mailbox.finish(reply_to.permit, Output::Nothing, None),
    }
}
