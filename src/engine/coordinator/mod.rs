//! What must be decided in one place for the whole broker: the catalog, consumer groups, locks and resizes.
//!
//! Each part owns its own state, and its methods name the other parts that they use. All of them read and change the
//! catalog through a [`Context`], which lends them the [`CatalogWriter`].

// Each module imports only from those below it.
mod stats;

mod reports;
mod unread;

mod assignments;
mod broker_admin;

mod group_admin;

mod broadcast;

mod resizer;

mod locks;

mod lock_table;

mod groups;

mod filters;

mod origins;

mod namespaces;

mod topics;

mod calls;

mod fanouts;

mod writer;

mod unlogged;

pub use groups::check_heartbeat;
pub use namespaces::check_namespace;
pub use topics::publish_routes;
pub use writer::{CatalogWriter, Context};

use std::sync::Arc;
use std::time::Instant;

use super::api::{CoordinatorRequest, GroupQuery, Output, Response, TopicQuery};
use super::append::{AfterCommit, Barrier};
use super::mailbox::{CoordinatorMessage, Fanout, FanoutId, TopicScan, TopicScanGoal};
use super::session::{Pool, ReplyTo};
use super::shared::{output_unread, stopping};
use crate::log::{Expiry, TopicId};
use crate::model::{ErrorKind, names};
use crate::state::Consumers;
use crate::state::change::CatalogChange;
use broadcast::BroadcastPoller;
use calls::ClientCalls;
use fanouts::{AfterFanout, Fanouts};
use groups::GroupCoordinator;
use locks::QueueLocks;
use reports::HealthCheck;
use resizer::Resizer;
use stats::Stats;

/// Lives on the first shard, and passes each message to the part that owns the state for it. It also carries results from
/// one part to another, and publishes the shards' view of the consumers.
pub struct Coordinator {
    /// The scheduler borrows its producers.
    pub groups: GroupCoordinator,
    locks: QueueLocks,
    resizer: Resizer,
    broadcast: BroadcastPoller,
    fanouts: Fanouts,
    calls: ClientCalls,
    health: HealthCheck,
    stats: Stats,
}

impl Coordinator {
    /// Takes up the deletions and the resizes that an earlier run left unfinished.
    pub fn new(cx: &mut Context) -> Coordinator {
        let catalog = cx.catalog().clone();
        let mut coordinator = Coordinator {
            groups: GroupCoordinator::new(&catalog, cx.now),
            locks: QueueLocks::new(&catalog, cx.now),
            resizer: Resizer::new(cx.now),
            broadcast: BroadcastPoller::new(cx.now),
            fanouts: Fanouts::default(),
            calls: ClientCalls::default(),
            health: HealthCheck::new(cx.now),
            stats: Stats::new(cx.shared.budget.meters_max, cx.now),
        };
        for &topic in catalog.deleting().keys() {
            coordinator.finish_deleting(topic, cx);
        }
        for topic in catalog.resizing() {
            coordinator.resizer.begin_phase(topic, Barrier::default(), cx);
        }
        topics::open_routes(cx);
        coordinator.follow_staged_topics(cx);
        coordinator
    }

    pub fn handle(&mut self, message: CoordinatorMessage, cx: &mut Context) {
        let Coordinator { groups, resizer, fanouts, calls, health, stats, .. } = self;
        match message {
            CoordinatorMessage::Request(reply_to, request) => self.handle_request(reply_to, request, cx),
            CoordinatorMessage::Rates(reply_to, flow) => {
                cx.mailbox.answer(reply_to, stats.rates(&flow, cx.now))
            }
            CoordinatorMessage::BrokerStatus(reply_to, oldest_ms) => {
                let status = stats.broker_status(oldest_ms, cx);
                cx.mailbox.answer(reply_to, status);
            }
            CoordinatorMessage::Call(callee, call, on_answer) => match groups.find_callee(&callee, cx.shared)
            {
                Ok(session) => calls.start(session, call, on_answer, cx),
                Err(error) => calls::fail(on_answer, error, cx.mailbox),
            },
            CoordinatorMessage::Answered(permit, answer) => {
                if let Some(progress) = calls.handle_answer(permit.session().id, answer, cx) {
                    broadcast::note_progress(progress, groups, resizer, cx);
                }
                cx.mailbox.finish(permit, Output::Nothing, None);
            }
            CoordinatorMessage::Closed(connection) => {
                calls.fail_to(
                    Some(connection),
                    &ErrorKind::Failed.because("the client has gone"),
                    cx.mailbox,
                );
                groups.handle_closed(connection, cx);
            }
            CoordinatorMessage::EnsureTopic { permit, name, queues, creator } => {
                topics::ensure(permit, &name, queues, &creator, cx)
            }
            CoordinatorMessage::ClaimNamespace { permit, namespace, resources } => {
                namespaces::claim(permit, &namespace, resources, cx);
            }
            CoordinatorMessage::CreateSystemTopic(name) => topics::create_system_topic(&name, cx),
            // The receive that has asked reports a failure when its wait ends.
            CoordinatorMessage::RaiseFormatLevel(level) => _ = cx.raise_format_level(level),
            CoordinatorMessage::RouteFound(reply_to, request, route) => {
                assignments::finish(reply_to, &request, route, &mut groups.members, cx)
            }
            CoordinatorMessage::NewReader { topic, group } => {
                groups.origins.handle_new_reader(&topic, &group, cx)
            }
            CoordinatorMessage::NeighboursAnswered { topic, reader: None, others } => {
                groups.origins.inherit_readers(&topic, &others, cx);
            }
            CoordinatorMessage::NeighboursAnswered { topic, reader: Some(reader), others } => {
                if groups.settle_reader(&topic, &reader, &others, cx) {
                    resizer.examine_retired_queues(&topic, cx.catalog());
                }
            }
            CoordinatorMessage::FanoutDone(id) => self.handle_fanout_done(id, cx),
            CoordinatorMessage::TopicScanned(scan) => self.handle_topic_scan(*scan, cx),
            // The response can be far larger than the request.
            CoordinatorMessage::GroupScanned(reply_to, _)
                if !reply_to.session().has_room(Pool::Output, true) =>
            {
                cx.mailbox.fail(reply_to, output_unread());
            }
            CoordinatorMessage::GroupScanned(reply_to, scan) => match scan.query {
                GroupQuery::Reset { .. } => {
                    if let Some((topic, read_queues)) =
                        group_admin::reset_offsets(reply_to, scan, groups, fanouts, cx)
                    {
                        resizer::reopen(topic, read_queues, cx);
                    }
                }
                GroupQuery::Progress => {
                    let response = stats.group_progress(scan, &groups.members, cx);
                    cx.mailbox.respond(reply_to, response);
                }
                GroupQuery::AllProgress { .. } => {
                    let response = Response::AllProgress(
                        stats.all_progress(scan, &groups.members, cx),
                        reply_to.session().store_host,
                    );
                    cx.mailbox.respond(reply_to, response);
                }
                GroupQuery::Status => {
                    cx.mailbox.answer(
                        reply_to,
                        reports::group_status(&scan, &groups.members, cx.catalog(), cx.now),
                    );
                }
                GroupQuery::HealthCheck => health.log_faults(&scan, &groups.members, cx.catalog(), cx.now),
            },
            CoordinatorMessage::MetricsScanned(scan) => {
                stats.complete_survey(*scan, &groups.members, resizer, health, cx);
            }
            CoordinatorMessage::Counted(flows, latencies) => stats.add(flows, latencies, cx.now),
            CoordinatorMessage::ExpiredUnread(counts) => stats.expired_unread.add(counts),
            CoordinatorMessage::Expire(Expiry { start, min_offsets, is_tiered }) => {
                let fanout = if is_tiered {
                    Fanout::LocalOffsets(min_offsets.into())
                } else {
                    Fanout::MinOffsets(min_offsets.into())
                };
                fanouts.start(fanout, AfterFanout::RaiseLogStart(start), cx);
            }
        }
        self.follow_staged_topics(cx);
    }

    /// Goes on with what was waiting for the log or for other threads. The shard calls it in every round.
    pub fn poll(&mut self, cx: &mut Context) {
        if cx.shared.is_stopping() {
            self.calls.fail_to(None, &stopping(), cx.mailbox);
        }
        self.fanouts.poll(cx);
        self.resizer.poll(cx);
        self.locks.poll(&mut self.groups, cx);
        self.publish_consumers(cx);
        cx.poll_announced();
    }

    pub fn poll_deadline(&self) -> Option<Instant> {
        self.locks.poll_deadline()
    }

    pub fn handle_second(&mut self, cx: &mut Context) {
        let Coordinator { groups, locks, resizer, broadcast, fanouts, calls, health, stats } = self;
        cx.stage_unlogged();
        broker_admin::log_tier(cx);
        groups.expire_members(cx);
        locks.expire(&groups.members, cx);
        groups.expire_filters(cx);
        broadcast.handle_second(&groups.members, calls, fanouts, cx);
        resizer.handle_second(groups, calls, cx);
        groups.repeat_rebalances(cx);
        for unanswered in calls.expire(cx) {
            broadcast::note_progress(unanswered, groups, resizer, cx);
        }
        stats.handle_second(cx);
        health.handle_second(&groups.members, cx);
    }

    /// Has each queue of a topic given its tombstone. Call it once the intent to delete is committed and published.
    pub fn finish_deleting(&mut self, topic: TopicId, cx: &mut Context) {
        self.fanouts.start(Fanout::Tombstones(topic), AfterFanout::DeleteTopic(topic), cx);
    }

    fn handle_request(&mut self, reply_to: ReplyTo, request: CoordinatorRequest, cx: &mut Context) {
        let Coordinator { groups, locks, resizer, fanouts, stats, .. } = self;
        match request {
            CoordinatorRequest::UpdateTopics(updates, caller) => {
                topics::update(reply_to, updates, &caller, cx)
            }
            CoordinatorRequest::DeleteTopic(name) => topics::delete(reply_to, &name, cx),
            CoordinatorRequest::UpdateGroups(updates) => group_admin::update(reply_to, updates, cx),
            CoordinatorRequest::EditAccount(edit) => {
                let outcome = broker_admin::edit_account(*edit, cx);
                cx.finish_change(reply_to, outcome);
            }
            CoordinatorRequest::EditBroker(edit) => {
                let outcome = broker_admin::edit_settings(edit, cx);
                cx.finish_change(reply_to, outcome);
            }
            CoordinatorRequest::Migrate(step) => {
                let outcome = broker_admin::migrate(*step, groups, cx);
                cx.finish_change(reply_to, outcome);
            }
            CoordinatorRequest::DeleteGroup { group, with_offsets } => {
                stats.expired_unread.forget(&group);
                group_admin::delete(reply_to, group, with_offsets, groups, fanouts, cx);
            }
            CoordinatorRequest::Heartbeat(heartbeat) => {
                let joined = groups.handle_heartbeat(reply_to, heartbeat, cx);
                for group in &joined.groups {
                    locks.watch(group, &groups.members, cx.catalog(), cx.now);
                }
                for topic in &joined.new_topics {
                    resizer.examine_retired_queues(topic, cx.catalog());
                }
            }
            CoordinatorRequest::Unregister { consumers, producers } => {
                let connection = reply_to.session().id;
                if let Some(group) = consumers {
                    groups.leave(&group, connection, cx);
                }
                if let Some(group) = producers {
                    groups.producers.leave(&group, connection);
                }
                cx.mailbox.respond(reply_to, Response::Done);
            }
            CoordinatorRequest::MemberIds(group) => groups.list_member_ids(reply_to, &group, cx),
            CoordinatorRequest::Assignment(request) => {
                assignments::assign(reply_to, request, &mut groups.members, cx)
            }
            CoordinatorRequest::SetConsumeMode(mode) => assignments::set_mode(reply_to, mode, groups, cx),
            // Their responses can be far larger than they are.
            CoordinatorRequest::Consumers(_)
            | CoordinatorRequest::Producers(_)
            | CoordinatorRequest::AllProducers
                if !reply_to.session().has_room(Pool::Output, true) =>
            {
                cx.mailbox.fail(reply_to, output_unread());
            }
            CoordinatorRequest::Consumers(group) => {
                cx.mailbox.answer(reply_to, reports::consumers(&group, &groups.members, cx.catalog()));
            }
            CoordinatorRequest::Producers(group) => {
                cx.mailbox.answer(reply_to, reports::producers(&group, &groups.producers))
            }
            CoordinatorRequest::AllProducers => {
                let response = reports::all_producers(&groups.producers, cx);
                cx.mailbox.respond(reply_to, response);
            }
            CoordinatorRequest::Lock(request) => locks.lock(reply_to, request, &groups.members, cx),
            CoordinatorRequest::Unlock(request) => locks.unlock(reply_to, request, &groups.members, cx),
            CoordinatorRequest::Latency(window) => {
                cx.mailbox.respond(reply_to, stats.latency(window, cx.now))
            }
        }
    }

    fn handle_topic_scan(&mut self, scan: TopicScan, cx: &mut Context) {
        let Coordinator { groups, resizer, fanouts, stats, .. } = self;
        let TopicScan { goal, topic: id, queues, offset_room } = scan;
        let (reply_to, response) = match goal {
            TopicScanGoal::Resize => {
                let snapshot = resizer.snapshot(id, queues, offset_room, groups, cx);
                return resizer.take_step(id, snapshot, fanouts, cx);
            }
            TopicScanGoal::Reopen => {
                let snapshot = resizer.snapshot(id, queues, offset_room, groups, cx);
                return resizer.reopen_if_needed(id, snapshot, cx);
            }
            TopicScanGoal::Client(reply_to, TopicQuery::Status) => {
                return match resizer.snapshot(id, queues, offset_room, groups, cx) {
                    Ok((topic, snapshot)) => {
                        let mut status = resizer.status(id, &topic, &snapshot, cx.catalog(), cx.now);
                        status.retention = Some(topics::retention_status(id, cx));
                        cx.respond_once_committed(reply_to, Response::TopicStatus(Box::new(status)));
                    }
                    Err(error) => cx.mailbox.fail(reply_to, error),
                };
            }
            TopicScanGoal::Client(reply_to, TopicQuery::Stats) => {
                (reply_to, stats.topic_stats(id, &queues, cx))
            }
            TopicScanGoal::Client(reply_to, TopicQuery::Groups) => {
                (reply_to, reports::topic_groups(id, &queues, cx.catalog()))
            }
            TopicScanGoal::Client(reply_to, TopicQuery::Readers(only)) => {
                (reply_to, groups.origins.known_readers(id, only, &queues, cx.catalog(), cx.wall_ms))
            }
        };
        cx.mailbox.respond(reply_to, response);
    }

    fn handle_fanout_done(&mut self, id: FanoutId, cx: &mut Context) {
        let Coordinator { groups, resizer, fanouts, .. } = self;
        let Some((after, client)) = fanouts.handle_done(id) else { return };
        match (after, client) {
            (AfterFanout::DeleteTopic(topic), _) => cx.stage(topic, CatalogChange::TopicDeleted(())),
            (AfterFanout::RaiseLogStart(start), _) => cx.stage(TopicId::NONE, CatalogChange::LogStart(start)),
            (AfterFanout::ContinueResize(topic), _) => resizer.handle_prepared(topic),
            (AfterFanout::ForgetMembers(names), _) => broadcast::forget_origins(&names, &groups.members, cx),
            (AfterFanout::DeleteGroup(group), Some(reply_to)) => {
                group_admin::finish_deleting(reply_to, group, groups, cx);
            }
            // The request may have changed the topic's route too, so the response waits for the catalog.
            (AfterFanout::Respond(response), Some(reply_to)) => {
                cx.appender.after_commit(AfterCommit::Respond(reply_to, response), cx.now);
            }
            // The client has been told already that the outcome is unknown.
            (AfterFanout::DeleteGroup(_) | AfterFanout::Respond(_), None) | (AfterFanout::Nothing, _) => {}
        }
    }

    /// Tells the resizer of each topic's new record. A new topic's other brokers are asked for its readers.
    fn follow_staged_topics(&mut self, cx: &mut Context) {
        for staged in cx.take_staged_topics() {
            let catalog = cx.catalog();
            self.resizer.begin_phase(staged.id, staged.barrier, cx);
            if let Some(topic) = catalog.topic_by_id(staged.id)
                && staged.is_new
                && !names::is_system_topic(&topic.name)
            {
                self.groups.origins.ask_neighbours(&topic.name, None, catalog, cx.shared);
            }
        }
    }

    /// Tells the shards of the consumers at once, without waiting for the log. No response leaves a shard before its
    /// round ends, so none can overtake this.
    fn publish_consumers(&mut self, cx: &mut Context) {
        let shared = cx.shared;
        let GroupCoordinator { members, origins, .. } = &self.groups;
        let published = shared.consumers.load();
        let has_changed = std::mem::take(&mut cx.writer.has_changed_consumers)
            || !published.profiles.ptr_eq(&members.profiles)
            || !published.provisional.ptr_eq(&origins.provisional);
        if has_changed {
            shared.consumers.store(Arc::new(Consumers {
                tentative: cx.catalog().clone(),
                profiles: members.profiles.clone(),
                overlapping: members.overlapping.clone(),
                provisional: origins.provisional.clone(),
            }));
            shared.ring_shards();
        }
    }
}
