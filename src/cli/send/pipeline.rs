//! Keeps several bundles in flight to one queue, and hands back their outcomes in the order sent.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::Poll;

use super::input::Batch;
use crate::client::messages::Receipt;
use crate::client::{Cluster, Error, Queue};

/// No bundle starts beyond either.
const BATCHES_MAX: usize = 64;
const BYTES_MAX: usize = 4 << 20;

type Outcome = (Batch, Result<Receipt, Error>);

enum Flight<'a> {
    Waiting(Pin<Box<dyn Future<Output = Outcome> + 'a>>),
    Answered(Outcome),
}

pub struct Pipeline<'a> {
    cluster: &'a Cluster,
    queue: &'a Queue,
    sends: VecDeque<Flight<'a>>,
    sends_max: usize,
    bytes: usize,
}

impl<'a> Pipeline<'a> {
    /// A broker that does not keep the order of requests gets one at a time.
    pub fn new(cluster: &'a Cluster, queue: &'a Queue, keeps_order: bool) -> Pipeline<'a> {
        Pipeline {
            cluster,
            queue,
            sends: VecDeque::new(),
            sends_max: if keeps_order { BATCHES_MAX } else { 1 },
            bytes: 0,
        }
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
        self.sends.push_back(Flight::Waiting(Box::pin(async move {
            let outcome = batch.send(cluster, queue).await;
            (batch, outcome)
        })));
    }

    /// The oldest bundle's outcome. It can be cancelled.
    ///
    /// Requests reach the connection in the order in which they are polled, so they are not tasks of their own.
    pub async fn next(&mut self) -> Outcome {
        poll_fn(|cx| {
            for flight in &mut self.sends {
                if let Flight::Waiting(future) = flight
                    && let Poll::Ready(outcome) = future.as_mut().poll(cx)
                {
                    *flight = Flight::Answered(outcome);
                }
            }
            match self.sends.pop_front_if(|flight| matches!(flight, Flight::Answered(_))) {
                Some(Flight::Answered(outcome)) => {
                    self.bytes -= outcome.0.bytes;
                    Poll::Ready(outcome)
                }
                _ => Poll::Pending,
            }
        })
        .await
    }
}
