//! Heartbeats, and consumer groups' members, subscriptions and rebalance notices (34, 35, 38, 40, 46).

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use serde_json::json;

use super::{Context, Coordinator, Request};
use crate::engine::dispatcher::{Declined, Incoming};
use crate::engine::session::{Pool, ReplyTo, Session};
use crate::log::TopicId;
use crate::model::{ErrorKind, Name, RequestError, names};
use crate::state::assignment::{self, TWIN_ANSWERS_WITHIN};
use crate::state::change::{CatalogChange, Group, Start, Subscription, SubscriptionChange};
use crate::state::filter::{self, Filter};
use crate::state::members::{ConnectionId, Member, Software, Subscriptions};
use crate::state::producers::Producer;
use crate::state::topic::SLOTS_MAX;
use crate::wire::code::request;
use crate::wire::command::Command;
use crate::wire::heartbeat::{self, FilterCheck, Heartbeat};
use crate::wire::json_body;
use crate::wire::pull::consumer_group;

/// How much memory a JSON body may take once it is parsed, per byte.
pub(super) const BODY_EXPANSION: usize = 4;
const NAME_BYTES_MAX: usize = 255;
const SUBSCRIPTIONS_MAX: usize = 10_000;

pub fn accept(incoming: &mut Incoming<'_>) -> Result<(), Declined> {
    let fields = &incoming.header.fields;
    let reply_to = incoming.reply_to(Pool::Control, 256 + BODY_EXPANSION * incoming.body.len())?;
    let request = match incoming.header.code {
        request::HEARTBEAT => {
            let heartbeat = check_heartbeat(json_body("heartbeat", incoming.body)?)?;
            incoming.connection.has_sent_heartbeat = true;
            if let Some(account) = incoming.account {
                incoming.connection.session.account.store(Some(account.clone()));
            }
            let software = Software { language: incoming.header.language, version: incoming.header.version };
            Request::Heartbeat(reply_to, heartbeat, software)
        }
        request::UNREGISTER_CLIENT => {
            // C++ sends an empty name for the kind of group that it does not mean.
            let group = |field| fields.field(field).value.filter(|name| !name.is_empty());
            let consumers = group("consumerGroup").map(names::check_group).transpose()?.map(Name::from);
            let producers =
                group("producerGroup").map(names::check_producer_group).transpose()?.map(Name::from);
            Request::Unregister { reply_to, consumers, producers }
        }
        request::GROUP_MEMBERS => Request::ListMembers(reply_to, consumer_group(fields)?.into()),
        _ => {
            incoming.admit_filter(incoming.body.len())?;
            let FilterCheck { subscription_data } = json_body("filter check", incoming.body)?;
            Filter::parse(&subscription_data.expression_type, &subscription_data.sub_string)?;
            return incoming.succeed(|answer| answer.finish());
        }
    };
    incoming.mailbox.tell_coordinator(request);
    Ok(())
}

fn check_heartbeat(heartbeat: Heartbeat) -> Result<Heartbeat, RequestError> {
    names::check_client_id(&heartbeat.client_id)?;
    let mut groups = BTreeSet::new();
    for consumer in &heartbeat.consumer_data_set {
        if !groups.insert(names::check_group(&consumer.group_name)?) {
            return Err(ErrorKind::Invalid
                .because(format!("the heartbeat names group {} twice", consumer.group_name)));
        } else if consumer.subscription_data_set.len() > SUBSCRIPTIONS_MAX {
            return Err(ErrorKind::Invalid
                .because(format!("a consumer subscribes to over {SUBSCRIPTIONS_MAX} topics")));
        }
        for subscription in &consumer.subscription_data_set {
            filter::check_length(&subscription.sub_string)?;
            if subscription.topic.len().max(subscription.expression_type.len()) > NAME_BYTES_MAX {
                return Err(ErrorKind::Invalid
                    .because(format!("a subscription's topic or type is over {NAME_BYTES_MAX} bytes")));
            }
        }
    }
    Ok(heartbeat)
}

impl Coordinator {
    pub(super) fn heartbeat(
        &mut self,
        reply_to: ReplyTo,
        heartbeat: Heartbeat,
        software: Software,
        cx: &mut Context<'_>,
    ) {
        let (session, client_id) = (reply_to.session(), Name::from(heartbeat.client_id));
        // A send never checks its group's name, so a bad one only keeps the producer from being asked.
        let groups = heartbeat
            .producer_data_set
            .iter()
            .filter_map(|it| names::check_producer_group(&it.group_name).ok());
        let groups = groups.map(Name::from).collect();
        let producer = Producer {
            session: session.clone(),
            client_id: self.reply_address(&client_id, session),
            software,
            groups,
            last_seen: cx.now,
        };
        let is_listed = self.producers.put(session.id, producer, self.shared.budget.producer_bytes);
        let listed = if is_listed {
            Ok(())
        } else {
            Err(ErrorKind::OverLimit.because("producers fill their share of memory: raise --memory"))
        };
        let (has_consumers, is_partial) = (!heartbeat.consumer_data_set.is_empty(), heartbeat.without_sub);
        let mut outcome = listed;
        // One group's trouble does not cost the client its place in the others.
        for consumer in heartbeat.consumer_data_set {
            let name = Name::from(&*consumer.group_name);
            let start = match consumer.consume_from_where {
                heartbeat::Start::Last => Start::Last,
                heartbeat::Start::First => Start::First,
                heartbeat::Start::Timestamp => Start::Timestamp,
            };
            let before = self.members.get(&name, session.id);
            let member = Member {
                session: session.clone(),
                client_id: client_id.clone(),
                software,
                is_active: consumer.is_active,
                is_broadcast: consumer.is_broadcast,
                subscriptions: match before {
                    _ if !is_partial => Subscriptions::new(consumer.subscription_data_set, false),
                    Some(before) => before.subscriptions.clone(),
                    None => self.guess_subscriptions(&name),
                },
                joined: before.map_or(cx.now, |before| before.joined),
                last_seen: cx.now,
                asked_for_members: before.and_then(|before| before.asked_for_members),
                is_silent: consumer.is_active || before.is_some_and(|before| before.is_silent),
            };
            outcome = outcome.and(self.join(&name, member, start, cx));
        }
        // A client leaves its subscriptions out only for a broker that has said it may, so for one that had this
        // address before us. This makes it send them again.
        let finish = |answer: Command<'_>| match is_partial {
            true => answer.text("IS_SUB_CHANGE", "true").text("IS_SUPPORT_HEART_BEAT_V2", "false").finish(),
            false => answer.finish(),
        };
        match outcome {
            Ok(()) if has_consumers => self.answer_consumer(reply_to, cx, finish),
            Ok(()) => cx.mailbox.succeed(reply_to, finish),
            Err(error) => cx.mailbox.refuse(reply_to, &error),
        }
    }

    /// For a new member whose heartbeat leaves its subscriptions out.
    fn guess_subscriptions(&self, group: &str) -> Subscriptions {
        let logged = self.tentative.group(group).into_iter().flat_map(|group| group.subscriptions.iter());
        let list = logged.map(|(topic, it)| heartbeat::Subscription {
            topic: topic.to_string(),
            sub_string: it.subscription.expression.to_string(),
            expression_type: it.subscription.kind.to_string(),
            sub_version: it.subscription.version,
        });
        Subscriptions::new(list.collect(), true)
    }

    /// Replies go by client id, so an id stays with the account that has it. A latecomer from another account is listed
    /// under a name that none of its requests carry, and is still asked about transactions.
    fn reply_address(&self, client_id: &Name, session: &Session) -> Name {
        let account_of = |session: &Session| session.account.load_full().map(|account| account.name.clone());
        let holder = self.producers.named(client_id).map(|holder| account_of(&holder.session));
        match account_of(session) {
            Some(own) if holder.is_some_and(|holder| holder.as_ref() != Some(&own)) => {
                format!("{client_id} (of account {own})").into()
            }
            _ => client_id.clone(),
        }
    }

    pub(super) fn leave(&mut self, group: &Name, connection: ConnectionId, cx: &mut Context<'_>) {
        if self.members.leave(group, connection).is_none() {
            return;
        }
        self.notify(group, cx);
        // When it is the broker that goes, the members are still running, and the next run must expect them.
        if !self.shared.is_stopping() {
            self.note_presence(group, cx);
            if self.filters.is_mixed(group) {
                // The lists can only get shorter here, which is never refused.
                let _ = self.settle_filters(group, cx);
            }
        }
    }

    /// Ends a membership without a goodbye.
    pub(super) fn lose(&mut self, group: &Name, connection: ConnectionId, cx: &mut Context<'_>) {
        let Some(member) = self.members.get(group, connection) else { return };
        let client = member.client_id.clone();
        self.filters.handle_lost(group, &member.subscriptions, &self.tentative, cx.now);
        self.leave(group, connection, cx);
        if self.tentative.group(group).is_some_and(|it| it.settings.is_broadcast) {
            self.members.note_vanished(group, client, cx.now);
        }
    }

    pub(super) fn list_members(&mut self, reply_to: ReplyTo, group: &str, cx: &mut Context<'_>) {
        self.members.handle_asked_for_members(group, reply_to.session().id, cx.now);
        let ids = assignment::client_ids(
            self.members.of(group),
            self.members.get(group, reply_to.session().id),
            |session| session.address.ip(),
            cx.now,
        );
        if ids.is_empty() {
            return cx
                .mailbox
                .refuse(reply_to, &ErrorKind::Failed.because(format!("group {group} has no members")));
        }
        // A consumer goes on to ask for offsets and to pull, and a restart must not forget its heartbeat after that.
        self.answer_consumer(reply_to, cx, |answer| answer.json(&json!({ "consumerIdList": ids })));
    }

    /// Answers once all that the answer rests on is durable, or at once if the log takes no records.
    fn answer_consumer(&self, reply_to: ReplyTo, cx: &mut Context<'_>, finish: impl FnOnce(Command<'_>)) {
        if self.is_log_closed() {
            cx.mailbox.succeed(reply_to, finish);
        } else {
            self.succeed(reply_to, cx, finish);
        }
    }

    fn join(
        &mut self,
        name: &Name,
        member: Member<Arc<Session>>,
        start: Start,
        cx: &mut Context<'_>,
    ) -> Result<(), RequestError> {
        let (connection, is_broadcast) = (member.session.id, member.is_broadcast);
        if !self.members.has_room(name, connection, &member, self.shared.budget.member_bytes) {
            return Err(
                ErrorKind::OverLimit.because("group members fill their share of memory: raise --memory")
            );
        }
        let is_new = self.members.get(name, connection).is_none();
        let known = self.tentative.group(name).map(|group| &group.settings);
        if known.is_none() {
            self.check_memory()?;
        }
        let stops_broadcasting = is_new && !is_broadcast && known.is_some_and(|known| known.is_broadcast);
        // The member that joined last decides, so that members that disagree do not log at every heartbeat.
        if known.is_none() || is_new {
            let takes_locks = known.is_some_and(|known| known.takes_locks);
            let settings = Group { name: name.clone(), is_broadcast, start, takes_locks };
            self.note(TopicId::NONE, CatalogChange::Group(settings), cx);
        }
        if is_new && !is_broadcast && self.members.of(name).any(|other| other.client_id == member.client_id) {
            self.nudged.insert(name.clone(), cx.now + TWIN_ANSWERS_WITHIN + Duration::from_secs(2));
        }
        let subscriptions = member.subscriptions.clone();
        let must_rebalance = self.members.join(name, connection, member);
        if must_rebalance {
            self.notify(name, cx);
        }
        if stops_broadcasting {
            subscriptions.iter().for_each(|it| self.begin_subscription(name, &it.topic.as_str().into(), cx));
        }
        self.note_presence(name, cx);
        self.watch_for_locks(name, cx.now);
        if self.members.is_unsettled(name) {
            let logged = self.log_subscriptions(name, cx);
            if let Err(error) = self.settle_filters(name, cx) {
                // The other members' pulls could not honour its filter.
                self.leave(name, connection, cx);
                return Err(error);
            }
            logged?;
            self.members.settle(name);
        }
        self.follow_member(name, connection, cx);
        if must_rebalance {
            subscriptions.iter().for_each(|it| self.examine_retired_queues(&it.topic));
        }
        // The retry topic must exist now: consumers see it only at a route poll, and tools find groups through it. If
        // the log takes no records, a later heartbeat creates it.
        if cx.appender.check_open().is_err() {
            return Ok(());
        }
        let queues =
            self.tentative.group(name).map_or(1, |group| group.rules.retry_queues.clamp(1, SLOTS_MAX));
        self.create_if_missing(&names::retry_topic(name), queues, cx)
    }

    /// Makes the group's subscriptions in the catalog those of its members.
    fn log_subscriptions(&mut self, group: &Name, cx: &mut Context<'_>) -> Result<(), RequestError> {
        let logged = self.tentative.group(group).map(|group| group.subscriptions.clone()).unwrap_or_default();
        let wanted = self.members.subscriptions(group);
        let dropped = logged.keys().filter(|topic| !wanted.contains_key(&***topic));
        let mut changes: Vec<_> = dropped.map(|topic| (topic.clone(), None)).collect();
        for (&topic, &wanted) in &wanted {
            let old = logged.get(topic).map(|old| &old.subscription);
            let is_same =
                |old: &Subscription| *old.kind == *wanted.kind() && *old.expression == *wanted.sub_string;
            if old.is_some_and(|old| is_same(old) && old.version >= wanted.sub_version) {
                continue;
            } else if old.is_some_and(|old| !is_same(old)) {
                self.filters.handle_changed(group, &topic.into());
            }
            let now_found =
                self.tentative.topic(topic).map_or((TopicId::NONE, 0), |(id, t)| (id, t.read_queues));
            let subscription = Subscription {
                kind: wanted.kind().into(),
                expression: wanted.sub_string.as_str().into(),
                version: wanted.sub_version,
                found: old.map_or(now_found, |old| old.found),
            };
            changes.push((topic.into(), Some(subscription)));
        }
        for (topic, subscription) in changes {
            let old_bytes = logged.get(&topic).map(|old| old.subscription.expression.len());
            if subscription.as_ref().map(|new| new.expression.len()) > old_bytes {
                self.check_memory()?;
            }
            if old_bytes.is_none() {
                self.begin_subscription(group, &topic, cx);
            } else if subscription.is_none() && self.tentative.topic(&topic).is_none() {
                self.set_origin(&topic, group, None, cx);
            }
            let change = SubscriptionChange { group: group.clone(), topic, subscription };
            self.note(TopicId::NONE, CatalogChange::Subscription(change), cx);
        }
        Ok(())
    }

    /// A group is owed all of its own retry topic, and each broadcast member has an origin of its own.
    fn begin_subscription(&mut self, group: &Name, topic: &Name, cx: &mut Context<'_>) {
        let has_clustering_member = self.members.of(group).any(|member| !member.is_broadcast);
        if has_clustering_member && topic.strip_prefix(names::RETRY_PREFIX) != Some(&**group) {
            let chooses_start = self.members.of(group).any(|member| member.is_active);
            self.ensure_origin(topic, group, chooses_start, cx);
        }
    }

    /// Tells the members to rebalance. One that is not reading is left to its own timer.
    pub(super) fn notify(&self, group: &str, cx: &mut Context<'_>) {
        let is_notified = self.tentative.group(group).is_none_or(|group| group.rules.is_notified);
        for member in
            self.members.of(group).filter(|member| is_notified && member.session.has_room(Pool::Output, true))
        {
            let mut notice = Vec::new();
            Command::oneway(&mut notice, request::MEMBERS_CHANGED, 0).text("consumerGroup", group).finish();
            cx.mailbox.output(&member.session, notice, None);
        }
    }
}
