//! SQL92 matches that have paused in the middle of a message.

use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use crate::log::Position;
use crate::state::sql::Progress;

/// While this many are kept, a further costly match starts over each time, until one of them has ended.
const PAUSED_MAX: usize = 256;
/// A match that no pull has taken up for this long is forgotten.
const ABANDONED_AFTER: Duration = Duration::from_secs(15);

/// A shard's unfinished matches, by the message's position and the fingerprint of the filters.
///
/// They are kept apart from the pulls, so that a pull can be answered in time and the next one goes on with its work.
#[derive(Default)]
pub struct PausedMatches(FxHashMap<(Position, u64), PausedMatch>);

/// Where a match has stopped.
pub struct PausedMatch {
    /// The index of a filter among those of the pull. The SQL92 filters before it have rejected the message.
    pub filter: usize,
    pub progress: Progress,
    pub at: Instant,
}

impl PausedMatches {
    pub fn take(&mut self, position: Position, fingerprint: u64) -> Option<PausedMatch> {
        self.0.remove(&(position, fingerprint))
    }

    pub fn keep(&mut self, position: Position, fingerprint: u64, paused: PausedMatch) {
        if self.0.len() < PAUSED_MAX {
            self.0.insert((position, fingerprint), paused);
        }
    }

    pub fn expire(&mut self, now: Instant) {
        self.0.retain(|_, paused| now < paused.at + ABANDONED_AFTER);
    }
}
