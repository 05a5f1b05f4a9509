//! `kerolox bench`.

use std::time::Duration;

use anyhow::bail;
use clap::{Args, value_parser};

use super::{Common, print};
use crate::bench::{self, Workload};
use crate::server::options::size;
use crate::wire::message::BODY_BYTES_MAX;

#[derive(Args)]
pub struct Bench {
    /// The topic to fill. Its messages stay until retention or `topic delete` drops them
    #[arg(long, default_value = "kerolox-bench")]
    topic: String,
    /// Queues on each broker, if the topic has to be created
    #[arg(long, value_name = "N", default_value_t = 8)]
    queues: u32,
    /// The size of each message's body
    #[arg(long, value_name = "SIZE", default_value = "1KiB", value_parser = size)]
    size: u64,
    /// Sends that wait for their answer at any time
    #[arg(long, value_name = "N", default_value_t = 1024, value_parser = value_parser!(u32).range(1..=1_000_000))]
    in_flight: u32,
    /// Connections to each broker
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = value_parser!(u32).range(1..=10_000))]
    connections: u32,
    /// How long to send before measuring
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = time)]
    warm_up: Duration,
    /// How long to measure
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = time)]
    duration: Duration,
    #[command(flatten)]
    common: Common,
}

impl Bench {
    pub async fn run(self) -> anyhow::Result<()> {
        if !(1..=BODY_BYTES_MAX as u64).contains(&self.size) {
            bail!("--size takes 1 byte to 4MiB");
        } else if self.duration.is_zero() {
            bail!("--duration must be more than 0s");
        }
        let workload = Workload {
            topic: self.topic,
            body_bytes: self.size as usize,
            in_flight: self.in_flight as usize,
            connections: self.connections as usize,
            warm_up: self.warm_up,
            duration: self.duration,
        };
        let report = bench::run(&self.common.cluster(), workload, self.queues).await?;
        if self.common.json {
            print::json(&report)?;
        } else {
            let (rate, latency) = (report.messages_per_second, &report.latency_us);
            print::line(format!(
                "{rate:.0} messages/s ({:.1} MB/s): {} of {} bytes in {} s, {} in flight, {}\n",
                rate * self.size as f64 / 1e6,
                print::count(report.messages, "message"),
                self.size,
                report.seconds,
                self.in_flight,
                print::count(report.queues as u64, "queue"),
            ))?;
            let row = [latency.p50, latency.p90, latency.p99, latency.p999, latency.max];
            print::table(
                ["p50", "p90", "p99", "p99.9", "max"],
                [row.map(|us| format!("{:.2} ms", us as f64 / 1e3))],
            )?;
        }
        match report.first_error {
            Some(first) => bail!("{} failed; the first with: {first}", print::count(report.errors, "send")),
            None => Ok(()),
        }
    }
}

fn time(text: &str) -> Result<Duration, String> {
    let time = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    if time.as_secs() > 365 * 86_400 { Err("expected a year at most".into()) } else { Ok(time) }
}
