//! Keeps this broker registered with outside name servers, Apache's included.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::timeout;

use super::routes::Routes;
use crate::client::{Connection, Error};
use crate::runtime::clock::Now;
use crate::runtime::doorbell::Doorbell;
use crate::wire::code::request;
use crate::wire::route::{DataVersion, PRIMARY_ID, RegistrationBody, TopicConfig, TopicTable};

const INTERVAL: Duration = Duration::from_secs(30);
const RETRY: Duration = Duration::from_secs(2);
/// Well inside a client's 3 s, because an answer to a topic's creation waits for it.
const ATTEMPT_MAX: Duration = Duration::from_secs(1);
/// Keeps a registration under the frame limit. Name servers add each one to what they have.
const TOPICS_PER_REGISTRATION: usize = 20_000;

pub struct Announcer {
    routes: Arc<Routes>,
    /// Counts changes to the local broker's routes.
    revision: watch::Sender<u64>,
    /// Each name server, and the last revision that nobody need wait for it to get.
    name_servers: Vec<(String, AtomicU64)>,
}

impl Announcer {
    pub fn new(routes: Arc<Routes>, name_servers: &[String]) -> Announcer {
        let name_servers = name_servers.iter().map(|address| (address.clone(), AtomicU64::new(0))).collect();
        Announcer { routes, revision: watch::Sender::new(0), name_servers }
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
        self.name_servers.iter().all(|(_, done)| done.load(SeqCst) >= revision)
    }

    /// Call once the tasks are gone, so that no answer waits for them.
    pub fn give_up(&self) {
        self.name_servers.iter().for_each(|(_, done)| done.store(u64::MAX, SeqCst));
    }

    /// One task for each name server. They ring `bell` after each attempt; dropping one unregisters us there.
    pub fn tasks(
        self: &Arc<Self>,
        bell: &Arc<Doorbell>,
    ) -> impl Iterator<Item = impl Future<Output = ()> + use<>> {
        (0..self.name_servers.len()).map(|index| self.clone().keep_registered(index, bell.clone()))
    }

    async fn keep_registered(self: Arc<Self>, index: usize, bell: Arc<Doorbell>) {
        let (address, done) = &self.name_servers[index];
        let mut revisions = self.revision.subscribe();
        let (mut connection, mut was_failing) = (None, false);
        let mut version = DataVersion { timestamp: Now::read().wall_ms, ..Default::default() };
        loop {
            let revision = *revisions.borrow_and_update();
            let report = || {
                done.store(revision, SeqCst);
                bell.ring();
            };
            let outcome = {
                let mut attempt = std::pin::pin!(self.register(address, &mut connection, &mut version));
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
        slot: &mut Option<Connection>,
        version: &mut DataVersion,
    ) -> Result<(), Error> {
        let connection = match slot.take().filter(|connection| !connection.is_closed()) {
            Some(connection) => connection,
            None => Connection::open(address).await?,
        };
        let (local, tables) = (self.routes.local(), self.routes.tables());
        let topics: Vec<_> = tables.entries().filter(|(_, broker, _)| *broker == local.name).collect();
        // Apache's name server refuses a first registration of one topic. A new broker soon has its system topics.
        for topics in topics.chunks(TOPICS_PER_REGISTRATION).filter(|_| topics.len() > 1) {
            // Apache's name server skips the topics that it knows unless the version has changed.
            version.counter += 1;
            let topic_config_table = topics
                .iter()
                .map(|&(name, _, queues)| (name.to_owned(), TopicConfig::new(name, queues)))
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
                    .json(&body);
            });
            registered.await?.success()?;
        }
        *slot = Some(connection);
        Ok(())
    }
}
