//! Retries and dead letters: a send-back (36), and the check of a send to a retry topic.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::Shared;
use super::batch::{Append, AppendBatch, Delivery};
use super::coordinator::Request;
use super::dispatcher::{Declined, Incoming};
use super::fetch::no_message;
use super::fit::{Fitted, fit};
use super::mailbox::Mailbox;
use super::reads::{Done, Read, ReadContext, ReadKind, Unready, Wait};
use super::session::{Pool, ReplyTo};
use crate::log::{Position, TopicId, record};
use crate::message::properties::{self, DELAY, ORIGIN_ID, RETRY_TOPIC};
use crate::message::schedule::Schedule;
use crate::message::send::SendRequest;
use crate::message::{Draft, Message, push_offset_id};
use crate::model::{ErrorKind, Name, names};
use crate::security::{Caller, Right};
use crate::state::Catalog;
use crate::state::topic::Topic;
use crate::wire::code::request::SEND_BACK;
use crate::wire::header::{Header, Language};

/// The level of a first retry, 10 s by default. Each further one takes the next.
const FIRST_LEVEL: i64 = 3;
/// Within a client's own 5 s.
const TOPIC_WAIT: Duration = Duration::from_secs(3);

/// The dead-letter topic, if this is a retry that is out of attempts.
///
/// Orderly consumers retry by themselves and come here only at the end, and 4.x ones do not count the last attempt.
pub fn divert(request: &SendRequest<'_>, catalog: &Catalog) -> Option<String> {
    let group = request.topic.strip_prefix(names::RETRY_PREFIX)?;
    let holds_a_lock = || {
        catalog.group(group).is_some_and(|group| group.settings.takes_locks)
            && catalog.locks().keys().any(|(_, holder)| **holder == *group)
    };
    (request.reconsume_times > retries_max(request.retries_max, group, catalog) || holds_a_lock())
        .then(|| names::dead_letter_topic(group))
}

fn retries_max(asked: Option<i32>, group: &str, catalog: &Catalog) -> i32 {
    asked.filter(|&max| max >= 0).unwrap_or_else(|| catalog.retries_max(group))
}

pub struct SendBack {
    position: Position,
    caller: Caller,
    group: Name,
    /// 0 leaves it to us, and less asks for a dead letter.
    level: i64,
    retries_max: i32,
    opaque: Option<i32>,
    hides_failure: bool,
    /// Set once the coordinator has been asked for the copy's topic.
    topic_wait_ends: Option<Instant>,
}

/// Go takes any answer to a send-back for success, and would drop the message. A timeout makes it keep it.
pub fn hides_failure(header: &Header) -> bool {
    header.code == SEND_BACK && header.language == Language::GO
}

pub fn accept(incoming: &mut Incoming<'_>) -> Result<(), Declined> {
    let hides_failure = hides_failure(incoming.header);
    let field = |name| incoming.header.fields.field(name);
    let decode = || {
        let group = names::check_group(field("group").text()?)?;
        let mut level = field("delayLevel").number_or(0)?;
        // Our own client also names the pause that it wants, because it does not know this broker's levels.
        if level > 0 && field("delayMs").value.is_some() {
            level = incoming.shared.settings.delay_levels.covering(field("delayMs").number()?);
        }
        Ok(SendBack {
            position: Position(field("offset").number()?),
            caller: incoming.caller(),
            group: group.into(),
            level,
            retries_max: retries_max(
                Some(field("maxReconsumeTimes").number_or(-1)?),
                group,
                incoming.catalog,
            ),
            opaque: incoming.header.answer_to(),
            hides_failure,
            topic_wait_ends: None,
        })
    };
    let send_back = match decode() {
        Err(_) if hides_failure => return Ok(()),
        decoded => decoded.map_err(Declined::Refused)?,
    };
    let mut reply_to = incoming.reply_to(Pool::Reads, size_of::<Read>())?;
    reply_to.opaque.take_if(|_| hides_failure);
    incoming.mailbox.read_on(incoming.mailbox.shard, reply_to, ReadKind::SendBack(send_back));
    Ok(())
}

impl SendBack {
    pub fn attempt(
        &mut self,
        reply_to: &ReplyTo,
        cx: &mut ReadContext<'_>,
        mailbox: &mut Mailbox,
    ) -> Result<Done, Unready> {
        if !reply_to.session().has_room(Pool::Sends, false) {
            return Err(Unready::Stuck(Wait::Room(reply_to.session().id, Pool::Sends)));
        }
        let (now, record) = (cx.now, cx.reader.record(self.position)?);
        let message = record
            .filter(|it| it.is_queued() && cx.catalog.topic_by_id(it.topic).is_some())
            .and_then(|it| it.message())
            .ok_or_else(|| no_message(self.position))?;
        self.caller.check_message(Right::Consume, message.topic)?;
        let attempts = message.draft().reconsume_times;
        let level = (attempts < self.retries_max && self.level >= 0)
            .then(|| if self.level == 0 { FIRST_LEVEL + i64::from(attempts) } else { self.level });
        let name =
            level.map_or_else(|| names::dead_letter_topic(&self.group), |_| names::retry_topic(&self.group));
        let Some((id, topic)) = cx.catalog.topic(&name) else {
            let until = *self.topic_wait_ends.get_or_insert_with(|| {
                mailbox.tell_coordinator(Request::CreateOwnTopic(name.as_str().into()));
                now.instant + TOPIC_WAIT
            });
            let late = ErrorKind::Failed.because(format!("topic {name} could not be created"));
            return Err(if now.instant < until { Unready::Until(Wait::Catalog, until) } else { late.into() });
        };

        let delay =
            level.map(|level| (level, Schedule::level(&cx.shared.settings.delay_levels, level, now.wall_ms)));
        if let Some((_, schedule)) = delay {
            cx.shared.check_pending_room(schedule, &name)?;
        }
        let plan = CopyPlan { topic: (id, topic), reconsume_times: attempts.saturating_add(1), delay };
        let (send, records) = make_copy(&message, plan, reply_to.session().store_host, cx.shared);
        let send = Append { opaque: self.opaque, hides_failure: self.hides_failure, ..send };
        AppendBatch::post_alone(send, records, reply_to.session(), mailbox, now.instant);
        Ok(Done::Passed)
    }
}

/// Where a copy of a stored message goes, and how it differs from the message.
#[derive(Clone, Copy)]
pub struct CopyPlan<'a> {
    /// A group's retry topic or dead-letter topic.
    pub topic: (TopicId, &'a Topic),
    pub reconsume_times: i32,
    /// The delay level and its schedule. `None` delivers the copy at once.
    pub delay: Option<(i64, Schedule)>,
}

/// The send of a retry or a dead letter, and its record, for [`AppendBatch::post_alone`]. Any stored message can be
/// copied. `store_host` is the address in the message's offset id.
pub fn make_copy(
    message: &Message<'_>,
    plan: CopyPlan<'_>,
    store_host: SocketAddr,
    shared: &Shared,
) -> (Append, Vec<u8>) {
    let CopyPlan { topic: (id, topic), reconsume_times, delay } = plan;
    let queue = message.place().queue_offset.0 as u32 % topic.active_queues;
    let mut properties = copy_properties(message, store_host);
    if let Some((level, schedule)) = delay {
        properties::push_number(&mut properties, DELAY, level);
        properties = schedule.stamp(&properties, &topic.name, queue);
    }
    let copy = Draft { topic: &topic.name, reconsume_times, properties: &properties, ..message.draft() };
    let Fitted { topic: name, properties } = fit(&copy, shared.record_bytes_max());
    let copy = Draft { topic: name, properties: &properties, ..copy };

    let (delivery, mut records) = (Delivery::of(delay.map(|(_, schedule)| schedule)), Vec::new());
    let (kind, trailer) = delivery.kind_and_trailer();
    record::build_message(&mut records, kind, id, &copy, trailer);
    (Append::own(delivery, (id, topic), queue), records)
}

/// With where the message first was, by which clients restore its topic.
fn copy_properties(message: &Message<'_>, store_host: SocketAddr) -> Vec<u8> {
    let mut copy = properties::without(message.properties, &[DELAY]);
    if message.property(RETRY_TOPIC).is_none() {
        properties::push(&mut copy, RETRY_TOPIC, message.topic);
    }
    if message.property(ORIGIN_ID).is_none() {
        let mut id = Vec::new();
        push_offset_id(&mut id, store_host, message.place().physical_offset);
        properties::push(&mut copy, ORIGIN_ID, &id);
    }
    copy
}
