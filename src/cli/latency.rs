//! `kerolox latency`: shows how long each stage of a send and of a pull takes inside the brokers.

use std::io::{self, IsTerminal};
use std::time::Duration;

use anyhow::{Result, bail};
use clap::Args;
use serde_json::{Value, json};

use super::Common;
use super::help::examples;
use super::print::{self, row};
use crate::client::Cluster;
use crate::metrics::latency::WINDOW_MAX;
use crate::model::LatencyReport;
use crate::wire::{request, response};
use crate::words;

const REFRESH: Duration = Duration::from_secs(1);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

/// The arguments of `kerolox latency`.
#[derive(Args)]
#[command(after_help = examples(&[
    ("Watch the last 10 s, refreshed every second", "kerolox latency"),
    ("Show the last minute once", "kerolox latency --window 1m --once"),
    ("Print a line every second, for a script", "kerolox latency --json"),
]))]
pub struct Latency {
    /// How far back to look, from 1s to 1m
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = window)]
    window: Duration,
    /// Show it once, instead of every second until interrupted
    #[arg(long)]
    once: bool,
    #[command(flatten)]
    common: Common,
}

impl Latency {
    pub async fn run(self) -> Result<()> {
        let cluster = self.common.cluster()?;
        loop {
            let brokers = self.ask(&cluster).await?;
            if self.common.json {
                let brokers: Value =
                    brokers.iter().map(|(name, it)| json!({ "broker": name, "stages": it.stages })).collect();
                print::json(&json!({ "window_seconds": self.window.as_secs(), "brokers": brokers }))?;
            } else {
                if !self.once {
                    print::line(if io::stdout().is_terminal() { CLEAR_SCREEN } else { "" })?;
                }
                brokers.iter().try_for_each(|(broker, report)| print_report(broker, report))?;
            }
            if self.once {
                return Ok(());
            }
            tokio::time::sleep(REFRESH).await;
        }
    }

    /// Returns the name and the report of each broker that times its stages.
    async fn ask(&self, cluster: &Cluster) -> Result<Vec<(String, LatencyReport)>> {
        let mut reports = Vec::new();
        for (broker, address) in cluster.primaries().await? {
            let answer = cluster.call(&address, request::LATENCY, |it| {
                it.number("windowSeconds", self.window.as_secs()).finish()
            });
            match answer.await?.success() {
                Err(error) if error.has_code(response::REQUEST_CODE_NOT_SUPPORTED) => {}
                answer => reports.push((broker, answer?.json()?)),
            }
        }
        if reports.is_empty() {
            bail!(
                "only Kerolox brokers time their stages, and there is none here: use `kerolox bench` on others"
            );
        }
        Ok(reports)
    }
}

fn print_report(broker: &str, report: &LatencyReport) -> Result<()> {
    let LatencyReport { window_seconds: seconds, stages } = report;
    let broker = print::escaped(broker);
    if stages.is_empty() {
        return print::line(format!("{broker}: no send or pull was answered in the last {seconds} s."));
    }
    print::line(format!("{broker}, the last {seconds} s:"))?;
    let rows = stages.iter().map(|it| {
        let [p50, p90, p99, p999, max] = [it.p50_us, it.p90_us, it.p99_us, it.p999_us, it.max_us]
            .map(|us| format!("{:.3}", us as f64 / 1e3));
        let note = if report.slowest(&it.request) == Some(it) { "<- slowest at p99" } else { "" };
        row![it.request, it.stage, it.count, p50, p90, p99, p999, max, note]
    });
    print::table(["REQUEST", "STAGE", "COUNT", "P50 MS", "P90", "P99", "P99.9", "MAX", ""], rows)
}

fn window(text: &str) -> Result<Duration, String> {
    let time = words::time::duration(text)?;
    if (REFRESH..=WINDOW_MAX).contains(&time) { Ok(time) } else { Err("expected 1s to 1m".into()) }
}
