//! A consumer's settings.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;

use super::supervisor::{NewWorker, Running, Supervisor};
use super::worker::Worker;
use super::{Consumer, Filter, Inbox, Member, Membership, Model, OffsetFile, Resets, Settings, broadcast};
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
    client_id: Option<String>,
    is_orderly: bool,
    /// Where a broadcast member keeps its offsets.
    directory: Option<PathBuf>,
    pub(super) start: Position,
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
            client_id: None,
            is_orderly: false,
            directory: None,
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

    /// Makes this a member of a broadcast group, in which every member gets every message. All members must be
    /// broadcast members, or none.
    ///
    /// The member keeps its offsets and its client id in `directory`, which is created if need be. Give each member a
    /// directory of its own that outlasts the process. After a restart it goes on from the first message that had no
    /// outcome.
    ///
    /// [`start_at`](Self::start_at) applies when the member first connects with a topic. A queue that it finds only
    /// later is not read from its end, so that neither a resize nor a new broker makes it skip a message. A failed
    /// message is retried in this member alone, and then becomes a dead letter of the group.
    ///
    /// ```no_run
    /// use kerolox::client::{Consumer, Filter};
    ///
    /// # async fn run() -> Result<(), kerolox::client::Error> {
    /// let builder = Consumer::builder("127.0.0.1:9876", "caches").subscribe("prices", Filter::all());
    /// let mut consumer = builder.broadcast("/var/lib/shop/prices").connect().await?;
    /// consumer.recv().await?.ack();
    /// # Ok(())
    /// # }
    /// ```
    pub fn broadcast(self, directory: impl Into<PathBuf>) -> Self {
        ConsumerBuilder { directory: Some(directory.into()), ..self }
    }

    /// The id under which brokers know this member. No two members may share one. The default is a random id.
    ///
    /// Kerolox keeps a copy of each [`broadcast`](Self::broadcast) member's offsets under its id. So a member with a
    /// fixed id misses nothing even if it loses its directory.
    pub fn client_id(self, id: impl Into<String>) -> Self {
        ConsumerBuilder { client_id: Some(id.into()), ..self }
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
    /// accepts an SQL92 filter. Brokers that are down are joined when they are back. A broadcast member also fails if
    /// it cannot use its directory.
    pub async fn connect(mut self) -> Result<Consumer, Error> {
        self.check()?;
        let mut model = Model::Clustering;
        if let Some(directory) = self.directory.take() {
            let file = OffsetFile::open(directory, self.group.clone(), self.client_id.take()).await?;
            self.client_id = Some(file.client_id());
            model = Model::Broadcast(Arc::new(file));
        }
        let inbox = Arc::new(Inbox::default());
        let for_workers = inbox.clone();
        let new_worker: NewWorker =
            Box::new(move |client, link| Box::pin(Worker { client, inbox: for_workers.clone(), link }.run()));
        Ok(Consumer { inbox, running: self.join(model, new_worker).await? })
    }

    /// Joins the group and starts its supervisor. The settings must have been checked.
    pub(super) async fn join(mut self, model: Model, new_worker: NewWorker) -> Result<Running, Error> {
        let is_broadcast = matches!(model, Model::Broadcast(_));
        let topics: Vec<_> = self.filters.keys().cloned().collect();
        if !is_broadcast {
            self.filters.insert(names::retry_topic(&self.group), Filter::all());
        }
        let (wake, resets) = (Arc::new(Notify::new()), Arc::new(Resets::default()));
        let listener = listener(wake.clone(), resets.clone(), model.clone());
        let by_default = if self.is_orderly { ENDLESS_RETRIES } else { CONCURRENT_RETRIES };
        let member = Arc::new(Member {
            cluster: Cluster::connect(&self.name_servers, self.security, Some(listener)).await?,
            group: self.group,
            client_id: self.client_id.unwrap_or_else(client_id),
            version: now_ms(),
            start: self.start,
            model,
            resets,
            settings: Settings {
                is_orderly: self.is_orderly,
                is_broadcast,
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
        if let Model::Broadcast(file) = &member.model {
            broadcast::begin_new_topics(&member, &membership, file, topics).await?;
        }
        Ok(Supervisor::spawn(member, membership, new_worker, wake, self.shutdown_grace))
    }

    pub(super) fn check(&self) -> Result<(), Error> {
        names::check_group(&self.group).map_err(Error::invalid)?;
        self.client_id.as_deref().map(names::check_client_id).transpose().map_err(Error::invalid)?;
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

fn listener(wake: Arc<Notify>, resets: Arc<Resets>, model: Model) -> Listener {
    Arc::new(move |event| match event {
        Event::Notice { frame, .. } if frame.header.code == request::MOVE_OFFSETS => {
            resets.handle_notice(&frame)
        }
        Event::Notice { frame, .. } if frame.header.code != request::MEMBERS_CHANGED => {}
        Event::Notice { .. } | Event::Closed => wake.notify_one(),
        Event::Question { frame, answer } => {
            if let (request::CONSUMER_STATUS, Model::Broadcast(file)) = (frame.header.code, &model) {
                *answer = Some(broadcast::progress(file, &frame));
            }
        }
    })
}
