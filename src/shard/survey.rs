//! A topic's offsets over all its queues (202). The request visits each shard in turn, and the last one answers.

use super::intake::{Declined, Incoming};
use super::peer::{Pool, Ticket};
use super::post::{Hop, Post};
use crate::log::{QueueKey, TopicId};
use crate::state::{Name, Queues};
use crate::wire::Refusal;
use crate::wire::admin::{QueueStats, encode_offset_table};
use crate::wire::heartbeat::MessageQueue;

/// A queue's row in the answer, without the names in it.
const ROW_BYTES: usize = 160;

pub struct Survey {
    ticket: Ticket,
    topic: (TopicId, Name),
    rows: Vec<QueueStats>,
}

pub fn accept(incoming: &mut Incoming<'_>) -> Result<(), Declined> {
    let name = incoming.header.fields.field("topic").text()?;
    let (id, topic) = incoming.catalog.topic(name).ok_or_else(|| Refusal::no_topic(name))?;
    let queues = topic.read_queues as usize;
    let ticket = incoming.ticket(Pool::Reads, queues * (ROW_BYTES + name.len()))?;
    let survey =
        Survey { ticket, topic: (id, topic.name.clone()), rows: vec![QueueStats::default(); queues] };
    incoming.post.send(0, Hop::Survey(Box::new(survey)));
    Ok(())
}

impl Survey {
    pub fn visit(mut self: Box<Self>, queues: &Queues, broker_name: &str, post: &mut Post) {
        for (queue, row) in (0..).zip(&mut self.rows) {
            let key = QueueKey { topic: self.topic.0, queue };
            if post.owner(key) == post.shard {
                let queue = queues.get(key);
                let last_update_timestamp = queue.last_store_ms();
                *row =
                    QueueStats { last_update_timestamp, max_offset: queue.end(), min_offset: queue.floor() };
            }
        }
        if post.shard + 1 < post.shards() {
            return post.send(post.shard + 1, Hop::Survey(self));
        }
        let Survey { ticket, topic: (_, topic), rows } = *self;
        let name =
            |queue_id| MessageQueue { broker_name: broker_name.into(), queue_id, topic: topic.to_string() };
        post.succeed(ticket, |answer| {
            answer.body_with(|out| encode_offset_table(out, (0..).map(name).zip(rows)))
        });
    }
}
