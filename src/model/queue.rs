//! How clients and tools name a queue, and what they are told about it.

use serde::{Deserialize, Serialize};

pub const PERM_READ: u8 = 4;
pub const PERM_WRITE: u8 = 2;
pub const PERM_INHERIT: u8 = 1;

/// Names one queue among all brokers.
#[derive(Clone, Debug, Deserialize, Serialize, PartialEq, Eq, PartialOrd, Ord)]
#[serde(rename_all = "camelCase")]
pub struct MessageQueue {
    pub broker_name: String,
    pub queue_id: u32,
    pub topic: String,
}

/// One topic's queue counts and permissions on one broker.
#[derive(Clone, Copy, Debug, Deserialize, Serialize, PartialEq, Eq)]
#[serde(rename_all = "camelCase")]
pub struct Queues {
    pub perm: u8,
    pub read_queue_nums: u32,
    #[serde(default)]
    pub topic_sys_flag: i32,
    pub write_queue_nums: u32,
}

/// The offsets that a queue holds, and the time of its last message.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize, PartialEq, Eq)]
#[serde(rename_all = "camelCase")]
pub struct QueueStats {
    pub last_update_timestamp: i64,
    pub max_offset: u64,
    pub min_offset: u64,
}

/// A group's offsets in a queue, beside the queue's end (`broker_offset`).
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize, PartialEq, Eq)]
#[serde(rename_all = "camelCase", default)]
pub struct QueueProgress {
    pub broker_offset: u64,
    pub consumer_offset: u64,
    /// When the last message that the group has consumed was stored, or 0.
    pub last_timestamp: i64,
    pub pull_offset: u64,
}
