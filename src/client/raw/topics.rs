//! Creates, resizes, describes and deletes topics.

use serde::Serialize;

use super::cluster::offers;
use super::{Answer, Cluster, Error};
use crate::wire::admin::{QueueStats, decode_table};
use crate::wire::code::{request, response};
use crate::wire::command::Command;
use crate::wire::names::AUTO_CREATE_TOPIC;
use crate::wire::resize::{Phase, QueueState, QueueStatus, TopicStatus};
use crate::wire::route::{PERM_READ, PERM_WRITE, Queues};

/// A topic on one broker.
#[derive(Debug, Serialize)]
pub struct BrokerTopic {
    pub broker: String,
    pub address: String,
    #[serde(flatten)]
    pub status: TopicStatus,
}

impl Cluster {
    /// Gives the topic `queues` queues on every broker, and returns the brokers' names.
    pub async fn put_topic(&self, topic: &str, queues: i64) -> Result<Vec<String>, Error> {
        let finish = |command: Command<'_>| {
            command
                .text("topic", topic)
                .text("defaultTopic", AUTO_CREATE_TOPIC)
                .number("readQueueNums", queues)
                .number("writeQueueNums", queues)
                .number("perm", PERM_READ | PERM_WRITE)
                .text("topicFilterType", "SINGLE_TAG")
                .number("topicSysFlag", 0)
                .text("order", "false")
                .finish();
        };
        self.call_each(self.primaries().await?, request::UPDATE_TOPIC, finish).await
    }

    /// Creates an ordered topic on the first broker alone: a second would change the list that keys are hashed into.
    pub async fn put_ordered_topic(
        &self,
        topic: &str,
        queues: i64,
        slots: i64,
    ) -> Result<Vec<String>, Error> {
        let mut brokers = match self.hosts(topic).await {
            Err(error) if error.has_code(response::TOPIC_NOT_EXIST) => self.primaries().await?,
            hosts => hosts?,
        };
        brokers.truncate(1);
        let finish = |command: Command<'_>| {
            command.text("topic", topic).number("queues", queues).number("slots", slots).finish()
        };
        self.call_each(brokers, request::CREATE_ORDERED_TOPIC, finish).await
    }

    /// Sets the topic's target on each of its brokers.
    pub async fn resize_topic(&self, topic: &str, queues: i64, force: bool) -> Result<Vec<String>, Error> {
        let finish = |command: Command<'_>| {
            command.text("topic", topic).number("queues", queues).number("force", u8::from(force)).finish()
        };
        self.call_each(self.hosts(topic).await?, request::RESIZE_TOPIC, finish).await
    }

    /// Deletes the topic from its brokers and then from the name servers, and returns the brokers' names.
    pub async fn delete_topic(&self, topic: &str) -> Result<Vec<String>, Error> {
        let finish = |command: Command<'_>| command.text("topic", topic).finish();
        let brokers = self.call_each(self.hosts(topic).await?, request::DELETE_TOPIC, finish).await?;
        for address in &self.name_servers {
            self.call(address, request::DELETE_ROUTE, finish).await?.success()?;
        }
        Ok(brokers)
    }

    pub async fn describe_topic(&self, topic: &str) -> Result<Vec<BrokerTopic>, Error> {
        let finish = |command: Command<'_>| command.text("topic", topic).finish();
        let mut brokers = Vec::new();
        for (broker, address, offer) in offers(&self.route(topic).await?) {
            let status = match self.call(&address, request::TOPIC_STATUS, finish).await?.success() {
                Err(error) if error.has_code(response::REQUEST_CODE_NOT_SUPPORTED) => {
                    let stats = self.call(&address, request::TOPIC_STATS, finish).await?.success()?;
                    stock_status(offer, &stats.body)
                        .ok_or_else(|| Error::Malformed(format!("the offsets of {topic}")))?
                }
                answer => answer?.json()?,
            };
            brokers.push(BrokerTopic { broker, address, status });
        }
        Ok(brokers)
    }

    /// The name and address of each broker that has the topic.
    pub(crate) async fn hosts(&self, topic: &str) -> Result<Vec<(String, String)>, Error> {
        Ok(offers(&self.route(topic).await?).into_iter().map(|(name, address, _)| (name, address)).collect())
    }

    /// Tries every broker, whatever becomes of the others, and returns their names.
    pub(super) async fn call_each(
        &self,
        brokers: Vec<(String, String)>,
        code: i32,
        finish: impl Fn(Command<'_>),
    ) -> Result<Vec<String>, Error> {
        let (mut done, mut failed) = (Vec::new(), Vec::new());
        for (name, address) in brokers {
            match self.call(&address, code, &finish).await.and_then(Answer::success) {
                Ok(_) => done.push(name),
                Err(error) => failed.push((name, error)),
            }
        }
        // A group with no primary is in no route, but may well have the topic.
        let groups = self.status().await.map(|status| status.groups).unwrap_or_default();
        let routed = self.primaries().await.unwrap_or_default();
        let down = groups.into_iter().filter(|group| routed.iter().all(|(name, _)| *name != group.broker));
        let down: Vec<_> =
            down.filter(|group| failed.iter().all(|(name, _)| *name != group.broker)).collect();
        if code != request::CREATE_ORDERED_TOPIC {
            failed.extend(
                down.into_iter().map(|group| (group.broker, Error::NoBroker("it has no primary".into()))),
            );
        }
        match (done.is_empty(), failed.len()) {
            (_, 0) => Ok(done),
            (true, _) => Err(failed.swap_remove(0).1),
            (false, _) => {
                let failed = failed
                    .iter()
                    .map(|(name, error)| format!("{name} ({error})"))
                    .collect::<Vec<_>>()
                    .join(", ");
                Err(Error::Partial { done: done.join(", "), failed })
            }
        }
    }
}

/// As much of a status as Apache's broker tells. It has no resize under way, ever.
fn stock_status(offer: Queues, stats: &[u8]) -> Option<TopicStatus> {
    let (read_queues, write_queues) = (offer.read_queue_nums, offer.write_queue_nums);
    let rows =
        decode_table::<QueueStats>(stats, "offsetTable")?.into_iter().map(|(queue, stats)| QueueStatus {
            id: queue.queue_id,
            state: if queue.queue_id < write_queues { QueueState::Active } else { QueueState::Idle },
            min_offset: stats.min_offset,
            max_offset: stats.max_offset,
            last_store_ms: Some(stats.last_update_timestamp).filter(|&ms| ms > 0),
        });
    let mut queues: Vec<_> = rows.collect();
    queues.sort_by_key(|queue| queue.id);
    Some(TopicStatus {
        phase: Phase::Steady,
        read_queues,
        active_queues: write_queues,
        write_queues,
        target_read_queues: read_queues,
        target_active_queues: write_queues,
        slots: None,
        queues,
        groups: Vec::new(),
        blockers: Vec::new(),
    })
}
