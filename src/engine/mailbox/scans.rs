//! Scans collect what is spread over the shards. Each visits them in order, and ends at the coordinator.

use std::collections::BTreeSet;

use tokio::sync::oneshot;

use super::searches::TimeSearch;
use crate::engine::api::{GroupQuery, TopicQuery};
use crate::engine::session::ReplyTo;
use crate::log::{QueueKey, TopicId};
use crate::metrics::Survey;
use crate::model::{Name, QueueOffset};
use crate::state::{ConnectionId, QueueSnapshot, Topic};

/// Collects the state of all the queues of one topic.
pub struct TopicScan {
    pub goal: TopicScanGoal,
    pub topic: TopicId,
    /// By queue id. Each shard fills in its own.
    pub queues: Vec<QueueSnapshot>,
    /// How many more offsets the fullest shard can take.
    pub offset_room: usize,
}

/// Who waits for a topic scan.
pub enum TopicScanGoal {
    Client(ReplyTo, TopicQuery),
    /// The resizer decides on its next step.
    Resize,
    /// The resizer decides whether a new reader needs a retired queue.
    Reopen,
}

impl TopicScan {
    pub fn new(goal: TopicScanGoal, id: TopicId, topic: &Topic) -> Box<TopicScan> {
        let count = if goal.wants_only_ends() { topic.read_queues } else { topic.opened_queues };
        let queues = vec![QueueSnapshot::default(); count as usize];
        Box::new(TopicScan { goal, topic: id, queues, offset_room: usize::MAX })
    }
}

impl TopicScanGoal {
    /// Whether the retired queues and the groups' offsets can be left out.
    pub fn wants_only_ends(&self) -> bool {
        matches!(self, TopicScanGoal::Client(_, TopicQuery::Stats))
    }
}

/// Collects how far one group is on each of its queues, and where a reset would put it. It may wait for the index.
pub struct GroupProgressScan {
    pub group: Name,
    pub query: GroupQuery,
    pub topics: BTreeSet<TopicId>,
    /// The request named no topic, so a first pass over the shards finds those on which the group has offsets.
    pub has_two_passes: bool,
    pub is_first_pass: bool,
    pub rows: Vec<ProgressRow>,
    /// On the shard that it is visiting, the rows before this one are complete.
    pub next_row: Option<usize>,
    pub search: Option<TimeSearch>,
}

impl GroupProgressScan {
    pub fn new(group: Name, query: GroupQuery, topics: BTreeSet<TopicId>) -> GroupProgressScan {
        let (rows, next_row, search) = (Vec::new(), None, None);
        GroupProgressScan {
            group,
            query,
            topics,
            has_two_passes: false,
            is_first_pass: false,
            rows,
            next_row,
            search,
        }
    }
}

/// One queue in a [`GroupProgressScan`].
pub struct ProgressRow {
    pub group: Name,
    pub key: QueueKey,
    pub min_offset: QueueOffset,
    pub max_offset: QueueOffset,
    /// The group's committed offset.
    pub offset: Option<QueueOffset>,
    /// How many leases the group has open, and how many messages beyond its offset it has acknowledged.
    pub leases: u64,
    pub acknowledged: u64,
    /// The connection that pulled the queue last, and where it was told to go on.
    pub last_pull: Option<(ConnectionId, QueueOffset)>,
    /// It is certain that nobody pulls the queue.
    pub is_unpulled: bool,
    /// When the last message that the group has consumed was stored, or 0.
    pub consumed_ms: i64,
    /// Where a reset puts the group.
    pub new_offset: QueueOffset,
}

impl ProgressRow {
    /// The group's offset, within what is retained.
    pub fn reached(&self) -> QueueOffset {
        self.offset.unwrap_or_default().clamp(self.min_offset, self.max_offset)
    }

    pub fn lag(&self) -> u64 {
        self.max_offset.count_from(self.reached()).saturating_sub(self.acknowledged)
    }
}

/// Collects a [`Survey`] for the metrics and the console.
pub struct MetricsScan {
    pub survey: Survey,
    pub reply: oneshot::Sender<Survey>,
}
