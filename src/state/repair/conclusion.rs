//! The last step of a repair: compares the state with the messages that the log still holds, and writes the records
//! that make the two agree.

use std::collections::BTreeSet;
use std::fmt;

use serde::Serialize;

use super::{Found, RepairState, is_among};
use crate::log::repair::{Conclusion, Ending, Repairable};
use crate::log::{
    ApplyError, Gap, Position, QueueKey, Replay, Runs, Segment, Snapshot, Tail, TopicId, record,
};
use crate::model::{Name, QueueOffset};
use crate::state::change::{CatalogChange, Lost, PendingChange, QueueBound, QueueChange};
use crate::state::pending::Table;

/// What a repair has had to give up. `kerolox log repair` prints it, and a broker that repairs its log at start logs
/// it.
#[derive(Debug, Default)]
pub struct Losses {
    /// All lost offsets that retention has not passed, including those of earlier repairs.
    pub offsets: Vec<LostOffsets>,
    /// The ids of timers, retries and half messages.
    pub pending: Vec<Position>,
    /// The topics whose settings had to be guessed.
    pub topics: BTreeSet<Name>,
}

/// One line for the broker's log, which names only the first few runs of offsets.
impl fmt::Display for Losses {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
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

/// The offsets from `first` to `last`, inclusive, of one queue, which hold no message.
#[derive(Debug, Serialize)]
pub struct LostOffsets {
    pub topic: Name,
    pub queue: u32,
    pub first: QueueOffset,
    pub last: QueueOffset,
    /// The offsets lie beyond the last known message, and are skipped in case any of them was acknowledged.
    pub is_precaution: bool,
}

impl RepairState {
    pub(super) fn sum_up(&mut self, ending: &Ending) -> Result<Conclusion, ApplyError> {
        let orphans = std::mem::take(&mut self.orphans).into_values();
        self.state.pending_mut().revive(orphans.filter(|(_, item)| !self.ended.contains(&item.id)).collect());
        let before = self.snapshot();
        let mut records = self.state.open_epoch(ending.epoch.0, ending.epoch.1);
        let opening_bytes = records.len();
        let is_front_gone = ending.start > self.log_start();

        let topics: Vec<_> = self.catalog().topics().map(|(id, topic)| (id, topic.clone())).collect();
        for (id, topic) in topics {
            for queue in 0..topic.opened_queues {
                self.sum_up_queue(QueueKey { topic: id, queue }, &topic.name, is_front_gone, &mut records);
            }
        }
        if self.has_guessed {
            self.tombstone_strays(&mut records);
        }
        let items = self.state.pending_mut().tables().into_iter().flat_map(Table::iter);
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
        let has_news = self.has_guessed || records.len() > opening_bytes;
        Ok(Conclusion { records, before, is_redundant: after == opened, after, has_news })
    }

    /// Appends a record for each run of the queue's offsets that has no message in the log, and notes it as a loss.
    /// `is_front_gone` says that the repair has raised the start of the log.
    fn sum_up_queue(&mut self, key: QueueKey, name: &Name, is_front_gone: bool, records: &mut Vec<u8>) {
        let queue = self.state.queues.get(key);
        let (min_offset, max_offset) = (queue.min_offset(), queue.max_offset());
        let Found { end, mut gaps } = self.found.remove(&key).unwrap_or_default();
        // The lost ranges after the queue's last record could have held this many more of its messages.
        let spare = self.messages_max - self.accounted.get(&key).unwrap_or(&0);
        gaps.push(Gap { from: end.min(max_offset), to: max_offset + spare, store_ms: queue.last_store_ms() });
        // The repair has not looked at the messages that are in the tier.
        let first_on_disk = min_offset.max(queue.tail().local_offset());
        let gaps = gaps.into_iter().map(|gap| Gap { from: gap.from.max(first_on_disk), ..gap });

        // This tail serves only to merge the old gaps with the new ones.
        let mut all = Tail::at(QueueOffset::MAX);
        for &gap in queue.tail().gaps() {
            all.lose(gap);
        }
        for gap @ Gap { from, to, store_ms } in gaps.filter(|gap| gap.from < gap.to) {
            // The replay's own gaps are logged too, so that the log says all that the checkpoints do.
            let is_known = all.gap_from(from).is_some_and(|known| known.from <= from && to <= known.to);
            if !is_known || self.has_guessed {
                QueueChange::Lost(Lost { queue: key.queue, from, to, store_ms }).encode(key.topic, records);
            }
            all.lose(gap);
        }
        for gap in all.gaps() {
            let known = (gap.from.max(min_offset)..gap.to.min(max_offset), false);
            let precaution = (gap.from.max(max_offset)..gap.to, true);
            for (offsets, is_precaution) in [known, precaution].into_iter().filter(|it| !it.0.is_empty()) {
                let (topic, first, last) = (name.clone(), offsets.start, offsets.end - 1);
                self.losses.offsets.push(LostOffsets { topic, queue: key.queue, first, last, is_precaution });
            }
        }
        if let Some(first) = all.gaps().first().filter(|first| is_front_gone && first.from <= min_offset) {
            let bound = QueueBound { queue: key.queue, offset: first.to };
            QueueChange::MinOffset(bound).encode(key.topic, records);
        }
    }

    /// Removes the queues of topics that the catalog does not know, and keeps those topics' ids from being used again.
    fn tombstone_strays(&self, records: &mut Vec<u8>) {
        let catalog = self.catalog();
        let is_known = |id| catalog.topic_by_id(id).is_some() || catalog.deleting().contains_key(&id);
        for (key, queue) in self.state.queues.iter().filter(|(key, _)| !is_known(key.topic)) {
            QueueChange::Tombstone(QueueBound { queue: key.queue, offset: queue.max_offset() })
                .encode(key.topic, records);
            CatalogChange::TopicDeleted(()).encode(key.topic, records);
        }
    }

    /// The records that build the whole state as it is now.
    fn snapshot(&mut self) -> Vec<u8> {
        self.forget();
        let (mut records, _) = self.state.queues.snapshot(Segment(Position(0)));
        self.state.leases.snapshot(&mut records);
        self.catalog().snapshot(&mut records);
        let state = Box::new(|| records);
        let share = Snapshot { boundary: Position(0), shares: 1, epoch: 0, state, runs: Runs::default() };
        (self.state.pending_mut().freeze().add_to(share).state)()
    }
}
