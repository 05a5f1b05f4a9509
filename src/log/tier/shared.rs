//! What the log's threads share of the tier: its settings, its extent, and how it is doing.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI64, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use arc_swap::{ArcSwap, Guard};
use crossbeam_queue::ArrayQueue;

use super::extent::{Extent, ExtentChange};
use super::store::Store;
use crate::log::{Position, RetentionLimits, SharedPosition};
use crate::model::Problem;

/// The operator's options for the tier.
#[derive(Clone, Debug)]
pub struct TierSettings {
    pub store: Arc<dyn Store>,
    /// How much of what has been uploaded stays on the disk too.
    pub local: RetentionLimits,
    /// A segment is ended and uploaded this long after its first change, however little it holds.
    pub interval: Duration,
}

/// The parts of the tier's work. Each can fail by itself, and has at most one problem at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Job {
    Upload,
    Read,
    KeepPace,
    BackUp,
    RenewLease,
    Sweep,
    Share,
}

/// The tier of one open log. On a replica it has no settings and no extent, since only a primary uses the tier.
pub struct Tier {
    settings: OnceLock<TierSettings>,
    /// As the committed records have it.
    extent: ArcSwap<Extent>,
    /// What the offloader wants logged next. A later change takes the place of an earlier one.
    pub proposal: ArrayQueue<ExtentChange>,
    /// The local segments below may go. It rises only once the offloader has found the log's objects in the store.
    pub droppable: SharedPosition,
    pub figures: TierFigures,
    problems: Mutex<BTreeMap<Job, Problem>>,
}

/// The tier's metrics. The counts are since the log was opened.
#[derive(Debug, Default)]
pub struct TierFigures {
    pub uploaded_bytes: AtomicU64,
    pub read_bytes: AtomicU64,
    pub failed_reads: AtomicU64,
    /// The failures of all other jobs.
    pub failed_jobs: AtomicU64,
    /// For about how long the oldest full segment has waited for its upload.
    pub lag_seconds: AtomicU64,
    /// When the last backup was written, and when the tier's oldest message was stored. Each is 0 until it is known.
    pub backed_up_ms: AtomicI64,
    pub oldest_ms: AtomicI64,
}

impl Default for Tier {
    fn default() -> Tier {
        let (settings, extent, droppable, figures, problems) = Default::default();
        Tier { settings, extent, proposal: ArrayQueue::new(1), droppable, figures, problems }
    }
}

impl Tier {
    /// Call at most once, before any other thread has the log.
    pub fn configure(&self, settings: TierSettings) {
        self.settings.set(settings).expect("a log has one tier");
    }

    pub fn settings(&self) -> Option<&TierSettings> {
        self.settings.get()
    }

    /// Whether a segment must be in the tier before it leaves the disk. A log that has a tier keeps to that even when it
    /// is started without the settings.
    pub fn is_on(&self) -> bool {
        self.settings().is_some() || self.extent().exists()
    }

    pub fn extent(&self) -> Guard<Arc<Extent>> {
        self.extent.load()
    }

    pub fn set_extent(&self, extent: &Arc<Extent>) {
        if !Arc::ptr_eq(&self.extent(), extent) {
            self.extent.store(extent.clone());
        }
    }

    /// Notes a job's problem, and logs it if the job had none.
    pub fn report(&self, job: Job, problem: Problem) {
        if self.lock().insert(job, problem.clone()).is_none() {
            tracing::error!(kind = problem.kind, remedy = problem.remedy, "{}", problem.found);
        }
    }

    pub fn clear(&self, job: Job) {
        if let Some(problem) = self.lock().remove(&job) {
            tracing::info!(kind = problem.kind, "the tier's problem has ended");
        }
    }

    pub fn report_failed_read(&self, cause: &str) {
        self.figures.failed_reads.fetch_add(1, Relaxed);
        let remedy = "check the store and its objects. Consumers of old messages get errors and try again, and skip nothing";
        self.report(Job::Read, Problem::new("tier_read_failed", cause, remedy));
    }

    /// The gravest come first.
    pub fn problems(&self, local_start: Position) -> Vec<Problem> {
        if self.settings().is_none() && self.extent().reaches_below(local_start) {
            let found = "the log has old messages in a tier, but this node has no --tier-url, so it cannot read them or free its disk";
            return vec![Problem::new(
                "tier_not_set",
                found,
                "start it with the --tier-url that the log had",
            )];
        }
        self.lock().values().cloned().collect()
    }

    fn lock(&self) -> MutexGuard<'_, BTreeMap<Job, Problem>> {
        self.problems.lock().expect("no holder panics")
    }
}
