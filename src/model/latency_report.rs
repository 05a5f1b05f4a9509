//! How long a Kerolox broker's sends and pulls took lately, stage by stage. RocketMQ has no such request.

use serde::{Deserialize, Serialize};

/// The latencies of the last `window_seconds`, as `kerolox latency` shows them.
#[derive(Clone, Debug, Deserialize, Serialize, PartialEq, Eq)]
pub struct LatencyReport {
    pub window_seconds: u64,
    /// In the order in which a request passes them. A stage that nothing has passed is left out.
    pub stages: Vec<StageLatency>,
}

/// The percentiles of the time that one kind of request spent in one stage.
#[derive(Clone, Debug, Deserialize, Serialize, PartialEq, Eq)]
pub struct StageLatency {
    /// `send` or `pull`.
    pub request: String,
    pub stage: String,
    pub count: u64,
    pub p50_us: u64,
    pub p90_us: u64,
    pub p99_us: u64,
    pub p999_us: u64,
    pub max_us: u64,
}
