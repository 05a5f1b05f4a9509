//! Asks where the topics' queues begin and end, to learn what a run has added and what a drain must read.

use std::collections::HashMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use crate::client::{Cluster, Error, ErrorKind, Queue, messages};
use crate::model::QueueOffset;

const POLL: Duration = Duration::from_millis(100);

/// Each readable queue of some topics, with a range of its offsets. The queues of one broker are next to each other.
pub struct Spans(pub Vec<(Queue, Range<QueueOffset>)>);

impl Spans {
    /// Returns all that the topics hold now.
    pub async fn stored(cluster: &Cluster, topics: &[String]) -> Result<Spans, Error> {
        let mut spans = Vec::new();
        for topic in topics {
            spans.extend(messages::spans(cluster, topic).await?);
        }
        spans.sort_by(|(a, _), (b, _)| a.broker.cmp(&b.broker));
        Ok(Spans(spans))
    }

    /// Returns the offsets that were added after these spans, retained or not. Waits up to `patience` for them to number
    /// `expected`, because Apache's broker acknowledges a message before it indexes it.
    pub async fn growth(
        &self,
        cluster: &Cluster,
        topics: &[String],
        expected: u64,
        patience: Duration,
    ) -> Result<Spans, Error> {
        let ends: HashMap<_, _> = self
            .0
            .iter()
            .map(|(queue, offsets)| ((&queue.broker, &queue.topic, queue.id), offsets.end))
            .collect();
        let give_up_at = Instant::now() + patience;
        loop {
            let mut grown = match Spans::stored(cluster, topics).await {
                Err(error) if may_be_failover(&error) && Instant::now() < give_up_at => {
                    tokio::time::sleep(POLL).await;
                    continue;
                }
                stored => stored?,
            };
            for (queue, offsets) in &mut grown.0 {
                if let Some(&end) = ends.get(&(&queue.broker, &queue.topic, queue.id)) {
                    offsets.start = end;
                }
            }
            if grown.messages() >= expected || Instant::now() > give_up_at {
                return Ok(grown);
            }
            tokio::time::sleep(POLL).await;
        }
    }

    pub fn messages(&self) -> u64 {
        self.0.iter().map(|(_, offsets)| offsets.end.count_from(offsets.start)).sum()
    }
}

/// A topic has no route while its only broker group has no primary.
fn may_be_failover(error: &Error) -> bool {
    error.is_transient() || matches!(error.kind(), ErrorKind::OutcomeUnknown | ErrorKind::NotFound)
}
