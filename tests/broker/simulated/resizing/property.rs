//! Random resizes under load, with stale clients and power cuts. `SEED=n` replays one seed.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use kerolox::internals::model::Phase;
use kerolox::internals::mutation::{Guard, Mutation};

use super::consumer::{Consumer, Kind};
use crate::support::link::{Link, Request, number};
use crate::support::simulation::{SimulatedLink, Simulation, assert_replays};

const SEEDS: u64 = 30;
const TICK: Duration = Duration::from_millis(20);
const LOAD_TICKS: u32 = 3000;
const SETTLE_TICKS: u32 = 6000;
const SLOTS: u32 = 16;
const KEYS: usize = 12;

#[derive(Debug, PartialEq, Eq)]
enum Fault {
    FailedSend(i32),
    /// A message was stored on a queue that is not in the route.
    Stranded,
    Lost(&'static str),
    Inversion,
    Unfinished(Phase),
}

/// Sends each key's messages one after another, to the queue that its route gives the key.
struct Producer {
    link: SimulatedLink,
    write_queues: u32,
    is_waiting: [bool; KEYS],
}

struct Run {
    simulation: Simulation,
    rng: fastrand::Rng,
    is_ordered: bool,
    /// The second never fetches its route again.
    producers: [Producer; 2],
    consumers: Vec<Consumer>,
    /// A message is its number, and this is its key.
    keys: Vec<usize>,
    acknowledged: BTreeSet<usize>,
    /// By group, except that each broadcast member has its own.
    received: BTreeMap<(&'static str, usize), BTreeSet<usize>>,
    last_of_key: [usize; KEYS],
}

impl Run {
    fn new(seed: u64) -> Run {
        let (simulation, mut rng, is_ordered) =
            (Simulation::new(seed), fastrand::Rng::with_seed(seed), seed % 2 == 1);
        {
            let settings = &mut simulation.world().settings;
            settings.young_queue_age = Duration::ZERO;
            (settings.log.memory_bytes, settings.log.segment_bytes) = (32 << 20, Some(1 << 20));
        }
        simulation.start().unwrap();
        simulation.connect().ok(&if is_ordered {
            Request::ordered_topic("t", 4, SLOTS)
        } else {
            Request::topic("t", 4)
        });
        let groups = [
            ("live", Kind::Concurrent, 100),
            ("live", Kind::Concurrent, 100),
            ("slow", Kind::Concurrent, 6),
            ("orderly", Kind::Orderly, 100),
            ("orderly", Kind::Orderly, 8),
            ("broadcast", Kind::Broadcast, 100),
            ("broadcast", Kind::Broadcast, 8),
            ("away", Kind::Concurrent, 100),
            ("plain", Kind::Plain, 100),
        ];
        let consumers =
            groups.map(|(group, kind, speed)| Consumer::new(&simulation, group, kind, speed, rng.u64(..)));
        let producer = |()| Producer {
            link: simulation.connect(),
            write_queues: simulation.route("t").1,
            is_waiting: [false; KEYS],
        };
        let (producers, (keys, acknowledged, received, last_of_key)) =
            ([(); 2].map(producer), Default::default());
        Run {
            simulation,
            rng,
            is_ordered,
            producers,
            consumers: consumers.into(),
            keys,
            acknowledged,
            received,
            last_of_key,
        }
    }

    /// Returns how many messages were at stake.
    fn finish(mut self) -> Result<usize, Fault> {
        self.consumers.iter_mut().for_each(Consumer::start);
        (0..200).try_for_each(|_| self.tick())?;
        for _ in 0..LOAD_TICKS {
            self.disturb();
            self.produce();
            self.tick()?;
        }
        self.consumers.iter_mut().filter(|consumer| !consumer.is_online()).for_each(Consumer::start);
        let mut verdict = Ok(0);
        for _ in 0..SETTLE_TICKS / 100 {
            (0..100).try_for_each(|_| self.tick())?;
            let behind = self.received.iter().find(|(_, received)| !received.is_superset(&self.acknowledged));
            verdict = match (behind, self.simulation.connect().status("t").phase) {
                (Some(((group, _), _)), _) => Err(Fault::Lost(group)),
                (None, Phase::Steady) => return self.check_stale_sends().map(|()| self.acknowledged.len()),
                (None, phase) => Err(Fault::Unfinished(phase)),
            };
        }
        verdict
    }

    /// A producer whose route is from before every resize still reaches only queues that are read.
    fn check_stale_sends(&self) -> Result<(), Fault> {
        let (mut link, read_queues) = (self.simulation.connect(), self.simulation.route("t").0);
        let mut queues = (0..8).map(|queue| number(&link.ok(&Request::send("t", queue, "m")), "queueId"));
        if queues.all(|queue| queue < u64::from(read_queues)) { Ok(()) } else { Err(Fault::Stranded) }
    }

    fn disturb(&mut self) {
        match self.rng.u32(..1500) {
            0..4 => {
                let (read, write) = (self.rng.u32(1..=8), self.rng.u32(1..=8));
                let stock = Request::topic("t", read).with("writeQueueNums", write);
                let mut link = self.simulation.connect();
                link.write(&if self.rng.u8(..4) == 0 { stock } else { Request::resize("t", read) }.encode());
                // The first steps take only a few syncs, and a crash must be able to fall between any two.
                (0..self.rng.usize(..300)).for_each(|_| self.simulation.step());
                (self.rng.u8(..4) == 0).then(|| self.crash());
            }
            4 => self.crash(),
            5..15 => {
                let consumer = &mut self.consumers[self.rng.usize(7..9)];
                if consumer.is_online() { consumer.stop() } else { consumer.start() }
            }
            15..25 => self.producers[0].write_queues = self.simulation.route("t").1,
            _ => {}
        }
    }

    fn crash(&mut self) {
        self.simulation.world().settings.shards = self.rng.usize(1..=3);
        self.simulation.restart();
        for producer in &mut self.producers {
            (producer.link, producer.is_waiting) = (self.simulation.connect(), [false; KEYS]);
        }
    }

    fn produce(&mut self) {
        let key = self.rng.usize(..KEYS);
        let producer = &mut self.producers[key / (KEYS / 2)];
        if !std::mem::replace(&mut producer.is_waiting[key], true) {
            let (number, queue) = (self.keys.len(), key as u32 % producer.write_queues);
            producer
                .link
                .write(&Request::send("t", queue, number.to_be_bytes()).numbered(number as i32).encode());
            self.keys.push(key);
        }
    }

    fn tick(&mut self) -> Result<(), Fault> {
        self.simulation.tick(TICK, 50);
        for producer in &mut self.producers {
            while let Some(answer) = producer.link.try_read() {
                if answer.header.code != 0 {
                    return Err(Fault::FailedSend(answer.header.code));
                }
                producer.is_waiting[self.keys[answer.header.opaque as usize]] = false;
                self.acknowledged.insert(answer.header.opaque as usize);
            }
        }
        for (index, consumer) in self.consumers.iter_mut().enumerate() {
            let own = if consumer.kind == Kind::Broadcast { index } else { 0 };
            let received = self.received.entry((consumer.group, own)).or_default();
            for number in
                consumer.tick().into_iter().map(|body| usize::from_be_bytes(body.try_into().unwrap()))
            {
                let must_be_in_order =
                    received.insert(number) && self.is_ordered && consumer.kind == Kind::Orderly;
                if must_be_in_order
                    && std::mem::replace(&mut self.last_of_key[self.keys[number]], number) > number
                {
                    return Err(Fault::Inversion);
                }
            }
        }
        Ok(())
    }
}

#[test]
fn random_resizes_fail_no_send_lose_nothing_and_keep_order() {
    let only = std::env::var("SEED").ok().map(|seed| seed.parse::<u64>().unwrap());
    for seed in only.map_or(0..SEEDS, |seed| seed..seed + 1) {
        let outcome = Run::new(seed).finish();
        assert!(outcome.as_ref().is_ok_and(|&messages| messages > 1000), "seed {seed}: {outcome:?}");
    }
}

#[test]
fn leaving_out_any_one_rule_fails() {
    let expected = [
        (Guard::MapSends, Fault::Stranded),
        (Guard::Drain, Fault::Lost("away")),
        (Guard::FixSlots, Fault::Inversion),
        (Guard::FenceCuts, Fault::Inversion),
    ];
    for (rule, expected) in expected {
        let _mutation = Mutation::disable(rule);
        let mut faults = (0..SEEDS).filter_map(|seed| Run::new(seed).finish().err());
        assert!(faults.any(|fault| fault == expected), "nothing of the kind went wrong without {rule:?}");
    }
}

#[test]
fn a_seed_replays_exactly() {
    assert_replays(|seed| assert!(Run::new(seed).finish().is_ok()));
}
