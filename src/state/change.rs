//! Every kind of record that holds no message. Records state outcomes, never requests.
//!
//! A payload is its fields in order, in the `postcard` encoding, and the envelope names the topic. All of this is
//! stored data: a kind's number, fields and meaning never change. What is new gets a new kind, and a higher
//! [`FORMAT_LEVEL`] is logged before the first such record.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::clock::ClockChange;
use super::topic::Topic;
use crate::log::record::{self, Record};
use crate::log::{ApplyError, Epoch, Position, TopicId};
use crate::model::{Name, QueueOffset};

/// The highest level whose kinds this release knows.
pub const FORMAT_LEVEL: u32 = 2;
/// The level of a new log. It rises when a record of a higher level is first needed.
pub const FIRST_FORMAT_LEVEL: u32 = 1;

macro_rules! changes {
    ($(#[$doc:meta])* $family:ident { $($(#[$variant_doc:meta])* $kind:literal => $variant:ident($payload:ty),)* }) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq)]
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
            pub fn decode(record: &Record<'_>) -> Result<Option<$family>, ApplyError> {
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
        /// Retention has given up everything below. Every queue's min_offset was logged first.
        4 => LogStart(Position),
        5 => Topic(Topic),
        /// The intent to delete a topic, which is no longer served.
        6 => TopicDeleting(()),
        /// Every queue has its tombstone. In a checkpoint it stands for the highest id that was ever used.
        7 => TopicDeleted(()),
        8 => Group(Group),
        9 => Subscription(SubscriptionChange),
        10 => Lock(Lock),
        11 => GroupRules(GroupRules),
        /// Its settings, rules and subscriptions go. Its offsets have records of their own.
        12 => GroupDeleted(Name),
        13 => TopicLabels(TopicLabels),
        /// See [`record::KIND_VOID`].
        14 => Void(()),

        // Format level 2.
        15 => Origin(OriginChange),
        16 => MixedFilters(MixedFilters),
        17 => Presence(Presence),
        18 => Namespace(NamespaceClaim),
    }
}

changes! {
    /// The records that one queue owns.
    QueueChange {
        64 => Offset(Offset),
        /// The queue's first offset that retention keeps.
        65 => MinOffset(QueueBound),
        /// The end of a queue whose topic is being deleted. Its state goes, offsets included.
        66 => Tombstone(QueueBound),
        /// Only in checkpoints, where it stands for all of the queue's messages so far.
        67 => Summary(Summary),
        /// The end of a queue that a shrink has stopped writing to.
        68 => Close(QueueBound),
        /// For all the queues of an ordered topic, which have one owner.
        69 => Cut(Cut),
        70 => OffsetDeleted(OffsetDeleted),
        /// A repair has given these offsets up. If they reach beyond the queue's end, that moves.
        71 => Lost(Lost),

        // Format level 2.
        72 => Reset(Reset),
    }
}

changes! {
    /// The records that the pending messages' scheduler owns, apart from those messages themselves.
    PendingChange {
        /// The message with this id was recalled or rolled back, or its topic is gone.
        35 => Dropped(Position),
        36 => Checked(Checked),
        /// These two are only in checkpoints.
        37 => Timers(Vec<Listed>),
        38 => Halves(Vec<Listed>),

        // Format level 2.
        39 => Clock(ClockChange),
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Group {
    pub name: Name,
    pub is_broadcast: bool,
    pub start: Start,
    /// Its members ask for queue locks, so it is orderly.
    pub takes_locks: bool,
}

/// What an operator has set for a group.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GroupRules {
    pub group: Name,
    pub may_consume: bool,
    pub may_broadcast: bool,
    /// Its members hear of each other's coming and going.
    pub is_notified: bool,
    pub retries_max: i32,
    /// For the retry topic, when that is created.
    pub retry_queues: u32,
    /// These two are kept only for tools to read back.
    pub is_orderly: bool,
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

/// What tools have said of a topic, for them to read back. It changes nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TopicLabels {
    pub order: bool,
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

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SubscriptionChange {
    pub group: Name,
    /// By name, because the topic need not exist.
    pub topic: Name,
    pub subscription: Option<Subscription>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Subscription {
    /// `TAG` or `SQL92`.
    pub kind: Name,
    pub expression: Name,
    pub version: i64,
    /// The topic's id and read count when the group first subscribed; `TopicId::NONE` if there was no topic. Only a
    /// node of format level 1 reads it, where later ones read an [`Origin`].
    pub found: (TopicId, u32),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OriginChange {
    /// By name, because the topic need not exist.
    pub topic: Name,
    /// A clustering group, or one member of a broadcast group: see [`super::reader`].
    pub reader: Name,
    pub origin: Option<Origin>,
}

/// The moment at which a reader became known on a topic. It is owed every message that was stored since.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin {
    /// The end of this broker's log, and its clock, at that moment.
    pub position: Position,
    pub time_ms: i64,
    /// The earlier time at which another broker of the topic came to know the reader, if one did.
    pub elsewhere_ms: Option<i64>,
    /// The reader does not say where it wants to begin, so it may want older messages too.
    pub chooses_start: bool,
    /// When a broadcast member went offline. It is forgotten once it has been away for the retention time.
    pub left_ms: Option<i64>,
}

/// The filters of a group whose members differ on a topic, or did so lately. An empty list ends that.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MixedFilters {
    pub group: Name,
    pub topic: Name,
    pub filters: Vec<FilterText>,
}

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

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Resource {
    Topic(Name),
    Group(Name),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lock {
    pub queue: u32,
    pub group: Name,
    /// A client id.
    pub holder: Option<Name>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Offset {
    pub queue: u32,
    pub group: Name,
    pub offset: QueueOffset,
}

/// An offset that has been reset, which a consumer may not have heard of yet. `None` says that the reset is over.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reset {
    pub queue: u32,
    pub group: Name,
    pub offset: Option<QueueOffset>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OffsetDeleted {
    pub queue: u32,
    pub group: Name,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueueBound {
    pub queue: u32,
    pub offset: QueueOffset,
}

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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lost {
    pub queue: u32,
    pub from: QueueOffset,
    pub to: QueueOffset,
    /// That of a neighbour, for searches by time.
    pub store_ms: i64,
}

/// From here on, sends are mapped onto `active_queues` queues.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cut {
    pub active_queues: u32,
    /// The cut: each queue's end, by id.
    pub ends: Vec<QueueOffset>,
}

/// A producer has been asked about a half message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checked {
    pub id: Position,
    /// How often in all, and when it is asked next.
    pub checks: u8,
    pub due_ms: i64,
}

/// A pending message in a list that is sorted by id. The steps count from the one before, or from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Listed {
    pub id_step: u64,
    pub due_step_ms: i64,
    /// From its id to the position of its latest record.
    pub moved_bytes: u64,
    /// That record's length, in units of 256 bytes, rounded up.
    pub size: u16,
    pub checks: u8,
}

impl CatalogChange {
    /// The format level that a log must have before this is written to it.
    pub fn format_level(&self) -> u32 {
        match self {
            CatalogChange::Origin(_)
            | CatalogChange::MixedFilters(_)
            | CatalogChange::Presence(_)
            | CatalogChange::Namespace(_) => 2,
            _ => 1,
        }
    }
}

fn encode(out: &mut Vec<u8>, kind: u8, topic: TopicId, payload: &impl Serialize) {
    record::build(out, kind, topic, |out| {
        postcard::to_io(payload, out).expect("a Vec takes any payload");
    });
}

fn decode<T: DeserializeOwned>(record: &Record<'_>) -> Result<T, ApplyError> {
    match postcard::take_from_bytes(record.payload()) {
        Ok((payload, rest)) if rest.is_empty() || record.kind == record::KIND_VOID => Ok(payload),
        _ => Err(ApplyError::Invalid(format!("a record of kind {} is malformed", record.kind))),
    }
}
