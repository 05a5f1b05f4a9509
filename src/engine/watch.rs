//! What a queue's owner notes of its pulls while a topic is resized. None of it is logged.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Instant;

use super::reads::Reads;
use crate::log::QueueKey;
use crate::model::topic_status::Phase;
use crate::model::{Name, QueueOffset};
use crate::state::Catalog;
use crate::state::members::ConnectionId;
use crate::state::ownership::QueueOwnership;

const SIGHTINGS_MAX: usize = 1 << 18;

#[derive(Default)]
pub struct Watch {
    pub ownership: QueueOwnership,
    /// When each member last pulled each queue that waits for readers.
    sightings: BTreeMap<(QueueKey, Name, ConnectionId), Instant>,
    /// In each retiring queue, the offsets from a group's own on that hold nothing for it.
    unwanted: BTreeMap<(QueueKey, Name), Range<QueueOffset>>,
}

impl Watch {
    pub fn handle_catalog(&mut self, before: &Catalog, after: &Catalog, reads: &mut Reads, now: Instant) {
        before.resizing().chain(after.resizing()).for_each(|topic| self.ownership.unsettle(topic, now));
        // Their held pulls must end sooner than they were going to.
        after.resizing().for_each(|topic| reads.wake_topic(topic));
    }

    pub fn handle_pull(
        &mut self,
        catalog: &Catalog,
        key: QueueKey,
        group: &Name,
        member: ConnectionId,
        now: Instant,
    ) {
        if awaits_readers(catalog, key) && self.sightings.len() < SIGHTINGS_MAX {
            self.sightings.insert((key, group.clone(), member), now);
        }
    }

    pub fn handle_second(&mut self, catalog: &Catalog, now: Instant) {
        catalog.resizing().for_each(|topic| self.ownership.unsettle(topic, now));
        self.ownership.expire(now);
        self.unwanted.retain(|(key, _), _| catalog.resizing().any(|topic| topic == key.topic));
        self.sightings.retain(|(key, ..), _| awaits_readers(catalog, *key));
    }

    pub fn note_unwanted(&mut self, key: QueueKey, group: &Name, offsets: Range<QueueOffset>) {
        if !offsets.is_empty() {
            self.unwanted.insert((key, group.clone()), offsets);
        }
    }

    /// How far a group with this offset has got in effect.
    pub fn reached(&self, key: QueueKey, group: &Name, offset: QueueOffset) -> QueueOffset {
        self.unwanted
            .get(&(key, group.clone()))
            .filter(|run| run.contains(&offset))
            .map_or(offset, |run| run.end)
    }

    pub fn pulls(&self, key: QueueKey) -> Vec<(Name, ConnectionId, Instant)> {
        let from_here = self.sightings.range((key, Name::default(), ConnectionId(0))..);
        let ours = from_here.take_while(|((other, ..), _)| *other == key);
        ours.map(|((_, group, member), at)| (group.clone(), *member, *at)).collect()
    }
}

fn awaits_readers(catalog: &Catalog, key: QueueKey) -> bool {
    let topic = catalog.topic_by_id(key.topic).filter(|topic| topic.phase() == Phase::AwaitingReaders);
    topic.is_some_and(|topic| topic.changing_queues().contains(&key.queue))
}
