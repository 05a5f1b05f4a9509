//! The messages of one queue that are pulled and not yet done with. It does no IO, and is told the time.
//!
//! ```text
//! pulled ─▶ ready ─▶ out ─▶ acknowledged: gone
//!             ▲       ├───▶ returning ─▶ the broker has a copy: gone
//!             │       ▼         │ it has not
//!             └─── resting ◀────┘
//! ```

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

/// An orderly retry's pause unless another is asked for, as in Java.
const ORDERLY_PAUSE: Duration = Duration::from_secs(1);
/// Before a message that no broker took back is delivered again from here.
const FALLBACK_PAUSE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug)]
pub struct Rules {
    pub is_orderly: bool,
    pub retries_max: u32,
    pub messages_max: usize,
    pub bytes_max: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Ack,
    Retry(Option<Duration>),
    DeadLetter,
}

#[derive(Clone, Debug)]
pub struct Entry {
    /// As it was pulled, so still compressed.
    pub record: Arc<[u8]>,
    /// Those made here, which the record does not count.
    pub retries: u32,
}

/// Names a message. A jump makes all earlier tickets void, since their offsets may come again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket {
    jumps: u64,
    offset: u64,
}

pub struct Window {
    rules: Rules,
    /// At most `messages_max`. The sets below hold offsets of these.
    entries: BTreeMap<u64, Entry>,
    ready: BTreeSet<u64>,
    resting: BTreeSet<(Instant, u64)>,
    returning: VecDeque<(u64, Outcome)>,
    /// Deliveries in the application's hands, void ones included.
    out: usize,
    bytes: usize,
    next: u64,
    jumps: u64,
    /// Until when an orderly queue's lock can be trusted.
    lease: Option<Instant>,
    is_closed: bool,
}

impl Window {
    pub fn new(rules: Rules, start: u64, lease: Option<Instant>) -> Window {
        Window {
            rules,
            entries: BTreeMap::new(),
            ready: BTreeSet::new(),
            resting: BTreeSet::new(),
            returning: VecDeque::new(),
            out: 0,
            bytes: 0,
            next: start,
            jumps: 0,
            lease,
            is_closed: false,
        }
    }

    /// The offset to commit: all before it is done with.
    pub fn done_until(&self) -> u64 {
        self.entries.first_key_value().map_or(self.next, |(&offset, _)| offset)
    }

    /// Where to pull, and how many messages at most, if there is room.
    pub fn room(&self) -> Option<(u64, usize)> {
        let messages = self.rules.messages_max.saturating_sub(self.entries.len());
        (messages > 0 && self.bytes < self.rules.bytes_max).then_some((self.next, messages))
    }

    /// Takes a pull's wanted messages. What else lies before `next` counts as done with.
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

    /// Forgets all that it holds, and goes on from `offset`.
    pub fn jump(&mut self, offset: u64) {
        let Window { rules, out, jumps, lease, is_closed, .. } = *self;
        *self = Window { out, jumps: jumps + 1, is_closed, ..Window::new(rules, offset, lease) };
    }

    pub fn can_deliver(&self, now: Instant) -> bool {
        let is_in_turn = |offset| self.out == 0 && offset == self.done_until();
        !self.is_closed
            && self.is_leased(now)
            && self.ready.first().is_some_and(|&offset| !self.rules.is_orderly || is_in_turn(offset))
    }

    pub fn deliver(&mut self, now: Instant) -> Option<(Ticket, Entry)> {
        let offset = self.can_deliver(now).then(|| self.ready.pop_first())??;
        self.out += 1;
        Some((Ticket { jumps: self.jumps, offset }, self.entries[&offset].clone()))
    }

    /// Once for each delivery.
    pub fn settle(&mut self, Ticket { jumps, offset }: Ticket, outcome: Outcome, now: Instant) {
        self.out -= 1;
        if jumps != self.jumps {
            return;
        }
        match outcome {
            Outcome::Ack => self.remove(offset),
            Outcome::Retry(pause) if self.rules.is_orderly => {
                if self.entries[&offset].retries < self.rules.retries_max {
                    self.rest(offset, now + pause.unwrap_or(ORDERLY_PAUSE));
                } else {
                    self.returning.push_back((offset, Outcome::DeadLetter));
                }
            }
            Outcome::Retry(_) | Outcome::DeadLetter => self.returning.push_back((offset, outcome)),
        }
    }

    /// The next message to send back. It stays the next until [`Window::end_return`].
    pub fn next_return(&self) -> Option<(Ticket, Entry, Outcome)> {
        let &(offset, outcome) = self.returning.front()?;
        Some((Ticket { jumps: self.jumps, offset }, self.entries[&offset].clone(), outcome))
    }

    pub fn end_return(&mut self, Ticket { jumps, offset }: Ticket, is_taken: bool, now: Instant) {
        if jumps == self.jumps {
            self.returning.pop_front();
            if is_taken { self.remove(offset) } else { self.rest(offset, now + FALLBACK_PAUSE) }
        }
    }

    /// When the first resting message is due.
    pub fn alarm(&self) -> Option<Instant> {
        self.resting.first().map(|&(due, _)| due)
    }

    pub fn handle_alarm(&mut self, now: Instant) {
        while let Some(&(_, offset)) = self.resting.first().filter(|(due, _)| *due <= now) {
            self.resting.pop_first();
            self.ready.insert(offset);
        }
    }

    pub fn set_lease(&mut self, until: Instant) {
        self.lease = Some(until);
    }

    /// Always true of a queue that needs no lock.
    pub fn is_leased(&self, now: Instant) -> bool {
        self.lease.is_none_or(|until| now < until)
    }

    /// Ends its deliveries. Those that are out can still be settled.
    pub fn close(&mut self) {
        self.is_closed = true;
    }

    pub fn has_deliveries_out(&self) -> bool {
        self.out > 0
    }

    pub fn is_quiet(&self) -> bool {
        self.out == 0 && self.returning.is_empty()
    }

    fn rest(&mut self, offset: u64, until: Instant) {
        self.entries.entry(offset).and_modify(|entry| entry.retries = entry.retries.saturating_add(1));
        self.resting.insert((until, offset));
    }

    fn remove(&mut self, offset: u64) {
        self.bytes -= self.entries.remove(&offset).map_or(0, |entry| entry.record.len());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CONCURRENT: Rules = Rules { is_orderly: false, retries_max: 1, messages_max: 4, bytes_max: 100 };
    const ORDERLY: Rules = Rules { is_orderly: true, ..CONCURRENT };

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
        assert_eq!(window.done_until(), 11);
        window.settle(first, Outcome::Ack, now);
        assert_eq!(window.done_until(), 12);

        window.end_return(window.next_return().unwrap().0, false, now);
        assert!(window.deliver(now).is_none() && window.done_until() == 12);
        window.handle_alarm(now + FALLBACK_PAUSE);
        let (again, entry) = window.deliver(now).unwrap();
        assert_eq!((again, entry.retries), (second, 1));
        window.settle(again, Outcome::Retry(None), now);
        window.end_return(again, true, now);
        assert!(window.is_quiet() && window.done_until() == 20);
    }

    #[test]
    fn pulls_stop_at_either_limit() {
        let (mut window, now) = (Window::new(CONCURRENT, 0, None), Instant::now());
        window.extend(records(&[0], 100), 1);
        let (ticket, _) = window.deliver(now).unwrap();
        assert_eq!(window.room(), None);
        window.settle(ticket, Outcome::Ack, now);
        assert_eq!(window.room(), Some((1, 4)));
        window.extend(records(&[1, 2, 3, 4], 1), 5);
        assert_eq!(window.room(), None);
    }

    #[test]
    fn an_orderly_queue_waits_for_its_first_message_and_for_its_lease() {
        let now = Instant::now();
        let lapse = now + Duration::from_secs(30);
        let mut window = Window::new(ORDERLY, 0, Some(lapse));
        window.extend(records(&[0, 1], 1), 2);
        for _ in 0..2 {
            let (ticket, _) = window.deliver(now).unwrap();
            assert!(ticket.offset == 0 && !window.can_deliver(now));
            window.settle(ticket, Outcome::Retry(None), now);
            assert!(!window.can_deliver(now));
            window.handle_alarm(now + ORDERLY_PAUSE);
        }
        let (ticket, _, outcome) = window.next_return().unwrap();
        assert_eq!(outcome, Outcome::DeadLetter);
        window.end_return(ticket, true, now);
        assert!(window.can_deliver(now) && !window.can_deliver(lapse));
    }

    #[test]
    fn an_acknowledgement_from_before_a_jump_settles_nothing() {
        let (mut window, now) = (Window::new(ORDERLY, 0, None), Instant::now());
        window.extend(records(&[0], 1), 1);
        let (old, _) = window.deliver(now).unwrap();
        window.jump(0);
        window.extend(records(&[0], 1), 1);
        assert!(!window.can_deliver(now));
        window.settle(old, Outcome::Ack, now);
        assert!(window.can_deliver(now) && window.done_until() == 0);
    }
}
