//! Decodes the requests of the broker's port into the engine's. Each family has a file, and [`handle`] lists them all.

mod accounts;
mod broker;
mod configs;
mod groups;
mod messages;
mod offsets;
mod pop;
mod topics;

pub use messages::decode_pull;

use std::time::Duration;

use super::dialect::Dialect;
use crate::engine::Dispatcher;
use crate::engine::api::{
    CallAnswer, CallId, CoordinatorRequest, Declined, GroupQuery, MemberId, NamespaceAccess, NamespaceUse,
    OffsetRequest, QueueName, Request, RequestContext, TopicQuery,
};
use crate::log::Position;
use crate::message::SendRequest;
use crate::metrics::latency::WINDOW_MAX;
use crate::model::{ErrorKind, Name, Result, excerpt, names};
use crate::wire::admin::decode_table;
use crate::wire::pull::FLAG_SUBSCRIPTION;
use crate::wire::unsupported::unsupported;
use crate::wire::{Command, Fields, Header, heartbeat, json_body, request, response, send};

/// The one list of the requests that a broker serves. Each also needs a rule in [`super::access`].
///
/// The few that only read settings or check a filter are answered at once, into `responses`.
#[inline(always)]
pub fn handle(
    header: &Header,
    body: &[u8],
    from: &RequestContext,
    dispatcher: &mut Dispatcher,
    responses: &mut Vec<u8>,
) -> Result<(), Declined> {
    let fields = &header.fields;
    if let Some(namespace) = fields.namespace() {
        dispatcher.check_namespace(namespace_use(namespace, header, body)?, from)?;
    }
    if send::is_send(header.code) {
        return dispatcher.submit(Request::Send(SendRequest::decode(header, body)?), from);
    }
    broker::check_phase(fields, dispatcher)?;
    let decoded = match header.code {
        request::REPLY | request::REPLY_SHORT => messages::reply(header, body)?,
        request::PULL | request::LITE_PULL => {
            Request::Pull(decode_pull(header, Dialect::of(header).client_key(from.session))?)
        }
        request::POP => pop::receive(header, from.now.wall_ms)?,
        request::ACKNOWLEDGE => pop::acknowledge(fields)?,
        request::ACKNOWLEDGE_BATCH => {
            return dispatcher.submit(pop::acknowledge_batch(&json_body("batch", body)?)?, from);
        }
        request::CHANGE_INVISIBLE_TIME => pop::change_invisible_time(fields)?,
        request::ASSIGNMENT => pop::assignment(body)?.into(),
        request::SET_CONSUME_MODE => pop::set_mode(body)?.into(),
        request::SEND_BACK => messages::send_back(fields, &dispatcher.shared.settings.delay_levels)?,
        request::END_TRANSACTION => messages::end_transaction(fields)?,
        request::RECALL => messages::recall(fields)?,
        request::FIND_BY_KEY => messages::lookup(header)?,
        request::FIND_BY_POSITION => {
            Request::Fetch(Position(fields.field("offset").number()?), Dialect::of(header).layout())
        }
        request::CONSUME_DIRECTLY => messages::consume_directly(fields)?,

        request::MIN_OFFSET => Request::Offset(queue_name(fields)?, OffsetRequest::Min),
        request::MAX_OFFSET => Request::Offset(
            queue_name(fields)?,
            OffsetRequest::Max(Dialect::of(header).client_key(from.session)),
        ),
        request::QUERY_OFFSET => offsets::query(fields)?,
        request::COMMIT_OFFSET => offsets::commit(header)?,
        request::SEARCH_OFFSET => offsets::search(fields)?,
        request::EARLIEST_STORE_TIME => Request::FirstStoreTime(queue_name(fields)?),
        request::INDEX_ENTRIES => offsets::index_entries(fields)?,
        request::RESET_OFFSETS => offsets::reset(fields)?,
        request::GROUP_PROGRESS => offsets::scan(fields, GroupQuery::Progress)?,
        request::ALL_PROGRESS => offsets::all_progress(fields)?,
        request::GROUP_STATUS => offsets::scan(fields, GroupQuery::Status)?,

        request::UPDATE_TOPIC
        | request::UPDATE_TOPICS
        | request::RESIZE_TOPIC
        | request::CREATE_ORDERED_TOPIC
        | request::EDIT_TOPIC => {
            CoordinatorRequest::UpdateTopics(topics::updates(header, body)?, from.caller()).into()
        }
        request::DELETE_TOPIC => topics::delete(fields)?,
        request::TOPIC_STATS => topics::describe(fields, TopicQuery::Stats)?,
        request::TOPIC_GROUPS => topics::describe(fields, TopicQuery::Groups)?,
        request::TOPIC_STATUS => topics::describe(fields, TopicQuery::Status)?,
        request::TOPIC_READERS => {
            topics::describe(fields, TopicQuery::Readers(non_empty(fields, "reader").map(Name::from)))?
        }
        request::RATES => topics::rates(fields)?,

        request::HEARTBEAT => groups::heartbeat(header, body)?.into(),
        request::UNREGISTER_CLIENT => groups::unregister(fields)?.into(),
        request::GROUP_MEMBERS => CoordinatorRequest::MemberIds(consumer_group(fields)?.into()).into(),
        request::CONSUMER_CONNECTIONS => CoordinatorRequest::Consumers(consumer_group(fields)?.into()).into(),
        request::PRODUCER_CONNECTIONS => CoordinatorRequest::Producers(producer_group(fields)?).into(),
        request::LOCK_QUEUES => CoordinatorRequest::Lock(groups::lock_request(body)?).into(),
        request::UNLOCK_QUEUES => CoordinatorRequest::Unlock(groups::lock_request(body)?).into(),
        request::UPDATE_GROUP | request::UPDATE_GROUPS => groups::update(header, body)?.into(),
        request::ALL_PRODUCERS => CoordinatorRequest::AllProducers.into(),
        request::DELETE_GROUP => groups::delete(fields)?.into(),
        request::RUNNING_INFO => {
            let member = member_id(fields)?;
            Request::RunningInfo { member, wants_stacks: fields.field("jstackEnable").flag_or(false)? }
        }

        request::CREATE_USER
        | request::UPDATE_USER
        | request::DELETE_USER
        | request::CREATE_ACL
        | request::UPDATE_ACL
        | request::DELETE_ACL
        | request::EDIT_ACCOUNT => {
            CoordinatorRequest::EditAccount(Box::new(accounts::edit(header, body)?)).into()
        }
        request::GET_USER
        | request::LIST_USERS
        | request::GET_ACL
        | request::LIST_ACLS
        | request::LIST_ACCOUNTS => {
            return respond(header, &accounts::describe(header, dispatcher)?, responses);
        }

        request::UPDATE_BROKER_CONFIG => broker::edit(body)?.into(),
        request::MIGRATE => broker::migrate(body)?.into(),
        request::IMPORT => broker::import(fields, body)?,
        request::DELETE_EXPIRED => {
            // Retention never waits for a time of day, so this only has it look at once.
            dispatcher.shared.log.archiver_bell.ring();
            return respond(header, &[], responses);
        }
        request::BROKER_REPORT | request::REPLICATION_STATUS | request::EPOCHS => {
            return respond(header, &broker::describe(header.code, dispatcher), responses);
        }
        request::BROKER_STATUS => Request::BrokerStatus,
        request::LATENCY => CoordinatorRequest::Latency(latency_window(fields)?).into(),

        request::CHECK_FILTER => {
            groups::check_filter(body)?;
            return respond(header, &[], responses);
        }
        request::TOPIC_CONFIG
        | request::ALL_TOPIC_CONFIGS
        | request::GROUP_CONFIG
        | request::ALL_GROUP_CONFIGS
        | request::BROKER_CONFIG
        | request::SYSTEM_TOPICS => {
            return respond(header, &configs::describe(header, from, dispatcher)?, responses);
        }
        other => return Err(unsupported(other).into()),
    };
    dispatcher.submit(decoded, from)
}

/// A client's answer to a call. Its frame does not say which kind of call that was, so it is read in both ways.
pub fn decode_answer(header: &Header, body: &[u8]) -> Request<'static> {
    let call = CallId(header.opaque as u32);
    if header.code != response::SUCCESS {
        let remark = format!("the client answered with code {}: {}", header.code, excerpt(&header.remark));
        return Request::Answer(CallAnswer {
            call,
            body: Err(ErrorKind::Failed.because(remark)),
            offsets: None,
        });
    }
    Request::Answer(CallAnswer {
        call,
        body: Ok(body.to_vec()),
        offsets: decode_table(body, "messageQueueTable"),
    })
}

/// How much text the request has for the filter parser, if it has any.
#[inline(always)]
pub fn filter_bytes(header: &Header, body: &[u8]) -> Option<usize> {
    match header.code {
        request::PULL | request::LITE_PULL
            if header.fields.field("sysFlag").number::<i32>().ok()? & FLAG_SUBSCRIPTION != 0 =>
        {
            Some(header.fields.field("subscription").value.map_or(0, str::len))
        }
        request::POP => header.fields.field("exp").value.map(str::len),
        request::CHECK_FILTER => Some(body.len()),
        _ => None,
    }
}

fn respond(header: &Header, body: &[u8], responses: &mut Vec<u8>) -> Result<(), Declined> {
    if let Some(opaque) = header.response_opaque() {
        let start = responses.len();
        Command::response(responses, response::SUCCESS, opaque).body(body);
        Command::refuse_if_too_long(responses, start, opaque);
    }
    Ok(())
}

/// The topic and the groups that a request names.
#[cold]
fn namespace_use<'a>(namespace: &'a str, header: &'a Header, body: &[u8]) -> Result<NamespaceUse<'a>> {
    let fields = &header.fields;
    let (topic, groups, access) = match header.code {
        code if send::is_send(code) => (Some(send::topic(fields)?), Vec::new(), NamespaceAccess::Use),
        request::HEARTBEAT => {
            let consumers = json_body::<heartbeat::Heartbeat>("heartbeat", body)?.consumer_data_set;
            (None, consumers.into_iter().map(|it| it.group_name).collect(), NamespaceAccess::Join)
        }
        request::LOCK_QUEUES | request::UNLOCK_QUEUES => {
            let group = json_body::<heartbeat::LockRequest>("lock request", body)?.consumer_group;
            (None, vec![group], NamespaceAccess::Inspect)
        }
        code => {
            let groups = ["consumerGroup", "group", "groupName"]
                .into_iter()
                .filter_map(|name| fields.field(name).value);
            let is_pull = matches!(code, request::PULL | request::LITE_PULL | request::POP);
            let access = if is_pull { NamespaceAccess::Use } else { NamespaceAccess::Inspect };
            (fields.field("topic").value, groups.map(String::from).collect(), access)
        }
    };
    Ok(NamespaceUse { namespace, topic, groups, access })
}

fn latency_window(fields: &Fields) -> Result<Duration> {
    let window = Duration::from_secs(fields.field("windowSeconds").number()?);
    if window.is_zero() || window > WINDOW_MAX {
        return Err(
            ErrorKind::Invalid.because(format!("a window takes 1 to {} seconds", WINDOW_MAX.as_secs()))
        );
    }
    Ok(window)
}

fn queue_name(fields: &Fields) -> Result<QueueName<'_>> {
    Ok(QueueName { topic: fields.field("topic").text()?, queue_id: fields.field("queueId").number()? })
}

fn consumer_group(fields: &Fields) -> Result<&str> {
    names::check_group(fields.field("consumerGroup").text()?)
}

fn producer_group(fields: &Fields) -> Result<Name> {
    Ok(names::check_producer_group(fields.field("producerGroup").text()?)?.into())
}

fn member_id(fields: &Fields) -> Result<MemberId> {
    let client_id = names::check_client_id(fields.field("clientId").text()?)?.into();
    Ok(MemberId { group: consumer_group(fields)?.into(), client_id })
}

/// C++ clients send an empty value for a field that they do not mean.
fn non_empty<'a>(fields: &'a Fields, name: &'static str) -> Option<&'a str> {
    fields.field(name).value.filter(|value| !value.is_empty())
}
