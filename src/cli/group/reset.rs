//! `kerolox group reset`: moves a group's offsets on a topic, or shows what that would do.

use anyhow::Result;
use clap::Args;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};

use crate::cli::Common;
use crate::cli::help::examples;
use crate::cli::print::{self, or_dash, row};
use crate::client::{Cluster, LISTING_REQUESTS, ResetTo, messages};
use crate::words::time;

/// The arguments of `kerolox group reset`.
#[derive(Args)]
#[command(after_help = examples(&[
    ("Read the last two hours again", "kerolox group reset billing --topic orders --to 2h"),
    ("See what skipping the backlog would skip", "kerolox group reset billing --topic orders --to last --dry-run"),
]))]
pub struct Reset {
    name: String,
    #[arg(long)]
    topic: String,
    /// first, last, a time such as 2026-01-31T12:00:00Z (UTC if it has no zone), or an age such as 2h
    #[arg(long, value_name = "WHERE", value_parser = time::place)]
    to: ResetTo,
    /// Show the offsets as they are and as they would be, and change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    common: Common,
}

impl Reset {
    pub async fn run(self) -> Result<()> {
        let (Reset { name, topic, .. }, cluster) = (&self, self.common.cluster()?);
        if self.dry_run {
            return self.preview(&cluster).await;
        }
        let offsets = cluster.reset_group(name, topic, self.to).await?.into_iter();
        if self.common.json {
            let queues = offsets.map(
                |(it, offset)| json!({ "broker": it.broker_name, "queue": it.queue_id, "offset": offset }),
            );
            return print::json(
                &json!({ "group": name, "topic": topic, "queues": Value::from_iter(queues) }),
            );
        }
        print::table(
            ["BROKER", "QUEUE", "NEW OFFSET"],
            offsets.map(|(it, offset)| row![it.broker_name, it.queue_id, offset]),
        )
    }

    async fn preview(&self, cluster: &Cluster) -> Result<()> {
        let Reset { name, topic, .. } = self;
        cluster.check_change().await?;
        cluster.describe_group(name).await?;
        let lookups = stream::iter(messages::spans(cluster, topic).await?).map(async |(queue, held)| {
            let new = match self.to {
                ResetTo::End => held.end,
                ResetTo::Time(time_ms) => messages::offset_at(cluster, &queue, &held, time_ms).await?,
            };
            let old = cluster.stored_offset(name, &queue).await?;
            anyhow::Ok((queue, old.map(|old| old.max(held.start)), new))
        });
        let moves: Vec<_> = lookups.buffered(LISTING_REQUESTS).try_collect().await?;

        let (mut skipped, mut repeated) = (0, 0);
        for (_, old, new) in &moves {
            skipped += old.map_or(0, |old| new.count_from(old));
            repeated += old.map_or(0, |old| old.count_from(*new));
        }
        if self.common.json {
            let queues = moves.iter().map(|(it, old, new)| json!({ "broker": it.broker, "queue": it.id, "old_offset": old, "offset": new }));
            return print::json(&json!({
                "group": name, "topic": topic, "queues": Value::from_iter(queues), "dry_run": true, "skipped": skipped, "repeated": repeated,
            }));
        }
        print::table(
            ["BROKER", "QUEUE", "OFFSET", "NEW OFFSET"],
            moves.iter().map(|(it, old, new)| row![it.broker, it.id, or_dash(*old), new]),
        )?;
        print::line(format!(
            "\nGroup {name} would skip {} and get {repeated} again. Nothing was changed.",
            print::count(skipped, "message")
        ))
    }
}
