//! Applies a shard's frames as they commit, and hands the archiver a snapshot at the end of each segment.

use std::sync::Arc;

use super::Shared;
use super::activity::Activity;
use super::appender::Appender;
use super::coordinator::Coordinator;
use super::mailbox::Mailbox;
use super::reads::{Reads, Wait};
use super::scheduler::{News, Scheduler};
use crate::flush::Stage;
use crate::log::read::Reader;
use crate::log::{Position, Segment, TopicId};
use crate::runtime::clock::Now;
use crate::state::{Applied, State};

/// Those on the shard who hear of what is applied.
pub struct Audience<'a> {
    pub reader: &'a mut Reader,
    pub reads: &'a mut Reads,
    pub activity: &'a mut Activity,
    pub mailbox: &'a mut Mailbox,
    pub coordinator: Option<&'a Coordinator>,
    pub scheduler: Option<&'a mut Scheduler>,
}

pub struct Applier {
    shared: Arc<Shared>,
    pub state: State,
    /// The first segment that this shard has not made a snapshot of.
    segment: Segment,
    /// When this shard's first message in that segment was stored.
    oldest_ms: Option<i64>,
    /// Index entries below this have been dropped from memory.
    forgotten: Position,
}

impl Applier {
    pub fn new(shared: Arc<Shared>, state: State) -> Applier {
        let segment = shared.log.geometry.segment(shared.log.durable.get());
        let oldest_ms = state.queues.oldest_store_ms(segment.0);
        Applier { shared, state, segment, oldest_ms, forgotten: Position(0) }
    }

    pub fn apply_committed(&mut self, appender: &mut Appender, audience: Audience<'_>, now: Now) {
        let Audience { reader, reads, activity, mailbox, coordinator, mut scheduler } = audience;
        // Read first: every frame of ours below it is then sure to be applied by the loop.
        let committed = self.shared.progress.reached(Stage::Committed);
        let (mut changed_topics, mut released) = (Vec::new(), Vec::new());
        while let Some((frame, keys)) = appender.pop_committed(now.instant) {
            self.pass(frame.position(), scheduler.as_deref_mut());
            self.state.queues.warm(&keys);
            // The last topic that got messages, and how many in a row.
            let (mut run, mut has_pending) = ((TopicId::NONE, 0), false);
            for record in frame.cold_records() {
                match self.state.apply(&record) {
                    Ok(Applied::Message(key, id)) => {
                        reads.wake(Wait::Message(key));
                        released.extend(id.map(|id| (id, record.position)));
                        if run.0 != key.topic {
                            activity.handle_stored(std::mem::replace(&mut run, (key.topic, 0)));
                        }
                        run.1 += 1;
                    }
                    Ok(Applied::Queue(key)) => reads.wake(Wait::Message(key)),
                    Ok(Applied::Pending) => has_pending |= record.is_pending(),
                    Ok(Applied::Cut(topic)) => reads.wake_topic(topic),
                    Ok(Applied::Catalog(topic)) => changed_topics.push(topic),
                    Err(error) => panic!("our own record at {} does not apply: {error}", record.position),
                }
            }
            activity.handle_stored(run);
            if run.1 > 0 {
                self.oldest_ms.get_or_insert(now.wall_ms);
            }
            if run.1 > 0 || has_pending {
                reader.keep(frame);
            }
        }
        self.pass(committed, scheduler);
        if !released.is_empty() {
            mailbox.tell_scheduler(News::Released(released));
        }
        if let Some(coordinator) = coordinator.filter(|_| !changed_topics.is_empty()) {
            self.publish_catalog(coordinator, &changed_topics);
        }
        let indexed = self.shared.log.indexed.get();
        if std::mem::replace(&mut self.forgotten, indexed) < indexed {
            self.state.forget(indexed);
        }
    }

    /// Only whole segments expire, so on a slow log the current one is ended once it holds an expired message.
    /// So it is when a damaged checkpoint is to be replaced.
    pub fn roll_if_expired(&mut self, appender: &mut Appender, now: Now) {
        let log = &self.shared.log;
        // The clock may have fallen.
        self.oldest_ms = self.oldest_ms.map(|oldest_ms| oldest_ms.min(now.wall_ms));
        let is_expired = self.oldest_ms.is_some_and(|ms| now.has_aged(ms, log.settings.retention));
        if is_expired || self.segment.0 < log.damage.roll_to.get() {
            appender.roll(self.segment);
        }
    }

    /// Call when every frame of ours below `position` has been applied, and all below it is committed.
    fn pass(&mut self, position: Position, mut scheduler: Option<&mut Scheduler>) {
        let log = &self.shared.log;
        while log.geometry.segment_end(self.segment.0) <= position {
            let snapshot = self.state.snapshot(log, self.segment, self.shared.settings.shards);
            match &mut scheduler {
                Some(scheduler) => scheduler.archive(snapshot, self.state.pending_mut()),
                None => log.archive(snapshot),
            }
            self.segment = Segment(log.geometry.segment_end(self.segment.0));
            self.oldest_ms = None;
        }
    }

    fn publish_catalog(&self, coordinator: &Coordinator, changed_topics: &[TopicId]) {
        let catalog = Arc::new(self.state.catalog.clone().expect("the coordinator's shard owns the catalog"));
        let before = self.shared.catalog.swap(catalog.clone());
        // After the shards' snapshot, so that a client never holds a route to a topic that they do not know.
        coordinator.publish_routes(changed_topics, &before, &catalog);
        if catalog.log_start() > before.log_start() {
            self.shared.log.start.raise(catalog.log_start());
            self.shared.log.archiver_bell.ring();
        }
        self.shared.ring_shards();
    }
}
