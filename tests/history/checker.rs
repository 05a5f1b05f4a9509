//! The history checker. The simulation, the tests of the binary and the Java cluster tests all use it.

use std::collections::{BTreeMap, HashMap, HashSet};

/// Everything that clients were told about their messages, and the promises that this shows to be broken.
///
/// A test reports each send, acknowledgement and read as it happens, and calls [`History::check_queue`] with
/// what the broker holds afterwards. The history is sound if `violations` is then empty.
#[derive(Default)]
pub struct History {
    /// A message's id is its index here.
    sends: Vec<Sent>,
    /// Every (offset, id) that a client was told of, with its log position if a producer was told, or else 0.
    observed: BTreeMap<QueueName, BTreeMap<(u64, u64), u64>>,
    pub acknowledged: u64,
    pub violations: Vec<Violation>,
}

/// A promise that the broker has broken.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Violation {
    /// An acknowledged message is no longer at its offset.
    LostWrite { id: u64 },
    /// A message that was read, but never acknowledged, is no longer at its offset.
    LostRead { queue: QueueName, offset: u64 },
    /// One offset named two messages.
    TwoValues { queue: QueueName, offset: u64 },
    /// A message was read although its send was refused as "not stored".
    AbortedRead { id: u64 },
    /// A message that was sent once had two offsets.
    Duplicate { id: u64 },
    /// Two sends from one connection to one queue changed places.
    Reordered { id: u64 },
    /// A body was read that nobody sent.
    Garbled { queue: QueueName, offset: u64 },
    /// A pull passed over this offset.
    SkippedPull { queue: QueueName, offset: u64 },
    /// A pull went back to this offset.
    BackwardPull { queue: QueueName, offset: u64 },
    /// An acknowledged change to a topic or a committed offset is gone. The test itself reports this one.
    LostSetting(String),
}

/// A topic, or anything else that tells sets of queues apart, and a queue id.
pub type QueueName = (String, u32);

/// What a producer may conclude from the answer to a send.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Unknown,
    Stored,
    NotStored,
}

/// One attempt to send one message.
struct Sent {
    connection: u64,
    outcome: Outcome,
    /// Whether a client has been told an offset of the message.
    has_offset: bool,
}

/// The body of message `id`. The checker recovers the id from it, and notices any changed byte.
pub fn body(id: u64, len: usize) -> Vec<u8> {
    id.to_be_bytes().into_iter().chain(std::iter::repeat(id as u8 | 1)).take(len.max(8)).collect()
}

impl History {
    /// Returns the new message's id.
    pub fn begin_send(&mut self, connection: u64) -> u64 {
        self.sends.push(Sent { connection, outcome: Outcome::Unknown, has_offset: false });
        self.sends.len() as u64 - 1
    }

    pub fn conclude(&mut self, id: u64, outcome: Outcome) {
        self.sends[id as usize].outcome = outcome;
        self.acknowledged += u64::from(outcome == Outcome::Stored);
    }

    /// Records that a client was told where message `id` is. `position` is 0 if it was told no log position.
    pub fn observe(&mut self, queue: &QueueName, offset: u64, id: u64, position: u64) {
        let observed = self.observed.entry(queue.clone()).or_default();
        if let Some(known) = observed.get_mut(&(offset, id)) {
            *known = position.max(*known);
            return;
        }
        if observed.range((offset, 0)..=(offset, u64::MAX)).next().is_some() {
            self.violations.push(Violation::TwoValues { queue: queue.clone(), offset });
        }
        observed.insert((offset, id), position);
        if std::mem::replace(&mut self.sends[id as usize].has_offset, true) {
            self.violations.push(Violation::Duplicate { id });
        }
    }

    /// Records that a consumer found a body. Returns the message's id, unless nobody sent that body.
    pub fn read(&mut self, queue: &QueueName, offset: u64, found: &[u8]) -> Option<u64> {
        let id = found.first_chunk().map(|id| u64::from_be_bytes(*id));
        let id = id.filter(|&id| id < self.sends.len() as u64 && found == body(id, found.len()));
        match id {
            Some(id) => self.observe(queue, offset, id, 0),
            None => self.violations.push(Violation::Garbled { queue: queue.clone(), offset }),
        }
        id
    }

    /// Checks that a pull from offset `from` found consecutive offsets, and that `next` follows them.
    /// This holds only for a pull with no filter, on a queue from which nothing has expired.
    pub fn check_pull(&mut self, queue: &QueueName, from: u64, found: &[u64], next: u64) {
        let mut expected = from;
        for &offset in found.iter().chain([&next]) {
            if offset > expected {
                self.violations.push(Violation::SkippedPull { queue: queue.clone(), offset: expected });
            } else if offset < expected {
                self.violations.push(Violation::BackwardPull { queue: queue.clone(), offset });
            }
            expected = offset + 1;
        }
    }

    /// Compares the history from offset `from` on with `held`, which is all that the queue has from there.
    /// `may_expire` tells whether retention was allowed to delete the message at a log position.
    pub fn check_queue(
        &mut self,
        queue: &QueueName,
        from: u64,
        held: &[(u64, Vec<u8>)],
        may_expire: impl Fn(u64) -> bool,
    ) {
        let mut remaining = HashSet::new();
        let mut last_of_connection = HashMap::new();
        for (offset, body) in held {
            let Some(id) = self.read(queue, *offset, body) else { continue };
            remaining.insert((*offset, id));
            let sent = &self.sends[id as usize];
            if sent.outcome == Outcome::NotStored {
                self.violations.push(Violation::AbortedRead { id });
            }
            if last_of_connection.insert(sent.connection, id) > Some(id) {
                self.violations.push(Violation::Reordered { id });
            }
        }
        for (&(offset, id), &position) in self.observed.entry(queue.clone()).or_default().range((from, 0)..) {
            if !remaining.contains(&(offset, id)) && !may_expire(position) {
                self.violations.push(match self.sends[id as usize].outcome {
                    Outcome::Stored => Violation::LostWrite { id },
                    Outcome::Unknown => Violation::LostRead { queue: queue.clone(), offset },
                    Outcome::NotStored => Violation::AbortedRead { id },
                });
            }
        }
    }
}
