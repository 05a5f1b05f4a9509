//! Times, ids and hashes in the forms that the protocol and its Java client give them.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// Keeps a deadline within what a clock can hold.
pub const WAIT_MAX: Duration = Duration::from_secs(365 * 86_400);

pub fn epoch_ms(time: SystemTime) -> i64 {
    time.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis().try_into().unwrap_or(i64::MAX))
}

/// Rounds up, so that a wait is never shorter than was asked.
pub fn whole_ms(wait: Duration) -> i64 {
    wait.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(i64::MAX)
}

pub fn now_ms() -> i64 {
    epoch_ms(SystemTime::now())
}

/// A time that the system cannot represent becomes 1970.
pub fn system_time(epoch_ms: i64) -> SystemTime {
    UNIX_EPOCH.checked_add(Duration::from_millis(epoch_ms.max(0) as u64)).unwrap_or(UNIX_EPOCH)
}

/// 32 hex digits, as a Java producer's ids have: a random number for the process, plus a count.
pub fn unique_id() -> String {
    static PROCESS: LazyLock<(u64, AtomicU64)> = LazyLock::new(|| {
        let random = || getrandom::u64().unwrap_or_else(|_| fastrand::u64(..));
        (random(), AtomicU64::new(random()))
    });
    format!("{:016X}{:016X}", PROCESS.0, PROCESS.1.fetch_add(1, Relaxed))
}

/// Java's ids are `address@process`, which containers often share. These never repeat.
pub fn client_id() -> String {
    format!("{}@{}", unique_id(), std::process::id())
}
