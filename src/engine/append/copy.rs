//! Copies of stored messages for a group's retry topic or dead-letter topic.

use std::net::SocketAddr;

use super::encoder::encode;
use super::fit::{Fitted, fit};
use crate::engine::mailbox::{Append, Delivery};
use crate::engine::shared::Shared;
use crate::log::TopicId;
use crate::message::properties::{self, DELAY, ORIGIN_ID, RETRY_TOPIC};
use crate::message::{Draft, Message, Schedule, SendRequest, push_offset_id};
use crate::model::names;
use crate::state::{Catalog, Topic};

/// Where a copy of a stored message goes, and how it differs from the message.
#[derive(Clone, Copy)]
pub struct CopyPlan<'a> {
    /// A group's retry topic or dead-letter topic.
    pub topic: (TopicId, &'a Topic),
    pub reconsume_times: i32,
    /// The delay level and its schedule. `None` delivers the copy at once.
    pub delay: Option<(i64, Schedule)>,
}

/// Makes the append of a retry or a dead letter, and its record. Any stored message can be copied. `store_host` is the
/// address in the message's offset id.
pub fn make_copy(
    message: &Message,
    plan: CopyPlan,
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
    let delivery = Delivery::of(delay.map(|(_, schedule)| schedule));
    let mut record = Vec::new();
    encode(&Draft { topic: name, properties: &properties, ..copy }, (id, delivery), &mut record);
    (Append::own(delivery, (id, topic), queue), record)
}

/// Adds where the message was first stored, by which clients restore its topic.
fn copy_properties(message: &Message, store_host: SocketAddr) -> Vec<u8> {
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

/// The topic that a send must go to instead, if it is a client's own copy for a retry that is out of attempts.
///
/// Orderly consumers retry by themselves and send a copy only at the end, and 4.x ones do not count the last attempt.
#[inline]
pub fn dead_letter_topic(request: &SendRequest, catalog: &Catalog) -> Option<String> {
    let group = request.topic.strip_prefix(names::RETRY_PREFIX)?;
    let retries_max =
        request.retries_max.filter(|&max| max >= 0).unwrap_or_else(|| catalog.retries_max(group));
    let holds_a_lock = || {
        catalog.group(group).is_some_and(|group| group.settings.takes_locks)
            && catalog.locks().keys().any(|(_, holder)| **holder == *group)
    };
    if request.reconsume_times > retries_max || holds_a_lock() {
        return Some(names::dead_letter_topic(group));
    }
    None
}
