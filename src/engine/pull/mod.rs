//! Pulls (11, 361).

mod broadcast;
mod filters;
mod find;
mod judge;

use std::time::{Duration, Instant};

use filters::{Filters, Requested};
pub use judge::Judgements;

use super::beginnings::Asker;
use super::dispatcher::{Declined, Incoming};
use super::mailbox::Mailbox;
use super::offsets::{Offsets, find_queue, served};
use super::reads::{Done, Read, ReadContext, ReadKind, Unready, Wait};
use super::session::{Pool, ReplyTo};
use super::start::OriginSearch;
use crate::log::QueueKey;
use crate::message::layout::{Layout, Served};
use crate::metrics::latency::Trace;
use crate::model::queue::PERM_READ;
use crate::model::topic_status::{Phase, QueueState};
use crate::model::{ErrorKind, Name, QueueOffset, RequestError};
use crate::security::Caller;
use crate::state::filter::Filter;
use crate::state::members::ConnectionId;
use crate::state::ownership::Claim;
use crate::state::queues::Queue;
use crate::state::start::StartRule;
use crate::state::topic::Topic;
use crate::wire::code::response;
use crate::wire::command::Command;
use crate::wire::pull::{PullOffsets, PullRequest, PullSubscription};

/// Every client gives up after 30 s.
const HOLD_MAX: Duration = Duration::from_secs(25);
/// In a resize or behind a cut, so that the commits which ride on pulls arrive sooner.
const HOLD_SHORT: Duration = Duration::from_secs(1);
const MESSAGES_MAX: usize = 1024;
/// The first message goes whatever its size.
const BYTES_MAX: usize = 1 << 20;
/// A pull that is still judging one message at this age tells its client to pull again, and the next pull goes on with
/// that work. A pull that may not be held is given only 10 s by its client.
const JUDGING_MAX: Duration = Duration::from_secs(5);

pub struct Pull {
    pub group: Name,
    /// Taken when the pull arrives. Applied on a wake-up, it would rewind later commits.
    commit: Option<QueueOffset>,
    filter: Requested,
    caller: Caller,
    asker: Asker,
    /// The name of the broadcast member that pulls, once its beginning is settled.
    member: Option<Name>,
    origin_search: OriginSearch,
    /// The group's last pull of the queue came on this connection too, and ended at another offset.
    has_jumped: bool,
    layout: Layout,
    asked: QueueOffset,
    /// Moves on while the pull is held and only other tags arrive.
    next: QueueOffset,
    messages_max: usize,
    bytes_max: usize,
    arrived: Instant,
    hold: Duration,
    was_held: bool,
    /// Its last attempt paused in the middle of judging the message at `next`.
    is_judging: bool,
    /// How long it has waited for something to serve, for the disk, and for its client to read.
    waited: [Option<Duration>; 3],
}

pub fn accept(incoming: &mut Incoming<'_>) -> Result<(), Declined> {
    let request = PullRequest::decode(&incoming.header.fields)?;
    let key = find_queue(incoming.catalog, request.queue)?;
    let layout = Layout::of(incoming.header);
    layout.check_topic(request.queue.topic)?;
    let (filter, filter_bytes) = match request.subscription {
        PullSubscription::Own { kind, expression } => {
            incoming.admit_filter(expression.len())?;
            (Requested::Own(Filter::parse(kind, expression)?), Filter::weight_bytes(kind, expression))
        }
        PullSubscription::Group { version } => (Requested::FromHeartbeat { version }, 0),
    };
    let bytes = size_of::<Read>() + request.group.len() + filter_bytes;
    let reply_to = if request.hold.is_zero() {
        incoming.reply_to(Pool::Reads, bytes)?
    } else {
        // Waiting for a hold to end would keep this connection's heartbeats and sends waiting too.
        let full = |_| ErrorKind::OverLimit.because("held pulls fill their share of memory: raise --memory");
        incoming.reply_to(Pool::Holds, bytes).map_err(full)?
    };
    let pull = Pull {
        group: request.group.into(),
        commit: request.commit.map(QueueOffset),
        filter,
        caller: incoming.caller(),
        asker: Asker::of(incoming.header, &incoming.connection.session),
        member: None,
        origin_search: OriginSearch::default(),
        has_jumped: false,
        layout,
        asked: QueueOffset(request.offset),
        next: QueueOffset(request.offset),
        messages_max: request.messages_max.min(MESSAGES_MAX),
        bytes_max: request.bytes_max.min(BYTES_MAX),
        arrived: incoming.now.instant,
        hold: request.hold.min(HOLD_MAX),
        was_held: false,
        is_judging: false,
        waited: [None; 3],
    };
    incoming.mailbox.read_on(incoming.mailbox.owner(key), reply_to, ReadKind::Pull(key, pull));
    Ok(())
}

impl Pull {
    /// Call once, when the pull reaches the queue's owner.
    pub fn arrive(&mut self, key: QueueKey, member: ConnectionId, offsets: &mut Offsets<'_>, now: Instant) {
        let (activity, queue) = (&mut *offsets.activity, offsets.queues.get(key));
        activity.resets.handle_pull((key, &self.group), member, self.asked, self.group_offset(queue), now);
        activity.beginnings.take_limit(key, member);
        let last = activity.last_pull(key, &self.group);
        self.has_jumped = last.is_some_and(|last| last.member == member && last.next != self.asked);
        activity.handle_pull(key, &self.group, member, self.asked, now);
        if let Some(offset) = self.commit.take().or_else(|| self.beginning(key, offsets)) {
            // The pull is served all the same; the client's periodic commit hears of any trouble.
            let _ = offsets.commit(key, &self.group, offset, member, now);
        }
    }

    fn group_offset(&self, queue: &Queue) -> QueueOffset {
        queue.offset(&self.group).unwrap_or_default().max(queue.min_offset())
    }

    /// A group that began at the end of a retiring queue may never commit an offset by itself, so there its first pull
    /// says where it began.
    fn beginning(&self, key: QueueKey, offsets: &Offsets<'_>) -> Option<QueueOffset> {
        let topic = offsets
            .catalog
            .topic_by_id(key.topic)
            .filter(|it| it.queue_state(key.queue) == QueueState::Draining)?;
        let group =
            offsets.consumers.catalog.group(&self.group).filter(|group| !group.settings.is_broadcast)?;
        let has_offset = offsets.queues.get(key).offset(&self.group).is_some();
        (group.subscriptions.contains_key(&topic.name) && !has_offset).then_some(self.asked)
    }

    pub fn add_wait(&mut self, wait: Wait, time: Duration) {
        let kind = match wait {
            // Waiting for a slice is queueing at the shard, which counts as part of the hop.
            Wait::Slice(_) => return,
            Wait::Disk => 1,
            Wait::Room(..) => 2,
            _ => 0,
        };
        *self.waited[kind].get_or_insert_default() += time;
    }

    /// Call when it has its answer. A wait for its client counts as part of sending that.
    fn trace(&self, now: Instant) -> Trace {
        let [held, disk, room] = self.waited;
        let hop = (now - self.arrived).saturating_sub(self.waited.iter().flatten().sum());
        Trace::of_pull(hop, held, disk, now - room.unwrap_or_default())
    }

    pub fn attempt(
        &mut self,
        reply_to: &ReplyTo,
        key: QueueKey,
        cx: &mut ReadContext<'_>,
        mailbox: &mut Mailbox,
    ) -> Result<Done, Unready> {
        let (now, connection) = (cx.now.instant, reply_to.session().id);
        let topic = self.readable(key, cx)?;
        let profile = cx.consumers.profile(connection, &self.group);
        let filters = Filters::of(&self.filter, (&self.group, profile), topic, self.arrived, cx)?;
        self.follow_member((key, topic), (connection, profile), cx, mailbox)?;
        let queue = cx.queues.get(key);
        let retained = queue.min_offset()..=queue.max_offset();
        let reset =
            cx.activity.resets.must_tell(key, &self.group, connection).then(|| self.group_offset(queue));
        if let Some(next) = reset.or(Some(self.next).filter(|next| !retained.contains(next))) {
            let next = next.clamp(queue.min_offset(), queue.max_offset());
            return Ok(Done::Traced(
                answer(reply_to, response::PULL_OFFSET_MOVED, next, queue, &[]),
                self.trace(now),
            ));
        }

        let (mut end, mut wait) = self.reach(reply_to, key, topic, cx);
        // A repair can give up millions of offsets at once.
        if let Some(gap) = queue.tail().gap_from(self.next).filter(|gap| gap.from <= self.next) {
            self.next = gap.to.min(end).max(self.next);
        }
        self.is_judging &= self.next < end;
        if self.next < end {
            let found = self.find(reply_to, key, &filters, end, cx)?;
            if !found.copies.is_empty() {
                let moved_on = || answer(reply_to, response::PULL_RETRY_IMMEDIATELY, self.next, queue, &[]);
                found.copies.post(found.answer.unwrap_or_else(moved_on), reply_to, mailbox, now);
                return Ok(Done::Passed);
            } else if let Some(answer) = found.answer {
                return Ok(Done::Traced(answer, self.trace(now)));
            } else if found.is_blocked {
                (end, wait, self.hold) = (self.next, Wait::Turn, self.hold.min(HOLD_SHORT));
            } else if self.is_judging && now < self.arrived + JUDGING_MAX {
                return Err(Unready::Paused);
            }
        }

        if self.next == queue.max_offset() && topic.queue_state(key.queue) == QueueState::Draining {
            let has_paused = self.skim(key, topic, &filters, cx);
            if has_paused && now < self.arrived + self.hold {
                return Err(Unready::Paused);
            }
        }
        // A filtered tail is committed only after an answer, so a pull that meets one on arrival is not held.
        let may_hold = self.next >= end && (self.was_held || self.next == self.asked);
        if may_hold && now < self.arrived + self.hold {
            self.was_held = true;
            let overlaps = cx.consumers.overlapping.contains(&self.group);
            cx.watch.ownership.extend(key, &self.group, connection, overlaps, self.arrived + self.hold);
            return Err(Unready::Until(wait, self.arrived + self.hold));
        }
        let is_idle = self.next == self.asked && !self.is_judging;
        let code = if is_idle { response::PULL_NOT_FOUND } else { response::PULL_RETRY_IMMEDIATELY };
        Ok(Done::Traced(answer(reply_to, code, self.next, queue, &[]), self.trace(now)))
    }

    /// How far the pull may read, and what it waits for when it is there. A resize can lower that and shorten the hold.
    fn reach(
        &mut self,
        reply_to: &ReplyTo,
        key: QueueKey,
        topic: &Topic,
        cx: &mut ReadContext<'_>,
    ) -> (QueueOffset, Wait) {
        let queue = cx.queues.get(key);
        let mut reach = (queue.max_offset(), Wait::Message(key));
        let overlaps = cx.consumers.overlapping.contains(&self.group);
        let may_differ = key.topic.is_ordered() || overlaps || !cx.watch.ownership.is_idle();
        let group = may_differ.then(|| cx.consumers.catalog.group(&self.group)).flatten();
        match group.filter(|group| !group.settings.is_broadcast) {
            Some(group) if group.settings.takes_locks => {
                if let Some(cut) = self.fence(key, topic, cx) {
                    reach = (cut, Wait::Cut(key.topic));
                }
            }
            // Only members are dealt queues. Whoever picks its own may mean to read one twice.
            Some(group) if group.subscriptions.contains_key(&topic.name) && !self.hold.is_zero() => {
                let (member, offset) = (reply_to.session().id, queue.offset(&self.group));
                match cx.watch.ownership.claim(
                    key,
                    &self.group,
                    member,
                    offset.unwrap_or_default(),
                    overlaps,
                    cx.now.instant,
                ) {
                    Claim::Serve => {}
                    Claim::CatchUp => self.next = self.next.max(offset.unwrap_or_default()),
                    Claim::Wait => {
                        reach = (QueueOffset::ZERO, Wait::Turn);
                        // It may wait for days, so it keeps pace with the group, ready to take over.
                        if let Some(offset) = offset.filter(|_| overlaps) {
                            self.next = offset.max(queue.min_offset());
                        }
                    }
                }
            }
            _ => {}
        }
        if topic.phase() != Phase::Steady || reach.1 != Wait::Message(key) {
            self.hold = self.hold.min(HOLD_SHORT);
        }
        reach
    }

    /// The cut of an ordered topic that an orderly group must not read past yet, if there is one.
    fn fence(&self, key: QueueKey, topic: &Topic, cx: &ReadContext<'_>) -> Option<QueueOffset> {
        let (catalog, settings) = (&cx.consumers.catalog, &cx.shared.settings);
        if !key.topic.is_ordered() || is_disabled!(FenceCuts) {
            return None;
        }
        let rule = StartRule::of(catalog, &topic.name, &self.group, settings.young_queue_age);
        // A retired queue counts too, since it returns to the route for a member that has yet to read it.
        let is_subscribed = catalog.subscription(&self.group, &topic.name).is_some();
        let would_return = |offset: Option<QueueOffset>| {
            is_subscribed && rule.is_some_and(|it| it.may_reopen(offset.is_some()))
        };
        cx.queues.fence(key, |id, queue| match queue.offset(&self.group) {
            offset if id >= topic.read_queues && !would_return(offset) => QueueOffset::MAX,
            Some(offset) => offset.max(queue.min_offset()),
            None if rule.is_none_or(|rule| rule.may_want_any(queue.extent())) => queue.min_offset(),
            None => QueueOffset::MAX,
        })
    }

    /// The topic, if this pull may still read it. That can change while the pull is held.
    fn readable<'a>(&self, key: QueueKey, cx: &ReadContext<'a>) -> Result<&'a Topic, RequestError> {
        let (topic, group) = (served(cx.catalog, key)?, &self.group);
        if let Some(accounts) = &cx.shared.settings.accounts {
            self.caller.check_still_reads(&accounts.load(), &topic.name, group)?;
        }
        if topic.perm & PERM_READ == 0 {
            return Err(ErrorKind::Denied.because(format!("topic {} is not readable", topic.name)));
        }
        let rule = match cx.consumers.catalog.group(group) {
            Some(group) if !group.rules.may_consume => "consumeEnable",
            Some(group) if group.settings.is_broadcast && !group.rules.may_broadcast => {
                "consumeBroadcastEnable"
            }
            _ => return Ok(topic),
        };
        Err(ErrorKind::Denied.because(format!("group {group} has {rule} switched off")))
    }
}

fn answer(
    reply_to: &ReplyTo,
    code: i32,
    next: QueueOffset,
    queue: &Queue,
    messages: &[Served<'_>],
) -> Vec<u8> {
    let mut out = Vec::with_capacity(256 + messages.iter().map(Served::bytes_max).sum::<usize>());
    let command = Command::answer(&mut out, code, reply_to.opaque.unwrap_or(0));
    let write_body =
        |out: &mut Vec<u8>| messages.iter().for_each(|it| it.write(reply_to.session().store_host, out));
    PullOffsets { next: next.0, min: queue.min_offset().0, max: queue.max_offset().0 }
        .encode(command)
        .body_with(write_body);
    out
}
