//! Answers a request for a group's offset (14) on a queue where it has none, by the rules of [`crate::state::start`].

use std::ops::Range;
use std::time::{Duration, Instant};

use super::beginnings::Limit;
use super::coordinator::Request;
use super::mailbox::Mailbox;
use super::offsets::served;
use super::reads::{Done, ReadContext, Unready, Wait};
use super::session::ReplyTo;
use crate::log::QueueKey;
use crate::log::read::Miss;
use crate::model::{ErrorKind, Name, QueueOffset, RequestError, names};
use crate::state::change::{Origin, Start};
use crate::state::start::StartRule;
use crate::wire::code::response;
use crate::wire::command::Command;

/// How long a request waits for the topic's other brokers to say whether they know the reader. A client that gives up
/// sooner asks again, whereas old clients take any error to mean that they should begin at the end.
pub const NEIGHBOURS_WAIT: Duration = Duration::from_secs(25);
/// How long it waits for the coordinator to give a new reader its origin.
const COORDINATOR_WAIT: Duration = Duration::from_secs(3);

pub struct StartQuery {
    key: QueueKey,
    group: Name,
    arrived: Instant,
    /// Whether this request may make the group known on the topic.
    may_join: bool,
    has_told_coordinator: bool,
    search: OriginSearch,
}

/// A binary search for the first message after an origin, which is kept across waits for the disk.
pub struct OriginSearch {
    candidates: Range<QueueOffset>,
    has_tried_last: bool,
}

pub fn no_offset(group: &str) -> RequestError {
    ErrorKind::NotFound.because(format!("group {group} has no offset here"))
}

impl StartQuery {
    pub fn new(key: QueueKey, group: Name, may_join: bool, now: Instant) -> StartQuery {
        StartQuery {
            key,
            group,
            arrived: now,
            may_join,
            has_told_coordinator: false,
            search: OriginSearch::default(),
        }
    }

    pub fn attempt(
        &mut self,
        reply_to: &ReplyTo,
        cx: &mut ReadContext<'_>,
        mailbox: &mut Mailbox,
    ) -> Result<Done, Unready> {
        let topic = &served(cx.catalog, self.key)?.name;
        let offset = match cx.queues.get(self.key).offset(&self.group) {
            Some(offset) => offset,
            None => {
                let rule = self.rule(topic, cx, mailbox)?;
                self.first_offset(rule, topic, reply_to, cx)?.ok_or_else(|| no_offset(&self.group))?
            }
        };
        let mut out = Vec::new();
        Command::answer(&mut out, response::SUCCESS, reply_to.opaque.unwrap_or(0))
            .number("offset", offset.0)
            .finish();
        Ok(Done::Answer(out))
    }

    /// A group that sends no heartbeat, or whose heartbeat is late, becomes known by this request.
    fn rule(
        &mut self,
        topic: &Name,
        cx: &ReadContext<'_>,
        mailbox: &mut Mailbox,
    ) -> Result<StartRule, Unready> {
        let (catalog, settings, now) = (&cx.consumers.catalog, &cx.shared.settings, cx.now);
        let rule_from =
            |origin| StartRule::with_origin(catalog, &self.group, origin, settings.young_queue_age);
        if cx.consumers.is_provisional(topic, &self.group) {
            let until = self.arrived + NEIGHBOURS_WAIT;
            return if now.instant < until {
                Err(Unready::Until(Wait::Catalog, until))
            } else {
                Ok(rule_from(Origin::UNKNOWN))
            };
        }
        let uses_origins = !is_disabled!(StartAtOrigin);
        let known = StartRule::of(catalog, topic, &self.group, settings.young_queue_age);
        if let Some(rule) = known.filter(|_| uses_origins) {
            return Ok(rule);
        }
        let has_room = cx.catalog.weight_bytes() < cx.shared.budget.catalog_bytes;
        if uses_origins && has_room && self.may_join && *self.group != *names::TOOLS_GROUP {
            if !std::mem::replace(&mut self.has_told_coordinator, true) {
                mailbox
                    .tell_coordinator(Request::NewReader { topic: topic.clone(), group: self.group.clone() });
            }
            if now.instant < self.arrived + COORDINATOR_WAIT {
                return Err(Unready::Until(Wait::Catalog, self.arrived + COORDINATOR_WAIT));
            }
        }
        let position = cx.shared.log.committed.get();
        Ok(rule_from(Origin { position, time_ms: now.wall_ms, chooses_start: true, ..Origin::UNKNOWN }))
    }

    /// `None` leaves it to the client, which then asks for the queue's end, searches by time or begins at 0.
    fn first_offset(
        &mut self,
        rule: StartRule,
        topic: &str,
        reply_to: &ReplyTo,
        cx: &mut ReadContext<'_>,
    ) -> Result<Option<QueueOffset>, Unready> {
        let (queue, connection) = (cx.queues.get(self.key).extent(), reply_to.session().id);
        // This is the first message since the group's origin. The group may begin earlier, but never later.
        let owed = match rule.start {
            Start::First => queue.min_offset,
            Start::Last | Start::Timestamp => self.search.find(self.key, rule.origin, cx)?,
        };
        if owed == queue.min_offset {
            return Ok(Some(queue.min_offset));
        }
        // This is where it begins if it asks for the last offset.
        let at_end = if rule.finds_young(queue) { queue.min_offset } else { owed };

        // A lite pull consumer always announces the last offset, whatever its application has asked for.
        let profile = cx.consumers.profile(connection, &self.group);
        let is_subscribed = cx.consumers.catalog.subscription(&self.group, topic).is_some();
        let is_lite = is_subscribed && profile.map_or(rule.origin.chooses_start, |it| it.is_active);
        let wants_last = rule.start == Start::Last && !is_lite;
        let is_push_member = profile.is_some_and(|it| !it.is_active);
        if wants_last && (at_end == queue.min_offset || (is_push_member && at_end < queue.max_offset)) {
            return Ok(Some(at_end));
        }
        if !is_subscribed && at_end == queue.max_offset {
            // It may be a tool, which must be told the true end.
            return Ok(None);
        }
        // The client may want more than it is owed. Its next question is answered so that it cannot get less.
        let limit = Limit { at_end, by_time: owed };
        let is_limited = cx.activity.beginnings.set_limit(self.key, connection, limit, cx.now.instant);
        Ok(Some(at_end).filter(|_| !is_limited && at_end < queue.max_offset))
    }
}

impl Default for OriginSearch {
    fn default() -> OriginSearch {
        OriginSearch { candidates: QueueOffset::ZERO..QueueOffset::MAX, has_tried_last: false }
    }
}

impl OriginSearch {
    /// If the index cannot be read, it gives an offset that is too early rather than an error.
    pub fn find(
        &mut self,
        key: QueueKey,
        origin: Origin,
        cx: &mut ReadContext<'_>,
    ) -> Result<QueueOffset, Unready> {
        let (queue, candidates) = (cx.queues.get(key), &mut self.candidates);
        *candidates = candidates.start.max(queue.min_offset())..candidates.end.min(queue.max_offset());
        while !candidates.is_empty() && origin.position > cx.shared.log.start.get() {
            // Mostly the reader is new, and the last message settles it.
            let probe = if self.has_tried_last {
                candidates.start.midpoint(candidates.end)
            } else {
                candidates.end - 1
            };
            match cx.reader.locate(key, queue.tail(), probe..probe + 1, cx.entries) {
                Ok(_) if origin.precedes(&cx.entries[0]) => candidates.end = probe,
                Ok(_) => candidates.start = probe + 1,
                Err(Miss::Pending) => return Err(Miss::Pending.into()),
                Err(Miss::Failed(_)) => break,
            }
            self.has_tried_last = true;
        }
        Ok(candidates.start)
    }
}
