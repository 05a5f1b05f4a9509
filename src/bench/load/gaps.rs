//! Measures what each failover costs a load. It does no IO, and is told the time.

use std::ops::Range;
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::bench::outcome::Failover;

/// A load that loses its connections more often than this is given up.
const FAILOVERS_MAX: usize = 1000;
/// A primary that steps down refuses sends just before it closes its connections. Refusals count towards a failover
/// if no more than this lies between each and the next, and between the last and the failure.
const STEP_DOWN_MAX: Duration = Duration::from_secs(1);
/// A handover is over by the time that the name servers tell of it. So pauses are remembered for at least this long, and
/// at most twice this.
const MEMORY: Duration = Duration::from_secs(1);

/// Follows each broker group from a closed connection to the first success on a new one. The gap is the longest pause
/// between two successes from shortly before the one until the other.
pub struct Gaps {
    /// The end of the warm-up, from which the results count their time.
    origin: Duration,
    brokers: Vec<Broker>,
    pub ended: Vec<Failover>,
    /// The refusals that were counted as errors, and have turned out to be part of a failover.
    pub excused_errors: u64,
}

/// What is known of one broker group.
#[derive(Default)]
struct Broker {
    name: String,
    last_success: Duration,
    /// The longest pause between successes in the last period and in this one, and when this one began.
    pauses: [Range<Duration>; 2],
    period_start: Duration,
    /// The latest run of refusals outside a failover, and the time of its last.
    refusals: Setbacks,
    last_refusal: Duration,
    open: Option<Outage>,
}

/// The messages that a failover has caught.
#[derive(Clone, Copy, Default)]
pub struct Setbacks {
    /// They may or may not have been stored.
    pub unknown: u64,
    /// They were not stored.
    pub refused: u64,
    /// The requests among these that were counted as errors.
    pub errors: u64,
}

impl Setbacks {
    fn add(&mut self, more: Setbacks) {
        self.unknown += more.unknown;
        self.refused += more.refused;
        self.errors += more.errors;
    }
}

/// A failover that has not ended yet.
struct Outage {
    began: Duration,
    from: String,
    setbacks: Setbacks,
}

impl Gaps {
    pub fn new(names: impl Iterator<Item = String>, origin: Duration) -> Gaps {
        let brokers = names.map(|name| Broker { name, ..Broker::default() }).collect();
        Gaps { origin, brokers, ended: Vec::new(), excused_errors: 0 }
    }

    /// A connection to `address` has failed or was closed, with `unknown` messages unanswered.
    pub fn note_failure(&mut self, broker: usize, address: &str, unknown: u64, now: Duration) -> Result<()> {
        ensure!(self.ended.len() < FAILOVERS_MAX, "connections have failed {FAILOVERS_MAX} times");
        let Broker { name, refusals, last_refusal, open, .. } = &mut self.brokers[broker];
        // One connection to an old primary can outlast the first success on another to the new.
        if let Some(last) = self.ended.iter_mut().rfind(|failover| failover.broker == *name)
            && (last.from == address && last.to != address)
        {
            last.unknown += unknown;
            return Ok(());
        }
        let outage = open.get_or_insert_with(|| {
            let refusals = std::mem::take(refusals);
            let setbacks = if now - *last_refusal <= STEP_DOWN_MAX { refusals } else { Setbacks::default() };
            Outage { began: now, from: address.to_owned(), setbacks }
        });
        outage.setbacks.unknown += unknown;
        Ok(())
    }

    /// A send was answered with "not stored" or with "unknown".
    pub fn note_refusal(&mut self, broker: usize, setbacks: Setbacks, now: Duration) {
        let broker = &mut self.brokers[broker];
        if let Some(outage) = &mut broker.open {
            return outage.setbacks.add(setbacks);
        }
        if now - std::mem::replace(&mut broker.last_refusal, now) > STEP_DOWN_MAX {
            broker.refusals = Setbacks::default();
        }
        broker.refusals.add(setbacks);
    }

    /// A request has succeeded on a connection to `address` that dates from `opened`. One from before the failure does
    /// not end the gap, because a dead primary's last answers may still be on their way.
    pub fn note_success(&mut self, broker: usize, address: &str, opened: Duration, now: Duration) {
        let broker = &mut self.brokers[broker];
        if broker.open.is_none() && now - broker.period_start > MEMORY {
            (broker.pauses, broker.period_start) = ([broker.pauses[1].clone(), now..now], now);
        }
        let pause = std::mem::replace(&mut broker.last_success, now)..now;
        broker.pauses[1] = longer(pause, broker.pauses[1].clone());
        if let Some(Outage { from, setbacks, .. }) = broker.open.take_if(|outage| opened > outage.began) {
            let [earlier, later] = std::mem::take(&mut broker.pauses);
            let gap = longer(earlier, later);
            self.excused_errors += setbacks.errors;
            self.ended.push(Failover {
                broker: broker.name.clone(),
                from,
                to: address.to_owned(),
                at_seconds: (gap.start.as_micros() as f64 - self.origin.as_micros() as f64) / 1e6,
                gap_ms: (gap.end - gap.start).as_micros() as f64 / 1e3,
                unknown: setbacks.unknown,
                refused: setbacks.refused,
            });
        }
    }

    pub fn is_open(&self, broker: usize) -> bool {
        self.brokers[broker].open.is_some()
    }

    /// The longest that any broker group has had no success.
    pub fn longest_quiet(&self, now: Duration) -> Duration {
        self.brokers.iter().map(|broker| now - broker.last_success).max().unwrap_or_default()
    }
}

fn longer(one: Range<Duration>, other: Range<Duration>) -> Range<Duration> {
    if one.end - one.start > other.end - other.start { one } else { other }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);
    const REFUSAL: Setbacks = Setbacks { unknown: 0, refused: 2, errors: 1 };

    #[test]
    fn a_gap_runs_from_the_last_success_of_the_old_primary_to_the_first_of_the_new() {
        let mut gaps = Gaps::new(["a".to_owned()].into_iter(), MS * 1000);
        (1..1500).for_each(|at| gaps.note_success(0, "old", Duration::ZERO, MS * at));
        gaps.note_failure(0, "old", 3, MS * 1500).unwrap();
        gaps.note_success(0, "old", Duration::ZERO, MS * 1501);
        gaps.note_failure(0, "old", 4, MS * 1502).unwrap();
        assert!(gaps.is_open(0));
        gaps.note_success(0, "new", MS * 2400, MS * 2501);
        let [Failover { from, to, at_seconds, gap_ms, unknown, .. }] = &gaps.ended[..] else { panic!("one") };
        assert_eq!((&**from, &**to, *at_seconds, *gap_ms, *unknown), ("old", "new", 0.501, 1000.0, 7));
    }

    #[test]
    fn a_handover_has_the_gap_that_came_before_the_news_of_it() {
        let mut gaps = Gaps::new(["a".to_owned()].into_iter(), Duration::ZERO);
        for at in (500..=3000).chain(3080..3300) {
            gaps.note_success(0, "old", Duration::ZERO, MS * at);
        }
        gaps.note_failure(0, "old", 0, MS * 3300).unwrap();
        gaps.note_success(0, "new", MS * 3301, MS * 3302);
        gaps.note_failure(0, "old", 5, MS * 3400).unwrap();
        let [Failover { at_seconds, gap_ms, unknown, .. }] = gaps.ended[..] else { panic!("one") };
        assert_eq!((at_seconds, gap_ms, unknown, gaps.is_open(0)), (3.0, 80.0, 5, false));
    }

    #[test]
    fn only_the_refusals_just_before_a_failover_are_excused() {
        let mut gaps = Gaps::new(["a".to_owned()].into_iter(), Duration::ZERO);
        for at in [100, 5000, 5001] {
            gaps.note_refusal(0, REFUSAL, MS * at);
        }
        gaps.note_failure(0, "old", 0, MS * 5010).unwrap();
        assert_eq!(gaps.excused_errors, 0, "no send has succeeded since");
        gaps.note_success(0, "new", MS * 5100, MS * 5200);
        assert_eq!((gaps.excused_errors, gaps.ended[0].refused), (2, 4));

        gaps.note_refusal(0, REFUSAL, MS * 6000);
        gaps.note_failure(0, "new", 0, MS * 9000).unwrap();
        gaps.note_success(0, "old", MS * 9100, MS * 9200);
        assert_eq!((gaps.excused_errors, gaps.ended[1].refused), (2, 0));
    }
}
