//! Keeps a member known to its brokers, and finds out which queues are its own.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, Weak};
use std::time::Duration;

use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::allocation;
use super::filter::Filter;
use super::queue_client::Member;
use crate::client::error::{Error, ErrorKind};
use crate::client::position::Position;
use crate::client::raw::{Connection, REQUEST_MAX};
use crate::model::queue::MessageQueue;
use crate::model::route::{PRIMARY_ID, Route};
use crate::wire::code::{request, response};
use crate::wire::command::Command;

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(20);

pub struct Membership {
    member: Arc<Member>,
    /// The group's retry topic is one of them.
    topics: BTreeMap<String, Topic>,
    heartbeat: Value,
    /// By the addresses in the routes. A broker ties a member to its connection, so a new one needs a new heartbeat.
    heartbeats: HashMap<String, (Weak<Connection>, Instant)>,
    /// What access control said in the last refresh, if it said no.
    pub denial: Option<Error>,
}

struct Topic {
    filter: Filter,
    /// The last that was found.
    route: Route,
    /// As last worked out. It stands while no broker lists the members.
    assigned: Vec<MessageQueue>,
}

impl Topic {
    fn primaries(&self) -> impl Iterator<Item = (&String, &String)> {
        let brokers = self.route.broker_datas.iter();
        brokers.filter_map(|broker| Some((&broker.broker_name, broker.broker_addrs.get(&PRIMARY_ID)?)))
    }
}

impl Membership {
    pub fn new(member: Arc<Member>, filters: BTreeMap<String, Filter>) -> Membership {
        let subscriptions: Vec<_> =
            filters.iter().map(|(topic, it)| it.subscription(topic, member.version)).collect();
        let consumer = json!({
            "groupName": member.group,
            "consumeType": "CONSUME_PASSIVELY",
            "messageModel": "CLUSTERING",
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
        Membership {
            member,
            topics: filters.into_iter().map(topic).collect(),
            heartbeat,
            heartbeats: HashMap::new(),
            denial: None,
        }
    }

    /// Has a broker judge each SQL92 filter, before a heartbeat can make a bad one the whole group's.
    pub async fn check_filters(&self) -> Result<(), Error> {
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
                if !outcome.as_ref().is_err_and(|error| error.code().is_none()) {
                    break;
                }
            }
            outcome?;
        }
        Ok(())
    }

    /// Fetches the routes, sends the heartbeats that are due and works out the shares. It does all that it can, and
    /// returns whether that was everything.
    pub async fn refresh(&mut self) -> bool {
        let (mut is_complete, mut denial) = (true, None);
        let mut note = |outcome: Result<(), Error>| {
            if let Err(error) = outcome {
                tracing::debug!("a member's refresh is incomplete: {error}");
                is_complete = false;
                if error.has_code(response::NO_PERMISSION) {
                    denial = Some(error);
                }
            }
        };
        for (name, topic) in &mut self.topics {
            note(self.member.cluster.look_up(name).await.map(|route| topic.route = route));
        }
        let primaries = self.topics.values().flat_map(Topic::primaries);
        let addresses: BTreeSet<String> = primaries.map(|(_, address)| address.clone()).collect();
        self.heartbeats.retain(|address, _| addresses.contains(address));
        for address in &addresses {
            let outcome = self.send_heartbeat(address).await;
            if outcome.as_ref().is_err_and(|error| error.kind() != ErrorKind::Refused) {
                self.member.cluster.switch_name_server();
            }
            note(outcome);
        }
        let mut lists = HashMap::new();
        for address in addresses.iter().filter(|&address| self.heartbeats.contains_key(address)) {
            note(self.members(address).await.map(|members| drop(lists.insert(address, members))));
        }
        if let Some(error) = denial.as_ref().filter(|_| self.denial.is_none()) {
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
            topic.assigned = allocation::allocate(&topic.route, members, &self.member.client_id)
                .into_iter()
                .map(queue)
                .collect();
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

    /// A broker that does not hear this finds out when the connection closes.
    pub async fn leave(&self) {
        let Member { cluster, group, client_id, .. } = &*self.member;
        let finish =
            |command: Command<'_>| command.text("clientID", client_id).text("consumerGroup", group).finish();
        for address in self.heartbeats.keys() {
            if let Err(error) = cluster.ask(address, request::UNREGISTER_CLIENT, finish).await {
                tracing::debug!("cannot take leave of {address}: {error}");
            }
        }
    }

    async fn send_heartbeat(&mut self, address: &str) -> Result<(), Error> {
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

    /// Fails if we are not among them, since that broker needs another heartbeat.
    async fn members(&self, address: &str) -> Result<Vec<String>, Error> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Members {
            consumer_id_list: Vec<String>,
        }
        let finish = |command: Command<'_>| command.text("consumerGroup", &self.member.group).finish();
        let members: Members =
            self.member.cluster.ask(address, request::GROUP_MEMBERS, finish).await?.json()?;
        Some(members.consumer_id_list)
            .filter(|members| members.contains(&self.member.client_id))
            .ok_or_else(|| Error::NoBroker(format!("{address} has forgotten this member")))
    }
}
