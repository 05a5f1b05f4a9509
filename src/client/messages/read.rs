//! Reads a queue from an offset, and commits nothing.

use std::ops::Range;
use std::time::Duration;

use super::Stored;
use crate::client::raw::pulled_offsets;
use crate::client::{Cluster, Queue, Result};
use crate::message::properties;
use crate::model::java;
use crate::model::names::TOOLS_GROUP;
use crate::wire::pull::{FLAG_HOLD, FLAG_SUBSCRIPTION};
use crate::wire::request;

/// A broker also limits an answer's bytes.
pub(super) const MESSAGES_MAX: u32 = 256;

/// A filter as an operator writes it on the command line.
#[derive(Clone, Debug)]
pub enum Filter {
    /// `*`, or tags with `||` between them.
    Tags(String),
    Sql(String),
}

impl Filter {
    /// Apache's broker compares only the hashes of tags, so it lets others through.
    fn admits(&self, message: &Stored) -> bool {
        let Filter::Tags(expression) = self else { return true };
        let tag = message.property(properties::TAGS).unwrap_or_default();
        let mut wanted = java::tags(expression).peekable();
        wanted.peek().is_none() || wanted.any(|wanted| wanted == "*" || wanted == java::trim(&tag))
    }
}

/// Each queue that consumers read or that still holds messages, with the offsets that it holds now.
pub async fn spans(cluster: &Cluster, topic: &str) -> Result<Vec<(Queue, Range<u64>)>> {
    let brokers = cluster.describe_topic(topic).await?;
    Ok(brokers.iter().flat_map(|broker| broker.readable_queues(topic)).collect())
}

/// Returns some messages from `offset` on, and the offset to go on from. It neither filters nor waits.
pub async fn read(cluster: &Cluster, queue: &Queue, offset: u64) -> Result<(Vec<Stored>, u64)> {
    read_at_most(cluster, queue, offset, &Filter::Tags("*".into()), Duration::ZERO, MESSAGES_MAX).await
}

/// Like [`read`], with a filter. With nothing to return, the broker waits for up to `hold`.
pub(super) async fn read_at_most(
    cluster: &Cluster,
    queue: &Queue,
    offset: u64,
    filter: &Filter,
    hold: Duration,
    count: u32,
) -> Result<(Vec<Stored>, u64)> {
    let (kind, expression) = match filter {
        Filter::Tags(tags) => ("TAG", tags),
        Filter::Sql(sql) => ("SQL92", sql),
    };
    let response = cluster.call(&queue.address, request::PULL, |command| {
        command
            .text("consumerGroup", TOOLS_GROUP)
            .text("topic", &queue.topic)
            .number("queueId", queue.id)
            .number("queueOffset", offset)
            .number("maxMsgNums", count)
            .number("sysFlag", FLAG_SUBSCRIPTION | if hold.is_zero() { 0 } else { FLAG_HOLD })
            .number("commitOffset", 0)
            .number("suspendTimeoutMillis", hold.as_millis())
            .text("subscription", expression)
            .number("subVersion", 0)
            .text("expressionType", kind)
            .finish();
    });
    let response = response.await?;
    let next = pulled_offsets(&response)?.next;
    let mut messages = Stored::decode_all(&queue.broker, &response.body)?;
    messages.retain(|message| filter.admits(message));
    Ok((messages, next))
}
