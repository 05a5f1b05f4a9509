//! Keeps this broker registered with the other nodes' name servers and with outside ones, Apache's included.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use arc_swap::ArcSwap;
use tokio::sync::watch;
use tokio::time::timeout;

use super::routes::{NAME_ONLY, Routes};
use crate::client::{Connection, Error, Security};
use crate::model::route::{LogEpoch, PRIMARY_ID};
use crate::runtime::clock::Now;
use crate::runtime::doorbell::Doorbell;
use crate::wire::code::request;
use crate::wire::route::{DataVersion, RegistrationBody, TopicConfig, TopicTable};

const INTERVAL: Duration = Duration::from_secs(30);
const RETRY: Duration = Duration::from_millis(500);
/// Well inside a client's 3 s, because an answer to a topic's creation waits for it.
const ATTEMPT_MAX: Duration = Duration::from_secs(1);
/// Keeps a registration under the frame limit. Name servers add each one to what they have.
const TOPICS_PER_REGISTRATION: usize = 20_000;

/// Gives the account and the TLS for a registration, which can change with a reload. It is told how many attempts have
/// failed, so that it can try one way after another.
pub type SecuritySource = Arc<dyn Fn(u64) -> Security + Send + Sync>;

pub struct Announcer {
    routes: Arc<Routes>,
    /// Counts changes to the local broker's routes.
    revision: watch::Sender<u64>,
    /// Each name server, and the last revision that nobody need wait for it to get.
    name_servers: ArcSwap<Vec<(String, Arc<AtomicU64>)>>,
    log_epoch: LogEpoch,
}

impl Announcer {
    pub fn new(routes: Arc<Routes>, log_epoch: LogEpoch) -> Announcer {
        Announcer { routes, revision: watch::Sender::new(0), name_servers: ArcSwap::default(), log_epoch }
    }

    /// Call after the local routes have changed.
    pub fn announce(&self) {
        self.revision.send_modify(|revision| *revision += 1);
    }

    pub fn revision(&self) -> u64 {
        *self.revision.borrow()
    }

    /// Whether every name server has got `revision`, or has failed to.
    pub fn has_announced(&self, revision: u64) -> bool {
        self.name_servers.load().iter().all(|(_, done)| done.load(SeqCst) >= revision)
    }

    pub fn log_epoch(&self) -> LogEpoch {
        self.log_epoch
    }

    /// The task for a name server that is new to us. It rings `bell` after each attempt, and dropping it
    /// unregisters us there. Only the control thread calls this.
    pub fn add(
        self: &Arc<Self>,
        address: &str,
        security: &SecuritySource,
        bell: &Arc<Doorbell>,
    ) -> Option<impl Future<Output = ()> + use<>> {
        let known = self.name_servers.load();
        known.iter().all(|(other, _)| other != address).then(|| {
            let done = Arc::new(AtomicU64::new(0));
            self.name_servers
                .store(Arc::new(known.iter().cloned().chain([(address.to_owned(), done.clone())]).collect()));
            self.clone().keep_registered(address.to_owned(), security.clone(), done, bell.clone())
        })
    }

    async fn keep_registered(
        self: Arc<Self>,
        address: String,
        security: SecuritySource,
        done: Arc<AtomicU64>,
        bell: Arc<Doorbell>,
    ) {
        let address = &*address;
        let mut revisions = self.revision.subscribe();
        let (mut connection, mut was_failing, mut failures) = (None, false, 0);
        let mut version = DataVersion { timestamp: Now::read().wall_ms, ..Default::default() };
        loop {
            let revision = *revisions.borrow_and_update();
            let report = || {
                done.store(revision, SeqCst);
                bell.ring();
            };
            let outcome = {
                let mut attempt =
                    std::pin::pin!(self.register(address, security(failures), &mut connection, &mut version));
                let in_time = timeout(ATTEMPT_MAX, &mut attempt).await;
                report();
                match in_time {
                    Ok(outcome) => outcome,
                    Err(_) => {
                        // Whoever changes a topic meanwhile should not wait for a slow name server either.
                        done.store(u64::MAX, SeqCst);
                        attempt.await
                    }
                }
            };
            match (&outcome, was_failing) {
                (Err(error), false) => tracing::warn!(address, %error, "cannot register with a name server"),
                (Ok(()), true) => tracing::info!(address, "registered with a name server again"),
                _ => {}
            }
            was_failing = outcome.is_err();
            failures += u64::from(was_failing);
            let lost = async {
                match &connection {
                    Some(connection) => connection.closed().await,
                    None => std::future::pending().await,
                }
                tokio::time::sleep(RETRY).await;
            };
            tokio::select! {
                _ = timeout(if was_failing { RETRY } else { INTERVAL }, revisions.changed()) => {}
                () = lost => {}
            }
        }
    }

    async fn register(
        &self,
        address: &str,
        security: Security,
        slot: &mut Option<Connection>,
        version: &mut DataVersion,
    ) -> Result<(), Error> {
        let connection = match slot.take().filter(|connection| !connection.is_closed()) {
            Some(connection) => connection,
            None => Connection::open(address, &security).await?,
        };
        let (local, tables) = (self.routes.local(), self.routes.tables());
        let mut topics: Vec<_> = tables.local_topics().collect();
        // A new broker registers once it has its system topics. Apache's name server refuses a first registration of one.
        if topics.len() <= 1 {
            topics.clear();
        } else {
            // Admin clients find the brokers for a new topic by these routes.
            for name in [&*local.cluster, &*local.name] {
                if topics.iter().all(|(topic, _)| *topic != name) {
                    topics.push((name, NAME_ONLY));
                }
            }
        }
        let is_complete = topics.len() <= TOPICS_PER_REGISTRATION;
        for topics in topics.chunks(TOPICS_PER_REGISTRATION) {
            // Apache's name server skips the topics that it knows unless the version has changed.
            version.counter += 1;
            let topic_config_table = topics
                .iter()
                .map(|&(name, queues)| (name.to_owned(), TopicConfig::new(name, queues)))
                .collect();
            let table = TopicTable { data_version: *version, topic_config_table };
            let body =
                RegistrationBody { filter_server_list: Vec::new(), topic_config_serialize_wrapper: table };
            let registered = connection.call(request::REGISTER_BROKER, |command| {
                command
                    .text("clusterName", &local.cluster)
                    .text("brokerName", &local.name)
                    .text("brokerAddr", &local.address)
                    .text("haServerAddr", &local.address)
                    .number("brokerId", PRIMARY_ID)
                    .text("compressed", "false")
                    .number("bodyCrc32", 0)
                    .number("keroloxLogId", self.log_epoch.log_id)
                    .number("keroloxEpoch", self.log_epoch.epoch)
                    .number("keroloxComplete", u8::from(is_complete))
                    .json(&body);
            });
            registered.await?.success()?;
        }
        *slot = Some(connection);
        Ok(())
    }
}
