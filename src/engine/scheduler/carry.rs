//! Writes the pending messages of an expiring segment again, and only then lets retention have it.
//!
//! A timer that is due by then has been held up by a full disk. It is released in place of its copy, from the same
//! reserve, because a disk that is full of timers would otherwise copy them for ever.

use std::time::{Duration, Instant};

use super::{Context, Found, JOBS_MAX, Job, Scheduler, Unread, within};
use crate::engine::coordinator::Request;
use crate::log::record::{ENVELOPE_BYTES, KIND_TIMER};
use crate::log::{Expiry, Position};
use crate::message::{self, Place};
use crate::state::pending::Stage;

const ROUND_BYTES_MAX: usize = 1 << 20;
const UNREADABLE_PAUSE: Duration = Duration::from_secs(10);

pub(super) struct Carry {
    expiry: Option<Expiry>,
    /// The appender's mark after the last copy. Until that is applied, its message seems to lie where it was.
    mark: u64,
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

impl Carry {
    pub fn new(now: Instant) -> Carry {
        let (suspects, released) = Default::default();
        Carry {
            expiry: None,
            mark: 0,
            not_before: now,
            suspects,
            left_bytes: None,
            may_release: false,
            released,
        }
    }

    pub fn has_released(&self, id: Position) -> bool {
        self.released.contains(&id)
    }

    /// The log has refused a release. If it was of this round, the next waits until `paused_until`.
    pub fn handle_unplaced(&mut self, id: Position, paused_until: Instant) {
        if self.has_released(id) {
            self.released.retain(|&other| other != id);
            (self.not_before, self.left_bytes) = (paused_until, None);
        }
    }
}

impl Scheduler {
    pub(super) fn line_up_expiring(&mut self, cx: &mut Context<'_>) {
        let (carry, log) = (&mut self.carry, &self.shared.log);
        carry.expiry = carry.expiry.take().or_else(|| log.expiry.pop());
        let Some(start) = carry.expiry.as_ref().map(|expiry| expiry.start) else { return };
        let is_carrying = || self.jobs.iter().any(|(_, job)| matches!(job, Job::Carry));
        if cx.now.instant < carry.not_before || !cx.appender.has_applied(carry.mark) || is_carrying() {
            return;
        }
        if carry.released.iter().any(|id| self.releasing.contains_key(id)) {
            return;
        }
        carry.released.clear();
        let left = || cx.pending.tables().into_iter().flat_map(|table| table.below(start));
        if left().next().is_none() {
            carry.suspects.clear();
            carry.left_bytes = None;
            return carry
                .expiry
                .take()
                .into_iter()
                .for_each(|it| cx.mailbox.tell_coordinator(Request::Expire(it)));
        }
        // One that is decided is about to go, and is only waited for.
        let round_bytes = ROUND_BYTES_MAX.min(log.geometry.segment_bytes / 32);
        let round: Vec<_> =
            within(round_bytes, left().filter(|item| item.stage != Stage::Decided)).take(JOBS_MAX).collect();
        let bytes = round.iter().map(|item| item.bytes).sum();
        if round.is_empty() || !log.has_room_to_carry(bytes) {
            carry.not_before = cx.now.instant + Duration::from_millis(10);
            return;
        }
        let left_bytes = carry.left_bytes.unwrap_or_else(|| left().map(|item| item.bytes).sum());
        carry.may_release = log.has_room_to_carry(left_bytes + left_bytes / 8);
        carry.left_bytes = Some(left_bytes.saturating_sub(bytes));
        self.jobs.extend(round.iter().map(|item| (item.id, Job::Carry)));
    }

    pub(super) fn carry(&mut self, id: Position, found: Result<Found<'_>, Unread>, cx: &mut Context<'_>) {
        match found {
            Ok(found) => self.move_out(&found, cx),
            Err(Unread::Damaged(cause)) if self.carry.suspects.contains(&id) => {
                tracing::error!(cause, "a pending message is lost to damage, and goes with its segment");
                self.carry.suspects.retain(|&other| other != id);
                Scheduler::drop_message(id, cx);
            }
            Err(Unread::Damaged(_)) => self.carry.suspects.push(id),
            Err(Unread::Failed(cause)) => {
                tracing::error!(cause, "cannot read a pending message, so retention waits");
                self.carry.not_before = cx.now.instant + UNREADABLE_PAUSE;
            }
        }
        self.carry.mark = cx.appender.mark();
    }

    /// Drops, releases or copies a message of the expiring segment.
    fn move_out(&mut self, found: &Found<'_>, cx: &mut Context<'_>) {
        let Found { item, record, message } = found;
        let Some(topic) = cx.catalog.topic_by_id(record.topic) else {
            return Scheduler::drop_message(item.id, cx);
        };
        let is_due = record.kind == KIND_TIMER && item.due_ms < cx.now.wall_ms && self.jumps.is_settled(cx);
        if is_due && self.carry.may_release {
            self.carry.released.push(item.id);
            return self.release(found, &message.draft(), (record.topic, topic), None, cx);
        }
        let staged = cx.appender.stage();
        let payload_at = staged.len() + ENVELOPE_BYTES;
        staged.extend_from_slice(record.bytes);
        // The new time keeps the copy's segment from expiring at once.
        message::place(&mut staged[payload_at..], Place { store_ms: cx.now.wall_ms, ..message.place() });
    }
}
