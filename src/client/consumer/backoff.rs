//! How long a failed message waits for its retry, unless the application says: 10 s, 30 s, and so on up to two hours.

use std::time::Duration;

use crate::message::{DelayLevels, Schedule};

/// The delay level of a first retry. Each further one takes the next.
const FIRST_LEVEL: u32 = 3;

/// The broker's delay level for a message that has had this many retries.
pub fn level(retries: u32) -> u32 {
    FIRST_LEVEL.saturating_add(retries)
}

/// The length of that level, on a broker with the default levels.
pub fn pause(retries: u32) -> Duration {
    Duration::from_millis(Schedule::level(&DelayLevels::default(), level(retries).into(), 0).due_ms as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pauses_are_those_of_java() {
        assert_eq!([0, 1, 2, 15, u32::MAX].map(|retries| pause(retries).as_secs()), [10, 30, 60, 7200, 7200]);
    }
}
