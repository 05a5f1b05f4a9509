//! The first page: whether anything is wrong, and then how the broker has fared in the last hour.

use std::time::Instant;

use bytesize::ByteSize;
use maud::{Markup, html};

use super::findings;
use super::history::Sample;
use super::layout::{Page, Tab};
use super::visit::Visit;
use super::widgets::{
    self, Tone, count, facts, group_link, milliseconds, number, rate, table, tiles, topic_link,
};
use crate::metrics::Overview;
use crate::metrics::latency::WINDOW_MAX;
use crate::model::Result;
use crate::model::names::is_system_topic;
use crate::plot::{Axis, Chart, Series};
use crate::server::http::snapshot::{Serving, Snapshot};
use crate::words;

const TOP_ROWS: usize = 5;

pub async fn page(visit: Visit, samples: Vec<Sample>) -> Result<Page> {
    visit.draw(move |visit| Ok(Page::new(Tab::Overview, "Overview", body(visit, &samples)))).await
}

fn body(visit: &Visit, samples: &[Sample]) -> Markup {
    let snapshot = &*visit.snapshot;
    let notes = findings::all(snapshot);
    let problems = notes.iter().filter(|note| note.tone == Tone::Bad).count();
    html! {
        @if problems > 0 {
            h1.bad #verdict { (count(problems, "problem")) }
        } @else if !notes.is_empty() {
            h1.warn #verdict { (count(notes.len(), "thing")) " to look at" }
        } @else {
            h1.good #verdict { "Nothing is wrong" }
        }
        (widgets::notes("findings", &notes))
        @match visit.serving() {
            Ok(serving) => {
                (figures(&serving.overview, snapshot.taken))
                (last_hour(samples, snapshot.taken))
                div.grid { (busiest_topics(&serving.overview)) (slowest_groups(&serving.overview)) }
            }
            Err(error) => p { (widgets::sentence(&error.remark)) " " a href="cluster" { "See the cluster." } },
        }
        h2 { "This node" }
        (node(snapshot))
    }
}

fn figures(overview: &Overview, now: Instant) -> Markup {
    let [sends, _] = overview.latencies.totals(WINDOW_MAX, now);
    let p99 = if sends.is_empty() {
        "-".into()
    } else {
        format!("{} ms", milliseconds(sends.value_at_quantile(0.99)))
    };
    tiles(&[
        ("Stored/s", rate(Some(overview.stored.per_second))),
        ("Delivered/s", rate(Some(overview.pulled.per_second))),
        ("Lag", number(overview.lag())),
        ("Send p99", p99),
        ("Connections", number(overview.connections)),
    ])
}

fn last_hour(samples: &[Sample], now: Instant) -> Markup {
    let is_short =
        samples.first().is_none_or(|oldest| now.saturating_duration_since(oldest.at).as_secs() < 300);
    let (unit_seconds, x) = if is_short { (1.0, "seconds from now") } else { (60.0, "minutes from now") };
    let series = |label: &str, value: fn(&Sample) -> Option<f64>| {
        let ago = |sample: &Sample| now.saturating_duration_since(sample.at).as_secs_f64() / unit_seconds;
        Series {
            label: label.into(),
            points: samples.iter().filter_map(|it| Some((-ago(it), value(it)?))).collect(),
        }
    };
    let chart = |y| Chart { x: Axis::linear(x), y: Axis::linear(y), size: (420, 220) };
    let rates = [
        series("stored", |it| Some(it.stored_per_second)),
        series("delivered", |it| Some(it.pulled_per_second)),
    ];
    let lag = [series("all groups together", |it| Some(it.lag as f64))];
    let latency = [
        series("sends", |it| Some(it.p99_us[0]? as f64 / 1e3)),
        series("pulls", |it| Some(it.p99_us[1]? as f64 / 1e3)),
    ];
    html! {
        h2 { "The last hour" }
        @if samples.is_empty() {
            p.muted { "The first figures appear ten seconds after the broker has begun to serve." }
        } @else {
            div.grid.thirds #history {
                (chart("messages/s").figure("Rates", &rates))
                (chart("messages").figure("Lag", &lag))
                (chart("ms").figure("Latency inside the broker, p99", &latency))
            }
        }
    }
}

/// The few rows with the highest measure. Rows of equal measure keep their order.
fn top<'a, T>(rows: impl Iterator<Item = &'a T>, measure: impl Fn(&T) -> u64) -> Vec<&'a T> {
    let mut rows: Vec<_> = rows.collect();
    rows.sort_by_cached_key(|row| u64::MAX - measure(row));
    rows.truncate(TOP_ROWS);
    rows
}

fn busiest_topics(overview: &Overview) -> Markup {
    let topics = || overview.topics.iter().filter(|it| !is_system_topic(&it.name));
    let rows = html! {
        @for it in top(topics(), |it| (1e3 * it.per_second.unwrap_or(0.0)) as u64) {
            tr { td.text { (topic_link(&it.name)) } td.number { (rate(it.per_second)) } td.number { (number(it.messages.retained)) } }
        }
    };
    html! {
        section {
            h2 { "Busiest topics " a.more href="topics" { "all " (number(topics().count())) } }
            (table("topics", &["Topic", ">Stored/s", ">Retained"], rows))
        }
    }
}

fn slowest_groups(overview: &Overview) -> Markup {
    let rows = html! {
        @for it in top(overview.groups.iter(), |it| it.lag()) {
            tr { td.text { (group_link(&it.name)) } td.number { (number(it.lag())) } td.number { (number(it.member_count)) } }
        }
    };
    html! {
        section {
            h2 { "Groups with the most lag " a.more href="groups" { "all " (number(overview.groups.len())) } }
            (table("groups", &["Group", ">Lag", ">Members"], rows))
        }
    }
}

fn node(snapshot: &Snapshot) -> Markup {
    let (health, uptime) = (&snapshot.health, widgets::roughly(snapshot.uptime));
    let mut rows = vec![
        (
            "Program",
            html! {
                "Kerolox " (env!("CARGO_PKG_VERSION")) " at " (snapshot.local.address) ", up for " (uptime) ". "
                a href="metrics" { "Metrics" }
            },
        ),
        (
            "Disk",
            html! { (ByteSize(snapshot.disk_free_bytes)) " of " (ByteSize(snapshot.disk_total_bytes)) " are free." },
        ),
        (
            "Scrub",
            html! {
                (ByteSize(health.scrubbed_bytes)) " of the log have been read back and found intact. Whole passes: " (health.passes) "."
            },
        ),
    ];
    if let Some(Serving { overview, retained_bytes, epoch, tier, .. }) = &snapshot.serving {
        let [timers, halves] = overview.pending;
        let cached = ByteSize(overview.cache.held_bytes.iter().sum());
        rows.push((
            "Log",
            html! { (ByteSize(*retained_bytes)) " on the disk, and " (cached) " cached. Epoch " (epoch) "." },
        ));
        rows.push((
            "Pending",
            html! { "Timers and retries: " (number(timers)) ". Open transactions: " (number(halves)) "." },
        ));
        if let Some(tier) = tier {
            let backed_up = words::time::format(Some(tier.backed_up_ms).filter(|&ms| ms > 0));
            rows.push((
                "Tier",
                html! {
                    "It holds " (ByteSize(tier.log_bytes)) " of the log, and " (ByteSize(tier.waiting_bytes))
                    " wait for their upload. Last backup: " (backed_up) "."
                },
            ));
        }
    }
    facts("node", &rows)
}
