//! What tools are told of groups and their clients, and the health check that logs the groups' faults.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::filters::GroupMembers;
use super::resizer::groups_of;
use super::writer::Context;
use crate::engine::api::{ClientInfo, ConsumerGroupInfo, GroupQuery, Response};
use crate::engine::mailbox::{FIRST_SHARD, GroupProgressScan, ProgressRow, ReadKind};
use crate::engine::session::{Pool, ReplyTo, Session};
use crate::log::TopicId;
use crate::model::{
    ErrorKind, Fault, FaultKind, GroupReport, MemberReport, Name, QueueReport, RequestError, Result,
};
use crate::state::{Catalog, Member, Producers, QueueSnapshot, Software, faults};

/// A group needs a moment to share out its queues before it is a fault that nobody pulls one.
const SETTLING: Duration = Duration::from_secs(5);
const CHECK_INTERVAL: Duration = Duration::from_secs(5);
const GROUPS_CHECKED_PER_SECOND: usize = 32;

/// Goes round the groups that have members, and logs each fault once for as long as it lasts.
pub struct HealthCheck {
    /// The last group of the round so far. It is empty between rounds.
    after: Name,
    next_round: Instant,
    /// The faults that have been logged, and have not ended since.
    logged: BTreeMap<Name, BTreeSet<FaultKind>>,
}

impl HealthCheck {
    pub fn new(now: Instant) -> HealthCheck {
        HealthCheck { after: Name::default(), next_round: now, logged: BTreeMap::new() }
    }

    /// A group's faults as of the last round.
    pub fn faults(&self, group: &str) -> Vec<FaultKind> {
        self.logged.get(group).into_iter().flatten().copied().collect()
    }

    /// Starts the scans of the next few groups. Each comes back to [`HealthCheck::log_faults`].
    pub fn handle_second(&mut self, members: &GroupMembers, cx: &mut Context) {
        let session = &cx.shared.own_session;
        if (self.after.is_empty() && cx.now < self.next_round) || !session.has_room(Pool::Reads, false) {
            return;
        }
        let groups: Vec<_> =
            members.groups_after(&self.after).take(GROUPS_CHECKED_PER_SECOND).cloned().collect();
        self.after = groups.get(GROUPS_CHECKED_PER_SECOND - 1).cloned().unwrap_or_default();
        self.next_round = cx.now + CHECK_INTERVAL;
        self.logged.retain(|group, _| members.has_any(group));
        for group in groups {
            let reply_to = ReplyTo { permit: session.permit(Pool::Reads, 1024), request: None };
            let topics = cx.catalog().subscribed_topics(&group);
            let scan = GroupProgressScan::new(group, GroupQuery::HealthCheck, topics);
            cx.mailbox.start_read(FIRST_SHARD, reply_to, ReadKind::GroupProgress(scan));
        }
    }

    pub fn log_faults(
        &mut self,
        scan: &GroupProgressScan,
        members: &GroupMembers,
        catalog: &Catalog,
        now: Instant,
    ) {
        let (faults, group) = (find_faults(scan, members, catalog, now), &*scan.group);
        let before = self.logged.remove(group).unwrap_or_default();
        for Fault { detail, .. } in faults.iter().filter(|fault| !before.contains(&fault.kind)) {
            tracing::warn!(group, "{detail}");
        }
        if !faults.is_empty() {
            self.logged.insert(scan.group.clone(), faults.iter().map(|fault| fault.kind).collect());
        }
    }
}

pub fn consumers(group: &str, members: &GroupMembers, catalog: &Catalog) -> Result<Response> {
    let Some(newest) = members.of(group).max_by_key(|member| member.joined) else {
        return Err(ErrorKind::GroupOffline.because(format!("group {group} has no members")));
    };
    let settings = catalog.group(group).map(|group| &group.settings);
    Ok(Response::Consumers(Box::new(ConsumerGroupInfo {
        members: members
            .distinct(group)
            .map(|it| client_info(&it.session, &it.client_id, it.software))
            .collect(),
        subscriptions: members.subscriptions(group).into_values().cloned().collect(),
        is_active: newest.is_active,
        is_broadcast: settings.is_some_and(|it| it.is_broadcast),
        start: settings.map(|it| it.start).unwrap_or_default(),
    })))
}

pub fn producers(group: &str, producers: &Producers<Arc<Session>>) -> Result<Response> {
    let all: Vec<_> =
        producers.of(group).map(|it| client_info(&it.session, &it.client_id, it.software)).collect();
    if all.is_empty() {
        return Err(ErrorKind::Failed.because(format!("producer group {group} has no members")));
    }
    Ok(Response::Producers(all))
}

pub fn all_producers(producers: &Producers<Arc<Session>>, cx: &Context) -> Response {
    let rows = producers.all().flat_map(|it| {
        let seen_ms = cx.wall_ms - (cx.now - it.last_seen).as_millis() as i64;
        it.groups
            .iter()
            .map(move |group| (group.clone(), client_info(&it.session, &it.client_id, it.software), seen_ms))
    });
    Response::AllProducers(rows.collect())
}

pub fn topic_groups(id: TopicId, queues: &[QueueSnapshot], catalog: &Catalog) -> Response {
    let topic = catalog.topic_by_id(id).map_or("", |topic| &topic.name);
    Response::Groups(groups_of(topic, queues, catalog).into_iter().cloned().collect())
}

pub fn group_status(
    scan: &GroupProgressScan,
    members: &GroupMembers,
    catalog: &Catalog,
    now: Instant,
) -> Result<Response> {
    let (group, settings) = (&scan.group, catalog.group(&scan.group).map(|group| &group.settings));
    if scan.rows.is_empty() && settings.is_none() {
        return Err(RequestError::no_group(group));
    }
    let member = |member: &Member<Arc<Session>>| MemberReport {
        client_id: member.client_id.to_string(),
        address: member.session.address.to_string(),
        language: member.software.language.into(),
        subscriptions: member
            .subscriptions
            .iter()
            .map(|it| (it.topic.to_string(), it.expression.to_string()))
            .collect(),
    };
    let queue = |row: &ProgressRow| {
        let owner = row.last_pull.and_then(|(connection, _)| members.get(group, connection));
        Some(QueueReport {
            topic: catalog.topic_by_id(row.key.topic)?.name.to_string(),
            queue: row.key.queue,
            offset: row.offset,
            max_offset: row.max_offset,
            lag: row.lag(),
            leases: row.leases,
            owner: owner.map(|member| member.client_id.to_string()),
        })
    };
    Ok(Response::GroupStatus(Box::new(GroupReport {
        broadcast: settings.is_some_and(|it| it.is_broadcast),
        orderly: settings.is_some_and(|it| it.takes_locks),
        members: members.distinct(group).map(member).collect(),
        queues: scan.rows.iter().filter_map(queue).collect(),
        faults: find_faults(scan, members, catalog, now),
    })))
}

fn find_faults(
    scan: &GroupProgressScan,
    members: &GroupMembers,
    catalog: &Catalog,
    now: Instant,
) -> Vec<Fault> {
    let group = &scan.group;
    let mut found = faults::among(members.distinct(group));
    let is_settled = members.of(group).any(|member| now - member.joined >= SETTLING);
    if is_settled && catalog.group(group).is_some_and(|group| !group.settings.is_broadcast) {
        let rows = scan.rows.iter().filter(|row| row.is_unpulled && row.lag() > 0);
        let queues: Vec<_> = rows
            .filter_map(|row| Some((subscribed_topic(group, row, catalog)?, row.key.queue, row.lag())))
            .collect();
        found.extend(faults::unpulled(&queues));
    }
    found
}

/// The name of the row's topic, if the group subscribes to it.
pub fn subscribed_topic<'a>(group: &str, row: &ProgressRow, catalog: &'a Catalog) -> Option<&'a str> {
    let name = &catalog.topic_by_id(row.key.topic)?.name;
    catalog.subscription(group, name)?;
    Some(name)
}

fn client_info(session: &Session, client_id: &Name, software: Software) -> ClientInfo {
    ClientInfo { client_id: client_id.clone(), address: session.address, software }
}
