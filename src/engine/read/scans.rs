//! One shard's part in each kind of scan: it adds its own queues, and passes the scan on.

use std::collections::BTreeSet;

use super::context::{Attempt, Done, ReadContext, Unready};
use crate::engine::api::{GroupQuery, ResetTarget};
use crate::engine::mailbox::{
    CoordinatorMessage, FIRST_SHARD, GroupProgressScan, Mailbox, MetricsScan, ProgressRow, ShardMessage,
    TimeSearch, TopicScan,
};
use crate::engine::session::Permit;
use crate::engine::shared::Shared;
use crate::engine::tracker::ResizeWatch;
use crate::log::{Miss, QueueKey};
use crate::model::{ErrorKind, Name, QueueOffset, RequestError, Result};
use crate::state::{Catalog, Extent, QueueSnapshot, Queues, State, reader};

/// What a row of a group's scan takes, with its part of the response.
const ROW_BYTES: usize = 384;
/// The most rows of all groups together that fit in a response.
const ALL_ROWS_MAX: usize = 1 << 16;

pub fn visit_topic(
    mut scan: Box<TopicScan>,
    queues: &Queues,
    resizes: &ResizeWatch,
    shared: &Shared,
    mailbox: &mut Mailbox,
) {
    scan.offset_room = scan.offset_room.min(shared.budget.offsets_max.saturating_sub(queues.offset_count()));
    for (id, snapshot) in (0..).zip(&mut scan.queues) {
        let key = QueueKey { topic: scan.topic, queue: id };
        if mailbox.owner(key) != mailbox.shard {
            continue;
        }
        let queue = queues.get(key);
        let Extent { min_offset, max_offset, first_store_ms, last_store_ms } = queue.extent();
        *snapshot =
            QueueSnapshot { min_offset, max_offset, first_store_ms, last_store_ms, ..Default::default() };
        if !scan.goal.wants_only_ends() {
            let offsets = queue.durable_offsets();
            snapshot.offsets = offsets
                .map(|(group, offset)| (group.clone(), resizes.reached(key, &group, offset)))
                .collect();
            snapshot.pulls = resizes.pulls(key);
        }
    }
    match mailbox.next_shard() {
        Some(next) => mailbox.send(next, ShardMessage::TopicScan(scan)),
        None => mailbox.tell_coordinator(CoordinatorMessage::TopicScanned(scan)),
    }
}

pub fn visit_metrics(
    mut scan: Box<MetricsScan>,
    State { queues, leases, .. }: &State,
    catalog: &Catalog,
    shared: &Shared,
    mailbox: &mut Mailbox,
) {
    scan.survey.overview.offsets.count += queues.offset_count();
    scan.survey.overview.offsets.limit += shared.budget.offsets_max;
    for (key, queue) in queues.iter() {
        let Some(topic) = catalog.topic_by_id(key.topic) else { continue };
        let retained = queue.max_offset().count_from(queue.min_offset());
        let messages = scan.survey.messages.entry(key.topic).or_default();
        messages.stored += queue.max_offset().0;
        messages.retained += retained;
        if key.queue < topic.read_queues {
            messages.routed += retained;
            for (group, offset) in queue.offsets().filter(|(name, _)| !reader::is_member(name)) {
                let consumed = scan.survey.consumed.entry(group.clone()).or_default();
                let reached = offset.max(queue.min_offset());
                let acknowledged = leases.window(key, group).map_or(0, |window| window.settled_from(reached));
                *consumed.entry(key.topic).or_default() +=
                    reached.count_from(queue.min_offset()) + acknowledged;
            }
        }
    }
    match mailbox.next_shard() {
        Some(next) => mailbox.send(next, ShardMessage::MetricsScan(scan)),
        None => mailbox.tell_coordinator(CoordinatorMessage::MetricsScanned(scan)),
    }
}

/// This scan runs as a read, because it may have to wait for the index. `permit` grows with its rows.
pub fn visit_group(scan: &mut GroupProgressScan, permit: &mut Permit, cx: &mut ReadContext) -> Attempt<Done> {
    let next_shard = cx.mailbox.next_shard();
    if scan.is_first_pass {
        scan.topics.extend(cx.queues.read_by(&scan.group).map(|key| key.topic));
        scan.is_first_pass = next_shard.is_some();
        return Err(Unready::Elsewhere(next_shard.unwrap_or(FIRST_SHARD)));
    }
    let first_row = match scan.next_row {
        Some(row) => row,
        None => add_rows(scan, permit, cx)?,
    };
    for index in first_row..scan.rows.len() {
        scan.next_row = Some(index);
        complete_row(&mut scan.rows[index], scan.query, &mut scan.search, cx)?;
    }
    scan.next_row = None;
    if let Some(next) = next_shard {
        return Err(Unready::Elsewhere(next));
    }
    let mut scan =
        std::mem::replace(scan, GroupProgressScan::new(Name::default(), scan.query, BTreeSet::new()));
    scan.rows.sort_unstable_by(|a, b| (&a.group, a.key).cmp(&(&b.group, b.key)));
    Ok(Done::ToCoordinator(Box::new(|reply_to| CoordinatorMessage::GroupScanned(reply_to, scan))))
}

/// Adds a row for each of this shard's queues, and returns the index of the first.
fn add_rows(scan: &mut GroupProgressScan, permit: &mut Permit, cx: &ReadContext) -> Result<usize> {
    // A scan's size is not known when it is admitted.
    if permit.is_crowded() {
        return Err(
            ErrorKind::OverLimit.because("too many requests about large groups are under way: ask again")
        );
    }
    let first = scan.rows.len();
    let is_ours = |key: &QueueKey| cx.mailbox.owner(*key) == cx.mailbox.shard;
    if let GroupQuery::AllProgress { only_ordered } = scan.query {
        let is_wanted =
            |key: &QueueKey| is_ours(key) && (!only_ordered || cx.catalog.labels(key.topic).order);
        scan.rows.extend(
            all_progress(cx)?
                .into_iter()
                .filter(|(_, key)| is_wanted(key))
                .map(|(group, key)| row_of(group, key, cx)),
        );
    }
    for &id in &scan.topics {
        let Some(topic) = cx.catalog.topic_by_id(id) else { continue };
        // A reset covers the retired queues too, which may hold what is to be read again.
        let queue_ids = match scan.query {
            GroupQuery::Reset { queue: Some(only), .. } => only..topic.opened_queues.min(only + 1),
            GroupQuery::Reset { queue: None, .. } => 0..topic.opened_queues,
            _ => 0..topic.read_queues,
        };
        let keys = queue_ids.map(|queue| QueueKey { topic: id, queue });
        scan.rows.extend(keys.filter(is_ours).map(|key| row_of(&scan.group, key, cx)));
    }
    permit.grow((scan.rows.len() - first) * ROW_BYTES);
    if let GroupQuery::Reset { .. } = scan.query {
        let new_offsets = scan.rows[first..].iter().filter(|row| row.offset.is_none()).count();
        cx.shared.check_offset_room(cx.queues, new_offsets)?;
    }
    Ok(first)
}

/// Each group with each queue in the route that it subscribes to, or on which this shard has an offset for it.
fn all_progress<'a>(cx: &ReadContext<'a>) -> Result<BTreeSet<(&'a Name, QueueKey)>> {
    let mut pairs = BTreeSet::new();
    for group in cx.catalog.groups().map(|group| &group.settings.name) {
        for id in cx.catalog.subscribed_topics(group) {
            let queues = cx.catalog.topic_by_id(id).map_or(0, |topic| topic.read_queues);
            pairs.extend((0..queues).map(|queue| (group, QueueKey { topic: id, queue })));
            if pairs.len() > ALL_ROWS_MAX {
                return Err(too_many_rows());
            }
        }
    }
    for (key, queue) in cx.queues.iter() {
        if cx.catalog.topic_by_id(key.topic).is_some_and(|topic| key.queue < topic.read_queues) {
            pairs.extend(
                queue.offsets().filter(|(name, _)| !reader::is_member(name)).map(|(group, _)| (group, key)),
            );
        }
        if pairs.len() > ALL_ROWS_MAX {
            return Err(too_many_rows());
        }
    }
    Ok(pairs)
}

fn too_many_rows() -> RequestError {
    ErrorKind::OverLimit
        .because(format!("the groups read over {ALL_ROWS_MAX} queues: ask about one group at a time"))
}

fn row_of(group: &Name, key: QueueKey, cx: &ReadContext) -> ProgressRow {
    let (queue, pull) = (cx.queues.get(key), cx.tracker.pulls.last(key, group));
    let (offset, window) = (queue.offset(group), cx.leases.window(key, group));
    let reached = offset.unwrap_or_default().max(queue.min_offset());
    ProgressRow {
        group: group.clone(),
        key,
        min_offset: queue.min_offset(),
        max_offset: queue.max_offset(),
        offset,
        leases: window.map_or(0, |window| window.count() as u64),
        acknowledged: window.map_or(0, |window| window.settled_from(reached)),
        last_pull: pull.map(|pull| (pull.member, pull.next)),
        is_unpulled: pull.is_none() && !cx.tracker.pulls.is_full(),
        consumed_ms: 0,
        new_offset: QueueOffset::ZERO,
    }
}

/// Fills in what takes a look at the index.
fn complete_row(
    row: &mut ProgressRow,
    query: GroupQuery,
    search: &mut Option<TimeSearch>,
    cx: &mut ReadContext,
) -> Attempt<()> {
    let queue = cx.queues.get(row.key);
    match query {
        GroupQuery::Progress | GroupQuery::AllProgress { .. }
            if queue.min_offset() < row.reached() && row.reached() <= queue.max_offset() =>
        {
            row.consumed_ms = match cx.entry(row.key, row.reached() - 1) {
                // A group's lag must be known while the tier is down.
                Err(Miss::Failed(_)) if row.reached() <= queue.tail().local_offset() => 0,
                entry => entry?.store_ms,
            };
        }
        GroupQuery::Reset { to, may_skip, .. } => {
            let ProgressRow { min_offset, max_offset, .. } = *row;
            let offset = match to {
                ResetTarget::End => max_offset,
                ResetTarget::Time(time_ms) => {
                    search.get_or_insert(TimeSearch::new(time_ms, false)).find(row.key, cx)?
                }
                ResetTarget::Offset(offset) if (min_offset..=max_offset).contains(&offset) => offset,
                ResetTarget::Offset(offset) => {
                    let remark =
                        format!("offset {offset} is outside the queue's {min_offset} to {max_offset}");
                    return Err(ErrorKind::Invalid.because(remark).into());
                }
            };
            *search = None;
            row.new_offset = if may_skip { offset } else { offset.min(row.reached()) };
        }
        _ => {}
    }
    Ok(())
}
