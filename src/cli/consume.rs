//! `kerolox consume`.

use std::io::{self, IsTerminal};
use std::sync::Arc;
use std::time::Duration;

use clap::{Args, ValueEnum};
use indicatif::ProgressBar;
use tokio::task::JoinSet;

use super::help::examples;
use super::{Common, print, progress, stored};
use crate::client::Queue;
use crate::client::messages::{self, Filter, Stored};

const HOLD: Duration = Duration::from_secs(15);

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
    from: From,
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

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum From {
    /// The oldest message that is kept
    First,
    /// The next message to arrive
    Last,
}

impl Consume {
    /// Each queue has one pull in flight, or one answer waiting to be printed.
    pub async fn run(self) -> anyhow::Result<()> {
        let cluster = Arc::new(self.common.cluster()?);
        let filter = self.sql.clone().map_or_else(|| Filter::Tags(self.tag.clone()), Filter::Sql);
        let mut pulls = JoinSet::new();
        let start_pull = |pulls: &mut JoinSet<_>, queue: Queue, offset: u64, end: u64| {
            let (cluster, filter) = (cluster.clone(), filter.clone());
            let hold = if self.to_end { Duration::ZERO } else { HOLD };
            if offset < end {
                pulls.spawn(async move {
                    (messages::read(&cluster, &queue, offset, &filter, hold).await, queue, offset..end)
                });
            }
        };
        let mut total = 0;
        for (queue, held) in messages::spans(&cluster, &self.topic).await? {
            let offset = if self.from == From::First { held.start } else { held.end };
            total += held.end.saturating_sub(offset);
            start_pull(&mut pulls, queue, offset, if self.to_end { held.end } else { u64::MAX });
        }
        let bar = if self.to_end {
            progress::unless_printing(|| progress::items(total, "messages"))
        } else {
            ProgressBar::hidden()
        };
        let (mut left, is_terminal) = (self.count.unwrap_or(u64::MAX), io::stdout().is_terminal());
        while let Some(finished) = pulls.join_next().await {
            let (pulled, queue, asked) = finished?;
            let (messages, next) = pulled?;
            for message in messages.iter().filter(|message| message.place.queue_offset < asked.end) {
                self.print(message, is_terminal)?;
                left -= 1;
                if left == 0 {
                    return Ok(());
                }
            }
            bar.inc(next.min(asked.end).saturating_sub(asked.start));
            start_pull(&mut pulls, queue, next, asked.end);
        }
        Ok(())
    }

    /// A pipe or a file gets the very bytes of the body.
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
