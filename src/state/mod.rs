//! The broker's state, and the rules that act on it. Nothing here does IO or reads a clock.
//!
//! [`State::apply`] builds the durable state from committed records, in the same way on a primary, on a replica and in
//! recovery. Every record has one owner: the [`Catalog`], the [`Pending`] messages, or one queue among the [`Queues`].
//! Only the owner writes the record, so a shard applies its own records in the log's order. To add a kind of record,
//! begin in [`change`].
//!
//! | Modules | Hold |
//! |---|---|
//! | [`catalog`], `tenants`, [`topic`], [`queues`], [`leases`], `cuts`, [`pending`], [`clock`] | the state that is built from the log |
//! | [`members`], [`consumers`], [`producers`], [`ownership`] | what is known of clients, in memory only |
//! | [`start`], [`resize`], [`assignment`], [`faults`], [`filter`], [`sql`] | rules that the engine asks for decisions |
//! | [`repair`] | the state as a repair builds it from a damaged log |
//!
//! Three words are our own: a [*reader*](reader), its [*origin*](change::Origin), and an ordered topic's
//! [*cut*](change::Cut).

pub mod assignment;
pub mod catalog;
pub mod change;
pub mod clock;
pub mod consumers;
mod cuts;
pub mod effort;
pub mod faults;
pub mod filter;
pub mod leases;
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
mod tenants;
pub mod topic;
mod weight;

use std::sync::Arc;

pub use catalog::Catalog;

use change::{CatalogChange, Offset, OffsetDeleted, PendingChange, QueueChange};
pub use consumers::Consumers;
pub use effort::Effort;
pub use filter::Filter;
pub use leases::Leases;
pub use members::{ConnectionId, Member, Members, Profile, Software, Subscriptions};
pub use pending::{Frozen, Pending, TopicHint};
pub use producers::{Producer, Producers};
pub use queues::Queues;
pub use resize::{GroupSnapshot, QueueSnapshot, Resize, TopicSnapshot};
pub use start::{Extent, StartRule};
pub use topic::{Target, Topic};

use crate::log::index::keys::Keys;
use crate::log::record::{self, KIND_RELEASE};
use crate::log::{
    ApplyError, Entry, Epoch, Log, Position, QueueKey, Record, Replay, RetentionLimits, Segment, Snapshot,
    TopicId, TopicRetentions, random_id,
};
use crate::model::QueueOffset;
use crate::model::account::AccountRecord;
use crate::model::broker::MigrationPhase;

/// One shard's share of the durable state. Recovery and a replica hold the whole state in one of these, and
/// [`State::split`] divides it among the shards. It reflects committed records only, apart from what
/// [`Queue`](queues::Queue), [`Leases`] and [`Pending`] say that they keep ahead of the log.
#[derive(Debug)]
pub struct State {
    /// Only the first shard has the catalog and the pending messages.
    pub catalog: Option<Catalog>,
    pub pending: Option<Pending>,
    pub queues: Queues,
    pub leases: Leases,
    /// The message keys that no index file holds yet.
    pub keys: Keys,
    /// When the current segment's last import was made, or 0.
    copied_ms: i64,
}

/// What a record has changed. The shard uses it to wake the requests that wait for that change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Applied {
    /// A message was added to the queue. If it was a pending message until now, this has its id.
    Message(QueueKey, Option<Position>),
    /// A queue's consumer offsets or bounds have changed.
    Queue(QueueKey),
    /// A queue's min offset has risen from this one.
    Expired(QueueKey, QueueOffset),
    Pending,
    /// An ordered topic has a new cut, which concerns all of its queues.
    Cut(TopicId),
    Catalog(TopicId),
}

impl Default for State {
    /// The whole state of an empty log.
    fn default() -> State {
        let (catalog, pending, queues, leases, keys) = Default::default();
        State { catalog: Some(catalog), pending: Some(pending), queues, leases, keys, copied_ms: 0 }
    }
}

impl State {
    /// Applies one committed record. An error means that the log is damaged or was written by a newer release.
    pub fn apply(&mut self, record: &Record) -> Result<Applied, ApplyError> {
        let unknown =
            || ApplyError::Unknown(format!("record kind {}, version {}", record.kind, record.version));
        if record.version != record::VERSION {
            Err(unknown())
        } else if record.is_queued() {
            let (key, offset, entry) = Entry::of(record, &mut self.keys).ok_or_else(malformed)?;
            self.queues.apply_message(key, offset, entry)?;
            let id = if record.kind == KIND_RELEASE { record.trailer().map(Position) } else { None };
            // On any other shard, the caller passes the id on to the scheduler.
            if let (Some(id), Some(pending)) = (id, &mut self.pending) {
                pending.remove(id);
            }
            Ok(Applied::Message(key, id))
        } else if record.is_pending() {
            self.pending_mut().apply_message(record).map(|()| Applied::Pending)
        } else if let Some(change) = PendingChange::decode(record)? {
            self.pending_mut().apply(change).map(|()| Applied::Pending)
        } else if let Some(change) = QueueChange::decode(record)? {
            let key = QueueKey { topic: record.topic, queue: change.queue() };
            match &change {
                QueueChange::Leases(change) => self.leases.apply(key, change),
                QueueChange::Offset(Offset { group, .. })
                | QueueChange::OffsetDeleted(OffsetDeleted { group, .. }) => self.leases.end(key, group),
                QueueChange::Tombstone(_) => self.leases.end_all(key),
                QueueChange::Imported(imported) => self.copied_ms = self.copied_ms.max(imported.copied_ms),
                _ => {}
            }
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

    /// Drops the index entries and keys below `indexed`, which index files now hold.
    pub fn forget(&mut self, indexed: Position) {
        self.queues.forget(indexed);
        self.keys.forget(indexed);
    }

    /// This shard's part of a checkpoint. Call it when every record of `segment` has been applied and no later one. The
    /// pending messages are added by [`Pending::freeze`].
    pub fn snapshot(&mut self, log: &Log, segment: Segment, shares: usize) -> Snapshot {
        self.forget(log.indexed.get());
        let (mut records, mut runs) = self.queues.snapshot(segment);
        self.leases.snapshot(&mut records);
        self.keys.end_segment(segment, &mut runs);
        let pending_ms = self.pending.as_mut().map_or(0, Pending::take_newest_ms);
        runs.newest_written_ms = pending_ms.max(std::mem::take(&mut self.copied_ms));
        let catalog = self.catalog.clone();
        let state = Box::new(move || {
            if let Some(catalog) = catalog {
                catalog.snapshot(&mut records);
            }
            records
        });
        Snapshot { boundary: log.geometry.segment_end(segment.0), shares, epoch: log.epoch(), state, runs }
    }

    /// Divides the state among `shards` shards. The first also gets the catalog, the pending messages and the keys.
    pub fn split(self, shards: usize) -> Vec<State> {
        let leases = self.leases.split(shards, |key| owner(key, shards));
        let mut shares = self.queues.split(shards).into_iter().zip(leases);
        let (queues, leases) = shares.next().expect("there is a shard");
        let first = State { queues, leases, ..self };
        let others = shares.map(|(queues, leases)| State {
            catalog: None,
            pending: None,
            queues,
            leases,
            keys: Keys::default(),
            copied_ms: 0,
        });
        std::iter::once(first).chain(others).collect()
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
    fn apply(&mut self, record: &Record) -> Result<(), ApplyError> {
        State::apply(self, record).map(drop)
    }

    fn snapshot(&mut self, log: &Log, segment: Segment) -> Snapshot {
        let snapshot = State::snapshot(self, log, segment, 1);
        self.pending_mut().freeze().add_to(snapshot)
    }

    fn log_start(&self) -> Position {
        self.catalog.as_ref().map_or(Position(0), Catalog::log_start)
    }

    fn retention(&self, configured: RetentionLimits) -> RetentionLimits {
        self.catalog.as_ref().map_or(configured, |catalog| catalog.retention(configured))
    }

    fn topic_retentions(&self) -> TopicRetentions {
        self.catalog.as_ref().map(|catalog| catalog.topic_retentions().clone()).unwrap_or_default()
    }

    fn is_being_copied(&self) -> bool {
        let phase = self.catalog.as_ref().and_then(|catalog| catalog.migration_phase());
        matches!(phase, Some(MigrationPhase::Copying | MigrationPhase::Pausing))
    }

    fn accounts(&self) -> Vec<Arc<AccountRecord>> {
        self.catalog.iter().flat_map(|catalog| catalog.tenants().accounts.values().cloned()).collect()
    }

    fn epochs(&self) -> Vec<Epoch> {
        self.catalog.as_ref().map(Catalog::epochs).unwrap_or_default()
    }

    fn epoch_in(&self, record: &Record) -> Option<Epoch> {
        let Ok(Some(CatalogChange::Epoch(epoch))) = CatalogChange::decode(record) else { return None };
        Some(epoch)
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
