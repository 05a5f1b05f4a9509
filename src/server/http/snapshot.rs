//! Gathers what the metrics and the console show.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::Result;
use bytes::Bytes;
use tokio::sync::{Mutex, watch};
use tokio::task::{JoinHandle, spawn_blocking};
use tokio::time::timeout;

use super::readiness::{self, Verdict};
use super::stalls;
use crate::cluster::LocalBroker;
use crate::engine::Shared;
use crate::log::Log;
use crate::metrics::Overview;
use crate::model::{ClusterStatus, Problem};
use crate::runtime::health::HealthReport;
use crate::security::Accounts;
use crate::server::listen::router::Destination;
use crate::server::node::Node;

/// A snapshot is used again for this long, so that many requests cost the shards no more than one. If it was costly to take,
/// it is used for several times as long as that took.
const FRESH_FOR: Duration = Duration::from_secs(1);
const FRESH_PER_SURVEY: u32 = 20;
const FRESH_FOR_MAX: Duration = Duration::from_secs(5);
/// Free space for fewer segments than this is worth a warning.
const SEGMENTS_FREE_MIN: u64 = 4;
const DISK_WAIT: Duration = Duration::from_secs(2);
const SHARDS_WAIT: Duration = Duration::from_secs(5);

/// The state of this node at one moment.
pub struct Snapshot {
    pub local: LocalBroker,
    pub taken: Instant,
    pub uptime: Duration,
    pub disk_free_bytes: u64,
    pub disk_total_bytes: u64,
    pub is_disk_stalled: bool,
    pub health: HealthReport,
    /// `None` on a standalone broker.
    pub cluster: Option<ClusterStatus>,
    pub is_primary: bool,
    pub stalled_shards: usize,
    /// `None` if access control is off.
    pub accounts: Option<Arc<Accounts>>,
    /// `None` on a replica or a witness, and while a primary's shards do not all answer.
    pub serving: Option<Serving>,
}

/// The part of a snapshot that only a primary has.
pub struct Serving {
    pub overview: Overview,
    /// How long the shards took to count their queues.
    pub survey_time: Duration,
    pub failure: Option<String>,
    pub is_disk_full: bool,
    segment_bytes: u64,
    pub epoch: u64,
    pub retained_bytes: u64,
    /// All that the log has ever committed.
    pub committed_bytes: u64,
    pub tier: Option<TierReport>,
}

impl Serving {
    pub fn is_disk_nearly_full(&self, free_bytes: u64) -> bool {
        free_bytes < SEGMENTS_FREE_MIN * self.segment_bytes
    }
}

/// How a primary's tier is doing. The counts are since it began to serve.
pub struct TierReport {
    /// The part of the log that the tier reaches over, and the full segments that it lacks.
    pub log_bytes: u64,
    pub waiting_bytes: u64,
    pub lag_seconds: u64,
    pub uploaded_bytes: u64,
    pub read_bytes: u64,
    pub failed_reads: u64,
    pub failed_jobs: u64,
    pub backed_up_ms: i64,
    pub problems: Vec<Problem>,
}

impl TierReport {
    fn of(log: &Log) -> TierReport {
        let (extent, figures) = (log.tier.extent(), &log.tier.figures);
        TierReport {
            log_bytes: (extent.end - extent.start) as u64,
            waiting_bytes: (log.indexed.get() - extent.end.max(log.start.get())) as u64,
            lag_seconds: figures.lag_seconds.load(Relaxed),
            uploaded_bytes: figures.uploaded_bytes.load(Relaxed),
            read_bytes: figures.read_bytes.load(Relaxed),
            failed_reads: figures.failed_reads.load(Relaxed),
            failed_jobs: figures.failed_jobs.load(Relaxed),
            backed_up_ms: figures.backed_up_ms.load(Relaxed),
            problems: log.tier.problems(log.start.get()),
        }
    }
}

/// Takes snapshots for the HTTP handlers, and keeps the last one.
pub struct SnapshotSource {
    pub node: Arc<Node>,
    pub stalled_shards: watch::Receiver<Vec<usize>>,
    /// `None` on a standalone broker.
    pub readiness: Option<watch::Receiver<Verdict>>,
    started: Instant,
    last: Mutex<Option<Arc<Snapshot>>>,
    /// The text of the metrics, and when its snapshot was taken.
    metrics: Mutex<Option<(Instant, Bytes)>>,
    disk_space: Mutex<DiskSpace>,
}

/// The disk's free and total bytes as they were last measured, and the call that is measuring them again.
#[derive(Default)]
struct DiskSpace {
    last: (u64, u64),
    measuring: Option<JoinHandle<Result<(u64, u64)>>>,
}

impl SnapshotSource {
    pub fn new(node: Arc<Node>) -> SnapshotSource {
        let stalled_shards = stalls::watch(node.router.clone());
        let readiness = node.controller.clone().map(|controller| readiness::watch(node.clone(), controller));
        SnapshotSource {
            node,
            stalled_shards,
            readiness,
            started: Instant::now(),
            last: Mutex::default(),
            metrics: Mutex::default(),
            disk_space: Mutex::default(),
        }
    }

    pub async fn recent(&self) -> Result<Arc<Snapshot>> {
        let mut last = self.last.lock().await;
        let is_fresh = |snapshot: &&Arc<Snapshot>| {
            let survey_time = snapshot.serving.as_ref().map(|it| it.survey_time).unwrap_or_default();
            snapshot.taken.elapsed() < (survey_time * FRESH_PER_SURVEY).clamp(FRESH_FOR, FRESH_FOR_MAX)
        };
        if let Some(snapshot) = last.as_ref().filter(is_fresh) {
            return Ok(snapshot.clone());
        }
        Ok(last.insert(Arc::new(self.take().await?)).clone())
    }

    /// Each snapshot is rendered only once.
    pub async fn metrics(&self, render: fn(Arc<Snapshot>) -> Result<String>) -> Result<Bytes> {
        let mut rendered = self.metrics.lock().await;
        let snapshot = self.recent().await?;
        let taken = snapshot.taken;
        if let Some((_, body)) = rendered.as_ref().filter(|(at, _)| *at == taken) {
            return Ok(body.clone());
        }
        // This thread also runs the controller, whose timers are short.
        let body = Bytes::from(spawn_blocking(move || render(snapshot)).await??);
        *rendered = Some((taken, body.clone()));
        Ok(body)
    }

    /// Takes a new snapshot, and does not keep it.
    pub async fn take(&self) -> Result<Snapshot> {
        let destination = self.node.router.destination();
        let serving = match &destination {
            Destination::Shards(shared, _) => self.ask_shards(shared).await,
            _ => None,
        };
        let (disk_free_bytes, disk_total_bytes) = self.measure_disk().await?;
        Ok(Snapshot {
            local: self.node.routes.local().clone(),
            taken: Instant::now(),
            uptime: self.started.elapsed(),
            disk_free_bytes,
            disk_total_bytes,
            is_disk_stalled: self.node.watchdog.is_disk_stalled(),
            health: self.node.disk.health().report(),
            cluster: self.node.controller.as_ref().map(|controller| controller.status()),
            is_primary: matches!(destination, Destination::Shards(..)),
            accounts: self.node.security.accounts.as_ref().map(|directory| directory.load().clone()),
            stalled_shards: self.stalled_shards.borrow().len(),
            serving,
        })
    }

    /// The free and the total bytes, or the last ones if the disk does not answer. A call that hangs is not repeated.
    async fn measure_disk(&self) -> Result<(u64, u64)> {
        let DiskSpace { last, measuring } = &mut *self.disk_space.lock().await;
        let disk = self.node.disk.clone();
        let measure = move || Ok((disk.free_bytes()?, disk.total_bytes()?));
        let call = measuring.get_or_insert_with(|| spawn_blocking(measure));
        if let Ok(measured) = timeout(DISK_WAIT, call).await {
            *measuring = None;
            *last = measured??;
        }
        Ok(*last)
    }

    /// A stalled shard is not asked, since the requests would pile up in its mailbox.
    async fn ask_shards(&self, shared: &Shared) -> Option<Serving> {
        if !self.stalled_shards.borrow().is_empty() {
            return None;
        }
        let began = Instant::now();
        let survey = timeout(SHARDS_WAIT, shared.survey()).await.ok()?.ok()?;
        Some(Serving {
            survey_time: began.elapsed(),
            overview: spawn_blocking(|| survey.into_overview()).await.ok()?,
            is_disk_full: shared.log.refuses_sends(),
            segment_bytes: shared.log.geometry.segment_bytes as u64,
            failure: shared.progress.failure().map(ToString::to_string),
            epoch: shared.log.epoch(),
            retained_bytes: (shared.log.committed.get() - shared.log.start.get()) as u64,
            committed_bytes: shared.log.committed.get().0,
            tier: shared.log.tier.is_on().then(|| TierReport::of(&shared.log)),
        })
    }
}
