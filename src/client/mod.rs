//! A client for Kerolox and Apache RocketMQ, on `tokio`.
//!
//! A [`Producer`] sends [`Message`]s, a [`Consumer`] is one member of a consumer group, and an [`Admin`] manages
//! topics and groups. Each starts from the addresses of the name servers, with `;` or `,` between them, keeps its own
//! connections and mends them by itself. They need a `tokio` runtime with IO and timers, and log through `tracing`.
//!
//! ```no_run
//! use kerolox::client::{Admin, Consumer, Filter, Message, Position, Producer};
//!
//! # async fn run() -> Result<(), kerolox::client::Error> {
//! let name_servers = "127.0.0.1:9876";
//! Admin::connect(name_servers).await?.create_topic("orders", 4).await?;
//!
//! let producer = Producer::builder(name_servers).connect().await?;
//! producer.send(&Message::new("orders", "one teapot").tag("paid")).await?;
//!
//! let mut consumer = Consumer::builder(name_servers, "shipping")
//!     .subscribe("orders", Filter::tags(["paid"]))
//!     .start_at(Position::First)
//!     .connect()
//!     .await?;
//! let delivery = consumer.recv().await?;
//! assert_eq!(delivery.body(), b"one teapot");
//! delivery.ack();
//! consumer.shutdown().await
//! # }
//! ```
//!
//! | To | Use |
//! |---|---|
//! | share a queue among any number of members | a [`LeaseConsumer`] |
//! | give every message to every member | [`ConsumerBuilder::broadcast`] |
//! | send a message and wait for a consumer's answer | [`Producer::request`] and [`Message::reply_to`] |
//! | take a delayed message back | [`Producer::recall`] |
//! | compress large bodies | [`ProducerBuilder::compression`] |
//!
//! [`Security`] gives any of them an account and TLS.
//!
//! Delivery is at least once. A resend, a rebalance or a crash can repeat a message, under the same
//! [`id`](StoredMessage::id).

// Each imports only from those below it.
mod admin;

mod consumer;

mod producer;

mod failover;
mod stored;

#[cfg(feature = "broker")]
pub(crate) mod messages;

// The command line and the broker use more of it than the library does.
#[cfg_attr(not(feature = "broker"), allow(dead_code, unused_imports))]
mod raw;

mod security;

mod error;
mod position;
mod values;

pub use admin::{Admin, GroupInfo, GroupQueue, TopicInfo, TopicQueue};
pub use consumer::{Consumer, ConsumerBuilder, Delivery, Filter, Lease, LeaseConsumer, LeaseConsumerBuilder};
pub(crate) use error::Result;
pub use error::{Error, ErrorKind};
pub use position::Position;
pub use producer::{
    Compression, Message, Producer, ProducerBuilder, QueueKey, Receipt, Reply, Transaction, Verdict,
};
#[cfg(feature = "testing")]
#[doc(hidden)]
pub use raw::Response;
#[cfg(all(feature = "broker", not(feature = "testing")))]
pub(crate) use raw::Response;
#[cfg(feature = "broker")]
pub(crate) use raw::{
    BrokerGroup, BrokerTopic, Cluster, Connection, Envelope, Event, Finish, LISTING_REQUESTS, OrNone, Queue,
    RegisterBroker, ResetTo, Scope, group_field, no_fields, pulled_offsets, topic_field,
};
pub use security::Security;
pub use stored::StoredMessage;
use values::{WAIT_MAX, epoch_ms, now_ms, system_time, whole_ms};
pub(crate) use values::{client_id, unique_id};
