//! The page of the cluster: its controller, its broker groups and their nodes.

use bytesize::ByteSize;
use maud::{Markup, html};

use super::findings;
use super::layout::{Page, Tab};
use super::visit::Visit;
use super::widgets::{self, Action, actions, table};
use crate::model::cluster_status::{GroupStatus, Role};
use crate::model::{ClusterStatus, Result};

pub fn page(visit: &Visit) -> Result<Page> {
    let body = html! {
        h1 { "Cluster" }
        @match &visit.snapshot.cluster {
            Some(cluster) => (of_cluster(visit, cluster)),
            None => p {
                "This broker is standalone. It has the only copy of its log, and nothing takes over if it stops. "
                "To make a cluster of it, restart it with " code { "--peers" } " beside two empty nodes."
            },
        }
    };
    Ok(Page::new(Tab::Cluster, "Cluster", body))
}

fn of_cluster(visit: &Visit, ClusterStatus { controller, groups, problems }: &ClusterStatus) -> Markup {
    let local = &visit.snapshot.local;
    let commands = [
        Action { purpose: "Show this in a terminal", command: "cluster status", subject: "", flags: &[] },
        Action {
            purpose: "Move the primary to another node",
            command: "cluster handover",
            subject: &local.name,
            flags: &[],
        },
        Action {
            purpose: "Replace a voter",
            command: "cluster replace-voter",
            subject: "",
            flags: &["OLD_PEER", "NEW_PEER"],
        },
    ];
    html! {
        (widgets::notes("problems", &problems.iter().map(findings::of_problem).collect::<Vec<_>>()))
        @match &controller.leader {
            Some(leader) => p { "The controller is led by " (leader) ". Its voters are " (controller.voters.join(", ")) "." },
            None => p.bad { "The controller has no quorum." },
        }
        @for group in groups { (of_group(group, &local.address)) }
        (actions(visit, &commands))
    }
}

fn of_group(group: &GroupStatus, own_address: &str) -> Markup {
    let flag = |is: bool| html! { @if is { "yes" } @else { span.bad { "no" } } };
    let rows = html! {
        @for member in &group.members {
            tr {
                td { (member.address) @if member.address == own_address { span.muted { " (this node)" } } }
                td { @if member.role == Role::Primary { strong { "primary" } } @else { "replica" } }
                td { (flag(member.alive)) }
                td { (flag(member.in_sync)) }
                td.number { (ByteSize(member.lag_bytes)) }
                td { (member.peer) }
            }
        }
    };
    html! {
        h2 { "Broker group " (group.broker) }
        p {
            @if group.writable { span.good { "It takes sends." } } @else { span.bad { "It takes no sends." } }
            " Its epoch is " (group.epoch) ", which rises with each change of primary."
            @if let Some(level) = group.format_level { " Its log has format level " (level) "." }
        }
        (table(&format!("nodes-{}", group.broker), &["Clients' address", "Role", "Alive", "In sync", ">Behind by", "Peer address"], rows))
    }
}
