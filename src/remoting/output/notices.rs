//! The requests that the broker sends to its clients.

use std::net::SocketAddr;

use serde_json::json;

use crate::engine::api::{Call, CallId, Notice};
use crate::message::push_offset_id;
use crate::model::{MessageQueue, names};
use crate::remoting::connections::Connection;
use crate::wire::admin::encode_offset_table;
use crate::wire::{Command, Language, request};

pub fn encode(notice: Notice, connection: &Connection, broker: &str, out: &mut Vec<u8>) {
    // The engine knows a client only by its heartbeat, so no other is ever sent a notice.
    let Some(dialect) = connection.heartbeat_dialect else { return };
    match notice {
        Notice::Rebalance { group } => {
            Command::oneway(out, request::MEMBERS_CHANGED, 0).text("consumerGroup", &group).finish();
        }
        Notice::MoveOffsets { group, offsets } => {
            let command = Command::oneway(out, request::MOVE_OFFSETS, 0).text("topic", &offsets[0].0.topic);
            let command = command.text("group", &group).number("timestamp", 0).text("isForce", "true");
            if dialect.language == Language::CPP {
                let row = |(MessageQueue { topic, broker_name, queue_id }, offset)| json!({ "topic": topic, "brokerName": broker_name, "queueId": queue_id, "offset": offset });
                command.json(&json!({ "offsetTable": offsets.into_iter().map(row).collect::<Vec<_>>() }));
            } else {
                command.body_with(|out| encode_offset_table(out, offsets.into_iter(), None));
            }
        }
        Notice::CheckTransaction { topic, unique_key, place, message } => {
            let store_host = connection.session.store_host;
            Command::oneway(out, request::CHECK_TRANSACTION, 0)
                .number("tranStateTableOffset", place.queue_offset.0)
                .number("commitLogOffset", place.physical_offset)
                .text("msgId", &unique_key)
                .text("transactionId", &unique_key)
                .plain("offsetMsgId", |id| push_offset_id(id, store_host, place.physical_offset))
                .text("topic", &topic)
                .text("bname", broker)
                .body(&message);
        }
        Notice::Call(CallId(id), call) => encode_call(call, id as i32, broker, out),
    }
}

fn encode_call(call: Call, opaque: i32, broker: &str, out: &mut Vec<u8>) {
    // Clients split these at the last colon, and expect no brackets round an IPv6 address.
    let host = |address: SocketAddr| format!("{}:{}", address.ip(), address.port());
    match call {
        Call::Progress { topic, group } => {
            Command::request(out, request::CONSUMER_STATUS, opaque)
                .text("topic", &topic)
                .text("group", &group)
                .finish();
        }
        Call::RunningInfo { member, wants_stacks } => Command::request(out, request::RUNNING_INFO, opaque)
            .text("consumerGroup", &member.group)
            .text("clientId", &member.client_id)
            .text("jstackEnable", &wants_stacks.to_string())
            .finish(),
        Call::Consume { member, unsent, position, message } => {
            Command::request(out, request::CONSUME_DIRECTLY, opaque)
                .text("consumerGroup", &member.group)
                .text("clientId", &member.client_id)
                .text("brokerName", broker)
                .plain("msgId", |id| push_offset_id(id, unsent.session().store_host, position.0))
                .body(&message)
        }
        Call::Reply(reply) => Command::request(out, request::PUSH_REPLY, opaque)
            .text("producerGroup", &reply.producer_group)
            .text("topic", &reply.topic)
            .text("defaultTopic", names::AUTO_CREATE_TOPIC)
            .number("defaultTopicQueueNums", 1)
            .number("queueId", reply.queue_id)
            .number("sysFlag", reply.system_flag)
            .number("bornTimestamp", reply.born_ms)
            .number("flag", reply.user_flag)
            .text("properties", &String::from_utf8_lossy(&reply.properties))
            .number("reconsumeTimes", reply.reconsume_times)
            .text("unitMode", "false")
            .text("bornHost", &host(reply.born_host))
            .text("storeHost", &host(reply.store_host))
            .number("storeTimestamp", reply.store_ms)
            .body(&reply.body),
    }
}
