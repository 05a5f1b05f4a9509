//! The messages of one queue that have been pulled and are not yet finished. It does no IO, and is told the time.
//!
//! ```text
//! pulled ─▶ ready ─▶ in flight ─▶ acknowledged: gone
//!             ▲          ├──────▶ to send back ─▶ the broker has a copy: gone
//!             │          ▼             │ the broker has none
//!             └────── delayed ◀────────┘
//! ```

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::backoff;

/// An orderly retry's pause unless another is asked for, as in Java.
const ORDERLY_PAUSE: Duration = Duration::from_secs(1);
/// Before a message that no broker took back is delivered again from here.
const FALLBACK_PAUSE: Duration = Duration::from_secs(5);

/// The consumer's settings that a [`Window`] follows.
#[derive(Clone, Copy, Debug, Default)]
pub struct Settings {
    pub is_orderly: bool,
    pub is_broadcast: bool,
    pub retries_max: u32,
    pub messages_max: usize,
    pub bytes_max: usize,
}

impl Settings {
    /// A broadcast member shares its queues with nobody, so it keeps their order without a lock.
    pub fn needs_lock(&self) -> bool {
        self.is_orderly && !self.is_broadcast
    }
}

/// The application's decision on one delivery. A retry may name its pause.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Ack,
    Retry(Option<Duration>),
    DeadLetter,
}

/// One message in a [`Window`].
#[derive(Clone, Debug)]
pub struct Entry {
    /// The message as it was pulled, so still compressed.
    pub record: Arc<[u8]>,
    /// The retries that this consumer has made by itself, which the record does not count.
    pub retries: u32,
}

/// Names a message in a [`Window`]. A seek makes all earlier tags void, since their offsets may come again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeliveryTag {
    generation: u64,
    offset: u64,
}

/// Tracks each unfinished message of one queue, and decides what may be pulled, delivered and committed. The commit
/// offset never passes an unfinished message, and an orderly queue has at most one delivery in flight.
#[derive(Default)]
pub struct Window {
    settings: Settings,
    /// At most `messages_max`. The sets below hold offsets of these.
    entries: BTreeMap<u64, Entry>,
    ready: BTreeSet<u64>,
    delayed: BTreeSet<(Instant, u64)>,
    to_send_back: VecDeque<(u64, Outcome)>,
    /// Deliveries in the application's hands, void ones included.
    in_flight: usize,
    bytes: usize,
    /// The offset of the next pull.
    next: u64,
    /// Counts the seeks.
    generation: u64,
    /// Until when an orderly queue's lock can be trusted.
    lock_expiry: Option<Instant>,
    is_closed: bool,
}

impl Window {
    pub fn new(settings: Settings, start: u64, lock_expiry: Option<Instant>) -> Window {
        Window { settings, next: start, lock_expiry, ..Window::default() }
    }

    /// Every message before this offset is finished.
    pub fn commit_offset(&self) -> u64 {
        self.entries.first_key_value().map_or(self.next, |(&offset, _)| offset)
    }

    /// Where to pull, and how many messages at most, if there is room.
    pub fn room(&self) -> Option<(u64, usize)> {
        let messages = self.settings.messages_max.saturating_sub(self.entries.len());
        (messages > 0 && self.bytes < self.settings.bytes_max).then_some((self.next, messages))
    }

    /// Takes a pull's wanted messages. Any other offset before `next` counts as finished.
    pub fn extend(&mut self, records: Vec<(u64, Arc<[u8]>)>, next: u64) {
        for (offset, record) in records {
            if offset >= self.next {
                self.bytes += record.len();
                self.entries.insert(offset, Entry { record, retries: 0 });
                self.ready.insert(offset);
                self.next = offset.saturating_add(1);
            }
        }
        self.next = self.next.max(next);
    }

    /// Like [`Window::extend`], but goes back if the pull was served from an earlier offset than it asked for. Kerolox
    /// does that for a broadcast member that has lost its offsets or has missed a reset.
    pub fn rewind_and_extend(&mut self, records: Vec<(u64, Arc<[u8]>)>, next: u64) {
        let served_from = records.first().map_or(next, |&(offset, _)| offset);
        if served_from < self.next {
            self.seek(served_from.min(self.commit_offset()));
            if self.next < served_from {
                // Unfinished messages lie before these, and must be pulled again first.
                return;
            }
        }
        self.extend(records, next);
    }

    /// Forgets all that it holds, and goes on from `offset`.
    pub fn seek(&mut self, offset: u64) {
        let Window { settings, in_flight, generation, lock_expiry, is_closed, .. } = *self;
        *self = Window {
            in_flight,
            generation: generation + 1,
            is_closed,
            ..Window::new(settings, offset, lock_expiry)
        };
    }

    pub fn can_deliver(&self, now: Instant) -> bool {
        let is_next = |offset| self.in_flight == 0 && offset == self.commit_offset();
        !self.is_closed
            && self.holds_lock(now)
            && self.ready.first().is_some_and(|&offset| !self.settings.is_orderly || is_next(offset))
    }

    pub fn deliver(&mut self, now: Instant) -> Option<(DeliveryTag, Entry)> {
        if !self.can_deliver(now) {
            return None;
        }
        let offset = self.ready.pop_first()?;
        self.in_flight += 1;
        debug_assert!(
            !self.settings.is_orderly || self.in_flight == 1,
            "an orderly queue delivers one at a time"
        );
        Some((DeliveryTag { generation: self.generation, offset }, self.entries[&offset].clone()))
    }

    /// Records the outcome of a delivery. It must be called once for each.
    pub fn settle(&mut self, tag: DeliveryTag, outcome: Outcome, now: Instant) {
        self.in_flight -= 1;
        if tag.generation != self.generation {
            return;
        }
        let offset = tag.offset;
        match outcome {
            Outcome::Ack => self.remove(offset),
            // A retry through the broker would break the order, or reach every member of a broadcast group.
            Outcome::Retry(pause) if self.settings.is_orderly || self.settings.is_broadcast => {
                let retries = self.entries[&offset].retries;
                if retries < self.settings.retries_max {
                    let usual =
                        if self.settings.is_orderly { ORDERLY_PAUSE } else { backoff::pause(retries) };
                    self.delay(offset, now + pause.unwrap_or(usual));
                } else {
                    self.to_send_back.push_back((offset, Outcome::DeadLetter));
                }
            }
            Outcome::Retry(_) | Outcome::DeadLetter => self.to_send_back.push_back((offset, outcome)),
        }
    }

    /// The next message to send back. It stays the next until [`Window::end_send_back`].
    pub fn next_send_back(&self) -> Option<(DeliveryTag, Entry, Outcome)> {
        let &(offset, outcome) = self.to_send_back.front()?;
        Some((DeliveryTag { generation: self.generation, offset }, self.entries[&offset].clone(), outcome))
    }

    pub fn end_send_back(&mut self, tag: DeliveryTag, is_taken: bool, now: Instant) {
        if tag.generation == self.generation {
            let offset = tag.offset;
            let front = self.to_send_back.pop_front();
            debug_assert_eq!(front.map(|(offset, _)| offset), Some(offset), "messages go back in order");
            if is_taken { self.remove(offset) } else { self.delay(offset, now + FALLBACK_PAUSE) }
        }
    }

    /// When the first delayed message is due.
    pub fn next_due(&self) -> Option<Instant> {
        self.delayed.first().map(|&(due, _)| due)
    }

    pub fn release_due(&mut self, now: Instant) {
        while let Some(&(_, offset)) = self.delayed.first().filter(|(due, _)| *due <= now) {
            self.delayed.pop_first();
            self.ready.insert(offset);
        }
    }

    pub fn set_lock_expiry(&mut self, until: Instant) {
        self.lock_expiry = Some(until);
    }

    /// Always true of a queue that needs no lock.
    pub fn holds_lock(&self, now: Instant) -> bool {
        self.lock_expiry.is_none_or(|until| now < until)
    }

    /// Stops new deliveries. Those in flight can still be settled.
    pub fn close(&mut self) {
        self.is_closed = true;
    }

    pub fn has_in_flight(&self) -> bool {
        self.in_flight > 0
    }

    pub fn is_idle(&self) -> bool {
        self.in_flight == 0 && self.to_send_back.is_empty()
    }

    fn delay(&mut self, offset: u64, until: Instant) {
        self.entries.entry(offset).and_modify(|entry| entry.retries = entry.retries.saturating_add(1));
        self.delayed.insert((until, offset));
    }

    fn remove(&mut self, offset: u64) {
        if let Some(entry) = self.entries.remove(&offset) {
            self.bytes -= entry.record.len();
        }
        debug_assert!(!self.ready.contains(&offset), "a finished message is not ready");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CONCURRENT: Settings =
        Settings { is_orderly: false, is_broadcast: false, retries_max: 1, messages_max: 4, bytes_max: 100 };
    const ORDERLY: Settings = Settings { is_orderly: true, ..CONCURRENT };

    fn records(offsets: &[u64], bytes: usize) -> Vec<(u64, Arc<[u8]>)> {
        offsets.iter().map(|&offset| (offset, vec![0; bytes].into())).collect()
    }

    #[test]
    fn the_offset_stops_at_the_first_message_that_is_not_done_with() {
        let (mut window, now) = (Window::new(CONCURRENT, 10, None), Instant::now());
        window.extend(records(&[11, 12, 15], 1), 20);
        let [first, second, third] = [(); 3].map(|()| window.deliver(now).unwrap().0);
        window.settle(third, Outcome::Ack, now);
        window.settle(second, Outcome::Retry(None), now);
        assert_eq!(window.commit_offset(), 11);
        window.settle(first, Outcome::Ack, now);
        assert_eq!(window.commit_offset(), 12);

        window.end_send_back(window.next_send_back().unwrap().0, false, now);
        assert!(window.deliver(now).is_none() && window.commit_offset() == 12);
        window.release_due(now + FALLBACK_PAUSE);
        let (again, entry) = window.deliver(now).unwrap();
        assert_eq!((again, entry.retries), (second, 1));
        window.settle(again, Outcome::Retry(None), now);
        window.end_send_back(again, true, now);
        assert!(window.is_idle() && window.commit_offset() == 20);
    }

    #[test]
    fn pulls_stop_at_either_limit() {
        let (mut window, now) = (Window::new(CONCURRENT, 0, None), Instant::now());
        window.extend(records(&[0], 100), 1);
        let (tag, _) = window.deliver(now).unwrap();
        assert_eq!(window.room(), None);
        window.settle(tag, Outcome::Ack, now);
        assert_eq!(window.room(), Some((1, 4)));
        window.extend(records(&[1, 2, 3, 4], 1), 5);
        assert_eq!(window.room(), None);
    }

    #[test]
    fn an_orderly_queue_waits_for_its_first_message_and_for_its_lock() {
        let now = Instant::now();
        let lapse = now + Duration::from_secs(30);
        let mut window = Window::new(ORDERLY, 0, Some(lapse));
        window.extend(records(&[0, 1], 1), 2);
        for _ in 0..2 {
            let (tag, _) = window.deliver(now).unwrap();
            assert!(tag.offset == 0 && !window.can_deliver(now));
            window.settle(tag, Outcome::Retry(None), now);
            assert!(!window.can_deliver(now));
            window.release_due(now + ORDERLY_PAUSE);
        }
        let (tag, _, outcome) = window.next_send_back().unwrap();
        assert_eq!(outcome, Outcome::DeadLetter);
        window.end_send_back(tag, true, now);
        assert!(window.can_deliver(now) && !window.can_deliver(lapse));
    }

    #[test]
    fn a_rewind_never_passes_an_unfinished_message() {
        let mut window = Window::new(Settings { is_broadcast: true, ..CONCURRENT }, 10, None);
        window.rewind_and_extend(records(&[5, 6, 7], 1), 8);
        assert_eq!((window.commit_offset(), window.room()), (5, Some((8, 1))));
        window.rewind_and_extend(records(&[7], 1), 8);
        assert_eq!((window.commit_offset(), window.room()), (5, Some((5, 4))));
    }

    #[test]
    fn an_acknowledgement_from_before_a_seek_settles_nothing() {
        let (mut window, now) = (Window::new(ORDERLY, 0, None), Instant::now());
        window.extend(records(&[0], 1), 1);
        let (old, _) = window.deliver(now).unwrap();
        window.seek(0);
        window.extend(records(&[0], 1), 1);
        assert!(!window.can_deliver(now));
        window.settle(old, Outcome::Ack, now);
        assert!(window.can_deliver(now) && window.commit_offset() == 0);
    }
}
