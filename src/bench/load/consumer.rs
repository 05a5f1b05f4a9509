//! The consumer of a load.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use anyhow::{Context, Result, bail};

use super::answer::Answer;
use super::meter::Stats;
use super::sockets::Sockets;
use super::tracker::Tracker;
use crate::bench::Workload;
use crate::bench::offsets::Spans;
use crate::client::Queue;
use crate::client::messages::{Filter, ReadRequest};
use crate::message::Message;
use crate::model::QueueOffset;
use crate::wire::{Command, request, response};

/// How long the broker may hold a pull. A Java push consumer asks for the same.
const HOLD: Duration = Duration::from_secs(15);
/// The wait before pulling again from a broker that is busy, or that lacks messages which it has reported.
const PAUSE: Duration = Duration::from_millis(20);
/// The two codes with which Apache's broker says that it is busy.
const SYSTEM_BUSY: i32 = 2;
const FLOW_CONTROL: i32 = 215;
const CHECK_PULL_SIZE: u32 = 1024;
const CHECK_IN_FLIGHT: usize = 16;

/// What a [`Consumer`] reads, and what it times.
#[derive(Clone, Copy, PartialEq)]
pub enum ReadMode {
    /// Waits at the end of every span, and times each message of the run from its planned send.
    Follow,
    /// Reads the spans, and times each pull.
    Drain,
    /// Reads the spans in the largest pulls that the broker allows, and times nothing.
    Check,
}

/// Pulls from every queue, with at most one pull in flight for each, as stock consumers do.
///
/// Each queue has a cursor, whose index is the `opaque` of its pulls. A cursor that has more to read is in flight, in
/// `ready` or in `paused`.
pub struct Consumer {
    mode: ReadMode,
    filter: Filter,
    pull_size: u32,
    in_flight_max: usize,
    cursors: Vec<Cursor>,
    in_flight: usize,
    ready: VecDeque<usize>,
    /// Cursors with the time at which each is ready again, earliest first.
    paused: VecDeque<(Duration, usize)>,
    /// The sockets with pulls to flush.
    written: Vec<usize>,
    /// How many offsets have been read, out of `total`.
    passed: u64,
    total: u64,
    last_progress: Duration,
    pub stats: Stats,
}

/// The consumer's place in one queue.
struct Cursor {
    socket: usize,
    queue: Queue,
    /// The offsets still to read.
    left: Range<QueueOffset>,
    /// When the pull that is in flight was sent.
    asked_at: Option<Duration>,
}

impl Consumer {
    pub async fn connect(
        sockets: &mut Sockets,
        spans: &Spans,
        mode: ReadMode,
        workload: &Workload,
    ) -> Result<Consumer> {
        let mut cursors = Vec::new();
        for spans in spans.0.chunk_by(|(a, _), (b, _)| a.broker == b.broker) {
            let mut own = Vec::new();
            for (queue, _) in spans.iter().take(workload.connections) {
                own.push(sockets.open(&queue.address).await?);
            }
            for ((queue, offsets), &socket) in spans.iter().zip(own.iter().cycle()) {
                let left =
                    if mode == ReadMode::Follow { offsets.end..QueueOffset::MAX } else { offsets.clone() };
                cursors.push(Cursor { socket, queue: queue.clone(), left, asked_at: None });
            }
        }
        let (pull_size, in_flight_max) = match mode {
            ReadMode::Follow => (workload.pull_size, cursors.len()),
            ReadMode::Drain => (workload.pull_size, workload.in_flight),
            ReadMode::Check => (CHECK_PULL_SIZE, CHECK_IN_FLIGHT),
        };
        Ok(Consumer {
            mode,
            filter: Filter::Tags("*".into()),
            pull_size,
            in_flight_max,
            ready: (0..cursors.len()).filter(|&index| !cursors[index].left.is_empty()).collect(),
            cursors,
            in_flight: 0,
            paused: VecDeque::new(),
            written: Vec::new(),
            passed: 0,
            total: spans.messages(),
            last_progress: Duration::ZERO,
            stats: Stats::new(workload.window()),
        })
    }

    /// Sends a pull for each cursor that is ready, up to the limit in flight.
    pub fn write(&mut self, sockets: &mut Sockets, now: Duration) -> Result<()> {
        while let Some((_, index)) = self.paused.pop_front_if(|(until, _)| *until <= now) {
            self.ready.push_back(index);
        }
        let hold = if self.mode == ReadMode::Follow { HOLD } else { Duration::ZERO };
        while self.in_flight < self.in_flight_max
            && let Some(index) = self.ready.pop_front()
        {
            let Cursor { socket, queue, left, asked_at } = &mut self.cursors[index];
            if sockets.output_bytes(*socket) == 0 {
                self.written.push(*socket);
            }
            let count = left.end.count_from(left.start).min(self.pull_size.into()) as u32;
            let pull = ReadRequest { queue, offset: left.start, count, filter: &self.filter, hold };
            sockets.push(*socket, |out| {
                let command = Command::request(out, request::PULL, index as i32);
                pull.encode(command).text("bname", &queue.broker).finish();
            });
            *asked_at = Some(now);
            self.in_flight += 1;
            self.stats.stall.start(now);
        }
        self.written.drain(..).try_for_each(|socket| sockets.flush(socket))
    }

    pub fn handle_answer(&mut self, answer: &Answer, now: Duration, tracker: &mut Tracker) -> Result<()> {
        let index = answer.opaque as usize;
        let Some(asked_at) = self.cursors.get_mut(index).and_then(|cursor| cursor.asked_at.take()) else {
            return Ok(());
        };
        self.in_flight -= 1;
        let offset = self.cursors[index].left.start;
        let next = match answer.code {
            response::SUCCESS | response::PULL_NOT_FOUND..=response::PULL_OFFSET_MOVED => {
                QueueOffset(answer.next_offset.context("the answer to a pull names no next offset")?)
            }
            SYSTEM_BUSY | FLOW_CONTROL => {
                self.stats.count_refusal(answer, now);
                offset
            }
            _ => bail!("the broker refused a pull: {}", answer.refusal().escape_debug()),
        };
        if answer.code == response::SUCCESS {
            self.take_messages(answer.body, offset, now, tracker)?;
            if self.mode == ReadMode::Drain {
                self.stats.meter.record(now, asked_at, 1);
                self.stats.stall.stop(now);
                if self.in_flight > 0 {
                    self.stats.stall.start(now);
                }
            }
        }
        let left = &mut self.cursors[index].left;
        if next > offset {
            left.start = next.min(left.end);
            self.passed += left.start.count_from(offset);
            if !left.is_empty() {
                self.ready.push_back(index);
            }
            if self.mode != ReadMode::Follow {
                self.last_progress = now;
            }
        } else if now - asked_at >= PAUSE && answer.code == response::PULL_NOT_FOUND {
            self.ready.push_back(index);
        } else {
            self.paused.push_back((now + PAUSE, index));
        }
        Ok(())
    }

    pub fn is_over(&self) -> bool {
        self.in_flight == 0 && self.ready.is_empty() && self.paused.is_empty()
    }

    pub fn share_done(&self) -> f64 {
        self.passed as f64 / self.total.max(1) as f64
    }

    /// How long no cursor has moved or, when following, no message of the run has arrived.
    pub fn silence(&self, now: Duration) -> Duration {
        now - self.last_progress
    }

    /// Counts the messages of one pull. A drain counts each offset from `offset` on only once, so that a duplicate
    /// cannot make up for a gap.
    fn take_messages(
        &mut self,
        mut records: &[u8],
        mut offset: QueueOffset,
        now: Duration,
        tracker: &mut Tracker,
    ) -> Result<()> {
        while !records.is_empty() {
            let message = Message::decode(&mut records).context("a pulled message is malformed")?;
            match (self.mode, tracker.arrive(message.properties, message.body)) {
                (ReadMode::Follow, Some(planned)) => {
                    self.stats.meter.count(now, 1);
                    self.stats.meter.record(now, planned, 1);
                    self.last_progress = now;
                }
                (ReadMode::Drain, _) if message.place().queue_offset >= offset => {
                    offset = QueueOffset(message.place().queue_offset.0.saturating_add(1));
                    self.stats.meter.count(now, 1);
                    self.stats.pulled_bytes += message.body.len() as u64;
                }
                _ => {}
            }
        }
        Ok(())
    }
}
