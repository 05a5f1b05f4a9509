//! Checks the files that hold no records: the mark, an intent, the controller's and the name server's files, and
//! saved cuts.

use super::Directory;
use super::findings::{Finding, Findings, Severity};
use crate::log::format::files::{self, CUT_MAGIC, INTENT, MARK, RAFT, RAFT_MAGIC, VALUES, VALUES_MAGIC};
use crate::log::format::{Slot, mark};
use crate::log::recovery::intent;
use crate::log::{LogError, Position, Result};
use crate::runtime::Disk;
use crate::runtime::buffer::BLOCK_BYTES;

/// What a replica had begun when it stopped.
pub enum Intent {
    Copy,
    Truncation(Position),
}

/// Turns damage into a finding, and passes any other failure on.
pub fn report_damage<T>(
    outcome: Result<T>,
    remedy: &'static str,
    findings: &mut Findings,
) -> Result<Option<T>> {
    let (file, detail) = match outcome {
        Err(LogError::Damaged { file, cause }) => (file, cause),
        Err(LogError::Disk(error)) if error.is_failed_read() => {
            (error.name, format!("a read failed: {}", error.cause))
        }
        other => return other.map(Some),
    };
    findings.push(Finding::new(Severity::Damage, &file, detail, remedy));
    Ok(None)
}

pub fn check_intent(disk: &dyn Disk, findings: &mut Findings) -> Result<Option<Intent>> {
    let loaded =
        report_damage(intent::load(disk), "start the replica, and it copies the log again", findings)?;
    let Some((kind, at, _)) = loaded.flatten() else { return Ok(None) };
    let (intent, detail) = if kind == intent::COPY {
        (Intent::Copy, "this replica had not finished copying the log, so nothing else was checked".into())
    } else {
        (Intent::Truncation(at), format!("this replica was truncating its log at position {at}"))
    };
    findings.push(Finding::new(Severity::Note, INTENT, detail, "the next start takes it up"));
    Ok(Some(intent))
}

pub fn check_mark(directory: &Directory, findings: &mut Findings) -> Result<()> {
    const REMEDY: &str = "`kerolox log repair` or a start makes a new one, but takes damage in the last frames for a torn tail";
    match report_damage(Slot::read(directory.disk, &directory.geometry), REMEDY, findings)? {
        Some(None) if !directory.listing.segments.is_empty() => {
            let detail = "it is missing, or both its slots fail their checksums";
            findings.push(Finding::new(Severity::Damage, MARK, detail, REMEDY));
        }
        Some(Some(_)) => {
            let bytes = files::read_all(directory.disk, MARK)?;
            let is_bad =
                |&at: &usize| files::unwrap(MARK, mark::MAGIC, bytes.get(at..).unwrap_or_default()).is_err();
            for at in [0, BLOCK_BYTES].into_iter().filter(is_bad) {
                let detail = "one slot fails its checksum, as it may after a power cut; the other is used";
                let remedy = "the next start writes it again";
                findings.push(Finding::new(Severity::Note, MARK, detail, remedy).at_byte(at));
            }
        }
        _ => {}
    }
    Ok(())
}

pub fn check_other_files(disk: &dyn Disk, findings: &mut Findings) -> Result<()> {
    let remedy = "the next start sets it aside, and the node joins as a stranger";
    report_damage(files::load(disk, RAFT, RAFT_MAGIC), remedy, findings)?;
    let remedy =
        "the next start sets it aside; put the name server's keys again, unless other nodes have them";
    report_damage(files::load(disk, VALUES, VALUES_MAGIC), remedy, findings)?;
    for name in disk.list()?.iter().filter(|name| name.ends_with(".cut")) {
        report_damage(files::load(disk, name, CUT_MAGIC), "delete it; the broker never reads it", findings)?;
    }
    Ok(())
}
