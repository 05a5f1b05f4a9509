//! Finds what is wrong with a cluster from a view of it, and says what to do about each thing. No IO.
//!
//! What only a node can know of itself, such as a stalled disk, comes in its report. `server/roles/problems.rs` gathers that.

use super::view::View;
use crate::cluster::report::Report;
use crate::model::Problem;
use crate::model::cluster_status::{GroupStatus, Role};

/// A node that has not answered for this many seconds is worth naming. A restart or a handover takes less.
const UNREACHED_SECONDS: u64 = 3;

/// The controller's problems come first, then each group's, and then each node's.
pub fn find(view: &View, groups: &[GroupStatus]) -> Vec<Problem> {
    let mut problems = Vec::from_iter(of_controller(view));
    for group in groups {
        problems.extend(of_group(group).into_iter().map(|problem| problem.of_broker(&group.broker)));
    }
    for voter in view.voters.iter().filter(|voter| view.node(voter).is_none()) {
        problems.push(down().of_peer(voter));
    }
    for (node, is_alive) in &view.nodes {
        let found = if *is_alive { of_live_node(view, node) } else { vec![down()] };
        for problem in found {
            let peer = problem.peer.clone().unwrap_or_else(|| node.address.clone());
            problems.push(Problem { broker: node.group.clone(), ..problem.of_peer(&peer) });
        }
    }
    problems
}

fn of_controller(view: &View) -> Option<Problem> {
    if view.voters.is_empty() {
        Some(Problem::new(
            "not_formed",
            "this node is in no cluster yet",
            "start all of --peers, with the same list, cluster name and peer secret, and let each reach the others' peer ports",
        ))
    } else if view.leader.is_none() {
        Some(Problem::new(
            "no_quorum",
            "the controller has no leader, so no primary and no in-sync set can change",
            "start a majority of the voters, and let them reach each other's peer ports",
        ))
    } else {
        None
    }
}

fn of_group(group: &GroupStatus) -> Vec<Problem> {
    let alive = || group.members.iter().filter(|member| member.alive);
    if !alive().any(|member| member.role == Role::Primary) {
        return vec![Problem::new(
            "no_primary",
            "the group has no primary",
            "start the members of its last in-sync set, and give the controller a quorum",
        )];
    }
    let mut problems = Vec::new();
    if !group.writable {
        let copies = alive().filter(|member| member.in_sync).count();
        problems.push(Problem::new(
            "too_few_copies",
            format!("sends are refused, with {copies} of the group's live nodes in sync"),
            "start the replicas that are down and let them catch up, or lower --min-in-sync",
        ));
    }
    for member in alive().filter(|member| !member.in_sync) {
        let found = format!("it is not in sync, and lacks {} bytes of the log", member.lag_bytes);
        let remedy = "stop no other node until it has caught up. If the lag does not fall, read its log";
        problems.push(Problem::new("not_in_sync", found, remedy).of_peer(&member.peer));
    }
    problems
}

fn down() -> Problem {
    Problem::new(
        "node_down",
        "this node is down or cut off, since no report comes from it",
        "start it, or let it reach the voters' peer ports. If a voter is gone for good, run `kerolox cluster replace-voter`",
    )
}

fn of_live_node(view: &View, node: &Report) -> Vec<Problem> {
    let Some(extension) = &node.extension else { return Vec::new() };
    let mut problems = extension.problems.clone();
    for (other, &seconds) in &extension.unreached {
        if seconds >= UNREACHED_SECONDS && view.is_alive(other) {
            problems.push(Problem::new(
                "peer_unreachable",
                format!("it has not reached the peer port of {other} for {seconds} s, though that node runs"),
                "open the way in that direction: look at firewalls, network policies and routes, and at what the name resolves to there",
            ));
        }
    }
    problems
}
