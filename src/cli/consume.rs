//! `kerolox consume`: prints a topic's messages without joining a group.

use std::io::{self, IsTerminal};
use std::sync::Arc;

use clap::Args;
use indicatif::ProgressBar;

use super::help::examples;
use super::{Common, completeness, print, progress, stored};
use crate::client::ResetTo;
use crate::client::messages::{Filter, Stored, TopicReader};
use crate::words::time;

/// The arguments of `kerolox consume`.
#[derive(Args)]
#[command(after_help = examples(&[
    ("Watch what arrives", "kerolox consume orders --from last"),
    ("What has come in the last ten minutes", "kerolox consume orders --from 10m --to-end"),
    ("Filter by properties", "kerolox consume orders --to-end --sql \"region = 'eu' AND amount > 100\""),
    ("Save a topic in a form that `send --format jsonl` reads", "kerolox consume orders --to-end --json > orders.jsonl"),
]))]
pub struct Consume {
    topic: String,
    /// Where to start: first, last, a time such as 2026-01-31T12:00:00Z (UTC if it has no zone), or an age such as 2h
    #[arg(long, value_name = "WHERE", default_value = "first", value_parser = time::place)]
    from: ResetTo,
    /// Only messages with one of these tags, such as "a || b"
    #[arg(long, value_name = "TAGS", default_value = "*")]
    tag: String,
    /// Only messages whose properties pass this SQL92 filter
    #[arg(long, value_name = "FILTER", conflicts_with = "tag")]
    sql: Option<String>,
    /// Stop after this many messages
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// Stop at the messages that are there now, instead of waiting for more
    #[arg(long)]
    to_end: bool,
    #[command(flatten)]
    common: Common,
}

impl Consume {
    pub async fn run(self) -> anyhow::Result<()> {
        let cluster = Arc::new(self.common.cluster()?);
        let filter = match &self.sql {
            Some(sql) => Filter::Sql(sql.clone()),
            None => Filter::Tags(self.tag.clone()),
        };
        let mut reader = TopicReader::open(cluster.clone(), &self.topic, filter).await?;
        let from_ms = match self.from {
            ResetTo::End => {
                reader.skip_round();
                0
            }
            ResetTo::Time(time_ms) => {
                reader.skip_to(time_ms).await?;
                time_ms
            }
        };
        let total = reader.offsets_left();
        let bar = if self.to_end {
            progress::unless_printing(|| progress::items(total, "messages"))
        } else {
            ProgressBar::hidden()
        };
        // A broker that is away now is not read, even if it is back by the end.
        let outcome = if self.to_end { completeness::check(&cluster).await } else { Ok(()) };
        let mut left = self.count.unwrap_or(u64::MAX);
        let is_terminal = io::stdout().is_terminal();
        loop {
            while let Some(messages) = reader.next().await? {
                // RocketMQ 4 finds the nearest message, which may be before the time. The time may also be yet to come.
                for message in messages.iter().filter(|message| message.place.store_ms >= from_ms) {
                    self.print(message, is_terminal)?;
                    left -= 1;
                    if left == 0 {
                        return Ok(());
                    }
                }
                bar.set_position(total.saturating_sub(reader.offsets_left()));
            }
            if self.to_end {
                return outcome;
            }
            reader.await_round().await?;
        }
    }

    /// A pipe or a file gets the exact bytes of the body.
    fn print(&self, message: &Stored, is_terminal: bool) -> anyhow::Result<()> {
        if self.common.json {
            print::json(&stored::json(message)?)
        } else if is_terminal {
            print::line(String::from_utf8_lossy(&message.body()?))
        } else {
            print::raw(&[&message.body()?[..], b"\n"].concat())
        }
    }
}
