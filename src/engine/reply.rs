//! Replies (324, 325): each is pushed to the client that waits for it (326), and then stored like any send.

use super::coordinator::Request;
use super::coordinator::questions::{Addressee, Ask, Purpose};
use super::dispatcher::{Declined, Incoming};
use super::produce::Gather;
use crate::message::properties::{self, REPLY_PUSH_MS, REPLY_TO};
use crate::message::send::SendRequest;
use crate::model::{ErrorKind, names};
use crate::wire::code::request;
use crate::wire::command::Command;

pub fn accept(incoming: &mut Incoming<'_>, gather: &mut Gather) -> Result<(), Declined> {
    let header = incoming.header;
    let SendRequest { topic, queue_id, system_flag, born_ms, reconsume_times, is_batch, single, .. } =
        SendRequest::decode(header, incoming.body)?;
    let requester = properties::get(single.properties, REPLY_TO).filter(|_| !is_batch);
    let requester = requester.ok_or_else(|| {
        ErrorKind::IllegalMessage.because("a reply is one message with the property REPLY_TO_CLIENT")
    })?;
    let to = Addressee::Producer(names::check_client_id(&String::from_utf8_lossy(requester))?.into());

    gather.flush(incoming.mailbox);
    gather.accept(incoming)?;
    let (owner, mut batch) = gather.drain().next().expect("the send that was just accepted");
    batch.permit.grow(single.body.len() + single.properties.len());

    let (session, now_ms, user_flag) =
        (incoming.connection.session.clone(), incoming.now.wall_ms, single.user_flag);
    let group = header.fields.field("a").value.or(header.fields.field("producerGroup").value);
    let (group, topic, body) = (group.unwrap_or_default().to_owned(), topic.to_owned(), single.body.to_vec());
    let mut properties = single.properties.to_vec();
    properties::push_number(&mut properties, REPLY_PUSH_MS, now_ms);
    let write = Box::new(move |command: Command<'_>| {
        command
            .text("producerGroup", names::check_producer_group(&group).unwrap_or_default())
            .text("topic", &topic)
            .text("defaultTopic", names::AUTO_CREATE_TOPIC)
            .number("defaultTopicQueueNums", 1)
            .number("queueId", queue_id.unwrap_or(0))
            .number("sysFlag", system_flag)
            .number("bornTimestamp", born_ms)
            .number("flag", user_flag)
            .text("properties", &String::from_utf8_lossy(&properties))
            .number("reconsumeTimes", reconsume_times)
            .text("unitMode", "false")
            .text("bornHost", &format!("{}:{}", session.address.ip(), session.address.port()))
            .text("storeHost", &format!("{}:{}", session.store_host.ip(), session.store_host.port()))
            .number("storeTimestamp", now_ms)
            .body(&body);
    });
    let ask = Ask { to, code: request::PUSH_REPLY, write, purpose: Purpose::Store(owner, batch) };
    incoming.mailbox.tell_coordinator(Request::Ask(ask));
    Ok(())
}
