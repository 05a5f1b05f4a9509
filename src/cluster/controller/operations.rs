//! What an operator asks of a cluster: its status, a handover, and another voter.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::time::timeout;

use super::network::PeerClient;
use super::peer::Request;
use super::{Controller, View, problems};
use crate::cluster::report::Report;
use crate::flush::levels::FIRST_LEVEL;
use crate::model::cluster_status::{GroupStatus, Role};
use crate::model::{ClusterStatus, ControllerStatus, ErrorKind, MemberStatus, Result, excerpt};
use crate::net;

const OPERATION_MAX: Duration = Duration::from_secs(20);
const LOOKUP_MAX: Duration = Duration::from_secs(2);

impl Controller {
    pub fn status(&self) -> ClusterStatus {
        let view = self.view.borrow();
        let names: BTreeSet<_> =
            view.groups.0.keys().chain(view.nodes.iter().filter_map(|(it, _)| it.group.as_ref())).collect();
        let controller = ControllerStatus { leader: view.leader.clone(), voters: view.voters.clone() };
        let groups: Vec<_> = names.into_iter().map(|name| group_status(&view, name)).collect();
        let mut status = ClusterStatus { controller, problems: problems::find(&view, &groups), groups };
        if !view.is_alive(&self.peering.address) {
            // No voter passes this node's problems on, and they may be the reason.
            status
                .problems
                .extend(self.peer_problems().into_iter().map(|it| it.of_peer(&self.peering.address)));
        }
        show_names(&mut status, &self.names());
        status
    }

    /// The names of the nodes that run under their IP addresses and have one, by address.
    fn names(&self) -> BTreeMap<String, String> {
        let contacts = self.network.contacts();
        let answerers = contacts.iter().filter_map(|(_, contact)| contact.answerer.clone());
        answerers.filter_map(|it| Some((it.address, it.name?))).collect()
    }

    /// The address under which the node runs that an operator calls `typed`.
    async fn address_of(&self, typed: &str) -> String {
        let is_known = |address: &str| {
            let view = self.view.borrow();
            view.node(address).is_some() || view.voters.iter().any(|voter| voter == address)
        };
        if is_known(typed) {
            return typed.to_owned();
        }
        if let Some((address, _)) = self.names().into_iter().find(|(_, name)| name == typed) {
            return address;
        }
        let found =
            timeout(LOOKUP_MAX, net::resolve(typed)).await.ok().and_then(Result::ok).unwrap_or_default();
        found
            .iter()
            .map(ToString::to_string)
            .find(|address| is_known(address))
            .unwrap_or_else(|| typed.to_owned())
    }

    /// Whether this node is a primary that can reach neither its replicas nor a leader, and so may have a successor.
    pub fn is_cut_off(&self) -> bool {
        let report = self.report.borrow();
        // While a change of the set is undecided, commits still wait for the replica that it would drop.
        let is_stuck = !report.is_writable || report.proposal.is_some();
        report.serving > 0 && is_stuck && self.view.borrow().leader.is_none()
    }

    /// The nodes of one broker group.
    pub fn members(&self, group: &str) -> Vec<MemberStatus> {
        group_status(&self.view.borrow(), group).members
    }

    /// Returns once another member serves the group. `wanted` is the peer address of the one that should.
    pub async fn hand_over(&self, group: &str, wanted: Option<&str>) -> Result<()> {
        let wanted = match wanted {
            Some(typed) => Some(self.address_of(typed).await),
            None => None,
        };
        let current = self.view.borrow().groups.0.get(group).cloned();
        let current = current.ok_or_else(|| {
            ErrorKind::Invalid.because(format!("the cluster has no broker {}", excerpt(group)))
        })?;
        let done = async {
            let mut primary = PeerClient::new(&self.peering, &current.primary.address);
            let request = match &wanted {
                None => Request::Resign(current.epoch),
                Some(address) if *address == current.primary.address => {
                    return Err(std::io::Error::other("that member leads already"));
                }
                Some(address) if current.in_sync.iter().any(|member| member.address == *address) => {
                    Request::ResignFor(current.epoch, address.clone())
                }
                Some(_) => return Err(std::io::Error::other("that node is not in sync")),
            };
            primary.call::<()>(&request).await?;
            let is_successor =
                |node: &Report| node.group.as_deref() == Some(group) && node.serving > current.epoch;
            let successor = |view: &View| {
                view.nodes.iter().find(|(node, _)| is_successor(node)).map(|(node, _)| node.address.clone())
            };
            let mut views = self.view.subscribe();
            let view =
                views.wait_for(|view| successor(view).is_some()).await.map_err(std::io::Error::other)?;
            if successor(&view).as_ref() == Some(&current.primary.address) {
                return Err(std::io::Error::other(
                    "no replica could take over, so the same node leads again",
                ));
            } else if wanted.is_some() && successor(&view) != wanted {
                return Err(std::io::Error::other("that member could not take over, so another has"));
            }
            Ok(())
        };
        finish("the handover", done).await
    }

    /// Asks the leader to make the node at `new` a voter in place of the one at `old`.
    pub async fn replace_voter(&self, old: &str, new: &str) -> Result<()> {
        let leader = self.view.borrow().leader.clone();
        let leader = leader.ok_or_else(|| ErrorKind::Failed.because("the controller has no quorum"))?;
        let request =
            Request::ReplaceVoter { old: self.address_of(old).await, new: self.address_of(new).await };
        finish("the replacement", PeerClient::new(&self.peering, &leader).call::<()>(&request)).await
    }

    pub(super) fn accept_resignation(&self, epoch: u64, successor: Option<String>) -> Result<(), String> {
        self.view.borrow().check_successor(&self.report.borrow(), epoch)?;
        self.successor.send_replace(successor.map(|address| (epoch, address)));
        self.resignation.send_replace(epoch);
        Ok(())
    }
}

async fn finish(what: &str, done: impl Future<Output = std::io::Result<()>>) -> Result<()> {
    match timeout(OPERATION_MAX, done).await {
        Ok(Ok(())) => Ok(()),
        Ok(Err(error)) => Err(ErrorKind::Failed.because(format!("{what} is not possible: {error}"))),
        Err(_) => Err(ErrorKind::Failed.because(format!("{what} has not finished in time"))),
    }
}

/// Puts each node's name in place of its IP address.
fn show_names(
    ClusterStatus { controller, groups, problems }: &mut ClusterStatus,
    names: &BTreeMap<String, String>,
) {
    let members = groups.iter_mut().flat_map(|group| &mut group.members).map(|member| &mut member.peer);
    let subjects = problems.iter_mut().filter_map(|problem| problem.peer.as_mut());
    for address in controller.voters.iter_mut().chain(&mut controller.leader).chain(members).chain(subjects) {
        if let Some(name) = names.get(address) {
            address.clone_from(name);
        }
    }
    controller.voters.sort_unstable();
    groups.iter_mut().for_each(|group| group.members.sort_by(|a, b| a.peer.cmp(&b.peer)));
}

fn group_status(view: &View, name: &str) -> GroupStatus {
    let current = view.groups.0.get(name);
    let primary = current.and_then(|current| view.node(&current.primary.address));
    let end = primary.and_then(|primary| primary.log).map(|log| log.end).unwrap_or_default();
    let nodes = view.nodes.iter().filter(|(report, _)| report.group.as_deref() == Some(name));
    let is_primary = |node: &Report| current.is_some_and(|it| it.primary.incarnation == node.incarnation);
    let in_sync = current.map_or(&[][..], |it| &it.in_sync);
    let members = nodes.map(|(report, is_alive)| MemberStatus {
        peer: report.address.clone(),
        address: report.client_address.clone(),
        role: if is_primary(report) { Role::Primary } else { Role::Replica },
        in_sync: in_sync.iter().any(|member| member.incarnation == report.incarnation),
        alive: *is_alive,
        lag_bytes: (end - report.log.map(|log| log.end).unwrap_or_default()) as u64,
        max_format_level: report.extension.as_ref().map_or(FIRST_LEVEL, |it| it.known_level),
    });
    let members: Vec<_> = members.collect();
    let epoch = current.map_or(0, |current| current.epoch);
    let is_led = members.iter().any(|member| member.role == Role::Primary && member.alive);
    let serving = primary.filter(|primary| primary.serving == epoch);
    let writable = is_led && serving.is_some_and(|primary| primary.is_writable);
    let format_level =
        serving.map(|primary| primary.extension.as_ref().map_or(FIRST_LEVEL, |it| it.log_level));
    GroupStatus { broker: name.to_owned(), epoch, writable, format_level, members }
}
