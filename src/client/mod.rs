//! A client of the RocketMQ protocol on `tokio`, as far as the command line and the broker itself need one.

mod raw;

pub use raw::{
    Answer, BrokerGroup, BrokerTopic, Cluster, Connection, Outgoing, Pulled, Queue, Received, ResetTo, Sent,
};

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
