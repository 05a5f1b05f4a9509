//! The steps of one run: prepare the topic, load it, check it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};

use super::load::{Ledger, Load, Loaded, Reading};
use super::offsets::Spans;
use super::outcome::{Measured, Percentiles, Run, Shape, Verdict, digest};
use super::{Check, Mode, Progress, Workload};
use crate::client::{Cluster, Queue};
use crate::wire::code::response;

/// Other senders can make the queues look complete before our last messages are indexed.
const SECOND_LOOK_AFTER: Duration = Duration::from_secs(1);
const ROUTE_POLL: Duration = Duration::from_millis(100);

/// One result, or for a backlog two: the fill's and the drain's. Lost messages are a result, not an error.
pub async fn run(
    cluster: &Cluster,
    workload: &Workload,
    progress: &Arc<Progress>,
) -> anyhow::Result<Vec<Measured>> {
    let trial = Trial { cluster, workload, progress };
    progress.begin("preparing");
    if workload.mode == Mode::Drain { Ok(vec![trial.drain_topic().await?]) } else { trial.send().await }
}

struct Trial<'a> {
    cluster: &'a Cluster,
    workload: &'a Workload,
    progress: &'a Arc<Progress>,
}

impl Trial<'_> {
    async fn send(&self) -> anyhow::Result<Vec<Measured>> {
        let Workload { topic, mode, check, timeout, .. } = self.workload;
        let queues = self.write_queues().await?;
        let before = Spans::stored(self.cluster, topic).await?;
        let mut ledger = Ledger::new(self.workload.body_bytes, *check);
        let mut load = self.load("sending")?;
        load.add_producer(&queues, &ledger).await?;
        if *mode == Mode::EndToEnd {
            load.add_consumer(&before, Reading::Follow).await?;
        }
        let sent = load.run(&mut ledger).await?;

        self.progress.begin("checking");
        let grown = before.growth(self.cluster, topic, ledger.acknowledged(), *timeout).await?;
        let by_offsets = Verdict::by_offsets(ledger.acknowledged(), grown.messages());
        if *mode == Mode::Backlog {
            let fill = self.measured(Mode::Fill, queues.len(), sent, by_offsets);
            return Ok(vec![fill, self.drain(&grown, ledger).await?]);
        }
        if *check == Check::Ids && *mode != Mode::EndToEnd {
            self.read_back(&grown, &mut ledger).await.context("cannot read the messages back")?;
        }
        let verdict = if *check == Check::Ids { ledger.verdict() } else { by_offsets };
        Ok(vec![self.measured(*mode, queues.len(), sent, verdict)])
    }

    async fn drain_topic(&self) -> anyhow::Result<Measured> {
        let topic = &self.workload.topic;
        let stored = match Spans::stored(self.cluster, topic).await {
            Err(error) if error.has_code(response::TOPIC_NOT_EXIST) => Spans(Vec::new()),
            stored => stored?,
        };
        ensure!(stored.messages() > 0, "topic {topic} has nothing to drain: run with --mode fill first");
        self.drain(&stored, Ledger::new(0, Check::Offsets)).await
    }

    async fn drain(&self, spans: &Spans, mut ledger: Ledger) -> anyhow::Result<Measured> {
        let mut load = self.load("draining")?;
        load.add_consumer(spans, Reading::Drain).await?;
        let drained = load.run(&mut ledger).await?;
        let verdict = match ledger.verdict() {
            verdict if verdict.method == Check::Ids => verdict,
            _ => Verdict::by_offsets(spans.messages(), drained.tally.meter.messages()),
        };
        Ok(self.measured(Mode::Drain, spans.0.len(), drained, verdict))
    }

    async fn read_back(&self, spans: &Spans, ledger: &mut Ledger) -> anyhow::Result<()> {
        self.read(spans, ledger).await?;
        if ledger.verdict().missing > 0 {
            tokio::time::sleep(SECOND_LOOK_AFTER).await;
            let late = spans.growth(self.cluster, &self.workload.topic, 0, Duration::ZERO).await?;
            self.read(&late, ledger).await?;
        }
        Ok(())
    }

    async fn read(&self, spans: &Spans, ledger: &mut Ledger) -> anyhow::Result<()> {
        let mut load = self.load("reading back")?;
        load.add_consumer(spans, Reading::Check).await?;
        load.run(ledger).await.map(drop)
    }

    fn load(&self, step: &'static str) -> anyhow::Result<Load> {
        self.progress.begin(step);
        Load::new(self.workload.clone(), self.cluster.security().clone(), self.progress.clone())
    }

    /// Creates the topic if need be.
    async fn write_queues(&self) -> anyhow::Result<Vec<Queue>> {
        let Workload { topic, queues, timeout, .. } = self.workload;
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

    fn measured(&self, mode: Mode, queues: usize, loaded: Loaded, check: Verdict) -> Measured {
        let (workload, tally, deliveries) = (self.workload, loaded.tally, loaded.deliveries);
        let (messages, measured) = (tally.meter.messages(), tally.meter.measured(loaded.elapsed));
        let (is_drain, seconds) =
            (mode == Mode::Drain, measured.end.saturating_sub(measured.start).as_secs_f64());
        let intervals = tally.meter.finish(loaded.elapsed);
        let deliveries = deliveries.map(|meter| meter.finish(loaded.elapsed));
        let (latency_us, latency) = digest(&intervals);
        let (end_to_end_us, end_to_end) = deliveries.as_deref().map(digest).unzip();
        let shape = Shape {
            label: workload.label.clone(),
            workload: workload.name.clone(),
            mode,
            topic: workload.topic.clone(),
            queues,
            body_bytes: if is_drain {
                (tally.pulled_bytes / messages.max(1)) as usize
            } else {
                workload.body_bytes
            },
            batch: if is_drain { 1 } else { workload.batch },
            in_flight: if is_drain { workload.in_flight.min(queues) } else { workload.in_flight },
            connections: workload.connections,
            pull_size: matches!(mode, Mode::Drain | Mode::EndToEnd).then_some(workload.pull_size),
            rate: workload.rate.filter(|_| !is_drain),
        };
        let run = Run {
            shape,
            started_ms: loaded.started_ms + measured.start.as_millis() as i64,
            seconds,
            messages,
            messages_per_second: messages as f64 / seconds,
            errors: tally.errors,
            first_error: tally.first_error,
            unsent: tally.unsent,
            longest_stall_ms: tally.stall.longest().as_micros() as f64 / 1e3,
            latency_us,
            end_to_end_us,
            send_delay_us: tally.send_delay.as_ref().map(Percentiles::of),
            generator_cores: loaded.cores,
            check,
            spread: None,
            latency,
            end_to_end,
        };
        Measured { run, latency: intervals, end_to_end: deliveries }
    }
}
