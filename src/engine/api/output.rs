//! The unit in which a shard hands results to its front end.

use super::notice::Notice;
use super::response::{Receipt, Response};
use crate::engine::session::{Permit, RequestId};
use crate::metrics::Trace;
use crate::model::RequestError;

/// What the engine has to say to one client.
#[derive(Debug)]
pub enum Output {
    /// One for each send of a batch that wanted an answer.
    Receipts(Vec<Receipt>),
    Response(RequestId, Response),
    /// All of these requests have failed in the same way.
    Failures(Vec<RequestId>, RequestError),
    Notice(Box<Notice>),
    /// The request is over, and its client is told nothing.
    Nothing,
}

/// An [`Output`] with the memory that is held for it.
pub struct Outbound {
    pub output: Output,
    /// It names the session. The front end keeps it until the client has taken the output.
    pub unsent: Permit,
    /// The permit of the request that is answered. Dropping it lets the session go on.
    pub _request: Option<Permit>,
    /// The front end records it once the client has taken the output.
    pub trace: Option<Trace>,
}

impl Output {
    /// Nothing if the request wanted no response.
    pub fn response(request: Option<RequestId>, response: Response) -> Output {
        match request {
            Some(request) => Output::Response(request, response),
            None => Output::Nothing,
        }
    }

    /// Fails the requests that this output would have told of their success.
    pub fn into_failure(self, error: RequestError) -> Output {
        match self {
            Output::Receipts(receipts) => {
                Output::Failures(receipts.iter().map(|it| it.request).collect(), error)
            }
            Output::Response(request, _) => Output::Failures(vec![request], error),
            other => other,
        }
    }

    /// About how much memory it takes, whether as it is or encoded.
    pub fn weight_bytes(&self) -> usize {
        match self {
            Output::Receipts(receipts) => 288 * receipts.len(),
            Output::Response(_, response) => response.weight_bytes(),
            Output::Failures(requests, error) => requests.len() * (128 + error.remark.len()),
            Output::Notice(notice) => notice.weight_bytes(),
            Output::Nothing => 0,
        }
    }
}
