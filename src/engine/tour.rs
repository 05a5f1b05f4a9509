//! How far one group is on each of its queues (208 and our own 9007), and where a reset puts it (222).
//!
//! A tour visits each shard in turn, waiting there for the index if it must, and ends at the coordinator.

use std::collections::BTreeSet;

use super::activity::LastPull;
use super::coordinator::Request;
use super::dispatcher::{Declined, Incoming};
use super::mailbox::Mailbox;
use super::reads::{Done, Read, ReadContext, ReadKind, Unready};
use super::search::{Boundary, store_ms};
use super::session::{Pool, ReplyTo};
use crate::log::{QueueKey, TopicId};
use crate::model::{ErrorKind, Name, QueueOffset, RequestError, names};
use crate::state::Catalog;
use crate::state::topic::Topic;
use crate::wire::admin::named_topics;
use crate::wire::code::request;
use crate::wire::header::Fields;
use crate::wire::pull::consumer_group;

/// A row, and its part of the answer.
const ROW_BYTES: usize = 384;

pub struct GroupProgressScan {
    pub group: Name,
    pub purpose: Purpose,
    topics: BTreeSet<TopicId>,
    /// The shards are visited twice, first for the topics on which the group has offsets.
    pub finds_topics: bool,
    is_finding: bool,
    pub rows: Vec<Row>,
    /// On the shard in hand: the rows before this one are complete.
    next_row: Option<usize>,
    boundary: Option<Boundary>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Progress,
    Status,
    /// The coordinator's own look for faults.
    Patrol,
    Reset {
        to: Destination,
        queue: Option<u32>,
        may_skip: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Destination {
    Time(i64),
    End,
    Offset(QueueOffset),
}

pub struct Row {
    pub key: QueueKey,
    pub min_offset: QueueOffset,
    pub max_offset: QueueOffset,
    pub offset: Option<QueueOffset>,
    pub pull: Option<LastPull>,
    /// It is certain that nobody pulls it.
    pub is_unpulled: bool,
    /// For request 208: when the last message that the group consumed was stored, or 0.
    pub consumed_ms: i64,
    /// For a reset.
    pub new_offset: QueueOffset,
}

impl Row {
    /// What is retained of the group's place.
    pub fn reached(&self) -> QueueOffset {
        self.offset.unwrap_or_default().clamp(self.min_offset, self.max_offset)
    }
}

pub fn accept(incoming: &mut Incoming<'_>) -> Result<(), Declined> {
    let (fields, catalog) = (&incoming.header.fields, incoming.catalog);
    let find = |name| catalog.topic(name).map(|(id, _)| id).ok_or_else(|| RequestError::no_topic(name));
    let tour = match incoming.header.code {
        request::RESET_OFFSETS => {
            let group = names::check_group(fields.field("group").text()?)?;
            GroupProgressScan::new(
                group.into(),
                decode_reset(fields)?,
                [find(fields.field("topic").text()?)?].into(),
            )
        }
        code => {
            let purpose = if code == request::GROUP_PROGRESS { Purpose::Progress } else { Purpose::Status };
            let mut named = named_topics(fields).peekable();
            match (consumer_group(fields)?.into(), named.peek()) {
                (group, None) => GroupProgressScan {
                    finds_topics: true,
                    is_finding: true,
                    ..GroupProgressScan::subscribed(group, purpose, catalog)
                },
                // A topic may live on other brokers only.
                (group, Some(_)) => {
                    GroupProgressScan::new(group, purpose, named.filter_map(|name| find(name).ok()).collect())
                }
            }
        }
    };
    let reply_to = incoming.reply_to(Pool::Reads, size_of::<Read>() + 16 * tour.topics.len())?;
    incoming.mailbox.read_on(0, reply_to, ReadKind::GroupProgressScan(tour));
    Ok(())
}

fn decode_reset(fields: &Fields) -> Result<Purpose, RequestError> {
    let queue = u32::try_from(fields.field("queueId").number_or(-1i32)?).ok();
    let offset = u64::try_from(fields.field("offset").number_or(-1i64)?).ok().filter(|_| queue.is_some());
    let to = match (offset, fields.field("timestamp").number()?) {
        (Some(offset), _) => Destination::Offset(QueueOffset(offset)),
        (None, -1) => Destination::End,
        (None, time_ms) => Destination::Time(time_ms),
    };
    // Tools that name a queue never set the flag.
    Ok(Purpose::Reset { to, queue, may_skip: fields.field("isForce").flag_or(true)? || queue.is_some() })
}

impl GroupProgressScan {
    fn new(group: Name, purpose: Purpose, topics: BTreeSet<TopicId>) -> GroupProgressScan {
        GroupProgressScan {
            group,
            purpose,
            topics,
            finds_topics: false,
            is_finding: false,
            rows: Vec::new(),
            next_row: None,
            boundary: None,
        }
    }

    /// Of the topics that the group subscribes to. A broadcast group has no place in any.
    pub fn subscribed(group: Name, purpose: Purpose, catalog: &Catalog) -> GroupProgressScan {
        let known = catalog.group(&group).filter(|group| !group.settings.is_broadcast);
        let names = known.iter().flat_map(|group| group.subscriptions.keys());
        let topics = names.filter_map(|name| catalog.topic(name)).map(|(id, _)| id).collect();
        GroupProgressScan::new(group, purpose, topics)
    }

    pub fn attempt(
        &mut self,
        reply_to: &mut ReplyTo,
        cx: &mut ReadContext<'_>,
        mailbox: &Mailbox,
    ) -> Result<Done, Unready> {
        let next_shard = (mailbox.shard + 1) % mailbox.shards();
        if self.is_finding {
            self.topics.extend(cx.queues.read_by(&self.group).map(|key| key.topic));
            self.is_finding = next_shard > 0;
            return Err(Unready::Elsewhere(next_shard));
        }
        let first_row = match self.next_row {
            Some(row) => row,
            None => self.add_rows(reply_to, cx, mailbox)?,
        };
        for index in first_row..self.rows.len() {
            self.next_row = Some(index);
            self.complete(index, cx)?;
        }
        self.next_row = None;
        if next_shard > 0 {
            return Err(Unready::Elsewhere(next_shard));
        }
        let mut tour =
            std::mem::replace(self, GroupProgressScan::new(Name::default(), self.purpose, BTreeSet::new()));
        tour.rows.sort_unstable_by_key(|row| row.key);
        Ok(Done::ToCoordinator(Box::new(|reply_to| Request::Toured(reply_to, tour))))
    }

    /// Adds this shard's queues, and returns the index of the first.
    fn add_rows(
        &mut self,
        reply_to: &mut ReplyTo,
        cx: &ReadContext<'_>,
        mailbox: &Mailbox,
    ) -> Result<usize, RequestError> {
        let (first, only) =
            (self.rows.len(), if let Purpose::Reset { queue, .. } = self.purpose { queue } else { None });
        // A tour's size is not known when it is admitted.
        if reply_to.permit.is_crowded() {
            return Err(
                ErrorKind::OverLimit.because("too many requests about large groups are under way: ask again")
            );
        }
        for &topic in &self.topics {
            // A reset covers the retired queues too, which may hold what is to be read again.
            let is_reset = matches!(self.purpose, Purpose::Reset { .. });
            let count = |topic: &Topic| if is_reset { topic.opened_queues } else { topic.read_queues };
            let queues = 0..cx.catalog.topic_by_id(topic).map_or(0, |topic| count(topic));
            let keys = queues
                .filter(|&queue| only.is_none_or(|only| only == queue))
                .map(|queue| QueueKey { topic, queue });
            self.rows.extend(keys.filter(|&key| mailbox.owner(key) == mailbox.shard).map(|key| {
                let (queue, pull) = (cx.queues.get(key), cx.activity.last_pull(key, &self.group));
                let (min_offset, max_offset, offset) =
                    (queue.min_offset(), queue.max_offset(), queue.offset(&self.group));
                let is_unpulled = pull.is_none() && !cx.activity.is_full();
                Row {
                    key,
                    min_offset,
                    max_offset,
                    offset,
                    pull,
                    is_unpulled,
                    consumed_ms: 0,
                    new_offset: QueueOffset::ZERO,
                }
            }));
        }
        reply_to.permit.grow((self.rows.len() - first) * ROW_BYTES);
        if let Purpose::Reset { .. } = self.purpose {
            let new = self.rows[first..].iter().filter(|row| row.offset.is_none()).count();
            cx.shared.check_offset_room(cx.queues, new)?;
        }
        Ok(first)
    }

    fn complete(&mut self, index: usize, cx: &mut ReadContext<'_>) -> Result<(), Unready> {
        let row = &mut self.rows[index];
        let queue = cx.queues.get(row.key);
        match self.purpose {
            Purpose::Progress if (queue.min_offset() + 1..=queue.max_offset()).contains(&row.reached()) => {
                row.consumed_ms = store_ms(row.key, row.reached() - 1, cx)?;
            }
            Purpose::Reset { to, may_skip, .. } => {
                let offset = match to {
                    Destination::End => row.max_offset,
                    Destination::Time(time_ms) => {
                        self.boundary.get_or_insert(Boundary::new(time_ms, false)).find(row.key, cx)?
                    }
                    Destination::Offset(offset) if (row.min_offset..=row.max_offset).contains(&offset) => {
                        offset
                    }
                    Destination::Offset(offset) => {
                        let remark = format!(
                            "offset {offset} is outside the queue's {} to {}",
                            row.min_offset, row.max_offset
                        );
                        return Err(ErrorKind::Invalid.because(remark).into());
                    }
                };
                (row.new_offset, self.boundary) =
                    (if may_skip { offset } else { offset.min(row.reached()) }, None);
            }
            _ => {}
        }
        Ok(())
    }
}
