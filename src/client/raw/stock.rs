//! Describes topics and groups on Apache's broker, which has no status requests, from the requests that it does have.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use serde::Deserialize;

use super::{Cluster, Connection, Error, OrNone, Result, group_field, topic_field};
use crate::model::{
    GroupReport, MemberReport, Phase, QueueOffset, QueueProgress, QueueReport, QueueState, QueueStats,
    QueueStatus, Queues, TopicStatus,
};
use crate::wire::{request, response};

/// A consumer group that has members online, as any broker describes it.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct OnlineGroup {
    pub connection_set: Vec<OnlineMember>,
    message_model: String,
    subscription_table: BTreeMap<String, Subscription>,
}

impl OnlineGroup {
    pub fn is_broadcast(&self) -> bool {
        self.message_model == "BROADCASTING"
    }
}

/// One connection of an [`OnlineGroup`].
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct OnlineMember {
    pub client_id: String,
    client_addr: String,
    language: String,
}

/// The group's subscription to one topic. The broker keeps only the newest, whichever member it came from.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Subscription {
    sub_string: String,
}

impl Connection {
    /// Returns `None` if the group has no member online.
    pub async fn online_group(&self, group: &str) -> Result<Option<OnlineGroup>> {
        let response = self.call_ok(request::CONSUMER_CONNECTIONS, group_field(group)).await;
        response.and_then(|response| response.json()).none_if(response::CONSUMER_NOT_ONLINE)
    }
}

impl Cluster {
    /// Describes a topic on an Apache broker, where no resize is ever under way.
    pub async fn stock_topic_status(&self, address: &str, topic: &str, offer: Queues) -> Result<TopicStatus> {
        let (read_queues, write_queues) = (offer.read_queue_nums, offer.write_queue_nums);
        let response = self.call_ok(address, request::TOPIC_STATS, topic_field(topic)).await?;
        let table = response.offset_table::<QueueStats>(&format!("the offsets of {topic}"))?;
        let mut stats: BTreeMap<_, _> = table.into_iter().map(|(queue, it)| (queue.queue_id, it)).collect();
        // Older brokers leave out the queues that are read but no longer written.
        for id in write_queues..read_queues {
            if let Entry::Vacant(entry) = stats.entry(id) {
                entry.insert(QueueStats {
                    min_offset: self.stock_offset(address, request::MIN_OFFSET, topic, id).await?,
                    max_offset: self.stock_offset(address, request::MAX_OFFSET, topic, id).await?,
                    last_update_timestamp: 0,
                });
            }
        }
        let queues = stats.into_iter().map(|(id, stats)| QueueStatus {
            id,
            state: if id < write_queues { QueueState::Active } else { QueueState::Idle },
            min_offset: QueueOffset(stats.min_offset),
            max_offset: QueueOffset(stats.max_offset),
            last_store_ms: Some(stats.last_update_timestamp).filter(|&ms| ms > 0),
        });
        Ok(TopicStatus {
            phase: Phase::Steady,
            read_queues,
            active_queues: write_queues,
            write_queues,
            target_read_queues: read_queues,
            target_active_queues: write_queues,
            slots: None,
            retention: None,
            queues: queues.collect(),
            groups: Vec::new(),
            blockers: Vec::new(),
        })
    }

    async fn stock_offset(&self, address: &str, code: i32, topic: &str, queue: u32) -> Result<u64> {
        let response =
            self.call_ok(address, code, |it| it.text("topic", topic).number("queueId", queue).finish());
        response.await?.number("offset")
    }

    /// Describes a group on an Apache broker, which tells of no owners, locks or faults. A group with neither members
    /// nor offsets counts as not found, which keeps the broker's built-in groups out of lists.
    pub async fn stock_group_report(&self, address: &str, group: &str) -> Result<GroupReport> {
        let online = self.connection(address).await?.online_group(group).await?.unwrap_or_default();
        let response = self.call_ok(address, request::GROUP_PROGRESS, group_field(group)).await?;
        let mut table = response.offset_table::<QueueProgress>(&format!("the offsets of group {group}"))?;
        if online.connection_set.is_empty() && table.is_empty() {
            return Err(Error::empty_group(group));
        }
        table.sort_by(|(a, _), (b, _)| a.cmp(b));
        let queues = table.into_iter().map(|(queue, progress)| QueueReport {
            leases: 0,
            topic: queue.topic,
            queue: queue.queue_id,
            offset: Some(QueueOffset(progress.consumer_offset)),
            max_offset: QueueOffset(progress.broker_offset),
            lag: progress.broker_offset.saturating_sub(progress.consumer_offset),
            owner: None,
        });
        let broadcast = online.is_broadcast();
        let subscriptions: Vec<_> =
            online.subscription_table.into_iter().map(|(topic, it)| (topic, it.sub_string)).collect();
        let members = online.connection_set.into_iter().map(|member| MemberReport {
            client_id: member.client_id,
            address: member.client_addr,
            language: member.language,
            subscriptions: subscriptions.clone(),
        });
        Ok(GroupReport {
            broadcast,
            members: members.collect(),
            queues: queues.collect(),
            ..GroupReport::default()
        })
    }
}
