//! The messages that shards send to each other, to the coordinator and to the scheduler.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use tokio::sync::oneshot;

use super::batch::AppendBatch;
use super::reads::Read;
use super::scans::{GroupProgressScan, MetricsScan, TopicScan};
use crate::cluster::OtherReaders;
use crate::engine::api::{
    AssignmentRequest, Call, CallAnswer, CoordinatorRequest, Decision, LeaseAction, LeaseId, MemberId,
    OffsetRequest, Outbound, Question, Response,
};
use crate::engine::session::{Permit, ReplyTo};
use crate::log::{Expiry, Position, QueueKey, TopicId};
use crate::metrics::{Count, Flow};
use crate::model::{Name, QueueOffset, RequestError, Result, Route};
use crate::security::{Caller, Principal};
use crate::state::ConnectionId;
use crate::state::change::Resource;

/// What one shard tells another, or itself.
pub enum ShardMessage {
    // To the owner of a queue.
    Append(AppendBatch),
    Read(Box<Read>),
    Import(Box<Import>),
    Offset(OffsetJob),
    MemberOffsets(MemberOffsets),
    Settle(Box<Settlement>),
    /// To the shard on which a topic's receives wait: there may be something for them.
    WakeReceives(TopicId),
    // To every shard. A scan visits one after another, and a fan-out goes to all at once.
    TopicScan(Box<TopicScan>),
    MetricsScan(Box<MetricsScan>),
    Fanout(FanoutId, Fanout),
    // To the first shard.
    Coordinator(Box<CoordinatorMessage>),
    Scheduler(Box<SchedulerMessage>),
    Inquiry(Box<Inquiry>),
    // To the shard of a session.
    Outbound(Outbound),
    /// The topic or the namespace that the session's next request needs is there now, or could not be made.
    Resume(Permit, Option<RequestError>),
}

/// A question from a thread that is no shard.
pub struct Inquiry {
    pub question: Question,
    pub account: Option<Arc<Principal>>,
    pub reply: oneshot::Sender<Result<Response>>,
}

/// An import on its way to the owner of its queue, who decides whether it is the next one.
pub struct Import {
    pub reply_to: ReplyTo,
    pub key: QueueKey,
    pub source: Name,
    /// The messages' offsets in the source. With `None`, it only asks how far that has been copied.
    pub offsets: Option<Range<QueueOffset>>,
    pub keeps_places: bool,
    pub records: Vec<u8>,
}

/// A client's request about the offsets of one queue.
pub struct OffsetJob {
    pub reply_to: ReplyTo,
    pub key: QueueKey,
    pub request: OffsetRequest,
    /// False for an account that can only watch the group, and so must not make it known on the topic.
    pub may_join: bool,
}

/// A client's word on some leases. It goes from one owner to the next, and each commits its part before it goes on.
pub struct Settlement {
    pub reply_to: ReplyTo,
    /// Those that are left, in order.
    pub leases: Vec<LeaseId>,
    pub action: LeaseAction,
    /// The token that hidden leases get.
    pub token: u32,
    /// The answer, as far as it is known.
    pub outcome: Result<Response>,
}

/// How far a broadcast member is, on queues of one shard.
pub struct MemberOffsets {
    pub reader: Name,
    pub offsets: Vec<(QueueKey, QueueOffset)>,
    /// Only a pull gives a member its first offset on a queue, because only a pull can be moved back to its origin.
    pub may_add: bool,
}

/// Pairs a fan-out with the shards' reports that they have done their parts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct FanoutId(pub u64);

/// A change that takes a record from the owner of each queue, before the catalog's own record.
#[derive(Clone)]
pub enum Fanout {
    /// The topic is being deleted, so each of its queues gets a tombstone.
    Tombstones(TopicId),
    /// Retention is about to drop the messages below these offsets.
    MinOffsets(Arc<[(QueueKey, QueueOffset)]>),
    /// The messages below these offsets are about to leave the disk, and are in the tier.
    LocalOffsets(Arc<[(QueueKey, QueueOffset)]>),
    /// These queues are about to enter the route, so the groups get offsets on them.
    Open { topic: TopicId, queues: Range<u32>, groups: Arc<[Name]> },
    /// These queues get no more messages.
    Close { topic: TopicId, queues: Range<u32> },
    /// These queues are about to leave the route. See [`crate::state::resize::Step::Retire`].
    Retire { topic: TopicId, queues: Range<u32>, readers: Arc<[Name]> },
    /// An operator sets these offsets, for each of the readers.
    Reset(Arc<[Name]>, Arc<[(QueueKey, QueueOffset)]>),
    /// All of a group's offsets go, with those of its broadcast members.
    ForgetGroup(Name),
    /// The offsets of these broadcast members go.
    ForgetMembers(Arc<BTreeSet<Name>>),
}

/// What the shards tell the coordinator.
pub enum CoordinatorMessage {
    // On behalf of a client.
    Request(ReplyTo, CoordinatorRequest),
    Rates(ReplyTo, Flow),
    /// With the store time of the oldest message, which the shards have found first.
    BrokerStatus(ReplyTo, Option<i64>),
    Call(Callee, Call, OnAnswer),
    Answered(Permit, CallAnswer),
    /// A session that has sent a heartbeat is closed.
    Closed(ConnectionId),
    /// A send names a topic that does not exist. Its session is resumed once that is settled.
    EnsureTopic {
        permit: Permit,
        name: Name,
        queues: u32,
        creator: Caller,
    },
    /// A namespace uses these topics and groups for the first time. Its session is resumed once that is settled.
    ClaimNamespace {
        permit: Permit,
        namespace: Name,
        resources: Vec<Resource>,
    },

    // On the shards' own behalf.
    /// For a dead letter or the like. Whoever needs the topic watches the catalog.
    CreateSystemTopic(Name),
    /// A receive needs a format level that has leases. It watches the catalog.
    RaiseFormatLevel(u32),
    /// The outside name servers have said which brokers have the topic of an assignment.
    RouteFound(ReplyTo, AssignmentRequest, Result<Route>),
    /// A group without a subscription has asked where to begin. Whoever needs its origin watches the consumers.
    NewReader {
        topic: Name,
        group: Name,
    },
    /// The topic's other brokers have said what they know of one reader, or of all.
    NeighboursAnswered {
        topic: Name,
        reader: Option<Name>,
        others: OtherReaders,
    },
    /// One shard has logged its part.
    FanoutDone(FanoutId),
    TopicScanned(Box<TopicScan>),
    GroupScanned(ReplyTo, GroupProgressScan),
    MetricsScanned(Box<MetricsScan>),
    /// A shard's message counts and latencies of the last second.
    Counted(Vec<(Flow, u64)>, Vec<Count>),
    /// How many messages have expired on a shard before a group had read them, by group and topic.
    ExpiredUnread(Vec<((Name, TopicId), u64)>),
    /// No pending message lies below the log's new start any more.
    Expire(Expiry),
}

/// The client that a call is for.
pub enum Callee {
    Member(MemberId),
    /// By client id.
    Producer(Name),
}

/// What the coordinator does with the answer to a call.
pub enum OnAnswer {
    /// It notes how far this broadcast member has consumed the topic.
    NoteProgress(TopicId, MemberId),
    /// It passes the answer on to the tool that asked.
    Relay(ReplyTo),
    /// The requester has its reply, so this shard may store it.
    Store(usize, AppendBatch),
}

/// What the shards tell the scheduler.
pub enum SchedulerMessage {
    Decide(ReplyTo, DecisionJob),
    /// Releases that have committed: the id of each pending message, and the position of its release.
    Released(Vec<(Position, Position)>),
    /// The log did not take the release of this pending message.
    NotReleased(Position, RequestError),
}

/// A client's decision on one pending message.
pub struct DecisionJob {
    pub id: Position,
    pub decision: Decision,
    pub caller: Caller,
    pub deadline: Instant,
}
