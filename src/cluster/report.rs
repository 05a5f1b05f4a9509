//! What a node tells the voters about itself. The [election](super::election) is decided from these reports alone.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::flush::{LogStatus, Proposal};
use crate::model::Problem;

/// What a node tells every voter about itself, ten times a second. Its fields are part of the peer protocol.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    /// The address of its peer port, which is also its name.
    pub address: String,
    pub incarnation: u64,
    /// The broker name. A witness has none.
    pub group: Option<String>,
    pub client_address: String,
    pub name_server: Option<String>,
    /// `None` while its log is being opened or copied.
    pub log: Option<LogStatus>,
    /// The epoch in which it serves clients as the primary, or 0.
    pub serving: u64,
    /// Whether it is a primary with enough copies in sync to take sends.
    pub is_writable: bool,
    /// The last epoch that it has given up.
    pub resigned: u64,
    /// Whether it has been told to stop.
    pub is_leaving: bool,
    pub proposal: Option<Proposal>,
    pub raft_id: u64,
    pub has_raft_log: bool,
    /// It travels at the end of the message that holds this report. The first release sends none.
    #[serde(skip)]
    pub extension: Option<Extension>,
}

/// What nodes report beyond the fields of the first release.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extension {
    /// The highest format level that the node knows.
    pub known_level: u32,
    /// The format level of the log that it serves. It means nothing unless the node is serving.
    pub log_level: u32,
    /// A digest of its name server's keys and values.
    pub values_digest: u64,
    /// How long the node had run when it made the report. It puts the reports of one run in order.
    pub uptime_ms: u64,
    /// The node's `--min-in-sync`.
    pub min_in_sync: usize,
    /// The voters and the members of its group that do not answer it, each with the seconds for which it has not.
    pub unreached: BTreeMap<String, u64>,
    pub is_disk_stalled: bool,
    /// What the node has found wrong with itself.
    pub problems: Vec<Problem>,
    /// Where the other nodes relay clients to, if they cannot use the address in the routes.
    pub relay_address: Option<String>,
    /// The epoch that the node has been asked to give up, and the peer address of the member that should lead after it.
    pub successor: Option<(u64, String)>,
}

impl Report {
    pub fn relay_address(&self) -> &String {
        self.extension.as_ref().and_then(|it| it.relay_address.as_ref()).unwrap_or(&self.client_address)
    }

    pub fn is_disk_stalled(&self) -> bool {
        self.extension.as_ref().is_some_and(|it| it.is_disk_stalled)
    }

    pub(super) fn uptime_ms(&self) -> Option<u64> {
        self.extension.as_ref().map(|it| it.uptime_ms)
    }

    /// Whether the node can be counted on to keep a copy of the log.
    pub fn is_fit(&self) -> bool {
        !self.is_leaving && !self.is_disk_stalled()
    }

    /// For how long the node at `address` has not answered this one. `None` if it answers, or if nothing is known.
    pub fn unreached_for(&self, address: &str) -> Option<Duration> {
        self.extension.as_ref()?.unreached.get(address).copied().map(Duration::from_secs)
    }

    /// As many copies as its sends need, and at least two, so that a failover stays possible.
    pub(super) fn copies_wanted(&self) -> usize {
        self.extension.as_ref().map_or(0, |it| it.min_in_sync).max(2)
    }

    /// Whether enough of `members` have reached this node `within` that time to give it the copies that it wants.
    pub(super) fn is_reached_by(&self, members: &[&Report], within: Duration) -> bool {
        let others = members.iter().filter(|other| other.address != self.address && other.is_fit());
        let replicas = others.filter(|other| other.unreached_for(&self.address).is_none_or(|it| it < within));
        1 + replicas.count() >= self.copies_wanted()
    }

    /// Whether both come from one data directory, under whatever addresses.
    pub fn is_same_node(&self, other: &Report) -> bool {
        self.raft_id == other.raft_id && self.raft_id != 0
    }
}
