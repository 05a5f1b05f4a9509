//! `kerolox topic`: creates, updates, resizes, lists, describes and deletes topics.

mod resize;
mod status;
mod update;

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use clap::{Subcommand, ValueEnum};
use serde_json::json;

use super::help::examples;
use super::print::{self, row};
use super::retention::{self, Override};
use super::{Common, Deletion, Named, completeness, progress};
use crate::model::names;
use crate::wire::response;
use crate::wire::route::MESSAGE_TYPE;
use crate::words::time;

/// The subcommands of `kerolox topic`.
#[derive(Subcommand)]
pub enum Command {
    /// Create a topic on every broker of a cluster
    #[command(after_help = examples(&[
        ("For up to 16 consumers in a group", "kerolox topic create orders --queues 16"),
        ("With each key's order kept across resizes", "kerolox topic create ledger --queues 4 --ordered"),
    ]))]
    Create {
        name: String,
        /// Queues on each broker. Each member of a consumer group needs one of its own
        #[arg(long, value_name = "N", default_value_t = 8, allow_negative_numbers = true)]
        queues: i64,
        /// Keep each key's order across any resize. The topic then lives on one broker
        #[arg(long)]
        ordered: bool,
        /// The write queues that an ordered topic shows to producers, and so the most queues that it can ever have
        #[arg(
            long,
            value_name = "N",
            default_value_t = 64,
            requires = "ordered",
            allow_negative_numbers = true
        )]
        slots: i64,
        /// The one type of message that gRPC producers may send to it [default: mixed]
        #[arg(long, value_enum, value_name = "TYPE", ignore_case = true)]
        message_type: Option<MessageType>,
        /// How long its messages are kept, consumed or not [default: the broker's retention]
        #[arg(long, value_name = "TIME", value_parser = retention::parse)]
        retention: Option<Override>,
        #[command(flatten)]
        common: Common,
    },
    /// Change a topic's retention, or open or close it to producers and to consumers
    Update(update::Update),
    /// Change a live topic's queue count, up or down, without losing a message
    Resize(resize::Resize),
    /// List the topics
    #[command(after_help = examples(&[
        ("The applications' topics", "kerolox topic list"),
        ("Every topic's name, for a script", "kerolox topic list --all --json | jq -r '.[].topic'"),
    ]))]
    List {
        /// Include retry, dead-letter and system topics
        #[arg(long)]
        all: bool,
        #[command(flatten)]
        common: Common,
    },
    /// Show a topic's queues, its groups, and who holds up its resize
    #[command(after_help = examples(&[
        ("Each queue's offsets", "kerolox topic describe orders"),
    ]))]
    Describe(Named),
    /// Delete a topic with its messages and offsets
    #[command(after_help = examples(&[
        ("At once, and for good", "kerolox topic delete orders"),
    ]))]
    Delete(Deletion),
}

/// RocketMQ's types of message. A value's comment is its text in `--help`.
#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum MessageType {
    /// With no message group, delivery time or transaction
    Normal,
    /// With a message group
    Fifo,
    /// With a delivery time
    Delay,
    /// Part of a transaction
    Transaction,
    /// All of these
    Mixed,
}

impl Command {
    pub async fn run(self) -> Result<()> {
        match self {
            Command::Create { name, queues, ordered, slots, message_type, retention, common } => {
                create(
                    &common,
                    &name,
                    queues,
                    ordered.then_some(slots),
                    message_type,
                    retention.and_then(|it| it.0),
                )
                .await
            }
            Command::Update(command) => command.run().await,
            Command::Resize(command) => command.run().await,
            Command::List { all, common } => list(&common, all).await,
            Command::Describe(Named { name, common }) => describe(&common, &name).await,
            Command::Delete(deletion) => delete(deletion).await,
        }
    }
}

async fn delete(Deletion { name, consent, common }: Deletion) -> Result<()> {
    let cluster = common.cluster()?;
    if consent.is_needed() {
        cluster.check_change().await?;
        let brokers = cluster.describe_topic(&name).await?;
        let queues = brokers.iter().flat_map(|broker| &broker.status.queues);
        let messages =
            print::count(queues.map(|it| it.max_offset.count_from(it.min_offset)).sum::<u64>(), "message");
        let groups: BTreeSet<_> =
            brokers.iter().flat_map(|broker| &broker.status.groups).map(|it| it.group.to_string()).collect();
        let readers = if groups.is_empty() {
            String::new()
        } else {
            format!(" and the offsets of {}", Vec::from_iter(groups).join(", "))
        };
        let hosts = Vec::from_iter(brokers.iter().map(|it| &*it.broker)).join(", ");
        consent
            .ask(&format!("This deletes topic {name} from {hosts} for good, with {messages}{readers}."))?;
    }
    let brokers = cluster.delete_topic(&name).await?;
    if common.json {
        return print::json(&json!({ "topic": name, "brokers": brokers }));
    }
    print::line(format!("Deleted topic {name} from {}.", brokers.join(", ")))
}

/// Creates a topic, which is ordered if it has `slots`. Running this again is harmless, and finishes a creation that
/// reached only some brokers.
async fn create(
    common: &Common,
    name: &str,
    queues: i64,
    slots: Option<i64>,
    kind: Option<MessageType>,
    retention_ms: Option<u64>,
) -> Result<()> {
    let cluster = common.cluster()?;
    cluster.check_change().await?;
    let existing = match cluster.describe_topic(name).await {
        Err(error) if error.has_code(response::TOPIC_NOT_EXIST) => Vec::new(),
        brokers => brokers?,
    };
    for status in existing.iter().map(|broker| &broker.status) {
        if [status.target_read_queues, status.target_active_queues].map(i64::from) != [queues; 2] {
            let count = print::count(status.target_read_queues, "queue");
            bail!("topic {name} exists already, with {count}: change that with `kerolox topic resize`");
        } else if slots.is_none() && status.slots.is_some() {
            bail!("topic {name} exists already, and is ordered");
        } else if let (Some(new_ms), Some(old)) = (retention_ms, &status.retention)
            && new_ms != old.ms
            && (old.is_own || status.queues.iter().any(|it| it.last_store_ms.is_some()))
        {
            let retention = time::in_words(old.ms);
            bail!(
                "topic {name} exists already, with a retention of {retention}: change that with `kerolox topic update`"
            );
        }
    }
    let attributes = kind.map(|kind| format!("+{MESSAGE_TYPE}={}", format!("{kind:?}").to_uppercase()));
    let brokers = match slots {
        Some(slots) => cluster.put_ordered_topic(name, queues, slots).await?,
        None => cluster.put_topic_with(name, queues, attributes.as_deref().unwrap_or_default()).await?,
    };
    if let (Some(_), Some(attributes)) = (slots, &attributes) {
        // The request that creates an ordered topic has no attributes.
        cluster.put_topic_with(name, queues, attributes).await?;
    }
    if retention_ms.is_some() {
        cluster.edit_topic(name, None, Some(retention_ms)).await?;
    }
    if common.json {
        return print::json(&json!({ "topic": name, "queues": queues, "slots": slots, "brokers": brokers }));
    }
    let outcome = if existing.len() == brokers.len() { "exists already" } else { "created" };
    let queues = print::count(queues as u64, "queue");
    let slots = slots.map_or(String::new(), |n| format!(", ordered over {n} slots,"));
    print::line(format!("Topic {name} {outcome}, with {queues}{slots} on {}.", brokers.join(", ")))
}

async fn list(common: &Common, all: bool) -> Result<()> {
    let cluster = common.cluster()?;
    let spinner = progress::spinner("Listing the topics");
    let is_wanted: fn(&str) -> bool = if all { |_| true } else { |name| !names::is_system_topic(name) };
    let mut values = Vec::new();
    let mut rows = Vec::new();
    for (name, offers) in cluster.topic_routes(is_wanted).await? {
        let queues: u64 = offers.iter().map(|offer| u64::from(offer.queues.read_queue_nums)).sum();
        let brokers: Vec<_> = offers.into_iter().map(|offer| offer.broker_name).collect();
        values.push(json!({ "topic": name, "queues": queues, "brokers": brokers }));
        rows.push(row![name, queues, brokers.join(", ")]);
    }
    drop(spinner);
    completeness::warn(&cluster, &[]).await;
    if common.json { print::json(&values) } else { print::table(["TOPIC", "QUEUES", "BROKERS"], rows) }
}

async fn describe(common: &Common, name: &str) -> Result<()> {
    let cluster = common.cluster()?;
    let brokers = cluster.describe_topic(name).await?;
    completeness::warn(&cluster, &[]).await;
    let warnings = status::idle_members(&cluster, &brokers);
    if common.json {
        return print::json(&json!({ "topic": name, "brokers": brokers, "warnings": warnings }));
    }
    for broker in &brokers {
        status::print_in_full(name, broker)?;
    }
    warnings.iter().try_for_each(|warning| print::line(format!("\nWarning: {warning}")))
}
