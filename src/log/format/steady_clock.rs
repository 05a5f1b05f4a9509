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
        let retention_ms = i64::try_from(retention.as_millis()).unwrap_or(i64::MAX);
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
