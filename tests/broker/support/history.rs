//! Records what clients were told, and checks it against what the broker holds after a crash.

use std::collections::{BTreeMap, HashMap};

use kerolox::client::Answer;

use super::link::{messages, number};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Violation {
    LostWrite {
        id: u64,
    },
    /// A message that a consumer saw is gone.
    LostRead {
        queue: QueueName,
        offset: u64,
    },
    TwoValues {
        queue: QueueName,
        offset: u64,
    },
    /// A send that was refused as "not stored" is there.
    AbortedRead {
        id: u64,
    },
    Duplicate {
        id: u64,
    },
    /// Two sends from one connection to one queue changed places.
    Reordered {
        id: u64,
    },
    Garbled {
        queue: QueueName,
        offset: u64,
    },
    LostSetting(String),
}

pub type QueueName = (String, u32);

#[derive(Clone, Debug)]
struct Sent {
    connection: u64,
    outcome: Outcome,
    /// Where anyone has seen it.
    place: Option<(QueueName, u64)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Unknown,
    Stored,
    NotStored,
}

#[derive(Default)]
pub struct History {
    sends: Vec<Sent>,
    /// The message at every offset that anyone has been told of, and its position if a producer was.
    seen: BTreeMap<QueueName, BTreeMap<u64, (u64, u64)>>,
    pub acknowledged: u64,
    pub violations: Vec<Violation>,
}

/// A body that can be told from any other, and checked by itself.
pub fn body(id: u64, len: usize) -> Vec<u8> {
    id.to_be_bytes().into_iter().chain(std::iter::repeat(id as u8 | 1)).take(len.max(8)).collect()
}

impl History {
    /// Returns the new message's id.
    pub fn begin_send(&mut self, connection: u64) -> u64 {
        self.sends.push(Sent { connection, outcome: Outcome::Unknown, place: None });
        self.sends.len() as u64 - 1
    }

    pub fn conclude(&mut self, id: u64, outcome: Outcome) {
        self.sends[id as usize].outcome = outcome;
        self.acknowledged += u64::from(outcome == Outcome::Stored);
    }

    pub fn handle_send_answer(&mut self, topic: &str, ids: &[u64], answer: &Answer) {
        let outcome = match answer.header.code {
            0 => Outcome::Stored,
            1 => Outcome::Unknown,
            13 | 14 | 17 => Outcome::NotStored,
            code => panic!("a send got code {code}: {}", answer.header.remark),
        };
        ids.iter().for_each(|&id| self.conclude(id, outcome));
        if outcome == Outcome::Stored {
            let queue = (topic.to_owned(), number(answer, "queueId") as u32);
            let offset_ids = answer.header.fields.field("msgId").text().unwrap().split(',');
            for ((&id, offset), offset_id) in ids.iter().zip(number(answer, "queueOffset")..).zip(offset_ids)
            {
                self.see(&queue, offset, id, u64::from_str_radix(&offset_id[16..], 16).unwrap());
            }
        }
    }

    pub fn handle_pull_answer(&mut self, queue: &QueueName, answer: &Answer) {
        messages(answer).iter().for_each(|(offset, body)| _ = self.read(queue, *offset, body));
    }

    /// Compares the history from offset `from` on with `held`, which is all that the queue has from there.
    /// `may_expire` tells whether retention was entitled to the message at a position.
    pub fn check_queue(
        &mut self,
        queue: &QueueName,
        from: u64,
        held: &[(u64, Vec<u8>)],
        may_expire: impl Fn(u64) -> bool,
    ) {
        let mut last_of_connection = HashMap::new();
        for (offset, body) in held {
            let Some(id) = self.read(queue, *offset, body) else { continue };
            let sent = &self.sends[id as usize];
            if sent.outcome == Outcome::NotStored {
                self.violations.push(Violation::AbortedRead { id });
            }
            if last_of_connection.insert(sent.connection, id) > Some(id) {
                self.violations.push(Violation::Reordered { id });
            }
        }
        for (&offset, &(id, position)) in self.seen.entry(queue.clone()).or_default().range(from..) {
            if held.binary_search_by_key(&offset, |(offset, _)| *offset).is_err() && !may_expire(position) {
                self.violations.push(match self.sends[id as usize].outcome {
                    Outcome::Stored => Violation::LostWrite { id },
                    _ => Violation::LostRead { queue: queue.clone(), offset },
                });
            }
        }
    }

    pub fn read(&mut self, queue: &QueueName, offset: u64, found: &[u8]) -> Option<u64> {
        let id = found.first_chunk().map(|id| u64::from_be_bytes(*id));
        let id = id.filter(|&id| id < self.sends.len() as u64 && found == body(id, found.len()));
        match id {
            Some(id) => self.see(queue, offset, id, 0),
            None => self.violations.push(Violation::Garbled { queue: queue.clone(), offset }),
        }
        id
    }

    fn see(&mut self, queue: &QueueName, offset: u64, id: u64, position: u64) {
        let known = self.seen.entry(queue.clone()).or_default().entry(offset).or_insert((id, position));
        known.1 = known.1.max(position);
        if known.0 != id {
            self.violations.push(Violation::TwoValues { queue: queue.clone(), offset });
        }
        let place = self.sends[id as usize].place.get_or_insert_with(|| (queue.clone(), offset));
        if (&place.0, place.1) != (queue, offset) {
            self.violations.push(Violation::Duplicate { id });
        }
    }
}
