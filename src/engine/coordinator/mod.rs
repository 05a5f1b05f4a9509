//! The one writer of the catalog, which also keeps track of clients, leases and rates. It lives on the first shard.
//!
//! It decides on a tentative catalog, which has every staged record applied already, and answers once those
//! records have committed. Only then do the other shards and the name servers hear of a topic. They hear of consumers
//! at once: see [`Consumers`].

mod broadcast;
pub mod census;
pub mod figures;
mod filters;
pub mod groups;
pub mod locks;
pub mod namespaces;
mod origins;
pub mod questions;
pub mod reports;
mod resizes;
pub mod rules;
pub mod topics;
mod unlogged;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use imbl::OrdMap;

use super::appender::{Appender, Then, unknown};
use super::mailbox::{Mailbox, ShardMessage};
use super::overview::MetricsScan;
use super::session::{Permit, Pool, ReplyTo, Session};
use super::settings::DISK_DEADLINE;
use super::survey::TopicScan;
use super::sweep::Fanout;
use super::tour::GroupProgressScan;
use super::{Shared, guard};
use crate::flush::Unconfirmed;
use crate::log::{Expiry, Position, TopicId};
use crate::metrics::latency::{Count, Latencies};
use crate::metrics::meters::{Flow, Meters};
use crate::model::{ErrorKind, Name, RequestError, names};
use crate::security::Accounts;
use crate::state::Catalog;
use crate::state::change::{CatalogChange, GroupRules, Origin, Resource};
use crate::state::consumers::Consumers;
use crate::state::members::{ConnectionId, Members, Software};
use crate::state::producers::Producers;
use crate::wire::code::response;
use crate::wire::command::Command;
use crate::wire::heartbeat::{Heartbeat, LockRequest};

pub enum Request {
    UpdateTopic(ReplyTo, topics::Update),
    DeleteTopic(ReplyTo, Name),
    /// For a send to a topic that does not exist. The answer is a [`ShardMessage::Resume`].
    EnsureTopic {
        permit: Permit,
        name: Name,
        queues: u32,
    },
    /// For a dead letter or the like. Whoever needs it watches the catalog.
    CreateOwnTopic(Name),
    Heartbeat(ReplyTo, Heartbeat, Software),
    Unregister {
        reply_to: ReplyTo,
        consumers: Option<Name>,
        producers: Option<Name>,
    },
    ListMembers(ReplyTo, Name),
    /// A group without a subscription has asked where to begin. Whoever needs its origin watches the consumers.
    NewReader {
        topic: Name,
        group: Name,
    },
    NeighboursAnswered(origins::Answered),
    /// For a request in a namespace that has not used these yet. The answer is a [`ShardMessage::Resume`].
    ClaimNamespace {
        permit: Permit,
        namespace: Name,
        resources: Vec<Resource>,
    },
    /// Once for each connection that has sent a heartbeat.
    Closed(ConnectionId),
    Lock(ReplyTo, LockRequest),
    Unlock(ReplyTo, LockRequest),
    /// Once from each shard for each sweep.
    Swept(u64),
    Surveyed(Box<TopicScan>),
    Toured(ReplyTo, GroupProgressScan),
    UpdateGroup(ReplyTo, GroupRules),
    DeleteGroup {
        reply_to: ReplyTo,
        group: Name,
        with_offsets: bool,
    },
    Consumers(ReplyTo, Name),
    Producers(ReplyTo, Name),
    Ask(questions::Ask),
    Answered(questions::Answer),
    /// With the store time of the oldest message.
    Status(ReplyTo, Option<i64>),
    Rates(ReplyTo, Flow),
    /// Once a second from each shard that has had traffic.
    Counted(Vec<(Flow, u64)>, Vec<Count>),
    Latency(ReplyTo, Duration),
    MetricsScan(Box<MetricsScan>),
    /// From the scheduler, once no pending message lies below the new start.
    Expire(Expiry),
}

enum Finish {
    /// A later sweep of the same request finishes it.
    Nothing,
    Delete(TopicId),
    Expire(Position),
    Prepare(TopicId),
    ForgetMembers(Arc<BTreeSet<Name>>),
    /// A client waits for these two.
    DeleteGroup(Name),
    Answer(Vec<u8>),
}

/// What the coordinator borrows from its shard.
pub struct Context<'a> {
    pub appender: &'a mut Appender,
    pub mailbox: &'a mut Mailbox,
    pub now: Instant,
    pub wall_ms: i64,
}

pub struct Coordinator {
    shared: Arc<Shared>,
    tentative: Catalog,
    /// The appender's mark after the last record staged here.
    mark: u64,
    unlogged: unlogged::Unlogged,
    /// The tentative catalog or the provisional origins have changed since the shards were last told.
    must_publish: bool,
    members: Members<Arc<Session>>,
    filters: filters::FilterHistory,
    rounds: broadcast::Rounds,
    /// See [`Consumers::provisional`].
    provisional: OrdMap<(Name, Name), Origin>,
    /// How many questions to other brokers are not answered yet.
    open_questions: usize,
    /// The accounts against which the members and producers were last checked.
    checked_accounts: Option<Arc<Accounts>>,
    pub producers: Producers<Arc<Session>>,
    questions: questions::Questions,
    /// Groups that are told to rebalance every second, and until when.
    nudged: BTreeMap<Name, Instant>,
    patrol: reports::Patrol,
    meters: Meters,
    latencies: Latencies,
    /// What the shards have sent in this second.
    new_latencies: Vec<Count>,
    locks: locks::Locks,
    resizes: resizes::Resizes,
    /// How many shards each sweep still waits for.
    sweeps: BTreeMap<u64, (usize, Finish)>,
    /// Who waits for a sweep, and until when. The sweep goes on without them.
    sweep_clients: BTreeMap<u64, (ReplyTo, Instant)>,
    next_sweep: u64,
    /// Answers that wait for the outside name servers, by revision.
    unannounced: VecDeque<(u64, ReplyTo)>,
}

impl Coordinator {
    /// Takes up what an earlier run left unfinished.
    pub fn new(shared: Arc<Shared>, catalog: Catalog, cx: &mut Context<'_>) -> Coordinator {
        let mut coordinator = Coordinator {
            meters: Meters::new(shared.budget.meters_max, cx.now),
            shared,
            locks: locks::Locks::new(&catalog, cx.now),
            filters: filters::FilterHistory::new(&catalog, cx.now),
            rounds: broadcast::Rounds::new(cx.now),
            unlogged: BTreeMap::new(),
            must_publish: false,
            provisional: OrdMap::new(),
            open_questions: 0,
            checked_accounts: None,
            tentative: catalog,
            mark: 0,
            members: Members::default(),
            producers: Producers::default(),
            questions: questions::Questions::default(),
            nudged: BTreeMap::new(),
            latencies: Latencies::default(),
            new_latencies: Vec::new(),
            patrol: reports::Patrol::new(cx.now),
            resizes: resizes::Resizes::new(cx.now),
            sweeps: BTreeMap::new(),
            sweep_clients: BTreeMap::new(),
            next_sweep: 0,
            unannounced: VecDeque::new(),
        };
        for &topic in coordinator.tentative.deleting().clone().keys() {
            coordinator.tombstone_topic(topic, cx);
        }
        coordinator.tentative.clone().resizing().for_each(|topic| coordinator.begin_phase(topic, cx.now));
        coordinator.open_routes(cx);
        coordinator
    }

    pub fn handle(&mut self, request: Request, cx: &mut Context<'_>) {
        match request {
            Request::UpdateTopic(reply_to, update) => self.update_topic(reply_to, update, cx),
            Request::DeleteTopic(reply_to, name) => self.delete_topic(reply_to, &name, cx),
            Request::EnsureTopic { permit, name, queues } => self.ensure_topic(permit, name, queues, cx),
            Request::CreateOwnTopic(name) => self.create_own_topic(&name, cx),
            Request::Heartbeat(reply_to, heartbeat, software) => {
                self.heartbeat(reply_to, heartbeat, software, cx)
            }
            Request::Unregister { reply_to, consumers, producers } => {
                consumers.inspect(|group| self.leave(group, reply_to.session().id, cx));
                producers.inspect(|group| self.producers.leave(group, reply_to.session().id));
                cx.mailbox.succeed(reply_to, |answer| answer.finish());
            }
            Request::ListMembers(reply_to, group) => self.list_members(reply_to, &group, cx),
            Request::NewReader { topic, group } => {
                if self.tentative.topic(&topic).is_some()
                    && self.tentative.subscription(&group, &topic).is_none()
                {
                    self.ensure_origin(&topic, &group, true, cx);
                }
            }
            Request::NeighboursAnswered(answered) => self.handle_neighbours(answered, cx),
            Request::ClaimNamespace { permit, namespace, resources } => {
                self.claim_namespace(permit, &namespace, resources, cx)
            }
            Request::Closed(connection) => {
                self.producers.remove(connection);
                self.questions.give_up(Some(connection), "the client has gone", cx.mailbox);
                self.members.groups_on(connection).iter().for_each(|group| self.lose(group, connection, cx));
            }
            Request::Lock(reply_to, request) => self.lock(reply_to, request, cx),
            Request::Unlock(reply_to, request) => self.unlock(reply_to, request, cx),
            Request::Swept(sweep) => self.handle_swept(sweep, cx),
            Request::Surveyed(survey) => self.handle_survey(*survey, cx),
            // Their answers can be far larger than they are.
            Request::Toured(reply_to, _)
            | Request::Consumers(reply_to, _)
            | Request::Producers(reply_to, _)
                if !reply_to.session().has_room(Pool::Output, true) =>
            {
                cx.mailbox.refuse(
                    reply_to,
                    &ErrorKind::Failed.because("the client has not read its earlier answers"),
                );
            }
            Request::Toured(reply_to, tour) => self.handle_tour(reply_to, tour, cx),
            Request::UpdateGroup(reply_to, rules) => self.update_group(reply_to, rules, cx),
            Request::DeleteGroup { reply_to, group, with_offsets } => {
                self.delete_group(reply_to, group, with_offsets, cx)
            }
            Request::Consumers(reply_to, group) => self.list_consumers(reply_to, &group, cx),
            Request::Producers(reply_to, group) => self.list_producers(reply_to, &group, cx),
            Request::Ask(ask) => self.ask(ask, cx),
            Request::Answered(answer) => self.handle_answer(answer, cx),
            Request::Status(reply_to, oldest_ms) => self.report_status(reply_to, oldest_ms, cx),
            Request::Rates(reply_to, flow) => self.report_rates(reply_to, &flow, cx),
            Request::Counted(flows, latencies) => {
                flows.into_iter().for_each(|(flow, count)| self.meters.add(flow, count, cx.now));
                self.new_latencies.extend(latencies);
            }
            Request::Latency(reply_to, window) => {
                cx.mailbox.succeed(reply_to, |answer| answer.json(&self.latencies.report(window, cx.now)));
            }
            Request::MetricsScan(census) => self.complete(*census, cx.now),
            Request::Expire(Expiry { start, min_offsets }) => {
                self.sweep(Fanout::MinOffsets(min_offsets.into()), Finish::Expire(start), cx)
            }
        }
    }

    /// Looks at what other threads have left for it.
    pub fn poll(&mut self, cx: &mut Context<'_>) {
        if self.shared.is_stopping() {
            self.questions.give_up(None, "the broker is stopping or handing over", cx.mailbox);
        }
        let failure = self.shared.progress.failure();
        for (_, (reply_to, _)) in
            self.sweep_clients.extract_if(.., |_, (_, until)| failure.is_some() || *until <= cx.now)
        {
            cx.mailbox.refuse(
                reply_to,
                &unknown(&failure.cloned().map_or(Unconfirmed::Deadline, Unconfirmed::Failed)),
            );
        }
        self.poll_resizes(cx);
        self.poll_locks(cx);
        self.publish_consumers();
        let announcer = &self.shared.announcer;
        while let Some((_, reply_to)) =
            self.unannounced.pop_front_if(|(revision, _)| announcer.has_announced(*revision))
        {
            cx.mailbox.succeed(reply_to, |answer| answer.finish());
        }
    }

    pub fn poll_deadline(&self) -> Option<Instant> {
        self.locks.poll_deadline()
    }

    pub fn handle_second(&mut self, cx: &mut Context<'_>) {
        self.log_unlogged(cx);
        self.drop_revoked_clients(cx);
        for (connection, group) in self.members.silent(cx.now) {
            self.lose(&group, connection, cx);
        }
        self.members.forget_vanished(self.shared.settings.resize_grace, cx.now);
        self.expire_locks(cx);
        self.expire_filters(cx);
        self.poll_broadcast_members(cx);
        self.nudge_consumers(cx);
        self.nudged.retain(|_, until| cx.now < *until);
        self.nudged.keys().for_each(|group| self.notify(group, cx));
        self.producers.drop_silent(cx.now);
        self.expire_questions(cx);
        self.meters.handle_second(cx.wall_ms, cx.now);
        self.latencies.handle_second(std::mem::take(&mut self.new_latencies), cx.now);
        self.patrol(cx);
    }

    pub fn answer_once_announced(&mut self, reply_to: ReplyTo) {
        self.unannounced.push_back((self.shared.announcer.revision(), reply_to));
    }

    /// Tells the shards of the consumers. No answer leaves a shard before its turn ends, so none can overtake this.
    fn publish_consumers(&mut self) {
        let published = self.shared.consumers.load();
        if std::mem::take(&mut self.must_publish) || !published.profiles.ptr_eq(&self.members.profiles) {
            self.shared.consumers.store(Arc::new(Consumers {
                catalog: self.tentative.clone(),
                profiles: self.members.profiles.clone(),
                overlapping: self.members.overlapping.clone(),
                provisional: self.provisional.clone(),
            }));
            self.shared.ring_shards();
        }
    }

    /// After a reload of the accounts, forgets the members and producers whose heartbeats would now be denied.
    fn drop_revoked_clients(&mut self, cx: &mut Context<'_>) {
        let settings = &self.shared.settings;
        let Some(accounts) = settings.accounts.as_ref().map(|accounts| accounts.load_full()) else { return };
        if self.checked_accounts.replace(accounts.clone()).is_some_and(|old| Arc::ptr_eq(&old, &accounts)) {
            return;
        }
        self.producers.retain(|producer| guard::is_trusted(&producer.session, settings));
        let revoked = self
            .members
            .all_after(None)
            .filter(|((_, group), it)| !guard::may_join(&it.session, group, settings));
        for (connection, group) in revoked.map(|(key, _)| key.clone()).collect::<Vec<_>>() {
            self.leave(&group, connection, cx);
        }
    }

    /// Stages a record, and applies it to the tentative catalog. The caller has checked that the appender is open.
    fn stage(&mut self, topic: TopicId, change: CatalogChange, cx: &mut Context<'_>) {
        self.log_before(&change, cx);
        change.encode(topic, cx.appender.stage());
        self.mark = cx.appender.mark();
        let is_topic = matches!(change, CatalogChange::Topic(_));
        let is_deletion = matches!(change, CatalogChange::TopicDeleting(()));
        let is_new = self.tentative.topic_by_id(topic).is_none();
        self.tentative.apply(topic, change).expect("the coordinator stages only what applies");
        self.must_publish |= !is_topic;
        if is_deletion {
            self.drop_undone();
        } else if is_topic {
            self.begin_phase(topic, cx.now);
            let name = self.tentative.topic_by_id(topic).map(|it| it.name.clone());
            if let Some(name) = name.filter(|name| is_new && !names::is_system_topic(name)) {
                self.ask_neighbours(&name, None);
            }
        }
    }

    /// Whether the disk is full or the log has failed, so that a record would wait for long.
    fn is_log_closed(&self) -> bool {
        self.shared.progress.failure().is_some() || self.shared.log.is_reserve_low()
    }

    /// Call before staging a record of this format level. It fails while a node of the group may not know the level.
    pub fn raise_format_level(&mut self, level: u32, cx: &mut Context<'_>) -> Result<(), RequestError> {
        if self.tentative.format_level() < level {
            cx.appender.check_open()?;
            self.shared
                .progress
                .allow_format_level(level)
                .map_err(|cause| ErrorKind::Failed.because(cause.to_string()))?;
            tracing::info!(level, "raising the log's format level");
            self.stage(TopicId::NONE, CatalogChange::FormatLevel(level), cx);
        }
        Ok(())
    }

    /// Call before answering a request for a change, which may have changed nothing only because our state is stale.
    /// In a group this gives the answer a record to wait for, which a deposed primary cannot commit.
    fn prove_lead(&mut self, cx: &mut Context<'_>) {
        if !self.shared.is_in_group {
            return;
        }
        if cx.appender.stage().is_empty() && !self.shared.log.is_reserve_low() {
            CatalogChange::LogStart(self.tentative.log_start()).encode(TopicId::NONE, cx.appender.stage());
        }
        self.mark = cx.appender.mark();
    }

    /// Ask before staging anything that makes the catalog larger.
    fn check_room(&self, cx: &Context<'_>) -> Result<(), RequestError> {
        self.check_memory()?;
        cx.appender.check_open()
    }

    fn check_memory(&self) -> Result<(), RequestError> {
        if self.tentative.weight_bytes() >= self.shared.budget.catalog_bytes {
            return Err(ErrorKind::OverLimit.because(
                "topics, queues, groups and locks fill their share of memory: delete some, or raise --memory",
            ));
        }
        Ok(())
    }

    /// Answers with success once all that the answer rests on is durable.
    fn succeed(&self, reply_to: ReplyTo, cx: &mut Context<'_>, finish: impl FnOnce(Command<'_>)) {
        if cx.appender.has_applied(self.mark) {
            return cx.mailbox.succeed(reply_to, finish);
        }
        let mut answer = Vec::new();
        finish(Command::answer(&mut answer, response::SUCCESS, reply_to.opaque.unwrap_or(0)));
        cx.appender.after_staged(Then::Answer(reply_to, answer), cx.now);
    }

    fn sweep(&mut self, sweep: Fanout, finish: Finish, cx: &mut Context<'_>) {
        self.next_sweep += 1;
        self.sweeps.insert(self.next_sweep, (cx.mailbox.shards(), finish));
        (0..cx.mailbox.shards())
            .for_each(|shard| cx.mailbox.send(shard, ShardMessage::Fanout(self.next_sweep, sweep.clone())));
    }

    fn sweep_for(&mut self, reply_to: ReplyTo, sweep: Fanout, finish: Finish, cx: &mut Context<'_>) {
        self.sweep(sweep, finish, cx);
        self.sweep_clients.insert(self.next_sweep, (reply_to, cx.now + DISK_DEADLINE));
    }

    fn handle_swept(&mut self, sweep: u64, cx: &mut Context<'_>) {
        match self.sweeps.remove(&sweep).expect("each shard reports once") {
            (1, Finish::Delete(topic)) => self.stage(topic, CatalogChange::TopicDeleted(()), cx),
            (1, Finish::Expire(start)) => self.stage(TopicId::NONE, CatalogChange::LogStart(start), cx),
            (1, Finish::Prepare(topic)) => self.handle_prepared(topic),
            (1, Finish::ForgetMembers(names)) => self.forget_members(&names, cx),
            (1, finish) => match (finish, self.sweep_clients.remove(&sweep)) {
                (Finish::DeleteGroup(group), Some((reply_to, _))) => {
                    self.finish_deleting_group(reply_to, group, cx)
                }
                // It may have changed the topic's route too.
                (Finish::Answer(answer), Some((reply_to, _))) => {
                    cx.appender.after_staged(Then::Answer(reply_to, answer), cx.now)
                }
                _ => {}
            },
            (left, finish) => drop(self.sweeps.insert(sweep, (left - 1, finish))),
        }
    }
}
