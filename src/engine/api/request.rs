//! What a client can ask of the engine.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::lease::{AssignmentRequest, Handle, LeaseAction, ReceiveRequest};
use super::notice::{CallAnswer, MemberId};
use crate::engine::session::{Pool, ReplyTo, RequestId, SMALL_BYTES, Session};
use crate::log::Position;
use crate::message::{Layout, SendRequest};
use crate::metrics::Measure;
use crate::model::account_edit::AccountEdit;
use crate::model::broker::{BrokerEdit, MigrationStep};
use crate::model::{MessageQueue, Name, QueueOffset, RequestError, RetryPolicy};
use crate::runtime::Now;
use crate::security::{Caller, Principal};
use crate::state::change::{ConsumeMode, GroupRules, Start, TopicLabels};
use crate::state::members::Subscription;
use crate::state::{ConnectionId, Software, Target};

/// One request of a client. The front end has checked the names of groups and clients in it.
pub enum Request<'a> {
    /// Store a message or a batch. Success is a receipt, not a response.
    Send(SendRequest<'a>),
    /// Hand a reply to the client that waits for it, and then store it like any send.
    Reply(SendRequest<'a>),
    /// Add copies of another broker's messages to a queue. The response says how far its queue has been copied.
    Import(ImportRequest<'a>),
    Pull(PullRequest<'a>),
    Receive(ReceiveRequest<'a>),
    /// Acknowledge leases, or change their time.
    Settle(Vec<Handle<'a>>, LeaseAction),
    Offset(QueueName<'a>, OffsetRequest),
    /// The store time of a queue's first message.
    FirstStoreTime(QueueName<'a>),
    /// The first offset stored at or after a time or, with `is_upper`, the last stored at or before it. For a new
    /// consumer that asks where to begin, the answer is no later than the first message that it is owed.
    SearchOffset {
        queue: QueueName<'a>,
        time_ms: i64,
        is_upper: bool,
    },
    /// Up to `count` of a queue's index entries, from an offset on.
    IndexEntries {
        queue: QueueName<'a>,
        from: QueueOffset,
        count: usize,
    },
    /// How far each of a queue's readers has got with the message at this offset.
    Consumption(QueueName<'a>, QueueOffset),
    /// Have a group consume a message again later, or make a dead letter of it.
    SendBack(SendBackRequest),
    /// Decide the timer or the half message that has this id.
    Decide(Position, Decision),
    /// One message, by its position.
    Fetch(Position, Layout),
    /// Have one member of a group consume the message at a position, and tell how that went.
    ConsumeDirectly(Position, MemberId),
    Lookup(LookupRequest<'a>),
    DescribeTopic(&'a str, TopicQuery),
    /// Look at a group's offsets in these topics. With no topic named, look at all that the group reads.
    ScanGroup {
        group: Name,
        topics: Vec<&'a str>,
        query: GroupQuery,
    },
    BrokerStatus,
    /// The recent rates of one measure: on the whole broker, in a topic, or of one group there.
    Rates {
        measure: Measure,
        topic: Option<&'a str>,
        group: Option<Name>,
    },
    /// Ask one member of a group for its own account of its state.
    RunningInfo {
        member: MemberId,
        wants_stacks: bool,
    },
    /// A client's answer to a call from the broker. It gets no response.
    Answer(CallAnswer),
    Coordinator(CoordinatorRequest),
}

/// Who makes a request, and when.
pub struct RequestContext<'a> {
    pub session: &'a Arc<Session>,
    /// `None` if the client wants no response.
    pub id: Option<RequestId>,
    /// Who has signed the request, if there is access control.
    pub account: Option<&'a Arc<Principal>>,
    /// The size of the request's body as it was received. The request is charged for it.
    pub body_bytes: usize,
    /// How much more has been received already. It only helps to size a batch of sends.
    pub bytes_behind: usize,
    /// The error with which the session was resumed, if this request had to wait for the catalog.
    pub catalog_error: Option<&'a RequestError>,
    pub now: Now,
}

/// Why the engine did not take a request. Nothing comes of that request later.
#[derive(Debug)]
pub enum Declined {
    Failed(RequestError),
    /// Submit it again when the wait is over. The session's later requests must wait too, to keep their order.
    Blocked(Blocked),
}

/// What a request must wait for before the engine takes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blocked {
    /// [`Session::has_room`] with these arguments tells when the wait is over.
    Room { pool: Pool, is_small: bool },
    /// The account has sent as much as its quota allows, until about this time.
    Quota(Instant),
    /// A topic is being created or a namespace recorded. The shard resumes the session when that is done.
    Catalog,
}

impl From<RequestError> for Declined {
    fn from(error: RequestError) -> Declined {
        Declined::Failed(error)
    }
}

/// What a request costs beyond its own bytes, until it is answered.
const REQUEST_BYTES: usize = 256;

impl RequestContext<'_> {
    pub fn caller(&self) -> Caller {
        Caller(self.account.cloned())
    }

    pub fn check_room(&self, pool: Pool, bytes: usize) -> Result<(), Declined> {
        let is_small = bytes <= SMALL_BYTES;
        if !self.session.has_room(pool, is_small) {
            return Err(Declined::Blocked(Blocked::Room { pool, is_small }));
        }
        Ok(())
    }

    /// Admits a request that holds `bytes` of memory until it is answered.
    pub fn admit(&self, pool: Pool, bytes: usize) -> Result<ReplyTo, Declined> {
        self.check_room(pool, bytes)?;
        Ok(ReplyTo { permit: self.session.permit(pool, REQUEST_BYTES + bytes), request: self.id })
    }
}

/// Names one queue of this broker.
#[derive(Clone, Copy, Debug)]
pub struct QueueName<'a> {
    pub topic: &'a str,
    pub queue_id: u32,
}

/// Brings over messages that follow each other in a queue of RocketMQ's. One that repeats an earlier import changes nothing.
pub struct ImportRequest<'a> {
    pub queue: QueueName<'a>,
    /// The copier's name for RocketMQ's queue.
    pub source: &'a str,
    /// The offset of the first message there. With `None`, the request only asks how far the source has been copied.
    pub from: Option<QueueOffset>,
    /// As a pull returns them.
    pub messages: &'a [u8],
    /// The messages keep their offsets and store times, which they can only do before the cut-over.
    pub keeps_places: bool,
}

/// Asks for the messages of one queue from an offset on.
pub struct PullRequest<'a> {
    pub group: &'a str,
    pub queue: QueueName<'a>,
    pub offset: QueueOffset,
    pub messages_max: usize,
    pub bytes_max: usize,
    /// An offset to commit for the group on the way.
    pub commit: Option<QueueOffset>,
    /// How long the pull may wait for a message.
    pub hold: Duration,
    pub filter: PullFilter<'a>,
    pub layout: Layout,
    pub client: ClientKey,
}

/// Which messages a pull is for.
#[derive(Clone, Copy, Debug)]
pub enum PullFilter<'a> {
    Own {
        kind: &'a str,
        expression: &'a str,
    },
    /// The subscription in the consumer's heartbeat, at this version or later.
    FromHeartbeat {
        version: i64,
    },
}

/// Tells one client's requests from another's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ClientKey {
    Connection(ConnectionId),
    /// For a client that spreads its requests over several connections.
    Host(IpAddr),
}

/// Asks for one of a queue's ends, or reads or sets a group's offset in it.
pub enum OffsetRequest {
    Min,
    Max(ClientKey),
    /// If the group has no offset, it is told where to begin, unless `only_stored` is set.
    Query {
        group: Name,
        only_stored: bool,
    },
    /// `may_be_tool` is false if only a consumer can have made the request.
    Commit {
        group: Name,
        offset: QueueOffset,
        may_be_tool: bool,
    },
}

/// Hands back a message that a consumer has failed on.
pub struct SendBackRequest {
    pub position: Position,
    pub group: Name,
    /// The delay level of the retry. 0 leaves it to the broker, and less asks for a dead letter.
    pub level: i64,
    /// `None` takes the group's limit.
    pub retries_max: Option<i32>,
    /// The message's unique key or offset id, as the consumer has it.
    pub message_id: Option<Box<str>>,
}

/// A client's word on a pending message. It counts only if the message itself bears out these fields.
pub enum Decision {
    EndTransaction {
        group: Name,
        state_offset: QueueOffset,
        verdict: Verdict,
    },
    /// Takes a timer back before it fires.
    Recall {
        topic: Name,
        handle: Box<str>,
    },
}

/// What a producer says of its transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Commit,
    Rollback,
    /// The producer does not know yet, and will be asked again.
    Unknown,
}

/// Asks for the newest messages of a topic that have a key.
pub struct LookupRequest<'a> {
    pub topic: &'a str,
    pub key: &'a str,
    /// Only the unique key counts, and not the keys that the producer chose.
    pub is_unique: bool,
    pub store_times_ms: RangeInclusive<i64>,
    pub messages_max: usize,
    pub layout: Layout,
}

/// What to tell of a topic.
pub enum TopicQuery {
    /// Each queue's ends.
    Stats,
    /// The groups that read it.
    Groups,
    /// Its queues, its groups and its resize.
    Status,
    /// For another broker of the topic: since when this reader, or every reader, has been known here.
    Readers(Option<Name>),
}

/// What to do with a group's offsets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GroupQuery {
    /// Tell how far the group is on each queue.
    Progress,
    /// Tell that of every group, on every topic or on those with the label `order`. The scan's own group means nothing.
    AllProgress { only_ordered: bool },
    /// Tell that with its members and its faults.
    Status,
    /// Log the group's faults, and tell nothing.
    HealthCheck,
    /// Move the offset of one queue, or of all. Without `may_skip` an offset only moves back.
    Reset { to: ResetTarget, queue: Option<u32>, may_skip: bool },
}

/// Where a reset puts a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ResetTarget {
    Time(i64),
    End,
    Offset(QueueOffset),
}

/// A request that the coordinator serves from its own state.
pub enum CoordinatorRequest {
    /// Makes the updates in order, and stops at the first that fails.
    UpdateTopics(Vec<TopicUpdate>, Caller),
    DeleteTopic(Name),
    UpdateGroups(Vec<(GroupRules, Option<RetryPolicy>)>),
    EditAccount(Box<AccountEdit>),
    EditBroker(BrokerEdit),
    Migrate(Box<MigrationStep>),
    DeleteGroup {
        group: Name,
        with_offsets: bool,
    },
    Heartbeat(Heartbeat),
    /// Takes the session out of a consumer group, a producer group or both.
    Unregister {
        consumers: Option<Name>,
        producers: Option<Name>,
    },
    /// The client ids among which a group's consumers share the queues.
    MemberIds(Name),
    Assignment(AssignmentRequest),
    SetConsumeMode(ConsumeMode),
    /// The connections of a consumer group, and of a producer group.
    Consumers(Name),
    Producers(Name),
    AllProducers,
    Lock(LockRequest),
    Unlock(LockRequest),
    /// The latency of each stage over the last stretch of this length.
    Latency(Duration),
}

impl From<CoordinatorRequest> for Request<'_> {
    fn from(request: CoordinatorRequest) -> Self {
        Request::Coordinator(request)
    }
}

/// Creates a topic or changes it. The front end has checked that its counts are within the limits of a topic.
pub struct TopicUpdate {
    pub name: Name,
    /// A count of 0 hides those queues from the route.
    pub target: Target,
    pub kind: TopicUpdateKind,
    /// With no message type, the old one stays. An empty one takes it away.
    pub labels: Option<TopicLabels>,
    /// `None` leaves it as it is, and `Some(None)` gives the topic the broker's.
    pub retention: Option<Option<Duration>>,
}

/// What an update may do beside setting the topic's queue counts.
#[derive(Clone, Copy)]
pub enum TopicUpdateKind {
    /// Creates the topic if need be, and sets its permission.
    Put {
        perm: u8,
    },
    /// The topic must exist.
    Resize,
    /// The topic must exist, and keeps its counts.
    Edit {
        perm: Option<u8>,
    },
    CreateOrdered {
        slots: u32,
    },
}

/// A client's list of the groups that it is in. Clients repeat it every 30 s.
pub struct Heartbeat {
    pub client_id: Name,
    pub software: Software,
    /// The layout in which its producers are shown a half message.
    pub layout: Layout,
    pub producer_groups: Vec<Name>,
    pub consumers: Vec<ConsumerHeartbeat>,
    /// The client has left its subscriptions out, because they have not changed.
    pub omits_subscriptions: bool,
}

/// A heartbeat's entry for one consumer group.
pub struct ConsumerHeartbeat {
    pub group: Name,
    pub is_broadcast: bool,
    /// The application pulls, rather than being called.
    pub is_active: bool,
    pub start: Start,
    pub subscriptions: Vec<Subscription>,
}

/// Takes or gives up the locks that let one member of a group consume queues in order.
pub struct LockRequest {
    pub group: Name,
    pub client_id: Name,
    pub queues: Vec<MessageQueue>,
}

/// The names that a request uses, and the namespace in which its client has made it.
pub struct NamespaceUse<'a> {
    pub namespace: &'a str,
    pub topic: Option<&'a str>,
    pub groups: Vec<String>,
    pub access: NamespaceAccess,
}

/// What a request does with the names in it. That decides whether its namespace gets those that no other has.
#[derive(Clone, Copy)]
pub enum NamespaceAccess {
    Inspect,
    /// It sends or pulls.
    Use,
    /// It is a heartbeat, which creates its groups.
    Join,
}
