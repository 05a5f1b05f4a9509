//! Walks the frames of a log, past any damage, to the end that recovery would find.

use super::Directory;
use crate::log::format::{CHUNK_BYTES, Frame, HEADER_BYTES, Header, Scanner};
use crate::log::recovery::torn_tail::{self, frames_beyond};
use crate::log::{LogError, Position, Result};
use crate::runtime::buffer::BLOCK_BYTES;

/// What a [`Walk`] finds next.
pub enum Step {
    Frame(Frame),
    Hole(Hole),
    /// The last step, if frames that nobody vouches for lie at or beyond the log's end.
    TornTail {
        frames: usize,
        bytes: usize,
        /// The first of them is broken, so it may have been acknowledged and then damaged.
        may_be_damage: bool,
    },
}

/// Damage: a stretch that was synced once, and holds no intact frame now.
pub struct Hole {
    /// The first record that is bad, or else where the frame should be.
    pub position: Position,
    pub cause: String,
    /// The frame, if its header is intact. Some of its records may be too.
    pub broken_frame: Option<Frame>,
}

/// Steps through a closed log's frames in order. Unlike recovery, it reports damage and goes on beyond it.
pub struct Walk<'a> {
    pub(crate) directory: &'a Directory<'a>,
    scanner: Scanner<'a>,
    position: Position,
    stop: Position,
    epoch: u64,
    /// The furthest position that is known to have been synced.
    durable: Position,
    /// Whether a broken frame that nobody vouches for is a hole, and not the end.
    crosses_torn_frames: bool,
}

impl<'a> Walk<'a> {
    /// `start` is that of a segment. No step begins at or beyond `stop`.
    pub fn new(directory: &'a Directory<'a>, start: Position, stop: Option<Position>) -> Walk<'a> {
        let durable = directory.marked.max(directory.listing.checkpoints.last().copied()).unwrap_or_default();
        let scanner = Scanner::new(directory.disk, directory.geometry);
        let stop = stop.unwrap_or(Position(u64::MAX));
        Walk { directory, scanner, position: start, stop, epoch: 0, durable, crosses_torn_frames: false }
    }

    /// Makes the walk suit a repair: an unreadable block counts as damage to that block alone, and every broken frame
    /// counts as damage.
    pub(crate) fn tolerant(self) -> Walk<'a> {
        let scanner = Scanner::tolerant(self.directory.disk, self.directory.geometry, CHUNK_BYTES);
        Walk { scanner, crosses_torn_frames: true, ..self }
    }

    /// Where the next step begins; after the last, the end.
    pub fn position(&self) -> Position {
        self.position
    }

    pub fn step(&mut self) -> Result<Option<Step>> {
        let start = self.position;
        if start >= self.stop {
            return Ok(None);
        }
        match self.try_step() {
            Err(LogError::Disk(error)) if error.is_failed_read() => {
                self.position = self.directory.geometry.segment_end(start);
                let cause =
                    format!("the rest of the file was not checked, since a read failed: {}", error.cause);
                Ok(Some(Step::Hole(Hole { position: start, cause, broken_frame: None })))
            }
            other => other,
        }
    }

    fn try_step(&mut self) -> Result<Option<Step>> {
        let Directory { disk, geometry, listing, is_replicated, .. } = self.directory;
        if let Some(frame) =
            self.scanner.frame(self.position)?.filter(|it| it.header.stamp.epoch >= self.epoch)
        {
            (self.position, self.epoch) = (frame.header.end(), frame.header.stamp.epoch);
            return Ok(Some(Step::Frame(frame)));
        }
        if self.position >= self.durable {
            let beyond = frames_beyond(*disk, *geometry, self.position, listing)?;
            let vouched = beyond.iter().filter(|_| !is_replicated).map(|header| header.stamp.durable);
            self.durable = vouched.fold(self.durable, Position::max);
            if self.position >= self.durable {
                let broken_to =
                    torn_tail::end_of_broken_frame(*disk, *geometry, self.position, self.epoch, &beyond)?;
                match broken_to {
                    Some(end) if self.crosses_torn_frames => self.durable = end,
                    _ => return Ok(self.end_at_torn_tail(&beyond, broken_to)),
                }
            }
        }
        self.cross_hole().map(|hole| Some(Step::Hole(hole)))
    }

    /// `broken_to` is where the frame at the log's end reaches, if it has left a trace.
    fn end_at_torn_tail(&mut self, beyond: &[Header], broken_to: Option<Position>) -> Option<Step> {
        self.stop = self.position;
        let (mut frames, mut bytes) = (beyond.len(), beyond.iter().map(Header::written_bytes).sum());
        let has_header = beyond.first().is_some_and(|header| header.stamp.position == self.position);
        if let Some(end) = broken_to.filter(|_| !has_header) {
            frames += 1;
            bytes += end - self.position;
        }
        (bytes > 0).then_some(Step::TornTail { frames, bytes, may_be_damage: broken_to.is_some() })
    }

    fn header(&mut self) -> Result<Option<Header>> {
        Ok(self.scanner.header(self.position)?.filter(|header| header.stamp.epoch >= self.epoch))
    }

    fn cross_hole(&mut self) -> Result<Hole> {
        let (Directory { geometry, listing, .. }, start) = (self.directory, self.position);
        let header = self.header()?;
        let Some(bytes) = self.scanner.bytes(start, header.map_or(BLOCK_BYTES, |it| it.written_bytes()))?
        else {
            // The mark lags, so any of what is gone may have been acknowledged.
            self.position = geometry.segment_end(start);
            let exists = listing.has(geometry.segment(start));
            let cause = if exists { "the file is cut short" } else { "the file is missing" };
            return Ok(Hole { position: start, cause: cause.into(), broken_frame: None });
        };
        let Some(header) = header else {
            let limit = geometry.segment_end(start).min(self.durable);
            while self.position < limit && self.header()?.is_none() {
                self.position = self.position + BLOCK_BYTES;
            }
            let cause = format!("no frame has an intact header from here to position {}", self.position);
            return Ok(Hole { position: start, cause, broken_frame: None });
        };
        self.position = header.end();
        let (frame, first) = (Frame { header, bytes }, start + HEADER_BYTES);
        let intact_bytes: usize =
            frame.records().take_while(|it| it.is_intact(geometry)).map(|it| it.bytes.len()).sum();
        let (position, cause) = if intact_bytes < header.record_bytes {
            (first + intact_bytes, format!("a record fails its checksum, in the frame at position {start}"))
        } else {
            (start, "the frame's records are intact, but its padding or its digest is wrong".into())
        };
        Ok(Hole { position, cause, broken_frame: Some(frame) })
    }
}
