//! This node in a cluster: a replica, until the controller makes it the primary, and again once it no longer is.
//!
//! Each change of role closes the log and opens it anew, so a role begins from exactly what a restart would find.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use tokio::net::TcpListener;
use tokio::sync::{Semaphore, watch};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::primary::{Primary, Registration};
use super::replica::ReplicaThread;
use super::tunnel;
use crate::cluster::controller::Controller;
use crate::cluster::controller::peer::Greeting;
use crate::cluster::election::Report;
use crate::engine::Shared;
use crate::flush::group::{Assignment, LogStatus};
use crate::flush::replica::ReplicaConfig;
use crate::flush::replication::ReplicationState;
use crate::server::config::ClusterConfig;
use crate::server::listen::ports;
use crate::server::listen::router::Destination;
use crate::server::node::Node;
use crate::state::State;
use crate::state::change::FORMAT_LEVEL;

const PEER_CONNECTIONS_MAX: usize = 1024;
const GREETING_MAX: Duration = Duration::from_secs(5);
const TICK: Duration = Duration::from_millis(25);
/// How long a stop waits for a successor that could take over, and for the one that is taking over.
const SUCCESSOR_WITHIN: Duration = Duration::from_secs(5);

/// A primary whose disk has finished nothing for this long makes way.
const DISK_STALL_MAX: Duration = Duration::from_secs(6);

/// Takes a replica's socket, while this node is a primary.
type FeedSink = Option<Box<dyn Fn(std::net::TcpStream) + Send + Sync>>;

pub struct Member {
    node: Arc<Node>,
    controller: Arc<Controller>,
    membership: ClusterConfig,
    feeds: Arc<watch::Sender<FeedSink>>,
    /// When a signal came.
    stopping: watch::Receiver<Option<Instant>>,
}

impl Member {
    pub fn new(
        node: Arc<Node>,
        controller: Arc<Controller>,
        membership: ClusterConfig,
        port: TcpListener,
        stopping: watch::Receiver<Option<Instant>>,
    ) -> Member {
        let feeds = Arc::new(watch::Sender::new(None));
        tokio::spawn(serve_peers(port, controller.clone(), feeds.clone()));
        Member { node, controller, membership, feeds, stopping }
    }

    /// Calls `ready` once the log has opened, and returns when it is time to exit.
    pub async fn run(mut self, ready: impl FnOnce()) -> anyhow::Result<()> {
        let mut ready = Some(ready);
        let mut announce = || ready.take().into_iter().for_each(|ready| ready());
        if self.membership.is_witness {
            announce();
            return Ok(self.stopping.wait_for(Option::is_some).await.map(drop)?);
        }
        let mut listed = None;
        loop {
            let follower = self.start_follower().await?;
            announce();
            let elected = self.follow(&follower, listed).await;
            spawn_blocking(|| follower.stop()).await?.context("the replica has failed")?;
            let Some(assignment) = elected else { return Ok(()) };
            listed = self.lead(assignment).await?;
            if listed.is_none() {
                return Ok(());
            }
        }
    }

    async fn start_follower(&self) -> anyhow::Result<ReplicaThread> {
        let Report { address, incarnation, .. } = self.controller.report.borrow().clone();
        let (disk, settings) = (self.node.disk.clone(), self.node.settings.log);
        let config = ReplicaConfig {
            disk,
            settings,
            empty_state: || Box::new(State::empty()),
            address,
            incarnation,
            format_level: FORMAT_LEVEL,
        };
        let peering = self.controller.peering.clone();
        let started = spawn_blocking(|| ReplicaThread::start(config, peering)).await?;
        started.with_context(|| format!("cannot open the log in {}", self.node.data_dir.display()))
    }

    /// Returns the assignment that makes this node the primary, or `None` to exit.
    async fn follow(&self, follower: &ReplicaThread, mut listed: Option<Registration>) -> Option<Assignment> {
        let (mut views, began) = (self.controller.view.subscribe(), Instant::now());
        let mut served_at = began;
        while !follower.has_failed() {
            let (log, stopping_since) = (follower.status(), *self.stopping.borrow());
            self.report(|report| (report.log, report.is_leaving) = (log, stopping_since.is_some()));
            let (current, me) = (self.assignment(), self.controller.report.borrow().clone());
            let current = current.filter(|current| current.epoch > me.resigned);
            if current.as_ref().is_some_and(|it| {
                it.primary.incarnation == me.incarnation && Some(it.primary.node) == log.map(|log| log.node)
            }) {
                return current;
            } else if let Some(stale) = current.as_ref().filter(|it| it.primary.incarnation == me.incarnation)
            {
                // Elected on a report from before our log was replaced.
                self.report(|report| report.resigned = stale.epoch);
            }
            let current = current.filter(|current| current.primary.address != me.address);
            follower.follow(
                current
                    .as_ref()
                    .and_then(|it| Some((it.primary.address.parse::<SocketAddr>().ok()?, it.epoch))),
            );

            let primary = current.and_then(|it| {
                views.borrow().node(&it.primary.address).filter(|node| node.serving == it.epoch).cloned()
            });
            let is_served = primary.is_some();
            self.node.router.destination.send_replace(
                primary.map_or(Destination::Nowhere, |node| Destination::Relay(node.client_address)),
            );
            served_at = if is_served { Instant::now() } else { served_at };
            let is_hopeless = served_at.elapsed() >= SUCCESSOR_WITHIN;
            // The successor's registration may come a moment after its report.
            listed.take_if(|_| began.elapsed() >= SUCCESSOR_WITHIN);
            if let Some(since) = stopping_since {
                let is_staying = |(node, is_alive): &(Report, bool)| {
                    *is_alive && !node.is_leaving && node.group == me.group
                };
                // Having resigned, we are a voter that our successor may need.
                let is_needed = me.resigned > 0 && !is_served && views.borrow().nodes.iter().any(is_staying);
                let is_done = *self.node.router.in_transit.borrow() == 0
                    || since.elapsed() >= self.membership.relay_grace;
                if is_hopeless || (is_done && !is_needed) {
                    break;
                }
            }
            let _ = timeout(2 * TICK, views.changed()).await;
        }
        None
    }

    /// Serves for one epoch. Returns `None` to exit, rather than carry on as a replica.
    async fn lead(&self, assignment: Assignment) -> anyhow::Result<Option<Registration>> {
        let (epoch, node_id) = (assignment.epoch, assignment.primary.node);
        tracing::info!(epoch, "taking over as the primary");
        self.node.router.destination.send_replace(Destination::Nowhere);
        let exchange = ReplicationState::new(assignment, self.membership.min_in_sync);
        exchange.levels.expect(self.controller.levels_in_group());
        let mut primary = Primary::start(&self.node, Some(exchange.clone())).await?;
        let (shared, feeds) = (primary.threads.shared.clone(), primary.threads.feeds.clone());
        let bell = shared.progress.bell.clone();
        self.feeds.send_replace(Some(Box::new(move |socket| {
            feeds.push(socket);
            bell.ring();
        })));

        let mut views = self.controller.view.subscribe();
        let mut last_sync = (shared.log.durable.get(), Instant::now());
        let carries_on = loop {
            if !self.exchange_with(&exchange, &shared) {
                break true;
            }
            if shared.log.durable.get() > last_sync.0 || !shared.log.has_unsynced_writes() {
                last_sync = (shared.log.durable.get(), Instant::now());
            } else if last_sync.1.elapsed() >= DISK_STALL_MAX
                && self.controller.check_successor(epoch).is_ok()
            {
                tracing::error!("making way for a replica, because the disk has stopped answering");
                shared.progress.depose();
                // Said first, because the threads may never stop.
                self.report(|report| report.resigned = epoch);
                break true;
            }
            let has_copies = exchange.assignment.load().in_sync.len() >= self.membership.min_in_sync
                && !shared.progress.is_short_of_copies();
            if !primary.is_serving && shared.is_established() {
                primary.serve();
            }
            if primary.is_serving {
                let own = self.controller.report.borrow().address.clone();
                let others = views.borrow().nodes.clone().into_iter().filter(|(node, _)| node.address != own);
                others
                    .filter_map(|(node, _)| node.name_server)
                    .for_each(|address| primary.announce_to(&address, &self.node.security.to_peers));
            }
            self.report(|report| {
                report.log = Some(LogStatus {
                    node: node_id,
                    log_id: shared.log.geometry.log_id,
                    epoch,
                    end: shared.log.durable.get(),
                    is_damaged: false,
                });
                if let Some(extension) = &mut report.extension {
                    extension.log_level = shared.format_level();
                }
                (report.serving, report.is_writable) =
                    (if primary.is_serving { epoch } else { 0 }, has_copies);
            });
            match *self.stopping.borrow() {
                _ if shared.progress.failure().is_some() => break false,
                Some(_) if self.controller.check_successor(epoch).is_ok() => break true,
                Some(since)
                    if since.elapsed() >= SUCCESSOR_WITHIN
                        || exchange.assignment.load().in_sync.len() == 1 =>
                {
                    break false;
                }
                _ if *self.controller.resignation.borrow() == epoch => break true,
                _ => {}
            }
            let _ = timeout(TICK, views.changed()).await;
        };

        // Only when every accepted write has its answer may another take over without failing one.
        let mut stopping = std::pin::pin!(primary.stop());
        let (listed, stopped) = loop {
            // The last commits may wait for a change of the set.
            self.exchange_with(&exchange, &shared);
            if let Ok(stopped) = timeout(TICK, &mut stopping).await {
                break stopped;
            }
        };
        self.feeds.send_replace(None);
        let is_leaving = self.stopping.borrow().is_some();
        self.report(|report| {
            (report.serving, report.is_writable, report.proposal) = (0, false, None);
            (report.resigned, report.is_leaving) = (epoch, is_leaving);
            report.log.iter_mut().for_each(|log| log.end = shared.log.durable.get());
        });
        stopped.map(|()| carries_on.then_some(listed))
    }

    /// Carries the flush core's proposal to the controller, and the decision and the members' levels back. False once
    /// we are deposed.
    fn exchange_with(&self, exchange: &ReplicationState, shared: &Shared) -> bool {
        let known = exchange.assignment.load();
        let Some(current) = self.assignment().filter(|current| current.epoch == known.epoch) else {
            if shared.progress.failure().is_none() {
                tracing::warn!(epoch = known.epoch, "deposed: another node is the primary now");
            }
            shared.progress.depose();
            return false;
        };
        if current.version > known.version {
            exchange.assignment.store(Arc::new(current));
            shared.progress.bell.ring();
        }
        exchange.levels.expect(self.controller.levels_in_group());
        self.report(|report| report.proposal = exchange.proposal.load().as_deref().cloned());
        true
    }

    fn assignment(&self) -> Option<Assignment> {
        self.controller.view.borrow().groups.0.get(&self.node.routes.local().name).cloned()
    }

    /// A change of anything but the log's end goes out at once.
    fn report(&self, change: impl FnOnce(&mut Report)) {
        self.controller.report.send_if_modified(|report| {
            let before = report.clone();
            change(report);
            Report { log: report.log, ..before.clone() } != *report
                || before.log.is_some() != report.log.is_some()
        });
    }
}

async fn serve_peers(port: TcpListener, controller: Arc<Controller>, feeds: Arc<watch::Sender<FeedSink>>) {
    let (slots, last_refusal) =
        (Arc::new(Semaphore::new(PEER_CONNECTIONS_MAX)), Arc::new(watch::Sender::new(String::new())));
    for connection in 1.. {
        let (socket, slot) = ports::accept(&port, &slots).await;
        let (controller, feeds, last_refusal) = (controller.clone(), feeds.clone(), last_refusal.clone());
        tokio::spawn(async move {
            let peer = socket.peer_addr().ok();
            match timeout(GREETING_MAX, controller.peering.admit(socket))
                .await
                .map_err(std::io::Error::from)
                .flatten()
            {
                Ok((stream, Greeting { is_replica: false, .. })) => {
                    _ = controller.serve(stream, connection).await
                }
                Ok((stream, _)) => {
                    // A replica may hear of our election before we have opened the log.
                    let mut feeds = feeds.subscribe();
                    if let Ok(Ok(sink)) = timeout(GREETING_MAX, feeds.wait_for(Option::is_some)).await
                        && let Some(sink) = sink.as_ref()
                        && let Ok(socket) = tunnel::open(stream, slot)
                    {
                        sink(socket);
                    }
                }
                Err(error)
                    if error.kind() == std::io::ErrorKind::Other
                        && last_refusal.send_replace(error.to_string()) != error.to_string() =>
                {
                    tracing::warn!(?peer, cause = %error, "refused a peer");
                }
                Err(_) => {}
            }
        });
    }
}
