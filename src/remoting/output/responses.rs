//! The fields and the bodies of successful responses, as RocketMQ's clients and tools read them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::ops::Range;

use serde_json::{Value, json};

use super::status::broker_status;
use crate::engine::api::{Assignment, ClientInfo, ConsumerGroupInfo, Grant, Response, TopicProgress};
use crate::log::Entry;
use crate::log::record::ENVELOPE_BYTES;
use crate::model::{Name, QueueOffset, java};
use crate::state::Software;
use crate::state::change::Start;
use crate::state::members::Subscription;
use crate::wire::Command;
use crate::wire::admin::encode_offset_table;

use crate::wire::pop::Mode;

/// Completes `command`, which has the response's code.
pub fn encode(response: Response, command: Command) {
    match response {
        Response::Done => command.finish(),
        Response::Pulled(_) => unreachable!("a pull's response has a code of its own"),
        Response::DeadLetterStored(_) => unreachable!("the broker's own session has no connection"),
        Response::Consumption(_) => unreachable!("only the console asks for it"),
        Response::Received(it) => {
            with_grant(command, it.grant).number("restNum", it.remaining).body(&it.messages)
        }
        Response::Hidden(grant) => with_grant(command, grant).finish(),
        Response::Assignment(assignment) => command.json(&assigned_queues(&assignment)),
        Response::Offset(offset) => command.number("offset", offset.0).finish(),
        Response::StoreTime(time_ms) => command.number("timestamp", time_ms.unwrap_or(-1)).finish(),
        Response::Message(body) | Response::Relayed(body) => command.body(&body),
        Response::Found { messages, committed, time_ms } => command
            .number("indexLastUpdateTimestamp", time_ms)
            .number("indexLastUpdatePhyoffset", committed.0)
            .body(&messages),
        Response::Dropped { unique_key } => command.text("msgId", &unique_key).finish(),
        Response::SubscriptionsWanted => {
            command.text("IS_SUB_CHANGE", "true").text("IS_SUPPORT_HEART_BEAT_V2", "false").finish();
        }
        Response::MemberIds(ids) => command.json(&json!({ "consumerIdList": ids })),
        Response::Locked(queues) => command.json(&json!({ "lockOKMQSet": queues })),
        Response::OffsetsReset(offsets) => {
            command.body_with(|out| encode_offset_table(out, offsets.into_iter(), None))
        }
        Response::Consumers(group) => command.json(&consumers(&group)),
        Response::Producers(clients) => command.json(&json!({ "connectionSet": connections(&clients) })),
        Response::AllProducers(producers) => command.json(&all_producers(&producers)),
        Response::IndexEntries { held, entries } => command.json(&index_entries(held, &entries)),
        Response::AllProgress(all, address) => {
            command.body_with(|out| encode_all_progress(&all, address, out))
        }
        Response::TopicStats { queues, per_second } => {
            let rate = per_second.map(|rate| ("topicPutTps", rate));
            command.body_with(|out| encode_offset_table(out, queues.into_iter(), rate));
        }
        Response::Groups(groups) => command.json(&json!({ "groupList": groups })),
        Response::GroupProgress { queues, per_second } => {
            command.body_with(|out| {
                encode_offset_table(out, queues.into_iter(), Some(("consumeTps", per_second)))
            });
        }
        Response::BrokerStatus(status) => command.json(&json!({ "table": broker_status(&status) })),
        Response::Rates(readings) => {
            let [minute, hour, day] = readings.map(|it| json!({ "sum": it.sum, "tps": it.per_second }));
            command.json(&json!({ "statsMinute": minute, "statsHour": hour, "statsDay": day }));
        }
        // Only Kerolox has these four, so their bodies are our own types.
        Response::TopicStatus(status) => command.json(&status),
        Response::GroupStatus(report) => command.json(&report),
        Response::Readers(readers) => command.json(&readers),
        Response::Latency(report) => command.json(&report),
    }
}

/// A Java client makes each message's handle from these fields.
fn with_grant(command: Command, Grant { token, time_ms, invisible }: Grant) -> Command {
    command
        .number("popTime", time_ms)
        .number("invisibleTime", invisible.as_millis() as u64)
        .number("reviveQid", token)
}

fn assigned_queues(Assignment { topic, queues }: &Assignment) -> Value {
    let entry = |(broker, queue): &(String, Option<u32>)| {
        let (id, mode) = queue.map_or((-1, Mode::Pop), |id| (i64::from(id), Mode::Pull));
        json!({ "messageQueue": { "topic": topic, "brokerName": broker, "queueId": id }, "mode": mode })
    };
    json!({ "messageQueueAssignments": Value::from_iter(queues.iter().map(entry)) })
}

fn consumers(group: &ConsumerGroupInfo) -> Value {
    let subscriptions: BTreeMap<_, _> =
        group.subscriptions.iter().map(|it| (&it.topic, subscription(it))).collect();
    json!({
        "connectionSet": connections(&group.members),
        "subscriptionTable": subscriptions,
        "consumeType": if group.is_active { "CONSUME_ACTIVELY" } else { "CONSUME_PASSIVELY" },
        "messageModel": if group.is_broadcast { "BROADCASTING" } else { "CLUSTERING" },
        "consumeFromWhere": match group.start {
            Start::Last => "CONSUME_FROM_LAST_OFFSET",
            Start::First => "CONSUME_FROM_FIRST_OFFSET",
            Start::Timestamp => "CONSUME_FROM_TIMESTAMP",
        },
    })
}

fn connections(clients: &[ClientInfo]) -> Vec<Value> {
    let connection =
        |ClientInfo { client_id, address, software: Software { language, version, .. } }: &ClientInfo| json!({ "clientAddr": address.to_string(), "clientId": client_id, "language": language, "version": version });
    clients.iter().map(connection).collect()
}

/// Tools tell from `tagsSet` whether a message was filtered out.
fn subscription(Subscription { topic, kind, expression, version }: &Subscription) -> Value {
    let tags: BTreeSet<_> = java::tags(expression).filter(|tag| &**kind == "TAG" && *tag != "*").collect();
    json!({ "topic": topic, "subString": expression, "expressionType": kind, "subVersion": version, "tagsSet": tags })
}

fn all_producers(producers: &[(Name, ClientInfo, i64)]) -> Value {
    let mut by_group = BTreeMap::<_, Vec<_>>::new();
    for (group, ClientInfo { client_id, address, software }, seen_ms) in producers {
        by_group.entry(group).or_default().push(json!({
        "clientId": client_id,
        "remoteIP": format!("/{address}"),
        "language": software.language,
        "version": software.version,
        "lastUpdateTimestamp": seen_ms,
        }));
    }
    json!({ "data": by_group })
}

fn index_entries(held: Range<QueueOffset>, entries: &[Entry]) -> Value {
    let rows = entries.iter().map(|entry| {
        let size = (entry.len as usize).saturating_sub(ENVELOPE_BYTES);
        json!({ "physicOffset": entry.position, "physicSize": size, "tagsCode": entry.tag_hash })
    });
    json!({ "minQueueIndex": held.start, "maxQueueIndex": held.end, "queueData": Value::from_iter(rows) })
}

/// A list of one-entry maps, each from a group to its tables of offsets. Those have objects as keys, so it is put together
/// by hand.
fn encode_all_progress(all: &[TopicProgress], address: SocketAddr, out: &mut Vec<u8>) {
    let rows = || all.iter().flat_map(|topic| &topic.queues).map(|(_, row)| row);
    let behind: u64 = rows().map(|row| row.broker_offset - row.consumer_offset).sum();
    let in_flight: u64 = rows().map(|row| row.pull_offset - row.consumer_offset).sum();
    let head = format!(
        r#"{{"brokerAddr":"{address}","totalDiff":{behind},"totalInflightDiff":{in_flight},"consumeStatsList":["#
    );
    out.extend(head.bytes());
    for (index, topics) in all.chunk_by(|a, b| a.group == b.group).enumerate() {
        out.extend(format!("{}{{{}:[", if index == 0 { "" } else { "," }, json!(topics[0].group)).bytes());
        for (index, topic) in topics.iter().enumerate() {
            if index > 0 {
                out.push(b',');
            }
            encode_offset_table(out, topic.queues.iter().cloned(), Some(("consumeTps", topic.per_second)));
        }
        out.extend(b"]}");
    }
    out.extend(b"]}");
}
