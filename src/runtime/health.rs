//! What the scrub has found in a data directory, for the metrics and the console.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use arc_swap::ArcSwap;

/// The scrub's counters and its current findings. The disk owns them, so they outlast each change of the node's role.
/// The archiver's thread updates them, and any thread may ask for a report.
#[derive(Debug, Default)]
pub struct Health {
    scrubbed_bytes: AtomicU64,
    passes: AtomicU64,
    mended_files: AtomicU64,
    damage: ArcSwap<Vec<String>>,
}

/// A copy of [`Health`] at one moment. The counts are since the process started.
#[derive(Clone, Debug)]
pub struct HealthReport {
    pub scrubbed_bytes: u64,
    pub passes: u64,
    pub mended_files: u64,
    /// A sentence for each file that is damaged now.
    pub damage: Arc<Vec<String>>,
}

impl Health {
    pub fn count_scrubbed(&self, bytes: usize) {
        self.scrubbed_bytes.fetch_add(bytes as u64, Relaxed);
    }

    pub fn count_pass(&self) {
        self.passes.fetch_add(1, Relaxed);
    }

    pub fn count_mended(&self) {
        self.mended_files.fetch_add(1, Relaxed);
    }

    pub fn set_damage(&self, damage: Vec<String>) {
        if **self.damage.load() != damage {
            self.damage.store(Arc::new(damage));
        }
    }

    pub fn report(&self) -> HealthReport {
        HealthReport {
            scrubbed_bytes: self.scrubbed_bytes.load(Relaxed),
            passes: self.passes.load(Relaxed),
            mended_files: self.mended_files.load(Relaxed),
            damage: self.damage.load_full(),
        }
    }
}
