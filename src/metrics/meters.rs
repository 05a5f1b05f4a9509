//! How much was stored and pulled lately, for tools. The counts are not logged, so they begin at each start.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::log::TopicId;
use crate::model::Name;

/// The memory that measuring one flow costs.
pub const METER_BYTES: usize = 512;
const BUCKETS: u64 = 12;
const DAY_MS: i64 = 86_400_000;

/// The message rates of the whole broker and of each [`Flow`]. The coordinator owns it, and adds the shards' counts
/// once a second. Flows beyond `flows_max` count only towards the totals.
#[derive(Debug)]
pub struct Meters {
    started: Instant,
    /// The current day in UTC, counted from 1970.
    day: i64,
    /// By [`Measure`].
    totals: [Total; Measure::COUNT],
    flows: BTreeMap<Flow, Meter>,
    flows_max: usize,
}

/// What one meter measures, in which topic, and for which group if it is one that consumers cause. With
/// [`TopicId::NONE`] it counts only towards the broker's total.
pub type Flow = (Measure, TopicId, Option<Name>);

/// What a meter counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Measure {
    Stored,
    StoredBytes,
    Pulled,
    PulledBytes,
    SentBack,
    /// The pulls that got messages, and those that got none.
    FullPulls,
    EmptyPulls,
}

impl Measure {
    const COUNT: usize = Measure::EmptyPulls as usize + 1;
}

/// How far back a [`Reading`] looks.
#[derive(Clone, Copy, Debug)]
pub enum Span {
    Minute,
    Hour,
    Day,
}

impl Span {
    fn bucket_seconds(self) -> u64 {
        [60, 3600, 86_400][self as usize] / BUCKETS
    }
}

/// The number of messages in a span, and their rate. The newest of the span's twelve buckets is still filling, so the
/// sum may cover up to a twelfth less time. The rate is over the time that is covered.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Reading {
    pub sum: u64,
    pub per_second: f64,
}

/// Counts one flow's messages, in a ring of buckets for each [`Span`].
#[derive(Clone, Debug, Default)]
struct Meter {
    /// For each span, by bucket number modulo [`BUCKETS`].
    buckets: [[u64; BUCKETS as usize]; 3],
    /// When a count was last added, in seconds since the broker's start.
    last_second: u64,
}

impl Meter {
    fn add(&mut self, count: u64, second: u64) {
        for span in [Span::Minute, Span::Hour, Span::Day] {
            let [last, now] = [self.last_second, second].map(|second| second / span.bucket_seconds());
            let buckets = &mut self.buckets[span as usize];
            for passed in last + 1..=now.min(last + BUCKETS) {
                buckets[(passed % BUCKETS) as usize] = 0;
            }
            buckets[(now % BUCKETS) as usize] += count;
        }
        self.last_second = second;
    }

    /// Reads the newest `count` buckets of the span.
    fn read(&self, span: Span, count: u64, second: u64) -> Reading {
        let mut current = self.clone();
        current.add(0, second);
        let (buckets, width) = (&current.buckets[span as usize], span.bucket_seconds());
        let sum = (0..count).map(|age| buckets[((second / width + BUCKETS - age) % BUCKETS) as usize]).sum();
        let covered = second.min((count - 1) * width + second % width);
        Reading { sum, per_second: sum as f64 / covered.max(1) as f64 }
    }
}

/// One measure over all topics.
#[derive(Debug, Default)]
pub struct Total {
    meter: Meter,
    /// The count since the broker's start: as it is now, as it was when today began, and when yesterday began, in UTC.
    pub counts: [u64; 3],
}

impl Meters {
    pub fn new(flows_max: usize, now: Instant) -> Meters {
        let (totals, flows) = Default::default();
        Meters { started: now, day: 0, totals, flows, flows_max }
    }

    pub fn total(&self, measure: Measure) -> &Total {
        &self.totals[measure as usize]
    }

    pub fn uptime(&self, now: Instant) -> Duration {
        now - self.started
    }

    pub fn add(&mut self, flow: Flow, count: u64, now: Instant) {
        let second = self.uptime(now).as_secs();
        let total = &mut self.totals[flow.0 as usize];
        total.meter.add(count, second);
        total.counts[0] += count;
        if flow.1 != TopicId::NONE && (self.flows.len() < self.flows_max || self.flows.contains_key(&flow)) {
            self.flows.entry(flow).or_default().add(count, second);
        }
    }

    /// `None` if the flow is not measured because there are too many.
    pub fn read(&self, flow: &Flow, span: Span, now: Instant) -> Option<Reading> {
        let second = self.uptime(now).as_secs();
        match self.flows.get(flow) {
            _ if flow.1 == TopicId::NONE => Some(self.total(flow.0).meter.read(span, BUCKETS, second)),
            Some(meter) => Some(meter.read(span, BUCKETS, second)),
            None if self.flows.len() < self.flows_max => Some(Reading::default()),
            None => None,
        }
    }

    /// Each measured topic's stored messages in a second, over the last minute.
    pub fn stored_rates(&self, now: Instant) -> BTreeMap<TopicId, f64> {
        let second = self.uptime(now).as_secs();
        let stored = self.flows.iter().take_while(|((measure, ..), _)| *measure == Measure::Stored);
        stored
            .map(|(&(_, topic, _), meter)| (topic, meter.read(Span::Minute, BUCKETS, second).per_second))
            .collect()
    }

    pub fn is_full(&self) -> bool {
        self.flows.len() >= self.flows_max
    }

    /// The broker's rate over about ten seconds, a minute and ten minutes, which are the windows that RocketMQ reports.
    pub fn recent_rates(&self, measure: Measure, now: Instant) -> [f64; 3] {
        let (meter, second) = (&self.total(measure).meter, self.uptime(now).as_secs());
        [(Span::Minute, 3), (Span::Minute, BUCKETS), (Span::Hour, 3)]
            .map(|(span, count)| meter.read(span, count, second).per_second)
    }

    pub fn handle_second(&mut self, wall_ms: i64, now: Instant) {
        if self.day != wall_ms / DAY_MS {
            self.day = wall_ms / DAY_MS;
            for Total { counts, .. } in &mut self.totals {
                *counts = [counts[0], counts[0], counts[1]];
            }
        }
        let second = self.uptime(now).as_secs();
        if second.is_multiple_of(60) {
            self.flows.retain(|_, meter| second - meter.last_second < DAY_MS as u64 / 1000);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_steady_flow_reads_as_its_rate_and_fades() {
        let (start, flow) = (Instant::now(), (Measure::Stored, TopicId(1), None));
        let (mut meters, at) = (Meters::new(1, start), |second| start + Duration::from_secs(second));
        (0..200).for_each(|second| meters.add(flow.clone(), 10, at(second)));
        assert_eq!(meters.read(&flow, Span::Minute, at(200)), Some(Reading { sum: 550, per_second: 10.0 }));
        assert_eq!(meters.recent_rates(Measure::Stored, at(205)), [5.0, 500.0 / 55.0, 2000.0 / 205.0]);
        assert_eq!(meters.read(&flow, Span::Minute, at(260)), Some(Reading::default()));
        assert_eq!(meters.read(&flow, Span::Hour, at(400)), Some(Reading { sum: 2000, per_second: 5.0 }));
        assert_eq!(meters.read(&(Measure::Stored, TopicId(2), None), Span::Day, at(400)), None);
    }
}
