//! The owner's last look at sends before they get a place, since the topic may have changed after they left their
//! connection. From the moment that an owner knows of a lower active count or of a deletion, it obeys it.

use super::batch::{Append, AppendBatch, Delivery, refuse_unplaced};
use super::mailbox::{Mailbox, ShardMessage};
use super::session::Pool;
use crate::log::{QueueKey, TopicId};
use crate::model::ErrorKind;
use crate::state::{Catalog, Queues};

/// No more sends are added to a frame beyond this size.
const FRAME_BYTES_FULL: usize = 1 << 20;

/// Keeps sends out of frames from when an ordered topic's switch is staged until it is committed. Otherwise a torn write
/// could lose the switch and keep the messages after it, which orderly groups would then read too early.
///
/// It closes by lowering a limit that each frame checks anyway, so it costs nothing while it is open.
pub struct SendGate {
    frame_bytes_full: usize,
    /// The appender's mark that opens it again, once the appender has told it.
    awaited_mark: Option<u64>,
}

impl SendGate {
    pub const OPEN: SendGate = SendGate { frame_bytes_full: FRAME_BYTES_FULL, awaited_mark: None };
    const CLOSED: SendGate = SendGate { frame_bytes_full: 0, awaited_mark: None };

    /// Whether a frame that has `frame_bytes` so far may take more sends.
    pub fn admits(&self, frame_bytes: usize) -> bool {
        frame_bytes < self.frame_bytes_full
    }

    /// Opens a closed gate if what was staged at the first such call has been applied, and tells whether it did.
    pub fn reopen(&mut self, staged_mark: u64, applied_mark: u64) -> bool {
        let is_due = !self.admits(0) && applied_mark >= *self.awaited_mark.get_or_insert(staged_mark);
        if is_due {
            *self = SendGate::OPEN;
        }
        is_due
    }
}

pub struct Router<'a> {
    pub catalog: &'a Catalog,
    pub queues: &'a mut Queues,
    /// Records that go into the log before these sends.
    pub bookkeeping: &'a mut Vec<u8>,
    pub gate: &'a mut SendGate,
    pub mailbox: &'a mut Mailbox,
}

impl Router<'_> {
    /// Takes out the sends that this shard cannot place, and refuses or forwards them.
    pub fn route(&mut self, batch: &mut AppendBatch) {
        let Router { catalog, queues, bookkeeping, gate, mailbox } = self;
        let mut last = (TopicId::NONE, None);
        let is_elsewhere = |send: &mut Append| {
            let id = send.key.topic;
            if let Delivery::Wait(_) = send.delivery {
                return catalog.topic_by_id(id).is_none();
            } else if last.0 != id {
                last = (id, catalog.topic_by_id(id));
                if let Some(topic) = last.1.filter(|_| id.is_ordered())
                    && queues.log_cut(id, topic, bookkeeping)
                {
                    **gate = SendGate::CLOSED;
                }
            }
            let Some(topic) = last.1 else { return true };
            if !id.is_ordered() && send.key.queue < topic.active_queues {
                return false;
            }
            send.key = QueueKey { topic: id, queue: topic.queue_for(send.asked_queue) };
            mailbox.owner(send.key) != mailbox.shard
        };
        let elsewhere: Vec<_> = batch.sends.extract_if(.., is_elsewhere).collect();
        for send in elsewhere {
            let permit = batch.permit.session().permit(Pool::Sends, send.records.len());
            if catalog.topic_by_id(send.key.topic).is_none() {
                let error = ErrorKind::NoSuchTopic.because("the topic was deleted");
                refuse_unplaced(permit, &[send], &error, mailbox);
                continue;
            }
            let (start, records) = (send.records.start, batch.records[send.records].to_vec());
            let unique_key = send.unique_key.map(|key| key.start - start..key.end - start);
            let sends = vec![Append { records: 0..records.len(), unique_key, ..send }];
            mailbox.send(
                mailbox.owner(send.key),
                ShardMessage::Sends(AppendBatch {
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
