//! Time as a value, so that the logic above never reads a clock.

use std::ops::Add;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

/// One moment, on both the monotonic clock and the wall clock. A thread reads it once and passes it down.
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

/// One run of the host, from its boot to its shutdown. Within it, every process reads the same monotonic clock, so a
/// broker can tell how long it was down whatever the wall clock did meanwhile.
#[derive(Clone, Copy, Debug)]
pub struct Boot {
    pub id: u64,
    /// When the monotonic clock read zero.
    pub began: Instant,
}

impl Boot {
    /// `None` if the kernel does not show its boot id.
    pub fn read() -> Option<Boot> {
        let text = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
        let uuid = u128::from_str_radix(&text.trim().replace('-', ""), 16).ok()?;
        // A time namespace moves the monotonic clock, so one with other offsets counts as another boot.
        let offsets = std::fs::read("/proc/self/timens_offsets").unwrap_or_default();
        let id = (uuid >> 64) as u64 ^ uuid as u64 ^ u64::from(crc32fast::hash(&offsets));
        let uptime = monotonic_time()?;
        Some(Boot { id, began: Instant::now().checked_sub(uptime)? })
    }
}

/// Reads the clock behind [`Instant`], whose value the standard library hides.
fn monotonic_time() -> Option<Duration> {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call only writes to `time`, which outlives it.
    let status = unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &raw mut time) };
    (status == 0).then(|| Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
}

impl Add<Duration> for Now {
    type Output = Now;

    fn add(self, step: Duration) -> Now {
        Now { instant: self.instant + step, wall_ms: self.wall_ms + step.as_millis() as i64 }
    }
}
