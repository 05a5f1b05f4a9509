//! Sends messages to one queue, with exactly the flags and properties that they are given.

use crate::client::raw::{Envelope, topic_field};
use crate::client::{Cluster, Error, Queue, Result};
use crate::message::BODY_BYTES_MAX;
use crate::message::send::Item;
use crate::wire::admin::{SIZE_LIMIT_ONLY, size_limit_in};
use crate::wire::{request, response};

/// The messages of one send request, which a broker stores whole or not at all.
pub struct WriteRequest<'a> {
    /// Several items go as a batch, and then none may be delayed or be for a retry topic.
    pub items: &'a [Item<'a>],
    pub system_flag: i32,
    pub born_ms: i64,
}

/// Where the messages of a [`WriteRequest`] were stored.
#[derive(Debug)]
pub struct Receipt {
    pub queue: u32,
    /// The offset of the first message.
    pub offset: u64,
    pub offset_ids: Vec<String>,
}

pub async fn write(cluster: &Cluster, queue: &Queue, request: WriteRequest<'_>) -> Result<Receipt> {
    let (mut packed, is_batch) = (Vec::new(), request.items.len() != 1);
    let whole = if is_batch {
        for item in request.items {
            item.pack(&mut packed);
        }
        Item { user_flag: 0, body: &packed, properties: b"" }
    } else {
        request.items[0]
    };
    let properties = String::from_utf8_lossy(whole.properties);
    let envelope = Envelope {
        system_flag: request.system_flag,
        user_flag: whole.user_flag,
        is_batch,
        ..Envelope::new("kerolox-cli", &properties, whole.body, request.born_ms)
    };
    let response =
        cluster.call_ok(&queue.address, envelope.code(), |command| envelope.encode(command, queue)).await?;
    let (queue, offset) = (response.number("queueId")?, response.number("queueOffset")?);
    let offset_ids = response.header.fields.field("msgId").text().map_err(Error::malformed)?;
    Ok(Receipt { queue, offset, offset_ids: offset_ids.split(',').map(str::to_owned).collect() })
}

/// Whether the queue's broker stores the sends of a connection in the order sent. Kerolox does, and is told by a
/// request of its own; RocketMQ hands them to a pool of threads.
pub async fn keeps_order(cluster: &Cluster, queue: &Queue) -> Result<bool> {
    let response = cluster.call(&queue.address, request::TOPIC_STATUS, topic_field(&queue.topic));
    Ok(response.await?.header.code != response::REQUEST_CODE_NOT_SUPPORTED)
}

/// The largest body, of a message or a batch, that the queue's broker takes. If it does not say, it judges each send.
pub async fn body_bytes_max(cluster: &Cluster, queue: &Queue) -> Result<usize> {
    let response = cluster.call(&queue.address, request::BROKER_CONFIG, |command| {
        command.text(SIZE_LIMIT_ONLY, "true").finish()
    });
    Ok(size_limit_in(&response.await?.body).map_or(BODY_BYTES_MAX, |bytes| bytes.min(BODY_BYTES_MAX)))
}
