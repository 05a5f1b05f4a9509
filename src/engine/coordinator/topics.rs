//! Creates, changes and deletes topics, and keeps their routes.

use std::time::Duration;

use super::writer::Context;
use crate::engine::api::{TopicUpdate, TopicUpdateKind};
use crate::engine::append::AfterCommit;
use crate::engine::session::{Permit, ReplyTo};
use crate::engine::shared::Shared;
use crate::log::TopicId;
use crate::model::account::Quota;
use crate::model::queue::{PERM_INHERIT, PERM_READ, PERM_WRITE};
use crate::model::topic_status::RetentionStatus;
use crate::model::{ErrorKind, Queues, RequestError, Result, names};
use crate::security::{Caller, Right};
use crate::state::change::{CatalogChange, TopicLabels};
use crate::state::topic::{HIDE_MASK, HIDE_READ_QUEUES, HIDE_WRITE_QUEUES};
use crate::state::{Catalog, Target, Topic};

/// The most queues that a send can give the topic that it creates.
const AUTO_CREATE_QUEUES_MAX: u32 = 8;
const PERM_DEFAULT: u8 = PERM_READ | PERM_WRITE;

/// Publishes the recovered topics, and creates those that clients expect of every broker.
pub fn open_routes(cx: &mut Context) {
    publish_all_routes(cx.catalog(), cx.shared);
    for name in [names::TRACE_TOPIC, &names::reply_topic(&cx.shared.routes.local().cluster)] {
        create_system_topic(name, cx);
    }
}

/// Brings the routes of the `changed` topics from one committed catalog to the next.
pub fn publish_routes(changed: &[TopicId], before: &Catalog, after: &Catalog, shared: &Shared) {
    if before.settings().perm != after.settings().perm {
        publish_all_routes(after, shared);
    }
    let offer =
        |catalog: &Catalog, name: &str| catalog.topic(name).map(|(_, it)| catalog.limit_offer(it.offer()));
    let topics = changed.iter().filter_map(|&id| after.topic_by_id(id).or(before.topic_by_id(id)));
    let moved = topics.filter(|topic| offer(before, &topic.name) != offer(after, &topic.name));
    let routes: Vec<_> = moved.map(|topic| (topic.name.clone(), offer(after, &topic.name))).collect();
    if !routes.is_empty() {
        shared.routes.update_local(&routes);
        shared.announcer.announce();
    }
}

fn publish_all_routes(catalog: &Catalog, shared: &Shared) {
    let mut offers: Vec<_> = catalog.topics().map(|(_, it)| (it.name.clone(), it.offer())).collect();
    if shared.settings.auto_create_topics {
        let (perm, count) = (PERM_DEFAULT | PERM_INHERIT, AUTO_CREATE_QUEUES_MAX);
        let queues = Queues { perm, read_queue_nums: count, topic_sys_flag: 0, write_queue_nums: count };
        offers.push((names::AUTO_CREATE_TOPIC.into(), queues));
    }
    let routes: Vec<_> =
        offers.into_iter().map(|(name, queues)| (name, Some(catalog.limit_offer(queues)))).collect();
    shared.routes.update_local(&routes);
    shared.announcer.announce();
}

pub fn update(reply_to: ReplyTo, updates: Vec<TopicUpdate>, caller: &Caller, cx: &mut Context) {
    let outcome = updates.into_iter().try_for_each(|update| put(update, caller, cx));
    cx.finish_change(reply_to, outcome);
}

/// Logs the intent. The response need not wait for the queues' tombstones: the name is free, and ids are not reused.
pub fn delete(reply_to: ReplyTo, name: &str, cx: &mut Context) {
    if let Some((id, _)) = cx.catalog().topic(name) {
        if let Err(error) = cx.appender.check_open_to_free_space() {
            return cx.mailbox.fail(reply_to, error);
        }
        cx.stage(id, CatalogChange::TopicDeleting(()));
        cx.appender.after_commit(AfterCommit::TopicDeleting(id), cx.now);
    }
    cx.finish_change(reply_to, Ok(()));
}

/// Creates the topic that a send names, and resumes the send's session once that has committed.
pub fn ensure(permit: Permit, name: &str, queues: u32, creator: &Caller, cx: &mut Context) {
    let queues = if names::is_group_topic(name) { 1 } else { queues.clamp(1, AUTO_CREATE_QUEUES_MAX) };
    let is_new = cx.catalog().topic(name).is_none();
    let created = create_for(creator, name, queues, cx);
    if is_new && created.is_ok() {
        let (account, peer) = (creator.0.as_ref().map(|it| &**it.name()), permit.session().address);
        tracing::info!(account, %peer, topic = name, queues, "audit: a send has created a topic");
    }
    match created {
        Ok(()) => cx.appender.after_commit(AfterCommit::Resume(permit), cx.now),
        Err(error) => cx.mailbox.resume(permit, Some(error)),
    }
}

pub fn create_system_topic(name: &str, cx: &mut Context) {
    if let Err(error) = create_if_missing(name, 1, cx) {
        tracing::warn!(topic = name, %error, "cannot create a system topic");
    }
}

pub fn create_if_missing(name: &str, queues: u32, cx: &mut Context) -> Result<()> {
    create_for(&Caller::default(), name, queues, cx)
}

fn create_for(creator: &Caller, name: &str, queues: u32, cx: &mut Context) -> Result<()> {
    if cx.catalog().topic(name).is_some() {
        return Ok(());
    }
    let kind =
        TopicUpdateKind::Put { perm: if name == names::UNDECIDED_TOPIC { PERM_READ } else { PERM_DEFAULT } };
    put(
        TopicUpdate { name: name.into(), target: Target::of(queues), kind, labels: None, retention: None },
        creator,
        cx,
    )
}

/// Stages the topic's record, its retention and its labels, each only if it has changed.
fn put(update: TopicUpdate, caller: &Caller, cx: &mut Context) -> Result<()> {
    let old = cx.catalog().topic(&update.name).map(|(id, topic)| (id, topic.clone()));
    let old_retention = old.as_ref().and_then(|(id, _)| cx.catalog().topic_retentions().get(id).copied());
    let retention = update.retention.filter(|&new| new != old_retention);
    if retention.is_some() {
        // A retention deletes messages, or fills the disk with them.
        if let Some(principal) = &caller.0 {
            principal.on_topic(Right::Delete, &update.name)?;
        }
        cx.appender.check_open_to_free_space()?;
        cx.raise_format_level(CatalogChange::TopicRetention(None).format_level())?;
    }
    let topic = updated(old.as_ref().map(|(_, old)| &**old), &update)?;
    let id = match old {
        Some((id, old)) if *old == topic => id,
        Some((id, old)) => {
            if topic.target.read_queues > old.opened_queues {
                cx.check_memory()?;
            }
            cx.appender.check_open()?;
            if topic.slots.is_none() && old.target.active_queues() != topic.target.active_queues() {
                warn_of_reordering(&topic.name, cx.catalog());
            }
            stage_topic(id, topic, cx)?
        }
        None => stage_new_topic(topic, caller, cx)?,
    };
    if let Some(retention) = retention {
        cx.stage(id, CatalogChange::TopicRetention(retention.map(milliseconds)));
    }
    let Some(labels) = update.labels else { return Ok(()) };
    let old = cx.catalog().labels(id);
    let message_type = labels.message_type.or(old.message_type.clone()).filter(|kind| !kind.is_empty());
    let labels = TopicLabels { message_type, ..labels };
    if labels != old {
        cx.appender.check_open()?;
        cx.stage(id, CatalogChange::TopicLabels(labels));
    }
    Ok(())
}

pub fn retention_status(id: TopicId, cx: &Context) -> RetentionStatus {
    let (log, own) = (&cx.shared.log, cx.catalog().topic_retentions().get(&id));
    let holder = log.longest_kept_topic().filter(|_| !log.tier.is_on());
    RetentionStatus {
        ms: milliseconds(own.copied().unwrap_or(log.retention().age)),
        is_own: own.is_some(),
        broker_ms: milliseconds(log.retention().age),
        has_tier: log.tier.is_on(),
        log_held_by: holder.and_then(|id| cx.catalog().topic_by_id(id)).map(|topic| topic.name.to_string()),
        log_ms: milliseconds(log.longest_retention()),
    }
}

fn milliseconds(time: Duration) -> u64 {
    time.as_millis().try_into().unwrap_or(u64::MAX)
}

/// The topic counts against its creator's quota, unless it is a group's.
fn stage_new_topic(topic: Topic, caller: &Caller, cx: &mut Context) -> Result<TopicId> {
    cx.check_memory()?;
    cx.appender.check_open()?;
    let mut creator = None;
    let is_a_groups =
        names::group_of_topic(&topic.name).is_some_and(|group| cx.catalog().group(group).is_some());
    if let Some(principal) = caller.0.as_ref().filter(|_| !is_a_groups) {
        principal.check_quota(Quota::Topics, cx.catalog().tenants().created_topics(principal.name()))?;
        let record = CatalogChange::TopicCreator(principal.name().clone());
        // Without a quota, the record is no reason to raise the level and so to rule out going back to an older release.
        if principal.account.quota(Quota::Topics).is_some() {
            cx.raise_format_level(record.format_level())?;
        }
        creator = Some(record).filter(|it| it.format_level() <= cx.catalog().format_level());
    }
    let id = cx.catalog().next_topic_id(topic.slots.is_some());
    let id = id.ok_or_else(|| ErrorKind::OverLimit.because("every topic id has been used"))?;
    stage_topic(id, topic, cx)?;
    if let Some(record) = creator {
        cx.stage(id, record);
    }
    Ok(id)
}

fn stage_topic(id: TopicId, topic: Topic, cx: &mut Context) -> Result<TopicId> {
    if topic.perm & HIDE_MASK != 0 {
        cx.raise_format_level(2)?;
    }
    cx.stage(id, CatalogChange::Topic(topic));
    Ok(id)
}

fn warn_of_reordering(topic: &str, catalog: &Catalog) {
    for group in catalog.subscribers(topic).filter(|group| group.takes_locks) {
        let group = &*group.name;
        tracing::warn!(
            topic,
            group,
            "resizing a topic that is not ordered can reorder an orderly group's keys"
        );
    }
}

/// What the update makes of the topic.
fn updated(old: Option<&Topic>, update: &TopicUpdate) -> Result<Topic> {
    let name = &update.name;
    let slots = match (old, update.kind) {
        (None, TopicUpdateKind::Resize | TopicUpdateKind::Edit { .. }) => {
            return Err(RequestError::no_topic(name));
        }
        (Some(old), TopicUpdateKind::Edit { perm }) => {
            return Ok(Topic {
                perm: perm.map_or(old.perm, |perm| perm | old.perm & HIDE_MASK),
                ..old.clone()
            });
        }
        (Some(old), TopicUpdateKind::CreateOrdered { slots }) if old.slots != Some(slots) => {
            let kind = old.slots.map_or("is not ordered".into(), |slots| format!("has {slots} slots"));
            return Err(ErrorKind::Invalid
                .because(format!("topic {name} exists already and {kind}, which cannot change")));
        }
        (_, TopicUpdateKind::CreateOrdered { slots }) => Some(slots),
        _ => old.and_then(|old| old.slots),
    };
    let (mut target, hidden) = split_zero_counts(old, update.target);
    if let Some(slots) = slots {
        let queues = target.read_queues;
        if queues > slots {
            let remark = format!("ordered topic {name} has {slots} slots, so it cannot have {queues} queues");
            return Err(ErrorKind::Invalid.because(remark));
        }
        target.write_queues = queues;
    }
    let perm = match update.kind {
        TopicUpdateKind::Put { perm } => perm | hidden,
        _ => old.map_or(PERM_DEFAULT, |old| old.perm & !HIDE_MASK),
    };
    Ok(match old {
        Some(old) => Topic { perm, ..old.retarget(target) },
        None => Topic::new(name.clone(), perm, target, slots),
    })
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
