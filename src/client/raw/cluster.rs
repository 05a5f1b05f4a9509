//! Finds brokers and queues through the name servers, and keeps one connection to each.

use std::collections::HashMap;
use std::sync::Arc;

use tokio::sync::Mutex;

use super::{Answer, Connection, Error};
use crate::wire::cluster::ClusterStatus;
use crate::wire::code::request;
use crate::wire::command::Command;
use crate::wire::route::{
    BrokerData, ClusterInfo, PERM_READ, PERM_WRITE, PRIMARY_ID, Queues, Route, TopicList,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Queue {
    pub topic: String,
    pub broker: String,
    pub address: String,
    pub id: u32,
}

pub struct Cluster {
    pub(super) name_servers: Vec<String>,
    connections: Mutex<HashMap<String, Arc<Connection>>>,
}

impl Cluster {
    pub fn new(name_servers: Vec<String>) -> Cluster {
        Cluster { name_servers, connections: Mutex::default() }
    }

    /// An answer with an error code is still `Ok`.
    pub async fn call(
        &self,
        address: &str,
        code: i32,
        finish: impl FnOnce(Command<'_>),
    ) -> Result<Answer, Error> {
        let connection = {
            let mut connections = self.connections.lock().await;
            match connections.get(address).filter(|connection| !connection.is_closed()) {
                Some(connection) => connection.clone(),
                None => {
                    let connection = Arc::new(Connection::open(address).await?);
                    connections.insert(address.to_owned(), connection.clone());
                    connection
                }
            }
        };
        connection.call(code, finish).await
    }

    pub async fn route(&self, topic: &str) -> Result<Route, Error> {
        self.ask_name_server(request::ROUTE, |command| command.text("topic", topic).finish()).await?.json()
    }

    pub async fn topics(&self) -> Result<Vec<String>, Error> {
        let list: TopicList =
            self.ask_name_server(request::TOPIC_LIST, |command| command.finish()).await?.json()?;
        Ok(list.topic_list)
    }

    /// The name and address of every broker's primary.
    pub async fn primaries(&self) -> Result<Vec<(String, String)>, Error> {
        let info: ClusterInfo =
            self.ask_name_server(request::CLUSTER_INFO, |command| command.finish()).await?.json()?;
        let found: Vec<_> = info.broker_addr_table.values().filter_map(primary).collect();
        if found.is_empty() {
            return Err(Error::NoBroker("no broker is registered with the name server".into()));
        }
        Ok(found)
    }

    pub async fn status(&self) -> Result<ClusterStatus, Error> {
        self.ask_name_server(request::CLUSTER_STATUS, |command| command.finish()).await?.json()
    }

    pub async fn hand_over(&self, broker: &str) -> Result<ClusterStatus, Error> {
        self.ask_name_server(request::HAND_OVER, |command| command.text("brokerName", broker).finish())
            .await?
            .json()
    }

    pub async fn replace_voter(&self, old: &str, new: &str) -> Result<ClusterStatus, Error> {
        self.ask_name_server(request::REPLACE_VOTER, |command| {
            command.text("old", old).text("new", new).finish()
        })
        .await?
        .json()
    }

    pub async fn read_queues(&self, topic: &str) -> Result<Vec<Queue>, Error> {
        queues(topic, &self.route(topic).await?, "readable", |q| {
            u32::from(q.perm & PERM_READ != 0) * q.read_queue_nums
        })
    }

    pub async fn write_queues(&self, topic: &str) -> Result<Vec<Queue>, Error> {
        queues(topic, &self.route(topic).await?, "writable", |q| {
            u32::from(q.perm & PERM_WRITE != 0) * q.write_queue_nums
        })
    }

    /// Asks each name server in turn until one answers.
    async fn ask_name_server(&self, code: i32, finish: impl Fn(Command<'_>)) -> Result<Answer, Error> {
        let mut failure = Error::NoBroker("no name server address was given".into());
        for address in &self.name_servers {
            match self.call(address, code, &finish).await {
                Ok(answer) => return answer.success(),
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }
}

fn primary(broker: &BrokerData) -> Option<(String, String)> {
    Some((broker.broker_name.clone(), broker.broker_addrs.get(&PRIMARY_ID)?.clone()))
}

/// The name and primary of each broker in a route, with what it offers, sorted by name as Java sorts them.
pub(super) fn offers(route: &Route) -> Vec<(String, String, Queues)> {
    let offer = |(name, address): (String, String)| {
        let queues = route.queue_datas.iter().find(|data| data.broker_name == name)?.queues;
        Some((name, address, queues))
    };
    let mut offers: Vec<_> = route.broker_datas.iter().filter_map(primary).filter_map(offer).collect();
    offers.sort_by(|a, b| a.0.cmp(&b.0));
    offers
}

fn queues(
    topic: &str,
    route: &Route,
    kind: &str,
    count: impl Fn(Queues) -> u32,
) -> Result<Vec<Queue>, Error> {
    let mut all = Vec::new();
    for (broker, address, queues) in offers(route) {
        let queue =
            |id| Queue { topic: topic.to_owned(), broker: broker.clone(), address: address.clone(), id };
        all.extend((0..count(queues)).map(queue));
    }
    if all.is_empty() {
        return Err(Error::NoBroker(format!("topic {topic} has no {kind} queue")));
    }
    Ok(all)
}
