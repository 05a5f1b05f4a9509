//! Requests that name one queue: pulls, offsets and searches.

use std::time::Duration;

use super::command::Command;
use super::header::Fields;
use crate::model::{ErrorKind, RequestError, excerpt, names};

pub const FLAG_COMMIT: i32 = 1;
pub const FLAG_HOLD: i32 = 2;
pub const FLAG_SUBSCRIPTION: i32 = 4;

#[derive(Clone, Copy, Debug)]
pub struct QueueName<'a> {
    pub topic: &'a str,
    pub queue_id: u32,
}

impl<'a> QueueName<'a> {
    pub fn decode(fields: &'a Fields) -> Result<QueueName<'a>, RequestError> {
        Ok(QueueName { topic: fields.field("topic").text()?, queue_id: fields.field("queueId").number()? })
    }
}

pub fn consumer_group(fields: &Fields) -> Result<&str, RequestError> {
    names::check_group(fields.field("consumerGroup").text()?)
}

#[derive(Clone, Copy, Debug)]
pub struct PullRequest<'a> {
    pub group: &'a str,
    pub queue: QueueName<'a>,
    pub offset: u64,
    pub messages_max: usize,
    pub bytes_max: usize,
    pub commit: Option<u64>,
    /// How long the pull may wait for a message.
    pub hold: Duration,
    pub subscription: PullSubscription<'a>,
}

#[derive(Clone, Copy, Debug)]
pub enum PullSubscription<'a> {
    Own {
        kind: &'a str,
        expression: &'a str,
    },
    /// The group's, at this version or later. The pull's `expressionType` means nothing then: Go always says TAG.
    Group {
        version: i64,
    },
}

impl<'a> PullRequest<'a> {
    pub fn decode(fields: &'a Fields) -> Result<PullRequest<'a>, RequestError> {
        let flag: i32 = fields.field("sysFlag").number()?;
        // These are signed in RocketMQ, which takes any value.
        let unsigned = |name| fields.field(name).number::<i64>().map(|number| u64::try_from(number).ok());
        let messages_max = unsigned("maxMsgNums")?.unwrap_or(0).max(1) as usize;
        let commit = if flag & FLAG_COMMIT == 0 { None } else { unsigned("commitOffset")? };
        let hold_ms = if flag & FLAG_HOLD == 0 { 0 } else { unsigned("suspendTimeoutMillis")?.unwrap_or(0) };
        let subscription = if flag & FLAG_SUBSCRIPTION == 0 {
            PullSubscription::Group { version: fields.field("subVersion").number_or(0)? }
        } else {
            let expression = fields.field("subscription").value.unwrap_or("");
            if fields.is_lossy && expression.contains(char::REPLACEMENT_CHARACTER) {
                // Stored tags are UTF-8. The client would compare them with its own bytes, and drop every message.
                let remark = format!("the subscription {} is not UTF-8", excerpt(expression));
                return Err(ErrorKind::BadFilter.because(remark));
            }
            PullSubscription::Own { kind: fields.field("expressionType").value.unwrap_or(""), expression }
        };
        let bytes_max = usize::try_from(fields.field("maxMsgBytes").number_or(0i64)?).ok();
        Ok(PullRequest {
            group: consumer_group(fields)?,
            queue: QueueName::decode(fields)?,
            offset: unsigned("queueOffset")?.unwrap_or(0),
            messages_max,
            bytes_max: bytes_max.filter(|&bytes| bytes > 0).unwrap_or(usize::MAX),
            commit,
            hold: Duration::from_millis(hold_ms),
            subscription,
        })
    }
}

/// What every pull's answer says about the queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PullOffsets {
    pub next: u64,
    pub min: u64,
    pub max: u64,
}

impl PullOffsets {
    pub fn encode<'a>(&self, answer: Command<'a>) -> Command<'a> {
        answer
            .number("nextBeginOffset", self.next)
            .number("minOffset", self.min)
            .number("maxOffset", self.max)
            .number("suggestWhichBrokerId", 0)
    }

    pub fn decode(fields: &Fields) -> Result<PullOffsets, RequestError> {
        Ok(PullOffsets {
            next: fields.field("nextBeginOffset").number()?,
            min: fields.field("minOffset").number()?,
            max: fields.field("maxOffset").number()?,
        })
    }
}
