//! Gathers repeats, and names each lot by what sets it apart.

use serde::Serialize;

use crate::bench::Mode;
use crate::bench::histogram::{self, Histogram};
use crate::bench::outcome::{Detail, Params, Run, Spread, Spreads};
use crate::plot::number;

/// The repeats of one shape. There is at least one.
#[derive(Serialize)]
pub struct RunGroup<'a> {
    pub name: String,
    /// The name of the groups that differ from it only in their rate.
    #[serde(skip)]
    pub ladder: String,
    #[serde(flatten)]
    pub params: &'a Params,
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

impl RunGroup<'_> {
    pub fn longest_stall_ms(&self) -> f64 {
        self.runs.iter().map(|run| run.longest_stall_ms).fold(0.0, f64::max)
    }

    pub fn sum(&self, count: impl Fn(&Run) -> u64) -> u64 {
        self.runs.iter().map(|run| count(run)).fold(0, u64::saturating_add)
    }
}

/// In the order of their first runs.
pub fn groups(runs: &[Run]) -> anyhow::Result<Vec<RunGroup<'_>>> {
    let mut sets: Vec<Vec<&Run>> = Vec::new();
    for run in runs {
        match sets.iter_mut().find(|set| set[0].params == run.params) {
            Some(set) => set.push(run),
            None => sets.push(vec![run]),
        }
    }
    let all: Vec<_> = sets.iter().map(|set| &set[0].params).collect();
    sets.into_iter().map(|runs| group(runs, &all)).collect()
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

fn group<'a>(runs: Vec<&'a Run>, all: &[&Params]) -> anyhow::Result<RunGroup<'a>> {
    let (params, spreads) = (&runs[0].params, spreads(&runs).expect("a group has a run"));
    let worst = runs.iter().max_by_key(|run| run.latency_us.max).expect("a group has a run");
    let mut latencies = vec![Latency {
        kind: if params.mode == Mode::Drain { "pull" } else { "send" },
        histogram: histogram::sum(runs.iter().map(|run| run.latency.histogram.as_str()))?,
        p99_us: spreads.p99_us,
        worst: &worst.latency,
    }];
    if let Some((p99_us, worst)) = spreads.end_to_end_p99_us.zip(worst.end_to_end.as_ref()) {
        let parts = runs.iter().flat_map(|run| &run.end_to_end).map(|detail| detail.histogram.as_str());
        latencies.push(Latency { kind: "end to end", histogram: histogram::sum(parts)?, p99_us, worst });
    }
    let ladder = ladder_name(params, all);
    let name = params.rate.map_or(ladder.clone(), |rate| format!("{ladder} at {}/s", number(rate as f64, 0)));
    Ok(RunGroup { name, ladder, params, runs, spreads, latencies })
}

/// The label and the workload, then each setting that tells the shape from another with the same name so far.
fn ladder_name(params: &Params, all: &[&Params]) -> String {
    let settings: [fn(&Params) -> String; 8] = [
        |params| params.mode.name().into(),
        |params| format!("{} bytes", params.body_bytes),
        |params| format!("batches of {}", params.batch),
        |params| format!("{} queues", params.queues),
        |params| format!("{} in flight", params.in_flight),
        |params| format!("{} connections", params.connections),
        |params| format!("pulls of {}", params.pull_size.unwrap_or(0)),
        |params| format!("topic {}", params.topic),
    ];
    let mut parts: Vec<_> = [&params.label, &params.workload].into_iter().flatten().cloned().collect();
    let mut alike: Vec<_> = all
        .iter()
        .filter(|other| (&other.label, &other.workload) == (&params.label, &params.workload))
        .collect();
    for setting in settings {
        let (own, before) = (setting(params), alike.len());
        alike.retain(|other| setting(other) == own);
        if alike.len() < before {
            parts.push(own);
        }
    }
    if parts.is_empty() { params.mode.name().into() } else { parts.join(", ") }
}
