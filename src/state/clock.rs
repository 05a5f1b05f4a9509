//! The wall clock by which the pending messages' due times were written, and what to do when it jumps.
//!
//! Every due time is a time on the wall clock. When that clock jumps, the due times of delays, retries and transaction
//! checks are moved by as much, so that each keeps its length. Timers that name a time stay where they are.
//!
//! A jump is a change of the wall clock against the monotonic clock. The monotonic clock starts anew with each boot of the host,
//! so after a reboot or a failover a jump can only be inferred.

use serde::{Deserialize, Serialize};

use crate::log::{JUMP_MS_MIN, Position};

/// A smaller step of the clock is ignored until several add up to this. A thread that is paused between its readings of
/// the two clocks sees a small step that never happened.
pub const STEP_MS_MIN: i64 = 500;

/// The record that the scheduler logs when the wall clock has jumped or the host has changed. It gives the clock from
/// here on, and the shifts that bring the due times into line with that clock.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClockChange {
    pub clock: Clock,
    pub shifts: Vec<Shift>,
}

/// Moves the due time of every delay, retry and transaction check whose id is below `before`. It is stored data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shift {
    pub before: Position,
    pub by_ms: i64,
}

/// How far `shifts` together move the due time of the message `id`.
pub(super) fn moved_ms(shifts: &[Shift], id: Position) -> i64 {
    shifts.iter().filter(|shift| id < shift.before).fold(0, |sum, shift| sum.saturating_add(shift.by_ms))
}

/// How a host's wall clock is set. It is stored, so that the next primary or the next boot can compare its own clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Clock {
    /// Identifies the host's boot. `boot_ms` is the wall time at which that boot began, which only a jump changes.
    pub boot: u64,
    pub boot_ms: i64,
    /// The sum of the jumps in this boot.
    pub jumped_ms: i64,
    /// The last time that this clock is known to have shown.
    pub latest_ms: i64,
    /// The end of the log at the last jump of over a minute, and the time after that jump.
    pub last_jump: Option<(Position, i64)>,
}

/// How far the wall clock of a new boot is assumed to be from that of the last boot, in milliseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Difference {
    /// The clocks agree: the time between their readings has really passed.
    None,
    /// The new clock lacks the jumps of the old one. Shifting by this amount takes them back.
    Undone(i64),
    /// The new clock is behind by at least this amount, which is negative.
    Behind(i64),
}

impl Clock {
    /// Compares this clock with that of another boot, which shows `wall_ms`. When in doubt, it shortens no delay.
    pub fn difference_from(&self, wall_ms: i64) -> Difference {
        let passed_ms = wall_ms.saturating_sub(self.latest_ms);
        let fits_without_jumps = passed_ms.saturating_add(self.jumped_ms) >= 0;
        if passed_ms >= 0 && self.jumped_ms < 0 && fits_without_jumps {
            Difference::Undone(self.jumped_ms.saturating_neg())
        } else if passed_ms >= 0 {
            Difference::None
        } else if fits_without_jumps && passed_ms < -self.jumped_ms / 2 {
            // The new clock is nearer to the old clock's first setting than to its last.
            Difference::Undone(-self.jumped_ms)
        } else {
            Difference::Behind(passed_ms)
        }
    }

    /// This clock after a jump, when the log ends at `end` and the wall clock shows `wall_ms`.
    pub fn after_jump(mut self, by_ms: i64, end: Position, wall_ms: i64) -> Clock {
        self.boot_ms = self.boot_ms.saturating_add(by_ms);
        self.jumped_ms = self.jumped_ms.saturating_add(by_ms);
        self.latest_ms = wall_ms;
        if by_ms.saturating_abs() > JUMP_MS_MIN {
            self.last_jump = Some((end, wall_ms));
        }
        self
    }

    /// The time from which to count the age of a message that bears `written_ms`. If the clock has jumped since the
    /// message was written, that time says nothing, and its age counts from the jump.
    pub fn age_counts_from(&self, id: Position, written_ms: i64) -> i64 {
        match self.last_jump {
            Some((end, jump_ms)) if id < end => jump_ms,
            _ => written_ms,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_boot_is_compared_with_both_settings_of_the_last() {
        let cases = [
            (0, 50, Difference::None),
            (0, -50, Difference::Behind(-50)),
            (1000, 50, Difference::None),
            (1000, -950, Difference::Undone(-1000)),
            (1000, -1, Difference::Behind(-1)),
            (1000, -2000, Difference::Behind(-2000)),
            (-1000, 50, Difference::None),
            (-1000, 1050, Difference::Undone(1000)),
            (-1000, -1, Difference::Behind(-1)),
        ];
        for (jumped_ms, passed_ms, expected) in cases {
            let clock = Clock { boot: 1, boot_ms: 0, jumped_ms, latest_ms: 9000, last_jump: None };
            assert_eq!(clock.difference_from(9000 + passed_ms), expected, "{jumped_ms}, {passed_ms}");
        }
    }
}
