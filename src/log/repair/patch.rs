//! Finds the intact records in a damaged part of a segment, and builds new frames round them.

use std::ops::Range;

use crate::log::format::record::{self, KIND_VOID};
use crate::log::format::{
    Builder, CHUNK_BYTES, ENVELOPE_BYTES, Frame, HEADER_BYTES, Header, Record, Scanner, Stamp, files, frame,
};
use crate::log::write::blocking::write_frames;
use crate::log::{Geometry, LogError, Position, Result, TopicId};
use crate::runtime::Disk;
use crate::runtime::buffer::{self, BLOCK_BYTES};

/// A part of one segment that holds no intact frame, read into memory so that it can be searched for records.
pub(super) struct DamagedSpan {
    span: Range<Position>,
    epoch: u64,
    /// No record lay beyond this position. Without a header, it is the end of the span.
    records_end: Position,
    pub has_header: bool,
    /// The content from the start of the span, as far as the file goes.
    bytes: Vec<u8>,
}

/// One piece of a [`DamagedSpan`].
pub(super) enum Part<'a> {
    Intact(Record<'a>),
    Lost(Range<Position>),
}

impl DamagedSpan {
    /// `epoch` is that of `header`, or else of the frame before.
    pub fn read(
        disk: &dyn Disk,
        geometry: &Geometry,
        span: Range<Position>,
        header: Option<Header>,
        epoch: u64,
    ) -> Result<DamagedSpan> {
        let records_end = header.map_or(span.end, |it| span.start + HEADER_BYTES + it.record_bytes);
        let bytes = read(disk, geometry, span.start..records_end)?;
        Ok(DamagedSpan { span, epoch, records_end, has_header: header.is_some(), bytes })
    }

    /// Splits the span into intact records and the stretches between them. A record's checksum holds only in its own
    /// log and place, so trying every byte finds no false record.
    pub fn parts(&self, geometry: &Geometry) -> Vec<Part<'_>> {
        let (start, mut parts) = (self.span.start, Vec::new());
        let searched = &self.bytes[..self.bytes.len().min(self.records_end - start)];
        let (mut at, mut accounted) = (0, HEADER_BYTES);
        while at < searched.len() {
            let (rest, position) = (&searched[at..], start + at);
            if position.is_on_a_block()
                && let Some(stale) = Header::decode(rest, geometry, position)
                && stale.stamp.epoch < self.epoch
            {
                // This frame was cut once, and the disk has lost the write that replaced it.
                at += stale.written_bytes();
                continue;
            }
            // Whatever lies between two records is at least an envelope long.
            let may_start = at == accounted || at >= accounted + ENVELOPE_BYTES;
            // No kind is 0. A body that is a row of small integers would otherwise cost a long checksum every few bytes.
            let is_plausible = may_start
                && rest.get(record::SIGNATURE_AT..).is_some_and(|it| it.starts_with(&record::SIGNATURE))
                && rest[record::SIGNATURE_AT - 1] != 0;
            if is_plausible
                && let Some(record) = Record::decode(rest, position)
                && record.is_intact(geometry)
            {
                if at > accounted {
                    parts.push(Part::Lost(start + accounted..position));
                }
                parts.push(Part::Intact(record));
                at += record.bytes.len();
                accounted = at;
            } else {
                at += 1;
            }
        }
        if start + accounted < self.records_end {
            parts.push(Part::Lost(start + accounted..self.records_end));
        }
        parts
    }

    /// A patch for this span that keeps no record yet.
    pub fn patch(&self) -> Patch {
        let has_content = self.bytes.iter().any(|&byte| byte != 0);
        let DamagedSpan { epoch, records_end, .. } = *self;
        Patch { span: self.span.clone(), epoch, records_end, has_content, kept: Vec::new() }
    }
}

/// What will replace a [`DamagedSpan`]: frames that hold the kept records at their old positions, with void records
/// between them.
pub(super) struct Patch {
    pub span: Range<Position>,
    epoch: u64,
    records_end: Position,
    has_content: bool,
    /// The runs of records that stay.
    kept: Vec<Range<Position>>,
}

impl Patch {
    pub fn keep(&mut self, record: &Record) {
        let end = record.position + record.bytes.len();
        match self.kept.last_mut().filter(|run| run.end == record.position) {
            Some(run) => run.end = end,
            None => self.kept.push(record.position..end),
        }
    }

    /// The blocks that may have held records.
    pub fn blocks(&self) -> Range<Position> {
        self.span.start..self.span.start + buffer::round_up(self.records_end - self.span.start)
    }

    /// The file that [`Patch::save`] writes, unless the span is all zeros.
    pub fn kept_in(&self, repair_epoch: u64) -> Option<String> {
        self.has_content.then(|| files::damaged_blocks(self.span.start, repair_epoch))
    }

    /// Copies the blocks as they are now, less the zeros at their end.
    pub fn save(&self, disk: &dyn Disk, geometry: &Geometry, repair_epoch: u64) -> Result<()> {
        let Some(name) = self.kept_in(repair_epoch) else { return Ok(()) };
        let found = read(disk, geometry, self.span.start..self.records_end)?;
        let used = found.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
        let mut copy = buffer::zeroed(buffer::round_up(used));
        copy[..used].copy_from_slice(&found[..used]);
        Ok(files::publish_bytes(disk, &name, &copy)?)
    }

    /// Overwrites the span. The bytes of a kept record stay as they are, so a torn write cannot harm it.
    pub fn write(&self, disk: &dyn Disk, geometry: &Geometry) -> Result<()> {
        let file = files::open_whole_segment(disk, geometry, geometry.segment(self.span.start))?;
        write_frames(disk, geometry, &self.frames(disk, geometry)?, |_| Ok(file.clone()))?;
        Ok(disk.sync(&file)?)
    }

    /// Builds the new frames. Each begins as late as it can before a run, so none is larger than the frame that it came
    /// from.
    fn frames(&self, disk: &dyn Disk, geometry: &Geometry) -> Result<Vec<Frame>> {
        let found =
            read(disk, geometry, self.span.start..self.kept.last().map_or(self.span.start, |run| run.end))?;
        let build = |span: Range<Position>, records: &[u8]| {
            let stamp = Stamp { position: span.start, epoch: self.epoch, durable: span.start };
            Builder::with_records(*geometry, stamp, records).finish_spanning(span.end - span.start)
        };
        let (mut frames, mut position, mut records) = (Vec::new(), self.span.start, Vec::new());
        for run in &self.kept {
            let bytes = found.get(run.start - self.span.start..run.end - self.span.start).unwrap_or_default();
            let intact = record::iter(bytes, run.start).take_while(|it| it.is_intact(geometry));
            if intact.map(|it| it.bytes.len()).sum::<usize>() != run.end - run.start {
                let cause = format!("at position {}, it reads differently each time", run.start);
                return Err(LogError::damaged(files::segment(geometry.segment(run.start)), cause));
            }
            let mut latest = run.start.0 - HEADER_BYTES as u64;
            // Unless the run follows a header directly, a void record must fit between them.
            if !latest.is_multiple_of(BLOCK_BYTES as u64) {
                latest = latest.saturating_sub(ENVELOPE_BYTES as u64);
            }
            let next = Position(latest - latest % BLOCK_BYTES as u64);
            if next >= position + frame::span_for(records.len()) {
                frames.push(build(position..next, &std::mem::take(&mut records)));
                position = next;
            }
            if let Some(zeros) =
                (run.start - (position + HEADER_BYTES + records.len())).checked_sub(ENVELOPE_BYTES)
            {
                record::build(&mut records, KIND_VOID, TopicId::NONE, |out| out.resize(out.len() + zeros, 0));
            }
            records.extend_from_slice(bytes);
        }
        frames.push(build(position..self.span.end, &records));
        Ok(frames)
    }
}

/// The blocks that hold `range`, which starts on one, as far as the file goes.
fn read(disk: &dyn Disk, geometry: &Geometry, range: Range<Position>) -> Result<Vec<u8>> {
    let (mut scanner, mut bytes) = (Scanner::tolerant(disk, *geometry, CHUNK_BYTES), Vec::new());
    while range.start + bytes.len() < range.end
        && let Some(block) = scanner.bytes(range.start + bytes.len(), BLOCK_BYTES)?
    {
        bytes.extend_from_slice(&block);
    }
    Ok(bytes)
}
