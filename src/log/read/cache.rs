//! What a shard keeps of the log in memory, since direct IO has no page cache, and which files it keeps open.

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;

use crate::log::{Position, Segment};
use crate::runtime::buffer::BLOCK_BYTES;

/// A shard keeps this many segments open, and as many index files.
const OPEN_FILES_MAX: usize = 32;

/// A cache of stretches of the log, evicted oldest first. No extent contains another, so the last one that starts at or
/// before a position is also the one that reaches furthest.
pub(super) struct Extents {
    by_start: BTreeMap<Position, Bytes>,
    /// The start and length of each extent. One that a longer extent has replaced stays here, and counted, until it is
    /// evicted.
    oldest_first: VecDeque<(Position, usize)>,
    pub held_bytes: usize,
    pub budget_bytes: usize,
}

/// One cached stretch of the log.
#[derive(Clone, Copy, Default)]
pub(super) struct Extent<'a> {
    start: Position,
    bytes: &'a [u8],
}

impl<'a> Extent<'a> {
    pub fn get(self, position: Position, len: usize) -> Option<&'a [u8]> {
        self.bytes.get(position.0.checked_sub(self.start.0)? as usize..)?.get(..len)
    }
}

impl Extents {
    pub fn new(budget_bytes: usize) -> Extents {
        Extents { by_start: BTreeMap::new(), oldest_first: VecDeque::new(), held_bytes: 0, budget_bytes }
    }

    pub fn get(&self, position: Position, len: usize) -> Option<&[u8]> {
        self.extent(position, len)?.get(position, len)
    }

    /// The extent that holds all `len` bytes at `position`.
    pub fn extent(&self, position: Position, len: usize) -> Option<Extent<'_>> {
        let (&start, bytes) = self.by_start.range(..=position).next_back()?;
        (position + len <= start + bytes.len()).then_some(Extent { start, bytes })
    }

    pub fn insert(&mut self, start: Position, bytes: Bytes) {
        if self.get(start, bytes.len()).is_some() {
            return;
        }
        while let Some((&inner, held)) = self.by_start.range(start..).next()
            && inner + held.len() <= start + bytes.len()
        {
            self.by_start.remove(&inner);
        }
        // Aligning a buffer costs up to a block.
        self.held_bytes += bytes.len() + BLOCK_BYTES;
        self.oldest_first.push_back((start, bytes.len()));
        self.by_start.insert(start, bytes);
    }

    /// Drops the extent that holds `position`, so that it is read again.
    pub fn discard(&mut self, position: Position) {
        if let Some((&start, _)) = self.by_start.range(..=position).next_back() {
            self.by_start.remove(&start);
        }
    }

    pub fn trim(&mut self) {
        while self.held_bytes > self.budget_bytes
            && let Some((start, len)) = self.oldest_first.pop_front()
        {
            self.held_bytes -= len + BLOCK_BYTES;
            if self.by_start.get(&start).is_some_and(|bytes| bytes.len() == len) {
                self.by_start.remove(&start);
            }
        }
    }
}

/// A small cache of open files by segment. The most recently used is last, and the least recently used is closed first.
pub(super) struct OpenFiles<T>(Vec<(Segment, T)>);

impl<T> Default for OpenFiles<T> {
    fn default() -> Self {
        OpenFiles(Vec::new())
    }
}

impl<T> OpenFiles<T> {
    pub fn get(&mut self, segment: Segment) -> Option<&T> {
        let index = self.0.iter().rposition(|(held, _)| *held == segment)?;
        self.0[index..].rotate_left(1);
        self.0.last().map(|(_, file)| file)
    }

    pub fn insert(&mut self, segment: Segment, file: T) {
        self.close(segment);
        self.0.push((segment, file));
        self.0.drain(..self.0.len().saturating_sub(OPEN_FILES_MAX));
    }

    pub fn close(&mut self, segment: Segment) {
        self.0.retain(|(held, _)| *held != segment);
    }

    pub fn close_below(&mut self, start: Position) {
        self.0.retain(|(held, _)| held.0 >= start);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_extent_never_hides_a_long_one() {
        let mut extents = Extents::new(usize::MAX);
        let mut insert = |start: u8, end: u8| extents.insert(Position(start.into()), (start..end).collect());
        insert(20, 22);
        insert(10, 40);
        insert(30, 31);
        insert(35, 50);
        assert_eq!(extents.get(Position(21), 3), Some(&[21, 22, 23][..]));
        assert_eq!(extents.get(Position(30), 2), Some(&[30, 31][..]));
        assert_eq!(extents.get(Position(48), 2), Some(&[48, 49][..]));
        assert_eq!(extents.get(Position(9), 2), None);
    }

    #[test]
    fn the_oldest_extents_go_first() {
        let mut extents = Extents::new(2 * (BLOCK_BYTES + 1));
        for start in [5, 1, 3] {
            extents.insert(Position(start), vec![0].into());
        }
        extents.trim();
        assert_eq!([5, 1, 3].map(|start| extents.get(Position(start), 1).is_some()), [false, true, true]);
    }
}
