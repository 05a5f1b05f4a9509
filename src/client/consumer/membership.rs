//! Keeps a member known to its brokers, and finds out which queues are its own.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, Weak};
use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::Instant;

use super::{Filter, Member, Model, allocation};
use crate::client::raw::{Connection, REQUEST_MAX};
use crate::client::{Error, ErrorKind, Position, Result};
use crate::model::{MessageQueue, Route};
use crate::wire::{Command, request, response};

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(20);

/// Keeps a member in its group. It owns the routes of the subscribed topics, sends the heartbeats, and works out which
/// queues are assigned to the member. The supervisor calls [`Membership::refresh`] in each round.
pub struct Membership {
    member: Arc<Member>,
    /// The group's retry topic is one of them, except in a broadcast group.
    topics: BTreeMap<String, Topic>,
    /// The body of every heartbeat.
    heartbeat: Value,
    /// The connection and the time of the last heartbeat to each primary. A broker ties a member to its connection, so
    /// a new connection needs a new heartbeat.
    heartbeats: HashMap<String, (Weak<Connection>, Instant)>,
    /// What access control said in the last refresh, if it said no.
    pub denial: Option<Error>,
}

/// One subscribed topic, with its route and this member's queues in it.
struct Topic {
    filter: Filter,
    /// The last route that was found.
    route: Route,
    /// This member's queues. They stay as they are while no broker lists the group's members.
    assigned: Vec<MessageQueue>,
}

impl Topic {
    fn primaries(&self) -> impl Iterator<Item = (&String, &String)> {
        let brokers = self.route.broker_datas.iter();
        brokers.filter_map(|broker| Some((&broker.broker_name, broker.primary()?)))
    }
}

impl Membership {
    pub fn new(member: Arc<Member>, filters: BTreeMap<String, Filter>) -> Membership {
        let subscriptions: Vec<_> =
            filters.iter().map(|(topic, it)| it.subscription(topic, member.version)).collect();
        let consumer = json!({
            "groupName": member.group,
            "consumeType": if matches!(member.model, Model::Leases) { "CONSUME_POP" } else { "CONSUME_PASSIVELY" },
            "messageModel": if member.settings.is_broadcast { "BROADCASTING" } else { "CLUSTERING" },
            "consumeFromWhere": match member.start {
                Position::First => "CONSUME_FROM_FIRST_OFFSET",
                Position::Last => "CONSUME_FROM_LAST_OFFSET",
                Position::Time(_) => "CONSUME_FROM_TIMESTAMP",
            },
            "subscriptionDataSet": subscriptions,
            "unitMode": false,
        });
        let heartbeat =
            json!({ "clientID": member.client_id, "consumerDataSet": [consumer], "producerDataSet": [] });
        let topic = |(name, filter)| (name, Topic { filter, route: Route::default(), assigned: Vec::new() });
        let topics = filters.into_iter().map(topic).collect();
        Membership { member, topics, heartbeat, heartbeats: HashMap::new(), denial: None }
    }

    /// Has a broker check each SQL92 filter, before a heartbeat can make a bad one the whole group's.
    pub async fn check_filters(&self) -> Result<()> {
        let Member { cluster, group, client_id, version, .. } = &*self.member;
        for (name, topic) in self.topics.iter().filter(|(_, topic)| topic.filter.is_sql()) {
            let brokers = match cluster.look_up(name).await {
                Ok(route) => {
                    route.broker_datas.into_iter().flat_map(|it| it.broker_addrs.into_values()).collect()
                }
                Err(_) => cluster.look_up_primaries().await?,
            };
            let subscription = topic.filter.subscription(name, *version);
            let body = json!({ "clientId": client_id, "group": group, "subscriptionData": subscription });
            let mut outcome = Err(Error::NoBroker(format!("no broker can check the filter on topic {name}")));
            for address in brokers {
                outcome = cluster.ask(&address, request::CHECK_FILTER, |command| command.json(&body)).await;
                // Another broker is asked only if this one did not respond.
                if !outcome.as_ref().is_err_and(|error| error.code().is_none()) {
                    break;
                }
            }
            outcome?;
        }
        Ok(())
    }

    /// Fetches the routes, sends the heartbeats that are due and works out the assignment. It goes on after a failure,
    /// and returns whether every step succeeded.
    pub async fn refresh(&mut self) -> bool {
        let mut failures = Vec::new();
        for (name, topic) in &mut self.topics {
            match self.member.cluster.look_up(name).await {
                Ok(route) => topic.route = route,
                Err(error) => failures.push(error),
            }
        }
        let primaries = self.topics.values().flat_map(Topic::primaries);
        let addresses: BTreeSet<String> = primaries.map(|(_, address)| address.clone()).collect();
        self.heartbeats.retain(|address, _| addresses.contains(address));
        for address in &addresses {
            if let Err(error) = self.send_heartbeat(address).await {
                if error.kind() != ErrorKind::Refused {
                    self.member.cluster.switch_name_server();
                }
                failures.push(error);
            }
        }
        let mut lists = HashMap::new();
        for address in addresses.iter().filter(|&address| self.heartbeats.contains_key(address)) {
            match self.members(address).await {
                Ok(members) => _ = lists.insert(address, members),
                Err(error) => failures.push(error),
            }
        }
        for error in &failures {
            tracing::debug!("a member's refresh is incomplete: {error}");
        }
        let is_complete = failures.is_empty();
        let denial = failures.into_iter().rfind(|error| error.has_code(response::NO_PERMISSION));
        if let (Some(error), None) = (&denial, &self.denial) {
            tracing::warn!("a member of group {} is denied: {error}", self.member.group);
        }
        self.denial = denial;
        self.heartbeats.retain(|address, _| lists.contains_key(address));
        for (name, topic) in &mut self.topics {
            let Some(members) = topic.primaries().find_map(|(_, address)| lists.get(address)) else {
                continue;
            };
            let queue = |(broker, queue_id): (&str, u32)| MessageQueue {
                broker_name: broker.to_owned(),
                queue_id,
                topic: name.clone(),
            };
            let mut assigned = allocation::allocate(&topic.route, members, &self.member.client_id);
            if matches!(self.member.model, Model::Leases) {
                // One receive covers all of a broker's queues, so the first stands for them all.
                assigned.retain(|&(_, queue_id)| queue_id == 0);
            }
            topic.assigned = assigned.into_iter().map(queue).collect();
        }
        is_complete
    }

    pub fn queues(&self) -> impl Iterator<Item = (&MessageQueue, &Filter)> {
        self.topics.values().flat_map(|topic| topic.assigned.iter().map(|queue| (queue, &topic.filter)))
    }

    pub fn address(&self, queue: &MessageQueue) -> Option<&String> {
        let mut primaries = self.topics.get(&queue.topic)?.primaries();
        primaries.find(|(name, _)| **name == queue.broker_name).map(|(_, address)| address)
    }

    /// Unregisters the member. A broker that misses the request finds out when the connection closes.
    pub async fn leave(&self) {
        let Member { cluster, group, client_id, .. } = &*self.member;
        let finish =
            |command: Command<'_>| command.text("clientID", client_id).text("consumerGroup", group).finish();
        for address in self.heartbeats.keys() {
            if let Err(error) = cluster.ask(address, request::UNREGISTER_CLIENT, finish).await {
                tracing::debug!("cannot unregister from {address}: {error}");
            }
        }
    }

    async fn send_heartbeat(&mut self, address: &str) -> Result<()> {
        let (last, deadline) = (self.heartbeats.remove(address), Instant::now() + REQUEST_MAX);
        let connection = self.member.cluster.connection_by(address, deadline).await?;
        let this = Arc::downgrade(&connection);
        let at = match last {
            Some((known, at)) if known.ptr_eq(&this) && at.elapsed() < HEARTBEAT_INTERVAL => at,
            _ => {
                let finish = |command: Command<'_>| command.json(&self.heartbeat);
                connection.call_until(request::HEARTBEAT, deadline, None, finish).await?.success()?;
                Instant::now()
            }
        };
        self.heartbeats.insert(address.to_owned(), (this, at));
        Ok(())
    }

    /// The members among which the queues are divided. Fails if we are not one of them, since that broker needs
    /// another heartbeat.
    async fn members(&self, address: &str) -> Result<Vec<String>> {
        if !matches!(self.member.model, Model::Clustering) {
            return Ok(vec![self.member.client_id.clone()]);
        }
        let members = self.member.cluster.group_members(address, &self.member.group).await?;
        if !members.contains(&self.member.client_id) {
            return Err(Error::NoBroker(format!("{address} has forgotten this member")));
        }
        Ok(members)
    }
}
