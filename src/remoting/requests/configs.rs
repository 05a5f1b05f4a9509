//! Describes the settings of the broker, its topics and its groups in RocketMQ's terms.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use serde_json::json;

use crate::engine::api::RequestContext;
use crate::engine::{Dispatcher, Shared};
use crate::flush::Stage;
use crate::log::TopicId;
use crate::model::{RequestError, Result, names};
use crate::state::catalog::GroupEntry;
use crate::state::{Catalog, Topic};
use crate::wire::admin::SIZE_LIMIT_ONLY;
use crate::wire::broker_config::{PERMISSION, RETENTION_HOURS};
use crate::wire::route::{HOUR_MS, MESSAGE_TYPE, RESERVE_HOURS};
use crate::wire::{DataVersion, GroupConfig, Header, TopicConfig, TopicList, TopicTable, request};

/// The body of the response. The committed catalog has all that it takes, so no shard is asked.
pub fn describe(header: &Header, from: &RequestContext, dispatcher: &Dispatcher) -> Result<Vec<u8>> {
    let (Dispatcher { shared, catalog, .. }, fields) = (dispatcher, &header.fields);
    let data_version = DataVersion { timestamp: from.now.wall_ms, ..Default::default() };
    let body = match header.code {
        request::TOPIC_CONFIG => {
            let name = fields.field("topic").text()?;
            match catalog.topic(name) {
                Some((id, topic)) => serde_json::to_vec(&topic_config(catalog, id, topic)),
                // The route by which producers create topics has no topic behind it.
                None => {
                    let offer = shared
                        .routes
                        .tables()
                        .local_offer(name)
                        .ok_or_else(|| RequestError::no_topic(name))?;
                    serde_json::to_vec(&TopicConfig::new(name, offer))
                }
            }
        }
        request::ALL_TOPIC_CONFIGS => {
            let topics = catalog
                .topics()
                .map(|(id, topic)| (topic.name.to_string(), topic_config(catalog, id, topic)));
            serde_json::to_vec(&TopicTable { data_version, topic_config_table: topics.collect() })
        }
        request::GROUP_CONFIG => {
            let name = fields.field("group").text()?;
            serde_json::to_vec(&group_config(
                catalog.group(name).ok_or_else(|| RequestError::no_group(name))?,
            ))
        }
        request::ALL_GROUP_CONFIGS => {
            let groups: BTreeMap<_, _> =
                catalog.groups().map(|it| (&it.settings.name, group_config(it))).collect();
            serde_json::to_vec(&json!({ "dataVersion": data_version, "subscriptionGroupTable": groups }))
        }
        request::SYSTEM_TOPICS => {
            let reply_topic = names::reply_topic(&shared.routes.local().cluster);
            let names = names::RESERVED_TOPICS.into_iter().chain([names::TRACE_TOPIC, &reply_topic]);
            serde_json::to_vec(&TopicList { topic_list: names.map(str::to_owned).collect() })
        }
        _ if fields.field(SIZE_LIMIT_ONLY).value.is_some() => {
            Ok(format!("maxMessageSize={}\n", shared.settings.message_bytes_max).into())
        }
        _ => Ok(broker_config(shared, catalog, from.session.store_host).into()),
    };
    Ok(body.expect("settings are plain data"))
}

fn topic_config(catalog: &Catalog, id: TopicId, topic: &Topic) -> TopicConfig {
    let labels = catalog.labels(id);
    let message_type = labels.message_type.map(|kind| (MESSAGE_TYPE, kind.to_string()));
    let hours = catalog.topic_retentions().get(&id).map(|age| age.as_millis().div_ceil(HOUR_MS.into()));
    let attributes =
        message_type.into_iter().chain(hours.map(|hours| (RESERVE_HOURS, hours.to_string()))).collect();
    TopicConfig { order: labels.order, attributes, ..TopicConfig::new(&topic.name, topic.offer()) }
}

fn group_config(GroupEntry { rules, retry_policy, .. }: &GroupEntry) -> GroupConfig {
    GroupConfig {
        group_name: rules.group.to_string(),
        consume_enable: rules.may_consume,
        consume_broadcast_enable: rules.may_broadcast,
        consume_from_min_enable: rules.starts_at_min,
        consume_message_orderly: rules.is_orderly,
        group_retry_policy: retry_policy.as_deref().map(|policy| policy.clone().into()),
        notify_consumer_ids_changed_enable: rules.is_notified,
        retry_max_times: rules.retries_max,
        retry_queue_nums: rules.retry_queues as i32,
    }
}

/// The settings that have a counterpart in RocketMQ, under its names.
fn broker_config(shared: &Shared, catalog: &Catalog, address: SocketAddr) -> String {
    let (local, settings) = (shared.routes.local(), &shared.settings);
    let flush_type = if settings.acknowledge_at == Stage::Written { "ASYNC_FLUSH" } else { "SYNC_FLUSH" };
    let pairs = [
        ("brokerClusterName", local.cluster.clone()),
        ("brokerName", local.name.clone()),
        ("brokerId", "0".into()),
        ("brokerIP1", address.ip().to_string()),
        ("listenPort", address.port().to_string()),
        ("brokerRole", if shared.is_replicated { "SYNC_MASTER" } else { "ASYNC_MASTER" }.into()),
        ("flushDiskType", flush_type.into()),
        (RETENTION_HOURS, (shared.log.retention().age.as_secs() / 3600).to_string()),
        (PERMISSION, catalog.settings().perm.to_string()),
        ("msgTraceTopicName", names::TRACE_TOPIC.into()),
        ("authenticationEnabled", settings.accounts.is_some().to_string()),
        ("authorizationEnabled", settings.accounts.is_some().to_string()),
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
