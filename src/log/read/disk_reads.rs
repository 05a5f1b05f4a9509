//! A shard's reads from disk. Few bytes are with the disk at a time, because a device serves what it has been given
//! before a later write, whatever their priorities. The rest wait here, and read-ahead waits longest.
//!
//! A read whose file is not open has the ring open it first, because that too can wait for the disk.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;

use bytes::Bytes;
use rustc_hash::FxHashMap;

use super::cache::OpenFiles;
use super::index_pages::GroupId;
use crate::log::format::files;
use crate::log::{Position, Segment};
use crate::runtime::buffer::BLOCK_BYTES;
use crate::runtime::disk::{self, RING_DEPTH};
use crate::runtime::{DiskError, File, Op, Opening, Ring};

const READS_MAX: usize = RING_DEPTH / 2;
/// No more is submitted once the disk has this much. It is enough to keep a device of 5 GB/s and 200 µs busy.
const SUBMITTED_BYTES_MAX: usize = 1 << 20;

/// What a read is for. It comes back with the result.
#[derive(PartialEq)]
pub(super) enum Read {
    Messages(Range<Position>),
    Index(GroupId),
}

/// The file that a read is from.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Source {
    Segment(Segment),
    /// A segment's index, with the log's index generation, since a rebuild puts another file under the same name.
    Index(Segment, u64),
}

/// A read that has been started and has not finished.
struct Started {
    read: Read,
    source: Source,
    at: u64,
    len: usize,
}

/// A file that is kept open, with its size.
#[derive(Clone)]
struct Open {
    source: Source,
    file: File,
    size: u64,
}

/// Whether a request waits for a read, or the read is only read-ahead. Awaited reads are submitted first.
#[derive(Clone, Copy, PartialEq)]
pub enum Urgency {
    Awaited,
    Ahead,
}

/// Schedules one shard's reads on its ring, and keeps their files open. It bounds the number and the bytes of the reads
/// that have been started, and refuses further ones.
pub(super) struct DiskReads {
    ring: Box<dyn Ring>,
    /// Submitted or waiting, by ticket.
    reads: FxHashMap<u64, Started>,
    segments: OpenFiles<Open>,
    indexes: OpenFiles<Open>,
    /// The reads whose files are being opened. They count as submitted.
    opening: Vec<u64>,
    /// The reads whose files could not be opened.
    failed: Vec<(u64, DiskError)>,
    bytes: usize,
    bytes_max: usize,
    submitted_bytes: usize,
    /// Tickets, by urgency.
    waiting: [VecDeque<u64>; 2],
    next_ticket: u64,
    /// The longest awaited read that has found no room. Read-ahead leaves that much free.
    refused_bytes: usize,
}

impl DiskReads {
    pub fn new(ring: Box<dyn Ring>, bytes_max: usize) -> DiskReads {
        let (reads, segments, indexes, opening, failed, waiting) = Default::default();
        DiskReads {
            ring,
            reads,
            segments,
            indexes,
            opening,
            failed,
            bytes: 0,
            bytes_max,
            submitted_bytes: 0,
            waiting,
            next_ticket: 0,
            refused_bytes: 0,
        }
    }

    /// Starts a read, or returns false if there is no room for it.
    pub fn start(&mut self, read: Read, source: Source, at: u64, len: usize, urgency: Urgency) -> bool {
        let has_room = |len| {
            self.reads.is_empty() || (self.reads.len() < READS_MAX && self.bytes + len <= self.bytes_max)
        };
        match urgency {
            Urgency::Awaited if !has_room(len) => {
                self.refused_bytes = self.refused_bytes.max(len);
                return false;
            }
            Urgency::Ahead if !has_room(len + self.refused_bytes) => return false,
            _ if self.reads.is_empty() || (urgency == Urgency::Awaited && len >= self.refused_bytes) => {
                self.refused_bytes = 0
            }
            _ => {}
        }
        self.next_ticket += 1;
        self.reads.insert(self.next_ticket, Started { read, source, at, len });
        self.bytes += len;
        self.waiting[urgency as usize].push_back(self.next_ticket);
        self.submit();
        true
    }

    pub fn poll_completion(&mut self) -> Option<(Read, disk::Result<Bytes>)> {
        if self.reads.is_empty() {
            return None;
        }
        let (ticket, result) = match self.ring.poll_completion() {
            Some(completion) => (completion.ticket, completion.result),
            None => {
                while let Some(opening) = self.ring.poll_opened() {
                    self.handle_opened(opening);
                }
                self.failed.pop().map(|(ticket, error)| (ticket, Err(error)))?
            }
        };
        let Started { read, len, .. } = self.reads.remove(&ticket).expect("a read for each ticket");
        self.bytes -= len;
        self.submitted_bytes -= len;
        self.submit();
        Some((read, result))
    }

    /// Has a segment and its index opened anew by the next read, in case they have been replaced.
    pub fn close(&mut self, segment: Segment) {
        self.segments.close(segment);
        self.indexes.close(segment);
    }

    pub fn close_below(&mut self, start: Position) {
        self.segments.close_below(start);
        self.indexes.close_below(start);
    }

    /// Makes any waiting read-ahead that covers `position` an awaited read.
    pub fn hurry(&mut self, position: Position) {
        let [awaited, ahead] = &mut self.waiting;
        let holds = |ticket: &u64| matches!(&self.reads[ticket].read, Read::Messages(range) if range.contains(&position));
        let (wanted, rest): (VecDeque<_>, _) = ahead.drain(..).partition(holds);
        awaited.extend(wanted);
        *ahead = rest;
    }

    pub fn has(&self, wanted: &Read) -> bool {
        self.reads.values().any(|started| started.read == *wanted)
    }

    /// The range of a started read that will bring all of `wanted`.
    pub fn covering(&self, wanted: Range<Position>) -> Option<Range<Position>> {
        self.reads.values().find_map(|started| match &started.read {
            Read::Messages(it) if it.start <= wanted.start && wanted.end <= it.end => Some(it.clone()),
            _ => None,
        })
    }

    fn submit(&mut self) {
        while self.submitted_bytes < SUBMITTED_BYTES_MAX
            && let Some(ticket) = self.waiting.iter_mut().find_map(VecDeque::pop_front)
        {
            let Started { source, len, .. } = self.reads[&ticket];
            self.submitted_bytes += len;
            let (files, segment) = self.files_for(source);
            match files.get(segment).filter(|open| open.source == source).cloned() {
                Some(open) => self.submit_read(ticket, &open),
                None => self.open_for(ticket, source),
            }
        }
    }

    fn files_for(&mut self, source: Source) -> (&mut OpenFiles<Open>, Segment) {
        match source {
            Source::Segment(segment) => (&mut self.segments, segment),
            Source::Index(segment, _) => (&mut self.indexes, segment),
        }
    }

    fn open_for(&mut self, ticket: u64, source: Source) {
        if !self.opening.iter().any(|other| self.reads[other].source == source) {
            let name = match source {
                Source::Segment(segment) => files::segment(segment),
                Source::Index(segment, _) => files::index(segment),
            };
            self.ring.submit_open(ticket, &name);
        }
        self.opening.push(ticket);
    }

    fn handle_opened(&mut self, Opening { ticket, result }: Opening) {
        let source = self.reads[&ticket].source;
        let tickets: Vec<_> = self.opening.extract_if(.., |it| self.reads[it].source == source).collect();
        match result {
            Ok((file, size)) => {
                let open = Open { source, file, size };
                for ticket in tickets {
                    self.submit_read(ticket, &open);
                }
                let (files, segment) = self.files_for(source);
                files.insert(segment, open);
            }
            Err(error) => {
                for ticket in tickets {
                    let cause = io::Error::new(error.kind(), error.cause.to_string());
                    self.failed.push((ticket, DiskError::new(error.verb, &error.name, cause)));
                }
            }
        }
    }

    fn submit_read(&mut self, ticket: u64, open: &Open) {
        let Started { source, at, mut len, .. } = self.reads[&ticket];
        // The last group of an index's pages may be a short one. A read of pages that are not there must fail.
        if matches!(source, Source::Index(..)) {
            let pages = open.size.saturating_sub(at) as usize / BLOCK_BYTES;
            len = len.min(pages.max(1) * BLOCK_BYTES);
        }
        self.ring.submit(ticket, &open.file, Op::Read { at, len });
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, Mutex};

    use super::*;
    use crate::runtime::disk::{Completion, Handle};

    /// Finishes its reads in order, one for each poll.
    #[derive(Clone, Default)]
    struct Serial(Arc<Mutex<VecDeque<u64>>>);

    impl Ring for Serial {
        fn submit(&mut self, ticket: u64, _: &File, _: Op) {
            self.0.lock().unwrap().push_back(ticket);
        }

        fn poll_completion(&mut self) -> Option<Completion> {
            Some(Completion { ticket: self.0.lock().unwrap().pop_front()?, result: Ok(Bytes::new()) })
        }

        fn submit_open(&mut self, _: u64, name: &str) {
            panic!("{name} is open already");
        }

        fn poll_opened(&mut self) -> Option<Opening> {
            None
        }
    }

    const HALF: usize = SUBMITTED_BYTES_MAX / 2;

    fn start(disk_reads: &mut DiskReads, number: u64, len: usize, urgency: Urgency) -> bool {
        let file = File::new("f", Handle::Simulated(0));
        let source = Source::Segment(Segment(Position(0)));
        disk_reads.segments.insert(Segment(Position(0)), Open { source, file, size: 0 });
        disk_reads.start(Read::Messages(Position(number)..Position(number + 1)), source, 0, len, urgency)
    }

    fn finish(disk_reads: &mut DiskReads) -> Option<u64> {
        if let (Read::Messages(range), _) = disk_reads.poll_completion()? {
            Some(range.start.0)
        } else {
            None
        }
    }

    #[test]
    fn the_disk_gets_a_mebibyte_at_a_time_and_what_is_awaited_overtakes_the_rest() {
        let ring = Serial::default();
        let disk_reads = &mut DiskReads::new(Box::new(ring.clone()), 6 * HALF);
        assert!((0..5).all(|number| start(disk_reads, number, HALF, Urgency::Ahead)));
        assert!(
            start(disk_reads, 5, HALF, Urgency::Awaited) && !start(disk_reads, 6, HALF, Urgency::Awaited)
        );
        disk_reads.hurry(Position(3));
        assert_eq!(ring.0.lock().unwrap().len(), 2);
        assert_eq!(std::iter::from_fn(|| finish(disk_reads)).collect::<Vec<_>>(), [0, 1, 5, 3, 2, 4]);
    }

    #[test]
    fn read_ahead_does_not_keep_a_large_read_out() {
        let disk_reads = &mut DiskReads::new(Box::new(Serial::default()), 4 * HALF);
        assert!((0..4).all(|number| start(disk_reads, number, HALF, Urgency::Ahead)));
        for finished in 0..4 {
            assert!(
                !start(disk_reads, 9, 8 * HALF, Urgency::Awaited) && !start(disk_reads, 4, 1, Urgency::Ahead)
            );
            assert_eq!(finish(disk_reads), Some(finished));
        }
        assert!(start(disk_reads, 9, 8 * HALF, Urgency::Awaited));
        assert_eq!(finish(disk_reads), Some(9));
        assert!((0..4).all(|number| start(disk_reads, number, HALF, Urgency::Ahead)));
    }
}
