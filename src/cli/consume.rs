//! `kerolox consume`: prints a topic's messages without joining a group.

use std::io::{self, IsTerminal};
use std::sync::Arc;

use clap::{Args, ValueEnum};
use indicatif::ProgressBar;

use super::help::examples;
use super::{Common, completeness, print, progress, stored};
use crate::client::messages::{Filter, Stored, TopicReader};

/// The arguments of `kerolox consume`.
#[derive(Args)]
#[command(after_help = examples(&[
    ("Watch what arrives", "kerolox consume orders --from last"),
    ("Filter by properties", "kerolox consume orders --to-end --sql \"region = 'eu' AND amount > 100\""),
    ("Save a topic in a form that `send --format jsonl` reads", "kerolox consume orders --to-end --json > orders.jsonl"),
]))]
pub struct Consume {
    topic: String,
    /// Where to start in each queue
    #[arg(long, value_enum, default_value = "first")]
    from: Start,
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

/// The values of `--from`.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Start {
    /// The oldest message that is kept
    First,
    /// The next message to arrive
    Last,
}

impl Consume {
    pub async fn run(self) -> anyhow::Result<()> {
        let cluster = Arc::new(self.common.cluster()?);
        let filter = match &self.sql {
            Some(sql) => Filter::Sql(sql.clone()),
            None => Filter::Tags(self.tag.clone()),
        };
        let mut reader = TopicReader::open(cluster.clone(), &self.topic, filter).await?;
        if self.from == Start::Last {
            reader.skip_round();
        }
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
                for message in &messages {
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
