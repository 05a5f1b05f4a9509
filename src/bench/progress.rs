//! Passes the progress of a run to the progress bar.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// The step that a run is in, and how much of it is done. The load writes it and another thread draws it, so a slow
/// terminal delays no send.
#[derive(Default)]
pub struct Progress {
    step: Mutex<&'static str>,
    done: AtomicU64,
}

impl Progress {
    /// The value that stands for a finished step.
    pub const WHOLE: u64 = 1000;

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
