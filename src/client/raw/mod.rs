//! Single requests, with no retries and no cache. The command line and the broker use these directly.

mod cluster;
mod connection;
mod groups;
mod pull;
mod send;
mod topics;

pub use cluster::{Cluster, Queue};
pub use connection::{Answer, Connection};
pub use groups::{BrokerGroup, ResetTo};
pub use pull::{Pulled, Received};
pub use send::{Outgoing, Sent};
pub use topics::BrokerTopic;

use super::Error;
