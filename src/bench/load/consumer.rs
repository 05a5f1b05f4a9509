//! The consumer of a load.

use std::collections::VecDeque;
use std::iter::repeat;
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
use crate::message::Message;
use crate::model::QueueOffset;
use crate::model::names::TOOLS_GROUP;
use crate::wire::pull::{FLAG_COMMIT, FLAG_HOLD, FLAG_SUBSCRIPTION};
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
/// Each reader has a cursor for each queue, whose index is the `opaque` of its pulls. A cursor that has more to read is in flight, in
/// `ready` or in `paused`.
pub struct Consumer {
    mode: ReadMode,
    /// The name of each reader's group, if the readers commit their offsets.
    groups: Vec<String>,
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

/// One reader's place in one queue.
struct Cursor {
    reader: usize,
    socket: usize,
    queue: Queue,
    /// The offsets still to read.
    left: Range<QueueOffset>,
    /// When the pull that is in flight was sent.
    asked_at: Option<Duration>,
}

impl Cursor {
    /// Writes the fields of the cursor's next pull. In a group, the pull also commits all that was read before it, as a
    /// stock push consumer's does.
    fn encode_pull(&self, command: Command, group: Option<&str>, pull_size: u32, hold: Duration) {
        let Cursor { queue, left, .. } = self;
        let (commit_flag, committed) = if group.is_some() { (FLAG_COMMIT, left.start.0) } else { (0, 0) };
        let hold_flag = if hold.is_zero() { 0 } else { FLAG_HOLD };
        command
            .text("consumerGroup", group.unwrap_or(TOOLS_GROUP))
            .text("topic", &queue.topic)
            .number("queueId", queue.id)
            .number("queueOffset", left.start.0)
            .number("maxMsgNums", left.end.count_from(left.start).min(pull_size.into()))
            .number("sysFlag", FLAG_SUBSCRIPTION | commit_flag | hold_flag)
            .number("commitOffset", committed)
            .number("suspendTimeoutMillis", hold.as_millis() as u64)
            .text("subscription", "*")
            .number("subVersion", 0)
            .text("expressionType", "TAG")
            .text("bname", &queue.broker)
            .finish();
    }
}

impl Consumer {
    pub async fn connect(
        sockets: &mut Sockets,
        spans: &Spans,
        mode: ReadMode,
        workload: &Workload,
    ) -> Result<Consumer> {
        let mut cursors = Vec::new();
        let brokers = spans.0.chunk_by(|(a, _), (b, _)| a.broker == b.broker);
        for (reader, spans) in (0..workload.readers()).flat_map(|reader| repeat(reader).zip(brokers.clone()))
        {
            let mut own = Vec::new();
            for (queue, _) in spans.iter().take(workload.connections) {
                own.push(sockets.open(queue).await?);
            }
            for ((queue, offsets), &socket) in spans.iter().zip(own.iter().cycle()) {
                let left =
                    if mode == ReadMode::Follow { offsets.end..QueueOffset::MAX } else { offsets.clone() };
                cursors.push(Cursor { reader, socket, queue: queue.clone(), left, asked_at: None });
            }
        }
        let (pull_size, in_flight_max) = match mode {
            ReadMode::Follow => (workload.pull_size, cursors.len()),
            ReadMode::Drain => (workload.pull_size, workload.in_flight),
            ReadMode::Check => (CHECK_PULL_SIZE, CHECK_IN_FLIGHT),
        };
        Ok(Consumer {
            mode,
            groups: (0..workload.groups.unwrap_or(0))
                .map(|number| format!("{}-group-{number}", workload.topic))
                .collect(),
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
        while self.in_flight < self.in_flight_max
            && let Some(index) = self.ready.pop_front()
        {
            let cursor = &mut self.cursors[index];
            if sockets.output_bytes(cursor.socket) == 0 {
                self.written.push(cursor.socket);
            }
            cursor.asked_at = Some(now);
            self.push_pull(sockets, index);
            self.in_flight += 1;
            self.stats.stall.start(now);
        }
        self.written.drain(..).try_for_each(|socket| sockets.flush(socket))
    }

    /// Repeats the pulls that were in flight on a socket that has failed.
    pub fn resend(&self, sockets: &mut Sockets, socket: usize) {
        for (index, cursor) in self.cursors.iter().enumerate() {
            if cursor.socket == socket && cursor.asked_at.is_some() {
                self.push_pull(sockets, index);
            }
        }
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
                self.stats.count_refusal(now, || answer.refusal());
                offset
            }
            _ => bail!("the broker refused a pull: {}", answer.refusal().escape_debug()),
        };
        if answer.code == response::SUCCESS {
            self.take_messages(self.cursors[index].reader, answer.body, offset, now, tracker)?;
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

    fn push_pull(&self, sockets: &mut Sockets, index: usize) {
        let cursor = &self.cursors[index];
        let group = self.groups.get(cursor.reader).map(String::as_str);
        let hold = if self.mode == ReadMode::Follow { HOLD } else { Duration::ZERO };
        sockets.push(cursor.socket, |out| {
            cursor.encode_pull(
                Command::request(out, request::PULL, index as i32),
                group,
                self.pull_size,
                hold,
            );
        });
    }

    /// Counts the messages of one pull. A drain counts each offset from `offset` on only once, so that a duplicate
    /// cannot make up for a gap.
    fn take_messages(
        &mut self,
        reader: usize,
        mut records: &[u8],
        mut offset: QueueOffset,
        now: Duration,
        tracker: &mut Tracker,
    ) -> Result<()> {
        while !records.is_empty() {
            let message = Message::decode(&mut records).context("a pulled message is malformed")?;
            match (self.mode, tracker.arrive(reader, message.properties, message.body)) {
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
