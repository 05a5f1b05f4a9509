//! Creates, resizes, describes and deletes topics.

use std::collections::BTreeSet;
use std::ops::Range;

use serde::Serialize;

use super::cluster::{Primary, offers};
use super::primaries::names_of;
use super::{Cluster, Connection, Error, OrNone, Queue, Result, topic_field};
use crate::model::names::AUTO_CREATE_TOPIC;
use crate::model::queue::{PERM_READ, PERM_WRITE};
use crate::model::{QueueOffset, QueueState, Route, TopicStatus};
use crate::wire::{Command, Refusal, request, response};

/// What one broker reports of one topic.
#[derive(Debug, Serialize)]
pub struct BrokerTopic {
    pub broker: String,
    pub address: String,
    #[serde(flatten)]
    pub status: TopicStatus,
}

impl BrokerTopic {
    /// The queues in the route, and the retired ones that still hold messages, each with the offsets that it holds.
    pub fn readable_queues(&self, topic: &str) -> impl Iterator<Item = (Queue, Range<QueueOffset>)> {
        self.status.queues.iter().filter_map(move |it| {
            let held = it.min_offset..it.max_offset;
            if it.id >= self.status.read_queues && (it.state != QueueState::Retired || held.is_empty()) {
                return None;
            }
            let (broker, address) = (self.broker.clone(), self.address.clone());
            Some((Queue { topic: topic.to_owned(), broker, address, id: it.id }, held))
        })
    }
}

impl Connection {
    /// The topic's route on this name server. It is empty if the name server does not know the topic.
    pub async fn route(&self, topic: &str) -> Result<Route> {
        let response = self.call_ok(request::ROUTE, topic_field(topic)).await;
        Ok(response
            .and_then(|response| response.json())
            .none_if(response::TOPIC_NOT_EXIST)?
            .unwrap_or_default())
    }
}

impl Cluster {
    /// Gives the topic `queues` queues on every broker in the scope, and returns the brokers' names. A topic that is
    /// ordered stays on its one broker.
    pub async fn put_topic(&self, topic: &str, queues: i64) -> Result<Vec<String>> {
        self.put_topic_with(topic, queues, "").await
    }

    /// The same, with changes to its attributes in RocketMQ's form, such as `+message.type=FIFO`.
    pub async fn put_topic_with(&self, topic: &str, queues: i64, attributes: &str) -> Result<Vec<String>> {
        // A broker would take 0 as a request to hide the topic's queues.
        if queues == 0 {
            return Err(Error::Invalid("a topic takes 1 to 65536 queues, but 0 were asked for".to_owned()));
        }
        let primaries = self.check_change().await?;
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
                .text("attributes", attributes)
                .finish();
        };
        let responses = match self.ordered_host(topic, &primaries).await? {
            Some(host) => self.call_these(vec![host], Vec::new(), request::UPDATE_TOPIC, finish).await?,
            None => self.call_each(primaries, request::UPDATE_TOPIC, finish).await?,
        };
        Ok(names_of(responses))
    }

    /// Creates an ordered topic on the first broker alone: a second would change the list that keys are hashed into.
    pub async fn put_ordered_topic(&self, topic: &str, queues: i64, slots: i64) -> Result<Vec<String>> {
        let primaries = self.check_change().await?;
        self.ordered_host(topic, &primaries).await?;
        let mut brokers = self.hosts(topic).await.none_if(response::TOPIC_NOT_EXIST)?.unwrap_or(primaries);
        brokers.truncate(1);
        let finish = |command: Command<'_>| {
            command.text("topic", topic).number("queues", queues).number("slots", slots).finish()
        };
        self.call_these(brokers, Vec::new(), request::CREATE_ORDERED_TOPIC, finish).await.map(names_of)
    }

    /// The broker of a topic that exists and is ordered. Fails if that is not among `primaries`.
    async fn ordered_host(&self, topic: &str, primaries: &[Primary]) -> Result<Option<Primary>> {
        let hosts =
            offers(&self.whole_route(topic).await.none_if(response::TOPIC_NOT_EXIST)?.unwrap_or_default());
        let [(name, address, _)] = &hosts[..] else { return Ok(None) };
        let is_meant = primaries.iter().any(|(primary, _)| primary == name);
        let status = match self.topic_status(address, topic).await {
            Ok(status) => status,
            Err(error) if error.has_code(response::TOPIC_NOT_EXIST) => None,
            // Another cluster need not be up, or know our account.
            Err(_) if !is_meant => None,
            Err(error) => return Err(error),
        };
        if status.is_none_or(|status| status.slots.is_none()) {
            Ok(None)
        } else if is_meant {
            Ok(Some((name.clone(), address.clone())))
        } else {
            Err(Error::Invalid(format!("topic {topic} is ordered, so it can live only on {name}")))
        }
    }

    /// Sets the topic's target on each of its brokers in the scope. If one is not Kerolox, it sets none.
    pub async fn resize_topic(&self, topic: &str, queues: i64, force: bool) -> Result<Vec<String>> {
        let hosts = self.kerolox_hosts(topic, "resized safely").await?;
        let finish = |command: Command<'_>| {
            command.text("topic", topic).number("queues", queues).number("force", u8::from(force)).finish()
        };
        self.call_each(hosts, request::RESIZE_TOPIC, finish).await.map(names_of)
    }

    /// Sets the topic's permission or its retention on each of its brokers in the scope. A resize that is under way goes on.
    /// A retention of `Some(None)` is the broker's.
    pub async fn edit_topic(
        &self,
        topic: &str,
        perm: Option<u8>,
        retention_ms: Option<Option<u64>>,
    ) -> Result<Vec<String>> {
        let hosts = self.kerolox_hosts(topic, "updated with this command").await?;
        let finish = |command: Command<'_>| {
            let mut command = command.text("topic", topic);
            if let Some(perm) = perm {
                command = command.number("perm", perm);
            }
            if let Some(ms) = retention_ms {
                command = command.text("retentionMs", &ms.map_or("-1".into(), |ms| ms.to_string()));
            }
            command.finish()
        };
        self.call_each(hosts, request::EDIT_TOPIC, finish).await.map(names_of)
    }

    /// The topic's brokers in the scope, for a change that only Kerolox can make. `changed` names it in the error.
    async fn kerolox_hosts(&self, topic: &str, changed: &str) -> Result<Vec<Primary>> {
        self.check_change().await?;
        let hosts = self.hosts(topic).await?;
        for (name, address) in &hosts {
            if let Ok(None) = self.topic_status(address, topic).await {
                let remark = format!(
                    "nothing was changed: topic {topic} is on {name}, which is not Kerolox, and cannot be {changed} there"
                );
                return Err(Refusal::new(response::REQUEST_CODE_NOT_SUPPORTED, remark).into());
            }
        }
        Ok(hosts)
    }

    /// Deletes the topic from its brokers in the scope and then from the name servers, and returns the brokers' names.
    pub async fn delete_topic(&self, topic: &str) -> Result<Vec<String>> {
        self.check_change().await?;
        let hosts = self.hosts(topic).await?;
        let brokers = names_of(self.call_each(hosts, request::DELETE_TOPIC, topic_field(topic)).await?);
        for address in &self.name_servers {
            self.delete_routes(address, topic, &brokers).await?;
        }
        Ok(brokers)
    }

    /// Takes `brokers` out of the topic's route on one name server, unless they have done that themselves.
    async fn delete_routes(&self, name_server: &str, topic: &str, brokers: &[String]) -> Result<()> {
        let route = self.connection(name_server).await?.route(topic).await?;
        let (stale, others): (Vec<_>, Vec<_>) =
            route.broker_datas.into_iter().partition(|broker| brokers.contains(&broker.broker_name));
        let clusters: BTreeSet<_> = stale.iter().map(|broker| &broker.cluster).collect();
        for cluster in &clusters {
            let finish = |it: Command<'_>| it.text("topic", topic).text("clusterName", cluster).finish();
            self.call_ok(name_server, request::DELETE_ROUTE, finish).await?;
        }
        // A name server forgets no less than a whole cluster's routes, so we put back those of the brokers that keep
        // the topic. One that refuses this gets them with those brokers' next registration.
        if others.iter().any(|broker| clusters.contains(&broker.cluster)) {
            let mut kept = Route { broker_datas: others, ..route };
            kept.queue_datas.retain(|queues| !brokers.contains(&queues.broker_name));
            self.call(name_server, request::ADD_ROUTE, |command| command.text("topic", topic).json(&kept))
                .await?;
        }
        Ok(())
    }

    pub async fn describe_topic(&self, topic: &str) -> Result<Vec<BrokerTopic>> {
        self.describe_route(topic, &self.route(topic).await?).await
    }

    pub async fn describe_route(&self, topic: &str, route: &Route) -> Result<Vec<BrokerTopic>> {
        let mut brokers = Vec::new();
        for (broker, address, offer) in offers(route) {
            let status = match self.topic_status(&address, topic).await? {
                Some(status) => status,
                None => self.stock_topic_status(&address, topic, offer).await?,
            };
            brokers.push(BrokerTopic { broker, address, status });
        }
        Ok(brokers)
    }

    /// `None` if the broker is not Kerolox.
    async fn topic_status(&self, address: &str, topic: &str) -> Result<Option<TopicStatus>> {
        let response = self.call_ok(address, request::TOPIC_STATUS, topic_field(topic)).await;
        response.and_then(|response| response.json()).none_if(response::REQUEST_CODE_NOT_SUPPORTED)
    }

    /// The name and address of each broker in the scope that has the topic.
    pub async fn hosts(&self, topic: &str) -> Result<Vec<Primary>> {
        Ok(offers(&self.route(topic).await?).into_iter().map(|(name, address, _)| (name, address)).collect())
    }
}
