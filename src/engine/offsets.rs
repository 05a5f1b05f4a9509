//! A queue's ends (30, 31), and a group's offset in it (14, 15).

use std::time::{Duration, Instant};

use super::Shared;
use super::activity::Activity;
use super::appender::{Appender, Then};
use super::beginnings::Asker;
use super::dispatcher::{Declined, Incoming};
use super::mailbox::{Mailbox, ShardMessage};
use super::reads::{Read, ReadKind, Reads, Wait};
use super::session::{Pool, ReplyTo};
use super::start::{StartQuery, no_offset};
use crate::log::QueueKey;
use crate::model::topic_status::QueueState;
use crate::model::{ErrorKind, Name, QueueOffset, RequestError};
use crate::runtime::clock::Now;
use crate::security::Right;
use crate::state::consumers::Consumers;
use crate::state::members::ConnectionId;
use crate::state::ownership::QueueOwnership;
use crate::state::topic::Topic;
use crate::state::{Catalog, Queues, reader};
use crate::wire::code::{request, response};
use crate::wire::command::Command;
use crate::wire::header::Language;
use crate::wire::pull::{QueueName, consumer_group};

/// Most commits are one-way, so the log is the only place where an operator hears that they are refused.
const FULL_TABLE_LOG_INTERVAL: Duration = Duration::from_secs(60);

/// How far a broadcast member is, on queues of one shard.
pub struct MemberOffsets {
    pub reader: Name,
    pub offsets: Vec<(QueueKey, QueueOffset)>,
    /// Only a pull gives a member its first offset on a queue, because only a pull can be moved back to its origin.
    pub may_add: bool,
}

pub struct OffsetRequest {
    reply_to: ReplyTo,
    key: QueueKey,
    kind: Kind,
}

enum Kind {
    Min,
    Max(Asker),
    /// `may_join` is false for an account that can only watch the group, and must not make it known on the topic.
    Query {
        group: Name,
        only_stored: bool,
        may_join: bool,
    },
    /// `may_be_tool` is false if the request is of a kind that only consumers make.
    Commit {
        group: Name,
        offset: QueueOffset,
        may_be_tool: bool,
    },
}

/// A retired queue is still found, for clients whose route is stale.
pub fn find_queue(catalog: &Catalog, name: QueueName<'_>) -> Result<QueueKey, RequestError> {
    let (id, topic) = catalog.topic(name.topic).ok_or_else(|| RequestError::no_topic(name.topic))?;
    if name.queue_id >= topic.opened_queues {
        let (queue, count) = (name.queue_id, topic.read_queues);
        return Err(ErrorKind::Invalid
            .because(format!("topic {} has {count} queues, so no queue {queue}", topic.name)));
    }
    Ok(QueueKey { topic: id, queue: name.queue_id })
}

/// Asked again on the owner's shard, which writes nothing for a topic once it knows of its deletion.
pub fn served(catalog: &Catalog, key: QueueKey) -> Result<&Topic, RequestError> {
    let topic = catalog.topic_by_id(key.topic).map(|topic| &**topic);
    topic.ok_or_else(|| ErrorKind::NoSuchTopic.because("the topic was deleted"))
}

pub fn accept(incoming: &mut Incoming<'_>) -> Result<(), Declined> {
    let fields = &incoming.header.fields;
    let name = QueueName::decode(fields)?;
    let kind = match incoming.header.code {
        request::MIN_OFFSET => Kind::Min,
        request::MAX_OFFSET => Kind::Max(Asker::of(incoming.header, &incoming.connection.session)),
        request::QUERY_OFFSET => {
            let group = consumer_group(fields)?;
            let may_join =
                incoming.account.is_none_or(|it| it.may_join(group) && it.may(Right::Consume, name.topic));
            Kind::Query {
                group: group.into(),
                only_stored: !fields.field("setZeroIfNotFound").flag_or(true)?,
                may_join,
            }
        }
        _ => Kind::Commit {
            group: consumer_group(fields)?.into(),
            offset: QueueOffset(fields.field("commitOffset").number()?),
            // Java's consumers commit one-way, Go and C++ have no tools, and our own consumers name themselves.
            may_be_tool: incoming.header.answer_to().is_some()
                && matches!(incoming.header.language, Language::JAVA | Language::OTHER)
                && fields.field("clientID").value.is_none(),
        },
    };
    let key = find_queue(incoming.catalog, name)?;
    let reply_to = incoming.reply_to(Pool::Control, size_of::<Read>())?;
    incoming
        .mailbox
        .send(incoming.mailbox.owner(key), ShardMessage::Offset(OffsetRequest { reply_to, key, kind }));
    Ok(())
}

/// What an offset request uses on the owner's shard.
pub struct Offsets<'a> {
    pub shared: &'a Shared,
    pub catalog: &'a Catalog,
    pub consumers: &'a Consumers,
    pub queues: &'a mut Queues,
    pub appender: &'a mut Appender,
    pub ownership: &'a QueueOwnership,
    pub activity: &'a mut Activity,
    pub reads: &'a mut Reads,
}

impl Offsets<'_> {
    pub fn handle(
        &mut self,
        OffsetRequest { reply_to, key, kind }: OffsetRequest,
        mailbox: &mut Mailbox,
        now: Now,
    ) {
        let (queue, connection) = (self.queues.get(key), reply_to.session().id);
        let offset = match kind {
            Kind::Commit { group, offset, may_be_tool } => {
                let offset = offset.min(queue.max_offset());
                if may_be_tool {
                    self.yield_reset_to_tool(key, &group, offset, connection, now.instant);
                }
                return self.commit_and_answer(reply_to, key, &group, offset, mailbox, now);
            }
            Kind::Min => Ok(queue.min_offset()),
            Kind::Max(asker) => match self.activity.beginnings.take_limit(key, connection) {
                Some(limit) => Ok(limit.at_end.max(queue.min_offset())),
                None => {
                    let end = queue.max_offset();
                    self.forget_pulls_in_resize(key, connection);
                    if !self.is_seeking(key, connection) {
                        self.activity.beginnings.note_end(key, asker, end, now.instant);
                    }
                    if self.pin_members(key, connection, now.instant) {
                        let mut answer = Vec::new();
                        Command::answer(&mut answer, response::SUCCESS, reply_to.opaque.unwrap_or(0))
                            .number("offset", end.0)
                            .finish();
                        return self.appender.after_staged(Then::Answer(reply_to, answer), now.instant);
                    }
                    Ok(end)
                }
            },
            Kind::Query { group, only_stored, may_join } => match queue.offset(&group) {
                Some(offset) => Ok(offset),
                None if only_stored => Err(no_offset(&group)),
                None => {
                    let query = StartQuery::new(key, group, may_join, now.instant);
                    return mailbox.read_on(mailbox.shard, reply_to, ReadKind::Start(query));
                }
            },
        };
        match served(self.catalog, key).and(offset) {
            Ok(offset) => mailbox.succeed(reply_to, |answer| answer.number("offset", offset.0).finish()),
            Err(error) => mailbox.refuse(reply_to, &error),
        }
    }

    /// Notes an offset, which is durable within a second. While the log takes no records it is kept in memory.
    pub fn commit(
        &mut self,
        key: QueueKey,
        group: &Name,
        offset: QueueOffset,
        member: ConnectionId,
        now: Instant,
    ) -> Result<(), RequestError> {
        let topic = served(self.catalog, key)?;
        let current = self.queues.get(key).offset(group);
        self.check_room(usize::from(current.is_none()), group, now)?;
        if self.activity.resets.get(key, group).is_some_and(|reset| !reset.is_known_to(member))
            && current != Some(offset)
        {
            return Err(ErrorKind::Failed
                .because("the offset has been reset, and no pull on this connection has taken that up yet"));
        }
        let offset = match current {
            Some(current) if self.ownership.is_waiting(key, group, member) => {
                // Another member is being served. One that reads other topics may wait for good, ahead or behind.
                if self.consumers.overlapping.contains(group) { current } else { offset.max(current) }
            }
            Some(current) if is_given_up(topic, key) => offset.max(current),
            _ => offset,
        };
        self.queues.commit_offset(key, group, offset);
        if key.topic.is_ordered() {
            self.reads.wake(Wait::Cut(key.topic));
        }
        Ok(())
    }

    pub fn commit_for_member(&mut self, MemberOffsets { reader, offsets, may_add }: MemberOffsets) {
        for (key, offset) in offsets {
            let Ok(topic) = served(self.catalog, key) else { continue };
            let is_followed = self.consumers.catalog.origin(&topic.name, &reader).is_some();
            let offset = match self.queues.get(key).offset(&reader) {
                _ if !is_followed || self.activity.resets.get(key, &reader).is_some() => continue,
                Some(current) if is_given_up(topic, key) => offset.max(current),
                Some(_) => offset,
                None if may_add && self.shared.has_room_for_member(self.queues) => offset,
                None => continue,
            };
            self.queues.commit_offset(key, &reader, offset);
        }
    }

    /// A broadcast member that asks for the end of a queue which it has read before has lost its own offset. Its next
    /// pull must begin at our copy even if we restart first, so that is staged as a reset. Returns whether any was.
    fn pin_members(&mut self, key: QueueKey, connection: ConnectionId, now: Instant) -> bool {
        let (consumers, mut is_staged) = (self.consumers, false);
        for (reader, _) in consumers.broadcast_members_on(connection) {
            let queue = self.queues.get(key);
            let is_pulling = self.is_pulling(key, reader, connection);
            if let Some(offset) =
                queue.offset(reader).filter(|&offset| offset < queue.max_offset() && !is_pulling)
                && served(self.catalog, key).is_ok()
                && self.appender.check_open().is_ok()
            {
                self.reset(reader, &[(key, offset)], now);
                is_staged = true;
            }
        }
        is_staged
    }

    /// Round a resize, a broadcast member that asks for the end of a queue may have let go of it, with messages that it
    /// had pulled and not consumed. So its next pull does not go on from its last, even if it asks for the same offset.
    fn forget_pulls_in_resize(&mut self, key: QueueKey, connection: ConnectionId) {
        if self.ownership.is_unsettled(key.topic) {
            for (reader, _) in self.consumers.broadcast_members_on(connection) {
                self.activity.forget_pull(key, reader);
            }
        }
    }

    /// A lite pull consumer that reads a queue already asks for its end in order to skip there.
    fn is_seeking(&self, key: QueueKey, connection: ConnectionId) -> bool {
        let mut members = self.consumers.broadcast_members_on(connection);
        members.any(|(reader, profile)| profile.is_active && self.is_pulling(key, reader, connection))
    }

    fn is_pulling(&self, key: QueueKey, reader: &Name, connection: ConnectionId) -> bool {
        self.activity.last_pull(key, reader).is_some_and(|pull| pull.member == connection)
    }

    /// Sets offsets for an operator, and stages their records.
    pub fn reset(&mut self, reader: &Name, offsets: &[(QueueKey, QueueOffset)], now: Instant) {
        let mut offsets = offsets.to_vec();
        offsets.retain(|&(key, offset)| {
            let is_new = self.queues.get(key).offset(reader).is_none();
            let fits = !is_new || !reader::is_member(reader) || self.shared.has_room_for_member(self.queues);
            if fits {
                self.queues.commit_offset(key, reader, offset);
                self.queues.restate_offset(key, reader);
            }
            fits
        });
        self.queues.log_offsets(self.appender.stage());
        let is_logged = self.catalog.format_level() >= 2 && !is_disabled!(LogResets);
        for (key, offset) in offsets {
            let offset = offset.min(self.queues.get(key).max_offset());
            let member = self.activity.handle_moved(key, reader, offset);
            self.activity.resets.begin(
                (key, reader),
                offset,
                member,
                is_logged.then(|| self.appender.stage()),
                now,
            );
            self.reads.wake(Wait::Message(key));
            self.reads.wake(Wait::Cut(key.topic));
        }
    }

    fn check_room(&mut self, new: usize, group: &str, now: Instant) -> Result<(), RequestError> {
        self.shared.check_offset_room(self.queues, new).inspect_err(|error| {
            self.activity.dropped_commits += 1;
            if self.activity.full_table_logged.is_none_or(|at| now - at >= FULL_TABLE_LOG_INTERVAL) {
                self.activity.full_table_logged = Some(now);
                tracing::warn!(group, %error, "cannot store a group's offsets, so it will get messages again");
            }
        })
    }

    /// A tool that sets one queue's offset commits it first. That must replace an earlier reset, not be refused by it.
    fn yield_reset_to_tool(
        &mut self,
        key: QueueKey,
        group: &Name,
        offset: QueueOffset,
        connection: ConnectionId,
        now: Instant,
    ) {
        let Some(reset) = self.activity.resets.get(key, group) else { return };
        let is_tool =
            self.consumers.profile(connection, group).is_none() && reset.is_operator(connection, now);
        if !is_tool || served(self.catalog, key).is_err() || self.appender.check_open().is_err() {
            return;
        }
        if reset.is_taken_up() {
            self.activity.resets.end(key, group);
        } else {
            self.reset(group, &[(key, offset)], now);
        }
    }

    fn commit_and_answer(
        &mut self,
        reply_to: ReplyTo,
        key: QueueKey,
        group: &Name,
        offset: QueueOffset,
        mailbox: &mut Mailbox,
        now: Now,
    ) {
        let connection = reply_to.session().id;
        let committed = self
            .commit(key, group, offset, connection, now.instant)
            .and_then(|()| self.appender.check_open());
        match (committed, reply_to.opaque) {
            (Err(error), _) => mailbox.refuse(reply_to, &error),
            (Ok(()), Some(opaque))
                if self.shared.is_in_group || !self.queues.get(key).is_offset_durable(group) =>
            {
                if self.shared.is_in_group {
                    self.queues.restate_offset(key, group);
                }
                self.queues.log_offsets(self.appender.stage());
                let mut answer = Vec::new();
                Command::answer(&mut answer, response::SUCCESS, opaque).finish();
                self.appender.after_staged(Then::Answer(reply_to, answer), now.instant);
            }
            (Ok(()), _) => mailbox.succeed(reply_to, |answer| answer.finish()),
        }
    }
}

/// Whether the queue has left the route, or is being forced out. A consumer with a stale route may still commit there,
/// and must not lower the offset, which would bring the queue back.
fn is_given_up(topic: &Topic, key: QueueKey) -> bool {
    match topic.queue_state(key.queue) {
        QueueState::Retired => true,
        QueueState::Draining => topic.target.is_forced,
        _ => false,
    }
}
