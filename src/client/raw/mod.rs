//! Single requests, with no retries and no cache. The command line and the broker use these directly.

mod answer;
#[cfg(feature = "broker")]
mod brokers;
mod cluster;
mod connection;
mod connection_task;
mod groups;
mod primaries;
mod pull;
mod scope;
mod send;
mod stock;
mod topics;

pub use answer::Answer;
#[cfg(feature = "broker")]
pub use brokers::RegisterBroker;
pub use cluster::{Cluster, Queue};
pub use connection::Connection;
pub use groups::{BrokerGroup, ResetTo};
pub use scope::Scope;
pub use send::Outgoing;
pub use topics::BrokerTopic;

pub(super) use cluster::{REQUEST_MAX, writable};
pub(super) use connection_task::{Event, Listener, SharedPermit};
pub(super) use pull::{inflate, pulled_offsets};
pub(super) use send::{Envelope, SendResult};

use super::error::Error;
use super::security::Security;
