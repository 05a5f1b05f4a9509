//! A shard: some connections, some queues, and one thread's share of the log's writes and reads.
//!
//! [`Shard`] touches no socket and reads no clock. A driver feeds it bytes, calls [`Shard::turn`] and takes its
//! output: [`driver`] on a real executor, or a simulation on a faulty disk.

mod activity;
mod appender;
mod applier;
mod batch;
mod beginnings;
mod configs;
mod connections;
mod coordinator;
mod dispatcher;
pub mod driver;
mod engine;
mod fetch;
mod fit;
mod guard;
mod lookup;
mod mailbox;
mod offsets;
pub mod overview;
mod produce;
mod pull;
mod reads;
mod reply;
mod reroute;
mod resets;
mod retry;
mod scheduler;
mod seal;
mod search;
mod session;
mod settings;
mod start;
mod survey;
mod sweep;
mod tour;
mod watch;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use activity::Activity;
use appender::{Appender, Then};
use applier::{Applier, Audience};
use connections::{Blocked, Connections, Pace};
use coordinator::{Context, Coordinator, Request};
use dispatcher::Dispatcher;
pub use engine::{Engine, Shared};
use mailbox::{Mailbox, ShardMessage};
use offsets::Offsets;
use overview::OffsetTable;
use pull::Judgements;
use reads::{ReadContext, ReadKind, Reads, Wait};
pub use retry::hides_failure;
use scheduler::Scheduler;
use session::{Pool, Session};
pub use settings::Settings;
use watch::Watch;

use crate::log::index::Entry;
use crate::log::read::Reader;
use crate::model::{ErrorKind, RequestError};
use crate::runtime::clock::Now;
use crate::state::Catalog;
use crate::state::consumers::Consumers;
use crate::state::effort::Effort;
pub use crate::state::members::ConnectionId;

const SECOND: Duration = Duration::from_secs(1);

pub struct Shard {
    shared: Arc<Shared>,
    /// The latest snapshots that this shard has seen.
    catalog: Arc<Catalog>,
    consumers: Arc<Consumers>,
    mailbox: Mailbox,
    connections: Connections,
    dispatcher: Dispatcher,
    applier: Applier,
    appender: Appender,
    reader: Reader,
    reads: Reads,
    judgements: Judgements,
    watch: Watch,
    entries: Vec<Entry>,
    activity: Activity,
    /// These two on the first shard only.
    coordinator: Option<Coordinator>,
    scheduler: Option<Scheduler>,
    next_second: Instant,
    opened_connections: u64,
    /// While stopping: every request from this shard's connections has been answered.
    is_quiet: bool,
}

impl Shard {
    pub fn open(&mut self, client: SocketAddr, local: SocketAddr, now: Instant) -> ConnectionId {
        self.opened_connections += 1;
        let id =
            ConnectionId(self.opened_connections * self.mailbox.shards() as u64 + self.mailbox.shard as u64);
        // C++ clients misread IPv6 hosts, so an IPv4 client on a dual-stack listener is stored as IPv4.
        let plain = |address: SocketAddr| SocketAddr::new(address.ip().to_canonical(), address.port());
        let store_host = plain(match self.shared.settings.store_host {
            Some(host) if host.ip().is_unspecified() => SocketAddr::new(local.ip(), host.port()),
            Some(host) => host,
            None => local,
        });
        let session =
            Session::new(id, self.mailbox.shard, plain(client), store_host, self.connections.pools.clone());
        self.connections.open(session, now);
        id
    }

    /// After [`Shard::close_all`], returns the input that was not handled and the output that was not sent.
    pub fn close(&mut self, id: ConnectionId, now: Instant) -> Option<(Vec<u8>, Vec<u8>)> {
        let leftovers = self.connections.get_mut(id)?.take_leftovers();
        // Go clients never unregister, so this is how they leave their groups.
        if self.connections.close(id, now).is_some_and(|connection| connection.has_sent_heartbeat) {
            self.mailbox.tell_coordinator(Request::Closed(id));
        }
        leftovers
    }

    pub fn is_closing(&self, id: ConnectionId) -> bool {
        self.connections.is_closing(id)
    }

    /// How many bytes [`Shard::handle_input`] will take now. At 0, wait until the connection is woken.
    pub fn read_allowance(&mut self, id: ConnectionId) -> usize {
        if self.shared.is_stopping() { 0 } else { self.connections.read_allowance(id) }
    }

    pub fn handle_input(&mut self, id: ConnectionId, input: &[u8], now: Now) {
        self.refresh_catalog(now);
        let Some(connection) = self.connections.get_mut(id) else { return };
        connection.last_active = now.instant;
        self.dispatcher.feed(connection, input, &self.catalog, &mut self.mailbox, now);
        match connection.blocked {
            Some(Blocked::Room { .. }) => self.connections.wait_for_room(id),
            Some(Blocked::Parsing) => self.connections.parsing.push_back(id),
            Some(Blocked::Topic) | None => {}
        }
        self.connections.settle_input(id, now.instant);
    }

    /// Whether a connection has sends that are not answered yet.
    pub fn is_sending(&self, id: ConnectionId) -> bool {
        self.connections.is_sending(id)
    }

    /// Whether a frame is on its way, so that the bell will ring soon and a few more sends could only wait for it.
    pub fn is_committing(&self) -> bool {
        self.appender.is_committing()
    }

    pub fn output(&self, id: ConnectionId) -> Option<&[u8]> {
        self.connections.output(id)
    }

    /// Returns whether a turn is needed, because a connection waits for the room that this has made.
    pub fn handle_sent(&mut self, id: ConnectionId, bytes: usize, now: Instant) -> bool {
        self.connections.handle_sent(id, bytes, now);
        self.connections.has_waiting()
    }

    /// The connections that have output, may read again or must close.
    pub fn drain_woken(&mut self) -> impl Iterator<Item = ConnectionId> {
        self.connections.drain_woken()
    }

    /// When the next turn is due if nothing else happens.
    pub fn poll_deadline(&self) -> Instant {
        [
            self.appender.poll_deadline(),
            self.reads.poll_deadline(),
            self.scheduler.as_ref().and_then(Scheduler::poll_deadline),
            self.coordinator.as_ref().and_then(Coordinator::poll_deadline),
        ]
        .into_iter()
        .flatten()
        .fold(self.next_second, Ord::min)
    }

    /// Whether reads or filters have been left for a later turn. If so, look at the sockets and then take another turn.
    pub fn has_deferred_work(&self) -> bool {
        self.reads.has_line() || !(self.connections.parsing.is_empty() || self.shared.is_stopping())
    }

    /// Does all that can be done now, except that reads and the parsing of filters get a bounded effort. Call it after input, after the doorbell
    /// has rung, at the deadline, and while [`Shard::has_deferred_work`].
    pub fn turn(&mut self, now: Now) {
        self.reads.begin_turn();
        if now.instant >= self.next_second {
            self.handle_second(now);
        }
        if let Some(id) = self.connections.parsing.pop_front_if(|_| !self.shared.is_stopping()) {
            self.resume(id, now);
        }
        loop {
            // Answers only leave at the end of this round, so none is seen before its message can be pulled.
            self.appender.poll_sends(&mut self.mailbox, now.instant);
            let hops = self.mailbox.receive();
            let Shard { reader, reads, activity, mailbox, coordinator, scheduler, .. } = self;
            let audience = Audience {
                reader,
                reads,
                activity,
                mailbox,
                coordinator: coordinator.as_ref(),
                scheduler: scheduler.as_mut(),
            };
            // After taking the hops, so that the scheduler hears of no release beyond a segment that it has not passed.
            self.applier.apply_committed(&mut self.appender, audience, now);
            // After taking the hops, so that we know every topic that their senders knew.
            self.refresh_catalog(now);
            self.refresh_consumers();
            if self.reader.poll() {
                self.reads.wake(Wait::Disk);
            }
            hops.into_iter().for_each(|hop| self.handle_hop(hop, now));
            self.with_reads(now, |reads, cx, mailbox| reads.poll(cx, mailbox));
            if self.shared.is_stopping() {
                self.reads.refuse_all(
                    &ErrorKind::Failed.because("the broker is stopping or handing over"),
                    &mut self.mailbox,
                );
            }
            while let Some((then, outcome)) = self.appender.pop_barrier(now.instant) {
                self.handle_barrier(then, outcome, now);
            }
            self.with_scheduler(now, Scheduler::poll);
            self.with_coordinator(now, Coordinator::poll);
            while !self.shared.is_stopping()
                && let Some(id) = self.connections.next_with_room()
            {
                self.resume(id, now);
            }
            if self.activity.resets.has_ended() && self.appender.check_open().is_ok() {
                self.activity.resets.log_ended(&self.catalog, self.appender.stage());
            }
            let (queues, hurry) = (&mut self.applier.state.queues, self.shared.is_stopping());
            self.appender.write(queues, &self.catalog, &mut self.mailbox, hurry, now);
            if !self.mailbox.flush() && !self.appender.has_unpolled_frame() {
                break;
            }
        }
    }

    /// After [`Shared::stop`]: whether everything that was accepted has been written and answered.
    ///
    /// A shard is quiet once its own connections wait for no answer. When all are, no more writes can arrive.
    pub fn is_drained(&mut self) -> bool {
        let pools = &self.connections.pools;
        if !self.is_quiet
            && self.shared.is_stopping()
            && [Pool::Sends, Pool::Holds, Pool::Reads, Pool::Control]
                .iter()
                .all(|&pool| pools.held(pool) == 0)
        {
            self.is_quiet = true;
            self.shared.report_quiet();
            self.mailbox.ring_all();
        }
        let owes_offsets =
            self.applier.state.queues.has_unlogged_offsets() && !self.shared.log.is_reserve_low();
        let is_written = self.appender.is_empty() && !owes_offsets;
        self.shared.is_quiet() && (is_written || self.shared.progress.failure().is_some())
    }

    pub fn close_all(&mut self) {
        self.connections.close_all();
    }

    fn refresh_catalog(&mut self, now: Now) {
        if !Arc::ptr_eq(&self.catalog, &self.shared.catalog.load()) {
            let before = std::mem::replace(&mut self.catalog, self.shared.catalog.load_full());
            self.watch.handle_catalog(&before, &self.catalog, &mut self.reads, now.instant);
            self.dispatcher.handle_new_catalog();
            self.appender.handle_new_catalog();
            self.reads.wake(Wait::Catalog);
        }
    }

    fn refresh_consumers(&mut self) {
        if !Arc::ptr_eq(&self.consumers, &self.shared.consumers.load()) {
            self.consumers = self.shared.consumers.load_full();
            self.reads.wake(Wait::Catalog);
        }
    }

    fn handle_hop(&mut self, hop: ShardMessage, now: Now) {
        let Shard { shared, catalog, consumers, appender, mailbox, applier, reads, watch, activity, .. } =
            self;
        let (queues, ownership) = (&mut applier.state.queues, &watch.ownership);
        let mut offsets =
            Offsets { shared, catalog, consumers, queues, appender, ownership, activity, reads };
        match hop {
            ShardMessage::Sends(batch) => appender.push_sends(batch, now.instant),
            ShardMessage::Offset(request) => offsets.handle(request, mailbox, now),
            ShardMessage::MemberOffsets(member) => offsets.commit_for_member(member),
            ShardMessage::Read(mut read) => {
                if let ReadKind::Pull(key, pull) = &mut read.kind {
                    let member = read.reply_to.session().id;
                    pull.arrive(*key, member, &mut offsets, now.instant);
                    watch.handle_pull(catalog, *key, &pull.group, member, now.instant);
                }
                self.with_reads(now, |reads, cx, mailbox| reads.start(read, cx, mailbox));
            }
            ShardMessage::TopicScan(survey) => survey.visit(queues, watch, shared, mailbox),
            ShardMessage::MetricsScan(census) => {
                let (limit, dropped_commits) = (shared.budget.offsets_max, activity.dropped_commits);
                let table = OffsetTable { count: queues.offset_count(), limit, dropped_commits };
                census.visit(queues, catalog, &self.reader, self.connections.count(), table, mailbox)
            }
            ShardMessage::Fanout(number, sweep) => {
                sweep.log(&mut offsets, mailbox, now.instant);
                appender.after_staged(Then::Swept(number), now.instant);
            }
            ShardMessage::Coordinator(request) => {
                self.with_coordinator(now, |coordinator, cx| coordinator.handle(*request, cx))
            }
            ShardMessage::Scheduler(news) => {
                self.with_scheduler(now, |scheduler, _, cx| scheduler.handle(*news, cx))
            }
            ShardMessage::Output { bytes, unsent, request: _released, trace } => {
                let id = unsent.session().id;
                if let Some(connection) = self.connections.get_mut(id).filter(|_| !bytes.is_empty()) {
                    connection.push_output(bytes, unsent, trace, now.instant);
                    self.connections.wake(id);
                }
            }
            ShardMessage::Resume(permit, error) => {
                if let Some(connection) = self.connections.get_mut(permit.session().id) {
                    connection.topic_refusal = error;
                    self.connections.wait_for_room(permit.session().id);
                }
            }
        }
    }

    fn handle_barrier(&mut self, then: Then, outcome: Result<(), RequestError>, now: Now) {
        match (then, outcome) {
            (Then::Answer(reply_to, _) | Then::Announce(reply_to) | Then::Reset(reply_to, _), Err(error)) => {
                self.mailbox.refuse(reply_to, &error)
            }
            (Then::Answer(reply_to, answer), Ok(())) => {
                self.mailbox.answer_with(reply_to, |out, _| *out = answer)
            }
            (Then::Announce(reply_to), Ok(())) => {
                self.with_coordinator(now, |it, _| it.answer_once_announced(reply_to))
            }
            (Then::Resume(permit), outcome) => {
                self.mailbox.send(permit.session().shard, ShardMessage::Resume(permit, outcome.err()))
            }
            (Then::Reset(reply_to, tour), Ok(())) => {
                self.mailbox.tell_coordinator(Request::Toured(reply_to, tour))
            }
            (Then::Swept(number), _) => self.mailbox.tell_coordinator(Request::Swept(number)),
            (Then::Tombstone(topic), _) => {
                self.with_scheduler(now, |scheduler, _, cx| scheduler.handle_deleted(topic, cx));
                self.with_coordinator(now, |coordinator, cx| coordinator.tombstone_topic(topic, cx))
            }
        }
    }

    fn resume(&mut self, id: ConnectionId, now: Now) {
        if let Some(connection) = self.connections.get_mut(id) {
            connection.input_pace = Pace::begin(now.instant);
            self.handle_input(id, &[], now);
            self.connections.wake(id);
        }
    }

    fn handle_second(&mut self, now: Now) {
        self.next_second = now.instant + SECOND;
        self.connections.evict(now.instant);
        self.reader.handle_second();
        self.judgements.handle_second(now.instant);
        self.watch.handle_second(&self.catalog, now.instant);
        self.applier.roll_if_expired(&mut self.appender, now);
        let (flows, latencies) =
            (self.activity.handle_second(now.instant), self.connections.recorder.drain());
        if !flows.is_empty() || !latencies.is_empty() {
            self.mailbox.tell_coordinator(Request::Counted(flows, latencies));
        }
        self.reader.set_tail_budget(self.shared.tail_bytes());
        self.with_scheduler(now, |scheduler, _, cx| scheduler.handle_second(cx));
        self.with_coordinator(now, |coordinator, cx| coordinator.handle_second(cx));
    }

    fn with_reads(&mut self, now: Now, act: impl FnOnce(&mut Reads, &mut ReadContext<'_>, &mut Mailbox)) {
        let Shard {
            shared, catalog, consumers, applier, reader, watch, activity, entries, judgements, ..
        } = self;
        let (queues, keys) = (&applier.state.queues, &applier.state.keys);
        act(
            &mut self.reads,
            &mut ReadContext {
                shared,
                catalog,
                consumers,
                queues,
                keys,
                reader,
                watch,
                activity,
                entries,
                judgements,
                effort: Effort::default(),
                now,
            },
            &mut self.mailbox,
        );
    }

    fn with_scheduler(
        &mut self,
        now: Now,
        act: impl FnOnce(&mut Scheduler, &mut Reader, &mut scheduler::Context<'_>),
    ) {
        let Shard { catalog, applier, appender, mailbox, reader, .. } = self;
        if let Some((scheduler, coordinator)) = self.scheduler.as_mut().zip(self.coordinator.as_mut()) {
            let pending = applier.state.pending_mut();
            act(
                scheduler,
                reader,
                &mut scheduler::Context { pending, catalog, coordinator, appender, mailbox, now },
            );
        }
    }

    fn with_coordinator(&mut self, now: Now, act: impl FnOnce(&mut Coordinator, &mut Context<'_>)) {
        if let Some(coordinator) = &mut self.coordinator {
            act(
                coordinator,
                &mut Context {
                    appender: &mut self.appender,
                    mailbox: &mut self.mailbox,
                    now: now.instant,
                    wall_ms: now.wall_ms,
                },
            );
        }
    }
}
