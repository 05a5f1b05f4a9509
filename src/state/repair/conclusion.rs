//! Compares the state with what the log still holds, and writes the records that make the two agree.

use std::collections::BTreeSet;
use std::fmt;

use serde::Serialize;

use super::{RepairState, is_among};
use crate::log::index::{Gap, Runs, Tail};
use crate::log::recovery::Replay;
use crate::log::repair::{Conclusion, Ending, Repairable};
use crate::log::{ApplyError, Position, QueueKey, Segment, Snapshot, TopicId, record};
use crate::model::{Name, QueueOffset};
use crate::state::change::{CatalogChange, Lost, PendingChange, QueueBound, QueueChange};

#[derive(Debug, Default)]
pub struct Losses {
    /// All that retention has not passed, those of earlier repairs included.
    pub offsets: Vec<LostOffsets>,
    /// The ids of timers, retries and half messages.
    pub pending: Vec<Position>,
    /// Those whose settings had to be made up.
    pub topics: BTreeSet<Name>,
}

/// One line for the broker's log, which names only the first few runs of offsets.
impl fmt::Display for Losses {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (skipped, lost): (Vec<_>, Vec<_>) = self.offsets.iter().partition(|it| it.is_precaution);
        for LostOffsets { topic, queue, first, last, .. } in lost.iter().take(16) {
            write!(f, "offsets {first} to {last} of {topic} queue {queue}; ")?;
        }
        write!(
            f,
            "runs of offsets lost in all: {}; queues that skip offsets as a precaution: {}; pending messages lost: {}; \
             topics whose settings are guessed: {}",
            lost.len(),
            skipped.len(),
            self.pending.len(),
            self.topics.len()
        )
    }
}

#[derive(Debug, Serialize)]
pub struct LostOffsets {
    pub topic: Name,
    pub queue: u32,
    pub first: QueueOffset,
    pub last: QueueOffset,
    /// They are at the queue's end, and given up in case any of them was acknowledged.
    pub is_precaution: bool,
}

impl RepairState {
    pub(super) fn sum_up(&mut self, ending: &Ending<'_>) -> Result<Conclusion, ApplyError> {
        let orphans = std::mem::take(&mut self.orphans).into_values();
        self.state.pending_mut().revive(orphans.filter(|(_, item)| !self.ended.contains(&item.id)).collect());
        let before = self.snapshot();
        let mut records = self.state.open_epoch(ending.epoch.0, ending.epoch.1);
        let (opening_bytes, is_front_gone) = (records.len(), ending.start > self.log_start());

        let topics: Vec<_> = self.catalog().topics().map(|(id, topic)| (id, topic.clone())).collect();
        for (id, topic) in topics {
            for queue in 0..topic.opened_queues {
                self.sum_up_queue(QueueKey { topic: id, queue }, &topic.name, is_front_gone, &mut records);
            }
        }
        if self.has_made_up {
            self.tombstone_strays(&mut records);
        }
        let items = self.state.pending_mut().tables().into_iter().flat_map(|it| it.below(Position(u64::MAX)));
        for item in items.filter(|it| it.position < ending.start || is_among(ending.removed, it.position)) {
            PendingChange::Dropped(item.id).encode(TopicId::NONE, &mut records);
            self.losses.pending.push(item.id);
        }
        if is_front_gone {
            CatalogChange::LogStart(ending.start).encode(TopicId::NONE, &mut records);
        }
        let (opening, news) = records.split_at(opening_bytes);
        record::iter(opening, Position(0)).try_for_each(|record| self.load(&record))?;
        let opened = self.snapshot();
        record::iter(news, Position(0)).try_for_each(|record| self.load(&record))?;
        let after = self.snapshot();
        let has_news = self.has_made_up || records.len() > opening_bytes;
        Ok(Conclusion { records, before, is_redundant: after == opened, after, has_news })
    }

    fn sum_up_queue(&mut self, key: QueueKey, name: &Name, is_front_gone: bool, records: &mut Vec<u8>) {
        let (queue, found) = (self.state.queues.get(key), self.found.remove(&key).unwrap_or_default());
        let (min_offset, max_offset, store_ms) =
            (queue.min_offset(), queue.max_offset(), queue.last_store_ms());
        let spare = self.messages_max - self.accounted.get(&key).unwrap_or(&0);
        let at_end = Gap { from: found.end.min(max_offset), to: max_offset + spare, store_ms };
        let gaps =
            found.gaps.into_iter().chain([at_end]).map(|gap| Gap { from: gap.from.max(min_offset), ..gap });

        let mut all = Tail::at(QueueOffset::MAX);
        queue.tail().gaps().iter().for_each(|&gap| all.lose(gap));
        for gap @ Gap { from, to, store_ms } in gaps.filter(|gap| gap.from < gap.to) {
            // The replay's own gaps are logged too, so that the log says all that the checkpoints do.
            let is_known = all.gap_from(from).is_some_and(|known| known.from <= from && to <= known.to);
            if !is_known || self.has_made_up {
                QueueChange::Lost(Lost { queue: key.queue, from, to, store_ms }).encode(key.topic, records);
            }
            all.lose(gap);
        }
        for gap in all.gaps() {
            let parts = [
                (gap.from.max(min_offset), gap.to.min(max_offset), false),
                (gap.from.max(max_offset), gap.to, true),
            ];
            let parts = parts.into_iter().filter(|(from, to, _)| from < to);
            self.losses.offsets.extend(parts.map(|(first, to, is_precaution)| LostOffsets {
                topic: name.clone(),
                queue: key.queue,
                first,
                last: to - 1,
                is_precaution,
            }));
        }
        if let Some(first) = all.gaps().first().filter(|first| is_front_gone && first.from <= min_offset) {
            QueueChange::MinOffset(QueueBound { queue: key.queue, offset: first.to })
                .encode(key.topic, records);
        }
    }

    /// Removes the queues of topics that nothing names any more, and keeps their ids from being used again.
    fn tombstone_strays(&self, records: &mut Vec<u8>) {
        let catalog = self.catalog();
        let is_known = |id| catalog.topic_by_id(id).is_some() || catalog.deleting().contains_key(&id);
        for (key, queue) in self.state.queues.iter().filter(|(key, _)| !is_known(key.topic)) {
            QueueChange::Tombstone(QueueBound { queue: key.queue, offset: queue.max_offset() })
                .encode(key.topic, records);
            CatalogChange::TopicDeleted(()).encode(key.topic, records);
        }
    }

    fn snapshot(&mut self) -> Vec<u8> {
        self.forget();
        let (mut records, _) = self.state.queues.snapshot(Segment(Position(0)));
        self.catalog().snapshot(&mut records);
        let state = Box::new(|| records);
        let share = Snapshot { boundary: Position(0), shares: 1, epoch: 0, state, runs: Runs::default() };
        (self.state.pending_mut().freeze().add_to(share).state)()
    }
}
