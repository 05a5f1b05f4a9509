//! What a Kerolox broker says of a topic and its resize. RocketMQ has no such request.

use serde::{Deserialize, Serialize};

use super::QueueOffset;

/// A topic's queues and the progress of its resize on one broker, as `kerolox topic` shows them.
#[derive(Clone, Debug, Deserialize, Serialize, PartialEq, Eq)]
pub struct TopicStatus {
    pub phase: Phase,
    pub read_queues: u32,
    /// The queues that receive messages.
    pub active_queues: u32,
    /// As in the route. Sends to any of these are mapped onto the active queues.
    pub write_queues: u32,
    pub target_read_queues: u32,
    pub target_active_queues: u32,
    /// Set for an ordered topic.
    pub slots: Option<u32>,
    /// `None` from RocketMQ, and from an earlier release.
    #[serde(default)]
    pub retention: Option<RetentionStatus>,
    /// Every queue that was ever open.
    pub queues: Vec<QueueStatus>,
    pub groups: Vec<GroupStatus>,
    pub blockers: Vec<Blocker>,
}

/// How long a topic's messages are kept on one broker.
#[derive(Clone, Debug, Deserialize, Serialize, PartialEq, Eq)]
pub struct RetentionStatus {
    pub ms: u64,
    /// Whether the topic has a retention of its own, and the one that it has otherwise.
    pub is_own: bool,
    pub broker_ms: u64,
    pub has_tier: bool,
    /// Without a tier, the topic that keeps the whole log on the disk for longer than the broker's retention, and for how long.
    pub log_held_by: Option<String>,
    pub log_ms: u64,
}

/// The step that a resize has reached. A topic with no resize under way is `Steady`.
#[derive(Clone, Copy, Debug, Deserialize, Serialize, PartialEq, Eq)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    Steady,
    /// Every group is given its offset on the new queues, before they enter the route.
    Opening,
    /// The new queues are in the route, and get messages once consumers pull them.
    AwaitingReaders,
    /// The last queues get no more messages, and leave the route once they are consumed.
    Draining,
}

/// One queue of a topic, with the offsets that it holds.
#[derive(Clone, Copy, Debug, Deserialize, Serialize, PartialEq, Eq)]
pub struct QueueStatus {
    pub id: u32,
    pub state: QueueState,
    pub min_offset: QueueOffset,
    /// The offset of the next message.
    pub max_offset: QueueOffset,
    pub last_store_ms: Option<i64>,
}

/// Whether a queue is written and read.
#[derive(Clone, Copy, Debug, Deserialize, Serialize, PartialEq, Eq)]
#[serde(rename_all = "snake_case")]
pub enum QueueState {
    Active,
    /// Read, and about to be written.
    Opening,
    /// Read but not written, because the write count was set lower.
    Idle,
    Draining,
    Retired,
}

/// A consumer group that reads the topic.
#[derive(Clone, Debug, Deserialize, Serialize, PartialEq, Eq)]
pub struct GroupStatus {
    pub group: String,
    pub members: usize,
    pub broadcast: bool,
    /// Its members lease, so they share all the queues. An earlier release does not say.
    #[serde(default)]
    pub leasing: bool,
    /// The group has taken queue locks.
    pub orderly: bool,
}

/// One thing that a resize is waiting for.
#[derive(Clone, Debug, Deserialize, Serialize, PartialEq, Eq)]
pub struct Blocker {
    pub reason: Reason,
    pub group: Option<String>,
    /// The client id of a broadcast member.
    pub member: Option<String>,
    /// The messages in the retiring queues that the group has not consumed, as far as the broker knows.
    pub messages: u64,
}

/// Why a [`Blocker`] holds up a resize.
#[derive(Clone, Copy, Debug, Deserialize, Serialize, PartialEq, Eq)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    /// A group that has not pulled every new queue.
    NotPulling,
    /// A group that has not consumed the retiring queues to their end.
    Behind,
    /// A clustering group with no member.
    Offline,
    /// A broadcast member that does not say how far it is.
    Silent,
    /// A broadcast member that has gone without unregistering, or may not be back yet after a restart.
    Vanished,
    /// The retiring queues hold messages, and no group is known that could consume them.
    NoGroup,
    /// The groups' offsets on the new queues would pass the limit on offsets.
    NoMemory,
}
