//! The page that shows where sends and pulls have spent their time in the last minute.

use std::time::Instant;

use hdrhistogram::Histogram;
use maud::{Markup, html};

use super::layout::{Page, Tab};
use super::visit::Visit;
use super::widgets::{Action, actions, milliseconds, number, table};
use crate::metrics::Latencies;
use crate::metrics::latency::{STAGES, WINDOW_MAX};
use crate::model::{LatencyReport, Result};
use crate::plot::{Axis, Chart, Series};

const PERCENTILES: [f64; 12] = [0.0, 25.0, 50.0, 75.0, 90.0, 95.0, 98.0, 99.0, 99.5, 99.9, 99.95, 99.99];
/// A histogram has a few bars for each power of ten. These are where the powers begin.
const DECADES: [&str; 7] = ["1 µs", "10 µs", "0.1 ms", "1 ms", "10 ms", "0.1 s", "1 s"];
const BARS_PER_DECADE: usize = 5;

pub fn page(visit: &Visit) -> Result<Page> {
    let (latencies, now) = (&visit.overview()?.latencies, visit.snapshot.taken);
    let (report, histograms) = (latencies.report(WINDOW_MAX, now), latencies.histograms(WINDOW_MAX, now));
    let commands = [
        Action { purpose: "Watch this in a terminal", command: "latency", subject: "", flags: &[] },
        Action {
            purpose: "Measure from a client's side",
            command: "bench",
            subject: "",
            flags: &["--out", "results"],
        },
    ];
    let body = html! {
        h1 { "Latency" }
        p.muted {
            "The time inside the broker over the last minute, from the read of a request until its answer is written. "
            "The network and the client come on top."
        }
        @for (request, title) in [("send", "Sends"), ("pull", "Pulls")] {
            h2 { (title) }
            @if let Some(slowest) = report.slowest(request) {
                p id={ "slowest-" (request) } {
                    strong { "The slowest stage is " (slowest.stage) ", with a p99 of " (milliseconds(slowest.p99_us)) " ms." }
                    " That is " (meaning(request, &slowest.stage)) ". " (advice(&slowest.stage))
                }
                (stages(request, &report, &histograms))
                (plots(request, latencies, &histograms, now))
            } @else {
                p.muted { "No " (request) " has been answered in the last minute." }
            }
        }
        (actions(visit, &commands))
    };
    Ok(Page::new(Tab::Latency, "Latency", body))
}

fn meaning(request: &str, stage: &str) -> &'static str {
    match stage {
        "decode" => "the time to parse what was read from the socket",
        "hop" => "the wait for the shard that owns the queue",
        "seal" => "the wait for earlier writes to the log",
        "write" => "the write to the disk",
        "sync" => "the wait until the disk has made the write durable",
        "replica" => "the wait until the replicas have synced it too",
        "held" => "the wait for a new message, which is not in the total",
        "disk" => "the read from the disk or the tier",
        "answer" => "the time until the socket takes the answer",
        _ if request == "send" => "the whole send",
        _ => "the whole pull",
    }
}

fn advice(stage: &str) -> &'static str {
    match stage {
        "write" | "sync" => {
            "On a healthy broker the disk is the slowest part. If it is too slow, kerolox doctor measures it."
        }
        "seal" => "If it is too long, the disk or a replica is not keeping up.",
        "replica" => "If it is too long, look at the network and at the replicas' disks.",
        "disk" => "Consumers are reading a backlog that is larger than the cache.",
        "answer" => "If it is too long, a shard is busy or a client is slow to read.",
        _ => {
            "If it is too long, a shard is busy: give the broker more cores, or spread the load over more queues."
        }
    }
}

/// A row for each stage, with its histogram and its percentiles.
fn stages(request: &str, report: &LatencyReport, histograms: &[Histogram<u64>]) -> Markup {
    let rows = html! {
        @for it in report.stages.iter().filter(|it| it.request == request) {
            tr.slowest[report.slowest(request) == Some(it)] {
                td { strong { (it.stage) } div.muted.small { (meaning(request, &it.stage)) } }
                td { @if let Some(index) = STAGES.iter().position(|&stage| stage == (request, &it.stage)) { (bars(&histograms[index])) } }
                @for us in [it.p50_us, it.p99_us, it.p999_us, it.max_us] { td.number { (milliseconds(us)) } }
                td.number { (number(it.count)) }
            }
        }
    };
    table(
        &format!("{request}-stages"),
        &["Stage", "Histogram", ">p50 ms", ">p99 ms", ">p99.9 ms", ">Max ms", ">Count"],
        rows,
    )
}

/// The tallest bar fills the height. A bar that holds anything can be seen.
fn bars(histogram: &Histogram<u64>) -> Markup {
    let mut counts = [0; DECADES.len() * BARS_PER_DECADE];
    for value in histogram.iter_recorded() {
        let bar = (value.value_iterated_to().max(1) as f64).log10() * BARS_PER_DECADE as f64;
        counts[(bar as usize).min(counts.len() - 1)] += value.count_at_value();
    }
    let most = counts.into_iter().max().unwrap_or(0).max(1);
    let percent = |count: u64| if count == 0 { 0 } else { (100 * count / most).max(5) };
    html! {
        div.bars { @for count in counts { i style={ "height:" (percent(count)) "%" } {} } }
        div.decades { @for label in DECADES { span { (label) } } }
    }
}

fn plots(request: &str, latencies: &Latencies, histograms: &[Histogram<u64>], now: Instant) -> Markup {
    let ms = |us: u64| us.max(1) as f64 / 1e3;
    let (mut by_percentile, mut by_time) = (Vec::new(), Vec::new());
    for (index, (&(of, stage), histogram)) in STAGES.iter().zip(histograms).enumerate() {
        if of == request && stage != "held" && !histogram.is_empty() {
            let points = PERCENTILES.map(|it| (it, ms(histogram.value_at_percentile(it))));
            by_percentile.push(Series { label: stage.into(), points: points.into() });
            let points =
                latencies.history(index, 0.99, now).into_iter().map(|(ago, us)| (-ago, ms(us.into())));
            by_time.push(Series { label: stage.into(), points: points.collect() });
        }
    }
    let chart = |x| Chart { x, y: Axis::log("ms"), size: (520, 260) };
    html! {
        div.grid {
            (chart(Axis::percentile("percentile")).figure(&format!("Stages of a {request}, by percentile"), &by_percentile))
            (chart(Axis::linear("seconds from now")).figure("Their p99, second by second", &by_time))
        }
    }
}
