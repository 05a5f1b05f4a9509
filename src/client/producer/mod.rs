//! Sends messages: one, a batch, or the half of a transaction.

mod builder;
mod checks;
mod message;
mod permits;
mod routes;
mod sender;
#[cfg(test)]
mod tests;
mod transaction;

use std::fmt;
use std::sync::Arc;

pub use builder::ProducerBuilder;
pub use message::{Message, QueueKey};
use sender::Sender;
use tokio::task::JoinSet;
use transaction::HalfMessage;
pub use transaction::{Transaction, Verdict};

use super::raw::Envelope;
use super::{Error, now_ms, unique_id};
use crate::message::send::Item;
use crate::message::{BODY_BYTES_MAX, TRANSACTION_PREPARED};

/// A send must name a producer group, which matters only for transactions.
const DEFAULT_GROUP: &str = "kerolox-producer";
/// Apache's broker reads this from a batch's header rather than from its messages.
const BATCH_PROPERTIES: &str = "WAIT\u{1}true";

/// Sends messages. Clones share their connections and their limits, so make one and clone it.
///
/// A send first takes a *permit* for itself and its bytes, and keeps it through all its attempts. For throughput, run
/// many sends at once: the permits hold back those beyond the limits. Nothing is buffered behind a send that has
/// returned, so there is nothing to flush, and dropping the last clone closes the connections.
///
/// ```no_run
/// use kerolox::client::{ErrorKind, Message, Producer};
///
/// # async fn run() -> Result<(), kerolox::client::Error> {
/// let producer = Producer::builder("127.0.0.1:9876").max_in_flight(256).connect().await?;
/// match producer.send(&Message::new("orders", "paid").queue_key("order-17")).await {
///     Ok(receipt) => println!("stored in queue {} at offset {}", receipt.queue, receipt.offset),
///     Err(error) if error.kind() == ErrorKind::OutcomeUnknown => println!("perhaps stored: {error}"),
///     Err(error) => return Err(error),
/// }
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct Producer {
    shared: Arc<Shared>,
}

/// What the clones of a [`Producer`] share.
struct Shared {
    sender: Sender,
    /// The producer group, if the producer takes part in transactions.
    group: Option<String>,
    /// The background tasks, which end when this is dropped.
    _tasks: JoinSet<()>,
}

/// Where a message is stored.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Receipt {
    /// The [`id`](super::StoredMessage::id) that consumers will see.
    pub id: String,
    /// The name of the broker.
    pub broker: String,
    /// The queue on that broker.
    pub queue: u32,
    /// The place in that queue. It means nothing for a delayed message, which gets its place when it is due.
    pub offset: u64,
}

impl Producer {
    /// Returns once a broker has confirmed the message. A topic that does not exist is created, if a broker allows it.
    ///
    /// After a failed attempt it tries another broker, or with a [`queue_key`](Message::queue_key) the same queue
    /// again, until the [`send_timeout`](ProducerBuilder::send_timeout). The codes 10 to 12, with which Apache RocketMQ
    /// says that a disk or a replica has not confirmed, count as failures.
    ///
    /// # Cancellation
    ///
    /// Dropping the future ends the attempts. One that is on the wire may still be stored, and keeps the permit until
    /// its answer or its timeout.
    pub async fn send(&self, message: &Message) -> Result<Receipt, Error> {
        let id = unique_id();
        let properties = message.encode_properties(&id, None)?;
        let envelope = Envelope::new(self.group(), &properties, &message.body, now_ms());
        let (queue, stored) = self.shared.sender.send(&message.topic, message.queue_key, envelope).await?;
        Ok(Receipt { id, broker: queue.broker.clone(), queue: stored.queue, offset: stored.offset })
    }

    /// Stores all the messages next to each other in one queue, or none of them. Otherwise it is like
    /// [`send`](Self::send).
    ///
    /// They must have the same topic and queue key, and no delay. The broker's size limit, 4 MiB by default, holds
    /// for all of them together.
    pub async fn send_batch(&self, messages: &[Message]) -> Result<Vec<Receipt>, Error> {
        let Some(first) = messages.first() else { return Ok(Vec::new()) };
        let (mut ids, mut packed) = (Vec::new(), Vec::new());
        for message in messages {
            if message.topic != first.topic || message.queue_key != first.queue_key || message.is_delayed() {
                return Err(Error::Invalid("a batch takes one topic, one queue key and no delay".into()));
            }
            let id = unique_id();
            let properties = message.encode_properties(&id, None)?;
            Item { user_flag: 0, body: &message.body, properties: properties.as_bytes() }.pack(&mut packed);
            if packed.len() > BODY_BYTES_MAX {
                return Err(Error::Invalid(format!("a batch is limited to {BODY_BYTES_MAX} bytes")));
            }
            ids.push(id);
        }
        let envelope =
            Envelope { is_batch: true, ..Envelope::new(self.group(), BATCH_PROPERTIES, &packed, now_ms()) };
        let (queue, stored) = self.shared.sender.send(&first.topic, first.queue_key, envelope).await?;
        let receipt =
            |(id, offset)| Receipt { id, broker: queue.broker.clone(), queue: stored.queue, offset };
        Ok(ids.into_iter().zip(stored.offset..).map(receipt).collect())
    }

    /// Stores a message that stays invisible until it is committed, so that it is delivered if and only if some other
    /// work is done. It needs [`ProducerBuilder::transactions`], and cannot be delayed.
    ///
    /// ```no_run
    /// use kerolox::client::{Message, Producer, StoredMessage, Verdict};
    ///
    /// # async fn look_up_payment(_: StoredMessage) -> Verdict { Verdict::Unknown }
    /// # async fn record_payment(_: &str) -> bool { true }
    /// # async fn run() -> Result<(), kerolox::client::Error> {
    /// let producer = Producer::builder("127.0.0.1:9876").transactions("tills", look_up_payment).connect().await?;
    /// let transaction = producer.begin(&Message::new("orders", "paid")).await?;
    /// if record_payment(transaction.id()).await { transaction.commit().await } else { transaction.rollback().await }
    /// # }
    /// ```
    pub async fn begin(&self, message: &Message) -> Result<Transaction, Error> {
        let Shared { sender, group: Some(group), .. } = &*self.shared else {
            return Err(Error::Invalid("this producer was built without `transactions`".into()));
        };
        if message.is_delayed() {
            return Err(Error::Invalid("a transactional message cannot be delayed".into()));
        }
        let id = unique_id();
        let properties = message.encode_properties(&id, Some(group))?;
        let envelope = Envelope::new(group, &properties, &message.body, now_ms());
        let envelope = Envelope { system_flag: TRANSACTION_PREPARED, ..envelope };
        let (queue, stored) = sender.send(&message.topic, message.queue_key, envelope).await?;
        let half = HalfMessage {
            address: queue.address.clone(),
            group: group.clone(),
            topic: message.topic.clone(),
            id,
            physical_offset: stored.physical_offset.ok_or_else(|| Error::Malformed("its msgId".into()))?,
            state_offset: stored.offset,
            is_checked: false,
        };
        Ok(Transaction { cluster: sender.cluster.clone(), half })
    }

    fn group(&self) -> &str {
        self.shared.group.as_deref().unwrap_or(DEFAULT_GROUP)
    }
}

impl fmt::Debug for Producer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Producer").field("group", &self.group()).finish_non_exhaustive()
    }
}
