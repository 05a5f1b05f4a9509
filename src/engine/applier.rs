//! Applies a shard's frames as they commit, and hands the archiver a snapshot at the end of each segment.

use std::sync::Arc;
use std::time::Instant;

use super::append::Appender;
use super::coordinator::publish_routes;
use super::mailbox::{Mailbox, SchedulerMessage};
use super::read::{Wait, Wakeups};
use super::scheduler::Scheduler;
use super::shared::Shared;
use super::tracker::Tracker;
use crate::flush::Stage;
use crate::log::{Frame, LogReader, Position, Segment, TopicId};
use crate::runtime::Now;
use crate::state::change::is_housekeeping;
use crate::state::{Applied, State};

/// Owns a shard's share of the committed state, and is the only one that applies records to it.
pub struct Applier {
    shared: Arc<Shared>,
    pub state: State,
    /// The first segment that this shard has not made a snapshot of.
    segment: Segment,
    /// When this shard's first message in that segment was stored.
    oldest_ms: Option<i64>,
    /// When it first applied a record in that segment that a backup should have.
    changed_at: Option<Instant>,
    /// Index entries below this have been dropped from memory.
    forgotten: Position,
}

/// Where the applier gets its frames, and the parts of the shard that hear of what it applies.
pub struct ApplyContext<'a> {
    pub appender: &'a mut Appender,
    pub reader: &'a mut LogReader,
    pub wakeups: &'a mut Wakeups,
    pub tracker: &'a mut Tracker,
    pub mailbox: &'a mut Mailbox,
    pub scheduler: Option<&'a mut Scheduler>,
}

/// What the frames of one round have changed that other shards must hear of.
#[derive(Default)]
struct Changes {
    /// One entry for each record of the catalog, which names its topic if it has one.
    topics: Vec<TopicId>,
    /// The id of each pending message that was released, and the position of its release.
    released: Vec<(Position, Position)>,
}

impl Applier {
    pub fn new(shared: Arc<Shared>, state: State, now: Instant) -> Applier {
        let segment = shared.log.geometry.segment(shared.log.durable.get());
        let oldest_ms = state.queues.oldest_store_ms(segment.0);
        // The last run may have left changes in the segment.
        Applier { shared, state, segment, oldest_ms, changed_at: Some(now), forgotten: Position(0) }
    }

    pub fn apply_committed(&mut self, mut cx: ApplyContext, now: Now) {
        // This is read first, so every frame of ours below it is sure to be applied by the loop.
        let committed = self.shared.progress.reached(Stage::Committed);
        let mut changes = Changes::default();
        while let Some((frame, keys)) = cx.appender.pop_committed(now.instant) {
            self.snapshot_ended_segments(frame.position(), cx.scheduler.as_deref_mut());
            self.state.queues.warm(&keys);
            self.apply_frame(frame, &mut changes, &mut cx, now);
        }
        self.snapshot_ended_segments(committed, cx.scheduler);
        if !changes.released.is_empty() {
            cx.mailbox.tell_scheduler(SchedulerMessage::Released(changes.released));
        }
        if !changes.topics.is_empty() {
            self.publish_catalog(&changes.topics);
        }
        let indexed = self.shared.log.indexed.get();
        if self.forgotten < indexed {
            self.state.forget(indexed);
        }
        self.forgotten = indexed;
    }

    /// Ends the current segment early once it holds an expired message, since only whole segments expire. It does the
    /// same when the segment is due for the tier, and when a damaged checkpoint is to be replaced.
    pub fn roll_if_due(&mut self, appender: &mut Appender, now: Now) {
        let log = &self.shared.log;
        // The clock may have fallen.
        self.oldest_ms = self.oldest_ms.map(|oldest_ms| oldest_ms.min(now.wall_ms));
        let is_due = match log.tier.settings() {
            // While uploads are behind, a further segment would only fill the disk.
            Some(tier) => {
                self.changed_at.is_some_and(|at| now.instant - at >= tier.interval)
                    && log.tier.droppable.get().max(log.start.get()) >= self.segment.0
            }
            None => {
                self.oldest_ms.is_some_and(|ms| now.has_aged(ms, log.longest_retention()))
                    && !log.tier.is_on()
            }
        };
        if is_due || self.segment.0 < log.damage.roll_to.get() {
            appender.roll(self.segment);
        }
    }

    fn apply_frame(&mut self, frame: Frame, changes: &mut Changes, cx: &mut ApplyContext, now: Now) {
        assert!(
            frame.position() >= self.segment.0,
            "a frame is applied before its segment's snapshot is taken"
        );
        // Messages are counted in runs of one topic, which saves a lookup for each.
        let (mut topic, mut run, mut run_bytes) = (TopicId::NONE, 0, 0);
        let (mut has_pending, mut has_change) = (false, false);
        for record in frame.cold_records() {
            has_change = has_change || !is_housekeeping(&record);
            match self.state.apply(&record) {
                Ok(Applied::Message(key, pending_id)) => {
                    cx.wakeups.wake(Wait::Message(key));
                    if let Some(id) = pending_id {
                        changes.released.push((id, record.position));
                    }
                    if topic != key.topic {
                        cx.tracker.count_stored(topic, run, run_bytes);
                        (topic, run, run_bytes) = (key.topic, 0, 0);
                    }
                    run += 1;
                    run_bytes += record.payload().len();
                }
                Ok(Applied::Queue(key)) => cx.wakeups.wake(Wait::Message(key)),
                Ok(Applied::Expired(key, before)) => {
                    cx.wakeups.wake(Wait::Message(key));
                    cx.tracker.count_expired(key, self.state.queues.get(key), before, &self.shared.catalog());
                }
                Ok(Applied::Pending) => has_pending |= record.is_pending(),
                Ok(Applied::Cut(topic)) => cx.wakeups.wake_topic(topic),
                Ok(Applied::Catalog(topic)) => changes.topics.push(topic),
                Err(error) => panic!("our own record at {} does not apply: {error}", record.position),
            }
        }
        cx.tracker.count_stored(topic, run, run_bytes);
        if run > 0 {
            self.oldest_ms.get_or_insert(now.wall_ms);
        }
        if has_change {
            self.changed_at.get_or_insert(now.instant);
        }
        if run > 0 || has_pending {
            cx.reader.keep(frame);
        }
    }

    /// Takes a snapshot for each segment that ends by `position`. Call it when every frame of ours below that has been
    /// applied, and all below it is committed.
    fn snapshot_ended_segments(&mut self, position: Position, mut scheduler: Option<&mut Scheduler>) {
        let log = &self.shared.log;
        while log.geometry.segment_end(self.segment.0) <= position {
            let snapshot = self.state.snapshot(log, self.segment, self.shared.settings.shards);
            match &mut scheduler {
                Some(scheduler) => scheduler.archive(snapshot, self.state.pending_mut()),
                None => log.archive(snapshot),
            }
            self.segment = Segment(log.geometry.segment_end(self.segment.0));
            self.oldest_ms = None;
            self.changed_at = None;
        }
    }

    fn publish_catalog(&self, changed_topics: &[TopicId]) {
        let catalog = Arc::new(self.state.catalog.clone().expect("only the first shard writes the catalog"));
        let before = self.shared.catalog.swap(catalog.clone());
        self.shared.follow_catalog(Some(&before), &catalog);
        // The routes follow the shards' snapshot, so a client never holds a route to a topic that they do not know.
        publish_routes(changed_topics, &before, &catalog, &self.shared);
        if catalog.log_start() > before.log_start() {
            self.shared.log.start.raise(catalog.log_start());
            self.shared.log.archiver_bell.ring();
        }
        self.shared.ring_shards();
    }
}
