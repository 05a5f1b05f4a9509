//! The whole broker at a glance, for metrics and the status page. It visits each shard, and ends at the coordinator.

use std::collections::BTreeMap;

use tokio::sync::oneshot;

use super::Shared;
use super::coordinator::Request;
use super::mailbox::{Mailbox, ShardMessage};
use crate::log::TopicId;
use crate::log::read::{CacheFigures, Reader};
use crate::metrics::latency::Latencies;
use crate::model::Name;
use crate::model::group_status::FaultKind;
use crate::model::topic_status::{Blocker, Phase};
use crate::state::{Catalog, Queues, reader};

/// Of topics, of groups, and of the members of all groups.
pub const ROWS_MAX: usize = 10_000;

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

#[derive(Clone, Copy, Default)]
pub struct Messages {
    /// In the topic's whole life.
    pub stored: u64,
    pub retained: u64,
    /// Those of the retained ones that are in the queues of the route. A group's lag counts these.
    pub routed: u64,
}

pub struct GroupRow {
    pub name: Name,
    pub member_count: usize,
    pub client_ids: Vec<Name>,
    /// By topic.
    pub lags: Vec<(Name, u64)>,
    pub faults: Vec<FaultKind>,
}

/// An overview in the making.
pub struct MetricsScan {
    pub overview: Overview,
    pub messages: BTreeMap<TopicId, Messages>,
    /// How many of a topic's retained messages each group has passed.
    pub consumed: BTreeMap<Name, BTreeMap<TopicId, u64>>,
    pub reply: oneshot::Sender<Overview>,
}

impl Shared {
    /// Each takes a walk over all queues, so the caller asks for one at a time. It fails if the shards stop first.
    pub fn overview(&self) -> oneshot::Receiver<Overview> {
        let ((reply, receiver), (overview, messages, consumed)) = (oneshot::channel(), Default::default());
        self.inboxes[0].push(vec![ShardMessage::MetricsScan(Box::new(MetricsScan {
            overview,
            messages,
            consumed,
            reply,
        }))]);
        receiver
    }
}

impl MetricsScan {
    pub fn visit(
        mut self: Box<Self>,
        queues: &Queues,
        catalog: &Catalog,
        reader: &Reader,
        connections: usize,
        offsets: OffsetTable,
        mailbox: &mut Mailbox,
    ) {
        self.overview.connections += connections;
        self.overview.offsets.count += offsets.count;
        self.overview.offsets.limit += offsets.limit;
        self.overview.offsets.dropped_commits += offsets.dropped_commits;
        self.overview.cache += reader.figures();
        for (key, queue) in queues.iter() {
            let Some(topic) = catalog.topic_by_id(key.topic) else { continue };
            let messages = self.messages.entry(key.topic).or_default();
            messages.stored += queue.max_offset().0;
            messages.retained += queue.max_offset().count_from(queue.min_offset());
            if key.queue < topic.read_queues {
                messages.routed += queue.max_offset().count_from(queue.min_offset());
                for (group, offset) in queue.offsets().filter(|(name, _)| !reader::is_member(name)) {
                    let passed = offset.count_from(queue.min_offset());
                    *self.consumed.entry(group.clone()).or_default().entry(key.topic).or_default() += passed;
                }
            }
        }
        match mailbox.shard + 1 {
            next if next < mailbox.shards() => mailbox.send(next, ShardMessage::MetricsScan(self)),
            _ => mailbox.tell_coordinator(Request::MetricsScan(self)),
        }
    }
}
