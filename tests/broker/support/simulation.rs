//! A broker on a faulty disk and a virtual clock. One seed decides the order in which its parts run, and every id.

use std::cell::{RefCell, RefMut};
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kerolox::internals::client::Response;
use kerolox::internals::cluster::{LocalBroker, Routes};
use kerolox::internals::engine::{Engine, Settings};
use kerolox::internals::flush::{ReplicationState, Stage};
use kerolox::internals::log::{self, Log, LogError};
use kerolox::internals::remoting::Remoting;
use kerolox::internals::runtime::{Boot, Disk, Now, SeededIds};
use kerolox::internals::state::ConnectionId;

use super::faulty_disk::FaultyDisk;
use super::faulty_store::FaultyStore;
use super::link::{Link, take_frame};
use super::trace::{hash_trace, record};

pub const SEGMENT_BYTES: usize = 64 << 10;
const STEP: Duration = Duration::from_micros(200);

#[derive(Clone)]
pub struct Simulation(Rc<RefCell<World>>);

pub struct World {
    pub disk: FaultyDisk,
    /// The store in the settings, if there is one. It runs on this world's clock.
    pub store: Option<FaultyStore>,
    /// For the next start.
    pub settings: Settings,
    pub now: Now,
    origin: Instant,
    pub rng: fastrand::Rng,
    pub engine: Option<Engine<Remoting>>,
    pub routes: Option<Arc<Routes>>,
    pipes: Vec<Rc<RefCell<Pipe>>>,
    _ids: Rc<SeededIds>,
}

/// Both directions of a connection.
pub struct Pipe {
    shard: usize,
    id: ConnectionId,
    pub unread_by_broker: VecDeque<u8>,
    received: Vec<u8>,
    pub is_reading: bool,
    pub is_closed: bool,
}

impl Simulation {
    /// Not started yet.
    pub fn new(seed: u64) -> Simulation {
        let retention = Duration::from_secs(72 * 3600);
        let now = Now { instant: Instant::now(), wall_ms: 1_800_000_000_000 };
        let settings = Settings {
            log: log::Settings {
                segment_bytes: Some(SEGMENT_BYTES),
                memory_bytes: 4 << 20,
                retention,
                retention_bytes: None,
            },
            tier: None,
            shards: 3,
            acknowledge_at: Stage::Copied,
            auto_create_topics: true,
            young_queue_age: Duration::from_secs(3600),
            resize_grace: Duration::from_secs(10),
            check_interval: Duration::from_secs(30),
            delay_levels: Default::default(),
            message_bytes_max: 4 << 20,
            boot: Some(Boot { id: seed, began: now.instant }),
            store_host: None,
            awaits_cut_over: false,
            accounts: None,
        };
        let (disk, rng) = (FaultyDisk::new(seed), fastrand::Rng::with_seed(seed));
        Simulation(Rc::new(RefCell::new(World {
            disk,
            store: None,
            settings,
            now,
            origin: now.instant,
            rng,
            engine: None,
            routes: None,
            pipes: Vec::new(),
            _ids: SeededIds::share(seed),
        })))
    }

    pub fn started(configure: impl FnOnce(&mut Settings)) -> Simulation {
        let simulation = Simulation::new(1);
        configure(&mut simulation.world().settings);
        simulation.start().unwrap();
        simulation
    }

    pub fn world(&self) -> RefMut<'_, World> {
        self.0.borrow_mut()
    }

    pub fn disk(&self) -> FaultyDisk {
        self.world().disk.clone()
    }

    pub fn log(&self) -> Arc<Log> {
        self.world().engine.as_ref().expect("a running broker").shared.log.clone()
    }

    /// The names that end in `suffix`, sorted.
    pub fn files(&self, suffix: &str) -> Vec<String> {
        self.disk().list().unwrap().into_iter().filter(|name| name.ends_with(suffix)).collect()
    }

    pub fn start(&self) -> Result<(), LogError> {
        self.start_in(None)
    }

    pub fn start_in(&self, group: Option<Arc<ReplicationState>>) -> Result<(), LogError> {
        let world = &mut *self.world();
        let local =
            LocalBroker { cluster: "c".into(), name: "broker-a".into(), address: "127.0.0.1:1".into() };
        let routes = world.routes.insert(Arc::new(Routes::new(local, 1000))).clone();
        let (disk, settings) = (Arc::new(world.disk.clone()), world.settings.clone());
        let engine = Engine::open(disk, settings, routes.clone(), group, || world.now)?;
        routes.open_local(engine.shared.announcer.log_epoch());
        world.engine = Some(engine);
        Ok(())
    }

    pub fn cut_power(&self) {
        self.kill();
        self.disk().cut_power();
    }

    pub fn kill(&self) {
        let world = &mut *self.world();
        world.engine = None;
        world.pipes.drain(..).for_each(|pipe| pipe.borrow_mut().is_closed = true);
        world.disk.kill();
    }

    pub fn restart(&self) {
        self.cut_power();
        self.start().unwrap();
    }

    pub fn connect(&self) -> SimulatedLink {
        self.connect_from("127.0.0.1:1")
    }

    /// Both ends of the connection have this address.
    pub fn connect_from(&self, address: &str) -> SimulatedLink {
        let world = &mut *self.world();
        let shards = &mut world.engine.as_mut().expect("a running broker").shards;
        let (shard, address) = (world.rng.usize(..shards.len()), address.parse().unwrap());
        let id = shards[shard].open(address, address, None, world.now.instant);
        let (unread_by_broker, received) = Default::default();
        let pipe = Rc::new(RefCell::new(Pipe {
            shard,
            id,
            unread_by_broker,
            received,
            is_reading: true,
            is_closed: false,
        }));
        world.pipes.push(pipe.clone());
        SimulatedLink { simulation: self.clone(), pipe }
    }

    pub fn step(&self) {
        self.world().step(STEP);
    }

    /// Lets `time` pass in few steps.
    pub fn tick(&self, time: Duration, steps: u32) {
        let mut world = self.world();
        (0..steps).for_each(|_| world.step(time / steps));
    }

    /// Lets `time` pass with the process frozen.
    pub fn freeze(&self, time: Duration) {
        let world = &mut *self.world();
        let engine = world.engine.take();
        world.step(time);
        world.engine = engine;
    }

    /// The read and write counts in a topic's route.
    pub fn route(&self, topic: &str) -> (u32, u32) {
        let route = self.world().routes.as_ref().unwrap().route(topic, [127, 0, 0, 1].into());
        let queues = route.unwrap().queue_datas[0].queues;
        (queues.read_queue_nums, queues.write_queue_nums)
    }

    /// Lets `time` pass, with enough steps in it for whatever falls due.
    pub fn advance(&self, time: Duration) {
        let mut world = self.world();
        (0..4000).for_each(|_| world.step(time / 4000));
    }
}

impl World {
    /// Runs one part of the broker once, or moves some bytes of one connection.
    fn step(&mut self, time: Duration) {
        let whole_ms = |instant: Instant| (instant - self.origin).as_millis() as i64;
        let instant = self.now.instant + time;
        self.now =
            Now { instant, wall_ms: self.now.wall_ms + whole_ms(instant) - whole_ms(self.now.instant) };
        if let Some(store) = &self.store {
            store.set_time(self.now.wall_ms);
        }
        let Some(engine) = self.engine.as_mut().filter(|_| !self.disk.is_dead()) else { return };
        match self.rng.u8(..20) {
            0 => _ = engine.allocator.step(instant),
            5 if let Some(offloader) = &mut engine.offloader => _ = offloader.step(self.now),
            1 => _ = engine.archiver.step(self.now),
            2..5 => _ = engine.flush_core.step(instant),
            5..13 => {
                let index = self.rng.usize(..engine.shards.len());
                engine.shards[index].turn(self.now);
                engine.shards[index].drain_woken().for_each(drop);
            }
            _ if self.pipes.is_empty() => {}
            _ => {
                let index = self.rng.usize(..self.pipes.len());
                let pipe = self.pipes[index].clone();
                let pipe = &mut *pipe.borrow_mut();
                let shard = &mut engine.shards[pipe.shard];
                while let Some(output) = shard.output(pipe.id).filter(|_| pipe.is_reading) {
                    let count = self.rng.usize(1..=2 * output.len()).min(output.len());
                    record((self.now.wall_ms, index, &output[..count]));
                    pipe.received.extend_from_slice(&output[..count]);
                    shard.handle_sent(pipe.id, count, instant);
                }
                pipe.is_closed |= shard.is_closing(pipe.id);
                if pipe.is_closed {
                    record((self.now.wall_ms, index));
                    shard.close(pipe.id, instant);
                    self.pipes.swap_remove(index);
                } else if !pipe.unread_by_broker.is_empty() {
                    let arrived =
                        self.rng.usize(1..=2 * pipe.unread_by_broker.len()).min(pipe.unread_by_broker.len());
                    let input: Vec<_> =
                        pipe.unread_by_broker.drain(..arrived.min(shard.read_allowance(pipe.id))).collect();
                    if !input.is_empty() {
                        shard.handle_input(pipe.id, &input, self.now);
                    }
                }
            }
        }
    }
}

pub struct SimulatedLink {
    simulation: Simulation,
    pipe: Rc<RefCell<Pipe>>,
}

impl SimulatedLink {
    pub fn pipe(&self) -> RefMut<'_, Pipe> {
        self.pipe.borrow_mut()
    }

    /// Waits for the next frame, and returns its bytes without taking it.
    pub fn read_raw(&mut self) -> Vec<u8> {
        while take_frame(&mut self.pipe().received.clone()).is_none() {
            self.simulation.step();
        }
        self.pipe().received.clone()
    }

    /// A frame that has arrived already. No time passes.
    pub fn try_read(&mut self) -> Option<Response> {
        take_frame(&mut self.pipe().received)
    }
}

impl Link for SimulatedLink {
    fn write(&mut self, bytes: &[u8]) {
        self.pipe().unread_by_broker.extend(bytes);
    }

    fn read(&mut self) -> Option<Response> {
        for _ in 0..Duration::from_secs(60).div_duration_f64(STEP) as u64 {
            let frame = self.try_read();
            if frame.is_some() || self.pipe().is_closed {
                return frame;
            }
            self.simulation.step();
        }
        panic!("no answer within a minute");
    }
}

impl Drop for SimulatedLink {
    fn drop(&mut self) {
        self.pipe().is_closed = true;
    }
}

/// Checks that two runs of a seed leave the same trace, and that another seed leaves another. The trace has every disk
/// operation, every byte that a client or a peer gets, and every change of role.
pub fn assert_replays(run: fn(u64)) {
    let trace = move |seed| hash_trace(|| run(seed));
    let seed = std::env::var("SEED").map_or(1, |seed| seed.parse().unwrap());
    let first = trace(seed);
    println!("the trace of seed {seed} is {first:016x}");
    // A new thread draws new keys for its hash maps.
    assert_eq!(std::thread::spawn(move || trace(seed)).join().unwrap(), first);
    assert_ne!(trace(seed + 1), first);
}
