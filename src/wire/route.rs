//! The JSON bodies of broker registrations and topic lists, and the unquoted broker ids in a route's JSON.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::model::Queues;

/// The two attributes that a topic can have here. The second is its retention.
pub const MESSAGE_TYPE: &str = "message.type";
pub const RESERVE_HOURS: &str = "reserve.time";
pub const HOUR_MS: u64 = 3_600_000;

/// Whether a topic with no retention of its own behaves as this attribute says, where no value means its removal. Any topic takes any kind of
/// message, and any queue takes batches.
pub fn is_supported_attribute(key: &str, value: Option<&str>) -> bool {
    let values: &[&str] = match key {
        MESSAGE_TYPE => &["NORMAL", "FIFO", "DELAY", "TRANSACTION", "MIXED", "UNSPECIFIED"],
        "cleanup.policy" => &["DELETE"],
        RESERVE_HOURS => &["-1"],
        "queue.type" => &["SimpleCQ", "BatchCQ"],
        _ => return false,
    };
    value.is_none_or(|value| values.contains(&value))
}

/// The body of a response that lists topic names.
#[derive(Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct TopicList {
    pub topic_list: Vec<String>,
}

/// A topic as registrations and admin tools describe it. Not flattened: that would buffer unknown values.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct TopicConfig {
    pub topic_name: String,
    pub perm: u8,
    pub read_queue_nums: u32,
    pub write_queue_nums: u32,
    #[serde(default)]
    pub topic_sys_flag: i32,
    #[serde(default)]
    pub order: bool,
    #[serde(skip_deserializing, skip_serializing_if = "BTreeMap::is_empty")]
    pub attributes: BTreeMap<&'static str, String>,
}

impl TopicConfig {
    pub fn new(name: &str, queues: Queues) -> TopicConfig {
        let Queues { perm, read_queue_nums, topic_sys_flag, write_queue_nums } = queues;
        let topic_name = name.to_owned();
        TopicConfig { topic_name, perm, read_queue_nums, write_queue_nums, topic_sys_flag, ..Self::default() }
    }

    pub fn queues(&self) -> Queues {
        let TopicConfig { perm, read_queue_nums, topic_sys_flag, write_queue_nums, .. } = *self;
        Queues { perm, read_queue_nums, topic_sys_flag, write_queue_nums }
    }
}

/// The body of a broker's registration with a name server.
#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase", default)]
pub struct RegistrationBody {
    pub filter_server_list: Vec<String>,
    pub topic_config_serialize_wrapper: TopicTable,
    /// The accounts in a Kerolox broker's log, encrypted and in base64.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kerolox_accounts: Option<String>,
}

/// A broker's topics by name, as a registration and the response to `ALL_TOPIC_CONFIGS` carry them.
#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase", default)]
pub struct TopicTable {
    pub data_version: DataVersion,
    pub topic_config_table: BTreeMap<String, TopicConfig>,
}

/// The version of a [`TopicTable`]. Apache's name server and tools compare it to see whether the table has changed.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase", default)]
pub struct DataVersion {
    pub counter: u64,
    pub state_version: u64,
    pub timestamp: i64,
}

/// Encodes a route or a list of clusters in the form that old clients expect. Go 2.1.1 reads every quoted id as 0.
pub fn with_bare_broker_ids(body: &impl Serialize) -> Vec<u8> {
    unquote_broker_ids(&serde_json::to_string(body).expect("routes are plain data")).into_bytes()
}

/// Rewrites `"brokerAddrs":{"0":..}` with bare keys. A string cannot hold the pattern, because its quotes would be
/// escaped.
fn unquote_broker_ids(json: &str) -> String {
    let mut pieces = json.split(r#""brokerAddrs":{"#);
    let mut out = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        out.push_str(r#""brokerAddrs":{"#);
        let mut rest = piece;
        while let Some((id, tail)) = rest.strip_prefix('"').and_then(|tail| tail.split_once("\":")) {
            let address_bytes = super::admin::value_bytes(tail.as_bytes()).unwrap_or(tail.len());
            let (address, tail) =
                tail.split_at(address_bytes + usize::from(tail[address_bytes..].starts_with(',')));
            out.extend([id, ":", address]);
            rest = tail;
        }
        out.push_str(rest);
    }
    out
}

/// Quotes the bare number keys that Java writes, which makes the text JSON.
pub fn quote_number_keys(json: &[u8]) -> Vec<u8> {
    let mut out = Vec::with_capacity(json.len());
    let mut rest = json;
    while let Some(&first) = rest.first() {
        let len = match first {
            b'"' => super::admin::value_bytes(rest).unwrap_or(rest.len()),
            _ => rest.iter().take_while(|byte| byte.is_ascii_digit()).count().max(1),
        };
        let quote: &[u8] = if first.is_ascii_digit() && rest.get(len) == Some(&b':') { b"\"" } else { b"" };
        out.extend([quote, &rest[..len], quote].into_iter().flatten());
        rest = &rest[len..];
    }
    out
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn broker_ids_lose_and_regain_their_quotes() {
        let quoted =
            r#"[{"brokerAddrs":{"0":"a:1","12":"b\",3:"},"brokerName":"7"},{"brokerAddrs":{},"n":5}]"#;
        let bare = r#"[{"brokerAddrs":{0:"a:1",12:"b\",3:"},"brokerName":"7"},{"brokerAddrs":{},"n":5}]"#;
        assert_eq!(unquote_broker_ids(quoted), bare);
        assert_eq!(quote_number_keys(bare.as_bytes()), quoted.as_bytes());
    }
}
