//! Requests that read messages, and so may have to wait: for a message, a subscription, the disk or the client.
//!
//! A read is simply tried again whenever what it waits for may have happened, and one last time at its deadline.
//!
//! Reads must not keep a shard from its sockets. Each attempt stops after a slice of [`Effort`], and a turn spends one
//! slice on attempts as they come up. The rest wait in a line for each connection, and the turn spends one more slice
//! on those lines, taking the connections in rotation.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::activity::Activity;
use super::coordinator::Request;
use super::fetch::Fetch;
use super::lookup::Lookup;
use super::mailbox::{Mailbox, ShardMessage};
use super::pull::{Judgements, Pull};
use super::retry::SendBack;
use super::search::Search;
use super::session::{Pool, ReplyTo};
use super::settings::DISK_DEADLINE;
use super::start::StartQuery;
use super::tour::GroupProgressScan;
use super::watch::Watch;
use super::{ConnectionId, Shared};
use crate::log::index::Entry;
use crate::log::index::keys::Keys;
use crate::log::read::{Miss, Reader};
use crate::log::{QueueKey, TopicId};
use crate::metrics::latency::Trace;
use crate::model::{ErrorKind, RequestError};
use crate::runtime::clock::Now;
use crate::state::consumers::Consumers;
use crate::state::effort::Effort;
use crate::state::{Catalog, Queues};

/// How many reads may wait for the disk at once. The rest wait behind them, so that the cache is not thrashed.
const ON_DISK_MAX: usize = 64;
/// For what nobody rings: an index being rebuilt, or a client on another shard taking its answers.
const RETRY: Duration = Duration::from_millis(5);
/// How long a read waits for one slice. After the longest hold, this still ends within a client's 30 s.
const SLICE_WAIT_MAX: Duration = Duration::from_secs(4);
/// The [`Effort`] of an attempt that finds nothing to do.
const ATTEMPT_STEPS: usize = 4 << 10;

pub struct Read {
    pub reply_to: ReplyTo,
    pub kind: ReadKind,
}

pub enum ReadKind {
    Pull(QueueKey, Pull),
    Start(StartQuery),
    Search(Search),
    Fetch(Fetch),
    Lookup(Lookup),
    SendBack(SendBack),
    GroupProgressScan(GroupProgressScan),
}

/// How a read ends well.
pub enum Done {
    Answer(Vec<u8>),
    Traced(Vec<u8>, Trace),
    /// The coordinator takes over, with the reply_to.
    ToCoordinator(Box<dyn FnOnce(ReplyTo) -> Request>),
    /// It has become a send, which will be answered, or its client has gone.
    Passed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Wait {
    Message(QueueKey),
    /// For a group's commits to pass a cut of this ordered topic.
    Cut(TopicId),
    /// For another member to leave the queue or the group. Only time tells that.
    Turn,
    /// For a topic, or for news of the consumers.
    Catalog,
    /// For this connection's next slice of effort.
    Slice(ConnectionId),
    Disk,
    /// Only the first of a connection's is tried, so that thousands from one client cost no more than one.
    Room(ConnectionId, Pool),
}

/// Why a read has no answer.
pub enum Unready {
    /// The read decides for itself what to do once this time has come.
    Until(Wait, Instant),
    /// This fails after [`DISK_DEADLINE`].
    Stuck(Wait),
    /// It has made progress and spent its slice of effort.
    Paused,
    /// It goes on at this shard.
    Elsewhere(usize),
    Refused(RequestError),
}

impl From<RequestError> for Unready {
    fn from(error: RequestError) -> Unready {
        Unready::Refused(error)
    }
}

impl From<Miss> for Unready {
    fn from(miss: Miss) -> Unready {
        match miss {
            Miss::Pending => Unready::Stuck(Wait::Disk),
            Miss::Failed(cause) => {
                tracing::error!(cause, "a read failed");
                Unready::Refused(ErrorKind::Damaged.because(cause))
            }
        }
    }
}

/// What a read may use.
pub struct ReadContext<'a> {
    pub shared: &'a Shared,
    pub catalog: &'a Catalog,
    pub consumers: &'a Consumers,
    pub queues: &'a Queues,
    pub keys: &'a Keys,
    pub reader: &'a mut Reader,
    pub watch: &'a mut Watch,
    pub activity: &'a mut Activity,
    /// Scratch space.
    pub entries: &'a mut Vec<Entry>,
    pub judgements: &'a mut Judgements,
    /// What the current attempt has spent.
    pub effort: Effort,
    pub now: Now,
}

struct Waiting {
    read: Box<Read>,
    wait: Wait,
    since: Instant,
    until: Instant,
    /// When its wait for the disk or for room fails. A wait for a slice in between does not put that off.
    stuck_until: Option<Instant>,
}

#[derive(Default)]
pub struct Reads {
    waiting: FxHashMap<u64, Waiting>,
    /// Numbers rise, so each line is in order of arrival.
    lines: BTreeSet<(Wait, u64)>,
    deadlines: BTreeSet<(Instant, u64)>,
    next_number: u64,
    /// Lines to try again at the next poll.
    woken: Vec<Wait>,
    retry_at: Option<Instant>,
    /// How many reads wait for a slice. It is nearly always 0, and then no line need be looked for.
    in_line: usize,
    /// What this turn has spent on reads as they came up, and on those that waited for a slice.
    effort_at_once: Effort,
    effort_dealt: Effort,
    /// The line that was dealt a slice last.
    last_dealt: Option<Wait>,
}

impl Reads {
    pub fn start(&mut self, read: Box<Read>, cx: &mut ReadContext<'_>, mailbox: &mut Mailbox) {
        self.next_number += 1;
        self.attempt_or_line_up(self.next_number, read, None, cx, mailbox);
    }

    pub fn begin_turn(&mut self) {
        (self.effort_at_once, self.effort_dealt) = Default::default();
    }

    /// Whether any read waits for a slice.
    pub fn has_line(&self) -> bool {
        self.in_line > 0
    }

    /// What the reads in this line wait for may have happened.
    pub fn wake(&mut self, wait: Wait) {
        if !self.waiting.is_empty() && self.woken.last() != Some(&wait) {
            self.woken.push(wait);
        }
    }

    /// Wakes the pulls that are held on any queue of a topic.
    pub fn wake_topic(&mut self, topic: TopicId) {
        let [first, last] = [0, u32::MAX].map(|queue| Wait::Message(QueueKey { topic, queue }));
        self.woken.extend(self.lines.range((first, 0)..=(last, u64::MAX)).map(|(wait, _)| *wait));
    }

    pub fn poll(&mut self, cx: &mut ReadContext<'_>, mailbox: &mut Mailbox) {
        let now = cx.now.instant;
        if self.retry_at.take_if(|at| *at <= now).is_some() {
            self.woken.push(Wait::Disk);
            self.deal_room(cx, mailbox);
        }
        let mut woken = std::mem::take(&mut self.woken);
        woken.sort_unstable();
        woken.dedup();
        for wait in woken {
            let (mut after, mut still_waiting) = (0, 0);
            while let Some(&(_, number)) = self.lines.range((wait, after)..=(wait, u64::MAX)).next()
                && (wait != Wait::Disk || still_waiting < ON_DISK_MAX)
            {
                still_waiting += usize::from(self.retry_is_held_up(wait, number, cx, mailbox));
                after = number + 1;
            }
        }
        while let Some(&(_, number)) = self.deadlines.first().filter(|(until, _)| *until <= now) {
            if matches!(self.waiting[&number].wait, Wait::Slice(_)) {
                let error =
                    ErrorKind::OverLimit.because("the broker is too busy with other reads: try again");
                mailbox.refuse(self.take(number, now).read.reply_to, &error);
            } else {
                self.retry(number, cx, mailbox);
            }
        }
        self.deal_slices(cx, mailbox);
    }

    /// A client that gets no answer would wait 30 s before it pulls again.
    pub fn refuse_all(&mut self, error: &RequestError, mailbox: &mut Mailbox) {
        std::mem::take(self)
            .waiting
            .into_values()
            .for_each(|waiting| mailbox.refuse(waiting.read.reply_to, error));
    }

    pub fn poll_deadline(&self) -> Option<Instant> {
        self.deadlines.first().map(|(until, _)| *until).into_iter().chain(self.retry_at).min()
    }

    /// One read for each connection in turn. Those with the fewest unread answers go first, and of them the oldest, so
    /// that a crowd of newcomers cannot keep an established client waiting.
    fn deal_room(&mut self, cx: &mut ReadContext<'_>, mailbox: &mut Mailbox) {
        // These lines sort after all others.
        let (mut turns, mut after) = (Vec::new(), Wait::Disk);
        while let Some(&(wait, number)) = self.lines.range((after, u64::MAX)..).next() {
            turns.push((self.waiting[&number].read.reply_to.session().held(Pool::Output), wait));
            after = wait;
        }
        turns.sort_unstable();
        while !turns.is_empty() {
            turns.retain(|&(_, wait)| {
                self.first_in(wait).is_some_and(|number| !self.retry_is_held_up(wait, number, cx, mailbox))
            });
        }
    }

    /// Gives each connection in rotation a slice for its reads, until the turn has spent one.
    fn deal_slices(&mut self, cx: &mut ReadContext<'_>, mailbox: &mut Mailbox) {
        while self.has_line()
            && !self.effort_dealt.fills_slice()
            && let Some(line) = self.line_after(self.last_dealt).or_else(|| self.line_after(None))
        {
            self.last_dealt = Some(line);
            let mut spent = Effort::default();
            while !spent.fills_slice()
                && let Some(number) = self.first_in(line)
            {
                let Waiting { read, stuck_until, .. } = self.take(number, cx.now.instant);
                self.attempt(number, read, stuck_until, cx, mailbox);
                spent.add(cx.effort.steps());
            }
            self.effort_dealt.add(spent.steps());
        }
    }

    /// The next line of reads that wait for a slice, or the first.
    fn line_after(&self, line: Option<Wait>) -> Option<Wait> {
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
        self.in_line -= usize::from(matches!(waiting.wait, Wait::Slice(_)));
        if let ReadKind::Pull(_, pull) = &mut waiting.read.kind {
            pull.add_wait(waiting.wait, now - waiting.since);
        }
        waiting
    }

    fn put(&mut self, number: u64, waiting: Waiting) -> Wait {
        let wait = waiting.wait;
        self.lines.insert((wait, number));
        self.deadlines.insert((waiting.until, number));
        self.waiting.insert(number, waiting);
        wait
    }

    /// Puts a read at the end of its connection's line for slices.
    fn line_up(&mut self, read: Box<Read>, stuck_until: Option<Instant>, now: Instant) -> Wait {
        let wait = Wait::Slice(read.reply_to.session().id);
        self.in_line += 1;
        self.next_number += 1;
        self.put(
            self.next_number,
            Waiting { read, wait, since: now, until: now + SLICE_WAIT_MAX, stuck_until },
        )
    }

    fn retry(&mut self, number: u64, cx: &mut ReadContext<'_>, mailbox: &mut Mailbox) -> Option<Wait> {
        let Waiting { read, stuck_until, .. } = self.take(number, cx.now.instant);
        self.attempt_or_line_up(number, read, stuck_until, cx, mailbox)
    }

    /// Retries a read, and tells whether it waits for the same thing again or has to wait for a slice.
    fn retry_is_held_up(
        &mut self,
        wait: Wait,
        number: u64,
        cx: &mut ReadContext<'_>,
        mailbox: &mut Mailbox,
    ) -> bool {
        self.retry(number, cx, mailbox).is_some_and(|next| next == wait || matches!(next, Wait::Slice(_)))
    }

    /// Returns what the read now waits for, if it is not answered.
    fn attempt_or_line_up(
        &mut self,
        number: u64,
        read: Box<Read>,
        stuck_until: Option<Instant>,
        cx: &mut ReadContext<'_>,
        mailbox: &mut Mailbox,
    ) -> Option<Wait> {
        let (now, line) = (cx.now.instant, Wait::Slice(read.reply_to.session().id));
        let may_be_costly =
            matches!(read.kind, ReadKind::Pull(..) | ReadKind::Lookup(_) | ReadKind::Fetch(_));
        if may_be_costly
            && (self.effort_at_once.fills_slice() || (self.has_line() && self.first_in(line).is_some()))
        {
            if stuck_until.is_some() {
                // The reads that waited behind this one may not have been tried.
                self.retry_at.get_or_insert(now + RETRY);
            }
            return Some(self.line_up(read, stuck_until, now));
        }
        let wait = self.attempt(number, read, stuck_until, cx, mailbox);
        self.effort_at_once.add(cx.effort.steps());
        wait
    }

    /// Returns what the read now waits for, if it is not answered. Leaves what it has spent in `cx`.
    fn attempt(
        &mut self,
        number: u64,
        mut read: Box<Read>,
        stuck_until: Option<Instant>,
        cx: &mut ReadContext<'_>,
        mailbox: &mut Mailbox,
    ) -> Option<Wait> {
        let now = cx.now.instant;
        cx.effort = Effort::default();
        cx.effort.add(ATTEMPT_STEPS);
        let Read { reply_to, kind } = &mut *read;
        let outcome = match kind {
            // A client that never read can leave thousands of these behind, at a mebibyte of work each.
            ReadKind::Pull(..) | ReadKind::Lookup(_) if reply_to.session().is_closed.load(Relaxed) => {
                Ok(Done::Passed)
            }
            ReadKind::Pull(key, pull) => pull.attempt(reply_to, *key, cx, mailbox),
            ReadKind::Start(query) => query.attempt(reply_to, cx, mailbox),
            ReadKind::Search(search) => search.attempt(reply_to, cx, mailbox),
            ReadKind::Fetch(fetch) => fetch.attempt(reply_to, cx),
            ReadKind::Lookup(lookup) => lookup.attempt(reply_to, cx, mailbox),
            ReadKind::SendBack(send_back) => send_back.attempt(reply_to, cx, mailbox),
            ReadKind::GroupProgressScan(tour) => tour.attempt(reply_to, cx, mailbox),
        };
        let (wait, until) = match outcome {
            Ok(done) => {
                match done {
                    Done::Answer(answer) => mailbox.answer_with(read.reply_to, |out, _| *out = answer),
                    Done::Traced(answer, trace) => {
                        let ReplyTo { permit, opaque } = read.reply_to;
                        let answer = opaque.map(|_| answer).unwrap_or_default();
                        mailbox.output_traced(&permit.session().clone(), answer, Some(permit), Some(trace));
                    }
                    Done::ToCoordinator(request) => mailbox.tell_coordinator(request(read.reply_to)),
                    Done::Passed => mailbox.answer_with(read.reply_to, |_, _| {}),
                }
                return None;
            }
            Err(Unready::Elsewhere(shard)) => {
                mailbox.send(shard, ShardMessage::Read(read));
                return None;
            }
            Err(Unready::Paused) => {
                // If it waited for the disk or for room, the reads behind it may not have been tried.
                self.retry_at.get_or_insert(now + RETRY);
                return Some(self.line_up(read, None, now));
            }
            Err(Unready::Until(wait, until)) => (wait, until),
            Err(Unready::Stuck(wait)) if stuck_until.is_none_or(|until| now < until) => {
                self.retry_at.get_or_insert(now + RETRY);
                (wait, stuck_until.unwrap_or(now + DISK_DEADLINE))
            }
            Err(Unready::Stuck(wait)) => {
                let cause = match wait {
                    Wait::Room(..) => "the client has not read its earlier answers",
                    _ => "the messages or their index could not be read in time",
                };
                mailbox.refuse(read.reply_to, &ErrorKind::Failed.because(cause));
                return None;
            }
            Err(Unready::Refused(error)) => {
                mailbox.refuse(read.reply_to, &error);
                return None;
            }
        };
        let stuck_until = matches!(wait, Wait::Disk | Wait::Room(..)).then_some(until);
        Some(self.put(number, Waiting { read, wait, since: now, until, stuck_until }))
    }
}
