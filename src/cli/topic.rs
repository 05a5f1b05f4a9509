//! `kerolox topic`.

use anyhow::bail;
use clap::Subcommand;
use serde_json::json;

use super::{Common, print};
use crate::client::Cluster;
use crate::wire::code::response;
use crate::wire::names;

#[derive(Subcommand)]
pub enum Command {
    /// Create a topic on every broker
    Create {
        name: String,
        /// Queues on each broker. Each member of a consumer group needs one of its own
        #[arg(long, value_name = "N", default_value_t = 8)]
        queues: u32,
        #[command(flatten)]
        common: Common,
    },
    /// List the topics
    List {
        /// Include retry, dead-letter and system topics
        #[arg(long)]
        all: bool,
        #[command(flatten)]
        common: Common,
    },
    /// Show a topic's queues and their offsets
    Describe {
        name: String,
        #[command(flatten)]
        common: Common,
    },
    /// Delete a topic with its messages and offsets
    Delete {
        name: String,
        #[command(flatten)]
        common: Common,
    },
}

impl Command {
    pub async fn run(self) -> anyhow::Result<()> {
        match self {
            Command::Create { name, queues, common } => {
                create(&common.cluster(), &name, queues, common.json).await
            }
            Command::List { all, common } => list(&common.cluster(), all, common.json).await,
            Command::Describe { name, common } => describe(&common.cluster(), &name, common.json).await,
            Command::Delete { name, common } => {
                let brokers = common.cluster().delete_topic(&name).await?;
                if common.json {
                    return print::json(&json!({ "topic": name, "brokers": brokers }));
                }
                print::line(format!("Deleted topic {name} from {}.", brokers.join(", ")))
            }
        }
    }
}

/// Running it again is harmless, and finishes a creation that reached only some brokers.
async fn create(cluster: &Cluster, name: &str, queues: u32, json: bool) -> anyhow::Result<()> {
    let existing = match cluster.route(name).await {
        Err(error) if error.has_code(response::TOPIC_NOT_EXIST) => Vec::new(),
        route => route?.queue_datas,
    };
    if let Some(other) = existing.iter().find(|data| data.queues.read_queue_nums != queues) {
        bail!("topic {name} exists already, with {}", print::count(other.queues.read_queue_nums, "queue"));
    }
    let brokers = cluster.put_topic(name, queues).await?;
    if json {
        return print::json(&json!({ "topic": name, "queues": queues, "brokers": brokers }));
    }
    let outcome = if existing.len() == brokers.len() { "exists already" } else { "created" };
    print::line(format!(
        "Topic {name} {outcome}, with {} on {}.",
        print::count(queues, "queue"),
        brokers.join(", ")
    ))
}

async fn list(cluster: &Cluster, all: bool, json: bool) -> anyhow::Result<()> {
    let mut names = cluster.topics().await?;
    names.retain(|name| all || !names::is_system_topic(name));
    names.sort_unstable();
    let mut rows = Vec::new();
    for name in names {
        let offers = match cluster.route(&name).await {
            Err(error) if error.has_code(response::TOPIC_NOT_EXIST) => continue,
            route => route?.queue_datas,
        };
        let queues: u64 = offers.iter().map(|offer| u64::from(offer.queues.read_queue_nums)).sum();
        rows.push((name, queues, offers.into_iter().map(|offer| offer.broker_name).collect::<Vec<_>>()));
    }
    if json {
        let row = |(topic, queues, brokers)| json!({ "topic": topic, "queues": queues, "brokers": brokers });
        return print::json(&rows.into_iter().map(row).collect::<Vec<_>>());
    }
    let row =
        |(name, queues, brokers): (String, u64, Vec<String>)| [name, queues.to_string(), brokers.join(", ")];
    print::table(["TOPIC", "QUEUES", "BROKERS"], rows.into_iter().map(row))
}

async fn describe(cluster: &Cluster, name: &str, json: bool) -> anyhow::Result<()> {
    let brokers = cluster.describe_topic(name).await?;
    if json {
        return print::json(&json!({ "topic": name, "brokers": brokers }));
    }
    for broker in brokers {
        let counts = format!("{} read and {} write queues", broker.read_queues, broker.write_queues);
        print::line(format!("Topic {name} on {} ({}): {counts}\n", broker.broker, broker.address))?;
        let rows = broker.queues.iter().map(|queue| {
            let [id, messages, min, max] = [
                queue.id.into(),
                queue.max_offset.saturating_sub(queue.min_offset),
                queue.min_offset,
                queue.max_offset,
            ]
            .map(|number| number.to_string());
            [id, messages, min, max, print::time(queue.last_store_ms)]
        });
        print::table(["QUEUE", "MESSAGES", "MIN OFFSET", "MAX OFFSET", "LAST MESSAGE"], rows)?;
    }
    Ok(())
}
