//! The flush core. It owns the written, durable and committed positions.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Progress, Stage};
use crate::log::{Log, Position};
use crate::runtime::disk::{Op, Ring};

pub struct FlushCore {
    log: Arc<Log>,
    progress: Arc<Progress>,
    ring: Box<dyn Ring>,
    /// Completed writes that lie beyond one still in flight: the end of each, by its start.
    early: BTreeMap<Position, Position>,
    /// What the syncs in flight will make durable, and how many of them are left.
    syncing: Option<(Position, usize)>,
}

impl FlushCore {
    /// `ring` rings the bell of `progress`.
    pub fn new(log: Arc<Log>, progress: Arc<Progress>, ring: Box<dyn Ring>) -> FlushCore {
        FlushCore { log, progress, ring, early: BTreeMap::new(), syncing: None }
    }

    /// Does all that can be done now. Call it whenever the bell has rung.
    pub fn step(&mut self) {
        while let Some(completion) = self.ring.poll_completion() {
            match completion.result {
                Ok(_) => self.handle_synced(),
                Err(error) => self.progress.report_failure(error.to_string()),
            }
        }
        if self.progress.failure().is_some() {
            return;
        }
        let written = self.advance_written();
        let durable = self.log.durable.get();
        if self.syncing.is_none() && written > durable {
            let mut count = 0;
            for segment in self.log.geometry.segments(durable, written) {
                self.ring.submit(0, &self.log.writable(segment), Op::Sync);
                count += 1;
            }
            self.syncing = Some((written, count));
        }
    }

    /// Moves over the writes that have completed with no gap before them.
    fn advance_written(&mut self) -> Position {
        while let Some(range) = self.progress.finished.pop() {
            self.early.insert(range.start, range.end);
        }
        let before = self.progress.written.get();
        let mut written = before;
        while let Some(end) = self.early.remove(&written) {
            written = end;
        }
        if written > before {
            self.progress.written.raise(written);
            self.wake(Stage::Written);
        }
        written
    }

    fn handle_synced(&mut self) {
        let (target, left) = self.syncing.take().expect("a sync is in flight");
        if left > 1 || self.progress.failure().is_some() {
            self.syncing = Some((target, left - 1));
            return;
        }
        let fills_a_segment = target >= self.log.geometry.segment_end(self.log.durable.get());
        self.log.durable.raise(target);
        self.progress.committed.raise(target);
        self.wake(Stage::Committed);
        if fills_a_segment {
            self.progress.watchers.iter().for_each(|watcher| watcher.bell.ring());
        }
    }

    fn wake(&self, stage: Stage) {
        self.progress.watchers.iter().for_each(|watcher| watcher.wakers[stage as usize].wake());
    }
}
