//! Sends, on the connection's shard: checks them, encodes their records and gathers them for each owner.

use std::ops::Range;
use std::sync::Arc;

use super::batch::{Append, AppendBatch, Delivery, SEND_BYTES, Timing};
use super::connections::Blocked;
use super::coordinator::Request;
use super::dispatcher::{Declined, Incoming};
use super::fit::{Fitted, fit};
use super::mailbox::{Mailbox, ShardMessage};
use super::retry;
use super::scheduler::RELEASE_GROWTH_BYTES;
use super::session::Pool;
use super::settings::DISK_DEADLINE;
use crate::log::record::{self, ENVELOPE_BYTES};
use crate::log::{QueueKey, TopicId, random_id};
use crate::message::schedule::{self, Context, Kind, Schedule};
use crate::message::send::{Inspection, Item, SendRequest, inspect};
use crate::message::{Draft, properties, push_hex};
use crate::model::queue::PERM_WRITE;
use crate::model::{ErrorKind, RequestError, names};
use crate::state::topic::Topic;

/// A batch is closed at this size, so that frames can be filled evenly.
const BATCH_BYTES: usize = 128 << 10;

/// The batches that the connection being read has open, by owner.
pub struct Gather {
    batches: Vec<Option<AppendBatch>>,
    /// The topic of the last send, as the current catalog has it.
    topic: Option<(TopicId, Arc<Topic>)>,
    encoder: Encoder,
    /// Spreads the sends that leave the queue to us.
    rotation: u16,
}

struct Encoder {
    /// Those of the message in hand.
    properties: Vec<u8>,
    /// The last unique key that we made up: a random half and a counter.
    unique_key: u128,
}

impl Gather {
    pub fn new(shards: usize) -> Gather {
        let batches = std::iter::repeat_with(|| None).take(shards).collect();
        let encoder = Encoder { properties: Vec::new(), unique_key: u128::from(random_id()) << 64 };
        Gather { batches, topic: None, encoder, rotation: 0 }
    }

    pub fn accept(&mut self, incoming: &mut Incoming<'_>) -> Result<(), Declined> {
        incoming.check_room(Pool::Sends, incoming.body.len())?;
        let mut request = SendRequest::decode(incoming.header, incoming.body)?;
        if incoming.body.len() > incoming.shared.settings.message_bytes_max {
            check_large_body(&request, incoming)?;
        }
        let dead_letter_topic = retry::divert(&request, incoming.catalog);
        request.topic = dead_letter_topic.as_deref().unwrap_or(request.topic);
        let mut found = inspect(if request.is_batch { &[] } else { request.single.properties });
        let schedule = schedule(&request, found, incoming)?;
        self.rotation = self.rotation.wrapping_add(1);
        let asked_queue = request.queue_id.unwrap_or(self.rotation.into());
        let stamped = schedule.map(|it| it.stamp(request.single.properties, request.topic, asked_queue));
        if let Some(stamped) = &stamped {
            (request.single.properties, found) = (stamped, inspect(stamped));
        }
        let bytes_max = measure(&request, schedule.is_some(), incoming)?;
        if self.topic.as_ref().is_none_or(|(_, last)| *last.name != *request.topic) {
            self.topic = incoming.catalog.topic(request.topic).map(|(id, settings)| (id, settings.clone()));
        }
        let Some((topic, ref settings)) = self.topic else {
            return Err(create_topic(&request, incoming));
        };
        if settings.perm & PERM_WRITE == 0 {
            // The bit only keeps producers away, as in RocketMQ, except from the broker's own topics.
            names::check_topic(request.topic)?;
        }
        let key = QueueKey { topic, queue: settings.queue_for(asked_queue) };

        let delivery = Delivery::of(schedule);
        let owner = delivery.owner(key, incoming.mailbox);
        let batch_bytes = BATCH_BYTES.min(incoming.shared.record_bytes_max());
        if let Some(full) = self.batches[owner].take_if(|batch| batch.records.len() + bytes_max > batch_bytes)
        {
            incoming.mailbox.send(owner, ShardMessage::Sends(full));
        }
        let batch = self.batches[owner].get_or_insert_with(|| AppendBatch {
            permit: incoming.connection.session.permit(Pool::Sends, 0),
            deadline: incoming.now.instant + DISK_DEADLINE,
            timing: Some(Timing { read: incoming.now.instant, decoded: None, arrived: None }),
            records: Vec::new(),
            sends: Vec::new(),
        });
        let (start, capacity) = (batch.records.len(), batch.records.capacity());
        if start + bytes_max > capacity {
            // A record is about as long as its request, so this is mostly all that the batch will need.
            let expected = (4 * start).max(bytes_max + incoming.bytes_behind / incoming.mailbox.shards());
            batch.records.reserve_exact(bytes_max.max(expected.min(batch_bytes - start)));
        }
        let outcome = if request.is_batch {
            encode_batch(&request, topic, incoming, &mut batch.records).map(|()| None)
        } else {
            self.encoder.encode_single(&request, found, (topic, delivery), incoming, &mut batch.records)
        };
        match &outcome {
            Ok(unique_key) => batch.sends.push(Append {
                opaque: incoming.header.answer_to(),
                hides_failure: false,
                delivery,
                asked_queue,
                key,
                records: start..batch.records.len(),
                unique_key: unique_key.clone(),
                answer: None,
            }),
            Err(_) => batch.records.truncate(start),
        }
        batch.permit.grow(batch.records.capacity() - capacity + SEND_BYTES);
        self.batches[owner].take_if(|batch| batch.sends.is_empty());
        outcome.map(drop).map_err(Declined::Refused)
    }

    /// Takes the open batches, each with its owner.
    pub fn drain(&mut self) -> impl Iterator<Item = (usize, AppendBatch)> {
        self.batches.iter_mut().enumerate().filter_map(|(owner, batch)| Some((owner, batch.take()?)))
    }

    pub fn handle_new_catalog(&mut self) {
        self.topic = None;
    }

    pub fn flush(&mut self, mailbox: &mut Mailbox) {
        self.drain().for_each(|(owner, batch)| mailbox.send(owner, ShardMessage::Sends(batch)));
    }
}

impl Encoder {
    /// Appends the message's record, and returns where its unique key lies in `out`, if it has one.
    fn encode_single(
        &mut self,
        request: &SendRequest<'_>,
        found: Inspection<'_>,
        (topic, delivery): (TopicId, Delivery),
        incoming: &Incoming<'_>,
        out: &mut Vec<u8>,
    ) -> Result<Option<Range<usize>>, RequestError> {
        let item = request.single;
        self.properties.clear();
        self.properties.extend_from_slice(item.properties);
        // Where the key ends within the properties, and its length.
        let (key_end, key_bytes) = match found.unique_key {
            Some(key) => (key.as_ptr_range().end.addr() - item.properties.as_ptr().addr(), key.len()),
            None => {
                self.unique_key += 1;
                let mut text = Vec::new();
                push_hex(&mut text, self.unique_key);
                properties::push(&mut self.properties, properties::UNIQUE_KEY, &text);
                (self.properties.len() - 1, text.len())
            }
        };
        let cluster = incoming.shared.routes.local().cluster.as_bytes();
        if found.cluster != Some(cluster) {
            properties::push(&mut self.properties, properties::CLUSTER, cluster);
        }
        let message = Draft {
            user_flag: item.user_flag,
            body: item.body,
            properties: &self.properties,
            ..draft(request, incoming)
        };
        if self.properties.len() > properties::BYTES_MAX - RELEASE_GROWTH_BYTES {
            return encode_near_limit(&message, (topic, delivery), out);
        }
        let (kind, trailer) = delivery.kind_and_trailer();
        record::build_message(out, kind, topic, &message, trailer);
        let key_end = out.len() - trailer.map_or(0, |_| size_of::<u64>()) - self.properties.len() + key_end;
        Ok(Some(key_end - key_bytes..key_end))
    }
}

/// Like [`Encoder::encode_single`], for a message whose properties are close to their limit or over it.
#[cold]
fn encode_near_limit(
    message: &Draft<'_>,
    (topic, delivery): (TopicId, Delivery),
    out: &mut Vec<u8>,
) -> Result<Option<Range<usize>>, RequestError> {
    let is_retry = names::is_group_topic(message.topic);
    match delivery {
        Delivery::Wait(Schedule { kind: Kind::Half, .. }) => {
            properties::check_length(message.properties, properties::BYTES_MAX - RELEASE_GROWTH_BYTES)?
        }
        Delivery::Deliver if !is_retry => {
            properties::check_length(message.properties, properties::BYTES_MAX)?
        }
        _ => {}
    }
    // The record's size was checked when the request was measured.
    let Fitted { topic: name, mut properties } = fit(message, usize::MAX);
    if is_retry && properties.len() > properties::BYTES_MAX {
        // A message that came in a batch may have had no unique key, and no room for one.
        properties = properties::without(&properties, &[properties::UNIQUE_KEY]);
        properties.pop();
    }
    properties::check_length(&properties, properties::BYTES_MAX)?;
    let (kind, trailer) = delivery.kind_and_trailer();
    record::build_message(
        out,
        kind,
        topic,
        &Draft { topic: name, properties: &properties, ..*message },
        trailer,
    );
    let properties_at = out.len() - trailer.map_or(0, |_| size_of::<u64>()) - properties.len();
    Ok(properties::get(&properties, properties::UNIQUE_KEY).map(|key| {
        let start = properties_at + (key.as_ptr().addr() - properties.as_ptr().addr());
        start..start + key.len()
    }))
}

/// Refuses a body over `--max-message-size`. A retry passes, since its message may be older than the setting.
#[cold]
fn check_large_body(request: &SendRequest<'_>, incoming: &Incoming<'_>) -> Result<(), RequestError> {
    if names::is_group_topic(request.topic) {
        return Ok(());
    }
    Err(incoming.shared.settings.refuse_body(incoming.body.len()))
}

/// How a single message waits, if it does and there is room for it.
fn schedule(
    request: &SendRequest<'_>,
    found: Inspection<'_>,
    incoming: &Incoming<'_>,
) -> Result<Option<Schedule>, RequestError> {
    let properties = request.single.properties;
    let schedule = if found.may_wait {
        Schedule::of(request.topic, properties, context(request, incoming))?
    } else {
        None
    };
    if request.is_prepared && !schedule::is_transactional(properties) && !names::is_group_topic(request.topic)
    {
        return Err(ErrorKind::IllegalMessage
            .because("sysFlag says half message, but the property TRAN_MSG does not"));
    }
    if let Some(schedule) = schedule {
        incoming.shared.check_pending_room(schedule, request.topic)?;
    }
    Ok(schedule)
}

fn context<'a>(request: &SendRequest<'_>, incoming: &Incoming<'a>) -> Context<'a> {
    let fields = &incoming.header.fields;
    let group = || fields.field("a").value.or(fields.field("producerGroup").value);
    Context {
        now_ms: incoming.now.wall_ms,
        levels: &incoming.shared.settings.delay_levels,
        prepared_by: if request.is_prepared { group() } else { None },
    }
}

/// The most that the request's records can take, which must fit in one frame.
fn measure(request: &SendRequest<'_>, waits: bool, incoming: &Incoming<'_>) -> Result<usize, RequestError> {
    // Either way there is room for the due time that follows a retry of the message.
    let added =
        if request.is_batch { size_of::<u64>() } else { 64 + incoming.shared.routes.local().cluster.len() };
    let blank = draft(request, incoming).encoded_bytes() + ENVELOPE_BYTES + added;
    let mut bytes = if waits { RELEASE_GROWTH_BYTES } else { 0 };
    for item in request.items() {
        let item = item?;
        bytes += blank + item.body.len() + item.properties.len();
    }
    incoming.shared.check_fits_frame(bytes).map(|()| bytes)
}

fn encode_batch(
    request: &SendRequest<'_>,
    topic: TopicId,
    incoming: &Incoming<'_>,
    out: &mut Vec<u8>,
) -> Result<(), RequestError> {
    request.items().try_for_each(|item| {
        let Item { user_flag, body, properties } = check_batch_item(request, item?, incoming)?;
        let message = Draft { user_flag, body, properties, ..draft(request, incoming) };
        record::build_message(out, record::KIND_MESSAGE, topic, &message, None);
        Ok(())
    })
}

/// Delivering such a message at once would be too soon.
fn check_batch_item<'a>(
    request: &SendRequest<'_>,
    item: Item<'a>,
    incoming: &Incoming<'_>,
) -> Result<Item<'a>, RequestError> {
    if inspect(item.properties).may_wait
        && Schedule::of(request.topic, item.properties, context(request, incoming))?.is_some()
    {
        return Err(
            ErrorKind::IllegalMessage.because("a message in a batch cannot be delayed or transactional")
        );
    }
    properties::check_length(item.properties, properties::BYTES_MAX).map(|()| item)
}

/// What all the messages of a request share.
fn draft<'a>(request: &SendRequest<'a>, incoming: &Incoming<'_>) -> Draft<'a> {
    Draft {
        topic: request.topic,
        user_flag: 0,
        system_flag: request.system_flag,
        born_ms: request.born_ms,
        born_host: incoming.connection.session.address,
        reconsume_times: request.reconsume_times,
        prepared_offset: 0,
        body: &[],
        properties: &[],
    }
}

/// Holds the connection while the coordinator creates the topic, so that no later send overtakes this one.
fn create_topic(request: &SendRequest<'_>, incoming: &mut Incoming<'_>) -> Declined {
    let error = names::check_topic(request.topic).err().or(incoming.connection.topic_refusal.take());
    let mut items = request.items().filter(|_| request.is_batch);
    match error
        .or_else(|| items.find_map(|item| item.and_then(|it| check_batch_item(request, it, incoming)).err()))
    {
        Some(error) => error.into(),
        None if !incoming.shared.settings.auto_create_topics && !names::is_group_topic(request.topic) => {
            RequestError::no_topic(request.topic).into()
        }
        None => {
            let permit = incoming.connection.session.permit(Pool::Control, SEND_BYTES);
            let (name, queues) = (request.topic.into(), request.queues_if_new);
            incoming.mailbox.tell_coordinator(Request::EnsureTopic { permit, name, queues });
            Declined::Blocked(Blocked::Topic)
        }
    }
}
