//! Chooses the segments that leave the disk, by age and by the size of the log. With a tier, they must be in it first.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use super::rebuild::Rebuilder;
use crate::log::format::{JUMP_MS_MIN, SteadyClock};
use crate::log::index::file::IndexFile;
use crate::log::{Expiry, Log, Position, Segment, TopicId};
use crate::runtime::{Doorbell, Now};

/// Segments given up by one retention record.
const EXPIRY_SEGMENTS_MAX: usize = 64;

/// Advances the log's steady clock, and proposes a new start for the log when its oldest segments have expired. It
/// deletes nothing: a shard logs the [`Expiry`], and the allocator then reuses the segments.
#[derive(Default)]
pub(super) struct Retention {
    /// Wakes the shard that logs an [`Expiry`]. A replica has none, and proposes nothing.
    pub bell: Option<Arc<Doorbell>>,
    /// The start that was last proposed.
    proposed: Position,
    /// The newest store times of the oldest segments, so that waiting for them to age costs no IO.
    newest_ms: BTreeMap<Segment, i64>,
    /// The topics with messages in the segment that was looked at last.
    topics: Option<(Segment, BTreeSet<TopicId>)>,
    /// When damage was first seen to hide a segment's newest store time. Nothing in it is younger.
    unknown_since_ms: BTreeMap<Segment, i64>,
    /// The moment that the log's steady clock shows.
    clocked_at: Option<Instant>,
    /// The log's end and the steady time when the wall clock was last behind. What was stored then counts as that
    /// young, or it would expire as soon as the clock is put right.
    behind: Option<(Position, i64)>,
}

impl Retention {
    pub fn new(clock: SteadyClock) -> Retention {
        let behind = (clock.skew_ms < 0).then_some((Position(u64::MAX), clock.ms));
        Retention { behind, ..Retention::default() }
    }

    /// If the segment was written while the wall clock was behind, the store time that counts for its age.
    pub fn stored_no_earlier_than(&self, segment: Segment) -> Option<i64> {
        let (end, ms) = self.behind?;
        (segment.0 < end).then_some(ms)
    }

    /// Moves the log's steady clock on to `now`, and returns its reading.
    pub fn advance_clock(&mut self, log: &Log, now: Now) -> i64 {
        let clocked_at = self.clocked_at.get_or_insert(now.instant);
        let elapsed_ms = (now.instant - *clocked_at).as_millis() as u64;
        *clocked_at += Duration::from_millis(elapsed_ms);
        let before = **log.clock.load();
        let clock = before.advanced(elapsed_ms as i64, now.wall_ms, log.longest_retention());
        if clock.skew_ms != 0 && before.skew_ms == 0 {
            tracing::info!(
                seconds = clock.skew_ms / 1000,
                "the clock has jumped, or the broker was down; messages age by that only after a whole retention"
            );
        }
        if before.skew_ms.min(clock.skew_ms) < 0 {
            self.behind = Some((log.reserved.get(), clock.ms));
        }
        let wall_clock =
            log.wall_clock.load().advanced(elapsed_ms as i64, now.wall_ms, clock, log.longest_retention());
        log.wall_clock.store(Arc::new(wall_clock));
        log.clock.store(Arc::new(clock));
        clock.ms
    }

    /// Finds the last segment that is too old, or that makes the log too large, and proposes to start after it.
    pub fn propose_expiry(&mut self, log: &Log, rebuilder: &mut Rebuilder, now: Now, steady_ms: i64) {
        // Messages age by the slower of the two clocks, and none is younger than the faster one says.
        let (latest_ms, by_wall_clock) = (now.wall_ms.max(steady_ms), now);
        let now = Now { wall_ms: now.wall_ms.min(steady_ms), ..now };
        let (disk, start) = (&*log.disk, log.start.get());
        let Some(bell) = self.bell.clone() else { return };
        if start < self.proposed {
            return;
        }
        self.newest_ms.retain(|segment, _| segment.0 >= start);
        self.unknown_since_ms.retain(|segment, _| segment.0 >= start);
        // A segment of unknown age expires together with a later segment whose messages have aged.
        let mut follows_unknown = false;
        let (mut last, mut left) = (None, EXPIRY_SEGMENTS_MAX);
        let (is_tiered, local) = (log.tier.is_on(), log.tier.settings().map(|tier| tier.local));
        let mut end = log.checkpointed.get().min(log.indexed.get());
        if is_tiered {
            end = end.min(log.tier.droppable.get());
        }
        let bytes_max = log.retention().bytes.into_iter().chain(local.and_then(|local| local.bytes)).min();
        // What leaves the disk too early is still in the tier, so the local retention can trust the wall clock.
        let has_aged = |ms, age| {
            now.has_aged(ms, age) || local.is_some_and(|local| by_wall_clock.has_aged(ms, local.age))
        };
        for segment in log.geometry.segments(start, end) {
            // Pending messages are written again one segment at a time, so that a full disk gains room as it goes.
            let has_pending = log.first_pending.load(SeqCst) < log.geometry.segment_end(segment.0).0;
            if left == 0 || (last.is_some() && has_pending) {
                break;
            }
            // If pending messages counted, a log that they fill would copy them for ever.
            let allowance = 2 * log.pending_bytes.load(SeqCst);
            let bytes_from_here = ((log.durable.get() - segment.0) as u64).saturating_sub(allowance);
            let is_surplus = bytes_max.is_some_and(|max| bytes_from_here > max);
            let has_left_tier = segment.0 < log.tier.extent().start;
            let newest_ms = match self.newest_ms.get(&segment) {
                Some(&newest_ms) => Ok(Some(newest_ms)),
                None => IndexFile::read_newest_ms(disk, &log.geometry, segment),
            };
            match newest_ms {
                Ok(_) if is_surplus || has_left_tier => (last, follows_unknown) = (Some(segment), false),
                Ok(Some(0)) if follows_unknown => continue,
                // The segments of unknown age before it may hold any topic.
                Ok(Some(newest_ms))
                    if has_aged(
                        newest_ms,
                        if follows_unknown {
                            log.longest_retention()
                        } else {
                            self.age_for(log, segment, has_pending)
                        },
                    ) =>
                {
                    (last, follows_unknown) = (Some(segment), false);
                }
                Ok(Some(newest_ms)) => {
                    self.newest_ms.insert(segment, newest_ms);
                    if newest_ms <= latest_ms.saturating_add(JUMP_MS_MIN) {
                        break;
                    }
                    // The segment was written by a clock that had jumped ahead.
                    follows_unknown = true;
                    continue;
                }
                Ok(None) => {
                    let since_ms = *self.unknown_since_ms.entry(segment).or_insert(latest_ms);
                    follows_unknown = !has_aged(since_ms, log.longest_retention());
                    if follows_unknown {
                        continue;
                    }
                    last = Some(segment);
                }
                Err(_) => {
                    rebuilder.suspect(segment);
                    follows_unknown = true;
                }
            }
            left -= 1;
        }
        let Some(last) = last else { return };
        if rebuilder.unrebuildable.contains_key(&last) {
            return;
        }
        let Ok(index) = IndexFile::read(disk, &log.geometry, last) else {
            return rebuilder.suspect(last);
        };
        self.proposed = last.0 + log.geometry.segment_bytes;
        let mut min_offsets: BTreeMap<_, _> = index.rows().map(|row| (row.key, row.end())).collect();
        // Where damage hides a queue's end, the next segment knows where it goes on.
        if index.is_partial()
            && let Ok(next) = IndexFile::read(disk, &log.geometry, Segment(self.proposed))
        {
            min_offsets.extend(next.rows().map(|row| (row.key, row.first)));
        }
        let min_offsets = min_offsets.into_iter().collect();
        log.expiry.force_push(Expiry { start: self.proposed, min_offsets, is_tiered });
        bell.ring();
    }

    /// How long a segment is kept: for the longest retention of the topics that have messages in it.
    fn age_for(&mut self, log: &Log, segment: Segment, has_pending: bool) -> Duration {
        if log.tier.settings().is_some() && !has_pending {
            // It goes once the tier has given it up. So a long local retention ends the log's need of the tier.
            return Duration::MAX;
        } else if log.own_retentions.load().by_topic.is_empty() {
            return log.retention().age;
        }
        if self.topics.as_ref().is_none_or(|(known, _)| *known != segment) {
            let index =
                IndexFile::read(&*log.disk, &log.geometry, segment).ok().filter(|index| !index.is_partial());
            self.topics = index.map(|index| {
                (segment, index.rows().filter(|row| row.count > 0).map(|row| row.key.topic).collect())
            });
        }
        let Some((_, topics)) = &self.topics else { return log.longest_retention() };
        let longest = topics.iter().map(|&topic| log.retention_of(topic)).max();
        match longest {
            Some(age) if !has_pending => age,
            // Pending messages must be written again when their segment goes, which should not happen more often for this.
            _ => longest.unwrap_or_default().max(log.retention().age),
        }
    }
}
