//! Reads a data directory without opening its log, and so without changing a byte of it.

mod findings;
mod small_files;
mod verify;
mod walk;

use bytes::Bytes;
pub use findings::{Finding, Severity};
pub use verify::{Model, Report, verify};
pub use walk::{Step, Walk};

use crate::log::format::files::{self, IDENTITY, RAFT};
use crate::log::format::{Checkpoint, Listing, Slot, identity};
use crate::log::{Geometry, LogError, Position, Result};
use crate::runtime::Disk;

/// Is called now and then with the bytes read so far, and roughly their total.
pub type Progress<'a> = &'a dyn Fn(u64, u64);

/// The files of a log that is not open, for the `kerolox log` commands and for repairs.
pub struct Directory<'a> {
    pub(super) disk: &'a dyn Disk,
    pub geometry: Geometry,
    pub listing: Listing,
    /// What the mark vouches for, if it can be read.
    pub marked: Option<Position>,
    /// In a group, a frame's durable position is that of its writer's disk, and vouches for nothing on this one.
    pub(super) is_replicated: bool,
    /// What is wrong with the identity, if the geometry had to be inferred.
    pub(super) identity_fault: Option<String>,
}

impl<'a> Directory<'a> {
    /// Returns `None` if `disk` holds no log.
    pub fn open(disk: &'a dyn Disk) -> Result<Option<Directory<'a>>> {
        let listing = Listing::read(disk)?;
        if !listing.has_log() {
            return Ok(None);
        }
        let (geometry, fault) = identity::read_or_infer(disk)?;
        if !geometry.is_sound() {
            return Err(LogError::damaged(IDENTITY, "no log has its segment size"));
        }
        let marked = Slot::read(disk, &geometry).ok().flatten().map(|slot| slot.durable);
        let is_replicated = disk.list()?.iter().any(|name| name == RAFT);
        let identity_fault = fault.map(|fault| fault.to_string());
        Ok(Some(Directory { disk, geometry, listing, marked, is_replicated, identity_fault }))
    }

    /// A checkpoint's records, which have blank checksums and no positions.
    pub fn checkpoint(&self, position: Position) -> Result<Bytes> {
        Checkpoint::read(self.disk, &self.geometry, position).map(|checkpoint| checkpoint.records)
    }

    /// The name of the file that holds a position.
    pub fn file_of(&self, position: Position) -> String {
        files::segment(self.geometry.segment(position))
    }
}
