//! What this node knows of the others, put together from every voter's view. No IO, and the time is passed in.
//!
//! One view is not enough to say who is in a group: a voter that has restarted has forgotten the nodes that are down,
//! and one of the first release passes on no format levels.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::election::{FORGET_AFTER, NODES_MAX};
use super::report::{Extension, Report};
use crate::flush::levels::FIRST_LEVEL;

/// A node that is no voter counts as a member for this long after it stops, which outlasts a restart or an upgrade.
const MEMBERSHIP_AFTER_STOP: Duration = Duration::from_secs(600);
/// Views come ten times a second, so a node that none has called alive for this long is down.
const ALIVE_WITHIN: Duration = Duration::from_secs(1);

/// The nodes of the cluster, by peer address. The controller feeds it every view, and asks it for the format levels of
/// a group's members and for the digests of their key-value tables.
#[derive(Default)]
pub struct NodeTable(BTreeMap<String, Node>);

/// The latest run of the node at one address.
struct Node {
    incarnation: u64,
    raft_id: u64,
    group: Option<String>,
    extension: Option<Extension>,
    /// When a view last called it alive, or else when it was first mentioned.
    alive_at: Instant,
    mentioned_at: Instant,
}

impl NodeTable {
    /// Takes in the nodes of one view, each with whether it is alive.
    pub fn learn(&mut self, nodes: &[(Report, bool)], voters: &[String], now: Instant) {
        self.0.retain(|address, node| now - node.mentioned_at < FORGET_AFTER || voters.contains(address));
        for (report, is_alive) in nodes {
            let Report { address, incarnation, group, extension, .. } = report;
            let reported = || Node {
                incarnation: *incarnation,
                raft_id: report.raft_id,
                group: group.clone(),
                extension: extension.clone(),
                alive_at: now,
                mentioned_at: now,
            };
            // A node that has moved must not count twice.
            let is_elsewhere = |other: &String, node: &Node| {
                other != address && node.raft_id == report.raft_id && node.raft_id != 0
            };
            if *is_alive {
                self.0.retain(|other, node| !is_elsewhere(other, node) || now - node.alive_at < ALIVE_WITHIN);
            } else if self.0.iter().any(|(other, node)| is_elsewhere(other, node)) {
                continue;
            }
            let has_room = self.0.len() < NODES_MAX;
            match self.0.get_mut(address) {
                Some(node) if node.incarnation == *incarnation && *is_alive => {
                    *node = Node { extension: extension.clone().or(node.extension.take()), ..reported() };
                }
                Some(node) if node.incarnation == *incarnation => {
                    node.extension = node.extension.take().or(extension.clone());
                    node.mentioned_at = now;
                }
                Some(node) if *is_alive => *node = reported(),
                // This voter has lost touch with the node, and remembers an earlier run.
                Some(node) => node.mentioned_at = now,
                None if has_room => _ = self.0.insert(address.clone(), reported()),
                None => {}
            }
        }
    }

    /// What the run that made `report` has added to it, according to any voter.
    pub fn extension_of(&self, report: &Report) -> Option<Extension> {
        self.0.get(&report.address).filter(|node| node.incarnation == report.incarnation)?.extension.clone()
    }

    /// The highest format level that each member of `group` knows, by address. A voter that nobody remembers may be a
    /// member, so it is listed at the first level.
    pub fn levels_in(&self, group: &str, voters: &[String], now: Instant) -> BTreeMap<String, u32> {
        let mut levels = BTreeMap::new();
        for voter in voters.iter().filter(|voter| !self.0.contains_key(*voter)) {
            levels.insert(voter.clone(), FIRST_LEVEL);
        }
        for (address, node) in self.0.iter().filter(|(_, node)| node.group.as_deref() == Some(group)) {
            if voters.contains(address) || now - node.alive_at < MEMBERSHIP_AFTER_STOP {
                levels.insert(
                    address.clone(),
                    node.extension.as_ref().map_or(FIRST_LEVEL, |it| it.known_level),
                );
            }
        }
        levels
    }

    /// The digest of each live node's keys and values, by address. Nodes of the first release have none.
    pub fn values_digests(&self, now: Instant) -> Vec<(String, u64)> {
        let alive = self.0.iter().filter(|(_, node)| now - node.alive_at < ALIVE_WITHIN);
        alive
            .filter_map(|(address, node)| Some((address.clone(), node.extension.as_ref()?.values_digest)))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A node of group `g`. One without a level runs the first release, or is seen through a voter that does.
    fn node(address: &str, incarnation: u64, level: Option<u32>) -> Report {
        let extension = level.map(|known_level| Extension { known_level, ..Extension::default() });
        Report {
            address: address.into(),
            incarnation,
            group: Some("g".into()),
            extension,
            ..Report::default()
        }
    }

    fn levels(pairs: &[(&str, u32)]) -> BTreeMap<String, u32> {
        pairs.iter().map(|&(address, level)| (address.to_owned(), level)).collect()
    }

    #[test]
    fn a_voter_that_is_down_stays_a_member_and_another_node_does_for_ten_minutes() {
        let (mut node_table, start, voters) = (NodeTable::default(), Instant::now(), ["voter".to_owned()]);
        let down = [(node("voter", 1, None), false), (node("other", 1, None), false)];
        node_table.learn(&down, &voters, start);
        let soon = start + MEMBERSHIP_AFTER_STOP / 2;
        assert_eq!(node_table.levels_in("g", &voters, soon), levels(&[("other", 1), ("voter", 1)]));
        let later = start + MEMBERSHIP_AFTER_STOP;
        node_table.learn(&down, &voters, later);
        assert_eq!(node_table.levels_in("g", &voters, later), levels(&[("voter", 1)]));
        assert_eq!(node_table.levels_in("g", &[], later), levels(&[]), "it has been replaced");
    }

    #[test]
    fn a_witness_and_another_groups_node_do_not_count_and_an_unknown_voter_does() {
        let (mut node_table, now) = (NodeTable::default(), Instant::now());
        let voters = ["witness", "foreign", "unknown"].map(String::from);
        let witness = Report { group: None, ..node("witness", 1, None) };
        let foreign = Report { group: Some("h".into()), ..node("foreign", 1, None) };
        node_table.learn(&[(witness, true), (foreign, true)], &voters, now);
        assert_eq!(node_table.levels_in("g", &voters, now), levels(&[("unknown", 1)]));
    }

    #[test]
    fn a_level_belongs_to_one_run_whichever_voter_passes_it_on() {
        let (mut node_table, now) = (NodeTable::default(), Instant::now());
        let mut level_after = |report, is_alive| {
            node_table.learn(&[(report, is_alive)], &[], now);
            node_table.levels_in("g", &[], now)["a"]
        };
        assert_eq!(level_after(node("a", 2, Some(2)), true), 2);
        assert_eq!(level_after(node("a", 2, None), true), 2, "an old voter passes on no levels");
        assert_eq!(level_after(node("a", 1, None), false), 2, "a voter remembers the run before");
        assert_eq!(level_after(node("a", 3, None), true), 1, "it has been downgraded");
    }
}
