//! What an operator can change on a broker while it runs. The log stores [`BrokerSettings`] and [`Migration`], so
//! their fields and the order of their variants never change.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::problem::Problem;
use super::queue::{PERM_READ, PERM_WRITE};

pub const RETENTION_MIN: Duration = Duration::from_secs(1);
pub const RETENTION_BYTES_MIN: u64 = 16 << 20;

/// The settings that override those of `kerolox serve`, on every node of a broker group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BrokerSettings {
    /// `None` leaves it to `--retention`.
    pub retention_ms: Option<u64>,
    /// `None` leaves it to `--retention-size`, and `u64::MAX` is no limit.
    pub retention_bytes: Option<u64>,
    /// No topic's route offers more than this. Without the bit for writing, the broker is being drained.
    pub perm: u8,
}

impl Default for BrokerSettings {
    fn default() -> BrokerSettings {
        BrokerSettings { retention_ms: None, retention_bytes: None, perm: PERM_READ | PERM_WRITE }
    }
}

/// A change to [`BrokerSettings`]. What is `None` here stays as it is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BrokerEdit {
    pub retention_ms: Option<Option<u64>>,
    pub retention_bytes: Option<Option<u64>>,
    pub perm: Option<u8>,
}

impl BrokerEdit {
    pub fn apply(self, old: BrokerSettings) -> BrokerSettings {
        BrokerSettings {
            retention_ms: self.retention_ms.unwrap_or(old.retention_ms),
            retention_bytes: self.retention_bytes.unwrap_or(old.retention_bytes),
            perm: self.perm.unwrap_or(old.perm),
        }
    }
}

/// A broker's part in a migration. `kerolox migrate` keeps no state, so all that it must remember is here.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Migration {
    pub phase: MigrationPhase,
    /// A random number of the command that has taken the last step.
    pub run: u64,
    /// From the start of a cut-over, the nodes of the RocketMQ broker that this one replaces. Its master is the first.
    pub old_nodes: Vec<OldNode>,
}

/// A master or a slave of RocketMQ's.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OldNode {
    pub address: String,
    /// The values that the cut-over overwrites, which the way back restores.
    pub settings: BTreeMap<String, String>,
}

/// How far a broker has taken over from the RocketMQ broker of the same name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum MigrationPhase {
    /// It takes copies of RocketMQ's messages at their own offsets, and stays out of RocketMQ's name servers.
    Copying,
    /// RocketMQ is being closed to sends, and the last of its messages are copied.
    Pausing,
    /// It has RocketMQ's place in the routes, but serves no client yet. It can still go back to copying.
    Routed,
    /// It serves the clients, for good. What RocketMQ still releases is added at the end of its queue.
    Serving,
}

impl MigrationPhase {
    pub fn name(self) -> &'static str {
        ["copying", "pausing", "routed", "serving"][self as usize]
    }
}

/// A broker's live settings and its part in a migration, as `kerolox broker` and `kerolox migrate` read them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BrokerReport {
    pub cluster: String,
    /// The address that it registers with name servers, and how many of those are outside its cluster.
    pub address: String,
    pub outside_name_servers: usize,
    pub settings: BrokerSettings,
    /// The retention that is in force, whether by `settings` or by the flags.
    pub retention_ms: u64,
    pub retention_bytes: Option<u64>,
    pub message_bytes_max: usize,
    /// The retention that `--retention` gives.
    pub configured_retention_ms: u64,
    pub tier_problems: Vec<Problem>,
    pub has_accounts: bool,
    pub awaits_cut_over: bool,
    pub migration: Option<Migration>,
}

/// Takes a broker to a phase of its migration.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MigrationStep {
    /// The step is refused unless the broker is in this phase, by a step of this run. So of two commands, only one goes on.
    pub from: Option<(MigrationPhase, u64)>,
    pub to: Migration,
    pub groups: Vec<HandedGroup>,
}

/// What a broker is told of one of RocketMQ's consumer groups when it takes over.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct HandedGroup {
    pub name: String,
    pub is_broadcast: bool,
    /// The topics that it subscribes to, or has offsets in.
    pub topics: Vec<String>,
    /// The client ids of the members that are online.
    pub members: Vec<String>,
}
