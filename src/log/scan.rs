//! Reads frames one after another with blocking calls, for recovery and for rebuilding an index.

use bytes::Bytes;

use super::frame::{Frame, Header};
use super::{FORMAT_VERSION, Geometry, LogError, Position, files};
use crate::runtime::buffer::BLOCK_BYTES;
use crate::runtime::disk::Disk;

const CHUNK_BYTES: usize = 1 << 20;

pub(super) struct Scanner<'a> {
    disk: &'a dyn Disk,
    geometry: Geometry,
    chunk: (Position, Bytes),
}

impl<'a> Scanner<'a> {
    pub fn new(disk: &'a dyn Disk, geometry: Geometry) -> Scanner<'a> {
        Scanner { disk, geometry, chunk: Default::default() }
    }

    /// The frame at `position`, if all of it is there and intact.
    pub fn frame(&mut self, position: Position) -> Result<Option<Frame>, LogError> {
        let Some(header) = self.header(position)? else { return Ok(None) };
        let frame = self.bytes(position, header.written_bytes())?.map(|bytes| Frame { header, bytes });
        Ok(frame.filter(|frame| frame.is_intact(&self.geometry)))
    }

    pub fn header(&mut self, position: Position) -> Result<Option<Header>, LogError> {
        let block = self.bytes(position, BLOCK_BYTES)?;
        match block.and_then(|block| Header::decode(&block, &self.geometry, position)) {
            Some(Header { version, .. }) if version != FORMAT_VERSION => Err(LogError::Newer {
                file: files::segment(self.geometry.segment(position)),
                what: format!("format version {version}"),
            }),
            header => Ok(header),
        }
    }

    /// `None` if the segment is missing or ends too soon.
    pub fn bytes(&mut self, position: Position, len: usize) -> Result<Option<Bytes>, LogError> {
        if position < self.chunk.0 || position + len > self.chunk.0 + self.chunk.1.len() {
            let segment = self.geometry.segment(position);
            let file = match self.disk.open(&files::segment(segment)).map_err(LogError::from) {
                Err(error) if error.is_missing_file() => return Ok(None),
                other => other?,
            };
            let size = (self.disk.size(&file)? as usize).min(self.geometry.segment_bytes);
            let available = (segment.0 + size / BLOCK_BYTES * BLOCK_BYTES) - position;
            if available < len {
                return Ok(None);
            }
            let chunk =
                self.disk.read(&file, segment.offset_of(position), available.min(len + CHUNK_BYTES))?;
            self.chunk = (position, chunk);
        }
        let start = position - self.chunk.0;
        Ok(Some(self.chunk.1.slice(start..start + len)))
    }
}
