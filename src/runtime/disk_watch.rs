//! Notices a disk that has stopped answering.
//!
//! This counts samples and not time, so that a pause of the whole process or machine is not taken for a stall.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

/// How often [`DiskWatch::sample`] is to be called.
pub const SAMPLE_INTERVAL: Duration = Duration::from_millis(500);
/// The disk has stalled if something has waited for this many samples, which is 6 s, and no sync has finished meanwhile.
const QUIET_SAMPLES_MAX: u32 = 12;
/// While other syncs finish, the disk may only be busy, so a wait may last for 30 s.
const BUSY_SAMPLES_MAX: u32 = 60;

/// Knows who waits for the disk, and for how long. Any thread may wait, and one thread samples.
#[derive(Default)]
pub struct DiskWatch {
    waiters: Mutex<Vec<Weak<Waiter>>>,
    samples_since_sync: AtomicU32,
}

/// A blocking call, or one ring. Its owner updates it without a lock.
#[derive(Default)]
pub(super) struct Waiter {
    pending: AtomicU32,
    is_long: AtomicBool,
    /// The samples in a row that have found operations pending, and none finished.
    quiet_samples: AtomicU32,
}

impl DiskWatch {
    /// Runs a call that blocks on the disk.
    pub fn during<T>(&self, call: impl FnOnce() -> T) -> T {
        let waiter = self.add_waiter();
        waiter.set_pending(1);
        call()
    }

    /// Runs a call that a healthy disk may take many seconds for.
    pub(super) fn during_long<T>(&self, call: impl FnOnce() -> T) -> T {
        let waiter = self.add_waiter();
        waiter.is_long.store(true, Relaxed);
        waiter.set_pending(1);
        call()
    }

    /// Returns whether the disk has stalled.
    pub fn sample(&self) -> bool {
        let since_sync = self.samples_since_sync.fetch_add(1, Relaxed);
        let mut is_stalled = false;
        for waiter in self.waiters.lock().expect("no holder panics").iter().filter_map(Weak::upgrade) {
            if waiter.pending.load(Relaxed) == 0 {
                waiter.note_progress();
                continue;
            }
            let may_be_busy = since_sync < QUIET_SAMPLES_MAX || waiter.is_long.load(Relaxed);
            let limit = if may_be_busy { BUSY_SAMPLES_MAX } else { QUIET_SAMPLES_MAX };
            is_stalled |= waiter.quiet_samples.fetch_add(1, Relaxed) >= limit;
        }
        is_stalled
    }

    /// It is watched until it is dropped.
    pub(super) fn add_waiter(&self) -> Arc<Waiter> {
        let (waiter, mut waiters) = (Arc::default(), self.waiters.lock().expect("no holder panics"));
        waiters.retain(|it| it.strong_count() > 0);
        waiters.push(Arc::downgrade(&waiter));
        waiter
    }

    pub(super) fn note_sync(&self) {
        self.samples_since_sync.store(0, Relaxed);
    }
}

impl Waiter {
    pub fn set_pending(&self, count: usize) {
        self.pending.store(count as u32, Relaxed);
    }

    pub fn note_progress(&self) {
        self.quiet_samples.store(0, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_is_a_stall_after_six_seconds_or_after_thirty_if_other_syncs_finish() {
        let watch = DiskWatch::default();
        assert!((0..200).all(|_| !watch.sample()), "an idle disk has not stalled");
        assert_eq!(watch.during(|| (0..200).find(|_| watch.sample())), Some(12));
        assert!(!watch.sample(), "the call has returned");
        assert_eq!(watch.during_long(|| (0..200).find(|_| watch.sample())), Some(60));
        let beside_syncs = |_: &u32| {
            watch.note_sync();
            watch.sample()
        };
        assert_eq!(watch.during(|| (0..200).find(beside_syncs)), Some(60));
    }

    #[test]
    fn a_ring_that_is_never_empty_has_not_stalled_while_its_operations_finish() {
        let watch = DiskWatch::default();
        let ring = watch.add_waiter();
        ring.set_pending(2);
        for _ in 0..200 {
            ring.note_progress();
            assert!(!watch.sample());
        }
    }
}
