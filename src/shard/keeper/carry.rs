//! Writes the pending messages of an expiring segment again, and only then lets retention have it.

use std::time::{Duration, Instant};

use super::{Desk, Found, JOBS_MAX, Job, Keeper, Unread, within};
use crate::log::Position;
use crate::log::archivist::Expiry;
use crate::log::record::ENVELOPE_BYTES;
use crate::shard::registrar::Request;
use crate::state::pending::Stage;
use crate::wire::message::{self, Place};

const ROUND_BYTES_MAX: usize = 1 << 20;
const UNREADABLE_PAUSE: Duration = Duration::from_secs(10);

pub(super) struct Carry {
    expiry: Option<Expiry>,
    /// The journal's mark after the last copy. Until that is applied, its message seems to lie where it was.
    mark: u64,
    not_before: Instant,
    /// Messages that seemed damaged once, and are read again before they are given up.
    suspects: Vec<Position>,
}

impl Carry {
    pub fn new(now: Instant) -> Carry {
        Carry { expiry: None, mark: 0, not_before: now, suspects: Vec::new() }
    }
}

impl Keeper {
    pub(super) fn line_up_expiring(&mut self, desk: &mut Desk<'_>) {
        let (carry, log) = (&mut self.carry, &self.shared.log);
        carry.expiry = carry.expiry.take().or_else(|| log.expiry.pop());
        let Some(start) = carry.expiry.as_ref().map(|expiry| expiry.start) else { return };
        let is_carrying = || self.jobs.iter().any(|(_, job)| matches!(job, Job::Carry));
        if desk.now.instant < carry.not_before || !desk.journal.has_applied(carry.mark) || is_carrying() {
            return;
        }
        let mut left = desk.pending.tables().into_iter().flat_map(|table| table.below(start)).peekable();
        if left.peek().is_none() {
            carry.suspects.clear();
            return carry
                .expiry
                .take()
                .into_iter()
                .for_each(|it| desk.post.tell_registrar(Request::Expire(it)));
        }
        // One that is decided is about to go, and is only waited for.
        let round_bytes = ROUND_BYTES_MAX.min(log.geometry.segment_bytes / 32);
        let round: Vec<_> =
            within(round_bytes, left.filter(|item| item.stage != Stage::Decided)).take(JOBS_MAX).collect();
        if round.is_empty() || !log.has_room_to_carry(round.iter().map(|item| item.bytes).sum()) {
            carry.not_before = desk.now.instant + Duration::from_millis(10);
            return;
        }
        self.jobs.extend(round.iter().map(|item| (item.id, Job::Carry)));
    }

    pub(super) fn carry(&mut self, id: Position, found: Result<Found<'_>, Unread>, desk: &mut Desk<'_>) {
        match found {
            Ok(found) if desk.catalog.topic_by_id(found.record.topic).is_none() => {
                Keeper::drop_message(id, desk)
            }
            Ok(Found { record, message, .. }) => {
                let staged = desk.journal.stage();
                let payload_at = staged.len() + ENVELOPE_BYTES;
                staged.extend_from_slice(record.bytes);
                // The new time keeps the copy's segment from expiring at once.
                message::place(
                    &mut staged[payload_at..],
                    Place { store_ms: desk.now.wall_ms, ..message.place() },
                );
            }
            Err(Unread::Damaged(cause)) if self.carry.suspects.contains(&id) => {
                tracing::error!(cause, "a pending message is lost to damage, and goes with its segment");
                self.carry.suspects.retain(|&other| other != id);
                Keeper::drop_message(id, desk);
            }
            Err(Unread::Damaged(_)) => self.carry.suspects.push(id),
            Err(Unread::Failed(cause)) => {
                tracing::error!(cause, "cannot read a pending message, so retention waits");
                self.carry.not_before = desk.now.instant + UNREADABLE_PAUSE;
            }
        }
        self.carry.mark = desk.journal.mark();
    }
}
