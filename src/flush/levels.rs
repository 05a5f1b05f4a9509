//! Format levels in a group: the log's level rises only when every member knows the new one, and from then on no
//! node that knows less is sent a frame.
//!
//! A replica syncs and acknowledges frames without reading their records. One that was sent a kind which it does not
//! know would count as a copy, and then fail to apply it or to take over.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard};

use serde::{Deserialize, Deserializer};

use super::group::Member;

/// The level of a node that states none, as the first release does.
pub const FIRST_LEVEL: u32 = 1;

/// The reason why a group's log cannot rise to a format level yet.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "this needs format level {level}, which the node at {address} is not known to support: upgrade and start it"
)]
pub struct NodeBelowLevel {
    /// The node's peer port.
    pub address: String,
    pub level: u32,
}

/// Decides, under one lock, both whether the level may rise and whether a replica may follow. So a replica that
/// races with a rise either holds it back or is refused.
#[derive(Debug, Default)]
pub struct LevelGate(Mutex<Gate>);

/// What the lock of a [`LevelGate`] protects.
#[derive(Debug, Default)]
struct Gate {
    /// The level that the log has, or has been allowed to take.
    required: u32,
    /// The replica on each admitted link and its level, by the link's number.
    linked: BTreeMap<u64, (Member, u32)>,
    /// The level of each other node that the controller expects in the group, by address.
    expected: BTreeMap<String, u32>,
}

impl LevelGate {
    /// Refuses every later replica below `level`. The primary calls this with its log's level as it opens the log.
    pub fn require(&self, level: u32) {
        let mut gate = self.lock();
        gate.required = gate.required.max(level);
    }

    /// Names the other nodes of the group and their levels. They hold back a rise even while they have no link.
    pub fn expect(&self, nodes: BTreeMap<String, u32>) {
        self.lock().expected = nodes;
    }

    /// Lets a replica that knows `level` follow on `link`, or returns the level that it lacks.
    pub(super) fn admit(&self, link: u64, member: &Member, level: u32) -> Result<(), u32> {
        let mut gate = self.lock();
        if level < gate.required {
            return Err(gate.required);
        }
        gate.linked.insert(link, (member.clone(), level));
        Ok(())
    }

    /// Whether another node of the group may run the first release. One that has lost its link counts too.
    pub fn has_first_level_replica(&self) -> bool {
        let gate = self.lock();
        let linked = gate.linked.values().map(|(_, level)| level);
        linked.chain(gate.expected.values()).any(|level| *level == FIRST_LEVEL)
    }

    pub(super) fn close(&self, link: u64) {
        self.lock().linked.remove(&link);
    }

    /// Requires `level` from now on, if every node is known to support it. `in_sync` lists the replicas that could be
    /// elected. It is called under the lock, so that it cannot miss a replica that joins and then loses its link.
    pub(super) fn allow(
        &self,
        level: u32,
        in_sync: impl FnOnce() -> Vec<Member>,
    ) -> Result<(), NodeBelowLevel> {
        let mut gate = self.lock();
        if level <= gate.required.max(FIRST_LEVEL) {
            return Ok(());
        }
        let below = |address: &String| Err(NodeBelowLevel { address: address.clone(), level });
        for (member, known) in gate.linked.values() {
            if *known < level {
                return below(&member.address);
            }
        }
        // Every link's replica knows the level, so having a link is enough from here on.
        for member in in_sync() {
            if !gate.linked.values().any(|(linked, _)| *linked == member) {
                return below(&member.address);
            }
        }
        for (address, known) in &gate.expected {
            if *known < level && !gate.linked.values().any(|(linked, _)| linked.address == *address) {
                return below(address);
            }
        }
        gate.required = level;
        Ok(())
    }

    fn lock(&self) -> MutexGuard<'_, Gate> {
        self.0.lock().expect("no holder panics")
    }
}

/// Reads a level that ends a peer's message. The first release ends the message before it, and ignores it in ours.
pub fn read_trailing_level<'de, D: Deserializer<'de>>(input: D) -> Result<u32, D::Error> {
    Ok(u32::deserialize(input).unwrap_or(FIRST_LEVEL))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn member(address: &str) -> Member {
        Member { address: address.into(), node: 1, incarnation: 1 }
    }

    fn holds_back(gate: &LevelGate, in_sync: &[Member]) -> Option<String> {
        gate.allow(2, || in_sync.to_vec()).err().map(|below| below.address)
    }

    #[test]
    fn an_old_replica_that_races_with_a_rise_either_holds_it_back_or_is_refused() {
        let gate = LevelGate::default();
        assert_eq!(gate.admit(1, &member("old"), 1), Ok(()));
        assert_eq!(holds_back(&gate, &[]).as_deref(), Some("old"));
        gate.close(1);
        assert_eq!(holds_back(&gate, &[]), None);
        assert_eq!(gate.admit(2, &member("old"), 1), Err(2));
        assert_eq!(gate.admit(3, &member("new"), 2), Ok(()));
    }

    #[test]
    fn a_member_that_could_be_elected_must_have_stated_its_level_in_this_run() {
        let gate = LevelGate::default();
        gate.admit(1, &Member { incarnation: 2, ..member("a") }, 2).unwrap();
        assert_eq!(holds_back(&gate, &[member("a")]).as_deref(), Some("a"));
        gate.admit(2, &member("a"), 2).unwrap();
        assert_eq!(holds_back(&gate, &[member("a")]), None);
    }

    #[test]
    fn a_replica_of_the_first_release_counts_after_its_link_has_closed() {
        let gate = LevelGate::default();
        gate.expect([("old".into(), 1)].into());
        gate.admit(1, &member("old"), 1).unwrap();
        gate.close(1);
        assert!(gate.has_first_level_replica());
        gate.expect([("old".into(), 2)].into());
        assert!(!gate.has_first_level_replica());
    }

    #[test]
    fn a_node_without_a_link_counts_with_the_level_that_it_last_reported() {
        let gate = LevelGate::default();
        gate.expect([("down".into(), 2), ("upgrading".into(), 1)].into());
        assert_eq!(holds_back(&gate, &[]).as_deref(), Some("upgrading"));
        gate.admit(1, &member("upgrading"), 2).unwrap();
        assert_eq!(holds_back(&gate, &[]), None);
    }
}
