//! Reads one message by its position: for a tool, or for a consumer that a tool wants to try on it.

use std::sync::Arc;

use super::context::{Attempt, Done, ReadContext, Unready};
use crate::engine::api::{Call, Response};
use crate::engine::mailbox::{Callee, CoordinatorMessage, Fetch, OnAnswer};
use crate::engine::session::{Pool, Session};
use crate::log::{Position, QueueKey};
use crate::message::{Layout, Message, Served};
use crate::model::{ErrorKind, RequestError, Result};
use crate::security::{Direction, Right};
use crate::state::Effort;

impl Fetch {
    pub fn attempt(&mut self, session: &Arc<Session>, cx: &mut ReadContext) -> Attempt<Done> {
        if !session.has_room(Pool::Output, false) {
            return Err(Unready::no_room(session, Pool::Output));
        }
        cx.await_quota(&mut self.caller, Direction::Out, session)?;
        let position = self.position;
        let record = cx.reader.record(position)?.filter(|it| cx.catalog.topic_by_id(it.topic).is_some());
        let (record, message) = record
            .and_then(|record| Some((record, record.message()?)))
            .ok_or_else(|| no_message(position))?;
        if record.is_queued() {
            // A segment can outlast some of its messages, and only the queue's owner knows which.
            let key = QueueKey { topic: record.topic, queue: message.place().queue_id };
            if cx.mailbox.owner(key) != cx.mailbox.shard {
                return Err(Unready::Elsewhere(cx.mailbox.owner(key)));
            } else if message.place().queue_offset < cx.queues.get(key).min_offset() {
                return Err(no_message(position).into());
            }
        }
        self.caller.check_message(Right::Consume, message.topic)?;
        let served = adapt(self.layout, message, &mut cx.effort)?;
        cx.effort.add(served.bytes_max());
        let mut bytes = Vec::new();
        served.write(session.store_host, &mut bytes);
        self.caller.charge_output(bytes.len(), 1, cx.now.instant);
        let Some(member) = self.consumer.take() else {
            self.layout.check_topic(message.draft().topic)?;
            return Ok(Done::Respond(Response::Message(bytes)));
        };
        let (callee, unsent) =
            (Callee::Member(member.clone()), session.permit(Pool::Output, bytes.capacity()));
        let call = Call::Consume { member, unsent, position, message: bytes };
        Ok(Done::ToCoordinator(Box::new(|tool| {
            CoordinatorMessage::Call(callee, call, OnAnswer::Relay(tool))
        })))
    }
}

/// Makes a stored message fit for a client, and counts the effort of that.
pub fn adapt<'a>(layout: Layout, message: Message<'a>, effort: &mut Effort) -> Result<Served<'a>> {
    let served = layout.adapt(message);
    // It may have inflated megabytes before it failed.
    effort.add(served.as_ref().map_or(Effort::SLICE_STEPS, Served::effort));
    served
}

pub fn no_message(position: Position) -> RequestError {
    ErrorKind::Failed.because(format!("no message is stored at physical offset {position}"))
}
