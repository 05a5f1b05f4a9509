//! Tells the left-overs of a torn write from the records of a damaged frame.
//!
//! The first release's start did not zero a torn frame whose header never reached the disk. Its records can last
//! under a skip frame, intact, though their offsets have been given out again.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use crate::log::format::Record;
use crate::log::{Position, QueueKey};
use crate::model::QueueOffset;

/// The records that a repair must not keep although they are intact, because a later message has their offset.
#[derive(Default)]
pub(super) struct Stale {
    pub positions: BTreeSet<Position>,
    /// The messages that this walk has accepted from damaged frames, by rising offset.
    accepted: FxHashMap<QueueKey, Vec<(QueueOffset, Position)>>,
}

impl Stale {
    pub fn begin_walk(&mut self) {
        self.accepted.clear();
    }

    /// Notes a record that has been accepted from a damaged frame, and may yet turn out to be stale.
    pub fn accept(&mut self, record: &Record) {
        if let Some((key, offset)) = place(record) {
            self.accepted.entry(key).or_default().push((offset, record.position));
        }
    }

    /// Call with the records under an intact header. Offsets rise along the log, so an accepted record with the same or
    /// a higher offset is stale.
    pub fn handle_framed<'a>(&mut self, records: impl Iterator<Item = Record<'a>>) {
        if self.accepted.is_empty() {
            return;
        }
        for (key, offset) in records.filter_map(|record| place(&record)) {
            let accepted = self.accepted.remove(&key).unwrap_or_default();
            self.positions.extend(accepted.into_iter().filter(|it| it.0 >= offset).map(|it| it.1));
        }
    }
}

fn place(record: &Record) -> Option<(QueueKey, QueueOffset)> {
    let place = record.message().filter(|_| record.is_queued())?.place();
    Some((QueueKey { topic: record.topic, queue: place.queue_id }, place.queue_offset))
}
