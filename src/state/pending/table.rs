//! Pending messages by id and by due time, in 24 bytes each.
//!
//! Ids only rise, so the items lie in runs that are sorted by id, and only the runs are ordered by due time. A run is
//! shared with checkpoints until it changes, which makes a snapshot of millions cheap.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::log::Position;

const RUN_ITEMS_MAX: usize = 128;
pub(super) const SIZE_UNIT: usize = 256;

/// What the keeper is doing with a message. It is not logged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Waiting,
    /// It has fallen due, and is being dealt with.
    Taken,
    /// Its release or its end is on its way into the log.
    Decided,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Item {
    pub id: Position,
    /// Of its latest record.
    pub position: Position,
    pub due_ms: i64,
    /// That record's length, rounded up to [`SIZE_UNIT`].
    pub bytes: usize,
    pub checks: u8,
    pub stage: Stage,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Packed {
    id: Position,
    position: Position,
    /// From the top: 43 bits of due time, 15 of size, 4 of checks and 2 of stage.
    rest: u64,
}

impl Packed {
    fn new(Item { id, position, due_ms, bytes, checks, stage }: Item) -> Packed {
        let (due_ms, size) =
            (due_ms.clamp(0, (1 << 43) - 1) as u64, bytes.div_ceil(SIZE_UNIT).min((1 << 15) - 1) as u64);
        Packed {
            id,
            position,
            rest: due_ms << 21 | size << 6 | u64::from(checks.min(15)) << 2 | stage as u64,
        }
    }

    pub fn item(&self) -> Item {
        Item {
            id: self.id,
            position: self.position,
            due_ms: (self.rest >> 21) as i64,
            bytes: (self.rest >> 6 & 0x7FFF) as usize * SIZE_UNIT,
            checks: (self.rest >> 2 & 15) as u8,
            stage: [Stage::Waiting, Stage::Taken, Stage::Decided, Stage::Decided][self.rest as usize & 3],
        }
    }

    /// `i64::MAX` unless it is waiting.
    fn waits_until(&self) -> i64 {
        if self.rest & 3 == Stage::Waiting as u64 { (self.rest >> 21) as i64 } else { i64::MAX }
    }
}

#[derive(Debug)]
struct Run {
    items: Arc<Vec<Packed>>,
    due_ms: i64,
    first_position: Position,
}

#[derive(Debug, Default)]
pub struct Table {
    /// Each under an id that is no higher than its first.
    runs: BTreeMap<Position, Run>,
    by_due: BTreeSet<(i64, Position)>,
    count: usize,
    bytes: u64,
}

impl Table {
    pub fn count(&self) -> usize {
        self.count
    }

    /// Of the records, roughly.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn get(&self, id: Position) -> Option<Item> {
        let (key, index) = self.find(id)?;
        Some(self.runs[&key].items[index].item())
    }

    pub fn next_due_ms(&self) -> Option<i64> {
        self.by_due.first().map(|(due_ms, _)| *due_ms).filter(|&due_ms| due_ms < i64::MAX)
    }

    /// Takes the waiting item that has been due for longest. A time is past only when the clock shows a later one.
    pub fn take_due(&mut self, now_ms: i64) -> Option<Position> {
        let &(due_ms, key) = self.by_due.first().filter(|(due_ms, _)| *due_ms < now_ms)?;
        let id = self.runs[&key].items.iter().find(|item| item.waits_until() == due_ms)?.id;
        self.update(id, |item| item.stage = Stage::Taken);
        Some(id)
    }

    pub fn first_position(&self) -> Option<Position> {
        self.runs.values().map(|run| run.first_position).min()
    }

    /// The items whose records lie below `position`.
    pub fn below(&self, position: Position) -> impl Iterator<Item = Item> {
        let runs = self.runs.range(..position).filter(move |(_, run)| run.first_position < position);
        runs.flat_map(|(_, run)| run.items.iter())
            .filter(move |item| item.position < position)
            .map(Packed::item)
    }

    /// False if its id is not higher than all others.
    pub(super) fn push(&mut self, item: Item) -> bool {
        let packed = Packed::new(item);
        match self.runs.last_entry().map(|last| (*last.key(), last.into_mut())) {
            Some((_, run)) if run.items.last().is_some_and(|last| last.id >= item.id) => return false,
            Some((key, run)) if run.items.len() < RUN_ITEMS_MAX => {
                Arc::make_mut(&mut run.items).push(packed);
                run.first_position = run.first_position.min(item.position);
                if packed.waits_until() < run.due_ms {
                    self.by_due.remove(&(std::mem::replace(&mut run.due_ms, packed.waits_until()), key));
                    self.by_due.insert((run.due_ms, key));
                }
            }
            _ => {
                let mut items = Vec::with_capacity(RUN_ITEMS_MAX);
                items.push(packed);
                self.put(item.id, items.into());
            }
        }
        self.count += 1;
        self.bytes += packed.item().bytes as u64;
        true
    }

    /// Does nothing if there is no such item. `change` leaves the id and the length alone.
    pub fn update(&mut self, id: Position, change: impl FnOnce(&mut Item)) {
        let Some((key, index)) = self.find(id) else { return };
        let mut items = self.take(key);
        let mut item = items[index].item();
        change(&mut item);
        Arc::make_mut(&mut items)[index] = Packed::new(item);
        self.put(key, items);
    }

    pub(super) fn remove(&mut self, id: Position) {
        let Some((mut key, index)) = self.find(id) else { return };
        let mut items = Arc::unwrap_or_clone(self.take(key));
        self.count -= 1;
        self.bytes -= items.remove(index).item().bytes as u64;
        // Neighbours that are both thin become one, or a run's own cost would outgrow that of its items.
        let is_thin =
            |len, (key, run): (&Position, &Run)| (len + run.items.len() <= RUN_ITEMS_MAX / 2).then_some(*key);
        if let Some(next) = self.runs.range(key..).next().and_then(|run| is_thin(items.len(), run)) {
            items.extend_from_slice(&self.take(next));
        }
        if let Some(before) = self.runs.range(..key).next_back().and_then(|run| is_thin(items.len(), run)) {
            (key, items) = (before, [&self.take(before)[..], &items].concat());
        }
        if items.len() < items.capacity() / 8 * 7 {
            items.shrink_to_fit();
        }
        if !items.is_empty() {
            self.put(key, items.into());
        }
    }

    pub(super) fn runs(&self) -> Vec<Arc<Vec<Packed>>> {
        self.runs.values().map(|run| run.items.clone()).collect()
    }

    fn find(&self, id: Position) -> Option<(Position, usize)> {
        let (&key, run) = self.runs.range(..=id).next_back()?;
        Some((key, run.items.binary_search_by_key(&id, |item| item.id).ok()?))
    }

    fn take(&mut self, key: Position) -> Arc<Vec<Packed>> {
        let run = self.runs.remove(&key).expect("a run that was just found");
        self.by_due.remove(&(run.due_ms, key));
        run.items
    }

    fn put(&mut self, key: Position, items: Arc<Vec<Packed>>) {
        let due_ms = items.iter().map(Packed::waits_until).fold(i64::MAX, Ord::min);
        let first_position = items.iter().map(|item| item.position).fold(Position(u64::MAX), Ord::min);
        self.by_due.insert((due_ms, key));
        self.runs.insert(key, Run { items, due_ms, first_position });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_a_plain_map_and_its_runs_stay_thick() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut table, mut model) = (Table::default(), BTreeMap::<Position, Item>::new());
        for step in 1..12_000u64 {
            let some = model.range(Position(rng.u64(..step))..).next().map(|(id, _)| *id);
            match (rng.u8(..10), some) {
                (0..6, _) if step < 6000 => {
                    let (id, due_ms) = (Position(step), rng.i64(..1000).max(rng.i64(0..900)));
                    let item =
                        Item { id, position: id, due_ms, bytes: 512, checks: 15, stage: Stage::Waiting };
                    assert!(table.push(item) && !table.push(item));
                    model.insert(id, item);
                }
                (6, Some(id)) => {
                    let change =
                        |item: &mut Item| (item.position, item.stage) = (Position(step), Stage::Waiting);
                    table.update(id, change);
                    model.entry(id).and_modify(change);
                }
                (7, _) => {
                    let due =
                        model.values_mut().filter(|item| item.stage == Stage::Waiting && item.due_ms < 500);
                    let first =
                        due.min_by_key(|item| item.due_ms).map(|item| (item.stage = Stage::Taken, item.id).1);
                    assert_eq!(table.take_due(500), first);
                }
                (_, Some(id)) => assert_eq!((table.get(id), table.remove(id)).0, model.remove(&id)),
                _ => {}
            }
            assert_eq!((table.count(), table.bytes()), (model.len(), 512 * model.len() as u64));
            assert!(table.runs.len() <= 2 + model.len() / 24, "{} runs of {}", table.runs.len(), model.len());
            if step % 100 == 0 {
                let below = model.values().filter(|item| item.position.0 < step / 2).copied();
                assert!(table.below(Position(step / 2)).eq(below));
                assert_eq!(table.first_position(), model.values().map(|item| item.position).min());
            }
        }
    }
}
