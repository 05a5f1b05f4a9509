//! The handle by which a broker knows a lease.
//!
//! The client puts it together from the answer to its receive, and sends it back as eight words:
//!
//! ```text
//! start offset | time of the grant | its length | token | retry mark | broker | queue | offset
//! ```
//!
//! Kerolox reads only the token. Apache's broker copies a message whose lease has ended to a retry topic, and hands the
//! copy out under the name of the first topic. The retry mark then says which topic the queue and the offset are in.

use crate::client::raw::Response;
use crate::client::{Error, Result};
use crate::message::{Message, properties};
use crate::model::names;
use crate::wire::Command;

const MARK_WORD: usize = 4;

/// What the leases of one answer share. A change of a lease's time gives it a new one.
#[derive(Clone, Copy)]
pub struct Grant {
    time_ms: i64,
    invisible_ms: i64,
    token: i32,
}

impl Grant {
    pub fn decode(response: &Response) -> Result<Grant> {
        Ok(Grant {
            time_ms: response.number("popTime")?,
            invisible_ms: response.number("invisibleTime")?,
            token: response.number("reviveQid")?,
        })
    }
}

/// Names one lease of one message.
pub struct Handle {
    /// The topic that really holds the message.
    topic: String,
    queue_id: u32,
    offset: u64,
    /// Where the broker began to read this queue for the answer.
    start_offset: u64,
    grant: Grant,
}

impl Handle {
    /// `response` is the answer that has brought the message to `group`.
    pub fn new(message: &Message, response: &Response, group: &str) -> Result<Handle> {
        let (place, topic) = (message.place(), message.draft().topic);
        let (queue_id, offset, grant) = (place.queue_id, place.queue_offset.0, Grant::decode(response)?);
        let mut handle = Handle { topic: topic.to_owned(), queue_id, offset, start_offset: offset, grant };
        let Some(starts) = response.header.fields.field("startOffsetInfo").value else { return Ok(handle) };

        let own_handle = message.text(properties::LEASE_HANDLE);
        match own_handle.split(' ').nth(MARK_WORD) {
            Some("1") => handle.topic = format!("{}_{topic}", names::retry_topic(group)),
            Some("2") => handle.topic = format!("{}+{topic}", names::retry_topic(group)),
            _ => {}
        }
        // Each entry of the list is a retry mark, a queue and a start offset.
        let key = format!("{} {queue_id} ", handle.retry_mark());
        let start = starts.split(';').find_map(|entry| entry.strip_prefix(&key));
        let start = start.or(own_handle.split(' ').next()).and_then(|start| start.parse().ok());
        handle.start_offset = start.ok_or_else(|| {
            Error::Malformed(format!("the lease of offset {offset} of {topic}, queue {queue_id}"))
        })?;
        Ok(handle)
    }

    /// Takes up the grant that a change of the lease's time has returned.
    pub fn renew(&mut self, grant: Grant) {
        (self.grant, self.start_offset) = (grant, self.offset);
    }

    pub fn encode<'a>(&self, command: Command<'a>, broker: &str) -> Command<'a> {
        let Handle { topic, queue_id, offset, start_offset, grant } = self;
        let (Grant { time_ms, invisible_ms, token }, mark) = (grant, self.retry_mark());
        let words =
            format!("{start_offset} {time_ms} {invisible_ms} {token} {mark} {broker} {queue_id} {offset}");
        let command = command.text("bname", broker).text("topic", topic).number("queueId", *queue_id);
        command.number("offset", *offset).text("extraInfo", &words)
    }

    fn retry_mark(&self) -> u8 {
        match self.topic.strip_prefix(names::RETRY_PREFIX) {
            None => 0,
            Some(rest) if rest.contains('+') => 2,
            Some(_) => 1,
        }
    }
}
