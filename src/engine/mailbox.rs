//! The hop: what shards tell each other, in batches.
//!
//! An inbox is never full. A hop carries a permit, follows from one that did, or is one of the few that the coordinator
//! has under way.

use std::sync::Arc;
use std::time::Instant;

use crossbeam_queue::SegQueue;

use super::batch::AppendBatch;
use super::coordinator;
use super::offsets::{MemberOffsets, OffsetRequest};
use super::overview::MetricsScan;
use super::reads::{Read, ReadKind};
use super::scheduler::News;
use super::session::{Permit, Pool, ReplyTo, Session};
use super::survey::TopicScan;
use super::sweep::Fanout;
use crate::log::QueueKey;
use crate::metrics::latency::Trace;
use crate::model::RequestError;
use crate::runtime::doorbell::Doorbell;
use crate::state::owner;
use crate::wire::code::response;
use crate::wire::command::Command;

/// The shard that writes the catalog.
pub const COORDINATOR: usize = 0;
/// The shard that owns the pending messages.
pub const SCHEDULER: usize = COORDINATOR;

pub enum ShardMessage {
    // To the owner of a queue.
    Sends(AppendBatch),
    Read(Box<Read>),
    Offset(OffsetRequest),
    MemberOffsets(MemberOffsets),
    // To each shard.
    TopicScan(Box<TopicScan>),
    Fanout(u64, Fanout),
    MetricsScan(Box<MetricsScan>),
    // To the first shard.
    Coordinator(Box<coordinator::Request>),
    Scheduler(Box<News>),
    // To the shard of a connection. Dropping `request` there lets the connection go on.
    Output {
        bytes: Vec<u8>,
        unsent: Permit,
        request: Option<Permit>,
        trace: Option<Trace>,
    },
    /// The topic or the namespace that the connection's next request needs is there now, or has been refused.
    Resume(Permit, Option<RequestError>),
}

pub struct Inbox {
    batches: SegQueue<Vec<ShardMessage>>,
    pub bell: Arc<Doorbell>,
}

impl Inbox {
    pub fn new(bell: Arc<Doorbell>) -> Inbox {
        Inbox { batches: SegQueue::new(), bell }
    }

    pub fn push(&self, hops: Vec<ShardMessage>) {
        self.batches.push(hops);
        self.bell.ring();
    }
}

/// One shard's outboxes. Hops from one shard to another arrive in the order sent.
pub struct Mailbox {
    pub shard: usize,
    inboxes: Arc<[Inbox]>,
    outboxes: Vec<Vec<ShardMessage>>,
}

impl Mailbox {
    pub fn new(shard: usize, inboxes: Arc<[Inbox]>) -> Mailbox {
        Mailbox { shard, outboxes: inboxes.iter().map(|_| Vec::new()).collect(), inboxes }
    }

    pub fn shards(&self) -> usize {
        self.inboxes.len()
    }

    pub fn owner(&self, key: QueueKey) -> usize {
        owner(key, self.shards())
    }

    pub fn send(&mut self, shard: usize, hop: ShardMessage) {
        self.outboxes[shard].push(hop);
    }

    pub fn tell_coordinator(&mut self, request: coordinator::Request) {
        self.send(COORDINATOR, ShardMessage::Coordinator(Box::new(request)));
    }

    pub fn tell_scheduler(&mut self, news: News) {
        self.send(SCHEDULER, ShardMessage::Scheduler(Box::new(news)));
    }

    pub fn read_on(&mut self, shard: usize, reply_to: ReplyTo, kind: ReadKind) {
        self.send(shard, ShardMessage::Read(Box::new(Read { reply_to, kind })));
    }

    /// Sends encoded frames to a client, and with them the permit of the request that they answer.
    pub fn output(&mut self, session: &Arc<Session>, bytes: Vec<u8>, request: Option<Permit>) {
        self.output_traced(session, bytes, request, None);
    }

    pub fn output_traced(
        &mut self,
        session: &Arc<Session>,
        bytes: Vec<u8>,
        request: Option<Permit>,
        trace: Option<Trace>,
    ) {
        let unsent = session.permit(Pool::Output, bytes.capacity());
        self.send(session.shard, ShardMessage::Output { bytes, unsent, request, trace });
    }

    /// Ends the decoding of the sends that have been posted since the last call.
    pub fn stamp_decoded(&mut self, now: Instant) {
        for outbox in &mut self.outboxes {
            let timings = outbox.iter_mut().rev().filter_map(|hop| match hop {
                ShardMessage::Sends(batch) => batch.timing.as_mut(),
                _ => None,
            });
            timings
                .take_while(|timing| timing.decoded.is_none())
                .for_each(|timing| timing.decoded = Some(now));
        }
    }

    /// `encode` gets a buffer and the request's number, unless the request was oneway.
    pub fn answer_with(&mut self, reply_to: ReplyTo, encode: impl FnOnce(&mut Vec<u8>, i32)) {
        let mut bytes = Vec::new();
        if let Some(opaque) = reply_to.opaque {
            encode(&mut bytes, opaque);
            Command::refuse_if_too_long(&mut bytes, 0, opaque);
        }
        self.output(&reply_to.session().clone(), bytes, Some(reply_to.permit));
    }

    pub fn succeed(&mut self, reply_to: ReplyTo, finish: impl FnOnce(Command<'_>)) {
        self.answer_with(reply_to, |out, opaque| finish(Command::answer(out, response::SUCCESS, opaque)));
    }

    pub fn refuse(&mut self, reply_to: ReplyTo, error: &RequestError) {
        self.answer_with(reply_to, |out, opaque| Command::refusal(out, error, opaque));
    }

    /// Takes all that has come for this shard, from itself or from others.
    pub fn receive(&mut self) -> Vec<ShardMessage> {
        let mut hops = std::mem::take(&mut self.outboxes[self.shard]);
        let inbox = &self.inboxes[self.shard].batches;
        hops.extend(std::iter::from_fn(|| inbox.pop()).take(inbox.len()).flatten());
        hops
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

    pub fn ring_all(&self) {
        self.inboxes.iter().for_each(|inbox| inbox.bell.ring());
    }
}
