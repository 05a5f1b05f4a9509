//! Replays a history file, which the Java fixture `History` writes, into the checker.
//!
//! Each line is one event, and `#` begins a comment. A message's send comes before every other mention of it.
//! A PLACE is three words: `BROKER QUEUE OFFSET`.
//!
//! | Line | Meaning |
//! |---|---|
//! | `OK BODY PLACE` | A send was acknowledged. |
//! | `FAIL BODY` | A send was refused as "not stored". |
//! | `UNKNOWN BODY` | A send may or may not have been stored. |
//! | `READ BODY PLACE` | A consumer got the message. |
//! | `PULL PLACE NEXT OFFSET...` | A pull from PLACE found these offsets, and was told to go on at NEXT. |
//! | `HELD BODY PLACE` | The queue holds the message at the end of the test. |

use std::collections::{BTreeMap, HashMap};
use std::error::Error;

use crate::checker::{History, Outcome, QueueName, body};

/// The state of a replay between two lines.
#[derive(Default)]
struct Replay<'a> {
    history: History,
    /// The id of each body that was sent.
    ids: HashMap<&'a str, u64>,
    /// The final messages of every queue that the file has mentioned.
    held: BTreeMap<QueueName, Vec<(u64, Vec<u8>)>>,
}

/// Returns the checked history, in which the nth send of the file has the id n - 1.
pub fn check(text: &str) -> Result<History, String> {
    let mut replay = Replay::default();
    for line in text.lines() {
        let words: Vec<_> = line.split_whitespace().take_while(|word| !word.starts_with('#')).collect();
        replay.apply(&words).map_err(|error| format!("{error}: {line}"))?;
    }
    for (queue, mut messages) in replay.held {
        messages.sort();
        replay.history.check_queue(&queue, 0, &messages, |_| false);
    }
    Ok(replay.history)
}

impl<'a> Replay<'a> {
    fn apply(&mut self, words: &[&'a str]) -> Result<(), Box<dyn Error>> {
        match *words {
            [] => {}
            ["OK", text, broker, queue, offset] => {
                let id = self.send(text, Outcome::Stored);
                let queue = self.queue(broker, queue)?;
                self.history.observe(&queue, offset.parse()?, id, 0);
            }
            ["FAIL", text] => _ = self.send(text, Outcome::NotStored),
            ["UNKNOWN", text] => _ = self.send(text, Outcome::Unknown),
            ["READ", text, broker, queue, offset] => {
                let queue = self.queue(broker, queue)?;
                self.history.read(&queue, offset.parse()?, &self.body(text));
            }
            ["PULL", broker, queue, from, next, ref found @ ..] => {
                let queue = self.queue(broker, queue)?;
                let found = found.iter().map(|offset| offset.parse()).collect::<Result<Vec<_>, _>>()?;
                self.history.check_pull(&queue, from.parse()?, &found, next.parse()?);
            }
            ["HELD", text, broker, queue, offset] => {
                let queue = self.queue(broker, queue)?;
                let message = (offset.parse()?, self.body(text));
                self.held.entry(queue).or_default().push(message);
            }
            _ => return Err("not an event".into()),
        }
        Ok(())
    }

    fn send(&mut self, text: &'a str, outcome: Outcome) -> u64 {
        // A producer's threads race, so each send counts as a connection of its own, with no order to keep.
        let id = self.history.begin_send(self.ids.len() as u64);
        self.history.conclude(id, outcome);
        self.ids.insert(text, id);
        id
    }

    /// Also notes the queue, so that it is checked even if it holds nothing in the end.
    fn queue(&mut self, broker: &str, id: &str) -> Result<QueueName, Box<dyn Error>> {
        let queue = (broker.to_owned(), id.parse()?);
        self.held.entry(queue.clone()).or_default();
        Ok(queue)
    }

    /// The checker's form of a body. A body that nobody sent becomes an empty one, which it rejects.
    fn body(&self, text: &str) -> Vec<u8> {
        match self.ids.get(text) {
            Some(&id) => body(id, 0),
            None => Vec::new(),
        }
    }
}
