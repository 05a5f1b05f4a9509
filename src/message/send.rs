//! What a producer hands over: one message, or a batch of them packed into one body.

use super::bytes::{take, take_counted, take_i32};
use super::properties;
use crate::model::{ErrorKind, Result};

/// One send, as any front end decodes it. It borrows from the bytes that were received.
#[derive(Clone, Copy, Debug)]
pub struct SendRequest<'a> {
    pub topic: &'a str,
    /// How many queues the sender would like, if this send creates the topic.
    pub queues_if_new: u32,
    /// `None` leaves the choice to the broker.
    pub queue_id: Option<u32>,
    pub system_flag: i32,
    pub born_ms: i64,
    pub reconsume_times: i32,
    /// For a send to a retry topic. `None` takes the group's.
    pub retries_max: Option<i32>,
    /// The sender takes it for a half message.
    pub is_prepared: bool,
    /// Only a half message and a reply need it.
    pub producer_group: Option<&'a str>,
    pub is_batch: bool,
    /// The message, or a batch's packed ones.
    pub single: Item<'a>,
}

/// What differs between the messages of a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Item<'a> {
    pub user_flag: i32,
    pub body: &'a [u8],
    pub properties: &'a [u8],
}

impl<'a> SendRequest<'a> {
    /// The messages: one, or those packed in a batch's body. Nothing follows an error.
    pub fn items(&self) -> impl Iterator<Item = Result<Item<'a>>> + use<'a> {
        let (is_batch, single) = (self.is_batch, self.single);
        let mut rest = Some(single.body);
        std::iter::from_fn(move || {
            let mut packed = rest.take()?;
            if !is_batch {
                return Some(Ok(single));
            }
            let item = unpack(&mut packed);
            rest = (item.is_some() && !packed.is_empty()).then_some(packed);
            Some(item.ok_or_else(|| {
                ErrorKind::IllegalMessage.because("the batch is empty or its lengths do not add up")
            }))
        })
    }
}

/// `i32 size | i32 0 | i32 0 | i32 flag | i32 length + body | i16 length + properties`
///
/// Like RocketMQ, this goes by the two lengths and does not read the size.
fn unpack<'a>(packed: &mut &'a [u8]) -> Option<Item<'a>> {
    take(packed, 12)?;
    Some(Item {
        user_flag: take_i32(packed)?,
        body: take_counted::<4>(packed)?,
        properties: take_counted::<2>(packed)?,
    })
}

impl Item<'_> {
    /// Appends this as one entry of a batch's body.
    pub fn pack(&self, out: &mut Vec<u8>) {
        let size = 22 + self.body.len() + self.properties.len();
        for number in [size as i32, 0, 0, self.user_flag, self.body.len() as i32] {
            out.extend_from_slice(&number.to_be_bytes());
        }
        out.extend_from_slice(self.body);
        out.extend_from_slice(&(self.properties.len() as u16).to_be_bytes());
        out.extend_from_slice(self.properties);
    }
}

/// What the broker needs to know of a message's properties before it stores them.
#[derive(Clone, Copy, Debug, Default)]
pub struct Inspection<'a> {
    pub unique_key: Option<&'a [u8]>,
    pub cluster: Option<&'a [u8]>,
    /// It may ask for something other than delivery now: see [`super::schedule`].
    pub may_wait: bool,
}

pub fn inspect(properties: &[u8]) -> Inspection<'_> {
    let mut found = Inspection::default();
    for (name, value) in properties::iter(properties) {
        match name {
            properties::UNIQUE_KEY => found.unique_key = Some(value),
            properties::CLUSTER => found.cluster = Some(value),
            properties::DELAY
            | properties::TIMER_DELAY_SECONDS
            | properties::TIMER_DELAY_MS
            | properties::TIMER_DELIVER_MS
            | properties::IS_HALF => found.may_wait = true,
            _ => {}
        }
    }
    found
}
