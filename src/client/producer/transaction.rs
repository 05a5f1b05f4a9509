//! A half message, and the verdict that ends it.

use std::fmt;
use std::sync::Arc;

use crate::client::Error;
use crate::client::raw::Cluster;
use crate::message::{TRANSACTION_COMMIT, TRANSACTION_ROLLBACK};
use crate::wire::request;

/// What became of the work that a transactional message stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    /// It was done: deliver the message.
    Commit,
    /// It was not, and will not be: drop the message.
    Rollback,
    /// It is too early to say. The broker asks again, 15 times in all by default.
    Unknown,
}

/// A message that is stored, but that no consumer sees before it is committed. See
/// [`Producer::begin`](super::Producer::begin).
///
/// If this is dropped, or its verdict is lost, the broker asks the group's
/// [`transactions`](super::ProducerBuilder::transactions) callback instead. So an error from `commit` or `rollback`
/// needs no retry. One cause of an error is that the callback has already decided.
#[must_use = "the message stays invisible until it is committed"]
pub struct Transaction {
    pub(super) cluster: Arc<Cluster>,
    pub(super) half: HalfMessage,
}

impl Transaction {
    /// The message's [`id`](crate::client::StoredMessage::id). Store it with the work, for the callback to find.
    pub fn id(&self) -> &str {
        &self.half.id
    }

    /// Delivers the message.
    pub async fn commit(self) -> Result<(), Error> {
        self.half.end(&self.cluster, Verdict::Commit).await
    }

    /// Drops the message.
    pub async fn rollback(self) -> Result<(), Error> {
        self.half.end(&self.cluster, Verdict::Rollback).await
    }
}

impl fmt::Debug for Transaction {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Transaction").field("id", &self.half.id).finish_non_exhaustive()
    }
}

/// What a broker needs to find a half message.
pub(super) struct HalfMessage {
    pub address: String,
    pub group: String,
    pub topic: String,
    pub id: String,
    pub physical_offset: u64,
    pub state_offset: u64,
    pub is_checked: bool,
}

impl HalfMessage {
    /// Never repeats the request, since Apache's broker would deliver the message once for each commit.
    pub async fn end(&self, cluster: &Cluster, verdict: Verdict) -> Result<(), Error> {
        let outcome = match verdict {
            Verdict::Commit => TRANSACTION_COMMIT,
            Verdict::Rollback => TRANSACTION_ROLLBACK,
            Verdict::Unknown => return Ok(()),
        };
        let response = cluster.ask(&self.address, request::END_TRANSACTION, |command| {
            command
                .text("producerGroup", &self.group)
                .text("topic", &self.topic)
                .number("commitLogOffset", self.physical_offset)
                .number("tranStateTableOffset", self.state_offset)
                .number("commitOrRollback", outcome)
                .text("fromTransactionCheck", if self.is_checked { "true" } else { "false" })
                .text("msgId", &self.id)
                .text("transactionId", &self.id)
                .finish();
        });
        response.await.map(drop)
    }
}
