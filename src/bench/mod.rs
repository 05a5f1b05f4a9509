//! A closed-loop load of sends, against any broker that speaks the protocol.

mod load;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::bail;
use hdrhistogram::Histogram;
use serde::Serialize;
use tokio::task::JoinSet;

use crate::client::{Cluster, Connection, Error};
use crate::wire::code::response;

/// Apache's broker may take a moment to index what it has acknowledged.
const SETTLE_MAX: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, Serialize)]
pub struct Workload {
    pub topic: String,
    pub body_bytes: usize,
    pub in_flight: usize,
    /// To each broker.
    pub connections: usize,
    #[serde(skip)]
    pub warm_up: Duration,
    #[serde(skip)]
    pub duration: Duration,
}

#[derive(Debug, Serialize)]
pub struct Report {
    #[serde(flatten)]
    pub workload: Workload,
    pub queues: usize,
    pub seconds: f64,
    /// Sends that succeeded and that failed, after the warm-up.
    pub messages: u64,
    pub errors: u64,
    pub first_error: Option<String>,
    pub messages_per_second: f64,
    /// From handing a send to the socket until reading its answer.
    pub latency_us: Percentiles,
}

#[derive(Debug, Serialize)]
pub struct Percentiles {
    pub p50: u64,
    pub p90: u64,
    pub p99: u64,
    pub p999: u64,
    pub max: u64,
}

/// Creates the topic with `queues` queues if it does not exist. Fails if the queues grow by less than was acknowledged.
pub async fn run(cluster: &Cluster, workload: Workload, queues: u32) -> anyhow::Result<Report> {
    if cluster.route(&workload.topic).await.is_err_and(|error| error.has_code(response::TOPIC_NOT_EXIST)) {
        cluster.put_topic(&workload.topic, queues.into()).await?;
    }
    let queues = cluster.write_queues(&workload.topic).await?;
    let stored_before = stored(cluster, &workload.topic).await?;

    let addresses: BTreeSet<_> = queues.iter().map(|queue| &queue.address).collect();
    let lanes = (addresses.len() * workload.connections).min(workload.in_flight);
    let body: Arc<[u8]> =
        std::iter::repeat_with(|| fastrand::alphanumeric() as u8).take(workload.body_bytes).collect();
    let mut tasks = JoinSet::new();
    let start = Instant::now() + workload.warm_up;
    for (lane, &address) in addresses.iter().cycle().take(lanes).enumerate() {
        let lane = load::Lane {
            queues: queues.iter().filter(|queue| queue.address == *address).cloned().collect(),
            body: body.clone(),
            in_flight: (workload.in_flight + lane) / lanes,
            measured: start..start + workload.duration,
        };
        tasks.spawn(lane.run(Connection::connect(address).await?));
    }
    let mut total = load::Tally::default();
    while let Some(tally) = tasks.join_next().await {
        total.add(tally??);
    }

    let give_up_at = Instant::now() + SETTLE_MAX;
    loop {
        match stored(cluster, &workload.topic).await?.saturating_sub(stored_before) {
            grown if grown >= total.acknowledged => break,
            grown if Instant::now() > give_up_at => {
                bail!("{} sends were acknowledged, but the queues grew by {grown}", total.acknowledged)
            }
            _ => tokio::time::sleep(Duration::from_millis(100)).await,
        }
    }
    let (seconds, messages) = (workload.duration.as_secs_f64(), total.latency_us.len());
    Ok(Report {
        workload,
        queues: queues.len(),
        seconds,
        messages,
        errors: total.errors,
        first_error: total.first_error,
        messages_per_second: messages as f64 / seconds,
        latency_us: percentiles(&total.latency_us),
    })
}

async fn stored(cluster: &Cluster, topic: &str) -> Result<u64, Error> {
    Ok(cluster
        .describe_topic(topic)
        .await?
        .iter()
        .flat_map(|broker| &broker.status.queues)
        .map(|queue| queue.max_offset)
        .sum())
}

fn percentiles(histogram: &Histogram<u64>) -> Percentiles {
    let [p50, p90, p99, p999] = [0.5, 0.9, 0.99, 0.999].map(|quantile| histogram.value_at_quantile(quantile));
    Percentiles { p50, p90, p99, p999, max: histogram.max() }
}
