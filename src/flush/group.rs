//! Who is in a broker group, as the controller decides it and the primary obeys it.

use serde::{Deserialize, Serialize};

use crate::log::Position;

/// One copy of the log, in one run of one process. A wiped or restarted node is another member.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Member {
    /// The address of its peer port.
    pub address: String,
    /// The id of its copy of the log, which is kept in the `mark` file.
    pub node: u64,
    /// The id of its process, drawn at each start.
    pub incarnation: u64,
}

/// The controller's record of a group. It is stored in the Raft log, so its fields are a format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Assignment {
    /// Rises by one with each change, which is how a change is compared and swapped.
    pub version: u64,
    pub epoch: u64,
    pub log_id: u64,
    pub primary: Member,
    /// Each of these has everything that was ever committed. The primary is among them.
    pub in_sync: Vec<Member>,
    /// A position that is known to be committed. A member whose log ends before it has lost data, and may not lead.
    pub floor: Position,
}

/// The primary's request for another in-sync set. It stands until the controller has moved on from `version`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Proposal {
    pub version: u64,
    pub in_sync: Vec<Member>,
    pub floor: Position,
}

/// What a node says of its own log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogStatus {
    pub node: u64,
    pub log_id: u64,
    /// The epoch of its last frame.
    pub epoch: u64,
    /// The log is synced up to here.
    pub end: Position,
    /// The log cannot be opened. `epoch` and `end` are then what its mark says.
    pub is_damaged: bool,
}
