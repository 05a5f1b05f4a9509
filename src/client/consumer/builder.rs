//! A consumer's settings.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, oneshot};

use super::supervisor::Supervisor;
use super::{Consumer, Filter, Inbox, Member, Membership, Resets, Settings};
use crate::client::raw::{Cluster, Event, Listener};
use crate::client::{Error, Position, Security, WAIT_MAX, client_id, now_ms};
use crate::model::names;
use crate::wire::request;

const CONCURRENT_RETRIES: u32 = 16;
/// The most that the protocol can say.
const ENDLESS_RETRIES: u32 = i32::MAX as u32;

/// The settings of a [`Consumer`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ConsumerBuilder {
    name_servers: String,
    security: Security,
    group: String,
    filters: BTreeMap<String, Filter>,
    is_orderly: bool,
    start: Position,
    retries_max: Option<u32>,
    messages_max: usize,
    bytes_max: usize,
    shutdown_grace: Duration,
}

impl Consumer {
    /// Starts from the name servers' addresses, with `;` or `,` between them, and the name of the group to join.
    pub fn builder(name_servers: impl Into<String>, group: impl Into<String>) -> ConsumerBuilder {
        ConsumerBuilder {
            name_servers: name_servers.into(),
            security: Security::default(),
            group: group.into(),
            filters: BTreeMap::new(),
            is_orderly: false,
            start: Position::Last,
            retries_max: None,
            messages_max: 1024,
            bytes_max: 4 << 20,
            shutdown_grace: Duration::from_secs(10),
        }
    }
}

impl ConsumerBuilder {
    /// An account, TLS, or both. The default has neither.
    pub fn security(self, security: Security) -> Self {
        ConsumerBuilder { security, ..self }
    }

    /// Adds a topic, or replaces its filter. The topic need not exist yet.
    pub fn subscribe(mut self, topic: impl Into<String>, filter: Filter) -> Self {
        self.filters.insert(topic.into(), filter);
        self
    }

    /// Delivers each queue's messages one at a time: the next only after the last has its outcome, and only while this
    /// member holds the queue's lock. Different queues still go in parallel. All members must be orderly, or none.
    pub fn orderly(self) -> Self {
        ConsumerBuilder { is_orderly: true, ..self }
    }

    /// Where to begin on a queue for which the group has no offset. The default is [`Position::Last`].
    ///
    /// The broker has the last word. Kerolox and Apache RocketMQ both start a new group at the beginning of a queue
    /// that is still young.
    pub fn start_at(self, position: Position) -> Self {
        ConsumerBuilder { start: position, ..self }
    }

    /// How often a message is retried before it becomes a dead letter. As in Java, the default is 16, and no limit for
    /// an orderly group.
    pub fn max_retries(self, retries: u32) -> Self {
        ConsumerBuilder { retries_max: Some(retries.min(ENDLESS_RETRIES)), ..self }
    }

    /// How many messages of each queue may be waiting or unacknowledged. The default is 1,024.
    pub fn max_buffered(self, messages: usize) -> Self {
        ConsumerBuilder { messages_max: messages, ..self }
    }

    /// A queue is not pulled while its waiting and unacknowledged messages have this many bytes. The last pull can add
    /// up to 1 MiB, or one larger message. The default is 4 MiB.
    pub fn max_buffered_bytes(self, bytes: usize) -> Self {
        ConsumerBuilder { bytes_max: bytes, ..self }
    }

    /// How long [`Consumer::shutdown`] waits for the outcomes of deliveries that are out. The default is 10 s.
    pub fn shutdown_grace(self, grace: Duration) -> Self {
        ConsumerBuilder { shutdown_grace: grace.min(WAIT_MAX), ..self }
    }

    /// Joins the group. Fails if a setting is invalid, no name server can be reached, access is denied, or no broker
    /// accepts an SQL92 filter. Brokers that are down are joined when they are back.
    pub async fn connect(mut self) -> Result<Consumer, Error> {
        self.check()?;
        self.filters.insert(names::retry_topic(&self.group), Filter::all());
        let (wake, resets) = (Arc::new(Notify::new()), Arc::new(Resets::default()));
        let listener = listener(wake.clone(), resets.clone());
        let by_default = if self.is_orderly { ENDLESS_RETRIES } else { CONCURRENT_RETRIES };
        let member = Arc::new(Member {
            cluster: Cluster::connect(&self.name_servers, self.security, Some(listener)).await?,
            group: self.group,
            client_id: client_id(),
            version: now_ms(),
            start: self.start,
            resets,
            settings: Settings {
                is_orderly: self.is_orderly,
                retries_max: self.retries_max.unwrap_or(by_default),
                messages_max: self.messages_max,
                bytes_max: self.bytes_max,
            },
        });
        let mut membership = Membership::new(member.clone(), self.filters);
        membership.check_filters().await?;
        membership.refresh().await;
        if let Some(denial) = membership.denial.take() {
            return Err(denial);
        }
        let (inbox, client_id) = (Arc::new(Inbox::default()), member.client_id.clone());
        let (stop, stopped) = oneshot::channel();
        let supervisor = Supervisor::new(member, membership, inbox.clone(), wake);
        let task = tokio::spawn(supervisor.run(stopped, self.shutdown_grace));
        Ok(Consumer { client_id, inbox, stop, task })
    }

    fn check(&self) -> Result<(), Error> {
        names::check_group(&self.group).map_err(Error::invalid)?;
        if self.filters.is_empty() {
            return Err(Error::Invalid("a consumer must subscribe to a topic".into()));
        } else if self.messages_max == 0 || self.bytes_max == 0 {
            return Err(Error::Invalid("the limits on buffered messages cannot be 0".into()));
        }
        for (topic, filter) in &self.filters {
            // Nobody may send to it, but it is there to be read.
            if topic != names::UNDECIDED_TOPIC {
                names::check_topic(topic).map_err(Error::invalid)?;
            }
            filter.check()?;
        }
        Ok(())
    }
}

fn listener(wake: Arc<Notify>, resets: Arc<Resets>) -> Listener {
    Arc::new(move |event| match event {
        Event::Notice { frame, .. } if frame.header.code == request::MOVE_OFFSETS => {
            resets.handle_notice(&frame)
        }
        Event::Notice { frame, .. } if frame.header.code != request::MEMBERS_CHANGED => {}
        Event::Notice { .. } | Event::Closed => wake.notify_one(),
    })
}
