//! Single requests, with no retries and no cache. The producer, the consumer and the admin are built on these, and the
//! command line and the broker call them directly.
//!
//! A [`Connection`] talks to one server. A [`Cluster`] finds servers through the name servers and keeps a connection to
//! each. A new request is a method of one of the two, in the file for its subject.

mod brokers;
mod cluster;
mod connection;
mod connection_task;
mod groups;
mod primaries;
mod pull;
mod response;
mod scope;
mod send;
mod stock;
mod topics;

pub use brokers::RegisterBroker;
pub use cluster::{Cluster, LISTING_REQUESTS, Queue, REQUEST_MAX, writable};
pub use connection::Connection;
pub use connection_task::{Event, Listener, SharedPermit};
pub use groups::{BrokerGroup, ResetTo};
pub use pull::{INFLATED_BYTES_MAX, inflate, pulled_offsets};
pub use response::{Finish, OrNone, Response, group_field, no_fields, topic_field};
pub use scope::Scope;
pub use send::{Envelope, SendResult};
pub use topics::BrokerTopic;

use super::{Error, Result, Security};
