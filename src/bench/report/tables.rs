//! Formats the table rows, faults and warnings that both the terminal and the HTML report show.

use super::RunGroup;
use crate::bench::Check;
use crate::bench::outcome::{Percentiles, Run, Spread};
use crate::plot::number;

/// Past this share of a core, the load may be what limits a run.
const GENERATOR_CORES_MAX: f64 = 0.9;
/// Consumers that get less than this share of the sends are not reading them live.
const DELIVERED_SHARE_MIN: f64 = 0.9;

pub const THROUGHPUT_HEADER: [&str; 7] =
    ["Run", "Repeats", "Messages/s", "MB/s", "Longest stall", "Failed", "Arrived"];
pub const LATENCY_HEADER: [&str; 9] =
    ["Run", "Latency in ms", "p50", "p90", "p99", "p99.9", "p99.99", "max", "p99 by repeat"];
pub const FAILOVER_HEADER: [&str; 9] =
    ["Run", "Broker", "New primary", "At", "Gap", "Unknown", "Refused", "Lost", "Repeated"];

pub fn throughput_row(group: &RunGroup) -> [String; 7] {
    let rate = group.spreads.messages_per_second;
    let expected = group.sum(|run| run.check.expected);
    let missing = group.sum(|run| run.check.missing);
    let arrived =
        if missing == 0 { "all".into() } else { format!("{} of", count(expected.saturating_sub(missing))) };
    let longest_stall_ms = group.runs.iter().map(|run| run.longest_stall_ms).fold(0.0, f64::max);
    let is_by_ids = group.runs.iter().all(|run| run.check.method == Check::Ids);
    let checked = if group.runs.iter().any(|run| run.check.method == Check::None) {
        "not checked".into()
    } else {
        format!("{arrived} {}, by {}", count(expected), if is_by_ids { "id" } else { "offset" })
    };
    [
        group.name.clone(),
        group.runs.len().to_string(),
        spread(rate, group, |rate| number(rate, 0)),
        number(rate.median * group.params.body_bytes as f64 / 1e6, 1),
        format!("{} ms", milliseconds(longest_stall_ms * 1e3)),
        count(group.sum(|run| run.errors)),
        checked,
    ]
}

pub fn latency_rows(group: &RunGroup) -> Vec<[String; 9]> {
    let rows = group.latencies.iter().map(|latency| {
        let Percentiles { p50, p90, p99, p999, p9999, max } = Percentiles::of(&latency.histogram);
        let shown = |us: u64| if latency.histogram.is_empty() { "-".into() } else { milliseconds(us as f64) };
        let [p50, p90, p99, p999, p9999, max] = [p50, p90, p99, p999, p9999, max].map(shown);
        let repeats =
            if group.runs.len() > 1 { spread(latency.p99_us, group, milliseconds) } else { "-".into() };
        [group.name.clone(), latency.kind.into(), p50, p90, p99, p999, p9999, max, repeats]
    });
    rows.collect()
}

/// A row for each failover. What was lost or repeated is counted for a whole run, so it stands in the run's last row.
pub fn failover_rows(group: &RunGroup) -> Vec<[String; 9]> {
    let mut rows = Vec::new();
    for (repeat, run) in (1..).zip(&group.runs) {
        for (number_in_run, failover) in (1..).zip(&run.failovers) {
            let of_run =
                |messages: u64, is_known: bool| match (number_in_run == run.failovers.len(), is_known) {
                    (false, _) => "-".into(),
                    (true, false) => "not checked".into(),
                    (true, true) => count(messages),
                };
            rows.push([
                if group.runs.len() > 1 {
                    format!("{}, repeat {repeat}", group.name)
                } else {
                    group.name.clone()
                },
                failover.broker.clone(),
                failover.to.clone(),
                format!("{:.1} s", failover.at_seconds),
                format!("{} ms", milliseconds(failover.gap_ms * 1e3)),
                count(failover.unknown),
                count(failover.refused),
                of_run(run.check.missing, run.check.method != Check::None),
                of_run(run.check.duplicates, run.check.method == Check::Ids),
            ]);
        }
    }
    rows
}

/// Lists what the broker did wrong. Any fault makes `kerolox bench` fail.
pub fn faults(group: &RunGroup) -> Vec<String> {
    let name = &group.name;
    let expected = count(group.sum(|run| run.check.expected));
    let mut faults = Vec::new();
    if let missing @ 1.. = group.sum(|run| run.check.missing) {
        faults.push(format!(
            "{name}: {} of {expected} acknowledged messages did not arrive. If retention deleted them, keep more, \
             or check sends with --check offsets",
            count(missing)
        ));
    }
    if let damaged @ 1.. = group.sum(|run| run.check.damaged) {
        faults.push(format!("{name}: {} of {expected} messages arrived with another body", count(damaged)));
    }
    if let Some(first) = group.runs.iter().find_map(|run| run.first_error.as_ref()) {
        let errors = count(group.sum(|run| run.errors));
        faults.push(format!("{name}: {errors} of the requests failed; the first with: {first}"));
    }
    faults
}

/// Lists what a reader should know before trusting the figures.
pub fn warnings(group: &RunGroup) -> Vec<String> {
    let name = &group.name;
    let mut warnings = Vec::new();
    if let unsent @ 1.. = group.sum(|run| run.unsent) {
        warnings.push(format!(
            "{name}: the rate was out of reach: {} messages were never sent, so the true latencies are higher still",
            count(unsent)
        ));
    }
    let gaps_ms = group.runs.iter().flat_map(|run| &run.failovers).map(|failover| failover.gap_ms);
    if let Some(longest_ms) = gaps_ms.reduce(f64::max) {
        let longest = milliseconds(longest_ms * 1e3);
        warnings.push(format!(
            "{name}: the figures include a failover, in which no request succeeded for {longest} ms"
        ));
    }
    if group.runs.iter().any(|run| readers_fell_behind(run)) {
        warnings.push(format!("{name}: the consumers fell behind the sends: raise --queues or --pull-size"));
    }
    if let duplicates @ 1.. = group.sum(|run| run.check.duplicates) {
        warnings.push(format!("{name}: {} of the arrivals were duplicates", count(duplicates)));
    }
    if group.runs.iter().any(|run| run.seconds >= 1.0 && run.generator_cores > Some(GENERATOR_CORES_MAX)) {
        warnings
            .push(format!("{name}: the load took a whole core, and may be the limit: run several at once"));
    }
    warnings
}

fn readers_fell_behind(run: &Run) -> bool {
    let least = run.messages_per_second * DELIVERED_SHARE_MIN;
    run.seconds >= 1.0 && run.delivered_per_second.is_some_and(|delivered| delivered < least)
}

pub fn count(count: u64) -> String {
    number(count as f64, 0)
}

/// Formats microseconds as milliseconds, with three digits or more.
pub fn milliseconds(us: f64) -> String {
    number(us / 1e3, [1e3, 1e4, 1e5].into_iter().filter(|&limit| us < limit).count())
}

fn spread(spread: Spread, group: &RunGroup<'_>, show: impl Fn(f64) -> String) -> String {
    let [median, min, max] = [spread.median, spread.min, spread.max].map(show);
    if group.runs.len() > 1 { format!("{median} ({min} to {max})") } else { median }
}
