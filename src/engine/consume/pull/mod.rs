//! Pulls: [`submit`] sends one to its queue's owner, where it [arrives](Pull::arrive) once and is then
//! [attempted](Pull::attempt) until it has a result.

mod broadcast;
mod filters;
mod find;
mod matcher;

use std::time::{Duration, Instant};

use super::offsets::OffsetContext;
use super::rules::{fence, readable_topic};
use crate::engine::api::{Declined, PullFilter, PullRequest, PullStatus, Pulled};
use crate::engine::mailbox::{Pull, PullProgress, Read, ReadKind, RequestedFilter};
use crate::engine::read::{Attempt, Done, ReadContext, Unready, Wait};
use crate::engine::session::{Pool, ReplyTo};
use crate::engine::submission::Submission;
use crate::metrics::Trace;
use crate::model::{ErrorKind, Phase, QueueOffset, QueueState, Result, names};
use crate::state::ownership::Claim;
use crate::state::queues::Queue;
use crate::state::{ConnectionId, Filter, Topic};
pub(super) use filters::Filters;
pub(super) use matcher::{Matcher, WantedBy};

/// Every client gives up after 30 s.
pub(super) const HOLD_MAX: Duration = Duration::from_secs(25);
/// The hold in a resize or behind a cut, so that the commits which ride on pulls arrive sooner.
pub(super) const HOLD_SHORT: Duration = Duration::from_secs(1);
const MESSAGES_MAX: usize = 1024;
/// The first message goes whatever its size.
pub(super) const BYTES_MAX: usize = 1 << 20;
/// A pull that is still matching one message at this age tells its client to pull again, and the next pull goes on with
/// that work. A pull that may not be held is given only 10 s by its client.
const MATCHING_MAX: Duration = Duration::from_secs(5);

/// A pull that may not be held waits this long for its account's rate, and then tells its client to pull again.
const QUOTA_WAIT: Duration = Duration::from_secs(2);

/// Admits a pull on its session's shard, and sends it to the queue's owner.
pub fn submit(request: PullRequest, cx: &mut Submission) -> Result<(), Declined> {
    let key = cx.find_queue(request.queue)?;
    if request.group != names::TOOLS_GROUP {
        cx.shared.check_serves_clients(cx.catalog)?;
    }
    request.layout.check_topic(request.queue.topic)?;
    let (filter, filter_bytes) = match request.filter {
        PullFilter::Own { kind, expression } => {
            (RequestedFilter::Own(Filter::parse(kind, expression)?), Filter::weight_bytes(kind, expression))
        }
        PullFilter::FromHeartbeat { version } => (RequestedFilter::FromHeartbeat { version }, 0),
    };
    let bytes = size_of::<Read>() + request.group.len() + filter_bytes;
    let reply_to = if request.hold.is_zero() {
        cx.from.admit(Pool::Reads, bytes)?
    } else {
        // Waiting for a hold to end would keep this session's heartbeats and sends waiting too.
        let full = |_| ErrorKind::OverLimit.because("held pulls fill their share of memory: raise --memory");
        cx.from.admit(Pool::Holds, bytes).map_err(full)?
    };
    let caller = cx.from.caller();
    let [bytes_allowed, messages_allowed] = caller.output_batch();
    let pull = Pull {
        key,
        group: request.group.into(),
        commit: request.commit,
        filter,
        caller,
        client: request.client,
        layout: request.layout,
        asked: request.offset,
        next: request.offset,
        messages_max: request.messages_max.min(MESSAGES_MAX).min(messages_allowed),
        bytes_max: request.bytes_max.min(BYTES_MAX).min(bytes_allowed),
        arrived: cx.from.now.instant,
        hold: request.hold.min(HOLD_MAX),
        progress: PullProgress::default(),
    };
    cx.mailbox.start_read(cx.mailbox.owner(key), reply_to, ReadKind::Pull(pull));
    Ok(())
}

impl Pull {
    /// Notes the pull, and commits the offset that it carries. Call it once, when the pull reaches the queue's owner.
    pub fn arrive(&mut self, member: ConnectionId, cx: &mut OffsetContext) {
        let now = cx.now;
        let key = self.key;
        let (tracker, queue) = (&mut *cx.tracker, cx.queues.get(key));
        tracker.resets.handle_pull((key, &self.group), member, self.asked, self.group_offset(queue), now);
        tracker.starts.take_limit(key, member);
        let last = tracker.pulls.last(key, &self.group);
        self.progress.has_jumped = last.is_some_and(|last| last.member == member && last.next != self.asked);
        tracker.pulls.note(key, &self.group, member, self.asked, now);
        tracker.resizes.note_pull(cx.catalog, key, &self.group, member, now);
        let mut commit = self.commit.take();
        if commit.is_none() && self.begins_retiring_queue(cx) {
            commit = Some(self.asked);
        }
        if let Some(offset) = commit {
            // The pull is served all the same. The client's periodic commit hears of any trouble.
            let _ = cx.commit(key, &self.group, offset, member);
        }
    }

    fn group_offset(&self, queue: &Queue) -> QueueOffset {
        queue.offset(&self.group).unwrap_or_default().max(queue.min_offset())
    }

    /// A group that began at the end of a retiring queue may never commit an offset by itself, so there its first pull
    /// says where it began.
    fn begins_retiring_queue(&self, cx: &OffsetContext) -> bool {
        let key = self.key;
        let Some(topic) = cx.catalog.topic_by_id(key.topic) else { return false };
        topic.queue_state(key.queue) == QueueState::Draining
            && cx.queues.get(key).offset(&self.group).is_none()
            && cx.consumers.tentative.group(&self.group).is_some_and(|group| {
                !group.settings.is_broadcast && group.subscriptions.contains_key(&topic.name)
            })
    }

    /// Adds to the pull's latency figures.
    pub fn add_wait(&mut self, wait: Wait, time: Duration) {
        let total = match wait {
            // Waiting for a slice is queueing at the shard, which counts as part of the hop.
            Wait::Slice(_) => return,
            Wait::Disk | Wait::Tier => &mut self.progress.on_disk,
            Wait::Room(..) => &mut self.progress.on_client,
            _ => &mut self.progress.held,
        };
        *total.get_or_insert_default() += time;
    }

    pub fn attempt(&mut self, reply_to: &ReplyTo, cx: &mut ReadContext) -> Attempt<Done> {
        let key = self.key;
        let (now, session) = (cx.now.instant, reply_to.session());
        let topic = readable_topic(key, &self.group, &self.caller, cx)?;
        let profile = cx.consumers.profile(session.id, &self.group);
        let filters = Filters::of(self, profile, topic, cx)?;
        self.follow_member(topic, session.id, profile, cx)?;
        let queue = cx.queues.get(key);
        let is_reset = cx.tracker.resets.must_tell(key, &self.group, session.id);
        if is_reset || !(queue.min_offset()..=queue.max_offset()).contains(&self.next) {
            let next = if is_reset { self.group_offset(queue) } else { self.next };
            self.next = next.clamp(queue.min_offset(), queue.max_offset());
            return Ok(self.finish(self.result(PullStatus::OffsetMoved, queue, Vec::new()), now));
        }

        let (mut end, mut wait) = self.reach(session.id, topic, cx);
        // A repair can give up millions of offsets at once.
        if let Some(gap) = queue.tail().gap_from(self.next).filter(|gap| gap.from <= self.next) {
            self.next = gap.to.min(end).max(self.next);
        }
        if self.next >= end {
            self.progress.is_matching = false;
        } else if let Some(until) = self.caller.output_waits_until(now) {
            let give_up_at = self.arrived + self.hold.max(QUOTA_WAIT);
            if now < give_up_at {
                return Err(Unready::Until(Wait::Quota, until.min(give_up_at)));
            }
            return Ok(self.finish(self.result(PullStatus::NoMatchedMessage, queue, Vec::new()), now));
        } else {
            let found = self.find(session, &filters, end, cx)?;
            let status =
                if found.buffer.is_empty() { PullStatus::NoMatchedMessage } else { PullStatus::Found };
            let pulled = self.result(status, queue, found.buffer);
            if !found.copies.is_empty() {
                found.copies.append(pulled, reply_to, cx.mailbox, now);
                return Ok(Done::NoResponse);
            } else if status == PullStatus::Found {
                return Ok(self.finish(pulled, now));
            } else if found.is_blocked {
                (end, wait) = (self.next, Wait::OtherMember);
                self.hold = self.hold.min(HOLD_SHORT);
            } else if self.progress.is_matching && now < self.arrived + MATCHING_MAX {
                return Err(Unready::Paused);
            }
        }

        let hold_ends = self.arrived + self.hold;
        if self.next == queue.max_offset() && topic.queue_state(key.queue) == QueueState::Draining {
            let has_paused = self.skim(topic, &filters, cx);
            if has_paused && now < hold_ends {
                return Err(Unready::Paused);
            }
        }
        // A filtered tail is committed only after a response, so a pull that meets one on arrival is not held.
        let may_hold = self.next >= end && (self.progress.was_held || self.next == self.asked);
        if may_hold && now < hold_ends {
            self.progress.was_held = true;
            let overlaps = cx.consumers.overlapping.contains(&self.group);
            cx.tracker.resizes.ownership.extend(key, &self.group, session.id, overlaps, hold_ends);
            return Err(Unready::Until(wait, hold_ends));
        }
        let is_idle = self.next == self.asked && !self.progress.is_matching;
        let status = if is_idle { PullStatus::NoNewMessage } else { PullStatus::NoMatchedMessage };
        Ok(self.finish(self.result(status, queue, Vec::new()), now))
    }

    fn result(&self, status: PullStatus, queue: &Queue, buffer: Vec<u8>) -> Pulled {
        Pulled {
            status,
            next: self.next,
            min_offset: queue.min_offset(),
            max_offset: queue.max_offset(),
            buffer,
        }
    }

    /// Adds the latencies to the result. A wait for the client counts as part of sending the response.
    fn finish(&self, pulled: Pulled, now: Instant) -> Done {
        let PullProgress { held, on_disk, on_client, .. } = self.progress;
        let hop = (now - self.arrived).saturating_sub([held, on_disk, on_client].iter().flatten().sum());
        Done::Pulled(pulled, Trace::of_pull(hop, held, on_disk, now - on_client.unwrap_or_default()))
    }

    /// How far the pull may read, and what it waits for when it is there. A resize can lower that and shorten the hold.
    fn reach(&mut self, member: ConnectionId, topic: &Topic, cx: &mut ReadContext) -> (QueueOffset, Wait) {
        let key = self.key;
        let queue = cx.queues.get(key);
        let (mut end, mut wait) = (queue.max_offset(), Wait::Message(key));
        let overlaps = cx.consumers.overlapping.contains(&self.group);
        // Nearly always none of these holds, and the group need not be looked up.
        if (key.topic.is_ordered() || overlaps || !cx.tracker.resizes.ownership.is_idle())
            && let Some(group) = cx.consumers.tentative.group(&self.group)
            && !group.settings.is_broadcast
        {
            if group.settings.takes_locks {
                if let Some(cut) = fence(key, topic, &self.group, cx) {
                    (end, wait) = (cut, Wait::Cut(key.topic));
                }
            } else if group.subscriptions.contains_key(&topic.name) && !self.hold.is_zero() {
                // Only members are assigned queues. Whoever picks its own may mean to read one twice.
                let offset = queue.offset(&self.group);
                let committed = offset.unwrap_or_default();
                match cx.tracker.resizes.ownership.claim(
                    key,
                    &self.group,
                    member,
                    committed,
                    overlaps,
                    cx.now.instant,
                ) {
                    Claim::Serve => {}
                    Claim::CatchUp => self.next = self.next.max(committed),
                    Claim::Wait => {
                        (end, wait) = (QueueOffset::ZERO, Wait::OtherMember);
                        // It may wait for days, so it keeps pace with the group, ready to take over.
                        if overlaps && offset.is_some() {
                            self.next = committed.max(queue.min_offset());
                        }
                    }
                }
            }
        }
        if topic.phase() != Phase::Steady || wait != Wait::Message(key) {
            self.hold = self.hold.min(HOLD_SHORT);
        }
        (end, wait)
    }
}
