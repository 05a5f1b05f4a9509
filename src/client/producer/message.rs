//! A message before it is sent.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use crate::client::{Error, StoredMessage, epoch_ms};
use crate::message::{BODY_BYTES_MAX, properties};
use crate::model::java;
use crate::model::{excerpt, names};

/// Properties that a method of [`Message`] sets, or that would mislead a broker or a consumer.
const RESERVED: [&[u8]; 13] = [
    properties::TAGS,
    properties::KEYS,
    properties::UNIQUE_KEY,
    properties::DELAY,
    properties::TIMER_DELAY_SECONDS,
    properties::TIMER_DELAY_MS,
    properties::TIMER_DELIVER_MS,
    properties::TIMER_DUE_MS,
    properties::IS_HALF,
    properties::PRODUCER_GROUP,
    properties::REAL_TOPIC,
    properties::RETRY_TOPIC,
    WAIT,
];
/// `false` would let Apache's broker answer before it has synced.
const WAIT: &[u8] = b"WAIT";

/// A message to send. Its rules are checked when it is sent.
///
/// The broker refuses a body over its `--max-message-size`, which is 4 MiB by default and under 8 MiB at most. All else
/// together is limited to 32 KiB. No text may be empty or hold the bytes 1 or 2.
///
/// ```
/// use std::time::Duration;
///
/// let reminder = kerolox::client::Message::new("orders", "still unpaid?")
///     .tag("reminder")
///     .property("region", "eu")
///     .queue_key("order-17")
///     .delay(Duration::from_secs(1800));
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Message {
    pub(super) topic: String,
    pub(super) body: Vec<u8>,
    pub(super) queue_key: Option<QueueKey>,
    tag: Option<String>,
    lookup_keys: Vec<String>,
    properties: BTreeMap<String, String>,
    delay: Option<Delay>,
    pub(super) requester: Option<Box<Requester>>,
}

/// Who waits for a reply, as the request has said.
#[derive(Clone, Debug)]
pub(super) struct Requester {
    /// The broker that stored the request. It is certain to know the requester, so the reply goes there if it can.
    pub broker: String,
    client_id: String,
    correlation_id: String,
    timeout_ms: Option<String>,
}

impl Requester {
    fn properties(&self) -> impl Iterator<Item = (&[u8], &str)> {
        let always = [
            (properties::MESSAGE_TYPE, "reply"),
            (properties::REPLY_TO, &self.client_id),
            (properties::CORRELATION_ID, &self.correlation_id),
        ];
        always.into_iter().chain(self.timeout_ms.as_deref().map(|ms| (properties::REQUEST_TIMEOUT_MS, ms)))
    }
}

/// The three ways in which a [`Message`] can ask to be delivered later.
#[derive(Clone, Copy, Debug)]
enum Delay {
    For(Duration),
    Until(SystemTime),
    Level(u8),
}

impl Message {
    /// A message with nothing but a body.
    pub fn new(topic: impl Into<String>, body: impl Into<Vec<u8>>) -> Message {
        Message {
            topic: topic.into(),
            body: body.into(),
            queue_key: None,
            tag: None,
            lookup_keys: Vec::new(),
            properties: BTreeMap::new(),
            delay: None,
            requester: None,
        }
    }

    /// The reply to a message that was sent with [`Producer::request`](super::Producer::request), or with Java's
    /// `request`. Fails if the message is no request. Any producer can [`send`](super::Producer::send) the reply.
    ///
    /// That send succeeds once the broker has pushed the reply to the requester. If the requester has gone, it fails
    /// with code 1. A reply cannot be delayed, batched or part of a transaction.
    ///
    /// ```no_run
    /// use kerolox::client::{Consumer, Error, Message, Producer};
    ///
    /// # async fn run(mut consumer: Consumer, producer: Producer) -> Result<(), Error> {
    /// let request = consumer.recv().await?;
    /// producer.send(&Message::reply_to(&request, "in stock")?).await?;
    /// request.ack();
    /// # Ok(())
    /// # }
    /// ```
    pub fn reply_to(request: &StoredMessage, body: impl Into<Vec<u8>>) -> Result<Message, Error> {
        let required = |name| {
            request.text(name).map(str::to_owned).ok_or_else(|| {
                let name = String::from_utf8_lossy(name);
                Error::Invalid(format!("the message is no request: it lacks the property {name}"))
            })
        };
        let requester = Requester {
            broker: request.broker().to_owned(),
            client_id: required(properties::REPLY_TO)?,
            correlation_id: required(properties::CORRELATION_ID)?,
            timeout_ms: request.text(properties::REQUEST_TIMEOUT_MS).map(str::to_owned),
        };
        let topic = names::reply_topic(&required(properties::CLUSTER)?);
        Ok(Message { requester: Some(Box::new(requester)), ..Message::new(topic, body) })
    }

    /// Sets the one label that [`Filter::tags`](crate::client::Filter::tags) selects by.
    pub fn tag(self, tag: impl Into<String>) -> Message {
        Message { tag: Some(tag.into()), ..self }
    }

    /// Sets a property, which [`Filter::sql`](crate::client::Filter::sql) can select by. Names with a meaning in the
    /// protocol, such as `TAGS` and `DELAY`, are refused.
    pub fn property(mut self, name: impl Into<String>, value: impl Into<String>) -> Message {
        self.properties.insert(name.into(), value.into());
        self
    }

    /// Adds a word, without spaces, that tools can find the message by. It has no effect on the queue.
    pub fn lookup_key(mut self, key: impl Into<String>) -> Message {
        self.lookup_keys.push(key.into());
        self
    }

    /// Sends it to the queue of this key, instead of the next in turn. Messages with one key stay in order if each
    /// send is awaited before the next begins.
    pub fn queue_key(self, key: impl Into<QueueKey>) -> Message {
        Message { queue_key: Some(key.into()), ..self }
    }

    /// Delivers it no sooner than this long after it is stored. Like the two methods below, it replaces an earlier
    /// delay.
    pub fn delay(self, delay: Duration) -> Message {
        Message { delay: Some(Delay::For(delay)), ..self }
    }

    /// Delivers it no sooner than this, by the broker's clock.
    pub fn deliver_at(self, time: SystemTime) -> Message {
        Message { delay: Some(Delay::Until(time)), ..self }
    }

    /// Delays it by one of the broker's levels, by default from 1 (a second) to 18 (two hours). A higher level than
    /// the broker has means its last. RocketMQ 4 knows no other delay.
    pub fn delay_level(self, level: u8) -> Message {
        Message { delay: Some(Delay::Level(level)), ..self }
    }

    pub(super) fn is_delayed(&self) -> bool {
        self.delay.is_some()
    }

    pub(super) fn is_reply(&self) -> bool {
        self.requester.is_some()
    }

    /// Checks the message, and gives its properties as they travel. `added` are those that make it a request or the
    /// half of a transaction.
    pub(super) fn encode_properties(&self, id: &str, added: &[(&[u8], &str)]) -> Result<String, Error> {
        self.check()?;
        let mut out = Vec::with_capacity(128);
        properties::push(&mut out, properties::UNIQUE_KEY, id.as_bytes());
        properties::push(&mut out, WAIT, b"true");
        if let Some(tag) = &self.tag {
            properties::push(&mut out, properties::TAGS, tag.as_bytes());
        }
        if !self.lookup_keys.is_empty() {
            properties::push(&mut out, properties::KEYS, self.lookup_keys.join(" ").as_bytes());
        }
        match self.delay {
            Some(Delay::For(delay)) => {
                // Any more could overflow in a broker, which would then deliver at once instead of refusing.
                let ms = delay.as_nanos().div_ceil(1_000_000).min(1 << 60);
                properties::push_number(&mut out, properties::TIMER_DELAY_MS, ms);
            }
            Some(Delay::Until(time)) => {
                properties::push_number(&mut out, properties::TIMER_DELIVER_MS, epoch_ms(time));
            }
            Some(Delay::Level(level)) => properties::push_number(&mut out, properties::DELAY, level),
            None => {}
        }
        for (name, value) in added.iter().copied().chain(self.requester.iter().flat_map(|it| it.properties()))
        {
            if let Some(own) = self.properties.keys().find(|own| own.as_bytes() == name) {
                return Err(Error::Invalid(format!(
                    "the property {own} is reserved in requests and replies"
                )));
            }
            properties::push(&mut out, name, value.as_bytes());
        }
        for (name, value) in &self.properties {
            properties::push(&mut out, name.as_bytes(), value.as_bytes());
        }
        properties::check_length(&out, properties::BYTES_MAX).map_err(Error::invalid)?;
        Ok(String::from_utf8(out).expect("it is made of text"))
    }

    fn check(&self) -> Result<(), Error> {
        names::check_topic(&self.topic).map_err(Error::invalid)?;
        let pairs = self.properties.iter().flat_map(|(name, value)| [name, value]);
        let mut texts = pairs.chain(&self.tag).chain(&self.lookup_keys);
        let fault = if self.body.len() > BODY_BYTES_MAX {
            format!("a body is limited to {BODY_BYTES_MAX} bytes")
        } else if let Some(text) = texts.find(|text| text.is_empty() || text.contains(['\u{1}', '\u{2}'])) {
            format!("a tag, key or property cannot be empty or hold the bytes 1 and 2: {}", excerpt(text))
        } else if let Some(key) = self.lookup_keys.iter().find(|key| key.contains(' ')) {
            format!("a lookup key cannot hold a space: {}", excerpt(key))
        } else if let Some(name) = self.properties.keys().find(|name| RESERVED.contains(&name.as_bytes())) {
            format!("the property {name} is reserved for the protocol")
        } else if self.is_reply() && self.is_delayed() {
            "a reply cannot be delayed".into()
        } else if let Some(Delay::Level(0)) = self.delay {
            "delay levels count from 1, so there is no level 0".into()
        } else {
            return Ok(());
        };
        Err(Error::Invalid(fault))
    }
}

/// Picks the queue that Java's `SelectMessageQueueByHash` picks for the same `String`, `Integer` or `Long`, as do
/// Spring's orderly sends.
///
/// The type counts: `"7"` and `7` have different queues. A key moves when the topic's queue count changes, unless the
/// topic is [ordered](crate::client::Admin::create_ordered_topic).
///
/// ```
/// use kerolox::client::QueueKey;
///
/// assert_eq!(QueueKey::from("a"), QueueKey::from(97));
/// assert_ne!(QueueKey::from(-1_i32), QueueKey::from(-1_i64));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct QueueKey(i32);

impl QueueKey {
    pub(super) fn index(self, queues: usize) -> usize {
        self.0.unsigned_abs() as usize % queues
    }
}

impl From<&str> for QueueKey {
    fn from(key: &str) -> QueueKey {
        QueueKey(java::hash(key))
    }
}

impl From<&String> for QueueKey {
    fn from(key: &String) -> QueueKey {
        key.as_str().into()
    }
}

impl From<String> for QueueKey {
    fn from(key: String) -> QueueKey {
        key.as_str().into()
    }
}

impl From<i32> for QueueKey {
    fn from(key: i32) -> QueueKey {
        QueueKey(key)
    }
}

impl From<i64> for QueueKey {
    fn from(key: i64) -> QueueKey {
        QueueKey((key ^ (key >> 32)) as i32)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::client::ErrorKind;

    #[test]
    fn keys_hash_as_in_java() {
        assert_eq!(QueueKey::from("hello"), QueueKey(99_162_322));
        assert_eq!(QueueKey::from("\u{1F600}"), QueueKey(0xD83D * 31 + 0xDE00));
        assert_eq!(QueueKey::from("polygenelubricants"), QueueKey(i32::MIN));
        assert_eq!([-1_i64, 1 << 32, i64::MIN].map(QueueKey::from), [0, 1, i32::MIN].map(QueueKey));
        assert_eq!([i32::MIN, -8, 8].map(|hash| QueueKey(hash).index(7)), [2, 1, 1]);
    }

    #[test]
    fn a_message_that_breaks_a_rule_is_invalid() {
        let plain = || Message::new("t", "body");
        let broken = [
            Message::new("no spaces", "body"),
            Message::new("t", vec![0; BODY_BYTES_MAX + 1]),
            plain().tag("a\u{2}DELAY\u{1}3"),
            plain().property("name", ""),
            plain().property("WAIT", "false"),
            plain().property("name", "v".repeat(properties::BYTES_MAX)),
            plain().lookup_key("two words"),
            plain().delay_level(0),
        ];
        for message in broken {
            assert_eq!(message.encode_properties("id", &[]).unwrap_err().kind(), ErrorKind::Invalid);
        }
        assert!(plain().delay_level(19).encode_properties("id", &[]).unwrap().contains("DELAY\u{1}19"));
    }
}
