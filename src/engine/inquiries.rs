//! Serves the console's questions. They go through the dispatcher like a client's requests, in a session that has no connection.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use tokio::sync::oneshot;

use super::api::{Declined, Output, RequestContext, Response};
use super::dispatcher::Dispatcher;
use super::mailbox::Inquiry;
use super::session::{RequestId, Session};
use super::shared::stopping;
use crate::model::{ErrorKind, Result};
use crate::runtime::Now;

/// The questions that are under way. The session's permits bound them.
pub struct Inquiries {
    pub session: Arc<Session>,
    last_request: u64,
    unanswered: FxHashMap<u64, oneshot::Sender<Result<Response>>>,
}

impl Inquiries {
    pub fn new(session: Arc<Session>) -> Inquiries {
        Inquiries { session, last_request: 0, unanswered: FxHashMap::default() }
    }

    /// A question that would have to wait for memory is refused.
    pub fn submit(
        &mut self,
        Inquiry { question, account, reply }: Inquiry,
        dispatcher: &mut Dispatcher,
        now: Now,
    ) {
        self.last_request += 1;
        self.unanswered.insert(self.last_request, reply);
        let id = RequestId(self.last_request);
        if dispatcher.shared.is_stopping() {
            return self.answer(id, Err(stopping()));
        }
        let from = RequestContext {
            session: &self.session,
            id: Some(id),
            account: account.as_ref(),
            body_bytes: 0,
            bytes_behind: 0,
            catalog_error: None,
            now,
        };
        match dispatcher.submit(question.as_request(), &from) {
            Ok(()) => {}
            Err(Declined::Failed(error)) => self.answer(id, Err(error)),
            Err(Declined::Blocked(_)) => self.answer(
                id,
                Err(ErrorKind::OverLimit.because("the broker is busy with other reads: try again")),
            ),
        }
    }

    pub fn deliver(&mut self, output: Output) {
        match output {
            Output::Response(id, response) => self.answer(id, Ok(response)),
            Output::Failures(ids, error) => {
                ids.into_iter().for_each(|id| self.answer(id, Err(error.clone())))
            }
            Output::Receipts(_) | Output::Notice(_) | Output::Nothing => {}
        }
    }

    fn answer(&mut self, id: RequestId, result: Result<Response>) {
        if let Some(reply) = self.unanswered.remove(&id.0) {
            // Whoever asked may have gone.
            let _ = reply.send(result);
        }
    }
}
