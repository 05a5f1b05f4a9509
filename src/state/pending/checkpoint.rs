//! Writes the pending messages into a checkpoint, and loads them from one.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::table::{ABSOLUTE, Item, Packed, SIZE_UNIT, Stage, Table, TopicHint, UNCLASSIFIED};
use super::{Pending, push};
use crate::log::{ApplyError, Position, Snapshot, TopicId};
use crate::state::change::{Listed, PendingChange};
use crate::state::clock::{Clock, ClockChange, Shift, moved_ms};

/// The pending messages at the end of a segment.
pub struct Frozen {
    timers: Vec<Arc<Vec<Packed>>>,
    halves: Vec<Arc<Vec<Packed>>>,
    clock: Option<Clock>,
    unlogged: Vec<Shift>,
    omitted: BTreeSet<Position>,
}

impl Pending {
    pub fn freeze(&self) -> Frozen {
        Frozen {
            timers: self.timers.runs(),
            halves: self.halves.runs(),
            clock: self.clock,
            unlogged: self.unlogged.clone(),
            omitted: BTreeSet::new(),
        }
    }
}

impl Frozen {
    /// Leaves out one that turns out to have been released within the segment.
    pub fn omit(&mut self, id: Position) {
        self.omitted.insert(id);
    }

    pub fn add_to(self, snapshot: Snapshot) -> Snapshot {
        let (Frozen { timers, halves, clock, unlogged, omitted }, others) = (self, snapshot.state);
        let state = Box::new(move || {
            let mut records = others();
            for run in timers {
                let mut timers = list(&run, &omitted, |timer| match timer.checks {
                    ABSOLUTE => 0,
                    _ => moved_ms(&unlogged, timer.id),
                });
                if clock.is_none() {
                    // The mark on a timer belongs to format level 2, as the clock does.
                    timers.iter_mut().for_each(|timer| timer.checks = UNCLASSIFIED);
                }
                PendingChange::Timers(timers).encode(TopicId::NONE, &mut records);
            }
            for run in halves {
                let halves = list(&run, &omitted, |half| moved_ms(&unlogged, half.id));
                PendingChange::Halves(halves).encode(TopicId::NONE, &mut records);
            }
            if let Some(clock) = clock {
                PendingChange::Clock(ClockChange { clock, shifts: Vec::new() })
                    .encode(TopicId::NONE, &mut records);
            }
            records
        });
        Snapshot { state, ..snapshot }
    }
}

/// `unlogged_ms` tells how far an item has been moved in memory only, which the list leaves out.
fn list(run: &[Packed], omitted: &BTreeSet<Position>, unlogged_ms: impl Fn(&Item) -> i64) -> Vec<Listed> {
    let items = run.iter().map(Packed::item).filter(|item| !omitted.contains(&item.id));
    let items = items.map(|item| Item { due_ms: item.due_ms.saturating_sub(unlogged_ms(&item)), ..item });
    let listed = items.scan((0, 0), |before, item| {
        let (id, due_ms) = std::mem::replace(before, (item.id.0, item.due_ms));
        Some(Listed {
            id_step: item.id.0 - id,
            due_step_ms: item.due_ms - due_ms,
            moved_bytes: item.position.0 - item.id.0,
            size: (item.bytes / SIZE_UNIT) as u16,
            checks: item.checks,
        })
    });
    listed.collect()
}

pub(super) fn load(table: &mut Table, list: &[Listed]) -> Result<(), ApplyError> {
    let (mut id, mut due_ms) = (Position(0), 0i64);
    list.iter().try_for_each(|listed| {
        (id, due_ms) = (Position(id.0.wrapping_add(listed.id_step)), due_ms.wrapping_add(listed.due_step_ms));
        let (position, bytes) =
            (Position(id.0.saturating_add(listed.moved_bytes)), usize::from(listed.size) * SIZE_UNIT);
        push(
            table,
            Item { id, position, due_ms, bytes, checks: listed.checks, stage: Stage::Waiting },
            TopicHint::ALL,
        )
    })
}
