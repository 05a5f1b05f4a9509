//! The traffic: one thread that serves every socket, and allocates nothing for a message.
//!
//! Times in this module are `Duration`s since the load began.

mod answer;
mod consumer;
mod frames;
mod id;
mod ledger;
mod links;
mod meter;
mod producer;
mod schedule;
mod thread;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::bail;
pub use consumer::Reading;
pub use ledger::Ledger;

use self::answer::Scanner;
use self::consumer::Consumer;
use self::links::Links;
use self::meter::{Meter, Tally};
use self::producer::Producer;
use super::offsets::Spans;
use super::{Progress, Workload};
use crate::client::{Queue, Security};
use crate::runtime::clock::Now;

/// Timeouts and progress are looked at this often, or more.
const SLEEP_MAX: Duration = Duration::from_millis(20);

/// A producer, a consumer, or a producer and then its consumer.
pub struct Load {
    workload: Workload,
    progress: Arc<Progress>,
    links: Links,
    producer: Option<Producer>,
    consumer: Option<Consumer>,
}

pub struct Loaded {
    pub started_ms: i64,
    pub elapsed: Duration,
    pub cores: Option<f64>,
    /// Of the sends or, if there were none, of the pulls.
    pub tally: Tally,
    /// From producer to consumer, if there were both.
    pub deliveries: Option<Meter>,
}

impl Load {
    pub fn new(workload: Workload, security: Security, progress: Arc<Progress>) -> anyhow::Result<Load> {
        Ok(Load { workload, progress, links: Links::new(security)?, producer: None, consumer: None })
    }

    pub async fn add_producer(&mut self, queues: &[Queue], ledger: &Ledger) -> anyhow::Result<()> {
        self.producer = Some(Producer::connect(&mut self.links, queues, &self.workload, ledger).await?);
        Ok(())
    }

    pub async fn add_consumer(&mut self, spans: &Spans, reading: Reading) -> anyhow::Result<()> {
        self.consumer = Some(Consumer::connect(&mut self.links, spans, reading, &self.workload).await?);
        Ok(())
    }

    /// Runs to the end on another thread, and enters in `ledger` what is acknowledged and what arrives.
    pub async fn run(self, ledger: &mut Ledger) -> anyhow::Result<Loaded> {
        let mut lent = std::mem::take(ledger);
        let loaded;
        (loaded, *ledger) = tokio::task::spawn_blocking(move || (self.play(&mut lent), lent)).await?;
        loaded
    }

    fn play(mut self, ledger: &mut Ledger) -> anyhow::Result<Loaded> {
        thread::sharpen_timers();
        let (mut scanner, mut ready) = (Scanner::new(), Vec::new());
        let (cpu_before, start) = (thread::cpu_time(), Now::read());
        let elapsed = loop {
            let now = start.instant.elapsed();
            if let Some(producer) = &mut self.producer {
                producer.plan(now);
                producer.write(&mut self.links, now, (start + now).wall_ms)?;
            }
            if let Some(consumer) = &mut self.consumer {
                consumer.write(&mut self.links, now)?;
            }
            if self.is_over(now, ledger)? {
                break now.max(Duration::from_micros(1));
            }
            let deadline = self.producer.as_ref().and_then(Producer::deadline);
            let sleep = deadline.map(|at| at.saturating_sub(start.instant.elapsed()));
            self.links.wait(sleep.filter(|&sleep| sleep < SLEEP_MAX), SLEEP_MAX, &mut ready)?;
            for &link in &ready {
                self.receive(link, start.instant, &mut scanner, ledger)?;
            }
        };
        let cpu = thread::cpu_time().zip(cpu_before).map(|(after, before)| after - before);
        let pulls = self.consumer.map(Consumer::finish);
        let (tally, deliveries) = match (self.producer, pulls) {
            (Some(producer), pulls) => (producer.finish(elapsed), pulls.map(|tally| tally.meter)),
            (None, pulls) => (pulls.expect("a load has a producer or a consumer"), None),
        };
        let cores = cpu.map(|cpu| (cpu.div_duration_f64(elapsed) * 100.0).round() / 100.0);
        Ok(Loaded { started_ms: start.wall_ms, elapsed, cores, tally, deliveries })
    }

    fn receive(
        &mut self,
        link: usize,
        start: Instant,
        scanner: &mut Scanner,
        ledger: &mut Ledger,
    ) -> anyhow::Result<()> {
        self.links.read(link)?;
        let now = start.elapsed();
        let mut producer = self.producer.as_mut().filter(|producer| producer.owns(link));
        while let Some((prefix, frame)) = self.links.next_frame(link)? {
            let Some(answer) = scanner.scan(prefix, frame)? else { continue };
            if let Some(producer) = &mut producer {
                producer.handle_answer(&answer, now, ledger);
            } else if let Some(consumer) = &mut self.consumer {
                consumer.handle_answer(&answer, now, ledger)?;
            }
        }
        // At the same `now`, so that a closed loop replaces every send that it counts.
        if let Some(producer) = producer {
            producer.plan(now);
        }
        Ok(())
    }

    /// Also notes the progress, and fails if the broker has been silent for too long.
    fn is_over(&self, now: Duration, ledger: &Ledger) -> anyhow::Result<bool> {
        let timeout = self.workload.timeout;
        let (is_over, share, silence) = match (&self.producer, &self.consumer) {
            (Some(producer), Some(consumer)) if producer.is_over(now) => {
                let quiet = consumer.silence(now).min(now - producer.last_answer());
                return Ok(ledger.verdict().missing == 0 || quiet > timeout);
            }
            (Some(producer), _) => (producer.is_over(now), producer.share_done(now), producer.silence(now)),
            (None, Some(consumer)) => (consumer.is_over(), consumer.share_done(), consumer.silence(now)),
            (None, None) => return Ok(true),
        };
        self.progress.set(share);
        if !is_over && silence > timeout {
            let timeout = humantime::format_duration(timeout);
            bail!("the broker has done nothing for {timeout}: see its log, or raise --timeout");
        }
        Ok(is_over)
    }
}
