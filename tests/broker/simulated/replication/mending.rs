//! A group member mends its files from a peer, whoever finds the damage.

use kerolox::internals::runtime::{Disk, HealthReport};

use super::cluster::Cluster;
use super::steps::{call, formed};
use crate::simulated::repair::{HARMS, flip_at, harm, read_all, verify};
use crate::support::history::body;
use crate::support::link::{Link, Messages, Request, bodies};
use crate::support::simulation::{SEGMENT_BYTES, Simulation};

/// A group with three segments and a part of a fourth, none of it in the primary's memory.
pub fn filled(first: Option<Request>) -> (Cluster, usize, Messages) {
    let (mut cluster, _, mut link) = formed();
    cluster.expects_damage = true;
    let stored: Messages = (0..54).map(|offset| (offset, body(offset, 3000))).collect();
    for request in first.into_iter().chain(stored.iter().map(|(_, body)| Request::send("t", 0, body.clone())))
    {
        assert_eq!(call(&mut cluster, &mut link, &request, 1), Some(0));
    }
    pass(&mut cluster, 2);
    (0..3).for_each(|index| cluster.crash(index, false));
    let primary = cluster.settle().unwrap();
    (cluster, primary, stored)
}

pub fn pass(cluster: &mut Cluster, seconds: u32) {
    (0..100 * seconds).for_each(|_| cluster.tick().unwrap());
}

pub fn node(cluster: &Cluster, index: usize) -> Simulation {
    cluster.nodes[index % 3].simulation.clone()
}

pub fn health(cluster: &Cluster, index: usize) -> HealthReport {
    node(cluster, index).disk().health().report()
}

#[track_caller]
pub fn assert_whole(cluster: &mut Cluster, stored: &Messages) {
    let primary = cluster.settle().unwrap();
    cluster.compare_logs(primary).unwrap();
    assert!(node(cluster, primary).connect().drain("t", 0, 0) == *stored);
    for index in 0..3 {
        assert_eq!(*health(cluster, index).damage, [""; 0]);
        let findings = verify(&node(cluster, index));
        assert!(findings.iter().all(|it| it.detail.contains("new replica")), "{findings:?}");
    }
}

#[test]
fn a_primary_mends_what_a_reader_meets_and_then_the_index_that_it_built_meanwhile() {
    for (how, loses_indexes) in HARMS.into_iter().flat_map(|how| [(how, false), (how, true)]) {
        let (mut cluster, primary, stored) = filled(None);
        let simulation = node(&cluster, primary);
        harm(&simulation, &simulation.files(".log")[1], how);
        simulation
            .files(".index")
            .iter()
            .filter(|_| loses_indexes)
            .for_each(|it| harm(&simulation, it, "missing"));
        assert!(!read_all(&mut simulation.connect(), "t", 0).1.is_empty(), "{how}");
        // The reads have taken this node's time and no other's.
        let ahead = simulation.world().now.instant - node(&cluster, primary + 1).world().now.instant;
        [1, 2].iter().for_each(|step| node(&cluster, primary + step).freeze(ahead));
        assert_whole(&mut cluster, &stored);
    }
}

#[test]
fn the_scrub_has_each_member_mended_from_whichever_peer_is_intact_there() {
    let (mut cluster, primary, stored) = filled(None);
    for (step, how) in [(0, "cut short"), (1, "missing"), (2, "misplaced")] {
        harm(&node(&cluster, primary + step), &node(&cluster, primary + step).files(".log")[step], how);
    }
    [0, 1].iter().for_each(|step| flip_at(&node(&cluster, primary + step), 3 * SEGMENT_BYTES as u64 + 10));
    let replica = node(&cluster, primary + 2);
    harm(&replica, &replica.files(".checkpoint")[1], "flipped");
    pass(&mut cluster, 70);
    assert_whole(&mut cluster, &stored);
    assert_eq!([0, 1, 2].map(|step| health(&cluster, primary + step).mended_files), [2; 3]);
}

#[test]
fn damage_on_the_primary_holds_up_the_seeding_of_a_replica_only_until_it_is_mended() {
    for (kind, how) in
        [(".log", "flipped"), (".log", "missing"), (".log", "cut short"), (".checkpoint", "flipped")]
    {
        let (mut cluster, primary, stored) = filled(None);
        let (simulation, began) = (node(&cluster, primary), node(&cluster, primary).world().now.instant);
        harm(&simulation, &simulation.files(kind)[1], how);
        cluster.wipe((primary + 1) % 3);
        cluster.settle().unwrap();
        assert!((simulation.world().now.instant - began).as_secs() < 30, "it did not take the scrub");
        cluster.compare_logs(primary).unwrap();
        assert!(simulation.connect().drain("t", 0, 0) == stored);
    }
}

#[test]
fn a_new_replica_builds_its_indexes_and_counts_only_a_later_loss_as_mended() {
    let (mut cluster, primary, stored) = filled(None);
    let replica = (primary + 1) % 3;
    cluster.wipe(replica);
    assert_whole(&mut cluster, &stored);
    pass(&mut cluster, 2);
    let indexes = node(&cluster, replica).files(".index");
    assert_eq!((indexes.len(), health(&cluster, replica).mended_files), (3, 0));

    harm(&node(&cluster, replica), &indexes[0], "missing");
    pass(&mut cluster, 70);
    assert_eq!(health(&cluster, replica).mended_files, 1);
}

#[test]
fn a_member_that_cannot_open_its_log_is_not_elected_and_fetches_it_again() {
    for (how, is_primary) in HARMS.into_iter().zip([true, false, false, true]) {
        let (mut cluster, primary, stored) = filled(None);
        let index = (primary + usize::from(!is_primary)) % 3;
        (0..3).for_each(|index| cluster.crash(index, true));
        let simulation = node(&cluster, index);
        harm(&simulation, &simulation.files(".log")[3], how);
        cluster.start(index).unwrap();
        let written = simulation.disk().write_clock();
        pass(&mut cluster, 8);
        assert!(cluster.serving().count() == 0 && simulation.disk().write_clock() == written);
        assert!(health(&cluster, index).damage[0].contains("was synced up to"));
        assert_ne!(cluster.settle().unwrap(), index);
        assert_whole(&mut cluster, &stored);
    }
}

#[test]
fn a_power_cut_while_a_member_gives_up_its_damaged_tail_changes_nothing() {
    for calls in (0..60).step_by(4) {
        let (mut cluster, primary, stored) = filled(None);
        let (index, simulation) = ((primary + 1) % 3, node(&cluster, primary + 1));
        cluster.crash(index, true);
        harm(&simulation, &simulation.files(".log")[3], "flipped");
        cluster.start(index).unwrap();
        simulation.disk().set_faults(|faults| faults.calls_until_death = Some(calls));
        pass(&mut cluster, 2);
        assert_whole(&mut cluster, &stored);
    }
}

#[test]
fn a_damaged_timer_is_mended_before_retention_gives_it_up() {
    let (mut cluster, primary, _) = filled(Some(Request::send("t", 1, "timer").after_ms(45_000)));
    for index in 0..3 {
        node(&cluster, index).world().settings.log.retention_bytes = Some(6 * SEGMENT_BYTES as u64);
    }
    cluster.crash(primary, false);
    let primary = cluster.settle().unwrap();
    let simulation = node(&cluster, primary);
    simulation.disk().tamper(&simulation.files(".log")[0], |bytes| {
        let at = memchr::memmem::find(bytes, b"timer").unwrap();
        bytes[at] ^= 1;
    });
    let mut link = simulation.connect();
    for _ in 0..60 {
        assert_eq!(call(&mut cluster, &mut link, &Request::send("t", 0, "more"), 1), Some(0));
    }
    pass(&mut cluster, 40);
    assert!(cluster.log(primary).start.get().0 > 0);
    assert_eq!(bodies(simulation.connect().drain("t", 1, 0)), ["timer"]);
}

#[test]
fn one_read_that_fails_at_a_start_does_not_cost_a_member_its_log() {
    let (mut cluster, primary, stored) = filled(None);
    let (index, simulation) = ((primary + 1) % 3, node(&cluster, primary + 1));
    for calls in 0..60 {
        cluster.crash(index, false);
        simulation.disk().set_faults(|faults| faults.calls_until_error = Some(calls));
        // A write that fails stops the start.
        let _ = cluster.start(index);
        assert_eq!(*health(&cluster, index).damage, [""; 0], "after {calls} calls");
    }
    cluster.crash(index, false);
    assert_whole(&mut cluster, &stored);
}

#[test]
fn a_member_reports_a_broken_last_frame_until_a_primary_has_replaced_it() {
    let (mut cluster, primary, mut stored) = filled(None);
    let (simulation, mut mark) = (node(&cluster, primary), Vec::new());
    pass(&mut cluster, 2);
    simulation.disk().tamper("mark", |bytes| mark.clone_from(bytes));
    let (frame, mut link) = (cluster.log(primary).durable.get().0, simulation.connect());
    stored.push((54, b"last".to_vec()));
    assert_eq!(call(&mut cluster, &mut link, &Request::send("t", 0, "last"), 1), Some(0));
    (0..3).for_each(|index| cluster.crash(index, false));
    simulation.disk().tamper("mark", |bytes| *bytes = mark);
    flip_at(&simulation, frame + 100);

    cluster.start(primary).unwrap();
    pass(&mut cluster, 2);
    assert!(matches!(&health(&cluster, primary).damage[..], [it] if it.contains(".suspect")));
    assert_ne!(cluster.settle().unwrap(), primary);
    pass(&mut cluster, 3);
    assert_whole(&mut cluster, &stored);
}

#[test]
fn a_replica_on_a_full_disk_that_copies_on_write_catches_up_when_there_is_space() {
    let (mut cluster, primary, mut stored) = filled(None);
    let (disk, mut link) = (node(&cluster, primary + 1).disk(), node(&cluster, primary).connect());
    disk.set_faults(|faults| (faults.copies_on_write, faults.capacity_bytes) = (true, Some(0)));
    stored.push((54, b"last".to_vec()));
    assert_eq!(call(&mut cluster, &mut link, &Request::send("t", 0, "last"), 9), Some(0));
    disk.set_faults(|faults| faults.capacity_bytes = None);
    assert_whole(&mut cluster, &stored);
}

#[test]
fn the_only_member_in_sync_never_takes_damage_to_a_committed_frame_for_a_torn_tail() {
    let (mut cluster, primary, _) = filled(None);
    let (simulation, log) = (node(&cluster, primary), cluster.log(primary));
    [1, 2].iter().for_each(|step| cluster.crash((primary + step) % 3, false));
    pass(&mut cluster, 3);
    let (frame, mut link) = (log.durable.get(), simulation.connect());
    link.write(&Request::commit("t", 0, 7).encode());
    while log.committed.get() == frame {
        simulation.step();
    }
    cluster.crash(primary, false);
    flip_at(&simulation, frame.0 + 60);
    cluster.start(primary).unwrap();
    assert!(matches!(&health(&cluster, primary).damage[..], [it] if it.contains("was synced up to")));
}
