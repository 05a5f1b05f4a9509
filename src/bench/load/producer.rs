//! Sends on schedule, with a bounded number in flight.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::answer::Answer;
use super::frames::{Frames, OPAQUE_BASE, Payload};
use super::id::MessageId;
use super::ledger::Ledger;
use super::links::Links;
use super::meter::Tally;
use super::schedule::Schedule;
use crate::bench::{Workload, histogram};
use crate::client::Queue;
use crate::wire::code::response;

/// Sends are encoded only this far ahead of a socket, and one frame more.
const WRITE_BYTES: usize = 128 << 10;
/// An open loop wakes to send no more often than this. At higher rates, sends share a wake-up.
const TICK_MIN: Duration = Duration::from_micros(50);

/// A send holds a slot from when it is due until it is answered. Slot `n` uses lane `n % lanes`.
pub struct Producer {
    schedule: Schedule,
    run: u32,
    batch: u64,
    brokers: Vec<Broker>,
    /// A lane's index is also that of its link.
    lanes: Vec<Lane>,
    /// The lanes that have sends to encode.
    busy: Vec<usize>,
    slots: Vec<Option<MessageId>>,
    free: VecDeque<usize>,
    last_planning: Duration,
    last_answer: Duration,
    /// When the number in flight last rose from zero.
    busy_since: Duration,
    tally: Tally,
}

struct Broker {
    frames: Frames,
    /// Taken in turn, from the front.
    queues: VecDeque<u32>,
}

struct Lane {
    broker: usize,
    /// Slots that wait for room in the socket.
    unsent: VecDeque<usize>,
}

impl Producer {
    /// `links` must have none yet. The queues of one broker are next to each other.
    pub async fn connect(
        links: &mut Links,
        queues: &[Queue],
        workload: &Workload,
        ledger: &Ledger,
    ) -> anyhow::Result<Producer> {
        let hosts: Vec<_> = queues.chunk_by(|a, b| a.broker == b.broker).collect();
        let mut lanes = Vec::new();
        for lane in 0..(hosts.len() * workload.connections).min(workload.in_flight) {
            let broker = lane % hosts.len();
            assert_eq!(links.open(&hosts[broker][0].address).await?, lane);
            lanes.push(Lane { broker, unsent: VecDeque::new() });
        }
        let payload = Arc::new(Payload::new(ledger.body(), workload.batch));
        let brokers = hosts.iter().map(|queues| Broker {
            frames: Frames::new(&workload.topic, &queues[0].broker, payload.clone()),
            queues: queues.iter().map(|queue| queue.id).collect(),
        });
        let mut tally = Tally::new(Schedule::window(workload));
        tally.send_delay = workload.rate.map(|_| histogram::new());
        Ok(Producer {
            schedule: Schedule::new(workload),
            run: ledger.run(),
            batch: workload.batch.into(),
            brokers: brokers.collect(),
            lanes,
            busy: Vec::new(),
            slots: vec![None; workload.in_flight],
            free: (0..workload.in_flight).collect(),
            last_planning: Duration::ZERO,
            last_answer: Duration::ZERO,
            busy_since: Duration::ZERO,
            tally,
        })
    }

    pub fn owns(&self, link: usize) -> bool {
        link < self.lanes.len()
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
            let lane = slot % self.lanes.len();
            if self.lanes[lane].unsent.is_empty() {
                self.busy.push(lane);
            }
            self.lanes[lane].unsent.push_back(slot);
            self.tally.stall.expect(planned);
            self.last_planning = now;
        }
    }

    /// Writes planned sends until there are none, or their sockets are full.
    pub fn write(&mut self, links: &mut Links, now: Duration, wall_ms: i64) -> anyhow::Result<()> {
        for &link in &self.busy {
            let Lane { broker, unsent } = &mut self.lanes[link];
            let Broker { frames, queues } = &mut self.brokers[*broker];
            while !unsent.is_empty() && !links.is_blocked(link) {
                let out = links.output(link);
                while out.len() < WRITE_BYTES
                    && let Some(slot) = unsent.pop_front()
                {
                    let Some(id) = self.slots[slot] else { continue };
                    frames.push(out, slot, queues[0], wall_ms, id);
                    queues.rotate_left(1);
                    if let Some(delays) = &mut self.tally.send_delay
                        && self.tally.meter.has_begun(id.planned)
                    {
                        histogram::record(delays, now - id.planned, 1);
                    }
                }
                links.flush(link)?;
            }
        }
        self.busy.retain(|&lane| !self.lanes[lane].unsent.is_empty());
        Ok(())
    }

    pub fn handle_answer(&mut self, answer: &Answer<'_>, now: Duration, ledger: &mut Ledger) {
        let slot = answer.opaque.wrapping_sub(OPAQUE_BASE) as usize;
        let Some(id) = self.slots.get_mut(slot).and_then(Option::take) else { return };
        self.free.push_back(slot);
        self.last_answer = now;
        if answer.code != response::SUCCESS {
            return self.tally.refuse(answer, now);
        }
        ledger.acknowledge(id.number..id.number + self.batch);
        self.tally.meter.count(now, self.batch);
        self.tally.meter.time(now, id.planned, self.batch);
        self.tally.stall.end(now, !self.is_idle());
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

    pub fn last_answer(&self) -> Duration {
        self.last_answer
    }

    /// How long it has waited for any answer.
    pub fn silence(&self, now: Duration) -> Duration {
        if self.is_idle() { Duration::ZERO } else { now - self.last_answer.max(self.busy_since) }
    }

    pub fn finish(mut self, now: Duration) -> Tally {
        for (sends, planned) in self.schedule.abandoned() {
            if self.tally.meter.has_begun(planned) {
                self.tally.unsent += sends * self.batch;
                self.tally.meter.time(now, planned, sends * self.batch);
            }
        }
        self.tally.stall.end(self.last_answer, false);
        self.tally
    }

    fn is_idle(&self) -> bool {
        self.free.len() == self.slots.len()
    }
}
