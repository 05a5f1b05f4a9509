//! `kerolox group`: lists, describes, creates, updates, resets and deletes consumer groups.

mod reset;

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use clap::{Args, Subcommand, value_parser};
use serde_json::{Map, Value, json};

use super::help::examples;
use super::print::{self, or_dash, row};
use super::{Common, Deletion, Named, completeness, progress};
use crate::client::BrokerGroup;
use crate::client::messages::dead_letters;
use crate::model::{RetryPolicy, names};
use crate::wire::GroupConfig;
use crate::wire::retry_policy::GroupRetryPolicy;
use crate::words;

/// The subcommands of `kerolox group`.
#[derive(Subcommand)]
pub enum Command {
    /// List the groups, with their members and lag
    #[command(after_help = examples(&[
        ("Every group", "kerolox group list"),
        ("Those that are behind", "kerolox group list --json | jq '.[] | select(.lag > 0)'"),
    ]))]
    List(Common),
    /// Show a group's members, its lag and owner on each queue, and what is wrong with it
    #[command(after_help = examples(&[
        ("Who reads which queue, and how far behind", "kerolox group describe billing"),
    ]))]
    Describe(Named),
    /// Create a group with settings of its own. Any other is created by its first consumer
    #[command(after_help = examples(&[
        ("Leases in order, with few retries", "kerolox group create billing --orderly --retries 3"),
    ]))]
    Create(Settings),
    /// Change a group's settings. Those that are not named stay
    #[command(after_help = examples(&[
        ("Give up on a message sooner", "kerolox group update billing --retries 5"),
        ("Retry soon, and then every minute", "kerolox group update billing --retry-delays '1s 5s 1m'"),
        ("Stop keeping the order", "kerolox group update billing --orderly=false"),
    ]))]
    Update(Settings),
    /// Move a group's offsets on a topic, whether it is online or not
    Reset(reset::Reset),
    /// Delete a group that has no members, with its offsets, retries and dead letters
    #[command(after_help = examples(&[
        ("After its consumers have stopped", "kerolox group delete billing"),
    ]))]
    Delete(Deletion),
}

/// The arguments of `group create` and `group update`.
#[derive(Args)]
pub struct Settings {
    name: String,
    /// How often a message is retried before it becomes a dead letter, unless the consumer says [default: 16]
    #[arg(long, value_name = "N", value_parser = value_parser!(i32).range(0..))]
    retries: Option<i32>,
    /// How long a gRPC push consumer waits before each retry, such as "1s 10s 5m"; the last one repeats [default: the broker's --delay-levels]
    #[arg(long, value_name = "TIMES", value_parser = retry_delays)]
    retry_delays: Option<RetryPolicy>,
    /// Lease no message while an earlier one of its message group is open [default: false]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    orderly: Option<bool>,
    #[command(flatten)]
    common: Common,
}

impl Command {
    pub async fn run(self) -> Result<()> {
        match self {
            Command::List(common) => list(&common).await,
            Command::Describe(Named { name, common }) => describe(&common, &name).await,
            Command::Create(settings) => put(settings, true).await,
            Command::Update(settings) => put(settings, false).await,
            Command::Reset(command) => command.run().await,
            Command::Delete(Deletion { name, consent, common }) => {
                let cluster = common.cluster()?;
                cluster.check_change().await?;
                let described = cluster.describe_group(&name).await?;
                if let members @ 1.. = member_count(&described) {
                    bail!("group {name} has {}: stop them first", print::count(members, "member"));
                }
                if consent.is_needed() {
                    let queues = dead_letters::queues(&cluster, &name).await?;
                    let letters = print::count(
                        queues.iter().map(|it| it.offsets.end.count_from(it.offsets.start)).sum::<u64>(),
                        "dead letter",
                    );
                    let lag = print::count(lag(&described), "message");
                    consent.ask(&format!("This deletes group {name} for good, with its offsets, its retries and {letters}. It is {lag} behind."))?;
                }
                let brokers = cluster.delete_group(&name).await?;
                if common.json {
                    return print::json(&json!({ "group": name, "brokers": brokers }));
                }
                print::line(format!("Deleted group {name} from {}.", brokers.join(", ")))
            }
        }
    }
}

async fn put(
    Settings { name, retries, retry_delays, orderly, common }: Settings,
    is_new: bool,
) -> Result<()> {
    names::check_group(&name)?;
    if !is_new && retries.is_none() && retry_delays.is_none() && orderly.is_none() {
        bail!("there is nothing to change: give --retries, --retry-delays or --orderly");
    }
    let cluster = common.cluster()?;
    cluster.check_change().await?;
    let mut settings = match (cluster.group_settings(&name).await?, is_new) {
        (None, true) => Map::from_iter([("groupName".into(), json!(name))]),
        (Some(settings), false) => settings,
        (Some(_), true) => bail!("group {name} exists: change it with `kerolox group update`"),
        (None, false) => bail!("there is no group {name}: make it with `kerolox group create`"),
    };
    settings.extend(retries.map(|count| ("retryMaxTimes".into(), json!(count))));
    settings.extend(
        retry_delays.map(|policy| ("groupRetryPolicy".into(), json!(GroupRetryPolicy::from(policy)))),
    );
    settings.extend(orderly.map(|is_orderly| ("consumeMessageOrderly".into(), json!(is_orderly))));
    let brokers = cluster.put_group(&settings).await?;

    let stored: GroupConfig = serde_json::from_value(settings.into())?;
    let (retries, is_orderly) = (stored.retry_max_times, stored.consume_message_orderly);
    let delays =
        stored.group_retry_policy.and_then(GroupRetryPolicy::into_policy).map(|policy| policy.delays());
    if common.json {
        let delays_ms =
            delays.map(|delays| Value::from_iter(delays.iter().map(|delay| delay.as_millis() as u64)));
        return print::json(&json!({
            "group": name, "retries": retries, "retry_delays_ms": delays_ms, "orderly": is_orderly, "brokers": brokers,
        }));
    }
    let delays = delays.map_or(String::new(), |delays| {
        let words: Vec<_> =
            delays.into_iter().map(|delay| humantime::format_duration(delay).to_string()).collect();
        format!(" and delays of {}", words.join(", "))
    });
    let done = if is_new { "Created" } else { "Updated" };
    let order = if is_orderly { "orderly" } else { "not orderly" };
    print::line(format!(
        "{done} group {name} on {}: {order}, with a retry limit of {retries}{delays}.",
        brokers.join(", ")
    ))
}

async fn list(common: &Common) -> Result<()> {
    let cluster = common.cluster()?;
    let spinner = progress::spinner("Listing the groups");
    let list = cluster.list_groups().await?;
    drop(spinner);
    completeness::warn(&cluster, &list.failures).await;
    let mut values = Vec::new();
    let mut rows = Vec::new();
    for (name, brokers) in list.groups {
        let faults: BTreeSet<_> =
            brokers.iter().flat_map(|it| &it.report.faults).map(|fault| fault.kind).collect();
        let (kind, members, lag) = (kind(&brokers), member_count(&brokers), lag(&brokers));
        values.push(json!({ "group": name, "kind": kind, "members": members, "lag": lag, "faults": faults }));
        rows.push(row![name, kind, members, lag, faults.len()]);
    }
    if common.json {
        return print::json(&values);
    }
    print::table(["GROUP", "KIND", "MEMBERS", "LAG", "FAULTS"], rows)
}

async fn describe(common: &Common, name: &str) -> Result<()> {
    let cluster = common.cluster()?;
    let brokers = &cluster.describe_group(name).await?;
    completeness::warn(&cluster, &[]).await;
    if common.json {
        return print::json(&json!({ "group": name, "brokers": brokers }));
    }
    let members = print::count(member_count(brokers), "member");
    let lag = print::count(lag(brokers), "message");
    print::line(format!("Group {name}: {}, {members}, {lag} behind", kind(brokers)))?;
    let faults: BTreeSet<_> =
        brokers.iter().flat_map(|it| &it.report.faults).map(|fault| &fault.detail).collect();
    faults.iter().try_for_each(|detail| print::line(format!("Warning: {detail}")))?;
    let most = brokers.iter().map(|it| &it.report.members).max_by_key(|members| members.len());
    if let Some(members) = most.filter(|members| !members.is_empty()) {
        let rows = members.iter().map(|member| {
            let filters = member.subscriptions.iter().map(|(topic, filter)| format!("{topic} ({filter})"));
            row![member.client_id, member.address, member.language, filters.collect::<Vec<_>>().join(", ")]
        });
        print::line("")?;
        print::table(["MEMBER", "ADDRESS", "LANGUAGE", "SUBSCRIPTIONS"], rows)?;
    }
    let mut rows = Vec::new();
    for BrokerGroup { broker, report, .. } in brokers {
        for it in &report.queues {
            let owner = or_dash(it.owner.as_ref());
            rows.push(row![
                it.topic,
                broker,
                it.queue,
                or_dash(it.offset),
                it.max_offset,
                it.lag,
                it.leases,
                owner
            ]);
        }
    }
    print::line("")?;
    print::table(["TOPIC", "BROKER", "QUEUE", "OFFSET", "MAX OFFSET", "LAG", "LEASES", "OWNER"], rows)
}

fn kind(brokers: &[BrokerGroup]) -> &'static str {
    match brokers.iter().map(|it| (it.report.broadcast, it.report.orderly)).max() {
        Some((true, _)) => "broadcast",
        Some((_, true)) => "orderly",
        _ if brokers.iter().any(|it| it.is_kerolox) => "concurrent",
        _ => "clustering",
    }
}

/// Every member connects to each broker, so the largest count stands for the group.
fn member_count(brokers: &[BrokerGroup]) -> u64 {
    brokers.iter().map(|it| it.report.members.len() as u64).max().unwrap_or(0)
}

fn lag(brokers: &[BrokerGroup]) -> u64 {
    brokers.iter().flat_map(|it| &it.report.queues).map(|queue| queue.lag).sum()
}

/// Parses the value of `--retry-delays`.
fn retry_delays(text: &str) -> Result<RetryPolicy, String> {
    let words = text.split(|it: char| it.is_whitespace() || it == ',').filter(|word| !word.is_empty());
    let delays_ms = words
        .map(|word| words::time::duration(word).map(|delay| delay.as_millis().min(u64::MAX.into()) as u64));
    let policy = delays_ms
        .collect::<Result<_, _>>()
        .ok()
        .map(RetryPolicy::Listed)
        .filter(|policy| policy.check().is_ok());
    policy.ok_or_else(|| "expected 1 to 64 times of up to 12h each, such as \"500ms 10s 5m\"".into())
}
