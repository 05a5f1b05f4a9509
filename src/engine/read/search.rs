//! Searches by store time: for an offset, for a queue's earliest store time, and for the broker's.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use super::consumption;
use super::context::{Attempt, Done, ReadContext, Unready};
use crate::engine::api::Response;
use crate::engine::mailbox::{CoordinatorMessage, Search, TimeSearch};
use crate::engine::shared::live_topic;
use crate::log::{JUMP_MS_MIN, Miss, Position, QueueKey};
use crate::model::QueueOffset;
use crate::state::ConnectionId;

impl Search {
    pub fn attempt(&mut self, connection: ConnectionId, cx: &mut ReadContext) -> Attempt<Done> {
        match self {
            Search::FirstStoreTime(key) => {
                live_topic(cx.catalog, *key)?;
                let queue = cx.queues.get(*key);
                let is_empty = queue.min_offset() == queue.max_offset();
                let store_ms =
                    if is_empty { None } else { Some(cx.entry(*key, queue.min_offset())?.store_ms) };
                Ok(Done::Respond(Response::StoreTime(store_ms)))
            }
            Search::Offset(key, search) => {
                live_topic(cx.catalog, *key)?;
                let mut offset = search.find(*key, cx)?;
                if let Some(limit) = cx.tracker.starts.take_limit(*key, connection) {
                    offset = offset.min(limit.by_time.max(cx.queues.get(*key).min_offset()));
                }
                Ok(Done::Respond(Response::Offset(offset)))
            }
            Search::Entries(key, offsets) => {
                live_topic(cx.catalog, *key)?;
                let queue = cx.queues.get(*key);
                let (held, mut entries) = (queue.min_offset()..queue.max_offset(), Vec::new());
                if held.contains(&offsets.start) {
                    for offset in offsets.start.onwards().take_while(|&it| it < offsets.end.min(held.end)) {
                        entries.push(cx.entry(*key, offset)?);
                    }
                }
                Ok(Done::Respond(Response::IndexEntries { held, entries }))
            }
            Search::Consumption(key, offset) => Ok(Done::Respond(consumption::of(*key, *offset, cx)?)),
            Search::OldestMessage { from, oldest_ms } => {
                let oldest_ms = find_oldest(from, oldest_ms, cx)?;
                Ok(Done::ToCoordinator(Box::new(move |reply_to| {
                    CoordinatorMessage::BrokerStatus(reply_to, oldest_ms)
                })))
            }
        }
    }
}

/// The tier settles it, or else the first index file that has a message. If none has, it is the oldest in any shard's memory.
fn find_oldest(
    from: &mut Position,
    oldest_ms: &mut Option<i64>,
    cx: &mut ReadContext,
) -> Attempt<Option<i64>> {
    let log = &cx.shared.log;
    if let oldest_ms @ 1.. = log.tier.figures.oldest_ms.load(Relaxed) {
        return Ok(Some(oldest_ms));
    }
    for segment in log.geometry.segments(log.start.get().max(*from), log.indexed.get()) {
        if let Some(oldest_ms) = cx.reader.oldest_ms(segment)? {
            return Ok(Some(oldest_ms));
        }
        *from = log.geometry.segment_end(segment.0);
    }
    *oldest_ms = cx.queues.oldest_store_ms(log.start.get()).into_iter().chain(*oldest_ms).min();
    match cx.mailbox.next_shard() {
        Some(next) => Err(Unready::Elsewhere(next)),
        None => Ok(*oldest_ms),
    }
}

impl TimeSearch {
    /// Goes on from where the last attempt had to wait for the disk.
    pub fn find(&mut self, key: QueueKey, cx: &mut ReadContext) -> Result<QueueOffset, Miss> {
        let TimeSearch { time_ms, is_upper, candidates } = self;
        let queue = cx.queues.get(key);
        *candidates = candidates.start.max(queue.min_offset())..candidates.end.min(queue.max_offset());
        let is_before = |stored_ms| stored_ms < *time_ms || (*is_upper && stored_ms == *time_ms);
        let latest_ms = cx.now.wall_ms.saturating_add(JUMP_MS_MIN).max(*time_ms);
        loop {
            bisect(key, candidates, cx, is_before)?;
            // It may have stopped at messages that were stored while the clock was ahead, and belong behind them.
            let mut rest = candidates.start..queue.max_offset();
            if rest.is_empty() || cx.entry(key, rest.start)?.store_ms <= latest_ms {
                break;
            }
            bisect(key, &mut rest, cx, |stored_ms| stored_ms > latest_ms)?;
            if rest.start == queue.max_offset() || !is_before(cx.entry(key, rest.start)?.store_ms) {
                break;
            }
            *candidates = rest.start + 1..queue.max_offset();
        }
        let found = if *is_upper { candidates.start.saturating_sub(1) } else { candidates.start };
        Ok(found.max(queue.min_offset()))
    }
}

/// Leaves `candidates` empty, at the first offset whose store time is not before.
fn bisect(
    key: QueueKey,
    candidates: &mut Range<QueueOffset>,
    cx: &mut ReadContext,
    is_before: impl Fn(i64) -> bool,
) -> Result<(), Miss> {
    while !candidates.is_empty() {
        let middle = candidates.start.midpoint(candidates.end);
        if is_before(cx.entry(key, middle)?.store_ms) {
            candidates.start = middle + 1;
        } else {
            candidates.end = middle;
        }
    }
    Ok(())
}
