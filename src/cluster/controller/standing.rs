//! What this node says of itself: to the other nodes in its report's extension, and to its own readiness check.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::Controller;
use crate::cluster::report::Extension;
use crate::model::Problem;

/// Bounds a view, which holds every node's problems.
const PROBLEMS_MAX: usize = 4;
/// A node that has answered within this time counts as running.
const ANSWERED_WITHIN: Duration = Duration::from_secs(3);

/// What the server has found wrong with this node.
#[derive(Clone, Default)]
pub struct Condition {
    /// A node with a stalled disk takes no part in Raft, and is not made the primary.
    pub is_disk_stalled: bool,
    /// The gravest come first.
    pub problems: Vec<Problem>,
}

/// This node's place in the controller at one moment.
#[derive(Clone, Debug, Default)]
pub struct Standing {
    /// The voters that the cluster is founded with.
    pub peers: Vec<String>,
    /// The nodes that have answered its reports lately. It can be among them itself.
    pub answering: BTreeSet<String>,
    /// It is a voter under its present id, no change of voters is under way, and it hears from a leader.
    pub is_voting: bool,
}

impl Controller {
    pub fn standing(&self) -> Standing {
        let metrics = self.raft.metrics().borrow().clone();
        let members = &metrics.membership_config;
        let is_voter =
            matches!(&members.membership().get_joint_config()[..], [voters] if voters.contains(&metrics.id));
        let is_settled = metrics.last_applied >= *members.log_id();
        let is_voting = is_voter && is_settled && self.heard_leader().is_some();
        Standing { peers: self.peers.clone(), answering: self.answering(), is_voting }
    }

    /// The addresses at which the right node has answered a report lately.
    pub(super) fn answering(&self) -> BTreeSet<String> {
        let (contacts, now) = (self.network.contacts(), Instant::now());
        let answering =
            contacts.iter().filter(|(_, contact)| contact.leader_within(ANSWERED_WITHIN, now).is_some());
        answering.map(|(address, _)| address.clone()).collect()
    }

    pub(super) fn is_disk_stalled(&self) -> bool {
        self.condition.borrow().is_disk_stalled
    }

    /// Fills in the parts of an extension that the role machine does not know.
    pub(super) fn complete(&self, extension: Extension) -> Extension {
        let Condition { is_disk_stalled, mut problems } = self.condition.borrow().clone();
        problems.extend(self.peer_problems());
        problems.truncate(PROBLEMS_MAX);
        Extension {
            values_digest: self.values.digest(),
            uptime_ms: self.started_at.elapsed().as_millis() as u64,
            unreached: self.local().reach.unreached(Instant::now()),
            is_disk_stalled,
            problems,
            successor: self.successor.borrow().clone(),
            ..extension
        }
    }

    /// The nodes that get this node's reports: all that are or were meant to be voters, and the members of its group,
    /// whose answers show whether it could copy from them.
    pub(super) fn nodes_to_call(&self, voters: &[String]) -> BTreeSet<String> {
        let (view, group) = (self.view.borrow(), self.report.borrow().group.clone());
        let members = view.nodes.iter().filter(|(node, _)| group.is_some() && node.group == group);
        let members = members.map(|(node, _)| &node.address).filter(|it| **it != self.peering.address);
        self.peers.iter().chain(voters).chain(&view.voters).chain(members).cloned().collect()
    }
}
