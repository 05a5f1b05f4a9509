//! Answers the brokers' checks on half messages (request 39), and sends the heartbeats without which no check would
//! come.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::{HalfMessage, Verdict};
use crate::client::raw::{Cluster, Event, Listener, Response};
use crate::client::{Error, Result, StoredMessage, client_id};
use crate::message::{Message, properties};
use crate::wire::request;

/// A check is dropped if this many checks, or this many bytes, are waiting. The broker asks again.
const CHECKS_MAX: usize = 2048;
const CHECK_BYTES_MAX: usize = 32 << 20;
const CALLBACKS_MAX: usize = 16;
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(20);
const HEARTBEAT_GAP: Duration = Duration::from_millis(500);

/// The application's function that gives the verdict on a half message.
pub type Callback = Arc<dyn Fn(StoredMessage) -> Pin<Box<dyn Future<Output = Verdict> + Send>> + Send + Sync>;

/// The background task of a transactional producer. It runs the application's callback for each check, a bounded number
/// at a time, and sends the verdict.
pub struct TransactionChecker {
    group: String,
    callback: Callback,
    requests: mpsc::Receiver<CheckRequest>,
    lost_connection: Arc<Notify>,
}

/// One check from a broker. It holds its share of the bytes that may wait.
struct CheckRequest {
    address: String,
    frame: Response,
    _permit: OwnedSemaphorePermit,
}

impl TransactionChecker {
    /// The listener is for the producer's connections.
    pub fn new(group: String, callback: Callback) -> (TransactionChecker, Listener) {
        let (asked, requests) = mpsc::channel(CHECKS_MAX);
        let (budget, lost_connection) = (Arc::new(Semaphore::new(CHECK_BYTES_MAX)), Arc::new(Notify::new()));
        let checks =
            TransactionChecker { group, callback, requests, lost_connection: lost_connection.clone() };
        let listener = move |event: Event<'_>| match event {
            Event::Notice { address, frame } if frame.header.code == request::CHECK_TRANSACTION => {
                if let Ok(_permit) = budget.clone().try_acquire_many_owned(frame.body.len() as u32)
                    && asked
                        .try_send(CheckRequest { address: address.to_owned(), frame: *frame, _permit })
                        .is_ok()
                {
                    return;
                }
                tracing::warn!("dropping a transaction check from {address}: too many are waiting");
            }
            Event::Notice { .. } => {}
            Event::Closed => lost_connection.notify_one(),
        };
        (checks, Arc::new(listener))
    }

    /// Runs for as long as the producer.
    pub async fn run(mut self, cluster: Arc<Cluster>) {
        let answer_all = async {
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
        };
        tokio::join!(answer_all, send_heartbeats(&cluster, &self.group, &self.lost_connection));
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

/// Sends heartbeats to every broker, not only those that it has sent to: any may hold a half message of a producer that died.
async fn send_heartbeats(cluster: &Cluster, group: &str, lost_connection: &Notify) {
    let heartbeat = json!({ "clientID": client_id(), "producerDataSet": [{ "groupName": group }], "consumerDataSet": [] });
    let (mut primaries, mut pause) = (Vec::new(), HEARTBEAT_GAP);
    loop {
        let mut is_known = match cluster.look_up_primaries().await {
            Ok(found) if !found.is_empty() => {
                primaries = found;
                true
            }
            _ => false,
        };
        for address in &primaries {
            if let Err(error) =
                cluster.ask(address, request::HEARTBEAT, |command| command.json(&heartbeat)).await
            {
                tracing::debug!("a heartbeat of producer group {group} failed: {error}");
                is_known = false;
            }
        }
        sleep(HEARTBEAT_GAP).await;
        let _ = timeout(if is_known { HEARTBEAT_INTERVAL } else { pause }, lost_connection.notified()).await;
        pause = if is_known { HEARTBEAT_GAP } else { HEARTBEAT_INTERVAL.min(pause * 2) };
    }
}
