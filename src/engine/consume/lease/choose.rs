//! Chooses from the index which messages of one queue a receive looks at: those whose lease has ended, and then new ones.

use rustc_hash::FxHashSet;

use crate::engine::consume::pull::{BYTES_MAX, Filters};
use crate::engine::read::{Attempt, ReadContext, Unready};
use crate::engine::session::{Pool, Session};
use crate::log::{Entry, QueueKey};
use crate::log::{Medium, Miss};
use crate::model::{Name, QueueOffset, names};
use crate::state::change::Lease;
use crate::state::leases::{Outcomes, RECORD_LEASES_MAX};
use crate::state::{Catalog, Filter};

/// The most old messages that one attempt looks at, and the most new ones.
const CANDIDATES_MAX: usize = RECORD_LEASES_MAX / 2;
/// How many index entries one attempt looks at for a tag.
const SCAN_MAX: u64 = 4096;
/// The effort of testing one index entry against one filter, or of looking at one open lease.
const ENTRY_STEPS: usize = 64;
/// Every receive goes past the messages that wait for their turn or for another member, so this keeps them few.
const WAITING_WINDOW_MAX: usize = 4096;
/// The last twentieth of a shard's leases is kept for windows below this size, so that one group cannot stop the others.
const SMALL_WINDOW_MAX: usize = 256;

/// What a receive wants of one queue.
pub struct Wish<'a> {
    pub key: QueueKey,
    pub group: &'a Name,
    pub filters: &'a Filters<'a>,
    pub is_orderly: bool,
    pub messages_max: usize,
    /// The new messages that the group may be handed.
    pub next: QueueOffset,
    pub end: QueueOffset,
}

/// A message that may be handed out.
pub struct Candidate {
    pub offset: QueueOffset,
    pub entry: Entry,
    /// `None` for a new message.
    pub lease: Option<Lease>,
}

/// The result of [`Wish::choose`].
#[derive(Default)]
pub struct Choice {
    /// All are in memory. Old messages come before new ones.
    pub candidates: Vec<Candidate>,
    /// The window's `next`, once every candidate has been dealt with.
    pub next: QueueOffset,
    /// The leases whose messages have expired, are lost or are no longer wanted by anyone.
    pub void: Outcomes,
    /// For an orderly group, the message groups that have a lease running, or wait for another member.
    pub busy: FxHashSet<u32>,
    /// How many new messages may be left waiting, so that the receive can go past them.
    pub waiting_room: usize,
}

impl Wish<'_> {
    pub fn choose(&self, session: &Session, cx: &mut ReadContext) -> Attempt<Choice> {
        let mut choice = Choice { next: self.next, waiting_room: self.waiting_room(cx), ..Choice::default() };
        let may_pass_over = self.is_orderly || self.filters.reads_all() || self.filters.is_mixed();
        let limit = if may_pass_over { CANDIDATES_MAX } else { self.messages_max };
        let old = self.expired_leases(limit, &mut choice.busy, cx);
        // An orderly group takes no new message while an older one may not have been looked at.
        let mut new_max = if old.len() == limit && self.is_orderly { 0 } else { limit.min(self.room(cx)) };
        if old.is_empty() && (new_max == 0 || self.next >= self.end) {
            return Ok(choice);
        } else if !session.has_room(Pool::Output, false) {
            return Err(Unready::no_room(session, Pool::Output));
        }

        let min_offset = cx.queues.get(self.key).min_offset();
        for (offset, lease) in old {
            let entry = match (offset >= min_offset).then(|| cx.entry(self.key, offset)).transpose() {
                // In a small cache, waiting for all of them could push out the first.
                Err(Miss::Pending(Medium::Tier)) if !choice.candidates.is_empty() => {
                    new_max = 0;
                    break;
                }
                entry => entry?,
            };
            match entry.filter(|entry| self.filters.may_match(entry)) {
                Some(entry) => choice.candidates.push(Candidate { offset, entry, lease: Some(lease) }),
                None => choice.void.push((offset, None)),
            }
        }
        if new_max > 0 && self.next < self.end {
            self.add_new(new_max, &mut choice, cx)?;
        }

        cx.entries.clear();
        let mut bytes = 0;
        for Candidate { entry, .. } in &choice.candidates {
            bytes += entry.len as usize;
            if bytes > BYTES_MAX && !cx.entries.is_empty() {
                break;
            }
            cx.entries.push(*entry);
        }
        let ready = cx.reader.load(cx.entries)?;
        if let Some(first_left) = choice.candidates.get(ready) {
            choice.next = self.next_before(first_left);
        }
        choice.candidates.truncate(ready);
        Ok(choice)
    }

    pub fn reads_own_dead_letters(&self, catalog: &Catalog) -> bool {
        catalog.topic(&names::dead_letter_topic(self.group)).is_some_and(|(id, _)| id == self.key.topic)
    }

    /// The window's `next`, if this is the first candidate that has not been dealt with.
    pub fn next_before(&self, candidate: &Candidate) -> QueueOffset {
        if candidate.lease.is_some() { self.next } else { candidate.offset }
    }

    /// The first leases that have ended, except those that are kept for another member. For an orderly group, none
    /// that follows a running or a kept one of its message group.
    fn expired_leases(
        &self,
        limit: usize,
        busy: &mut FxHashSet<u32>,
        cx: &mut ReadContext,
    ) -> Vec<(QueueOffset, Lease)> {
        let Some(window) = cx.leases.window(self.key, self.group) else { return Vec::new() };
        let others: Vec<u32> = self.filters.all().skip(1).map(Filter::id).collect();
        let is_kept = |lease: &Lease| others.contains(&lease.holder);
        if !self.is_orderly {
            let expired = window.expired(cx.now.wall_ms).inspect(|_| cx.effort.add(ENTRY_STEPS));
            return expired.filter(|(_, lease)| !is_kept(lease)).take(limit).collect();
        }
        cx.effort.add(window.count() * ENTRY_STEPS);
        let mut expired = Vec::new();
        for (offset, lease) in window.iter() {
            if lease.is_running(cx.now.wall_ms) || is_kept(&lease) {
                busy.insert(lease.message_group);
            } else if expired.len() < limit && !busy.contains(&lease.message_group) {
                expired.push((offset, lease));
            }
        }
        expired
    }

    /// Waiting messages may fill only half of a shard's leases, since their group may never come back for them.
    fn waiting_room(&self, cx: &ReadContext) -> usize {
        let open = cx.leases.window(self.key, self.group).map_or(0, |window| window.count());
        let room = (cx.shared.budget.leases_max / 2).saturating_sub(cx.leases.weight());
        room.min(WAITING_WINDOW_MAX.saturating_sub(open))
    }

    /// How many more leases the group may open here.
    fn room(&self, cx: &ReadContext) -> usize {
        let open = cx.leases.window(self.key, self.group).map_or(0, |window| window.count());
        let limit = cx.shared.budget.leases_max;
        let limit = if open < SMALL_WINDOW_MAX { limit } else { limit - limit / 20 };
        let room = limit.saturating_sub(cx.leases.weight());
        if self.is_orderly { room.min(WAITING_WINDOW_MAX.saturating_sub(open)) } else { room }
    }

    /// Adds up to `count` new messages that may match.
    fn add_new(&self, count: usize, choice: &mut Choice, cx: &mut ReadContext) -> Attempt<()> {
        let scan = if self.filters.own == Filter::All { count as u64 } else { SCAN_MAX };
        let offsets = self.next..self.end.min(self.next + scan);
        cx.reader.locate(self.key, cx.queues.get(self.key).tail(), offsets, cx.entries)?;
        cx.effort.add(cx.entries.len() * self.filters.all().count() * ENTRY_STEPS);
        let total = choice.candidates.len() + count;
        for (offset, &entry) in self.next.onwards().zip(&*cx.entries) {
            if self.filters.may_match(&entry) {
                if choice.candidates.len() == total {
                    break;
                }
                choice.candidates.push(Candidate { offset, entry, lease: None });
            }
            choice.next = offset + 1;
        }
        Ok(())
    }
}
