//! `kerolox log`.

mod dump;
mod records;
mod repair;
mod verify;

use std::path::Path;

use anyhow::{Context, anyhow};
use clap::Subcommand;

use crate::runtime::read_only::ReadOnlyDisk;

#[derive(Subcommand)]
pub enum Command {
    /// Check every file of a stopped broker, and name any damage. Nothing is changed
    Verify(verify::Verify),
    /// Print the log's records: messages, topics, offsets and all the rest
    Dump(dump::Dump),
    /// Salvage a stopped standalone broker's damaged log, and list what is lost
    Repair(repair::Repair),
}

impl Command {
    pub fn run(self) -> anyhow::Result<()> {
        match self {
            Command::Verify(command) => command.run(),
            Command::Dump(command) => command.run(),
            Command::Repair(command) => command.run(),
        }
    }
}

/// Also tells whether a broker is running there. If none is, none can start while the disk is locked.
fn open(path: &Path) -> anyhow::Result<(ReadOnlyDisk, bool)> {
    let opened = ReadOnlyDisk::open(path).and_then(|disk| disk.try_lock().map(|is_ours| (disk, !is_ours)));
    opened.with_context(|| {
        format!(
            "cannot read {}; name a data directory that this user can read with --data-dir",
            path.display()
        )
    })
}

fn no_log(path: &Path) -> anyhow::Error {
    anyhow!(
        "{} holds no log: name the directory that has the file `identity` with --data-dir",
        path.display()
    )
}
