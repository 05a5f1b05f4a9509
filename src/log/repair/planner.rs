//! Works out a repair by reading the log twice: from the newest intact checkpoint on for the state, and then all that
//! is retained, for what of that state is still there.

use std::collections::BTreeSet;
use std::ops::Range;

use super::inspect::{Directory, Progress, Step, Walk};
use super::patch::{DamagedSpan, Part, Patch};
use super::stale::Stale;
use super::{Action, Ending, Plan, Repairable, Scope, boundary};
use crate::log::format::files::{self, IDENTITY, INTENT, MARK, RAFT};
use crate::log::format::{Checkpoint, Frame, Record, Slot, mark, record};
use crate::log::index::audit::{Fault, audit};
use crate::log::recovery::torn_tail::frames_beyond;
use crate::log::{ApplyError, LogError, Position, Result, Segment};
use crate::runtime::Disk;

/// Plans the repair of a whole log, or returns `None` if `disk` holds no log.
pub fn plan<S: Repairable>(disk: &dyn Disk, progress: Progress) -> Result<Option<Plan<S>>> {
    plan_within(disk, Scope::Whole, None, progress)
}

/// Like [`plan`], for part of the log. It also returns `None` if `scope` is the tail and no checkpoint says what came
/// before. `begun_epoch` is the epoch of an earlier attempt at the same repair.
pub(super) fn plan_within<S: Repairable>(
    disk: &dyn Disk,
    scope: Scope,
    begun_epoch: Option<u64>,
    progress: Progress,
) -> Result<Option<Plan<S>>> {
    let Some(directory) = Directory::open(disk)? else { return Ok(None) };
    if directory.is_replicated || disk.list()?.iter().any(|name| name == INTENT) {
        return Err(LogError::Unfit(format!(
            "this is a group member's log: start the node, and it mends it from a peer. If no peer has what is \
             missing, delete the file `{RAFT}` to make it a standalone broker's, and empty the other nodes' directories"
        )));
    }
    let mut stale = Stale::default();
    // A record may turn out to be stale only after it has been built on.
    loop {
        let known = stale.positions.len();
        let outcome = plan_without(&directory, scope, begun_epoch, &mut stale, progress);
        if stale.positions.len() == known {
            return outcome;
        }
    }
}

/// Plans the repair, leaving out the records that are known to be stale.
fn plan_without<S: Repairable>(
    directory: &Directory,
    scope: Scope,
    begun_epoch: Option<u64>,
    stale: &mut Stale,
    progress: Progress,
) -> Result<Option<Plan<S>>> {
    let (Directory { geometry, listing, .. }, disk) = (directory, directory.disk);
    let mut planner = Planner::<S>::new(directory, scope, stale);
    planner.load_checkpoint()?;
    if scope == Scope::Tail {
        if planner.has_loss {
            return Ok(None);
        }
        planner.state.trust_checkpoint();
    }
    let end = planner.replay()?;
    let first = listing.segments.first().map_or(Position(u64::MAX), |first| first.0);
    let mut start = planner.state.log_start();
    if scope == Scope::Whole {
        start = start.max(first.min(boundary(geometry, end)));
    }
    if start > planner.state.log_start() {
        let detail = format!("the segments before position {start} are missing; the log will start there");
        planner.act(files::segment(Segment(planner.state.log_start())), detail, None);
    }
    let torn = frames_beyond(disk, *geometry, end, listing)?;
    let marked = Slot::read(disk, geometry).ok().flatten().map(|slot| slot.epoch);
    let mut epoch = 1 + torn.iter().map(|it| it.stamp.epoch).chain(marked).fold(planner.last_epoch, u64::max);
    let observed_from = if scope == Scope::Whole { start } else { planner.replay_start };
    let (patches, removed) = planner.observe(observed_from..end, epoch, progress)?;

    // An attempt goes on in the segment that an earlier one began, so that crashes do not use up the disk.
    let ends_in_attempt = begun_epoch.is_some_and(|begun| planner.last_epoch >= begun);
    let next_segment = boundary(geometry, end);
    let can_go_on = ends_in_attempt && next_segment - end >= geometry.frame_bytes_max();
    let records_start = if can_go_on { end } else { next_segment };
    let ending = Ending { start, removed: &removed, epoch: (epoch, records_start) };
    let mut conclusion =
        planner.state.conclude(&ending).map_err(|error| LogError::Unfit(error.to_string()))?;
    if ends_in_attempt && end == next_segment && conclusion.is_redundant {
        // That attempt has logged everything. Only the patches and a checkpoint are left.
        conclusion.records.clear();
        conclusion.after.clone_from(&conclusion.before);
        epoch = planner.last_epoch;
    }
    let conclusion = (conclusion.has_news || !patches.is_empty()).then_some(conclusion);
    if conclusion.is_some() {
        let detail = "two new ones will replace them, round a new segment that says what is lost";
        planner.act("*.checkpoint".into(), detail.into(), None);
    }
    let bad_indexes = if scope == Scope::Whole { planner.check_indexes()? } else { Vec::new() };
    if let Some(fault) = &directory.identity_fault {
        planner.act(IDENTITY.into(), format!("{fault}; it will be written again"), None);
    }
    let has_bad_mark = catch_damage(mark::check(disk, geometry))?.is_err();
    if has_bad_mark {
        planner.act(MARK.into(), "it is missing or damaged; it will be written again".into(), None);
    }
    Ok(Some(Plan {
        state: planner.state,
        actions: planner.actions,
        scope,
        geometry: *geometry,
        replay_start: planner.replay_start,
        end,
        last_epoch: planner.last_epoch,
        epoch,
        records_start,
        patches,
        conclusion,
        has_bad_identity: directory.identity_fault.is_some(),
        has_bad_mark,
        bad_checkpoints: planner.bad_checkpoints,
        bad_indexes,
    }))
}

/// One attempt at making a [`Plan`]. Another follows if this one finds new stale records.
struct Planner<'a, S> {
    directory: &'a Directory<'a>,
    scope: Scope,
    state: S,
    /// Whether the state has gone without some records so far.
    has_loss: bool,
    actions: Vec<Action>,
    replay_start: Position,
    last_epoch: u64,
    bad_checkpoints: Vec<Position>,
    stale: &'a mut Stale,
    /// Intact records that do not fit the state, as this attempt has built it.
    misfits: BTreeSet<Position>,
}

/// One step of the planner's walk: an intact frame, or damage and its description.
enum Piece {
    Frame(Frame),
    Damaged(DamagedSpan, String),
}

impl<'a, S: Repairable> Planner<'a, S> {
    fn new(directory: &'a Directory<'a>, scope: Scope, stale: &'a mut Stale) -> Planner<'a, S> {
        Planner {
            directory,
            scope,
            state: S::default(),
            has_loss: false,
            actions: Vec::new(),
            replay_start: directory.listing.segments.first().map_or(Position(0), |first| first.0),
            last_epoch: 0,
            bad_checkpoints: Vec::new(),
            stale,
            misfits: BTreeSet::new(),
        }
    }

    /// Loads the newest intact checkpoint, and notes the bad ones. Without any, the replay starts from nothing at the
    /// first segment.
    fn load_checkpoint(&mut self) -> Result<()> {
        let Directory { disk, geometry, listing, .. } = self.directory;
        let mut has_base = false;
        for &position in listing.checkpoints.iter().rev() {
            let name = files::checkpoint(position);
            let loaded = Checkpoint::read(*disk, geometry, position).and_then(|checkpoint| {
                let mut state = S::default();
                let applied =
                    record::iter(&checkpoint.records, Position(0)).try_for_each(|it| state.load(&it));
                applied.map(|()| (state, checkpoint.epoch)).map_err(|error| error.in_file(name.clone()))
            });
            match catch_damage(loaded)? {
                Ok(_) if has_base => {}
                Ok((state, epoch)) => {
                    self.state = state;
                    self.replay_start = position;
                    self.last_epoch = epoch;
                    has_base = true;
                }
                Err(fault) => {
                    self.bad_checkpoints.push(position);
                    let kept_in = Some(files::name_aside(&name));
                    self.act(name, format!("{fault}; it will be set aside"), kept_in);
                }
            }
        }
        if !has_base && self.replay_start > Position(0) {
            self.state.handle_loss(Position(0)..self.replay_start);
            self.has_loss = true;
        }
        Ok(())
    }

    /// Replays the log into the state, and returns where the log ends.
    fn replay(&mut self) -> Result<Position> {
        let directory = self.directory;
        let blame = |record: &Record<'_>, error| match error {
            ApplyError::Invalid(cause) => LogError::Unfit(format!(
                "cannot repair this log: in {}, at position {}, {cause}. `kerolox log dump` can rescue its messages",
                directory.file_of(record.position),
                record.position
            )),
            unknown => unknown.in_file(directory.file_of(record.position)),
        };
        let mut walk = Walk::new(directory, self.replay_start, None).tolerant();
        self.stale.begin_walk();
        while let Some(piece) = next_piece(&mut walk, &mut self.last_epoch)? {
            match piece {
                Piece::Frame(frame) => {
                    self.stale.handle_framed(frame.records());
                    for record in frame.records() {
                        match self.state.replay(&record) {
                            // The record builds on one that is lost, which must not keep a broker from starting.
                            Err(ApplyError::Invalid(_)) if self.scope == Scope::Tail && self.has_loss => {
                                self.misfits.insert(record.position);
                                self.state.handle_loss(extent(&record));
                            }
                            outcome => outcome.map_err(|error| blame(&record, error))?,
                        }
                    }
                }
                Piece::Damaged(damaged, _) => {
                    // Even damage that has cost nothing stops a start, until a checkpoint lies beyond it.
                    self.state.handle_loss(walk.position()..walk.position());
                    self.has_loss = true;
                    for part in self.parts(&damaged) {
                        match part {
                            Part::Lost(stretch) => self.state.handle_loss(stretch),
                            Part::Intact(record) => match self.state.replay(&record) {
                                Ok(()) => self.stale.accept(&record),
                                Err(ApplyError::Invalid(_)) => {
                                    self.misfits.insert(record.position);
                                    self.state.handle_loss(extent(&record));
                                }
                                Err(error) => return Err(blame(&record, error)),
                            },
                        }
                    }
                }
            }
            if boundary(&directory.geometry, walk.position()) == walk.position() {
                self.state.forget();
            }
        }
        Ok(walk.position())
    }

    /// Shows the state every retained record. Returns the patches, and the stretches that they remove.
    fn observe(
        &mut self,
        retained: Range<Position>,
        repair_epoch: u64,
        progress: Progress,
    ) -> Result<(Vec<Patch>, Vec<Range<Position>>)> {
        let (directory, mut epoch) = (self.directory, 0);
        let (mut patches, mut removed) = (Vec::new(), Vec::new());
        let mut walk = Walk::new(directory, retained.start, Some(retained.end)).tolerant();
        self.stale.begin_walk();
        while let Some(piece) = next_piece(&mut walk, &mut epoch)? {
            progress((walk.position() - retained.start) as u64, (retained.end - retained.start) as u64);
            let (damaged, cause) = match piece {
                Piece::Frame(frame)
                    if self.misfits.range(frame.position()..walk.position()).next().is_some() =>
                {
                    let span = frame.position()..walk.position();
                    let damaged = DamagedSpan::read(
                        directory.disk,
                        &directory.geometry,
                        span,
                        Some(frame.header),
                        epoch,
                    )?;
                    (damaged, "a record builds on one that is lost".into())
                }
                Piece::Frame(frame) => {
                    self.stale.handle_framed(frame.records());
                    for record in frame.records() {
                        self.state.observe(&record);
                    }
                    continue;
                }
                Piece::Damaged(damaged, cause) => (damaged, cause),
            };
            let (mut patch, mut kept, before) = (damaged.patch(), 0, removed.len());
            for part in self.parts(&damaged) {
                match part {
                    Part::Intact(it) if !self.misfits.contains(&it.position) && self.state.observe(&it) => {
                        self.stale.accept(&it);
                        patch.keep(&it);
                        kept += 1;
                    }
                    Part::Intact(record) => removed.push(extent(&record)),
                    Part::Lost(stretch) => removed.push(stretch),
                }
            }
            let bytes: usize = removed[before..].iter().map(|it| it.end - it.start).sum();
            self.actions.push(Action {
                file: directory.file_of(patch.span.start),
                position: Some(patch.span.start),
                detail: format!(
                    "{cause}; {bytes} bytes will be removed, and the intact records ({kept}) kept"
                ),
                kept_in: patch.kept_in(repair_epoch),
            });
            patches.push(patch);
        }
        Ok((patches, removed))
    }

    /// Like [`DamagedSpan::parts`], but a record that is known to be stale counts as lost.
    fn parts<'w>(&mut self, damaged: &'w DamagedSpan) -> Vec<Part<'w>> {
        let mut parts = damaged.parts(&self.directory.geometry);
        for part in &mut parts {
            match part {
                Part::Intact(record) if damaged.has_header => self.stale.handle_framed([*record].into_iter()),
                Part::Intact(record) if self.stale.positions.contains(&record.position) => {
                    *part = Part::Lost(extent(record));
                }
                _ => {}
            }
        }
        parts
    }

    fn check_indexes(&mut self) -> Result<Vec<Segment>> {
        let (Directory { disk, geometry, listing, .. }, mut bad) = (self.directory, Vec::new());
        for &segment in &listing.indexes {
            let bytes = catch_damage(files::read_all(*disk, &files::index(segment)).map_err(LogError::from))?;
            let is_damaged =
                |bytes: &[u8]| matches!(audit(geometry, segment, bytes, None), Err(Fault::Damaged(..)));
            if bytes.is_err() || bytes.is_ok_and(|bytes| is_damaged(&bytes)) {
                self.act(files::index(segment), "it is damaged; the broker will build it again".into(), None);
                bad.push(segment);
            }
        }
        Ok(bad)
    }

    fn act(&mut self, file: String, detail: String, kept_in: Option<String>) {
        self.actions.push(Action { file, position: None, detail, kept_in });
    }
}

/// Takes the walk's next step, and raises `epoch` to that of any header on the way. A torn tail ends the walk.
fn next_piece(walk: &mut Walk, epoch: &mut u64) -> Result<Option<Piece>> {
    let Directory { disk, geometry, .. } = walk.directory;
    let start = walk.position();
    Ok(match walk.step()? {
        None | Some(Step::TornTail { .. }) => None,
        Some(Step::Frame(frame)) => {
            *epoch = frame.header.stamp.epoch.max(*epoch);
            Some(Piece::Frame(frame))
        }
        Some(Step::Hole(hole)) => {
            let header = hole.broken_frame.map(|frame| frame.header);
            *epoch = header.map_or(*epoch, |header| header.stamp.epoch.max(*epoch));
            let damaged = DamagedSpan::read(*disk, geometry, start..walk.position(), header, *epoch)?;
            Some(Piece::Damaged(damaged, hole.cause))
        }
    })
}

fn extent(record: &Record) -> Range<Position> {
    record.position..record.position + record.bytes.len()
}

/// Returns damage as the inner error, and any other failure as the outer one.
fn catch_damage<T>(outcome: Result<T>) -> Result<Result<T>> {
    match outcome {
        Err(error) if !error.is_damage() => Err(error),
        other => Ok(other),
    }
}
