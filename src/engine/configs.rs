//! What tools read of the broker's, the topics' and the groups' settings (21, 26, 201, 305, 351, 352).

use std::collections::BTreeMap;

use serde_json::json;

use super::dispatcher::{Declined, Incoming};
use crate::flush::Stage;
use crate::log::TopicId;
use crate::model::{RequestError, names};
use crate::state::Catalog;
use crate::state::change::GroupRules;
use crate::state::topic::Topic;
use crate::wire::admin::{GroupConfig, SIZE_LIMIT_ONLY};
use crate::wire::code::request;
use crate::wire::route::{DataVersion, MESSAGE_TYPE, TopicConfig, TopicList, TopicTable};

pub fn accept(incoming: &mut Incoming<'_>) -> Result<(), Declined> {
    let (catalog, fields) = (incoming.catalog, &incoming.header.fields);
    let data_version = DataVersion { timestamp: incoming.now.wall_ms, ..Default::default() };
    match incoming.header.code {
        request::TOPIC_CONFIG => {
            let name = fields.field("topic").text()?;
            let (id, topic) = catalog.topic(name).ok_or_else(|| RequestError::no_topic(name))?;
            incoming.succeed(|answer| answer.json(&topic_config(catalog, id, topic)))
        }
        request::ALL_TOPIC_CONFIGS => {
            let topics = catalog
                .topics()
                .map(|(id, topic)| (topic.name.to_string(), topic_config(catalog, id, topic)));
            incoming.succeed(|answer| {
                answer.json(&TopicTable { data_version, topic_config_table: topics.collect() })
            })
        }
        request::GROUP_CONFIG => {
            let name = fields.field("group").text()?;
            let group = catalog.group(name).ok_or_else(|| RequestError::no_group(name))?;
            incoming.succeed(|answer| answer.json(&group_config(&group.rules)))
        }
        request::ALL_GROUP_CONFIGS => {
            let groups: BTreeMap<_, _> =
                catalog.groups().map(|it| (&it.settings.name, group_config(&it.rules))).collect();
            incoming.succeed(|answer| {
                answer.json(&json!({ "dataVersion": data_version, "subscriptionGroupTable": groups }))
            })
        }
        request::SYSTEM_TOPICS => {
            let reply_topic = names::reply_topic(&incoming.shared.routes.local().cluster);
            let names = names::RESERVED_TOPICS.into_iter().chain([names::TRACE_TOPIC, &reply_topic]);
            incoming
                .succeed(|answer| answer.json(&TopicList { topic_list: names.map(str::to_owned).collect() }))
        }
        _ if fields.field(SIZE_LIMIT_ONLY).value.is_some() => {
            let text = format!("maxMessageSize={}\n", incoming.shared.settings.message_bytes_max);
            incoming.succeed(|answer| answer.body(text.as_bytes()))
        }
        _ => {
            let text = broker_config(incoming);
            incoming.succeed(|answer| answer.body(text.as_bytes()))
        }
    }
}

fn topic_config(catalog: &Catalog, id: TopicId, topic: &Topic) -> TopicConfig {
    let labels = catalog.labels(id);
    let attributes = labels.message_type.map(|kind| (MESSAGE_TYPE, kind.to_string())).into_iter().collect();
    TopicConfig { order: labels.order, attributes, ..TopicConfig::new(&topic.name, topic.offer()) }
}

fn group_config(rules: &GroupRules) -> GroupConfig {
    GroupConfig {
        group_name: rules.group.to_string(),
        consume_enable: rules.may_consume,
        consume_broadcast_enable: rules.may_broadcast,
        consume_from_min_enable: rules.starts_at_min,
        consume_message_orderly: rules.is_orderly,
        notify_consumer_ids_changed_enable: rules.is_notified,
        retry_max_times: rules.retries_max,
        retry_queue_nums: rules.retry_queues as i32,
    }
}

/// The settings that have a counterpart in RocketMQ, under its names.
fn broker_config(Incoming { shared, connection, .. }: &Incoming<'_>) -> String {
    let (local, settings, address) = (shared.routes.local(), &shared.settings, connection.session.store_host);
    let pairs = [
        ("brokerClusterName", local.cluster.clone()),
        ("brokerName", local.name.clone()),
        ("brokerId", "0".into()),
        ("brokerIP1", address.ip().to_string()),
        ("listenPort", address.port().to_string()),
        ("brokerRole", if shared.is_in_group { "SYNC_MASTER" } else { "ASYNC_MASTER" }.into()),
        (
            "flushDiskType",
            if settings.acknowledge_at == Stage::Written { "ASYNC_FLUSH" } else { "SYNC_FLUSH" }.into(),
        ),
        ("fileReservedTime", (settings.log.retention.as_secs() / 3600).to_string()),
        ("mappedFileSizeCommitLog", shared.log.geometry.segment_bytes.to_string()),
        ("maxMessageSize", settings.message_bytes_max.to_string()),
        ("autoCreateTopicEnable", settings.auto_create_topics.to_string()),
        ("messageDelayLevel", settings.delay_levels.to_string()),
        ("transactionCheckInterval", settings.check_interval.as_millis().to_string()),
    ];
    let always =
        ["autoCreateSubscriptionGroup", "enablePropertyFilter", "traceTopicEnable", "recallMessageEnable"];
    let pairs = pairs.into_iter().chain(always.map(|key| (key, "true".into())));
    pairs.map(|(key, value)| format!("{key}={value}\n")).collect()
}
