//! Tells which of a queue's readers have consumed one message.

use std::collections::BTreeSet;

use super::context::ReadContext;
use crate::engine::api::{Consumption, Response};
use crate::engine::shared::live_topic;
use crate::log::QueueKey;
use crate::model::{Name, QueueOffset, Result};

const READERS_MAX: usize = 1000;

/// The readers are those with an offset in the queue, and the clustering groups that subscribe to its topic.
pub fn of(key: QueueKey, offset: QueueOffset, cx: &ReadContext) -> Result<Response> {
    let subscribers =
        cx.catalog.subscribers(&live_topic(cx.catalog, key)?.name).filter(|it| !it.is_broadcast);
    let mut readers: BTreeSet<_> = subscribers.map(|group| &group.name).collect();
    readers.extend(cx.queues.get(key).offsets().map(|(reader, _)| reader));
    let rows = readers
        .into_iter()
        .take(READERS_MAX)
        .map(|reader| (reader.clone(), of_reader(key, offset, reader, cx)));
    Ok(Response::Consumption(rows.collect()))
}

fn of_reader(key: QueueKey, offset: QueueOffset, reader: &Name, cx: &ReadContext) -> Consumption {
    let window = cx.leases.window(key, reader);
    if let Some(lease) = window.and_then(|window| window.get(offset)) {
        return Consumption::Leased(lease.attempts);
    }
    let is_acknowledged = window.is_some_and(|window| offset < window.next());
    if is_acknowledged || cx.queues.get(key).offset(reader).is_some_and(|committed| offset < committed) {
        Consumption::Consumed
    } else if cx.tracker.pulls.last(key, reader).is_some_and(|pull| offset < pull.next) {
        Consumption::Pulled
    } else {
        Consumption::Waiting
    }
}
