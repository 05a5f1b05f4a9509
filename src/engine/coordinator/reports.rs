//! Who is connected (203, 204), how far a group is (208 and our own 9007), and the patrol that logs groups' faults.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::{Context, Coordinator, Request};
use crate::engine::dispatcher::{Declined, Incoming};
use crate::engine::reads::ReadKind;
use crate::engine::session::{Pool, ReplyTo, Session};
use crate::engine::tour::{GroupProgressScan, Purpose, Row};
use crate::log::QueueKey;
use crate::metrics::meters::Span;
use crate::model::group_status::{Fault, FaultKind, GroupReport, MemberReport, QueueReport};
use crate::model::queue::{MessageQueue, QueueProgress};
use crate::model::{ErrorKind, Name, QueueOffset, RequestError, java, names};
use crate::state::change::Start;
use crate::state::faults;
use crate::state::members::{Member, Software};
use crate::wire::admin::encode_offset_table;
use crate::wire::code::request;
use crate::wire::heartbeat::Subscription;
use crate::wire::pull::consumer_group;

/// A group needs a moment to deal out its queues before it is a fault that nobody pulls one.
const SETTLING: Duration = Duration::from_secs(5);
const PATROL_INTERVAL: Duration = Duration::from_secs(5);
const PATROL_GROUPS_PER_SECOND: usize = 32;

/// Goes round the groups that have members.
pub struct Patrol {
    /// The last group of the round so far; empty between rounds.
    after: Name,
    next_round: Instant,
    /// What has been logged, and has not ended since.
    logged: BTreeMap<Name, BTreeSet<FaultKind>>,
}

impl Patrol {
    pub fn new(now: Instant) -> Patrol {
        Patrol { after: Name::default(), next_round: now, logged: BTreeMap::new() }
    }

    /// As of the last round.
    pub fn faults(&self, group: &str) -> Vec<FaultKind> {
        self.logged.get(group).into_iter().flatten().copied().collect()
    }
}

pub fn accept(incoming: &mut Incoming<'_>) -> Result<(), Declined> {
    let (reply_to, fields) = (incoming.reply_to(Pool::Control, 256)?, &incoming.header.fields);
    incoming.mailbox.tell_coordinator(match incoming.header.code {
        request::CONSUMER_CONNECTIONS => Request::Consumers(reply_to, consumer_group(fields)?.into()),
        _ => Request::Producers(
            reply_to,
            names::check_producer_group(fields.field("producerGroup").text()?)?.into(),
        ),
    });
    Ok(())
}

impl Coordinator {
    pub(super) fn list_consumers(&self, reply_to: ReplyTo, group: &str, cx: &mut Context<'_>) {
        let Some(newest) = self.members.of(group).max_by_key(|member| member.joined) else {
            let remark = format!("group {group} has no members");
            return cx.mailbox.refuse(reply_to, &ErrorKind::GroupOffline.because(remark));
        };
        let settings = self.tentative.group(group).map(|group| &group.settings);
        let subscriptions =
            self.members.subscriptions(group).into_iter().map(|(topic, it)| (topic, subscription(it)));
        let body = json!({
            "connectionSet": self.members.of(group).map(|it| connection(&it.session, &it.client_id, it.software)).collect::<Vec<_>>(),
            "subscriptionTable": subscriptions.collect::<BTreeMap<_, _>>(),
            "consumeType": if newest.is_active { "CONSUME_ACTIVELY" } else { "CONSUME_PASSIVELY" },
            "messageModel": if settings.is_some_and(|it| it.is_broadcast) { "BROADCASTING" } else { "CLUSTERING" },
            "consumeFromWhere": match settings.map(|it| it.start).unwrap_or_default() {
                Start::Last => "CONSUME_FROM_LAST_OFFSET",
                Start::First => "CONSUME_FROM_FIRST_OFFSET",
                Start::Timestamp => "CONSUME_FROM_TIMESTAMP",
            },
        });
        cx.mailbox.succeed(reply_to, |answer| answer.json(&body));
    }

    pub(super) fn list_producers(&self, reply_to: ReplyTo, group: &str, cx: &mut Context<'_>) {
        let all: Vec<_> =
            self.producers.of(group).map(|it| connection(&it.session, &it.client_id, it.software)).collect();
        if all.is_empty() {
            return cx.mailbox.refuse(
                reply_to,
                &ErrorKind::Failed.because(format!("producer group {group} has no members")),
            );
        }
        cx.mailbox.succeed(reply_to, |answer| answer.json(&json!({ "connectionSet": all })));
    }

    pub(super) fn handle_tour(&mut self, reply_to: ReplyTo, tour: GroupProgressScan, cx: &mut Context<'_>) {
        match tour.purpose {
            Purpose::Reset { .. } => self.reset_offsets(reply_to, tour, cx),
            Purpose::Progress => self.report_progress(reply_to, tour, cx),
            Purpose::Status if tour.rows.is_empty() && self.tentative.group(&tour.group).is_none() => {
                cx.mailbox.refuse(reply_to, &RequestError::no_group(&tour.group));
            }
            Purpose::Status => {
                cx.mailbox.succeed(reply_to, |answer| answer.json(&self.report(&tour, cx.now)))
            }
            Purpose::Patrol => self.log_faults(&tour, cx.now),
        }
    }

    /// Call once a second.
    pub(super) fn patrol(&mut self, cx: &mut Context<'_>) {
        let (patrol, session) = (&mut self.patrol, &self.shared.own_session);
        if (patrol.after.is_empty() && cx.now < patrol.next_round) || !session.has_room(Pool::Reads, false) {
            return;
        }
        let groups: Vec<_> =
            self.members.groups_after(&patrol.after).take(PATROL_GROUPS_PER_SECOND).cloned().collect();
        patrol.after = groups.get(PATROL_GROUPS_PER_SECOND - 1).cloned().unwrap_or_default();
        patrol.next_round = cx.now + PATROL_INTERVAL;
        patrol.logged.retain(|group, _| self.members.of(group).next().is_some());
        for group in groups {
            let reply_to = ReplyTo { permit: session.permit(Pool::Reads, 1024), opaque: None };
            cx.mailbox.read_on(
                0,
                reply_to,
                ReadKind::GroupProgressScan(GroupProgressScan::subscribed(
                    group,
                    Purpose::Patrol,
                    &self.tentative,
                )),
            );
        }
    }

    /// `None` once the topic is deleted.
    pub(super) fn queue_name(&self, key: QueueKey) -> Option<MessageQueue> {
        let (broker_name, topic) =
            (self.shared.routes.local().name.clone(), self.tentative.topic_by_id(key.topic)?);
        Some(MessageQueue { broker_name, queue_id: key.queue, topic: topic.name.to_string() })
    }

    fn report_progress(
        &self,
        reply_to: ReplyTo,
        GroupProgressScan { group, mut rows, finds_topics, .. }: GroupProgressScan,
        cx: &mut Context<'_>,
    ) {
        // A topic that the members have stopped reading would show as a lag that only grows.
        if finds_topics && self.members.of(&group).any(|member| !member.subscriptions.is_empty()) {
            rows.retain(|row| self.subscribed_topic(&group, row).is_some());
        }
        let topics: BTreeSet<_> = rows.iter().map(|row| row.key.topic).collect();
        let readings = topics
            .into_iter()
            .filter_map(|topic| self.meters.read(&(topic, Some(group.clone())), Span::Minute, cx.now));
        let rate = ("consumeTps", readings.fold(0.0, |sum, reading| sum + reading.per_second));
        let rows = rows.iter().filter_map(|row| {
            let progress = QueueProgress {
                broker_offset: row.max_offset.0,
                consumer_offset: row.reached().0,
                last_timestamp: row.consumed_ms,
                pull_offset: row
                    .pull
                    .map_or(QueueOffset::ZERO, |pull| pull.next)
                    .clamp(row.reached(), row.max_offset)
                    .0,
            };
            Some((self.queue_name(row.key)?, progress))
        });
        cx.mailbox
            .succeed(reply_to, |answer| answer.body_with(|out| encode_offset_table(out, rows, Some(rate))));
    }

    fn report(&self, tour: &GroupProgressScan, now: Instant) -> GroupReport {
        let (group, settings) = (&tour.group, self.tentative.group(&tour.group).map(|group| &group.settings));
        let member = |member: &Member<Arc<Session>>| MemberReport {
            client_id: member.client_id.to_string(),
            address: member.session.address.to_string(),
            language: member.software.language.name().into(),
            subscriptions: member
                .subscriptions
                .iter()
                .map(|it| (it.topic.clone(), it.sub_string.clone()))
                .collect(),
        };
        let queue = |row: &Row| {
            let owner = row.pull.and_then(|pull| self.members.get(group, pull.member));
            Some(QueueReport {
                topic: self.queue_name(row.key)?.topic,
                queue: row.key.queue,
                offset: row.offset,
                max_offset: row.max_offset,
                lag: row.max_offset.count_from(row.reached()),
                owner: owner.map(|member| member.client_id.to_string()),
            })
        };
        GroupReport {
            broadcast: settings.is_some_and(|it| it.is_broadcast),
            orderly: settings.is_some_and(|it| it.takes_locks),
            members: self.members.of(group).map(member).collect(),
            queues: tour.rows.iter().filter_map(queue).collect(),
            faults: self.faults(tour, now),
        }
    }

    fn faults(&self, GroupProgressScan { group, rows, .. }: &GroupProgressScan, now: Instant) -> Vec<Fault> {
        let is_settled = self.members.of(group).any(|member| now - member.joined >= SETTLING)
            && self.tentative.group(group).is_some_and(|group| !group.settings.is_broadcast);
        let unpulled =
            rows.iter().filter(|row| is_settled && row.is_unpulled && row.reached() < row.max_offset);
        let unpulled = unpulled.filter_map(|row| {
            Some((
                self.subscribed_topic(group, row)?,
                row.key.queue,
                row.max_offset.count_from(row.reached()),
            ))
        });
        faults::among(self.members.of(group))
            .into_iter()
            .chain(faults::unpulled(&unpulled.collect::<Vec<_>>()))
            .collect()
    }

    fn log_faults(&mut self, tour: &GroupProgressScan, now: Instant) {
        let (faults, group) = (self.faults(tour, now), &*tour.group);
        let before = self.patrol.logged.remove(group).unwrap_or_default();
        for Fault { detail, .. } in faults.iter().filter(|fault| !before.contains(&fault.kind)) {
            tracing::warn!(group, "{detail}");
        }
        if !faults.is_empty() {
            self.patrol.logged.insert(tour.group.clone(), faults.iter().map(|fault| fault.kind).collect());
        }
    }

    fn subscribed_topic(&self, group: &str, row: &Row) -> Option<&str> {
        let name = &self.tentative.topic_by_id(row.key.topic)?.name;
        self.tentative.subscription(group, name).map(|_| &**name)
    }
}

fn connection(session: &Session, client_id: &str, Software { language, version }: Software) -> Value {
    json!({ "clientAddr": session.address.to_string(), "clientId": client_id, "language": language.name(), "version": version })
}

/// Tools tell from `tagsSet` whether a message was filtered out.
fn subscription(Subscription { topic, sub_string, expression_type, sub_version }: &Subscription) -> Value {
    let kind = if expression_type.is_empty() { "TAG" } else { expression_type };
    let tags = java::tags(sub_string).filter(|tag| kind == "TAG" && *tag != "*");
    json!({
        "topic": topic, "subString": sub_string, "expressionType": kind, "subVersion": sub_version,
        "tagsSet": tags.collect::<BTreeSet<_>>(),
    })
}
