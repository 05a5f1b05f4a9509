//! A clock that does not follow the wall clock's jumps, so that none of them makes retention delete early.
//!
//! It runs only while the broker does, and the mark carries it across a restart: time that passed meanwhile cannot be
//! told from a jump. A difference from the wall clock is believed once it has lasted a whole retention period, since by
//! then all that was stored before it is old by either clock.

use std::time::Duration;

/// A difference up to this, or to a sixteenth of the retention period, is no jump.
pub const JUMP_MS_MIN: i64 = 60_000;

/// A reading of the clock, as the mark stores it. The default has not been set yet, and takes the first wall time that
/// it is given.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SteadyClock {
    /// The time, in milliseconds since 1970.
    pub ms: i64,
    /// For how long the wall clock has differed from `ms`.
    pub doubted_ms: i64,
    /// The least by which the wall clock has been ahead in all that time; negative if it has been behind.
    pub skew_ms: i64,
}

impl SteadyClock {
    /// The reading `elapsed_ms` later, when the wall clock shows `wall_ms`.
    pub(crate) fn advanced(self, elapsed_ms: i64, wall_ms: i64, retention: Duration) -> SteadyClock {
        let retention_ms = whole_ms(retention);
        let ms = self.ms.saturating_add(elapsed_ms);
        let skew_ms = wall_ms.saturating_sub(ms);
        // Rounding alone makes the two differ by a millisecond or so.
        if self.ms == 0 || skew_ms.saturating_abs() <= JUMP_MS_MIN.min(retention_ms / 16).max(10) {
            return SteadyClock { ms: wall_ms, ..SteadyClock::default() };
        } else if skew_ms.signum() != self.skew_ms.signum() {
            return SteadyClock { ms, doubted_ms: 0, skew_ms };
        }
        let skew_ms = if skew_ms > 0 { skew_ms.min(self.skew_ms) } else { skew_ms.max(self.skew_ms) };
        match self.doubted_ms.saturating_add(elapsed_ms) {
            doubted_ms if doubted_ms < retention_ms => SteadyClock { ms, doubted_ms, skew_ms },
            _ => SteadyClock { ms: ms + skew_ms, ..SteadyClock::default() },
        }
    }
}

/// How the wall clock has behaved against the steady one since the log was opened. It is not stored.
#[derive(Clone, Copy, Debug, Default)]
pub struct WallClock {
    /// By how much it is ahead, and for how long it has been ahead by just that much.
    lead_ms: i64,
    settled_ms: i64,
    /// The steady time at which it was last behind, and the least that it showed while it was.
    behind: Option<(i64, i64)>,
}

impl WallClock {
    /// `clock` has been advanced by the same time.
    pub(crate) fn advanced(
        self,
        elapsed_ms: i64,
        wall_ms: i64,
        clock: SteadyClock,
        retention: Duration,
    ) -> WallClock {
        let mut next = WallClock { settled_ms: self.settled_ms.saturating_add(elapsed_ms), ..self };
        let lead_ms = wall_ms.saturating_sub(clock.ms);
        if lead_ms.abs_diff(self.lead_ms) > 1000 {
            (next.lead_ms, next.settled_ms) = (lead_ms, 0);
        }
        next.behind.take_if(|(at_ms, _)| clock.ms.saturating_sub(*at_ms) > whole_ms(retention));
        if clock.skew_ms < 0 {
            let least_ms = wall_ms.saturating_sub(clock.doubted_ms);
            next.behind = Some((clock.ms, next.behind.map_or(least_ms, |(_, before)| before.min(least_ms))));
        }
        next
    }

    /// The latest store time that has expired by a retention of `age`. A jump is believed once it has lasted that long.
    pub(crate) fn expired_until_ms(self, age: Duration, wall_ms: i64, clock: SteadyClock) -> i64 {
        let age_ms = whole_ms(age);
        let until_ms = |lead_ms| wall_ms.min(clock.ms.saturating_add(lead_ms)).saturating_sub(age_ms);
        if self.settled_ms >= age_ms {
            return until_ms(self.lead_ms);
        } else if clock.doubted_ms >= age_ms {
            return until_ms(clock.skew_ms);
        }
        match self.behind {
            // What was stored while the wall clock was behind is younger than it seems.
            Some((at_ms, least_ms)) if at_ms > until_ms(0) => until_ms(0).min(least_ms.saturating_sub(1)),
            _ => until_ms(0),
        }
    }
}

fn whole_ms(time: Duration) -> i64 {
    i64::try_from(time.as_millis()).unwrap_or(i64::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: i64 = 3_600_000;

    #[test]
    fn only_what_has_lasted_a_whole_retention_period_is_believed() {
        let advance = |clock: SteadyClock, hours: i64, wall_hours: i64| {
            clock.advanced(hours * HOUR, wall_hours * HOUR, Duration::from_secs(10 * 3600))
        };
        let jumped = advance(advance(SteadyClock::default(), 0, 100), 1, 201);
        assert_eq!(jumped.ms, 101 * HOUR);
        assert_eq!(
            advance(jumped, 1, 102),
            SteadyClock { ms: 102 * HOUR, ..SteadyClock::default() },
            "it came back"
        );
        let again = advance(jumped, 9, 510);
        assert_eq!(again.ms, 110 * HOUR);
        let believed = advance(again, 1, 511);
        assert_eq!(believed.ms, 211 * HOUR, "the second jump is younger");
        assert_eq!(advance(advance(believed, 0, 511), 10, 521).ms, 521 * HOUR);
    }
}
