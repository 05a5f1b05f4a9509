//! The options that a log is opened with.

use std::time::Duration;

use super::{Geometry, LogError, Result, TopicId};

pub const SEGMENT_BYTES_DEFAULT: usize = 128 << 20;

/// The memory must be this many times a segment's size, because the segments that are not yet archived have their index
/// in memory.
pub const SEGMENTS_PER_MEMORY: usize = 4;

/// The operator's options for the log. They may differ at each start, except for the segment size.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// `None` takes the log's own, or a default for a new log.
    pub segment_bytes: Option<usize>,
    pub memory_bytes: usize,
    pub retention: Duration,
    pub retention_bytes: Option<u64>,
}

/// How much of the log is kept. It starts as [`Settings`] has it, and an operator can change it while the log is open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RetentionLimits {
    pub age: Duration,
    pub bytes: Option<u64>,
}

/// The retention of each topic that has one of its own.
pub type TopicRetentions = imbl::OrdMap<TopicId, Duration>;

impl Settings {
    pub fn retention_limits(&self) -> RetentionLimits {
        RetentionLimits { age: self.retention, bytes: self.retention_bytes }
    }
}

impl Geometry {
    /// Fails unless a broker with these settings can use a log of this geometry.
    pub fn check_fit(&self, settings: &Settings) -> Result<()> {
        let mib = self.segment_bytes >> 20;
        let problem = if settings.segment_bytes.is_some_and(|wanted| wanted != self.segment_bytes) {
            format!(
                "this log's segment size is fixed at {mib}MiB: drop --segment-size, or use a new --data-dir"
            )
        } else if self.segment_bytes > settings.memory_bytes / SEGMENTS_PER_MEMORY {
            format!("segments of {mib}MiB need --memory {}MiB or more", mib * SEGMENTS_PER_MEMORY)
        } else {
            return Ok(());
        };
        Err(LogError::Unfit(problem))
    }
}
