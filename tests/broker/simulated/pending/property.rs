//! Timers and transactions amid power cuts, resizes, retention and changes of the shard count. `SEED=n` replays one.

use std::collections::BTreeMap;
use std::time::Duration;

use kerolox::internals::wire::request::MIN_OFFSET;

use crate::simulated::SECOND;
use crate::support::history::body;
use crate::support::link::{Link, Request, decoded, number, position};
use crate::support::simulation::{SEGMENT_BYTES, SimulatedLink, Simulation, assert_replays};

const QUEUES_MAX: u32 = 4;

#[derive(Debug)]
struct Sent {
    /// `None` if it must never arrive.
    not_before_ms: Option<i64>,
    arrivals: u32,
}

struct Run {
    simulation: Simulation,
    rng: fastrand::Rng,
    sent: Vec<Sent>,
    /// Of the half messages, by id. They are repeated in every life, as check-backs would have them.
    verdicts: BTreeMap<u64, i32>,
    read: [u64; QUEUES_MAX as usize],
}

impl Run {
    fn send_some(&mut self, link: &mut SimulatedLink) {
        let now_ms = self.simulation.world().now.wall_ms;
        // They fall due together, so that their releases straddle the ends of segments.
        let due_ms = [now_ms + 3000, now_ms + self.rng.i64(3000..30_000)];
        for _ in 0..self.rng.usize(..30) {
            let send =
                Request::send("t", self.rng.u32(..9), body(self.sent.len() as u64, self.rng.usize(..2500)));
            let not_before_ms = if self.rng.bool() {
                let due_ms = due_ms[self.rng.usize(..2)];
                let receipt = link.ok(&send.property("TIMER_DELIVER_MS", due_ms));
                let is_recalled =
                    self.rng.u8(..8) == 0 && link.call(&Request::recall("t", &receipt)).header.code == 0;
                (!is_recalled).then_some(due_ms + 1)
            } else {
                let commits = self.rng.u8(..4) > 0;
                self.verdicts.insert(position(&link.ok(&send.half())), if commits { 8 } else { 12 });
                commits.then_some(now_ms)
            };
            self.sent.push(Sent { not_before_ms, arrivals: 0 });
        }
    }

    fn give_verdicts(&mut self, link: &mut SimulatedLink, one_in: u8) {
        for (&id, &verdict) in self.verdicts.iter().filter(|_| self.rng.u8(..one_in) == 0) {
            [verdict, 20 - verdict, 8]
                .iter()
                .for_each(|&it| link.write(&Request::verdict(id, it).oneway().encode()));
        }
    }

    fn read(&mut self) {
        let mut link = self.simulation.connect();
        for (queue, offset) in (0..).zip(&mut self.read) {
            loop {
                let answer = link.call(&Request::pull("t", queue, *offset));
                assert!(matches!(answer.header.code, 0 | 19 | 20), "{:?}", answer.header);
                for message in decoded(&answer) {
                    let sent =
                        &mut self.sent[u64::from_be_bytes(*message.body.first_chunk().unwrap()) as usize];
                    sent.arrivals += 1;
                    assert!(
                        sent.arrivals == 1
                            && sent.not_before_ms.is_some_and(|ms| message.place().store_ms >= ms),
                        "{sent:?}"
                    );
                }
                if std::mem::replace(offset, number(&answer, "nextBeginOffset")) == *offset {
                    break;
                }
            }
        }
    }

    fn live(&mut self) {
        let mut link = self.simulation.connect();
        self.send_some(&mut link);
        (0..self.rng.u8(..40)).for_each(|_| _ = link.ok(&Request::send("filler", 0, vec![0; 3000])));
        self.read();
        link.write(&Request::resize("t", self.rng.u32(1..=QUEUES_MAX)).with("force", true).oneway().encode());
        self.give_verdicts(&mut link, 3);
        self.simulation.disk().set_faults(|faults| faults.calls_until_death = Some(self.rng.u64(..150)));
        self.simulation.freeze(3 * SECOND);
        self.simulation.tick(Duration::from_millis(self.rng.u64(..2000)), self.rng.u32(1..3000));
        if self.rng.bool() {
            self.simulation.cut_power()
        } else {
            self.simulation.kill()
        }
        self.simulation.world().settings.shards = self.rng.usize(1..=4);
        self.simulation.start().unwrap();
        self.read();
    }
}

fn run(seed: u64) {
    let simulation = Simulation::new(seed);
    simulation.world().settings.log.retention_bytes = Some(10 * SEGMENT_BYTES as u64);
    simulation.start().unwrap();
    let mut link = simulation.connect();
    link.ok(&if seed.is_multiple_of(4) {
        Request::ordered_topic("t", QUEUES_MAX, 8)
    } else {
        Request::topic("t", QUEUES_MAX)
    });
    link.ok(&Request::send("filler", 0, "first"));
    let (sent, verdicts, read) = Default::default();
    let mut run = Run { simulation, rng: fastrand::Rng::with_seed(seed), sent, verdicts, read };
    (0..14).for_each(|_| run.live());

    let mut link = run.simulation.connect();
    run.give_verdicts(&mut link, 1);
    for _ in 0..8 {
        run.simulation.advance(5 * SECOND);
        run.read();
    }
    assert!(
        run.sent.iter().all(|sent| sent.arrivals == u32::from(sent.not_before_ms.is_some())),
        "seed {seed}"
    );
    assert_eq!(["timerCongestNum", "halfMessageNum"].map(|key| link.figure(key)), ["0", "0"]);
    assert!(link.offset(MIN_OFFSET, "filler", 0) > 0, "retention was at work");
}

#[test]
fn each_arrives_once_or_never_as_it_should_and_none_early() {
    let setting = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().unwrap());
    for seed in setting("SEED").map_or(0..setting("RUNS").unwrap_or(40), |seed| seed..seed + 1) {
        println!("seed {seed}");
        run(seed);
    }
}

#[test]
fn a_seed_replays_exactly() {
    assert_replays(run);
}
