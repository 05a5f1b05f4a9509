//! The requests that a member makes about one of its queues.

use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use serde_json::json;
use tokio::sync::watch;

use super::{Filter, OffsetFile, Resets, Settings};
use crate::client::raw::{Cluster, Finish, OrNone, REQUEST_MAX, Response, pulled_offsets};
use crate::client::{Error, Position, Result, epoch_ms};
use crate::message::{Message, properties};
use crate::model::{MessageQueue, names};
use crate::wire::pull::{FLAG_COMMIT, FLAG_HOLD, FLAG_SUBSCRIPTION};
use crate::wire::{Command, PullOffsets, request, response};

const PULL_HOLD: Duration = Duration::from_secs(15);
const PULL_MESSAGES_MAX: usize = 256;

/// A consumer's identity, settings and connections. Its tasks share one, and never change it.
pub struct Member {
    pub cluster: Cluster,
    pub group: String,
    pub client_id: String,
    /// The version of the member's subscriptions.
    pub version: i64,
    pub start: Position,
    pub model: Model,
    pub settings: Settings,
    pub resets: Arc<Resets>,
}

/// How the members of a group divide its messages.
#[derive(Clone)]
pub enum Model {
    /// Each queue goes to one member, and the broker keeps the group's offsets.
    Clustering,
    /// Every member reads every queue, and keeps its own offsets.
    Broadcast(Arc<OffsetFile>),
    /// The broker leases messages one by one to whichever member asks.
    Leases,
}

/// Pulls, commits and locks one queue in a member's name. It makes each request once, and the queue's worker retries.
pub struct QueueClient {
    pub member: Arc<Member>,
    pub queue: MessageQueue,
    pub filter: Filter,
    /// The address of the queue's primary, if the route names one.
    pub address: watch::Receiver<Option<String>>,
}

/// The result of one pull: the queue's offsets, and each wanted message with its offset, still encoded.
pub struct Pulled {
    pub offsets: PullOffsets,
    /// The offset was not in the queue, or has been reset.
    pub has_moved: bool,
    pub records: Vec<(u64, Arc<[u8]>)>,
}

impl QueueClient {
    /// The group's offset, or where a new group starts. Only code 22 means that it is new: to take any other failure
    /// for that would skip messages.
    pub async fn start_offset(&self) -> Result<u64> {
        if let Model::Broadcast(file) = &self.member.model {
            return match (file.offset(&self.queue), self.member.start) {
                (Some(offset), _) => Ok(offset),
                // The member did not find this queue when it began, so its present end may lie beyond wanted messages.
                (None, Position::Last) => self.offset_at(Position::First).await,
                (None, start) => self.offset_at(start).await,
            };
        }
        let named = |command: Command<'_>| self.name(command).finish();
        if let Some(response) =
            self.ask(request::QUERY_OFFSET, named).await.none_if(response::QUERY_NOT_FOUND)?
        {
            return response.number("offset");
        }
        let is_retry_topic = self.queue.topic.starts_with(names::RETRY_PREFIX);
        self.offset_at(if is_retry_topic { Position::First } else { self.member.start }).await
    }

    pub async fn offset_at(&self, position: Position) -> Result<u64> {
        let named = |command: Command<'_>| self.name(command).finish();
        let response = match position {
            Position::First => self.ask(request::MIN_OFFSET, named).await?,
            Position::Last => self.ask(request::MAX_OFFSET, named).await?,
            Position::Time(time) => {
                let finish = |it: Command<'_>| self.name(it).number("timestamp", epoch_ms(time)).finish();
                self.ask(request::SEARCH_OFFSET, finish).await?
            }
        };
        response.number("offset")
    }

    pub async fn commit(&self, offset: u64) -> Result<()> {
        if let Model::Broadcast(file) = &self.member.model {
            return file.commit(&self.queue, offset).await;
        }
        // The id tells a Kerolox broker that this is no operator's commit, even before our heartbeat is in.
        let finish = |command: Command<'_>| {
            self.name(command)
                .text("clientID", &self.member.client_id)
                .number("commitOffset", offset)
                .finish()
        };
        self.ask(request::COMMIT_OFFSET, finish).await.map(drop)
    }

    /// A pull brings its own filter, so it is served even by a broker that has just lost our heartbeat.
    pub async fn pull(&self, offset: u64, messages_max: usize, commit: u64) -> Result<Pulled> {
        let (cluster, address) = (&self.member.cluster, self.address()?);
        let commit_flag = if self.member.settings.is_broadcast { 0 } else { FLAG_COMMIT };
        let response = cluster.call_within(&address, PULL_HOLD + REQUEST_MAX, request::PULL, |command| {
            self.name(command)
                .number("queueOffset", offset)
                .number("maxMsgNums", messages_max.min(PULL_MESSAGES_MAX))
                .number("sysFlag", commit_flag | FLAG_HOLD | FLAG_SUBSCRIPTION)
                .number("commitOffset", commit)
                .number("suspendTimeoutMillis", PULL_HOLD.as_millis())
                .text("expressionType", self.filter.kind())
                .text("subscription", &self.filter.expression())
                .number("subVersion", self.member.version)
                .finish();
        });
        let response = response.await?;
        let offsets = pulled_offsets(&response)?;
        let malformed =
            || Error::Malformed(format!("a message of topic {} from offset {offset}", self.queue.topic));
        let mut records = Vec::new();
        for (message, record) in split_records(&response.body).ok_or_else(malformed)? {
            if self.filter.admits(message.text(properties::TAGS)) {
                records.push((message.place().queue_offset.0, record.into()));
            }
        }
        Ok(Pulled { offsets, has_moved: response.header.code == response::PULL_OFFSET_MOVED, records })
    }

    /// Takes or renews the queue's lock. `false` means that another member has it.
    pub async fn lock(&self) -> Result<bool> {
        #[derive(Deserialize)]
        struct Granted {
            #[serde(default, rename = "lockOKMQSet")]
            queues: Vec<MessageQueue>,
        }
        Ok(self.ask_about_lock(request::LOCK_QUEUES).await?.json::<Granted>()?.queues.contains(&self.queue))
    }

    /// Does nothing if another member has the lock.
    pub async fn unlock(&self) -> Result<()> {
        self.ask_about_lock(request::UNLOCK_QUEUES).await.map(drop)
    }

    pub async fn ask(&self, code: i32, finish: impl Finish) -> Result<Response> {
        self.member.cluster.ask(&self.address()?, code, finish).await
    }

    async fn ask_about_lock(&self, code: i32) -> Result<Response> {
        let body = json!({ "consumerGroup": self.member.group, "clientId": self.member.client_id, "mqSet": [self.queue] });
        self.ask(code, |command| command.json(&body)).await
    }

    pub fn address(&self) -> Result<String> {
        let missing = || Error::NoBroker(format!("broker {} has no primary", self.queue.broker_name));
        self.address.borrow().clone().ok_or_else(missing)
    }

    fn name<'a>(&self, command: Command<'a>) -> Command<'a> {
        let MessageQueue { broker_name, queue_id, topic } = &self.queue;
        let command = command.text("consumerGroup", &self.member.group).text("bname", broker_name);
        command.text("topic", topic).number("queueId", *queue_id)
    }
}

/// Each message in the body of an answer, with the bytes that it was decoded from. `None` if one is malformed.
pub fn split_records(mut body: &[u8]) -> Option<Vec<(Message<'_>, &[u8])>> {
    let mut records = Vec::new();
    while !body.is_empty() {
        let from = body;
        let message = Message::decode(&mut body)?;
        records.push((message, &from[..from.len() - body.len()]));
    }
    Some(records)
}
