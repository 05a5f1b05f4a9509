//! Creates, describes and deletes topics.

use serde::Serialize;

use super::cluster::offers;
use super::{Cluster, Error};
use crate::wire::admin::{QueueStats, decode_offset_table};
use crate::wire::code::request;
use crate::wire::names::AUTO_CREATE_TOPIC;
use crate::wire::route::{PERM_READ, PERM_WRITE};

/// A topic on one broker.
#[derive(Debug, Serialize)]
pub struct BrokerTopic {
    pub broker: String,
    pub address: String,
    pub read_queues: u32,
    pub write_queues: u32,
    pub queues: Vec<QueueRange>,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct QueueRange {
    pub id: u32,
    pub min_offset: u64,
    /// The offset of the next message.
    pub max_offset: u64,
    pub last_store_ms: Option<i64>,
}

impl Cluster {
    /// Gives the topic `queues` queues on every broker, and returns the brokers' names.
    pub async fn put_topic(&self, topic: &str, queues: u32) -> Result<Vec<String>, Error> {
        let primaries = self.primaries().await?;
        for (_, address) in &primaries {
            let updated = self.call(address, request::UPDATE_TOPIC, |command| {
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
            });
            updated.await?.success()?;
        }
        Ok(primaries.into_iter().map(|(name, _)| name).collect())
    }

    /// Deletes the topic from its brokers and then from the name servers, and returns the brokers' names.
    pub async fn delete_topic(&self, topic: &str) -> Result<Vec<String>, Error> {
        let offers = offers(&self.route(topic).await?);
        let brokers = offers.iter().map(|(_, address, _)| (address, request::DELETE_TOPIC));
        for (address, code) in
            brokers.chain(self.name_servers.iter().map(|address| (address, request::DELETE_ROUTE)))
        {
            self.call(address, code, |command| command.text("topic", topic).finish()).await?.success()?;
        }
        Ok(offers.into_iter().map(|(name, ..)| name).collect())
    }

    pub async fn describe_topic(&self, topic: &str) -> Result<Vec<BrokerTopic>, Error> {
        let mut brokers = Vec::new();
        for (broker, address, offer) in offers(&self.route(topic).await?) {
            let answer =
                self.call(&address, request::TOPIC_STATS, |command| command.text("topic", topic).finish());
            let rows = decode_offset_table::<QueueStats>(&answer.await?.success()?.body);
            let rows = rows.ok_or_else(|| Error::Malformed(format!("the offsets of topic {topic}")))?;
            let mut queues: Vec<_> = rows
                .into_iter()
                .map(|(queue, stats)| QueueRange {
                    id: queue.queue_id,
                    min_offset: stats.min_offset,
                    max_offset: stats.max_offset,
                    last_store_ms: Some(stats.last_update_timestamp).filter(|&ms| ms > 0),
                })
                .collect();
            queues.sort_by_key(|queue| queue.id);
            let (read_queues, write_queues) = (offer.read_queue_nums, offer.write_queue_nums);
            brokers.push(BrokerTopic { broker, address, read_queues, write_queues, queues });
        }
        Ok(brokers)
    }
}
