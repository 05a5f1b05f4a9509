//! `kerolox consume`.

use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use clap::{Args, ValueEnum};
use serde_json::json;
use tokio::task::JoinSet;

use super::{Common, print};
use crate::client::{Queue, Received};

const HOLD: Duration = Duration::from_secs(15);

#[derive(Args)]
pub struct Consume {
    topic: String,
    /// Where to start in each queue
    #[arg(long, value_enum, default_value = "first")]
    from: From,
    /// Only messages with one of these tags, such as "a || b"
    #[arg(long, value_name = "TAGS", default_value = "*")]
    tag: String,
    /// Stop after this many messages
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// Stop at the messages that are there now, instead of waiting for more
    #[arg(long)]
    to_end: bool,
    #[command(flatten)]
    common: Common,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum From {
    /// The oldest message that is kept
    First,
    /// The next message to arrive
    Last,
}

impl Consume {
    pub async fn run(self) -> anyhow::Result<()> {
        let cluster = Arc::new(self.common.cluster());
        let mut pulls = JoinSet::new();
        let start_pull = |pulls: &mut JoinSet<_>, queue: Queue, offset: u64, end: u64| {
            let (cluster, tags) = (cluster.clone(), self.tag.clone());
            let hold = if self.to_end { Duration::ZERO } else { HOLD };
            if offset < end {
                pulls.spawn(async move { (cluster.pull(&queue, offset, &tags, hold).await, queue, end) });
            }
        };
        for broker in cluster.describe_topic(&self.topic).await? {
            for range in broker.status.queues.iter().filter(|range| range.id < broker.status.read_queues) {
                let (topic, address) = (self.topic.clone(), broker.address.clone());
                let queue = Queue { topic, broker: broker.broker.clone(), address, id: range.id };
                let offset = if self.from == From::First { range.min_offset } else { range.max_offset };
                start_pull(&mut pulls, queue, offset, if self.to_end { range.max_offset } else { u64::MAX });
            }
        }
        let mut left = self.count.unwrap_or(u64::MAX);
        while let Some(finished) = pulls.join_next().await {
            let (pulled, queue, end) = finished?;
            let pulled = pulled?;
            for message in pulled.messages.iter().filter(|message| message.offset < end) {
                if self.common.json { print_json(&queue, message) } else { print::bytes(&message.body) }?;
                left -= 1;
                if left == 0 {
                    return Ok(());
                }
            }
            start_pull(&mut pulls, queue, pulled.next_offset, end);
        }
        Ok(())
    }
}

fn print_json(queue: &Queue, message: &Received) -> anyhow::Result<()> {
    let property = |name| message.properties.get(name);
    let mut value = json!({
        "id": property("UNIQ_KEY"),
        "topic": queue.topic,
        "broker": queue.broker,
        "queue": queue.id,
        "offset": message.offset,
        "born_ms": message.born_ms,
        "store_ms": message.store_ms,
        "tag": property("TAGS"),
        "properties": message.properties,
    });
    match str::from_utf8(&message.body) {
        Ok(text) => value["body"] = text.into(),
        Err(_) => value["body_base64"] = BASE64_STANDARD.encode(&message.body).into(),
    }
    print::json(&value)
}
