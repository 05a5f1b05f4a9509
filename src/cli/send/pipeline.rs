//! Keeps several batches in flight to one queue, and hands back their outcomes in the order sent.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::Poll;

use futures_util::FutureExt;
use futures_util::future::{LocalBoxFuture, MaybeDone, maybe_done};

use super::input::Batch;
use crate::client::messages::Receipt;
use crate::client::{Cluster, Error, Queue};

/// No further batch starts once either limit is reached.
const BATCHES_MAX: usize = 64;
const BYTES_MAX: usize = 4 << 20;

/// A batch, with the broker's answer to it.
type Outcome = (Batch, Result<Receipt, Error>);

/// The batches that are in flight to one queue, oldest first.
pub struct Pipeline<'a> {
    cluster: &'a Cluster,
    queue: &'a Queue,
    sends: VecDeque<MaybeDone<LocalBoxFuture<'a, Outcome>>>,
    sends_max: usize,
    bytes: usize,
}

impl<'a> Pipeline<'a> {
    /// A broker that does not keep the order of requests gets one at a time.
    pub fn new(cluster: &'a Cluster, queue: &'a Queue, keeps_order: bool) -> Pipeline<'a> {
        let sends_max = if keeps_order { BATCHES_MAX } else { 1 };
        Pipeline { cluster, queue, sends: VecDeque::new(), sends_max, bytes: 0 }
    }

    pub fn is_empty(&self) -> bool {
        self.sends.is_empty()
    }

    pub fn has_room(&self) -> bool {
        self.sends.len() < self.sends_max && self.bytes < BYTES_MAX
    }

    pub fn push(&mut self, batch: Batch) {
        let (cluster, queue) = (self.cluster, self.queue);
        self.bytes += batch.bytes;
        self.sends.push_back(maybe_done(Box::pin(async move {
            let outcome = batch.send(cluster, queue).await;
            (batch, outcome)
        })));
    }

    /// Waits for the oldest batch's outcome. Cancelling the wait loses nothing.
    ///
    /// Requests reach the connection in the order in which they are polled, so they are not tasks of their own.
    pub async fn next(&mut self) -> Outcome {
        poll_fn(|cx| {
            for send in &mut self.sends {
                _ = send.poll_unpin(cx);
            }
            let oldest = self.sends.front_mut().and_then(|send| Pin::new(send).take_output());
            let Some(outcome) = oldest else { return Poll::Pending };
            self.sends.pop_front();
            self.bytes -= outcome.0.bytes;
            Poll::Ready(outcome)
        })
        .await
    }
}
