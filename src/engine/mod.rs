//! The broker without a protocol: shards that store messages, serve consumers and keep the catalog.
//!
//! Start with [`Shard::turn`], which calls everything else in order, and with [`api`], which has the requests and
//! responses. A [`Frontend`] submits them through a [`Dispatcher`]. Nothing here touches a socket, reads a clock or
//! starts a thread.

// Each module imports only from those below it.
mod shard;

mod frontend;
mod inquiries;

mod dispatcher;

mod applier;
mod expiry;

mod scheduler;

mod coordinator;

mod waiting_reads;

mod consume;

mod read;

mod tracker;

mod append;

mod submission;

mod shared;

mod mailbox;

pub mod api;

pub mod session;

mod settings;

pub use dispatcher::Dispatcher;
pub use frontend::Frontend;
pub use session::{Permit, Pool, Pools, RequestId, Session};
pub use settings::Settings;
pub use shard::Shard;
pub use shared::Shared;

use std::sync::Arc;

use crate::cluster::Routes;
use crate::flush::{FlushCore, Progress, Replication, ReplicationState};
use crate::log::recovery::Role;
use crate::log::{Allocator, Archiver, LogError, Opened, Replay, RetentionLimits, repair};
use crate::runtime::{Disk, DiskError, Doorbell, Now};
use crate::state::State;
use crate::state::repair::RepairState;
use crate::tier::Offloader;

/// Every part of a broker, built round a recovered log. Each part wants a thread of its own, or a simulation that steps
/// them in turn. `F` is the front end that each shard gets.
pub struct Engine<F> {
    pub shared: Arc<Shared>,
    pub shards: Vec<Shard<F>>,
    pub flush_core: FlushCore,
    pub allocator: Allocator,
    pub archiver: Archiver,
    /// `None` without a tier.
    pub offloader: Option<Offloader>,
}

impl<F: Frontend> Engine<F> {
    /// Recovers the log. With `group`, the broker opens it as that group's primary.
    pub fn open(
        disk: Arc<dyn Disk>,
        settings: Settings,
        routes: Arc<Routes>,
        group: Option<Arc<ReplicationState>>,
        clock: impl Fn() -> Now,
    ) -> Result<Engine<F>, LogError> {
        let role = match &group {
            Some(group) => Role::Primary { epoch: group.assignment.load().epoch },
            None => Role::Standalone,
        };
        let (Opened { log, allocator, mut archiver, .. }, mut state) = repair::open::<RepairState, _>(
            disk.clone(),
            settings.log,
            role,
            State::default,
            clock().instant,
        )?;
        if let Some(tier) = &settings.tier {
            log.tier.configure(tier.clone());
        }
        // Locks and grace periods begin when clients can reach us, however long recovery took.
        let now = clock();
        let bell = || Doorbell::new().map_err(|cause| DiskError::new("make", "an eventfd", cause));
        let bells = (0..settings.shards).map(|_| bell()).collect::<Result<Vec<_>, _>>()?;
        archiver.report_expiry_to(bells[mailbox::FIRST_SHARD].clone());
        let progress = Arc::new(Progress::new(log.clone(), &bells, bell()?));
        if let (Some(group), Some(catalog)) = (&group, &state.catalog) {
            group.levels.require(catalog.format_level());
        }
        let is_replicated = group.is_some();
        let replication =
            group.map(|group| Replication::new(log.clone(), group, state.epochs(), now.instant));
        let ring = disk.ring(&progress.bell)?;
        let flush_core =
            FlushCore::new(log.clone(), progress.clone(), ring, replication, settings.acknowledge_at);
        let shared = Arc::new(Shared::new(settings, log, progress, routes, bells, &mut state, is_replicated));

        shared.follow_catalog(None, &shared.catalog());
        if shared.log.retention() != shared.settings.log.retention_limits() {
            let RetentionLimits { age, bytes } = shared.log.retention();
            tracing::warn!(age = %humantime::format_duration(age), bytes, "the retention that was set with `kerolox broker update` holds in place of this node's options");
        }
        let offloader =
            Offloader::new(&shared.log, &state.epochs(), &shared.routes.local().name, bell()?, now);
        for problem in shared.log.tier.problems(shared.log.start.get()) {
            tracing::error!(remedy = problem.remedy, "{}", problem.found);
        }
        let count = shared.settings.shards;
        let shares = state.split(count).into_iter().zip(Pools::for_shards(count, &shared.budget));
        let shards =
            shares.enumerate().map(|(index, (state, pools))| Shard::new(&shared, index, state, pools, now));
        Ok(Engine {
            shards: shards.collect::<Result<_, _>>()?,
            shared,
            flush_core,
            allocator,
            archiver,
            offloader,
        })
    }
}
