//! From a time to an offset (29), and a queue's earliest store time (32).

use std::ops::Range;

use super::intake::{Declined, Incoming};
use super::offsets::{find_queue, served};
use super::peer::{Pool, Ticket};
use super::post::Hop;
use super::reads::{Read, ReadKind, Sources, Unready};
use crate::log::QueueKey;
use crate::log::reader::Miss;
use crate::wire::code::{request, response};
use crate::wire::command::Command;
use crate::wire::pull::QueueName;

pub enum Search {
    EarliestTime,
    Offset {
        time_ms: i64,
        /// The last message stored at or before the time, instead of the first at or after it.
        is_upper: bool,
        /// What a binary search has narrowed it to, kept across waits for the disk.
        candidates: Range<u64>,
    },
}

pub fn accept(incoming: &mut Incoming<'_>) -> Result<(), Declined> {
    let fields = &incoming.header.fields;
    let key = find_queue(incoming.catalog, QueueName::decode(fields)?)?;
    let search = match incoming.header.code {
        request::EARLIEST_STORE_TIME => Search::EarliestTime,
        _ => Search::Offset {
            time_ms: fields.field("timestamp").number()?,
            is_upper: fields
                .field("boundaryType")
                .value
                .is_some_and(|kind| kind.eq_ignore_ascii_case("upper")),
            candidates: 0..u64::MAX,
        },
    };
    let ticket = incoming.ticket(Pool::Reads, size_of::<Read>())?;
    let read = Box::new(Read { ticket, key, kind: ReadKind::Search(search) });
    incoming.post.send(incoming.post.owner(key), Hop::Read(read));
    Ok(())
}

impl Search {
    pub fn attempt(
        &mut self,
        ticket: &Ticket,
        key: QueueKey,
        sources: &mut Sources<'_>,
    ) -> Result<Vec<u8>, Unready> {
        served(sources.catalog, key)?;
        let queue = sources.queues.get(key);
        let mut store_ms = |offset| -> Result<i64, Miss> {
            sources.reader.locate(key, queue.tail(), offset..offset + 1, sources.entries)?;
            Ok(sources.entries[0].store_ms)
        };
        let (name, value) = match self {
            Search::EarliestTime if queue.floor() == queue.end() => ("timestamp", -1),
            Search::EarliestTime => ("timestamp", store_ms(queue.floor())?),
            Search::Offset { time_ms, is_upper, candidates } => {
                *candidates = candidates.start.max(queue.floor())..candidates.end.min(queue.end());
                while !candidates.is_empty() {
                    let middle = candidates.start.midpoint(candidates.end);
                    let stored_ms = store_ms(middle)?;
                    if stored_ms < *time_ms || (*is_upper && stored_ms == *time_ms) {
                        candidates.start = middle + 1;
                    } else {
                        candidates.end = middle;
                    }
                }
                ("offset", candidates.start.saturating_sub(u64::from(*is_upper)).max(queue.floor()) as i64)
            }
        };
        let mut out = Vec::new();
        Command::answer(&mut out, response::SUCCESS, ticket.opaque.unwrap_or(0)).number(name, value).finish();
        Ok(out)
    }
}
