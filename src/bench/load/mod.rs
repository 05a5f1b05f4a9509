//! Makes the traffic of a run. One thread serves every socket, and over remoting it allocates nothing for a message.
//!
//! When a primary fails or hands over, the load goes on: [`primaries`] finds the new primary and connects to it,
//! the unanswered requests are sent again, and [`gaps`] measures what that has cost.
//!
//! Times in this module are `Duration`s since the load began.

mod answer;
mod consumer;
mod content;
mod gaps;
mod grpc;
mod id;
mod leaser;
mod meter;
mod primaries;
mod producer;
mod schedule;
mod sockets;
mod template;
mod thread;
mod tracker;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
pub use consumer::ReadMode;
pub use content::Content;
pub use grpc::GrpcLoad;
use indicatif::ProgressBar;
pub use meter::{LoadResult, PROGRESS_STEPS};
pub use tracker::Tracker;

use self::answer::Scanner;
use self::consumer::Consumer;
use self::gaps::Gaps;
use self::leaser::Leaser;
use self::primaries::{Primaries, Reopened};
use self::producer::Producer;
use self::sockets::Sockets;
use super::Workload;
use super::offsets::Spans;
use crate::client::{Cluster, Queue, Security};
use crate::runtime::{Now, host};
use crate::wire::response;

/// A primary that is frozen or cut off closes no connection. So after this long without a success from a broker group,
/// the load searches for a new primary. It waits as long for the last answers of one that has been replaced.
const QUIET_MAX: Duration = Duration::from_millis(250);
/// How often the load looks for news of the primaries.
const NEWS_INTERVAL: Duration = Duration::from_millis(2);

/// The event loop of one step of a run. It owns the sockets, and drives a producer, a consumer or both, or else a
/// leaser. The producer must be added first.
pub struct Load {
    workload: Workload,
    /// Another thread draws the bar, so a slow terminal delays no send.
    bar: ProgressBar,
    bar_position: u64,
    name_servers: Vec<String>,
    security: Security,
    sockets: Sockets,
    /// How many sockets are waiting for a new connection.
    down: usize,
    /// The sockets that lead to a former primary, each with the time at which it is closed at the latest.
    retired: Vec<(usize, Duration)>,
    producer: Option<Producer>,
    consumer: Option<Consumer>,
    leaser: Option<Leaser>,
}

impl Load {
    pub fn new(workload: Workload, cluster: &Cluster, bar: ProgressBar) -> Result<Load> {
        // The usual soft limit of 1,024 open files is too low for thousands of connections.
        host::raise_descriptor_limit();
        Ok(Load {
            workload,
            bar,
            bar_position: 0,
            name_servers: cluster.name_servers.clone(),
            security: cluster.security().clone(),
            sockets: Sockets::new(cluster.security().clone())?,
            down: 0,
            retired: Vec::new(),
            producer: None,
            consumer: None,
            leaser: None,
        })
    }

    pub async fn add_producer(&mut self, queues: &[Queue], tracker: &Tracker) -> Result<()> {
        self.producer = Some(Producer::connect(&mut self.sockets, queues, &self.workload, tracker).await?);
        Ok(())
    }

    pub async fn add_consumer(&mut self, spans: &Spans, mode: ReadMode) -> Result<()> {
        self.consumer = Some(Consumer::connect(&mut self.sockets, spans, mode, &self.workload).await?);
        Ok(())
    }

    pub async fn add_leaser(&mut self, spans: &Spans) -> Result<()> {
        self.leaser = Some(Leaser::connect(&mut self.sockets, spans, &self.workload).await?);
        Ok(())
    }

    /// Runs to the end on another thread, and tells `tracker` what is acknowledged and what arrives. Gives the tracker back.
    pub async fn run(self, mut tracker: Tracker) -> Result<(LoadResult, Tracker)> {
        tokio::task::spawn_blocking(move || Ok((self.run_loop(&mut tracker)?, tracker))).await?
    }

    fn run_loop(mut self, tracker: &mut Tracker) -> Result<LoadResult> {
        thread::reduce_timer_slack();
        let mut scanner = Scanner::new();
        let mut readable = Vec::new();
        let brokers = &self.sockets.brokers;
        let mut gaps = Gaps::new(brokers.iter().map(|(name, _)| name.clone()), self.workload.window().start);
        let mut primaries = Primaries::new(&self.name_servers, &self.security, brokers.clone());
        let mut next_news = Duration::ZERO;
        let cpu_before = thread::cpu_time();
        let start = Now::read();
        let elapsed = loop {
            let now = start.instant.elapsed();
            if now >= next_news || !self.sockets.failed.is_empty() {
                next_news = now + NEWS_INTERVAL;
                self.follow_primaries(&mut primaries, &mut gaps, now, (start + now).wall_ms)?;
            }
            if let Some(producer) = &mut self.producer {
                producer.plan(now);
                producer.write(&mut self.sockets, now, (start + now).wall_ms)?;
            }
            if let Some(consumer) = &mut self.consumer {
                consumer.write(&mut self.sockets, now)?;
            }
            if let Some(leaser) = &mut self.leaser {
                leaser.write(&mut self.sockets, now, (start + now).wall_ms)?;
            }
            if self.is_over(now, tracker)? {
                break now.max(Duration::from_micros(1));
            }
            let deadline = self.producer.as_ref().and_then(Producer::deadline);
            let is_moving = self.down > 0 || !self.retired.is_empty();
            let deadline = deadline.into_iter().chain(is_moving.then_some(next_news)).min();
            let sleep = deadline.map(|at| at.saturating_sub(start.instant.elapsed()));
            self.sockets.wait(sleep, &mut readable)?;
            for &socket in &readable {
                self.receive(socket, start.instant, &mut scanner, &mut gaps, tracker)?;
            }
        };
        let pulls = self.consumer.map(|consumer| consumer.stats).or(self.leaser.map(|leaser| leaser.stats));
        let (mut stats, deliveries) = match self.producer {
            Some(producer) => (producer.finish(elapsed), pulls.map(|stats| stats.meter)),
            None => (pulls.expect("a load has a producer or a consumer"), None),
        };
        let cores = thread::cores_since(cpu_before, elapsed);
        stats.excuse_errors(gaps.excused_errors);
        Ok(LoadResult { started_ms: start.wall_ms, elapsed, cores, stats, deliveries, failovers: gaps.ended })
    }

    /// Leaves the primaries that have been replaced, has the requests of each failed socket sent again, and puts new
    /// connections in place.
    #[cold]
    fn follow_primaries(
        &mut self,
        primaries: &mut Primaries,
        gaps: &mut Gaps,
        now: Duration,
        wall_ms: i64,
    ) -> Result<()> {
        if let Some(addresses) = primaries.take_changed() {
            let retired = self.sockets.retire_deposed(&addresses);
            self.retired.extend(retired.into_iter().map(|socket| (socket, now + QUIET_MAX)));
        }
        for (socket, deadline) in std::mem::take(&mut self.retired) {
            match self.sockets.is_retired(socket) {
                true if now < deadline && self.would_lose_answer(socket) => {
                    self.retired.push((socket, deadline))
                }
                true => self.sockets.fail(socket, "was replaced as the primary"),
                false => {}
            }
        }
        while let Some(Reopened { socket, address, stream }) = primaries.take_reopened() {
            let broker = self.sockets.peer(socket).broker;
            if primaries.is_primary(broker, &address) {
                self.down -= 1;
                self.sockets.restore(socket, address, stream, now)?;
            } else {
                primaries.reopen(broker, socket, Duration::ZERO);
            }
        }
        while let Some(socket) = self.sockets.failed.pop() {
            let mut unknown = 0;
            if let Some(producer) = self.producer.as_mut().filter(|producer| producer.owns(socket)) {
                unknown = producer.resend(socket);
            } else if let Some(consumer) = &self.consumer {
                consumer.resend(&mut self.sockets, socket);
            } else if let Some(leaser) = &mut self.leaser {
                leaser.resend(&mut self.sockets, socket, now, wall_ms);
            }
            let peer = self.sockets.peer(socket);
            if self.is_measured(socket) {
                gaps.note_failure(peer.broker, &peer.address, unknown, now)
                    .with_context(|| self.last_failure())?;
            }
            primaries.reopen(peer.broker, socket, now - peer.opened);
            self.down += 1;
        }
        primaries.set_searching(self.down > 0 || gaps.longest_quiet(now) > QUIET_MAX);
        Ok(())
    }

    /// Whether closing a socket now would leave a send or a lease in doubt. A pull can simply be repeated.
    fn would_lose_answer(&self, socket: usize) -> bool {
        self.producer.as_ref().is_some_and(|producer| producer.owns(socket) && producer.awaits_answer(socket))
            || self.leaser.as_ref().is_some_and(|leaser| leaser.awaits_answer(socket))
    }

    /// A gap is measured on the sends or, if there are none, on the reads.
    fn is_measured(&self, socket: usize) -> bool {
        self.producer.as_ref().is_none_or(|producer| producer.owns(socket))
    }

    fn last_failure(&self) -> String {
        self.sockets.last_failure.clone().unwrap_or_default()
    }

    /// Reads a socket once, and hands each answer to the producer or the consumer, whichever owns the socket.
    fn receive(
        &mut self,
        socket: usize,
        start: Instant,
        scanner: &mut Scanner,
        gaps: &mut Gaps,
        tracker: &mut Tracker,
    ) -> Result<()> {
        self.sockets.read(socket)?;
        let now = start.elapsed();
        let mut producer = self.producer.as_mut().filter(|producer| producer.owns(socket));
        let (broker, mut has_succeeded) = (self.sockets.peer(socket).broker, false);
        while let Some((prefix, frame)) = self.sockets.next_frame(socket)? {
            let Some(answer) = scanner.scan(prefix, frame)? else { continue };
            has_succeeded |= answer.code == response::SUCCESS;
            // These are the codes of a primary that steps down.
            let is_setback = matches!(answer.code, response::SERVICE_NOT_AVAILABLE | response::SYSTEM_ERROR);
            if let Some(producer) = &mut producer {
                if is_setback {
                    let setbacks = producer.handle_setback(&answer, gaps.is_open(broker), now, tracker);
                    gaps.note_refusal(broker, setbacks, now);
                } else {
                    producer.handle_answer(&answer, now, tracker);
                }
            } else if is_setback && (answer.code == response::SERVICE_NOT_AVAILABLE || self.leaser.is_some())
            {
                let cause = format!("refused a read with: {}", answer.refusal().escape_debug());
                self.sockets.fail(socket, &cause);
            } else if let Some(consumer) = &mut self.consumer {
                consumer.handle_answer(&answer, now, tracker)?;
            } else if let Some(leaser) = &mut self.leaser {
                leaser.handle_answer(&answer, now, tracker)?;
            }
        }
        // Planning uses the same `now`, so that a closed loop replaces every send that it counts.
        if let Some(producer) = producer {
            producer.plan(now);
        }
        if has_succeeded && self.is_measured(socket) {
            let peer = self.sockets.peer(socket);
            gaps.note_success(broker, &peer.address, peer.opened, now);
        }
        Ok(())
    }

    /// Says whether the load has finished, and updates the progress. Fails if the broker has been silent for too long.
    fn is_over(&mut self, now: Duration, tracker: &Tracker) -> Result<bool> {
        let timeout = self.workload.timeout;
        let (is_over, share, silence) = match (&self.producer, &self.consumer) {
            (Some(producer), Some(consumer)) if producer.is_over(now) => {
                // The consumer may still be waiting for the last messages.
                let quiet = consumer.silence(now).min(now - producer.last_answer);
                return Ok(tracker.result().missing == 0 || quiet > timeout);
            }
            (Some(producer), _) => (producer.is_over(now), producer.share_done(now), producer.silence(now)),
            (None, Some(consumer)) => (consumer.is_over(), consumer.share_done(), consumer.silence(now)),
            (None, None) => match &self.leaser {
                Some(leaser) => (leaser.is_over(), leaser.share_done(), leaser.silence(now)),
                None => return Ok(true),
            },
        };
        let position = (share.min(1.0) * PROGRESS_STEPS as f64) as u64;
        // Moving the bar reads the clock, so it is not done on every pass.
        if position != self.bar_position {
            self.bar_position = position;
            self.bar.set_position(position);
        }
        if !is_over && silence > timeout {
            if self.sockets.last_failure.is_some() {
                let advice = "To follow a failover, give --namesrv every name server";
                bail!("{}, and since then {}. {advice}", self.last_failure(), self.workload.silence());
            }
            bail!(self.workload.silence());
        }
        Ok(is_over)
    }
}
