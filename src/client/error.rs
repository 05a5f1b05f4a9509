//! The one error type, and the kinds that callers can act on.

use crate::model::RequestError;
use crate::wire::{Refusal, response};

/// The result of the client's private functions. Public signatures spell the error out.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation failed. Match on its [`kind`](Error::kind); its text is for people, and may change.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[doc(hidden)]
    #[error("cannot reach {address}: {cause}")]
    Unreachable { address: String, cause: std::io::Error },
    #[doc(hidden)]
    #[error("the connection to {0} was lost; a request may or may not have taken effect")]
    Lost(String),
    #[doc(hidden)]
    #[error("{0} did not answer in time; the request may yet take effect")]
    Timeout(String),
    #[doc(hidden)]
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[doc(hidden)]
    #[error("the broker did not confirm the send, but may deliver it: {0}")]
    Unconfirmed(Refusal),
    #[doc(hidden)]
    #[error("the broker did not confirm the request, but it may take effect: {0}")]
    InDoubt(Refusal),
    #[doc(hidden)]
    #[error("cannot understand the answer: {0}")]
    Malformed(String),
    #[doc(hidden)]
    #[error("{0}")]
    NoBroker(String),
    #[doc(hidden)]
    #[error("done on {done}, but not on {failed}: run the command again to finish it")]
    Partial { done: String, failed: String },
    #[doc(hidden)]
    #[error("{0}")]
    Invalid(String),
    #[doc(hidden)]
    #[error(
        "nothing was changed: name the cluster or the broker that is meant, because the name server has several clusters: {0}"
    )]
    SeveralClusters(String),
    #[doc(hidden)]
    #[error("too many sends are in flight, and none made room in time; nothing was sent")]
    PermitTimeout,
    #[doc(hidden)]
    #[error("no reply came within {0:?}; the request may yet be consumed")]
    NoReply(std::time::Duration),
    #[doc(hidden)]
    #[error("cannot keep offsets in {}: {cause}", directory.display())]
    Storage { directory: std::path::PathBuf, cause: std::io::Error },
}

/// What an [`Error`] means for the caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A name, a setting or a message breaks a rule, or a change does not say which of several clusters it is for.
    /// Nothing was sent.
    Invalid,
    /// The sends in flight left no room for this one within the
    /// [`permit_timeout`](super::ProducerBuilder::permit_timeout). Nothing was sent.
    PermitTimeout,
    /// No name server, or no broker for the job, could be reached.
    Unavailable,
    /// The topic or the group does not exist.
    NotFound,
    /// The server said no, and [`Error::code`] says why.
    Refused,
    /// The request may or may not have taken effect: it timed out, lost its connection, or was not confirmed.
    /// A [`request`](super::Producer::request) that gets no reply in time has this kind too.
    OutcomeUnknown,
    /// An admin request took effect on some brokers only. Repeat it.
    Partial,
    /// An answer, or a message in it, could not be decoded.
    Malformed,
    /// The directory of a [`broadcast`](super::ConsumerBuilder::broadcast) member cannot be read or written, is in
    /// use, or belongs to another group.
    Storage,
}

impl From<RequestError> for Error {
    fn from(error: RequestError) -> Error {
        Error::Refused(error.into())
    }
}

impl Error {
    /// What it means for the caller.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Error::Invalid(_) | Error::SeveralClusters(_) => ErrorKind::Invalid,
            Error::PermitTimeout => ErrorKind::PermitTimeout,
            Error::Unreachable { .. } | Error::NoBroker(_) => ErrorKind::Unavailable,
            Error::Refused(Refusal {
                code: response::TOPIC_NOT_EXIST | response::GROUP_NOT_EXIST, ..
            }) => ErrorKind::NotFound,
            Error::Refused(_) => ErrorKind::Refused,
            Error::Lost(_)
            | Error::Timeout(_)
            | Error::Unconfirmed(_)
            | Error::InDoubt(_)
            | Error::NoReply(_) => ErrorKind::OutcomeUnknown,
            Error::Storage { .. } => ErrorKind::Storage,
            Error::Partial { .. } => ErrorKind::Partial,
            Error::Malformed(_) => ErrorKind::Malformed,
        }
    }

    /// RocketMQ's response code, if a server gave one.
    pub fn code(&self) -> Option<i32> {
        match self {
            Error::Refused(refusal) | Error::Unconfirmed(refusal) | Error::InDoubt(refusal) => {
                Some(refusal.code)
            }
            _ => None,
        }
    }

    pub(crate) fn has_code(&self, code: i32) -> bool {
        self.code() == Some(code)
    }

    /// Whether the request had no effect, and a later attempt may succeed.
    pub(crate) fn is_transient(&self) -> bool {
        self.kind() == ErrorKind::Unavailable
            || matches!(self.code(), Some(response::SYSTEM_BUSY | response::SERVICE_NOT_AVAILABLE))
    }

    /// A group with neither members nor offsets counts as not found.
    pub(super) fn empty_group(group: &str) -> Error {
        Refusal::new(response::GROUP_NOT_EXIST, format!("group {group} has no members and no offsets")).into()
    }

    /// For a rule of the protocol that we check before any broker does.
    pub(super) fn invalid(error: RequestError) -> Error {
        Error::Invalid(error.remark)
    }

    /// For a field that an answer lacks.
    pub(super) fn malformed(error: RequestError) -> Error {
        Error::Malformed(error.remark)
    }
}
