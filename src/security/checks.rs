//! The checks from which a front end builds its rule for each request. Each error names the right that is lacking.

use super::{Account, ClusterRight, Right, is_granted};
use crate::model::Result;

impl Account {
    pub fn on_topic(&self, right: Right, topic: &str) -> Result<()> {
        if self.may(right, topic) { Ok(()) } else { Err(self.lacks_named(right, "topic", topic)) }
    }

    pub fn on_group(&self, right: Right, group: &str) -> Result<()> {
        if is_granted(&self.groups, right, group) {
            Ok(())
        } else {
            Err(self.lacks_named(right, "group", group))
        }
    }

    pub fn on_cluster(&self, right: ClusterRight) -> Result<()> {
        if self.has(right) { Ok(()) } else { Err(self.lacks(right.name(), "the cluster")) }
    }

    /// Whether it may see the topic's settings and offsets, which is less than to read its messages.
    pub fn see_topic(&self, topic: &str) -> Result<()> {
        let may_anyway = self.has(ClusterRight::Monitor) || is_granted(&self.topics, Right::Send, topic);
        if may_anyway { Ok(()) } else { self.on_topic(Right::Consume, topic) }
    }

    pub fn see_group(&self, group: &str) -> Result<()> {
        if self.has(ClusterRight::Monitor) { Ok(()) } else { self.on_group(Right::Consume, group) }
    }

    pub fn join<'a>(&self, group: &str, mut topics: impl Iterator<Item = &'a str>) -> Result<()> {
        self.on_group(Right::Consume, group)?;
        topics.try_for_each(|topic| self.on_topic(Right::Consume, topic))
    }

    /// Whoever consumes anything may reply. A reply is stored too, so under another topic it is also a send.
    pub fn reply(&self, topic: &str, reply_topic: &str) -> Result<()> {
        if self.topics[Right::Consume as usize].is_empty() && self.topics[Right::Admin as usize].is_empty() {
            self.on_topic(Right::Send, reply_topic)?;
        }
        if topic == reply_topic { Ok(()) } else { self.on_topic(Right::Send, topic) }
    }
}
