//! The whole broker at a glance, for the metrics and the status page.

use super::latency::Latencies;
use crate::log::CacheFigures;
use crate::model::{Blocker, FaultKind, Name, Phase};

/// The most topics, the most groups, and the most members of all groups that an overview lists.
pub const ROWS_MAX: usize = 10_000;

/// One moment's figures. The shards fill it in one after another, and the coordinator completes it.
#[derive(Default)]
pub struct Overview {
    pub topics: Vec<TopicRow>,
    pub groups: Vec<GroupRow>,
    /// The rows that there would be with no limit.
    pub topic_count: usize,
    pub group_count: usize,
    pub stored: Traffic,
    pub pulled: Traffic,
    pub connections: usize,
    pub cache: CacheFigures,
    /// Timers and half messages.
    pub pending: [usize; 2],
    pub latencies: Latencies,
    pub offsets: OffsetTable,
}

/// The consumer offsets of all shards together.
#[derive(Clone, Copy, Default)]
pub struct OffsetTable {
    pub count: usize,
    pub limit: usize,
    /// Commits that were refused because a shard's share of the table was full.
    pub dropped_commits: u64,
}

/// Messages since the start, and their rate over the last minute.
#[derive(Clone, Copy, Default)]
pub struct Traffic {
    pub count: u64,
    pub per_second: f64,
}

/// One topic in an [`Overview`].
pub struct TopicRow {
    pub name: Name,
    pub read_queues: u32,
    pub active_queues: u32,
    pub target_queues: u32,
    pub phase: Phase,
    pub blockers: Vec<Blocker>,
    pub messages: Messages,
    pub per_second: Option<f64>,
}

/// How many messages a topic has.
#[derive(Clone, Copy, Default)]
pub struct Messages {
    /// All that were stored in the topic's whole life.
    pub stored: u64,
    pub retained: u64,
    /// Those of the retained ones that are in the queues of the route. A group's lag counts these.
    pub routed: u64,
}

/// One consumer group in an [`Overview`].
pub struct GroupRow {
    pub name: Name,
    pub member_count: usize,
    pub client_ids: Vec<Name>,
    /// By topic.
    pub lags: Vec<(Name, u64)>,
    /// The messages that have expired before the group read them, by topic.
    pub expired_unread: Vec<(Name, u64)>,
    pub faults: Vec<FaultKind>,
}
