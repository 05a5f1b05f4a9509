//! Sends to one queue.

use super::{Cluster, Error, Queue, Response, Result, writable};
use crate::message::decode_offset_id;
use crate::model::names::AUTO_CREATE_TOPIC;
use crate::wire::{Command, request, response};

/// What stock producers ask for in a topic that their send creates.
const QUEUES_IF_NEW: u32 = 4;

/// Every part of a send request except its queue, so that one send can be tried on several queues.
#[derive(Clone, Copy, Default)]
pub struct Envelope<'a> {
    pub group: &'a str,
    pub properties: &'a str,
    /// For a batch, this is the packed messages.
    pub body: &'a [u8],
    pub born_ms: i64,
    pub system_flag: i32,
    pub user_flag: i32,
    pub is_batch: bool,
    /// The broker pushes a reply to the producer that waits for it.
    pub is_reply: bool,
    /// For a send to a retry topic: the retries so far, and how many are allowed.
    pub retries: Option<(u32, u32)>,
}

impl<'a> Envelope<'a> {
    pub fn new(group: &'a str, properties: &'a str, body: &'a [u8], born_ms: i64) -> Envelope<'a> {
        Envelope { group, properties, body, born_ms, ..Envelope::default() }
    }

    pub fn code(&self) -> i32 {
        match (self.is_reply, self.is_batch) {
            (true, _) => request::REPLY_SHORT,
            (false, true) => request::SEND_BATCH,
            (false, false) => request::SEND_SHORT,
        }
    }

    pub fn encode(&self, command: Command, queue: &Queue) {
        let command = command
            .text("a", self.group)
            .text("b", &queue.topic)
            .text("c", AUTO_CREATE_TOPIC)
            .number("d", QUEUES_IF_NEW)
            .number("e", queue.id)
            .number("f", self.system_flag)
            .number("g", self.born_ms)
            .number("h", self.user_flag)
            .text("i", self.properties);
        let command = match self.retries {
            Some((made, allowed)) => command.number("j", made).number("l", allowed),
            None => command.number("j", 0),
        };
        let is_batch = if self.is_batch { "true" } else { "false" };
        command.text("k", "false").text("m", is_batch).text("n", &queue.broker).body(self.body);
    }
}

/// Where the broker has stored the first message of a send.
pub struct SendResult {
    pub queue: u32,
    pub offset: u64,
    pub physical_offset: Option<u64>,
    pub recall_handle: Option<String>,
}

impl SendResult {
    /// Only code 0 is success. Stock clients also take 10 to 12 for it, though no disk or replica has confirmed them.
    pub fn decode(response: &Response) -> Result<SendResult> {
        let offset_id = response.header.fields.field("msgId").value;
        match response.header.code {
            response::SUCCESS => Ok(SendResult {
                queue: response.number("queueId")?,
                offset: response.number("queueOffset")?,
                physical_offset: offset_id.and_then(decode_offset_id).map(|(_, offset)| offset),
                recall_handle: response.header.fields.field("recallHandle").value.map(str::to_owned),
            }),
            response::SYSTEM_ERROR | response::FLUSH_DISK_TIMEOUT..=response::FLUSH_REPLICA_TIMEOUT => {
                Err(Error::Unconfirmed(response.refusal()))
            }
            _ => Err(response.refusal().into()),
        }
    }
}

impl Cluster {
    /// Where to send: the topic's queues or, if it has none yet, those of a broker that will create it.
    pub async fn send_queues(&self, topic: &str) -> Result<Vec<Queue>> {
        match self.look_up(topic).await {
            Err(missing) if missing.has_code(response::TOPIC_NOT_EXIST) => {
                let creators = self.look_up_in_scope(AUTO_CREATE_TOPIC).await;
                let mut queues = creators.and_then(|route| writable(topic, &route)).map_err(|_| missing)?;
                queues.retain(|queue| queue.id < QUEUES_IF_NEW);
                Ok(queues)
            }
            route => writable(topic, &self.scope().narrow(topic, route?)?),
        }
    }

    /// Like [`Cluster::send_queues`], for an operator: a send that would create the topic is checked like any other
    /// change.
    pub async fn checked_send_queues(&self, topic: &str) -> Result<Vec<Queue>> {
        if self.look_up_in_scope(topic).await.is_err_and(|error| error.has_code(response::TOPIC_NOT_EXIST)) {
            self.check_change().await?;
        }
        self.send_queues(topic).await
    }
}
