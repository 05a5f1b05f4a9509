//! Drops the pending messages of deleted topics, so that they stop counting against the limits.
//!
//! Memory has no topic for each message, only a hint for each run of them. So a pass reads back the messages that may
//! be meant, a round at a time, between the scheduler's other jobs.
//!
//! Reading a timer back also classifies it as a delay or an absolute timer. So a start that finds unclassified timers makes one
//! pass over all messages.

use std::time::{Duration, Instant};

use super::{Context, Found, JOBS_MAX, Job, ReadError, Scheduler};
use crate::engine::append::Barrier;
use crate::log::{Position, TopicId};
use crate::state::{Pending, TopicHint};

/// Follows a round that found nothing to drop, so that a pass over millions takes little from the shard.
const PAUSE: Duration = Duration::from_millis(10);

/// The pass that is under way, and the one that follows it.
pub(super) struct Purge {
    pass: Option<Pass>,
    /// The topics that were deleted since the pass began.
    deleted: TopicHint,
    /// The end of the log at the last deletion. Messages of that topic may be on their way up to there.
    deleted_at: Position,
    /// The point after the last drop.
    barrier: Barrier,
    not_before: Instant,
    /// Whether a pass has looked for topics that were deleted before this start.
    has_looked_back: bool,
}

/// One reading of the pending messages that may be of these topics.
struct Pass {
    topics: TopicHint,
    /// The id at which it goes on, among the timers and among the half messages.
    next: [Position; 2],
}

impl Purge {
    pub fn new(pending: &Pending, now: Instant) -> Purge {
        let pass =
            pending.has_unclassified().then_some(Pass { topics: TopicHint::ALL, next: [Position(0); 2] });
        let (deleted, deleted_at) = (TopicHint::NONE, Position(0));
        Purge {
            pass,
            deleted,
            deleted_at,
            barrier: Barrier::default(),
            not_before: now,
            has_looked_back: false,
        }
    }

    /// The end of the pause, if the pass is in one.
    pub fn poll_deadline(&self, now: Instant) -> Option<Instant> {
        (self.pass.is_some() && self.not_before > now).then_some(self.not_before)
    }
}

impl Scheduler {
    /// Call once the intent to delete the topic has been applied.
    pub fn handle_deleted(&mut self, topic: TopicId, cx: &Context) {
        self.purge.deleted = self.purge.deleted.union(TopicHint::of(topic));
        self.purge.deleted_at = cx.appender.sealed_end();
    }

    /// A restart forgets a pass. What that leaves behind is only worth reading every message for when room runs short.
    pub(super) fn look_back_if_short(&mut self, cx: &Context) {
        let mut tables = cx.pending.tables().into_iter().zip(self.shared.budget.pending_max);
        if !self.purge.has_looked_back && tables.any(|(table, max)| table.count() > max / 2) {
            self.purge.has_looked_back = true;
            let ever_created =
                cx.catalog.next_topic_id(false).map_or(usize::MAX, |id| id.number() as usize - 1);
            if cx.catalog.topics().count() < ever_created {
                self.purge.deleted = TopicHint::ALL;
            }
        }
    }

    pub(super) fn line_up_deleted(&mut self, cx: &mut Context) {
        let purge = &mut self.purge;
        if purge.pass.is_none()
            && purge.deleted != TopicHint::NONE
            && self.shared.log.committed.get() >= purge.deleted_at
        {
            let topics = std::mem::replace(&mut purge.deleted, TopicHint::NONE);
            purge.pass = Some(Pass { topics, next: [Position(0); 2] });
        }
        let Some(pass) = &mut purge.pass else { return };
        if cx.now.instant < purge.not_before
            || !cx.appender.has_applied(purge.barrier)
            || cx.appender.check_open().is_err()
            || self.jobs.iter().any(|(_, job)| matches!(job, Job::Purge))
        {
            return;
        }
        let jobs_before = self.jobs.len();
        for (table, next) in cx.pending.tables().into_iter().zip(&mut pass.next) {
            for item in table.hinted(pass.topics, *next).take(JOBS_MAX) {
                *next = item.id + 1;
                self.jobs.push_back((item.id, Job::Purge));
            }
        }
        purge.not_before = cx.now.instant + PAUSE;
        if self.jobs.len() == jobs_before {
            purge.pass = None;
        }
    }

    /// A message that cannot be read is left to its due time, which reports it.
    pub(super) fn purge(&mut self, found: Result<Found, ReadError>, cx: &mut Context) {
        if let Ok(found) = found
            && cx.catalog.topic_by_id(found.record.topic).is_none()
        {
            Scheduler::drop_message(found.item.id, cx);
            self.purge.barrier = cx.appender.barrier();
            self.purge.not_before = cx.now.instant;
        }
    }
}
