//! Writes a segment's index again, from the segment and from the index before it.
//!
//! Damage in the segment costs only the damaged messages. Their offsets get entries that no record answers to, or
//! none, and a read of them fails either way.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::SeqCst;

use crate::log::error::LogError;
use crate::log::format::files;
use crate::log::format::frame::Frame;
use crate::log::format::record::{ENVELOPE_BYTES, MESSAGE_BYTES_MIN};
use crate::log::format::scanner::{CHUNK_BYTES, Scanner};
use crate::log::index::file::{self, IndexFile};
use crate::log::index::keys::Keys;
use crate::log::index::{Entry, Runs, TAG_UNKNOWN, Tail};
use crate::log::position::Segment;
use crate::log::shared::Log;
use crate::runtime::buffer::BLOCK_BYTES;

/// `before` is `None` for the first segment that is retained.
pub fn rebuild(log: &Log, segment: Segment, before: Option<IndexFile>) -> Result<(), LogError> {
    let earlier = before.iter().flat_map(|index| index.rows());
    let mut tails: BTreeMap<_, _> = earlier.map(|row| (row.key, Tail::at(row.end()))).collect();
    let mut scanner = Scanner::tolerant(&*log.disk, log.geometry, CHUNK_BYTES);
    let (mut position, mut first_damage) = (segment.0, None);
    let (mut runs, mut keys) = (Runs::default(), Keys::default());
    while position < log.geometry.segment_end(segment.0) {
        let header = scanner.header(position)?;
        let bytes =
            header.map(|header| scanner.bytes(position, header.written_bytes())).transpose()?.flatten();
        let Some(frame) = header.zip(bytes).map(|(header, bytes)| Frame { header, bytes }) else {
            first_damage.get_or_insert(position);
            position = position + BLOCK_BYTES;
            continue;
        };
        let is_intact = frame.is_intact(&log.geometry);
        first_damage = first_damage.or((!is_intact).then_some(position));
        for record in frame.records().filter(|record| is_intact || record.is_intact(&log.geometry)) {
            if let Some(pending) = record.message().filter(|_| record.is_pending()) {
                runs.newest_pending_ms = runs.newest_pending_ms.max(pending.place().store_ms);
                continue;
            }
            let Some((key, offset, entry)) = Entry::of(&record, &mut keys) else { continue };
            let tail = tails.entry(key).or_insert_with(|| Tail::at(offset));
            let lost_max = first_damage.map_or(0, |_| (record.position - segment.0) / MESSAGE_BYTES_MIN);
            if tail.first() == tail.end() && offset > tail.end() + lost_max as u64 {
                // They were lost in an earlier segment.
                *tail = Tail::at(offset);
            }
            let (position, len) = (first_damage.unwrap_or(entry.position), ENVELOPE_BYTES as u32);
            (0..offset.count_from(tail.end()))
                .for_each(|_| tail.push(Entry { position, len, tag_hash: TAG_UNKNOWN, ..entry }));
            tail.push(entry);
        }
        position = frame.header.end();
    }
    if let Some(position) = first_damage {
        log.damage.suspect(segment, position);
    }
    runs.is_partial = first_damage.is_some() || before.is_some_and(|before| before.is_partial());
    keys.end_segment(segment, &mut runs);
    tails.into_iter().for_each(|(key, tail)| runs.push(key, &tail, segment));
    let bytes = file::encode(&log.geometry, segment, &[runs]);
    log.index_generation.fetch_add(1, SeqCst);
    let published = files::publish_bytes(&*log.disk, &files::index(segment), &bytes);
    if published.is_ok() {
        log.times.set(segment, file::times_of(&bytes));
    }
    log.index_generation.fetch_add(1, SeqCst);
    Ok(published?)
}
