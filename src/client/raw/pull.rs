//! Pulls from one queue, as no member of any group.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::time::Duration;

use super::{Answer, Cluster, Error, Queue};
use crate::wire::code::{request, response};
use crate::wire::message::{CODEC_MASK, FLAG_COMPRESSED, Message};
use crate::wire::properties;
use crate::wire::pull::{FLAG_HOLD, FLAG_SUBSCRIPTION, PullOffsets};

/// The group under which RocketMQ's own tools read. It exists on every broker and commits nothing.
const GROUP: &str = "TOOLS_CONSUMER";
const INFLATED_BYTES_MAX: u64 = 256 << 20;

#[derive(Debug)]
pub struct Pulled {
    pub messages: Vec<Received>,
    pub next_offset: u64,
}

#[derive(Debug)]
pub struct Received {
    pub offset: u64,
    pub born_ms: i64,
    pub store_ms: i64,
    pub properties: BTreeMap<String, String>,
    /// Inflated, if the producer compressed it.
    pub body: Vec<u8>,
}

impl Cluster {
    /// `tags` is `*`, or tags with `||` between them. With nothing to return, the broker waits for up to `hold`.
    pub async fn pull(
        &self,
        queue: &Queue,
        offset: u64,
        tags: &str,
        hold: Duration,
    ) -> Result<Pulled, Error> {
        let answer = self.call(&queue.address, request::PULL, |command| {
            command
                .text("consumerGroup", GROUP)
                .text("topic", &queue.topic)
                .number("queueId", queue.id)
                .number("queueOffset", offset)
                .number("maxMsgNums", 32)
                .number("sysFlag", FLAG_SUBSCRIPTION | if hold.is_zero() { 0 } else { FLAG_HOLD })
                .number("commitOffset", 0)
                .number("suspendTimeoutMillis", hold.as_millis())
                .text("subscription", tags)
                .number("subVersion", 0)
                .text("expressionType", "TAG")
                .finish();
        });
        let answer = answer.await?;
        let next_offset = pulled_offsets(&answer)?.next;
        let (mut rest, mut messages) = (&answer.body[..], Vec::new());
        while !rest.is_empty() {
            let message =
                Message::decode(&mut rest).ok_or_else(|| Error::Malformed("a pulled message".into()))?;
            let (place, text) = (message.place(), |bytes| String::from_utf8_lossy(bytes).into_owned());
            let body = inflate(&message).map_err(|cause| {
                Error::Malformed(format!("the body at offset {}: {cause}", place.queue_offset))
            })?;
            messages.push(Received {
                offset: place.queue_offset,
                born_ms: message.born_ms(),
                store_ms: place.store_ms,
                properties: properties::iter(message.properties)
                    .map(|(name, value)| (text(name), text(value)))
                    .collect(),
                body,
            });
        }
        Ok(Pulled { messages, next_offset })
    }
}

/// Fails unless the answer has one of the four codes that report on the queue.
pub fn pulled_offsets(answer: &Answer) -> Result<PullOffsets, Error> {
    match answer.header.code {
        response::SUCCESS | response::PULL_NOT_FOUND..=response::PULL_OFFSET_MOVED => {
            PullOffsets::decode(&answer.header.fields).map_err(Error::malformed)
        }
        _ => Err(answer.refusal().into()),
    }
}

pub fn inflate(message: &Message<'_>) -> io::Result<Vec<u8>> {
    let source: Box<dyn Read> = match (message.system_flag() & CODEC_MASK) >> 8 {
        _ if message.system_flag() & FLAG_COMPRESSED == 0 => return Ok(message.body.to_vec()),
        1 => Box::new(lz4_flex::frame::FrameDecoder::new(message.body)),
        2 => Box::new(ruzstd::decoding::StreamingDecoder::new(message.body).map_err(io::Error::other)?),
        _ => Box::new(flate2::read::ZlibDecoder::new(message.body)),
    };
    let mut body = Vec::new();
    if source.take(INFLATED_BYTES_MAX + 1).read_to_end(&mut body)? as u64 > INFLATED_BYTES_MAX {
        return Err(io::Error::other(format!("it inflates to over {INFLATED_BYTES_MAX} bytes")));
    }
    Ok(body)
}
