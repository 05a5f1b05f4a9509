//! Searches by time: for an offset (29), for a queue's earliest store time (32), and for the broker's.

use std::ops::Range;

use super::coordinator::Request;
use super::dispatcher::{Declined, Incoming};
use super::mailbox::Mailbox;
use super::offsets::{find_queue, served};
use super::reads::{Done, Read, ReadContext, ReadKind, Unready};
use super::session::{Pool, ReplyTo};
use crate::log::read::Miss;
use crate::log::{JUMP_MS_MIN, Position, QueueKey};
use crate::model::QueueOffset;
use crate::wire::code::{request, response};
use crate::wire::command::Command;
use crate::wire::pull::QueueName;

pub enum Search {
    EarliestTime(QueueKey),
    Offset(QueueKey, Boundary),
    /// For the broker's status (28). It goes through the index files from the first on, and then from shard to shard.
    OldestMessage {
        from: Position,
        oldest_ms: Option<i64>,
    },
}

/// A binary search for a time, which is kept across waits for the disk.
pub struct Boundary {
    time_ms: i64,
    /// The last message stored at or before the time, instead of the first at or after it.
    is_upper: bool,
    candidates: Range<QueueOffset>,
}

pub fn accept(incoming: &mut Incoming<'_>) -> Result<(), Declined> {
    let fields = &incoming.header.fields;
    let (shard, search) = if incoming.header.code == request::BROKER_STATUS {
        (0, Search::OldestMessage { from: Position(0), oldest_ms: None })
    } else {
        let key = find_queue(incoming.catalog, QueueName::decode(fields)?)?;
        let is_upper =
            fields.field("boundaryType").value.is_some_and(|kind| kind.eq_ignore_ascii_case("upper"));
        let search = match incoming.header.code {
            request::EARLIEST_STORE_TIME => Search::EarliestTime(key),
            _ => Search::Offset(key, Boundary::new(fields.field("timestamp").number()?, is_upper)),
        };
        (incoming.mailbox.owner(key), search)
    };
    let reply_to = incoming.reply_to(Pool::Reads, size_of::<Read>())?;
    incoming.mailbox.read_on(shard, reply_to, ReadKind::Search(search));
    Ok(())
}

/// Of a retained message.
pub fn store_ms(key: QueueKey, offset: QueueOffset, cx: &mut ReadContext<'_>) -> Result<i64, Miss> {
    cx.reader.locate(key, cx.queues.get(key).tail(), offset..offset + 1, cx.entries)?;
    Ok(cx.entries[0].store_ms)
}

impl Search {
    pub fn attempt(
        &mut self,
        reply_to: &ReplyTo,
        cx: &mut ReadContext<'_>,
        mailbox: &Mailbox,
    ) -> Result<Done, Unready> {
        let (name, value) = match self {
            Search::EarliestTime(key) => {
                let queue = served(cx.catalog, *key).map(|_| cx.queues.get(*key))?;
                (
                    "timestamp",
                    if queue.min_offset() == queue.max_offset() {
                        -1
                    } else {
                        store_ms(*key, queue.min_offset(), cx)?
                    },
                )
            }
            Search::Offset(key, boundary) => {
                served(cx.catalog, *key)?;
                let found = boundary.find(*key, cx)?;
                let limit = cx.activity.beginnings.take_limit(*key, reply_to.session().id);
                let latest = limit
                    .map_or(QueueOffset::MAX, |limit| limit.by_time.max(cx.queues.get(*key).min_offset()));
                ("offset", found.min(latest).0 as i64)
            }
            Search::OldestMessage { from, oldest_ms } => return find_oldest(from, oldest_ms, cx, mailbox),
        };
        let mut out = Vec::new();
        Command::answer(&mut out, response::SUCCESS, reply_to.opaque.unwrap_or(0))
            .number(name, value)
            .finish();
        Ok(Done::Answer(out))
    }
}

fn find_oldest(
    from: &mut Position,
    oldest_ms: &mut Option<i64>,
    cx: &mut ReadContext<'_>,
    mailbox: &Mailbox,
) -> Result<Done, Unready> {
    let log = &cx.shared.log;
    for segment in log.geometry.segments(log.start.get().max(*from), log.indexed.get()) {
        if let Some(oldest_ms) = cx.reader.oldest_ms(segment)? {
            return Ok(Done::ToCoordinator(Box::new(move |reply_to| {
                Request::Status(reply_to, Some(oldest_ms))
            })));
        }
        *from = log.geometry.segment_end(segment.0);
    }
    *oldest_ms = cx.queues.oldest_store_ms(log.start.get()).into_iter().chain(*oldest_ms).min();
    if mailbox.shard + 1 < mailbox.shards() {
        return Err(Unready::Elsewhere(mailbox.shard + 1));
    }
    let oldest_ms = *oldest_ms;
    Ok(Done::ToCoordinator(Box::new(move |reply_to| Request::Status(reply_to, oldest_ms))))
}

impl Boundary {
    pub fn new(time_ms: i64, is_upper: bool) -> Boundary {
        Boundary { time_ms, is_upper, candidates: QueueOffset::ZERO..QueueOffset::MAX }
    }

    pub fn find(&mut self, key: QueueKey, cx: &mut ReadContext<'_>) -> Result<QueueOffset, Miss> {
        let (Boundary { time_ms, is_upper, candidates }, queue) = (self, cx.queues.get(key));
        *candidates = candidates.start.max(queue.min_offset())..candidates.end.min(queue.max_offset());
        let is_before = |stored_ms| stored_ms < *time_ms || (*is_upper && stored_ms == *time_ms);
        let latest_ms = cx.now.wall_ms.saturating_add(JUMP_MS_MIN).max(*time_ms);
        loop {
            narrow(key, candidates, cx, is_before)?;
            // It may have stopped at messages that were stored while the clock was ahead, and belong behind them.
            let mut rest = candidates.start..queue.max_offset();
            if rest.is_empty() || store_ms(key, rest.start, cx)? <= latest_ms {
                break;
            }
            narrow(key, &mut rest, cx, |stored_ms| stored_ms > latest_ms)?;
            if rest.start == queue.max_offset() || !is_before(store_ms(key, rest.start, cx)?) {
                break;
            }
            *candidates = rest.start + 1..queue.max_offset();
        }
        Ok(candidates.start.saturating_sub(u64::from(*is_upper)).max(queue.min_offset()))
    }
}

/// Leaves `candidates` empty, at the first offset whose store time is not before.
fn narrow(
    key: QueueKey,
    candidates: &mut Range<QueueOffset>,
    cx: &mut ReadContext<'_>,
    is_before: impl Fn(i64) -> bool,
) -> Result<(), Miss> {
    while !candidates.is_empty() {
        let middle = candidates.start.midpoint(candidates.end);
        if is_before(store_ms(key, middle, cx)?) {
            candidates.start = middle + 1;
        } else {
            candidates.end = middle;
        }
    }
    Ok(())
}
