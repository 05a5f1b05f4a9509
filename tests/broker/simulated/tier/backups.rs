//! Brokers that are restored from the store alone.

use std::sync::Arc;

use kerolox::internals::runtime::Disk;

use futures_util::FutureExt;
use kerolox::internals::tier::{find_backups, restore};
use kerolox::internals::wire::request::QUERY_OFFSET;

use super::{give_tier, problems, push_off_the_disk, tiered};
use crate::simulated::topic_retention::retention;
use crate::simulated::{SECOND, fill};
use crate::support::faulty_store::FaultyStore;
use crate::support::link::{Link, Request, bodies};
use crate::support::simulation::Simulation;

/// The names of the backups that could be restored.
pub fn backups(store: &FaultyStore) -> Vec<String> {
    find_backups(store).now_or_never().unwrap().unwrap().into_iter().map(|it| it.name).collect()
}

/// A new broker from the only backup, which has not been started.
fn restored_directory(store: &FaultyStore) -> Simulation {
    let ([backup], simulation) = (backups(store).try_into().unwrap(), Simulation::new(99));

    assert!(restore(store, &backup, Arc::new(simulation.disk())).now_or_never().unwrap().unwrap());
    simulation.cut_power();
    simulation
}

/// On the clock of the `original`.
fn start_copy(copy: &Simulation, store: &FaultyStore, original: &Simulation) {
    copy.world().now.wall_ms = original.world().now.wall_ms;
    give_tier(copy, store);
    copy.start().unwrap();
}

pub fn restored(store: &FaultyStore, original: &Simulation) -> Simulation {
    let copy = restored_directory(store);
    start_copy(&copy, store, original);
    copy
}

#[test]
fn a_quiet_log_is_restored_with_its_messages_offsets_and_timers() {
    let store = FaultyStore::default();
    let (original, mut link) = tiered(1, &store);
    link.ok(&Request::send("t", 1, "a timer").after_ms(200_000));
    let mut stored = fill(&mut link, 0, 0..70);
    link.ok(&Request::commit("t", 0, 33));
    original.advance(35 * SECOND);
    link.ok(&Request::send("t", 0, "after the last upload"));
    original.kill();

    let simulation = restored(&store, &original);
    let mut link = simulation.connect();
    assert_eq!((link.drain("t", 0, 0), link.offset(QUERY_OFFSET, "t", 0)), (stored.clone(), 33));
    simulation.advance(200 * SECOND);
    let mut link = simulation.connect();
    assert_eq!(bodies(link.drain("t", 1, 0)), ["a timer"]);
    stored.extend(fill(&mut link, 0, 70..120));
    push_off_the_disk(&simulation);
    simulation.restart();
    assert_eq!(simulation.connect().drain("t", 0, 0), stored);

    simulation.kill();
    assert!(crate::simulated::repair::verify(&simulation).is_empty());
}

#[test]
fn a_timer_that_has_left_the_disk_is_released_after_a_restore() {
    let store = FaultyStore::default();
    let (original, mut link) = tiered(1, &store);
    link.ok(&Request::send("t", 1, "a timer").after_ms(500_000));
    push_off_the_disk(&original);
    original.advance(200 * SECOND);
    original.kill();
    let simulation = restored(&store, &original);
    simulation.advance(400 * SECOND);
    assert_eq!(bodies(simulation.connect().drain("t", 1, 0)), ["a timer"]);
}

#[test]
fn a_restored_copy_deletes_nothing_until_the_original_has_been_gone_for_a_week() {
    let store = FaultyStore::default();
    let (original, mut link) = tiered(1, &store);
    let mut stored = fill(&mut link, 0, 0..70);
    original.advance(35 * SECOND);
    let copy = restored(&store, &original);
    copy.connect().ok(&retention("t", 1));
    stored.extend(fill(&mut link, 0, 70..140));
    for _ in 0..10 {
        copy.advance(20 * SECOND);
        original.advance(20 * SECOND);
    }
    assert_eq!([&original, &copy].map(problems), [["tier_shared"]; 2]);
    assert_eq!(backups(&store).len(), 2, "an operator has to choose");
    original.restart();
    assert_eq!(original.connect().drain("t", 0, 0), stored);

    original.kill();
    let before = store.bytes_in_packs();
    copy.freeze(8 * 86_400 * SECOND);
    copy.advance(100 * SECOND);
    assert!(store.bytes_in_packs() < before * 2 / 3 && problems(&copy).is_empty());
}

#[test]
fn a_restore_refuses_a_damaged_backup_and_a_directory_with_a_log() {
    let store = FaultyStore::default();
    let (original, _link) = tiered(1, &store);
    original.advance(35 * SECOND);
    let backup = backups(&store).remove(0);
    let error =
        |disk| restore(&store, &backup, Arc::new(disk)).now_or_never().unwrap().unwrap_err().to_string();
    assert!(error(original.disk()).contains("holds a log already"));
    let object = store.state().objects[&backup].0.clone();
    for len in [10, 4096, 4200] {
        store.state().objects.get_mut(&backup).unwrap().0 = object.slice(..len);
        assert!(error(Simulation::new(2).disk()).contains("cut short"), "{len}");
    }
}

#[test]
fn what_a_restore_needs_is_kept_until_the_copy_is_started() {
    let store = FaultyStore::default();
    let (original, mut link) = tiered(1, &store);
    link.ok(&Request::send("t", 1, "a timer").after_ms(60_000));
    fill(&mut link, 0, 0..70);
    original.advance(35 * SECOND);
    let (copy, packs) = (restored_directory(&store), store.names(".pack"));
    link.ok(&retention("t", 1));
    original.advance(200 * SECOND);
    assert!(packs.iter().all(|pack| store.names(pack).len() == 1));

    start_copy(&copy, &store, &original);
    copy.advance(100 * SECOND);
    assert_eq!(bodies(copy.connect().drain("t", 1, 0)), ["a timer"]);
    assert_eq!(store.names("/writers/").len(), 2, "the copy has taken the restore's place");
}

#[test]
fn a_copied_directory_leaves_the_objects_of_an_original_that_is_down() {
    let store = FaultyStore::default();
    let (original, mut link) = tiered(1, &store);
    let mut stored = fill(&mut link, 0, 0..30);
    original.advance(35 * SECOND);
    let (copy, disk) = (Simulation::new(99), original.disk());
    for name in original.files("") {
        let file = disk.open(&name).unwrap();
        let bytes = disk.read(&file, 0, disk.size(&file).unwrap() as usize).unwrap();
        copy.disk().create(&name).unwrap();
        copy.disk().tamper(&name, |content| *content = bytes.to_vec());
    }
    stored.extend(fill(&mut link, 0, 30..100));
    push_off_the_disk(&original);
    original.advance(35 * SECOND);
    original.kill();

    start_copy(&copy, &store, &original);
    fill(&mut copy.connect(), 1, 0..150);
    copy.advance(200 * SECOND);
    assert_eq!(problems(&copy), ["tier_shared"]);
    original.start().unwrap();
    assert_eq!(original.connect().drain("t", 0, 0), stored);
}
