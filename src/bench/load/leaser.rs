//! The consumer of a load that leases its messages and acknowledges them, which RocketMQ calls POP.

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use super::answer::Answer;
use super::meter::Stats;
use super::sockets::Sockets;
use super::tracker::Tracker;
use crate::bench::Workload;
use crate::bench::offsets::Spans;
use crate::client::Queue;
use crate::message::Message;
use crate::wire::{Command, request, response};

/// How long a lease lasts. A Java push consumer asks for the same.
const INVISIBLE_MS: u64 = 60_000;
/// The wait before asking again on a queue that had nothing.
const PAUSE: Duration = Duration::from_millis(20);
/// The offsets in one set of bits can only be this far apart, which bounds the set.
const SPREAD_MAX: u64 = 1 << 16;

/// Reads some spans in rounds. In each, a cursor acknowledges its last batch and asks for the next, and waits for both answers.
///
/// The `opaque` of a cursor's receives is twice its index, and that of its acknowledgements is one more.
pub struct Leaser {
    group: String,
    batch_max: u64,
    in_flight_max: usize,
    cursors: Vec<Cursor>,
    /// How many cursors wait for an answer.
    in_flight: usize,
    ready: VecDeque<usize>,
    /// Cursors with the time at which each is ready again, earliest first.
    paused: VecDeque<(Duration, usize)>,
    total: u64,
    last_progress: Duration,
    /// When the leases end whose answers a failover may have lost. It is zero if there has been none.
    lost_until: Duration,
    pub stats: Stats,
}

/// The work on one queue.
struct Cursor {
    socket: usize,
    queue: Queue,
    /// How many messages it has still to receive.
    left: u64,
    /// When the receive that is in flight was sent.
    asked_at: Option<Duration>,
    received: Option<Batch>,
    acknowledging: Option<Batch>,
}

/// The messages of one answer.
struct Batch {
    asked_at: Duration,
    time_ms: i64,
    token: u32,
    /// Each is a first offset and a set of bits, of which bit `n` stands for that offset plus `n`. There is only one,
    /// unless messages whose leases have ended come together with new ones.
    runs: Vec<(u64, Vec<u8>)>,
    count: u64,
}

impl Leaser {
    /// The group's offsets must be at the starts of the spans.
    pub async fn connect(sockets: &mut Sockets, spans: &Spans, workload: &Workload) -> Result<Leaser> {
        let mut cursors = Vec::new();
        for spans in spans.0.chunk_by(|(a, _), (b, _)| a.broker == b.broker) {
            let mut own = Vec::new();
            for (queue, _) in spans.iter().take(workload.connections) {
                own.push(sockets.open(queue).await?);
            }
            for ((queue, offsets), &socket) in spans.iter().zip(own.iter().cycle()) {
                let (queue, left) = (queue.clone(), offsets.end.count_from(offsets.start));
                cursors.push(Cursor {
                    socket,
                    queue,
                    left,
                    asked_at: None,
                    received: None,
                    acknowledging: None,
                });
            }
        }
        Ok(Leaser {
            group: workload.lease_group(),
            batch_max: workload.pull_size.into(),
            in_flight_max: workload.in_flight,
            ready: (0..cursors.len()).filter(|&index| cursors[index].left > 0).collect(),
            cursors,
            in_flight: 0,
            paused: VecDeque::new(),
            total: spans.messages(),
            last_progress: Duration::ZERO,
            lost_until: Duration::ZERO,
            stats: Stats::new(workload.window()),
        })
    }

    /// Begins a round for each cursor that is ready, up to the limit in flight.
    pub fn write(&mut self, sockets: &mut Sockets, now: Duration, wall_ms: i64) -> Result<()> {
        while let Some((_, index)) = self.paused.pop_front_if(|(until, _)| *until <= now) {
            self.ready.push_back(index);
        }
        let mut written = Vec::new();
        while self.in_flight < self.in_flight_max
            && let Some(index) = self.ready.pop_front()
        {
            let cursor = &mut self.cursors[index];
            if sockets.is_retired(cursor.socket) {
                self.paused.push_front((now, index));
                continue;
            }
            if sockets.output_bytes(cursor.socket) == 0 {
                written.push(cursor.socket);
            }
            cursor.acknowledging = cursor.received.take();
            cursor.asked_at = (cursor.left > 0).then_some(now);
            self.push_round(sockets, index, wall_ms);
            self.in_flight += 1;
            self.stats.stall.start(now);
        }
        written.into_iter().try_for_each(|socket| sockets.flush(socket))
    }

    pub fn awaits_answer(&self, socket: usize) -> bool {
        let is_waiting = |cursor: &Cursor| cursor.asked_at.is_some() || cursor.acknowledging.is_some();
        self.cursors.iter().any(|cursor| cursor.socket == socket && is_waiting(cursor))
    }

    /// Repeats the requests that were in flight on a socket that has failed.
    pub fn resend(&mut self, sockets: &mut Sockets, socket: usize, now: Duration, wall_ms: i64) {
        // Connections that fail again and again with no progress between must not put off the timeout for ever.
        if self.lost_until.is_zero()
            || self.last_progress + Duration::from_millis(INVISIBLE_MS) > self.lost_until
        {
            self.lost_until = now + Duration::from_millis(INVISIBLE_MS);
        }
        for index in (0..self.cursors.len()).filter(|&index| self.cursors[index].socket == socket) {
            self.push_round(sockets, index, wall_ms);
        }
    }

    pub fn handle_answer(&mut self, answer: &Answer, now: Duration, tracker: &mut Tracker) -> Result<()> {
        let index = answer.opaque as usize / 2;
        let Some(cursor) = self.cursors.get_mut(index) else { return Ok(()) };
        if answer.opaque % 2 == 1 {
            let Some(batch) = cursor.acknowledging.take() else { return Ok(()) };
            if answer.code != response::SUCCESS {
                bail!("the broker refused an acknowledgement: {}", answer.refusal().escape_debug());
            }
            self.stats.meter.count(now, batch.count);
            self.stats.meter.record(now, batch.asked_at, 1);
            self.stats.stall.stop(now);
            self.last_progress = now;
        } else {
            let Some(asked_at) = cursor.asked_at.take() else { return Ok(()) };
            match answer.code {
                response::SUCCESS => {
                    let batch = Batch::take(answer, asked_at, tracker, &mut self.stats)?;
                    ensure!(
                        batch.runs.len() < 2 || !self.lost_until.is_zero(),
                        "leases have ended before they were acknowledged"
                    );
                    cursor.left = cursor.left.saturating_sub(batch.count);
                    cursor.received = (batch.count > 0).then_some(batch);
                }
                response::POLLING_TIMEOUT | response::PULL_NOT_FOUND => {}
                _ => bail!("the broker refused a receive: {}", answer.refusal().escape_debug()),
            }
        }
        if cursor.asked_at.is_none() && cursor.acknowledging.is_none() {
            self.in_flight -= 1;
            if cursor.received.is_some() {
                self.ready.push_back(index);
            } else if cursor.left > 0 {
                self.paused.push_back((now + PAUSE, index));
            }
        }
        if self.in_flight > 0 {
            self.stats.stall.start(now);
        }
        Ok(())
    }

    pub fn is_over(&self) -> bool {
        self.in_flight == 0 && self.ready.is_empty() && self.paused.is_empty()
    }

    pub fn share_done(&self) -> f64 {
        self.stats.meter.messages as f64 / self.total.max(1) as f64
    }

    /// How long no acknowledgement has succeeded. The wait for lost leases to end does not count.
    pub fn silence(&self, now: Duration) -> Duration {
        now.saturating_sub(self.last_progress.max(self.lost_until))
    }

    /// Writes those of a cursor's two requests that have no answer yet.
    fn push_round(&self, sockets: &mut Sockets, index: usize, wall_ms: i64) {
        let (cursor, opaque) = (&self.cursors[index], 2 * index as i32);
        if let Some(batch) = &cursor.acknowledging {
            sockets.push(cursor.socket, |out| {
                batch.encode(
                    Command::request(out, request::ACKNOWLEDGE_BATCH, opaque + 1),
                    &self.group,
                    &cursor.queue,
                );
            });
        }
        if cursor.asked_at.is_some() {
            sockets.push(cursor.socket, |out| {
                Command::request(out, request::POP, opaque)
                    .text("consumerGroup", &self.group)
                    .text("topic", &cursor.queue.topic)
                    .number("queueId", cursor.queue.id)
                    .number("maxMsgNums", cursor.left.min(self.batch_max))
                    .number("invisibleTime", INVISIBLE_MS)
                    .number("pollTime", 0)
                    .number("bornTime", wall_ms)
                    .number("initMode", 1)
                    .text("bname", &cursor.queue.broker)
                    .finish();
            });
        }
    }
}

impl Batch {
    /// Reads the messages of an answer, and tells the tracker of them.
    fn take(answer: &Answer, asked_at: Duration, tracker: &mut Tracker, stats: &mut Stats) -> Result<Batch> {
        let (time_ms, token) = answer.lease.unwrap_or_default();
        let mut batch = Batch { asked_at, time_ms, token, runs: Vec::new(), count: 0 };
        let mut records = answer.body;
        while !records.is_empty() {
            let message = Message::decode(&mut records).context("a leased message is malformed")?;
            let offset = message.place().queue_offset.0;
            if batch.runs.last().is_none_or(|&(first, _)| !(first..first + SPREAD_MAX).contains(&offset)) {
                batch.runs.push((offset, Vec::new()));
            }
            let (first, bits) = batch.runs.last_mut().expect("there is one by now");
            let bit = (offset - *first) as usize;
            bits.resize(bits.len().max(bit / 8 + 1), 0);
            bits[bit / 8] |= 1 << (bit % 8);
            batch.count += 1;
            stats.pulled_bytes += message.body.len() as u64;
            tracker.arrive(0, message.properties, message.body);
        }
        Ok(batch)
    }

    /// Completes the request that acknowledges all of the batch.
    fn encode(&self, command: Command, group: &str, queue: &Queue) {
        let acknowledgement = |(first, bits): &(u64, Vec<u8>)| {
            json!({
                "c": group, "t": queue.topic, "q": queue.id, "r": "0", "pt": self.time_ms, "it": INVISIBLE_MS,
                "rq": self.token, "so": first, "b": BASE64_STANDARD.encode(bits),
            })
        };
        let acknowledgements: Vec<_> = self.runs.iter().map(acknowledgement).collect();
        command.json(&json!({ "brokerName": queue.broker, "acks": acknowledgements }));
    }
}
