//! The rates, the lag and the latency of the last hour. They are kept in memory only.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::watch;
use tokio::time::sleep;

use crate::metrics::latency::WINDOW_MAX;
use crate::server::http::snapshot::{Snapshot, SnapshotSource};

const SPAN: Duration = Duration::from_secs(3600);
const INTERVAL_MIN: Duration = Duration::from_secs(10);
const INTERVAL_MAX: Duration = Duration::from_secs(300);
/// A sample makes the shards walk over all their queues. With very many, samples are taken less often, so that this takes
/// no more than one part in so many of their time.
const INTERVAL_PER_SURVEY: u32 = 1000;

/// The figures of one interval.
#[derive(Clone)]
pub struct Sample {
    pub at: Instant,
    pub stored_per_second: f64,
    pub pulled_per_second: f64,
    pub lag: u64,
    /// Of sends and of pulls, if there were any.
    pub p99_us: [Option<u64>; 2],
}

/// Takes a sample now and then for as long as the process runs. A node that is not a primary has none of that time.
pub struct History(watch::Receiver<VecDeque<Sample>>);

/// The counts at the beginning of an interval.
struct Start {
    at: Instant,
    /// The counts begin again in each epoch.
    epoch: u64,
    stored: u64,
    pulled: u64,
}

impl History {
    pub fn start(source: Arc<SnapshotSource>) -> History {
        let (publisher, samples) = watch::channel(VecDeque::<Sample>::new());
        tokio::spawn(async move {
            let mut start = None;
            loop {
                let snapshot = source.recent().await.ok();
                let sample = snapshot.as_deref().and_then(|snapshot| end_interval(&mut start, snapshot));
                publisher.send_modify(|samples| {
                    samples.retain(|it| it.at.elapsed() < SPAN);
                    samples.extend(sample);
                });
                let survey_time =
                    snapshot.and_then(|it| Some(it.serving.as_ref()?.survey_time)).unwrap_or_default();
                sleep((survey_time * INTERVAL_PER_SURVEY).clamp(INTERVAL_MIN, INTERVAL_MAX)).await;
            }
        });
        History(samples)
    }

    pub fn samples(&self) -> Vec<Sample> {
        self.0.borrow().iter().cloned().collect()
    }
}

/// Begins the next interval, and returns the sample of the one that ends.
fn end_interval(start: &mut Option<Start>, snapshot: &Snapshot) -> Option<Sample> {
    let (serving, at) = (snapshot.serving.as_ref()?, snapshot.taken);
    let overview = &serving.overview;
    let (epoch, stored, pulled) = (serving.epoch, overview.stored.count, overview.pulled.count);
    let start =
        start.replace(Start { at, epoch, stored, pulled }).filter(|it| it.epoch == epoch && it.at < at)?;
    let length = at - start.at;
    let totals = overview.latencies.totals(length.min(WINDOW_MAX), at);
    Some(Sample {
        at,
        stored_per_second: stored.saturating_sub(start.stored) as f64 / length.as_secs_f64(),
        pulled_per_second: pulled.saturating_sub(start.pulled) as f64 / length.as_secs_f64(),
        lag: overview.lag(),
        p99_us: totals.map(|it| (!it.is_empty()).then(|| it.value_at_quantile(0.99))),
    })
}
