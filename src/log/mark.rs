//! The local mark: how far this node knows its own log to be durable.
//!
//! A frame vouches for those before it, and the mark for the last ones. It has two slots of one block each,
//! written in turn, so that a torn write leaves the other. A slot holds
//! `u64 log id | u64 node id | u64 sequence | u64 epoch | u64 durable position`.

use super::files::{self, MARK};
use super::{Geometry, LogError, Position, random_id};
use crate::runtime::buffer::BLOCK_BYTES;
use crate::runtime::disk::{self, Disk, File};

pub(super) const MAGIC: &[u8; 4] = b"KRXM";

#[derive(Clone, Copy, Debug)]
pub(super) struct Slot {
    log_id: u64,
    node_id: u64,
    sequence: u64,
    pub epoch: u64,
    pub durable: Position,
}

impl Slot {
    /// The later of the intact slots, if there is one.
    pub fn read(disk: &dyn Disk, geometry: &Geometry) -> Result<Option<Slot>, LogError> {
        let bytes = match files::read_all(disk, MARK).map_err(LogError::from) {
            Err(error) if error.is_missing_file() => return Ok(None),
            other => other?,
        };
        let mut slots = Vec::new();
        for block in bytes.chunks(BLOCK_BYTES).take(2) {
            let mut payload = match files::unwrap(MARK, MAGIC, block) {
                Err(LogError::Damaged { .. }) => continue,
                other => other?,
            };
            let [log_id, node_id, sequence, epoch, durable] = files::take_numbers(MARK, &mut payload)?;
            if log_id != geometry.log_id {
                return Err(LogError::damaged(MARK, "it belongs to another log"));
            }
            slots.push(Slot { log_id, node_id, sequence, epoch, durable: Position(durable) });
        }
        Ok(slots.into_iter().max_by_key(|slot| slot.sequence))
    }

    fn write(&self, disk: &dyn Disk, file: &File) -> disk::Result<()> {
        let payload = files::numbers([self.log_id, self.node_id, self.sequence, self.epoch, self.durable.0]);
        disk.write(file, self.sequence % 2 * BLOCK_BYTES as u64, &files::wrap(MAGIC, &[&payload]))
    }
}

pub(super) struct Mark {
    file: File,
    last: Slot,
}

impl Mark {
    /// Carries on from `last`, or starts a new mark that vouches for nothing.
    pub fn open(disk: &dyn Disk, geometry: &Geometry, last: Option<Slot>) -> disk::Result<Mark> {
        let last = match last {
            Some(last) => last,
            None => {
                let first = Slot {
                    log_id: geometry.log_id,
                    node_id: random_id(),
                    sequence: 0,
                    epoch: 0,
                    durable: Position(0),
                };
                let second = Slot { sequence: 1, ..first };
                files::publish(disk, MARK, |file| {
                    first.write(disk, file).and_then(|()| second.write(disk, file))
                })?;
                second
            }
        };
        let file = disk.open(MARK)?;
        // A killed broker may have left `last` unsynced, and the next write goes over the other slot.
        disk.sync(&file)?;
        Ok(Mark { file, last })
    }

    pub fn node(&self) -> u64 {
        self.last.node_id
    }

    pub fn durable(&self) -> Position {
        self.last.durable
    }

    pub fn advance(&mut self, disk: &dyn Disk, epoch: u64, durable: Position) -> disk::Result<()> {
        let next = Slot { sequence: self.last.sequence + 1, epoch, durable, ..self.last };
        next.write(disk, &self.file)?;
        disk.sync(&self.file)?;
        self.last = next;
        Ok(())
    }
}
