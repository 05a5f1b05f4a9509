//! The rules for the readiness of a node in a cluster. No IO, and the time is passed in.
//!
//! Readiness has two uses that pull in opposite directions. A rolling update stops the next node when this one is ready,
//! so a node must not be ready before it is in sync. An ordered start begins the next node when this one is ready, so a
//! node that waits for the next one must be ready. The order of the nodes' names settles this: a start goes up that
//! order and an update goes down it, so only a missing node with a later name can be waiting for this one.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use crate::cluster::controller::standing::Standing;
use crate::cluster::{Report, View};

/// A node that was ready stays so for this long without a primary or a leader, which outlasts a failover.
const GRACE: Duration = Duration::from_secs(15);
/// How long other nodes must refuse connections before this one believes that they are not running.
const REFUSED_FOR: Duration = Duration::from_secs(2);
/// The same for names that do not resolve, which may also be the resolver's fault.
const UNRESOLVED_FOR: Duration = Duration::from_secs(10);

/// Whether a node is ready, and why.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    Ready(String),
    /// It can do nothing until later nodes start. That counts as ready, unless the check is strict.
    Waiting(String),
    NotReady(String),
}

/// What became of an attempt to connect to a node that does not answer reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Probe {
    /// Nothing listens there, or the machine is known to be off.
    Refused,
    Unresolved,
    /// It accepted the connection or the attempt timed out, so the node may be running.
    Inconclusive,
}

/// What a node knows of itself and of its cluster at one moment.
pub struct Facts {
    pub report: Report,
    pub view: View,
    pub standing: Standing,
    pub min_in_sync: usize,
    /// It runs a name server, which has no route to its group's primary.
    pub lacks_route: bool,
}

/// Remembers what the verdict depends on beyond the present facts.
#[derive(Default)]
pub struct Readiness {
    /// This run has once been ready in its own right. From then on it is not made unready by another node's absence.
    has_been_ready: bool,
    /// When it last was, unless it has been found unready since.
    ready_at: Option<Instant>,
    /// Since when it has been waiting for nodes that seem not to run.
    waiting_since: Option<Instant>,
}

/// A verdict, or else why the node can do nothing until other nodes come.
type Judged = Result<Verdict, &'static str>;

impl Readiness {
    /// The nodes to probe: those that this one is waiting for, and does not hear from.
    pub fn missing(&self, facts: &Facts) -> BTreeSet<String> {
        if self.judge(facts).is_ok() {
            return BTreeSet::new();
        }
        let Facts { report, view, standing, .. } = facts;
        let voters = if view.voters.is_empty() { &standing.peers } else { &view.voters };
        let members = view.assignment_of(report).into_iter().flat_map(|it| &it.in_sync);
        let awaited = voters.iter().chain(members.map(|member| &member.address));
        awaited.filter(|it| !standing.answering.contains(*it) && !facts.is_alive(it)).cloned().collect()
    }

    /// `probes` has the latest outcome for each of the [missing](Readiness::missing) nodes that has one.
    pub fn step(&mut self, facts: &Facts, probes: &BTreeMap<String, Probe>, now: Instant) -> Verdict {
        let obstacle = match self.judge(facts) {
            Ok(verdict) => {
                self.ready_at = matches!(verdict, Verdict::Ready(_)).then_some(now);
                self.has_been_ready |= self.ready_at.is_some();
                self.waiting_since = None;
                return verdict;
            }
            Err(obstacle) => obstacle,
        };
        let missing = self.missing(facts);
        let patience = patience(facts, &missing, probes);
        self.waiting_since = patience.map(|_| self.waiting_since.unwrap_or(now));
        let names = Vec::from_iter(missing).join(", ");
        if self.waiting_since.zip(patience).is_some_and(|(since, patience)| now - since >= patience) {
            Verdict::Waiting(format!("{obstacle}; waiting for nodes that have not been started: {names}"))
        } else if self.ready_at.is_some_and(|at| now - at < GRACE) {
            Verdict::Ready(format!("{obstacle}; waiting for an election"))
        } else if names.is_empty() {
            Verdict::NotReady(obstacle.into())
        } else {
            Verdict::NotReady(format!("{obstacle}; no answer from {names}"))
        }
    }

    fn judge(&self, facts: &Facts) -> Judged {
        let Facts { report, view, .. } = facts;
        if view.voters.is_empty() {
            return Err("this node is in no cluster yet");
        } else if report.serving > 0 {
            return judge_primary(facts);
        } else if report.group.is_none() {
            facts.check_leader()?;
            return Ok(self.judge_newcomer(facts, "a witness"));
        }
        let is_served =
            |primary: &Report, epoch| primary.serving == epoch && facts.is_alive(&primary.address);
        let current = view
            .assignment_of(report)
            .filter(|it| view.node(&it.primary.address).is_some_and(|node| is_served(node, it.epoch)));
        let is_in_sync = current
            .is_some_and(|it| it.in_sync.iter().any(|member| member.incarnation == report.incarnation));
        if !(is_in_sync && self.has_been_ready) {
            facts.check_leader()?;
        }
        if current.is_none() {
            Err("the group has no primary")
        } else if is_in_sync {
            Ok(self.judge_newcomer(facts, "a replica that is in sync"))
        } else {
            Ok(Verdict::NotReady("this replica is not in sync yet: it is copying the log".into()))
        }
    }

    /// A node that has just started is ready only if the cluster and its clients could now do without another one.
    fn judge_newcomer(&self, facts: &Facts, role: &str) -> Verdict {
        let (own, voters) = (&facts.report.address, &facts.view.voters);
        if self.has_been_ready {
            return Verdict::Ready(role.into());
        } else if let Some(other) = facts.needed_but_behind() {
            return Verdict::NotReady(format!("no copy can be spared until {other} is in sync"));
        } else if let Some(other) = facts.view.staying().find(|node| node.unreached_for(own).is_some()) {
            return Verdict::NotReady(format!("{} does not reach this node yet", other.address));
        } else if facts.lacks_route {
            return Verdict::NotReady("this node's name server has no route to the primary yet".into());
        } else if !voters.contains(own) {
            return Verdict::Ready(role.into());
        } else if !facts.standing.is_voting {
            return Verdict::NotReady("this node does not vote in the controller yet".into());
        }
        let down: Vec<_> = voters.iter().filter(|voter| !facts.is_alive(voter)).collect();
        let has_one_to_spare = 2 * (voters.len() - down.len()).saturating_sub(1) > voters.len();
        match down.iter().find(|voter| !is_later(voter, own)) {
            Some(voter) if !has_one_to_spare => Verdict::NotReady(format!(
                "the controller would lose its quorum if another voter stopped, because {voter} is down"
            )),
            _ => Verdict::Ready(role.into()),
        }
    }
}

fn judge_primary(facts: &Facts) -> Judged {
    let Facts { report, view, min_in_sync, .. } = facts;
    let in_sync = view.assignment_of(report).map_or(&[][..], |it| &it.in_sync);
    let is_heard = |address: &String| *address == report.address || facts.is_alive(address);
    let needs_change = report.proposal.is_some() || !in_sync.iter().all(|member| is_heard(&member.address));
    if needs_change || !report.is_writable {
        facts.check_leader()?;
    }
    let running = view.staying().filter(|node| node.group == report.group).count();
    let shortage = format!("fewer than {min_in_sync} copies are in sync, so sends are refused");
    Ok(if report.is_writable {
        Verdict::Ready("the primary".into())
    } else if running < *min_in_sync {
        Verdict::Waiting(format!("{shortage}; waiting for replicas that have not been started"))
    } else {
        Verdict::NotReady(format!("{shortage} until a replica has caught up"))
    })
}

/// How long the probes must stay as they are for this node to be ready. `None` if the missing nodes may be running, or
/// cannot be waiting for this one.
fn patience(facts: &Facts, missing: &BTreeSet<String>, probes: &BTreeMap<String, Probe>) -> Option<Duration> {
    let (own, is_new) = (&facts.report.address, facts.view.voters.is_empty());
    let mut patience = None;
    for address in missing {
        let needed = match probes.get(address) {
            // The nodes of a new cluster may start in any order, if it is plain that the others do not run.
            Some(Probe::Refused) if is_later(address, own) || (is_new && address != own) => REFUSED_FOR,
            _ if !is_later(address, own) => return None,
            Some(Probe::Unresolved) => UNRESOLVED_FOR,
            _ => continue,
        };
        patience = patience.max(Some(needed));
    }
    patience
}

/// Shorter names come first, so that `node-10` is later than `node-9`.
fn is_later(address: &str, other: &str) -> bool {
    (address.len(), address) > (other.len(), other)
}

impl Facts {
    /// A running member of this node's group that is not in sync, if the group would refuse sends without one more copy.
    fn needed_but_behind(&self) -> Option<&String> {
        let in_sync = &self.view.assignment_of(&self.report)?.in_sync;
        if in_sync.len() > self.min_in_sync {
            return None;
        }
        let members = self.view.staying().filter(|node| node.group == self.report.group);
        members.map(|node| &node.address).find(|address| in_sync.iter().all(|it| it.address != **address))
    }

    /// The view of a node that nobody answers is old, and says nothing of the present.
    fn is_view_current(&self) -> bool {
        !self.standing.answering.is_empty()
    }

    fn is_alive(&self, address: &str) -> bool {
        self.is_view_current() && self.view.is_alive(address)
    }

    fn check_leader(&self) -> Result<(), &'static str> {
        if self.is_view_current() && self.view.leader.is_some() {
            Ok(())
        } else {
            Err("the controller has no quorum, or this node cannot reach it")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Probe::{Inconclusive, Refused, Unresolved};
    use super::*;
    use crate::cluster::report::Extension;
    use crate::flush::{Assignment, Member};
    use crate::log::Position;

    const NAMES: [&str; 3] = ["n0", "n1", "n2"];

    fn report(index: usize) -> Report {
        let (address, group) = (NAMES[index].into(), Some("g".into()));
        Report { address, group, incarnation: index as u64, ..Report::default() }
    }

    /// A node that hears only from itself, and is in no cluster.
    fn alone(own: usize) -> Facts {
        let (peers, answering) = (NAMES.map(String::from).into(), [NAMES[own].into()].into());
        let standing = Standing { peers, answering, is_voting: false };
        Facts { report: report(own), view: View::default(), standing, min_in_sync: 2, lacks_route: false }
    }

    /// A node of a cluster with a leader. The first of `in_sync` is the primary.
    fn formed(own: usize, alive: &[usize], in_sync: &[usize]) -> Facts {
        let member =
            |&index: &usize| Member { address: NAMES[index].into(), node: 0, incarnation: index as u64 };
        let (primary, members) = (member(&in_sync[0]), in_sync.iter().map(member).collect());
        let assignment =
            Assignment { version: 1, epoch: 1, log_id: 1, primary, in_sync: members, floor: Position(0) };
        let mut nodes = Vec::from_iter((0..3).map(|index| (report(index), alive.contains(&index))));
        (nodes[in_sync[0]].0.serving, nodes[in_sync[0]].0.is_writable) = (1, in_sync.len() >= 2);
        let mut facts = Facts { report: nodes[own].0.clone(), ..alone(own) };
        facts.standing.is_voting = true;
        facts.view =
            View { nodes, voters: facts.standing.peers.clone(), leader: Some("n0".into()), ..facts.view };
        facts.view.groups.0.insert("g".into(), assignment);
        facts
    }

    /// Whether the node is ready after these facts have held for `seconds`, with every probe ending in `probe`.
    fn is_ready_after(readiness: &mut Readiness, facts: &Facts, probe: Probe, seconds: u64) -> bool {
        let probes = readiness.missing(facts).into_iter().map(|address| (address, probe)).collect();
        let start = Instant::now();
        readiness.step(facts, &probes, start);
        !matches!(readiness.step(facts, &probes, start + Duration::from_secs(seconds)), Verdict::NotReady(_))
    }

    fn is_ready(facts: &Facts, probe: Probe, seconds: u64) -> bool {
        is_ready_after(&mut Readiness::default(), facts, probe, seconds)
    }

    #[test]
    fn the_first_node_of_a_new_cluster_is_ready_and_an_emptied_one_that_is_cut_off_is_not() {
        assert!(is_ready(&alone(0), Unresolved, 10) && !is_ready(&alone(0), Unresolved, 9));
        assert!(is_ready(&alone(2), Refused, 2));
        assert!(!is_ready(&alone(0), Inconclusive, 99), "the others may be running");
        assert!(!is_ready(&alone(2), Unresolved, 99), "the earlier nodes would have been started first");
        let mut unknown_by_name = alone(0);
        unknown_by_name.standing.answering.clear();
        assert!(!is_ready(&unknown_by_name, Unresolved, 99), "its own name does not resolve either");
    }

    #[test]
    fn after_all_have_stopped_the_nodes_become_ready_in_order() {
        let without_leader = |own| {
            let mut facts = formed(own, &[own], &[1, 0, 2]);
            facts.view.leader = None;
            facts
        };
        assert!(is_ready(&without_leader(0), Unresolved, 10));
        assert!(!is_ready(&without_leader(2), Refused, 99));
        assert!(is_ready(&formed(1, &[0, 1], &[2]), Unresolved, 10), "only the third has everything");
        assert!(is_ready(&formed(1, &[0, 1], &[0, 1]), Unresolved, 0));
    }

    #[test]
    fn a_restarted_voter_is_ready_only_when_the_next_may_stop() {
        assert!(!is_ready(&formed(2, &[0, 1, 2], &[0, 1]), Refused, 99), "it is not in sync");
        assert!(!is_ready(&formed(2, &[1, 2], &[1, 2]), Refused, 99), "an earlier voter is down");
        assert!(
            !is_ready(&formed(2, &[0, 1, 2], &[1, 2]), Refused, 99),
            "the next to stop has a needed copy"
        );
        let mut facts = formed(2, &[0, 1, 2], &[0, 1, 2]);
        assert!(is_ready(&facts, Refused, 0));
        facts.lacks_route = true;
        assert!(!is_ready(&facts, Refused, 99));
        facts.lacks_route = false;
        facts.view.nodes[1].0.extension =
            Some(Extension { unreached: [("n2".into(), 9)].into(), ..Extension::default() });
        assert!(!is_ready(&facts, Refused, 99), "its name still leads another node to its old address");
        facts.view.nodes[1].0.extension = None;
        facts.standing.is_voting = false;
        assert!(!is_ready(&facts, Refused, 99));
        facts.report.group = None;
        assert!(!is_ready(&facts, Refused, 99), "a witness must vote too");
    }

    #[test]
    fn a_ready_node_outlasts_a_failover_and_another_nodes_absence() {
        let mut readiness = Readiness::default();
        assert!(is_ready_after(&mut readiness, &formed(2, &[0, 1, 2], &[0, 1, 2]), Refused, 0));
        let mut facts = formed(2, &[1, 2], &[0, 1, 2]);
        assert!(is_ready_after(&mut readiness, &facts, Inconclusive, 10));
        assert!(!is_ready_after(&mut readiness, &facts, Inconclusive, 20));
        facts = formed(2, &[1, 2], &[1, 2]);
        assert!(is_ready_after(&mut readiness, &facts, Refused, 99));
    }

    #[test]
    fn a_primary_that_refuses_sends_is_ready_only_while_its_replicas_have_yet_to_be_started() {
        assert!(is_ready(&formed(0, &[0], &[0]), Refused, 0));
        assert!(!is_ready(&formed(0, &[0, 1], &[0]), Refused, 99));
    }
}
