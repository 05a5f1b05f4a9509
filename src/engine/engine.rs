//! Recovers a log and builds every part of a broker round it, without starting a thread.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed, Ordering::SeqCst};

use arc_swap::ArcSwap;

use super::Shard;
use super::activity::Activity;
use super::appender::Appender;
use super::applier::Applier;
use super::connections::Connections;
use super::coordinator::{Context, Coordinator};
use super::dispatcher::Dispatcher;
use super::mailbox::{COORDINATOR, Inbox, Mailbox};
use super::pull::Judgements;
use super::reads::Reads;
use super::resets::Resets;
use super::scheduler::Scheduler;
use super::session::{Pools, Session};
use super::settings::{Budget, Settings};
use super::watch::Watch;
use crate::cluster::announcer::Announcer;
use crate::cluster::neighbours::Neighbours;
use crate::cluster::routes::Routes;
use crate::flush::replication::{Replication, ReplicationState};
use crate::flush::{FlushCore, Progress};
use crate::log::read::Reader;
use crate::log::recovery::{Opened, Replay, Role};
use crate::log::{Allocator, Archiver, Log, LogError, Position, frame, repair};
use crate::message::schedule::{Kind, Schedule};
use crate::model::names::RETRY_PREFIX;
use crate::model::route::LogEpoch;
use crate::model::{ErrorKind, RequestError};
use crate::runtime::clock::Now;
use crate::runtime::disk::{Disk, DiskError};
use crate::runtime::doorbell::Doorbell;
use crate::state::consumers::Consumers;
use crate::state::repair::RepairState;
use crate::state::{Catalog, Queues, State, pending};

/// What all shards see. None of it takes a lock on the message path.
pub struct Shared {
    pub settings: Settings,
    pub(super) budget: Budget,
    pub log: Arc<Log>,
    pub progress: Arc<Progress>,
    /// The committed catalog.
    pub(super) catalog: ArcSwap<Catalog>,
    pub(super) consumers: ArcSwap<Consumers>,
    pub(super) routes: Arc<Routes>,
    pub neighbours: Arc<Neighbours>,
    pub announcer: Arc<Announcer>,
    /// One for each shard; the coordinator's is the first.
    pub bells: Vec<Arc<Doorbell>>,
    pub(super) inboxes: Arc<[Inbox]>,
    /// The end of the frame that opened this epoch.
    opened_end: Position,
    /// Another node may have taken over without our knowing. Only a commit proves that none has.
    pub(super) is_in_group: bool,
    /// Pays for what the broker sends and reads for itself.
    pub(super) own_session: Arc<Session>,
    /// Timers and half messages, as the scheduler last counted them.
    pub(super) pending_counts: [AtomicUsize; 2],
    is_stopping: AtomicBool,
    quiet_shards: AtomicUsize,
}

impl Shared {
    /// Whether all that recovery found is committed. No client may be let in before: it could be shown messages
    /// that another primary will not have.
    pub fn is_established(&self) -> bool {
        self.log.committed.get() >= self.opened_end
    }

    /// The log's committed format level.
    pub fn format_level(&self) -> u32 {
        self.catalog.load().format_level()
    }

    /// Makes the shards stop reading and finish what they have accepted.
    pub fn stop(&self) {
        self.is_stopping.store(true, SeqCst);
        self.ring_shards();
    }

    pub fn is_stopping(&self) -> bool {
        self.is_stopping.load(SeqCst)
    }

    pub(super) fn report_quiet(&self) {
        self.quiet_shards.fetch_add(1, SeqCst);
    }

    pub(super) fn is_quiet(&self) -> bool {
        self.quiet_shards.load(SeqCst) == self.settings.shards
    }

    pub(super) fn ring_shards(&self) {
        self.bells.iter().for_each(|bell| bell.ring());
    }

    /// The most that one frame holds.
    pub(super) fn record_bytes_max(&self) -> usize {
        self.log.geometry.frame_bytes_max() - frame::HEADER_BYTES
    }

    /// A shard's cache of its newest frames, less its part of what pending messages and a large catalog take.
    pub(super) fn tail_bytes(&self) -> usize {
        let Budget { cache, catalog_bytes_free, tail_bytes_min, .. } = self.budget;
        let pending: usize = self.pending_counts.iter().map(|count| count.load(Relaxed)).sum();
        let taken = pending * pending::ITEM_BYTES
            + self.catalog.load().weight_bytes().saturating_sub(catalog_bytes_free);
        cache.tail_bytes.saturating_sub(taken / self.settings.shards).max(tail_bytes_min)
    }

    pub(super) fn check_fits_frame(&self, record_bytes: usize) -> Result<(), RequestError> {
        if record_bytes > self.record_bytes_max() {
            let max = self.log.geometry.frame_bytes_max();
            return Err(ErrorKind::IllegalMessage
                .because(format!("stored, this would take {record_bytes} bytes; the limit is {max}")));
        }
        Ok(())
    }

    /// The sends that are in flight when the limit is reached still pass.
    pub(super) fn check_pending_room(&self, schedule: Schedule, topic: &str) -> Result<(), RequestError> {
        let Budget { pending_max: [timers_max, halves_max], retries_extra, .. } = self.budget;
        let [timers, halves] = &self.pending_counts;
        let (count, max, what) = match schedule.kind {
            Kind::Half => (halves, halves_max, "half messages"),
            _ if topic.starts_with(RETRY_PREFIX) => {
                (timers, timers_max + retries_extra, "retries and timers")
            }
            _ => (timers, timers_max, "timers and delayed messages"),
        };
        if count.load(Relaxed) >= max {
            let remark = format!("not stored: the limit of {max} pending {what} is reached: raise --memory");
            return Err(ErrorKind::NotStored.because(remark));
        }
        Ok(())
    }

    /// Broadcast members have offsets of their own, so the broker's copies leave half of the table to the groups.
    pub(super) fn has_room_for_member(&self, queues: &Queues) -> bool {
        queues.offset_count() < self.budget.offsets_max / 2
    }

    /// Whether a shard's queues can take this many more offsets.
    pub(super) fn check_offset_room(&self, queues: &Queues, new: usize) -> Result<(), RequestError> {
        let max = self.budget.offsets_max;
        if new > 0 && queues.offset_count() + new > max {
            return Err(ErrorKind::OverLimit
                .because(format!("the limit of {max} offsets per shard is reached: raise --memory")));
        }
        Ok(())
    }
}

/// Each part wants a thread of its own, or a simulation that steps them in turn.
pub struct Engine {
    pub shared: Arc<Shared>,
    pub shards: Vec<Shard>,
    pub flush_core: FlushCore,
    pub allocator: Allocator,
    pub archiver: Archiver,
}

impl Engine {
    pub fn open(
        disk: Arc<dyn Disk>,
        settings: Settings,
        routes: Arc<Routes>,
        group: Option<Arc<ReplicationState>>,
        clock: impl Fn() -> Now,
    ) -> Result<Engine, LogError> {
        let role = group
            .as_ref()
            .map_or(Role::Standalone, |group| Role::Primary { epoch: group.assignment.load().epoch });
        let (Opened { log, allocator, mut archiver, .. }, mut state) = repair::open::<RepairState, _>(
            disk.clone(),
            settings.log,
            role,
            State::default,
            clock().instant,
        )?;
        // Leases and grace periods begin when clients can reach us, however long recovery took.
        let now = clock();
        let bell = || Doorbell::new().map_err(|cause| DiskError::new("make", "an eventfd", cause));
        let bells = (0..settings.shards).map(|_| bell()).collect::<Result<Vec<_>, _>>()?;
        archiver.report_expiry_to(bells[COORDINATOR].clone());
        let progress = Arc::new(Progress::new(log.clone(), &bells, bell()?));
        if let Some((group, catalog)) = group.as_ref().zip(state.catalog.as_ref()) {
            group.levels.require(catalog.format_level());
        }
        let replication =
            group.map(|group| Replication::new(log.clone(), group, state.epochs(), now.instant));
        let flush_core = FlushCore::new(
            log.clone(),
            progress.clone(),
            disk.ring(&progress.bell)?,
            replication,
            settings.acknowledge_at,
        );
        let inboxes: Arc<[Inbox]> = bells.iter().cloned().map(Inbox::new).collect();
        let log_epoch = LogEpoch { log_id: log.geometry.log_id, epoch: log.epoch() };
        let shared = Arc::new(Shared {
            budget: settings.budget(),
            own_session: Session::own(&settings.budget()),
            pending_counts: state.pending_mut().tables().map(|table| AtomicUsize::new(table.count())),
            opened_end: log.durable.get(),
            is_in_group: matches!(role, Role::Primary { .. }),
            settings,
            log,
            progress,
            catalog: ArcSwap::from_pointee(state.catalog.clone().unwrap_or_default()),
            consumers: ArcSwap::from_pointee(Consumers {
                catalog: state.catalog.clone().unwrap_or_default(),
                ..Consumers::default()
            }),
            neighbours: Arc::new(Neighbours::new(routes.clone())),
            announcer: Arc::new(Announcer::new(routes.clone(), log_epoch)),
            routes,
            bells,
            inboxes: inboxes.clone(),
            is_stopping: AtomicBool::new(false),
            quiet_shards: AtomicUsize::new(0),
        });
        let shares = state.split(shared.settings.shards).into_iter().enumerate();
        let shards = shares.zip(Pools::for_shards(shared.settings.shards, &shared.budget)).map(
            |((index, state), pools)| {
                new_shard(&shared, Mailbox::new(index, inboxes.clone()), state, pools, now)
            },
        );
        Ok(Engine { shards: shards.collect::<Result<_, _>>()?, shared, flush_core, allocator, archiver })
    }
}

fn new_shard(
    shared: &Arc<Shared>,
    mut mailbox: Mailbox,
    state: State,
    pools: Arc<Pools>,
    now: Now,
) -> Result<Shard, DiskError> {
    let (log, budget, bell) = (&shared.log, &shared.budget, &shared.bells[mailbox.shard]);
    let mut appender =
        Appender::new(shared.clone(), mailbox.shard, log.disk.ring(bell)?, bell.clone().into());
    let cx = &mut Context {
        appender: &mut appender,
        mailbox: &mut mailbox,
        now: now.instant,
        wall_ms: now.wall_ms,
    };
    let coordinator = state.catalog.clone().map(|catalog| Coordinator::new(shared.clone(), catalog, cx));
    let scheduler = state.pending.as_ref().map(|pending| Scheduler::new(shared.clone(), pending, now));
    Ok(Shard {
        shared: shared.clone(),
        catalog: shared.catalog.load_full(),
        consumers: shared.consumers.load_full(),
        activity: Activity::new(budget.offsets_max, Resets::recover(&state.queues, now.instant)),
        mailbox,
        connections: Connections::new(pools, budget.input_bytes),
        dispatcher: Dispatcher::new(shared.clone()),
        applier: Applier::new(shared.clone(), state),
        appender,
        reader: Reader::new(log.clone(), log.disk.ring(bell)?, budget.cache),
        reads: Reads::default(),
        judgements: Judgements::default(),
        watch: Watch::default(),
        entries: Vec::new(),
        coordinator,
        scheduler,
        next_second: now.instant,
        opened_connections: 0,
        is_quiet: false,
    })
}
