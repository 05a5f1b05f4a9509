//! What the engine tells or asks a client without being asked.

use std::net::SocketAddr;

use crate::engine::session::Permit;
use crate::log::Position;
use crate::message::Place;
use crate::model::{MessageQueue, Name, QueueOffset, Result};

/// A message from the broker to a client that has sent a heartbeat.
#[derive(Debug)]
pub enum Notice {
    /// The group's members should share its queues out again.
    Rebalance { group: Name },
    /// A broadcast member should go on from these offsets. They are all of one topic.
    MoveOffsets { group: Name, offsets: Vec<(MessageQueue, QueueOffset)> },
    /// A producer should send its verdict on this half message, which is in the layout that it can parse.
    CheckTransaction { topic: String, unique_key: String, place: Place, message: Vec<u8> },
    /// The client should send a [`CallAnswer`] with this id.
    Call(CallId, Call),
}

impl Notice {
    /// About how much memory it takes, whether as it is or encoded.
    pub(super) fn weight_bytes(&self) -> usize {
        256 + match self {
            Notice::MoveOffsets { offsets, .. } => 256 * offsets.len(),
            Notice::CheckTransaction { message, .. } | Notice::Call(_, Call::Consume { message, .. }) => {
                message.len()
            }
            Notice::Call(_, Call::Reply(reply)) => reply.body.len() + reply.properties.len(),
            _ => 0,
        }
    }
}

/// Pairs a call with its answer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct CallId(pub u32);

/// A request from the broker to a client.
#[derive(Debug)]
pub enum Call {
    /// How far has this broadcast member consumed a topic?
    Progress { topic: Name, group: Name },
    /// A tool wants the member's own account of its state.
    RunningInfo { member: MemberId, wants_stacks: bool },
    /// A tool wants the member to consume this message. `unsent` charges the tool for it until it has been passed on.
    Consume { member: MemberId, unsent: Permit, position: Position, message: Vec<u8> },
    /// Here is the reply to a request that the client has sent as a message.
    Reply(ReplyMessage),
}

/// A client's answer to a [`Call`].
pub struct CallAnswer {
    pub call: CallId,
    /// What the client said, for a tool to read.
    pub body: Result<Vec<u8>>,
    /// The client's offsets, if it has named them in answer to [`Call::Progress`].
    pub offsets: Option<Vec<(MessageQueue, QueueOffset)>>,
}

/// Names one member of a consumer group.
#[derive(Clone, Debug)]
pub struct MemberId {
    pub group: Name,
    pub client_id: Name,
}

/// A reply on its way to the requester. It has no place in the log yet.
#[derive(Debug)]
pub struct ReplyMessage {
    pub producer_group: String,
    pub topic: String,
    pub queue_id: u32,
    pub system_flag: i32,
    pub user_flag: i32,
    pub reconsume_times: i32,
    pub born_ms: i64,
    pub born_host: SocketAddr,
    pub store_ms: i64,
    pub store_host: SocketAddr,
    pub properties: Vec<u8>,
    pub body: Vec<u8>,
}
