//! The damage that the log's threads have found, and the messages with which group members mend it.
//!
//! Sends and successful reads never take the lock here.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Mutex, MutexGuard};

use bytes::Bytes;
use crossbeam_queue::ArrayQueue;

use super::{Position, Segment, SharedPosition};

/// The most segments that are listed as suspect. Further ones are found again once these are mended.
const SUSPECTS_MAX: usize = 1024;
/// The most messages that wait in each direction. Further ones are dropped, and asked for again.
const MESSAGES_MAX: usize = 4;
/// After this many unanswered requests for a segment's frames, readers stop waiting for a peer.
const ASKED_MAX: u32 = 60;

/// What two members of a group send each other over their replication link, to mend a damaged log.
#[derive(Clone, Debug)]
pub enum MendMessage {
    /// Asks for the frames from this position on. A peer that has none does not answer.
    Want(Position),
    /// The answer: consecutive committed frames, without the space that they skip.
    Frames(Bytes),
    /// To the primary: end segments early up to here, so that new checkpoints replace a damaged one.
    RollTo(Position),
}

/// A segment that may be damaged. The scrub reads it from `at` on, until it finds a bad frame or reaches the end.
#[derive(Clone, Copy, Debug)]
pub(super) struct Suspect {
    /// The first position in the segment that is not known to be intact.
    pub at: Position,
    /// The frame at `at` has been read, and is bad.
    pub is_confirmed: bool,
    /// The operator has been told of a bad frame in this segment.
    pub is_reported: bool,
    /// How often a peer has been asked for the frame at `at`.
    pub asked: u32,
}

/// What is known to be wrong with the log's files. Any thread may report a suspicion. The archiver's thread checks it
/// and mends what it can, and the thread that owns the replication links carries the messages.
pub struct Damage {
    suspects: Mutex<BTreeMap<Segment, Suspect>>,
    pub(super) is_replicated: bool,
    /// The scrub is to check the small files at once.
    pub(super) must_check_files: AtomicBool,
    /// The scrub has found the mark bad, and the allocator is to write it again.
    pub(super) must_rewrite_mark: AtomicBool,
    /// Rises when frames have been written back, so that readers drop what they have cached.
    pub(super) restorations: AtomicU64,
    /// The segments below are to be ended early, so that new checkpoints replace a damaged one.
    pub roll_to: SharedPosition,
    /// Messages from peers, each with the number of the link that it came by.
    pub(super) inbox: ArrayQueue<(u64, MendMessage)>,
    /// Messages for peers, each with the number of its link, or `None` for all links.
    pub outbox: ArrayQueue<(Option<u64>, MendMessage)>,
}

impl Damage {
    pub(super) fn new(is_replicated: bool) -> Damage {
        Damage {
            suspects: Mutex::default(),
            is_replicated,
            must_check_files: AtomicBool::new(false),
            must_rewrite_mark: AtomicBool::new(false),
            restorations: AtomicU64::new(0),
            roll_to: SharedPosition::default(),
            inbox: ArrayQueue::new(MESSAGES_MAX),
            outbox: ArrayQueue::new(MESSAGES_MAX),
        }
    }

    pub(super) fn suspects(&self) -> MutexGuard<'_, BTreeMap<Segment, Suspect>> {
        self.suspects.lock().expect("no holder panics")
    }

    /// Asks the scrub to read a segment from `at` on, unless the segment is listed already.
    pub(super) fn suspect(&self, segment: Segment, at: Position) {
        let mut suspects = self.suspects();
        if suspects.len() < SUSPECTS_MAX {
            suspects.entry(segment).or_insert(Suspect {
                at,
                is_confirmed: false,
                is_reported: false,
                asked: 0,
            });
        }
    }

    /// Whether what cannot be read in a segment now may yet come from a peer.
    pub(super) fn awaits_peer(&self, segment: Segment) -> bool {
        self.is_replicated && self.suspects().get(&segment).is_some_and(|suspect| suspect.asked < ASKED_MAX)
    }
}
