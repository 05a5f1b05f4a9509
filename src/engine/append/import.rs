//! Takes copies of RocketMQ's messages, while `kerolox migrate` moves a broker here.
//!
//! The copier keeps no state. Each import ends in a record that says how far its source has been copied, and the queue's
//! owner takes only an import that begins there. So the copier can be killed, repeat itself or run twice.

use std::time::Instant;

use super::appender::{AfterCommit, Appender};
use super::encoder::encode;
use crate::engine::api::{Declined, ImportRequest, Response};
use crate::engine::mailbox::{Append, AppendBatch, Delivery, Import, Mailbox, ShardMessage};
use crate::engine::session::Pool;
use crate::engine::shared::{Shared, live_topic};
use crate::engine::submission::Submission;
use crate::log::record::ENVELOPE_BYTES;
use crate::message::{self, Draft, Message, properties};
use crate::model::broker::MigrationPhase;
use crate::model::{ErrorKind, Name, QueueOffset, Result, names};
use crate::state::change::{Imported, QueueChange};
use crate::state::{Catalog, Queues};

const SOURCE_BYTES_MAX: usize = 300;

/// Encodes an import's records on its session's shard, and sends them to the queue's owner.
pub fn submit(request: ImportRequest, cx: &mut Submission) -> Result<(), Declined> {
    let ImportRequest { queue, source, from, mut messages, keeps_places } = request;
    let source = Name::from(names::check_length("a source's name", source, SOURCE_BYTES_MAX)?);
    let key = cx.find_queue(queue)?;
    if key.topic.is_ordered() {
        return Err(ErrorKind::Invalid
            .because(format!("topic {} is ordered, so it takes no imports", queue.topic))
            .into());
    }
    let mut reply_to = cx.from.admit(Pool::Sends, messages.len())?;
    let (mut records, mut offsets) = (Vec::new(), from.map(|from| from..from));
    while let Some(offsets) = offsets.as_mut().filter(|_| !messages.is_empty()) {
        let illegal =
            |what| ErrorKind::IllegalMessage.because(format!("the message at offset {} {what}", offsets.end));
        let message = Message::decode(&mut messages).ok_or_else(|| illegal("is malformed"))?;
        if message.place().queue_offset != offsets.end || offsets.end == QueueOffset::MAX {
            return Err(illegal("is missing, so the queue cannot be copied").into());
        }
        properties::check_length(message.properties, properties::BYTES_MAX)?;
        let start = records.len();
        encode(&Draft { topic: queue.topic, ..message.draft() }, (key.topic, Delivery::Now), &mut records);
        // The store time waits here for the seal.
        message::place(&mut records[start + ENVELOPE_BYTES..], message.place());
        offsets.end += 1;
    }
    if let Some(offsets) = &offsets {
        let imported = Imported {
            queue: key.queue,
            source: source.clone(),
            next: offsets.end,
            copied_ms: cx.from.now.wall_ms,
        };
        QueueChange::Imported(imported).encode(key.topic, &mut records);
    }
    cx.shared.check_fits_frame(records.len())?;
    reply_to.permit.resize(records.capacity() + size_of::<Import>());
    let import = Import { reply_to, key, source, offsets, keeps_places, records };
    cx.mailbox.send(cx.mailbox.owner(key), ShardMessage::Import(Box::new(import)));
    Ok(())
}

/// What an import borrows from the shard that owns its queue.
pub struct ImportContext<'a> {
    pub shared: &'a Shared,
    pub catalog: &'a Catalog,
    pub queues: &'a mut Queues,
    pub appender: &'a mut Appender,
}

impl ImportContext<'_> {
    /// The response says how far the source has been copied, by committed records alone.
    pub fn handle(&mut self, import: Import, mailbox: &mut Mailbox, now: Instant) {
        let next = match self.admit(&import) {
            Ok(Some(next)) => next,
            Ok(None) => {
                return match self.queues.imported(import.key, &import.source) {
                    Some(copied) => mailbox.respond(import.reply_to, Response::Offset(copied)),
                    None => mailbox.fail(
                        import.reply_to,
                        ErrorKind::NotFound.because("nothing has been imported from that source"),
                    ),
                };
            }
            Err(error) => return mailbox.fail(import.reply_to, error),
        };
        let Import { reply_to, key, offsets, keeps_places, records, .. } = import;
        if offsets.is_some_and(|offsets| offsets.is_empty()) {
            self.appender.staged().extend(records);
            return self.appender.after_commit(AfterCommit::Respond(reply_to, Response::Offset(next)), now);
        }
        let append = Append {
            request: reply_to.request,
            delivery: Delivery::Import { keeps_places },
            asked_queue: key.queue,
            key,
            records: 0..0,
            unique_key: None,
            response: Some(Box::new(Response::Offset(next))),
        };
        self.appender.push(AppendBatch::alone(append, records, reply_to.session(), now), now);
    }

    /// If the import is to be stored, returns how far its source will then have been copied.
    fn admit(&mut self, import: &Import) -> Result<Option<QueueOffset>> {
        let (key, topic) = (import.key, &live_topic(self.catalog, import.key)?.name);
        if self.appender.is_importing(key) {
            return Err(ErrorKind::NotStored.because("an earlier import into this queue is still under way"));
        }
        let copied = self.queues.imported(key, &import.source);
        let is_new = |from: QueueOffset| copied.is_none_or(|copied| from >= copied);
        let Some(offsets) = import.offsets.as_ref().filter(|offsets| is_new(offsets.start)) else {
            return Ok(None);
        };
        let fault = match self.catalog.migration_phase() {
            None => Some("no migration has begun on this broker"),
            Some(MigrationPhase::Serving) => import.keeps_places.then_some("the cut-over has been made"),
            Some(_) => (!import.keeps_places).then_some("the cut-over has not been made"),
        };
        if let Some(fault) = fault {
            return Err(ErrorKind::Invalid.because(format!("the import does not fit: {fault}")));
        }
        self.appender.check_open()?;
        self.shared.check_offset_room(self.queues, usize::from(copied.is_none()))?;
        let end = self.queues.get(key).next_offset();
        let is_misplaced = import.keeps_places && offsets.start != end;
        // Then a repair has moved the queue's end, or has left only a part of an import.
        let is_damaged = is_misplaced && copied == Some(offsets.start);
        if is_misplaced && !is_damaged && !offsets.is_empty() {
            // Only an empty import can pass over offsets. This one is from a copier that has missed the topic's deletion.
            return Ok(None);
        }
        if is_damaged || (is_misplaced && !self.queues.log_begin(key, offsets.start, self.appender.staged()))
        {
            return Err(ErrorKind::Invalid.because(format!(
                "queue {} of topic {topic} ends at offset {end} here, so it cannot go on at {}: delete the topic here, and copy it again",
                key.queue, offsets.start
            )));
        }
        Ok(Some(offsets.end))
    }
}
