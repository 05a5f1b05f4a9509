//! The steps of one run: prepare the topic, load it, check it.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use indicatif::ProgressBar;

use super::load::{Content, GrpcLoad, Load, LoadResult, ReadMode, Tracker};
use super::offsets::Spans;
use super::outcome::{CheckResult, Measurement, Params, Percentiles, Run, summarize};
use super::{Check, Mode, Workload};
use crate::client::{Cluster, Queue};
use crate::wire::response;

/// Other senders can make the queues look complete before our last messages are indexed.
const SECOND_LOOK_AFTER: Duration = Duration::from_secs(1);
const ROUTE_POLL: Duration = Duration::from_millis(100);

/// Runs a workload once. A backlog and a lease run give the fill's result and then their own, and any other mode gives one.
/// Lost messages are a result, not an error. `bar` must be [`PROGRESS_STEPS`](super::PROGRESS_STEPS) long, and have
/// a steady tick if it is visible.
pub async fn run(cluster: &Cluster, workload: &Workload, bar: &ProgressBar) -> Result<Vec<Measurement>> {
    let runner = Runner { cluster, workload, topics: workload.topic_names(), bar };
    runner.begin("preparing");
    if workload.mode == Mode::Drain { Ok(vec![runner.drain_topic().await?]) } else { runner.send().await }
}

/// Takes one run through its steps. Each step that makes traffic is one [`Load`].
struct Runner<'a> {
    cluster: &'a Cluster,
    workload: &'a Workload,
    topics: Vec<String>,
    bar: &'a ProgressBar,
}

impl Runner<'_> {
    /// Runs any mode that begins by sending.
    async fn send(&self) -> Result<Vec<Measurement>> {
        let Workload { mode, check, timeout, .. } = self.workload;
        let queues = self.write_queues().await?;
        let before = Spans::stored(self.cluster, &self.topics).await?;
        let tracker = Tracker::new(Content::new(self.workload), *check, self.workload.readers());
        let (sent, mut tracker) = self.produce(&queues, &before, tracker).await?;
        if *check == Check::None {
            let unchecked = CheckResult::unchecked(tracker.acknowledged);
            return Ok(vec![self.measurement(*mode, queues.len(), sent, unchecked)]);
        }

        self.begin("checking");
        let grown = before.growth(self.cluster, &self.topics, tracker.acknowledged, *timeout).await?;
        let by_offsets = CheckResult::by_offsets(tracker.acknowledged, grown.messages());
        if matches!(mode, Mode::Backlog | Mode::Lease) {
            let fill = self.measurement(Mode::Fill, queues.len(), sent, by_offsets);
            return Ok(vec![fill, self.drain(&grown, tracker).await?]);
        }
        if *check == Check::Ids && *mode != Mode::EndToEnd {
            tracker = self.read_back(&grown, tracker).await.context("cannot read the messages back")?;
        }
        let checked = if *check == Check::Ids { tracker.result() } else { by_offsets };
        Ok(vec![self.measurement(*mode, queues.len(), sent, checked)])
    }

    /// `before` is what the queues hold already.
    async fn produce(
        &self,
        queues: &[Queue],
        before: &Spans,
        mut tracker: Tracker,
    ) -> Result<(LoadResult, Tracker)> {
        if let Some(endpoint) = &self.workload.grpc {
            let sent = self.grpc_load("sending", endpoint, false).await?.send(&mut tracker).await?;
            return Ok((sent, tracker));
        }
        let mut load = self.load("sending")?;
        load.add_producer(queues, &tracker).await?;
        if self.workload.mode == Mode::EndToEnd {
            load.add_consumer(before, ReadMode::Follow).await?;
        }
        load.run(tracker).await
    }

    async fn lease(&self, spans: &Spans, mut tracker: Tracker) -> Result<(LoadResult, Tracker)> {
        let starts = spans.0.iter().map(|(queue, offsets)| (queue, offsets.start));
        self.cluster.start_group_at(&self.workload.lease_group(), starts).await?;
        if let Some(endpoint) = &self.workload.grpc {
            let (load, receivers) = (
                self.grpc_load("draining", endpoint, true).await?,
                self.workload.in_flight.min(spans.0.len()),
            );
            return Ok((load.lease(spans.messages(), receivers, &mut tracker).await?, tracker));
        }
        let mut load = self.load("draining")?;
        load.add_leaser(spans).await?;
        load.run(tracker).await
    }

    async fn drain_topic(&self) -> Result<Measurement> {
        let topic = &self.workload.topic;
        let stored = match Spans::stored(self.cluster, &self.topics).await {
            Err(error) if error.has_code(response::TOPIC_NOT_EXIST) => Spans(Vec::new()),
            stored => stored?,
        };
        ensure!(stored.messages() > 0, "topic {topic} has nothing to drain: run with --mode fill first");
        self.drain(&stored, Tracker::new(Content::new(self.workload), Check::Offsets, 1)).await
    }

    async fn drain(&self, spans: &Spans, tracker: Tracker) -> Result<Measurement> {
        let (mode, (drained, tracker)) = if self.workload.mode == Mode::Lease {
            (Mode::Lease, self.lease(spans, tracker).await?)
        } else {
            let mut load = self.load("draining")?;
            load.add_consumer(spans, ReadMode::Drain).await?;
            (Mode::Drain, load.run(tracker).await?)
        };
        let mut checked = tracker.result();
        if checked.method == Check::Offsets {
            checked = CheckResult::by_offsets(spans.messages(), drained.stats.meter.messages);
        }
        Ok(self.measurement(mode, spans.0.len(), drained, checked))
    }

    async fn read_back(&self, spans: &Spans, tracker: Tracker) -> Result<Tracker> {
        let tracker = self.read(spans, tracker).await?;
        if tracker.result().missing == 0 {
            return Ok(tracker);
        }
        tokio::time::sleep(SECOND_LOOK_AFTER).await;
        let late = spans.growth(self.cluster, &self.topics, 0, Duration::ZERO).await?;
        self.read(&late, tracker).await
    }

    async fn read(&self, spans: &Spans, tracker: Tracker) -> Result<Tracker> {
        let mut load = self.load("reading back")?;
        load.add_consumer(spans, ReadMode::Check).await?;
        Ok(load.run(tracker).await?.1)
    }

    fn begin(&self, step: &'static str) {
        self.bar.set_message(step);
        self.bar.set_position(0);
    }

    fn load(&self, step: &'static str) -> Result<Load> {
        self.begin(step);
        Load::new(self.workload.clone(), self.cluster, self.bar.clone())
    }

    async fn grpc_load(&self, step: &'static str, endpoint: &str, consumes: bool) -> Result<GrpcLoad<'_>> {
        self.begin(step);
        GrpcLoad::connect(endpoint, self.workload, self.cluster.security(), consumes, self.bar).await
    }

    /// Returns the queues to send to, broker by broker and then topic by topic.
    async fn write_queues(&self) -> Result<Vec<Queue>> {
        let mut queues = Vec::new();
        for topic in &self.topics {
            queues.extend(self.topic_queues(topic).await?);
        }
        queues.sort_by(|a, b| a.broker.cmp(&b.broker));
        Ok(queues)
    }

    /// Returns the writable queues of one topic, and creates the topic if need be.
    async fn topic_queues(&self, topic: &str) -> Result<Vec<Queue>> {
        let Workload { queues, timeout, .. } = self.workload;
        let brokers = match self.cluster.write_queues(topic).await {
            Err(error) if error.has_code(response::TOPIC_NOT_EXIST) => {
                self.cluster.put_topic(topic, (*queues).into()).await?.len()
            }
            found => return Ok(found?),
        };
        // Each broker tells the name server in its own time.
        let give_up_at = Instant::now() + *timeout;
        loop {
            let found = self.cluster.write_queues(topic).await;
            let is_whole = found.as_ref().is_ok_and(|found| found.len() >= brokers * *queues as usize);
            if is_whole || Instant::now() > give_up_at {
                return Ok(found?);
            }
            tokio::time::sleep(ROUTE_POLL).await;
        }
    }

    fn measurement(&self, mode: Mode, queues: usize, result: LoadResult, check: CheckResult) -> Measurement {
        let workload = self.workload;
        let LoadResult { started_ms, elapsed, cores, stats, deliveries, failovers } = result;
        let messages = stats.meter.messages;
        let window = stats.meter.measured(elapsed);
        let seconds = window.end.saturating_sub(window.start).as_secs_f64();
        let intervals = stats.meter.finish(elapsed);
        let delivered = deliveries.as_ref().map(|meter| meter.messages as f64 / workload.readers() as f64);
        let deliveries = deliveries.map(|meter| meter.finish(elapsed));
        let (latency_us, latency) = summarize(&intervals);
        let (end_to_end_us, end_to_end) = deliveries.as_deref().map(summarize).unzip();
        let only_reads = matches!(mode, Mode::Drain | Mode::Lease);
        let (&least, &most) = (workload.body_bytes.start(), workload.body_bytes.end());
        let mut params = Params {
            label: workload.label.clone(),
            workload: workload.name.clone(),
            mode,
            grpc: workload.grpc.is_some(),
            topic: workload.topic.clone(),
            topics: workload.topics,
            queues,
            body_bytes: workload.mean_body_bytes(),
            body_bytes_range: (least < most && !only_reads).then_some([least, most]),
            properties: (workload.mode != Mode::Drain).then_some(workload.properties),
            delay_ms: workload
                .delay
                .as_ref()
                .map(|delay| [delay.start(), delay.end()].map(|it| it.as_millis() as u64)),
            batch: workload.batch,
            in_flight: workload.in_flight,
            connections: workload.connections,
            pull_size: (only_reads || mode == Mode::EndToEnd).then_some(workload.pull_size),
            groups: workload.groups,
            rate: workload.rate,
        };
        if only_reads {
            params.body_bytes = (stats.pulled_bytes / messages.max(1)) as usize;
            params.batch = 1;
            params.in_flight = workload.in_flight.min(queues);
            params.rate = None;
        }
        let run = Run {
            params,
            started_ms: started_ms + window.start.as_millis() as i64,
            seconds,
            messages,
            messages_per_second: messages as f64 / seconds,
            delivered_per_second: delivered.map(|messages| messages / seconds),
            errors: stats.errors,
            first_error: stats.first_error,
            unsent: stats.unsent,
            longest_stall_ms: stats.stall.longest.as_micros() as f64 / 1e3,
            failovers,
            latency_us,
            end_to_end_us,
            send_delay_us: stats.send_delay.as_ref().map(Percentiles::of),
            generator_cores: cores,
            check,
            spread: None,
            latency,
            end_to_end,
        };
        Measurement { run, latency: intervals, end_to_end: deliveries }
    }
}
