//! What all shards see, and the checks and errors that they all use.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use arc_swap::{ArcSwap, Guard};
use tokio::sync::oneshot;

use super::api::{Question, Response};
use super::mailbox::{FIRST_SHARD, Inbox, Inquiry, MetricsScan, ShardMessage};
use super::session::Session;
use super::settings::{Budget, Settings};
use crate::cluster::announcer::{Announcer, Takeover};
use crate::cluster::{Neighbours, Routes};
use crate::flush::{Progress, Unconfirmed};
use crate::log::{Log, Position, QueueKey, TopicId, frame};
use crate::message::Schedule;
use crate::message::schedule::Kind;
use crate::metrics::Survey;
use crate::model::broker::MigrationPhase;
use crate::model::{ErrorKind, LogEpoch, MemberStatus, RequestError, Result, names};
use crate::runtime::Doorbell;
use crate::security::Principal;
use crate::state::{Catalog, Consumers, Queues, State, Topic, pending};

/// The settings, the handles of the other threads, and the newest snapshots of the catalog. It holds no shard's state,
/// and none of it takes a lock on the message path.
pub struct Shared {
    pub settings: Settings,
    pub budget: Budget,
    pub log: Arc<Log>,
    pub progress: Arc<Progress>,
    /// The committed catalog.
    pub(super) catalog: ArcSwap<Catalog>,
    pub(super) consumers: ArcSwap<Consumers>,
    pub routes: Arc<Routes>,
    pub neighbours: Arc<Neighbours>,
    pub announcer: Arc<Announcer>,
    /// One for each shard.
    pub bells: Vec<Arc<Doorbell>>,
    pub(super) inboxes: Arc<[Inbox]>,
    /// The end of the frame that opened this epoch.
    opened_end: Position,
    /// Whether this broker is one of a broker group. If so, another node may have taken over without our knowing, and
    /// only a commit proves that none has.
    pub is_replicated: bool,
    /// Pays for what the broker appends and reads for itself.
    pub(super) own_session: Arc<Session>,
    /// The timers and the half messages, as the scheduler last counted them.
    pub(super) pending_counts: [AtomicUsize; 2],
    /// How many of them are charged to an account. That takes as much memory as two more.
    pub(super) charged_count: AtomicUsize,
    /// The nodes of this broker group, as its role last heard of them. A standalone broker has none.
    pub members: ArcSwap<Vec<MemberStatus>>,
    /// See [`Shared::news`].
    news: [AtomicU64; 32],
    is_stopping: AtomicBool,
    quiet_shards: AtomicUsize,
}

impl Shared {
    pub(super) fn new(
        settings: Settings,
        log: Arc<Log>,
        progress: Arc<Progress>,
        routes: Arc<Routes>,
        bells: Vec<Arc<Doorbell>>,
        state: &mut State,
        is_replicated: bool,
    ) -> Shared {
        let catalog = state.catalog.clone().unwrap_or_default();
        let log_epoch = LogEpoch { log_id: log.geometry.log_id, epoch: log.epoch() };
        Shared {
            budget: settings.budget(),
            own_session: Session::own(&settings.budget()),
            pending_counts: state.pending_mut().tables().map(|table| AtomicUsize::new(table.count())),
            charged_count: AtomicUsize::new(state.pending_mut().charges.total()),
            members: ArcSwap::default(),
            opened_end: log.durable.get(),
            is_replicated,
            settings,
            log,
            progress,
            catalog: ArcSwap::from_pointee(catalog.clone()),
            consumers: ArcSwap::from_pointee(Consumers { tentative: catalog, ..Consumers::default() }),
            neighbours: Arc::new(Neighbours::new(routes.clone())),
            announcer: Arc::new(Announcer::new(routes.clone(), log_epoch)),
            routes,
            inboxes: bells.iter().cloned().map(Inbox::new).collect(),
            bells,
            news: Default::default(),
            is_stopping: AtomicBool::new(false),
            quiet_shards: AtomicUsize::new(0),
        }
    }

    /// Whether all that recovery found is committed. No client may be let in before: it could be shown messages that
    /// another primary will not have.
    pub fn is_established(&self) -> bool {
        self.log.committed.get() >= self.opened_end
    }

    /// The committed catalog.
    pub fn catalog(&self) -> Guard<Arc<Catalog>> {
        self.catalog.load()
    }

    /// Whether clients are still RocketMQ's to serve. Once a copy has begun, that no longer depends on the flag.
    pub fn awaits_cut_over(&self, catalog: &Catalog) -> bool {
        catalog
            .migration_phase()
            .map_or(self.settings.awaits_cut_over, |phase| phase != MigrationPhase::Serving)
    }

    /// Call before anything that would add to a queue, or show a consumer where one ends.
    pub(super) fn check_serves_clients(&self, catalog: &Catalog) -> Result<()> {
        if self.awaits_cut_over(catalog) {
            let remark = "this broker is a copy of RocketMQ's, and serves clients only after `kerolox migrate cut-over`";
            return Err(ErrorKind::NotStored.because(remark));
        }
        Ok(())
    }

    /// Puts the committed catalog's settings and accounts into force, outside the shards too.
    pub(super) fn follow_catalog(&self, before: Option<&Catalog>, catalog: &Catalog) {
        self.log.set_retention(catalog.retention(self.settings.log.retention_limits()));
        self.log.set_topic_retentions(catalog.topic_retentions());
        self.log.tier.set_extent(catalog.tier());
        let is_routed = catalog.migration_phase() == Some(MigrationPhase::Routed);
        self.announcer.set_takeover(match catalog.migration_phase() {
            _ if self.awaits_cut_over(catalog) && !is_routed => Takeover::Awaited,
            Some(_) => Takeover::Made,
            None => Takeover::None,
        });
        let accounts = &catalog.tenants().accounts;
        if let Some(directory) = &self.settings.accounts
            && before.is_none_or(|before| !before.tenants().accounts.ptr_eq(accounts))
        {
            directory.set_own(accounts.values().cloned().collect());
            self.announcer.set_accounts(directory.export());
        }
    }

    /// The log's committed format level.
    pub fn format_level(&self) -> u32 {
        self.catalog.load().format_level()
    }

    /// Starts a walk over all queues, so ask for one at a time. It fails if the shards stop first.
    pub fn survey(&self) -> oneshot::Receiver<Survey> {
        let (reply, receiver) = oneshot::channel();
        let scan = Box::new(MetricsScan { survey: Survey::default(), reply });
        self.inboxes[FIRST_SHARD].push(vec![ShardMessage::MetricsScan(scan)]);
        receiver
    }

    /// Asks the engine from another thread. Without an account, no right is checked. It fails if the shards stop first.
    pub fn ask(
        &self,
        question: Question,
        account: Option<Arc<Principal>>,
    ) -> oneshot::Receiver<Result<Response>> {
        let (reply, receiver) = oneshot::channel();
        self.inboxes[FIRST_SHARD].push(vec![ShardMessage::Inquiry(Box::new(Inquiry {
            question,
            account,
            reply,
        }))]);
        receiver
    }

    /// Makes the shards stop taking requests and finish those that they have.
    pub fn stop(&self) {
        self.is_stopping.store(true, SeqCst);
        self.ring_shards();
    }

    pub fn is_stopping(&self) -> bool {
        self.is_stopping.load(SeqCst)
    }

    pub(super) fn report_quiet(&self) {
        let before = self.quiet_shards.fetch_add(1, SeqCst);
        assert!(before < self.settings.shards, "each shard reports once");
    }

    pub(super) fn is_quiet(&self) -> bool {
        self.quiet_shards.load(SeqCst) == self.settings.shards
    }

    pub(super) fn ring_shards(&self) {
        self.bells.iter().for_each(|bell| bell.ring());
    }

    /// Counts how often a topic's receives have been woken, so that one which was on its way round the shards can tell
    /// that it has missed that. Topics share the counters.
    pub(super) fn news(&self, topic: TopicId) -> &AtomicU64 {
        &self.news[topic.number() as usize % self.news.len()]
    }

    /// Whether the disk is full or the log has failed, so that a record would wait for long.
    pub(super) fn is_log_closed(&self) -> bool {
        self.progress.failure().is_some() || self.log.is_reserve_low()
    }

    /// The most that one frame holds.
    pub(super) fn record_bytes_max(&self) -> usize {
        self.log.geometry.frame_bytes_max() - frame::HEADER_BYTES
    }

    pub(super) fn pending_counts(&self) -> [usize; 2] {
        self.pending_counts.each_ref().map(|count| count.load(Relaxed))
    }

    /// The size of a shard's cache of its newest frames, less its part of what pending messages and a large catalog take.
    pub(super) fn tail_bytes(&self) -> usize {
        let Budget { cache, catalog_bytes_free, tail_bytes_min, .. } = self.budget;
        let [timers, halves] = self.pending_counts();
        let taken = (timers + halves + 2 * self.charged_count.load(Relaxed)) * pending::ITEM_BYTES
            + self.catalog.load().weight_bytes().saturating_sub(catalog_bytes_free);
        cache.tail_bytes.saturating_sub(taken / self.settings.shards).max(tail_bytes_min)
    }

    pub(super) fn check_fits_frame(&self, record_bytes: usize) -> Result<()> {
        if record_bytes > self.record_bytes_max() {
            let max = self.log.geometry.frame_bytes_max();
            let remark = format!("stored, this would take {record_bytes} bytes; the limit is {max}");
            return Err(ErrorKind::IllegalMessage.because(remark));
        }
        Ok(())
    }

    /// Whether one more message may become pending. The sends that are in flight when the limit is reached still pass.
    pub(super) fn check_pending_room(&self, schedule: Schedule, topic: &str) -> Result<()> {
        let Budget { pending_max: [timers_max, halves_max], retries_extra, .. } = self.budget;
        let [timers, halves] = self.pending_counts();
        let (count, max, what) = match schedule.kind {
            Kind::Half => (halves, halves_max, "half messages"),
            _ if topic.starts_with(names::RETRY_PREFIX) => {
                (timers, timers_max + retries_extra, "retries and timers")
            }
            _ => (timers, timers_max, "timers and delayed messages"),
        };
        let charged = if schedule.kind == Kind::Half { 0 } else { self.charged_count.load(Relaxed) };
        if count + 2 * charged >= max {
            return Err(not_stored(&format!("the limit of {max} pending {what} is reached: raise --memory")));
        }
        Ok(())
    }

    /// Broadcast members have offsets of their own, so the broker's copies leave half of the table to the groups.
    pub(super) fn has_room_for_member(&self, queues: &Queues) -> bool {
        queues.offset_count() < self.budget.offsets_max / 2
    }

    /// Whether a shard's queues can take this many more offsets.
    pub(super) fn check_offset_room(&self, queues: &Queues, new: usize) -> Result<()> {
        let max = self.budget.offsets_max;
        if new > 0 && queues.offset_count() + new > max {
            let remark = format!("the limit of {max} offsets per shard is reached: raise --memory");
            return Err(ErrorKind::OverLimit.because(remark));
        }
        Ok(())
    }
}

/// Resolves a client's name for a queue. A retired queue is still found, for clients whose route is stale.
pub fn find_queue(catalog: &Catalog, topic: &str, queue: u32) -> Result<QueueKey> {
    let (id, topic) = catalog.find_topic(topic)?;
    if queue >= topic.opened_queues {
        let remark = format!("topic {} has {} queues, so no queue {queue}", topic.name, topic.read_queues);
        return Err(ErrorKind::Invalid.because(remark));
    }
    Ok(QueueKey { topic: id, queue })
}

/// The topic of a queue, unless it has been deleted since. An owner that knows of the deletion writes nothing for it.
pub fn live_topic(catalog: &Catalog, key: QueueKey) -> Result<&Topic> {
    catalog.topic_by_id(key.topic).map(|topic| &**topic).ok_or_else(topic_deleted)
}

pub fn topic_deleted() -> RequestError {
    ErrorKind::NoSuchTopic.because("the topic was deleted")
}

pub fn not_stored(cause: &str) -> RequestError {
    ErrorKind::NotStored.because(format!("not stored: {cause}"))
}

pub fn unknown(cause: &Unconfirmed) -> RequestError {
    ErrorKind::Unknown.because(format!("outcome unknown: {cause}"))
}

pub fn stopping() -> RequestError {
    ErrorKind::Failed.because("the broker is stopping or handing over")
}

pub fn output_unread() -> RequestError {
    ErrorKind::OverLimit.because("the client has not read its earlier answers")
}
