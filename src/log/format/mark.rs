//! The local mark: how far this node knows its own log to be durable.
//!
//! A frame vouches for those before it, and the mark for the last ones. It has two slots of one block each,
//! written in turn, so that a torn write leaves the other. A slot holds
//! `u64 log id | u64 node id | u64 sequence | u64 epoch | u64 durable position`, and then the three numbers of the
//! [`SteadyClock`] clock.

use super::files::{self, MARK};
use super::{SteadyClock, random_id};
use crate::log::{Geometry, LogError, Position, Result};
use crate::runtime::buffer::BLOCK_BYTES;
use crate::runtime::{Disk, File, disk};

pub const MAGIC: &[u8; 4] = b"KRXM";

/// The content of one of the mark's two slots.
#[derive(Clone, Copy, Debug)]
pub struct Slot {
    log_id: u64,
    node_id: u64,
    sequence: u64,
    pub epoch: u64,
    pub durable: Position,
    pub clock: SteadyClock,
}

impl Slot {
    /// The later of the intact slots, if there is one.
    pub fn read(disk: &dyn Disk, geometry: &Geometry) -> Result<Option<Slot>> {
        let Some(bytes) = files::if_present(files::read_all(disk, MARK))? else { return Ok(None) };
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
            let clock = files::take_numbers(MARK, &mut payload).unwrap_or([0; 3]);
            let [ms, doubted_ms, skew_ms] = clock.map(u64::cast_signed);
            let (durable, clock) = (Position(durable), SteadyClock { ms, doubted_ms, skew_ms });
            slots.push(Slot { log_id, node_id, sequence, epoch, durable, clock });
        }
        Ok(slots.into_iter().max_by_key(|slot| slot.sequence))
    }

    fn write(&self, disk: &dyn Disk, file: &File) -> disk::Result<()> {
        let payload = files::numbers([self.log_id, self.node_id, self.sequence, self.epoch, self.durable.0]);
        let SteadyClock { ms, doubted_ms, skew_ms } = self.clock;
        let clock = files::numbers([ms, doubted_ms, skew_ms].map(i64::cast_unsigned));
        disk.write(file, self.sequence % 2 * BLOCK_BYTES as u64, &files::wrap(MAGIC, &[&payload, &clock]))
    }

    /// Replaces the file with one that has this content in both slots, and returns the later of them.
    fn publish(self, disk: &dyn Disk) -> disk::Result<Slot> {
        let second = Slot { sequence: self.sequence + 1, ..self };
        files::publish(disk, MARK, |file| {
            disk.allocate(file, 2 * BLOCK_BYTES as u64)?;
            self.write(disk, file)?;
            second.write(disk, file)
        })?;
        Ok(second)
    }
}

/// Fails unless both slots are intact.
pub fn check(disk: &dyn Disk, geometry: &Geometry) -> Result<()> {
    let bytes = files::read_all(disk, MARK)?;
    for at in [0, BLOCK_BYTES] {
        files::unwrap(MARK, MAGIC, bytes.get(at..).unwrap_or_default())?;
    }
    Slot::read(disk, geometry).map(drop)
}

/// The mark file, open for writing. While the log is open, the allocator owns it.
pub struct Mark {
    file: File,
    last: Slot,
}

impl Mark {
    /// Carries on from `last`, or starts a new mark that vouches for nothing.
    pub fn open(disk: &dyn Disk, geometry: &Geometry, last: Option<Slot>) -> disk::Result<Mark> {
        let last = match last {
            Some(last) if disk.is_worth_reusing(MARK) => last,
            // This file could not be written on a full disk, but a new one can.
            Some(last) => match last.publish(disk) {
                Ok(published) => published,
                Err(error) if error.is_out_of_space() => {
                    tracing::warn!(%error, "no room for a mark that is overwritten in place; the next start tries again");
                    // The new file may have got its name before the failure.
                    disk.sync_names()?;
                    last
                }
                Err(error) => return Err(error),
            },
            None => {
                let (log_id, node_id, clock) = (geometry.log_id, random_id(), SteadyClock::default());
                Slot { log_id, node_id, sequence: 0, epoch: 0, durable: Position(0), clock }.publish(disk)?
            }
        };
        let file = disk.open(MARK)?;
        // A killed broker may have left `last` unsynced, and the next write goes over the other slot.
        disk.sync(&file)?;
        Ok(Mark { file, last })
    }

    /// The random id that this copy of the log got with its first mark.
    pub fn node(&self) -> u64 {
        self.last.node_id
    }

    pub fn durable(&self) -> Position {
        self.last.durable
    }

    /// Sets the clock that the next slot will hold.
    pub fn set_clock(&mut self, clock: SteadyClock) {
        self.last.clock = clock;
    }

    /// Writes the whole file again, after it has been damaged or removed.
    pub fn rewrite(&mut self, disk: &dyn Disk) -> disk::Result<()> {
        self.last = self.last.publish(disk)?;
        self.file = disk.open(MARK)?;
        Ok(())
    }

    /// Writes the next slot, and syncs it.
    pub fn advance(&mut self, disk: &dyn Disk, epoch: u64, durable: Position) -> disk::Result<()> {
        let next = Slot { sequence: self.last.sequence + 1, epoch, durable, ..self.last };
        next.write(disk, &self.file)?;
        disk.sync(&self.file)?;
        self.last = next;
        Ok(())
    }
}
