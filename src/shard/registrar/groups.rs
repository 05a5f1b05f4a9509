//! Heartbeats, and consumer groups' members, subscriptions and rebalance notices (34, 35, 38, 40, 46).

use std::collections::BTreeSet;
use std::sync::Arc;

use serde_json::json;

use super::{Desk, Registrar, Request};
use crate::log::TopicId;
use crate::shard::intake::{Declined, Incoming};
use crate::shard::peer::{Peer, Pool, Ticket};
use crate::state::Name;
use crate::state::change::{CatalogChange, Group, Start, Subscription, SubscriptionChange};
use crate::state::filter::{self, Filter};
use crate::state::members::{ConnectionId, Member, Software};
use crate::state::producers::Producer;
use crate::state::topic::SLOTS_MAX;
use crate::wire::code::{request, response};
use crate::wire::command::Command;
use crate::wire::heartbeat::{self, Consumer, FilterCheck, Heartbeat};
use crate::wire::pull::consumer_group;
use crate::wire::{Refusal, json_body, names};

/// How much memory a JSON body may take once it is parsed, per byte.
pub(super) const BODY_EXPANSION: usize = 4;
const NAME_BYTES_MAX: usize = 255;
const SUBSCRIPTIONS_MAX: usize = 10_000;

pub fn accept(incoming: &mut Incoming<'_>) -> Result<(), Declined> {
    let fields = &incoming.header.fields;
    let ticket = incoming.ticket(Pool::Control, 256 + BODY_EXPANSION * incoming.body.len())?;
    let request = match incoming.header.code {
        request::HEARTBEAT => {
            let heartbeat = check_heartbeat(json_body("heartbeat", incoming.body)?)?;
            incoming.connection.has_sent_heartbeat = true;
            if let Some(account) = incoming.account {
                incoming.connection.peer.account.store(Some(Arc::new(account.name.clone())));
            }
            let software = Software { language: incoming.header.language, version: incoming.header.version };
            Request::Heartbeat(ticket, heartbeat, software)
        }
        request::UNREGISTER_CLIENT => {
            // C++ sends an empty name for the kind of group that it does not mean.
            let group = |field| {
                fields.field(field).value.filter(|name| !name.is_empty()).map(names::check_group).transpose()
            };
            let (consumers, producers) =
                (group("consumerGroup")?.map(Name::from), group("producerGroup")?.map(Name::from));
            Request::Unregister { ticket, consumers, producers }
        }
        request::GROUP_MEMBERS => Request::ListMembers(ticket, consumer_group(fields)?.into()),
        _ => {
            let FilterCheck { subscription_data } = json_body("filter check", incoming.body)?;
            Filter::parse(&subscription_data.expression_type, &subscription_data.sub_string)?;
            return incoming.succeed(|answer| answer.finish());
        }
    };
    incoming.post.tell_registrar(request);
    Ok(())
}

fn check_heartbeat(heartbeat: Heartbeat) -> Result<Heartbeat, Refusal> {
    names::check_client_id(&heartbeat.client_id)?;
    let mut groups = BTreeSet::new();
    for consumer in &heartbeat.consumer_data_set {
        if !groups.insert(names::check_group(&consumer.group_name)?) {
            return Err(Refusal::invalid(format!("the heartbeat names group {} twice", consumer.group_name)));
        } else if consumer.subscription_data_set.len() > SUBSCRIPTIONS_MAX {
            return Err(Refusal::invalid(format!(
                "a consumer subscribes to over {SUBSCRIPTIONS_MAX} topics"
            )));
        }
        for subscription in &consumer.subscription_data_set {
            filter::check_length(&subscription.sub_string)?;
            if subscription.topic.len().max(subscription.expression_type.len()) > NAME_BYTES_MAX {
                return Err(Refusal::invalid(format!(
                    "a subscription's topic or type is over {NAME_BYTES_MAX} bytes"
                )));
            }
        }
    }
    Ok(heartbeat)
}

impl Registrar {
    pub(super) fn heartbeat(
        &mut self,
        ticket: Ticket,
        heartbeat: Heartbeat,
        software: Software,
        desk: &mut Desk<'_>,
    ) {
        let (peer, client_id) = (ticket.peer(), Name::from(heartbeat.client_id));
        // A send never checks its group's name, so a bad one only keeps the producer from being asked.
        let groups =
            heartbeat.producer_data_set.iter().filter_map(|it| names::check_group(&it.group_name).ok());
        let groups = groups.map(Name::from).collect();
        let producer = Producer {
            peer: peer.clone(),
            client_id: self.reply_address(&client_id, peer),
            software,
            groups,
            last_seen: desk.now,
        };
        let is_listed = self.producers.put(peer.id, producer, self.shared.budget.producer_bytes);
        let listed = if is_listed {
            Ok(())
        } else {
            Err(Refusal::system("producers fill their share of memory: raise --memory"))
        };
        let has_consumers = !heartbeat.consumer_data_set.is_empty();
        // One group's trouble does not cost the client its place in the others.
        let outcomes = heartbeat
            .consumer_data_set
            .into_iter()
            .map(|group| self.join(&ticket, (&client_id, software), group, desk));
        match outcomes.fold(listed, Result::and) {
            Ok(()) if has_consumers => self.succeed(ticket, desk, |answer| answer.finish()),
            Ok(()) => desk.post.succeed(ticket, |answer| answer.finish()),
            Err(refusal) => desk.post.refuse(ticket, &refusal),
        }
    }

    /// Replies go by client id, so an id stays with the account that has it. A latecomer from another account is listed
    /// under a name that none of its requests carry, and is still asked about transactions.
    fn reply_address(&self, client_id: &Name, peer: &Peer) -> Name {
        let holder = self.producers.named(client_id).map(|holder| holder.peer.account.load_full());
        match peer.account.load_full() {
            Some(own) if holder.is_some_and(|holder| holder.as_ref() != Some(&own)) => {
                format!("{client_id} (of account {own})").into()
            }
            _ => client_id.clone(),
        }
    }

    pub(super) fn leave(&mut self, group: &Name, connection: ConnectionId, desk: &mut Desk<'_>) {
        if self.members.leave(group, connection).is_some() {
            self.notify(group, desk);
        }
    }

    /// Ends a membership without a goodbye.
    pub(super) fn lose(&mut self, group: &Name, connection: ConnectionId, desk: &mut Desk<'_>) {
        let client = self.members.get(group, connection).map(|member| member.client_id.clone());
        self.leave(group, connection, desk);
        if let Some(client) =
            client.filter(|_| self.tentative.group(group).is_some_and(|it| it.settings.is_broadcast))
        {
            self.members.note_vanished(group, client, desk.now);
        }
    }

    pub(super) fn list_members(&self, ticket: Ticket, group: &str, desk: &mut Desk<'_>) {
        let ids: BTreeSet<_> = self.members.of(group).map(|member| &member.client_id).collect();
        if ids.is_empty() {
            return desk.post.refuse(
                ticket,
                &Refusal::new(response::SYSTEM_ERROR, format!("group {group} has no members")),
            );
        }
        // A consumer goes on to ask for offsets and to pull, and the queues' owners must know its heartbeat by then.
        self.succeed(ticket, desk, |answer| answer.json(&json!({ "consumerIdList": ids })));
    }

    fn join(
        &mut self,
        ticket: &Ticket,
        (client_id, software): (&Name, Software),
        consumer: Consumer,
        desk: &mut Desk<'_>,
    ) -> Result<(), Refusal> {
        let (peer, name) = (ticket.peer(), Name::from(consumer.group_name));
        let member = Member {
            peer: peer.clone(),
            client_id: client_id.clone(),
            software,
            is_active: consumer.is_active,
            subscriptions: consumer.subscription_data_set,
            joined: self.members.get(&name, peer.id).map_or(desk.now, |before| before.joined),
            last_seen: desk.now,
        };
        if !self.members.has_room(&name, peer.id, &member, self.shared.budget.member_bytes) {
            return Err(Refusal::system("group members fill their share of memory: raise --memory"));
        }
        let start = match consumer.consume_from_where {
            heartbeat::Start::Last => Start::Last,
            heartbeat::Start::First => Start::First,
            heartbeat::Start::Timestamp => Start::Timestamp,
        };
        let known = self.tentative.group(&name).map(|group| &group.settings);
        let takes_locks = known.is_some_and(|known| known.takes_locks);
        let settings = Group { name: name.clone(), is_broadcast: consumer.is_broadcast, start, takes_locks };
        // The member that joined last decides, so that members that disagree do not log at every heartbeat.
        if known.is_none() || (known != Some(&settings) && self.members.get(&name, peer.id).is_none()) {
            if known.is_none() { self.check_room(desk) } else { desk.journal.check_open() }?;
            self.stage(TopicId::NONE, CatalogChange::Group(settings), desk);
        }
        if self.members.join(&name, peer.id, member) {
            self.notify(&name, desk);
        }
        if self.members.is_unsettled(&name) {
            self.log_subscriptions(&name, desk)?;
            self.members.settle(&name);
        }
        // It must exist now: consumers see it only at a route poll, and tools find groups through it.
        let queues =
            self.tentative.group(&name).map_or(1, |group| group.rules.retry_queues.clamp(1, SLOTS_MAX));
        self.create_if_missing(&names::retry_topic(&name), queues, desk)
    }

    /// Makes the group's logged subscriptions those of its members.
    fn log_subscriptions(&mut self, group: &Name, desk: &mut Desk<'_>) -> Result<(), Refusal> {
        let logged = self.tentative.group(group).map(|group| group.subscriptions.clone()).unwrap_or_default();
        let wanted = self.members.subscriptions(group);
        let dropped = logged.keys().filter(|topic| !wanted.contains_key(&***topic));
        let mut changes: Vec<_> = dropped.map(|topic| (topic.clone(), None)).collect();
        for (&topic, &wanted) in &wanted {
            let old = logged.get(topic).map(|old| &old.subscription);
            let kind = if wanted.expression_type.is_empty() { "TAG" } else { &wanted.expression_type };
            let is_same = |old: &Subscription| *old.kind == *kind && *old.expression == *wanted.sub_string;
            if old.is_some_and(|old| is_same(old) && old.version >= wanted.sub_version) {
                continue;
            }
            let now_found =
                self.tentative.topic(topic).map_or((TopicId::NONE, 0), |(id, t)| (id, t.read_queues));
            let subscription = Subscription {
                kind: kind.into(),
                expression: wanted.sub_string.as_str().into(),
                version: wanted.sub_version,
                found: old.map_or(now_found, |old| old.found),
            };
            changes.push((topic.into(), Some(subscription)));
        }
        for (topic, subscription) in changes {
            let old_bytes = logged.get(&topic).map(|old| old.subscription.expression.len());
            let grows = subscription.as_ref().map(|new| new.expression.len()) > old_bytes;
            if grows { self.check_room(desk) } else { desk.journal.check_open() }?;
            let change = SubscriptionChange { group: group.clone(), topic, subscription };
            self.stage(TopicId::NONE, CatalogChange::Subscription(change), desk);
        }
        Ok(())
    }

    /// Tells the members to rebalance. One that is not reading is left to its own timer.
    pub(super) fn notify(&self, group: &str, desk: &mut Desk<'_>) {
        let is_notified = self.tentative.group(group).is_none_or(|group| group.rules.is_notified);
        for member in
            self.members.of(group).filter(|member| is_notified && member.peer.has_room(Pool::Output, true))
        {
            let mut notice = Vec::new();
            Command::oneway(&mut notice, request::MEMBERS_CHANGED, 0).text("consumerGroup", group).finish();
            desk.post.output(&member.peer, notice, None);
        }
    }
}
