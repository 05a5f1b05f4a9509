//! One message by its physical offset: for a tool (33), or for a consumer that a tool wants to try on it (309).

use super::coordinator::Request;
use super::coordinator::questions::{Addressee, Ask, Purpose};
use super::dispatcher::{Declined, Incoming};
use super::reads::{Done, Read, ReadContext, ReadKind, Unready, Wait};
use super::session::{Pool, ReplyTo};
use crate::log::Position;
use crate::message::layout::Layout;
use crate::message::{decode_offset_id, push_offset_id};
use crate::model::{ErrorKind, RequestError};
use crate::security::{Caller, Right};
use crate::state::effort::Effort;
use crate::wire::code::{request, response};
use crate::wire::command::Command;

pub struct Fetch {
    position: Position,
    caller: Caller,
    layout: Layout,
    consumer: Option<Addressee>,
}

pub fn no_message(position: Position) -> RequestError {
    ErrorKind::Failed.because(format!("no message is stored at physical offset {position}"))
}

pub fn accept(incoming: &mut Incoming<'_>) -> Result<(), Declined> {
    let (fields, caller) = (&incoming.header.fields, incoming.caller());
    let fetch = if incoming.header.code == request::FIND_BY_POSITION {
        let layout = Layout::of(incoming.header);
        Fetch { position: Position(fields.field("offset").number()?), caller, layout, consumer: None }
    } else {
        let (_, offset) = decode_offset_id(fields.field("msgId").text()?)
            .ok_or_else(|| ErrorKind::Invalid.because("field msgId is not an offset message id"))?;
        // The consumer reads the message, and the tool's request does not say what the consumer can parse.
        let consumer = Some(Addressee::member(fields)?);
        Fetch { position: Position(offset), caller, layout: Layout::OLDEST, consumer }
    };
    let reply_to = incoming.reply_to(Pool::Reads, size_of::<Read>() + 1024)?;
    incoming.mailbox.read_on(incoming.mailbox.shard, reply_to, ReadKind::Fetch(fetch));
    Ok(())
}

impl Fetch {
    pub fn attempt(&mut self, reply_to: &ReplyTo, cx: &mut ReadContext<'_>) -> Result<Done, Unready> {
        let session = reply_to.session().clone();
        if !session.has_room(Pool::Output, false) {
            return Err(Unready::Stuck(Wait::Room(reply_to.session().id, Pool::Output)));
        }
        let record = cx.reader.record(self.position)?.filter(|it| cx.catalog.topic_by_id(it.topic).is_some());
        let message = record.and_then(|record| record.message()).ok_or_else(|| no_message(self.position))?;
        self.caller.check_message(Right::Consume, message.topic)?;
        let served = self.layout.adapt(message).inspect_err(|_| cx.effort.add(Effort::SLICE_STEPS))?;
        cx.effort.add(served.bytes_max() + served.effort());
        let (mut out, serve) = (Vec::new(), |out: &mut Vec<u8>| served.write(session.store_host, out));
        let Some(Addressee::Member(group, client)) = self.consumer.take() else {
            self.layout.check_topic(message.draft().topic)?;
            Command::answer(&mut out, response::SUCCESS, reply_to.opaque.unwrap_or(0)).body_with(serve);
            return Ok(Done::Answer(out));
        };
        serve(&mut out);
        // Until the coordinator has passed it on, the message counts as an unread answer of the tool.
        let unsent = session.permit(Pool::Output, out.capacity());
        let (to, position, broker) = (
            Addressee::Member(group.clone(), client.clone()),
            self.position,
            cx.shared.routes.local().name.clone(),
        );
        let write = Box::new(move |command: Command<'_>| {
            command
                .text("consumerGroup", &group)
                .text("clientId", &client)
                .text("brokerName", &broker)
                .plain("msgId", |id| push_offset_id(id, unsent.session().store_host, position.0))
                .body(&out);
        });
        Ok(Done::ToCoordinator(Box::new(|reply_to| {
            Request::Ask(Ask {
                to,
                code: request::CONSUME_DIRECTLY,
                write,
                purpose: Purpose::Relay(reply_to),
            })
        })))
    }
}
