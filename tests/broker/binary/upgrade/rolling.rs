//! The release's cluster is upgraded node by node.

use std::process::Command;

use kerolox::internals::model::GroupStatus;
use rustix::process::Signal;

use super::super::nodes::Nodes;
use super::traffic::{QUEUES, TOPIC, Traffic};
use super::{NO_GRACE, ask_for_level_2, assert_refused_untouched, release, start};
use crate::support::link::{Link, Request};
use crate::support::process::{eventually, kerolox};

const REFUSAL: &str = "the log has format level 2, and this replica knows only level 1: upgrade it";

/// Three nodes of the release, in sync, with a topic.
fn old_cluster() -> Nodes {
    let mut nodes = Nodes::new();
    (0..3).for_each(|index| start(&mut nodes, index, release()));
    nodes.node(nodes.await_in_sync(3)).connect().ok(&Request::topic(TOPIC, QUEUES));
    nodes
}

fn stop(nodes: &mut Nodes, index: usize) {
    nodes.running[index].take().unwrap().stop(Signal::TERM);
}

fn restart(nodes: &mut Nodes, index: usize, program: Command) {
    stop(nodes, index);
    start(nodes, index, program);
    nodes.await_in_sync(3);
}

/// Returns the new primary.
fn hand_over(nodes: &Nodes, in_sync: usize) -> usize {
    let before = nodes.await_in_sync(in_sync);
    let node = nodes.node(before);
    // A handover is refused while the controller is electing a leader. The release can also elect the same node again
    // and call that a success, so the request is repeated until the role is somewhere else.
    eventually("the role has moved", || {
        let epoch = group(nodes, before).epoch;
        if nodes.await_in_sync(in_sync) == before
            && node.run(&["cluster", "handover", "broker-a"], b"").status.success()
        {
            let running = (0..4).filter(|&index| nodes.running[index].is_some());
            eventually("every node knows it", || {
                running.clone().all(|index| group(nodes, index).epoch > epoch)
            });
        }
        nodes.await_in_sync(in_sync) != before
    });
    nodes.await_in_sync(in_sync)
}

fn group(nodes: &Nodes, index: usize) -> GroupStatus {
    nodes.status(index).groups.remove(0)
}

/// The log's level, as the primary has last reported it. A node of the release does not pass it on.
fn level(nodes: &Nodes) -> Option<u32> {
    let running = (0..4).filter(|&index| nodes.running[index].is_some());
    running.filter_map(|index| group(nodes, index).format_level).max()
}

/// Checks that a new primary keeps to the first level, and names one of the `old` nodes as the reason.
fn assert_held_back(nodes: &Nodes, primary: usize, old: &[usize]) {
    // For a moment after a change of role, it may name a new node that has not connected yet.
    eventually("an old node is named", || {
        let cause = ask_for_level_2(nodes.node(primary), TOPIC).unwrap_err();
        cause.contains("format level 2") && old.iter().any(|&index| cause.contains(&nodes.peer(index)))
    });
    assert_eq!(level(nodes), Some(1));
}

/// Starts the release as a fourth node on an empty directory, and checks that it gets none of the log.
fn assert_an_old_node_is_refused(nodes: &mut Nodes) {
    nodes.directories[3] = tempfile::tempdir().unwrap();
    start(nodes, 3, release());
    eventually("it is told why", || nodes.node(3).log().contains(REFUSAL));
    let log = nodes.node(3).log();
    assert!(!log.contains("copying the primary's log"), "{log}");
    let mut listed = None;
    eventually("it is listed", || {
        listed = group(nodes, 0).members.into_iter().find(|member| member.peer == nodes.peer(3));
        listed.is_some()
    });
    assert!(listed.is_some_and(|it| !it.in_sync && it.max_format_level == 1));
    nodes.running[3] = None;
}

#[test]
#[ignore = "tests/upgrade runs it"]
fn a_cluster_upgrades_under_load_with_handovers_both_ways_and_its_level_rises_only_afterwards() {
    let mut nodes = old_cluster();
    let name_servers: Vec<_> = (0..3).map(|index| nodes.node(index).name_server.clone()).collect();
    let traffic = Traffic::start(&name_servers.join(";"));
    traffic.await_progress();
    restart(&mut nodes, 0, kerolox());
    traffic.await_progress();

    // With one node of each release left, two handovers go both ways.
    stop(&mut nodes, 1);
    let mut primaries = [(); 2].map(|()| {
        let primary = hand_over(&nodes, 2);
        traffic.await_progress();
        if primary == 0 {
            assert_held_back(&nodes, primary, &[1, 2]);
        }
        traffic.assert_all_stored(nodes.node(primary));
        primary
    });
    primaries.sort_unstable();
    assert_eq!(primaries, [0, 2]);

    start(&mut nodes, 1, kerolox());
    nodes.await_in_sync(3);
    // Until the level rises, a node can go back.
    restart(&mut nodes, 0, release());
    traffic.await_progress();
    restart(&mut nodes, 0, kerolox());

    stop(&mut nodes, 2);
    traffic.await_progress();
    // The last old node is only down, so it still counts.
    assert_held_back(&nodes, nodes.await_in_sync(2), &[2]);
    start(&mut nodes, 2, kerolox());
    let primary = nodes.await_in_sync(3);
    eventually("the level may rise", || ask_for_level_2(nodes.node(primary), TOPIC).is_ok());
    eventually("the status shows it", || level(&nodes) == Some(2));
    traffic.await_progress();

    // The first primary has raised the level itself. The second finds it in the log.
    assert_an_old_node_is_refused(&mut nodes);
    hand_over(&nodes, 3);
    assert_an_old_node_is_refused(&mut nodes);
    stop(&mut nodes, 2);
    assert_refused_untouched(nodes.command(release(), 2, &NO_GRACE), nodes.directories[2].path());
    traffic.await_progress();
    traffic.assert_all_stored(nodes.node(nodes.await_in_sync(2)));
}

#[test]
#[ignore = "tests/upgrade runs it"]
fn each_release_seeds_the_other_and_takes_over_when_the_other_is_killed() {
    let mut nodes = old_cluster();
    let mut stored = Vec::new();
    let mut send = |nodes: &Nodes, in_sync| {
        let mut link = nodes.node(nodes.await_in_sync(in_sync)).connect();
        assert!(link.drain(TOPIC, 0, 0) == stored);
        // More than a segment, so that a seed includes a checkpoint.
        for offset in stored.len() as u64..stored.len() as u64 + 17 {
            stored.push((offset, vec![offset as u8; 1 << 20]));
            link.ok(&Request::send(TOPIC, 0, stored[offset as usize].1.clone()));
        }
    };
    let replace = |nodes: &mut Nodes, index: usize, program: Command| {
        nodes.running[index] = None;
        nodes.directories[index] = tempfile::tempdir().unwrap();
        start(nodes, index, program);
        nodes.await_in_sync(3);
        eventually("it is a voter again", || {
            nodes
                .running
                .iter()
                .flatten()
                .any(|node| node.log().contains(&format!("new=\"{}\"", nodes.peer(index))))
        });
    };
    send(&nodes, 3);

    let old = nodes.await_in_sync(3);
    let [second, third] = [(old + 1) % 3, (old + 2) % 3];
    replace(&mut nodes, second, kerolox());
    restart(&mut nodes, third, kerolox());
    nodes.running[old] = None;
    send(&nodes, 2);

    let new = nodes.await_in_sync(2);
    replace(&mut nodes, old, release());
    assert_held_back(&nodes, new, &[old]);
    restart(&mut nodes, second + third - new, release());
    nodes.running[new] = None;
    send(&nodes, 2);
}
