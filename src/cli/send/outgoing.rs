//! Builds a message that is ready to send. It is first checked for all that a broker would refuse, so that a bad line
//! stops the command before any later line is sent.

use std::collections::BTreeMap;

use anyhow::{Result, bail};

use crate::client::unique_id;
use crate::message::properties::{self, *};
use crate::message::schedule::Context;
use crate::message::send::inspect;
use crate::message::{DelayLevels, Schedule};
use crate::model::excerpt;
use crate::words::time;

/// Leaves room for the properties that a broker adds.
const PROPERTY_BYTES_MAX: usize = properties::BYTES_MAX - 512;

/// All of a message but its body.
#[derive(Clone, Default)]
pub struct Metadata {
    pub tag: Option<String>,
    pub keys: Vec<String>,
    pub properties: BTreeMap<String, String>,
    pub due: Option<Due>,
}

/// When a delayed message is to be delivered.
#[derive(Clone, Copy)]
pub enum Due {
    AfterMs(i64),
    AtMs(i64),
}

/// A checked message with its id, and with its properties encoded.
pub struct Outgoing {
    pub id: String,
    pub body: Vec<u8>,
    pub properties: Vec<u8>,
    /// The broker will deliver the message later.
    pub is_delayed: bool,
    /// The message names a time, even if a past one, and so cannot be in a batch.
    pub is_timed: bool,
}

impl Outgoing {
    pub fn new(topic: &str, body: Vec<u8>, metadata: &Metadata) -> Result<Outgoing> {
        let id = unique_id();
        let keys = metadata.keys.join(" ");
        let mut pairs: Vec<_> =
            metadata.properties.iter().map(|(name, value)| (name.as_bytes(), &**value)).collect();
        // The tag and the keys replace any property of the same name.
        for (name, value) in [(TAGS, metadata.tag.as_deref().unwrap_or_default()), (KEYS, &keys)] {
            if !value.is_empty() {
                pairs.retain(|(other, _)| *other != name);
                pairs.push((name, value));
            }
        }
        let mut text = Vec::with_capacity(128);
        for (name, value) in pairs {
            let shown = || excerpt(&String::from_utf8_lossy(name));
            match name {
                _ if name.is_empty() => bail!("a property needs a name"),
                _ if name.iter().chain(value.as_bytes()).any(|byte| matches!(byte, 1 | 2)) => {
                    bail!("a tag, key or property cannot hold the bytes 1 and 2, as {} does", shown())
                }
                UNIQUE_KEY | IS_HALF => bail!("the property {} cannot be set here: leave it out", shown()),
                DELAY | TIMER_DELAY_SECONDS | TIMER_DELAY_MS | TIMER_DELIVER_MS | TIMER_DUE_MS
                    if metadata.due.is_some() =>
                {
                    bail!("the property {} competes with the delay or delivery time: give only one", shown())
                }
                _ => properties::push(&mut text, name, value.as_bytes()),
            }
        }
        properties::push(&mut text, UNIQUE_KEY, id.as_bytes());
        properties::push(&mut text, b"WAIT", b"true");
        match metadata.due {
            Some(Due::AfterMs(0)) | None => {}
            Some(Due::AfterMs(ms)) => properties::push_number(&mut text, TIMER_DELAY_MS, ms),
            Some(Due::AtMs(ms)) => properties::push_number(&mut text, TIMER_DELIVER_MS, ms),
        }
        properties::check_length(&text, PROPERTY_BYTES_MAX)?;
        let is_timed = inspect(&text).may_wait;
        let is_delayed = is_timed && {
            // A message with a level waits, whatever the broker's levels are.
            let context =
                Context { now_ms: time::now_ms(), levels: &DelayLevels::default(), prepared_by: None };
            Schedule::of(topic, &text, context)?.is_some()
        };
        Ok(Outgoing { id, body, properties: text, is_delayed, is_timed })
    }
}
