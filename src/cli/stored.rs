//! Formats a stored message as JSON or as text, in the same way for every command that shows one.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::print;
use crate::client::messages::Stored;
use crate::message::properties::{self, KEYS, TAGS, UNIQUE_KEY};

const EXCERPT_CHARS: usize = 60;

/// The JSON fields that say where and when a message was stored. `kerolox send` ignores them in its input.
pub const PLACE_FIELDS: [&str; 10] =
    ["id", "offset_id", "topic", "broker", "queue", "offset", "born_ms", "store_ms", "retries", "resent"];

pub fn json(message: &Stored) -> anyhow::Result<Value> {
    let mut value = json!({
        "id": message.property(UNIQUE_KEY),
        "offset_id": message.offset_id(),
        "topic": message.topic,
        "broker": message.broker,
        "queue": message.place.queue_id,
        "offset": message.place.queue_offset,
        "born_ms": message.born_ms,
        "store_ms": message.place.store_ms,
        "retries": message.reconsume_times,
        "tag": message.property(TAGS),
        "keys": message.keys(),
        "properties": all_properties(message),
    });
    let body = message.body()?;
    match str::from_utf8(&body) {
        Ok(text) => value["body"] = text.into(),
        Err(_) => value["body_base64"] = BASE64_STANDARD.encode(&body).into(),
    }
    Ok(value)
}

pub fn print_in_full(message: &Stored) -> anyhow::Result<()> {
    let text = |name| message.property(name).unwrap_or_default().into_owned();
    let place = message.place;
    let mut rows = vec![
        ("Id", text(UNIQUE_KEY)),
        ("Offset id", message.offset_id()),
        ("Topic", message.topic.clone()),
        ("Place", format!("{}, queue {}, offset {}", message.broker, place.queue_id, place.queue_offset)),
        ("Stored", print::time(Some(place.store_ms))),
        ("Retries", message.reconsume_times.to_string()),
        ("Tag", text(TAGS)),
        ("Keys", text(KEYS)),
    ];
    for (name, value) in all_properties(message) {
        if ![UNIQUE_KEY, TAGS, KEYS].contains(&name.as_bytes()) {
            rows.push(("Property", format!("{name}={value}")));
        }
    }
    for (label, value) in rows.into_iter().filter(|(_, value)| !value.is_empty()) {
        print::line(format!("{label:<10} {}", print::escaped(&value)))?;
    }
    let body = message.body()?;
    let size = print::count(body.len() as u64, "byte");
    match str::from_utf8(&body) {
        Ok(text) => print::line(format!("Body       {size}\n{text}")),
        Err(_) => print::line(format!("Body       {size}, in base64\n{}", BASE64_STANDARD.encode(&body))),
    }
}

/// Returns the start of the body, for a table.
pub fn excerpt(message: &Stored) -> String {
    let Ok(body) = message.body() else { return "(cannot be inflated)".into() };
    let Ok(text) = str::from_utf8(&body) else {
        return format!("({}, not text)", print::count(body.len() as u64, "byte"));
    };
    match text.char_indices().nth(EXCERPT_CHARS) {
        Some((cut, _)) => format!("{}...", &text[..cut]),
        None => text.into(),
    }
}

fn all_properties(message: &Stored) -> BTreeMap<String, String> {
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    properties::iter(&message.properties).map(|(name, value)| (text(name), text(value))).collect()
}
