//! Random load, cut short by power cuts, kills and failed calls, in recovery too. `SEED=n` replays one seed.

use std::collections::{BTreeMap, HashMap};

use kerolox::log::Position;
use kerolox::wire::code::request;

use crate::support::history::{History, QueueName, Violation, body};
use crate::support::link::{Link, Request, number};
use crate::support::simulation::{SEGMENT_BYTES, SimulatedLink, Simulation};

const SEEDS: u64 = 250;
const POWER_CUTS_PER_SEED: usize = 4;
const QUEUES: u32 = 4;
const IN_FLIGHT_MAX: usize = 6;

enum Asked {
    Send(String, Vec<u64>),
    Pull(QueueName),
    Commit(QueueName, u64),
    Create(String),
    Delete(String),
}

struct Client {
    number: u64,
    link: SimulatedLink,
    asked: HashMap<i32, Asked>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Topic {
    Creating,
    Created,
    Deleting,
    Deleted,
}

struct Run {
    simulation: Simulation,
    rng: fastrand::Rng,
    history: History,
    /// Names are never reused.
    topics: BTreeMap<String, Topic>,
    /// The next offset to pull, and the highest whose commit was answered.
    progress: BTreeMap<QueueName, (u64, u64)>,
    counter: i32,
}

impl Run {
    fn new(seed: u64, skip_ring_syncs: bool) -> Run {
        let (simulation, mut rng) = (Simulation::new(seed), fastrand::Rng::with_seed(seed));
        simulation.disk().set_faults(|faults| faults.skip_ring_syncs = skip_ring_syncs);
        simulation.world().settings.log.retention_bytes = rng.bool().then_some(5 * SEGMENT_BYTES as u64);
        simulation.world().settings.auto_create_topics = false;
        Run {
            simulation,
            rng,
            history: History::default(),
            topics: BTreeMap::new(),
            progress: BTreeMap::new(),
            counter: 0,
        }
    }

    /// Stops at the first start that finds anything wrong.
    fn finish(mut self) -> Result<History, String> {
        for _ in 0..POWER_CUTS_PER_SEED {
            while self.rng.u8(..3) == 0 {
                self.live()?;
                self.simulation.kill();
            }
            self.live()?;
            self.simulation.cut_power();
            if !self.history.violations.is_empty() {
                return Ok(self.history);
            }
        }
        self.simulation.start().map_err(|error| error.to_string())?;
        self.check()?;
        Ok(self.history)
    }

    /// Starts the broker and loads it until the machine dies.
    fn live(&mut self) -> Result<(), String> {
        let disk = self.simulation.disk();
        self.simulation.world().settings.shards = self.rng.usize(1..=4);
        let dies_early = self.rng.u8(..4) == 0;
        disk.set_faults(|faults| faults.calls_until_death = dies_early.then(|| self.rng.u64(..80)));
        match self.simulation.start() {
            Err(_) if disk.is_dead() => return Ok(()),
            started => started.map_err(|error| error.to_string())?,
        }
        if !dies_early {
            // A check gives recovery's writes time to be synced, so some lives go without.
            if self.rng.u8(..3) > 0 {
                self.check()?;
            }
            disk.set_faults(|faults| {
                faults.calls_until_death = Some(self.rng.u64(..600));
                faults.calls_until_error = (self.rng.u8(..4) == 0).then(|| self.rng.u64(..600));
            });
        }
        let mut clients: Vec<_> = (0..3).map(|_| self.connect()).collect();
        let mut pause = 0;
        for _ in 0..20_000 {
            if disk.is_dead() {
                break;
            }
            self.simulation.step();
            // A pause lets the broker go idle, write its mark and zero ahead.
            pause = if self.rng.u32(..4000) == 0 { 2000 } else { pause.max(1) - 1 };
            let client = &mut clients[self.rng.usize(..3)];
            self.hear(client);
            if pause == 0 && client.asked.len() < IN_FLIGHT_MAX {
                self.ask(client);
            }
        }
        clients.iter_mut().for_each(|client| self.hear(client));
        Ok(())
    }

    fn connect(&mut self) -> Client {
        self.counter += 1;
        Client { number: self.counter as u64, link: self.simulation.connect(), asked: HashMap::new() }
    }

    fn ask(&mut self, client: &mut Client) {
        self.counter += 1;
        let usable =
            self.topics.iter().filter(|(_, state)| matches!(state, Topic::Created | Topic::Deleting));
        let usable: Vec<_> = usable.map(|(name, _)| name.clone()).collect();
        let is_creating = client.asked.values().any(|asked| matches!(asked, Asked::Create(_)));
        let (request, asked) = match (self.rng.choice(&usable).cloned(), self.rng.u8(..200)) {
            (None, _) if is_creating => return,
            (None, _) | (_, 0) => {
                let name = format!("topic-{}", self.counter);
                self.topics.insert(name.clone(), Topic::Creating);
                (Request::topic(&name, QUEUES), Asked::Create(name))
            }
            (Some(name), 1) if usable.len() > 2 => {
                self.topics.insert(name.clone(), Topic::Deleting);
                (Request::delete_topic(&name), Asked::Delete(name))
            }
            (Some(name), choice) => self.use_queue(client, (name, self.rng.clone().u32(..QUEUES)), choice),
        };
        client.link.write(&request.numbered(self.counter).encode());
        client.asked.insert(self.counter, asked);
    }

    fn use_queue(&mut self, client: &Client, queue: QueueName, choice: u8) -> (Request, Asked) {
        let (topic, id, next) = (&queue.0, queue.1, self.progress.entry(queue.clone()).or_default().0);
        // Each queue's commits go through one connection, so that they arrive in order.
        if choice < 40 && client.number % 3 == u64::from(id) % 3 {
            return (Request::commit(topic, id, next), Asked::Commit(queue, next));
        } else if choice < 70 {
            return (Request::pull(topic, id, next), Asked::Pull(queue));
        }
        let count = if choice < 85 { self.rng.usize(2..5) } else { 1 };
        let ids: Vec<_> = (0..count).map(|_| self.history.begin_send(client.number)).collect();
        let len_max = [100, 1000, 6000][self.rng.usize(..3)];
        let bodies: Vec<_> = ids.iter().map(|&id| body(id, self.rng.usize(..len_max))).collect();
        let request = if count > 1 {
            Request::batch(topic, id, &bodies)
        } else {
            Request::send(topic, id, &*bodies[0])
        };
        (request, Asked::Send(queue.0, ids))
    }

    fn hear(&mut self, client: &mut Client) {
        while let Some(answer) = client.link.try_read() {
            match (
                client.asked.remove(&answer.header.opaque).expect("one answer to each request"),
                answer.header.code,
            ) {
                (Asked::Send(topic, ids), _) => self.history.handle_send_answer(&topic, &ids, &answer),
                (Asked::Pull(queue), 0 | 21) => {
                    self.history.handle_pull_answer(&queue, &answer);
                    let next = &mut self.progress.entry(queue).or_default().0;
                    *next = number(&answer, "nextBeginOffset").max(*next);
                }
                (Asked::Commit(queue, offset), 0) => self.progress.entry(queue).or_default().1 = offset,
                (Asked::Create(name), 0) => _ = self.topics.insert(name, Topic::Created),
                (Asked::Delete(name), 0) => _ = self.topics.insert(name, Topic::Deleted),
                _ => {}
            }
        }
    }

    fn check(&mut self) -> Result<(), String> {
        let mut link = self.simulation.connect();
        let log = self.simulation.world().engine.as_ref().unwrap().shared.log.clone();
        let may_expire = |position| {
            let bytes_from_there = log.durable.get() - log.geometry.segment(Position(position)).0;
            log.settings.retention_bytes.is_some_and(|max| bytes_from_there as u64 > max)
        };
        for (name, state) in &mut self.topics {
            let exists = link.call(&Request::new(request::TOPIC_CONFIG).with("topic", name)).header.code == 0;
            if *state == if exists { Topic::Deleted } else { Topic::Created } {
                self.history.violations.push(Violation::LostSetting(format!("whether {name} exists")));
            }
            *state = if exists { Topic::Created } else { Topic::Deleted };
            for id in (0..QUEUES).filter(|_| exists) {
                let queue = (name.clone(), id);
                self.history.check_queue(&queue, 0, &link.try_drain(name, id, 0)?, may_expire);
                let committed = self.progress.get(&queue).map_or(0, |progress| progress.1);
                let query =
                    Request::on_queue(request::QUERY_OFFSET, name, id).with("setZeroIfNotFound", false);
                let stored = link.call(&query).header.fields.field("offset").number_or(0u64).unwrap();
                if stored < committed {
                    self.history.violations.push(Violation::LostSetting(format!("the offset on {queue:?}")));
                }
            }
        }
        Ok(())
    }
}

#[test]
fn a_thousand_power_cuts_lose_nothing_and_give_no_offset_two_values() {
    let only = std::env::var("SEED").ok().map(|seed| seed.parse::<u64>().unwrap());
    let mut acknowledged = 0;
    for seed in only.map_or(0..SEEDS, |seed| seed..seed + 1) {
        println!("seed {seed}");
        let history = Run::new(seed, false).finish().unwrap_or_else(|error| panic!("seed {seed}: {error}"));
        assert_eq!(history.violations, [], "seed {seed}");
        acknowledged += history.acknowledged;
    }
    println!("{acknowledged} messages were acknowledged");
    assert!(only.is_some() || acknowledged > 100 * SEEDS, "only {acknowledged} messages were at stake");
}

#[test]
fn without_the_sync_the_same_test_fails() {
    for seed in 0..20 {
        // Mostly recovery notices first: a later frame vouches for one that is not there.
        match Run::new(seed, true).finish() {
            Ok(history) => assert_ne!(history.violations, [], "seed {seed}"),
            Err(error) => assert!(error.contains("is damaged"), "seed {seed}: {error}"),
        }
    }
}

#[test]
fn without_the_sync_the_checker_finds_a_loss_that_recovery_cannot_see() {
    let violations = (0..8).flat_map(|seed| {
        let (simulation, mut history) = (Simulation::new(seed), History::default());
        simulation.start().unwrap();
        simulation.connect().ok(&Request::topic("t", 1));
        simulation.disk().set_faults(|faults| faults.skip_ring_syncs = true);
        let id = history.begin_send(0);
        history.handle_send_answer(
            "t",
            &[id],
            &simulation.connect().ok(&Request::send("t", 0, body(id, 3000))),
        );
        simulation.restart();
        history.check_queue(&("t".into(), 0), 0, &simulation.connect().drain("t", 0, 0), |_| false);
        history.violations
    });
    assert!(violations.collect::<Vec<_>>().contains(&Violation::LostWrite { id: 0 }));
}

#[test]
fn a_seed_replays_exactly() {
    let [first, second] = [(); 2].map(|()| Run::new(7, false).finish().unwrap().acknowledged);
    assert_eq!(first, second);
}
