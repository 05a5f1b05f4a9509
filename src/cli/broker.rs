//! `kerolox broker`: lists the brokers' live settings, changes their retention, and drains them.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use bytesize::ByteSize;
use clap::{ArgGroup, Args, Subcommand};
use serde_json::json;

use super::confirm::Consent;
use super::help::examples;
use super::print::{self, or_dash, row};
use super::retention::{self, Cut, DEFAULT, Override};
use super::{Common, completeness, progress};
use crate::client::{Cluster, OrNone, Scope, no_fields};
use crate::model::broker::{BrokerEdit, BrokerReport};
use crate::model::names::AUTO_CREATE_TOPIC;
use crate::model::queue::{PERM_READ, PERM_WRITE};
use crate::server::config::options;
use crate::wire::{Command as Request, broker_config, request, response};
use crate::words::time;

const DRAIN_POLL: Duration = Duration::from_secs(1);
/// Producers go on sending by their old route for up to this long.
const ROUTE_AGE_MAX: Duration = Duration::from_secs(35);

/// The subcommands of `kerolox broker`.
#[derive(Subcommand)]
pub enum Command {
    /// List the brokers, with their permission and retention
    #[command(after_help = examples(&[
        ("Every broker", "kerolox broker list"),
    ]))]
    List(Common),
    /// Change how long messages are kept. The log keeps the change, and it wins over the flags of `serve`
    Update(Update),
    /// Take a broker out of the producers' routes, so that its consumers can finish
    #[command(after_help = examples(&[
        ("Before it is shut down for good", "kerolox broker drain broker-b --wait"),
    ]))]
    Drain {
        name: String,
        /// Wait until no message has come for 35 s, nothing is pending, and every group has caught up
        #[arg(long)]
        wait: bool,
        #[command(flatten)]
        common: Common,
    },
    /// Put a drained broker back into the producers' routes
    #[command(after_help = examples(&[
        ("It stays after all", "kerolox broker resume broker-b"),
    ]))]
    Resume {
        name: String,
        #[command(flatten)]
        common: Common,
    },
}

/// The arguments of `kerolox broker update`.
#[derive(Args)]
#[command(group = ArgGroup::new("change").required(true).multiple(true), after_help = examples(&[
    ("Keep a week, on every broker", "kerolox broker update --retention 7d"),
    ("Make room on one", "kerolox broker update --broker broker-a --retention-size 200GiB"),
    ("Follow the flag of `serve` again", "kerolox broker update --retention default"),
]))]
pub struct Update {
    /// How long messages are kept, consumed or not, unless their topic has a retention of its own
    #[arg(long, group = "change", value_name = "TIME|default", value_parser = retention::parse)]
    retention: Option<Override>,
    /// Drop the oldest messages, consumed or not, when the log is larger than this
    #[arg(long, group = "change", value_name = "SIZE|none|default", value_parser = retention_size)]
    retention_size: Option<Override>,
    #[command(flatten)]
    consent: Consent,
    #[command(flatten)]
    common: Common,
}

impl Command {
    pub async fn run(self) -> Result<()> {
        match self {
            Command::List(common) => {
                let cluster = common.cluster()?;
                completeness::warn(&cluster, &[]).await;
                list(&cluster, common.json).await
            }
            Command::Update(update) => update.run().await,
            Command::Drain { name, wait, common } => {
                let cluster = set_permission(&common, &name, PERM_READ).await?;
                if wait {
                    await_drained(&cluster).await?;
                }
                list(&cluster, common.json).await
            }
            Command::Resume { name, common } => {
                list(&set_permission(&common, &name, PERM_READ | PERM_WRITE).await?, common.json).await
            }
        }
    }
}

impl Update {
    async fn run(self) -> Result<()> {
        let cluster = self.common.cluster()?;
        cluster.check_change().await?;
        let edit = BrokerEdit {
            retention_ms: self.retention.map(|it| it.0),
            retention_bytes: self.retention_size.map(|it| it.0),
            perm: None,
        };
        let mut reports = reports(&cluster).await?;
        if let Some(new_ms) = edit.retention_ms {
            cut_by(&cluster, &reports, new_ms).await?.confirm(&self.consent)?;
        }
        // The size in the flags of `serve` is not known here, so a return to it may be a cut too.
        reports.retain(|(_, it)| {
            edit.retention_bytes
                .is_some_and(|new| new.is_none_or(|new| new < it.retention_bytes.unwrap_or(u64::MAX)))
        });
        if !reports.is_empty() && self.consent.is_needed() {
            let names = Vec::from_iter(reports.iter().map(|(name, _)| &**name)).join(", ");
            self.consent.ask(&format!("Unless they have a tier, the messages on {names} that are beyond the new size will be deleted for good, consumed or not."))?;
        }
        apply(&cluster, edit).await?;
        list(&cluster, self.common.json).await
    }
}

/// What a new retention would drop from the topics that have none of their own.
async fn cut_by(cluster: &Cluster, reports: &[(String, BrokerReport)], new_ms: Option<u64>) -> Result<Cut> {
    let mut cut = Cut::default();
    for (name, report) in reports {
        let new_ms = new_ms.unwrap_or(report.configured_retention_ms);
        if new_ms < report.retention_ms {
            let broker = cluster.scoped(Scope { broker: Some(name.clone()), ..cluster.scope().clone() });
            for topic in broker.topics().await?.iter().filter(|topic| *topic != AUTO_CREATE_TOPIC) {
                cut.add_topic(&broker, topic, |old| if old.is_own { old.ms } else { new_ms }).await?;
            }
        }
    }
    Ok(cut)
}

/// Returns the view of that one broker.
async fn set_permission(common: &Common, name: &str, perm: u8) -> Result<Cluster> {
    let all = common.cluster()?;
    ensure!(all.scope().covers_name(name), "--broker names another broker than {name}");
    let cluster = all.scoped(Scope { broker: Some(name.to_owned()), ..all.scope().clone() });
    reports(&cluster).await?;
    apply(&cluster, BrokerEdit { perm: Some(perm), ..BrokerEdit::default() }).await?;
    Ok(cluster)
}

async fn apply(cluster: &Cluster, edit: BrokerEdit) -> Result<()> {
    let text = &broker_config::encode_edit(edit);
    let finish = |command: Request<'_>| command.body(text.as_bytes());
    Ok(cluster
        .call_each(cluster.primaries().await?, request::UPDATE_BROKER_CONFIG, finish)
        .await
        .map(drop)?)
}

/// Fails if a broker is not Kerolox, which would ignore our settings and report success.
async fn reports(cluster: &Cluster) -> Result<Vec<(String, BrokerReport)>> {
    let mut reports = Vec::new();
    for (name, address) in cluster.primaries().await? {
        let response = cluster.call_ok(&address, request::BROKER_REPORT, no_fields).await;
        let Some(response) = response.none_if(response::REQUEST_CODE_NOT_SUPPORTED)? else {
            bail!(
                "{name} is not Kerolox, or is an earlier release: name the others with --cluster or --broker"
            );
        };
        reports.push((name, response.json()?));
    }
    Ok(reports)
}

async fn list(cluster: &Cluster, as_json: bool) -> Result<()> {
    let reports = reports(cluster).await?;
    if as_json {
        let values = reports.iter().map(|(name, it)| json!({
            "broker": name, "cluster": it.cluster, "address": it.address, "permission": print::permission(it.settings.perm),
            "retention_ms": it.retention_ms, "retention_bytes": it.retention_bytes,
        }));
        return print::json(&Vec::from_iter(values));
    }
    let rows = reports.iter().map(|(name, it)| {
        let retention = time::in_words(it.retention_ms);
        row![
            name,
            it.cluster,
            it.address,
            print::permission(it.settings.perm),
            retention,
            or_dash(it.retention_bytes.map(ByteSize))
        ]
    });
    print::table(["BROKER", "CLUSTER", "ADDRESS", "PERMISSION", "RETENTION", "RETENTION SIZE"], rows)
}

async fn await_drained(cluster: &Cluster) -> Result<()> {
    #[derive(serde::Deserialize)]
    struct Status {
        table: std::collections::BTreeMap<String, String>,
    }

    let spinner = progress::spinner("Draining");
    let (mut stored, mut quiet_since) = (None, tokio::time::Instant::now());
    loop {
        let (_, address) = cluster.primaries().await?.swap_remove(0);
        let figures = cluster.ask(&address, request::BROKER_STATUS, no_fields).await?.json::<Status>()?.table;
        let figure = |key: &str| figures.get(key).and_then(|value| value.parse::<u64>().ok()).unwrap_or(0);
        if stored.replace(figure("putMessageTimesTotal")) != Some(figure("putMessageTimesTotal")) {
            quiet_since = tokio::time::Instant::now();
        }
        let pending = figure("timerCongestNum") + figure("halfMessageNum");
        let groups = cluster.list_groups().await?.groups;
        let lag: u64 =
            groups.values().flatten().flat_map(|it| &it.report.queues).map(|queue| queue.lag).sum();
        if pending == 0 && lag == 0 && quiet_since.elapsed() >= ROUTE_AGE_MAX {
            return Ok(());
        }
        let quiet = quiet_since.elapsed().as_secs();
        spinner.set_message(format!(
            "Draining: {lag} messages are unread, {pending} are pending, and none has come for {quiet} s"
        ));
        tokio::time::sleep(DRAIN_POLL).await;
    }
}

fn retention_size(text: &str) -> Result<Override, String> {
    Ok(Override(match text {
        DEFAULT => None,
        "none" => Some(u64::MAX),
        _ => Some(
            options::retention_size(text)
                .map_err(|_| "expected a size of 16MiB or more, none, or default")?,
        ),
    }))
}
