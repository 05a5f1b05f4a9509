//! The queues that one shard owns: their offsets, their newest index entries, and how far each group has read.
//!
//! What `apply` has built is kept apart from what the owner has decided and the log has not yet committed.

use rustc_hash::FxHashMap;

use super::change::{Cut, Lost, Offset, OffsetDeleted, QueueBound, QueueChange, Reset, Summary};
use super::cuts::Cuts;
use super::start::Extent;
use super::topic::Topic;
use super::{Applied, owner};
use crate::log::index::{Entry, Gap, Runs, Tail};
use crate::log::{ApplyError, JUMP_MS_MIN, Position, QueueKey, Segment, TopicId};
use crate::model::{Name, QueueOffset};

/// So many stay in the CPU's cache by themselves.
const CACHED_QUEUES_MAX: usize = 256;
/// No queue gets this far, so nothing that is added to an offset overflows.
const OFFSET_MAX: QueueOffset = QueueOffset(1 << 62);

/// A queue takes no memory until something is written to it.
#[derive(Debug, Default)]
pub struct Queues {
    queues: FxHashMap<QueueKey, Queue>,
    /// Of the ordered topics that have had a send.
    cuts: FxHashMap<TopicId, Cuts>,
    /// Offsets that have changed since they were last logged.
    unlogged: Vec<(QueueKey, Name)>,
    offset_count: usize,
    blank: Queue,
}

#[derive(Debug, Default)]
pub struct Queue {
    min_offset: QueueOffset,
    tail: Tail,
    first_store_ms: i64,
    last_store_ms: i64,
    /// The offset and least store time of the next message to be given a place.
    next: (QueueOffset, i64),
    /// Sorted by group.
    readers: Vec<ConsumerOffset>,
}

#[derive(Debug)]
struct ConsumerOffset {
    group: Name,
    committed: Option<QueueOffset>,
    /// What the group said last, which is what a member that takes over must hear.
    latest: QueueOffset,
    is_unlogged: bool,
    /// Records that were logged and are not yet applied.
    unapplied: u32,
    /// The offset of a committed reset that is not over yet.
    reset: Option<QueueOffset>,
}

impl Queue {
    /// The first offset that is retained.
    pub fn min_offset(&self) -> QueueOffset {
        self.min_offset
    }

    /// One past the last committed message.
    pub fn max_offset(&self) -> QueueOffset {
        self.tail.end()
    }

    pub fn tail(&self) -> &Tail {
        &self.tail
    }

    pub fn extent(&self) -> Extent {
        let Queue { min_offset, first_store_ms, last_store_ms, .. } = *self;
        Extent { min_offset, max_offset: self.max_offset(), first_store_ms, last_store_ms }
    }

    pub fn last_store_ms(&self) -> i64 {
        self.last_store_ms
    }

    /// Gives the next message its offset and store time. Times do not fall with the clock; but see
    /// [`Queues::forget_future`].
    pub fn assign(&mut self, now_ms: i64) -> (QueueOffset, i64) {
        let assigned = (self.next.0, self.next.1.max(now_ms));
        self.next = (assigned.0 + 1, assigned.1);
        assigned
    }

    pub fn offset(&self, group: &str) -> Option<QueueOffset> {
        self.find(group).ok().map(|index| self.readers[index].latest)
    }

    pub fn offsets(&self) -> impl Iterator<Item = (&Name, QueueOffset)> {
        self.readers.iter().map(|reader| (&reader.group, reader.latest))
    }

    /// For each group, the offset that neither a crash nor a rewind under way can lower.
    pub fn durable_offsets(&self) -> impl Iterator<Item = (Name, QueueOffset)> {
        self.readers
            .iter()
            .map(|reader| (reader.group.clone(), reader.committed.unwrap_or_default().min(reader.latest)))
    }

    /// Whether the group's latest offset would survive a crash.
    pub fn is_offset_durable(&self, group: &str) -> bool {
        self.find(group)
            .is_ok_and(|index| !self.readers[index].is_unlogged && self.readers[index].unapplied == 0)
    }

    fn find(&self, group: &str) -> Result<usize, usize> {
        self.readers.binary_search_by(|reader| (*reader.group).cmp(group))
    }

    fn reader(&mut self, group: &str, count: &mut usize) -> &mut ConsumerOffset {
        let index = self.find(group).unwrap_or_else(|index| {
            let new = ConsumerOffset {
                group: group.into(),
                committed: None,
                latest: QueueOffset::MAX,
                is_unlogged: false,
                unapplied: 0,
                reset: None,
            };
            self.readers.reserve_exact(1 + self.readers.len() / 4);
            self.readers.insert(index, new);
            *count += 1;
            index
        });
        &mut self.readers[index]
    }
}

impl Queues {
    pub fn get(&self, key: QueueKey) -> &Queue {
        self.queues.get(&key).unwrap_or(&self.blank)
    }

    pub fn get_mut(&mut self, key: QueueKey) -> &mut Queue {
        self.queues.entry(key).or_default()
    }

    /// Brings queues into the CPU's cache. In a tight loop their misses overlap, which they do not between messages.
    pub fn warm(&self, keys: &[QueueKey]) {
        if self.queues.len() > CACHED_QUEUES_MAX {
            for queue in keys.iter().filter_map(|key| self.queues.get(key)) {
                std::hint::black_box((queue.next, queue.last_store_ms));
                queue.tail.prefetch_end();
            }
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (QueueKey, &Queue)> {
        self.queues.iter().map(|(key, queue)| (*key, queue))
    }

    /// Call when a clock that had jumped ahead has been put right, or store times would stand still until it got there.
    pub fn forget_future(&mut self, now_ms: i64) {
        let ahead = self.queues.values_mut().filter(|queue| queue.next.1 > now_ms + JUMP_MS_MIN);
        ahead.for_each(|queue| queue.next.1 = now_ms);
    }

    pub fn offset_count(&self) -> usize {
        self.offset_count
    }

    /// Notes a group's offset, for [`Queues::log_offsets`]. It may go backwards, but never past the queue's end.
    pub fn commit_offset(&mut self, key: QueueKey, group: &str, offset: QueueOffset) {
        let queue = self.queues.entry(key).or_default();
        let offset = offset.min(queue.max_offset());
        let reader = queue.reader(group, &mut self.offset_count);
        if std::mem::replace(&mut reader.latest, offset) != offset {
            self.restate_offset(key, group);
        }
    }

    /// Has an offset that was just committed logged, even if it has not changed.
    pub fn restate_offset(&mut self, key: QueueKey, group: &str) {
        let reader = self.queues.entry(key).or_default().reader(group, &mut self.offset_count);
        if !std::mem::replace(&mut reader.is_unlogged, true) {
            self.unlogged.push((key, reader.group.clone()));
        }
    }

    pub fn has_unlogged_offsets(&self) -> bool {
        !self.unlogged.is_empty()
    }

    /// Appends a record for each offset that has changed.
    pub fn log_offsets(&mut self, out: &mut Vec<u8>) {
        for (key, group) in self.unlogged.drain(..) {
            let queue = self.queues.get_mut(&key).expect("a tombstone drops its unlogged offsets");
            let reader = queue.reader(&group, &mut self.offset_count);
            (reader.is_unlogged, reader.unapplied) = (false, reader.unapplied + 1);
            QueueChange::Offset(Offset { queue: key.queue, group, offset: reader.latest })
                .encode(key.topic, out);
        }
    }

    /// The queues and readers that have an open reset, as the log has it.
    pub fn resets(&self) -> impl Iterator<Item = (QueueKey, &Name)> {
        self.queues.iter().flat_map(|(key, queue)| {
            queue.readers.iter().filter(|reader| reader.reset.is_some()).map(|reader| (*key, &reader.group))
        })
    }

    /// Our queues on which a group has an offset.
    pub fn read_by<'a>(&'a self, group: &'a str) -> impl Iterator<Item = QueueKey> {
        self.queues.iter().filter(|(_, queue)| queue.find(group).is_ok()).map(|(key, _)| *key)
    }

    /// Appends the records that delete some readers' offsets on our queues of the topics that are served.
    pub fn log_forgetting(
        &mut self,
        is_meant: impl Fn(&str) -> bool,
        out: &mut Vec<u8>,
        is_served: impl Fn(TopicId) -> bool,
    ) {
        self.unlogged.retain(|(key, group)| !is_meant(group) || !is_served(key.topic));
        let mut doomed = Vec::new();
        for (key, queue) in self.queues.iter_mut().filter(|(key, _)| is_served(key.topic)) {
            for reader in queue.readers.iter_mut().filter(|reader| is_meant(&reader.group)) {
                reader.is_unlogged = false;
                doomed.push((*key, reader.group.clone()));
            }
        }
        doomed.sort_unstable();
        for (key, group) in doomed {
            QueueChange::OffsetDeleted(OffsetDeleted { queue: key.queue, group }).encode(key.topic, out);
        }
    }

    /// Appends a record for each of our queues whose min_offset rises.
    pub fn log_min_offsets(
        &self,
        min_offsets: &[(QueueKey, QueueOffset)],
        out: &mut Vec<u8>,
        is_served: impl Fn(TopicId) -> bool,
    ) {
        for &(key, offset) in min_offsets {
            if self.queues.get(&key).is_some_and(|queue| queue.min_offset < offset) && is_served(key.topic) {
                QueueChange::MinOffset(QueueBound { queue: key.queue, offset }).encode(key.topic, out);
            }
        }
    }

    /// Appends a tombstone for each of our queues of a topic that is no longer served.
    pub fn log_tombstones(&mut self, topic: TopicId, out: &mut Vec<u8>) {
        self.unlogged.retain(|(key, _)| key.topic != topic);
        let mut ours: Vec<_> = self.queues.iter().filter(|(key, _)| key.topic == topic).collect();
        ours.sort_unstable_by_key(|(key, _)| **key);
        for (key, queue) in ours {
            QueueChange::Tombstone(QueueBound { queue: key.queue, offset: queue.next.0 }).encode(topic, out);
        }
    }

    pub fn log_close(&mut self, key: QueueKey, out: &mut Vec<u8>) {
        QueueChange::Close(QueueBound { queue: key.queue, offset: self.get_mut(key).next.0 })
            .encode(key.topic, out);
    }

    /// Appends a cut if an ordered topic's active count is not the one that its last send was mapped with, and
    /// tells whether it did.
    pub fn log_cut(&mut self, id: TopicId, topic: &Topic, out: &mut Vec<u8>) -> bool {
        let is_needed = self.cuts.entry(id).or_default().stage(topic.active_queues);
        if is_needed {
            let ends = (0..topic.opened_queues)
                .map(|queue| self.get_mut(QueueKey { topic: id, queue }).next.0)
                .collect();
            QueueChange::Cut(Cut { active_queues: topic.active_queues, ends }).encode(id, out);
        }
        is_needed
    }

    /// How far an orderly group may read a queue, if it has not passed every cut of the topic. `reached` says how far
    /// it has got on the queue with an id.
    pub fn fence(&self, key: QueueKey, reached: impl Fn(u32, &Queue) -> QueueOffset) -> Option<QueueOffset> {
        self.cuts
            .get(&key.topic)?
            .fence(key.queue, |queue| reached(queue, self.get(QueueKey { queue, ..key })))
    }

    pub(super) fn apply_message(
        &mut self,
        key: QueueKey,
        offset: QueueOffset,
        entry: Entry,
    ) -> Result<(), ApplyError> {
        let queue = self.get_mut(key);
        expect_max_offset(key, queue, offset)?;
        if queue.first_store_ms == 0 {
            queue.first_store_ms = entry.store_ms;
        }
        queue.last_store_ms = entry.store_ms;
        if offset >= queue.next.0 {
            queue.next = (offset + 1, entry.store_ms);
        }
        queue.tail.push(entry);
        Ok(())
    }

    pub(super) fn apply(&mut self, topic: TopicId, change: QueueChange) -> Result<Applied, ApplyError> {
        let queue = match &change {
            QueueChange::Offset(Offset { queue, .. }) | QueueChange::Summary(Summary { queue, .. }) => *queue,
            QueueChange::OffsetDeleted(deleted) => deleted.queue,
            QueueChange::Lost(lost) => lost.queue,
            QueueChange::Reset(reset) => reset.queue,
            QueueChange::MinOffset(bound) | QueueChange::Tombstone(bound) | QueueChange::Close(bound) => {
                bound.queue
            }
            // So the topic has a queue here, whose tombstone will take the cuts with it.
            QueueChange::Cut(_) => 0,
        };
        let key = QueueKey { topic, queue };
        let queue = self.queues.entry(key).or_default();
        match change {
            QueueChange::Offset(Offset { group, offset, .. }) => {
                let reader = queue.reader(&group, &mut self.offset_count);
                reader.committed = Some(offset);
                match reader.unapplied.checked_sub(1) {
                    Some(unapplied) => reader.unapplied = unapplied,
                    None => reader.latest = offset,
                }
            }
            QueueChange::OffsetDeleted(OffsetDeleted { group, .. }) => match queue.find(&group) {
                // The group has committed again since, and that record is still to come.
                Ok(index) if queue.readers[index].is_unlogged || queue.readers[index].unapplied > 0 => {
                    (queue.readers[index].committed, queue.readers[index].reset) = (None, None);
                }
                Ok(index) => {
                    queue.readers.remove(index);
                    self.offset_count -= 1;
                }
                Err(_) => {}
            },
            QueueChange::Reset(Reset { group, offset, .. }) => {
                if let Ok(index) = queue.find(&group) {
                    queue.readers[index].reset = offset;
                }
            }
            QueueChange::MinOffset(bound) => {
                queue.min_offset = bound.offset.clamp(queue.min_offset, queue.max_offset());
                queue.tail.forget_gaps(queue.min_offset);
            }
            QueueChange::Lost(Lost { from, to, store_ms, .. }) => {
                if from >= to || from > queue.max_offset() || to > OFFSET_MAX {
                    return Err(ApplyError::Invalid(format!(
                        "the offsets from {from} to {to} cannot be lost"
                    )));
                }
                queue.tail.lose(Gap { from, to, store_ms });
                queue.next.0 = queue.next.0.max(to);
            }
            QueueChange::Tombstone(bound) => {
                expect_max_offset(key, queue, bound.offset)?;
                self.offset_count -= queue.readers.len();
                self.queues.remove(&key);
                self.cuts.remove(&topic);
            }
            QueueChange::Summary(Summary { max_offset, .. }) if max_offset > OFFSET_MAX => {
                return Err(ApplyError::Invalid(format!("no queue ends at offset {max_offset}")));
            }
            QueueChange::Summary(Summary {
                min_offset, max_offset, first_store_ms, last_store_ms, ..
            }) => {
                (queue.min_offset, queue.tail, queue.next) =
                    (min_offset.min(max_offset), Tail::at(max_offset), (max_offset, last_store_ms));
                (queue.first_store_ms, queue.last_store_ms) = (first_store_ms, last_store_ms);
            }
            QueueChange::Close(bound) => expect_max_offset(key, queue, bound.offset)?,
            QueueChange::Cut(cut) => {
                let min_offset = |queue| {
                    self.queues.get(&QueueKey { topic, queue }).map_or(QueueOffset::ZERO, Queue::min_offset)
                };
                self.cuts.entry(topic).or_default().apply(cut, min_offset);
                return Ok(Applied::Cut(topic));
            }
        }
        Ok(Applied::Queue(key))
    }

    /// Drops the index entries that files now hold.
    pub fn forget(&mut self, indexed: Position) {
        self.queues.values_mut().for_each(|queue| queue.tail.forget(indexed));
    }

    /// When the oldest message from `position` on was stored. It must not be indexed yet.
    pub fn oldest_store_ms(&self, position: Position) -> Option<i64> {
        let oldest = |tail: &Tail| tail.from(tail.offset_at(position)).next().map(|entry| entry.store_ms);
        self.queues.values().filter_map(|queue| oldest(&queue.tail)).min()
    }

    /// The records that rebuild what has been applied, and the index entries of `segment`.
    pub(super) fn snapshot(&self, segment: Segment) -> (Vec<u8>, Runs) {
        let (mut records, mut runs) = (Vec::new(), Runs::default());
        for (&key, queue) in &self.queues {
            let Queue { min_offset, first_store_ms, last_store_ms, .. } = *queue;
            if queue.max_offset() > QueueOffset::ZERO {
                let summary = Summary {
                    queue: key.queue,
                    min_offset,
                    max_offset: queue.max_offset(),
                    first_store_ms,
                    last_store_ms,
                };
                QueueChange::Summary(summary).encode(key.topic, &mut records);
            }
            for &Gap { from, to, store_ms } in queue.tail.gaps() {
                QueueChange::Lost(Lost { queue: key.queue, from, to, store_ms })
                    .encode(key.topic, &mut records);
            }
            if queue.max_offset() > min_offset {
                runs.push(key, &queue.tail, segment);
            }
            for reader in &queue.readers {
                if let Some(offset) = reader.committed {
                    let offset = Offset { queue: key.queue, group: reader.group.clone(), offset };
                    QueueChange::Offset(offset).encode(key.topic, &mut records);
                }
                if reader.reset.is_some() {
                    let reset = Reset { queue: key.queue, group: reader.group.clone(), offset: reader.reset };
                    QueueChange::Reset(reset).encode(key.topic, &mut records);
                }
            }
        }
        for (&topic, cuts) in &self.cuts {
            cuts.cuts().for_each(|cut| QueueChange::Cut(cut.clone()).encode(topic, &mut records));
        }
        (records, runs)
    }

    pub(super) fn split(self, shards: usize) -> Vec<Queues> {
        let mut shares: Vec<Queues> = std::iter::repeat_with(Queues::default).take(shards).collect();
        for (key, queue) in self.queues {
            let share = &mut shares[owner(key, shards)];
            share.offset_count += queue.readers.len();
            share.queues.insert(key, queue);
        }
        for (topic, cuts) in self.cuts {
            shares[owner(QueueKey { topic, queue: 0 }, shards)].cuts.insert(topic, cuts);
        }
        shares
    }
}

fn expect_max_offset(key: QueueKey, queue: &Queue, offset: QueueOffset) -> Result<(), ApplyError> {
    if offset == queue.max_offset() {
        return Ok(());
    }
    let (topic, id, max_offset) = (key.topic.0, key.queue, queue.max_offset());
    Err(ApplyError::Invalid(format!(
        "queue {id} of topic {topic} ends at offset {max_offset}, but a record says {offset}"
    )))
}
