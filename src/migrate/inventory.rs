//! Sorts what a RocketMQ broker has into what moves, what is RocketMQ's own, and what cannot move.

use std::collections::BTreeMap;

use anyhow::{Result, bail};

use super::old_broker::{GroupOffset, Groups, OldBroker, Topics};
use crate::model::names;
use crate::model::queue::{PERM_READ, PERM_WRITE};
use crate::state::topic::QUEUES_MAX;
use crate::wire::GroupConfig;
use crate::wire::admin::TopicSettings;
use crate::wire::route::{MESSAGE_TYPE, RESERVE_HOURS, is_supported_attribute};

const SYSTEM_TOPICS: [&str; 2] = ["BenchmarkTest", "CHECKPOINT_TOPIC"];
const SYSTEM_TOPIC_PREFIXES: [&str; 2] = ["rmq_sys_", "RMQ_SYS_"];
const SYSTEM_GROUPS: [&str; 5] = [
    names::TOOLS_GROUP,
    "FILTERSRV_CONSUMER",
    "SELF_TEST_C_GROUP",
    "SCHEDULE_CONSUMER",
    "__MONITOR_CONSUMER",
];
const SYSTEM_GROUP_PREFIXES: [&str; 4] =
    ["CID_ONSAPI_", "CID_ONS-HTTP-PROXY", "CID_RMQ_SYS_", "CID_DefaultHeartBeatSyncerTopic"];

/// One broker's topics and groups at one moment, in the form in which Kerolox is to have them.
#[derive(Default)]
pub struct Inventory {
    pub topics: BTreeMap<String, TopicSettings>,
    pub groups: BTreeMap<String, GroupConfig>,
    pub pop_retries: Vec<PopRetries>,
    /// What stops a migration until it is skipped.
    pub obstacles: Vec<Remark>,
    /// What moves, but not exactly as it is.
    pub changes: Vec<Remark>,
}

/// The topic in which RocketMQ keeps one group's retries of messages that were popped. Kerolox needs none.
pub struct PopRetries {
    pub name: String,
    pub queues: u32,
    pub group: String,
    pub original_topic: String,
}

/// Something to say of one topic or group.
pub struct Remark {
    /// `topic` or `group`.
    pub kind: &'static str,
    pub name: String,
    pub text: String,
}

/// How many queues hold messages.
pub fn queue_count(topic: &TopicSettings) -> u32 {
    topic.read_queue_nums.max(topic.write_queue_nums).clamp(0, u32::MAX.into()) as u32
}

impl Inventory {
    /// `own_names` are the broker's name and its cluster's, for which RocketMQ has topics.
    pub async fn take(old: &OldBroker, own_names: [&str; 2], skipped: &[String]) -> Result<Inventory> {
        Ok(Inventory::of(old.topics().await?, old.groups().await?, own_names, skipped))
    }

    pub fn check_movable(&self) -> Result<()> {
        if let Some(Remark { kind, name, text }) = self.obstacles.first() {
            bail!(
                "{kind} {name:?} {text}. Leave it behind with --skip, and see `kerolox migrate check` for any more"
            );
        }
        Ok(())
    }

    /// Whether the offset is that of an application's group, in a queue that moves.
    pub fn moves(&self, offset: &GroupOffset, skipped: &[String]) -> bool {
        self.topics.get(&offset.topic).is_some_and(|topic| offset.queue < queue_count(topic))
            && !is_system_group(&offset.group)
            && !skipped.contains(&offset.group)
            && names::check_group(&offset.group).is_ok()
    }

    fn of(topics: Topics, groups: Groups, [broker, cluster]: [&str; 2], skipped: &[String]) -> Inventory {
        let mut inventory = Inventory::default();
        let is_left = |group: &str| is_system_group(group) || skipped.iter().any(|it| it == group);
        for (name, group) in &groups.subscription_group_table {
            if !is_left(name) {
                inventory.add_group(
                    group.clone(),
                    groups.forbidden_table.get(name).is_some_and(|it| !it.is_empty()),
                );
            }
        }
        for (name, topic) in &topics.topic_config_table {
            let is_own = [broker, cluster, &names::reply_topic(cluster)].contains(&name.as_str());
            if is_own
                || is_system_topic(name)
                || skipped.contains(name)
                || names::group_of_topic(name).is_some_and(is_left)
            {
                continue;
            }
            if let Some((group, original)) = pop_retries_of(name, &topics, &groups) {
                if !is_left(group) && !skipped.iter().any(|it| it == original) {
                    let (name, queues) = (name.clone(), queue_count(topic));
                    inventory.pop_retries.push(PopRetries {
                        name,
                        queues,
                        group: group.into(),
                        original_topic: original.into(),
                    });
                }
            } else if let Some(text) =
                obstacle(topic, topics.topic_queue_mapping_detail_map.contains_key(name))
            {
                inventory.obstacles.push(Remark { kind: "topic", name: name.clone(), text });
            } else {
                inventory.add_topic(topic.clone());
            }
        }
        inventory
    }

    fn add_group(&mut self, mut group: GroupConfig, is_barred: bool) {
        let name = group.group_name.clone();
        let remark = |text: &str| Remark { kind: "group", name: name.clone(), text: text.to_owned() };
        if let Err(error) = names::check_group(&name) {
            return self.obstacles.push(remark(&format!("cannot move: {}", error.remark)));
        }
        if group.retry_queue_nums < 1 {
            group.retry_queue_nums = 1;
            self.changes.push(remark(
                "has no retry queue, so RocketMQ drops the messages that it fails. Here they are retried",
            ));
        }
        if is_barred {
            self.changes
                .push(remark("is barred from some topics. That does not move: give its account a deny rule"));
        }
        self.groups.insert(name, group);
    }

    fn add_topic(&mut self, mut topic: TopicSettings) {
        let name = topic.topic_name.clone();
        let mut note = |text| self.changes.push(Remark { kind: "topic", name: name.clone(), text });
        let (read, write) = (topic.read_queue_nums, topic.write_queue_nums);
        if 0 < read && read < write {
            topic.read_queue_nums = write;
            note(format!(
                "has {write} write queues but {read} read queues. Here all are read, so stranded messages will be delivered"
            ));
        }
        topic.perm &= PERM_READ | PERM_WRITE;
        if name.starts_with(names::DEAD_LETTER_PREFIX) {
            topic.perm |= PERM_READ;
        }
        for (key, value) in std::mem::take(&mut topic.attributes) {
            if key == MESSAGE_TYPE {
                topic.attributes.insert(format!("+{key}"), value);
            } else if key == RESERVE_HOURS && value.parse::<u64>().is_ok_and(|hours| hours > 0) {
                note(format!("is kept for {value} hours, since {key} applies here with or without a tier"));
                topic.attributes.insert(format!("+{key}"), value);
            } else if !is_supported_attribute(&key, Some(&value)) {
                note(format!("loses its attribute {key}={value}"));
            }
        }
        self.topics.insert(name, topic);
    }
}

fn obstacle(topic: &TopicSettings, is_static: bool) -> Option<String> {
    let attribute = |key| topic.attributes.get(key).map(String::as_str);
    let cause = if let Err(error) = names::check_topic(&topic.topic_name) {
        error.remark
    } else if is_static {
        "it is a static topic".into()
    } else if attribute("cleanup.policy") == Some("COMPACTION") {
        "it is compacted".into()
    } else if attribute("queue.type") == Some("BatchCQ") {
        "its queues store whole batches".into()
    } else if !is_supported_attribute(MESSAGE_TYPE, attribute(MESSAGE_TYPE)) {
        format!("it has the message type {}", topic.attributes[MESSAGE_TYPE])
    } else if queue_count(topic) > QUEUES_MAX {
        format!("it has more than {QUEUES_MAX} queues")
    } else {
        return None;
    };
    Some(format!("cannot move: {cause}"))
}

fn is_system_topic(name: &str) -> bool {
    let has_prefix = SYSTEM_TOPIC_PREFIXES.iter().any(|prefix| name.starts_with(prefix));
    (has_prefix && name != names::TRACE_TOPIC)
        || SYSTEM_TOPICS.contains(&name)
        || names::RESERVED_TOPICS.contains(&name)
}

fn is_system_group(name: &str) -> bool {
    SYSTEM_GROUPS.contains(&name) || SYSTEM_GROUP_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

/// The group and the topic in `%RETRY%GROUP_TOPIC` or `%RETRY%GROUP+TOPIC`, unless that is a group's ordinary retry topic.
fn pop_retries_of<'a>(name: &'a str, topics: &Topics, groups: &Groups) -> Option<(&'a str, &'a str)> {
    let is_group = |name| groups.subscription_group_table.contains_key(name);
    let rest = name.strip_prefix(names::RETRY_PREFIX).filter(|&rest| !is_group(rest))?;
    let mut splits = rest.match_indices(['_', '+']).map(|(at, _)| (&rest[..at], &rest[at + 1..]));
    splits.find(|&(group, topic)| is_group(group) && topics.topic_config_table.contains_key(topic))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    #[test]
    fn each_topic_and_group_is_sorted_into_its_kind() {
        let topic = |name: &str, attributes: Value| {
            (
                name.to_owned(),
                json!({ "topicName": name, "readQueueNums": 2, "writeQueueNums": 4, "perm": 2, "attributes": attributes }),
            )
        };
        let plain = [
            "orders",
            "%RETRY%a_b",
            "%RETRY%a_orders",
            "%RETRY%a_b+orders",
            "%DLQ%a",
            "%RETRY%left",
            "static",
            "a.b",
            "TBW102",
            "rmq_sys_wheel_timer",
            "broker-a",
        ];
        let kinds = [
            topic("compacted", json!({ "cleanup.policy": "COMPACTION" })),
            topic("lite", json!({ "message.type": "LITE" })),
            topic("yearly", json!({ "reserve.time": "8760" })),
        ];
        let topics = Value::from_iter(plain.map(|name| topic(name, json!({}))).into_iter().chain(kinds));
        let groups = Value::from_iter(
            ["a", "a_b", "left", "TOOLS_CONSUMER", "no good"]
                .map(|name| (name, json!({ "groupName": name }))),
        );
        let inventory = Inventory::of(
            from_value(json!({ "topicConfigTable": topics, "topicQueueMappingDetailMap": { "static": {} } }))
                .unwrap(),
            from_value(json!({ "subscriptionGroupTable": groups })).unwrap(),
            ["broker-a", "DefaultCluster"],
            &["left".into()],
        );

        assert_eq!(Vec::from_iter(inventory.topics.keys()), ["%DLQ%a", "%RETRY%a_b", "orders", "yearly"]);
        assert_eq!(inventory.topics["yearly"].attributes["+reserve.time"], "8760");
        assert_eq!(Vec::from_iter(inventory.groups.keys()), ["a", "a_b"]);
        let retries = inventory.pop_retries.iter().map(|it| (&*it.group, &*it.original_topic));
        assert_eq!(Vec::from_iter(retries), [("a_b", "orders"), ("a", "orders")]);
        let obstacles = inventory.obstacles.iter().map(|it| &*it.name);
        assert_eq!(Vec::from_iter(obstacles), ["no good", "a.b", "compacted", "lite", "static"]);
        assert_eq!((inventory.topics["orders"].read_queue_nums, inventory.topics["%DLQ%a"].perm), (4, 6));
    }
}
