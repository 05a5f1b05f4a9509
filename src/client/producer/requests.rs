//! Matches the replies that brokers push (request 326) to the requests that wait for them.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use tokio::sync::oneshot;

use super::permits::{Permit, Permits};
use crate::client::raw::{INFLATED_BYTES_MAX, Response};
use crate::client::{Error, Result};
use crate::message::{compression, properties};

/// A consumer's answer to a [`request`](super::Producer::request).
#[derive(Clone)]
pub struct Reply {
    properties: String,
    body: Vec<u8>,
}

impl Reply {
    /// Inflated, if the replier compressed it.
    pub fn body(&self) -> &[u8] {
        &self.body
    }

    /// A property that the replier has set, or that the protocol adds.
    pub fn property(&self, name: &str) -> Option<&str> {
        str::from_utf8(properties::get(self.properties.as_bytes(), name.as_bytes())?).ok()
    }
}

impl fmt::Debug for Reply {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Reply").field("body_bytes", &self.body.len()).finish_non_exhaustive()
    }
}

/// The requests of one producer that have no reply yet.
pub struct Requests {
    /// Each request holds one, which bounds the table.
    permits: Permits,
    /// By correlation id.
    waiting: Mutex<HashMap<String, oneshot::Sender<Response>>>,
}

/// One request's place in the table. Dropping it frees the place, and a later reply is then ignored.
pub struct AwaitedReply<'a> {
    requests: &'a Requests,
    id: &'a str,
    frame: oneshot::Receiver<Response>,
    _permit: Permit,
}

impl Requests {
    pub fn new(requests_max: usize, permit_timeout: Duration) -> Requests {
        Requests { permits: Permits::new(requests_max, 0, permit_timeout), waiting: Mutex::default() }
    }

    pub async fn expect<'a>(&'a self, id: &'a str) -> Result<AwaitedReply<'a>> {
        let _permit = self.permits.acquire(0).await?;
        let (sender, frame) = oneshot::channel();
        self.waiting().insert(id.to_owned(), sender);
        Ok(AwaitedReply { requests: self, id, frame, _permit })
    }

    /// It runs on a connection's task, so it leaves the inflating to the request's own.
    pub fn handle_reply(&self, frame: Response) {
        let id = properties::get(properties_of(&frame).as_bytes(), properties::CORRELATION_ID);
        let sender = id.and_then(|id| self.waiting().remove(str::from_utf8(id).ok()?));
        if sender.is_none_or(|sender| sender.send(frame).is_err()) {
            tracing::debug!("ignoring a reply that no request waits for");
        }
    }

    fn waiting(&self) -> MutexGuard<'_, HashMap<String, oneshot::Sender<Response>>> {
        self.waiting.lock().expect("no holder panics")
    }
}

impl AwaitedReply<'_> {
    pub async fn reply(mut self) -> Result<Reply> {
        let frame = (&mut self.frame).await.expect("the sender stays in the table until it is used");
        let body = compression::inflate_body(frame.number("sysFlag")?, &frame.body, INFLATED_BYTES_MAX)
            .map_err(|cause| Error::Malformed(format!("the body of a reply: {cause}")))?;
        Ok(Reply { properties: properties_of(&frame).to_owned(), body })
    }
}

impl Drop for AwaitedReply<'_> {
    fn drop(&mut self) {
        self.requests.waiting().remove(self.id);
    }
}

fn properties_of(frame: &Response) -> &str {
    frame.header.fields.field("properties").value.unwrap_or_default()
}
