//! Sends messages to one queue, with exactly the flags and properties that they are given.

use crate::client::{Cluster, Error, Queue};
use crate::wire::code::{request, response};
use crate::wire::names::AUTO_CREATE_TOPIC;
use crate::wire::send::Item;

/// What stock producers ask for in a topic that their send creates.
const QUEUES_IF_NEW: u32 = 4;

/// One request, which a broker stores whole or not at all.
pub struct Parcel<'a> {
    /// Several go as a batch, so none of those can wait or be for a retry topic.
    pub items: &'a [Item<'a>],
    pub system_flag: i32,
    pub born_ms: i64,
}

#[derive(Debug)]
pub struct Receipt {
    pub queue: u32,
    /// Of the first message.
    pub offset: u64,
    pub offset_ids: Vec<String>,
}

pub async fn write(cluster: &Cluster, queue: &Queue, parcel: Parcel<'_>) -> Result<Receipt, Error> {
    let (mut packed, is_batch) = (Vec::new(), parcel.items.len() != 1);
    let whole = if is_batch {
        parcel.items.iter().for_each(|item| item.pack(&mut packed));
        Item { user_flag: 0, body: &packed, properties: b"" }
    } else {
        parcel.items[0]
    };
    let code = if is_batch { request::SEND_BATCH } else { request::SEND_SHORT };
    let answer = cluster.call(&queue.address, code, |command| {
        command
            .text("a", "kerolox-cli")
            .text("b", &queue.topic)
            .text("c", AUTO_CREATE_TOPIC)
            .number("d", QUEUES_IF_NEW)
            .number("e", queue.id)
            .number("f", parcel.system_flag)
            .number("g", parcel.born_ms)
            .number("h", whole.user_flag)
            .text("i", &String::from_utf8_lossy(whole.properties))
            .number("j", 0)
            .text("k", "false")
            .text("m", if is_batch { "true" } else { "false" })
            .text("n", &queue.broker)
            .body(whole.body);
    });
    let fields = answer.await?.success()?.header.fields;
    Ok(Receipt {
        queue: fields.field("queueId").number().map_err(Error::malformed)?,
        offset: fields.field("queueOffset").number().map_err(Error::malformed)?,
        offset_ids: fields
            .field("msgId")
            .text()
            .map_err(Error::malformed)?
            .split(',')
            .map(str::to_owned)
            .collect(),
    })
}

/// Whether the queue's broker stores the sends of a connection in the order sent. Kerolox does, and is told by a
/// request of its own; RocketMQ hands them to a pool of threads.
pub async fn keeps_order(cluster: &Cluster, queue: &Queue) -> Result<bool, Error> {
    let answer = cluster
        .call(&queue.address, request::TOPIC_STATUS, |command| command.text("topic", &queue.topic).finish());
    Ok(answer.await?.header.code != response::REQUEST_CODE_NOT_SUPPORTED)
}
