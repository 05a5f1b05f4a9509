//! Takes a typed request on its session's shard: checks it, charges it to the session, and sends it to the shard that
//! owns what it names.

use std::collections::BTreeSet;

use super::api::{
    Call, CoordinatorRequest, Decision, Declined, GroupQuery, NamespaceUse, OffsetRequest, Request,
    RequestContext, Response, TopicQuery,
};
use super::append::{Batcher, import, reply};
use super::consume::{lease, pull};
use super::coordinator::{check_heartbeat, check_namespace};
use super::mailbox::{
    Callee, CoordinatorMessage, DecisionJob, FIRST_SHARD, Fetch, GroupProgressScan, Mailbox, OffsetJob,
    OnAnswer, Read, ReadKind, SchedulerMessage, Search, SendBack, ShardMessage, TimeSearch, TopicScan,
    TopicScanGoal,
};
use super::read::lookup;
use super::session::Pool;
use super::settings::DISK_DEADLINE;
use super::shared::Shared;
use super::submission::Submission;
use crate::log::{Position, TopicId};
use crate::message::Layout;
use crate::model::{MessageQueue, Name, QueueOffset, QueueStats, RequestError, Result, names};
use crate::security::Right;
use crate::state::Catalog;

/// How much memory a request's body may take once it is decoded, for each of its bytes.
const BODY_EXPANSION: usize = 4;
/// What a topic scan takes for each queue, with its part of the response but without the topic's name.
const QUEUE_BYTES: usize = 320;
const INDEX_ENTRIES_MAX: usize = 1024;

/// A front end's way into the engine. A shard lends one out for each stretch of input.
///
/// The front end checks a request's rights before it submits it. The engine checks only those that depend on what it finds,
/// such as a stored message's topic, and only if the request names an account.
pub struct Dispatcher<'a> {
    pub shared: &'a Shared,
    /// The committed catalog, which a front end may read to describe topics and groups.
    pub catalog: &'a Catalog,
    pub(super) mailbox: &'a mut Mailbox,
    pub(super) batcher: &'a mut Batcher,
}

impl Dispatcher<'_> {
    /// If it takes the request, the outcome reaches the front end in a later turn. Call [`Dispatcher::flush`] after the
    /// last request that a session has ready.
    #[inline(always)]
    pub fn submit(&mut self, request: Request, from: &RequestContext) -> Result<(), Declined> {
        let cx = &mut Submission { from, shared: self.shared, catalog: self.catalog, mailbox: self.mailbox };
        match request {
            // This shortcut keeps the commonest request out of the large function.
            Request::Send(send) => self.batcher.add(send, cx),
            other => dispatch(other, self.batcher, cx),
        }
    }

    /// Passes on the sends that have been gathered into batches.
    pub fn flush(&mut self) {
        self.batcher.flush(self.mailbox);
    }

    /// Call before submitting a request that its client has made in a namespace.
    pub fn check_namespace(&mut self, usage: NamespaceUse, from: &RequestContext) -> Result<(), Declined> {
        let Dispatcher { shared, catalog, mailbox, .. } = self;
        check_namespace(usage, &mut Submission { from, shared, catalog, mailbox })
    }
}

/// The one list of what the engine does with each request.
fn dispatch(request: Request, batcher: &mut Batcher, cx: &mut Submission) -> Result<(), Declined> {
    let (from, catalog, here) = (cx.from, cx.catalog, cx.mailbox.shard);
    match request {
        Request::Send(send) => batcher.add(send, cx)?,
        Request::Reply(send) => reply::submit(send, batcher, cx)?,
        Request::Import(request) => import::submit(request, cx)?,
        Request::Pull(request) => pull::submit(request, cx)?,
        Request::Receive(request) => lease::submit_receive(request, cx)?,
        Request::Settle(handles, action) => lease::submit_settlement(handles, action, cx)?,
        Request::Lookup(request) => lookup::submit(request, cx)?,
        Request::Offset(queue, request) => {
            let key = cx.find_queue(queue)?;
            let may_join = match (&request, from.account) {
                (OffsetRequest::Query { group, .. }, Some(account)) => {
                    account.may_join(group) && account.may(Right::Consume, queue.topic)
                }
                _ => true,
            };
            let job =
                OffsetJob { reply_to: from.admit(Pool::Control, size_of::<Read>())?, key, request, may_join };
            cx.mailbox.send(cx.mailbox.owner(key), ShardMessage::Offset(job));
        }
        Request::FirstStoreTime(queue) => {
            let key = cx.find_queue(queue)?;
            cx.start_read(cx.mailbox.owner(key), ReadKind::Search(Search::FirstStoreTime(key)), 0)?;
        }
        Request::SearchOffset { queue, time_ms, is_upper } => {
            let key = cx.find_queue(queue)?;
            let search = Search::Offset(key, TimeSearch::new(time_ms, is_upper));
            cx.start_read(cx.mailbox.owner(key), ReadKind::Search(search), 0)?;
        }
        Request::IndexEntries { queue, from, count } => {
            let (key, count) = (cx.find_queue(queue)?, count.min(INDEX_ENTRIES_MAX));
            let offsets = from..QueueOffset(from.0.saturating_add(count as u64));
            cx.start_read(
                cx.mailbox.owner(key),
                ReadKind::Search(Search::Entries(key, offsets)),
                count * QUEUE_BYTES,
            )?;
        }
        Request::Consumption(queue, offset) => {
            let key = cx.find_queue(queue)?;
            cx.start_read(cx.mailbox.owner(key), ReadKind::Search(Search::Consumption(key, offset)), 0)?;
        }
        Request::BrokerStatus => {
            let search = Search::OldestMessage { from: Position(0), oldest_ms: None };
            cx.start_read(FIRST_SHARD, ReadKind::Search(search), 0)?;
        }
        Request::SendBack(request) => {
            cx.shared.check_serves_clients(catalog)?;
            let retries_max = request.retries_max.unwrap_or_else(|| catalog.retries_max(&request.group));
            let send_back = SendBack { request, retries_max, caller: from.caller(), topic_wait_ends: None };
            cx.start_read(here, ReadKind::SendBack(send_back), 0)?;
        }
        Request::Fetch(position, layout) => {
            let fetch = Fetch { position, caller: from.caller(), layout, consumer: None };
            cx.start_read(here, ReadKind::Fetch(fetch), 1024)?;
        }
        Request::ConsumeDirectly(position, member) => {
            // The member reads the message, and the tool's request does not say what the member can parse.
            let (layout, consumer) = (Layout::OLDEST, Some(member));
            let fetch = Fetch { position, caller: from.caller(), layout, consumer };
            cx.start_read(here, ReadKind::Fetch(fetch), 1024)?;
        }
        Request::ScanGroup { group, topics, query } => {
            let scan = group_scan(group, &topics, query, catalog)?;
            let bytes = 16 * scan.topics.len();
            cx.start_read(FIRST_SHARD, ReadKind::GroupProgress(scan), bytes)?;
        }
        Request::DescribeTopic(
            names::AUTO_CREATE_TOPIC,
            query @ (TopicQuery::Stats | TopicQuery::Groups),
        ) => {
            let response = describe_auto_create_topic(&query, cx.shared)?;
            cx.mailbox.respond(from.admit(Pool::Control, 0)?, response);
        }
        Request::DescribeTopic(name, query) => {
            let (id, topic) = catalog.find_topic(name)?;
            let reply_to =
                from.admit(Pool::Reads, topic.opened_queues as usize * (QUEUE_BYTES + name.len()))?;
            let scan = TopicScan::new(TopicScanGoal::Client(reply_to, query), id, topic);
            cx.mailbox.send(FIRST_SHARD, ShardMessage::TopicScan(scan));
        }
        Request::Decide(id, decision) => {
            let bytes = if let Decision::Recall { handle, .. } = &decision { handle.len() } else { 0 };
            let deadline = from.now.instant + DISK_DEADLINE;
            let job = DecisionJob { id, decision, caller: from.caller(), deadline };
            cx.mailbox.tell_scheduler(SchedulerMessage::Decide(from.admit(Pool::Reads, 256 + bytes)?, job));
        }
        Request::Rates { measure, topic, group } => {
            let topic = match topic {
                // It has a route, but is no topic, and nothing is ever stored in it.
                Some(names::AUTO_CREATE_TOPIC) => {
                    cx.mailbox.respond(from.admit(Pool::Control, 0)?, Response::Rates(Default::default()));
                    return Ok(());
                }
                Some(name) => catalog.find_topic(name)?.0,
                None => TopicId::NONE,
            };
            let flow = (measure, topic, group);
            cx.mailbox.tell_coordinator(CoordinatorMessage::Rates(from.admit(Pool::Control, 256)?, flow));
        }
        Request::RunningInfo { member, wants_stacks } => {
            let relay = OnAnswer::Relay(from.admit(Pool::Reads, 2048)?);
            let (callee, call) = (Callee::Member(member.clone()), Call::RunningInfo { member, wants_stacks });
            cx.mailbox.tell_coordinator(CoordinatorMessage::Call(callee, call, relay));
        }
        Request::Answer(answer) => {
            let permit = from.admit(Pool::Control, BODY_EXPANSION * from.body_bytes)?.permit;
            cx.mailbox.tell_coordinator(CoordinatorMessage::Answered(permit, answer));
        }
        Request::Coordinator(request) => {
            let bytes = match request {
                // Each takes milliseconds. Charged as much as this, only a few are ever under way.
                CoordinatorRequest::Latency(_) => 256 << 10,
                _ => 256 + BODY_EXPANSION * from.body_bytes,
            };
            let reply_to = from.admit(Pool::Control, bytes)?;
            if let CoordinatorRequest::Heartbeat(heartbeat) = &request {
                check_heartbeat(heartbeat)?;
                if let Some(account) = from.account {
                    from.session.account.store(Some(account.clone()));
                }
            }
            cx.mailbox.tell_coordinator(CoordinatorMessage::Request(reply_to, request));
        }
    }
    Ok(())
}

/// Tools ask about every topic that has a route. This one is only a route, so its queues are empty and have no readers.
fn describe_auto_create_topic(query: &TopicQuery, shared: &Shared) -> Result<Response> {
    let (topic, tables) = (names::AUTO_CREATE_TOPIC, shared.routes.tables());
    let offer = tables.local_offer(topic).ok_or_else(|| RequestError::no_topic(topic))?;
    let queues = (0..offer.read_queue_nums).map(|queue_id| {
        let broker_name = shared.routes.local().name.clone();
        (MessageQueue { broker_name, queue_id, topic: topic.into() }, QueueStats::default())
    });
    Ok(match query {
        TopicQuery::Stats => Response::TopicStats { queues: queues.collect(), per_second: Some(0.0) },
        _ => Response::Groups(Vec::new()),
    })
}

fn group_scan(
    group: Name,
    names: &[&str],
    query: GroupQuery,
    catalog: &Catalog,
) -> Result<GroupProgressScan> {
    if names.is_empty() && !matches!(query, GroupQuery::AllProgress { .. }) {
        let topics = catalog.subscribed_topics(&group);
        let scan = GroupProgressScan::new(group, query, topics);
        return Ok(GroupProgressScan { has_two_passes: true, is_first_pass: true, ..scan });
    }
    let mut topics = BTreeSet::new();
    for name in names {
        // Only a reset insists on its topic. Any other may live on other brokers alone.
        if let Some((id, _)) = catalog.topic(name) {
            topics.insert(id);
        } else if let GroupQuery::Reset { .. } = query {
            return Err(RequestError::no_topic(name));
        }
    }
    Ok(GroupProgressScan::new(group, query, topics))
}
