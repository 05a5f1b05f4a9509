//! Sends messages: one, a batch, a request or the half of a transaction.

mod builder;
mod checks;
mod compression;
mod heartbeats;
mod message;
mod permits;
mod requests;
mod routes;
mod sender;
#[cfg(test)]
mod tests;
mod transaction;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

pub use builder::ProducerBuilder;
pub use compression::Compression;
use compression::Compressor;
use heartbeats::Heartbeats;
pub use message::{Message, QueueKey};
pub use requests::Reply;
use requests::Requests;
use routes::Target;
use sender::Sender;
use tokio::task::JoinSet;
use transaction::HalfMessage;
pub use transaction::{Transaction, Verdict};

use super::failover::Destination;
use super::raw::{Envelope, Queue, SendResult};
use super::{Error, WAIT_MAX, now_ms, unique_id};
use crate::message::schedule::{recalled_broker, recalled_topic};
use crate::message::send::Item;
use crate::message::{BODY_BYTES_MAX, TRANSACTION_PREPARED, properties};
use crate::model::excerpt;
use crate::wire::{Command, request};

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
    compressor: Compressor,
    heartbeats: Arc<Heartbeats>,
    requests: Arc<Requests>,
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
    /// What [`Producer::recall`] needs, if the message has a [`delay`](Message::delay) or a
    /// [time](Message::deliver_at). It is plain text, so it can be stored and used by another process.
    pub recall_handle: Option<String>,
}

/// The kinds of send that carry one message.
#[derive(Clone, Copy)]
enum Purpose<'a> {
    Plain,
    /// The half of a transaction of this producer group.
    Half(&'a str),
    /// A request, whose sender waits this long. The message's id ties the reply to it.
    Request(Duration),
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
        let (queue, stored) = self.send_one(message, &id, Purpose::Plain).await?;
        let SendResult { queue: queue_id, offset, recall_handle, .. } = stored;
        Ok(Receipt { id, broker: queue.broker.clone(), queue: queue_id, offset, recall_handle })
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
            } else if message.is_reply() {
                return Err(Error::Invalid("a reply cannot be part of a batch".into()));
            }
            let id = unique_id();
            let properties = message.encode_properties(&id, &[])?;
            Item { user_flag: 0, body: &message.body, properties: properties.as_bytes() }.pack(&mut packed);
            if packed.len() > BODY_BYTES_MAX {
                return Err(Error::Invalid(format!("a batch is limited to {BODY_BYTES_MAX} bytes")));
            }
            ids.push(id);
        }
        let envelope =
            Envelope { is_batch: true, ..Envelope::new(self.group(), BATCH_PROPERTIES, &packed, now_ms()) };
        let (queue, stored) = self.shared.sender.send(&first.topic, target(first), envelope, None).await?;
        let receipt = |(id, offset)| Receipt {
            id,
            broker: queue.broker.clone(),
            queue: stored.queue,
            offset,
            recall_handle: None,
        };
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
        let (queue, stored) = self.send_one(message, &id, Purpose::Half(group)).await?;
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

    /// Sends a message, and waits until a consumer has answered it with [`Message::reply_to`] or with Java's
    /// `MessageUtil.createReplyMessage`. If several answer, the first reply counts.
    ///
    /// `timeout` covers the send and the wait. When it ends, the error's kind is
    /// [`OutcomeUnknown`](super::ErrorKind::OutcomeUnknown): the request stays in its topic, and may still be consumed.
    /// A reply is pushed only once, so it is missed if this producer has no connection to the broker just then.
    ///
    /// ```no_run
    /// use std::time::Duration;
    ///
    /// use kerolox::client::{Error, Message, Producer};
    ///
    /// # async fn run(producer: Producer) -> Result<(), Error> {
    /// let reply = producer.request(&Message::new("stock", "teapot"), Duration::from_secs(3)).await?;
    /// println!("{}", String::from_utf8_lossy(reply.body()));
    /// # Ok(())
    /// # }
    /// ```
    pub async fn request(&self, message: &Message, timeout: Duration) -> Result<Reply, Error> {
        if timeout.is_zero() {
            return Err(Error::Invalid("the timeout of a request cannot be 0".into()));
        }
        let (id, timeout) = (unique_id(), timeout.min(WAIT_MAX));
        let exchange = async {
            // The reply can come before the answer to the send does.
            let awaited = self.shared.requests.expect(&id).await?;
            self.shared.heartbeats.start_and_wait().await;
            self.send_one(message, &id, Purpose::Request(timeout)).await?;
            awaited.reply().await
        };
        tokio::time::timeout(timeout, exchange).await.unwrap_or(Err(Error::NoReply(timeout)))
    }

    /// Takes back a delayed message that is not due yet, by the [`recall_handle`](Receipt::recall_handle) of its
    /// receipt. It follows a failover for up to the [`send_timeout`](ProducerBuilder::send_timeout).
    ///
    /// The error has code 604 if it is too late. Kerolox says that of a second recall too. Apache RocketMQ refuses
    /// every recall with code 16 unless it has `recallMessageEnable=true`.
    ///
    /// A send that was [resent](ProducerBuilder::max_resends) may have stored two timers, and the handle names only the
    /// last.
    ///
    /// ```no_run
    /// use std::time::Duration;
    ///
    /// use kerolox::client::{Error, Message, Producer};
    ///
    /// # async fn run(producer: Producer) -> Result<(), Error> {
    /// let reminder = Message::new("orders", "still unpaid?").delay(Duration::from_secs(1800));
    /// if let Some(handle) = producer.send(&reminder).await?.recall_handle {
    ///     producer.recall(&handle).await?;
    /// }
    /// # Ok(())
    /// # }
    /// ```
    pub async fn recall(&self, handle: &str) -> Result<(), Error> {
        let (Some(topic), Some(broker)) = (recalled_topic(handle), recalled_broker(handle)) else {
            return Err(Error::Invalid(format!("{} is no recall handle", excerpt(handle))));
        };
        let Sender { cluster, timeout, .. } = &self.shared.sender;
        let finish = |command: Command<'_>| {
            let command = command.text("producerGroup", self.group()).text("bname", &broker);
            command.text("topic", &topic).text("recallHandle", handle).finish();
        };
        let destination = Destination { cluster, topic: &topic, broker: &broker, address: None };
        destination.ask(*timeout, request::RECALL, finish).await.map(drop)
    }

    async fn send_one(
        &self,
        message: &Message,
        id: &str,
        purpose: Purpose<'_>,
    ) -> Result<(Arc<Queue>, SendResult), Error> {
        let Shared { sender, compressor, heartbeats, .. } = &*self.shared;
        let (properties, flag, requester) = match purpose {
            Purpose::Plain => (message.encode_properties(id, &[])?, 0, None),
            _ if message.is_reply() => {
                return Err(Error::Invalid("a reply cannot be a request or part of a transaction".into()));
            }
            Purpose::Half(group) => {
                let added = [(properties::IS_HALF, "true"), (properties::PRODUCER_GROUP, group)];
                (message.encode_properties(id, &added)?, TRANSACTION_PREPARED, None)
            }
            Purpose::Request(timeout) => {
                let added = [
                    (properties::CORRELATION_ID, id),
                    (properties::REPLY_TO, &heartbeats.client_id),
                    (properties::REQUEST_TIMEOUT_MS, &timeout.as_millis().to_string()),
                ];
                (message.encode_properties(id, &added)?, 0, Some(&**heartbeats))
            }
        };
        let (body, compression_flag) = compressor.apply(&message.body);
        let envelope = Envelope {
            system_flag: flag | compression_flag,
            is_reply: message.is_reply(),
            ..Envelope::new(self.group(), &properties, &body, now_ms())
        };
        sender.send(&message.topic, target(message), envelope, requester).await
    }

    fn group(&self) -> &str {
        self.shared.group.as_deref().unwrap_or(DEFAULT_GROUP)
    }
}

fn target(message: &Message) -> Target {
    match (&message.requester, message.queue_key) {
        (Some(requester), _) => Target::Near(requester.broker.clone()),
        (None, Some(key)) => Target::Key(key),
        (None, None) => Target::Any,
    }
}

impl fmt::Debug for Producer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Producer").field("group", &self.group()).finish_non_exhaustive()
    }
}
