//! How long each topic's messages are kept, and by which clock they age.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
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

    /// The latest store time that has expired by a retention of `age`. As for whole segments, a jump of the wall clock is
    /// believed only once it has lasted that long.
    pub fn expired_until_ms(&self, age: Duration, now: Now) -> i64 {
        let (clock, age_ms) = (**self.clock.load(), i64::try_from(age.as_millis()).unwrap_or(i64::MAX));
        if clock.doubted_ms >= age_ms {
            return now.wall_ms.min(clock.ms + clock.skew_ms).saturating_sub(age_ms);
        }
        let until_ms = now.wall_ms.min(clock.ms).saturating_sub(age_ms);
        // What was stored while the wall clock was behind is younger than it seems.
        if self.clock_behind_ms.load(SeqCst) > until_ms { i64::MIN } else { until_ms }
    }
}
