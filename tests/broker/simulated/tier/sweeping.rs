//! What is deleted from the tier, and what is not.

use std::collections::BTreeSet;

use kerolox::internals::wire::request::MIN_OFFSET;

use super::{push_off_the_disk, tiered};
use crate::simulated::topic_retention::retention;
use crate::simulated::{SECOND, fill};
use crate::support::faulty_store::FaultyStore;
use crate::support::link::{Link, Messages, Request, bodies};
use crate::support::simulation::{SEGMENT_BYTES, Simulation};

/// The store has one backup, one lease, and one writer's objects for each segment that the log says it has.
#[track_caller]
pub fn assert_tidy(simulation: &Simulation, store: &FaultyStore) {
    let (extent, names) = (simulation.log().tier.extent().clone(), store.names("/segments/"));
    let uploads: BTreeSet<_> = names.iter().map(|name| name.split_once('.').unwrap().0).collect();
    assert_eq!(uploads.len(), (extent.end - extent.start) / SEGMENT_BYTES, "{uploads:#?}");
    assert_eq!((store.names("/backups/").len(), store.names("/writers/").len()), (1, 1));
}

/// Sends a hundred large messages to `t`, and a small one to `audit` now and then. Returns those of `audit`.
fn mix(link: &mut impl Link) -> Messages {
    link.ok(&Request::topic("audit", 1));
    let entry = |number: u64| {
        fill(link, 0, 10 * number..10 * number + 10);
        link.ok(&Request::send("audit", 0, format!("entry {number}")).property("KEYS", "k"));
        (number, format!("entry {number}").into())
    };
    (0..10).map(entry).collect()
}

#[test]
fn a_short_lived_topics_bytes_go_while_a_long_lived_ones_stay() {
    let store = FaultyStore::default();
    let (simulation, mut link) = tiered(1, &store);
    link.ok(&retention("t", 100));
    let audit = mix(&mut link);
    link.ok(&retention("audit", 1000));
    simulation.advance(80 * SECOND);
    let before = store.bytes_in_packs();
    assert_eq!(link.drain("t", 0, 0).len(), 100);

    simulation.advance(100 * SECOND);
    assert!(before > 300_000 && store.bytes_in_packs() < 40_000, "{before}, {}", store.bytes_in_packs());
    simulation.restart();
    let mut link = simulation.connect();
    assert_eq!((link.offset(MIN_OFFSET, "t", 0), link.drain("audit", 0, 0)), (100, audit));
    link.ok(&Request::find("audit", "k"));
    link.refused(&Request::find("t", "k"), 22, "no message");

    (0..10).for_each(|_| simulation.advance(100 * SECOND));
    assert_eq!(store.names("/segments/"), [""; 0]);
    assert_tidy(&simulation, &store);
    let settled = simulation.disk().write_clock();
    simulation.advance(300 * SECOND);
    assert_eq!(simulation.disk().write_clock(), settled, "a log at rest uploads no more");
}

#[test]
fn a_retention_that_is_raised_keeps_what_was_uploaded_under_the_old_one() {
    let store = FaultyStore::default();
    let (simulation, mut link) = tiered(1, &store);
    link.ok(&retention("t", 100));
    let stored = fill(&mut link, 0, 0..60);
    push_off_the_disk(&simulation);
    link.ok(&retention("t", 10_000));
    simulation.advance(400 * SECOND);
    let mut link = simulation.connect();
    assert_eq!(link.drain("t", 0, 0), stored);

    link.ok(&Request::delete_topic("t"));
    link.ok(&Request::delete_topic("filler"));
    simulation.advance(100 * SECOND);
    assert_eq!(store.bytes_in_packs(), 0);
}

#[test]
fn a_replay_of_a_small_topic_fetches_little_of_the_others() {
    let store = FaultyStore::default();
    let (simulation, mut link) = tiered(1, &store);
    let audit = mix(&mut link);
    push_off_the_disk(&simulation);
    simulation.restart();
    simulation.advance(15 * SECOND);
    store.state().read_bytes = 0;
    assert_eq!(bodies(simulation.connect().drain("audit", 0, 0)), bodies(audit));
    // Each manifest takes a page, which is much beside the simulation's tiny segments.
    let manifests = store.names(".manifest").len();
    assert!(store.state().read_bytes < 2000 + 4096 * manifests);
}

#[test]
fn two_logs_in_one_place_leave_each_other_alone() {
    let store = FaultyStore::default();
    let [(keeper, mut kept), (dropper, mut dropped)] = [1, 2].map(|seed| tiered(seed, &store));
    let stored = fill(&mut kept, 0, 0..60);
    push_off_the_disk(&keeper);
    dropped.ok(&retention("t", 5));
    (0..60).for_each(|_| _ = dropped.ok(&Request::send("t", 0, vec![7; 3000])));
    dropper.advance(200 * SECOND);
    keeper.restart();
    assert_eq!(keeper.connect().drain("t", 0, 0), stored);
    assert_eq!(super::backups::backups(&store).len(), 2);
}

#[test]
fn a_long_local_retention_lets_a_busy_log_give_its_tier_up() {
    let store = FaultyStore::default();
    let (simulation, mut link) = tiered(1, &store);
    fill(&mut link, 0, 0..60);
    push_off_the_disk(&simulation);
    simulation.world().settings.log.retention = 60 * SECOND;
    simulation.world().settings.tier.as_mut().unwrap().local.bytes = None;
    simulation.restart();
    for round in 6..30 {
        fill(&mut simulation.connect(), 0, 10 * round..10 * round + 10);
        simulation.advance(10 * SECOND);
    }
    simulation.world().settings.tier = None;
    simulation.restart();
    simulation.advance(3 * SECOND);
    assert!(!simulation.log().tier.is_on());
    assert_eq!(simulation.connect().drain("t", 0, 290).len(), 10);
}
