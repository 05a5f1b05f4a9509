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
const SPOTS_MAX: usize = 1024;
/// Each way. Further ones are dropped, and asked for again.
const PARCELS_MAX: usize = 4;
/// After this many requests, nothing waits for a peer any more.
const ASKED_MAX: u32 = 60;

/// Between two members of a group.
#[derive(Clone, Debug)]
pub enum Parcel {
    /// The frames from here on. A peer that has none does not answer.
    Want(Position),
    /// Committed frames that follow one another, each without what it skips.
    Frames(Bytes),
    /// To the primary: end segments early up to here, so that new checkpoints replace a damaged one.
    RollTo(Position),
}

/// The first place in a segment that is not known to be intact.
#[derive(Clone, Copy, Debug)]
pub(super) struct Spot {
    pub at: Position,
    /// The frame at `at` has been read, and is bad.
    pub is_confirmed: bool,
    /// Some frame of the segment was, so the operator has been told.
    pub is_reported: bool,
    pub asked: u32,
}

pub struct Damage {
    spots: Mutex<BTreeMap<Segment, Spot>>,
    pub(super) is_in_group: bool,
    pub(super) must_check_files: AtomicBool,
    pub(super) must_rewrite_mark: AtomicBool,
    /// Rises when frames have been written back, so that readers drop what they have cached.
    pub(super) restorations: AtomicU64,
    /// The segments below are to be ended early.
    pub roll_to: SharedPosition,
    /// With the number of the link that each came by.
    pub(super) inbox: ArrayQueue<(u64, Parcel)>,
    /// With the number of the link that each is for, unless it is for all.
    pub outbox: ArrayQueue<(Option<u64>, Parcel)>,
}

impl Damage {
    pub(super) fn new(is_in_group: bool) -> Damage {
        Damage {
            spots: Mutex::default(),
            is_in_group,
            must_check_files: AtomicBool::new(false),
            must_rewrite_mark: AtomicBool::new(false),
            restorations: AtomicU64::new(0),
            roll_to: SharedPosition::default(),
            inbox: ArrayQueue::new(PARCELS_MAX),
            outbox: ArrayQueue::new(PARCELS_MAX),
        }
    }

    pub(super) fn spots(&self) -> MutexGuard<'_, BTreeMap<Segment, Spot>> {
        self.spots.lock().expect("no holder panics")
    }

    /// Has a segment read from `at` on, unless it is listed already.
    pub(super) fn suspect(&self, segment: Segment, at: Position) {
        let mut spots = self.spots();
        if spots.len() < SPOTS_MAX {
            spots.entry(segment).or_insert(Spot { at, is_confirmed: false, is_reported: false, asked: 0 });
        }
    }

    /// Whether what cannot be read in a segment now may yet come from a peer.
    pub(super) fn awaits_peer(&self, segment: Segment) -> bool {
        self.is_in_group && self.spots().get(&segment).is_some_and(|spot| spot.asked < ASKED_MAX)
    }
}
