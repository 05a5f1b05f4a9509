//! Keeps a message within its limits when the broker or a consumer has added properties to it.
//!
//! Clients read the length of the properties as a signed 16-bit number, so there is no room beyond 32,767 bytes. A
//! message that was accepted near that limit must still be retried, delayed and made a dead letter. Its copy then goes
//! without some of the notes that brokers and clients add. The producer's own properties always stay.

use crate::log::record::ENVELOPE_BYTES;
use crate::message::Draft;
use crate::message::properties::{self, CLUSTER, DELAY, ORIGIN_ID, REAL_QUEUE, REAL_TOPIC, RETRY_TOPIC};
use crate::model::names;

/// The most by which a half message's record, or its properties, can grow on release or in a check.
pub const RELEASE_GROWTH_BYTES: usize = 64;

/// The notes that a message can do without, the least useful first.
const DISPENSABLE: [&[u8]; 14] = [
    b"MIN_OFFSET",
    b"MAX_OFFSET",
    b"CONSUME_START_TIME",
    b"MSG_REGION",
    b"TRACE_ON",
    b"WAIT",
    b"RECONSUME_TIME",
    b"MAX_RECONSUME_TIMES",
    REAL_QUEUE,
    CLUSTER,
    DELAY,
    REAL_TOPIC,
    ORIGIN_ID,
    properties::TIMER_FIRED_FOR,
];

/// The topic and the properties with which a message is stored.
pub struct Fitted<'a> {
    pub topic: &'a str,
    pub properties: Vec<u8>,
}

/// Whether clients can read the message's properties, and its record takes at most `record_bytes_max`.
pub fn fits(message: &Draft, record_bytes_max: usize) -> bool {
    let record_bytes = ENVELOPE_BYTES + message.encoded_bytes() + size_of::<u64>();
    message.properties.len() <= properties::BYTES_MAX && record_bytes <= record_bytes_max
}

/// Leaves out notes until the message [`fits`], or none is left. A copy of a stored message always fits in the end.
pub fn fit<'a>(message: &Draft<'a>, record_bytes_max: usize) -> Fitted<'a> {
    let mut fitted = Fitted { topic: message.topic, properties: message.properties.to_vec() };
    for name in DISPENSABLE {
        if fitted.fits(message, record_bytes_max) {
            return fitted;
        }
        fitted.remove(name);
    }
    // Consumers put `RETRY_TOPIC` in the place of a retry's topic, so the message can carry it there to begin with.
    if !fitted.fits(message, record_bytes_max)
        && names::is_group_topic(message.topic)
        && let Some(first_topic) = properties::get(message.properties, RETRY_TOPIC)
    {
        fitted.remove(RETRY_TOPIC);
        if let Ok(first_topic) = str::from_utf8(first_topic)
            && (names::check_topic(first_topic).is_ok() || names::RESERVED_TOPICS.contains(&first_topic))
        {
            fitted.topic = first_topic;
        }
    }
    fitted
}

impl Fitted<'_> {
    fn fits(&self, message: &Draft, record_bytes_max: usize) -> bool {
        fits(&Draft { topic: self.topic, properties: &self.properties, ..*message }, record_bytes_max)
    }

    fn remove(&mut self, name: &[u8]) {
        self.properties = properties::without(&self.properties, &[name]);
        // The last separator is optional, and the producer may have done without it.
        self.properties.pop();
    }
}
