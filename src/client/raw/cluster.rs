//! Finds brokers and queues through the name servers, and keeps one connection to each.

use std::collections::HashMap;
use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use super::{Answer, Connection, Error, Listener, Security};
use crate::wire::cluster::ClusterStatus;
use crate::wire::code::{request, response};
use crate::wire::command::Command;
use crate::wire::route::{
    BrokerData, ClusterInfo, PERM_READ, PERM_WRITE, PRIMARY_ID, Queues, Route, TopicList,
};

/// For a request that a broker may answer only once it is on disk.
pub const REQUEST_MAX: Duration = Duration::from_secs(10);
/// A name server answers from memory, so a slower one is passed over.
const LOOKUP_MAX: Duration = Duration::from_secs(3);

/// Locked while it connects, so that a slow address holds up no other.
type Slot = Arc<tokio::sync::Mutex<Option<Arc<Connection>>>>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Queue {
    pub topic: String,
    pub broker: String,
    pub address: String,
    pub id: u32,
}

pub struct Cluster {
    pub(super) name_servers: Vec<String>,
    /// The name server that lookups ask first.
    favourite: AtomicUsize,
    /// One for each address in use. Servers close idle connections, whose slots then go.
    connections: Mutex<HashMap<String, Slot>>,
    listener: Option<Listener>,
    security: Security,
}

impl Cluster {
    pub fn new(name_servers: Vec<String>, security: Security) -> Cluster {
        Cluster {
            name_servers,
            favourite: AtomicUsize::new(0),
            connections: Mutex::default(),
            listener: None,
            security,
        }
    }

    pub fn security(&self) -> &Security {
        &self.security
    }

    /// Takes addresses with `;` or `,` between them, and fails unless one of them accepts a connection.
    pub(crate) async fn reach(
        name_servers: &str,
        security: Security,
        listener: Option<Listener>,
    ) -> Result<Cluster, Error> {
        let addresses = name_servers.split([';', ',']).map(str::trim).filter(|address| !address.is_empty());
        let cluster = Cluster { listener, ..Cluster::new(addresses.map(str::to_owned).collect(), security) };
        let mut failure = Error::Invalid("no name server address was given".into());
        for index in 0..cluster.name_servers.len() {
            match cluster.connection(&cluster.name_servers[index]).await {
                Ok(_) => return Ok(Cluster { favourite: AtomicUsize::new(index), ..cluster }),
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    /// An answer with an error code is still `Ok`.
    pub async fn call(
        &self,
        address: &str,
        code: i32,
        finish: impl FnOnce(Command<'_>),
    ) -> Result<Answer, Error> {
        self.connection(address).await?.call(code, finish).await
    }

    /// The same with a shorter wait, and with an error code as an error.
    pub(crate) async fn ask(
        &self,
        address: &str,
        code: i32,
        finish: impl FnOnce(Command<'_>),
    ) -> Result<Answer, Error> {
        let deadline = Instant::now() + REQUEST_MAX;
        self.connection_by(address, deadline).await?.call_until(code, deadline, None, finish).await?.success()
    }

    pub(crate) async fn connection_by(
        &self,
        address: &str,
        deadline: Instant,
    ) -> Result<Arc<Connection>, Error> {
        timeout_at(deadline, self.connection(address)).await.unwrap_or_else(|_| {
            Err(Error::Unreachable { address: address.to_owned(), cause: io::ErrorKind::TimedOut.into() })
        })
    }

    async fn connection(&self, address: &str) -> Result<Arc<Connection>, Error> {
        let slot = self.slot(address);
        let mut slot = slot.lock().await;
        match slot.as_ref().filter(|connection| !connection.is_closed()) {
            Some(connection) => Ok(connection.clone()),
            None => Ok(slot
                .insert(Arc::new(
                    Connection::open_with(address, &self.security, self.listener.clone()).await?,
                ))
                .clone()),
        }
    }

    fn slot(&self, address: &str) -> Slot {
        let mut slots = self.connections.lock().expect("no holder panics");
        if let Some(slot) = slots.get(address) {
            return slot.clone();
        }
        let is_open =
            |slot: &Slot| slot.try_lock().is_ok_and(|it| it.as_ref().is_some_and(|it| !it.is_closed()));
        slots.retain(|_, slot| Arc::strong_count(slot) > 1 || is_open(slot));
        slots.entry(address.to_owned()).or_default().clone()
    }

    /// A route for a client that keeps running: it passes over a name server that hangs, or that has just started and
    /// does not know the topic yet.
    pub(crate) async fn look_up(&self, topic: &str) -> Result<Route, Error> {
        self.ask_any(request::ROUTE, |command| command.text("topic", topic).finish()).await?.json()
    }

    /// The address of every primary, found in the same way.
    pub(crate) async fn look_up_primaries(&self) -> Result<Vec<String>, Error> {
        let info: ClusterInfo =
            self.ask_any(request::CLUSTER_INFO, |command| command.finish()).await?.json()?;
        Ok(info.broker_addr_table.values().filter_map(primary).map(|(_, address)| address).collect())
    }

    /// Turns to the next name server, since one that is cut off from the rest goes on naming a dead primary.
    pub(crate) fn doubt_name_server(&self) {
        self.favourite.fetch_add(1, Relaxed);
    }

    async fn ask_any(&self, code: i32, finish: impl Fn(Command<'_>)) -> Result<Answer, Error> {
        let (first, count) = (self.favourite.load(Relaxed), self.name_servers.len());
        let mut failure = Error::NoBroker("no name server address was given".into());
        for index in (first..first + count).map(|index| index % count) {
            let (address, deadline) = (&self.name_servers[index], Instant::now() + LOOKUP_MAX);
            let answer = async {
                let connection = self.connection_by(address, deadline).await?;
                connection.call_until(code, deadline, None, &finish).await?.success()
            };
            match answer.await {
                Ok(answer) => {
                    self.favourite.store(index, Relaxed);
                    return Ok(answer);
                }
                Err(_) if failure.has_code(response::TOPIC_NOT_EXIST) => {}
                // A lookup changes nothing, so its outcome is not in doubt.
                Err(Error::Lost(_) | Error::Timeout(_)) => {
                    failure = Error::NoBroker(format!("the name server {address} did not answer"));
                }
                Err(error) => failure = error,
            }
        }
        Err(failure)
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
        writable(topic, &self.route(topic).await?)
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

/// In the order of the list that a Java producer picks from.
pub fn writable(topic: &str, route: &Route) -> Result<Vec<Queue>, Error> {
    queues(topic, route, "writable", |q| u32::from(q.perm & PERM_WRITE != 0) * q.write_queue_nums)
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
