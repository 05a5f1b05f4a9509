//! Counts and times the requests of a load as they complete.

use std::ops::Range;
use std::time::Duration;

use super::schedule::Schedule;
use crate::bench::histogram::{self, Histogram, Packed};
use crate::bench::outcome::{Failover, Interval};

const INTERVAL_MIN: Duration = Duration::from_millis(100);
/// A window is cut into no more than this many intervals.
const INTERVALS_MAX: u32 = 1000;
/// Intervals double in length after every so many, so that even a year with no set end takes under 40,000.
const DOUBLE_AFTER: usize = 2000;

/// The length of the progress bar. A load takes it from 0 to here.
pub const PROGRESS_STEPS: u64 = 1000;

/// What a finished load measured.
pub struct LoadResult {
    pub started_ms: i64,
    pub elapsed: Duration,
    /// The CPU that the load took, if `/proc` says.
    pub cores: Option<f64>,
    /// Describes the sends or, if there were none, the pulls.
    pub stats: Stats,
    /// The latency from producer to consumer, if there were both.
    pub deliveries: Option<Meter>,
    pub failovers: Vec<Failover>,
}

/// All that the producer has measured of its sends, or the consumer of its pulls.
pub struct Stats {
    pub meter: Meter,
    pub stall: StallTimer,
    pub errors: u64,
    pub first_error: Option<String>,
    pub unsent: u64,
    pub send_delay: Option<Histogram>,
    /// Counts bodies only.
    pub pulled_bytes: u64,
}

impl Stats {
    pub fn new(window: Range<Duration>) -> Stats {
        Stats {
            stall: StallTimer { since: None, not_before: window.start, longest: Duration::ZERO },
            meter: Meter::new(window),
            errors: 0,
            first_error: None,
            unsent: 0,
            send_delay: None,
            pulled_bytes: 0,
        }
    }

    /// Adds the sends that an open loop never made. Each has `batch` messages.
    pub fn count_unsent(&mut self, schedule: &Schedule, batch: u64, now: Duration) {
        for (sends, planned) in schedule.abandoned() {
            if self.meter.has_begun(planned) {
                self.unsent += sends * batch;
                self.meter.record(now, planned, sends * batch);
            }
        }
    }

    /// Takes back refusals that have turned out to be part of a failover.
    pub fn excuse_errors(&mut self, count: u64) {
        self.errors -= count;
        self.first_error.take_if(|_| self.errors == 0);
    }

    /// `describe` is called for the first refusal only.
    pub fn count_refusal(&mut self, now: Duration, describe: impl FnOnce() -> String) {
        if self.meter.has_begun(now) {
            self.errors += 1;
            self.first_error.get_or_insert_with(describe);
        }
    }
}

/// Finds the longest time in which requests were waiting and none succeeded.
pub struct StallTimer {
    /// When the present wait began.
    since: Option<Duration>,
    /// The end of the warm-up, or the last success.
    not_before: Duration,
    pub longest: Duration,
}

impl StallTimer {
    /// Notes that a request waits from `since` on.
    pub fn start(&mut self, since: Duration) {
        self.since.get_or_insert(since);
    }

    /// Notes a success. The caller starts the timer again if other requests are still waiting.
    pub fn stop(&mut self, now: Duration) {
        if let Some(since) = self.since.take() {
            self.longest = self.longest.max(now.saturating_sub(since.max(self.not_before)));
        }
        self.not_before = self.not_before.max(now);
    }
}

/// Measures throughput and latency within a window of time, interval by interval.
///
/// Throughput counts what *completes* in the window. Latency covers what was *planned* in it, however late it completes.
pub struct Meter {
    window: Range<Duration>,
    /// The messages that completed within the window.
    pub messages: u64,
    closed: Vec<Interval>,
    /// The interval that is being measured.
    open: Range<Duration>,
    open_messages: u64,
    open_latencies: Histogram,
}

impl Meter {
    fn new(window: Range<Duration>) -> Meter {
        let known = if window.end == Duration::MAX { Duration::ZERO } else { window.end - window.start };
        let length =
            INTERVAL_MIN * (known / INTERVALS_MAX).div_duration_f64(INTERVAL_MIN).ceil().max(1.0) as u32;
        Meter {
            open: window.start..window.start + length,
            window,
            messages: 0,
            closed: Vec::new(),
            open_messages: 0,
            open_latencies: histogram::new(),
        }
    }

    pub fn has_begun(&self, at: Duration) -> bool {
        at >= self.window.start
    }

    pub fn count(&mut self, now: Duration, messages: u64) {
        if self.has_begun(now) {
            self.advance(now);
            self.open_messages += messages;
            if now < self.window.end {
                self.messages += messages;
            }
        }
    }

    pub fn record(&mut self, now: Duration, planned: Duration, samples: u64) {
        if self.has_begun(planned) {
            self.advance(now);
            histogram::record(&mut self.open_latencies, now.saturating_sub(planned), samples);
        }
    }

    /// Returns the window, which ends `now` if it has no end of its own.
    pub fn measured(&self, now: Duration) -> Range<Duration> {
        self.window.start..if self.window.end == Duration::MAX { now } else { self.window.end }
    }

    pub fn finish(mut self, now: Duration) -> Vec<Interval> {
        let end = now.max(self.measured(now).end);
        self.advance(end);
        if self.open_messages > 0 || !self.open_latencies.is_empty() {
            self.open.end = end.max(self.open.start + Duration::from_millis(1));
            self.close();
        }
        self.closed
    }

    fn advance(&mut self, now: Duration) {
        while now >= self.open.end {
            self.close();
        }
    }

    fn close(&mut self) {
        let length = self.open.end - self.open.start;
        self.closed.push(Interval {
            start: self.open.start - self.window.start,
            length,
            messages: std::mem::take(&mut self.open_messages),
            latencies: Packed::new(&self.open_latencies),
        });
        if !self.open_latencies.is_empty() {
            self.open_latencies.reset();
        }
        let factor = if self.closed.len().is_multiple_of(DOUBLE_AFTER) { 2 } else { 1 };
        self.open = self.open.end..self.open.end + length * factor;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);

    #[test]
    fn an_answer_after_the_end_is_timed_but_not_counted() {
        let mut meter = Meter::new(MS * 100..MS * 400);
        for (planned, now) in [(10, 20), (90, 110), (120, 130), (150, 450)] {
            meter.count(MS * now, 1);
            meter.record(MS * now, MS * planned, 1);
        }
        assert_eq!(meter.messages, 2);
        let row =
            |it: &Interval| (it.length.as_millis(), it.messages, it.latencies.unpack().max() / 1_000_000);
        let rows: Vec<_> = meter.finish(MS * 450).iter().map(row).collect();
        assert_eq!(rows, [(100, 2, 10), (100, 0, 0), (100, 0, 0), (50, 1, 300)]);
    }

    #[test]
    fn neither_idle_time_nor_the_warm_up_is_a_stall() {
        let mut stall = Stats::new(MS * 100..MS * 9000).stall;
        for (planned, answered) in [(0, 110), (5000, 5030), (5001, 5050)] {
            stall.start(MS * planned);
            stall.stop(MS * answered);
        }
        assert_eq!(stall.longest, MS * 30);
    }
}
