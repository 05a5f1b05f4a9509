//! A consumer that behaves as the stock Java ones do, on timers a tenth as long.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use kerolox::internals::client::Response;
use kerolox::internals::wire::{FLAG_COMMIT, FLAG_HOLD, FLAG_SUBSCRIPTION, request};
use serde_json::Value;

use crate::support::link::{Link, Request, messages, number, progress};
use crate::support::simulation::{SimulatedLink, Simulation};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Concurrent,
    Orderly,
    Broadcast,
    /// A plain pull consumer: it commits offsets, but sends no heartbeat.
    Plain,
}

struct Held {
    next: u64,
    buffer: VecDeque<(u64, Vec<u8>)>,
    /// The number of the pull in flight.
    pull: Option<i32>,
}

impl Held {
    fn consumed(&self) -> u64 {
        self.buffer.front().map_or(self.next, |(offset, _)| *offset)
    }
}

pub struct Consumer {
    pub group: &'static str,
    pub kind: Kind,
    id: String,
    /// The chance in a hundred, at each tick, of consuming a few messages.
    speed: u8,
    simulation: Simulation,
    rng: fastrand::Rng,
    link: Option<SimulatedLink>,
    /// Frames that arrived while it waited for an answer.
    unhandled: VecDeque<Response>,
    read_queues: u32,
    queues: BTreeMap<u32, Held>,
    /// Where it is in its timers' cycles.
    ticks: u32,
    pulls: i32,
    must_rebalance: bool,
}

impl Consumer {
    pub fn new(simulation: &Simulation, group: &'static str, kind: Kind, speed: u8, seed: u64) -> Consumer {
        let (mut rng, (link, unhandled, queues)) = (fastrand::Rng::with_seed(seed), Default::default());
        let (id, ticks, simulation) = (format!("client-{seed}"), rng.u32(..300), simulation.clone());
        Consumer {
            group,
            kind,
            id,
            speed,
            simulation,
            rng,
            link,
            unhandled,
            read_queues: 0,
            queues,
            ticks,
            pulls: 0,
            must_rebalance: false,
        }
    }

    pub fn is_online(&self) -> bool {
        self.link.is_some()
    }

    pub fn start(&mut self) {
        self.read_queues = self.simulation.route("t").0;
        self.reconnect();
        self.rebalance();
    }

    pub fn stop(&mut self) {
        if self.link.as_ref().is_some_and(|link| link.pipe().is_closed) {
            self.reconnect();
        }
        self.hold_only(0..0);
        self.call(Request::new(request::UNREGISTER_CLIENT));
        self.link = None;
    }

    /// One tick is 20 ms. Returns the bodies that the application got.
    pub fn tick(&mut self) -> Vec<Vec<u8>> {
        self.ticks += 1;
        let Some(link) = &mut self.link else { return Vec::new() };
        if link.pipe().is_closed {
            self.ticks.is_multiple_of(100).then(|| self.reconnect());
            return Vec::new();
        }
        self.unhandled.extend(std::iter::from_fn(|| link.try_read()));
        while let Some(frame) = self.unhandled.pop_front() {
            self.handle(&frame);
        }
        if self.ticks.is_multiple_of(150) {
            self.read_queues = self.simulation.route("t").0;
            self.heartbeat();
        }
        if std::mem::take(&mut self.must_rebalance) || self.ticks % 100 == 37 {
            self.rebalance();
        }
        let mut consumed = Vec::new();
        for queue in self.queues.keys().copied().collect::<Vec<_>>() {
            let buffer = &mut self.queues.get_mut(&queue).unwrap().buffer;
            let count = if self.rng.u8(..100) < self.speed { buffer.len().min(8) } else { 0 };
            consumed.extend(buffer.drain(..count).map(|(_, body)| body));
            self.pull(queue);
            self.ticks.is_multiple_of(25).then(|| self.commit(queue));
        }
        consumed
    }

    fn reconnect(&mut self) {
        self.link = Some(self.simulation.connect());
        self.unhandled.clear();
        self.queues.values_mut().for_each(|held| held.pull = None);
        self.heartbeat();
    }

    fn heartbeat(&mut self) {
        let model = if self.kind == Kind::Broadcast { "BROADCASTING" } else { "CLUSTERING" };
        if self.kind != Kind::Plain {
            self.call(Request::heartbeat(&self.id, self.group, "t", |it| it["messageModel"] = model.into()));
        }
    }

    fn write(&mut self, request: Request) {
        self.link.as_mut().unwrap().write(&request.with("consumerGroup", self.group).encode());
    }

    fn call(&mut self, request: Request) -> Response {
        self.write(request);
        loop {
            match self.link.as_mut().unwrap().read().unwrap() {
                answer if answer.header.is_response() && answer.header.opaque == 0 => return answer,
                other => self.unhandled.push_back(other),
            }
        }
    }

    fn handle(&mut self, frame: &Response) {
        let header = &frame.header;
        if !header.is_response() && header.code == request::CONSUMER_STATUS {
            let offsets = self.queues.iter().map(|(queue, held)| (*queue, held.consumed()));
            self.link.as_mut().unwrap().write(&progress(header.opaque, offsets));
        } else if !header.is_response() {
            self.must_rebalance = true;
        } else if let Some(held) = self.queues.values_mut().find(|held| held.pull == Some(header.opaque)) {
            assert!(matches!(header.code, 0 | 19 | 20), "a pull got {}: {}", header.code, header.remark);
            (held.pull, held.next) = (None, number(frame, "nextBeginOffset"));
            held.buffer.extend(messages(frame));
        }
    }

    /// Each member takes its run of the queues, by its own route.
    fn rebalance(&mut self) {
        let (mut index, mut members) = (0, 1);
        if matches!(self.kind, Kind::Concurrent | Kind::Orderly) {
            let ids =
                self.call(Request::new(request::GROUP_MEMBERS)).json::<Value>().unwrap()["consumerIdList"]
                    .take();
            let ids = ids.as_array().unwrap();
            (index, members) = (ids.iter().position(|id| *id == self.id).unwrap() as u32, ids.len() as u32);
        }
        let share = self.read_queues.div_ceil(members);
        let mine = index * share..self.read_queues.min((index + 1) * share);
        self.hold_only(mine.clone());
        for queue in mine {
            if self.kind == Kind::Orderly && !self.lock(request::LOCK_QUEUES, queue)
                || self.queues.contains_key(&queue)
            {
                continue;
            }
            let stored = (self.kind != Kind::Broadcast)
                .then(|| self.call(Request::on_queue(request::QUERY_OFFSET, "t", queue)));
            let stored = stored.filter(|answer| answer.header.code == 0);
            let start =
                stored.unwrap_or_else(|| self.call(Request::on_queue(request::MAX_OFFSET, "t", queue)));
            self.queues
                .insert(queue, Held { next: number(&start, "offset"), buffer: VecDeque::new(), pull: None });
        }
    }

    /// What is buffered for the other queues is thrown away.
    fn hold_only(&mut self, kept: Range<u32>) {
        for queue in self.queues.keys().copied().filter(|queue| !kept.contains(queue)).collect::<Vec<_>>() {
            self.commit(queue);
            self.queues.remove(&queue);
            (self.kind == Kind::Orderly).then(|| self.lock(request::UNLOCK_QUEUES, queue));
        }
    }

    fn lock(&mut self, code: i32, queue: u32) -> bool {
        let answer = self.call(Request::lock(code, &self.id, self.group, "t", queue));
        answer.json::<Value>().is_ok_and(|granted| granted["lockOKMQSet"][0].is_object())
    }

    fn commit(&mut self, queue: u32) {
        if self.kind != Kind::Broadcast {
            self.write(Request::commit("t", queue, self.queues[&queue].consumed()).oneway());
        }
    }

    fn pull(&mut self, queue: u32) {
        let held = self.queues.get_mut(&queue).unwrap();
        if held.pull.is_none() && held.buffer.len() < 40 {
            self.pulls += 1;
            held.pull = Some(self.pulls);
            let flag =
                FLAG_HOLD | FLAG_SUBSCRIPTION | if self.kind == Kind::Broadcast { 0 } else { FLAG_COMMIT };
            let pull = Request::pull("t", queue, held.next)
                .held()
                .with("sysFlag", flag)
                .with("commitOffset", held.consumed());
            self.write(pull.numbered(self.pulls));
        }
    }
}
