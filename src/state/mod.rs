//! The broker's state, and the one `apply` that builds it from committed records.
//!
//! Nothing here does IO or reads a clock. Every record has one owner: the [`Catalog`], the [`Pending`] messages,
//! or a single queue among the [`Queues`]. Only the owner writes it, so a shard sees its own records in the log's
//! order. A release is its queue's, and the pending messages' scheduler is told of it.

pub mod assignment;
pub mod catalog;
pub mod change;
pub mod clock;
pub mod consumers;
mod cuts;
pub mod effort;
pub mod faults;
pub mod filter;
pub mod locks;
pub mod members;
pub mod ownership;
pub mod pending;
pub mod producers;
pub mod queues;
pub mod reader;
pub mod repair;
pub mod resize;
pub mod sql;
pub mod start;
pub mod topic;

pub use catalog::Catalog;
use change::{CatalogChange, PendingChange, QueueChange};
pub use pending::Pending;
pub use queues::Queues;

use crate::log::index::Entry;
use crate::log::index::keys::Keys;
use crate::log::record::{self, KIND_RELEASE, Record};
use crate::log::recovery::Replay;
use crate::log::{ApplyError, Epoch, Log, Position, QueueKey, Segment, Snapshot, TopicId, random_id};

/// What one shard owns, or in recovery all there is.
#[derive(Debug)]
pub struct State {
    /// These two only on the one shard that writes them.
    pub catalog: Option<Catalog>,
    pub pending: Option<Pending>,
    pub queues: Queues,
    pub keys: Keys,
}

/// What a record changed, for those who wait on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Applied {
    /// With its id, if it was pending.
    Message(QueueKey, Option<Position>),
    Queue(QueueKey),
    Pending,
    /// All of an ordered topic's queues.
    Cut(TopicId),
    Catalog(TopicId),
}

impl Default for State {
    fn default() -> State {
        let (catalog, pending, queues, keys) = Default::default();
        State { catalog: Some(catalog), pending: Some(pending), queues, keys }
    }
}

impl State {
    pub fn apply(&mut self, record: &Record<'_>) -> Result<Applied, ApplyError> {
        let unknown =
            || ApplyError::Unknown(format!("record kind {}, version {}", record.kind, record.version));
        if record.version != record::VERSION {
            Err(unknown())
        } else if record.is_queued() {
            let (key, offset, entry) = Entry::of(record, &mut self.keys).ok_or_else(malformed)?;
            self.queues.apply_message(key, offset, entry)?;
            let id = (record.kind == KIND_RELEASE).then(|| record.trailer().map(Position)).flatten();
            if let Some((id, pending)) = id.zip(self.pending.as_mut()) {
                pending.remove(id);
            }
            Ok(Applied::Message(key, id))
        } else if record.is_pending() {
            self.pending_mut().apply_message(record).map(|()| Applied::Pending)
        } else if let Some(change) = PendingChange::decode(record)? {
            self.pending_mut().apply(change).map(|()| Applied::Pending)
        } else if let Some(change) = QueueChange::decode(record)? {
            self.queues.apply(record.topic, change)
        } else {
            let change = CatalogChange::decode(record)?.ok_or_else(unknown)?;
            let catalog = self.catalog.as_mut().expect("only the catalog's owner meets its records");
            catalog.apply(record.topic, change).map(|()| Applied::Catalog(record.topic))
        }
    }

    pub fn pending_mut(&mut self) -> &mut Pending {
        self.pending.as_mut().expect("only the scheduler's shard meets the pending messages")
    }

    /// Drops the index entries that files now hold.
    pub fn forget(&mut self, indexed: Position) {
        self.queues.forget(indexed);
        self.keys.forget(indexed);
    }

    /// This share of the state, when every record of `segment` has been applied and none after. The pending messages
    /// are left to [`Pending::freeze`].
    pub fn snapshot(&mut self, log: &Log, segment: Segment, shares: usize) -> Snapshot {
        self.forget(log.indexed.get());
        let (mut records, mut runs) = self.queues.snapshot(segment);
        self.keys.end_segment(segment, &mut runs);
        runs.newest_pending_ms = self.pending.as_mut().map_or(0, Pending::take_newest_ms);
        let catalog = self.catalog.clone();
        let state = Box::new(move || {
            catalog.inspect(|catalog| catalog.snapshot(&mut records));
            records
        });
        Snapshot { boundary: log.geometry.segment_end(segment.0), shares, epoch: log.epoch(), state, runs }
    }

    /// Deals the state out to `shards` owners. The first gets all that no queue owns.
    pub fn split(self, shards: usize) -> Vec<State> {
        let State { mut catalog, mut pending, queues, mut keys } = self;
        let share = |queues| State {
            catalog: catalog.take(),
            pending: pending.take(),
            queues,
            keys: std::mem::take(&mut keys),
        };
        queues.split(shards).into_iter().map(share).collect()
    }
}

fn malformed() -> ApplyError {
    ApplyError::Invalid("a message is malformed".into())
}

/// The shard that owns a queue. An ordered topic's queues share one, so that a cut is one record.
pub fn owner(key: QueueKey, shards: usize) -> usize {
    let queue = if key.topic.is_ordered() { 0 } else { key.queue };
    (key.topic.number() as usize + queue as usize) % shards
}

impl Replay for State {
    fn apply(&mut self, record: &Record<'_>) -> Result<(), ApplyError> {
        State::apply(self, record).map(drop)
    }

    fn snapshot(&mut self, log: &Log, segment: Segment) -> Snapshot {
        let snapshot = State::snapshot(self, log, segment, 1);
        self.pending_mut().freeze().add_to(snapshot)
    }

    fn log_start(&self) -> Position {
        self.catalog.as_ref().map_or(Position(0), Catalog::log_start)
    }

    fn epochs(&self) -> Vec<Epoch> {
        self.catalog.as_ref().map(Catalog::epochs).unwrap_or_default()
    }

    fn epoch_in(&self, record: &Record<'_>) -> Option<Epoch> {
        if let Ok(Some(CatalogChange::Epoch(epoch))) = CatalogChange::decode(record) {
            Some(epoch)
        } else {
            None
        }
    }

    fn open_epoch(&self, number: u64, start: Position) -> Vec<u8> {
        let mut records = Vec::new();
        CatalogChange::Epoch(Epoch { number, nonce: random_id(), start }).encode(TopicId::NONE, &mut records);
        if self.catalog.as_ref().is_some_and(|catalog| catalog.format_level() == 0) {
            CatalogChange::FormatLevel(change::FIRST_FORMAT_LEVEL).encode(TopicId::NONE, &mut records);
        }
        records
    }
}
