//! Requests that read messages or their index. Each carries its own progress, so that it can wait and be tried again,
//! or go on at another shard. `consume/` and `read/` have the code that attempts them.

use std::ops::Range;
use std::time::{Duration, Instant};

use super::scans::GroupProgressScan;
use super::searches::{OriginSearch, TimeSearch};
use crate::engine::api::{ClientKey, LeaseTerms, MemberId, SendBackRequest};
use crate::engine::session::{Permit, ReplyTo};
use crate::log::index::keys;
use crate::log::{Position, QueueKey, TopicId};
use crate::message::Layout;
use crate::model::{Name, QueueOffset};
use crate::security::Caller;
use crate::state::Filter;

/// A read and the client that waits for it.
pub struct Read {
    pub reply_to: ReplyTo,
    pub kind: ReadKind,
}

/// Every kind of request that may have to wait for a message, for the disk or for its client.
pub enum ReadKind {
    Pull(Pull),
    Receive(Receive),
    Start(StartQuery),
    SendBack(SendBack),
    Search(Search),
    Fetch(Fetch),
    Lookup(Lookup),
    GroupProgress(GroupProgressScan),
}

/// A consumer's request for the next messages of a queue. It runs on the queue's owner.
pub struct Pull {
    pub key: QueueKey,
    pub group: Name,
    /// It is taken when the pull arrives. Applied on a wake-up, it would rewind later commits.
    pub commit: Option<QueueOffset>,
    pub filter: RequestedFilter,
    pub caller: Caller,
    pub client: ClientKey,
    pub layout: Layout,
    pub asked: QueueOffset,
    /// It starts at `asked`, and moves on past the messages that are served or not wanted.
    pub next: QueueOffset,
    pub messages_max: usize,
    pub bytes_max: usize,
    pub arrived: Instant,
    pub hold: Duration,
    pub progress: PullProgress,
}

/// What a pull says of its filter.
pub enum RequestedFilter {
    Own(Filter),
    /// The one in its consumer's heartbeat, at this version or later.
    FromHeartbeat {
        version: i64,
    },
}

/// What a pull has found out in its attempts so far.
#[derive(Default)]
pub struct PullProgress {
    /// The reader name of the broadcast member that pulls, once it is settled where that member begins.
    pub member: Option<Name>,
    pub origin_search: OriginSearch,
    /// The group's last pull of the queue came on this connection too, and ended at another offset.
    pub has_jumped: bool,
    pub was_held: bool,
    /// The last attempt paused in the middle of matching the message at `next`.
    pub is_matching: bool,
    /// How long the pull has waited for something to serve, for the disk, and for its client to read.
    pub held: Option<Duration>,
    pub on_disk: Option<Duration>,
    pub on_client: Option<Duration>,
}

/// A consumer's request for leases. It goes round the owners of its topic's queues until one has messages for it.
pub struct Receive {
    pub topic: TopicId,
    pub queue: Option<u32>,
    pub group: Name,
    pub filter: Filter,
    /// Receives that could take the same messages have the same number, and wait in one line.
    pub line: u64,
    pub caller: Caller,
    pub layout: Layout,
    pub terms: LeaseTerms,
    /// The token of its leases. Being random, it also picks the queue that is tried first.
    pub token: u32,
    pub arrived: Instant,
    pub hold: Duration,
    /// How many shards it has visited in this round, and the topic's count of news when the round began.
    pub visited: u32,
    pub news: u64,
    pub was_held: bool,
    /// It has asked the coordinator for what leases or dead letters need.
    pub has_told_coordinator: bool,
    /// The search for where the group begins, on a queue where it has no offset.
    pub start: Option<StartQuery>,
}

/// A request for a group's offset on a queue where it has none, so that the broker must work out where it begins.
pub struct StartQuery {
    pub key: QueueKey,
    pub group: Name,
    pub arrived: Instant,
    /// Whether this request may make the group known on the topic.
    pub may_join: bool,
    pub has_told_coordinator: bool,
    pub search: OriginSearch,
}

/// A request to copy a message to its group's retry topic or dead-letter topic. It runs on the session's shard.
pub struct SendBack {
    pub request: SendBackRequest,
    /// The limit that holds for this request: its own, or else its group's.
    pub retries_max: i32,
    pub caller: Caller,
    /// Set once the coordinator has been asked to create the copy's topic.
    pub topic_wait_ends: Option<Instant>,
}

/// A search in a queue's index or among its offsets.
pub enum Search {
    FirstStoreTime(QueueKey),
    /// A consumer may be asking where to begin, so the result is capped by that consumer's start limit, if it has one. For
    /// a plain search, call [`TimeSearch::find`].
    Offset(QueueKey, TimeSearch),
    /// The index entries of these offsets, as far as the queue has them.
    Entries(QueueKey, Range<QueueOffset>),
    Consumption(QueueKey, QueueOffset),
    /// For the broker's status. It goes through the index files from the first on, and then from shard to shard.
    OldestMessage {
        from: Position,
        oldest_ms: Option<i64>,
    },
}

/// A request for one message by its position. It begins on the session's shard, and ends on the owner of the message's queue.
pub struct Fetch {
    pub position: Position,
    pub caller: Caller,
    pub layout: Layout,
    /// Set if the message is for this member to consume, and not for the client that asks.
    pub consumer: Option<MemberId>,
}

/// A search for a topic's newest messages with a key. It visits every shard.
pub struct Lookup {
    pub topic: TopicId,
    pub caller: Caller,
    pub key: Box<str>,
    pub is_unique: bool,
    pub layout: Layout,
    pub search: keys::Search,
    /// By queue id. A segment can outlast some of its messages.
    pub min_offsets: Vec<QueueOffset>,
    pub step: LookupStep,
    /// The positions of messages whose key has the same hash, oldest first.
    pub candidates: Vec<Position>,
    /// How many more messages it may add.
    pub wanted: usize,
    pub examined: usize,
    pub found: Vec<u8>,
    /// What has been found counts as unread output from the first message on.
    pub unsent: Permit,
}

/// What a lookup does next.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LookupStep {
    /// It collects candidates from each shard's memory.
    Gather,
    /// It reads them. The last round was full, so there may be more in memory.
    ReadAndGather,
    ReadAndSearchFiles,
}
