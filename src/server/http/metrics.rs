//! A [`Snapshot`] in Prometheus's text format. The names and labels are part of the public surface.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet, text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;

use super::snapshot::{Serving, Snapshot, TierReport};
use crate::metrics::latency::{BOUNDS_US, STAGES};
use crate::metrics::overview::ROWS_MAX;
use crate::metrics::{Latencies, Overview, TopicRow};
use crate::model::cluster_status::Role;
use crate::model::{ClusterStatus, FaultKind, MemberStatus, Phase};
use crate::security::{Account, Accounts};

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub fn render(snapshot: Arc<Snapshot>) -> anyhow::Result<String> {
    let (mut registry, mut out) = (Registry::with_prefix("kerolox"), String::new());
    registry.register_collector(Box::new(Metrics(snapshot)));
    text::encode(&mut out, &registry)?;
    Ok(out)
}

/// Gives the library a snapshot to encode.
struct Metrics(Arc<Snapshot>);

impl fmt::Debug for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Metrics")
    }
}

impl Collector for Metrics {
    fn encode(&self, encoder: DescriptorEncoder) -> fmt::Result {
        let (out, Snapshot { local, uptime, cluster, serving, health, .. }) = (&mut Out(encoder), &*self.0);
        let identity =
            [("cluster", &*local.cluster), ("broker", &local.name), ("version", env!("CARGO_PKG_VERSION"))];
        out.gauges("node", "Which node this is", [(identity, 1)])?;
        out.gauge("uptime_seconds", "Time since the process started", uptime.as_secs())?;
        out.gauge("primary", "Whether this node serves its log", self.0.is_primary.into())?;
        out.gauge("shards_stalled", "Shards that have done nothing for 5 s", self.0.stalled_shards as u64)?;
        out.gauge("disk_stalled", "Whether the disk has stopped answering", self.0.is_disk_stalled.into())?;
        out.gauge("disk_free_bytes", "Free space where the log lives", self.0.disk_free_bytes)?;
        out.gauge("disk_size_bytes", "The size of that file system", self.0.disk_total_bytes)?;
        out.gauge("damaged_files", "Files known to be damaged now", health.damage.len() as u64)?;
        out.counter("mended_files", "Files rebuilt, or mended from a peer", health.mended_files)?;
        out.counter("scrub_bytes", "Frames that the scrub has found intact", health.scrubbed_bytes)?;
        out.counter("scrub_passes", "Its passes over the whole log", health.passes)?;
        if let Some(cluster) = cluster {
            encode_cluster(cluster, out)?;
        }
        if let Some(accounts) = &self.0.accounts {
            encode_accounts(accounts, out)?;
        }
        let Some(serving) = serving else { return Ok(()) };
        encode_broker(serving, out)?;
        if let Some(tier) = &serving.tier {
            encode_tier(tier, out)?;
        }
        encode_topics(&serving.overview.topics, out)?;
        encode_groups(&serving.overview, out)?;
        encode_latencies(&serving.overview.latencies, out)
    }
}

fn encode_broker(serving: &Serving, out: &mut Out) -> fmt::Result {
    let Serving { overview, failure, epoch, retained_bytes, committed_bytes, .. } = serving;
    let Overview { stored, pulled, cache, pending, .. } = overview;
    out.counter("messages_stored", "Messages that entered a queue", stored.count)?;
    out.counter("messages_pulled", "Messages served to pulls", pulled.count)?;
    out.counter("log_committed_bytes", "The log's committed position", *committed_bytes)?;
    out.gauge("log_retained_bytes", "The size of the log on the disk", *retained_bytes)?;
    out.gauge("log_failed", "Whether the log takes no more writes", failure.is_some().into())?;
    out.gauge("epoch", "Rises with each start or change of primary", *epoch)?;
    out.gauge("connections", "Clients connected to the broker's port", overview.connections as u64)?;
    let kinds = [([("kind", "timer")], pending[0] as u64), ([("kind", "half")], pending[1] as u64)];
    out.gauges("pending_messages", "Timers, delays and retries, and half messages", kinds)?;
    let offsets = overview.offsets;
    out.gauge("offsets", "Consumer offsets, one for each reader and queue", offsets.count as u64)?;
    out.gauge("offsets_limit", "The most offsets that --memory allows", offsets.limit as u64)?;
    out.counter("offset_commits_dropped", "Commits that found the table full", offsets.dropped_commits)?;
    let by_cache =
        |[tail, backlog]: [u64; 2]| [([("cache", "tail")], tail), ([("cache", "backlog")], backlog)];
    let held = by_cache(cache.held_bytes);
    out.gauges("cache_bytes", "The newest frames, and what was read back from disk", held)?;
    out.counters("cache_served_messages", "Messages served from each", by_cache(cache.served_messages))?;
    out.counter("disk_read_bytes", "Messages and index pages read for clients and timers", cache.read_bytes)?;
    out.gauge("topics", "Topics, whether or not they have series here", overview.topics.len() as u64)?;
    out.gauge("groups", "Consumer groups, whether or not they have series here", overview.groups.len() as u64)
}

fn encode_tier(tier: &TierReport, out: &mut Out) -> fmt::Result {
    out.gauge("tier_log_bytes", "The part of the log that the tier reaches over", tier.log_bytes)?;
    out.gauge("tier_waiting_bytes", "The full segments that are not in the tier yet", tier.waiting_bytes)?;
    out.gauge("tier_lag_seconds", "How long the oldest of them has waited", tier.lag_seconds)?;
    out.gauge(
        "tier_backup_timestamp_seconds",
        "When the last backup was written",
        tier.backed_up_ms.unsigned_abs() / 1000,
    )?;
    out.counter("tier_uploaded_bytes", "Messages and manifests that were uploaded", tier.uploaded_bytes)?;
    out.counter(
        "tier_read_bytes",
        "What was read from the tier for clients and for retention",
        tier.read_bytes,
    )?;
    let failures = [([("kind", "read")], tier.failed_reads), ([("kind", "write")], tier.failed_jobs)];
    out.counters("tier_failures", "Requests to the tier that have failed or met damage", failures)?;
    out.gauges(
        "tier_problem",
        "Something that is wrong with the tier now",
        tier.problems.iter().map(|it| ([("kind", &*it.kind)], 1)),
    )
}

fn encode_accounts(accounts: &Accounts, out: &mut Out) -> fmt::Result {
    let mut accounts: Vec<_> = accounts.iter().collect();
    accounts.sort_unstable_by_key(|account| &account.name);
    accounts.truncate(ROWS_MAX);
    let each = |value: fn(&Account) -> &AtomicU64| {
        accounts.iter().map(move |account| ([("account", &*account.name)], value(account).load(Relaxed)))
    };
    out.gauges(
        "account_connections",
        "An account's connections to this broker",
        each(|it| &it.usage.connections),
    )?;
    out.gauges(
        "account_pending_messages",
        "Its timers and half messages, if it has a quota on them",
        each(|it| &it.usage.pending),
    )?;
    out.counters("account_slowed", "Its waits for a quota on a rate", each(|it| &it.usage.slowed))?;
    out.counters(
        "account_refused",
        "Its requests that another quota has refused",
        each(|it| &it.usage.refused),
    )
}

fn encode_topics(topics: &[TopicRow], out: &mut Out) -> fmt::Result {
    let each = |value: fn(&TopicRow) -> u64| {
        topics.iter().take(ROWS_MAX).map(move |topic| ([("topic", &*topic.name)], value(topic)))
    };
    out.counters("topic_messages", "Messages that a topic has ever stored", each(|it| it.messages.stored))?;
    out.gauges("topic_retained_messages", "Messages that it holds", each(|it| it.messages.retained))?;
    out.gauges("topic_queues", "Its read queues", each(|it| it.read_queues.into()))?;
    out.gauges("topic_resizing", "Whether it is being resized", each(|it| (it.phase != Phase::Steady).into()))
}

fn encode_groups(Overview { groups, .. }: &Overview, out: &mut Out) -> fmt::Result {
    let groups = &groups[..groups.len().min(ROWS_MAX)];
    let lags = groups
        .iter()
        .flat_map(|it| it.lags.iter().map(|(topic, lag)| ([("group", &*it.name), ("topic", topic)], *lag)));
    let mut lags: Vec<_> = lags.collect();
    lags.sort_by_key(|(_, lag)| std::cmp::Reverse(*lag));
    lags.truncate(ROWS_MAX);
    out.gauges("group_lag_messages", "Retained messages beyond a group's offsets", lags)?;
    let expired = groups.iter().flat_map(|it| {
        it.expired_unread.iter().map(|(topic, count)| ([("group", &*it.name), ("topic", topic)], *count))
    });
    out.counters(
        "group_expired_unread_messages",
        "Messages that expired before a group read them",
        expired.take(ROWS_MAX),
    )?;
    let counts = groups.iter().map(|it| ([("group", &*it.name)], it.member_count as u64));
    out.gauges("group_members", "A group's members", counts)?;
    let members = groups
        .iter()
        .flat_map(|it| it.client_ids.iter().map(|id| ([("group", &*it.name), ("client_id", id)], 1)));
    out.gauges("group_member", "One of them", members)?;
    let name = |fault: &FaultKind| match fault {
        FaultKind::DifferentSubscriptions => "different_subscriptions",
        FaultKind::SharedClientId => "shared_client_id",
        FaultKind::UnpulledBacklog => "unpulled_backlog",
    };
    let faults = groups
        .iter()
        .flat_map(|it| it.faults.iter().map(|fault| ([("group", &*it.name), ("kind", name(fault))], 1)));
    out.gauges("group_fault", "Something that is wrong with a group", faults)
}

fn encode_latencies(Latencies { buckets, sums_us, .. }: &Latencies, out: &mut Out) -> fmt::Result {
    let help = "How long each stage of a send or a pull takes";
    let mut family = out.0.encode_descriptor("stage_seconds", help, None, MetricType::Histogram)?;
    let seconds = |us: u64| if us == u64::MAX { f64::INFINITY } else { us as f64 / 1e6 };
    for (((request, stage), counts), sum_us) in STAGES.into_iter().zip(buckets).zip(sums_us) {
        let labels = [("request", request), ("stage", stage)];
        let buckets: Vec<_> = BOUNDS_US.map(seconds).into_iter().zip(*counts).collect();
        let (sum, count) = (seconds(*sum_us), counts.iter().sum());
        family.encode_family(&labels)?.encode_histogram::<NoLabelSet>(sum, count, &buckets, None)?;
    }
    Ok(())
}

fn encode_cluster(
    ClusterStatus { controller, groups, problems }: &ClusterStatus,
    out: &mut Out,
) -> fmt::Result {
    let has_quorum = controller.leader.is_some().into();
    out.gauge("controller_has_quorum", "Whether this node knows the controller's leader", has_quorum)?;
    let problems: BTreeSet<_> =
        problems.iter().map(|it| (&*it.kind, it.peer.as_deref().unwrap_or_default())).collect();
    let problems = problems.into_iter().map(|(kind, peer)| ([("kind", kind), ("peer", peer)], 1));
    out.gauges("cluster_problem", "Something that `cluster status` lists as wrong now", problems)?;
    let writable = groups.iter().map(|group| ([("broker", &*group.broker)], group.writable.into()));
    out.gauges("replication_writable", "Whether a broker group takes sends", writable)?;
    let each = |value: fn(&MemberStatus) -> u64| {
        let members = groups.iter().flat_map(|group| group.members.iter().map(move |member| (group, member)));
        members
            .map(move |(group, member)| ([("broker", &*group.broker), ("peer", &member.peer)], value(member)))
    };
    let primaries = each(|it| (it.role == Role::Primary).into());
    out.gauges("replication_primary", "Whether a node is its group's primary", primaries)?;
    out.gauges("replication_alive", "Whether it reports to the controller", each(|it| it.alive.into()))?;
    out.gauges("replication_in_sync", "Whether commits wait for it", each(|it| it.in_sync.into()))?;
    out.gauges("replication_lag_bytes", "How far it is behind the primary", each(|it| it.lag_bytes))
}

/// Writes one family of metrics at each call.
struct Out<'a>(DescriptorEncoder<'a>);

/// The labels and the value of one series.
type Sample<'a, const N: usize> = ([(&'static str, &'a str); N], u64);

impl Out<'_> {
    fn gauge(&mut self, name: &str, help: &str, value: u64) -> fmt::Result {
        self.gauges(name, help, [([], value)])
    }

    fn counter(&mut self, name: &str, help: &str, value: u64) -> fmt::Result {
        self.counters(name, help, [([], value)])
    }

    fn gauges<'a, const N: usize>(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = Sample<'a, N>>,
    ) -> fmt::Result {
        let mut family = self.0.encode_descriptor(name, help, None, MetricType::Gauge)?;
        samples.into_iter().try_for_each(|(labels, value)| match N {
            0 => family.encode_gauge(&(value as f64)),
            _ => family.encode_family(&labels)?.encode_gauge(&(value as f64)),
        })
    }

    fn counters<'a, const N: usize>(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = Sample<'a, N>>,
    ) -> fmt::Result {
        let mut family = self.0.encode_descriptor(name, help, None, MetricType::Counter)?;
        samples.into_iter().try_for_each(|(labels, value)| match N {
            0 => family.encode_counter::<NoLabelSet, _, u64>(&value, None),
            _ => family.encode_family(&labels)?.encode_counter::<NoLabelSet, _, u64>(&value, None),
        })
    }
}
