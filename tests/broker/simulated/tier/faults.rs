//! A store that fails, a broker that is cut off in mid-upload, and an operator's mistakes.

use kerolox::internals::log::repair;
use kerolox::internals::state::RepairState;

use super::{give_tier, problems, push_off_the_disk, tiered};
use crate::simulated::{SECOND, fill};
use crate::support::faulty_store::{Fault, FaultyStore};
use crate::support::link::{Link, Request};

#[test]
fn while_the_store_fails_old_reads_get_errors_and_all_else_goes_on() {
    for (fault, cause, problem) in [
        (Fault::Down, "the store is down", "tier_upload_failed"),
        (Fault::Hanging, "the store is down", "tier_unreachable"),
        (Fault::ShortReads, "cut short", "tier_read_failed"),
        (Fault::DamagedReads, "fails its checksum", "tier_read_failed"),
    ] {
        let store = FaultyStore::default();
        let (simulation, mut link) = tiered(1, &store);
        link.ok(&Request::send("t", 1, "keyed").property("KEYS", "k"));
        let mut stored = fill(&mut link, 0, 0..50);
        push_off_the_disk(&simulation);
        simulation.restart();
        // What the start has read of the tier leaves the cache again.
        simulation.advance(15 * SECOND);
        store.state().fault = fault;

        let (mut link, mut old) = (simulation.connect(), simulation.connect());
        // More of them wait than can be tried at once.
        (0..100).for_each(|_| old.write(&Request::pull("t", 0, 0).encode()));
        stored.extend(fill(&mut link, 0, 50..60));
        let began = simulation.world().now.instant;
        assert_eq!(link.drain("t", 0, 50), stored[50..]);
        assert!(simulation.world().now.instant - began < SECOND);
        assert!((0..100).all(|_| old.read_answer().unwrap().header.code == 1), "{fault:?}");
        link.refused(&Request::pull("t", 0, 0), 1, cause);
        link.refused(&Request::find("t", "k"), 1, cause);
        stored.extend(fill(&mut link, 0, 60..90));
        simulation.advance(30 * SECOND);
        assert!(
            problems(&simulation).iter().any(|kind| kind == problem),
            "{fault:?}: {:?}",
            problems(&simulation)
        );

        store.state().fault = Fault::None;
        assert_eq!(link.drain("t", 0, 0), stored);
        simulation.advance(150 * SECOND);
        assert_eq!(problems(&simulation), [""; 0], "{fault:?}");
    }
}

#[test]
fn nothing_leaves_the_disk_while_the_store_is_full_and_a_full_disk_refuses_sends() {
    let store = FaultyStore::default();
    store.state().fault = Fault::Full;
    let (simulation, mut link) = tiered(1, &store);
    simulation.disk().set_faults(|faults| faults.capacity_bytes = Some(1 << 20));
    let mut count = 0;
    while link.call(&Request::send("t", 0, vec![1; 3000])).header.code == 0 {
        count += 1;
        assert!(count < 1000);
    }
    simulation.advance(130 * SECOND);
    assert_eq!(simulation.log().start.get().0, 0);
    assert_eq!(problems(&simulation), ["tier_upload_failed", "tier_behind", "tier_unreachable"]);

    store.state().fault = Fault::None;
    simulation.advance(30 * SECOND);
    let mut link = simulation.connect();
    link.ok(&Request::send("t", 0, "again"));
    assert_eq!(link.drain("t", 0, 0).len(), count + 1);
}

#[test]
fn a_lost_pack_is_an_error_and_is_not_taken_for_an_expired_one() {
    let store = FaultyStore::default();
    let (simulation, mut link) = tiered(1, &store);
    link.ok(&Request::send("t", 0, "keyed").property("KEYS", "k"));
    push_off_the_disk(&simulation);
    let lost = store.names(".pack").remove(0);
    store.state().objects.remove(&lost);
    simulation.restart();
    for request in [Request::pull("t", 0, 0), Request::find("t", "k"), Request::pop(1000).with("queueId", 0)]
    {
        simulation.connect().refused(&request, 1, &format!("no object {lost}"));
    }
}

#[test]
fn power_cuts_and_a_throttling_store_lose_nothing_and_leave_nothing_behind() {
    for seed in 0..12 {
        let (store, mut rng) = (FaultyStore::default(), fastrand::Rng::with_seed(seed));
        let (simulation, mut link) = tiered(seed, &store);
        let mut stored = [Vec::new(), Vec::new()];
        for _ in 0..12 {
            store.state().fault =
                [Fault::None, Fault::Throttling, Fault::Throttling, Fault::Down][rng.usize(..4)];
            store.state().latency_ms = rng.i64(0..60);
            let (queue, count) = (usize::from(rng.u8(..5) == 0), rng.u64(1..40));
            let from = stored[queue].len() as u64;
            stored[queue].extend(fill(&mut link, queue as u32, from..from + count));
            simulation.tick(rng.u32(..3000) * SECOND / 1000, 1000);
            if rng.bool() {
                simulation.restart();
                link = simulation.connect();
            }
        }
        store.state().fault = Fault::None;
        push_off_the_disk(&simulation);
        simulation.advance(120 * SECOND);
        assert_eq!([0, 1].map(|queue| simulation.connect().drain("t", queue, 0)), stored, "seed {seed}");
        super::sweeping::assert_tidy(&simulation, &store);
    }
}

#[test]
fn without_its_store_or_with_another_the_log_keeps_all_and_says_why() {
    let store = FaultyStore::default();
    let (simulation, mut link) = tiered(1, &store);
    let mut stored = fill(&mut link, 0, 0..40);
    push_off_the_disk(&simulation);
    simulation.world().settings.log.retention_bytes = Some(1);

    let other = FaultyStore::default();
    for (wrong, cause, problem) in
        [(None, "no --tier-url", "tier_not_set"), (Some(&other), "no object", "tier_upload_failed")]
    {
        simulation.world().settings.tier = None;
        wrong.inspect(|store| give_tier(&simulation, store));
        simulation.restart();
        let (start, mut link) = (simulation.log().start.get(), simulation.connect());
        stored.extend(fill(&mut link, 0, stored.len() as u64..stored.len() as u64 + 60));
        simulation.advance(10 * SECOND);
        assert_eq!((simulation.log().start.get(), &*problems(&simulation)[0]), (start, problem));
        link.refused(&Request::pull("t", 0, 0), 1, cause);
    }
    assert!(other.names("segments").is_empty());
    give_tier(&simulation, &store);
    simulation.restart();
    push_off_the_disk(&simulation);
    assert_eq!(simulation.connect().drain("t", 0, 0), stored);
}

#[test]
fn a_repair_of_the_disk_gives_up_nothing_that_is_in_the_tier() {
    let store = FaultyStore::default();
    let (simulation, mut link) = tiered(1, &store);
    let (old, mut stored) = (fill(&mut link, 1, 0..10), fill(&mut link, 0, 0..40));
    push_off_the_disk(&simulation);
    store.state().fault = Fault::Down;
    stored.extend(fill(&mut link, 0, 40..90));
    simulation.advance(2 * SECOND);
    simulation.kill();
    let (_, lost) = stored.remove(45);
    for name in simulation.files(".log") {
        simulation.disk().tamper(&name, |bytes| {
            if let Some(at) = memchr::memmem::find(bytes, &lost) {
                bytes[at + 100] ^= 1;
            }
        });
    }
    store.state().fault = Fault::None;
    simulation.start().unwrap();
    simulation.advance(5 * SECOND);
    assert_eq!(problems(&simulation), ["tier_upload_failed"]);

    simulation.kill();
    let plan = repair::plan::<RepairState>(&simulation.disk(), &|_, _| {}).unwrap().unwrap();
    plan.carry_out(&simulation.disk()).unwrap();
    simulation.start().unwrap();
    push_off_the_disk(&simulation);
    let mut link = simulation.connect();
    assert_eq!((link.drain("t", 0, 0), link.drain("t", 1, 0)), (stored, old));
}

#[test]
fn a_segment_whose_manifest_is_lost_is_uploaded_again_while_the_disk_has_it() {
    let store = FaultyStore::default();
    let (simulation, mut link) = tiered(1, &store);
    let stored = fill(&mut link, 0, 0..60);
    simulation.advance(35 * SECOND);
    let lost = store.names(".manifest").pop().unwrap();
    store.state().objects.remove(&lost);
    simulation.restart();
    push_off_the_disk(&simulation);
    simulation.advance(120 * SECOND);
    assert_eq!(simulation.connect().drain("t", 0, 0), stored);
    super::sweeping::assert_tidy(&simulation, &store);
}
