//! How long each topic's messages are kept, and by which clock they age.

use std::sync::Arc;

use std::time::Duration;

use super::shared::OwnRetentions;
use super::{Log, RetentionLimits, TopicId, TopicRetentions};
use crate::runtime::Now;

impl Log {
    /// The broker's limits that are in force, which may differ from those in `settings`.
    pub fn retention(&self) -> RetentionLimits {
        **self.retention.load()
    }

    pub fn set_retention(&self, limits: RetentionLimits) {
        if limits != self.retention() {
            self.retention.store(Arc::new(limits));
            self.archiver_bell.ring();
        }
    }

    pub fn set_topic_retentions(&self, by_topic: &TopicRetentions) {
        if !self.own_retentions.load().by_topic.ptr_eq(by_topic) {
            let longest = by_topic.iter().map(|(&topic, &age)| (age, topic)).max();
            self.own_retentions.store(Arc::new(OwnRetentions { by_topic: by_topic.clone(), longest }));
            self.archiver_bell.ring();
        }
    }

    /// The topic's own retention, or else the broker's.
    pub fn retention_of(&self, topic: TopicId) -> Duration {
        self.own_retentions.load().by_topic.get(&topic).copied().unwrap_or_else(|| self.retention().age)
    }

    /// The topic with the longest retention, if that is longer than the broker's.
    pub fn longest_kept_topic(&self) -> Option<TopicId> {
        let (age, topic) = self.own_retentions.load().longest?;
        (age > self.retention().age).then_some(topic)
    }

    pub fn longest_retention(&self) -> Duration {
        self.longest_kept_topic().map_or(self.retention().age, |topic| self.retention_of(topic))
    }

    /// The latest store time that has expired by a retention of `age`.
    pub fn expired_until_ms(&self, age: Duration, now: Now) -> i64 {
        self.wall_clock.load().expired_until_ms(age, now.wall_ms, **self.clock.load())
    }
}
