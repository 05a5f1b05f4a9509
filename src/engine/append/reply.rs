//! Replies in request-reply messaging. Each is pushed to the client that waits for it, and then stored like any send.

use super::batcher::Batcher;
use crate::engine::api::{Call, Declined, ReplyMessage};
use crate::engine::mailbox::{Callee, CoordinatorMessage, OnAnswer};
use crate::engine::submission::Submission;
use crate::message::SendRequest;
use crate::message::properties::{self, REPLY_PUSH_MS, REPLY_TO};
use crate::model::{ErrorKind, names};

/// Encodes the reply's record, and gives it to the coordinator, which lets it be stored once the requester has it.
pub fn submit(request: SendRequest, batcher: &mut Batcher, cx: &mut Submission) -> Result<(), Declined> {
    let message = request.single;
    let Some(requester) = properties::get(message.properties, REPLY_TO).filter(|_| !request.is_batch) else {
        let remark = "a reply is one message with the property REPLY_TO_CLIENT";
        return Err(ErrorKind::IllegalMessage.because(remark).into());
    };
    let callee = Callee::Producer(names::check_client_id(&String::from_utf8_lossy(requester))?.into());

    batcher.flush(cx.mailbox);
    batcher.add(request, cx)?;
    let (writer, mut batch) = batcher.drain().next().expect("the send that was just added");
    batch.permit.grow(message.body.len() + message.properties.len());

    let mut properties = message.properties.to_vec();
    properties::push_number(&mut properties, REPLY_PUSH_MS, cx.from.now.wall_ms);
    let group = names::check_producer_group(request.producer_group.unwrap_or_default());
    let reply = ReplyMessage {
        producer_group: group.unwrap_or_default().to_owned(),
        topic: request.topic.to_owned(),
        queue_id: request.queue_id.unwrap_or(0),
        system_flag: request.system_flag,
        user_flag: message.user_flag,
        reconsume_times: request.reconsume_times,
        born_ms: request.born_ms,
        born_host: cx.from.session.address,
        store_ms: cx.from.now.wall_ms,
        store_host: cx.from.session.store_host,
        properties,
        body: message.body.to_vec(),
    };
    cx.mailbox.tell_coordinator(CoordinatorMessage::Call(
        callee,
        Call::Reply(reply),
        OnAnswer::Store(writer, batch),
    ));
    Ok(())
}
