//! What the offloader's jobs share, and how they wait and try again.
//!
//! The jobs are futures that no executor runs. [`Offloader::step`](super::Offloader::step) polls them, so they read no
//! clock, and a simulation can run them.

use std::future::poll_fn;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::Poll;
use std::time::Duration;

use arc_swap::ArcSwapOption;
use rustc_hash::FxHashMap;

use super::backup_file::BackupName;
use crate::log::tier::manifest::Manifest;
use crate::log::tier::names::{self, SegmentNames};
use crate::log::tier::{Extent, Job, Store, StoreError, Writer};
use crate::log::{Log, LogError, Position, QueueKey, Segment};
use crate::model::{Problem, QueueOffset};
use crate::runtime::Now;

const PAUSE_MIN: Duration = Duration::from_millis(500);
const PAUSE_MAX: Duration = Duration::from_secs(8);

/// Why a job has to pause.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Log(#[from] LogError),
}

/// The state of the log at its last backup. Only what has expired by that is deleted. So a deposed primary deletes nothing
/// that its successor keeps, and no backup lacks anything.
pub struct BackedUp {
    pub name: BackupName,
    /// The min offset of every queue that has had a message, unless its topic has been deleted.
    pub min_offsets: FxHashMap<QueueKey, QueueOffset>,
    /// No pending message lies before this.
    pub first_pending: Position,
}

impl BackedUp {
    /// Whether all of a queue below `end` has expired. Its message before `end` must be older than the backup.
    pub fn has_expired(&self, key: QueueKey, end: QueueOffset) -> bool {
        self.min_offsets.get(&key).is_none_or(|&min_offset| end <= min_offset)
    }
}

/// One offloader's log, store and progress.
pub struct Context {
    pub log: Arc<Log>,
    pub store: Arc<dyn Store>,
    pub writer: Writer,
    pub broker: String,
    pub now: Mutex<Now>,
    /// The tier's extent as it is in the store. The log follows within a second.
    extent: Mutex<Extent>,
    pub backed_up: ArcSwapOption<BackedUp>,
    /// No other copy of this log may be using the tier.
    pub is_alone: AtomicBool,
}

impl Context {
    pub fn new(log: Arc<Log>, store: Arc<dyn Store>, writer: Writer, broker: String, now: Now) -> Context {
        let extent = Mutex::new(Extent::clone(&log.tier.extent()));
        let (backed_up, is_alone) = Default::default();
        Context { log, store, writer, broker, now: Mutex::new(now), extent, backed_up, is_alone }
    }

    pub fn now(&self) -> Now {
        *self.now.lock().expect("no holder panics")
    }

    pub fn extent(&self) -> MutexGuard<'_, Extent> {
        self.extent.lock().expect("no holder panics")
    }

    /// Changes the extent, and has that logged.
    pub fn change_extent(&self, change: impl FnOnce(&mut Extent)) {
        let mut extent = self.extent();
        change(&mut extent);
        self.log.tier.proposal.force_push(extent.changes().next_back().expect("the tier has begun"));
    }

    /// The extent that the log has committed, unless that is still one which this offloader has given up.
    pub fn logged_extent(&self) -> Option<Arc<Extent>> {
        let logged = self.log.tier.extent().clone();
        let last_change = logged.changes().next_back()?;
        let is_ours = last_change.writer == self.writer
            || self.extent().writer_before(logged.end) == Some(last_change.writer);
        is_ours.then_some(logged)
    }

    pub fn names(&self, segment: Segment, writer: Writer) -> SegmentNames {
        SegmentNames { log_id: self.log.geometry.log_id, segment, writer }
    }

    pub async fn read_manifest(&self, segment: Segment, writer: Writer) -> Result<Manifest, StoreError> {
        let name = self.names(segment, writer).manifest();
        let object = self.store.get(&name, None).await?;
        Manifest::decode(&self.log.geometry, segment, &object).ok_or(StoreError::Damaged(name))
    }

    /// Whether the store has no other writer's lease now.
    pub async fn has_only_lease(&self) -> Result<bool, StoreError> {
        let listed = self.store.list(&names::writers(self.log.geometry.log_id)).await?;
        Ok(listed.iter().filter_map(|it| Writer::parse(&it.name)).all(|writer| writer == self.writer))
    }

    /// Waits until `find` has something. It is asked at every step.
    pub async fn wait_for<T>(&self, mut find: impl FnMut() -> Option<T>) -> T {
        poll_fn(|_| find().map_or(Poll::Pending, Poll::Ready)).await
    }

    pub async fn wait_until(&self, mut holds: impl FnMut() -> bool) {
        self.wait_for(|| holds().then_some(())).await
    }

    pub async fn sleep(&self, time: Duration) {
        let until = self.now().instant + time;
        self.wait_until(|| self.now().instant >= until).await
    }

    /// Makes attempts until one succeeds. Meanwhile the last failure is the job's problem.
    pub async fn insist<T, E: Into<Failure>, F: Future<Output = Result<T, E>>>(
        &self,
        job: Job,
        mut attempt: impl FnMut() -> F,
    ) -> T {
        let mut pause = PAUSE_MIN;
        loop {
            match attempt().await {
                Ok(outcome) => {
                    self.log.tier.clear(job);
                    return outcome;
                }
                Err(failure) => self.report(job, failure.into()),
            }
            self.sleep(pause).await;
            pause = PAUSE_MAX.min(2 * pause);
        }
    }

    pub fn report(&self, job: Job, failure: Failure) {
        let (kind, what) = match job {
            Job::BackUp => ("tier_backup_failed", "cannot write a backup"),
            Job::RenewLease => ("tier_unreachable", "cannot use the tier's store"),
            Job::Sweep => ("tier_sweep_failed", "cannot delete what has expired in the tier"),
            _ => ("tier_upload_failed", "cannot upload, so the disk fills"),
        };
        let remedy = match failure {
            Failure::Store(StoreError::Failed(_)) => {
                "check the store, its free space, and the AWS_* variables. The broker keeps trying"
            }
            Failure::Store(_) => {
                "check that --tier-url is the one that this log has had, and put back an object that is lost"
            }
            Failure::Log(_) => {
                "see the broker's report of damaged files. The upload goes on once they are mended or repaired"
            }
        };
        self.log.tier.figures.failed_jobs.fetch_add(1, Relaxed);
        self.log.tier.report(job, Problem::new(kind, format!("{what}: {failure}"), remedy));
    }
}
