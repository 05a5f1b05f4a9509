//! A producer's settings.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;

use super::checks::{Callback, CheckQueue, TransactionChecker};
use super::compression::Compressor;
use super::heartbeats::Heartbeats;
use super::permits::Permits;
use super::requests::Requests;
use super::routes::Routes;
use super::{Compression, DEFAULT_GROUP, Producer, Sender, Shared, Verdict};
use crate::client::raw::{Cluster, Event, Listener};
use crate::client::{Error, Security, StoredMessage, WAIT_MAX};
use crate::model::names;
use crate::wire::request;

/// The settings of a [`Producer`].
#[derive(Clone)]
#[must_use]
pub struct ProducerBuilder {
    name_servers: String,
    security: Security,
    sends_max: usize,
    bytes_max: usize,
    permit_timeout: Duration,
    send_timeout: Duration,
    resends_max: u32,
    route_refresh: Duration,
    compressor: Compressor,
    transactions: Option<(String, Callback)>,
}

impl Producer {
    /// Starts from the name servers' addresses, with `;` or `,` between them.
    pub fn builder(name_servers: impl Into<String>) -> ProducerBuilder {
        ProducerBuilder {
            name_servers: name_servers.into(),
            security: Security::default(),
            sends_max: 1024,
            bytes_max: 32 << 20,
            permit_timeout: Duration::from_secs(10),
            send_timeout: Duration::from_secs(30),
            resends_max: 2,
            route_refresh: Duration::from_secs(30),
            compressor: Compressor { format: None, bytes_min: 4 << 10 },
            transactions: None,
        }
    }
}

impl ProducerBuilder {
    /// An account, TLS, or both. The default has neither.
    pub fn security(self, security: Security) -> Self {
        ProducerBuilder { security, ..self }
    }

    /// How many sends may be in flight. A batch is one send. As many [`request`](Producer::request)s may wait for
    /// their replies. The default is 1,024.
    pub fn max_in_flight(self, sends: usize) -> Self {
        ProducerBuilder { sends_max: sends, ..self }
    }

    /// How many bytes of bodies and properties may be in flight. A send that is larger by itself is invalid. The
    /// default is 32 MiB.
    pub fn max_in_flight_bytes(self, bytes: usize) -> Self {
        ProducerBuilder { bytes_max: bytes, ..self }
    }

    /// How long a send waits for room among those in flight, before it fails with
    /// [`ErrorKind::PermitTimeout`](crate::client::ErrorKind::PermitTimeout). The default is 10 s.
    pub fn permit_timeout(self, timeout: Duration) -> Self {
        ProducerBuilder { permit_timeout: timeout.min(WAIT_MAX), ..self }
    }

    /// How long a send may take once it has its permit, all attempts included. One attempt gets at most this divided
    /// by one more than [`max_resends`](Self::max_resends). The default is 30 s, which outlasts a failover.
    pub fn send_timeout(self, timeout: Duration) -> Self {
        ProducerBuilder { send_timeout: timeout.min(WAIT_MAX), ..self }
    }

    /// How often a message is sent again after an attempt that may have stored it. Each can make a duplicate. Attempts
    /// that surely stored nothing do not count. The default is 2.
    pub fn max_resends(self, resends: u32) -> Self {
        ProducerBuilder { resends_max: resends, ..self }
    }

    /// How often routes are fetched. A failed attempt also has its route fetched at once. The default is 30 s.
    pub fn route_refresh(self, interval: Duration) -> Self {
        ProducerBuilder { route_refresh: interval.min(WAIT_MAX), ..self }
    }

    /// Compresses each body that has at least [`compress_from`](Self::compress_from) bytes. By default nothing is
    /// compressed.
    ///
    /// A body that would not shrink is sent as it is, and so is a batch, because the protocol cannot compress one. The
    /// work is done in the task that sends.
    pub fn compression(self, format: Compression) -> Self {
        ProducerBuilder { compressor: Compressor { format: Some(format), ..self.compressor }, ..self }
    }

    /// The smallest body to which [`compression`](Self::compression) applies. The default is 4 KiB, as in Java.
    pub fn compress_from(self, bytes: usize) -> Self {
        ProducerBuilder { compressor: Compressor { bytes_min: bytes, ..self.compressor }, ..self }
    }

    /// Allows [`Producer::begin`], and joins a group of producers that answer for each other.
    ///
    /// When a transaction of any of them has no verdict after about 6 s, the broker asks one, and `check` decides. It
    /// must say [`Verdict::Unknown`] while the work may still be under way. Up to 16 calls run at once.
    pub fn transactions<F, V>(self, group: impl Into<String>, check: F) -> Self
    where
        F: Fn(StoredMessage) -> V + Send + Sync + 'static,
        V: Future<Output = Verdict> + Send + 'static,
    {
        let callback: Callback = Arc::new(move |message| Box::pin(check(message)));
        ProducerBuilder { transactions: Some((group.into(), callback)), ..self }
    }

    /// Fails if a setting is invalid, or no name server can be reached.
    pub async fn connect(self) -> Result<Producer, Error> {
        if self.sends_max == 0 || self.bytes_max == 0 || self.send_timeout.is_zero() {
            return Err(Error::Invalid(
                "the limits on sends in flight and the send timeout cannot be 0".into(),
            ));
        }
        let group = self.transactions.as_ref().map(|(group, _)| group.clone());
        if let Some(group) = &group {
            names::check_group(group).map_err(Error::invalid)?;
        }
        let (checks, check_queue) =
            self.transactions.map(|(group, check)| TransactionChecker::new(group, check)).unzip();
        let heartbeats = Arc::new(Heartbeats::new(group.as_deref().unwrap_or(DEFAULT_GROUP)));
        let requests = Arc::new(Requests::new(self.sends_max, self.permit_timeout));
        let listener = listener(check_queue, heartbeats.clone(), requests.clone());
        let cluster = Arc::new(Cluster::connect(&self.name_servers, self.security, Some(listener)).await?);
        let routes = Arc::new(Routes::new(cluster.clone()));
        let mut tasks = JoinSet::new();
        tasks.spawn(routes.clone().keep_fresh(self.route_refresh));
        tasks.spawn(heartbeats.clone().run(cluster.clone()));
        if let Some(checks) = checks {
            heartbeats.start();
            tasks.spawn(checks.run(cluster.clone()));
        }
        let permits = Permits::new(self.sends_max, self.bytes_max, self.permit_timeout);
        let sender =
            Sender { cluster, routes, permits, timeout: self.send_timeout, resends_max: self.resends_max };
        let shared =
            Shared { sender, group, compressor: self.compressor, heartbeats, requests, _tasks: tasks };
        Ok(Producer { shared: Arc::new(shared) })
    }
}

/// Passes on what brokers send to a producer unasked.
fn listener(checks: Option<CheckQueue>, heartbeats: Arc<Heartbeats>, requests: Arc<Requests>) -> Listener {
    Arc::new(move |event| match event {
        Event::Notice { address, frame } if frame.header.code == request::CHECK_TRANSACTION => {
            if let Some(checks) = &checks {
                checks.push(address, *frame);
            }
        }
        Event::Question { frame, answer } if frame.header.code == request::PUSH_REPLY => {
            requests.handle_reply(*frame);
            *answer = Some(Vec::new());
        }
        Event::Notice { .. } | Event::Question { .. } => {}
        Event::Closed => heartbeats.handle_lost_connection(),
    })
}

impl fmt::Debug for ProducerBuilder {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("ProducerBuilder").field("name_servers", &self.name_servers).finish_non_exhaustive()
    }
}
