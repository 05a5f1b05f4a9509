//! Gathers repeats, and names each lot by what sets it apart.

use serde::Serialize;

use crate::bench::Mode;
use crate::bench::histogram::{self, Histogram};
use crate::bench::outcome::{Detail, Run, Shape, Spread, Spreads};
use crate::plot::number;

/// The repeats of one shape. There is at least one.
#[derive(Serialize)]
pub struct Group<'a> {
    pub name: String,
    /// The name of the groups that differ from it only in their rate.
    #[serde(skip)]
    pub ladder: String,
    #[serde(flatten)]
    pub shape: &'a Shape,
    #[serde(skip)]
    pub runs: Vec<&'a Run>,
    #[serde(rename = "spread")]
    pub spreads: Spreads,
    /// That of the requests, then any from end to end.
    #[serde(skip)]
    pub latencies: Vec<Latency<'a>>,
}

pub struct Latency<'a> {
    pub kind: &'static str,
    /// Of all repeats together.
    pub histogram: Histogram,
    pub p99_us: Spread,
    /// Of the repeat with the worst latency, so that no stall goes unseen.
    pub worst: &'a Detail,
}

impl Group<'_> {
    pub fn longest_stall_ms(&self) -> f64 {
        self.runs.iter().map(|run| run.longest_stall_ms).fold(0.0, f64::max)
    }

    pub fn sum(&self, count: impl Fn(&Run) -> u64) -> u64 {
        self.runs.iter().map(|run| count(run)).fold(0, u64::saturating_add)
    }
}

/// In the order of their first runs.
pub fn groups(runs: &[Run]) -> anyhow::Result<Vec<Group<'_>>> {
    let mut lots: Vec<Vec<&Run>> = Vec::new();
    for run in runs {
        match lots.iter_mut().find(|lot| lot[0].shape == run.shape) {
            Some(lot) => lot.push(run),
            None => lots.push(vec![run]),
        }
    }
    let shapes: Vec<_> = lots.iter().map(|lot| &lot[0].shape).collect();
    lots.into_iter().map(|runs| group(runs, &shapes)).collect()
}

/// `None` if there are no runs.
pub fn spreads(runs: &[&Run]) -> Option<Spreads> {
    Some(Spreads {
        repeats: runs.len(),
        messages_per_second: Spread::of(runs.iter().map(|run| run.messages_per_second))?,
        p99_us: Spread::of(runs.iter().map(|run| run.latency_us.p99 as f64))?,
        end_to_end_p99_us: Spread::of(runs.iter().filter_map(|run| Some(run.end_to_end_us?.p99 as f64))),
    })
}

fn group<'a>(runs: Vec<&'a Run>, all: &[&Shape]) -> anyhow::Result<Group<'a>> {
    let (shape, spreads) = (&runs[0].shape, spreads(&runs).expect("a lot has a run"));
    let worst = runs.iter().max_by_key(|run| run.latency_us.max).expect("a lot has a run");
    let mut latencies = vec![Latency {
        kind: if shape.mode == Mode::Drain { "pull" } else { "send" },
        histogram: histogram::sum(runs.iter().map(|run| run.latency.histogram.as_str()))?,
        p99_us: spreads.p99_us,
        worst: &worst.latency,
    }];
    if let Some((p99_us, worst)) = spreads.end_to_end_p99_us.zip(worst.end_to_end.as_ref()) {
        let parts = runs.iter().flat_map(|run| &run.end_to_end).map(|detail| detail.histogram.as_str());
        latencies.push(Latency { kind: "end to end", histogram: histogram::sum(parts)?, p99_us, worst });
    }
    let ladder = ladder_name(shape, all);
    let name = shape.rate.map_or(ladder.clone(), |rate| format!("{ladder} at {}/s", number(rate as f64, 0)));
    Ok(Group { name, ladder, shape, runs, spreads, latencies })
}

/// The label and the workload, then each setting that tells the shape from another with the same name so far.
fn ladder_name(shape: &Shape, all: &[&Shape]) -> String {
    let settings: [fn(&Shape) -> String; 8] = [
        |shape| shape.mode.name().into(),
        |shape| format!("{} bytes", shape.body_bytes),
        |shape| format!("batches of {}", shape.batch),
        |shape| format!("{} queues", shape.queues),
        |shape| format!("{} in flight", shape.in_flight),
        |shape| format!("{} connections", shape.connections),
        |shape| format!("pulls of {}", shape.pull_size.unwrap_or(0)),
        |shape| format!("topic {}", shape.topic),
    ];
    let mut parts: Vec<_> = [&shape.label, &shape.workload].into_iter().flatten().cloned().collect();
    let mut alike: Vec<_> = all
        .iter()
        .filter(|other| (&other.label, &other.workload) == (&shape.label, &shape.workload))
        .collect();
    for setting in settings {
        let (own, before) = (setting(shape), alike.len());
        alike.retain(|other| setting(other) == own);
        if alike.len() < before {
            parts.push(own);
        }
    }
    if parts.is_empty() { shape.mode.name().into() } else { parts.join(", ") }
}
