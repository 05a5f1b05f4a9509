//! Notices when the wall clock jumps, and logs the change that keeps delays at their length.
//!
//! The record is staged before the shard seals its next frame. So every pending message before it in the log has a due
//! time by the old clock, and every one after it by the new. Nothing falls due until the record has been applied.
//!
//! While the log's format level cannot be raised, the due times move in memory only. The first record makes up for that.

use std::time::{Duration, Instant};

use super::Context;
use crate::engine::append::Barrier;
use crate::engine::coordinator;
use crate::engine::shared::Shared;
use crate::log::{Log, TopicId, random_id};
use crate::runtime::{Boot, Now};
use crate::state::Pending;
use crate::state::change::PendingChange;
use crate::state::clock::{Clock, ClockChange, Difference, STEP_MS_MIN, Shift};

/// The format level of a [`ClockChange`].
const CLOCK_RECORD_LEVEL: u32 = 2;
const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// Compares the wall clock with the steady one in every round, and keeps the clock by which the due times are stated.
pub(super) struct ClockWatch {
    boot: Boot,
    /// The clock of the due times, once all that is staged has been applied.
    pub clock: Clock,
    /// When to try to log `clock`, if the log does not have it yet.
    log_at: Option<Instant>,
    /// The point after the last jump's record.
    barrier: Barrier,
    /// A jump has been seen, and cannot be logged yet.
    is_held_up: bool,
    /// The shift for a clock that was behind at the start. It is taken back if that clock is put right.
    presumed: Option<Shift>,
}

impl ClockWatch {
    pub fn new(boot: Option<Boot>, pending: &Pending, log: &Log, now: Now) -> ClockWatch {
        let boot = boot.unwrap_or_else(|| Boot { id: random_id(), began: now.instant });
        let (mut log_at, mut presumed) = (Some(now.instant), None);
        let mut clock = Clock {
            boot: boot.id,
            boot_ms: boot_ms(boot, now),
            jumped_ms: 0,
            latest_ms: now.wall_ms,
            last_jump: pending.clock().and_then(|it| it.last_jump),
        };
        match pending.clock() {
            None => {}
            Some(logged) if logged.boot == boot.id => (clock, log_at) = (logged, None),
            Some(logged) => {
                let by_ms = match logged.difference_from(now.wall_ms) {
                    Difference::None => 0,
                    Difference::Undone(by_ms) => by_ms,
                    Difference::Behind(by_ms) => {
                        presumed = Some(Shift { before: log.durable.get(), by_ms });
                        by_ms
                    }
                };
                // The first poll then finds the difference as a jump, which leaves this boot's sum at 0.
                (clock.boot_ms, clock.jumped_ms) =
                    (clock.boot_ms.saturating_sub(by_ms), by_ms.saturating_neg());
            }
        }
        ClockWatch { boot, clock, log_at, barrier: Barrier::default(), is_held_up: false, presumed }
    }

    /// Whether the due times are by the wall clock as it is now.
    pub fn is_settled(&self, cx: &Context) -> bool {
        !self.is_held_up && cx.appender.has_applied(self.barrier)
    }

    pub fn poll(&mut self, shared: &Shared, cx: &mut Context) {
        let by_ms = boot_ms(self.boot, cx.now).saturating_sub(self.clock.boot_ms);
        let has_jumped = by_ms.saturating_abs() >= STEP_MS_MIN;
        self.is_held_up = has_jumped && cx.appender.check_open_to_free_space().is_err();
        if has_jumped && !self.is_held_up {
            self.handle_jump(by_ms, shared, cx);
        } else if !has_jumped && self.log_at.is_some_and(|at| at <= cx.now.instant) && needs_clock(cx.pending)
        {
            // With this, the next start can tell whether the clock has jumped while the broker was down.
            self.clock.latest_ms = cx.now.wall_ms;
            self.log(&[], shared, cx);
        }
    }

    fn handle_jump(&mut self, by_ms: i64, shared: &Shared, cx: &mut Context) {
        tracing::warn!(
            by_ms,
            "the wall clock has jumped; delays, retries and transaction checks keep their length"
        );
        // Only this shard writes pending messages.
        let end = cx.appender.sealed_end();
        let mut shifts = vec![Shift { before: end, by_ms }];
        if let Some(presumed) = self.presumed.take_if(|_| by_ms > 0) {
            // The clock was behind and has been put right. What it gains beyond that is time that the broker was down.
            let down_ms = by_ms + presumed.by_ms;
            if down_ms > 0 && down_ms <= -presumed.by_ms {
                shifts.push(Shift { before: presumed.before, by_ms: -down_ms });
            }
        }
        self.clock = self.clock.after_jump(by_ms, end, cx.now.wall_ms);
        if !self.log(&shifts, shared, cx) {
            // A node of the group does not know the record, or the disk is too full to raise the level.
            for shift in shifts {
                cx.pending.shift_unlogged(shift);
            }
        }
    }

    /// Stages the clock with all the shifts that the log lacks, and tells whether it could.
    fn log(&mut self, new_shifts: &[Shift], shared: &Shared, cx: &mut Context) -> bool {
        let writer_cx = &mut coordinator::Context::new(shared, cx.writer, cx.appender, cx.mailbox, cx.now);
        let is_open = writer_cx.appender.check_open_to_free_space().is_ok()
            && writer_cx.raise_format_level(CLOCK_RECORD_LEVEL).is_ok();
        if is_open {
            // A record that is on its way has the unlogged shifts already.
            let unlogged =
                if cx.appender.has_applied(self.barrier) { cx.pending.unlogged_shifts() } else { &[] };
            let shifts = [unlogged, new_shifts].concat();
            let moves_due_times = !shifts.is_empty();
            PendingChange::Clock(ClockChange { clock: self.clock, shifts })
                .encode(TopicId::NONE, cx.appender.staged());
            if moves_due_times {
                self.barrier = cx.appender.barrier();
            }
        }
        self.log_at = (!is_open).then_some(cx.now.instant + RETRY_PAUSE);
        is_open
    }
}

/// A log that has never had a pending message does without a clock.
fn needs_clock(pending: &Pending) -> bool {
    pending.clock().is_some() || pending.tables().iter().any(|table| table.count() > 0)
}

/// When the boot began, by the wall clock as it is set now.
fn boot_ms(boot: Boot, now: Now) -> i64 {
    now.wall_ms - (now.instant - boot.began).as_millis() as i64
}
