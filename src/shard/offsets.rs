//! A queue's ends (30, 31), and a group's offset in it (14, 15).

use super::Shared;
use super::activity::Activity;
use super::intake::{Declined, Incoming};
use super::journal::{Journal, Then};
use super::peer::{Pool, Ticket};
use super::post::{Hop, Post};
use super::reads::{Reads, Wait};
use crate::log::QueueKey;
use crate::runtime::clock::Now;
use crate::state::members::ConnectionId;
use crate::state::topic::Topic;
use crate::state::turns::Turns;
use crate::state::{Catalog, Name, Queues, start};
use crate::wire::Refusal;
use crate::wire::code::{request, response};
use crate::wire::command::Command;
use crate::wire::pull::{QueueName, consumer_group};

pub struct OffsetRequest {
    ticket: Ticket,
    key: QueueKey,
    kind: Kind,
}

enum Kind {
    Min,
    Max,
    Query { group: Name, only_stored: bool },
    Commit { group: Name, offset: u64 },
}

/// A retired queue is still found, for clients whose route is stale.
pub fn find_queue(catalog: &Catalog, name: QueueName<'_>) -> Result<QueueKey, Refusal> {
    let (id, topic) = catalog.topic(name.topic).ok_or_else(|| Refusal::no_topic(name.topic))?;
    if name.queue_id >= topic.opened_queues {
        let (queue, count) = (name.queue_id, topic.read_queues);
        return Err(Refusal::invalid(format!(
            "topic {} has {count} queues, so no queue {queue}",
            topic.name
        )));
    }
    Ok(QueueKey { topic: id, queue: name.queue_id })
}

/// Asked again on the owner's shard, which writes nothing for a topic once it knows of its deletion.
pub fn served(catalog: &Catalog, key: QueueKey) -> Result<&Topic, Refusal> {
    let topic = catalog.topic_by_id(key.topic).map(|topic| &**topic);
    topic.ok_or_else(|| Refusal::new(response::TOPIC_NOT_EXIST, "the topic was deleted"))
}

pub fn accept(incoming: &mut Incoming<'_>) -> Result<(), Declined> {
    let fields = &incoming.header.fields;
    let name = QueueName::decode(fields)?;
    let kind = match incoming.header.code {
        request::MIN_OFFSET => Kind::Min,
        request::MAX_OFFSET => Kind::Max,
        request::QUERY_OFFSET => Kind::Query {
            group: consumer_group(fields)?.into(),
            only_stored: !fields.field("setZeroIfNotFound").flag_or(true)?,
        },
        _ => Kind::Commit {
            group: consumer_group(fields)?.into(),
            offset: fields.field("commitOffset").number()?,
        },
    };
    let key = find_queue(incoming.catalog, name)?;
    let ticket = incoming.ticket(Pool::Control, 256)?;
    incoming.post.send(incoming.post.owner(key), Hop::Offset(OffsetRequest { ticket, key, kind }));
    Ok(())
}

/// What an offset request uses on the owner's shard.
pub struct Offsets<'a> {
    pub shared: &'a Shared,
    pub catalog: &'a Catalog,
    pub queues: &'a mut Queues,
    pub journal: &'a mut Journal,
    pub turns: &'a Turns,
    pub activity: &'a mut Activity,
    pub reads: &'a mut Reads,
}

impl Offsets<'_> {
    pub fn handle(&mut self, OffsetRequest { ticket, key, kind }: OffsetRequest, post: &mut Post, now: Now) {
        let queue = self.queues.get(key);
        let offset = match kind {
            Kind::Commit { group, offset } => {
                return self.commit_and_answer(ticket, key, &group, offset, post, now);
            }
            Kind::Min => Ok(queue.floor()),
            Kind::Max => Ok(queue.end()),
            Kind::Query { group, only_stored } => {
                let young_age = self.shared.settings.young_queue_age;
                let first = || start::first_offset(self.catalog, &group, key, queue, young_age, now);
                let offset = queue.offset(&group).or_else(|| first().filter(|_| !only_stored));
                offset.ok_or_else(|| {
                    Refusal::new(response::QUERY_NOT_FOUND, format!("group {group} has no offset here"))
                })
            }
        };
        match served(self.catalog, key).and(offset) {
            Ok(offset) => post.succeed(ticket, |answer| answer.number("offset", offset).finish()),
            Err(refusal) => post.refuse(ticket, &refusal),
        }
    }

    /// Notes an offset, which is durable within a second.
    pub fn commit(
        &mut self,
        key: QueueKey,
        group: &Name,
        offset: u64,
        member: ConnectionId,
    ) -> Result<(), Refusal> {
        served(self.catalog, key)?;
        self.journal.check_open()?;
        self.shared
            .check_offset_room(self.queues, usize::from(self.queues.get(key).offset(group).is_none()))?;
        if self.activity.reset(key, group).is_some_and(|reset| reset != offset) {
            return Err(Refusal::system("the offset has been reset, and no pull has taken that up yet"));
        }
        let floor = self.queues.get(key).offset(group).filter(|_| self.turns.is_waiting(key, group, member));
        self.queues.commit_offset(key, group, offset.max(floor.unwrap_or(0)));
        if key.topic.is_ordered() {
            self.reads.stir(Wait::Cut(key.topic));
        }
        Ok(())
    }

    fn commit_and_answer(
        &mut self,
        ticket: Ticket,
        key: QueueKey,
        group: &Name,
        offset: u64,
        post: &mut Post,
        now: Now,
    ) {
        match (self.commit(key, group, offset, ticket.peer().id), ticket.opaque) {
            (Err(refusal), _) => post.refuse(ticket, &refusal),
            (Ok(()), Some(opaque))
                if self.shared.is_in_group || !self.queues.get(key).is_offset_durable(group) =>
            {
                if self.shared.is_in_group {
                    self.queues.restate_offset(key, group);
                }
                self.queues.log_offsets(self.journal.stage());
                let mut answer = Vec::new();
                Command::answer(&mut answer, response::SUCCESS, opaque).finish();
                self.journal.after_staged(Then::Answer(ticket, answer), now.instant);
            }
            (Ok(()), _) => post.succeed(ticket, |answer| answer.finish()),
        }
    }
}
