//! Parses one line of `--format jsonl`, as a person writes it or as `consume --json` printed it.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD_PAD_INDIFFERENT;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::outgoing::{Due, Metadata};
use crate::cli::stored::PLACE_FIELDS;
use crate::client::messages::SPENT_PROPERTIES;
use crate::message::properties::{KEYS, ORIGIN_ID, RETRY_TOPIC, TAGS, UNIQUE_KEY};
use crate::model::excerpt;
use crate::words::time;

const AS_BODIES: &str = "to send each line as it is, leave out --format jsonl";

/// The fields of a line. Their types are checked afterwards, by code that can name the field in its error.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Fields {
    body: Value,
    body_base64: Value,
    tag: Value,
    keys: Value,
    properties: Value,
    delay: Value,
    deliver_at: Value,
    #[serde(flatten)]
    others: BTreeMap<String, IgnoredAny>,
}

/// Returns the body and the metadata. What the line leaves out, or gives as null, comes from `defaults`.
pub fn parse(line: &[u8], defaults: &Metadata) -> Result<(Vec<u8>, Metadata)> {
    let fields = decode(line)?;
    if let Some(name) = fields.others.keys().find(|name| !PLACE_FIELDS.contains(&name.as_str())) {
        bail!(
            "unknown field {}: use body, body_base64, tag, keys, properties, delay and deliver_at; or, {AS_BODIES}",
            excerpt(name)
        );
    }
    let body = match (fields.body, fields.body_base64) {
        (Value::String(text), Value::Null) => text.into_bytes(),
        (Value::Null, Value::String(text)) => {
            STANDARD_PAD_INDIFFERENT.decode(text).context("body_base64 is not base64")?
        }
        (Value::Null, Value::Null) => bail!("it has no body or body_base64; {AS_BODIES}"),
        (_, Value::Null) => bail!("body must be a string; jq's tojson makes one of other JSON"),
        (Value::Null, _) => bail!("body_base64 must be a string"),
        _ => bail!("it has both body and body_base64: keep one"),
    };
    let mut metadata = defaults.clone();
    let mut properties = properties(fields.properties)?;
    // A line with either of these is a copy of a stored message, so the properties of its first delivery are dropped.
    if fields.others.contains_key("store_ms") || properties.keys().any(|name| name.as_bytes() == UNIQUE_KEY) {
        let spent = [SPENT_PROPERTIES, &[UNIQUE_KEY, RETRY_TOPIC, ORIGIN_ID]].concat();
        properties.retain(|name, _| !spent.contains(&name.as_bytes()));
    }
    let mut take = |name| properties.remove(&*String::from_utf8_lossy(name));
    let (tag, words) = (take(TAGS), take(KEYS));
    metadata.tag = scalar("tag", fields.tag)?.or(tag).or(metadata.tag);
    let keys = keys(fields.keys)?;
    if !keys.is_empty() {
        metadata.keys = keys;
    } else if let Some(words) = words {
        metadata.keys = vec![words];
    }
    metadata.properties.extend(properties);
    let delay = milliseconds("delay", fields.delay, time::duration_ms)?;
    let deliver_at = milliseconds("deliver_at", fields.deliver_at, time::instant_ms)?;
    ensure!(delay.is_none() || deliver_at.is_none(), "it has both delay and deliver_at: keep one");
    metadata.due = delay.map(Due::AfterMs).or(deliver_at.map(Due::AtMs)).or(metadata.due);
    Ok((body, metadata))
}

fn milliseconds(name: &str, value: Value, parse: fn(&str) -> Result<i64, String>) -> Result<Option<i64>> {
    let Some(text) = scalar(name, value)? else { return Ok(None) };
    parse(&text).map(Some).map_err(|cause| anyhow!("{name} is {}: {cause}", excerpt(&text)))
}

fn decode(line: &[u8]) -> Result<Fields> {
    let text = str::from_utf8(line).map_err(|_| anyhow!("it is not UTF-8: save the file as UTF-8"))?;
    if text.trim_start().starts_with('[') {
        bail!("it is an array, and each line must be one object: `jq -c '.[]'` converts it");
    } else if !text.trim_start().starts_with('{') {
        bail!("it is not a JSON object; {AS_BODIES}");
    }
    serde_json::from_str(text).map_err(|error| {
        // The parser has seen only this line, and calls it line 1.
        let cause = error.to_string().replace(" at line 1 column ", " at column ");
        let hint =
            if error.is_eof() { "; each object must be on one line, as `jq -c .` writes it" } else { "" };
        anyhow!("it is not valid JSON: {cause}{hint}")
    })
}

/// Turns a JSON value into text. Clients drop an empty value, so an empty string counts as none.
fn scalar(name: &str, value: Value) -> Result<Option<String>> {
    Ok(match value {
        Value::Null => None,
        Value::String(text) => Some(text).filter(|text| !text.is_empty()),
        Value::Number(number) if number.is_f64() && number.as_f64().is_some_and(|it| it.abs() >= 1e15) => {
            bail!("{name} has too many digits for a JSON number: put it in quotes")
        }
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        Value::Array(_) | Value::Object(_) => bail!("{name} must be a string or a number"),
    })
}

/// Takes a list of keys, or one string with spaces between the keys as RocketMQ has it.
fn keys(value: Value) -> Result<Vec<String>> {
    let Value::Array(items) = value else { return Ok(scalar("keys", value)?.into_iter().collect()) };
    let keys: Vec<_> =
        items.into_iter().filter_map(|item| scalar("a key", item).transpose()).collect::<Result<_, _>>()?;
    match keys.iter().find(|key| key.trim().contains(' ')) {
        Some(key) => bail!("the key {} has a space, which would make two keys of it", excerpt(key)),
        None => Ok(keys),
    }
}

fn properties(value: Value) -> Result<BTreeMap<String, String>> {
    let pairs = match value {
        Value::Null => return Ok(BTreeMap::new()),
        Value::Object(pairs) => pairs,
        _ => bail!("properties must be an object, such as {{\"region\":\"eu\"}}"),
    };
    let mut properties = BTreeMap::new();
    for (name, value) in pairs {
        let value = scalar("its value", value).with_context(|| format!("property {}", excerpt(&name)))?;
        properties.extend(value.map(|value| (name, value)));
    }
    Ok(properties)
}
