//! Counts and logs the messages that expire before a group has read them.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::log::TopicId;
use crate::model::Name;
use crate::state::Catalog;

/// A group that keeps losing messages is logged this often.
const LOG_INTERVAL: Duration = Duration::from_secs(60);

/// The counts since the broker began to serve, by group and topic. There is one only where the group has an offset or an
/// origin, so those tables' limits bound this one too.
#[derive(Default)]
pub struct ExpiredUnread(BTreeMap<Name, BTreeMap<TopicId, Count>>);

#[derive(Default)]
struct Count {
    total: u64,
    unlogged: u64,
    logged_at: Option<Instant>,
}

impl ExpiredUnread {
    pub fn add(&mut self, counts: Vec<((Name, TopicId), u64)>) {
        for ((group, topic), messages) in counts {
            let count = self.0.entry(group).or_default().entry(topic).or_default();
            count.total += messages;
            count.unlogged += messages;
        }
    }

    /// Logs what is due, and forgets the topics that have been deleted.
    pub fn handle_second(&mut self, catalog: &Catalog, now: Instant) {
        for (group, topics) in &mut self.0 {
            topics.retain(|&id, count| {
                let Some(topic) = catalog.topic_by_id(id) else { return false };
                if count.unlogged > 0 && count.logged_at.is_none_or(|at| now - at >= LOG_INTERVAL) {
                    let (group, topic, messages) =
                        (&**group, &*topic.name, std::mem::take(&mut count.unlogged));
                    tracing::warn!(
                        group,
                        topic,
                        messages,
                        "messages have expired before the group read them"
                    );
                    count.logged_at = Some(now);
                }
                true
            });
        }
        self.0.retain(|_, topics| !topics.is_empty());
    }

    pub fn forget(&mut self, group: &str) {
        self.0.remove(group);
    }

    /// A group's counts, by the topic's name.
    pub fn of(&self, group: &str, catalog: &Catalog) -> Vec<(Name, u64)> {
        let counts = self.0.get(group).into_iter().flatten();
        counts.filter_map(|(&id, count)| Some((catalog.topic_by_id(id)?.name.clone(), count.total))).collect()
    }
}
