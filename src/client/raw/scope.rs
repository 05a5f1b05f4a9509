//! Limits requests to one cluster or one broker.
//!
//! A name server can list several clusters, as it does while a topic moves from RocketMQ to Kerolox. The same topic or
//! group name then stands for different things in each.

use std::fmt;

use super::Result;
use crate::model::{BrokerData, Route, excerpt};
use crate::wire::{Refusal, response};

/// The brokers that a request is meant for. A scope with neither name covers all brokers.
#[derive(Clone, Debug, Default)]
pub struct Scope {
    pub cluster: Option<String>,
    pub broker: Option<String>,
}

impl Scope {
    pub fn is_everything(&self) -> bool {
        self.cluster.is_none() && self.broker.is_none()
    }

    pub fn covers(&self, broker: &BrokerData) -> bool {
        self.cluster.as_ref().is_none_or(|name| *name == broker.cluster)
            && self.covers_name(&broker.broker_name)
    }

    pub fn covers_name(&self, broker: &str) -> bool {
        self.broker.as_ref().is_none_or(|name| name == broker)
    }

    /// The part of a route that is meant. Fails if there is none.
    pub fn narrow(&self, topic: &str, mut route: Route) -> Result<Route> {
        if self.is_everything() {
            return Ok(route);
        }
        route.broker_datas.retain(|broker| self.covers(broker));
        let kept = &route.broker_datas;
        route.queue_datas.retain(|queues| kept.iter().any(|broker| broker.broker_name == queues.broker_name));
        if route.queue_datas.is_empty() {
            let remark = format!("topic {} does not exist on {self}", excerpt(topic));
            return Err(Refusal::new(response::TOPIC_NOT_EXIST, remark).into());
        }
        Ok(route)
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match (&self.cluster, &self.broker) {
            (None, None) => write!(f, "any broker"),
            (Some(cluster), None) => write!(f, "cluster {}", excerpt(cluster)),
            (None, Some(broker)) => write!(f, "broker {}", excerpt(broker)),
            (Some(cluster), Some(broker)) => {
                write!(f, "broker {} of cluster {}", excerpt(broker), excerpt(cluster))
            }
        }
    }
}
