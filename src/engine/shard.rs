//! A shard: some sessions, some queues, and one thread's share of the log's writes and reads.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::api::{Outbound, Output, Response};
use super::append::import::ImportContext;
use super::append::{AfterCommit, Appender, Batcher};
use super::applier::{Applier, ApplyContext};
use super::consume::lease::{self, SettleContext};
use super::consume::{OffsetContext, fanout};
use super::coordinator::{self, CatalogWriter, Coordinator};
use super::dispatcher::Dispatcher;
use super::expiry::Expirer;
use super::frontend::Frontend;
use super::inquiries::Inquiries;
use super::mailbox::{CoordinatorMessage, Inquiry, Mailbox, ReadKind, ShardMessage};
use super::read::{ReadContext, Wait, Wakeups, scans};
use super::scheduler::{self, Scheduler};
use super::session::{Pool, Pools, Session};
use super::shared::Shared;
use super::tracker::Tracker;
use super::waiting_reads::WaitingReads;
use crate::log::{Entry, LogReader};
use crate::model::Result;
use crate::runtime::{DiskError, Doorbell, Now};
use crate::state::leases::LEASE_BYTES;
use crate::state::{Catalog, ConnectionId, Consumers, Effort, State};

const SECOND: Duration = Duration::from_secs(1);
/// The most rounds in one turn. A send needs two or three, but timers that fall due together would go on for seconds.
const ROUNDS_MAX: usize = 8;

/// All that one thread owns. It touches no socket and reads no clock.
///
/// A driver gives the front end its input, calls [`Shard::turn`], and takes the front end's output. The server's driver
/// does that on a thread, and the tests do it on a virtual clock. The shard only wires its parts together: each of
/// them is lent just the others that it needs.
pub struct Shard<F> {
    pub frontend: F,
    shared: Arc<Shared>,
    /// The latest snapshots that this shard has seen.
    catalog: Arc<Catalog>,
    consumers: Arc<Consumers>,
    mailbox: Mailbox,
    pools: Arc<Pools>,
    batcher: Batcher,
    appender: Appender,
    applier: Applier,
    reader: LogReader,
    reads: WaitingReads,
    expirer: Expirer,
    wakeups: Wakeups,
    tracker: Tracker,
    entries: Vec<Entry>,
    first: Option<FirstShard>,
    /// The first shard opens this when the console first asks something.
    inquiries: Option<Inquiries>,
    next_second: Instant,
    opened_sessions: u64,
    /// While stopping: every request from this shard's sessions has been answered.
    is_quiet: bool,
}

/// The parts that only the first shard has.
struct FirstShard {
    writer: CatalogWriter,
    coordinator: Coordinator,
    scheduler: Scheduler,
}

impl<F: Frontend> Shard<F> {
    /// `state` is this shard's share of what recovery has found.
    pub(super) fn new(
        shared: &Arc<Shared>,
        index: usize,
        state: State,
        pools: Arc<Pools>,
        now: Now,
    ) -> Result<Shard<F>, DiskError> {
        let (log, budget, bell) = (&shared.log, &shared.budget, &shared.bells[index]);
        let mut mailbox = Mailbox::new(index, shared.inboxes.clone());
        let mut appender = Appender::new(shared.clone(), index, log.disk.ring(bell)?, bell.clone().into());
        let mut first = None;
        if let (Some(catalog), Some(pending)) = (&state.catalog, &state.pending) {
            let mut writer = CatalogWriter::new(catalog.clone());
            let cx = &mut coordinator::Context::new(shared, &mut writer, &mut appender, &mut mailbox, now);
            let coordinator = Coordinator::new(cx);
            first = Some(FirstShard {
                writer,
                coordinator,
                scheduler: Scheduler::new(shared.clone(), pending, now),
            });
        }
        Ok(Shard {
            frontend: F::new(shared, pools.clone()),
            shared: shared.clone(),
            catalog: shared.catalog.load_full(),
            consumers: shared.consumers.load_full(),
            mailbox,
            pools,
            batcher: Batcher::new(shared.settings.shards),
            appender,
            tracker: Tracker::new(budget.offsets_max, &state.queues, now.instant),
            applier: Applier::new(shared.clone(), state, now.instant),
            reader: LogReader::new(log.clone(), log.disk.ring(bell)?, bell.clone().into(), budget.cache),
            reads: WaitingReads::default(),
            expirer: Expirer::default(),
            wakeups: Wakeups::default(),
            entries: Vec::new(),
            first,
            inquiries: None,
            next_second: now.instant,
            opened_sessions: 0,
            is_quiet: false,
        })
    }

    pub fn shared(&self) -> &Shared {
        &self.shared
    }

    /// Other threads ring this bell when they have something for the shard.
    pub fn bell(&self) -> &Arc<Doorbell> {
        &self.shared.bells[self.mailbox.shard]
    }

    /// Makes the session of a client that has connected from `client` to our address `local`.
    pub fn open_session(&mut self, client: SocketAddr, local: SocketAddr) -> Arc<Session> {
        self.opened_sessions += 1;
        let shard = self.mailbox.shard;
        let id = ConnectionId(self.opened_sessions * self.mailbox.shards() as u64 + shard as u64);
        let store_host = match self.shared.settings.store_host {
            Some(host) if host.ip().is_unspecified() => SocketAddr::new(local.ip(), host.port()),
            Some(host) => host,
            None => local,
        };
        // C++ clients misread IPv6 hosts, so an IPv4 client on a dual-stack listener is stored as IPv4.
        let plain = |address: SocketAddr| SocketAddr::new(address.ip().to_canonical(), address.port());
        Arc::new(Session::new(id, shard, plain(client), plain(store_host), self.pools.clone()))
    }

    /// Call when a client has gone. Go clients never unregister, so this is how they leave their groups.
    pub fn close_session(&mut self, session: &Session, has_sent_heartbeat: bool) {
        session.is_closed.store(true, Relaxed);
        if has_sent_heartbeat {
            self.mailbox.tell_coordinator(CoordinatorMessage::Closed(session.id));
        }
    }

    /// Lends out the front end and a dispatcher with the newest catalog, for input that has just arrived.
    pub fn begin_input(&mut self, now: Now) -> (&mut F, Dispatcher<'_>) {
        self.refresh_catalog(now);
        self.dispatcher()
    }

    /// Notes when the input was decoded, for the latencies of its sends.
    pub fn end_input(&mut self, now: Instant) {
        self.mailbox.stamp_decoded(now);
    }

    /// Whether a frame is on its way, so that the bell will ring soon and a few more sends could only wait for it.
    pub fn is_committing(&self) -> bool {
        self.appender.is_committing()
    }

    /// Whether any of this shard's sessions waits for the answer to a send.
    pub fn has_unanswered_sends(&self) -> bool {
        self.pools.held(Pool::Sends) > 0
    }

    /// When the next turn is due if nothing else happens.
    pub fn poll_deadline(&self) -> Instant {
        let deadlines = [
            self.appender.poll_deadline(),
            self.frontend.poll_deadline(),
            self.reads.poll_deadline(),
            self.tracker.receives.next_expiry,
            self.first.as_ref().and_then(|first| first.scheduler.poll_deadline()),
            self.first.as_ref().and_then(|first| first.coordinator.poll_deadline()),
        ];
        deadlines.into_iter().flatten().fold(self.next_second, Ord::min)
    }

    /// Whether reads have been left for a later turn, so that the sockets get theirs first.
    pub fn has_deferred_reads(&self) -> bool {
        self.reads.has_deferred()
    }

    /// Does all that can be done now, except that reads get a bounded effort. Call it after input, after the bell has
    /// rung, at the deadline, and while work is deferred.
    ///
    /// It goes in rounds, until the shard has sent nothing more to itself, or else it rings its own bell for another turn.
    /// The order within a round matters.
    pub fn turn(&mut self, now: Now) {
        self.reads.begin_turn();
        if now.instant >= self.next_second {
            self.handle_second(now);
        }
        if !self.shared.is_stopping() {
            let (frontend, mut dispatcher) = self.dispatcher();
            frontend.submit_deferred(&mut dispatcher, now);
        }
        for _ in 0..ROUNDS_MAX {
            // Receipts leave at the end of this round, so a committed message can be pulled before its receipt is seen.
            self.appender.poll_sends(&mut self.mailbox, now.instant);
            let messages = self.mailbox.receive();
            // Apply after receiving, so that earlier segments have their snapshots before the scheduler hears of a release.
            self.apply_committed(now);
            // Refresh after receiving, so that our catalog is at least as new as that of the senders.
            self.refresh_catalog(now);
            self.refresh_consumers();
            self.poll_reader(now);
            self.with_reads(now, |_, cx| lease::wake_receives(cx));
            for message in messages {
                self.handle_message(message, now);
            }
            self.with_reads(now, WaitingReads::poll);
            if self.shared.is_stopping() {
                self.reads.fail_all(&mut self.mailbox);
            }
            while let Some((action, outcome)) = self.appender.pop_after_commit(now.instant) {
                self.handle_after_commit(action, outcome, now);
            }
            self.with_scheduler(now, Scheduler::poll);
            self.with_coordinator(now, Coordinator::poll);
            if !self.shared.is_stopping() {
                let (frontend, mut dispatcher) = self.dispatcher();
                frontend.submit_unblocked(&mut dispatcher, now);
            }
            if self.tracker.resets.has_ended() && self.appender.check_open().is_ok() {
                self.tracker.resets.log_ended(&self.catalog, self.appender.staged());
            }
            self.appender.write(&mut self.applier.state.queues, &self.catalog, &mut self.mailbox, now);
            if !self.mailbox.flush() && !self.appender.has_unpolled_frame() {
                return;
            }
        }
        self.bell().ring();
    }

    /// After [`Shared::stop`]: whether everything that was accepted has been written and answered.
    ///
    /// A shard is quiet once its own sessions wait for no answer. When all are quiet, no more writes can arrive.
    pub fn is_drained(&mut self) -> bool {
        let request_pools = [Pool::Sends, Pool::Holds, Pool::Reads, Pool::Control];
        if !self.is_quiet
            && self.shared.is_stopping()
            && request_pools.iter().all(|&pool| self.pools.held(pool) == 0)
        {
            self.is_quiet = true;
            self.shared.report_quiet();
            self.shared.ring_shards();
        }
        let owes_offsets =
            self.applier.state.queues.has_unlogged_offsets() && !self.shared.log.is_reserve_low();
        let is_written = self.appender.is_empty() && !owes_offsets;
        self.shared.is_quiet() && (is_written || self.shared.progress.failure().is_some())
    }

    fn dispatcher(&mut self) -> (&mut F, Dispatcher<'_>) {
        let Shard { frontend, shared, catalog, mailbox, batcher, .. } = self;
        (frontend, Dispatcher { shared, catalog, mailbox, batcher })
    }

    fn poll_reader(&mut self, now: Now) {
        let (from_disk, from_tier) = (self.reader.poll(), self.reader.poll_tier());
        if from_disk {
            self.wakeups.wake(Wait::Disk);
        }
        if from_tier {
            self.wakeups.wake(Wait::Tier);
        }
        if from_disk || from_tier {
            self.with_expirer(now, Expirer::poll);
        }
    }

    fn apply_committed(&mut self, now: Now) {
        let Shard { appender, reader, wakeups, tracker, mailbox, first, .. } = self;
        let scheduler = first.as_mut().map(|first| &mut first.scheduler);
        self.applier
            .apply_committed(ApplyContext { appender, reader, wakeups, tracker, mailbox, scheduler }, now);
    }

    fn refresh_catalog(&mut self, now: Now) {
        if Arc::ptr_eq(&self.catalog, &self.shared.catalog.load()) {
            return;
        }
        let before = std::mem::replace(&mut self.catalog, self.shared.catalog.load_full());
        self.tracker.resizes.handle_catalog(&before, &self.catalog, now.instant);
        for topic in self.catalog.resizing() {
            // Its held pulls must end sooner than they were going to.
            self.wakeups.wake_topic(topic);
        }
        self.batcher.handle_new_catalog();
        self.appender.handle_new_catalog();
        self.wakeups.wake(Wait::Catalog);
    }

    fn refresh_consumers(&mut self) {
        if !Arc::ptr_eq(&self.consumers, &self.shared.consumers.load()) {
            self.consumers = self.shared.consumers.load_full();
            self.wakeups.wake(Wait::Catalog);
        }
    }

    fn handle_message(&mut self, message: ShardMessage, now: Now) {
        let Shard { shared, catalog, consumers, appender, mailbox, applier, wakeups, tracker, .. } = self;
        let queues = &mut applier.state.queues;
        let mut offsets = OffsetContext {
            shared,
            catalog,
            consumers,
            queues,
            leases: &applier.state.leases,
            appender,
            tracker,
            wakeups,
            now: now.instant,
        };
        match message {
            ShardMessage::Append(batch) => appender.push(batch, now.instant),
            ShardMessage::Import(import) => {
                ImportContext { shared, catalog, queues, appender }.handle(*import, mailbox, now.instant)
            }
            ShardMessage::Offset(job) => offsets.handle(job, mailbox),
            ShardMessage::MemberOffsets(member) => offsets.commit_for_member(member),
            ShardMessage::Settle(settlement) => self.with_leases(now, |cx, _| cx.settle(settlement)),
            ShardMessage::WakeReceives(topic) => wakeups.wake_receives(topic),
            ShardMessage::Read(mut read) => {
                if let ReadKind::Pull(pull) = &mut read.kind {
                    pull.arrive(read.reply_to.session().id, &mut offsets);
                }
                self.with_reads(now, |reads, cx| reads.start(read, cx));
            }
            ShardMessage::TopicScan(scan) => {
                scans::visit_topic(scan, queues, &tracker.resizes, shared, mailbox)
            }
            ShardMessage::MetricsScan(mut scan) => {
                scan.survey.overview.connections += self.frontend.session_count();
                scan.survey.overview.cache += self.reader.figures();
                scan.survey.overview.offsets.dropped_commits += tracker.dropped_commits;
                scans::visit_metrics(scan, &applier.state, catalog, shared, mailbox);
            }
            ShardMessage::Fanout(id, change) => {
                fanout::stage(&change, &mut offsets, mailbox);
                appender.after_commit(AfterCommit::FanoutDone(id), now.instant);
            }
            ShardMessage::Coordinator(message) => {
                self.with_coordinator(now, |it, cx| it.handle(*message, cx))
            }
            ShardMessage::Scheduler(message) => self.with_scheduler(now, |it, _, cx| it.handle(*message, cx)),
            ShardMessage::Outbound(Outbound {
                output: Output::Response(_, Response::DeadLetterStored(id)),
                ..
            }) => lease::acknowledge_dead_letter(id, shared, mailbox),
            ShardMessage::Outbound(outbound) => match &mut self.inquiries {
                Some(inquiries) if inquiries.session.id == outbound.unsent.session().id => {
                    inquiries.deliver(outbound.output)
                }
                _ => self.frontend.deliver(outbound, now.instant),
            },
            ShardMessage::Inquiry(inquiry) => self.handle_inquiry(*inquiry, now),
            ShardMessage::Resume(permit, error) => self.frontend.resume(permit.session().id, error),
        }
    }

    fn handle_inquiry(&mut self, inquiry: Inquiry, now: Now) {
        let nowhere = ([0, 0, 0, 0], 0).into();
        let mut inquiries =
            self.inquiries.take().unwrap_or_else(|| Inquiries::new(self.open_session(nowhere, nowhere)));
        inquiries.submit(inquiry, &mut self.dispatcher().1, now);
        self.inquiries = Some(inquiries);
    }

    fn handle_after_commit(&mut self, action: AfterCommit, outcome: Result<()>, now: Now) {
        match (action, outcome) {
            (AfterCommit::Respond(reply_to, response), outcome) => {
                self.mailbox.answer(reply_to, outcome.map(|()| response));
            }
            (AfterCommit::Announce(reply_to) | AfterCommit::Reset(reply_to, _), Err(error)) => {
                self.mailbox.fail(reply_to, error);
            }
            (AfterCommit::Announce(reply_to), Ok(())) => {
                self.with_coordinator(now, |_, cx| cx.respond_once_announced(reply_to));
            }
            (AfterCommit::Reset(reply_to, scan), Ok(())) => {
                self.mailbox.tell_coordinator(CoordinatorMessage::GroupScanned(reply_to, scan));
            }
            (AfterCommit::Settle(settlement), Ok(())) => lease::pass_on(settlement, &mut self.mailbox),
            (AfterCommit::Settle(settlement), Err(error)) => self.mailbox.fail(settlement.reply_to, error),
            (AfterCommit::Resume(permit), outcome) => self.mailbox.resume(permit, outcome.err()),
            (AfterCommit::FanoutDone(id), _) => {
                self.mailbox.tell_coordinator(CoordinatorMessage::FanoutDone(id))
            }
            (AfterCommit::TopicDeleting(topic), _) => {
                self.with_scheduler(now, |it, _, cx| it.handle_deleted(topic, cx));
                self.with_coordinator(now, |it, cx| it.finish_deleting(topic, cx));
            }
        }
    }

    fn handle_second(&mut self, now: Now) {
        self.next_second = now.instant + SECOND;
        let latencies = self.frontend.handle_second(now.instant);
        self.reader.handle_second();
        let flows = self.tracker.handle_second(&self.catalog, now.instant);
        self.applier.roll_if_due(&mut self.appender, now);
        self.with_expirer(now, Expirer::handle_second);
        if !self.tracker.expired_unread.is_empty() {
            self.mailbox.tell_coordinator(CoordinatorMessage::ExpiredUnread(
                self.tracker.expired_unread.drain().collect(),
            ));
        }
        if !flows.is_empty() || !latencies.is_empty() {
            self.mailbox.tell_coordinator(CoordinatorMessage::Counted(flows, latencies));
        }
        let lease_bytes = self.applier.state.leases.weight() * LEASE_BYTES;
        let backlog_bytes = self.shared.budget.cache.backlog_bytes;
        self.reader.set_budgets(
            self.shared.tail_bytes(),
            backlog_bytes.saturating_sub(lease_bytes).max(backlog_bytes / 6),
        );
        if !self.shared.is_stopping() {
            self.with_leases(now, |cx, tracker| cx.release_closed(&mut tracker.receives));
            self.with_leases(now, |cx, tracker| cx.renew(&mut tracker.receives));
        }
        self.with_scheduler(now, |it, _, cx| it.handle_second(cx));
        self.with_coordinator(now, Coordinator::handle_second);
    }

    fn with_reads(&mut self, now: Now, act: impl FnOnce(&mut WaitingReads, &mut ReadContext)) {
        let Shard {
            shared,
            catalog,
            consumers,
            applier,
            appender,
            reader,
            tracker,
            wakeups,
            mailbox,
            entries,
            ..
        } = self;
        let (State { queues, leases, keys, .. }, effort) = (&mut applier.state, Effort::default());
        let mut cx = ReadContext {
            shared,
            catalog,
            consumers,
            queues,
            leases,
            appender,
            keys,
            reader,
            tracker,
            wakeups,
            mailbox,
            entries,
            effort,
            now,
        };
        act(&mut self.reads, &mut cx);
    }

    fn with_expirer(&mut self, now: Now, act: impl FnOnce(&mut Expirer, &mut ReadContext)) {
        if !self.shared.is_stopping() && self.shared.is_established() {
            let mut expirer = std::mem::take(&mut self.expirer);
            self.with_reads(now, |_, cx| act(&mut expirer, cx));
            self.expirer = expirer;
        }
    }

    fn with_leases(&mut self, now: Now, act: impl FnOnce(&mut SettleContext, &mut Tracker)) {
        let Shard { catalog, applier, appender, mailbox, tracker, .. } = self;
        let State { queues, leases, .. } = &mut applier.state;
        act(&mut SettleContext { catalog, queues, leases, appender, mailbox, now }, tracker);
    }

    fn with_scheduler(
        &mut self,
        now: Now,
        act: impl FnOnce(&mut Scheduler, &mut LogReader, &mut scheduler::Context),
    ) {
        let Shard { catalog, applier, appender, mailbox, reader, .. } = self;
        if let Some(FirstShard { writer, coordinator, scheduler }) = &mut self.first {
            let pending = applier.state.pending_mut();
            let producers = &coordinator.groups.producers;
            act(
                scheduler,
                reader,
                &mut scheduler::Context { pending, catalog, writer, producers, appender, mailbox, now },
            );
        }
    }

    fn with_coordinator(&mut self, now: Now, act: impl FnOnce(&mut Coordinator, &mut coordinator::Context)) {
        let Shard { shared, appender, mailbox, first, .. } = self;
        if let Some(FirstShard { writer, coordinator, .. }) = first {
            act(coordinator, &mut coordinator::Context::new(shared, writer, appender, mailbox, now));
        }
    }
}
