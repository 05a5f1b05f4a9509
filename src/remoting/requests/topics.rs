//! Requests that create, change, delete or describe a topic.

use std::time::Duration;

use crate::engine::api::{CoordinatorRequest, Request, TopicQuery, TopicUpdate, TopicUpdateKind};
use crate::metrics::Measure;
use crate::model::broker::RETENTION_MIN;
use crate::model::queue::{PERM_INHERIT, PERM_READ, PERM_WRITE};
use crate::model::{ErrorKind, Name, Result, excerpt, names};
use crate::state::Target;
use crate::state::change::TopicLabels;
use crate::state::topic::{QUEUES_MAX, SLOTS_MAX};
use crate::wire::admin::{TopicSettings, TopicSettingsList};
use crate::wire::route::{HOUR_MS, MESSAGE_TYPE, RESERVE_HOURS, is_supported_attribute};
use crate::wire::{Fields, Header, json_body, request};

/// Decodes any request that creates or changes topics.
pub fn updates(header: &Header, body: &[u8]) -> Result<Vec<TopicUpdate>> {
    if header.code == request::UPDATE_TOPICS {
        return json_body::<TopicSettingsList>("list of topics", body)?
            .topic_config_list
            .iter()
            .map(put)
            .collect();
    }
    let fields = &header.fields;
    let counted = |field, what, max| count(field, fields.field(field).number()?, what, max);
    let name = fields.field("topic").text()?;
    let one = match header.code {
        request::RESIZE_TOPIC => {
            let is_forced = fields.field("force").flag_or(false)?;
            update(
                name,
                Target { is_forced, ..Target::of(counted("queues", "queues", QUEUES_MAX)?) },
                TopicUpdateKind::Resize,
                None,
            )
        }
        request::CREATE_ORDERED_TOPIC => {
            let kind = TopicUpdateKind::CreateOrdered { slots: counted("slots", "slots", SLOTS_MAX)? };
            update(name, Target::of(counted("queues", "queues", QUEUES_MAX)?), kind, None)
        }
        request::EDIT_TOPIC => {
            let (perm, retention) = (fields.field("perm"), fields.field("retentionMs"));
            let perm = perm.value.map(|_| check_perm(perm.number()?)).transpose()?;
            let retention =
                retention.value.map(|text| own_retention("field retentionMs", text, 1)).transpose()?;
            Ok(TopicUpdate {
                retention,
                ..update(name, Target::of(0), TopicUpdateKind::Edit { perm }, None)?
            })
        }
        _ => put(&settings_in(fields)?),
    };
    Ok(vec![one?])
}

fn settings_in(fields: &Fields) -> Result<TopicSettings> {
    let changes =
        fields.field("attributes").value.unwrap_or("").split(',').filter(|change| !change.is_empty());
    let attributes = changes.map(|change| change.split_once('=').unwrap_or((change, "")));
    Ok(TopicSettings {
        topic_name: fields.field("topic").text()?.to_owned(),
        read_queue_nums: fields.field("readQueueNums").number()?,
        write_queue_nums: fields.field("writeQueueNums").number()?,
        perm: fields.field("perm").number_or(PERM_READ | PERM_WRITE)?,
        order: fields.field("order").flag_or(false)?,
        attributes: attributes.map(|(key, value)| (key.to_owned(), value.to_owned())).collect(),
    })
}

/// RocketMQ's update, which creates the topic or sets its counts.
fn put(settings: &TopicSettings) -> Result<TopicUpdate> {
    let read_queues = count_or_zero("readQueueNums", settings.read_queue_nums)?;
    let write_queues = count_or_zero("writeQueueNums", settings.write_queue_nums)?;
    let perm = check_perm(settings.perm)?;
    // Stock tools send a `force` field of their own, which must never give up messages.
    let target = Target { read_queues, write_queues, is_forced: false };
    let Attributes { message_type, retention } = attributes(settings)?;
    let labels = TopicLabels { order: settings.order, message_type };
    Ok(TopicUpdate {
        retention,
        ..update(&settings.topic_name, target, TopicUpdateKind::Put { perm }, Some(labels))?
    })
}

/// Parses a number of units of `unit_ms`. As in RocketMQ, -1 stands for the broker's retention.
fn own_retention(what: &str, text: &str, unit_ms: u64) -> Result<Option<Duration>> {
    let time = text.parse::<u64>().map(|count| Duration::from_millis(count.saturating_mul(unit_ms)));
    match time {
        Ok(time) if time >= RETENTION_MIN => Ok(Some(time)),
        _ if text == "-1" => Ok(None),
        _ => {
            let (least, text) = ((RETENTION_MIN.as_millis() as u64).div_ceil(unit_ms), excerpt(text));
            Err(ErrorKind::Invalid.because(format!(
                "{what} takes {least} or more, or -1 for the broker's retention, but is {text}"
            )))
        }
    }
}

fn check_perm(perm: u8) -> Result<u8> {
    if perm > PERM_READ | PERM_WRITE | PERM_INHERIT {
        return Err(ErrorKind::Invalid.because("field perm takes 2 (write), 4 (read) or 6 (both)"));
    }
    Ok(perm)
}

pub fn delete(fields: &Fields) -> Result<Request<'_>> {
    Ok(CoordinatorRequest::DeleteTopic(names::check_topic(fields.field("topic").text()?)?.into()).into())
}

pub fn describe(fields: &Fields, query: TopicQuery) -> Result<Request<'_>> {
    Ok(Request::DescribeTopic(fields.field("topic").text()?, query))
}

pub fn rates(fields: &Fields) -> Result<Request<'_>> {
    let (name, key) = (fields.field("statsName").text()?, fields.field("statsKey").text()?);
    let of_group = |measure| match key.split_once('@') {
        Some((topic, group)) => {
            Ok(Request::Rates { measure, topic: Some(topic), group: Some(names::check_group(group)?.into()) })
        }
        None => Err(ErrorKind::Invalid.because("field statsKey takes TOPIC@GROUP")),
    };
    match name {
        "BROKER_PUT_NUMS" => Ok(Request::Rates { measure: Measure::Stored, topic: None, group: None }),
        "BROKER_GET_NUMS" => Ok(Request::Rates { measure: Measure::Pulled, topic: None, group: None }),
        "TOPIC_PUT_NUMS" => Ok(Request::Rates { measure: Measure::Stored, topic: Some(key), group: None }),
        "TOPIC_PUT_SIZE" => {
            Ok(Request::Rates { measure: Measure::StoredBytes, topic: Some(key), group: None })
        }
        "GROUP_GET_NUMS" => of_group(Measure::Pulled),
        "GROUP_GET_SIZE" => of_group(Measure::PulledBytes),
        "SNDBCK_PUT_NUMS" => of_group(Measure::SentBack),
        other => Err(ErrorKind::Failed.because(format!("the figure {} is not kept", excerpt(other)))),
    }
}

fn update(
    name: &str,
    target: Target,
    kind: TopicUpdateKind,
    labels: Option<TopicLabels>,
) -> Result<TopicUpdate> {
    Ok(TopicUpdate { name: names::check_topic(name)?.into(), target, kind, labels, retention: None })
}

fn count(field: &str, count: i64, what: &str, max: u32) -> Result<u32> {
    if !(1..=max.into()).contains(&count) {
        return Err(
            ErrorKind::Invalid.because(format!("a topic takes 1 to {max} {what}, but {field} is {count}"))
        );
    }
    Ok(count as u32)
}

fn count_or_zero(field: &str, number: i64) -> Result<u32> {
    if number == 0 { Ok(0) } else { count(field, number, "queues", QUEUES_MAX) }
}

/// What an update's attributes change, in the terms of a [`TopicUpdate`].
#[derive(Default)]
struct Attributes {
    message_type: Option<Name>,
    retention: Option<Option<Duration>>,
}

/// Any attribute that would promise what is not done is refused.
fn attributes(settings: &TopicSettings) -> Result<Attributes> {
    let mut found = Attributes::default();
    for (change, value) in &settings.attributes {
        let key = change.trim_start_matches(['+', '-']);
        let value = if change.starts_with('-') { None } else { Some(&**value) };
        if key == RESERVE_HOURS {
            found.retention =
                Some(own_retention("the attribute reserve.time, in hours,", value.unwrap_or("-1"), HOUR_MS)?);
        } else if !is_supported_attribute(key, value) {
            let change = value.map_or(change.clone(), |value| format!("{change}={value}"));
            return Err(
                ErrorKind::Invalid.because(format!("the attribute {} is not supported", excerpt(&change)))
            );
        } else if key == MESSAGE_TYPE {
            found.message_type = Some(value.unwrap_or_default().into());
        }
    }
    Ok(found)
}
