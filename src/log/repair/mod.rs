//! Makes a standalone broker's damaged log whole again, without what cannot be read. Nothing may use the log meanwhile.
//!
//! Every intact record stays at its position. What lay between them becomes void records, and what that has cost is
//! logged in a segment of its own at the log's end. Checkpoints on both sides of that segment replace all others, so
//! no start replays the stretches that lack something.
//!
//! The damage is written over only once the losses are durable. Until then a second run finds the same.

mod at_start;
pub mod inspect;
mod patch;
mod planner;
mod stale;

use std::ops::Range;

pub use at_start::open;
use patch::Patch;
pub use planner::plan;

use super::archive::saved_tails;
use super::format::{
    Builder, Checkpoint, Frame, HEADER_BYTES, Listing, Mark, Record, Slot, Stamp, files, frame, identity,
    record,
};
use super::recovery::torn_tail;
use super::write::blocking::overwrite;
use super::{ApplyError, Geometry, Position, Result, Segment};
use crate::runtime::Disk;
use crate::runtime::buffer::BLOCK_BYTES;

/// The state that records build when some may be missing. Its default is that of an empty log. The `state` layer
/// implements it.
///
/// A repair loads a checkpoint, replays the records after it, shows the state every retained record, and then asks it
/// to conclude.
pub trait Repairable: Default {
    /// Applies one of the checkpoint's records.
    fn load(&mut self, record: &Record) -> Result<(), ApplyError>;
    /// Applies a record after the checkpoint. If the record builds on something that is missing, the state makes that
    /// up.
    fn replay(&mut self, record: &Record) -> Result<(), ApplyError>;
    /// Notes a lost stretch after the checkpoint, which may have held any records.
    fn handle_loss(&mut self, stretch: Range<Position>);
    /// Frees what is kept for each message.
    fn forget(&mut self);
    fn log_start(&self) -> Position;
    /// Call after the checkpoint's records, if the log before it is not going to be observed: all of that counts as there.
    fn trust_checkpoint(&mut self);
    /// Called after the replay with each retained record in order. Returns false for a message whose offset another
    /// has, or will get.
    fn observe(&mut self, record: &Record) -> bool;
    /// Works out what is lost, and the records that say so.
    fn conclude(&mut self, ending: &Ending) -> Result<Conclusion, ApplyError>;
    /// After the conclusion, what is lost, in one line of bounded length.
    fn describe_losses(&self) -> String;
}

/// How much of the log a repair reads.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Scope {
    /// All that is retained, as an operator's repair does.
    Whole,
    /// What follows the newest intact checkpoint, as a start does.
    Tail,
}

/// What the log will be like after the repair, for [`Repairable::conclude`].
pub struct Ending<'a> {
    pub start: Position,
    /// The retained stretches that are gone, in order.
    pub removed: &'a [Range<Position>],
    /// The repair's own epoch, and where it begins.
    pub epoch: (u64, Position),
}

/// What a repair must write, as the state has worked it out. The three buffers hold unsealed records.
pub struct Conclusion {
    /// What the repair logs.
    pub records: Vec<u8>,
    /// The checkpoint from before `records`.
    pub before: Vec<u8>,
    /// The checkpoint from after `records`.
    pub after: Vec<u8>,
    /// Whether anything was missing.
    pub has_news: bool,
    /// Whether the records change nothing but the epoch, as when an earlier attempt has logged them all.
    pub is_redundant: bool,
}

/// Something that a repair does to one file.
#[derive(Debug, serde::Serialize)]
pub struct Action {
    pub file: String,
    /// Within the log, if the file is a segment.
    pub position: Option<Position>,
    pub detail: String,
    /// The file that will hold what is removed.
    pub kept_in: Option<String>,
}

/// What a repair will do. Making a plan changes no file, so a dry run can show it; [`Plan::carry_out`] then does it.
pub struct Plan<S> {
    /// The state after its conclusion, which knows what is lost.
    pub state: S,
    pub actions: Vec<Action>,
    scope: Scope,
    geometry: Geometry,
    /// Where the replay began, where the log ends, and the last frame's epoch.
    replay_start: Position,
    end: Position,
    last_epoch: u64,
    /// The repair's own epoch, and where its records begin.
    epoch: u64,
    records_start: Position,
    patches: Vec<Patch>,
    /// `None` if the log itself is whole.
    conclusion: Option<Conclusion>,
    has_bad_identity: bool,
    has_bad_mark: bool,
    bad_checkpoints: Vec<Position>,
    bad_indexes: Vec<Segment>,
}

impl<S> Plan<S> {
    pub fn carry_out(&self, disk: &dyn Disk) -> Result<()> {
        if self.actions.is_empty() {
            return Ok(());
        }
        let (geometry, listing) = (&self.geometry, Listing::read(disk)?);
        // After a kill, what was read may never have been synced.
        for &segment in listing.segments.iter().filter(|it| (self.replay_start..self.end).contains(&it.0)) {
            disk.sync(&disk.open(&files::segment(segment))?)?;
        }
        if self.has_bad_identity {
            identity::write(disk, geometry)?;
        }
        self.save_damage(disk)?;
        let patched = self.patches.iter().map(|patch| geometry.segment(patch.span.start));
        for segment in patched.chain(self.bad_indexes.iter().copied()) {
            files::remove_if_present(disk, &files::index(segment))?;
        }
        disk.sync_names()?;
        let write_patches = || self.patches.iter().try_for_each(|patch| patch.write(disk, geometry));
        let mut end = self.end;
        if let Some(conclusion) = &self.conclusion {
            end = self.log_conclusion(disk, &listing, &conclusion.records)?;
            // Until the patches, a start refuses the log that an operator was repairing. Until the checkpoints, it takes
            // its own repair up again. So whichever tells that the work is unfinished comes last.
            if self.scope == Scope::Tail {
                write_patches()?;
            }
            self.replace_checkpoints(disk, &listing, conclusion, end)?;
            if self.scope == Scope::Whole {
                write_patches()?;
            }
        } else {
            self.set_checkpoints_aside(disk)?;
        }
        let marked = Slot::read(disk, geometry).ok().flatten();
        let mut mark = Mark::open(disk, geometry, marked)?;
        if self.has_bad_mark {
            mark.rewrite(disk)?;
        }
        let epoch = if self.conclusion.is_some() { self.epoch } else { self.epoch - 1 };
        Ok(mark.advance(disk, epoch, end)?)
    }

    fn first_damage(&self) -> Option<Position> {
        self.patches.first().map(|patch| patch.span.start)
    }

    /// Whether an attempt that was cut short has saved the blocks as they were before it.
    fn is_damage_saved(&self, disk: &dyn Disk) -> Result<bool> {
        Ok(saved_tails::suspects(disk)?.iter().any(|&(position, _)| Some(position) == self.first_damage()))
    }

    /// The free space that it takes to carry this out, and then to start.
    fn needed_bytes(&self, listing: &Listing, is_damage_saved: bool) -> u64 {
        let Some(Conclusion { records, before, after, .. }) = &self.conclusion else { return 0 };
        let segment_bytes = self.geometry.segment_bytes;
        // The records may skip up to a frame in each of their segments, and the broker needs one more to write in.
        let end = self.records_start + 2 * records.len() + segment_bytes;
        let segments = self.geometry.segments(self.end, end);
        let missing = segments.filter(|&segment| !listing.has(segment)).count();
        // The allocator makes a segment only while half of one stays free.
        let segments_bytes = if missing > 0 { missing * segment_bytes + segment_bytes / 2 } else { 0 };
        let damaged_bytes: usize =
            self.patches.iter().map(|patch| patch.blocks().end - patch.span.start).sum();
        let saved_bytes = if is_damage_saved { 0 } else { damaged_bytes + BLOCK_BYTES };
        // What lies beyond the end is saved too, and each file is rounded up to a block.
        let slack_bytes = self.geometry.frame_bytes_max();
        (segments_bytes + saved_bytes + before.len() + after.len() + slack_bytes) as u64
    }

    fn save_damage(&self, disk: &dyn Disk) -> Result<()> {
        if self.scope == Scope::Whole {
            return self.patches.iter().try_for_each(|patch| patch.save(disk, &self.geometry, self.epoch));
        }
        let Some(first) = self.first_damage() else { return Ok(()) };
        if self.is_damage_saved(disk)? {
            return Ok(());
        }
        let stretches: Vec<_> = self.patches.iter().map(Patch::blocks).collect();
        torn_tail::save(disk, self.geometry, &saved_tails::suspect_name(first, self.epoch), &stretches)
    }

    /// Cuts any torn tail, appends the conclusion's records, and returns the log's new end.
    fn log_conclusion(&self, disk: &dyn Disk, listing: &Listing, records: &[u8]) -> Result<Position> {
        let geometry = &self.geometry;
        let headers = torn_tail::frames_beyond(disk, *geometry, self.end, listing)?;
        let torn = torn_tail::stretches(disk, *geometry, self.end, &headers, listing)?;
        torn_tail::cut(disk, *geometry, &files::cut(self.end, self.epoch), &torn)?;
        let frames = self.closing_frames(records);
        for frame in &frames {
            overwrite(disk, geometry, geometry.segment(frame.position()), std::slice::from_ref(frame))?;
        }
        Ok(frames.last().map_or(boundary(geometry, self.end), |last| last.header.end()))
    }

    /// Writes checkpoints on both sides of the conclusion's records, and removes all others. `end` is the log's new
    /// end.
    fn replace_checkpoints(
        &self,
        disk: &dyn Disk,
        listing: &Listing,
        conclusion: &Conclusion,
        end: Position,
    ) -> Result<()> {
        let geometry = &self.geometry;
        let publish = |position, epoch, records: &[u8]| {
            let checkpoint = Checkpoint { position, epoch, records: records.to_vec().into() };
            files::publish_bytes(disk, &files::checkpoint(position), &checkpoint.encode(geometry))
        };
        publish(end, self.epoch, &conclusion.after)?;
        self.set_checkpoints_aside(disk)?;
        for &older in &listing.checkpoints {
            files::remove_if_present(disk, &files::checkpoint(older))?;
        }
        // A repair that was taken up again may have no segment's start before its records.
        if self.records_start < end && self.records_start == boundary(geometry, self.end) {
            publish(self.records_start, self.last_epoch, &conclusion.before)?;
        }
        Ok(disk.sync_names()?)
    }

    /// The frames that skip to `records_start`, hold `records` from there on, and end their last segment.
    fn closing_frames(&self, mut records: &[u8]) -> Vec<Frame> {
        let (geometry, mut frames) = (&self.geometry, Vec::<Frame>::new());
        let next = |frames: &[Frame]| frames.last().map_or(self.end, |last| last.header.end());
        let stamp = |position, epoch| Stamp { position, epoch, durable: self.end };
        let skip = |frames: &mut Vec<Frame>, epoch| {
            let position = next(frames);
            if position < boundary(geometry, position) {
                frames.push(Frame::skip(geometry, stamp(position, epoch)));
            }
        };
        if self.end < self.records_start {
            skip(&mut frames, self.last_epoch);
        }
        while !records.is_empty() {
            let ends = record::iter(records, Position(0)).map(|it| it.position.0 as usize + it.bytes.len());
            let fitting = ends.take_while(|end| HEADER_BYTES + end <= geometry.frame_bytes_max());
            let (taken, rest) = records.split_at(fitting.last().expect("a repair's records are small"));
            if next(&frames) + frame::span_for(taken.len()) > geometry.segment_end(next(&frames)) {
                skip(&mut frames, self.epoch);
            }
            frames.push(Builder::with_records(*geometry, stamp(next(&frames), self.epoch), taken).finish());
            records = rest;
        }
        skip(&mut frames, self.epoch);
        frames
    }

    fn set_checkpoints_aside(&self, disk: &dyn Disk) -> Result<()> {
        for &position in &self.bad_checkpoints {
            files::set_aside(disk, &files::checkpoint(position))?;
        }
        Ok(())
    }
}

/// The first start of a segment from `position` on.
fn boundary(geometry: &Geometry, position: Position) -> Position {
    Position(position.0.next_multiple_of(geometry.segment_bytes as u64))
}
