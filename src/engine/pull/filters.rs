//! Which messages a pull is for, and what becomes of those that only another member of its group wants.
//!
//! A group has one offset for each queue. If a pull passed over a message for not matching its own member's filter, no
//! other member would ever see it. So while the members' filters differ, such a message is first copied to the group's
//! retry topic. A group that would never read it there in order, or at all, waits at the message instead.

use std::time::{Duration, Instant};

use crate::engine::Shared;
use crate::engine::batch::{Append, AppendBatch};
use crate::engine::mailbox::Mailbox;
use crate::engine::reads::{ReadContext, Unready, Wait};
use crate::engine::retry::{CopyPlan, make_copy};
use crate::engine::session::ReplyTo;
use crate::log::TopicId;
use crate::log::index::Entry;
use crate::message::Message;
use crate::model::{ErrorKind, Name, RequestError, names};
use crate::state::catalog::Mixed;
use crate::state::consumers::Profile;
use crate::state::effort::Effort;
use crate::state::filter::Filter;
use crate::state::topic::Topic;

/// How long a pull that has overtaken its consumer's heartbeat waits for it.
const HEARTBEAT_WAIT: Duration = Duration::from_secs(3);

/// What the request says of its filter.
pub enum Requested {
    Own(Filter),
    /// The one in its consumer's heartbeat, at this version or later.
    FromHeartbeat {
        version: i64,
    },
}

/// The filters that one attempt of a pull must honour.
pub struct Filters<'a> {
    pub own: Filter,
    /// Set only while the members of a clustering group have different ones.
    others: Option<Vec<&'a Filter>>,
    /// Where messages for other members go. Without it the pull stops at the first of them.
    pub retry_topic: Option<(TopicId, &'a Topic)>,
}

impl<'a> Filters<'a> {
    pub fn of(
        requested: &Requested,
        (group, profile): (&Name, Option<&Profile>),
        topic: &Topic,
        arrived: Instant,
        cx: &mut ReadContext<'a>,
    ) -> Result<Filters<'a>, Unready> {
        let entry = cx.consumers.catalog.group(group);
        let is_shared = !is_disabled!(ShareFiltered);
        let mixed = entry.and_then(|entry| entry.mixed.get(&topic.name)).filter(|_| is_shared);
        let subscribed = entry.and_then(|entry| entry.subscriptions.get(&topic.name));
        let own = match requested {
            Requested::Own(filter) => filter.clone(),
            &Requested::FromHeartbeat { version } => {
                let found = match mixed {
                    None => subscribed.map(|it| (it.subscription.version, it.filter(&mut cx.effort).clone())),
                    Some(mixed) => profile
                        .and_then(|profile| profile.subscription(&topic.name))
                        .map(|it| (it.sub_version, parsed(mixed, it.kind(), &it.sub_string, &mut cx.effort))),
                };
                match found {
                    Some((known, filter)) if known >= version => filter?,
                    other => return Err(await_heartbeat(group, topic, other.is_some(), arrived, cx)),
                }
            }
        };
        let Some((entry, mixed)) =
            entry.zip(mixed).filter(|(it, mixed)| !it.settings.is_broadcast && mixed.texts.len() > 1)
        else {
            return Ok(Filters { own, others: None, retry_topic: None });
        };
        // Lite pull consumers do not read the retry topic.
        let name = names::retry_topic(group);
        let reads_retries =
            entry.subscriptions.contains_key(&*name) || profile.is_some_and(|it| !it.is_active);
        let retry_topic = cx.catalog.topic(&name).filter(|_| reads_retries && !entry.settings.takes_locks);
        let retry_topic =
            retry_topic.filter(|(_, retries)| retries.name != topic.name).map(|(id, it)| (id, &**it));
        let others =
            (0..mixed.texts.len()).filter_map(|index| mixed.filter(index, &mut cx.effort).as_ref().ok());
        Ok(Filters { own, others: Some(others.collect()), retry_topic })
    }

    /// The pull's own filter comes first.
    pub fn all(&self) -> impl Iterator<Item = &Filter> {
        std::iter::once(&self.own).chain(self.others.iter().flatten().copied())
    }

    pub fn is_mixed(&self) -> bool {
        self.others.is_some()
    }

    /// Whether the index is no help, so that every message must be read.
    pub fn reads_all(&self) -> bool {
        self.all().any(Filter::reads_all)
    }

    /// False rules the message out without reading it.
    pub fn may_match(&self, entry: &Entry) -> bool {
        self.all().any(|filter| filter.may_match(entry))
    }
}

/// A member's filter. It is nearly always among its group's, which saves parsing it at every attempt.
fn parsed(mixed: &Mixed, kind: &str, expression: &str, effort: &mut Effort) -> Result<Filter, RequestError> {
    let index = mixed.texts.iter().position(|text| *text.kind == *kind && *text.expression == *expression);
    match index {
        Some(index) => mixed.filter(index, effort).clone(),
        None => Filter::parse_counted(kind, expression, effort),
    }
}

/// Holds a pull whose consumer has not sent this subscription yet, and in the end refuses it.
pub fn await_heartbeat(
    group: &str,
    topic: &Topic,
    has_older: bool,
    arrived: Instant,
    cx: &ReadContext<'_>,
) -> Unready {
    if cx.now.instant < arrived + HEARTBEAT_WAIT {
        return Unready::Until(Wait::Catalog, arrived + HEARTBEAT_WAIT);
    }
    let (code, fault) = match has_older {
        true => (ErrorKind::StaleSubscription, "only an older subscription"),
        false => (ErrorKind::NoSubscription, "no subscription"),
    };
    code.because(format!("group {group} has sent {fault} to topic {}", topic.name)).into()
}

/// Copies of messages for other members, on their way to the retry topic as one send.
#[derive(Default)]
pub struct Copies {
    send: Option<Append>,
    records: Vec<u8>,
}

impl Copies {
    pub fn is_empty(&self) -> bool {
        self.send.is_none()
    }

    /// Returns false, and adds nothing, if the copy would not fit in a frame with those before it.
    pub fn add(
        &mut self,
        message: &Message<'_>,
        topic: (TopicId, &Topic),
        reply_to: &ReplyTo,
        shared: &Shared,
    ) -> bool {
        let plan = CopyPlan { topic, reconsume_times: message.draft().reconsume_times, delay: None };
        let (send, record) = make_copy(message, plan, reply_to.session().store_host, shared);
        let fits = self.is_empty() || self.records.len() + record.len() <= shared.record_bytes_max();
        if fits {
            self.send.get_or_insert(send);
            self.records.extend(record);
        }
        fits
    }

    /// The pull's `answer` lets its consumer commit past these messages, so it leaves only once the copies are stored.
    /// If they cannot be, the pull gets the error instead.
    pub fn post(self, answer: Vec<u8>, reply_to: &ReplyTo, mailbox: &mut Mailbox, now: Instant) {
        let send = self.send.expect("there is a copy");
        let send = Append { opaque: reply_to.opaque, answer: Some(Box::new(answer)), ..send };
        AppendBatch::post_alone(send, self.records, reply_to.session(), mailbox, now);
    }
}
