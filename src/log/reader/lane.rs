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

#[derive(Clone, Copy, PartialEq)]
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
    /// The longest awaited read that has found no room. Read-ahead leaves that much free.
    refused_bytes: usize,
}

impl Lane {
    pub fn new(ring: Box<dyn Ring>, bytes_max: usize) -> Lane {
        let (reads, waiting) = Default::default();
        Lane {
            ring,
            reads,
            bytes: 0,
            bytes_max,
            submitted_bytes: 0,
            waiting,
            next_ticket: 0,
            refused_bytes: 0,
        }
    }

    /// Tells whether there was room for it.
    pub fn start(&mut self, read: Read, file: &File, at: u64, len: usize, urgency: Urgency) -> bool {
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

    /// Somebody now waits for `position`, which may be in a read that was begun ahead.
    pub fn hurry(&mut self, position: Position) {
        let [awaited, ahead] = &mut self.waiting;
        let holds = |ticket: &u64| matches!(&self.reads[ticket].0, Read::Messages(range) if range.contains(&position));
        let (wanted, rest): (VecDeque<_>, _) = ahead.drain(..).partition(|(ticket, ..)| holds(ticket));
        awaited.extend(wanted);
        *ahead = rest;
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

    const HALF: usize = SUBMITTED_BYTES_MAX / 2;

    fn start(lane: &mut Lane, number: u64, len: usize, urgency: Urgency) -> bool {
        let file = FaultyDisk::new(1).create("f").unwrap();
        lane.start(Read::Messages(Position(number)..Position(number + 1)), &file, 0, len, urgency)
    }

    fn finish(lane: &mut Lane) -> Option<u64> {
        if let (Read::Messages(range), _) = lane.poll_completion()? { Some(range.start.0) } else { None }
    }

    #[test]
    fn the_disk_gets_a_mebibyte_at_a_time_and_what_is_awaited_overtakes_the_rest() {
        let ring = Serial::default();
        let lane = &mut Lane::new(Box::new(ring.clone()), 6 * HALF);
        assert!((0..5).all(|number| start(lane, number, HALF, Urgency::Ahead)));
        assert!(start(lane, 5, HALF, Urgency::Awaited) && !start(lane, 6, HALF, Urgency::Awaited));
        lane.hurry(Position(3));
        assert_eq!(ring.0.lock().unwrap().len(), 2);
        assert_eq!(std::iter::from_fn(|| finish(lane)).collect::<Vec<_>>(), [0, 1, 5, 3, 2, 4]);
    }

    #[test]
    fn read_ahead_does_not_keep_a_large_read_out() {
        let lane = &mut Lane::new(Box::new(Serial::default()), 4 * HALF);
        assert!((0..4).all(|number| start(lane, number, HALF, Urgency::Ahead)));
        for finished in 0..4 {
            assert!(!start(lane, 9, 8 * HALF, Urgency::Awaited) && !start(lane, 4, 1, Urgency::Ahead));
            assert_eq!(finish(lane), Some(finished));
        }
        assert!(start(lane, 9, 8 * HALF, Urgency::Awaited));
        assert_eq!(finish(lane), Some(9));
        assert!((0..4).all(|number| start(lane, number, HALF, Urgency::Ahead)));
    }
}
