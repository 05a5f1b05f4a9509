//! Sends, on the connection's shard: checks them, encodes their records and gathers them for each owner.

use std::ops::Range;
use std::time::Instant;

use super::connections::Blocked;
use super::intake::{Declined, Incoming};
use super::peer::{Permit, Pool};
use super::post::{Hop, Post};
use super::registrar::Request;
use super::settings::DISK_DEADLINE;
use crate::log::record::{self, ENVELOPE_BYTES, KIND_MESSAGE};
use crate::log::{QueueKey, TopicId, frame, random_id};
use crate::wire::command::Command;
use crate::wire::message::{Draft, push_hex};
use crate::wire::send::{self, SendRequest};
use crate::wire::{Refusal, names, properties};

/// A batch is closed at this size, so that frames can be filled evenly.
const BATCH_BYTES: usize = 128 << 10;
/// A send's bookkeeping and its answer.
const SEND_BYTES: usize = 384;

/// Sends from one connection to the queues of one shard, in the order sent. They go into one frame.
pub struct SendBatch {
    pub permit: Permit,
    pub deadline: Instant,
    /// Unsealed records whose place is blank.
    pub records: Vec<u8>,
    pub sends: Vec<Send>,
}

/// One request: a message, or a client's batch of them.
pub struct Send {
    pub opaque: Option<i32>,
    /// The id that the sender named, and the queue that it is mapped to so far.
    pub asked_queue: u32,
    pub key: QueueKey,
    /// These two point into the batch's `records`.
    pub records: Range<usize>,
    pub unique_key: Option<Range<usize>>,
}

impl SendBatch {
    pub fn record_bytes(&self) -> usize {
        self.sends.iter().map(|send| send.records.len()).sum()
    }
}

/// Answers every one of `opaques` with the same error.
pub fn refuse_all(permit: Permit, opaques: impl Iterator<Item = i32>, refusal: &Refusal, post: &mut Post) {
    let mut answers = Vec::new();
    opaques.for_each(|opaque| Command::refusal(&mut answers, refusal, opaque));
    post.output(&permit.peer().clone(), answers, Some(permit));
}

/// The batches that the connection being read has open, by owner.
pub struct Gather {
    batches: Vec<Option<SendBatch>>,
    /// Those of the message in hand.
    properties: Vec<u8>,
    /// The last unique key that we made up: a random half and a counter.
    unique_key: u128,
    /// Spreads the sends that leave the queue to us.
    rotation: u32,
}

impl Gather {
    pub fn new(shards: usize) -> Gather {
        let batches = std::iter::repeat_with(|| None).take(shards).collect();
        Gather { batches, properties: Vec::new(), unique_key: u128::from(random_id()) << 64, rotation: 0 }
    }

    pub fn accept(&mut self, incoming: &mut Incoming<'_>) -> Result<(), Declined> {
        incoming.check_room(Pool::Sends, incoming.body.len())?;
        let request = SendRequest::decode(incoming.header, incoming.body)?;
        let bytes_max = self.measure(&request, incoming)?;
        let Some((topic, settings)) = incoming.catalog.topic(request.topic) else {
            return Err(create_topic(&request, incoming));
        };
        self.rotation = self.rotation.wrapping_add(1);
        let asked_queue = request.queue_id.unwrap_or(self.rotation);
        let key =
            QueueKey { topic, queue: settings.queue_for(asked_queue, incoming.shared.settings.omitted_rule) };

        let owner = incoming.post.owner(key);
        let batch_bytes = BATCH_BYTES.min(incoming.shared.record_bytes_max());
        if let Some(full) = self.batches[owner].take_if(|batch| batch.records.len() + bytes_max > batch_bytes)
        {
            incoming.post.send(owner, Hop::Sends(full));
        }
        let mut batch = self.batches[owner].take().unwrap_or_else(|| SendBatch {
            permit: incoming.connection.peer.permit(Pool::Sends, 0),
            deadline: incoming.now.instant + DISK_DEADLINE,
            records: Vec::new(),
            sends: Vec::new(),
        });
        let (start, capacity) = (batch.records.len(), batch.records.capacity());
        if start + bytes_max > capacity {
            batch.records.reserve_exact(bytes_max.max((4 * start).min(batch_bytes - start)));
        }
        let outcome = self.encode(&request, topic, incoming, &mut batch.records);
        match &outcome {
            Ok(unique_key) => batch.sends.push(Send {
                opaque: incoming.header.answer_to(),
                asked_queue,
                key,
                records: start..batch.records.len(),
                unique_key: unique_key.clone(),
            }),
            Err(_) => batch.records.truncate(start),
        }
        batch.permit.grow(batch.records.capacity() - capacity + SEND_BYTES);
        self.batches[owner] = Some(batch).filter(|batch| !batch.sends.is_empty());
        outcome.map(drop).map_err(Declined::Refused)
    }

    pub fn flush(&mut self, post: &mut Post) {
        for (owner, batch) in self.batches.iter_mut().enumerate() {
            batch.take().into_iter().for_each(|batch| post.send(owner, Hop::Sends(batch)));
        }
    }

    /// The most that the request's records can take, which must fit in one frame.
    fn measure(&self, request: &SendRequest<'_>, incoming: &Incoming<'_>) -> Result<usize, Refusal> {
        let added = if request.is_batch { 0 } else { 64 + incoming.shared.routes.local().cluster.len() };
        let blank = draft(request, incoming).encoded_bytes() + ENVELOPE_BYTES + added;
        let mut bytes = 0;
        for item in request.items() {
            let item = item?;
            bytes += blank + item.body.len() + item.properties.len();
        }
        if bytes > incoming.shared.record_bytes_max() {
            let max = frame::span_for(incoming.shared.record_bytes_max());
            return Err(Refusal::illegal_message(format!(
                "stored, this would take {bytes} bytes; the limit is {max}"
            )));
        }
        Ok(bytes)
    }

    /// Appends the request's records, and returns where a single message's unique key lies among them.
    fn encode(
        &mut self,
        request: &SendRequest<'_>,
        topic: TopicId,
        incoming: &Incoming<'_>,
        out: &mut Vec<u8>,
    ) -> Result<Option<Range<usize>>, Refusal> {
        let mut unique_key = None;
        for item in request.items() {
            let item = item?;
            let found = send::inspect(item.properties)?;
            self.properties.clear();
            self.properties.extend_from_slice(item.properties);
            // Where the key ends within the properties, and its length.
            let mut key = found
                .unique_key
                .map(|key| (key.as_ptr_range().end.addr() - item.properties.as_ptr().addr(), key.len()));
            if !request.is_batch {
                if key.is_none() {
                    self.unique_key += 1;
                    let mut text = Vec::new();
                    push_hex(&mut text, &self.unique_key.to_be_bytes());
                    properties::push(&mut self.properties, properties::UNIQUE_KEY, &text);
                    key = Some((self.properties.len() - 1, text.len()));
                }
                let cluster = incoming.shared.routes.local().cluster.as_bytes();
                if found.cluster != Some(cluster) {
                    properties::push(&mut self.properties, properties::CLUSTER, cluster);
                }
            }
            if self.properties.len() > properties::BYTES_MAX {
                let (bytes, max) = (self.properties.len(), properties::BYTES_MAX);
                return Err(Refusal::illegal_message(format!(
                    "properties of {bytes} bytes are over the limit of {max}"
                )));
            }
            let message = Draft {
                user_flag: item.user_flag,
                body: item.body,
                properties: &self.properties,
                ..draft(request, incoming)
            };
            record::build(out, KIND_MESSAGE, topic, |out| message.encode(out));
            let properties_at = out.len() - self.properties.len();
            unique_key = key.map(|(end, len)| properties_at + end - len..properties_at + end);
        }
        Ok(unique_key.filter(|_| !request.is_batch))
    }
}

/// What all the messages of a request share.
fn draft<'a>(request: &SendRequest<'a>, incoming: &Incoming<'_>) -> Draft<'a> {
    Draft {
        topic: request.topic,
        user_flag: 0,
        system_flag: request.system_flag,
        born_ms: request.born_ms,
        born_host: incoming.connection.peer.address,
        reconsume_times: request.reconsume_times,
        body: &[],
        properties: &[],
    }
}

/// Holds the connection while the registrar creates the topic, so that no later send overtakes this one.
fn create_topic(request: &SendRequest<'_>, incoming: &mut Incoming<'_>) -> Declined {
    let refusal = names::check_topic(request.topic).err().or(incoming.connection.topic_refusal.take());
    let refusal = refusal
        .or_else(|| request.items().find_map(|item| item.and_then(|i| send::inspect(i.properties)).err()));
    match refusal {
        Some(refusal) => refusal.into(),
        None if !incoming.shared.settings.auto_create_topics => Refusal::no_topic(request.topic).into(),
        None => {
            let permit = incoming.connection.peer.permit(Pool::Control, SEND_BYTES);
            let (name, queues) = (request.topic.into(), request.queues_if_new);
            incoming.post.tell_registrar(Request::EnsureTopic { permit, name, queues });
            Declined::Blocked(Blocked::Topic)
        }
    }
}
