//! Answers the brokers' checks on half messages (request 39).

use std::pin::Pin;
use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::task::JoinSet;

use super::{HalfMessage, Verdict};
use crate::client::raw::{Cluster, Response};
use crate::client::{Error, Result, StoredMessage};
use crate::message::{Message, properties};

/// A check is dropped if this many checks, or this many bytes, are waiting. The broker asks again.
const CHECKS_MAX: usize = 2048;
const CHECK_BYTES_MAX: usize = 32 << 20;
const CALLBACKS_MAX: usize = 16;

/// The application's function that gives the verdict on a half message.
pub type Callback = Arc<dyn Fn(StoredMessage) -> Pin<Box<dyn Future<Output = Verdict> + Send>> + Send + Sync>;

/// The background task of a transactional producer. It runs the application's callback for each check, a bounded number
/// at a time, and sends the verdict.
pub struct TransactionChecker {
    group: String,
    callback: Callback,
    requests: mpsc::Receiver<CheckRequest>,
}

/// One check from a broker. It holds its share of the bytes that may wait.
struct CheckRequest {
    address: String,
    frame: Response,
    _permit: OwnedSemaphorePermit,
}

/// The end of the queue of checks that the producer's connections write to.
pub struct CheckQueue {
    requests: mpsc::Sender<CheckRequest>,
    budget: Arc<Semaphore>,
}

impl CheckQueue {
    pub fn push(&self, address: &str, frame: Response) {
        if let Ok(_permit) = self.budget.clone().try_acquire_many_owned(frame.body.len() as u32)
            && self.requests.try_send(CheckRequest { address: address.to_owned(), frame, _permit }).is_ok()
        {
            return;
        }
        tracing::warn!("dropping a transaction check from {address}: too many are waiting");
    }
}

impl TransactionChecker {
    pub fn new(group: String, callback: Callback) -> (TransactionChecker, CheckQueue) {
        let (asked, requests) = mpsc::channel(CHECKS_MAX);
        let queue = CheckQueue { requests: asked, budget: Arc::new(Semaphore::new(CHECK_BYTES_MAX)) };
        (TransactionChecker { group, callback, requests }, queue)
    }

    /// Runs for as long as the producer.
    pub async fn run(mut self, cluster: Arc<Cluster>) {
        let mut running = JoinSet::new();
        while let Some(check) = self.requests.recv().await {
            // A callback that panics has given no verdict, like one that does not know.
            while running.try_join_next().is_some() {}
            if running.len() == CALLBACKS_MAX {
                running.join_next().await;
            }
            let (cluster, group, callback) = (cluster.clone(), self.group.clone(), self.callback.clone());
            running.spawn(async move {
                if let Err(error) = check.answer(&cluster, group, callback).await {
                    tracing::warn!("cannot answer a transaction check from {}: {error}", check.address);
                }
            });
        }
    }
}

impl CheckRequest {
    async fn answer(&self, cluster: &Cluster, group: String, callback: Callback) -> Result<()> {
        let broker = self.frame.header.fields.field("bname").value.unwrap_or_default();
        let message = Message::decode(&mut &self.frame.body[..])
            .ok_or_else(|| Error::Malformed("a half message".into()))?;
        let stored = StoredMessage::new(&message, broker.into(), 0)?;
        let half = HalfMessage {
            address: self.address.clone(),
            group,
            topic: stored.topic().to_owned(),
            id: message.text(properties::UNIQUE_KEY).to_owned(),
            physical_offset: self.frame.number("commitLogOffset")?,
            state_offset: self.frame.number("tranStateTableOffset")?,
            is_checked: true,
        };
        half.end(cluster, callback(stored).await).await
    }
}
