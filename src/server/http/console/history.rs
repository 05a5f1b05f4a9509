//! The rates, the lag and the latency of the last hour. They are kept in memory only.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use tokio::sync::watch;
use tokio::time::sleep;

use crate::metrics::Overview;
use crate::metrics::latency::WINDOW_MAX;
use crate::metrics::overview::ROWS_MAX;
use crate::model::Name;
use crate::server::http::snapshot::{Snapshot, SnapshotSource};

const SPAN: Duration = Duration::from_secs(3600);
const INTERVAL_MIN: Duration = Duration::from_secs(10);
const INTERVAL_MAX: Duration = Duration::from_secs(300);
/// A sample makes the shards walk over all their queues. With very many, samples are taken less often, so that this takes
/// no more than one part in so many of their time.
const INTERVAL_PER_SURVEY: u32 = 1000;
const MARKS_MAX: usize = 4;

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
pub struct History(watch::Receiver<Record>);

#[derive(Default)]
struct Record {
    samples: VecDeque<Sample>,
    /// Those of the last few samples, oldest first.
    marks: VecDeque<Arc<Marks>>,
}

/// How many messages of each topic the online groups had passed at one moment.
pub struct Marks {
    at: Instant,
    passed: FxHashMap<(Name, Name), u64>,
}

impl Marks {
    fn of(overview: &Overview, at: Instant) -> Marks {
        let online = overview.groups.iter().filter(|group| group.member_count > 0);
        let pairs = online.flat_map(|group| group.lags.iter().map(move |(topic, _)| (group, topic)));
        let marks = pairs.take(ROWS_MAX).filter_map(|(group, topic)| {
            Some(((group.name.clone(), topic.clone()), passed(overview, &group.name, topic)?))
        });
        Marks { at, passed: marks.collect() }
    }

    /// How many messages a second a group has passed since then. Unlike its deliveries, this counts those that its filter
    /// skips, and not those that it has yet to finish. `None` if the time is too short to tell, or the group was offline.
    pub fn advance(&self, overview: &Overview, now: Instant, group: &Name, topic: &Name) -> Option<f64> {
        let time = Some(now.saturating_duration_since(self.at)).filter(|&time| time >= INTERVAL_MIN)?;
        let before = self.passed.get(&(group.clone(), topic.clone()))?;
        Some(passed(overview, group, topic)?.saturating_sub(*before) as f64 / time.as_secs_f64())
    }
}

fn passed(overview: &Overview, group: &str, topic: &str) -> Option<u64> {
    Some(overview.topic(topic)?.messages.stored.saturating_sub(overview.group(group)?.lag_on(topic)?))
}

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
        let (publisher, samples) = watch::channel(Record::default());
        tokio::spawn(async move {
            let mut start = None;
            loop {
                let snapshot = source.take().await.ok();
                let sample = snapshot.as_ref().and_then(|snapshot| end_interval(&mut start, snapshot));
                let new_marks = snapshot
                    .as_ref()
                    .and_then(|it| Some(Marks::of(&it.serving.as_ref()?.overview, it.taken)));
                publisher.send_modify(|Record { samples, marks }| {
                    samples.retain(|it| it.at.elapsed() < SPAN);
                    samples.extend(sample);
                    marks.drain(..(marks.len() + 1).saturating_sub(MARKS_MAX));
                    marks.extend(new_marks.map(Arc::new));
                });
                let survey_time =
                    snapshot.and_then(|it| Some(it.serving.as_ref()?.survey_time)).unwrap_or_default();
                sleep((survey_time * INTERVAL_PER_SURVEY).clamp(INTERVAL_MIN, INTERVAL_MAX)).await;
            }
        });
        History(samples)
    }

    pub fn samples(&self) -> Vec<Sample> {
        self.0.borrow().samples.iter().cloned().collect()
    }

    /// The oldest come first. A group that has just come online is only in the newer ones.
    pub fn marks(&self) -> Vec<Arc<Marks>> {
        self.0.borrow().marks.iter().cloned().collect()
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
