//! Renders the HTML report, with every group overlaid in each chart.

use std::time::{Duration, UNIX_EPOCH};

use maud::{Markup, html};

use super::RunGroup;
use super::group::Latency;
use super::tables::{self, count, milliseconds};
use crate::bench::Mode;
use crate::bench::histogram::Histogram;
use crate::plot::{self, Axis, Chart, Series, number};

const CHART_SIZE: (u32, u32) = (1040, 380);
const CURVE_POINTS: u32 = 200;
const SETTINGS_HEADER: [&str; 11] = [
    "Run",
    "Topic",
    "Properties",
    "Queues",
    "Body",
    "Batch",
    "In flight",
    "Connections",
    "Seconds",
    "Send delay, p99",
    "Started",
];

pub fn render(groups: &[RunGroup]) -> String {
    let has_repeats = groups.iter().any(|group| group.runs.len() > 1);
    let body = html! {
        h1 { "Benchmark report" }
        p.muted {
            "A run with a rate is an open loop: each send is due at a planned time, however late it goes out. "
            "Any other run is a closed loop: a send is due when an answer makes room for it, so it sends less "
            "while the broker is slow."
            @if has_repeats {
                " Repeats show as a median and a range. Their percentiles are of all repeats together, "
                "and the charts over time show the repeat with the worst latency."
            }
        }
        @for fault in groups.iter().flat_map(tables::faults) { p.bad { (fault) } }
        @for warning in groups.iter().flat_map(tables::warnings) { p.warn { (warning) } }
        section #summary {
            (table("throughput", tables::THROUGHPUT_HEADER, 1, groups.iter().map(tables::throughput_row)))
            (table("latency", tables::LATENCY_HEADER, 2, groups.iter().flat_map(tables::latency_rows)))
        }
        (failovers(groups))
        section.wide #by-percentile { (by_percentile(groups)) }
        section.wide #over-time { (over_time(groups)) }
        section.wide #by-rate { (by_rate(groups)) }
        h2 { "Settings" }
        (table("settings", SETTINGS_HEADER, 3, groups.iter().map(settings_row)))
    };
    plot::page("Benchmark report", html! {}, body)
}

fn failovers(groups: &[RunGroup]) -> Markup {
    let rows: Vec<_> = groups.iter().flat_map(tables::failover_rows).collect();
    html! {
        @if !rows.is_empty() {
            h2 { "Failovers" }
            p.muted {
                "The gap is the longest time around a failover in which no request succeeded. "
                "An unknown message may or may not have been stored, and a refused one was not. "
                "Lost and repeated messages are counted over the whole run."
            }
            (table("failovers", tables::FAILOVER_HEADER, 3, rows.into_iter()))
        }
    }
}

/// Says from which moment to which a group's latency counts. `kind` is an index into its latencies.
fn timed_span(group: &RunGroup, kind: usize) -> &'static str {
    match (kind, group.params.mode) {
        (0, Mode::Drain) => "from when the pull was sent until its answer",
        (0, Mode::Lease) => "from when the receive was sent until its batch's acknowledgement was answered",
        (0, _) => "from when the send was due until its acknowledgement",
        _ => "from when the send was due until a consumer had the message",
    }
}

/// Says at which moment a group's throughput counts a message.
fn counted_moment(group: &RunGroup) -> &'static str {
    match group.params.mode {
        Mode::Drain => "when a pull returned it",
        Mode::Lease => "when its lease's acknowledgement was answered",
        _ => "when its send was acknowledged",
    }
}

/// Follows a chart's title with what its lines measure. Runs of different modes can share a chart.
fn caption(title: &str, measures: impl Iterator<Item = &'static str>) -> String {
    let mut distinct = Vec::new();
    for measure in measures {
        if !distinct.contains(&measure) {
            distinct.push(measure);
        }
    }
    format!("{title} {}", distinct.join(", or "))
}

/// The columns after the first `words` hold numbers.
fn table<const N: usize>(
    id: &str,
    header: [&str; N],
    words: usize,
    rows: impl Iterator<Item = [String; N]>,
) -> Markup {
    html! {
        div.card { table id=(id) {
            thead { tr { @for (column, title) in header.iter().enumerate() { th.number[column >= words] { (title) } } } }
            tbody { @for row in rows {
                tr { @for (column, cell) in row.iter().enumerate() {
                    td.text[column == 0].number[column >= words] { (cell) }
                } }
            } }
        } }
    }
}

fn settings_row(group: &RunGroup) -> [String; 11] {
    let params = group.params;
    let first = group.runs[0];
    let delay = group.runs.iter().filter_map(|run| Some(run.send_delay_us?.p99)).max();
    // The format ends with the year 9999.
    let started = UNIX_EPOCH + Duration::from_millis(first.started_ms.clamp(0, 253_402_300_799_000) as u64);
    [
        group.name.clone(),
        if params.topics > 1 {
            format!("{} ({} topics)", params.topic, params.topics)
        } else {
            params.topic.clone()
        },
        params.properties.map_or("-".into(), |properties| properties.name()),
        count(params.queues as u64),
        format!("{} B", params.body_sizes()),
        count(params.batch.into()),
        count(params.in_flight as u64),
        count(params.connections as u64),
        number(first.seconds, 1),
        delay.map_or("-".into(), |us| format!("{} ms", milliseconds(us as f64))),
        humantime::format_rfc3339_seconds(started).to_string(),
    ]
}

fn by_percentile(groups: &[RunGroup]) -> Markup {
    let chart = Chart { x: Axis::percentile("Percentile"), y: Axis::log("Milliseconds"), size: CHART_SIZE };
    for_each_kind(groups, &chart, "Latency by percentile", |latency| curve(&latency.histogram))
}

/// Takes points at even steps along a percentile axis, as far as the number of samples allows. The last is the maximum.
fn curve(histogram: &Histogram) -> Vec<(f64, f64)> {
    let nines = (histogram.len() as f64).log10();
    let point = |step: u32| {
        let quantile = 1.0 - 10f64.powf(-nines * f64::from(step) / f64::from(CURVE_POINTS));
        let ns = if step == CURVE_POINTS { histogram.max() } else { histogram.value_at_quantile(quantile) };
        (quantile * 100.0, ns as f64 / 1e6)
    };
    if histogram.is_empty() { Vec::new() } else { (0..=CURVE_POINTS).map(point).collect() }
}

fn over_time(groups: &[RunGroup]) -> Markup {
    let throughput = groups.iter().map(|group| {
        // What completes after the end is no sustained rate.
        let end = group.runs.iter().map(|run| run.seconds).fold(0.0, f64::max) + 1e-3;
        let timeline = group.latencies[0].worst.timeline.iter().filter(|point| point.seconds <= end);
        let points = timeline.map(|point| (point.seconds, point.messages_per_second)).collect();
        Series { label: group.name.clone(), points }
    });
    let chart = Chart { x: Axis::linear("Seconds"), y: Axis::linear("Messages a second"), size: CHART_SIZE };
    let caption = caption("Throughput over time: each message counts", groups.iter().map(counted_moment));
    html! {
        (chart.figure(&caption, &throughput.collect::<Vec<_>>()))
        (for_each_kind(groups, &Chart { y: Axis::log("Milliseconds"), ..chart }, "Worst latency over time", worst_latencies))
    }
}

/// A very short last interval is merged into the one before, because its few samples would look like a drop in latency.
fn worst_latencies(latency: &Latency) -> Vec<(f64, f64)> {
    let mut timeline = latency.worst.timeline.clone();
    if let [first, .., before, last] = &mut timeline[..]
        && last.seconds - before.seconds < first.seconds / 2.0
    {
        before.max_us = before.max_us.max(last.max_us.take());
    }
    timeline.iter().filter_map(|point| Some((point.seconds, point.max_us? as f64 / 1e3))).collect()
}

/// Draws a chart for the requests, and one from end to end if any run measured that.
/// A group has one colour in all of them.
fn for_each_kind(
    groups: &[RunGroup<'_>],
    chart: &Chart<'_>,
    title: &str,
    points: impl Fn(&Latency<'_>) -> Vec<(f64, f64)>,
) -> Markup {
    let series = |kind: usize| -> Vec<_> {
        let line = |group: &RunGroup<'_>| match group.latencies.get(kind) {
            Some(latency) => Series { label: group.name.clone(), points: points(latency) },
            None => Series { label: String::new(), points: Vec::new() },
        };
        groups.iter().map(line).collect()
    };
    let spans =
        |kind| groups.iter().filter(move |it| kind < it.latencies.len()).map(move |it| timed_span(it, kind));
    html! {
        (chart.figure(&caption(&format!("{title}:"), spans(0)), &series(0)))
        @if groups.iter().any(|group| group.latencies.len() > 1) {
            (chart.figure(&caption(&format!("{title}, end to end:"), spans(1)), &series(1)))
        }
    }
}

/// Draws a line for each ladder. A closed loop is a dot at the rate that it reached.
fn by_rate(groups: &[RunGroup]) -> Markup {
    let mut lines: Vec<Series> = Vec::new();
    for group in groups {
        let rate = group.params.rate.map_or(group.spreads.messages_per_second.median, |rate| rate as f64);
        let suffix = if group.params.rate.is_some() { "" } else { ", closed loop" };
        for latency in &group.latencies {
            let label = format!("{} ({}{suffix})", group.ladder, latency.kind);
            let point = (rate, latency.histogram.value_at_quantile(0.99) as f64 / 1e6);
            match lines.iter_mut().find(|line| line.label == label) {
                Some(line) => line.points.push(point),
                None => lines.push(Series { label, points: vec![point] }),
            }
        }
    }
    for line in &mut lines {
        line.points.sort_by(|a, b| a.0.total_cmp(&b.0));
    }
    let x = Axis::linear("Messages a second: offered, or reached by a closed loop");
    let spans =
        groups.iter().flat_map(|group| (0..group.latencies.len()).map(|kind| timed_span(group, kind)));
    let chart = Chart { x, y: Axis::log("p99, in milliseconds"), size: CHART_SIZE };
    chart.figure(&caption("Latency against rate:", spans), &lines)
}
