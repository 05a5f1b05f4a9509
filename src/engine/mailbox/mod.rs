//! How shards talk to each other: each has a [`Mailbox`], and they exchange [`ShardMessage`]s in batches.
//!
//! An inbox needs no limit. A message carries a permit, follows from one that did, or is one of the few that the
//! coordinator has under way. So no shard ever waits for another.
//!
//! The submodules hold the messages as plain data. The code that acts on them lies in the layers above.

mod batch;
mod message;
mod reads;
mod scans;
mod searches;

pub use batch::{APPEND_BYTES, Append, AppendBatch, Delivery, Timing};
pub use message::*;
pub use reads::*;
pub use scans::{GroupProgressScan, MetricsScan, ProgressRow, TopicScan, TopicScanGoal};
pub use searches::{OriginSearch, TimeSearch};

use std::sync::Arc;
use std::time::Instant;

use crossbeam_queue::SegQueue;

use super::api::{Notice, Outbound, Output, Response};
use super::session::{Permit, Pool, ReplyTo, Session};
use crate::log::QueueKey;
use crate::metrics::Trace;
use crate::model::{RequestError, Result};
use crate::runtime::Doorbell;
use crate::state::owner;

/// The shard that runs the coordinator and the scheduler.
pub const FIRST_SHARD: usize = 0;

/// One shard's end of the links between all shards. Messages from one shard to another arrive in the order sent.
///
/// What a shard sends stays in its outboxes until the end of the round, when the shard calls [`Mailbox::flush`].
pub struct Mailbox {
    pub shard: usize,
    inboxes: Arc<[Inbox]>,
    outboxes: Vec<Vec<ShardMessage>>,
}

/// The messages that wait for one shard. Any thread may add to them.
pub struct Inbox {
    batches: SegQueue<Vec<ShardMessage>>,
    bell: Arc<Doorbell>,
}

impl Inbox {
    pub fn new(bell: Arc<Doorbell>) -> Inbox {
        Inbox { batches: SegQueue::new(), bell }
    }

    pub fn push(&self, messages: Vec<ShardMessage>) {
        self.batches.push(messages);
        self.bell.ring();
    }
}

impl Mailbox {
    pub fn new(shard: usize, inboxes: Arc<[Inbox]>) -> Mailbox {
        Mailbox { shard, outboxes: inboxes.iter().map(|_| Vec::new()).collect(), inboxes }
    }

    pub fn shards(&self) -> usize {
        self.inboxes.len()
    }

    /// For what visits every shard in order. `None` on the last one.
    pub fn next_shard(&self) -> Option<usize> {
        Some(self.shard + 1).filter(|&next| next < self.shards())
    }

    /// The shard that owns a queue.
    pub fn owner(&self, key: QueueKey) -> usize {
        owner(key, self.shards())
    }

    /// The shard that writes an append. Pending messages belong to the scheduler, and not to a queue yet.
    pub fn writing_shard(&self, key: QueueKey, delivery: Delivery) -> usize {
        match delivery {
            Delivery::Later(_) => FIRST_SHARD,
            _ => self.owner(key),
        }
    }

    pub fn send(&mut self, shard: usize, message: ShardMessage) {
        self.outboxes[shard].push(message);
    }

    pub fn tell_coordinator(&mut self, message: CoordinatorMessage) {
        self.send(FIRST_SHARD, ShardMessage::Coordinator(Box::new(message)));
    }

    pub fn tell_scheduler(&mut self, message: SchedulerMessage) {
        self.send(FIRST_SHARD, ShardMessage::Scheduler(Box::new(message)));
    }

    pub fn start_read(&mut self, shard: usize, reply_to: ReplyTo, kind: ReadKind) {
        self.send(shard, ShardMessage::Read(Box::new(Read { reply_to, kind })));
    }

    /// Sends one append to its writer in a batch of its own, at the expense of `session`.
    pub fn append_alone(&mut self, append: Append, records: Vec<u8>, session: &Arc<Session>, now: Instant) {
        let writer = self.writing_shard(append.key, append.delivery);
        self.send(writer, ShardMessage::Append(AppendBatch::alone(append, records, session, now)));
    }

    pub fn respond(&mut self, reply_to: ReplyTo, response: Response) {
        self.finish(reply_to.permit, Output::response(reply_to.request, response), None);
    }

    pub fn fail(&mut self, reply_to: ReplyTo, error: RequestError) {
        self.finish(reply_to.permit, Output::Failures(reply_to.request.into_iter().collect(), error), None);
    }

    pub fn answer(&mut self, reply_to: ReplyTo, result: Result<Response>) {
        match result {
            Ok(response) => self.respond(reply_to, response),
            Err(error) => self.fail(reply_to, error),
        }
    }

    /// Fails appends that have no place in the log, and never will.
    pub fn fail_unplaced(&mut self, permit: Permit, appends: &[Append], error: &RequestError) {
        for append in appends {
            if let Delivery::Release(id) | Delivery::ReleaseExpiring(id) = append.delivery {
                self.tell_scheduler(SchedulerMessage::NotReleased(id, error.clone()));
            }
        }
        let requests = appends.iter().filter_map(|append| append.request).collect();
        self.finish(permit, Output::Failures(requests, error.clone()), None);
    }

    /// Ends a request, or a batch of them. Its permit goes back to its session's shard, which may be waiting for room.
    pub fn finish(&mut self, permit: Permit, output: Output, trace: Option<Trace>) {
        let session = permit.session();
        let (shard, unsent) = (session.shard, session.permit(Pool::Output, output.weight_bytes()));
        self.send(shard, ShardMessage::Outbound(Outbound { output, unsent, _request: Some(permit), trace }));
    }

    pub fn notify(&mut self, session: &Arc<Session>, notice: Notice) {
        let output = Output::Notice(Box::new(notice));
        let unsent = session.permit(Pool::Output, output.weight_bytes());
        self.send(
            session.shard,
            ShardMessage::Outbound(Outbound { output, unsent, _request: None, trace: None }),
        );
    }

    /// Lets a session go on that was blocked for the catalog.
    pub fn resume(&mut self, permit: Permit, error: Option<RequestError>) {
        self.send(permit.session().shard, ShardMessage::Resume(permit, error));
    }

    /// Notes that the sends which were posted since the last call have been decoded by now.
    pub fn stamp_decoded(&mut self, now: Instant) {
        for outbox in &mut self.outboxes {
            for message in outbox.iter_mut().rev() {
                let ShardMessage::Append(AppendBatch { timing: Some(timing), .. }) = message else {
                    continue;
                };
                if timing.decoded.is_some() {
                    break;
                }
                timing.decoded = Some(now);
            }
        }
    }

    /// Takes all that has come for this shard, from itself or from others.
    pub fn receive(&mut self) -> Vec<ShardMessage> {
        let mut messages = std::mem::take(&mut self.outboxes[self.shard]);
        let inbox = &self.inboxes[self.shard].batches;
        messages.extend(std::iter::from_fn(|| inbox.pop()).take(inbox.len()).flatten());
        messages
    }

    /// Hands the outboxes to the other shards, and tells whether this one has sent anything to itself.
    pub fn flush(&mut self) -> bool {
        for (shard, (outbox, inbox)) in self.outboxes.iter_mut().zip(&*self.inboxes).enumerate() {
            if shard != self.shard && !outbox.is_empty() {
                inbox.push(std::mem::take(outbox));
            }
        }
        !self.outboxes[self.shard].is_empty()
    }
}
