//! Puts a topic's status into words, for `kerolox topic describe` and `kerolox topic resize`.

use std::collections::BTreeMap;

use crate::cli::print::{self, count, row};

use crate::client::{BrokerTopic, Cluster};
use crate::model::topic_status::RetentionStatus;
use crate::words::time::in_words;
use crate::words::topic::{blocker, group_kind, phase};

pub fn print_in_full(topic: &str, on_broker: &BrokerTopic) -> anyhow::Result<()> {
    let BrokerTopic { broker, address, status } = on_broker;
    let (read, write, active) = (status.read_queues, status.write_queues, status.active_queues);
    let counts = match status.slots {
        Some(slots) => format!("{read} read queues, ordered over {slots} write slots"),
        None if write != active => format!("{read} read and {write} write queues, mapped onto {active}"),
        None => format!("{read} read and {write} write queues"),
    };
    print::line(format!("Topic {topic} on {broker} ({address}): {counts}\nPhase: {}", phase(status)))?;
    status.blockers.iter().try_for_each(|found| print::line(format!("  {}", blocker(found))))?;
    if let Some(retention) = &status.retention {
        print::line(describe_retention(retention))?;
    }
    let queues = status.queues.iter().map(|queue| {
        let state = format!("{:?}", queue.state).to_lowercase();
        let messages = queue.max_offset.count_from(queue.min_offset);
        row![queue.id, state, messages, queue.min_offset, queue.max_offset, print::time(queue.last_store_ms)]
    });
    print::line("")?;
    print::table(["QUEUE", "STATE", "MESSAGES", "MIN OFFSET", "MAX OFFSET", "LAST MESSAGE"], queues)?;
    if status.groups.is_empty() {
        return Ok(());
    }
    let groups =
        status.groups.iter().map(|it| row![it.group, group_kind(it.broadcast, it.orderly), it.members]);
    print::line("")?;
    print::table(["GROUP", "KIND", "MEMBERS"], groups)
}

fn describe_retention(retention: &RetentionStatus) -> String {
    let whose = if retention.is_own { "its own" } else { "the broker's" };
    let place = if retention.has_tier { ", with older messages in the tier" } else { "" };
    let mut text = format!("Retention: {}, {whose}{place}", in_words(retention.ms));
    if let Some(topic) = &retention.log_held_by {
        let time = in_words(retention.log_ms);
        text.push_str(&format!(
            "\n  Topic {topic} keeps the whole log on the disk for {time}, since the broker has no tier"
        ));
    }
    text
}

/// Returns a warning for each group whose members each need a queue of their own, and outnumber the queues that will remain.
pub fn idle_members(cluster: &Cluster, brokers: &[BrokerTopic]) -> Vec<String> {
    if !cluster.scope().is_everything() {
        // The members also share the queues of the brokers that we have not looked at.
        return Vec::new();
    }
    let queues: u32 = brokers.iter().map(|broker| broker.status.target_active_queues).sum();
    let groups = brokers.iter().flat_map(|broker| &broker.status.groups);
    let crowded =
        groups.filter(|group| !group.broadcast && !group.leasing && group.members > queues as usize);
    let crowded: BTreeMap<_, _> = crowded.map(|group| (&group.group, group.members)).collect();
    let warning = |(group, members)| {
        format!("group {group} has {members} members for {}, so some get no messages", count(queues, "queue"))
    };
    crowded.into_iter().map(warning).collect()
}
