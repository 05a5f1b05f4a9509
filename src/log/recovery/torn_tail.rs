//! Finds, saves and zeroes what is left of frames at and beyond the gap where a replay ends.
//!
//! A write that a crash tore and a frame that was synced, acknowledged and then damaged look alike. So a frame that has
//! left any trace counts as one that may have been acknowledged. One that has left none counts as never written, and
//! then nothing beyond it was acknowledged either, because the log commits in order.

use std::ops::Range;

use memchr::memmem::Finder;

use crate::log::format::files::{self, CUT_MAGIC};
use crate::log::format::{HEADER_BYTES, Header, Listing, Record, Scanner, record};
use crate::log::{Geometry, LogError, Position, Result};
use crate::runtime::Disk;
use crate::runtime::buffer::{self, BLOCK_BYTES, round_up};

/// Where the broken frame at `gap` ends, if it has left a trace: a header, or an intact record. `epoch` is that of the
/// frame before it, and `beyond` has the headers from the gap on.
pub fn end_of_broken_frame(
    disk: &dyn Disk,
    geometry: Geometry,
    gap: Position,
    epoch: u64,
    beyond: &[Header],
) -> Result<Option<Position>> {
    let next = beyond.first();
    if let Some(header) = next.filter(|header| header.stamp.position == gap) {
        return Ok((header.stamp.epoch >= epoch).then(|| header.end()));
    }
    let mut scanner = Scanner::new(disk, geometry);
    let Some(block) = scanner.bytes(gap, BLOCK_BYTES)? else { return Ok(None) };
    let furthest = geometry.segment_end(gap).min(gap + geometry.frame_bytes_max());
    let next = next.map(|header| header.stamp.position).filter(|&next| next <= furthest);
    let messages = messages_in(&mut scanner, geometry, gap..next.unwrap_or(furthest))?;

    let first_record = Record::decode(&block[HEADER_BYTES..], gap + HEADER_BYTES);
    let has_trace = !messages.is_empty()
        || Header::has_trace(&block, &geometry, gap)
        || first_record.is_some_and(|record| record.is_intact(&geometry));
    let last_message_end = messages.last().map(|blocks| blocks.end);
    Ok(has_trace.then(|| next.or(last_message_end).unwrap_or(furthest)))
}

/// The blocks from `gap` on that hold the frames of `headers`, or a message whose frame has lost its header.
/// The stretches are in order, and each lies in one segment.
pub fn stretches(
    disk: &dyn Disk,
    geometry: Geometry,
    gap: Position,
    headers: &[Header],
    listing: &Listing,
) -> Result<Vec<Range<Position>>> {
    let blocks_of = |header: &Header| header.stamp.position..header.stamp.position + header.written_bytes();
    let mut found: Vec<_> = headers.iter().map(blocks_of).collect();
    // The last write may have begun at the very end of the window.
    let end = gap + geometry.window_bytes() + geometry.frame_bytes_max();
    let mut scanner = Scanner::new(disk, geometry);
    for segment in geometry.segments(gap, end).filter(|&segment| listing.has(segment)) {
        let searched = gap.max(segment.0)..end.min(geometry.segment_end(segment.0));
        found.extend(messages_in(&mut scanner, geometry, searched)?);
    }
    found.sort_unstable_by_key(|stretch| stretch.start);
    let mut merged = Vec::new();
    for stretch in found {
        push_merged(&mut merged, stretch);
    }
    Ok(merged)
}

/// The blocks of the intact messages that begin in `range`, which is whole blocks of one segment.
fn messages_in(
    scanner: &mut Scanner,
    geometry: Geometry,
    range: Range<Position>,
) -> Result<Vec<Range<Position>>> {
    let (signature, mut found) = (Finder::new(&record::SIGNATURE), Vec::new());
    for block in (range.start.0..range.end.0).step_by(BLOCK_BYTES).map(Position) {
        // A record may begin in the last bytes of a block.
        let bytes = match scanner.bytes(block, 2 * BLOCK_BYTES)? {
            None => scanner.bytes(block, BLOCK_BYTES)?,
            two_blocks => two_blocks,
        };
        let Some(bytes) = bytes else { break };
        let searched = &bytes[record::SIGNATURE_AT..];
        for at in signature.find_iter(searched).take_while(|&at| at < BLOCK_BYTES) {
            let len = record::length_if_placed_at(&bytes[at..], block + at);
            let Some(len) = len.filter(|&len| len <= geometry.frame_bytes_max()) else { continue };
            let Some(whole) = scanner.bytes(block, round_up(at + len))? else { continue };
            if Record::decode(&whole[at..], block + at).is_some_and(|record| record.is_intact(&geometry)) {
                push_merged(&mut found, block..block + whole.len());
            }
        }
    }
    Ok(found)
}

/// Appends a stretch that starts no earlier than the last one, and joins the two if they overlap.
fn push_merged(stretches: &mut Vec<Range<Position>>, stretch: Range<Position>) {
    match stretches.last_mut() {
        Some(last) if stretch.start < last.end => last.end = last.end.max(stretch.end),
        _ => stretches.push(stretch),
    }
}

/// The headers in the window from `gap` on, and those at the start of any segment beyond the window.
pub fn frames_beyond(
    disk: &dyn Disk,
    geometry: Geometry,
    gap: Position,
    listing: &Listing,
) -> Result<Vec<Header>> {
    let window_end = gap + geometry.window_bytes();
    let in_window = (gap.0..window_end.0).step_by(BLOCK_BYTES).map(Position);
    let later_segments =
        listing.segments.iter().map(|segment| segment.0).filter(|&start| start >= window_end);
    let mut scanner = Scanner::new(disk, geometry);
    let exists = |&position: &Position| listing.has(geometry.segment(position));
    let positions = in_window.filter(exists).chain(later_segments);
    positions.filter_map(|position| scanner.header(position).transpose()).collect()
}

/// Saves stretches beyond the log's end under `name` and zeroes them, so that no later crash can bring them back.
pub fn cut(disk: &dyn Disk, geometry: Geometry, name: &str, stretches: &[Range<Position>]) -> Result<()> {
    let Some(at) = stretches.first().map(|first| first.start.0) else { return Ok(()) };
    let bytes: usize = stretches.iter().map(|stretch| stretch.end - stretch.start).sum();
    match save(disk, geometry, name, stretches) {
        Ok(()) => tracing::warn!(at, bytes, saved_in = name, "cut a torn tail"),
        Err(LogError::Disk(error)) if error.is_out_of_space() => {
            // An empty file takes no block, and its name still says what has happened.
            let noted_in = files::publish(disk, name, |_| Ok(())).is_ok().then_some(name);
            tracing::warn!(at, bytes, noted_in, "cut a torn tail; no room to save it");
        }
        Err(error) => return Err(error),
    }
    for in_segment in stretches.chunk_by(|a, b| geometry.segment(a.start) == geometry.segment(b.start)) {
        let segment = geometry.segment(in_segment[0].start);
        let file = disk.open(&files::segment(segment))?;
        for stretch in in_segment {
            let zeros = buffer::zeroed(stretch.end - stretch.start);
            disk.write(&file, segment.offset_of(stretch.start), &zeros)?;
        }
        disk.sync(&file)?;
    }
    Ok(())
}

/// Copies stretches of the log, each of whole blocks in one segment, to a file.
pub fn save(disk: &dyn Disk, geometry: Geometry, name: &str, stretches: &[Range<Position>]) -> Result<()> {
    let (mut scanner, mut found) = (Scanner::new(disk, geometry), Vec::new());
    for stretch in stretches {
        found.push(scanner.bytes(stretch.start, stretch.end - stretch.start)?.unwrap_or_default());
    }
    let parts: Vec<&[u8]> = found.iter().map(|bytes| &bytes[..]).collect();
    Ok(files::publish_bytes(disk, name, &files::wrap(CUT_MAGIC, &parts))?)
}
