//! Writes the pending messages of an expiring segment again at the log's end, and only then lets retention have it.
//!
//! A timer that is due by then has been held up by a full disk. It is released in place of its copy, from the same
//! reserve, because a disk that is full of timers would otherwise copy them for ever.

use std::time::{Duration, Instant};

use super::{Context, Found, JOBS_MAX, Job, ReadError, Scheduler, within};
use crate::engine::append::Barrier;
use crate::engine::mailbox::CoordinatorMessage;
use crate::log::record::{ENVELOPE_BYTES, KIND_TIMER};
use crate::log::{Expiry, Position};
use crate::message::{self, Place};
use crate::state::pending::Stage;

const ROUND_BYTES_MAX: usize = 1 << 20;
const UNREADABLE_PAUSE: Duration = Duration::from_secs(10);

/// How far the scheduler is with emptying the segments that retention wants to drop. It works in rounds of jobs.
pub(super) struct Relocation {
    expiry: Option<Expiry>,
    /// The point after the last copy. Until that is applied, its message seems to lie where it was.
    barrier: Barrier,
    not_before: Instant,
    /// Messages that seemed damaged once, and are read again before they are given up.
    suspects: Vec<Position>,
    /// About how much is still to be written from the expiring segment. `None` until it has been counted.
    left_bytes: Option<usize>,
    /// Whether the last round has room for releases, which are packed less tightly than copies.
    may_release: bool,
    /// The timers that the last round has released.
    released: Vec<Position>,
}

impl Relocation {
    pub fn new(now: Instant) -> Relocation {
        let (expiry, barrier, suspects, left_bytes, released) = Default::default();
        Relocation { expiry, barrier, not_before: now, suspects, left_bytes, may_release: false, released }
    }

    pub fn has_released(&self, id: Position) -> bool {
        self.released.contains(&id)
    }

    /// The log has refused a release. If it was of this round, the next round waits until `paused_until`.
    pub fn handle_not_released(&mut self, id: Position, paused_until: Instant) {
        if self.has_released(id) {
            self.released.retain(|&other| other != id);
            self.not_before = paused_until;
            self.left_bytes = None;
        }
    }
}

impl Scheduler {
    /// Lines up the next round once the last is over. When nothing is left, it lets the coordinator raise the log's start.
    pub(super) fn line_up_expiring(&mut self, cx: &mut Context) {
        let (state, log) = (&mut self.relocation, &self.shared.log);
        if state.expiry.is_none() {
            state.expiry = log.expiry.pop();
        }
        let Some(Expiry { start, .. }) = state.expiry else { return };
        if cx.now.instant < state.not_before
            || !cx.appender.has_applied(state.barrier)
            || self.jobs.iter().any(|(_, job)| matches!(job, Job::Relocate))
            || state.released.iter().any(|id| self.releasing.contains_key(id))
        {
            return;
        }
        state.released.clear();
        let left = || cx.pending.tables().into_iter().flat_map(|table| table.below(start));
        if let Some(expiry) = state.expiry.take_if(|_| left().next().is_none()) {
            state.suspects.clear();
            state.left_bytes = None;
            return cx.mailbox.tell_coordinator(CoordinatorMessage::Expire(expiry));
        }
        // A message that is decided is about to go, and is only waited for.
        let round_bytes = ROUND_BYTES_MAX.min(log.geometry.segment_bytes / 32);
        let round: Vec<_> =
            within(round_bytes, left().filter(|item| item.stage != Stage::Decided)).take(JOBS_MAX).collect();
        let bytes = round.iter().map(|item| item.bytes).sum();
        if round.is_empty() || !log.has_room_to_relocate(bytes) {
            state.not_before = cx.now.instant + Duration::from_millis(10);
            return;
        }
        let left_bytes = state.left_bytes.unwrap_or_else(|| left().map(|item| item.bytes).sum());
        state.may_release = log.has_room_to_relocate(left_bytes + left_bytes / 8);
        state.left_bytes = Some(left_bytes.saturating_sub(bytes));
        self.jobs.extend(round.iter().map(|item| (item.id, Job::Relocate)));
    }

    pub(super) fn relocate(&mut self, id: Position, found: Result<Found, ReadError>, cx: &mut Context) {
        match found {
            Ok(found) => self.move_out(&found, cx),
            Err(ReadError::Damaged(cause)) if self.relocation.suspects.contains(&id) => {
                tracing::error!(cause, "a pending message is lost to damage, and goes with its segment");
                self.relocation.suspects.retain(|&other| other != id);
                Scheduler::drop_message(id, cx);
            }
            Err(ReadError::Damaged(_)) => self.relocation.suspects.push(id),
            Err(ReadError::Failed(cause)) => {
                tracing::error!(cause, "cannot read a pending message, so retention waits");
                self.relocation.not_before = cx.now.instant + UNREADABLE_PAUSE;
            }
        }
        self.relocation.barrier = cx.appender.barrier();
    }

    /// Drops, releases or copies a message of the expiring segment.
    fn move_out(&mut self, found: &Found, cx: &mut Context) {
        let Found { item, record, message } = found;
        let Some(topic) = cx.catalog.topic_by_id(record.topic) else {
            return Scheduler::drop_message(item.id, cx);
        };
        let is_due =
            record.kind == KIND_TIMER && item.due_ms < cx.now.wall_ms && self.clock_watch.is_settled(cx);
        if is_due && self.relocation.may_release {
            self.relocation.released.push(item.id);
            return self.release(found, message.draft(), (record.topic, topic), None, cx);
        }
        let staged = cx.appender.staged();
        let payload_at = staged.len() + ENVELOPE_BYTES;
        staged.extend_from_slice(record.bytes);
        // The new time keeps the copy's segment from expiring at once.
        message::place(&mut staged[payload_at..], Place { store_ms: cx.now.wall_ms, ..message.place() });
    }
}
