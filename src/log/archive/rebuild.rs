//! Writes a segment's index again, from the segment and from the index before it.
//!
//! Damage in the segment costs only the damaged messages. Their offsets get entries that no record answers to, or
//! none, and a read of them fails either way.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use crate::log::format::record::MESSAGE_BYTES_MIN;
use crate::log::format::{CHUNK_BYTES, ENVELOPE_BYTES, Scanner, files};
use crate::log::index::file::{self, Head, IndexFile};
use crate::log::index::keys::Keys;
use crate::log::index::{Entry, Runs, TAG_UNKNOWN, Tail};
use crate::log::record::KIND_IMPORTED;
use crate::log::{Log, LogError, Position, Result, Segment};
use crate::runtime::buffer::BLOCK_BYTES;

/// How long an index that could not be rebuilt is left alone.
const REBUILD_PAUSE: Duration = Duration::from_secs(10);

/// Checks the index files that somebody has found missing or doubts, and rebuilds the bad ones, oldest first.
#[derive(Default)]
pub struct Rebuilder {
    suspect_indexes: BTreeSet<Segment>,
    /// The indexes that this node has never had, because it has copied their segments from another.
    never_built: BTreeSet<Segment>,
    /// The indexes whose rebuild has failed lately, and when.
    pub unrebuildable: BTreeMap<Segment, Instant>,
}

impl Rebuilder {
    pub fn suspect(&mut self, segment: Segment) {
        if !self.unrebuildable.contains_key(&segment) {
            self.suspect_indexes.insert(segment);
        }
    }

    /// The indexes that are suspect now will be built without a warning, and will not count as mended files.
    pub fn take_suspects_as_never_built(&mut self) {
        self.never_built = self.suspect_indexes.clone();
    }

    /// Checks one suspect index and rebuilds it if need be. Returns whether there was one.
    pub fn step(&mut self, log: &Log, now: Instant) -> bool {
        while let Some(segment) = log.rebuilds.pop() {
            self.suspect(segment);
        }
        self.unrebuildable.retain(|_, failed_at| now - *failed_at < REBUILD_PAUSE);
        let Some(segment) = self.suspect_indexes.pop_first() else { return false };
        let start = log.start.get();
        if !(start..log.indexed.get()).contains(&segment.0) {
            return true;
        }
        let mut suspects = log.damage.suspects();
        let is_as_damaged =
            suspects.get_mut(&segment).is_some_and(|it| !std::mem::take(&mut it.is_partly_mended));
        drop(suspects);
        let fault = match IndexFile::read(&*log.disk, &log.geometry, segment) {
            Ok(index) if !index.is_partial() || is_as_damaged => return true,
            Ok(_) => {
                // The next index may have been rebuilt from this one.
                self.suspect_indexes.insert(Segment(log.geometry.segment_end(segment.0)));
                LogError::damaged(files::index(segment), "it was built while the log was damaged")
            }
            Err(fault) => fault,
        };
        let rebuilt = if segment.0 > start {
            let before = log.geometry.segment(Position(segment.0.0 - 1));
            let index = IndexFile::read(&*log.disk, &log.geometry, before);
            if index.is_err() && !self.unrebuildable.contains_key(&before) {
                self.suspect_indexes.extend([before, segment]);
                return true;
            }
            index.and_then(|index| rebuild(log, segment, Some(index)))
        } else {
            rebuild(log, segment, None)
        };
        match rebuilt {
            Ok(()) if self.never_built.remove(&segment) => {}
            Ok(()) => {
                log.disk.health().count_mended();
                tracing::warn!(%fault, "rebuilt an index from the log");
            }
            Err(error) => {
                tracing::error!(%fault, %error, "cannot rebuild an index");
                self.unrebuildable.insert(segment, now);
            }
        }
        true
    }
}

/// `before` is the previous segment's index, or `None` for the first segment that is retained.
fn rebuild(log: &Log, segment: Segment, before: Option<IndexFile>) -> Result<()> {
    let earlier = before.iter().flat_map(|index| index.rows());
    let mut tails: BTreeMap<_, _> = earlier.map(|row| (row.key, Tail::at(row.end()))).collect();
    let mut scanner = Scanner::tolerant(&*log.disk, log.geometry, CHUNK_BYTES);
    let (mut position, mut first_damage) = (segment.0, None);
    let (mut runs, mut keys) = (Runs::default(), Keys::default());
    while position < log.geometry.segment_end(segment.0) {
        let Some(frame) = scanner.unchecked_frame(position)? else {
            first_damage.get_or_insert(position);
            position = position + BLOCK_BYTES;
            continue;
        };
        let is_intact = frame.is_intact(&log.geometry);
        if !is_intact {
            first_damage.get_or_insert(position);
        }
        for record in frame.records().filter(|record| is_intact || record.is_intact(&log.geometry)) {
            if let Some(pending) = record.message().filter(|_| record.is_pending()) {
                runs.newest_written_ms = runs.newest_written_ms.max(pending.place().store_ms);
                continue;
            }
            if let Some(copied_ms) = record.trailer().filter(|_| record.kind == KIND_IMPORTED) {
                runs.newest_written_ms = runs.newest_written_ms.max(copied_ms as i64);
            }
            let Some((key, offset, entry)) = Entry::of(&record, &mut keys) else { continue };
            let tail = tails.entry(key).or_insert_with(|| Tail::at(offset));
            let lost_max =
                if first_damage.is_some() { (record.position - segment.0) / MESSAGE_BYTES_MIN } else { 0 };
            if tail.first() == tail.end() && offset > tail.end() + lost_max as u64 {
                // The missing offsets were lost in an earlier segment.
                *tail = Tail::at(offset);
            }
            let (position, len) = (first_damage.unwrap_or(entry.position), ENVELOPE_BYTES as u32);
            for _ in 0..offset.count_from(tail.end()) {
                tail.push(Entry { position, len, tag_hash: TAG_UNKNOWN, ..entry });
            }
            tail.push(entry);
        }
        position = frame.header.end();
    }
    if let Some(position) = first_damage {
        log.damage.suspect(segment, position);
    }
    runs.has_holes = first_damage.is_some();
    runs.is_partial = first_damage.is_some() || before.is_some_and(|before| before.is_partial());
    keys.end_segment(segment, &mut runs);
    for (key, tail) in &tails {
        runs.push(*key, tail, segment);
    }
    let bytes = file::encode(&log.geometry, segment, &[runs]);
    log.index_generation.fetch_add(1, SeqCst);
    let published = files::publish_bytes(&*log.disk, &files::index(segment), &bytes);
    if published.is_ok() {
        log.times.set(segment, Head::of(&bytes).times);
    }
    log.index_generation.fetch_add(1, SeqCst);
    Ok(published?)
}
