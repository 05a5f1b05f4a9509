//! A client of the RocketMQ protocol on `tokio`, as far as the command line and the broker itself need one.

mod admin;
mod cluster;
mod connection;
mod consumer;
mod groups;
mod producer;

pub use admin::BrokerTopic;
pub use cluster::{Cluster, Queue};
pub use connection::{Answer, Connection};
pub use consumer::{Pulled, Received};
pub use groups::{BrokerGroup, ResetTo};
pub use producer::{Outgoing, Sent};

use crate::wire::Refusal;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot reach {address}: {cause}")]
    Unreachable { address: String, cause: std::io::Error },
    #[error("the connection to {0} was lost; a request may or may not have taken effect")]
    Lost(String),
    #[error("{0} did not answer in time; the request may yet take effect")]
    Timeout(String),
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("cannot understand the answer: {0}")]
    Malformed(String),
    #[error("{0}")]
    NoBroker(String),
    #[error("done on {done}, but not on {failed}: run the command again to finish it")]
    Partial { done: String, failed: String },
}

impl Error {
    pub fn has_code(&self, code: i32) -> bool {
        matches!(self, Error::Refused(refusal) if refusal.code == code)
    }
}
