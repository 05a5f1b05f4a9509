//! Random load, cut short by power cuts, kills and failed calls, in recovery too. `SEED=n` replays one seed.

use crate::support::history::{History, Violation, body};
use crate::support::link::{Link, Request};
use crate::support::load::Load;
use crate::support::simulation::{SEGMENT_BYTES, Simulation, assert_replays};

const SEEDS: u64 = 250;
const POWER_CUTS_PER_SEED: usize = 4;

struct Run {
    simulation: Simulation,
    rng: fastrand::Rng,
    load: Load,
}

impl Run {
    fn new(seed: u64, skip_ring_syncs: bool) -> Run {
        let (simulation, mut rng) = (Simulation::new(seed), fastrand::Rng::with_seed(seed));
        simulation.disk().set_faults(|faults| faults.skip_ring_syncs = skip_ring_syncs);
        simulation.world().settings.log.retention_bytes = rng.bool().then_some(5 * SEGMENT_BYTES as u64);
        simulation.world().settings.auto_create_topics = false;
        Run { simulation, load: Load::new(rng.u64(..)), rng }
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
            if !self.load.history.violations.is_empty() {
                return Ok(self.load.history);
            }
        }
        self.simulation.start().map_err(|error| error.to_string())?;
        self.load.check(&self.simulation)?;
        Ok(self.load.history)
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
                self.load.check(&self.simulation)?;
            }
            disk.set_faults(|faults| {
                faults.calls_until_death = Some(self.rng.u64(..600));
                faults.calls_until_error = (self.rng.u8(..4) == 0).then(|| self.rng.u64(..600));
            });
        }
        let mut clients: Vec<_> = (0..3).map(|seat| self.load.connect(&self.simulation, seat)).collect();
        let mut pause = 0;
        for _ in 0..20_000 {
            if disk.is_dead() {
                break;
            }
            self.simulation.step();
            // A pause lets the broker go idle, write its mark and zero ahead.
            pause = if self.rng.u32(..4000) == 0 { 2000 } else { pause.max(1) - 1 };
            let client = &mut clients[self.rng.usize(..3)];
            self.load.hear(client);
            if pause == 0 {
                self.load.ask(client);
            }
        }
        clients.iter_mut().for_each(|client| self.load.hear(client));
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
    assert_replays(|seed| _ = Run::new(seed, false).finish().unwrap());
}
