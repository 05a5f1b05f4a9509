//! Tells a group where to begin on a queue where it has no offset, by the rules of [`crate::state::start`].

use std::time::Duration;

use super::offsets::no_offset;
use crate::engine::api::Response;
use crate::engine::mailbox::{CoordinatorMessage, OriginSearch, StartQuery};
use crate::engine::read::{Attempt, Done, ReadContext, Unready, Wait};
use crate::engine::shared::live_topic;
use crate::engine::tracker::StartLimit;
use crate::log::{Miss, QueueKey};
use crate::model::{Name, QueueOffset, names};
use crate::state::change::{Origin, Start};
use crate::state::{ConnectionId, StartRule};

/// How long a request waits for the topic's other brokers to say whether they know the reader. A client that gives up
/// sooner asks again, whereas old clients take any error to mean that they should begin at the end.
pub const NEIGHBOURS_WAIT: Duration = Duration::from_secs(25);
/// How long a request waits for the coordinator to give a new reader its origin.
const COORDINATOR_WAIT: Duration = Duration::from_secs(3);

impl StartQuery {
    pub fn attempt(&mut self, connection: ConnectionId, cx: &mut ReadContext) -> Attempt<Done> {
        let topic = &live_topic(cx.catalog, self.key)?.name;
        let mut offset = cx.queues.get(self.key).offset(&self.group);
        if offset.is_none() {
            let rule = self.rule(topic, cx)?;
            offset = self.first_offset(rule, topic, connection, cx)?;
        }
        Ok(Done::Respond(Response::Offset(offset.ok_or_else(|| no_offset(&self.group))?)))
    }

    /// For a client that leaves the choice to the broker, and wants no more than it is owed.
    pub(super) fn owed_offset(&mut self, topic: &Name, cx: &mut ReadContext) -> Attempt<QueueOffset> {
        let (rule, queue) = (self.rule(topic, cx)?, cx.queues.get(self.key).extent());
        if rule.start == Start::First || rule.finds_young(queue) {
            return Ok(queue.min_offset);
        }
        self.search.find(self.key, rule.origin, cx)
    }

    /// The group's rule on the topic. A group that sends no heartbeat, or a late one, becomes known by this request.
    fn rule(&mut self, topic: &Name, cx: &mut ReadContext) -> Attempt<StartRule> {
        let (catalog, young_age, now) = (&cx.consumers.tentative, cx.shared.settings.young_queue_age, cx.now);
        let rule_from = |origin| StartRule::with_origin(catalog, &self.group, origin, young_age);
        if cx.consumers.is_provisional(topic, &self.group) {
            let until = self.arrived + NEIGHBOURS_WAIT;
            if now.instant < until {
                return Err(Unready::Until(Wait::Catalog, until));
            }
            return Ok(rule_from(Origin::UNKNOWN));
        }
        if !is_disabled!(StartAtOrigin) {
            if let Some(rule) = StartRule::of(catalog, topic, &self.group, young_age) {
                return Ok(rule);
            }
            let has_room = cx.catalog.weight_bytes() < cx.shared.budget.catalog_bytes;
            if has_room && self.may_join && *self.group != *names::TOOLS_GROUP {
                if !self.has_told_coordinator {
                    self.has_told_coordinator = true;
                    let message =
                        CoordinatorMessage::NewReader { topic: topic.clone(), group: self.group.clone() };
                    cx.mailbox.tell_coordinator(message);
                }
                if now.instant < self.arrived + COORDINATOR_WAIT {
                    return Err(Unready::Until(Wait::Catalog, self.arrived + COORDINATOR_WAIT));
                }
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
        connection: ConnectionId,
        cx: &mut ReadContext,
    ) -> Attempt<Option<QueueOffset>> {
        let queue = cx.queues.get(self.key).extent();
        // This is the first message since the group's origin. The group may begin earlier, but never later.
        let owed = match rule.start {
            Start::First => queue.min_offset,
            Start::Last | Start::Timestamp => self.search.find(self.key, rule.origin, cx)?,
        };
        if owed == queue.min_offset {
            return Ok(Some(owed));
        }
        // This is where it begins if it asks for the last offset.
        let at_end = if rule.finds_young(queue) { queue.min_offset } else { owed };

        // A lite pull consumer always announces the last offset, whatever its application has asked for.
        let profile = cx.consumers.profile(connection, &self.group);
        let is_subscribed = cx.consumers.tentative.subscription(&self.group, topic).is_some();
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
        let limit = StartLimit { at_end, by_time: owed };
        let is_limited = cx.tracker.starts.set_limit(self.key, connection, limit, cx.now.instant);
        Ok(if is_limited || at_end >= queue.max_offset { None } else { Some(at_end) })
    }
}

impl OriginSearch {
    /// The offset of the first message after the origin. If the index cannot be read, it gives an offset that is too
    /// early rather than an error.
    pub fn find(&mut self, key: QueueKey, origin: Origin, cx: &mut ReadContext) -> Attempt<QueueOffset> {
        let (queue, candidates) = (cx.queues.get(key), &mut self.candidates);
        *candidates = candidates.start.max(queue.min_offset())..candidates.end.min(queue.max_offset());
        while !candidates.is_empty() && origin.position > cx.shared.log.retained_from() {
            // Mostly the reader is new, and the last message settles it.
            let probe = if self.has_tried_last {
                candidates.start.midpoint(candidates.end)
            } else {
                candidates.end - 1
            };
            match cx.entry(key, probe) {
                Ok(entry) if origin.precedes(&entry) => candidates.end = probe,
                Ok(_) => candidates.start = probe + 1,
                Err(pending @ Miss::Pending(_)) => return Err(pending.into()),
                Err(Miss::Failed(_)) => break,
            }
            self.has_tried_last = true;
        }
        Ok(candidates.start)
    }
}
