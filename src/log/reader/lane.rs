//! A shard's reads from disk. Few bytes are with the disk at a time, because a device serves what it has been given
//! before a later write, whatever their priorities. The rest wait here, and read-ahead waits longest.

use std::collections::VecDeque;
use std::ops::Range;

use bytes::Bytes;
use rustc_hash::FxHashMap;

use crate::log::Position;
use crate::log::index::pages::GroupId;
use crate::runtime::disk::{self, File, Op, RING_DEPTH, Ring};

const READS_MAX: usize = RING_DEPTH / 2;
/// No more is submitted once the disk has this much. It is enough to keep a device of 5 GB/s and 200 µs busy.
const SUBMITTED_BYTES_MAX: usize = 1 << 20;

#[derive(PartialEq)]
pub(super) enum Read {
    Messages(Range<Position>),
    Index(GroupId),
}

#[derive(Clone, Copy)]
pub(super) enum Urgency {
    Awaited,
    Ahead,
}

pub(super) struct Lane {
    ring: Box<dyn Ring>,
    /// Submitted or waiting, by ticket, with their lengths.
    reads: FxHashMap<u64, (Read, usize)>,
    bytes: usize,
    bytes_max: usize,
    submitted_bytes: usize,
    /// By urgency: ticket, file and offset.
    waiting: [VecDeque<(u64, File, u64)>; 2],
    next_ticket: u64,
}

impl Lane {
    pub fn new(ring: Box<dyn Ring>, bytes_max: usize) -> Lane {
        let (reads, waiting) = Default::default();
        Lane { ring, reads, bytes: 0, bytes_max, submitted_bytes: 0, waiting, next_ticket: 0 }
    }

    /// Tells whether there was room for it.
    pub fn start(&mut self, read: Read, file: &File, at: u64, len: usize, urgency: Urgency) -> bool {
        if !self.reads.is_empty() && (self.reads.len() >= READS_MAX || self.bytes + len > self.bytes_max) {
            return false;
        }
        self.next_ticket += 1;
        self.reads.insert(self.next_ticket, (read, len));
        self.bytes += len;
        self.waiting[urgency as usize].push_back((self.next_ticket, file.clone(), at));
        self.submit();
        true
    }

    pub fn poll_completion(&mut self) -> Option<(Read, disk::Result<Bytes>)> {
        let completion = (!self.reads.is_empty()).then(|| self.ring.poll_completion())??;
        let (read, len) = self.reads.remove(&completion.ticket).expect("a read for each ticket");
        self.bytes -= len;
        self.submitted_bytes -= len;
        self.submit();
        Some((read, completion.result))
    }

    pub fn has(&self, wanted: &Read) -> bool {
        self.reads.values().any(|(read, _)| read == wanted)
    }

    /// The stretch of a read that will bring all of `wanted`.
    pub fn covering(&self, wanted: Range<Position>) -> Option<Range<Position>> {
        self.reads.values().find_map(|(read, _)| match read {
            Read::Messages(it) if it.start <= wanted.start && wanted.end <= it.end => Some(it.clone()),
            _ => None,
        })
    }

    fn submit(&mut self) {
        while self.submitted_bytes < SUBMITTED_BYTES_MAX
            && let Some((ticket, file, at)) = self.waiting.iter_mut().find_map(VecDeque::pop_front)
        {
            let len = self.reads[&ticket].1;
            self.submitted_bytes += len;
            self.ring.submit(ticket, &file, Op::Read { at, len });
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, Mutex};

    use super::*;
    use crate::runtime::disk::{Completion, Disk};
    use crate::runtime::faulty::FaultyDisk;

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
    }

    #[test]
    fn the_disk_gets_a_mebibyte_at_a_time_and_an_awaited_read_overtakes_those_ahead() {
        let (ring, file) = (Serial::default(), FaultyDisk::new(1).create("f").unwrap());
        let mut lane = Lane::new(Box::new(ring.clone()), 5 << 19);
        let mut start = |number, urgency| {
            lane.start(Read::Messages(Position(number)..Position(number + 1)), &file, 0, 1 << 19, urgency)
        };
        assert!((0..4).all(|number| start(number, Urgency::Ahead)) && start(4, Urgency::Awaited));
        assert!(!start(5, Urgency::Awaited), "its budget is spent");
        assert_eq!(ring.0.lock().unwrap().len(), 2);
        let finished = std::iter::from_fn(|| match lane.poll_completion()? {
            (Read::Messages(range), _) => Some(range.start.0),
            _ => None,
        });
        assert_eq!(finished.collect::<Vec<_>>(), [0, 1, 4, 2, 3]);
    }
}
