//! A message with all that its broker knows of it.

use std::borrow::Cow;
use std::net::SocketAddr;

use crate::client::raw::inflate;
use crate::client::{Error, Result};
use crate::message::properties::{self, *};
use crate::message::{Message, Place, push_offset_id};

/// Properties that have had their effect on a stored message, or that brokers and clients put there on its way. On a
/// copy they would act again, or be false.
pub const SPENT_PROPERTIES: &[&[u8]] = &[
    CLUSTER,
    DELAY,
    TIMER_DELAY_SECONDS,
    TIMER_DELAY_MS,
    TIMER_DELIVER_MS,
    TIMER_DUE_MS,
    TIMER_FIRED_FOR,
    IS_HALF,
    PRODUCER_GROUP,
    CHECK_AFTER_SECONDS,
    CHECK_COUNT,
    REAL_TOPIC,
    REAL_QUEUE,
    b"TIMER_ENQUEUE_MS",
    b"TIMER_DEQUEUE_MS",
    b"TIMER_ROLL_TIMES",
    b"__transactionId__",
    b"MSG_REGION",
    b"TRACE_ON",
    b"WAIT",
    b"MIN_OFFSET",
    b"MAX_OFFSET",
    b"CONSUME_START_TIME",
    b"RECONSUME_TIME",
    b"MAX_RECONSUME_TIMES",
];

/// An owned copy of a stored message with every field of its record, as the command line prints it and sends it again.
/// Applications get the smaller `StoredMessage`.
#[derive(Debug)]
pub struct Stored {
    pub broker: String,
    pub topic: String,
    pub place: Place,
    pub store_host: SocketAddr,
    pub born_ms: i64,
    pub reconsume_times: i32,
    pub user_flag: i32,
    pub system_flag: i32,
    pub properties: Vec<u8>,
    /// Its wire form, so that a body is inflated only when it is wanted.
    encoded: Vec<u8>,
}

impl Stored {
    pub fn new(broker: &str, message: &Message) -> Stored {
        let (draft, mut encoded) = (message.draft(), Vec::new());
        draft.encode(&mut encoded);
        Stored {
            broker: broker.to_owned(),
            topic: draft.topic.to_owned(),
            place: message.place(),
            store_host: message.store_host(),
            born_ms: draft.born_ms,
            reconsume_times: draft.reconsume_times,
            user_flag: draft.user_flag,
            system_flag: draft.system_flag,
            properties: message.properties.to_vec(),
            encoded,
        }
    }

    /// The messages in an answer's body.
    pub(super) fn decode_all(broker: &str, mut body: &[u8]) -> Result<Vec<Stored>> {
        let mut messages = Vec::new();
        while !body.is_empty() {
            let message = Message::decode(&mut body).ok_or_else(|| Error::Malformed("a message".into()))?;
            messages.push(Stored::new(broker, &message));
        }
        Ok(messages)
    }

    pub fn property(&self, name: &[u8]) -> Option<Cow<'_, str>> {
        properties::get(&self.properties, name).map(String::from_utf8_lossy)
    }

    pub fn keys(&self) -> Vec<String> {
        let keys = self.property(KEYS).unwrap_or_default();
        keys.split(' ').filter(|key| !key.is_empty()).map(str::to_owned).collect()
    }

    /// As its unique key, or among its keys.
    pub fn has_key(&self, key: &str) -> bool {
        self.property(UNIQUE_KEY).is_some_and(|id| id == key) || self.keys().iter().any(|it| it == key)
    }

    pub fn offset_id(&self) -> String {
        let mut id = Vec::new();
        push_offset_id(&mut id, self.store_host, self.place.physical_offset);
        String::from_utf8_lossy(&id).into_owned()
    }

    /// The body as it was produced.
    pub fn body(&self) -> Result<Vec<u8>> {
        let offset = self.place.queue_offset.0;
        inflate(&self.message())
            .map_err(|cause| Error::Malformed(format!("the body at offset {offset}: {cause}")))
    }

    /// Compressed, if the producer did that.
    pub(super) fn stored_body(&self) -> &[u8] {
        self.message().body
    }

    fn message(&self) -> Message<'_> {
        Message::decode(&mut &self.encoded[..]).expect("it was encoded from a whole message")
    }
}
