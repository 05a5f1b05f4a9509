//! Reads ahead of the queues whose backlog is being drained.
//!
//! A lone queue reads only its own messages. When several drain the same part of the log, and most of it is theirs,
//! the first to get there reads all of it in large pieces, and the others find it in memory.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::LogReader;
use super::disk_reads::Urgency;
use crate::log::index::{Entry, Tail};
use crate::log::{Position, QueueKey};
use crate::model::QueueOffset;
use crate::runtime::buffer::BLOCK_BYTES;

const AHEAD_BYTES_MAX: usize = 1 << 20;
const AHEAD_ENTRIES_MAX: usize = 2048;
/// The most queues that are looked at to decide whether they share a read.
const SAMPLE_MAX: usize = 256;

impl LogReader {
    /// If `last` came from disk, starts to read the `wanted` messages among those at `offsets`, which follow it.
    pub fn read_ahead(
        &mut self,
        key: QueueKey,
        tail: &Tail,
        last: &Entry,
        offsets: Range<QueueOffset>,
        wanted: impl Fn(&Entry) -> bool,
    ) {
        if offsets.is_empty() || self.tail.get(last.position, last.len as usize).is_some() {
            return;
        } else if offsets.start < tail.local_offset() {
            return self.tier.read_ahead(
                key,
                offsets.start..offsets.end.min(tail.local_offset()),
                last.len as usize,
            );
        }
        let reach = self.backlog.budget_bytes / 4;
        let window = (reach / self.drains.count()).min(AHEAD_BYTES_MAX);
        let end = offsets.end.min(offsets.start + (window / last.len as usize).min(AHEAD_ENTRIES_MAX) as u64);
        // While the middle of the window is at hand there is no hurry, and later reads will be larger.
        let (middle, mut entries) = (offsets.start.midpoint(end), Vec::new());
        let is_unknown = self.locate(key, tail, middle..end.min(middle + 1), &mut entries).is_err();
        let own_bytes = (middle + 1).count_from(offsets.start) as f32 * last.len as f32;
        let density = |entry: &Entry| (own_bytes / (entry.end() - last.end()) as f32).min(1.0);
        self.drains.note(key, last.position, entries.first().filter(|it| wanted(it)).map_or(0.0, density));
        if (is_unknown || entries.iter().any(|entry| !self.is_cached(entry) && !self.is_being_read(entry)))
            && self.locate(key, tail, offsets.start..end, &mut entries).is_ok()
        {
            entries.retain(wanted);
            let end = entries.last().map_or(last.end(), Entry::end).min(last.end() + reach);
            let is_shared = self.drains.want_most(last.position, reach);
            if !is_shared || self.fetch(&self.tiles(last.end()..end, last.len as usize), Urgency::Ahead) {
                self.fetch(&entries, Urgency::Ahead);
            }
        }
    }

    /// Stretches that cover `range` whoever's records lie there, and that are the same for every queue. Each reaches
    /// into the next, so that a record of about `record_bytes` lies whole in one of them. Large records need none.
    fn tiles(&self, range: Range<Position>, record_bytes: usize) -> Vec<Entry> {
        let step = self.read_bytes_max().next_power_of_two() / 2;
        let overlap = record_bytes.next_power_of_two().max(BLOCK_BYTES);
        if overlap > step / 8 {
            return Vec::new();
        }
        let starts = (range.start.0 - range.start.0 % step as u64..range.end.0).step_by(step).map(Position);
        starts
            .filter_map(|start| self.stretch(start, (step + overlap).min(self.readable_end(start) - start)))
            .collect()
    }
}

/// The queues whose backlog was read from disk in this second or the last. Read-ahead divides its memory among them.
#[derive(Default)]
pub(super) struct Drains {
    /// For each queue of this second: where it has got to, and the share of the log there that is its own.
    current: FxHashMap<QueueKey, (Position, f32)>,
    count_before: usize,
}

impl Drains {
    pub fn handle_second(&mut self) {
        self.count_before = std::mem::take(&mut self.current).len();
    }

    fn note(&mut self, key: QueueKey, position: Position, density: f32) {
        self.current.insert(key, (position, density));
    }

    fn count(&self) -> usize {
        self.current.len().max(self.count_before).max(1)
    }

    /// Whether most of the log at `position` belongs to queues that are at most `reach` from it.
    fn want_most(&self, position: Position, reach: usize) -> bool {
        let sample = self.current.values().take(SAMPLE_MAX);
        let near = sample.filter(|(other, _)| other.0.abs_diff(position.0) <= reach as u64);
        near.map(|(_, density)| density).sum::<f32>() > 0.5
    }
}
