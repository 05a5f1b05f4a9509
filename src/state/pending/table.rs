//! A table of pending messages, which finds them by id and by due time and takes 24 bytes for each.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::log::{Position, TopicId};

const RUN_ITEMS_MAX: usize = 128;
pub(super) const SIZE_UNIT: usize = 256;

/// The timers, or the half messages, of [`Pending`](super::Pending).
///
/// Ids only rise, so the items lie in [`Run`]s that are sorted by id, and only the runs are ordered by due time. A run
/// is shared with checkpoints until it changes, which makes a snapshot of millions of items cheap.
#[derive(Debug, Default)]
pub struct Table {
    /// A run's key is no higher than its first id, and higher than every id in the runs before it.
    runs: BTreeMap<Position, Run>,
    /// The due time and key of each run.
    by_due: BTreeSet<(i64, Position)>,
    count: usize,
    bytes: u64,
}

/// What the scheduler is doing with a message. It is not logged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Waiting,
    /// It has fallen due, and the scheduler is working on it.
    Taken,
    /// The record that releases or drops it is on its way into the log.
    Decided,
}

/// What the scheduler knows of one pending message without reading the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Item {
    pub id: Position,
    /// The position of its latest record. It differs from the id once retention has copied the message.
    pub position: Position,
    pub due_ms: i64,
    /// That record's length, rounded up to [`SIZE_UNIT`].
    pub bytes: usize,
    /// How often a half message's producer has been asked. For a timer it is [`RELATIVE`], [`ABSOLUTE`] or
    /// [`UNCLASSIFIED`].
    pub checks: u8,
    pub stage: Stage,
}

/// The class of a timer that waits for a delay, rather than for a time on the wall clock.
pub(super) const RELATIVE: u8 = 1;
/// The class of a timer that waits for a time on the wall clock.
pub(super) const ABSOLUTE: u8 = 2;
/// A timer from a checkpoint of format level 1, which may be of either kind. It moves as a delay does until its record
/// has been read. That loses nothing, because the record of an absolute timer has its due time.
pub(super) const UNCLASSIFIED: u8 = 0;

/// A set of topics in 64 bits, like a Bloom filter: it never misses a topic that was added, but may seem to hold
/// others. It lets the scheduler skip most runs when it looks for the messages of a deleted topic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TopicHint(u64);

impl TopicHint {
    pub const NONE: TopicHint = TopicHint(0);
    pub const ALL: TopicHint = TopicHint(u64::MAX);

    pub fn of(topic: TopicId) -> TopicHint {
        TopicHint(1 << (topic.number() % 64))
    }

    pub fn union(self, other: TopicHint) -> TopicHint {
        TopicHint(self.0 | other.0)
    }
}

/// An [`Item`] as the table stores it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Packed {
    id: Position,
    position: Position,
    /// From the top: 43 bits of due time, 15 of size, 4 of checks and 2 of stage.
    rest: u64,
}

impl Packed {
    fn new(Item { id, position, due_ms, bytes, checks, stage }: Item) -> Packed {
        let due_ms = due_ms.clamp(0, (1 << 43) - 1) as u64;
        let size = bytes.div_ceil(SIZE_UNIT).min((1 << 15) - 1) as u64;
        let rest = due_ms << 21 | size << 6 | u64::from(checks.min(15)) << 2 | stage as u64;
        Packed { id, position, rest }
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

    fn update(&mut self, change: impl FnOnce(&mut Item)) {
        let mut item = self.item();
        change(&mut item);
        debug_assert_eq!(item.id, self.id);
        *self = Packed::new(item);
    }

    /// The due time of a waiting item, and `i64::MAX` for any other.
    fn waits_until(&self) -> i64 {
        if self.rest & 3 == Stage::Waiting as u64 { (self.rest >> 21) as i64 } else { i64::MAX }
    }
}

/// Up to [`RUN_ITEMS_MAX`] items with neighbouring ids, sorted by id. A run is never empty.
#[derive(Debug)]
struct Run {
    items: Arc<Vec<Packed>>,
    /// The earliest due time among the waiting items, or `i64::MAX`.
    due_ms: i64,
    /// The lowest position among the items.
    first_position: Position,
    topics: TopicHint,
}

impl Table {
    pub fn count(&self) -> usize {
        self.count
    }

    /// The total length of the messages' records, roughly.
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

    /// The lowest position of any item's latest record. Retention must not pass it.
    pub fn first_position(&self) -> Option<Position> {
        self.runs.values().map(|run| run.first_position).min()
    }

    pub fn iter(&self) -> impl Iterator<Item = Item> {
        self.below(Position(u64::MAX))
    }

    /// The items whose records lie below `position`.
    pub fn below(&self, position: Position) -> impl Iterator<Item = Item> {
        let runs = self.runs.range(..position).filter(move |(_, run)| run.first_position < position);
        runs.flat_map(|(_, run)| run.items.iter())
            .filter(move |item| item.position < position)
            .map(Packed::item)
    }

    /// The items from the id `first` on that may be of one of `topics`.
    pub fn hinted(&self, topics: TopicHint, first: Position) -> impl Iterator<Item = Item> {
        let start = self.runs.range(..=first).next_back().map_or(first, |(key, _)| *key);
        let runs = self.runs.range(start..).filter(move |(_, run)| run.topics.0 & topics.0 != 0);
        runs.flat_map(|(_, run)| run.items.iter()).filter(move |item| item.id >= first).map(Packed::item)
    }

    /// Changes every item whose id is below `before`. `change` leaves the id and the length alone.
    pub(super) fn update_all(&mut self, before: Position, change: impl Fn(&mut Item)) {
        let keys: Vec<_> = self.runs.range(..before).map(|(key, _)| *key).collect();
        for key in keys {
            let Run { mut items, topics, .. } = self.take(key);
            for packed in Arc::make_mut(&mut items).iter_mut().filter(|packed| packed.id < before) {
                packed.update(&change);
            }
            self.put(key, items, topics);
        }
    }

    /// Adds an item. Returns false, and adds nothing, if its id is not higher than all others.
    pub(super) fn push(&mut self, item: Item, topics: TopicHint) -> bool {
        let packed = Packed::new(item);
        match self.runs.last_entry().map(|last| (*last.key(), last.into_mut())) {
            Some((_, run)) if run.items.last().is_some_and(|last| last.id >= item.id) => return false,
            Some((key, run)) if run.items.len() < RUN_ITEMS_MAX => {
                Arc::make_mut(&mut run.items).push(packed);
                run.topics = run.topics.union(topics);
                run.first_position = run.first_position.min(item.position);
                if packed.waits_until() < run.due_ms {
                    self.by_due.remove(&(run.due_ms, key));
                    run.due_ms = packed.waits_until();
                    self.by_due.insert((run.due_ms, key));
                }
            }
            _ => {
                let mut items = Vec::with_capacity(RUN_ITEMS_MAX);
                items.push(packed);
                self.put(item.id, items.into(), topics);
            }
        }
        self.count += 1;
        self.bytes += packed.item().bytes as u64;
        true
    }

    /// Does nothing if there is no such item. `change` leaves the id and the length alone.
    pub fn update(&mut self, id: Position, change: impl FnOnce(&mut Item)) {
        let Some((key, index)) = self.find(id) else { return };
        let Run { mut items, topics, .. } = self.take(key);
        Arc::make_mut(&mut items)[index].update(change);
        self.put(key, items, topics);
    }

    pub(super) fn remove(&mut self, id: Position) {
        let Some((mut key, index)) = self.find(id) else { return };
        let Run { items, mut topics, .. } = self.take(key);
        let mut items = Arc::unwrap_or_clone(items);
        self.count -= 1;
        self.bytes -= items.remove(index).item().bytes as u64;
        // Neighbouring runs that are both small are merged. Otherwise a run would cost more memory than its items.
        if let Some((&next, run)) = self.runs.range(key..).next()
            && items.len() + run.items.len() <= RUN_ITEMS_MAX / 2
        {
            let run = self.take(next);
            items.extend_from_slice(&run.items);
            topics = topics.union(run.topics);
        }
        if let Some((&previous, run)) = self.runs.range(..key).next_back()
            && items.len() + run.items.len() <= RUN_ITEMS_MAX / 2
        {
            let run = self.take(previous);
            key = previous;
            items = [&run.items[..], &items].concat();
            topics = topics.union(run.topics);
        }
        if items.len() < items.capacity() / 8 * 7 {
            items.shrink_to_fit();
        }
        if !items.is_empty() {
            self.put(key, items.into(), topics);
        }
    }

    pub(super) fn runs(&self) -> Vec<Arc<Vec<Packed>>> {
        self.runs.values().map(|run| run.items.clone()).collect()
    }

    fn find(&self, id: Position) -> Option<(Position, usize)> {
        let (&key, run) = self.runs.range(..=id).next_back()?;
        Some((key, run.items.binary_search_by_key(&id, |item| item.id).ok()?))
    }

    fn take(&mut self, key: Position) -> Run {
        let run = self.runs.remove(&key).expect("a run that was just found");
        self.by_due.remove(&(run.due_ms, key));
        run
    }

    fn put(&mut self, key: Position, items: Arc<Vec<Packed>>, topics: TopicHint) {
        let due_ms = items.iter().map(Packed::waits_until).fold(i64::MAX, Ord::min);
        let first_position = items.iter().map(|item| item.position).fold(Position(u64::MAX), Ord::min);
        self.by_due.insert((due_ms, key));
        debug_assert!(key <= items[0].id && items.is_sorted_by_key(|item| item.id));
        self.runs.insert(key, Run { items, due_ms, first_position, topics });
        debug_assert_eq!(self.runs.len(), self.by_due.len());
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
                    let topics = TopicHint::of(TopicId(step as u32 / 100));
                    assert!(table.push(item, topics) && !table.push(item, topics));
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
                let topic = step / 200;
                let hinted = table.hinted(TopicHint::of(TopicId(topic as u32)), Position(100 * topic + 30));
                let meant = model.range(Position(100 * topic + 30)..Position(100 * topic + 100));
                assert!(hinted.filter(|item| item.id.0 / 100 == topic).eq(meant.map(|(_, item)| *item)));
                assert_eq!(table.first_position(), model.values().map(|item| item.position).min());
            }
        }
    }
}
