//! Runs the tier's jobs, and watches how they are doing.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{self, Waker};
use std::time::{Duration, Instant};

use futures_util::future::{BoxFuture, join, join3};

use super::context::Context;
use super::lease::Lineage;
use super::sweep::Sweeper;
use super::upload::Uploader;
use super::{backup, lease};
use crate::log::tier::{Job, Writer};
use crate::log::{Epoch, Log, Position};
use crate::model::Problem;
use crate::runtime::{Doorbell, Now};

const TICK: Duration = Duration::from_millis(200);
/// An upload that is this late is reported, and a failed read for this long.
const LAG_MAX: Duration = Duration::from_secs(120);
const READ_FAILURE_SHOWN: Duration = Duration::from_secs(60);

/// Writes a primary's tier. It alone moves the tier's `droppable`. It reads the disk with blocking calls, so a background
/// thread calls [`Offloader::step`] whenever its bell rings or its rest is over.
pub struct Offloader {
    pub bell: Arc<Doorbell>,
    cx: Arc<Context>,
    jobs: BoxFuture<'static, ()>,
    /// The end of the full segments at some moment, and that moment. It is taken anew when the uploads have got there.
    lag: (Position, Instant),
    /// The count of failed reads, and when it last rose.
    failed_reads: (u64, Instant),
}

impl Offloader {
    /// `None` if the log has no store. `epochs` are the log's, and the last is this primary's.
    pub fn new(
        log: &Arc<Log>,
        epochs: &[Epoch],
        broker: &str,
        bell: Arc<Doorbell>,
        now: Now,
    ) -> Option<Offloader> {
        let (store, writer) = (log.tier.settings()?.store.clone(), Writer::of(epochs.last()?));
        let lineage = Lineage::new(epochs, log.tier.extent().clone());
        let cx = Arc::new(Context::new(log.clone(), store, writer, broker.to_owned(), now));
        let jobs = Box::pin(run(cx.clone(), log.durable.get(), lineage));
        Some(Offloader { bell, cx, jobs, lag: (Position(0), now.instant), failed_reads: (0, now.instant) })
    }

    /// Does all that waits for neither the store nor the log, and returns how long the caller may wait before the next step.
    pub fn step(&mut self, now: Now) -> Duration {
        *self.cx.now.lock().expect("no holder panics") = now;
        let waker = Waker::from(self.bell.clone());
        let is_over = self.jobs.as_mut().poll(&mut task::Context::from_waker(&waker)).is_ready();
        assert!(!is_over, "the jobs go on for as long as the log is open");
        self.watch_lag(now.instant);
        self.watch_reads(now.instant);
        TICK
    }

    fn watch_lag(&mut self, now: Instant) {
        let tier = &self.cx.log.tier;
        if tier.extent().end >= self.lag.0 {
            self.lag = (self.cx.log.indexed.get(), now);
        }
        let lag = now - self.lag.1;
        tier.figures.lag_seconds.store(lag.as_secs(), Relaxed);
        if lag < LAG_MAX {
            return tier.clear(Job::KeepPace);
        }
        let found =
            format!("a full segment has waited {} s for its upload, so the disk fills", lag.as_secs());
        tier.report(
            Job::KeepPace,
            Problem::new("tier_behind", found, "check the store's speed, and the link to it"),
        );
    }

    fn watch_reads(&mut self, now: Instant) {
        let tier = &self.cx.log.tier;
        let count = tier.figures.failed_reads.load(Relaxed);
        if count != self.failed_reads.0 {
            self.failed_reads = (count, now);
        } else if now - self.failed_reads.1 >= READ_FAILURE_SHOWN {
            tier.clear(Job::Read);
        }
    }
}

/// Nothing is written until all that recovery found, up to `opened_end`, is committed.
async fn run(cx: Arc<Context>, opened_end: Position, lineage: Lineage) {
    let cx = &*cx;
    cx.wait_until(|| cx.log.committed.get() >= opened_end).await;
    let work = async {
        let uploader = cx.insist(Job::Upload, || Uploader::begin(cx)).await;
        join(join3(uploader.run(), backup::run(cx), Sweeper::new(cx).run()), release_segments(cx)).await;
    };
    join(lease::run(cx, lineage), work).await;
}

/// Lets retention have the local segments that the log says are in the tier.
async fn release_segments(cx: &Context) {
    let droppable = &cx.log.tier.droppable;
    loop {
        droppable.raise(
            cx.wait_for(|| cx.logged_extent().map(|it| it.end).filter(|&end| end > droppable.get())).await,
        );
        cx.log.archiver_bell.ring();
    }
}
