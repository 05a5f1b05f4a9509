//! A broker whose history is in a store in memory.

mod backups;
mod faults;
mod reading;
mod replicas;
mod sweeping;

use std::sync::Arc;

use kerolox::internals::log::RetentionLimits;
use kerolox::internals::tier::TierSettings;

use super::SECOND;
use crate::support::faulty_store::FaultyStore;
use crate::support::link::{Link, Request};
use crate::support::simulation::{SEGMENT_BYTES, SimulatedLink, Simulation};

/// From its next start the broker uses the store, and keeps about two segments on its disk.
pub fn give_tier(simulation: &Simulation, store: &FaultyStore) {
    let local = RetentionLimits { age: 3600 * SECOND, bytes: Some(2 * SEGMENT_BYTES as u64) };
    let world = &mut *simulation.world();
    world.settings.tier = Some(TierSettings { store: Arc::new(store.clone()), local, interval: 30 * SECOND });
    world.store = Some(store.clone());
}

/// A broker with a tier and the topic `t` of two queues, and a connection to it.
fn tiered(seed: u64, store: &FaultyStore) -> (Simulation, SimulatedLink) {
    let simulation = Simulation::new(seed);
    give_tier(&simulation, store);
    simulation.start().unwrap();
    let mut link = simulation.connect();
    link.ok(&Request::topic("t", 2));
    (simulation, link)
}

/// Lets time pass until all that has been stored so far is only in the tier.
fn push_off_the_disk(simulation: &Simulation) {
    let (end, mut link) = (simulation.log().committed.get(), simulation.connect());
    for _ in 0..100 {
        if simulation.log().start.get() >= end {
            return;
        }
        (0..3).for_each(|_| _ = link.ok(&Request::send("filler", 0, vec![0; 20_000])));
        simulation.advance(2 * SECOND);
    }
    panic!("the log stays on the disk: {:?}", problems(simulation));
}

/// The kinds of the tier's problems.
fn problems(simulation: &Simulation) -> Vec<String> {
    let log = simulation.log();
    log.tier.problems(log.start.get()).into_iter().map(|problem| problem.kind).collect()
}
