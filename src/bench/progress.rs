//! How far a run has come.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// The load writes it and someone else draws it, so a slow terminal delays no send.
#[derive(Debug, Default)]
pub struct Progress {
    step: Mutex<&'static str>,
    done: AtomicU64,
}

impl Progress {
    /// A finished step.
    pub const WHOLE: u64 = 1000;

    /// The present step, and how much of it is done.
    pub fn read(&self) -> (&'static str, u64) {
        (*self.step.lock().expect("no holder panics"), self.done.load(Relaxed))
    }

    pub(super) fn begin(&self, step: &'static str) {
        *self.step.lock().expect("no holder panics") = step;
        self.set(0.0);
    }

    pub(super) fn set(&self, share: f64) {
        self.done.store((share.min(1.0) * Progress::WHOLE as f64) as u64, Relaxed);
    }
}
