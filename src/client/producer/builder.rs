//! A producer's settings.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;

use super::checks::{Callback, TransactionChecker};
use super::permits::Permits;
use super::routes::Routes;
use super::{Producer, Sender, Shared, Verdict};
use crate::client::raw::Cluster;
use crate::client::{Error, Security, StoredMessage, WAIT_MAX};
use crate::model::names;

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
            transactions: None,
        }
    }
}

impl ProducerBuilder {
    /// An account, TLS, or both. The default has neither.
    pub fn security(self, security: Security) -> Self {
        ProducerBuilder { security, ..self }
    }

    /// How many sends may be in flight. A batch is one send. The default is 1,024.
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
        let (checks, listener) =
            self.transactions.map(|(group, check)| TransactionChecker::new(group, check)).unzip();
        let cluster = Arc::new(Cluster::connect(&self.name_servers, self.security, listener).await?);
        let routes = Arc::new(Routes::new(cluster.clone()));
        let mut tasks = JoinSet::new();
        tasks.spawn(routes.clone().keep_fresh(self.route_refresh));
        if let Some(checks) = checks {
            tasks.spawn(checks.run(cluster.clone()));
        }
        let permits = Permits::new(self.sends_max, self.bytes_max, self.permit_timeout);
        let sender =
            Sender { cluster, routes, permits, timeout: self.send_timeout, resends_max: self.resends_max };
        Ok(Producer { shared: Arc::new(Shared { sender, group, _tasks: tasks }) })
    }
}

impl fmt::Debug for ProducerBuilder {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("ProducerBuilder").field("name_servers", &self.name_servers).finish_non_exhaustive()
    }
}
