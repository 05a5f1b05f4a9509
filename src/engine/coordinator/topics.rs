//! Creating, changing and deleting topics (17, 215 and our own 9001 and 9003), and keeping their routes.

use super::{Context, Coordinator, Finish, Request};
use crate::engine::appender::Then;
use crate::engine::dispatcher::{Declined, Incoming};
use crate::engine::mailbox::ShardMessage;
use crate::engine::session::{Permit, Pool, ReplyTo};
use crate::engine::sweep::Fanout;
use crate::log::TopicId;
use crate::model::queue::{PERM_INHERIT, PERM_READ, PERM_WRITE, Queues};
use crate::model::{ErrorKind, Name, RequestError, excerpt, names};
use crate::state::Catalog;
use crate::state::change::{CatalogChange, TopicLabels};
use crate::state::topic::{
    HIDE_MASK, HIDE_READ_QUEUES, HIDE_WRITE_QUEUES, QUEUES_MAX, SLOTS_MAX, Target, Topic,
};
use crate::wire::code::request;
use crate::wire::header::Field;
use crate::wire::route::MESSAGE_TYPE;

/// The most queues that a send can give the topic that it creates.
const AUTO_CREATE_QUEUES_MAX: u32 = 8;
const PERM_DEFAULT: u8 = PERM_READ | PERM_WRITE;

pub struct Update {
    name: Name,
    target: Target,
    kind: UpdateKind,
    /// With no message type, the old one stays; an empty one takes it away.
    labels: Option<TopicLabels>,
}

#[derive(Clone, Copy)]
enum UpdateKind {
    /// RocketMQ's request, which creates the topic or sets its target.
    Put {
        perm: u8,
    },
    Resize,
    CreateOrdered {
        slots: u32,
    },
}

pub fn accept(incoming: &mut Incoming<'_>) -> Result<(), Declined> {
    let field = |name| incoming.header.fields.field(name);
    let name = field("topic").text()?;
    let (target, kind) = match incoming.header.code {
        request::DELETE_TOPIC => {
            let name = names::check_topic(name)?.into();
            incoming
                .mailbox
                .tell_coordinator(Request::DeleteTopic(incoming.reply_to(Pool::Control, 256)?, name));
            return Ok(());
        }
        request::RESIZE_TOPIC => {
            let is_forced = field("force").flag_or(false)?;
            (
                Target { is_forced, ..Target::of(count(field("queues"), "queues", QUEUES_MAX)?) },
                UpdateKind::Resize,
            )
        }
        request::CREATE_ORDERED_TOPIC => {
            let slots = count(field("slots"), "slots", SLOTS_MAX)?;
            (Target::of(count(field("queues"), "queues", QUEUES_MAX)?), UpdateKind::CreateOrdered { slots })
        }
        _ => {
            let read_queues = count_or_zero(field("readQueueNums"))?;
            let write_queues = count_or_zero(field("writeQueueNums"))?;
            let perm = field("perm").number_or(PERM_DEFAULT)?;
            if perm > PERM_DEFAULT | PERM_INHERIT {
                return Err(ErrorKind::Invalid
                    .because("field perm takes 2 (write), 4 (read) or 6 (both)")
                    .into());
            }
            // Stock tools send a `force` field of their own, which must never give up messages.
            (Target { read_queues, write_queues, is_forced: false }, UpdateKind::Put { perm })
        }
    };
    let labels = match kind {
        UpdateKind::Put { .. } => Some(TopicLabels {
            order: field("order").flag_or(false)?,
            message_type: message_type(field("attributes"))?,
        }),
        _ => None,
    };
    let update = Update { name: names::check_topic(name)?.into(), target, kind, labels };
    incoming.mailbox.tell_coordinator(Request::UpdateTopic(incoming.reply_to(Pool::Control, 256)?, update));
    Ok(())
}

fn count(field: Field<'_>, what: &str, max: u32) -> Result<u32, RequestError> {
    match field.number::<i64>()? {
        count if (1..=max.into()).contains(&count) => Ok(count as u32),
        count => Err(ErrorKind::Invalid
            .because(format!("a topic takes 1 to {max} {what}, but {} is {count}", field.name))),
    }
}

fn count_or_zero(field: Field<'_>) -> Result<u32, RequestError> {
    if field.number::<i64>()? == 0 { Ok(0) } else { count(field, "queues", QUEUES_MAX) }
}

/// A count of 0 only hides queues from the route, so the topic keeps the count that it had. Returns the counts to
/// keep, and the bits that hide them.
fn split_zero_counts(old: Option<&Topic>, asked: Target) -> (Target, u8) {
    let kept = old.map_or(Target::of(asked.read_queues.max(asked.write_queues).max(1)), |old| old.target);
    let (mut target, mut hidden) = (asked, 0);
    if asked.read_queues == 0 {
        target.read_queues = kept.read_queues;
        hidden |= HIDE_READ_QUEUES;
    }
    if asked.write_queues == 0 {
        target.write_queues = kept.write_queues;
        hidden |= HIDE_WRITE_QUEUES;
    }
    (target, hidden)
}

/// From `+key=value,-key`. Any topic takes any kind of message and any queue takes batches, but other attributes would
/// promise what is not done.
fn message_type(attributes: Field<'_>) -> Result<Option<Name>, RequestError> {
    let mut found = None;
    for change in attributes.value.unwrap_or("").split(',').filter(|change| !change.is_empty()) {
        match change.strip_prefix('+').and_then(|added| added.split_once('=')) {
            Some((
                MESSAGE_TYPE,
                kind @ ("NORMAL" | "FIFO" | "DELAY" | "TRANSACTION" | "MIXED" | "UNSPECIFIED"),
            )) => {
                found = Some(kind.into());
            }
            Some(
                ("cleanup.policy", "DELETE")
                | ("queue.type", "SimpleCQ" | "BatchCQ")
                | ("reserve.time", "-1"),
            ) => {}
            None if change.strip_prefix('-') == Some(MESSAGE_TYPE) => found = Some(Name::default()),
            None if matches!(change, "-cleanup.policy" | "-queue.type" | "-reserve.time") => {}
            _ => {
                return Err(
                    ErrorKind::Invalid.because(format!("the attribute {} is not supported", excerpt(change)))
                );
            }
        }
    }
    Ok(found)
}

/// What the update makes of the topic.
fn updated(old: Option<&Topic>, Update { name, target, kind, .. }: Update) -> Result<Topic, RequestError> {
    let slots = match (old, kind) {
        (None, UpdateKind::Resize) => return Err(RequestError::no_topic(&name)),
        (Some(old), UpdateKind::CreateOrdered { slots }) if old.slots != Some(slots) => {
            let kind = old.slots.map_or("is not ordered".into(), |slots| format!("has {slots} slots"));
            return Err(ErrorKind::Invalid
                .because(format!("topic {name} exists already and {kind}, which cannot change")));
        }
        (_, UpdateKind::CreateOrdered { slots }) => Some(slots),
        _ => old.and_then(|old| old.slots),
    };
    let (target, hidden) = split_zero_counts(old, target);
    let target = match slots {
        Some(slots) if target.read_queues > slots => {
            let remark = format!(
                "ordered topic {name} has {slots} slots, so it cannot have {} queues",
                target.read_queues
            );
            return Err(ErrorKind::Invalid.because(remark));
        }
        Some(_) => Target { write_queues: target.read_queues, ..target },
        None => target,
    };
    let perm = match kind {
        UpdateKind::Put { perm } => perm | hidden,
        _ => old.map_or(PERM_DEFAULT, |old| old.perm & !HIDE_MASK),
    };
    Ok(old
        .map_or_else(|| Topic::new(name, perm, target, slots), |old| Topic { perm, ..old.retarget(target) }))
}

impl Coordinator {
    /// Publishes the recovered topics, and creates those that clients expect of every broker.
    pub(super) fn open_routes(&mut self, cx: &mut Context<'_>) {
        let mut routes: Vec<_> =
            self.tentative.topics().map(|(_, t)| (t.name.clone(), Some(t.offer()))).collect();
        if self.shared.settings.auto_create_topics {
            let (perm, count) = (PERM_DEFAULT | PERM_INHERIT, AUTO_CREATE_QUEUES_MAX);
            let queues = Queues { perm, read_queue_nums: count, topic_sys_flag: 0, write_queue_nums: count };
            routes.push((names::AUTO_CREATE_TOPIC.into(), Some(queues)));
        }
        self.shared.routes.update_local(&routes);
        self.shared.announcer.announce();
        for name in [names::TRACE_TOPIC, &names::reply_topic(&self.shared.routes.local().cluster)] {
            self.create_own_topic(name, cx);
        }
    }

    /// Brings the routes of the `changed` topics from one committed catalog to the next.
    pub fn publish_routes(&self, changed: &[TopicId], before: &Catalog, after: &Catalog) {
        let offer = |catalog: &Catalog, name: &str| catalog.topic(name).map(|(_, topic)| topic.offer());
        let names = changed.iter().filter_map(|&id| after.topic_by_id(id).or(before.topic_by_id(id)));
        let moved = names.filter(|topic| offer(before, &topic.name) != offer(after, &topic.name));
        let routes: Vec<_> = moved.map(|topic| (topic.name.clone(), offer(after, &topic.name))).collect();
        if !routes.is_empty() {
            self.shared.routes.update_local(&routes);
            self.shared.announcer.announce();
        }
    }

    pub(super) fn update_topic(&mut self, reply_to: ReplyTo, mut update: Update, cx: &mut Context<'_>) {
        let (name, labels) = (update.name.clone(), update.labels.take());
        match self
            .put_topic(update, cx)
            .and_then(|()| labels.map_or(Ok(()), |labels| self.label(&name, labels, cx)))
        {
            Ok(()) => {
                self.prove_lead(cx);
                cx.appender.after_staged(Then::Announce(reply_to), cx.now);
            }
            Err(error) => cx.mailbox.refuse(reply_to, &error),
        }
    }

    pub(super) fn ensure_topic(&mut self, permit: Permit, name: Name, queues: u32, cx: &mut Context<'_>) {
        let queues = if names::is_group_topic(&name) { 1 } else { queues.clamp(1, AUTO_CREATE_QUEUES_MAX) };
        match self.create_if_missing(&name, queues, cx) {
            Ok(()) => cx.appender.after_staged(Then::Resume(permit), cx.now),
            Err(error) => cx.mailbox.send(permit.session().shard, ShardMessage::Resume(permit, Some(error))),
        }
    }

    pub(super) fn create_own_topic(&mut self, name: &str, cx: &mut Context<'_>) {
        if let Err(error) = self.create_if_missing(name, 1, cx) {
            tracing::warn!(topic = name, %error, "cannot create a system topic");
        }
    }

    pub(super) fn create_if_missing(
        &mut self,
        name: &str,
        queues: u32,
        cx: &mut Context<'_>,
    ) -> Result<(), RequestError> {
        if self.tentative.topic(name).is_some() {
            return Ok(());
        }
        let kind =
            UpdateKind::Put { perm: if name == names::UNDECIDED_TOPIC { PERM_READ } else { PERM_DEFAULT } };
        self.put_topic(Update { name: name.into(), target: Target::of(queues), kind, labels: None }, cx)
    }

    /// Logs the intent. The answer need not wait for the queues' tombstones: the name is free, and ids are not reused.
    pub(super) fn delete_topic(&mut self, reply_to: ReplyTo, name: &str, cx: &mut Context<'_>) {
        if let Some((id, _)) = self.tentative.topic(name) {
            if let Err(error) = cx.appender.check_open_to_free_space() {
                return cx.mailbox.refuse(reply_to, &error);
            }
            self.stage(id, CatalogChange::TopicDeleting(()), cx);
            cx.appender.after_staged(Then::Tombstone(id), cx.now);
        }
        self.prove_lead(cx);
        cx.appender.after_staged(Then::Announce(reply_to), cx.now);
    }

    /// Call once the intent to delete is committed and published.
    pub fn tombstone_topic(&mut self, topic: TopicId, cx: &mut Context<'_>) {
        self.sweep(Fanout::Tombstone(topic), Finish::Delete(topic), cx);
    }

    fn label(&mut self, name: &str, labels: TopicLabels, cx: &mut Context<'_>) -> Result<(), RequestError> {
        let (id, _) = self.tentative.topic(name).ok_or_else(|| RequestError::no_topic(name))?;
        let old = self.tentative.labels(id);
        let message_type = labels.message_type.or(old.message_type.clone()).filter(|kind| !kind.is_empty());
        let labels = TopicLabels { message_type, ..labels };
        if labels != old {
            cx.appender.check_open()?;
            self.stage(id, CatalogChange::TopicLabels(labels), cx);
        }
        Ok(())
    }

    fn put_topic(&mut self, update: Update, cx: &mut Context<'_>) -> Result<(), RequestError> {
        let old = self.tentative.topic(&update.name).map(|(id, topic)| (id, &**topic));
        let topic = updated(old.map(|(_, old)| old), update)?;
        if old.is_some_and(|(_, old)| *old == topic) {
            return Ok(());
        }
        let grows = old.is_none_or(|(_, old)| topic.target.read_queues > old.opened_queues);
        if grows { self.check_room(cx) } else { cx.appender.check_open() }?;
        if topic.slots.is_none()
            && old.is_some_and(|(_, old)| old.target.active_queues() != topic.target.active_queues())
        {
            for group in self.tentative.subscribers(&topic.name).filter(|group| group.takes_locks) {
                let (topic, group) = (&*topic.name, &*group.name);
                tracing::warn!(
                    topic,
                    group,
                    "resizing a topic that is not ordered can reorder an orderly group's keys"
                );
            }
        }
        let id = old.map(|(id, _)| id).or(self.tentative.next_topic_id(topic.slots.is_some()));
        let id = id.ok_or_else(|| ErrorKind::OverLimit.because("every topic id has been used"))?;
        if topic.perm & HIDE_MASK != 0 {
            self.raise_format_level(2, cx)?;
        }
        self.stage(id, CatalogChange::Topic(topic), cx);
        Ok(())
    }
}
