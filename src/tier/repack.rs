//! Turns frames into packs. It does no IO.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;

use crate::log::tier::manifest::{PackInfo, Row, Times};
use crate::log::tier::pack::{PackBuilder, stored_bytes};
use crate::log::tier::pages::TableId;
use crate::log::{Frame, Geometry, QueueKey, Record, Segment, TopicId};
use crate::model::QueueOffset;

/// A chunk is what a reader asks for at once. Only a single message can be larger.
const CHUNK_BYTES_MAX: usize = 512 << 10;
/// Several packs of this size are uploaded side by side, since one connection to S3 is slower than a disk.
const PACK_BYTES_MAX: usize = 8 << 20;
/// The class of the packs that hold timers, retries and half messages. A restored broker needs those that are still pending.
pub const PENDING_CLASS: u32 = 0;

/// Retentions that differ by less than a factor of two can share a class, so there are only a few classes.
pub fn class_of(retention: Duration) -> u32 {
    1 + retention.as_secs().max(1).ilog2()
}

/// The packs that have been made of one segment so far, as its manifest will list them.
pub struct Repacker {
    geometry: Geometry,
    segment: Segment,
    pub packs: Vec<PackInfo>,
    pub rows: Vec<Row>,
    pub times: Times,
}

/// Records that stay together in a pack: consecutive messages of one queue, or pending messages.
struct Chunk<'a> {
    /// The queue and the first offset, unless the messages are pending.
    place: Option<(QueueKey, QueueOffset)>,
    records: Vec<Record<'a>>,
    bytes: usize,
}

impl Repacker {
    pub fn new(geometry: Geometry, segment: Segment) -> Repacker {
        Repacker { geometry, segment, packs: Vec::new(), rows: Vec::new(), times: Times::NONE }
    }

    /// Packs the messages of the segment's next frames, and returns each new pack with its number. All other records are
    /// left out, since a backup has their outcome.
    pub fn pack(
        &mut self,
        frames: &[Frame],
        retention: impl Fn(TopicId) -> Duration,
    ) -> Vec<(u32, Vec<Bytes>)> {
        let mut by_class: BTreeMap<u32, Vec<Chunk>> = BTreeMap::new();
        for (queue, chunks) in self.cut_into_chunks(frames) {
            let class = queue.map_or(PENDING_CLASS, |key| class_of(retention(key.topic)));
            by_class.entry(class).or_default().extend(chunks);
        }
        let mut objects = Vec::new();
        for (class, chunks) in by_class {
            let mut rest = &chunks[..];
            while !rest.is_empty() {
                let (mut count, mut bytes) = (0, 0);
                while count < rest.len() && bytes < PACK_BYTES_MAX {
                    bytes += rest[count].bytes;
                    count += 1;
                }
                objects.push(self.build(class, &rest[..count], bytes));
                rest = &rest[count..];
            }
        }
        objects
    }

    /// By queue. The pending messages come under `None`.
    fn cut_into_chunks<'a>(&mut self, frames: &'a [Frame]) -> BTreeMap<Option<QueueKey>, Vec<Chunk<'a>>> {
        let bytes_max = CHUNK_BYTES_MAX.min(self.geometry.segment_bytes / 4);
        let mut queues: BTreeMap<_, Vec<Chunk>> = BTreeMap::new();
        for record in frames.iter().flat_map(Frame::records) {
            let Some(message) = record.message() else { continue };
            let mut place = None;
            if record.is_queued() {
                let stored = message.place();
                self.times.add(stored.store_ms);
                place = Some((QueueKey { topic: record.topic, queue: stored.queue_id }, stored.queue_offset));
            }
            let (chunks, bytes) =
                (queues.entry(place.map(|(key, _)| key)).or_default(), stored_bytes(&record));
            match chunks.last_mut() {
                // A repair or a migration can leave offsets out.
                Some(last) if last.bytes + bytes <= bytes_max && last.next_place() == place => {
                    last.records.push(record);
                    last.bytes += bytes;
                }
                _ => chunks.push(Chunk { place, records: vec![record], bytes }),
            }
        }
        queues
    }

    fn build(&mut self, class: u32, chunks: &[Chunk], bytes: usize) -> (u32, Vec<Bytes>) {
        let pack = self.packs.len() as u32;
        let mut builder = PackBuilder::new(TableId { segment: self.segment, object: pack }, class, bytes);
        for chunk in chunks {
            if let Some((key, first)) = chunk.place {
                let (count, len) = (chunk.records.len() as u32, chunk.bytes as u32);
                self.rows.push(Row { key, first, count, pack, at: builder.end(), len });
            }
            chunk.records.iter().for_each(|record| builder.push(record));
        }
        let (info, object) = builder.finish(&self.geometry);
        self.packs.push(info);
        (pack, object)
    }
}

impl Chunk<'_> {
    fn next_place(&self) -> Option<(QueueKey, QueueOffset)> {
        self.place.map(|(key, first)| (key, first + self.records.len() as u64))
    }
}
