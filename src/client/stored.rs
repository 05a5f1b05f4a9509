//! A message as an application gets it from a broker.

use std::fmt;
use std::sync::Arc;
use std::time::SystemTime;

use super::raw::inflate;
use super::{Error, system_time};
use crate::message::{Message, Place, properties};
use crate::model::names;

/// A message that a broker has delivered, or asks about.
#[derive(Clone)]
pub struct StoredMessage {
    topic: String,
    broker: Arc<str>,
    place: Place,
    born_ms: i64,
    retries: u32,
    properties: String,
    body: Vec<u8>,
}

impl StoredMessage {
    /// `more_retries` are those that the broker knows nothing of.
    pub(super) fn new(message: &Message, broker: Arc<str>, more_retries: u32) -> Result<Self, Error> {
        let (draft, place) = (message.draft(), message.place());
        let body = inflate(message).map_err(|cause| {
            let Place { queue_id, queue_offset, .. } = place;
            let topic = draft.topic;
            Error::Malformed(format!(
                "the body at offset {queue_offset} of {topic}, queue {queue_id}: {cause}"
            ))
        })?;
        let topic = match message.text(properties::RETRY_TOPIC) {
            first if !first.is_empty() && draft.topic.starts_with(names::RETRY_PREFIX) => first,
            _ => draft.topic,
        };
        Ok(StoredMessage {
            topic: topic.to_owned(),
            broker,
            place,
            born_ms: draft.born_ms,
            retries: more_retries.saturating_add(draft.reconsume_times.try_into().unwrap_or(0)),
            properties: String::from_utf8_lossy(message.properties).into_owned(),
            body,
        })
    }

    /// The id in the producer's [`Receipt`](super::Receipt). It stays the same through resends and retries. Messages
    /// in a Go producer's batch may have none.
    pub fn id(&self) -> Option<&str> {
        self.text(properties::UNIQUE_KEY)
    }

    /// The topic that it was sent to, even if it came back through the group's retry topic.
    pub fn topic(&self) -> &str {
        &self.topic
    }

    /// Inflated, if the producer compressed it.
    pub fn body(&self) -> &[u8] {
        &self.body
    }

    /// See [`Message::tag`](super::Message::tag).
    pub fn tag(&self) -> Option<&str> {
        self.text(properties::TAGS)
    }

    /// See [`Message::lookup_key`](super::Message::lookup_key).
    pub fn lookup_keys(&self) -> impl Iterator<Item = &str> {
        self.text(properties::KEYS).unwrap_or_default().split(' ').filter(|key| !key.is_empty())
    }

    /// One of the [`properties`](Self::properties).
    pub fn property(&self, name: &str) -> Option<&str> {
        self.text(name.as_bytes())
    }

    /// Names and values: the producer's, and those that the protocol adds.
    pub fn properties(&self) -> impl Iterator<Item = (&str, &str)> {
        properties::iter(self.properties.as_bytes())
            .filter_map(|(name, value)| str::from_utf8(name).ok().zip(str::from_utf8(value).ok()))
    }

    /// How often the group has tried it before. A repeat after a crash or a rebalance does not count.
    pub fn retries(&self) -> u32 {
        self.retries
    }

    /// The name of the broker that holds it.
    pub fn broker(&self) -> &str {
        &self.broker
    }

    /// Its queue on that broker. For a message that came back, this is a queue of the retry topic.
    pub fn queue(&self) -> u32 {
        self.place.queue_id
    }

    /// Its place in that queue.
    pub fn offset(&self) -> u64 {
        self.place.queue_offset.0
    }

    /// When it was sent, by the producer's clock.
    pub fn sent_at(&self) -> SystemTime {
        system_time(self.born_ms)
    }

    /// When it was stored, by the broker's clock.
    pub fn stored_at(&self) -> SystemTime {
        system_time(self.place.store_ms)
    }

    pub(super) fn text(&self, name: &[u8]) -> Option<&str> {
        str::from_utf8(properties::get(self.properties.as_bytes(), name)?).ok()
    }
}

impl fmt::Debug for StoredMessage {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("StoredMessage")
            .field("id", &self.id())
            .field("topic", &self.topic)
            .field("broker", &self.broker)
            .field("queue", &self.queue())
            .field("offset", &self.offset())
            .field("body_bytes", &self.body.len())
            .finish_non_exhaustive()
    }
}
