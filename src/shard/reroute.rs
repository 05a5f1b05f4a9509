//! The owner's last look at sends before they get a place, since the topic may have changed after they left their
//! connection. From the moment that an owner knows of a lower active count or of a deletion, it obeys it.

use super::batch::{Errand, Send, SendBatch, refuse_unplaced};
use super::peer::Pool;
use super::post::{Hop, Post};
use crate::log::{QueueKey, TopicId};
use crate::state::resize::Rule;
use crate::state::{Catalog, Queues};
use crate::wire::Refusal;
use crate::wire::code::response;

pub struct Router<'a> {
    pub catalog: &'a Catalog,
    pub queues: &'a mut Queues,
    /// Records that go into the log before these sends.
    pub bookkeeping: &'a mut Vec<u8>,
    pub post: &'a mut Post,
    pub omitted: Option<Rule>,
}

impl Router<'_> {
    /// Takes out the sends that this shard cannot place, and refuses or forwards them.
    pub fn route(&mut self, batch: &mut SendBatch) {
        let Router { catalog, queues, bookkeeping, post, omitted } = self;
        let mut last = (TopicId::NONE, None);
        let is_elsewhere = |send: &mut Send| {
            let id = send.key.topic;
            if let Errand::Wait(_) = send.errand {
                return catalog.topic_by_id(id).is_none();
            } else if last.0 != id {
                last = (id, catalog.topic_by_id(id));
                if let Some(topic) = last.1.filter(|_| id.is_ordered()) {
                    queues.log_switch(id, topic, bookkeeping);
                }
            }
            let Some(topic) = last.1 else { return true };
            if !id.is_ordered() && send.key.queue < topic.active_queues {
                return false;
            }
            send.key = QueueKey { topic: id, queue: topic.queue_for(send.asked_queue, *omitted) };
            post.owner(send.key) != post.shard
        };
        let elsewhere: Vec<_> = batch.sends.extract_if(.., is_elsewhere).collect();
        for send in elsewhere {
            let permit = batch.permit.peer().permit(Pool::Sends, send.records.len());
            if catalog.topic_by_id(send.key.topic).is_none() {
                let refusal = Refusal::new(response::TOPIC_NOT_EXIST, "the topic was deleted");
                refuse_unplaced(permit, &[send], &refusal, post);
                continue;
            }
            let (start, records) = (send.records.start, batch.records[send.records].to_vec());
            let unique_key = send.unique_key.map(|key| key.start - start..key.end - start);
            let sends = vec![Send { records: 0..records.len(), unique_key, ..send }];
            post.send(
                post.owner(send.key),
                Hop::Sends(SendBatch {
                    permit,
                    deadline: batch.deadline,
                    timing: batch.timing,
                    records,
                    sends,
                }),
            );
        }
    }
}
