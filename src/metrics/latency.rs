//! Histograms of how long each stage of a send and of a pull takes.
//!
//! The sends of one read share their times, and so do those of one frame, so a batch is timed once and counted for
//! all of its requests. Each shard records into histograms of its own, and hands on their counts once a second.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hdrhistogram::Histogram;

use crate::model::{LatencyReport, StageLatency};

/// Each kind of request with each of its stages, as `docs/guides/monitoring.md` explains them. A stage's number is its index
/// here. The last stage of a request is its total, which for a pull leaves out the time for which it was held.
pub const STAGES: [(&str, &str); 13] = [
    ("send", "decode"),
    ("send", "hop"),
    ("send", "seal"),
    ("send", "write"),
    ("send", "sync"),
    ("send", "replica"),
    ("send", "answer"),
    ("send", "total"),
    ("pull", "hop"),
    ("pull", "held"),
    ("pull", "disk"),
    ("pull", "answer"),
    ("pull", "total"),
];
const FIRST_OF_PULL: usize = 8;
const HELD: usize = 9;
pub const WINDOW_MAX: Duration = Duration::from_secs(60);
/// The upper bounds of the buckets that Prometheus gets, which count from the broker's start.
#[rustfmt::skip]
pub const BOUNDS_US: [u64; 19] = [
    10, 25, 50, 100, 250, 500, 1000, 2500, 5000, 10_000, 25_000, 50_000,
    100_000, 250_000, 500_000, 1_000_000, 2_500_000, 10_000_000, u64::MAX,
];

/// How long each stage has taken for one pull or one batch of sends, up to the moment when the response is ready. It
/// travels with the response to the connection's shard, whose [`Recorder`] adds the last stage.
#[derive(Clone, Copy, Debug)]
pub struct Trace {
    first_stage: u8,
    span_count: u8,
    /// `None` for a stage that the requests did not need.
    spans_us: [Option<u32>; 6],
    ready: Instant,
    requests: u32,
}

impl Trace {
    /// `read` is when the sends were read, and `ends` says when each stage up to "replica" ended. A stage whose end is
    /// `None` was skipped.
    pub fn of_sends(read: Instant, ends: [Option<Instant>; 6], requests: usize) -> Trace {
        let mut ready = read;
        let spans_us = ends.map(|end| {
            let end = end?.max(ready);
            Some(micros(end - std::mem::replace(&mut ready, end)))
        });
        Trace { first_stage: 0, span_count: 6, spans_us, ready, requests: requests as u32 }
    }

    pub fn of_pull(hop: Duration, held: Option<Duration>, disk: Option<Duration>, ready: Instant) -> Trace {
        let spans_us = [Some(hop), held, disk, None, None, None].map(|span| span.map(micros));
        Trace { first_stage: FIRST_OF_PULL as u8, span_count: 3, spans_us, ready, requests: 1 }
    }
}

/// How many requests took one time in one stage. Shards send these to the coordinator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Count {
    stage: u8,
    us: u32,
    requests: u32,
}

/// One shard's histograms of the current second, one for each stage. Each is allocated when it is first used.
#[derive(Debug, Default)]
pub struct Recorder([Option<Histogram<u64>>; STAGES.len()]);

impl Recorder {
    /// Call when the socket has taken the response.
    pub fn record(&mut self, trace: &Trace, now: Instant) {
        let (first, answer) =
            (usize::from(trace.first_stage), usize::from(trace.first_stage + trace.span_count));
        let mut total_us = micros(now.saturating_duration_since(trace.ready));
        self.add(answer, total_us, trace.requests);
        for (stage, us) in (first..).zip(trace.spans_us).filter_map(|(stage, us)| Some((stage, us?))) {
            self.add(stage, us, trace.requests);
            total_us = total_us.saturating_add(if stage == HELD { 0 } else { us });
        }
        self.add(answer + 1, total_us, trace.requests);
    }

    /// Takes all that was recorded.
    pub fn drain(&mut self) -> Vec<Count> {
        let mut counts = Vec::new();
        for (stage, histogram) in (0..).zip(&mut self.0) {
            let Some(histogram) = histogram.as_mut().filter(|it| !it.is_empty()) else { continue };
            for value in histogram.iter_recorded() {
                let us = value.value_iterated_to() as u32;
                counts.push(Count { stage, us, requests: value.count_at_value() as u32 });
            }
            histogram.reset();
        }
        counts
    }

    fn add(&mut self, stage: usize, us: u32, requests: u32) {
        self.0[stage].get_or_insert_with(histogram).saturating_record_n(us.into(), requests.into());
    }
}

/// What all shards have recorded: the last minute in full, and buckets since the broker's start. The coordinator owns
/// it, and the HTTP server and `kerolox latency` read clones, which are cheap.
#[derive(Clone, Debug, Default)]
pub struct Latencies {
    /// The sorted counts of each recent second that had requests.
    seconds: VecDeque<(Instant, Arc<[Count]>)>,
    pub buckets: [[u64; BOUNDS_US.len()]; STAGES.len()],
    pub sums_us: [u64; STAGES.len()],
}

impl Latencies {
    /// Takes the counts that have come in during the last second.
    pub fn handle_second(&mut self, mut counts: Vec<Count>, now: Instant) {
        self.seconds.retain(|(at, _)| now - *at < WINDOW_MAX);
        counts.sort_unstable();
        counts.dedup_by(|next, kept| {
            let is_same = (next.stage, next.us) == (kept.stage, kept.us);
            if is_same {
                kept.requests += next.requests;
            }
            is_same
        });
        for &Count { stage, us, requests } in &counts {
            let (stage, us, requests) = (usize::from(stage), u64::from(us), u64::from(requests));
            self.buckets[stage][BOUNDS_US.partition_point(|&bound| bound < us)] += requests;
            self.sums_us[stage] += us * requests;
        }
        if !counts.is_empty() {
            self.seconds.push_back((now, counts.into()));
        }
    }

    /// One histogram of the last `window` for each of [`STAGES`].
    pub fn histograms(&self, window: Duration, now: Instant) -> Vec<Histogram<u64>> {
        let mut histograms = vec![histogram(); STAGES.len()];
        for (_, counts) in self.seconds.iter().filter(|(at, _)| now.saturating_duration_since(*at) < window) {
            for &Count { stage, us, requests } in counts.iter() {
                histograms[usize::from(stage)].saturating_record_n(us.into(), requests.into());
            }
        }
        histograms
    }

    /// The total times of the sends in the last `window`, and those of the pulls.
    pub fn totals(&self, window: Duration, now: Instant) -> [Histogram<u64>; 2] {
        let mut histograms = self.histograms(window, now);
        [FIRST_OF_PULL - 1, STAGES.len() - 1]
            .map(|stage| std::mem::replace(&mut histograms[stage], histogram()))
    }

    /// A quantile of one stage in each second that had requests, in microseconds, by how many seconds ago that was.
    pub fn history(&self, stage: usize, quantile: f64, now: Instant) -> Vec<(f64, u32)> {
        let mut points = Vec::new();
        for (at, counts) in &self.seconds {
            let of_stage = || counts.iter().filter(|count| usize::from(count.stage) == stage);
            let mut left = quantile * of_stage().map(|count| f64::from(count.requests)).sum::<f64>();
            for count in of_stage() {
                left -= f64::from(count.requests);
                if left <= 0.0 {
                    points.push((now.saturating_duration_since(*at).as_secs_f64(), count.us));
                    break;
                }
            }
        }
        points
    }

    pub fn report(&self, window: Duration, now: Instant) -> LatencyReport {
        let stages = STAGES.iter().zip(self.histograms(window, now)).filter(|(_, it)| !it.is_empty());
        let stages = stages.map(|(&(request, stage), histogram)| StageLatency {
            request: request.to_owned(),
            stage: stage.to_owned(),
            count: histogram.len(),
            p50_us: histogram.value_at_quantile(0.5),
            p90_us: histogram.value_at_quantile(0.9),
            p99_us: histogram.value_at_quantile(0.99),
            p999_us: histogram.value_at_quantile(0.999),
            max_us: histogram.max(),
        });
        LatencyReport { window_seconds: window.as_secs(), stages: stages.collect() }
    }
}

/// From a microsecond to two minutes, within 1%.
fn histogram() -> Histogram<u64> {
    Histogram::new_with_bounds(1, 120_000_000, 2).expect("the bounds are valid")
}

fn micros(span: Duration) -> u32 {
    span.as_micros().try_into().unwrap_or(u32::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stages_add_up_to_the_total_and_leave_the_window_but_not_the_buckets() {
        let start = Instant::now();
        let at = |us| start + Duration::from_micros(us);
        let (mut recorder, mut latencies) = (Recorder::default(), Latencies::default());
        let ends = [Some(at(3)), Some(at(2)), Some(at(10)), Some(at(40)), Some(at(140)), None];
        recorder.record(&Trace::of_sends(start, ends, 7), at(150));
        recorder.record(&Trace::of_pull(at(5) - start, Some(Duration::from_secs(9)), None, at(0)), at(20));
        latencies.handle_second([recorder.drain(), recorder.drain()].concat(), start);

        let stages = latencies.report(WINDOW_MAX, start).stages;
        let short = stages.iter().filter(|it| it.stage != "held").map(|it| (&*it.stage, it.count, it.max_us));
        let sends = [
            ("decode", 3),
            ("hop", 0),
            ("seal", 7),
            ("write", 30),
            ("sync", 100),
            ("answer", 10),
            ("total", 150),
        ];
        let pulls = [("hop", 1, 5), ("answer", 1, 20), ("total", 1, 25)];
        assert_eq!(
            short.collect::<Vec<_>>(),
            [&sends.map(|(stage, us)| (stage, 7, us))[..], &pulls].concat()
        );
        assert_eq!(latencies.history(7, 0.99, at(2_000_000)), [(2.0, 150)]);
        assert_eq!(latencies.report(WINDOW_MAX, start + WINDOW_MAX).stages, []);
        assert_eq!((latencies.buckets[7][4], latencies.sums_us[7]), (7, 1050));
    }
}
