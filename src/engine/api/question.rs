//! What the console can ask of the engine.

use super::request::{GroupQuery, LookupRequest, QueueName, Request, TopicQuery};
use crate::log::Position;
use crate::message::Layout;
use crate::metrics::Measure;
use crate::model::{Name, QueueOffset};

/// A request that owns its text, so that another thread can make it. None of these changes anything.
pub enum Question {
    TopicStatus(Name),
    GroupStatus(Name),
    GroupProgress(Name),
    /// The rate at which a group is sent a topic's messages.
    PullRate {
        topic: Name,
        group: Name,
    },
    /// The first offset that was stored at or after a time.
    OffsetAt {
        topic: Name,
        queue_id: u32,
        time_ms: i64,
    },
    IndexEntries {
        topic: Name,
        queue_id: u32,
        from: QueueOffset,
        count: usize,
    },
    Consumption {
        topic: Name,
        queue_id: u32,
        offset: QueueOffset,
    },
    Message(Position),
    /// The newest messages that have this key or unique key.
    Lookup {
        topic: Name,
        key: Name,
        count: usize,
    },
}

impl Question {
    pub fn as_request(&self) -> Request<'_> {
        let scan =
            |group: &Name, query| Request::ScanGroup { group: group.clone(), topics: Vec::new(), query };
        match *self {
            Question::TopicStatus(ref topic) => Request::DescribeTopic(topic, TopicQuery::Status),
            Question::GroupStatus(ref group) => scan(group, GroupQuery::Status),
            Question::GroupProgress(ref group) => scan(group, GroupQuery::Progress),
            Question::PullRate { ref topic, ref group } => {
                Request::Rates { measure: Measure::Pulled, topic: Some(topic), group: Some(group.clone()) }
            }
            Question::OffsetAt { ref topic, queue_id, time_ms } => {
                Request::SearchOffset { queue: QueueName { topic, queue_id }, time_ms, is_upper: false }
            }
            Question::IndexEntries { ref topic, queue_id, from, count } => {
                Request::IndexEntries { queue: QueueName { topic, queue_id }, from, count }
            }
            Question::Consumption { ref topic, queue_id, offset } => {
                Request::Consumption(QueueName { topic, queue_id }, offset)
            }
            Question::Message(position) => Request::Fetch(position, Layout::AS_STORED),
            Question::Lookup { ref topic, ref key, count } => Request::Lookup(LookupRequest {
                topic,
                key,
                is_unique: false,
                store_times_ms: 0..=i64::MAX,
                messages_max: count,
                layout: Layout::AS_STORED,
            }),
        }
    }
}
