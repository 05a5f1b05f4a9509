//! Reads frames one after another with blocking calls, for recovery, the scrub, repairs and rebuilding an index.

use bytes::Bytes;

use super::{FORMAT_VERSION, Frame, Header, files};
use crate::log::{Geometry, LogError, Position, Result};
use crate::runtime::buffer::{self, BLOCK_BYTES};
use crate::runtime::{Disk, File};

/// How far a scanner reads ahead, unless its caller chooses.
pub const CHUNK_BYTES: usize = 1 << 20;

/// Reads frames at any positions, through a buffer that holds its last read. A frame that is missing or damaged is
/// `None`, not an error.
pub struct Scanner<'a> {
    disk: &'a dyn Disk,
    geometry: Geometry,
    /// The last read, and the position where it began.
    chunk: (Position, Bytes),
    ahead_bytes: usize,
    is_tolerant: bool,
}

impl<'a> Scanner<'a> {
    pub fn new(disk: &'a dyn Disk, geometry: Geometry) -> Scanner<'a> {
        Scanner { disk, geometry, chunk: Default::default(), ahead_bytes: CHUNK_BYTES, is_tolerant: false }
    }

    /// A scanner that treats an unreadable block as zeros, so that a failed read looks like any other damage.
    pub fn tolerant(disk: &'a dyn Disk, geometry: Geometry, ahead_bytes: usize) -> Scanner<'a> {
        Scanner { ahead_bytes, is_tolerant: true, ..Scanner::new(disk, geometry) }
    }

    /// Returns the intact frame at `position`, and those after it that came with the same read and begin below `end`.
    pub fn run(&mut self, mut position: Position, end: Position) -> Result<Vec<Frame>> {
        let (mut frames, end) = (Vec::new(), end.min(self.geometry.segment_end(position)));
        while position < end
            && (frames.is_empty() || self.holds_frame(position)?)
            && let Some(frame) = self.frame(position)?
        {
            position = frame.header.end();
            frames.push(frame);
        }
        Ok(frames)
    }

    /// The frame at `position`, if all of it is there and intact.
    pub fn frame(&mut self, position: Position) -> Result<Option<Frame>> {
        Ok(self.unchecked_frame(position)?.filter(|frame| frame.is_intact(&self.geometry)))
    }

    /// The frame at `position`, if its header is intact and all of it is there. Its records may be damaged.
    pub fn unchecked_frame(&mut self, position: Position) -> Result<Option<Frame>> {
        let Some(header) = self.header(position)? else { return Ok(None) };
        Ok(self.bytes(position, header.written_bytes())?.map(|bytes| Frame { header, bytes }))
    }

    pub fn header(&mut self, position: Position) -> Result<Option<Header>> {
        let block = self.bytes(position, BLOCK_BYTES)?;
        match block.and_then(|block| Header::decode(&block, &self.geometry, position)) {
            Some(Header { version, .. }) if version != FORMAT_VERSION => Err(LogError::Newer {
                file: files::segment(self.geometry.segment(position)),
                what: format!("format version {version}"),
            }),
            header => Ok(header),
        }
    }

    /// Returns `len` bytes at `position`, both in whole blocks. `None` if the segment is missing or ends too soon.
    pub fn bytes(&mut self, position: Position, len: usize) -> Result<Option<Bytes>> {
        if !self.holds(position, len) {
            let segment = self.geometry.segment(position);
            let Some(file) = files::if_present(self.disk.open(&files::segment(segment)))? else {
                return Ok(None);
            };
            let size = (self.disk.size(&file)? as usize).min(self.geometry.segment_bytes);
            let available = (segment.0 + size / BLOCK_BYTES * BLOCK_BYTES) - position;
            if available < len {
                return Ok(None);
            }
            let (at, len) = (segment.offset_of(position), available.min(len + self.ahead_bytes));
            let chunk = match self.disk.read(&file, at, len) {
                Err(_) if self.is_tolerant => self.read_by_block(&file, at, len),
                read => read?,
            };
            self.chunk = (position, chunk);
        }
        let start = position - self.chunk.0;
        Ok(Some(self.chunk.1.slice(start..start + len)))
    }

    fn holds(&self, position: Position, len: usize) -> bool {
        position >= self.chunk.0 && position + len <= self.chunk.0 + self.chunk.1.len()
    }

    fn holds_frame(&mut self, position: Position) -> Result<bool> {
        let header = if self.holds(position, BLOCK_BYTES) { self.header(position)? } else { None };
        Ok(header.is_some_and(|header| self.holds(position, header.written_bytes())))
    }

    fn read_by_block(&self, file: &File, at: u64, len: usize) -> Bytes {
        let mut blocks = buffer::zeroed(len);
        for (at, block) in (at..).step_by(BLOCK_BYTES).zip(blocks.chunks_mut(BLOCK_BYTES)) {
            if let Ok(read) = self.disk.read(file, at, BLOCK_BYTES) {
                block.copy_from_slice(&read);
            }
        }
        blocks.freeze()
    }
}
