//! `kerolox topic update`: changes a topic's settings, and leaves its queues as they are.

use anyhow::Result;
use clap::{ArgGroup, Args, ValueEnum};
use serde_json::json;

use crate::cli::confirm::Consent;
use crate::cli::help::examples;
use crate::cli::retention::{self, Cut, Override};
use crate::cli::{Common, print};
use crate::model::queue::{PERM_READ, PERM_WRITE};
use crate::words::time;

/// The arguments of `kerolox topic update`.
#[derive(Args)]
#[command(group = ArgGroup::new("change").required(true).multiple(true), after_help = examples(&[
    ("Keep its messages for a year", "kerolox topic update orders --retention 365d"),
    ("See how many unread messages a cut would drop", "kerolox topic update orders --retention 1h --dry-run"),
    ("Send producers away, and let consumers finish", "kerolox topic update orders --permission read"),
    ("Open it again", "kerolox topic update orders --permission read-write"),
]))]
pub struct Update {
    name: String,
    /// What clients may do with it
    #[arg(long, value_enum, group = "change")]
    permission: Option<Permission>,
    /// How long its messages are kept, consumed or not. The default is the broker's retention
    #[arg(long, group = "change", value_name = "TIME|default", value_parser = retention::parse)]
    retention: Option<Override>,
    /// Say how many messages the new retention would drop, and change nothing
    #[arg(long, requires = "retention")]
    dry_run: bool,
    #[command(flatten)]
    consent: Consent,
    #[command(flatten)]
    common: Common,
}

/// The values of `--permission`. RocketMQ's numbers for them are taken too.
#[derive(Clone, Copy, ValueEnum)]
enum Permission {
    #[value(alias = "6")]
    ReadWrite,
    #[value(alias = "4")]
    Read,
    #[value(alias = "2")]
    Write,
    #[value(alias = "0")]
    None,
}

impl Permission {
    fn bits(self) -> u8 {
        match self {
            Permission::ReadWrite => PERM_READ | PERM_WRITE,
            Permission::Read => PERM_READ,
            Permission::Write => PERM_WRITE,
            Permission::None => 0,
        }
    }
}

impl Update {
    pub async fn run(self) -> Result<()> {
        let (name, cluster) = (&self.name, self.common.cluster()?);
        let (perm, retention_ms) = (self.permission.map(Permission::bits), self.retention.map(|it| it.0));
        let mut cut = Cut::default();
        if let Some(new_ms) = retention_ms {
            cluster.check_change().await?;
            cut.add_topic(&cluster, name, |old| new_ms.unwrap_or(old.broker_ms)).await?;
        }
        if self.dry_run && self.common.json {
            return print::json(&json!({ "topic": name, "cut": cut, "dry_run": true }));
        } else if self.dry_run {
            return print::line(format!("{}\nNothing was changed.", cut.in_words()));
        }
        cut.confirm(&self.consent)?;
        let brokers = cluster.edit_topic(name, perm, retention_ms).await?;
        let permission = perm.map(print::permission);
        if self.common.json {
            return print::json(
                &json!({ "topic": name, "permission": permission, "retention_ms": retention_ms, "cut": cut, "brokers": brokers }),
            );
        }
        let retention = retention_ms.map(|ms| {
            ms.map_or("the broker's retention".into(), |ms| format!("a retention of {}", time::in_words(ms)))
        });
        let settings =
            Vec::from_iter(permission.map(|it| format!("the permission {it}")).into_iter().chain(retention));
        print::line(format!("Topic {name} has {} on {}.", settings.join(" and "), brokers.join(", ")))
    }
}
