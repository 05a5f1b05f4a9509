//! What the engine answers when a request succeeds.

use std::net::SocketAddr;
use std::ops::Range;
use std::time::Duration;

use hdrhistogram::Histogram;
use postcard::ser_flavors::Size;
use serde::Serialize;
use smallvec::SmallVec;

use super::lease::{Assignment, Grant, LeaseId, Received};
use crate::engine::session::RequestId;
use crate::log::{Entry, Position, Space};
use crate::metrics::Reading;
use crate::model::{
    GroupReport, KnownReader, LatencyReport, MessageQueue, Name, QueueOffset, QueueProgress, QueueStats,
    TopicStatus,
};
use crate::state::Software;
use crate::state::change::Start;
use crate::state::members::Subscription;

/// The result of one request other than a send.
#[derive(Debug)]
pub enum Response {
    /// The request has taken effect, and there is nothing more to say.
    Done,
    Pulled(Pulled),
    Received(Received),
    /// The leases have a new time, and a new token.
    Hidden(Grant),
    /// The dead letter of this lease's message is stored. Only the broker's own session gets this.
    DeadLetterStored(LeaseId),
    Assignment(Assignment),
    Offset(QueueOffset),
    /// `None` if the queue is empty.
    StoreTime(Option<i64>),
    /// One message, in the layout that was asked for.
    Message(Vec<u8>),
    /// The messages that a lookup has found, and how far the log was committed at that time.
    Found {
        messages: Vec<u8>,
        committed: Position,
        time_ms: i64,
    },
    /// A pending message with this unique key has been dropped.
    Dropped {
        unique_key: String,
    },
    /// The heartbeat counts, but the next one must list the subscriptions.
    SubscriptionsWanted,
    MemberIds(Vec<String>),
    /// The queues whose locks the client now holds.
    Locked(Vec<MessageQueue>),
    /// The offsets that a reset has set.
    OffsetsReset(Vec<(MessageQueue, QueueOffset)>),
    /// Another client's answer, passed on as it came.
    Relayed(Vec<u8>),
    Consumers(Box<ConsumerGroupInfo>),
    Producers(Vec<ClientInfo>),
    /// Each producer with one of its groups, and the time of its last heartbeat.
    AllProducers(Vec<(Name, ClientInfo, i64)>),
    IndexEntries {
        held: Range<QueueOffset>,
        entries: Vec<Entry>,
    },
    /// With our address, as the client knows it.
    AllProgress(Vec<TopicProgress>, SocketAddr),
    /// The rate is that of the last minute. It is `None` if there was no room to measure it.
    TopicStats {
        queues: Vec<(MessageQueue, QueueStats)>,
        per_second: Option<f64>,
    },
    Groups(Vec<Name>),
    TopicStatus(Box<TopicStatus>),
    Readers(Vec<KnownReader>),
    /// By reader.
    Consumption(Vec<(Name, Consumption)>),
    GroupProgress {
        queues: Vec<(MessageQueue, QueueProgress)>,
        per_second: f64,
    },
    GroupStatus(Box<GroupReport>),
    BrokerStatus(Box<BrokerStatus>),
    /// Over the last minute, hour and day.
    Rates([Reading; 3]),
    Latency(LatencyReport),
}

impl Response {
    /// About how much memory it takes, whether as it is or encoded.
    pub fn weight_bytes(&self) -> usize {
        match self {
            Response::Pulled(Pulled { buffer: bytes, .. })
            | Response::Received(Received { messages: bytes, .. })
            | Response::Message(bytes)
            | Response::Found { messages: bytes, .. }
            | Response::Relayed(bytes) => bytes.capacity().max(ROW_BYTES),
            Response::MemberIds(ids) => weigh(ids),
            Response::Assignment(it) => weigh(&it.queues) + it.queues.len() * it.topic.len(),
            Response::Hidden(_) | Response::DeadLetterStored(_) => ROW_BYTES,
            Response::Groups(names) => weigh(names),
            Response::Locked(queues) => weigh(queues),
            Response::OffsetsReset(queues) => weigh(queues),
            Response::Consumers(group) => weigh(&group.members) + 2 * weigh(&group.subscriptions),
            Response::Producers(clients) => weigh(clients),
            Response::AllProducers(clients) => weigh(clients),
            Response::IndexEntries { entries, .. } => ROW_BYTES * (1 + entries.len()),
            Response::AllProgress(all, _) => {
                ROW_BYTES + all.iter().map(|it| weigh(&it.queues)).sum::<usize>()
            }
            Response::TopicStats { queues, .. } => weigh(queues),
            Response::TopicStatus(it) => weigh(&it.queues) + weigh(&it.groups) + weigh(&it.blockers),
            Response::Consumption(readers) => weigh(readers),
            Response::Readers(readers) => weigh(readers),
            Response::GroupProgress { queues, .. } => weigh(queues),
            Response::GroupStatus(it) => weigh(&it.members) + weigh(&it.queues) + weigh(&it.faults),
            Response::Done | Response::SubscriptionsWanted | Response::Dropped { .. } => ROW_BYTES,
            Response::Offset(_) | Response::StoreTime(_) => ROW_BYTES,
            Response::BrokerStatus(_) => 64 << 10,
            Response::Rates(_) | Response::Latency(_) => ROW_BYTES,
        }
    }
}

/// What a response, or a row in one, takes beside its text.
const ROW_BYTES: usize = 256;

/// Serialising the rows counts all the text in them, however deep it lies. Nothing is written.
fn weigh<T: Serialize>(rows: &[T]) -> usize {
    let text_bytes = postcard::serialize_with_flavor(rows, Size::default()).expect("rows are plain data");
    ROW_BYTES * (1 + rows.len()) + text_bytes
}

/// Tells a sender that its message or batch is stored. An ordinary one owns no memory on the heap.
#[derive(Debug)]
pub struct Receipt {
    pub request: RequestId,
    pub queue_id: u32,
    /// The offset of the first message.
    pub queue_offset: QueueOffset,
    /// The position of each message in the log.
    pub physical_offsets: SmallVec<[u64; 2]>,
    /// A batch has none.
    pub unique_key: Option<SmallVec<[u8; 64]>>,
    /// A timer can be recalled with this.
    pub recall_handle: Option<Box<str>>,
}

/// The result of a pull.
#[derive(Debug)]
pub struct Pulled {
    pub status: PullStatus,
    /// Where the next pull should begin.
    pub next: QueueOffset,
    pub min_offset: QueueOffset,
    pub max_offset: QueueOffset,
    /// Empty, or [`Pulled::HEADROOM_BYTES`] of padding and then the messages, in the layout that was asked for.
    pub buffer: Vec<u8>,
}

impl Pulled {
    /// A front end can put its header here, and so send the messages without copying them again.
    pub const HEADROOM_BYTES: usize = 256;

    pub fn messages(&self) -> &[u8] {
        self.buffer.get(Pulled::HEADROOM_BYTES..).unwrap_or_default()
    }
}

/// How a pull has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PullStatus {
    Found,
    NoNewMessage,
    /// The pull has passed only messages that it does not want. The client should pull again at once.
    NoMatchedMessage,
    /// The offset is outside the queue, or has been reset.
    OffsetMoved,
}

/// How far one reader has got with one message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Consumption {
    Waiting,
    /// A pull has returned it, and the reader's offset has not passed it yet.
    Pulled,
    /// It has been delivered this often, and is not acknowledged yet.
    Leased(u32),
    Consumed,
}

/// The members of a consumer group that are online, and what they read.
#[derive(Debug)]
pub struct ConsumerGroupInfo {
    pub members: Vec<ClientInfo>,
    pub subscriptions: Vec<Subscription>,
    /// The application of the newest member pulls, rather than being called.
    pub is_active: bool,
    pub is_broadcast: bool,
    pub start: Start,
}

/// How far one group is on the queues of one topic.
#[derive(Debug)]
pub struct TopicProgress {
    pub group: Name,
    pub queues: Vec<(MessageQueue, QueueProgress)>,
    pub per_second: f64,
}

/// One connection of a client, as tools list it.
#[derive(Debug, Serialize)]
pub struct ClientInfo {
    pub client_id: Name,
    pub address: SocketAddr,
    pub software: Software,
}

/// The broker's figures for tools.
#[derive(Debug)]
pub struct BrokerStatus {
    /// False once the log has failed.
    pub is_active: bool,
    pub uptime: Duration,
    pub started_ms: i64,
    pub stored: MessageCounts,
    pub stored_bytes: u64,
    pub pulled: MessageCounts,
    /// The pulls that got messages, and those that got none.
    pub full_pulls: MessageCounts,
    pub empty_pulls: MessageCounts,
    /// In microseconds, over the last minute.
    pub send_latencies: Histogram<u64>,
    pub pull_latencies: Histogram<u64>,
    pub unsynced_bytes: u64,
    /// The store time of the oldest retained message.
    pub oldest_ms: Option<i64>,
    pub space: Space,
    /// From the log's start to its committed position.
    pub retained: Range<Position>,
    pub timers: usize,
    pub half_messages: usize,
}

/// One measure over all topics.
#[derive(Debug)]
pub struct MessageCounts {
    /// Over the last ten seconds, minute and ten minutes.
    pub per_second: [f64; 3],
    /// The count now, and as it was when today and yesterday began.
    pub totals: [u64; 3],
}
