//! Every kind of metadata record, which is a record that holds no message. A record states an outcome, never a request.
//!
//! A payload is its fields in order, in the `postcard` encoding, and the record's envelope names the topic. All of this
//! is stored data: a kind's number, fields and meaning never change.
//!
//! To store something new:
//! - Add a kind with an unused number to the family of its owner, below.
//! - Raise [`FORMAT_LEVEL`], and return the new level from [`CatalogChange::format_level`] if the kind is the catalog's.
//!   That level must be logged before the first such record, so that an older release refuses the log instead of
//!   misreading it.
//! - Handle the kind in its owner's `apply`, and write it in its owner's `snapshot` so that checkpoints keep it. Write it
//!   there only once it has been set: a checkpoint must not hold a kind above its log's level.
//! - If it rests on another record, as a group's rules rest on the group, make the coordinator's `Context::stage` log that
//!   one first, and make `state/repair/` provide it when damage has taken it.
//! - If its size can vary, count it in the catalog's weight, and call `Context::check_memory` before staging it.
//! - Give it a name in `kerolox log dump`, a row in `docs/internals/format.md` and a sample in `tests/formats/`.

use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::clock::ClockChange;
use super::topic::Topic;
use crate::log::tier::ExtentChange;
use crate::log::{ApplyError, Epoch, Position, Record, TopicId, record};
use crate::model::account::AccountRecord;
use crate::model::broker::{BrokerSettings, Migration};
use crate::model::{Name, QueueOffset, RetryPolicy};

/// The highest level whose kinds this release knows.
pub const FORMAT_LEVEL: u32 = 2;
/// The level of a new log. It rises when a record of a higher level is first needed.
pub const FIRST_FORMAT_LEVEL: u32 = 1;

/// Defines the enum of one owner's records, with `encode` and `decode`. Each row is `kind => Variant(Payload)`.
macro_rules! changes {
    ($(#[$doc:meta])* $family:ident { $($(#[$variant_doc:meta])* $kind:literal => $variant:ident($payload:ty),)* }) => {
        $(#[$doc])*
        // A change serializes as its payload alone, which is how `kerolox log dump` prints most kinds.
        #[derive(Clone, Debug, PartialEq, Eq, Serialize)]
        #[serde(untagged)]
        pub enum $family {
            $($(#[$variant_doc])* $variant($payload),)*
        }

        impl $family {
            /// Appends this as an unsealed record.
            pub fn encode(&self, topic: TopicId, out: &mut Vec<u8>) {
                match self {
                    $($family::$variant(payload) => encode(out, $kind, topic, payload),)*
                }
            }

            /// `None` if the record's kind is not of this family.
            pub fn decode(record: &Record) -> Result<Option<$family>, ApplyError> {
                Ok(match record.kind {
                    $($kind => Some($family::$variant(decode(record)?)),)*
                    _ => None,
                })
            }
        }
    };
}

changes! {
    /// The records that the catalog owns.
    CatalogChange {
        2 => Epoch(Epoch),
        3 => FormatLevel(u32),
        /// The log below this position has left the disk. Every queue's new min offset or local offset was logged first.
        4 => LogStart(Position),
        5 => Topic(Topic),
        /// The intent to delete a topic, which is no longer served.
        6 => TopicDeleting(()),
        /// Every queue of the topic has its tombstone. In a checkpoint, this stands for the highest id that was ever
        /// used.
        7 => TopicDeleted(()),
        8 => Group(Group),
        9 => Subscription(SubscriptionChange),
        10 => Lock(Lock),
        11 => GroupRules(GroupRules),
        /// Deletes a group's settings, rules and subscriptions. Its offsets are deleted by records of their own.
        12 => GroupDeleted(Name),
        13 => TopicLabels(TopicLabels),
        /// See [`record::KIND_VOID`].
        14 => Void(()),

        // Format level 2.
        15 => Origin(OriginChange),
        16 => MixedFilters(MixedFilters),
        17 => Presence(Presence),
        18 => Namespace(NamespaceClaim),
        19 => ConsumeMode(ConsumeMode),
        20 => RetryPolicy(RetryPolicyChange),
21 => Account(AccountChange),
/// The account that has created the topic, and against whose quota it counts.
22 => TopicCreator(Name),
23 => BrokerSettings(BrokerSettings),
24 => Migration(Migration),
/// The topic's own retention in milliseconds, or with `None` the broker's.
25 => TopicRetention(Option<u64>),
/// `None` says that the log no longer has a tier.
26 => Tier(Option<ExtentChange>),
    }
}

changes! {
    /// The records that one queue owns.
    QueueChange {
        64 => Offset(Offset),
        /// Retention has dropped the queue's messages below this offset.
        65 => MinOffset(QueueBound),
        /// The last record of a queue whose topic is being deleted. It removes the queue and its consumer offsets.
        66 => Tombstone(QueueBound),
        /// Only in checkpoints, where it stands for all of the queue's messages so far.
        67 => Summary(Summary),
        /// The end of a queue that a shrink has stopped writing to.
        68 => Close(QueueBound),
        /// Concerns all the queues of an ordered topic, which one shard owns.
        69 => Cut(Cut),
        70 => OffsetDeleted(OffsetDeleted),
        /// A repair has given these offsets up. If they reach beyond the queue's max offset, they raise it.
        71 => Lost(Lost),

        // Format level 2.
        72 => Reset(Reset),
        73 => Leases(LeaseChange),
/// A queue that holds no message goes on at this offset, as the queue that it is copied from does.
74 => Begin(QueueBound),
75 => Imported(Imported),
/// The queue's messages below this offset have left the disk, and are read from the tier.
76 => LocalOffset(QueueBound),
    }
}

changes! {
    /// The records that the scheduler owns, apart from the pending messages themselves.
    PendingChange {
        /// The message with this id was recalled or rolled back, or its topic is gone.
        35 => Dropped(Position),
        36 => Checked(Checked),
        /// `Timers` and `Halves` occur only in checkpoints, where they list the pending messages.
        37 => Timers(Vec<Listed>),
        38 => Halves(Vec<Listed>),

        // Format level 2.
        39 => Clock(ClockChange),
40 => Charge(Charge),
    }
}

/// What a consumer group's members have said about the group, in their heartbeats and lock requests.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Group {
    pub name: Name,
    pub is_broadcast: bool,
    pub start: Start,
    /// The members ask for queue locks, so the group is orderly.
    pub takes_locks: bool,
}

/// What an operator has set for a group.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GroupRules {
    pub group: Name,
    pub may_consume: bool,
    pub may_broadcast: bool,
    /// The members are told when another member joins or leaves.
    pub is_notified: bool,
    pub retries_max: i32,
    /// The queue count with which the retry topic is created.
    pub retry_queues: u32,
    /// The group's leases keep the order within each message group.
    pub is_orderly: bool,
    /// It has no effect, and is kept for tools to read back.
    pub starts_at_min: bool,
}

impl GroupRules {
    pub const RETRIES_DEFAULT: i32 = 16;

    pub fn default_for(group: Name) -> GroupRules {
        GroupRules {
            group,
            may_consume: true,
            may_broadcast: true,
            is_notified: true,
            retries_max: GroupRules::RETRIES_DEFAULT,
            retry_queues: 1,
            is_orderly: false,
            starts_at_min: true,
        }
    }
}

/// The settings of a topic that the engine does not use.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TopicLabels {
    /// It has no effect, and is kept for tools to read back.
    pub order: bool,
    /// The one type of message that gRPC producers may send, by RocketMQ's name for it. `None` and `MIXED` allow all.
    pub message_type: Option<Name>,
}

/// Where a group asks to begin on a queue for which it has no offset.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Start {
    #[default]
    Last,
    First,
    Timestamp,
}

/// Sets a group's subscription to a topic, or with `None` removes it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SubscriptionChange {
    pub group: Name,
    /// By name, because the topic need not exist.
    pub topic: Name,
    pub subscription: Option<LoggedSubscription>,
}

/// Which messages of a topic a group wants.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LoggedSubscription {
    /// `TAG` or `SQL92`.
    pub kind: Name,
    pub expression: Name,
    /// Clients raise it when they change the subscription. Among a group's members, the highest wins.
    pub version: i64,
    /// The topic's id and read count when the group first subscribed, or `TopicId::NONE` if there was no topic. Only a
    /// node of format level 1 reads this field. Later levels use the [`Origin`].
    pub found: (TopicId, u32),
}

/// Sets a reader's origin on a topic, or with `None` removes it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OriginChange {
    /// By name, because the topic need not exist.
    pub topic: Name,
    /// A clustering group, or one member of a broadcast group: see [`super::reader`].
    pub reader: Name,
    pub origin: Option<Origin>,
}

/// A reader's *origin* on a topic is the moment at which the broker first learned that the reader consumes the topic.
/// The reader is owed every message that was stored since then. [`super::start`] has the rules that follow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin {
    /// The end of this broker's log, and the time on its clock, at that moment.
    pub position: Position,
    pub time_ms: i64,
    /// The earlier time at which another broker of the topic came to know the reader, if one did.
    pub elsewhere_ms: Option<i64>,
    /// The reader does not say where it wants to begin, so it may want older messages too.
    pub chooses_start: bool,
    /// When a broadcast member went offline. It is forgotten once it has been away for the retention time.
    pub left_ms: Option<i64>,
}

/// The filters of a group whose members have different ones on a topic, or had lately. An empty list says that the
/// members agree again.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MixedFilters {
    pub group: Name,
    pub topic: Name,
    pub filters: Vec<FilterText>,
}

/// A filter as the client wrote it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct FilterText {
    /// `TAG` or `SQL92`.
    pub kind: Name,
    pub expression: Name,
}

/// Whether a group has members. After a restart it tells the broker whom to expect back.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Presence {
    pub group: Name,
    pub has_members: bool,
}

/// A topic or a group belongs to the first `namespaceV2` that used it, until it is deleted.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NamespaceClaim {
    pub resource: Resource,
    pub namespace: Name,
}

/// A topic or a group, by name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Resource {
    Topic(Name),
    Group(Name),
}

/// How the members of a group consume a topic, if they leave it to the broker to assign their queues.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ConsumeMode {
    pub group: Name,
    pub topic: Name,
    /// Otherwise they pull.
    pub uses_leases: bool,
}

/// Sets how long a group's gRPC push consumers wait before each retry. `None` leaves that to the delay levels.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RetryPolicyChange {
    pub group: Name,
    pub policy: Option<RetryPolicy>,
}

/// Defines an account, or with `None` deletes it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AccountChange {
    pub name: Name,
    pub account: Option<Arc<AccountRecord>>,
}

/// Says how far one of RocketMQ's queues has been copied into this one. It follows the copies in their frame, so both
/// commit or neither does.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Imported {
    pub queue: u32,
    /// The copier's name for RocketMQ's queue.
    pub source: Name,
    /// The first offset there that has not been copied.
    pub next: QueueOffset,
    /// The copies keep their store times, but retention counts from this time.
    /// It has a fixed size, so that the log can read it as the record's trailer.
    #[serde(with = "postcard::fixint::be")]
    pub copied_ms: i64,
}

/// Counts pending messages against an account's quota.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Charge {
    pub account: Name,
    /// A checkpoint lists the messages. In the log the list is empty, and means the message in the record before.
    pub ids: Vec<Position>,
}

/// Says which member of an orderly group holds a queue's lock. When the lock expires is not logged.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lock {
    pub queue: u32,
    pub group: Name,
    /// The holder's client id, or `None` if the lock is free.
    pub holder: Option<Name>,
}

/// A committed consumer offset: the next message that a reader will consume. Here and in the next two records, `group`
/// is the name of a [reader](super::reader).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Offset {
    pub queue: u32,
    pub group: Name,
    pub offset: QueueOffset,
}

/// Says that an operator has reset an offset, and that a consumer may not have heard of it yet. An `offset` of `None`
/// ends the reset.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reset {
    pub queue: u32,
    pub group: Name,
    pub offset: Option<QueueOffset>,
}

/// Changes a group's [window](super::leases) on a queue, and sets the group's offset there.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LeaseChange {
    pub queue: u32,
    pub group: Name,
    /// The window's id, and its `next` before this change. That is `None` if no lease was open.
    pub window: u32,
    pub after: Option<QueueOffset>,
    /// The first message that the group has not been handed, and the first that it is not done with.
    pub next: QueueOffset,
    pub offset: QueueOffset,
    /// A lease of `None` says that the group is done with the message.
    pub leases: Vec<(QueueOffset, Option<Lease>)>,
}

/// Hides one message from its group for a time. A message that only waits for its turn has no attempts and no token.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lease {
    pub until_ms: i64,
    /// A random number that only the current handle has.
    pub token: u32,
    /// How often the message has been delivered.
    pub attempts: u32,
    /// A hash of the message's group, which is RocketMQ's sharding key.
    pub message_group: u32,
    /// Whom the message is for, or 0. While the lease runs, this is the low half of a connection's id. After that, it
    /// can be the id of another member's filter, which saves matching the message again. It is not logged.
    #[serde(skip)]
    pub holder: u32,
}

/// Removes a reader's offset from a queue.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OffsetDeleted {
    pub queue: u32,
    pub group: Name,
}

/// An offset at which a queue begins or ends. The kind of the record says which.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueueBound {
    pub queue: u32,
    pub offset: QueueOffset,
}

/// A queue's bounds at a checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Summary {
    pub queue: u32,
    /// `kerolox log dump` prints these two under their stored names.
    #[serde(rename = "floor")]
    pub min_offset: QueueOffset,
    #[serde(rename = "end")]
    pub max_offset: QueueOffset,
    /// The store times of offset 0 and of the last message.
    pub first_store_ms: i64,
    pub last_store_ms: i64,
}

/// The offsets `from..to` of a queue, which hold no message since a repair.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lost {
    pub queue: u32,
    pub from: QueueOffset,
    pub to: QueueOffset,
    /// The store time of a neighbouring message, for searches by time.
    pub store_ms: i64,
}

/// A *cut* divides an ordered topic's messages into those sent before and after a change in its number of active
/// queues. From here on, sends are mapped onto `active_queues` queues.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cut {
    pub active_queues: u32,
    /// The offset at which each queue ended at that moment, by queue id.
    pub ends: Vec<QueueOffset>,
}

/// Says that a producer has been asked whether to commit a half message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checked {
    pub id: Position,
    /// How often it has been asked in all, and when it is asked next.
    pub checks: u8,
    pub due_ms: i64,
}

/// A pending message in a checkpoint's list, which is sorted by id. Its id and due time are stored as the difference
/// from the previous entry's, or from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Listed {
    pub id_step: u64,
    pub due_step_ms: i64,
    /// The distance from its id to the position of its latest record.
    pub moved_bytes: u64,
    /// That record's length, in units of 256 bytes, rounded up.
    pub size: u16,
    pub checks: u8,
}

impl CatalogChange {
    /// The format level that a log must have before this is written to it.
    pub fn format_level(&self) -> u32 {
        match self {
            Self::Origin(_) | Self::MixedFilters(_) | Self::Presence(_) | Self::Namespace(_) => 2,
            Self::ConsumeMode(_) | Self::RetryPolicy(_) | Self::Account(_) | Self::TopicCreator(_) => 2,
            Self::BrokerSettings(_) | Self::Migration(_) | Self::TopicRetention(_) | Self::Tier(_) => 2,
            Self::Epoch(_) | Self::FormatLevel(_) | Self::LogStart(_) | Self::Void(()) | Self::Lock(_) => 1,
            Self::Topic(_) | Self::TopicDeleting(()) | Self::TopicDeleted(()) | Self::TopicLabels(_) => 1,
            Self::Group(_) | Self::Subscription(_) | Self::GroupRules(_) | Self::GroupDeleted(_) => 1,
        }
    }
}

impl QueueChange {
    /// The id of the queue that the record belongs to. A cut belongs to queue 0, whose tombstone removes the cuts.
    pub fn queue(&self) -> u32 {
        match self {
            Self::Offset(Offset { queue, .. }) | Self::Reset(Reset { queue, .. }) => *queue,
            Self::Summary(Summary { queue, .. }) | Self::Lost(Lost { queue, .. }) => *queue,
            Self::MinOffset(bound) | Self::Tombstone(bound) | Self::Close(bound) => bound.queue,
            Self::Begin(QueueBound { queue, .. }) | Self::Imported(Imported { queue, .. }) => *queue,
            Self::LocalOffset(bound) => bound.queue,
            Self::OffsetDeleted(deleted) => deleted.queue,
            Self::Leases(change) => change.queue,
            Self::Cut(_) => 0,
        }
    }
}

/// Whether a record only says where the log's segments are. An upload leads to such records, so they must not lead to another.
pub fn is_housekeeping(record: &Record) -> bool {
    // `LogStart`, `Tier` and `LocalOffset`.
    matches!(record.kind, 4 | 26 | 76)
}

fn encode(out: &mut Vec<u8>, kind: u8, topic: TopicId, payload: &impl Serialize) {
    record::build(out, kind, topic, |out| {
        postcard::to_io(payload, out).expect("a Vec takes any payload");
    });
}

fn decode<T: DeserializeOwned>(record: &Record) -> Result<T, ApplyError> {
    match postcard::take_from_bytes(record.payload()) {
        Ok((payload, rest)) if rest.is_empty() || record.kind == record::KIND_VOID => Ok(payload),
        _ => Err(ApplyError::Invalid(format!("a record of kind {} is malformed", record.kind))),
    }
}
