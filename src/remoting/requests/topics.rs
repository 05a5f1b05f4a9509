//! Requests that create, change, delete or describe a topic.

use crate::engine::api::{CoordinatorRequest, Request, TopicQuery, TopicUpdate, TopicUpdateKind};
use crate::model::queue::{PERM_INHERIT, PERM_READ, PERM_WRITE};
use crate::model::{ErrorKind, Name, Result, excerpt, names};
use crate::state::Target;
use crate::state::change::TopicLabels;
use crate::state::topic::{QUEUES_MAX, SLOTS_MAX};
use crate::wire::route::MESSAGE_TYPE;
use crate::wire::{Field, Fields};

/// RocketMQ's request, which creates the topic or sets its counts.
pub fn put(fields: &Fields) -> Result<Request<'_>> {
    let name = fields.field("topic").text()?;
    let read_queues = count_or_zero(fields.field("readQueueNums"))?;
    let write_queues = count_or_zero(fields.field("writeQueueNums"))?;
    let perm = fields.field("perm").number_or(PERM_READ | PERM_WRITE)?;
    if perm > PERM_READ | PERM_WRITE | PERM_INHERIT {
        return Err(ErrorKind::Invalid.because("field perm takes 2 (write), 4 (read) or 6 (both)"));
    }
    // Stock tools send a `force` field of their own, which must never give up messages.
    let target = Target { read_queues, write_queues, is_forced: false };
    let order = fields.field("order").flag_or(false)?;
    let labels = TopicLabels { order, message_type: message_type(fields.field("attributes"))? };
    update(name, target, TopicUpdateKind::Put { perm }, Some(labels))
}

pub fn resize(fields: &Fields) -> Result<Request<'_>> {
    let (name, is_forced) = (fields.field("topic").text()?, fields.field("force").flag_or(false)?);
    let target = Target::of(count(fields.field("queues"), "queues", QUEUES_MAX)?);
    update(name, Target { is_forced, ..target }, TopicUpdateKind::Resize, None)
}

pub fn create_ordered(fields: &Fields) -> Result<Request<'_>> {
    let (name, slots) = (fields.field("topic").text()?, count(fields.field("slots"), "slots", SLOTS_MAX)?);
    let target = Target::of(count(fields.field("queues"), "queues", QUEUES_MAX)?);
    update(name, target, TopicUpdateKind::CreateOrdered { slots }, None)
}

pub fn delete(fields: &Fields) -> Result<Request<'_>> {
    Ok(CoordinatorRequest::DeleteTopic(names::check_topic(fields.field("topic").text()?)?.into()).into())
}

pub fn describe(fields: &Fields, query: TopicQuery) -> Result<Request<'_>> {
    Ok(Request::DescribeTopic(fields.field("topic").text()?, query))
}

pub fn rates(fields: &Fields) -> Result<Request<'_>> {
    match (fields.field("statsName").text()?, fields.field("statsKey").text()?) {
        ("TOPIC_PUT_NUMS", topic) => Ok(Request::Rates { topic, group: None }),
        ("GROUP_GET_NUMS", key) => match key.split_once('@') {
            Some((topic, group)) => {
                Ok(Request::Rates { topic, group: Some(names::check_group(group)?.into()) })
            }
            None => Err(ErrorKind::Invalid.because("field statsKey takes TOPIC@GROUP")),
        },
        (other, _) => Err(ErrorKind::Failed.because(format!("the figure {} is not kept", excerpt(other)))),
    }
}

fn update(
    name: &str,
    target: Target,
    kind: TopicUpdateKind,
    labels: Option<TopicLabels>,
) -> Result<Request<'_>> {
    let name = names::check_topic(name)?.into();
    Ok(CoordinatorRequest::UpdateTopic(TopicUpdate { name, target, kind, labels }).into())
}

fn count(field: Field, what: &str, max: u32) -> Result<u32> {
    let count = field.number::<i64>()?;
    if !(1..=max.into()).contains(&count) {
        return Err(ErrorKind::Invalid
            .because(format!("a topic takes 1 to {max} {what}, but {} is {count}", field.name)));
    }
    Ok(count as u32)
}

fn count_or_zero(field: Field) -> Result<u32> {
    if field.number::<i64>()? == 0 { Ok(0) } else { count(field, "queues", QUEUES_MAX) }
}

/// Reads attributes of the form `+key=value,-key`. Any topic takes any kind of message and any queue takes batches, but
/// other attributes would promise what is not done.
fn message_type(attributes: Field) -> Result<Option<Name>> {
    const TYPES: [&str; 6] = ["NORMAL", "FIFO", "DELAY", "TRANSACTION", "MIXED", "UNSPECIFIED"];
    let mut found = None;
    for change in attributes.value.unwrap_or("").split(',').filter(|change| !change.is_empty()) {
        match change.strip_prefix('+').and_then(|added| added.split_once('=')) {
            Some((MESSAGE_TYPE, kind)) if TYPES.contains(&kind) => found = Some(kind.into()),
            Some(("cleanup.policy", "DELETE") | ("reserve.time", "-1")) => {}
            Some(("queue.type", "SimpleCQ" | "BatchCQ")) => {}
            None if change.strip_prefix('-') == Some(MESSAGE_TYPE) => found = Some(Name::default()),
            None if matches!(change, "-cleanup.policy" | "-queue.type" | "-reserve.time") => {}
            _ => {
                return Err(
                    ErrorKind::Invalid.because(format!("the attribute {} is not supported", excerpt(change)))
                );
            }
        }
    }
    Ok(found)
}
