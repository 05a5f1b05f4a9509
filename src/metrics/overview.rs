//! The whole broker at a glance, for the metrics and the console.

use super::latency::Latencies;
use crate::log::{CacheFigures, TopicId};
use crate::model::{Blocker, FaultKind, Name, Phase, names};
use crate::state::Catalog;

/// The most series of one metric, and the most members of all groups that an overview names.
pub const ROWS_MAX: usize = 10_000;

/// One moment's figures, with a row for every topic and every group.
#[derive(Default)]
pub struct Overview {
    pub catalog: Catalog,
    /// In the order of their ids.
    pub topics: Vec<TopicRow>,
    /// In the order of their names.
    pub groups: Vec<GroupRow>,
    pub stored: Traffic,
    pub pulled: Traffic,
    pub connections: usize,
    pub cache: CacheFigures,
    /// Timers and half messages.
    pub pending: [usize; 2],
    pub latencies: Latencies,
    pub offsets: OffsetTable,
}

impl Overview {
    pub fn topic(&self, name: &str) -> Option<&TopicRow> {
        let (id, _) = self.catalog.topic(name)?;
        self.topics.binary_search_by_key(&id, |topic| topic.id).ok().map(|index| &self.topics[index])
    }

    pub fn group(&self, name: &str) -> Option<&GroupRow> {
        self.groups.binary_search_by(|group| (*group.name).cmp(name)).ok().map(|index| &self.groups[index])
    }

    /// The lag of all groups together.
    pub fn lag(&self) -> u64 {
        self.groups.iter().map(GroupRow::lag).sum()
    }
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
    pub id: TopicId,
    pub name: Name,
    pub read_queues: u32,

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

impl GroupRow {
    /// Dead letters wait for a person and not for a consumer, so they do not count.
    pub fn lag(&self) -> u64 {
        self.lags
            .iter()
            .filter(|(topic, _)| !topic.starts_with(names::DEAD_LETTER_PREFIX))
            .map(|(_, lag)| lag)
            .sum()
    }

    pub fn lag_on(&self, topic: &str) -> Option<u64> {
        self.lags.iter().find(|(name, _)| **name == *topic).map(|&(_, lag)| lag)
    }

    pub fn expired(&self) -> u64 {
        self.expired_unread.iter().map(|(_, count)| count).sum()
    }
}
