//! The messages that wait outside any queue: timers, which include delays and retries, and half messages.
//!
//! Only ids, due times and positions are in memory. A message's id is the position of its first record.

mod table;

use std::collections::BTreeSet;
use std::sync::Arc;

pub use table::{Item, Stage, Table};
use table::{Packed, SIZE_UNIT};

use super::change::{Checked, Listed, PendingChange};
use crate::log::archivist::Snapshot;
use crate::log::record::{KIND_HALF, Record};
use crate::log::recovery::ApplyError;
use crate::log::{Position, TopicId};

/// What one costs in memory, with its part of a run.
pub const ITEM_BYTES: usize = 25;

#[derive(Debug, Default)]
pub struct Pending {
    pub timers: Table,
    pub halves: Table,
    /// When the last one was written in the current segment.
    newest_ms: i64,
}

impl Pending {
    pub fn tables(&self) -> [&Table; 2] {
        [&self.timers, &self.halves]
    }

    pub fn get(&self, id: Position) -> Option<Item> {
        self.timers.get(id).or_else(|| self.halves.get(id))
    }

    pub fn update(&mut self, id: Position, change: impl Fn(&mut Item)) {
        self.timers.update(id, &change);
        self.halves.update(id, &change);
    }

    /// Call when the message's release has committed. It may be called twice.
    pub fn remove(&mut self, id: Position) {
        self.timers.remove(id);
        self.halves.remove(id);
    }

    pub(super) fn apply_message(&mut self, record: &Record<'_>) -> Result<(), ApplyError> {
        let (item @ Item { id, position, .. }, store_ms) = Pending::decode(record)?;
        self.newest_ms = self.newest_ms.max(store_ms);
        let table = if record.kind == KIND_HALF { &mut self.halves } else { &mut self.timers };
        if id != position {
            // Its release may have overtaken this copy, which must not bring it back.
            table.update(id, |item| item.position = position);
            return Ok(());
        }
        push(table, item)
    }

    /// With its store time.
    pub(super) fn decode(record: &Record<'_>) -> Result<(Item, i64), ApplyError> {
        let (message, due_ms) = record.message().zip(record.trailer()).ok_or_else(super::malformed)?;
        let (place, position) = (message.place(), record.position);
        let (id, due_ms, bytes) = (Position(place.physical_offset), due_ms as i64, record.bytes.len());
        Ok((Item { id, position, due_ms, bytes, checks: 0, stage: Stage::Waiting }, place.store_ms))
    }

    /// Adds messages of any age, each with whether it is a half message.
    pub(super) fn revive(&mut self, items: Vec<(bool, Item)>) {
        for (kind, table) in [(false, &mut self.timers), (true, &mut self.halves)] {
            let revived = items.iter().filter(|(is_half, _)| *is_half == kind).map(|(_, item)| *item);
            let mut all: Vec<_> = table.below(Position(u64::MAX)).chain(revived).collect();
            all.sort_unstable_by_key(|item| item.id);
            *table = Table::default();
            all.into_iter().for_each(|item| _ = table.push(item));
        }
    }

    pub(super) fn apply(&mut self, change: PendingChange) -> Result<(), ApplyError> {
        match change {
            PendingChange::Dropped(id) => self.remove(id),
            PendingChange::Checked(Checked { id, checks, due_ms }) => self.halves.update(id, |item| {
                (item.checks, item.due_ms) = (checks, due_ms);
                if item.stage == Stage::Taken {
                    item.stage = Stage::Waiting;
                }
            }),
            PendingChange::Timers(list) => return load(&mut self.timers, &list),
            PendingChange::Halves(list) => return load(&mut self.halves, &list),
        }
        Ok(())
    }

    pub(super) fn take_newest_ms(&mut self) -> i64 {
        std::mem::take(&mut self.newest_ms)
    }

    pub fn freeze(&self) -> Frozen {
        Frozen { timers: self.timers.runs(), halves: self.halves.runs(), omitted: BTreeSet::new() }
    }
}

/// The pending messages at the end of a segment.
pub struct Frozen {
    timers: Vec<Arc<Vec<Packed>>>,
    halves: Vec<Arc<Vec<Packed>>>,
    omitted: BTreeSet<Position>,
}

impl Frozen {
    /// Leaves out one that turns out to have been released within the segment.
    pub fn omit(&mut self, id: Position) {
        self.omitted.insert(id);
    }

    pub fn add_to(self, snapshot: Snapshot) -> Snapshot {
        let (Frozen { timers, halves, omitted }, others) = (self, snapshot.state);
        let state = Box::new(move || {
            let mut records = others();
            let lists = timers.into_iter().map(|run| PendingChange::Timers(list(&run, &omitted)));
            let lists =
                lists.chain(halves.into_iter().map(|run| PendingChange::Halves(list(&run, &omitted))));
            lists.for_each(|list| list.encode(TopicId::NONE, &mut records));
            records
        });
        Snapshot { state, ..snapshot }
    }
}

fn list(run: &[Packed], omitted: &BTreeSet<Position>) -> Vec<Listed> {
    let items = run.iter().map(Packed::item).filter(|item| !omitted.contains(&item.id));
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

fn load(table: &mut Table, list: &[Listed]) -> Result<(), ApplyError> {
    let (mut id, mut due_ms) = (Position(0), 0i64);
    list.iter().try_for_each(|listed| {
        (id, due_ms) = (Position(id.0.wrapping_add(listed.id_step)), due_ms.wrapping_add(listed.due_step_ms));
        let (position, bytes) =
            (Position(id.0.saturating_add(listed.moved_bytes)), usize::from(listed.size) * SIZE_UNIT);
        push(table, Item { id, position, due_ms, bytes, checks: listed.checks, stage: Stage::Waiting })
    })
}

fn push(table: &mut Table, item: Item) -> Result<(), ApplyError> {
    let disorder = || ApplyError::Invalid(format!("the pending message {} is out of order", item.id));
    table.push(item).then_some(()).ok_or_else(disorder)
}
