//! Turns the search form into questions for the engine, and their answers into a short list of messages.

use std::ops::Range;

use crate::client::ResetTo;
use crate::engine::api::{Question, Response};
use crate::log::{Entry, Position};
use crate::message::properties::{KEYS, TAGS};
use crate::message::{FLAG_COMPRESSED, Message, Place, decode_offset_id};
use crate::model::{ErrorKind, Name, QueueOffset, Result, excerpt, names};
use crate::security::Right;
use crate::server::http::console::visit::{Query, Visit, ask};
use crate::server::http::console::widgets::{count, shortened};
use crate::words::time;

pub const MESSAGES_MAX: usize = 20;
/// A search that names no topic, or no queue, looks in no more than this many.
const TOPICS_MAX: usize = 100;
const QUEUES_MAX: u32 = 128;

/// What the form asks for.
pub enum Search {
    ByKey { topic: Option<Name>, key: Name },
    InOrder { topic: Name, queue: Option<u32>, start: Start },
}

/// Which of a queue's messages to list.
#[derive(Clone, Copy)]
pub enum Start {
    Newest,
    Time(i64),
    Offset(QueueOffset),
}

/// The messages that a search has found, and a sentence about where it has not looked.
#[derive(Default)]
pub struct Found {
    pub messages: Vec<Summary>,
    pub remark: Option<String>,
}

/// One message in a list. Its texts are cut short.
pub struct Summary {
    pub topic: String,
    pub place: Place,
    pub tag: String,
    pub keys: String,
    pub body: String,
}

impl Summary {
    fn of(message: &Message) -> Summary {
        let body = match str::from_utf8(message.body) {
            _ if message.system_flag() & FLAG_COMPRESSED != 0 => "(compressed)".into(),
            Ok(text) => shortened(text),
            Err(_) => format!("({}, not text)", count(message.body.len(), "byte")),
        };
        let (tag, keys) = (shortened(message.text(TAGS)), shortened(message.text(KEYS)));
        Summary { topic: message.draft().topic.into(), place: message.place(), tag, keys, body }
    }
}

impl Search {
    /// `None` if the form is empty.
    pub fn parse(query: &Query) -> Result<Option<Search>> {
        let topic = Some(query.text("topic")).filter(|it| !it.is_empty()).map(Name::from);
        let (key, from) = (query.text("key"), query.text("from"));
        if !key.is_empty() {
            return Ok(Some(Search::ByKey { topic, key: key.into() }));
        }
        let start = match query.number("offset")? {
            Some(offset) => Start::Offset(QueueOffset(offset)),
            None if from.is_empty() => Start::Newest,
            None => match time::place(from) {
                Ok(ResetTo::Time(time_ms)) => Start::Time(time_ms),
                Ok(_) => Start::Newest,
                Err(expected) => {
                    return Err(
                        ErrorKind::Invalid.because(format!("{} is no time: {expected}", excerpt(from)))
                    );
                }
            },
        };
        match topic {
            Some(topic) => Ok(Some(Search::InOrder { topic, queue: query.number("queue")?, start })),
            None if from.is_empty() => Ok(None),
            None => Err(ErrorKind::Invalid.because("a search by time needs a topic")),
        }
    }

    pub async fn run(self, visit: &Visit) -> Result<Found> {
        if let (Search::ByKey { topic: Some(topic), .. } | Search::InOrder { topic, .. }, Some(account)) =
            (&self, &visit.account)
        {
            account.on_topic(Right::Consume, topic)?;
        }
        match self {
            Search::ByKey { topic, key } => by_key(visit, topic, key).await,
            Search::InOrder { topic, queue, start } => in_order(visit, topic, queue, start).await,
        }
    }
}

/// The bytes of the message at a position. The engine checks the account's right on the message's topic.
pub async fn fetch(visit: &Visit, position: Position) -> Result<Vec<u8>> {
    ask!(visit, Question::Message(position), Response::Message(bytes) => bytes)
}

/// The newest messages of a topic with this key or unique key.
pub async fn look_up(visit: &Visit, topic: Name, key: Name, count: usize) -> Result<Vec<Summary>> {
    match ask!(visit, Question::Lookup { topic, key, count }, Response::Found { messages, .. } => messages) {
        Ok(bytes) => Ok(summaries(&bytes)),
        Err(error) if error.kind == ErrorKind::NotFound => Ok(Vec::new()),
        Err(error) => Err(error),
    }
}

fn summaries(mut bytes: &[u8]) -> Vec<Summary> {
    std::iter::from_fn(|| Message::decode(&mut bytes)).map(|message| Summary::of(&message)).collect()
}

async fn by_key(visit: &Visit, topic: Option<Name>, key: Name) -> Result<Found> {
    let mut found = Found { messages: by_offset_id(visit, &key).await?, remark: None };
    found.messages.retain(|it| topic.as_ref().is_none_or(|topic| it.topic == **topic));
    if !found.messages.is_empty() {
        return Ok(found);
    }
    let may_read = |name: &str| visit.account.as_ref().is_none_or(|it| it.may(Right::Consume, name));
    let is_named = topic.is_some();
    let mut topics = match topic {
        Some(topic) => vec![topic],
        None => {
            let topics = visit.overview()?.topics.iter();
            let wanted =
                topics.filter(|it| !names::is_system_topic(&it.name) || names::is_group_topic(&it.name));
            wanted.filter(|it| may_read(&it.name)).map(|it| it.name.clone()).take(TOPICS_MAX + 1).collect()
        }
    };
    if topics.len() > TOPICS_MAX {
        topics.truncate(TOPICS_MAX);
        found.remark = Some(format!(
            "Only the first {TOPICS_MAX} topics were searched. Name the topic to search another."
        ));
    }
    for topic in topics {
        match look_up(visit, topic, key.clone(), MESSAGES_MAX + 1).await {
            // It has been deleted since the topics were listed.
            Err(error) if error.kind == ErrorKind::NoSuchTopic && !is_named => {}
            messages => found.messages.extend(messages?),
        }
    }
    found.messages.sort_by_key(|it| u64::MAX - it.place.physical_offset);
    if found.messages.len() > MESSAGES_MAX {
        found.messages.truncate(MESSAGES_MAX);
        found.remark.get_or_insert(format!("These are the newest {MESSAGES_MAX}."));
    }
    Ok(found)
}

/// A unique key can look like an offset id, so one that leads nowhere is no error. Each node of a broker group has its own
/// address, which is why the address in the id is compared with those of all of them.
async fn by_offset_id(visit: &Visit, id: &str) -> Result<Vec<Summary>> {
    let Some((host, position)) = decode_offset_id(id) else { return Ok(Vec::new()) };
    let local = &visit.snapshot.local;
    let groups = visit.snapshot.cluster.iter().flat_map(|it| &it.groups).filter(|it| it.broker == local.name);
    let mut addresses = groups.flat_map(|it| &it.members).map(|it| &it.address).chain([&local.address]);
    let is_ours = |address: &String| match address.parse::<std::net::SocketAddr>() {
        Ok(address) if !address.ip().is_unspecified() => address == host,
        _ => address.ends_with(&format!(":{}", host.port())),
    };
    if !addresses.any(is_ours) {
        return Ok(Vec::new());
    }
    match fetch(visit, Position(position)).await {
        Ok(bytes) => Ok(summaries(&bytes)),
        Err(error) if error.kind == ErrorKind::Failed => Ok(Vec::new()),
        Err(error) => Err(error),
    }
}

/// Merges the queues by the time at which their messages were stored.
async fn in_order(visit: &Visit, topic: Name, queue: Option<u32>, start: Start) -> Result<Found> {
    let status = ask!(visit, Question::TopicStatus(topic.clone()), Response::TopicStatus(it) => it)?;
    let mut queues: Vec<_> = status.queues.iter().filter(|it| queue.is_none_or(|id| it.id == id)).collect();
    let mut found = Found::default();
    if let (Some(id), []) = (queue, &queues[..]) {
        return Err(ErrorKind::Invalid.because(format!("topic {topic} has no queue {id}")));
    } else if queues.len() > QUEUES_MAX as usize {
        queues.truncate(QUEUES_MAX as usize);
        found.remark =
            Some(format!("Only the first {QUEUES_MAX} queues were read. Name the queue to read another."));
    }
    let mut entries = Vec::new();
    for it in queues.into_iter().filter(|it| it.min_offset < it.max_offset) {
        entries.extend(entries_from(visit, &topic, it.id, it.min_offset..it.max_offset, start).await?);
    }
    match start {
        Start::Newest => entries.sort_by_key(|it| std::cmp::Reverse((it.store_ms, it.position))),
        Start::Time(_) => entries.sort_by_key(|it| (it.store_ms, it.position)),
        Start::Offset(_) => {}
    }
    for entry in entries.into_iter().take(MESSAGES_MAX) {
        found.messages.extend(summaries(&fetch(visit, entry.position).await?));
    }
    Ok(found)
}

async fn entries_from(
    visit: &Visit,
    topic: &Name,
    queue_id: u32,
    held: Range<QueueOffset>,
    start: Start,
) -> Result<Vec<Entry>> {
    let from = match start {
        Start::Newest => held.end.saturating_sub(MESSAGES_MAX as u64),
        Start::Offset(offset) => offset,
        Start::Time(time_ms) => {
            ask!(visit, Question::OffsetAt { topic: topic.clone(), queue_id, time_ms }, Response::Offset(it) => it)?
        }
    };
    let question = Question::IndexEntries {
        topic: topic.clone(),
        queue_id,
        from: from.max(held.start),
        count: MESSAGES_MAX,
    };
    ask!(visit, question, Response::IndexEntries { entries, .. } => entries)
}
