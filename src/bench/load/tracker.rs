//! Finds the messages of a run that were lost, duplicated or damaged.

use std::ops::Range;
use std::time::Duration;

use super::id::MessageId;
use crate::bench::Check;
use crate::bench::outcome::CheckResult;
use crate::message::properties;

/// How many messages are tracked one by one, at two bits each, which takes 256 MiB at most. Later messages are only
/// counted.
const TRACKED_MAX: usize = 1 << 30;
const ACKNOWLEDGED: u8 = 1;
const ARRIVED: u8 = 2;

/// Records which messages were acknowledged to the producer and which arrived at the consumer. Either can happen first.
/// One tracker serves all the steps of a run.
#[derive(Default)]
pub struct Tracker {
    /// A random number that sets the run's ids apart from others on the topic.
    pub run: u32,
    /// The body of every message.
    pub body: Vec<u8>,
    /// The flags of four messages in each byte. The kernel supplies its pages as they are touched.
    flags: Vec<u8>,
    pub acknowledged: u64,
    /// How many tracked messages are acknowledged and have not arrived.
    awaited: u64,
    /// Acknowledgements less arrivals, of the messages that are not tracked.
    untracked: i64,
    duplicates: u64,
    damaged: u64,
}

impl Tracker {
    pub fn new(body_bytes: usize, check: Check) -> Tracker {
        Tracker {
            run: fastrand::u32(..),
            body: std::iter::repeat_with(|| fastrand::alphanumeric() as u8).take(body_bytes).collect(),
            flags: vec![0; if check == Check::Ids { TRACKED_MAX / 4 } else { 0 }],
            ..Tracker::default()
        }
    }

    pub fn acknowledge(&mut self, numbers: Range<u64>) {
        for number in numbers {
            self.acknowledged += 1;
            match self.set_flag(number, ACKNOWLEDGED) {
                Some(before) => self.awaited += u64::from(before == 0),
                None => self.untracked += 1,
            }
        }
    }

    /// Records an arrival. Returns the message's planned time, if it is of this run and has not arrived before.
    pub fn arrive(&mut self, properties: &[u8], body: &[u8]) -> Option<Duration> {
        let (_, id) = properties::iter(properties).find(|(name, _)| *name == properties::UNIQUE_KEY)?;
        let id = MessageId::parse(id).filter(|id| id.run == self.run)?;
        self.damaged += u64::from(body != self.body);
        match self.set_flag(id.number, ARRIVED) {
            Some(0) => {}
            Some(ACKNOWLEDGED) => self.awaited -= 1,
            Some(_) => {
                self.duplicates += 1;
                return None;
            }
            None => self.untracked -= 1,
        }
        Some(id.planned)
    }

    pub fn result(&self) -> CheckResult {
        CheckResult {
            method: if self.flags.is_empty() { Check::Offsets } else { Check::Ids },
            expected: self.acknowledged,
            missing: self.awaited + self.untracked.max(0) as u64,
            duplicates: self.duplicates,
            damaged: self.damaged,
        }
    }

    /// Returns the flags that the message had before, or `None` if it is not tracked.
    fn set_flag(&mut self, number: u64, flag: u8) -> Option<u8> {
        let (byte, shift) = (self.flags.get_mut((number / 4) as usize)?, number % 4 * 2);
        let before = *byte >> shift & (ACKNOWLEDGED | ARRIVED);
        *byte |= flag << shift;
        Some(before)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn deliver(tracker: &mut Tracker, run: u32, number: u64, body: &[u8]) -> bool {
        let mut properties = *b"UNIQ_KEY\x01................................";
        MessageId { run, planned: Duration::ZERO, number }.write(&mut properties[9..]);
        tracker.arrive(&properties, body).is_some()
    }

    #[test]
    fn no_other_message_makes_up_for_a_lost_one() {
        let mut tracker = Tracker::new(8, Check::Ids);
        let (run, body) = (tracker.run, tracker.body.clone());
        assert!(deliver(&mut tracker, run, 0, &body), "before its acknowledgement");
        tracker.acknowledge(0..3);
        assert!(deliver(&mut tracker, run, 1, b"other"));
        assert!(!deliver(&mut tracker, run, 0, &body), "a duplicate");
        assert!(!deliver(&mut tracker, !run, 2, &body), "of another run");
        assert!(deliver(&mut tracker, run, 3, &body), "stored, though never acknowledged");
        let CheckResult { expected, missing, duplicates, damaged, .. } = tracker.result();
        assert_eq!([expected, missing, duplicates, damaged], [3, 1, 1, 1]);
    }

    #[test]
    fn messages_past_the_bound_are_counted() {
        let (mut tracker, last) = (Tracker::new(0, Check::Ids), TRACKED_MAX as u64 - 1);
        tracker.acknowledge(last..last + 3);
        let run = tracker.run;
        assert!(deliver(&mut tracker, run, last, b"") && deliver(&mut tracker, run, last + 2, b""));
        assert_eq!(tracker.result().missing, 1);
    }
}
