//! Parses a new retention, and says how many unread messages it would drop.

use std::collections::BTreeMap;

use anyhow::Result;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Serialize;

use super::confirm::Consent;
use super::print;
use crate::client::{BrokerTopic, Cluster, LISTING_REQUESTS, messages};
use crate::model::topic_status::RetentionStatus;
use crate::server::config::options;
use crate::words::time;

pub const DEFAULT: &str = "default";

/// A setting's new value. `None` leaves it to the default again.
#[derive(Clone, Copy)]
pub struct Override(pub Option<u64>);

/// Parses a time into milliseconds, or the word `default`.
pub fn parse(text: &str) -> Result<Override, String> {
    if text == DEFAULT {
        return Ok(Override(None));
    }
    Ok(Override(Some(options::retention(text)?.as_millis().try_into().unwrap_or(u64::MAX))))
}

/// What a shorter retention would drop at once.
#[derive(Default, Serialize)]
pub struct Cut {
    pub dropped: u64,
    /// How many of those each clustering group has not read.
    pub unread: BTreeMap<String, u64>,
}

impl Cut {
    /// Adds one topic. `new_ms` gives its new retention on a broker, from the one that it has there.
    pub async fn add_topic(
        &mut self,
        cluster: &Cluster,
        topic: &str,
        new_ms: impl Fn(&RetentionStatus) -> u64,
    ) -> Result<()> {
        for broker in cluster.describe_topic(topic).await? {
            if let Some(old) = &broker.status.retention
                && new_ms(old) < old.ms
            {
                self.add_queues(cluster, topic, &broker, time::now_ms().saturating_sub_unsigned(new_ms(old)))
                    .await?;
            }
        }
        Ok(())
    }

    async fn add_queues(
        &mut self,
        cluster: &Cluster,
        topic: &str,
        broker: &BrokerTopic,
        before_ms: i64,
    ) -> Result<()> {
        let lookups = stream::iter(broker.readable_queues(topic)).map(async |(queue, held)| {
            let kept_from = messages::offset_at(cluster, &queue, &held, before_ms).await?;
            let mut unread = Vec::new();
            for group in
                broker.status.groups.iter().filter(|group| !group.broadcast && kept_from > held.start)
            {
                let offset = cluster.stored_offset(&group.group, &queue).await?.unwrap_or_default();
                unread.push((&group.group, kept_from.count_from(offset.max(held.start))));
            }
            anyhow::Ok((kept_from.count_from(held.start), unread))
        });
        for (dropped, unread) in lookups.buffered(LISTING_REQUESTS).try_collect::<Vec<_>>().await? {
            self.dropped += dropped;
            for (group, messages) in unread.into_iter().filter(|(_, messages)| *messages > 0) {
                *self.unread.entry(group.clone()).or_default() += messages;
            }
        }
        Ok(())
    }

    pub fn in_words(&self) -> String {
        let mut text = format!("The new retention drops {} for good.", print::count(self.dropped, "message"));
        if self.unread.is_empty() && self.dropped > 0 {
            text.push_str(" No group is known to be waiting for them.");
        }
        for (group, messages) in &self.unread {
            text.push_str(&format!("\nGroup {group} has not read {messages} of them."));
        }
        text
    }

    /// Says what will be dropped, if anything will, and asks if there is somebody to ask.
    pub fn confirm(&self, consent: &Consent) -> Result<()> {
        if self.dropped > 0 && consent.is_needed() {
            consent.ask(&self.in_words())?;
        } else if self.dropped > 0 {
            eprintln!("{}", print::escaped_lines(&self.in_words()));
        }
        Ok(())
    }
}
