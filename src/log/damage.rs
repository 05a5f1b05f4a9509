//! The damage that the log's threads have met, and what passes between the archiver and the links to mend it.
//!
//! Only a read that has gone wrong takes the lock here.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Mutex, MutexGuard};

use bytes::Bytes;
use crossbeam_queue::ArrayQueue;

use super::position::{Position, Segment, SharedPosition};

/// Of segments. Further ones are found again once these are mended.
const SUSPECTS_MAX: usize = 1024;
/// Each way. Further ones are dropped, and asked for again.
const MESSAGES_MAX: usize = 4;
/// After this many requests, nothing waits for a peer any more.
const ASKED_MAX: u32 = 60;

/// Between two members of a group.
#[derive(Clone, Debug)]
pub enum MendMessage {
    /// The frames from here on. A peer that has none does not answer.
    Want(Position),
    /// Committed frames that follow one another, each without what it skips.
    Frames(Bytes),
    /// To the primary: end segments early up to here, so that new checkpoints replace a damaged one.
    RollTo(Position),
}

/// The first place in a segment that is not known to be intact.
#[derive(Clone, Copy, Debug)]
pub(super) struct Suspect {
    pub at: Position,
    /// The frame at `at` has been read, and is bad.
    pub is_confirmed: bool,
    /// Some frame of the segment was, so the operator has been told.
    pub is_reported: bool,
    pub asked: u32,
}

pub struct Damage {
    suspects: Mutex<BTreeMap<Segment, Suspect>>,
    pub(super) is_in_group: bool,
    pub(super) must_check_files: AtomicBool,
    pub(super) must_rewrite_mark: AtomicBool,
    /// Rises when frames have been written back, so that readers drop what they have cached.
    pub(super) restorations: AtomicU64,
    /// The segments below are to be ended early.
    pub roll_to: SharedPosition,
    /// With the number of the link that each came by.
    pub(super) inbox: ArrayQueue<(u64, MendMessage)>,
    /// With the number of the link that each is for, unless it is for all.
    pub outbox: ArrayQueue<(Option<u64>, MendMessage)>,
}

impl Damage {
    pub(super) fn new(is_in_group: bool) -> Damage {
        Damage {
            suspects: Mutex::default(),
            is_in_group,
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

    /// Has a segment read from `at` on, unless it is listed already.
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
        self.is_in_group && self.suspects().get(&segment).is_some_and(|suspect| suspect.asked < ASKED_MAX)
    }
}
