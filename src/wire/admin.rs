//! The fields and bodies of admin requests. Some of their maps have objects as keys, which no JSON library writes or
//! reads by itself.

use std::collections::BTreeMap;

use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

use super::broker_config;
use super::header::Fields;
use super::retry_policy::GroupRetryPolicy;
use crate::model::MessageQueue;
use crate::model::queue::{PERM_READ, PERM_WRITE};

/// The topics to which a request for a group's progress limits itself, if any.
pub fn named_topics(fields: &Fields) -> impl Iterator<Item = &str> {
    let lists = ["topic", "topicList"].into_iter().filter_map(|name| fields.field(name).value);
    lists.flat_map(|list| list.split(';')).filter(|name| !name.is_empty())
}

/// A consumer group's configuration, as RocketMQ's tools send and read it.
#[derive(Clone, Debug, Deserialize, Serialize, PartialEq, Eq)]
#[serde(rename_all = "camelCase", default)]
pub struct GroupConfig {
    pub group_name: String,
    pub consume_enable: bool,
    pub consume_broadcast_enable: bool,
    pub consume_from_min_enable: bool,
    pub consume_message_orderly: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub group_retry_policy: Option<GroupRetryPolicy>,
    pub notify_consumer_ids_changed_enable: bool,
    pub retry_max_times: i32,
    pub retry_queue_nums: i32,
}

impl Default for GroupConfig {
    fn default() -> GroupConfig {
        GroupConfig {
            group_name: String::new(),
            consume_enable: true,
            consume_broadcast_enable: true,
            consume_from_min_enable: true,
            consume_message_orderly: false,
            group_retry_policy: None,
            notify_consumer_ids_changed_enable: true,
            retry_max_times: 16,
            retry_queue_nums: 1,
        }
    }
}

/// The body of a request that updates several groups.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct GroupConfigs {
    pub group_config_list: Vec<GroupConfig>,
}

/// The body of a request that updates several topics.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TopicSettingsList {
    pub topic_config_list: Vec<TopicSettings>,
}

/// A topic's settings as an operator writes them, with RocketMQ's defaults for those that are left out.
#[derive(Clone, Debug, Deserialize, Serialize, PartialEq, Eq)]
#[serde(rename_all = "camelCase", default)]
pub struct TopicSettings {
    pub topic_name: String,
    pub read_queue_nums: i64,
    pub write_queue_nums: i64,
    pub perm: u8,
    pub order: bool,
    /// In a request, each key begins with `+` to set it or with `-` to remove it.
    pub attributes: BTreeMap<String, String>,
}

impl Default for TopicSettings {
    fn default() -> TopicSettings {
        let (topic_name, attributes) = Default::default();
        TopicSettings {
            topic_name,
            read_queue_nums: 16,
            write_queue_nums: 16,
            perm: PERM_READ | PERM_WRITE,
            order: false,
            attributes,
        }
    }
}

/// Appends `{"offsetTable":{{queue}:value,...}}`, with a named rate after the table if there is one.
pub fn encode_offset_table<T: Serialize>(
    out: &mut Vec<u8>,
    rows: impl Iterator<Item = (MessageQueue, T)>,
    rate: Option<(&'static str, f64)>,
) {
    out.extend_from_slice(br#"{"offsetTable":"#);
    encode_table(out, rows);
    if let Some((name, rate)) = rate {
        out.extend(format!(r#","{name}":{rate:.2}"#).bytes());
    }
    out.push(b'}');
}

/// Appends `{{queue}:value,...}`.
pub fn encode_table<T: Serialize>(out: &mut Vec<u8>, rows: impl Iterator<Item = (MessageQueue, T)>) {
    out.push(b'{');
    for (index, (queue, value)) in rows.enumerate() {
        if index > 0 {
            out.push(b',');
        }
        serde_json::to_writer(&mut *out, &queue).expect("a queue is plain data");
        out.push(b':');
        serde_json::to_writer(&mut *out, &value).expect("a row is plain data");
    }
    out.push(b'}');
}

/// Reads the table that `body` holds under `name`.
pub fn decode_table<T: DeserializeOwned>(body: &[u8], name: &str) -> Option<Vec<(MessageQueue, T)>> {
    let start = format!("\"{name}\":{{");
    let mut rest = &body[memchr::memmem::find(body, start.as_bytes())? + start.len()..];
    let mut rows = Vec::new();
    while !rest.starts_with(b"}") {
        let queue = take_value(&mut rest)?;
        rest = rest.strip_prefix(b":")?;
        rows.push((queue, take_value(&mut rest)?));
        rest = rest.strip_prefix(b",").unwrap_or(rest);
    }
    Some(rows)
}

fn take_value<T: DeserializeOwned>(json: &mut &[u8]) -> Option<T> {
    let mut values = serde_json::Deserializer::from_slice(json).into_iter();
    let value = values.next()?.ok()?;
    *json = &json[values.byte_offset()..];
    Some(value)
}

/// The length of the JSON value that `json` starts with.
pub(super) fn value_bytes(json: &[u8]) -> Option<usize> {
    let mut rest = json;
    take_value::<IgnoredAny>(&mut rest).map(|_| json.len() - rest.len())
}

/// A request with this field is refused unless the broker's migration is in the phase that it names.
pub const MIGRATION_PHASE: &str = "keroloxPhase";

/// With this field, a request for the broker's config gets only `maxMessageSize`, which any account may know.
pub const SIZE_LIMIT_ONLY: &str = "sizeLimitOnly";

/// The `maxMessageSize` in a broker's config, which has one `key=value` on each line.
pub fn size_limit_in(config: &[u8]) -> Option<usize> {
    let config = String::from_utf8_lossy(config);
    broker_config::pairs(&config).find(|(key, _)| *key == "maxMessageSize")?.1.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::queue::QueueStats;

    #[test]
    fn a_table_keyed_by_queue_round_trips() {
        let row = |queue_id| {
            let queue = MessageQueue { broker_name: "b".into(), queue_id, topic: "t".into() };
            (queue, QueueStats { last_update_timestamp: 1, max_offset: 3, min_offset: 2 })
        };
        let mut body = Vec::new();
        encode_offset_table(&mut body, (0..2).map(row), Some(("topicPutTps", 0.5)));
        assert!(body.starts_with(br#"{"offsetTable":{{"brokerName":"b","queueId":0,"topic":"t"}:{"last"#));
        assert_eq!(decode_table(&body, "offsetTable"), Some(vec![row(0), row(1)]));
    }
}
