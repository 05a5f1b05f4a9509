//! What a queue's owner notes of its pulls while their topic is resized.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Instant;

use crate::log::QueueKey;
use crate::model::{Name, Phase, QueueOffset};
use crate::state::ownership::QueueOwnership;
use crate::state::{Catalog, ConnectionId};

const PULLS_MAX: usize = 1 << 18;

/// One shard's evidence for the resizer, which collects it with a topic scan.
#[derive(Default)]
pub struct ResizeWatch {
    pub ownership: QueueOwnership,
    /// When each member last pulled each queue that waits for readers.
    pulls: BTreeMap<(QueueKey, Name, ConnectionId), Instant>,
    /// In each retiring queue, the offsets from a group's own on that hold nothing for that group.
    unwanted: BTreeMap<(QueueKey, Name), Range<QueueOffset>>,
}

impl ResizeWatch {
    pub fn handle_catalog(&mut self, before: &Catalog, after: &Catalog, now: Instant) {
        for topic in before.resizing().chain(after.resizing()) {
            self.ownership.unsettle(topic, now);
        }
    }

    pub fn note_pull(
        &mut self,
        catalog: &Catalog,
        key: QueueKey,
        group: &Name,
        member: ConnectionId,
        now: Instant,
    ) {
        if awaits_readers(catalog, key) && self.pulls.len() < PULLS_MAX {
            self.pulls.insert((key, group.clone(), member), now);
        }
    }

    pub fn expire(&mut self, catalog: &Catalog, now: Instant) {
        for topic in catalog.resizing() {
            self.ownership.unsettle(topic, now);
        }
        self.ownership.expire(now);
        self.unwanted.retain(|(key, _), _| catalog.resizing().any(|topic| topic == key.topic));
        self.pulls.retain(|(key, ..), _| awaits_readers(catalog, *key));
    }

    pub fn note_unwanted(&mut self, key: QueueKey, group: &Name, offsets: Range<QueueOffset>) {
        if !offsets.is_empty() {
            self.unwanted.insert((key, group.clone()), offsets);
        }
    }

    /// How far a group with this offset has got in effect, counting the messages after it that it does not want.
    pub fn reached(&self, key: QueueKey, group: &Name, offset: QueueOffset) -> QueueOffset {
        match self.unwanted.get(&(key, group.clone())) {
            Some(run) if run.contains(&offset) => run.end,
            _ => offset,
        }
    }

    /// The members that have pulled a new queue, each with its group and the time.
    pub fn pulls(&self, key: QueueKey) -> Vec<(Name, ConnectionId, Instant)> {
        let from_here = self.pulls.range((key, Name::default(), ConnectionId(0))..);
        let ours = from_here.take_while(|((other, ..), _)| *other == key);
        ours.map(|((_, group, member), at)| (group.clone(), *member, *at)).collect()
    }
}

fn awaits_readers(catalog: &Catalog, key: QueueKey) -> bool {
    let Some(topic) = catalog.topic_by_id(key.topic) else { return false };
    topic.phase() == Phase::AwaitingReaders && topic.changing_queues().contains(&key.queue)
}
