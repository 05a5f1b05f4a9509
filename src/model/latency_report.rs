//! How long a Kerolox broker's sends and pulls took lately, stage by stage. RocketMQ has no such request.

use serde::{Deserialize, Serialize};

/// The latencies of the last `window_seconds`, as `kerolox latency` shows them.
#[derive(Clone, Debug, Deserialize, Serialize, PartialEq, Eq)]
pub struct LatencyReport {
    pub window_seconds: u64,
    /// In the order in which a request passes them. A stage that nothing has passed is left out.
    pub stages: Vec<StageLatency>,
}

impl LatencyReport {
    /// The stage of a send or of a pull with the highest p99. A pull's wait for a message is no work, so it does not count.
    pub fn slowest(&self, request: &str) -> Option<&StageLatency> {
        let stages = self.stages.iter().filter(|it| it.request == request);
        stages.filter(|it| !matches!(&*it.stage, "total" | "held")).max_by_key(|it| it.p99_us)
    }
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
