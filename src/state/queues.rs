//! The queues that one shard owns: their bounds, their newest index entries, and their consumer offsets.
//!
//! The `log_*` methods append records to a buffer for the appender. The `apply*` methods take the same records in once
//! they are committed.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::change::{
    Cut, Imported, LeaseChange, Lost, Offset, OffsetDeleted, QueueBound, QueueChange, Reset, Summary,
};
use super::cuts::Cuts;
use super::start::Extent;
use super::topic::Topic;
use super::{Applied, owner};
use crate::log::{ApplyError, Entry, Gap, JUMP_MS_MIN, Position, QueueKey, Runs, Segment, Tail, TopicId};
use crate::model::{Name, QueueOffset};

/// Up to this many queues stay in the CPU's cache without help.
const CACHED_QUEUES_MAX: usize = 256;
/// No queue gets this far, so adding a count to an offset never overflows.
const OFFSET_MAX: QueueOffset = QueueOffset(1 << 62);

/// All the queues of one shard. The appender takes offsets for new messages from here, pulls read from here, and
/// commits are noted here. A queue takes no memory until something is written to it.
#[derive(Debug, Default)]
pub struct Queues {
    queues: FxHashMap<QueueKey, Queue>,
    /// The cuts of each ordered topic that has had a send.
    cuts: FxHashMap<TopicId, Cuts>,
    /// How far each of RocketMQ's queues has been copied, by the queue that took the copies and by source.
    imports: BTreeMap<(QueueKey, Name), Imported>,
    /// The queue and reader of each consumer offset that has changed since it was last logged.
    unlogged: Vec<(QueueKey, Name)>,
    /// The number of consumer offsets on all queues.
    offset_count: usize,
    /// Stands in for every queue that takes no memory.
    empty: Queue,
}

/// One queue. Its messages have consecutive offsets, and consumers see only committed ones.
///
/// ```text
/// min_offset <= max_offset <= next_offset
///          retained      in flight
/// ```
#[derive(Debug, Default)]
pub struct Queue {
    min_offset: QueueOffset,
    /// The index entries that no file holds yet. It ends at the max offset.
    tail: Tail,
    /// The store times of offset 0 and of the last committed message, or 0.
    first_store_ms: i64,
    last_store_ms: i64,
    /// The offset that the next message gets, and the earliest store time that it may get.
    next_offset: QueueOffset,
    next_store_ms: i64,
    /// Sorted by reader.
    offsets: Vec<ConsumerOffset>,
}

/// How far one reader has consumed one queue. A commit takes effect at once, and reaches the log a little later.
#[derive(Debug, Default)]
struct ConsumerOffset {
    reader: Name,
    /// The offset in the last committed record, which survives a crash.
    durable: Option<QueueOffset>,
    /// The offset that the reader committed last. A member that takes the queue over starts here.
    latest: QueueOffset,
    /// Whether [`Queues::unlogged`] lists this offset.
    is_unlogged: bool,
    /// How many of its records are on their way through the log.
    unapplied: u32,
    /// The target of a logged reset that a consumer may not have heard of yet.
    reset: Option<QueueOffset>,
}

impl ConsumerOffset {
    fn is_durable(&self) -> bool {
        !self.is_unlogged && self.unapplied == 0
    }
}

impl Queue {
    /// The first offset that retention has kept.
    pub fn min_offset(&self) -> QueueOffset {
        self.min_offset
    }

    /// One past the offset of the last committed message.
    pub fn max_offset(&self) -> QueueOffset {
        self.tail.end()
    }

    /// The offset that the next message gets. Those from the max offset up to it are in flight.
    pub fn next_offset(&self) -> QueueOffset {
        self.next_offset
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

    /// Gives the next message its offset and store time. A store time is never below the one before, even if the clock
    /// goes back, except after [`Queues::forget_future`].
    pub fn assign(&mut self, now_ms: i64) -> (QueueOffset, i64) {
        self.assert_bounds();
        let offset = self.next_offset;
        self.next_offset += 1;
        self.next_store_ms = self.next_store_ms.max(now_ms);
        (offset, self.next_store_ms)
    }

    /// The offset that the reader committed last, whether or not it is durable yet.
    pub fn offset(&self, reader: &str) -> Option<QueueOffset> {
        self.find(reader).ok().map(|index| self.offsets[index].latest)
    }

    pub fn offsets(&self) -> impl Iterator<Item = (&Name, QueueOffset)> {
        self.offsets.iter().map(|it| (&it.reader, it.latest))
    }

    /// For each reader, the offset that neither a crash nor a rewind under way can lower.
    pub fn durable_offsets(&self) -> impl Iterator<Item = (Name, QueueOffset)> {
        self.offsets.iter().map(|it| (it.reader.clone(), it.durable.unwrap_or_default().min(it.latest)))
    }

    /// Whether the reader's latest offset would survive a crash.
    pub fn is_offset_durable(&self, reader: &str) -> bool {
        self.find(reader).is_ok_and(|index| self.offsets[index].is_durable())
    }

    fn find(&self, reader: &str) -> Result<usize, usize> {
        self.offsets.binary_search_by(|it| (*it.reader).cmp(reader))
    }

    /// Adds one to `count` if the reader is new here. Its `latest` then differs from any offset that it can commit.
    fn find_or_add(&mut self, reader: &str, count: &mut usize) -> &mut ConsumerOffset {
        let index = self.find(reader).unwrap_or_else(|index| {
            let new =
                ConsumerOffset { reader: reader.into(), latest: QueueOffset::MAX, ..Default::default() };
            self.offsets.reserve_exact(1 + self.offsets.len() / 4);
            self.offsets.insert(index, new);
            *count += 1;
            index
        });
        &mut self.offsets[index]
    }

    fn assert_bounds(&self) {
        debug_assert!([self.min_offset, self.max_offset(), self.next_offset].is_sorted(), "{self:?}");
    }
}

impl Queues {
    pub fn get(&self, key: QueueKey) -> &Queue {
        self.queues.get(&key).unwrap_or(&self.empty)
    }

    pub fn get_mut(&mut self, key: QueueKey) -> &mut Queue {
        self.queues.entry(key).or_default()
    }

    /// Brings queues into the CPU's cache before a frame is built or applied. In this tight loop the cache misses
    /// overlap, which they would not do between one message and the next.
    pub fn warm(&self, keys: &[QueueKey]) {
        if self.queues.len() > CACHED_QUEUES_MAX {
            for queue in keys.iter().filter_map(|key| self.queues.get(key)) {
                std::hint::black_box((queue.next_offset, queue.next_store_ms, queue.last_store_ms));
                queue.tail.prefetch_end();
            }
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (QueueKey, &Queue)> {
        self.queues.iter().map(|(key, queue)| (*key, queue))
    }

    /// Call when a clock that had jumped ahead has been put right. Otherwise store times would stand still until the
    /// clock caught up with them.
    pub fn forget_future(&mut self, now_ms: i64) {
        for queue in self.queues.values_mut().filter(|queue| queue.next_store_ms > now_ms + JUMP_MS_MIN) {
            queue.next_store_ms = now_ms;
        }
    }

    /// The consumer offsets, and the offsets in other brokers' queues that are kept for imports.
    pub fn offset_count(&self) -> usize {
        self.offset_count + self.imports.len()
    }

    /// The first offset of `source` that no committed record has copied into this queue.
    pub fn imported(&self, key: QueueKey, source: &Name) -> Option<QueueOffset> {
        self.imports.get(&(key, source.clone())).map(|imported| imported.next)
    }

    /// If the queue is a copy of one of RocketMQ's, the offset at which that one ends.
    pub fn imported_end(&self, key: QueueKey) -> Option<QueueOffset> {
        self.imports_of(key).map(|imported| imported.next).max()
    }

    /// When the last message was copied into the queue, if any has been.
    pub fn copied_ms(&self, key: QueueKey) -> Option<i64> {
        self.imports_of(key).map(|imported| imported.copied_ms).max()
    }

    fn imports_of(&self, key: QueueKey) -> impl Iterator<Item = &Imported> {
        let sources = self.imports.range((key, Name::default())..);
        sources.take_while(move |((other, _), _)| *other == key).map(|(_, imported)| imported)
    }

    /// Appends the record that moves a queue on to a later offset. Returns false if the queue holds messages, or cannot go there.
    pub fn log_begin(&mut self, key: QueueKey, offset: QueueOffset, out: &mut Vec<u8>) -> bool {
        let queue = self.get_mut(key);
        let is_empty = queue.min_offset == queue.next_offset && queue.tail.first() == queue.tail.end();
        let is_possible = is_empty && (queue.next_offset..=OFFSET_MAX).contains(&offset);
        if is_possible {
            queue.next_offset = offset;
            QueueChange::Begin(QueueBound { queue: key.queue, offset }).encode(key.topic, out);
        }
        is_possible
    }

    /// Sets a reader's offset, which [`Queues::log_offsets`] logs later. It may go back, but not past the max offset.
    pub fn commit_offset(&mut self, key: QueueKey, reader: &str, offset: QueueOffset) {
        let queue = self.queues.entry(key).or_default();
        let offset = offset.min(queue.max_offset());
        let entry = queue.find_or_add(reader, &mut self.offset_count);
        if entry.latest != offset {
            entry.latest = offset;
            self.restate_offset(key, reader);
        }
    }

    /// Makes [`Queues::log_offsets`] log an offset that was just committed, even if the commit did not change it.
    pub fn restate_offset(&mut self, key: QueueKey, reader: &str) {
        let entry = self.queues.entry(key).or_default().find_or_add(reader, &mut self.offset_count);
        if !entry.is_unlogged {
            entry.is_unlogged = true;
            self.unlogged.push((key, entry.reader.clone()));
        }
    }

    pub fn has_unlogged_offsets(&self) -> bool {
        !self.unlogged.is_empty()
    }

    /// Appends a record for each offset that has changed.
    pub fn log_offsets(&mut self, out: &mut Vec<u8>) {
        for (key, group) in self.unlogged.drain(..) {
            let queue = self.queues.get_mut(&key).expect("a tombstone drops its unlogged offsets");
            let entry = queue.find_or_add(&group, &mut self.offset_count);
            entry.is_unlogged = false;
            entry.unapplied += 1;
            let offset = Offset { queue: key.queue, group, offset: entry.latest };
            QueueChange::Offset(offset).encode(key.topic, out);
        }
    }

    /// The queue and reader of each reset that is still open, according to the log.
    pub fn resets(&self) -> impl Iterator<Item = (QueueKey, &Name)> {
        self.iter().flat_map(|(key, queue)| {
            queue.offsets.iter().filter(|it| it.reset.is_some()).map(move |it| (key, &it.reader))
        })
    }

    /// The queues on which a reader has an offset.
    pub fn read_by<'a>(&'a self, reader: &'a str) -> impl Iterator<Item = QueueKey> {
        self.iter().filter(|(_, queue)| queue.find(reader).is_ok()).map(|(key, _)| key)
    }

    /// Appends the records that delete the offsets of the readers that `is_meant` picks, in the topics that are served.
    pub fn log_forgetting(
        &mut self,
        is_meant: impl Fn(&str) -> bool,
        out: &mut Vec<u8>,
        is_served: impl Fn(TopicId) -> bool,
    ) {
        self.unlogged.retain(|(key, reader)| !is_meant(reader) || !is_served(key.topic));
        let mut deleted = Vec::new();
        for (key, queue) in self.queues.iter_mut().filter(|(key, _)| is_served(key.topic)) {
            for entry in queue.offsets.iter_mut().filter(|it| is_meant(&it.reader)) {
                entry.is_unlogged = false;
                entry.unapplied += 1;
                deleted.push((*key, entry.reader.clone()));
            }
        }
        deleted.sort_unstable();
        for (key, group) in deleted {
            QueueChange::OffsetDeleted(OffsetDeleted { queue: key.queue, group }).encode(key.topic, out);
        }
    }

    /// Appends a record for each of this shard's queues whose min offset retention raises.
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

    /// Appends a record for each of this shard's queues that has retained messages in the segments that leave the disk.
    pub fn log_local_offsets(
        &self,
        offsets: &[(QueueKey, QueueOffset)],
        out: &mut Vec<u8>,
        is_served: impl Fn(TopicId) -> bool,
    ) {
        for &(key, offset) in offsets {
            let is_raised = |queue: &Queue| queue.min_offset.max(queue.tail.local_offset()) < offset;
            if self.queues.get(&key).is_some_and(is_raised) && is_served(key.topic) {
                QueueChange::LocalOffset(QueueBound { queue: key.queue, offset }).encode(key.topic, out);
            }
        }
    }

    /// Appends a tombstone for each of this shard's queues of a topic that is no longer served.
    pub fn log_tombstones(&mut self, topic: TopicId, out: &mut Vec<u8>) {
        self.unlogged.retain(|(key, _)| key.topic != topic);
        let mut keys: Vec<_> = self.queues.keys().copied().filter(|key| key.topic == topic).collect();
        keys.sort_unstable();
        for key in keys {
            QueueChange::Tombstone(self.next_bound(key)).encode(topic, out);
        }
    }

    /// Appends the record that says where a queue ends, once a shrink has stopped the sends to it.
    pub fn log_close(&mut self, key: QueueKey, out: &mut Vec<u8>) {
        QueueChange::Close(self.next_bound(key)).encode(key.topic, out);
    }

    /// Appends a cut if an ordered topic's number of active queues has changed since its last send. Returns whether it
    /// has appended one.
    pub fn log_cut(&mut self, id: TopicId, topic: &Topic, out: &mut Vec<u8>) -> bool {
        let is_needed = self.cuts.entry(id).or_default().stage(topic.active_queues);
        if is_needed {
            let keys = (0..topic.opened_queues).map(|queue| QueueKey { topic: id, queue });
            let ends = keys.map(|key| self.next_bound(key).offset).collect();
            QueueChange::Cut(Cut { active_queues: topic.active_queues, ends }).encode(id, out);
        }
        is_needed
    }

    /// Where the queue will end when the messages in flight are committed.
    fn next_bound(&mut self, key: QueueKey) -> QueueBound {
        QueueBound { queue: key.queue, offset: self.get_mut(key).next_offset }
    }

    /// The offset at which an orderly group must stop on this queue, if it has not passed every cut of the topic.
    /// `reached` gives the group's offset on a queue of the topic, from the queue's id and state.
    pub fn fence(&self, key: QueueKey, reached: impl Fn(u32, &Queue) -> QueueOffset) -> Option<QueueOffset> {
        let cuts = self.cuts.get(&key.topic)?;
        cuts.fence(key.queue, |queue| reached(queue, self.get(QueueKey { queue, ..key })))
    }

    /// Adds a committed message. Its offset must be the queue's max offset, which keeps the offsets consecutive.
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
        // Only in recovery and on a replica, where `assign` has not seen the message.
        if offset >= queue.next_offset {
            queue.next_offset = offset + 1;
            queue.next_store_ms = entry.store_ms;
        }
        queue.tail.push(entry);
        queue.assert_bounds();
        Ok(())
    }

    pub(super) fn apply(&mut self, topic: TopicId, change: QueueChange) -> Result<Applied, ApplyError> {
        let key = QueueKey { topic, queue: change.queue() };
        let queue = self.queues.entry(key).or_default();
        match change {
            QueueChange::Offset(Offset { group, offset, .. }) => {
                let entry = queue.find_or_add(&group, &mut self.offset_count);
                entry.durable = Some(offset);
                if entry.unapplied > 0 {
                    // This shard wrote the record, so `latest` is at least as new.
                    entry.unapplied -= 1;
                } else {
                    entry.latest = offset;
                }
            }
            QueueChange::Leases(LeaseChange { group, offset, .. }) => {
                let entry = queue.find_or_add(&group, &mut self.offset_count);
                entry.durable = Some(offset);
                if entry.is_durable() {
                    entry.latest = offset;
                }
            }
            QueueChange::OffsetDeleted(OffsetDeleted { group, .. }) => {
                if let Ok(index) = queue.find(&group) {
                    let entry = &mut queue.offsets[index];
                    entry.unapplied = entry.unapplied.saturating_sub(1);
                    if entry.is_durable() {
                        queue.offsets.remove(index);
                        self.offset_count -= 1;
                    } else {
                        // The reader has committed again since the deletion, and that record is still to come.
                        entry.durable = None;
                        entry.reset = None;
                    }
                }
            }
            QueueChange::Reset(Reset { group, offset, .. }) => {
                if let Ok(index) = queue.find(&group) {
                    queue.offsets[index].reset = offset;
                }
            }
            QueueChange::MinOffset(bound) => {
                let before = queue.min_offset;
                queue.min_offset = bound.offset.clamp(before, queue.max_offset());
                queue.tail.forget_gaps(queue.min_offset);
                queue.assert_bounds();
                return Ok(Applied::Expired(key, before));
            }
            QueueChange::Begin(QueueBound { offset, .. }) => {
                if !(queue.max_offset()..=OFFSET_MAX).contains(&offset) {
                    return Err(ApplyError::Invalid(format!("a queue cannot go on at offset {offset}")));
                }
                (queue.min_offset, queue.tail) = (offset, Tail::at(offset));
                queue.next_offset = queue.next_offset.max(offset);
            }
            QueueChange::Imported(imported) => {
                _ = self.imports.insert((key, imported.source.clone()), imported)
            }
            QueueChange::LocalOffset(bound) => queue.tail.raise_local_offset(bound.offset),
            QueueChange::Lost(Lost { from, to, store_ms, .. }) => {
                if from >= to || from > queue.max_offset() || to > OFFSET_MAX {
                    let reason = format!("the offsets from {from} to {to} cannot be lost");
                    return Err(ApplyError::Invalid(reason));
                }
                queue.tail.lose(Gap { from, to, store_ms });
                queue.next_offset = queue.next_offset.max(to);
            }
            QueueChange::Tombstone(bound) => {
                expect_max_offset(key, queue, bound.offset)?;
                self.offset_count -= queue.offsets.len();
                self.queues.remove(&key);
                self.cuts.remove(&topic);
                let of_queue = (key, Name::default())
                    ..(QueueKey { queue: key.queue.saturating_add(1), ..key }, Name::default());
                self.imports.extract_if(of_queue, |_, _| true).for_each(drop);
            }
            QueueChange::Summary(Summary { max_offset, .. }) if max_offset > OFFSET_MAX => {
                return Err(ApplyError::Invalid(format!("no queue ends at offset {max_offset}")));
            }
            QueueChange::Summary(summary) => {
                queue.min_offset = summary.min_offset.min(summary.max_offset);
                queue.tail = Tail::at(summary.max_offset);
                queue.first_store_ms = summary.first_store_ms;
                queue.last_store_ms = summary.last_store_ms;
                queue.next_offset = summary.max_offset;
                queue.next_store_ms = summary.last_store_ms;
            }
            QueueChange::Close(bound) => expect_max_offset(key, queue, bound.offset)?,
            QueueChange::Cut(cut) => {
                let min_offset =
                    |queue| self.queues.get(&QueueKey { topic, queue }).unwrap_or(&self.empty).min_offset;
                self.cuts.entry(topic).or_default().apply(cut, min_offset);
                return Ok(Applied::Cut(topic));
            }
        }
        Ok(Applied::Queue(key))
    }

    /// Drops the index entries below `indexed`, which index files now hold.
    pub fn forget(&mut self, indexed: Position) {
        for queue in self.queues.values_mut() {
            queue.tail.forget(indexed);
        }
    }

    /// When the oldest message from `position` on was stored. `position` must not be in an index file yet.
    pub fn oldest_store_ms(&self, position: Position) -> Option<i64> {
        let oldest = |tail: &Tail| tail.from(tail.offset_at(position)).next().map(|entry| entry.store_ms);
        self.queues.values().filter_map(|queue| oldest(&queue.tail)).min()
    }

    /// The records that rebuild what has been applied, and the index entries of `segment`.
    pub(super) fn snapshot(&self, segment: Segment) -> (Vec<u8>, Runs) {
        let (mut records, mut runs) = (Vec::new(), Runs::default());
        for (key, queue) in self.iter() {
            let Extent { min_offset, max_offset, first_store_ms, last_store_ms } = queue.extent();
            let mut put = |change: QueueChange| change.encode(key.topic, &mut records);
            if max_offset > QueueOffset::ZERO {
                let summary =
                    Summary { queue: key.queue, min_offset, max_offset, first_store_ms, last_store_ms };
                put(QueueChange::Summary(summary));
            }
            if queue.tail.local_offset() > min_offset {
                put(QueueChange::LocalOffset(QueueBound {
                    queue: key.queue,
                    offset: queue.tail.local_offset(),
                }));
            }
            for &Gap { from, to, store_ms } in queue.tail.gaps() {
                put(QueueChange::Lost(Lost { queue: key.queue, from, to, store_ms }));
            }
            if max_offset > min_offset {
                runs.push(key, &queue.tail, segment);
            }
            for ConsumerOffset { reader, durable, reset, .. } in &queue.offsets {
                if let Some(offset) = *durable {
                    put(QueueChange::Offset(Offset { queue: key.queue, group: reader.clone(), offset }));
                }
                if reset.is_some() {
                    let reset = Reset { queue: key.queue, group: reader.clone(), offset: *reset };
                    put(QueueChange::Reset(reset));
                }
            }
        }
        for ((key, _), imported) in &self.imports {
            QueueChange::Imported(imported.clone()).encode(key.topic, &mut records);
        }
        for (&topic, cuts) in &self.cuts {
            for cut in cuts.iter() {
                QueueChange::Cut(cut.clone()).encode(topic, &mut records);
            }
        }
        (records, runs)
    }

    /// Gives each queue to the shard that owns it.
    pub(super) fn split(self, shards: usize) -> Vec<Queues> {
        let mut shares: Vec<Queues> = std::iter::repeat_with(Queues::default).take(shards).collect();
        for (key, queue) in self.queues {
            let share = &mut shares[owner(key, shards)];
            share.offset_count += queue.offsets.len();
            share.queues.insert(key, queue);
        }
        for ((key, source), imported) in self.imports {
            shares[owner(key, shards)].imports.insert((key, source), imported);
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
    let (topic, id, end) = (key.topic.0, key.queue, queue.max_offset());
    let reason = format!("queue {id} of topic {topic} ends at offset {end}, but a record says {offset}");
    Err(ApplyError::Invalid(reason))
}
