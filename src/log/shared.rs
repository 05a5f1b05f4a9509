//! The state that the log's threads share.
//!
//! Its positions only rise, and form a chain. Each has one writer, except `reserved`, which all shards advance.
//!
//! ```text
//! reclaimable <= indexed <= committed <= durable <= reserved
//! reclaimable <= checkpointed <= committed
//! reclaimable <= start
//! marked <= durable
//! the end of every write <= limit <= named_end
//! ```
//!
//! The chain holds once recovery has opened the log. A thread that moves a position asserts that it stays at or below
//! the next one, which other threads can only raise. `start` is at most `checkpointed` on the node that chose it, but a
//! replica follows its primary's records, and may be behind with its checkpoints.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use arc_swap::{ArcSwap, ArcSwapOption};
use crossbeam_queue::{ArrayQueue, SegQueue};

use super::damage::Damage;
use super::format::WallClock;
use super::format::{SteadyClock, files};
use super::index::Runs;
use super::index::times::Times;
use super::tier::Tier;
use super::{
    Geometry, LogError, MendMessage, Position, QueueKey, RetentionLimits, Segment, Settings, SharedPosition,
    TopicId, TopicRetentions,
};
use crate::model::QueueOffset;
use crate::runtime::{Disk, Doorbell, File};

/// An open log, as the shards, the flush core, the allocator and the archiver share it. It holds no frames and does no
/// IO by itself: it tells writers where to write, and everyone how far the log has got. [`super::recovery::open`] makes
/// it, and the methods for writers are in `write/`.
pub struct Log {
    pub geometry: Geometry,
    pub settings: Settings,
    pub disk: Arc<dyn Disk>,
    /// The epoch that new frames carry.
    pub(super) epoch: AtomicU64,
    /// The end of the last frame that has a place.
    pub(super) reserved: SharedPosition,
    /// Everything below is synced on this node. The flush core moves it.
    pub durable: SharedPosition,
    /// Everything below is synced on every required copy. Consumers see nothing beyond, and no checkpoint stands
    /// beyond. In a group it starts as a lower bound.
    pub committed: SharedPosition,
    /// The local mark vouches for everything below. The allocator moves it.
    pub(super) marked: SharedPosition,
    /// How far the flush core waits for the mark to reach.
    pub(super) awaited_mark: SharedPosition,
    /// Wakes the flush core when the mark has moved.
    pub(super) mark_bell: OnceLock<Arc<Doorbell>>,
    /// The first position that is kept on the disk. It moves when a record that says so is applied.
    pub start: SharedPosition,
    /// Everything below has an index file. The archiver moves it.
    pub indexed: SharedPosition,
    /// Where the newest checkpoint stands, which is mostly at `indexed`. The archiver moves it.
    pub checkpointed: SharedPosition,
    /// No reader and no checkpoint needs the segments below. The archiver moves it, and the allocator reuses them.
    pub(super) reclaimable: SharedPosition,
    /// No write may end beyond it; the allocator has the space beyond to itself.
    pub(super) limit: SharedPosition,
    /// The end of the last segment whose name is durable.
    pub(super) named_end: SharedPosition,
    /// The allocator could not make the next segment.
    pub(super) is_full: AtomicBool,
    /// The archiver could not write an index or a checkpoint, for want of space.
    pub(super) is_archive_full: AtomicBool,
    /// How many frames wait to be written again, because a file system that copies on write had no space for them.
    pub(super) frames_without_space: AtomicUsize,
    /// The disk's space as the allocator last measured it, so that no shard has to ask the disk. `None` if that failed.
    pub(super) space: ArcSwapOption<Space>,
    /// The segments from the durable position to `named_end`.
    pub(super) writable: ArcSwap<Vec<(Segment, File)>>,
    /// On their way to the archiver, one per shard and segment. Sends wait for the archiver, so few are ever queued.
    pub(super) snapshots: SegQueue<Snapshot>,
    /// Indexes that a reader found missing or damaged. When it is full, readers ask again later.
    pub(super) rebuilds: ArrayQueue<Segment>,
    /// Rises before and after an index file is replaced, so it is odd meanwhile. A rebuilt file may be laid out
    /// differently, and readers must not mix its pages with the old one's.
    pub(super) index_generation: AtomicU64,
    pub(super) times: Times,
    pub(super) retention: ArcSwap<RetentionLimits>,
    pub(super) own_retentions: ArcSwap<OwnRetentions>,
    pub tier: Tier,
    /// What retention wants to give up next, for the shard that logs it.
    pub expiry: ArrayQueue<Expiry>,
    /// Roughly the size of all pending messages. Retention must relocate them, that is write them again, before it
    /// drops their segments.
    pub(super) pending_bytes: AtomicU64,
    /// The position of the first pending message, or `u64::MAX`.
    pub(super) first_pending: AtomicU64,
    /// The clock that retention goes by. The archiver advances it.
    pub clock: ArcSwap<SteadyClock>,
    pub(super) wall_clock: ArcSwap<WallClock>,
    pub damage: Damage,
    pub allocator_bell: Arc<Doorbell>,
    pub archiver_bell: Arc<Doorbell>,
}

/// One shard's share of the state at the end of a segment, and of that segment's index. The archiver joins all shares
/// into one checkpoint and one index file.
pub struct Snapshot {
    /// The end of the segment.
    pub boundary: Position,
    /// How many shares make the whole.
    pub shares: usize,
    pub epoch: u64,
    pub state: StateEncoder,
    pub runs: Runs,
}

/// Returns unsealed records that rebuild a share of the state. The archiver calls it, so encoding costs the shard nothing.
pub type StateEncoder = Box<dyn FnOnce() -> Vec<u8> + Send>;

/// Retention's proposal: a new start for the log, and the first offset that each queue keeps beyond it. It takes effect
/// only once a shard has logged it.
#[derive(Debug)]
pub struct Expiry {
    pub start: Position,
    pub min_offsets: Vec<(QueueKey, QueueOffset)>,
    /// The messages below those offsets leave only the disk, and stay in the tier.
    pub is_tiered: bool,
}

/// The topics that have a retention of their own, and the one of them whose is longest.
#[derive(Default)]
pub(super) struct OwnRetentions {
    pub by_topic: TopicRetentions,
    pub longest: Option<(Duration, TopicId)>,
}

/// The size of the file system that holds the log, and what is left of it.
#[derive(Clone, Copy, Debug)]
pub struct Space {
    pub free_bytes: u64,
    pub total_bytes: u64,
}

impl Log {
    pub(super) fn new(
        disk: Arc<dyn Disk>,
        geometry: Geometry,
        settings: Settings,
        damage: Damage,
    ) -> io::Result<Log> {
        Ok(Log {
            geometry,
            settings,
            disk,
            epoch: AtomicU64::new(0),
            reserved: SharedPosition::default(),
            durable: SharedPosition::default(),
            committed: SharedPosition::default(),
            marked: SharedPosition::default(),
            awaited_mark: SharedPosition::default(),
            mark_bell: OnceLock::new(),
            start: SharedPosition::default(),
            indexed: SharedPosition::default(),
            checkpointed: SharedPosition::default(),
            reclaimable: SharedPosition::default(),
            limit: SharedPosition::default(),
            named_end: SharedPosition::default(),
            is_full: AtomicBool::new(false),
            is_archive_full: AtomicBool::new(false),
            frames_without_space: AtomicUsize::new(0),
            space: ArcSwapOption::empty(),
            times: Times::default(),
            writable: ArcSwap::default(),
            snapshots: SegQueue::new(),
            rebuilds: ArrayQueue::new(64),
            index_generation: AtomicU64::new(0),
            retention: ArcSwap::from_pointee(settings.retention_limits()),
            expiry: ArrayQueue::new(1),
            pending_bytes: AtomicU64::new(0),
            first_pending: AtomicU64::new(u64::MAX),
            clock: ArcSwap::default(),
            wall_clock: ArcSwap::default(),
            own_retentions: ArcSwap::default(),
            tier: Tier::default(),
            damage,
            allocator_bell: Doorbell::new()?,
            archiver_bell: Doorbell::new()?,
        })
    }

    pub fn epoch(&self) -> u64 {
        self.epoch.load(SeqCst)
    }

    /// How much has a place in the log and is not synced yet.
    pub fn unsynced_bytes(&self) -> u64 {
        let durable = self.durable.get();
        (self.reserved.get() - durable) as u64
    }

    /// The first position that can be read, from the disk or from the tier.
    pub fn retained_from(&self) -> Position {
        let (start, extent) = (self.start.get(), self.tier.extent());
        if extent.reaches_below(start) { extent.start } else { start }
    }

    /// Notes that everything below `position` is synced on this node.
    pub fn raise_durable(&self, position: Position) {
        self.durable.raise_up_to(position, &self.reserved);
    }

    /// Notes that everything below `position` is synced on every required copy.
    pub fn raise_committed(&self, position: Position) {
        self.committed.raise_up_to(position, &self.durable);
    }

    /// Hands the archiver one shard's share of a segment that is wholly committed.
    pub fn archive(&self, snapshot: Snapshot) {
        self.snapshots.push(snapshot);
        self.archiver_bell.ring();
    }

    /// Asks the scrub to check the segment at once, and to mend it if a peer can. Returns the error for whoever wanted
    /// to read at `position`.
    pub fn damage_at(&self, position: Position, cause: &str) -> LogError {
        let segment = self.geometry.segment(position);
        self.damage.suspect(segment, position);
        self.archiver_bell.ring();
        self.describe_damage(position, cause)
    }

    pub(super) fn describe_damage(&self, position: Position, cause: &str) -> LogError {
        let file = files::segment(self.geometry.segment(position));
        LogError::NeedsRepair { file, cause: format!("at position {position}, {cause}"), intact_to: None }
    }

    /// Asks the scrub to check the checkpoints and the other small files at once.
    pub fn check_files(&self) {
        self.damage.must_check_files.store(true, SeqCst);
        self.archiver_bell.ring();
    }

    /// Passes a peer's message on to the archiver's thread, or drops it if too many are waiting.
    pub fn handle_mend_message(&self, link: u64, message: MendMessage) {
        if self.damage.inbox.push((link, message)).is_ok() {
            self.archiver_bell.ring();
        }
    }
}
