//! The answer to a node's report.

use serde::{Deserialize, Serialize};

use crate::cluster::election::Groups;
use crate::cluster::report::{Extension, Report};
use crate::flush::Assignment;

/// The cluster, as one voter knows it. It can be stale, but what it says was once true.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct View {
    pub groups: Groups,
    /// Each node's last report, and whether it is alive.
    pub nodes: Vec<(Report, bool)>,
    pub voters: Vec<String>,
    /// Only if it is heard from.
    pub leader: Option<String>,
    /// The extension of each report in `nodes`, while the view travels. A voter of the first release sends none.
    #[serde(deserialize_with = "super::peer::read_trailing")]
    pub extensions: Vec<Option<Extension>>,
}

impl View {
    pub fn node(&self, address: &str) -> Option<&Report> {
        self.nodes.iter().map(|(report, _)| report).find(|report| report.address == address)
    }

    pub fn is_alive(&self, address: &str) -> bool {
        self.nodes.iter().any(|(report, is_alive)| *is_alive && report.address == address)
    }

    /// The assignment of the group that `node` is in.
    pub fn assignment_of(&self, node: &Report) -> Option<&Assignment> {
        self.groups.0.get(node.group.as_ref()?)
    }

    /// The nodes that are alive and have not been told to stop.
    pub fn staying(&self) -> impl Iterator<Item = &Report> {
        self.nodes.iter().filter(|(node, is_alive)| *is_alive && !node.is_leaving).map(|(node, _)| node)
    }

    /// Fails with the reason if no replica could take over from `primary`, which leads `epoch`, just now.
    pub fn check_successor(&self, primary: &Report, epoch: u64) -> Result<(), &'static str> {
        let current = self.assignment_of(primary).filter(|it| it.epoch == epoch && primary.serving == epoch);
        let current = current.ok_or("this node is no longer the primary")?;
        let mut replicas = current.in_sync.iter().filter(|member| **member != current.primary);
        let can_lead = |node: &Report, address: &String| node.address == *address && !node.is_disk_stalled();
        if self.leader.is_none() {
            Err("the controller has no quorum")
        } else if !replicas.any(|replica| self.staying().any(|node| can_lead(node, &replica.address))) {
            Err("no replica is in sync")
        } else {
            Ok(())
        }
    }
}
