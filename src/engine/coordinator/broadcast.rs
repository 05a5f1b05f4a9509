//! Follows the members of broadcast groups, which keep their own offsets.
//!
//! A member that has no offset for a queue begins at its end, and would miss what came while it was away or had not
//! found the queue yet. So the broker keeps a copy of each member's offsets, by asking it (221), and an origin for the
//! queues that it has never read. A member is forgotten once it has been away for the retention time.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::questions::Purpose;
use super::{Context, Coordinator, Finish};
use crate::engine::mailbox::ShardMessage;
use crate::engine::offsets::MemberOffsets;
use crate::engine::session::Session;
use crate::engine::sweep::Fanout;
use crate::log::{QueueKey, TopicId};
use crate::model::{Name, QueueOffset};
use crate::state::change::Origin;
use crate::state::members::{ConnectionId, Member};
use crate::state::reader;
use crate::wire::admin::decode_table;
use crate::wire::code::request;
use crate::wire::command::Command;

/// A member that loses its own offsets gets the messages of about this long again.
const ROUND_INTERVAL: Duration = Duration::from_secs(5);
/// A round takes longer if it has more questions than this allows.
const QUESTIONS_PER_SECOND: usize = 1000;
const EXPIRY_INTERVAL: Duration = Duration::from_secs(60);

/// The round in which every broadcast member is asked how far it is.
pub struct Rounds {
    /// The last member of the round so far; `None` between rounds.
    last: Option<(ConnectionId, Name)>,
    next_round: Instant,
    next_expiry: Instant,
}

impl Rounds {
    pub fn new(now: Instant) -> Rounds {
        Rounds { last: None, next_round: now + ROUND_INTERVAL, next_expiry: now + EXPIRY_INTERVAL }
    }
}

/// A question to one member about one topic.
pub struct Progress {
    pub topic: TopicId,
    pub group: Name,
    pub client: Name,
    pub connection: ConnectionId,
}

impl Coordinator {
    /// Call at each heartbeat of a broadcast member.
    pub(super) fn follow_member(&mut self, group: &Name, connection: ConnectionId, cx: &mut Context<'_>) {
        let Some(member) = self.members.get(group, connection) else { return };
        let Some(name) = member.broadcast_reader(group) else { return };
        let (is_active, subscriptions) = (member.is_active, member.subscriptions.clone());
        // A node of format level 1 would take the member's offsets for those of a group.
        if subscriptions.is_empty() || self.raise_format_level(2, cx).is_err() {
            return;
        }
        for subscription in subscriptions.iter() {
            let topic = Name::from(&*subscription.topic);
            match self.tentative.origin(&topic, &name) {
                Some(origin) => self.set_origin(&topic, &name, Some(Origin { left_ms: None, ..origin }), cx),
                None => self.ensure_origin(&topic, &name, is_active, cx),
            }
        }
    }

    /// Call once a second.
    pub(super) fn poll_broadcast_members(&mut self, cx: &mut Context<'_>) {
        if cx.now >= self.rounds.next_expiry {
            self.rounds.next_expiry = cx.now + EXPIRY_INTERVAL;
            self.expire_members(cx);
        }
        if self.rounds.last.is_none() {
            if cx.now < self.rounds.next_round {
                return;
            }
            self.rounds.next_round = cx.now + ROUND_INTERVAL;
        }
        let (mut due, last) = (Vec::new(), self.rounds.last.take());
        for (key, member) in
            self.members.all_after(last.as_ref()).filter(|(_, it)| it.is_broadcast && !it.is_active)
        {
            let topics = member.subscriptions.iter().filter_map(|it| self.tentative.topic(&it.topic));
            due.extend(topics.map(|(id, _)| (member.session.clone(), progress_of(member, &key.1, id))));
            if due.len() >= QUESTIONS_PER_SECOND {
                self.rounds.last = Some(key.clone());
                break;
            }
        }
        for (session, question) in due {
            self.ask_progress(&session, question, cx);
        }
    }

    pub(super) fn ask_progress(&mut self, session: &Arc<Session>, question: Progress, cx: &mut Context<'_>) {
        let Some(topic) = self.tentative.topic_by_id(question.topic) else { return };
        let group = question.group.clone();
        let write = |command: Command<'_>| command.text("topic", &topic.name).text("group", &group).finish();
        self.questions.ask(session, request::CONSUMER_STATUS, write, Purpose::Progress(question), cx);
    }

    /// Takes a member's answer. `None` says that it gave none.
    pub(super) fn handle_progress(&mut self, question: Progress, body: Option<&[u8]>, cx: &mut Context<'_>) {
        let Progress { topic: id, group, client, connection } = question;
        let table = body.and_then(|body| decode_table::<QueueOffset>(body, "messageQueueTable"));
        self.members.set_silent(&group, connection, table.is_none());
        let Some((table, topic)) = table.zip(self.tentative.topic_by_id(id)) else { return };
        let broker = &self.shared.routes.local().name;
        let ours = table.iter().filter(|(queue, _)| {
            queue.broker_name == *broker
                && *queue.topic == *topic.name
                && queue.queue_id < topic.opened_queues
        });
        let offsets: BTreeMap<u32, QueueOffset> =
            ours.map(|(queue, offset)| (queue.queue_id, *offset)).collect();

        let name = reader::of_member(&group, &client);
        for shard in 0..cx.mailbox.shards() {
            let all = offsets.iter().map(|(&queue, &offset)| (QueueKey { topic: id, queue }, offset));
            let offsets: Vec<_> = all.filter(|(key, _)| cx.mailbox.owner(*key) == shard).collect();
            if !offsets.is_empty() {
                cx.mailbox.send(
                    shard,
                    ShardMessage::MemberOffsets(MemberOffsets {
                        reader: name.clone(),
                        offsets,
                        may_add: false,
                    }),
                );
            }
        }
        self.resizes.handle_progress(id, group, client, offsets, cx.now);
    }

    /// Notes when members have gone, and begins to forget those that have been away for the retention time.
    fn expire_members(&mut self, cx: &mut Context<'_>) {
        let online = self.online_members();
        let retention_ms = i64::try_from(self.shared.log.settings.retention.as_millis()).unwrap_or(i64::MAX);
        // The steady clock does not jump, so a wrong wall clock cannot make members expire early.
        let now_ms = cx.wall_ms.min(self.shared.log.clock.load().ms);
        let (mut expired, mut kept) = (BTreeSet::new(), BTreeSet::new());
        for ((topic, name), origin) in self.tentative.origins().clone() {
            if !reader::is_member(&name) || online.contains(&name) {
                continue;
            }
            let left_ms = origin.left_ms.unwrap_or(now_ms);
            self.set_origin(&topic, &name, Some(Origin { left_ms: Some(left_ms), ..origin }), cx);
            if now_ms.saturating_sub(left_ms) > retention_ms {
                expired.insert(name);
            } else {
                kept.insert(name);
            }
        }
        let expired = Arc::new(&expired - &kept);
        // The offsets go first, so that a crash leaves none without an origin.
        if !expired.is_empty() && cx.appender.check_open().is_ok() {
            self.sweep(Fanout::ForgetMembers(expired.clone()), Finish::ForgetMembers(expired), cx);
        }
    }

    pub(super) fn forget_members(&mut self, expired: &BTreeSet<Name>, cx: &mut Context<'_>) {
        let (online, origins) = (self.online_members(), self.tentative.origins().clone());
        for (topic, name) in
            origins.keys().filter(|(_, name)| expired.contains(name) && !online.contains(name))
        {
            self.set_origin(topic, name, None, cx);
        }
    }

    fn online_members(&self) -> BTreeSet<Name> {
        self.members
            .all_after(None)
            .filter_map(|((_, group), member)| member.broadcast_reader(group))
            .collect()
    }
}

pub(super) fn progress_of(member: &Member<Arc<Session>>, group: &Name, topic: TopicId) -> Progress {
    Progress { topic, group: group.clone(), client: member.client_id.clone(), connection: member.session.id }
}
