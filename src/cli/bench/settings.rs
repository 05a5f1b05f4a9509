//! The settings of a workload. Each is a flag, and a key of its file.

use std::ops::RangeInclusive;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use clap::{Args, value_parser};

use super::file;
use crate::bench::{Check, Mode, Properties, Workload};
use crate::message::BODY_BYTES_MAX;
use crate::server::config::options::{host_and_port, size};
use crate::words;

/// The workload flags, or the keys of a file. Their defaults are in [`Settings::plan`]: if clap supplied one, a flag that
/// was left out would win over the file.
#[derive(Args, Clone, Default)]
pub struct Settings {
    /// What to measure [default: send]
    #[arg(long)]
    mode: Option<Mode>,
    /// Send and lease by gRPC, at this endpoint [default: by remoting]
    #[arg(long, value_name = "HOST:PORT", value_parser = host_and_port)]
    grpc: Option<String>,
    /// Names these runs in tables, reports and file names
    #[arg(long, value_name = "TEXT", value_parser = label)]
    label: Option<String>,
    /// The topic to use. Its messages stay until retention or `topic delete` drops them [default: kerolox-bench]
    #[arg(long)]
    topic: Option<String>,
    /// Spread the load over this many topics, named TOPIC-0, TOPIC-1 and so on [default: TOPIC alone]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=10_000))]
    topics: Option<u32>,
    /// Queues on each broker, if a topic has to be created [default: 8]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=65_536))]
    queues: Option<u32>,
    /// The size of each message's body, or a range such as 128..4KiB [default: 1KiB]
    #[arg(long, value_name = "SIZE", value_parser = body_sizes)]
    size: Option<RangeInclusive<usize>>,
    /// The properties of each message [default: varied]
    #[arg(long)]
    properties: Option<Properties>,
    /// Send timers with this delay, or a range of delays such as 1h..2h. They are not checked [default: none]
    #[arg(long, value_name = "TIME", value_parser = delays)]
    delay: Option<RangeInclusive<Duration>>,
    /// Messages in each send [default: 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=10_000))]
    batch: Option<u32>,
    /// Requests that may wait for their answer at any time [default: 1024]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1_000_000))]
    in_flight: Option<u32>,
    /// Connections to each broker [default: 4]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=10_000))]
    connections: Option<u32>,
    /// Messages a second, in an open loop; several make a ladder [default: a closed loop]
    #[arg(long, value_name = "N,...", value_delimiter = ',', value_parser = rate)]
    rate: Option<Vec<u64>>,
    /// How long to send before measuring [default: 1s]
    #[arg(long, value_name = "TIME", value_parser = time)]
    warm_up: Option<Duration>,
    /// How long to measure [default: 5s]
    #[arg(long, value_name = "TIME", value_parser = nonzero_time)]
    duration: Option<Duration>,
    /// How many times to run it [default: 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1000))]
    repeat: Option<u32>,
    /// The bodies that a fill sends, in all [default: 1GiB]
    #[arg(long, value_name = "SIZE", value_parser = backlog_size)]
    backlog: Option<u64>,
    /// Messages that a pull or a receive asks for [default: 32]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1024))]
    pull_size: Option<u32>,
    /// In end-to-end mode, the consumer groups that each read every message [default: one consumer that commits nothing]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=100))]
    groups: Option<u32>,
    /// How to check that what was acknowledged arrives [default: ids]
    #[arg(long)]
    check: Option<Check>,
    /// How long to wait for a silent broker, a new primary or a missing message [default: 30s]
    #[arg(long, value_name = "TIME", value_parser = nonzero_time)]
    timeout: Option<Duration>,
}

/// All the runs that one command makes.
pub struct Plan {
    /// One for each rate, and at least one.
    pub workloads: Vec<Workload>,
    pub repeats: u32,
    /// The value of `--queues`, if one was given.
    pub queues: Option<u32>,
}

impl Settings {
    /// Takes each setting from these flags, or else from the file, or else from its default.
    pub fn plan(self, path: Option<&Path>) -> Result<Plan> {
        let file: Settings = path.map(file::read).transpose()?.unwrap_or_default();
        let mode = self.mode.or(file.mode).unwrap_or(Mode::Send);
        let queues = self.queues.or(file.queues);
        self.refuse_unused(mode)?;
        // A file's unused keys may be meant for its own mode.
        file.refuse_unused(file.mode.unwrap_or(mode))?;
        let delay = self.delay.or(file.delay).filter(|_| only_sends(mode));
        let check =
            self.check.or(file.check).unwrap_or(if delay.is_some() { Check::None } else { Check::Ids });
        ensure!(
            check != Check::None || only_sends(mode),
            "mode {} always checks: use --check offsets",
            mode.name()
        );
        let workload = Workload {
            label: self.label.or(file.label),
            name: path.and_then(Path::file_stem).map(|stem| stem.to_string_lossy().into()),
            mode,
            grpc: self.grpc.or(file.grpc).filter(|_| can_use_grpc(mode)),
            topic: self.topic.or(file.topic).unwrap_or_else(|| "kerolox-bench".into()),
            topics: self.topics.or(file.topics).unwrap_or(1),
            queues: queues.unwrap_or(8),
            body_bytes: self.size.or(file.size).unwrap_or(1024..=1024),
            properties: self.properties.or(file.properties).unwrap_or(Properties::Varied),
            delay,
            batch: self.batch.or(file.batch).unwrap_or(1),
            in_flight: self.in_flight.or(file.in_flight).unwrap_or(1024) as usize,
            connections: self.connections.or(file.connections).unwrap_or(4) as usize,
            rate: None,
            pull_size: self.pull_size.or(file.pull_size).unwrap_or(32),
            groups: self.groups.or(file.groups).filter(|_| mode == Mode::EndToEnd),
            warm_up: self.warm_up.or(file.warm_up).unwrap_or(Duration::from_secs(1)),
            duration: self.duration.or(file.duration).unwrap_or(Duration::from_secs(5)),
            backlog_bytes: self.backlog.or(file.backlog).unwrap_or(1 << 30),
            check,
            timeout: self.timeout.or(file.timeout).unwrap_or(Duration::from_secs(30)),
        };
        workload.validate()?;
        let workloads = match self.rate.or(file.rate).filter(|_| mode != Mode::Drain) {
            Some(rates) => {
                if let Some(at) = (0..rates.len()).find(|&at| rates[..at].contains(&rates[at])) {
                    let rate = rates[at];
                    bail!("the rate {rate} is given twice: use --repeat, and write 10000 with no comma");
                }
                rates.into_iter().map(|rate| Workload { rate: Some(rate), ..workload.clone() }).collect()
            }
            None => vec![workload],
        };
        Ok(Plan { workloads, repeats: self.repeat.or(file.repeat).unwrap_or(1), queues })
    }

    fn refuse_unused(&self, mode: Mode) -> Result<()> {
        let is_timed = matches!(mode, Mode::Send | Mode::EndToEnd);
        let unused = [
            ("duration", self.duration.is_some() && !is_timed),
            ("warm-up", self.warm_up.is_some() && !is_timed),
            ("backlog", self.backlog.is_some() && !matches!(mode, Mode::Fill | Mode::Backlog | Mode::Lease)),
            ("pull-size", self.pull_size.is_some() && only_sends(mode)),
            ("delay", self.delay.is_some() && !only_sends(mode)),
            ("grpc", self.grpc.is_some() && !can_use_grpc(mode)),
            ("rate", self.rate.is_some() && mode == Mode::Drain),
            ("size", self.size.is_some() && mode == Mode::Drain),
            ("properties", self.properties.is_some() && mode == Mode::Drain),
            ("groups", self.groups.is_some() && mode != Mode::EndToEnd),
            ("batch", self.batch.is_some() && mode == Mode::Drain),
        ];
        for (name, is_unused) in unused {
            ensure!(!is_unused, "mode {} has no use for {name}: leave it out, or set --mode", mode.name());
        }
        Ok(())
    }
}

/// gRPC has no pulls.
fn can_use_grpc(mode: Mode) -> bool {
    matches!(mode, Mode::Send | Mode::Fill | Mode::Lease)
}

fn only_sends(mode: Mode) -> bool {
    matches!(mode, Mode::Send | Mode::Fill)
}

fn label(text: &str) -> Result<String, &'static str> {
    let fits = !text.trim().is_empty() && text.chars().count() <= 200;
    if fits { Ok(text.into()) } else { Err("expected 1 to 200 characters") }
}

/// Parses `LEAST..MOST`, or one value that is both.
fn range<T: PartialOrd>(
    text: &str,
    parse: fn(&str) -> Result<T, &'static str>,
) -> Result<RangeInclusive<T>, &'static str> {
    let (least, most) = text.split_once("..").unwrap_or((text, text));
    let range = parse(least.trim())?..=parse(most.trim())?;
    if range.is_empty() { Err("expected the smaller value first") } else { Ok(range) }
}

fn body_sizes(text: &str) -> Result<RangeInclusive<usize>, &'static str> {
    range(text, body_size)
}

fn delays(text: &str) -> Result<RangeInclusive<Duration>, &'static str> {
    range(text, nonzero_time)
}

fn body_size(text: &str) -> Result<usize, &'static str> {
    let bytes = size(text).ok().filter(|bytes| (1..=BODY_BYTES_MAX as u64).contains(bytes));
    bytes
        .map(|bytes| bytes as usize)
        .ok_or("expected 1 byte to 8128KiB, such as 128, 1KiB or the range 128..4KiB")
}

fn backlog_size(text: &str) -> Result<u64, &'static str> {
    let bytes = size(text).ok().filter(|bytes| (1..=1 << 46).contains(bytes));
    bytes.ok_or("expected 1 byte to 64TiB, such as 4GiB")
}

fn rate(text: &str) -> Result<u64, &'static str> {
    let rate = text.trim().parse().ok().filter(|rate| (1..=100_000_000).contains(rate));
    rate.ok_or("expected 1 to 100000000 messages a second; a comma starts the next rate")
}

fn time(text: &str) -> Result<Duration, &'static str> {
    let time = words::time::duration(text).ok().filter(|time| time.as_secs() <= 365 * 86_400);
    time.ok_or("expected a time with its unit, such as 500ms, 5s or 10m, and a year at most")
}

fn nonzero_time(text: &str) -> Result<Duration, &'static str> {
    let time = time(text)?;
    if time.is_zero() { Err("expected more than 0s") } else { Ok(time) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_workload_in_the_repository_is_valid() {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("perf/workloads");
        let paths: Vec<_> = folder.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
        assert!(!paths.is_empty());
        for path in paths {
            Settings::default().plan(Some(&path)).unwrap();
        }
    }
}
