//! Keeps a member known to its brokers, and finds out which queues are its own.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, Weak};
use std::time::Duration;

use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::allocation;
use super::filter::Filter;
use super::requests::Identity;
use crate::client::error::{Error, ErrorKind};
use crate::client::position::Position;
use crate::client::raw::{Connection, REQUEST_MAX};
use crate::model::queue::MessageQueue;
use crate::model::route::{PRIMARY_ID, Route};
use crate::wire::code::{request, response};
use crate::wire::command::Command;

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(20);

pub struct Membership {
    me: Arc<Identity>,
    /// The group's retry topic is one of them.
    topics: BTreeMap<String, Topic>,
    heartbeat: Value,
    /// By the addresses in the routes. A broker ties a member to its connection, so a new one needs a new heartbeat.
    greeted: HashMap<String, (Weak<Connection>, Instant)>,
    /// What access control said in the last refresh, if it said no.
    pub denial: Option<Error>,
}

struct Topic {
    filter: Filter,
    /// The last that was found.
    route: Route,
    /// As last worked out. It stands while no broker lists the members.
    share: Vec<MessageQueue>,
}

impl Topic {
    fn primaries(&self) -> impl Iterator<Item = (&String, &String)> {
        let brokers = self.route.broker_datas.iter();
        brokers.filter_map(|broker| Some((&broker.broker_name, broker.broker_addrs.get(&PRIMARY_ID)?)))
    }
}

impl Membership {
    pub fn new(me: Arc<Identity>, filters: BTreeMap<String, Filter>) -> Membership {
        let subscriptions: Vec<_> =
            filters.iter().map(|(topic, it)| it.subscription(topic, me.version)).collect();
        let consumer = json!({
            "groupName": me.group,
            "consumeType": "CONSUME_PASSIVELY",
            "messageModel": "CLUSTERING",
            "consumeFromWhere": match me.start {
                Position::First => "CONSUME_FROM_FIRST_OFFSET",
                Position::Last => "CONSUME_FROM_LAST_OFFSET",
                Position::Time(_) => "CONSUME_FROM_TIMESTAMP",
            },
            "subscriptionDataSet": subscriptions,
            "unitMode": false,
        });
        let heartbeat =
            json!({ "clientID": me.client_id, "consumerDataSet": [consumer], "producerDataSet": [] });
        let topic = |(name, filter)| (name, Topic { filter, route: Route::default(), share: Vec::new() });
        Membership {
            me,
            topics: filters.into_iter().map(topic).collect(),
            heartbeat,
            greeted: HashMap::new(),
            denial: None,
        }
    }

    /// Has a broker judge each SQL92 filter, before a heartbeat can make a bad one the whole group's.
    pub async fn check_filters(&self) -> Result<(), Error> {
        let Identity { cluster, group, client_id, version, .. } = &*self.me;
        for (name, topic) in self.topics.iter().filter(|(_, topic)| topic.filter.is_sql()) {
            let judges = match cluster.look_up(name).await {
                Ok(route) => {
                    route.broker_datas.into_iter().flat_map(|it| it.broker_addrs.into_values()).collect()
                }
                Err(_) => cluster.look_up_primaries().await?,
            };
            let subscription = topic.filter.subscription(name, *version);
            let body = json!({ "clientId": client_id, "group": group, "subscriptionData": subscription });
            let mut verdict = Err(Error::NoBroker(format!("no broker can check the filter on topic {name}")));
            for address in judges {
                verdict = cluster.ask(&address, request::CHECK_FILTER, |command| command.json(&body)).await;
                if !verdict.as_ref().is_err_and(|error| error.code().is_none()) {
                    break;
                }
            }
            verdict?;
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
            note(self.me.cluster.look_up(name).await.map(|route| topic.route = route));
        }
        let primaries = self.topics.values().flat_map(Topic::primaries);
        let addresses: BTreeSet<String> = primaries.map(|(_, address)| address.clone()).collect();
        self.greeted.retain(|address, _| addresses.contains(address));
        for address in &addresses {
            let outcome = self.greet(address).await;
            if outcome.as_ref().is_err_and(|error| error.kind() != ErrorKind::Refused) {
                self.me.cluster.doubt_name_server();
            }
            note(outcome);
        }
        let mut lists = HashMap::new();
        for address in addresses.iter().filter(|&address| self.greeted.contains_key(address)) {
            note(self.members(address).await.map(|members| drop(lists.insert(address, members))));
        }
        if let Some(error) = denial.as_ref().filter(|_| self.denial.is_none()) {
            tracing::warn!("a member of group {} is denied: {error}", self.me.group);
        }
        self.denial = denial;
        self.greeted.retain(|address, _| lists.contains_key(address));
        for (name, topic) in &mut self.topics {
            let Some(members) = topic.primaries().find_map(|(_, address)| lists.get(address)) else {
                continue;
            };
            let queue = |(broker, queue_id): (&str, u32)| MessageQueue {
                broker_name: broker.to_owned(),
                queue_id,
                topic: name.clone(),
            };
            topic.share =
                allocation::share(&topic.route, members, &self.me.client_id).into_iter().map(queue).collect();
        }
        is_complete
    }

    pub fn queues(&self) -> impl Iterator<Item = (&MessageQueue, &Filter)> {
        self.topics.values().flat_map(|topic| topic.share.iter().map(|queue| (queue, &topic.filter)))
    }

    pub fn address(&self, queue: &MessageQueue) -> Option<&String> {
        let mut primaries = self.topics.get(&queue.topic)?.primaries();
        primaries.find(|(name, _)| **name == queue.broker_name).map(|(_, address)| address)
    }

    /// A broker that does not hear this finds out when the connection closes.
    pub async fn leave(&self) {
        let Identity { cluster, group, client_id, .. } = &*self.me;
        let finish =
            |command: Command<'_>| command.text("clientID", client_id).text("consumerGroup", group).finish();
        for address in self.greeted.keys() {
            if let Err(error) = cluster.ask(address, request::UNREGISTER_CLIENT, finish).await {
                tracing::debug!("cannot take leave of {address}: {error}");
            }
        }
    }

    async fn greet(&mut self, address: &str) -> Result<(), Error> {
        let (last, deadline) = (self.greeted.remove(address), Instant::now() + REQUEST_MAX);
        let connection = self.me.cluster.connection_by(address, deadline).await?;
        let this = Arc::downgrade(&connection);
        let at = match last {
            Some((known, at)) if known.ptr_eq(&this) && at.elapsed() < HEARTBEAT_INTERVAL => at,
            _ => {
                let finish = |command: Command<'_>| command.json(&self.heartbeat);
                connection.call_until(request::HEARTBEAT, deadline, None, finish).await?.success()?;
                Instant::now()
            }
        };
        self.greeted.insert(address.to_owned(), (this, at));
        Ok(())
    }

    /// Fails if we are not among them, since that broker needs another heartbeat.
    async fn members(&self, address: &str) -> Result<Vec<String>, Error> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Members {
            consumer_id_list: Vec<String>,
        }
        let finish = |command: Command<'_>| command.text("consumerGroup", &self.me.group).finish();
        let members: Members = self.me.cluster.ask(address, request::GROUP_MEMBERS, finish).await?.json()?;
        Some(members.consumer_id_list)
            .filter(|members| members.contains(&self.me.client_id))
            .ok_or_else(|| Error::NoBroker(format!("{address} has forgotten this member")))
    }
}
