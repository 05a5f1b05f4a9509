//! The results of a run. Scripts and saved results depend on the field names of [`Run`] and of the types in it.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::histogram::{self, Histogram, Packed};
use super::{Check, Mode, Properties};

/// The result of one run: a line of `kerolox bench --json`, which `kerolox bench report` reads back.
#[derive(Serialize, Deserialize)]
pub struct Run {
    #[serde(flatten)]
    pub params: Params,
    /// When the warm-up ended, in Unix time.
    pub started_ms: i64,
    pub seconds: f64,
    /// The messages acknowledged within `seconds` or, in a drain, pulled.
    pub messages: u64,
    pub messages_per_second: f64,
    /// From end to end, the messages that a consumer group got, as the mean over the groups.
    pub delivered_per_second: Option<f64>,
    /// Requests that were refused after the warm-up.
    pub errors: u64,
    pub first_error: Option<String>,
    /// Messages that an open loop planned but never sent. Each counts in the latencies with its wait until the end.
    pub unsent: u64,
    /// The longest time in which requests were waiting and none succeeded.
    pub longest_stall_ms: f64,
    /// Each time that the load had to connect to a primary anew, the warm-up included.
    #[serde(default)]
    pub failovers: Vec<Failover>,
    /// From a send's planned time, or from a drain's pull, until its answer.
    pub latency_us: Percentiles,
    /// From a send's planned time until a consumer has the message.
    pub end_to_end_us: Option<Percentiles>,
    /// In an open loop, from a send's planned time until it goes to the socket. Both latencies include it.
    pub send_delay_us: Option<Percentiles>,
    /// The CPU that the load itself took.
    pub generator_cores: Option<f64>,
    pub check: CheckResult,
    /// Sums up all repeats. Only the last of several repeats has it.
    pub spread: Option<Spreads>,
    pub latency: Detail,
    pub end_to_end: Option<Detail>,
}

/// What a run was asked to do. Runs with equal parameters are repeats of each other.
#[derive(PartialEq, Serialize, Deserialize)]
pub struct Params {
    pub label: Option<String>,
    pub workload: Option<String>,
    pub mode: Mode,
    /// The load went by gRPC, and not by remoting.
    #[serde(default)]
    pub grpc: bool,
    pub topic: String,
    #[serde(default = "one_topic")]
    pub topics: u32,
    /// The number of queues of all topics on all brokers together.
    pub queues: usize,
    /// The mean size of the bodies that were sent or, in a drain, pulled.
    pub body_bytes: usize,
    /// The least and the most, if the sizes vary.
    pub body_bytes_range: Option<[usize; 2]>,
    /// A drain by itself does not know them.
    #[serde(default = "uniform_properties")]
    pub properties: Option<Properties>,
    /// The least and the most, if the messages are timers.
    pub delay_ms: Option<[u64; 2]>,
    pub batch: u32,
    pub in_flight: usize,
    pub connections: usize,
    pub pull_size: Option<u32>,
    pub groups: Option<u32>,
    pub rate: Option<u64>,
}

impl Params {
    /// The size of the bodies, or the range of their sizes, in bytes.
    pub fn body_sizes(&self) -> String {
        match self.body_bytes_range {
            Some([least, most]) => format!("{least} to {most}"),
            None => self.body_bytes.to_string(),
        }
    }
}

/// Results that were saved without `topics` had one.
fn one_topic() -> u32 {
    1
}

/// Results that were saved without `properties` had uniform ones.
fn uniform_properties() -> Option<Properties> {
    Some(Properties::Uniform)
}

/// What one failover cost. What was lost or repeated is known only for a whole run, from its [`CheckResult`].
#[derive(Serialize, Deserialize)]
pub struct Failover {
    /// The name of the broker group.
    pub broker: String,
    /// The addresses of the primary before and after. They are the same if the broker was only restarted.
    pub from: String,
    pub to: String,
    /// When the gap began, counted from the end of the warm-up.
    pub at_seconds: f64,
    /// The longest time around the failover in which the broker group acknowledged no send. A drain and a lease run
    /// measure it on their reads.
    pub gap_ms: f64,
    /// The messages that the old primary may or may not have stored.
    pub unknown: u64,
    /// How often a message was refused as not stored.
    pub refused: u64,
}

/// The usual percentiles of a latency, in microseconds.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Percentiles {
    pub p50: u64,
    pub p90: u64,
    pub p99: u64,
    pub p999: u64,
    pub p9999: u64,
    pub max: u64,
}

impl Percentiles {
    pub fn of(histogram: &Histogram) -> Percentiles {
        let [p50, p90, p99, p999, p9999, max] =
            [0.5, 0.9, 0.99, 0.999, 0.9999, 1.0].map(|quantile| histogram.value_at_quantile(quantile) / 1000);
        Percentiles { p50, p90, p99, p999, p9999, max }
    }
}

/// Says whether the messages that the broker acknowledged can also be read.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct CheckResult {
    pub method: Check,
    /// The messages acknowledged, the warm-up included, once for each group. For a drain by itself, the messages that the queues held.
    pub expected: u64,
    pub missing: u64,
    pub duplicates: u64,
    /// The messages that arrived with another body than was sent.
    pub damaged: u64,
}

impl CheckResult {
    pub fn unchecked(expected: u64) -> CheckResult {
        CheckResult { method: Check::None, expected, missing: 0, duplicates: 0, damaged: 0 }
    }

    pub fn by_offsets(expected: u64, found: u64) -> CheckResult {
        let missing = expected.saturating_sub(found);
        CheckResult { method: Check::Offsets, expected, missing, duplicates: 0, damaged: 0 }
    }
}

/// How the main figures vary among the repeats of a run.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Spreads {
    pub repeats: usize,
    pub messages_per_second: Spread,
    pub p99_us: Spread,
    pub end_to_end_p99_us: Option<Spread>,
}

/// The median and the range of one figure.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Spread {
    pub median: f64,
    pub min: f64,
    pub max: f64,
}

impl Spread {
    pub fn of(values: impl IntoIterator<Item = f64>) -> Option<Spread> {
        let mut values: Vec<_> = values.into_iter().collect();
        values.sort_by(f64::total_cmp);
        let (min, max) = (*values.first()?, *values.last()?);
        Some(Spread { median: values[(values.len() - 1) / 2].midpoint(values[values.len() / 2]), min, max })
    }
}

/// One kind of latency in full, so that a report can be drawn later.
#[derive(Serialize, Deserialize)]
pub struct Detail {
    /// See [`histogram::encode`].
    pub histogram: String,
    pub timeline: Vec<Point>,
}

/// Sums up the requests that completed in one [`Interval`].
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Point {
    /// The interval's end.
    pub seconds: f64,
    pub messages_per_second: f64,
    pub max_us: Option<u64>,
}

/// A short part of a run, with the latencies of the requests that completed in it.
pub struct Interval {
    /// Counts from the end of the warm-up.
    pub start: Duration,
    pub length: Duration,
    pub messages: u64,
    pub latencies: Packed,
}

/// Adds up intervals into the percentiles and the timeline of a whole run.
pub fn summarize(intervals: &[Interval]) -> (Percentiles, Detail) {
    let mut total = histogram::new();
    let mut timeline = Vec::new();
    for interval in intervals {
        let latencies = interval.latencies.unpack();
        timeline.push(Point {
            seconds: (interval.start + interval.length).as_micros() as f64 / 1e6,
            messages_per_second: (interval.messages as f64 / interval.length.as_secs_f64()).round(),
            max_us: (!latencies.is_empty()).then(|| latencies.max() / 1000),
        });
        total += latencies;
    }
    (Percentiles::of(&total), Detail { histogram: histogram::encode(&total), timeline })
}

/// A run with the histogram of each of its intervals. Only the `.hlog` files keep those histograms.
pub struct Measurement {
    pub run: Run,
    pub latency: Vec<Interval>,
    pub end_to_end: Option<Vec<Interval>>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_spread_has_the_median_of_an_odd_or_an_even_number() {
        assert_eq!(Spread::of([9.0, 1.0, 2.0]), Some(Spread { median: 2.0, min: 1.0, max: 9.0 }));
        assert_eq!(Spread::of([9.0, 1.0, 2.0, 4.0]).unwrap().median, 3.0);
        assert_eq!(Spread::of([]), None);
    }
}
