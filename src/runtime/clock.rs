//! Time as a value, so that the logic above never reads a clock.

use std::ops::Add;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

/// One moment on both clocks.
#[derive(Clone, Copy, Debug)]
pub struct Now {
    /// For deadlines.
    pub instant: Instant,
    /// For store times and retention: milliseconds since 1970.
    pub wall_ms: i64,
}

impl Now {
    pub fn read() -> Now {
        let since_1970 = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        Now { instant: Instant::now(), wall_ms: since_1970.as_millis() as i64 }
    }

    /// Whether `wall_ms` lies at least `age` in the past.
    pub fn has_aged(&self, wall_ms: i64, age: Duration) -> bool {
        u128::try_from(self.wall_ms.saturating_sub(wall_ms)).is_ok_and(|ms| ms >= age.as_millis())
    }
}

impl Add<Duration> for Now {
    type Output = Now;

    fn add(self, step: Duration) -> Now {
        Now { instant: self.instant + step, wall_ms: self.wall_ms + step.as_millis() as i64 }
    }
}
