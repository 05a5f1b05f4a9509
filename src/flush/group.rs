//! Who is in a broker group, as the controller decides it and the primary obeys it.

use serde::{Deserialize, Serialize};

use crate::log::Position;

/// One copy of the log, in one run of one process. A wiped or restarted node is another member.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Member {
    /// Its peer port.
    pub address: String,
    /// From its mark.
    pub node: u64,
    pub incarnation: u64,
}

/// The controller's record of a group. It is stored data.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Assignment {
    /// Rises by one with each change, which is how a change is compared and swapped.
    pub version: u64,
    pub epoch: u64,
    pub log_id: u64,
    pub primary: Member,
    /// Each has everything that was ever committed. The primary is among them.
    pub in_sync: Vec<Member>,
    /// Known to be committed. A member whose log ends before it has lost data, and may not lead.
    pub floor: Position,
}

/// The primary's wish for another in-sync set. It stands until the controller has moved on from `version`.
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
    /// Of its last frame.
    pub epoch: u64,
    /// Synced up to here.
    pub end: Position,
    /// It cannot be opened. The two above are then what its mark says.
    pub is_damaged: bool,
}
