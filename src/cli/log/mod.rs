//! `kerolox log`: checks, prints, repairs or restores a data directory without a broker.

mod dump;
mod records;
mod repair;
mod restore;
mod verify;

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use clap::Subcommand;

use crate::runtime::read_only::ReadOnlyDisk;

/// The subcommands of `kerolox log`.
#[derive(Subcommand)]
pub enum Command {
    /// Check every file of a stopped broker, and name any damage. Nothing is changed
    Verify(verify::Verify),
    /// Print the log's records: messages, topics, offsets and all the rest
    Dump(dump::Dump),
    /// Salvage a stopped standalone broker's damaged log, and list what is lost
    Repair(repair::Repair),
    /// Make a new data directory from the last backup in a broker's tier
    Restore(restore::Restore),
}

impl Command {
    pub async fn run(self) -> Result<()> {
        match self {
            Command::Verify(command) => command.run(),
            Command::Dump(command) => command.run(),
            Command::Repair(command) => command.run(),
            Command::Restore(command) => command.run().await,
        }
    }
}

/// Opens a data directory for reading, and says whether a broker is running there. If none is, the disk is now locked,
/// and no broker can start until it is unlocked or dropped.
fn open(path: &Path) -> Result<(ReadOnlyDisk, bool)> {
    let advice = "name a data directory that this user can read with --data-dir";
    let cannot_read = || format!("cannot read {}; {advice}", path.display());
    let disk = ReadOnlyDisk::open(path).with_context(cannot_read)?;
    let is_running = !disk.try_lock().with_context(cannot_read)?;
    Ok((disk, is_running))
}

fn no_log(path: &Path) -> anyhow::Error {
    let path = path.display();
    anyhow!("{path} holds no log: name the directory that has the file `identity` with --data-dir")
}
