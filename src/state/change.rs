//! Every kind of record other than a message. Records state outcomes, never requests.
//!
//! A payload is its fields in order, in the `postcard` encoding, and the envelope names the topic. All of this is
//! stored data: a kind's number, fields and meaning never change. What is new gets a new kind, and a higher
//! [`FORMAT_LEVEL`] is logged before the first such record.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Name;
use super::topic::Topic;
use crate::log::record::{self, Record};
use crate::log::recovery::ApplyError;
use crate::log::{Epoch, Position, TopicId};

/// The highest level whose kinds this release knows.
pub const FORMAT_LEVEL: u32 = 1;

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
        /// Retention has given up everything below. Every queue's floor was logged first.
        4 => LogStart(Position),
        5 => Topic(Topic),
        /// The intent to delete a topic, which is no longer served.
        6 => TopicDeleting(()),
        /// Every queue is sealed. In a checkpoint it stands for the highest id that was ever used.
        7 => TopicDeleted(()),
        8 => Group(Group),
        9 => Subscription(SubscriptionChange),
        10 => Lock(Lock),
    }
}

changes! {
    /// The records that one queue owns.
    QueueChange {
        64 => Offset(Offset),
        /// The queue's first offset that retention keeps.
        65 => Floor(QueueMark),
        /// The end of a queue whose topic is being deleted. Its state goes, offsets included.
        66 => Seal(QueueMark),
        /// Only in checkpoints, where it stands for all of the queue's messages so far.
        67 => Summary(Summary),
        /// The end of a queue that a shrink has stopped writing to.
        68 => Close(QueueMark),
        /// For all the queues of an ordered topic, which have one owner.
        69 => Switch(Switch),
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Group {
    pub name: Name,
    pub is_broadcast: bool,
    pub start: Start,
    /// It has asked for a queue lock at some time, so it is orderly.
    pub takes_locks: bool,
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
    /// The topic's id and read count when the group first subscribed; `TopicId::NONE` if there was no topic.
    pub found: (TopicId, u32),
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
    pub offset: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueueMark {
    pub queue: u32,
    pub offset: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Summary {
    pub queue: u32,
    pub floor: u64,
    pub end: u64,
    /// The store times of offset 0 and of the last message.
    pub first_store_ms: i64,
    pub last_store_ms: i64,
}

/// From here on, sends are mapped onto `active_queues` queues.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Switch {
    pub active_queues: u32,
    /// The cut: each queue's end, by id.
    pub ends: Vec<u64>,
}

fn encode(out: &mut Vec<u8>, kind: u8, topic: TopicId, payload: &impl Serialize) {
    record::build(out, kind, topic, |out| {
        postcard::to_io(payload, out).expect("a Vec takes any payload");
    });
}

fn decode<T: DeserializeOwned>(record: &Record<'_>) -> Result<T, ApplyError> {
    match postcard::take_from_bytes(record.payload()) {
        Ok((payload, [])) => Ok(payload),
        _ => Err(ApplyError::Invalid(format!("a record of kind {} is malformed", record.kind))),
    }
}
