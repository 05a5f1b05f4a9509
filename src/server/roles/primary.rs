//! This node as the one that serves its log: a standalone broker, or a group's primary for one epoch.

use std::sync::Arc;

use anyhow::Context;
use tokio::task::{JoinSet, spawn_blocking};

use super::threads::Threads;
use crate::cluster::announcer::SecuritySource;
use crate::cluster::neighbours::SecuritySources;
use crate::engine::Engine;
use crate::flush::replication::ReplicationState;
use crate::runtime::clock::Now;
use crate::server::config::security::SecurityConfig;
use crate::server::listen::router::Destination;
use crate::server::node::Node;

pub struct Primary {
    node: Arc<Node>,
    pub threads: Threads,
    announcers: JoinSet<()>,
}

impl Primary {
    /// Opens the log and its next epoch. No client is served before [`Primary::serve`].
    pub async fn start(node: &Arc<Node>, group: Option<Arc<ReplicationState>>) -> anyhow::Result<Primary> {
        let opening = node.clone();
        let threads = spawn_blocking(move || {
            let Node { disk, settings, routes, data_dir, .. } = &*opening;
            let engine = Engine::open(disk.clone(), settings.clone(), routes.clone(), group, Now::read);
            Threads::start(engine.with_context(|| format!("cannot open the log in {}", data_dir.display()))?)
        });
        Ok(Primary { node: node.clone(), threads: threads.await??, announcers: JoinSet::new() })
    }

    /// Takes clients, and enters the routes of our own name server and of the outside ones.
    pub fn serve(&mut self) {
        let (node, shared) = (self.node.clone(), self.threads.shared.clone());
        node.routes.open_local(shared.announcer.log_epoch());
        let SecurityConfig { to_peers, to_outside, .. } = &node.security;
        let security = SecuritySources { to_peers: to_peers.clone(), to_outside: to_outside.clone() };
        self.announcers.spawn(shared.neighbours.serve(node.name_servers.clone(), security));
        node.router.route_to(Destination::Shards(shared, self.threads.arrivals.clone()));
        node.name_servers.iter().for_each(|address| self.register(address, &node.security.to_outside));
    }

    /// Does nothing for an address that it has had before.
    pub fn register(&mut self, address: &str, security: &SecuritySource) {
        let shared = &self.threads.shared;
        self.announcers.extend(shared.announcer.add(address, security, &shared.bells[0]));
    }

    /// Finishes what was accepted, and passes the clients' connections on. Fails if the log did.
    pub async fn stop(self) -> (Registration, anyhow::Result<()>) {
        let Primary { node, threads, announcers, .. } = self;
        node.router.route_to(Destination::Nowhere);
        let arrivals = threads.arrivals.clone();
        let stopped = spawn_blocking(|| threads.stop()).await.map_err(Into::into).flatten();
        for shard in arrivals {
            std::iter::from_fn(|| shard.departures.pop().or_else(|| shard.sockets.pop()))
                .for_each(|client| node.router.deliver(client));
        }
        (Registration { node, _announcers: announcers }, stopped)
    }
}

/// Keeps a former primary in the routes, so that they have no gap before its successor replaces it there.
pub struct Registration {
    node: Arc<Node>,
    _announcers: JoinSet<()>,
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.node.routes.close_local();
    }
}
