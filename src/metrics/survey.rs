//! The raw counts from which an [`Overview`] is made.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::overview::{Messages, Overview, TopicRow};
use crate::log::TopicId;
use crate::model::{Blocker, Name};

/// What the shards fill in one after another, and the coordinator last. It leaves the work that grows with the number of
/// topics to [`Survey::into_overview`], which runs on the thread that has asked.
#[derive(Default)]
pub struct Survey {
    /// It lacks the topics and the groups' lags.
    pub overview: Overview,
    pub messages: FxHashMap<TopicId, Messages>,
    /// How many of a topic's retained messages each group has passed.
    pub consumed: BTreeMap<Name, BTreeMap<TopicId, u64>>,
    /// The messages stored in a second, for the topics that have a meter.
    pub rates: BTreeMap<TopicId, f64>,
    /// There has been room for all meters, so a topic without one has stored nothing.
    pub has_all_rates: bool,
    pub blockers: BTreeMap<TopicId, Vec<Blocker>>,
}

impl Survey {
    pub fn into_overview(self) -> Overview {
        let Survey { mut overview, messages, mut consumed, rates, has_all_rates, mut blockers } = self;
        let catalog = &overview.catalog;
        let messages_of = |id| messages.get(&id).copied().unwrap_or_default();
        let topics = catalog.topics().map(|(id, topic)| TopicRow {
            id,
            name: topic.name.clone(),
            read_queues: topic.read_queues,
            target_queues: topic.target.read_queues,
            phase: topic.phase(),
            blockers: blockers.remove(&id).unwrap_or_default(),
            messages: messages_of(id),
            per_second: rates.get(&id).copied().or(has_all_rates.then_some(0.0)),
        });
        overview.topics = topics.collect();
        for group in &mut overview.groups {
            let mut passed = consumed.remove(&group.name).unwrap_or_default();
            for id in catalog.subscribed_topics(&group.name) {
                passed.entry(id).or_default();
            }
            let lags = passed.into_iter().filter_map(|(id, passed)| {
                Some((catalog.topic_by_id(id)?.name.clone(), messages_of(id).routed.saturating_sub(passed)))
            });
            group.lags = lags.collect();
        }
        overview
    }
}
