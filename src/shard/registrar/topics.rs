//! Creating, changing, describing and deleting topics (17, 351, 215), and keeping their routes.

use super::{Desk, Finish, Registrar, Request, Sweep};
use crate::log::TopicId;
use crate::shard::intake::{Declined, Incoming};
use crate::shard::journal::Then;
use crate::shard::peer::{Permit, Pool, Ticket};
use crate::shard::post::Hop;
use crate::state::catalog::QUEUES_PER_TOPIC_MAX;
use crate::state::change::{CatalogChange, Topic};
use crate::state::{Catalog, Name};
use crate::wire::code::request;
use crate::wire::header::Field;
use crate::wire::route::{PERM_INHERIT, PERM_READ, PERM_WRITE, Queues, TopicConfig};
use crate::wire::{Refusal, names};

/// The most queues that a send can give the topic that it creates.
const AUTO_CREATE_QUEUES_MAX: u32 = 8;

pub struct Update {
    name: Name,
    perm: u8,
    read_queues: u32,
    write_queues: u32,
}

pub fn accept(incoming: &mut Incoming<'_>) -> Result<(), Declined> {
    let fields = &incoming.header.fields;
    let name = fields.field("topic").text()?;
    let request = match incoming.header.code {
        request::TOPIC_CONFIG => {
            let (_, topic) = incoming.catalog.topic(name).ok_or_else(|| Refusal::no_topic(name))?;
            return incoming.succeed(|answer| answer.json(&TopicConfig::new(name, queues(topic))));
        }
        request::DELETE_TOPIC => {
            let name = names::check_topic(name)?.into();
            Request::DeleteTopic(incoming.ticket(Pool::Control, 256)?, name)
        }
        _ => {
            let update = Update {
                name: names::check_topic(name)?.into(),
                perm: fields.field("perm").number_or(PERM_READ | PERM_WRITE)?,
                read_queues: queue_count(fields.field("readQueueNums"))?,
                write_queues: queue_count(fields.field("writeQueueNums"))?,
            };
            if update.perm > PERM_READ | PERM_WRITE | PERM_INHERIT {
                return Err(Refusal::invalid("field perm takes 2 (write), 4 (read) or 6 (both)").into());
            }
            Request::UpdateTopic(incoming.ticket(Pool::Control, 256)?, update)
        }
    };
    incoming.post.tell_registrar(request);
    Ok(())
}

fn queue_count(field: Field<'_>) -> Result<u32, Refusal> {
    match field.number::<i64>()? {
        count if (1..=QUEUES_PER_TOPIC_MAX.into()).contains(&count) => Ok(count as u32),
        count => Err(Refusal::invalid(format!(
            "a topic takes 1 to {QUEUES_PER_TOPIC_MAX} queues, but {} is {count}",
            field.name
        ))),
    }
}

fn queues(topic: &Topic) -> Queues {
    Queues {
        perm: topic.perm,
        read_queue_nums: topic.read_queues,
        topic_sys_flag: 0,
        write_queue_nums: topic.write_queues,
    }
}

impl Registrar {
    /// Publishes the recovered topics, and creates those that clients expect of every broker.
    pub(super) fn open_routes(&mut self, desk: &mut Desk<'_>) {
        let mut routes: Vec<_> =
            self.tentative.topics().map(|(_, t)| (t.name.clone(), Some(queues(t)))).collect();
        if self.shared.settings.auto_create_topics {
            let (perm, count) = (PERM_READ | PERM_WRITE | PERM_INHERIT, AUTO_CREATE_QUEUES_MAX);
            let queues = Queues { perm, read_queue_nums: count, topic_sys_flag: 0, write_queue_nums: count };
            routes.push((names::AUTO_CREATE_TOPIC.into(), Some(queues)));
        }
        self.shared.routes.update_local(&routes);
        self.shared.announcer.announce();
        for name in [names::TRACE_TOPIC, &names::reply_topic(&self.shared.routes.local().cluster)] {
            if let Err(refusal) = self.create_if_missing(name, 1, desk) {
                tracing::warn!(topic = name, %refusal, "cannot create a system topic");
            }
        }
    }

    /// Brings the routes of the `changed` topics from one committed catalog to the next.
    pub fn publish_routes(&self, changed: &[TopicId], before: &Catalog, after: &Catalog) {
        let offer = |catalog: &Catalog, name: &str| catalog.topic(name).map(|(_, topic)| queues(topic));
        let names = changed.iter().filter_map(|&id| after.topic_by_id(id).or(before.topic_by_id(id)));
        let moved = names.filter(|topic| offer(before, &topic.name) != offer(after, &topic.name));
        let routes: Vec<_> = moved.map(|topic| (topic.name.clone(), offer(after, &topic.name))).collect();
        if !routes.is_empty() {
            self.shared.routes.update_local(&routes);
            self.shared.announcer.announce();
        }
    }

    pub(super) fn update_topic(&mut self, ticket: Ticket, update: Update, desk: &mut Desk<'_>) {
        match self.put_topic(update, desk) {
            Ok(()) => desk.journal.after_staged(Then::Announce(ticket), desk.now),
            Err(refusal) => desk.post.refuse(ticket, &refusal),
        }
    }

    pub(super) fn ensure_topic(&mut self, permit: Permit, name: Name, queues: u32, desk: &mut Desk<'_>) {
        let queues = if names::is_group_topic(&name) { 1 } else { queues.clamp(1, AUTO_CREATE_QUEUES_MAX) };
        match self.create_if_missing(&name, queues, desk) {
            Ok(()) => desk.journal.after_staged(Then::Resume(permit), desk.now),
            Err(refusal) => desk.post.send(permit.peer().shard, Hop::Resume(permit, Some(refusal))),
        }
    }

    pub(super) fn create_if_missing(
        &mut self,
        name: &str,
        queues: u32,
        desk: &mut Desk<'_>,
    ) -> Result<(), Refusal> {
        if self.tentative.topic(name).is_some() {
            return Ok(());
        }
        let update = Update {
            name: name.into(),
            perm: PERM_READ | PERM_WRITE,
            read_queues: queues,
            write_queues: queues,
        };
        self.put_topic(update, desk)
    }

    /// Logs the intent. The answer need not wait for the queues' seals: the name is free, and ids are not reused.
    pub(super) fn delete_topic(&mut self, ticket: Ticket, name: &str, desk: &mut Desk<'_>) {
        if let Some((id, _)) = self.tentative.topic(name) {
            if let Err(refusal) = desk.journal.check_open_to_free_space() {
                return desk.post.refuse(ticket, &refusal);
            }
            self.stage(id, CatalogChange::TopicDeleting(()), desk);
            desk.journal.after_staged(Then::Seal(id), desk.now);
        }
        desk.journal.after_staged(Then::Announce(ticket), desk.now);
    }

    /// Call once the intent to delete is committed and published.
    pub fn seal_topic(&mut self, topic: TopicId, desk: &mut Desk<'_>) {
        let queues = self.tentative.deleting()[&topic].read_queues;
        self.sweep(Sweep::Seal { topic, queues }, Finish::Delete(topic), desk);
    }

    fn put_topic(&mut self, update: Update, desk: &mut Desk<'_>) -> Result<(), Refusal> {
        let Update { name, perm, read_queues, write_queues } = update;
        let old = self.tentative.topic(&name);
        let old_read_queues = old.map_or(0, |(_, old)| old.read_queues);
        if read_queues < old_read_queues {
            let remark =
                format!("lowering the read count of {name} from {old_read_queues} would strand messages");
            return Err(Refusal::invalid(remark));
        }
        // No message may land where no consumer reads.
        let topic = Topic { name, perm, read_queues, write_queues: write_queues.min(read_queues) };
        if old.is_some_and(|(_, old)| **old == topic) {
            return Ok(());
        }
        if read_queues > old_read_queues { self.check_room(desk) } else { desk.journal.check_open() }?;
        let id = old.map(|(id, _)| id).or(self.tentative.next_topic_id());
        self.stage(
            id.ok_or_else(|| Refusal::system("every topic id has been used"))?,
            CatalogChange::Topic(topic),
            desk,
        );
        Ok(())
    }
}
