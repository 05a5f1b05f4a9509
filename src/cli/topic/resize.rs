//! `kerolox topic resize`: starts a resize, and can follow it to its end or force it.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use clap::Args;
use serde_json::json;

use super::status;
use crate::cli::help::examples;
use crate::cli::{Common, print, progress};
use crate::client::{BrokerTopic, Cluster, Error};
use crate::model::Phase;
use crate::words;

const POLL: Duration = Duration::from_millis(500);
/// A resize outlives a restart of its broker, so waiting for one does too.
const OUTAGE_MAX: Duration = Duration::from_secs(60);

/// The arguments of `kerolox topic resize`.
#[derive(Args)]
#[command(after_help = examples(&[
    ("Grow, and watch it happen", "kerolox topic resize orders --queues 16 --wait"),
    ("Shrink, once every group has finished the queues that go", "kerolox topic resize orders --queues 2"),
]))]
pub struct Resize {
    name: String,
    /// The new number of queues on each broker
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    queues: i64,
    /// Show the progress until the resize has ended. Interrupting this does not stop the resize
    #[arg(long)]
    wait: bool,
    /// Retire queues that groups have not finished. They lose those messages
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    common: Common,
}

impl Resize {
    pub async fn run(self) -> Result<()> {
        let cluster = self.common.cluster()?;
        let name = &self.name;
        let before = cluster.describe_topic(name).await?;
        cluster.resize_topic(name, self.queues, false).await?;
        let mut brokers = cluster.describe_topic(name).await?;
        let warnings = [self.reordered_groups(&before), status::idle_members(&cluster, &brokers)].concat();
        for warning in &warnings {
            eprintln!("Warning: {warning}");
        }

        let mut given_up = Vec::new();
        if self.force {
            // Writes to the retiring queues have stopped, so these figures can only fall.
            brokers = self.follow(&cluster, |phase| matches!(phase, Phase::Draining | Phase::Steady)).await?;
            given_up.extend(brokers.iter().flat_map(|broker| broker.status.blockers.clone()));
            for blocker in &given_up {
                let messages = print::count(blocker.messages, "message");
                eprintln!("Forcing: {} gives up {messages}.", words::topic::who(blocker));
            }
            cluster.resize_topic(name, self.queues, true).await?;
        }
        if self.wait || self.force {
            brokers = self.follow(&cluster, |phase| phase == Phase::Steady).await?;
        }
        let is_done = brokers.iter().all(|broker| broker.status.phase == Phase::Steady);
        let queues = print::count(self.queues as u64, "queue");
        if self.common.json {
            print::json(
                &json!({ "topic": name, "done": is_done, "given_up": given_up, "warnings": warnings, "brokers": brokers }),
            )
        } else if is_done {
            print::line(format!("Topic {name} has {queues}."))
        } else {
            print::line(format!(
                "Topic {name} is on its way to {queues}. Follow it with `kerolox topic describe {name}`."
            ))
        }
    }

    /// Reports each change of progress on standard error, until every broker is in a phase that `is_reached`.
    async fn follow(
        &self,
        cluster: &Cluster,
        is_reached: impl Fn(Phase) -> bool,
    ) -> Result<Vec<BrokerTopic>> {
        let mut shown = String::new();
        let mut heard_at = Instant::now();
        let spinner = progress::spinner("Resizing");
        loop {
            let progress = match cluster.describe_topic(&self.name).await {
                Ok(brokers) => {
                    let mut targets = brokers.iter().map(|broker| broker.status.target_read_queues);
                    if let Some(other) = targets.find(|&target| i64::from(target) != self.queues) {
                        let other = print::count(other, "queue");
                        bail!("someone has given topic {} another target, {other}", self.name);
                    } else if brokers.iter().all(|broker| is_reached(broker.status.phase)) {
                        return Ok(brokers);
                    }
                    heard_at = Instant::now();
                    brokers.iter().map(progress).collect::<Vec<_>>().join("\n")
                }
                Err(Error::Unreachable { .. } | Error::Lost(_)) if heard_at.elapsed() < OUTAGE_MAX => {
                    "The broker cannot be reached; it will carry on when it is back.".into()
                }
                Err(error) => return Err(error.into()),
            };
            if progress != shown {
                if spinner.is_hidden() {
                    eprintln!("{progress}");
                }
                spinner.set_message(progress.clone());
                shown = progress;
            }
            tokio::time::sleep(POLL).await;
        }
    }

    /// Returns a warning for each orderly group whose keys this resize can put out of order.
    fn reordered_groups(&self, before: &[BrokerTopic]) -> Vec<String> {
        let statuses = before.iter().map(|broker| &broker.status);
        let moved = statuses
            .filter(|status| status.slots.is_none() && i64::from(status.target_active_queues) != self.queues);
        let orderly: BTreeSet<_> =
            moved.flat_map(|status| &status.groups).filter(|g| g.orderly).map(|g| &g.group).collect();
        let warning = |group| {
            format!(
                "group {group} is orderly, but topic {} was not created --ordered, so keys may arrive out of order",
                self.name
            )
        };
        orderly.into_iter().map(warning).collect()
    }
}

fn progress(BrokerTopic { broker, status, .. }: &BrokerTopic) -> String {
    let blockers = status.blockers.iter().map(|blocker| format!("\n  {}", words::topic::blocker(blocker)));
    format!("{broker}: {}{}", words::topic::phase(status), blockers.collect::<String>())
}
