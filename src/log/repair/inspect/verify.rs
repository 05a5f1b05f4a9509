//! Checks every file of a log that nobody is writing.
//!
//! The log is replayed from the older checkpoint, which proves that a start could use either, and finds where the
//! log begins and ends. The segments before that checkpoint are then read too. Each byte is read once.

use super::findings::{Finding, Findings, Severity};
use super::small_files::{self, Intent, report_damage};
use super::{Directory, Progress, Step, Walk};
use crate::log::error::DAMAGE_REMEDY;
use crate::log::format::{Record, files, record};
use crate::log::index::audit::{Expected, Fault, audit};
use crate::log::{ApplyError, LogError, Position, Result, Segment};
use crate::runtime::Disk;

const REBUILD: &str = "the broker rebuilds it; `kerolox log repair` removes it";
/// What to say of each kind of torn tail, and its remedy.
const UNSYNCED_TAIL: (&str, &str) =
    ("that were never synced", "the next start saves them in a .cut file and goes on");
const BROKEN_TAIL: (&str, &str) = (
    "that a crash tore, or that were damaged after they had been acknowledged",
    "the next start saves them in a .suspect file and goes on; a standalone broker keeps their intact records, and a \
     group member fetches them from a peer",
);

/// The state that records build, as far as [`verify`] needs it. Its default is that of an empty log.
pub trait Model: Default {
    /// Whether the record makes sense by itself.
    fn decode(record: &Record) -> Result<(), ApplyError>;
    fn apply(&mut self, record: &Record) -> Result<(), ApplyError>;
    /// Frees what is kept for each message below `position`.
    fn forget(&mut self, position: Position);
    fn log_start(&self) -> Position;
}

/// The result of [`verify`]: the log's extent, counts of what is intact, and the problems.
#[derive(Debug, Default)]
pub struct Report {
    pub start: Position,
    pub end: Position,
    pub frames: u64,
    pub records: u64,
    pub messages: u64,
    pub checkpoints: u64,
    pub indexes: u64,
    pub findings: Findings,
}

/// Checks the whole directory, or returns `None` if it holds no log.
pub fn verify<M: Model>(disk: &dyn Disk, progress: Progress) -> Result<Option<Report>> {
    let mut report = Report::default();
    let stop = match small_files::check_intent(disk, &mut report.findings)? {
        Some(Intent::Copy) => return Ok(Some(report)),
        Some(Intent::Truncation(at)) => Some(at),
        None => None,
    };
    small_files::check_other_files(disk, &mut report.findings)?;
    let remedy = "restore it from a backup or a replica; no segment can be checked without it";
    let directory = match report_damage(Directory::open(disk), remedy, &mut report.findings)? {
        Some(Some(directory)) => directory,
        // A witness has only the controller's file.
        Some(None) if !disk.list()?.iter().any(|name| name == files::RAFT) => return Ok(None),
        _ => return Ok(Some(report)),
    };
    if let Some(fault) = &directory.identity_fault {
        let remedy = "`kerolox log repair` or a start works it out from the other files";
        report.findings.push(Finding::new(Severity::Damage, files::IDENTITY, fault, remedy));
    }
    small_files::check_mark(&directory, &mut report.findings)?;

    let mut verifier = Verifier { directory: &directory, report, progress, bytes_read: 0 };
    let first = directory.listing.segments.first().map_or(Position(0), |segment| segment.0);
    let mut replay_start = first;
    let mut model = if first == Position(0) { Some(M::default()) } else { None };
    let mut start = None;
    let (older, kept) =
        directory.listing.checkpoints.split_at(directory.listing.checkpoints.len().saturating_sub(2));
    for &position in older {
        verifier.load::<M>(position)?;
    }
    for &position in kept.iter().rev() {
        if let Some(loaded) = verifier.load::<M>(position)? {
            start = start.or(Some(loaded.log_start()));
            (replay_start, model) = (position, Some(loaded));
        }
    }
    if model.is_none() {
        let detail = "none is intact, and the log's first segments are gone";
        verifier.report.findings.push(Finding::new(Severity::Damage, "*.checkpoint", detail, DAMAGE_REMEDY));
    }
    verifier.report.start = start.unwrap_or(first);
    let damage_before = verifier.report.findings.damage_count;
    verifier.report.end = verifier.walk(replay_start, stop, model)?;
    if verifier.report.findings.damage_count > damage_before {
        // The record that let the first segments go may be among those that could not be replayed.
        verifier.report.start = verifier.report.start.max(first);
    }
    verifier.walk::<M>(verifier.report.start, Some(replay_start), None)?;
    let full_segments = verifier.report.end.0 as usize / directory.geometry.segment_bytes;
    if kept.len() < full_segments.min(2) {
        let detail = "one is missing, as it may be after a crash or on a new replica";
        let note = Finding::new(Severity::Note, "*.checkpoint", detail, "the broker writes the next");
        verifier.report.findings.push(note);
    }
    verifier.report.findings.listed.sort_by(|a, b| (&a.file, a.byte).cmp(&(&b.file, b.byte)));
    Ok(Some(verifier.report))
}

/// Fills in a [`Report`] while it reads checkpoints, frames and indexes.
struct Verifier<'a> {
    directory: &'a Directory<'a>,
    report: Report,
    progress: Progress<'a>,
    bytes_read: u64,
}

impl Verifier<'_> {
    fn load<M: Model>(&mut self, position: Position) -> Result<Option<M>> {
        let loaded = self.directory.checkpoint(position).and_then(|records| {
            let mut model = M::default();
            let applied = record::iter(&records, Position(0)).try_for_each(|record| model.apply(&record));
            applied.map(|()| model).map_err(|error| error.in_file(files::checkpoint(position)))
        });
        let remedy = "a start uses the other checkpoint, or the whole log; without either, restore a backup or run `kerolox log repair`";
        let model = report_damage(loaded, remedy, &mut self.report.findings)?;
        self.report.checkpoints += u64::from(model.is_some());
        Ok(model)
    }

    /// Checks the frames from `start` on, and returns where they end. The model is dropped at the first damage, after
    /// which it would only mislead.
    fn walk<M: Model>(
        &mut self,
        start: Position,
        stop: Option<Position>,
        mut model: Option<M>,
    ) -> Result<Position> {
        let Directory { geometry, listing, marked, .. } = self.directory;
        let total_bytes =
            marked.unwrap_or_default() - listing.segments.first().map_or(start, |first| first.0);
        let (mut walk, mut expected) = (Walk::new(self.directory, start, stop), Some(Expected::default()));
        loop {
            let from = walk.position();
            match walk.step()? {
                None => return Ok(from),
                Some(Step::Frame(frame)) => {
                    self.report.frames += 1;
                    for record in frame.records() {
                        self.check_record(&record, &mut model)?;
                        if let Some(expected) = &mut expected {
                            expected.add(&record);
                        }
                    }
                }
                Some(Step::Hole(hole)) => {
                    self.found(Severity::Damage, hole.position, hole.cause, DAMAGE_REMEDY);
                    (model, expected) = (None, None);
                }
                Some(Step::TornTail { frames, bytes, may_be_damage }) => {
                    let (cause, remedy) = if may_be_damage { BROKEN_TAIL } else { UNSYNCED_TAIL };
                    let detail =
                        format!("the log ends here; beyond lie {bytes} bytes in frames ({frames}) {cause}");
                    self.found(Severity::TornTail, from, detail, remedy);
                    return Ok(from);
                }
            }
            self.bytes_read += (walk.position() - from) as u64;
            (self.progress)(self.bytes_read, self.bytes_read.max(total_bytes as u64));
            if walk.position() == geometry.segment_end(from) {
                if let Some(model) = &mut model {
                    model.forget(walk.position());
                }
                self.check_index(geometry.segment(from), expected.replace(Expected::default()))?;
            }
        }
    }

    fn check_record<M: Model>(&mut self, record: &Record, model: &mut Option<M>) -> Result<()> {
        let outcome = if let Some(model) = model { model.apply(record) } else { M::decode(record) };
        match outcome {
            Ok(()) => {
                self.report.records += 1;
                self.report.messages += u64::from(record.is_queued());
                self.report.start = self.report.start.max(model.as_ref().map_or(Position(0), M::log_start));
            }
            Err(ApplyError::Unknown(what)) => {
                return Err(LogError::Newer { file: self.directory.file_of(record.position), what });
            }
            Err(ApplyError::Invalid(cause)) => {
                self.found(Severity::Damage, record.position, cause, DAMAGE_REMEDY);
                *model = None;
            }
        }
        Ok(())
    }

    fn check_index(&mut self, segment: Segment, expected: Option<Expected>) -> Result<()> {
        let (Directory { disk, geometry, .. }, name) = (self.directory, files::index(segment));
        let note = |detail| Finding::new(Severity::Note, &name, detail, "the broker builds it");
        let bytes = match files::read_all(*disk, &name) {
            Err(error) if error.is_not_found() => {
                if segment.0 >= self.report.start {
                    self.report.findings.push(note("it is missing"));
                }
                return Ok(());
            }
            read => report_damage(read.map_err(LogError::from), REBUILD, &mut self.report.findings)?,
        };
        let Some(bytes) = bytes else { return Ok(()) };
        let Report { indexes, findings, .. } = &mut self.report;
        match audit(geometry, segment, &bytes, expected.as_ref()) {
            Ok(()) => *indexes += 1,
            Err(Fault::OtherVersion) => findings.push(note("it is of another version")),
            Err(Fault::Partial) => findings.push(note("it was built while the log was damaged")),
            Err(Fault::Damaged(at, detail)) => {
                findings.push(Finding::new(Severity::Damage, &name, detail, REBUILD).at_byte(at));
            }
        }
        Ok(())
    }

    fn found(&mut self, severity: Severity, position: Position, detail: String, remedy: &'static str) {
        let byte = Some(self.directory.geometry.segment(position).offset_of(position));
        let finding = Finding::new(severity, &self.directory.file_of(position), detail, remedy);
        self.report.findings.push(Finding { byte, position: Some(position), ..finding });
    }
}
