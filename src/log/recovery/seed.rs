//! Replaces a replica's log with a copy of the primary's.

use std::sync::Arc;

use super::intent;
use crate::log::format::files::{self, INTENT};
use crate::log::format::{Checkpoint, Frame, Mark, identity};
use crate::log::write::blocking::write_frames;
use crate::log::{Geometry, Position, Result, Segment};
use crate::runtime::{Disk, File, buffer, disk};

/// An unfinished copy of the primary's log, up to one of its checkpoints. A replica writes the frames and the
/// checkpoint into it as they arrive. Until [`Seed::finish`], a restart empties the directory again.
pub struct Seed {
    disk: Arc<dyn Disk>,
    pub geometry: Geometry,
    /// Where the checkpoint stands.
    pub end: Position,
    /// The checkpoint's file, as far as it has arrived.
    pub checkpoint: Vec<u8>,
    current: Option<(Segment, File)>,
}

impl Seed {
    /// Empties the directory. The node gets a new id when the copy is finished.
    pub fn begin(disk: Arc<dyn Disk>, geometry: Geometry, end: Position) -> disk::Result<Seed> {
        intent::store(&*disk, intent::COPY, Position(0), Position(0))?;
        intent::empty(&*disk)?;
        Ok(Seed { disk, geometry, end, checkpoint: Vec::new(), current: None })
    }

    pub fn write(&mut self, frames: &[Frame]) -> disk::Result<()> {
        let (disk, current) = (&*self.disk, &mut self.current);
        let files = write_frames(disk, &self.geometry, frames, |segment| {
            if let Some((_, file)) = current.as_ref().filter(|(open, _)| *open == segment) {
                return Ok(file.clone());
            }
            let file = disk.create(&files::segment(segment))?;
            disk.allocate(&file, self.geometry.segment_bytes as u64)?;
            Ok(current.insert((segment, file)).1.clone())
        })?;
        files.iter().try_for_each(|file| disk.sync(file))
    }

    pub fn check_checkpoint(&self) -> Result<()> {
        if self.end == Position(0) {
            Ok(())
        } else {
            Checkpoint::decode(self.checkpoint.clone().into(), &self.geometry, self.end).map(drop)
        }
    }

    pub fn finish(self) -> disk::Result<()> {
        let disk = &*self.disk;
        if self.end > Position(0) {
            let mut bytes = buffer::zeroed(buffer::round_up(self.checkpoint.len()));
            bytes[..self.checkpoint.len()].copy_from_slice(&self.checkpoint);
            files::publish_bytes(disk, &files::checkpoint(self.end), &bytes)?;
        }
        Mark::open(disk, &self.geometry, None)?;
        identity::write(disk, &self.geometry)?;
        disk.remove(INTENT)?;
        disk.sync_names()
    }
}
