//! Feeds the broker's answers to the history checker, which is in `tests/history`.

#[path = "../../history/checker.rs"]
#[expect(dead_code, reason = "retention lets the pulls here skip offsets, so they are not checked for gaps")]
mod checker;

use kerolox::internals::client::Response;

use self::checker::Outcome;
pub use self::checker::{History, QueueName, Violation, body};
use super::link::{messages, number};

impl History {
    pub fn handle_send_answer(&mut self, topic: &str, ids: &[u64], answer: &Response) {
        let outcome = match answer.header.code {
            0 => Outcome::Stored,
            1 => Outcome::Unknown,
            13 | 14 | 17 => Outcome::NotStored,
            code => panic!("a send got code {code}: {}", answer.header.remark),
        };
        for &id in ids {
            self.conclude(id, outcome);
        }
        if outcome == Outcome::Stored {
            let queue = (topic.to_owned(), number(answer, "queueId") as u32);
            let offset_ids = answer.header.fields.field("msgId").text().unwrap().split(',');
            for ((&id, offset), offset_id) in ids.iter().zip(number(answer, "queueOffset")..).zip(offset_ids)
            {
                self.observe(&queue, offset, id, u64::from_str_radix(&offset_id[16..], 16).unwrap());
            }
        }
    }

    pub fn handle_pull_answer(&mut self, queue: &QueueName, answer: &Response) {
        for (offset, body) in messages(answer) {
            self.read(queue, offset, &body);
        }
    }
}
