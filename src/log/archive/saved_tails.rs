//! Looks after the files in which a start has saved the end of the log.
//!
//! A `.cut` file holds frames that were never acknowledged. A `.suspect` file holds frames that may have been, so it is
//! reported as damage for as long as it is there. Both are deleted when retention passes their position.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use crate::log::format::files;
use crate::log::{Log, Position};
use crate::runtime::{Disk, disk};

const CHECK_INTERVAL: Duration = Duration::from_secs(1);
const SUSPECT: &str = ".suspect";

/// The name for broken frames that may have been acknowledged.
pub fn suspect_name(position: Position, epoch: u64) -> String {
    format!("{position:020}-{epoch}{SUSPECT}")
}

/// The position and the epoch of each suspect file, in order.
pub fn suspects(disk: &dyn Disk) -> disk::Result<BTreeSet<(Position, u64)>> {
    Ok(list(disk)?.iter().filter(|file| file.is_suspect).map(|file| (file.position, file.epoch)).collect())
}

fn list(disk: &dyn Disk) -> disk::Result<Vec<SavedTail>> {
    Ok(disk.list()?.into_iter().filter_map(SavedTail::parse).collect())
}

/// A `.cut` or a `.suspect` file.
struct SavedTail {
    name: String,
    position: Position,
    epoch: u64,
    is_suspect: bool,
}

impl SavedTail {
    fn parse(name: String) -> Option<SavedTail> {
        let (position, epoch) = name.split_once('.')?.0.split_once('-')?;
        let (position, epoch) = (Position(position.parse().ok()?), epoch.parse().ok()?);
        let is_suspect = name == suspect_name(position, epoch);
        let is_ours = is_suspect || name == files::cut(position, epoch);
        is_ours.then_some(SavedTail { name, position, epoch, is_suspect })
    }
}

/// The saved tails in the data directory. Only a start adds one.
#[derive(Default)]
pub struct SavedTails {
    files: Vec<SavedTail>,
    /// On a replica, where its log ended at the start. What it has committed from there on came from a primary.
    copied_from: Option<Position>,
    checked_at: Option<Instant>,
}

impl SavedTails {
    pub fn read(disk: &dyn Disk, copied_from: Option<Position>) -> disk::Result<SavedTails> {
        Ok(SavedTails { files: list(disk)?, copied_from, checked_at: None })
    }

    /// Deletes the files that have expired, and stops reporting those that are gone or no longer matter.
    pub fn step(&mut self, log: &Log, now: Instant) {
        if self.checked_at.is_some_and(|at| now - at < CHECK_INTERVAL) {
            return;
        }
        self.checked_at = Some(now);
        let copied_from = self.copied_from;
        // After a failure the file stays listed, and is tried again.
        self.files.retain_mut(|file| review(log, file, copied_from).unwrap_or(true));
    }

    /// A sentence for each suspect file.
    pub fn damage(&self) -> impl Iterator<Item = String> {
        self.files.iter().filter(|file| file.is_suspect).map(|SavedTail { name, position, .. }| {
            format!(
                "{name} holds the end of the log from position {position}, which a crash tore or which was damaged \
                 after it had been acknowledged. Delete the file to end this report"
            )
        })
    }
}

/// Deletes or renames one file if it is time to, and returns whether the file is still there.
fn review(log: &Log, file: &mut SavedTail, copied_from: Option<Position>) -> disk::Result<bool> {
    let disk = &*log.disk;
    if file.position < log.start.get() {
        files::remove_if_present(disk, &file.name)?;
        return Ok(false);
    }
    if !file.is_suspect {
        return Ok(true);
    }
    if disk.open(&file.name).is_err_and(|error| error.is_not_found()) {
        return Ok(false);
    }
    if copied_from.is_some_and(|from| (from..log.committed.get()).contains(&file.position)) {
        let name = files::cut(file.position, file.epoch);
        disk.rename(&file.name, &name)?;
        disk.health().count_mended();
        tracing::info!(at = file.position.0, "the primary has replaced the broken end of the log");
        file.name = name;
        file.is_suspect = false;
    }
    Ok(true)
}
