//! `kerolox log verify`: checks every file of a stopped broker, and changes nothing.

use anyhow::{Result, bail};
use bytesize::ByteSize;
use clap::Args;
use serde_json::json;

use super::records;
use crate::cli::data_dir::DataDir;
use crate::cli::help::examples;
use crate::cli::{print, progress};
use crate::log::{ApplyError, Finding, Model, Position, Record, Replay, Report, Severity, inspect};
use crate::state::State;

/// The arguments of `kerolox log verify`.
#[derive(Args)]
#[command(after_help = examples(&[
    ("A stopped broker, or a backup", "kerolox log verify --data-dir /var/lib/kerolox"),
    ("The files that have a finding", "kerolox log verify --json | jq -r '.findings[].file'"),
]))]
pub struct Verify {
    #[command(flatten)]
    data_dir: DataDir,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Verify {
    pub fn run(self) -> Result<()> {
        let path = self.data_dir.options()?.data_dir;
        let (disk, is_running) = super::open(&path)?;
        if is_running {
            bail!(
                "a broker is running in {}, and its writes would look like damage: stop it, or verify a snapshot of its disk",
                path.display()
            );
        }
        let report = inspect::verify::<Replayed>(&disk, &progress::bytes_callback())?;
        let report = report.ok_or_else(|| super::no_log(&path))?;
        print::ignore_closed(if self.json { print_json(&report) } else { print_text(&report) })?;
        match report.findings.damage_count {
            0 => Ok(()),
            count => bail!("{} is damaged in {}", path.display(), print::count(count, "place")),
        }
    }
}

fn print_json(report: &Report) -> Result<()> {
    print::json(&json!({
        "ok": report.findings.damage_count == 0,
        "start": report.start,
        "end": report.end,
        "frames": report.frames,
        "records": report.records,
        "messages": report.messages,
        "checkpoints": report.checkpoints,
        "indexes": report.indexes,
        "findings": report.findings.listed,
        "unlisted_findings": report.findings.unlisted,
    }))
}

fn print_text(report: &Report) -> Result<()> {
    for Finding { severity, file, byte, position, detail, remedy } in &report.findings.listed {
        let label = match severity {
            Severity::Damage => "DAMAGE",
            Severity::TornTail => "Torn tail",
            Severity::Note => "Note",
        };
        let byte = byte.map_or(String::new(), |byte| format!(", byte {byte}"));
        let position = position.map_or(String::new(), |position| format!(" (position {position})"));
        print::line(format!("{label}: {file}{byte}{position}: {detail}\n  Remedy: {remedy}.\n"))?;
    }
    if report.findings.unlisted > 0 {
        print::line(format!("And {} more.\n", report.findings.unlisted))?;
    }
    print::line(format!(
        "Read {} of log, from position {} to {}.\nIntact: {}, {} ({}), {}, {}.{}",
        ByteSize((report.end - report.start) as u64),
        report.start,
        report.end,
        print::count(report.frames, "frame"),
        print::count(report.records, "record"),
        print::count(report.messages, "message"),
        print::count(report.checkpoints, "checkpoint"),
        print::count(report.indexes, "index file"),
        if report.findings.damage_count == 0 { "\nNo damage." } else { "" },
    ))
}

/// Replays the log into the broker's own state, so that a log which passes here is one that a start accepts.
#[derive(Default)]
struct Replayed(State);

impl Model for Replayed {
    fn decode(record: &Record) -> Result<(), ApplyError> {
        records::decode(record).map(drop)
    }

    fn apply(&mut self, record: &Record) -> Result<(), ApplyError> {
        Replay::apply(&mut self.0, record)
    }

    fn forget(&mut self, position: Position) {
        self.0.forget(position);
        self.0.keys = Default::default();
    }

    fn log_start(&self) -> Position {
        self.0.log_start()
    }
}
