//! The producer of a load.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::answer::Answer;
use super::content::Content;
use super::gaps::Setbacks;
use super::id::MessageId;
use super::meter::Stats;
use super::schedule::Schedule;
use super::sockets::Sockets;
use super::template::{OPAQUE_BASE, SendFields, Template};
use super::tracker::Tracker;
use crate::bench::{Workload, histogram};
use crate::client::Queue;
use crate::wire::response;

/// Sends are encoded only this far ahead of a socket, and one frame more.
const WRITE_BYTES: usize = 128 << 10;
/// An open loop wakes to send no more often than this. At higher rates, sends share a wake-up.
const TICK_MIN: Duration = Duration::from_micros(50);

/// Sends on schedule, with a bounded number of sends in flight.
///
/// A send holds a slot from when it is due until it is answered. Slot `n` uses socket `n % outboxes.len()`, and socket
/// `n` leads to broker `n % brokers.len()`.
pub struct Producer {
    schedule: Schedule,
    run: u32,
    content: Arc<Content>,
    batch: u64,
    brokers: Vec<Broker>,
    /// For each of the producer's sockets, the slots of the sends that wait for it, in the order planned.
    outboxes: Vec<VecDeque<usize>>,
    /// The outboxes that have sends to encode.
    busy: Vec<usize>,
    slots: Vec<Option<MessageId>>,
    /// For each slot, the number of its last send whose outcome a failover has left unknown.
    doubted: Vec<Option<u64>>,
    free: VecDeque<usize>,
    last_planning: Duration,
    pub last_answer: Duration,
    /// When the number in flight last rose from zero.
    busy_since: Duration,
    stats: Stats,
}

/// What the producer needs to send to one broker.
struct Broker {
    /// One for each topic.
    templates: Vec<Template>,
    /// The id of each queue, with the index of its template. Each send takes the first, which then moves to the back.
    queues: VecDeque<(u32, usize)>,
}

impl Broker {
    /// The queues of one topic are next to each other.
    fn new(queues: &[Queue], batch: u32) -> Broker {
        let (mut templates, mut turns) = (Vec::new(), Vec::new());
        for topic in queues.chunk_by(|a, b| a.topic == b.topic) {
            turns.extend(topic.iter().map(|queue| (queue.id, templates.len())));
            templates.push(Template::new(&topic[0], batch));
        }
        // In this order, each send goes to another topic than the last.
        turns.sort_unstable();
        Broker { templates, queues: turns.into() }
    }
}

impl Producer {
    /// `sockets` must be empty. The queues of one broker are next to each other.
    pub async fn connect(
        sockets: &mut Sockets,
        queues: &[Queue],
        workload: &Workload,
        tracker: &Tracker,
    ) -> anyhow::Result<Producer> {
        let hosts: Vec<_> = queues.chunk_by(|a, b| a.broker == b.broker).collect();
        let socket_count = (hosts.len() * workload.connections).min(workload.in_flight);
        for socket in 0..socket_count {
            assert_eq!(sockets.open(&hosts[socket % hosts.len()][0]).await?, socket);
        }
        let mut stats = Stats::new(workload.window());
        stats.send_delay = workload.rate.map(|_| histogram::new());
        Ok(Producer {
            schedule: Schedule::new(workload),
            run: tracker.run,
            content: tracker.content.clone(),
            batch: workload.batch.into(),
            brokers: hosts.iter().map(|queues| Broker::new(queues, workload.batch)).collect(),
            outboxes: vec![VecDeque::new(); socket_count],
            busy: Vec::new(),
            slots: vec![None; workload.in_flight],
            doubted: vec![None; workload.in_flight],
            free: (0..workload.in_flight).collect(),
            last_planning: Duration::ZERO,
            last_answer: Duration::ZERO,
            busy_since: Duration::ZERO,
            stats,
        })
    }

    pub fn owns(&self, socket: usize) -> bool {
        socket < self.outboxes.len()
    }

    /// Gives free slots to the sends that are due.
    pub fn plan(&mut self, now: Duration) {
        while let Some(&slot) = self.free.front()
            && let Some((number, planned)) = self.schedule.take(now)
        {
            if self.is_idle() {
                self.busy_since = now;
            }
            self.free.pop_front();
            self.slots[slot] = Some(MessageId { run: self.run, planned, number: number * self.batch });
            self.enqueue(slot);
            self.stats.stall.start(planned);
            self.last_planning = now;
        }
    }

    /// Writes planned sends until there are none, or their sockets are full.
    pub fn write(&mut self, sockets: &mut Sockets, now: Duration, wall_ms: i64) -> anyhow::Result<()> {
        for &socket in &self.busy {
            let unsent = &mut self.outboxes[socket];
            let broker = socket % self.brokers.len();
            let Broker { templates, queues } = &mut self.brokers[broker];
            while !unsent.is_empty() && !sockets.is_blocked(socket) {
                while sockets.output_bytes(socket) < WRITE_BYTES
                    && let Some(slot) = unsent.pop_front()
                {
                    let Some(id) = self.slots[slot] else { continue };
                    let (queue, template) = queues[0];
                    let fields = SendFields { slot, queue, born_ms: wall_ms, id };
                    sockets.push(socket, |out| templates[template].push(out, &self.content, fields));
                    queues.rotate_left(1);
                    if let Some(delays) = &mut self.stats.send_delay
                        && self.stats.meter.has_begun(id.planned)
                    {
                        histogram::record(delays, now - id.planned, 1);
                    }
                }
                sockets.flush(socket)?;
            }
        }
        self.busy.retain(|&socket| !self.outboxes[socket].is_empty());
        Ok(())
    }

    pub fn handle_answer(&mut self, answer: &Answer, now: Duration, tracker: &mut Tracker) {
        let slot = answer.opaque.wrapping_sub(OPAQUE_BASE) as usize;
        let Some(id) = self.slots.get_mut(slot).and_then(Option::take) else { return };
        self.free.push_back(slot);
        self.last_answer = now;
        if answer.code != response::SUCCESS {
            return self.stats.count_refusal(now, || answer.refusal());
        }
        tracker.acknowledge(id.number..id.number + self.batch);
        self.stats.meter.count(now, self.batch);
        self.stats.meter.record(now, id.planned, self.batch);
        self.stats.stall.stop(now);
        if !self.is_idle() {
            self.stats.stall.start(now);
        }
    }

    /// Takes an answer that says "not stored" or "unknown", as a primary gives when it steps down or has just taken
    /// over. During a failover the send is made again. Otherwise it is an error, unless a failover follows.
    pub fn handle_setback(
        &mut self,
        answer: &Answer,
        is_failing_over: bool,
        now: Duration,
        tracker: &mut Tracker,
    ) -> Setbacks {
        let slot = answer.opaque.wrapping_sub(OPAQUE_BASE) as usize;
        if self.slots.get(slot).is_none_or(Option::is_none) {
            return Setbacks::default();
        }
        let mut setbacks = match answer.code {
            response::SERVICE_NOT_AVAILABLE => Setbacks { refused: self.batch, ..Setbacks::default() },
            _ => Setbacks { unknown: self.doubt(slot), ..Setbacks::default() },
        };
        if is_failing_over {
            self.enqueue(slot);
        } else {
            setbacks.errors = self.stats.meter.has_begun(now).into();
            self.handle_answer(answer, now, tracker);
        }
        setbacks
    }

    /// Plans the unanswered sends of a socket that has failed again, under the same ids, as a stock producer does.
    /// Returns how many messages that has newly left in doubt.
    pub fn resend(&mut self, socket: usize) -> u64 {
        let unwritten: HashSet<_> = self.outboxes[socket].drain(..).collect();
        self.busy.retain(|&busy| busy != socket);
        let mut unanswered: Vec<_> = self.sends_of(socket).collect();
        unanswered.sort_unstable();
        let mut unknown = 0;
        for (_, slot) in unanswered {
            if !unwritten.contains(&slot) {
                unknown += self.doubt(slot);
            }
            self.enqueue(slot);
        }
        unknown
    }

    /// Whether a send has been written to the socket and has no answer yet.
    pub fn awaits_answer(&self, socket: usize) -> bool {
        self.sends_of(socket).count() > self.outboxes[socket].len()
    }

    /// When to call `plan` again, if no answer comes first.
    pub fn deadline(&self) -> Option<Duration> {
        let due = self.schedule.deadline()?.max(self.last_planning + TICK_MIN);
        (!self.free.is_empty() && !self.schedule.is_over(due.max(self.last_answer))).then_some(due)
    }

    pub fn is_over(&self, now: Duration) -> bool {
        self.is_idle() && self.schedule.is_over(now)
    }

    pub fn share_done(&self, now: Duration) -> f64 {
        self.schedule.share_done(now)
    }

    /// How long the producer has waited for any answer.
    pub fn silence(&self, now: Duration) -> Duration {
        if self.is_idle() { Duration::ZERO } else { now - self.last_answer.max(self.busy_since) }
    }

    /// Adds the sends that were never made to the measurements, and returns the measurements.
    pub fn finish(mut self, now: Duration) -> Stats {
        self.stats.count_unsent(&self.schedule, self.batch, now);
        self.stats.stall.stop(self.last_answer);
        self.stats
    }

    /// The number and the slot of each send that is planned for a socket, written or not.
    fn sends_of(&self, socket: usize) -> impl Iterator<Item = (u64, usize)> {
        let own = (socket..self.slots.len()).step_by(self.outboxes.len());
        own.filter_map(|slot| Some((self.slots[slot]?.number, slot)))
    }

    fn enqueue(&mut self, slot: usize) {
        let socket = slot % self.outboxes.len();
        if self.outboxes[socket].is_empty() {
            self.busy.push(socket);
        }
        self.outboxes[socket].push_back(slot);
    }

    /// Returns the number of messages in a slot's send, or 0 if they have been in doubt before.
    fn doubt(&mut self, slot: usize) -> u64 {
        let number = self.slots[slot].map(|id| id.number);
        if std::mem::replace(&mut self.doubted[slot], number) == number { 0 } else { self.batch }
    }

    fn is_idle(&self) -> bool {
        self.free.len() == self.slots.len()
    }
}
