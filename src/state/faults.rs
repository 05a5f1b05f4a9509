//! Finds the *faults* of a consumer group: mistakes in its setup that cost it messages, and that neither its clients
//! nor RocketMQ report. The coordinator logs them, and `kerolox group describe` shows them.

use std::collections::{BTreeMap, BTreeSet};

use super::members::Member;
use crate::model::{Fault, FaultKind, excerpt, java};

/// The first fault of each kind among a group's members.
pub fn among<'a, P: 'a>(members: impl Iterator<Item = &'a Member<P>>) -> Vec<Fault> {
    let members: Vec<_> = members.collect();
    let mut ids = BTreeSet::new();
    let twin = members.iter().find(|member| !ids.insert(&member.client_id)).map(|member| Fault {
        kind: FaultKind::SharedClientId,
        detail: format!(
            "two members have the client id {}, so tools cannot tell them apart: give each its own instance name",
            excerpt(&member.client_id)
        ),
    });
    let mut differences = members.iter().skip(1).filter_map(|other| difference(members[0], other));
    differences.next().into_iter().chain(twin).collect()
}

/// The fault for queues that have messages but that no member pulls. Each item is a topic, a queue id and its lag.
pub fn unpulled(queues: &[(&str, u32, u64)]) -> Option<Fault> {
    let (topic, queue, _) = queues.first()?;
    let others = if queues.len() > 1 { format!(" and {} more", queues.len() - 1) } else { String::new() };
    let backlog: u64 = queues.iter().map(|(.., lag)| lag).sum();
    let detail =
        format!("no member pulls queue {queue} of topic {topic}{others}, with a backlog of {backlog}");
    Some(Fault { kind: FaultKind::UnpulledBacklog, detail })
}

fn difference<P>(one: &Member<P>, other: &Member<P>) -> Option<Fault> {
    let (ours, theirs) = (filters(one), filters(other));
    let topic = ours.keys().chain(theirs.keys()).find(|&topic| ours.get(topic) != theirs.get(topic))?;
    let quote =
        |filter: Option<&Vec<&str>>| filter.map_or("nothing".into(), |words| excerpt(&words.join(" || ")));
    let detail = format!(
        "of topic {}, member {} wants {} and member {} wants {}, so messages take a detour or are left waiting",
        excerpt(topic),
        excerpt(&one.client_id),
        quote(ours.get(topic)),
        excerpt(&other.client_id),
        quote(theirs.get(topic)),
    );
    Some(Fault { kind: FaultKind::DifferentSubscriptions, detail })
}

/// The member's filter on each topic, in a form that can be compared: its sorted tags, or its SQL92 expression.
fn filters<P>(member: &Member<P>) -> BTreeMap<&str, Vec<&str>> {
    let filters = member.subscriptions.iter().map(|subscription| {
        let mut words: Vec<_> = match java::trim(&subscription.expression) {
            "" => vec!["*"],
            expression if *subscription.kind == *"SQL92" => vec![expression],
            tags => java::tags(tags).collect(),
        };
        words.sort_unstable();
        (&*subscription.topic, words)
    });
    filters.collect()
}
