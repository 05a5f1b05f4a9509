//! Raises each queue's min offset as its messages reach their topic's retention.
//!
//! The log's own retention drops whole segments, and raises the min offsets with them. That is enough while all topics have
//! one retention and there is no tier. Otherwise a segment outlasts some of its messages, and they expire here.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::read::ReadContext;
use crate::log::{JUMP_MS_MIN, Medium, Miss, QueueKey};
use crate::model::QueueOffset;

const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_secs(60);
/// The most searches of a line that wait for a read at once, and the most that one poll goes through.
const WAITING_MAX: usize = 8;
const SEARCHES_PER_POLL_MAX: usize = 1024;

/// Searches one shard's queues for their first message that has not expired.
#[derive(Default)]
pub struct Expirer {
    /// What the last search of each queue found.
    fronts: FxHashMap<QueueKey, Front>,
    /// The searches that have had to read the tier wait in a line of their own, so that a slow store holds up no other.
    on_disk: VecDeque<Search>,
    in_tier: VecDeque<Search>,
    /// When the queues of the topics that have the broker's retention were last looked at.
    scanned_at: Option<Instant>,
}

struct Front {
    /// When the queue's first message was stored, as far as is known.
    oldest_ms: i64,
    /// `None` while a search is under way.
    searched_at: Option<Instant>,
}

/// It takes ever longer steps from the queue's first message, and then bisects, so it mostly reads only near the front.
struct Search {
    key: QueueKey,
    /// The messages before `low` have been passed, and the one at `high` has not expired.
    low: QueueOffset,
    high: QueueOffset,
    step: u64,
    /// The offset after the last message that is known to have expired.
    expired_to: QueueOffset,
    /// The store time of the message at `high`, once that has been read.
    high_ms: i64,
    has_tried_disk: bool,
}

impl Expirer {
    /// Begins a search of each queue that may have something to expire.
    pub fn handle_second(&mut self, cx: &mut ReadContext) {
        let (log, now) = (&*cx.shared.log, cx.now.instant);
        if cx.shared.awaits_cut_over(cx.catalog) {
            return;
        }
        for &topic in cx.catalog.topic_retentions().keys() {
            let queues = 0..cx.catalog.topic_by_id(topic).map_or(0, |topic| topic.opened_queues);
            queues.for_each(|queue| self.consider(QueueKey { topic, queue }, cx));
        }
        let broker_age = log.retention().age;
        if self.scanned_at.is_none_or(|at| now - at >= interval(broker_age, broker_age).min(MINUTE)) {
            self.scanned_at = Some(now);
            let is_retained = |key| cx.queues.get(key).min_offset() < cx.queues.get(key).max_offset();
            self.fronts.retain(|&key, front| front.searched_at.is_none() || is_retained(key));
            if log.tier.is_on() || log.longest_retention() > broker_age {
                cx.queues.iter().for_each(|(key, _)| self.consider(key, cx));
            }
        }
        self.poll(cx);
    }

    /// Goes on with the searches, and stages the min offsets that they find. Call it when a read has finished.
    pub fn poll(&mut self, cx: &mut ReadContext) {
        self.poll_line(Medium::Disk, cx);
        self.poll_line(Medium::Tier, cx);
    }

    fn poll_line(&mut self, medium: Medium, cx: &mut ReadContext) {
        let mut waiting = 0;
        for _ in 0..SEARCHES_PER_POLL_MAX {
            if waiting == WAITING_MAX || cx.appender.check_open_to_free_space().is_err() {
                return;
            }
            let line = if medium == Medium::Disk { &mut self.on_disk } else { &mut self.in_tier };
            let Some(mut search) = line.remove(waiting) else { return };
            match search.advance(cx) {
                Err(Miss::Pending(Medium::Tier)) if medium == Medium::Disk => {
                    self.in_tier.push_back(search);
                    continue;
                }
                Err(Miss::Pending(_)) => {
                    line.insert(waiting, search);
                    waiting += 1;
                    continue;
                }
                // The reader reports a failure. What has been found by then still holds.
                Ok(()) | Err(Miss::Failed(_)) => {}
            }
            let is_live = |topic| cx.catalog.topic_by_id(topic).is_some();
            cx.queues.log_min_offsets(&[(search.key, search.expired_to)], cx.appender.staged(), is_live);
            let oldest_ms = if search.expired_to == search.high { search.high_ms } else { i64::MIN };
            self.fronts.insert(search.key, Front { oldest_ms, searched_at: Some(cx.now.instant) });
        }
    }

    fn consider(&mut self, key: QueueKey, cx: &ReadContext) {
        let (log, queue) = (&*cx.shared.log, cx.queues.get(key));
        let (low, high) = (queue.min_offset(), queue.max_offset());
        if low == high {
            return;
        }
        let age = log.retention_of(key.topic);
        if let Some(Front { oldest_ms, searched_at }) = self.fronts.get(&key) {
            let has_rested =
                searched_at.is_some_and(|at| cx.now.instant - at >= interval(age, log.retention().age));
            if !has_rested || *oldest_ms > log.expired_until_ms(age, cx.now) {
                return;
            }
        }
        self.fronts.insert(key, Front { oldest_ms: i64::MIN, searched_at: None });
        self.on_disk.push_back(Search {
            key,
            low,
            high,
            step: 1,
            expired_to: low,
            high_ms: i64::MIN,
            has_tried_disk: false,
        });
    }
}

/// The least time between two searches of one queue. A retention below the broker's is kept to closely.
fn interval(age: Duration, broker_age: Duration) -> Duration {
    if age < broker_age { (age / 1000).clamp(SECOND, MINUTE) } else { (age / 16).max(SECOND) }
}

impl Search {
    fn advance(&mut self, cx: &mut ReadContext) -> Result<(), Miss> {
        let (log, queue) = (&*cx.shared.log, cx.queues.get(self.key));
        let until_ms = log.expired_until_ms(log.retention_of(self.key.topic), cx.now);
        // The queue may have been deleted meanwhile, or its segments dropped.
        self.low = self.low.max(queue.min_offset());
        self.high = self.high.min(queue.max_offset());
        if cx.queues.copied_ms(self.key).is_some_and(|copied_ms| copied_ms > until_ms) {
            return Ok(());
        } else if queue.last_store_ms() <= until_ms {
            self.expired_to = self.high;
            return Ok(());
        }
        while self.low < self.high {
            // If the first message on the disk has expired, the tier need not be read at all.
            let first_on_disk = queue.tail().local_offset();
            let probe = if !self.has_tried_disk && (self.low..self.high).contains(&first_on_disk) {
                first_on_disk
            } else {
                (self.low + (self.step - 1)).min(self.low.midpoint(self.high))
            };
            let store_ms = cx.entry(self.key, probe)?.store_ms;
            self.has_tried_disk = true;
            // A message that was stored while the clock was ahead expires with the next one that was not.
            if store_ms > until_ms && store_ms <= cx.now.wall_ms + JUMP_MS_MIN {
                (self.high, self.high_ms) = (probe, store_ms);
                continue;
            }
            self.low = probe + 1;
            self.step = (2 * self.step).min(u32::MAX.into());
            if store_ms <= until_ms {
                self.expired_to = self.low;
            }
        }
        Ok(())
    }
}
