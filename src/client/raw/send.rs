//! Sends one message to one queue.

use serde::Serialize;

use super::{Cluster, Error, Queue};
use crate::log::random_id;
use crate::runtime::clock::Now;
use crate::wire::code::{request, response};
use crate::wire::command::Command;
use crate::wire::message::BODY_BYTES_MAX;
use crate::wire::names::AUTO_CREATE_TOPIC;
use crate::wire::{Refusal, properties};

/// What stock producers ask for in a topic that their send creates.
const QUEUES_IF_NEW: u32 = 4;

#[derive(Clone, Copy, Debug, Default)]
pub struct Outgoing<'a> {
    pub body: &'a [u8],
    pub tag: Option<&'a str>,
    pub key: Option<&'a str>,
}

#[derive(Debug, Serialize)]
pub struct Sent {
    pub id: String,
    pub topic: String,
    pub broker: String,
    pub queue: u32,
    pub offset: u64,
}

impl Outgoing<'_> {
    /// Completes a request 310 with the fields and properties that a Java producer would give it.
    pub fn encode(&self, command: Command<'_>, queue: &Queue, id: &str, now_ms: i64) {
        let mut text = Vec::with_capacity(128);
        let pairs = [
            (properties::KEYS, self.key),
            (properties::UNIQUE_KEY, Some(id)),
            (b"WAIT", Some("true")),
            (properties::TAGS, self.tag),
        ];
        for (name, value) in pairs {
            value.inspect(|value| properties::push(&mut text, name, value.as_bytes()));
        }
        command
            .text("a", "kerolox-cli")
            .text("b", &queue.topic)
            .text("c", AUTO_CREATE_TOPIC)
            .number("d", QUEUES_IF_NEW)
            .number("e", queue.id)
            .number("f", 0)
            .number("g", now_ms)
            .number("h", 0)
            .text("i", &String::from_utf8_lossy(&text))
            .number("j", 0)
            .text("k", "false")
            .text("m", "false")
            .text("n", &queue.broker)
            .body(self.body);
    }
}

impl Cluster {
    /// Where to send: the topic's queues or, if it has none yet, those of a broker that will create it.
    pub async fn send_queues(&self, topic: &str) -> Result<Vec<Queue>, Error> {
        match self.write_queues(topic).await {
            Err(missing) if missing.has_code(response::TOPIC_NOT_EXIST) => {
                let queues = self.write_queues(AUTO_CREATE_TOPIC).await.map_err(|_| missing)?.into_iter();
                let first = queues.filter(|queue| queue.id < QUEUES_IF_NEW);
                Ok(first.map(|queue| Queue { topic: topic.to_owned(), ..queue }).collect())
            }
            found => found,
        }
    }

    pub async fn send(&self, queue: &Queue, message: Outgoing<'_>) -> Result<Sent, Error> {
        if message.body.len() > BODY_BYTES_MAX {
            return Err(
                Refusal::illegal_message(format!("a body is limited to {BODY_BYTES_MAX} bytes")).into()
            );
        }
        if [message.tag, message.key].into_iter().flatten().any(|text| text.contains(['\u{1}', '\u{2}'])) {
            return Err(Refusal::illegal_message("a tag or key cannot hold the bytes 1 and 2").into());
        }
        let id = format!("{:016X}{:016X}", random_id(), random_id());
        let encode = |command: Command<'_>| message.encode(command, queue, &id, Now::read().wall_ms);
        let fields = self.call(&queue.address, request::SEND_SHORT, encode).await?.success()?.header.fields;
        let (topic, broker) = (queue.topic.clone(), queue.broker.clone());
        Ok(Sent {
            id,
            topic,
            broker,
            queue: fields.field("queueId").number()?,
            offset: fields.field("queueOffset").number()?,
        })
    }
}
