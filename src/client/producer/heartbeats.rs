//! Keeps a producer known to the brokers, which send transaction checks and replies only to producers that they know.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::Duration;

use futures_util::future::join_all;
use serde_json::{Value, json};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};

use crate::client::raw::{Cluster, Connection, REQUEST_MAX};
use crate::client::{Error, Result, client_id};
use crate::wire::request;

const INTERVAL: Duration = Duration::from_secs(20);
/// The least time between rounds, and the first pause after one that was incomplete.
const GAP: Duration = Duration::from_millis(500);
/// How long a request waits for the first round, so that one broker which hangs does not hold it up.
const FIRST_ROUND_WAIT: Duration = Duration::from_secs(1);

/// The heartbeats of one producer. A producer that only sends needs none, so they wait until they are started.
pub struct Heartbeats {
    pub client_id: String,
    body: Value,
    started: Notify,
    has_made_round: watch::Sender<bool>,
    lost_connection: Notify,
    /// The connection on which each broker last heard of this producer. A broker ties a producer to its connection.
    known: Mutex<HashMap<String, Weak<Connection>>>,
}

impl Heartbeats {
    pub fn new(group: &str) -> Heartbeats {
        let client_id = client_id();
        Heartbeats {
            body: json!({ "clientID": client_id, "producerDataSet": [{ "groupName": group }], "consumerDataSet": [] }),
            client_id,
            started: Notify::new(),
            has_made_round: watch::Sender::new(false),
            lost_connection: Notify::new(),
            known: Mutex::default(),
        }
    }

    pub fn start(&self) {
        self.started.notify_one();
    }

    /// Gives the first round a moment to reach every broker, because Java sends its reply through any of them.
    pub async fn start_and_wait(&self) {
        self.start();
        let _ = timeout(FIRST_ROUND_WAIT, self.has_made_round.subscribe().wait_for(|&has| has)).await;
    }

    pub fn handle_lost_connection(&self) {
        self.lost_connection.notify_one();
    }

    /// Sends a heartbeat on a connection that has had none, as after a failover.
    pub async fn introduce(
        &self,
        address: &str,
        connection: &Arc<Connection>,
        deadline: Instant,
    ) -> Result<()> {
        if self.known().get(address).is_some_and(|known| known.ptr_eq(&Arc::downgrade(connection))) {
            return Ok(());
        }
        match self.send(address, connection, deadline).await {
            // The caller has sent no message yet, so the fate of that is not in doubt.
            Err(error) if error.code().is_none() => {
                Err(Error::NoBroker(format!("a heartbeat failed: {error}")))
            }
            outcome => outcome,
        }
    }

    /// Runs for as long as the producer. Heartbeats go to every broker, not only to those that it has sent to: any may
    /// hold a half message of a producer that died.
    pub async fn run(self: Arc<Self>, cluster: Arc<Cluster>) {
        self.started.notified().await;
        let (mut primaries, mut pause) = (Vec::new(), GAP);
        loop {
            let mut is_known = match cluster.look_up_primaries().await {
                Ok(found) if !found.is_empty() => {
                    primaries = found;
                    true
                }
                _ => false,
            };
            let outcomes = join_all(primaries.iter().map(|address| self.connect_and_send(&cluster, address)));
            for error in outcomes.await.into_iter().filter_map(Result::err) {
                tracing::debug!("a heartbeat of producer {} failed: {error}", self.client_id);
                is_known = false;
            }
            self.known().retain(|_, connection| connection.upgrade().is_some_and(|it| !it.is_closed()));
            self.has_made_round.send_replace(true);
            sleep(GAP).await;
            let _ = timeout(if is_known { INTERVAL } else { pause }, self.lost_connection.notified()).await;
            pause = if is_known { GAP } else { INTERVAL.min(pause * 2) };
        }
    }

    async fn connect_and_send(&self, cluster: &Cluster, address: &str) -> Result<()> {
        let deadline = Instant::now() + REQUEST_MAX;
        self.send(address, &cluster.connection_by(address, deadline).await?, deadline).await
    }

    async fn send(&self, address: &str, connection: &Arc<Connection>, deadline: Instant) -> Result<()> {
        let response = connection.call_until(request::HEARTBEAT, deadline, None, |it| it.json(&self.body));
        response.await?.success()?;
        self.known().insert(address.to_owned(), Arc::downgrade(connection));
        Ok(())
    }

    fn known(&self) -> MutexGuard<'_, HashMap<String, Weak<Connection>>> {
        self.known.lock().expect("no holder panics")
    }
}
