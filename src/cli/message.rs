//! `kerolox message`: finds messages by id or key.

use anyhow::{Result, bail};
use clap::Args;
use clap::builder::NonEmptyStringValueParser;
use futures_util::{StreamExt, stream};

use super::help::examples;
use super::{Common, completeness, print, progress, stored};
use crate::client::Cluster;
use crate::client::messages::lookup::{self, Found};
use crate::model::{excerpt, names};
use crate::wire::response;

/// Once this many messages are found, no further topic is searched.
const MESSAGES_MAX: usize = 4 * lookup::MESSAGES_MAX;
/// How many topics are searched at once.
const LOOKUPS_MAX: usize = 16;

/// The arguments of `kerolox message`.
#[derive(Args)]
#[command(after_help = examples(&[
    ("By the id that its producer got, with its retries and dead letters", "kerolox message 7F0000011A2B18B4AAC25D3C9F010003"),
    ("By key", "kerolox message order-1042 --topic orders"),
    ("Send it again", "kerolox message order-1042 --topic orders --json | kerolox send orders --format jsonl"),
]))]
pub struct Message {
    /// A message id (unique key), an offset id, or one of a message's keys
    #[arg(value_name = "ID_OR_KEY", value_parser = NonEmptyStringValueParser::new())]
    wanted: String,
    /// Search this topic alone [default: each in turn, retries and dead letters included]
    #[arg(long)]
    topic: Option<String>,
    #[command(flatten)]
    common: Common,
}

impl Message {
    pub async fn run(self) -> Result<()> {
        let cluster = self.common.cluster()?;
        let topic = self.topic.as_deref();
        let at_offset = lookup::by_offset_id(&cluster, &self.wanted, topic).await?;
        let found = match (at_offset, topic) {
            (Some(message), _) => Found { messages: vec![message], is_cut_short: false },
            (None, Some(topic)) => lookup::by_key(&cluster, topic, &self.wanted).await?,
            (None, None) => self.search_everywhere(&cluster).await?,
        };
        completeness::warn(&cluster, &[]).await;
        if found.messages.is_empty() {
            bail!(
                "no message{} has the id or key {}\nIt may have expired, or be waiting for its time or its transaction. Keys match whole, and by case.",
                topic.map_or(String::new(), |topic| format!(" in topic {topic}")),
                excerpt(&self.wanted)
            );
        }
        for (index, message) in found.messages.iter().enumerate() {
            if self.common.json {
                print::json(&stored::json(message)?)?;
            } else {
                if index > 0 {
                    print::line("")?;
                }
                stored::print_in_full(message)?;
            }
        }
        if found.is_cut_short {
            eprintln!(
                "Warning: there may be more than a lookup returns. `kerolox consume --sql` reads a whole topic."
            );
        }
        Ok(())
    }

    async fn search_everywhere(&self, cluster: &Cluster) -> Result<Found> {
        let mut topics = cluster.topics().await?;
        topics.retain(|it| {
            !names::is_system_topic(it) || names::is_group_topic(it) || it == names::UNDECIDED_TOPIC
        });
        topics.sort_unstable();
        let topics = progress::items(topics.len() as u64, "topics").wrap_iter(topics.into_iter());
        let lookups = stream::iter(topics)
            .map(|topic| async move { lookup::by_key(cluster, &topic, &self.wanted).await });
        let mut lookups = lookups.buffered(LOOKUPS_MAX);
        let mut all = Found::default();
        while let Some(found) = lookups.next().await {
            if all.messages.len() >= MESSAGES_MAX {
                all.is_cut_short = true;
                break;
            }
            let found = match found {
                Err(error) if error.has_code(response::TOPIC_NOT_EXIST) => continue,
                found => found?,
            };
            all.messages.extend(found.messages);
            all.is_cut_short |= found.is_cut_short;
        }
        all.messages.sort_by_key(|message| message.place.store_ms);
        Ok(all)
    }
}
