//! What the controller decides: who leads each group, and who is in sync. No IO, and the time is passed in.
//!
//! Every node reports to every voter, so a new leader knows at once who is alive. Clocks only decide when an
//! election happens. Whether it is safe depends on the in-sync set alone.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::report::Report;
use crate::flush::{Assignment, LogStatus, Member, Proposal};
use crate::log::Position;

/// A primary that has not reported for this long has failed. The stalls of a healthy machine are shorter.
const SILENCE_MAX: Duration = Duration::from_secs(5);
/// A node whose connection has closed is dead, unless it is back within this time.
const RECONNECT_WITHIN: Duration = Duration::from_millis(400);
/// Only a node that has reported this recently is elected.
const FRESH: Duration = Duration::from_secs(1);
pub(super) const FORGET_AFTER: Duration = Duration::from_secs(3600);
/// A voter that has been replaced is not expected back, so it is forgotten after this much silence.
const FORGET_REPLACED_AFTER: Duration = Duration::from_secs(10);
/// How long the election after a resignation waits for a replica's next report. Reports come ten times a second.
const NEXT_REPORT_WITHIN: Duration = Duration::from_millis(500);
/// A report that another node passes on is believed if it is this much newer than the last that came directly.
const RELAYED_NEWER_BY_MS: u64 = 600;
/// A primary that has asked to go on without replicas is moved once they have not reached it for this long.
const CUT_CONFIRMED_AFTER: Duration = Duration::from_secs(2);
/// How long that request is held back. Once it is granted, only the primary could be elected.
const SHRINK_HELD_FOR: Duration = Duration::from_secs(3);
pub const NODES_MAX: usize = 256;

/// Keeps each node's last report, and works out from them how the assignments should change.
///
/// It elects only a node that is sure to have every committed record, and otherwise leaves the group down. Every voter
/// keeps one up to date, and the leader writes what [`ElectionPolicy::decide`] returns to the Raft log.
pub struct ElectionPolicy {
    nodes: BTreeMap<String, LastReport>,
    /// When each address was last seen among the voters.
    voted_at: BTreeMap<String, Instant>,
    /// Silence counts from here, because before it this process had not started or was paused.
    listening_since: Instant,
    last_tick: Instant,
}

/// A node's last report, when and on which connection it came, and when that connection closed.
struct LastReport {
    report: Report,
    at: Instant,
    /// `None` if another node has passed it on.
    connection: Option<u64>,
    closed_at: Option<Instant>,
    /// When the report's `resigned` was first heard.
    resigned_at: Instant,
    /// When its `proposal` was first heard.
    proposed_at: Instant,
}

/// The controller's whole state, by broker name.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Groups(pub BTreeMap<String, Assignment>);

/// The controller's one command: a compare-and-swap on the version.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Put {
    pub group: String,
    pub assignment: Assignment,
}

impl Groups {
    /// Returns whether the command took effect.
    pub fn apply(&mut self, Put { group, assignment }: Put) -> bool {
        let is_next = assignment.version == 1 + self.0.get(&group).map_or(0, |current| current.version);
        if is_next {
            self.0.insert(group, assignment);
        }
        is_next
    }

    /// Takes over whatever is newer in `other`.
    pub fn merge(&mut self, other: Groups) {
        for (group, assignment) in other.0 {
            if self.0.get(&group).is_none_or(|current| current.version < assignment.version) {
                self.0.insert(group, assignment);
            }
        }
    }
}

impl ElectionPolicy {
    pub fn new(now: Instant) -> ElectionPolicy {
        ElectionPolicy {
            nodes: BTreeMap::new(),
            voted_at: BTreeMap::new(),
            listening_since: now,
            last_tick: now,
        }
    }

    pub fn handle_report(&mut self, report: Report, connection: u64, now: Instant) {
        self.record(report, Some(connection), now);
    }

    /// Takes the report of a live node from another node's view, if that node's own reports do not get through to us.
    pub fn handle_relayed(&mut self, report: &Report, now: Instant) {
        let Some(relayed) = report.uptime_ms() else { return };
        let is_news = match self.nodes.get(&report.address) {
            None => true,
            Some(last) if last.report.incarnation != report.incarnation => !last.is_fresh(now),
            Some(last) => {
                // The last report of a node that has died must not undo the news that its connection has closed.
                let margin = if last.connection.is_some() { RELAYED_NEWER_BY_MS } else { 0 };
                relayed.saturating_sub(margin) > last.report.uptime_ms().unwrap_or(0)
            }
        };
        if is_news {
            self.record(report.clone(), None, now);
        }
    }

    /// Takes the last report of a node that another node does not count as alive. If we know of it only through others,
    /// and it has not been silent for long enough to explain that, then its connection there has closed.
    pub fn handle_relayed_loss(&mut self, report: &Report, now: Instant) {
        let Some(last) = self.nodes.get_mut(&report.address) else { return };
        let is_latest =
            report.incarnation == last.report.incarnation && report.uptime_ms() >= last.report.uptime_ms();
        if last.connection.is_none() && is_latest && now - last.at < FRESH / 2 {
            last.closed_at.get_or_insert(now);
        }
    }

    fn record(&mut self, report: Report, connection: Option<u64>, now: Instant) {
        // A node that has moved is not also a node that is down.
        self.nodes.retain(|address, last| {
            *address == report.address || !last.report.is_same_node(&report) || last.is_fresh(now)
        });
        if self.nodes.len() < NODES_MAX || self.nodes.contains_key(&report.address) {
            let last = self.nodes.get(&report.address);
            let resigned_at =
                last.filter(|it| it.report.resigned == report.resigned).map_or(now, |it| it.resigned_at);
            let proposed_at =
                last.filter(|it| it.report.proposal == report.proposal).map_or(now, |it| it.proposed_at);
            let last = LastReport { report, at: now, connection, closed_at: None, resigned_at, proposed_at };
            self.nodes.insert(last.report.address.clone(), last);
        }
    }

    pub fn handle_closed(&mut self, connection: u64, now: Instant) {
        for last in self.nodes.values_mut().filter(|last| last.connection == Some(connection)) {
            last.closed_at = Some(now);
        }
    }

    /// Call several times a second. After a pause of our own, nobody else is blamed for the silence.
    pub fn tick(&mut self, now: Instant) {
        if now - std::mem::replace(&mut self.last_tick, now) >= FRESH {
            self.listening_since = now;
        }
        self.nodes.retain(|_, last| now - last.at < FORGET_AFTER);
    }

    /// Forgets the nodes that have left the `voters` and have fallen silent. Call it after each tick.
    pub fn forget_replaced(&mut self, voters: &[String], now: Instant) {
        self.voted_at.extend(voters.iter().map(|voter| (voter.clone(), now)));
        self.voted_at.retain(|address, at| now - *at < FORGET_AFTER || self.nodes.contains_key(address));
        self.nodes.retain(|address, last| {
            let is_replaced = self.voted_at.contains_key(address) && !voters.contains(address);
            !is_replaced || now - last.at < FORGET_REPLACED_AFTER
        });
    }

    /// Every node's last report, and whether it is fresh.
    pub fn nodes(&self, now: Instant) -> impl Iterator<Item = (&Report, bool)> {
        self.nodes.values().map(move |last| (&last.report, last.is_fresh(now)))
    }

    pub fn alive(&self, address: &str, now: Instant) -> Option<&Report> {
        self.nodes.get(address).filter(|last| last.is_fresh(now)).map(|last| &last.report)
    }

    /// The changes that are due: a first primary for a new group, a successor for a failed one, or a proposed set.
    pub fn decide(&self, groups: &Groups, voters: &[String], now: Instant) -> Vec<Put> {
        let mut members = BTreeMap::<&String, Vec<&Report>>::new();
        for (report, is_alive) in self.nodes(now) {
            if is_alive && let Some(group) = &report.group {
                members.entry(group).or_default().push(report);
            }
        }
        let mut puts = Vec::new();
        for (group, reports) in members {
            let assignment = match groups.0.get(group) {
                // Any voter that is missing might hold the log that the group is meant to begin with.
                None if voters.iter().any(|voter| self.alive(voter, now).is_none()) => None,
                None => found(&reports),
                Some(current) if self.awaits_report(current, &reports, now) => None,
                Some(current) if self.has_failed(current, now) => elect(current, &reports),
                Some(current) => self.review(current, &reports, now),
            };
            puts.extend(assignment.map(|assignment| Put { group: group.clone(), assignment }));
        }
        puts
    }

    /// Moves a primary that too few replicas can reach to a member that enough can. Otherwise grants its proposal.
    ///
    /// Each move turns a group that is short of copies into one that is not, so a lasting cut causes only one.
    fn review(&self, current: &Assignment, reports: &[&Report], now: Instant) -> Option<Assignment> {
        let last = self.nodes.get(&current.primary.address).filter(|last| last.is_fresh(now))?;
        let primary = &last.report;
        let is_successor = |report: &&Report| {
            let is_in_sync = report.log.is_some_and(|log| current.in_sync.contains(&member(report, &log)));
            is_in_sync
                && report.address != primary.address
                && report.is_fit()
                && report.is_reached_by(reports, FRESH)
        };
        let Some(successor) = reports.iter().copied().find(is_successor) else {
            return change_set(current, reports);
        };
        let is_shrinking = primary.proposal.as_ref().is_some_and(|it| {
            let drops_successor = it.in_sync.iter().all(|member| member.address != successor.address);
            it.version == current.version && it.in_sync.len() < primary.copies_wanted() && drops_successor
        });
        if !primary.is_reached_by(reports, if is_shrinking { CUT_CONFIRMED_AFTER } else { SILENCE_MAX }) {
            let moved = elect(current, reports).filter(|next| next.primary != current.primary);
            if moved.is_some() {
                return moved;
            }
        }
        if is_shrinking && now - last.proposed_at < SHRINK_HELD_FOR {
            return None;
        }
        change_set(current, reports)
    }

    /// Whether the primary has just resigned, and a replica's last report is from before the floor rose. That replica
    /// would be passed over, so the primary could succeed itself, with no other member in sync.
    fn awaits_report(&self, current: &Assignment, reports: &[&Report], now: Instant) -> bool {
        let has_just_resigned = self.nodes.get(&current.primary.address).is_some_and(|last| {
            last.report.resigned == current.epoch && now - last.resigned_at < NEXT_REPORT_WITHIN
        });
        let is_outdated = |report: &&Report| {
            report
                .log
                .is_some_and(|log| log.end < current.floor && current.in_sync.contains(&member(report, &log)))
        };
        has_just_resigned && reports.iter().any(is_outdated)
    }

    fn has_failed(&self, current: &Assignment, now: Instant) -> bool {
        let Some(LastReport { report, at, closed_at, .. }) = self.nodes.get(&current.primary.address) else {
            return now - self.listening_since >= SILENCE_MAX;
        };
        let is_for = |since: Instant, time| now - since.max(self.listening_since) >= time;
        report.incarnation != current.primary.incarnation
            || report.resigned >= current.epoch
            || closed_at.is_some_and(|closed_at| is_for(closed_at, RECONNECT_WITHIN))
            || is_for(*at, SILENCE_MAX)
    }
}

impl LastReport {
    fn is_fresh(&self, now: Instant) -> bool {
        self.closed_at.is_none() && now - self.at < FRESH
    }
}

/// `None` means that the group stays down: nobody who is here is sure to have every committed record.
fn elect(current: &Assignment, reports: &[&Report]) -> Option<Assignment> {
    let trusts_anyone = is_disabled!(ElectInSync);
    let holders = reports.iter().filter_map(|report| Some((*report, report.log?)));
    let holders = holders
        .filter(|(_, log)| log.log_id == current.log_id && (log.end >= current.floor || trusts_anyone));
    let is_listed =
        |log: &LogStatus| trusts_anyone || current.in_sync.iter().any(|member| member.node == log.node);
    let (running, restarted): (Vec<_>, Vec<_>) = holders
        .filter(|(_, log)| is_listed(log))
        .partition(|(report, log)| current.in_sync.contains(&member(report, log)));

    // A node that has restarted may have lost its tail. It leads only if a second one's log has been compared,
    // or if every other member is back without one, or with a damaged log that is not known to hold more.
    let furthest = restarted.iter().map(|(_, log)| (log.epoch, log.end)).max();
    let has_no_more = |log: LogStatus| !log.is_damaged || Some((log.epoch, log.end)) <= furthest;
    let is_accounted_for = |member: &Member| {
        reports.iter().any(|report| {
            // A member may have moved, and its address may have passed to another member.
            let is_it = |log: &LogStatus| {
                log.node == member.node || (report.address == member.address && !is_listed(log))
            };
            report.log.is_some_and(|log| is_it(&log) && has_no_more(log))
        })
    };
    // A node that has just moved has a report under each address, and must not be compared with itself.
    let copies: BTreeSet<_> = running.iter().chain(&restarted).map(|(_, log)| log.node).collect();
    let is_compared = trusts_anyone || copies.len() >= 2 || current.in_sync.iter().all(is_accounted_for);
    let last_primary = reports.iter().find(|report| report.incarnation == current.primary.incarnation);
    let chosen = last_primary.and_then(|report| report.extension.as_ref()?.successor.as_ref());
    let preference = |report: &Report| {
        let is_another = report.address != current.primary.address;
        let is_chosen =
            chosen.is_some_and(|(epoch, address)| *epoch == current.epoch && *address == report.address);
        (
            !report.is_disk_stalled(),
            !report.is_leaving,
            report.is_reached_by(reports, FRESH),
            is_chosen,
            is_another,
        )
    };
    // A running member with a stalled disk is passed over only for restarted ones that can be compared without it.
    let restarted_copies: BTreeSet<_> = restarted.iter().map(|(_, log)| log.node).collect();
    let best = running.iter().filter(|(report, _)| !report.is_disk_stalled() || restarted_copies.len() < 2);
    let best = best.max_by_key(|(report, log)| (preference(report), log.epoch, log.end));
    let longest = restarted.iter().max_by_key(|(report, log)| (log.epoch, log.end, preference(report)));
    let (report, log) = best.or(longest.filter(|_| is_compared)).filter(|(it, _)| !it.is_disk_stalled())?;

    let primary = member(report, log);
    let staying =
        running.iter().filter(|(report, _)| report.is_fit()).map(|(report, log)| member(report, log));
    let mut in_sync: Vec<_> = staying.filter(|other| *other != primary).chain([primary.clone()]).collect();
    in_sync.sort_unstable();
    Some(Assignment {
        version: current.version + 1,
        epoch: current.epoch.max(log.epoch) + 1,
        primary,
        in_sync,
        ..*current
    })
}

/// A group's first primary is the node with the most to lose, such as a standalone broker that joins. Nobody
/// knows how much a damaged log holds, so no group is founded until that log has been repaired or emptied.
fn found(reports: &[&Report]) -> Option<Assignment> {
    let mut logs = Vec::new();
    for report in reports {
        logs.push((report, report.log.filter(|log| !log.is_damaged)?));
    }
    let (report, log) = logs
        .into_iter()
        .rev()
        .max_by_key(|(report, log)| (log.epoch, log.end, report.is_reached_by(reports, FRESH)))?;
    let primary = member(report, &log);
    let (in_sync, floor) = (vec![primary.clone()], Position(0));
    Some(Assignment { version: 1, epoch: log.epoch + 1, log_id: log.log_id, primary, in_sync, floor })
}

/// Grants the primary's proposal, if it was made for the current version.
fn change_set(current: &Assignment, reports: &[&Report]) -> Option<Assignment> {
    let primary = reports.iter().find(|report| report.incarnation == current.primary.incarnation)?;
    let Proposal { in_sync, floor, .. } =
        primary.proposal.clone().filter(|proposal| proposal.version == current.version)?;
    if !in_sync.contains(&current.primary) {
        return None;
    }
    Some(Assignment { version: current.version + 1, in_sync, floor, ..current.clone() })
}

fn member(report: &Report, log: &LogStatus) -> Member {
    Member { address: report.address.clone(), node: log.node, incarnation: report.incarnation }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::report::Extension;

    /// Node `n` is at address `n`, and was in its incarnation 1 when it joined the set.
    fn report(node: u64, incarnation: u64, end: u64) -> Report {
        let log = Some(LogStatus { node, log_id: 9, epoch: 4, end: Position(end), is_damaged: false });
        Report { address: node.to_string(), incarnation, group: Some("g".into()), log, ..Report::default() }
    }

    /// Who is elected when node 1, the primary, has been silent for `seconds`, and the set is `in_sync`.
    fn elected(in_sync: &[u64], reports: &[Report], seconds: u64) -> Option<(u64, usize)> {
        let listed = |&node: &u64| Member { address: node.to_string(), node, incarnation: 1 };
        let in_sync = in_sync.iter().map(listed).collect();
        let current =
            Assignment { version: 3, epoch: 4, log_id: 9, primary: listed(&1), in_sync, floor: Position(50) };
        let (start, groups) = (Instant::now(), Groups([("g".into(), current)].into()));
        let (mut policy, now) = (ElectionPolicy::new(start), start + Duration::from_secs(seconds));
        reports.iter().for_each(|report| policy.handle_report(report.clone(), 0, now));
        let Put { assignment, .. } = policy.decide(&groups, &[], now).pop()?;
        assert_eq!((assignment.version, assignment.epoch), (4, 5));
        Some((assignment.primary.node, assignment.in_sync.len()))
    }

    #[test]
    fn only_a_member_that_is_sure_to_have_everything_is_elected() {
        assert_eq!(elected(&[1, 2], &[report(2, 1, 60)], 2), None, "a stall is no failure");
        assert_eq!(elected(&[1, 2], &[report(2, 1, 60), report(3, 1, 90)], 5), Some((2, 1)));
        assert_eq!(elected(&[1, 2, 3], &[report(2, 1, 60), report(3, 1, 90)], 5), Some((3, 2)));
        assert_eq!(elected(&[1], &[report(2, 1, 60), report(3, 1, 90)], 5), None);
    }

    #[test]
    fn a_handover_waits_for_a_replica_whose_report_is_older_than_the_floor() {
        let listed = |node: u64| Member { address: node.to_string(), node, incarnation: 1 };
        let (primary, in_sync) = (listed(1), vec![listed(1), listed(2)]);
        let current = Assignment { version: 3, epoch: 4, log_id: 9, primary, in_sync, floor: Position(50) };
        let (start, groups) = (Instant::now(), Groups([("g".into(), current)].into()));
        let mut policy = ElectionPolicy::new(start);
        policy.handle_report(report(2, 1, 40), 0, start);
        policy.handle_report(Report { resigned: 4, ..report(1, 1, 60) }, 0, start);
        let elected = |policy: &ElectionPolicy, now| {
            Some(policy.decide(&groups, &[], now).pop()?.assignment.primary.node)
        };
        assert_eq!(elected(&policy, start), None);
        assert_eq!(elected(&policy, start + NEXT_REPORT_WITHIN), Some(1), "the wait is bounded");
        policy.handle_report(report(2, 1, 60), 0, start);
        assert_eq!(elected(&policy, start), Some(2));
    }

    #[test]
    fn a_restarted_member_leads_only_after_a_comparison_and_never_from_below_the_floor() {
        assert_eq!(
            elected(&[1, 2], &[report(1, 2, 55)], 9),
            None,
            "the first one back may have lost its tail"
        );
        assert_eq!(elected(&[1, 2], &[report(1, 2, 55), report(2, 2, 60)], 0), Some((2, 1)));
        assert_eq!(elected(&[1], &[report(1, 2, 50)], 0), Some((1, 1)));
        assert_eq!(elected(&[1], &[report(1, 2, 49), report(2, 1, 90)], 9), None);
        let wiped = Report { address: "1".into(), ..report(7, 2, 90) };
        assert_eq!(elected(&[1], std::slice::from_ref(&wiped), 9), None);
        assert_eq!(
            elected(&[1, 2, 3], &[wiped.clone(), report(2, 2, 55)], 9),
            None,
            "the third may have more"
        );
        assert_eq!(elected(&[1, 2], &[wiped, report(2, 2, 55)], 9), Some((2, 1)));
    }

    #[test]
    fn a_member_that_has_moved_is_itself_and_does_not_stand_in_for_the_one_whose_address_it_has() {
        let moved = |node, address: &str| Report { address: address.into(), ..report(node, 2, 55) };
        assert_eq!(elected(&[1], &[moved(1, "new")], 9), Some((1, 1)));
        assert_eq!(elected(&[1, 2], &[moved(2, "old"), moved(2, "new")], 9), None, "it is one copy");
        let wiped = Report { address: "2".into(), ..report(7, 2, 0) };
        assert_eq!(elected(&[1, 2], &[moved(2, "1"), wiped], 9), None, "the first may have more");
    }

    #[test]
    fn a_damaged_log_founds_no_group_and_is_not_outvoted_by_a_member_that_has_less() {
        let log = report(7, 2, 90).log.map(|log| LogStatus { is_damaged: true, ..log });
        let damaged = Report { address: "1".into(), log, ..report(7, 2, 90) };
        assert_eq!(found(&[&damaged, &report(2, 1, 0)]), None);
        assert_eq!(elected(&[1, 2], &[damaged.clone(), report(2, 2, 89)], 9), None);
        assert_eq!(elected(&[1, 2], &[damaged.clone(), report(2, 2, 90)], 9), Some((2, 1)));
        assert_eq!(elected(&[1, 2], &[damaged, report(2, 1, 60)], 9), Some((2, 1)), "it has never stopped");
    }

    /// Node 1 leads, all three are in sync, and nodes 2 and 3 have not reached node 1 for these many seconds.
    fn decided(unreached: [u64; 2], proposed: Option<&[u64]>, waited: u64) -> Option<(u64, usize)> {
        let listed = |&node: &u64| Member { address: node.to_string(), node, incarnation: 1 };
        let (in_sync, floor) = ([1, 2, 3].iter().map(listed).collect(), Position(50));
        let current = Assignment { version: 3, epoch: 4, log_id: 9, primary: listed(&1), in_sync, floor };
        let proposal =
            proposed.map(|set| Proposal { version: 3, in_sync: set.iter().map(listed).collect(), floor });
        let (start, groups) = (Instant::now(), Groups([("g".into(), current)].into()));
        let (mut policy, end) = (ElectionPolicy::new(start), start + Duration::from_secs(waited));
        for now in [start, end] {
            policy.handle_report(Report { proposal: proposal.clone(), ..report(1, 1, 60) }, 0, now);
            for (node, seconds) in [2, 3].into_iter().zip(unreached) {
                let extension =
                    Some(Extension { unreached: [("1".into(), seconds)].into(), ..Extension::default() });
                policy.handle_report(Report { extension, ..report(node, 1, 60) }, 0, now);
            }
        }
        let Put { assignment, .. } = policy.decide(&groups, &[], end).pop()?;
        Some((assignment.primary.node, assignment.in_sync.len()))
    }

    #[test]
    fn a_primary_that_no_replica_reaches_is_moved_before_it_can_drop_them_all() {
        assert_eq!(decided([4, 4], None, 0), None, "a stall is no cut");
        assert_eq!(decided([5, 5], None, 0), Some((3, 3)));
        assert_eq!(decided([0, 9], None, 0), None, "one replica is enough");
        assert_eq!(decided([0, 9], Some(&[1, 2]), 0), Some((1, 2)));
        assert_eq!(decided([1, 1], Some(&[1]), 1), None);
        assert_eq!(decided([2, 2], Some(&[1]), 2), Some((3, 3)));
        assert_eq!(decided([0, 0], Some(&[1]), 3), Some((1, 1)), "they reach it, so the fault is theirs");
    }

    #[test]
    fn a_node_with_a_stalled_disk_is_not_elected_and_is_not_passed_over_for_one_that_may_have_less() {
        let extension = Some(Extension { is_disk_stalled: true, ..Extension::default() });
        let stalled = Report { extension, ..report(2, 1, 90) };
        assert_eq!(elected(&[1, 2, 3], &[stalled.clone(), report(3, 1, 60)], 5), Some((3, 1)));
        assert_eq!(elected(&[1, 2, 3], &[stalled.clone(), report(3, 2, 60)], 5), None);
        assert_eq!(elected(&[1, 2, 3, 4], &[stalled, report(3, 2, 60), report(4, 2, 70)], 5), Some((4, 1)));
    }

    #[test]
    fn a_report_that_is_passed_on_keeps_a_node_alive_but_does_not_revive_a_dead_one() {
        let made_at = |uptime_ms| Report {
            extension: Some(Extension { uptime_ms, ..Extension::default() }),
            ..report(1, 1, 0)
        };
        let now = Instant::now();
        let mut policy = ElectionPolicy::new(now);
        policy.handle_report(made_at(1000), 7, now);
        policy.handle_closed(7, now);
        policy.handle_relayed(&made_at(1100), now);
        assert_eq!(policy.alive("1", now), None);
        policy.handle_relayed(&made_at(2000), now);
        assert_eq!(policy.alive("1", now), Some(&made_at(2000)));
        policy.handle_relayed(&made_at(2000), now + FRESH);
        assert_eq!(policy.alive("1", now + FRESH), None, "the same report again is no sign of life");
    }

    #[test]
    fn a_kill_that_only_another_node_has_seen_is_as_quick_and_a_stall_is_still_no_failure() {
        let made_at = |uptime_ms| Report {
            extension: Some(Extension { uptime_ms, ..Extension::default() }),
            ..report(1, 1, 0)
        };
        let current = found(&[&made_at(0)]).unwrap();
        let has_failed = |last_uptime_ms, told_after_ms| {
            let start = Instant::now();
            let (mut policy, told_at) =
                (ElectionPolicy::new(start), start + Duration::from_millis(told_after_ms));
            policy.handle_relayed(&made_at(2000), start);
            policy.handle_relayed_loss(&made_at(last_uptime_ms), told_at);
            policy.has_failed(&current, told_at + RECONNECT_WITHIN)
        };
        assert!(has_failed(2000, 100));
        assert!(!has_failed(2000, 900), "it has only fallen silent");
        assert!(!has_failed(1000, 100), "that node had lost it before we last heard of it");
    }

    #[test]
    fn a_change_applies_only_to_the_version_that_it_was_made_for() {
        let mut groups = Groups::default();
        let put =
            Put { group: "g".into(), assignment: found(&[&report(1, 1, 0), &report(2, 1, 70)]).unwrap() };
        assert_eq!(put.assignment.primary.node, 2);
        assert_eq!([groups.apply(put.clone()), groups.apply(put)], [true, false]);
    }
}
