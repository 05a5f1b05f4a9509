//! Finds each broker group's primary through the name servers, and opens connections to it again.
//!
//! This work is done by tasks on the `tokio` runtime, so that the load's thread never waits for it.

use std::sync::mpsc;
use std::time::Duration;

use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::client::{Cluster, Connection, Security};
use crate::net::Detached;

/// A primary that hands over keeps its connections and relays them, so only the name servers show a handover. They are
/// asked about this often while all is well.
const LOOKUP_INTERVAL: Duration = Duration::from_millis(250);
/// The pause between two lookups in a search, and between two attempts to connect. Each can add that much to a gap.
const PAUSE: Duration = Duration::from_millis(25);

/// A new connection in place of one that has failed.
pub struct Reopened {
    pub socket: usize,
    pub address: String,
    pub stream: Detached,
}

/// The load's end of the tasks. Broker groups are numbered in the order in which they were given.
pub struct Primaries {
    /// The address of each broker group's primary.
    addresses: watch::Receiver<Vec<String>>,
    is_searching: watch::Sender<bool>,
    /// For each broker group, the sockets to open again, each with the age of its last connection. A socket is in
    /// these channels at most once.
    closed: Vec<UnboundedSender<(usize, Duration)>>,
    reopened: mpsc::Receiver<Reopened>,
    _tasks: JoinSet<()>,
}

impl Primaries {
    /// `brokers` has the name of each broker group, and the present address of its primary.
    pub fn new(name_servers: &[String], security: &Security, brokers: Vec<(String, String)>) -> Primaries {
        let (names, first): (Vec<_>, Vec<_>) = brokers.into_iter().unzip();
        let ((found, addresses), is_searching) = (watch::channel(first), watch::Sender::new(false));
        let ((opened, reopened), mut tasks, mut closed) = (mpsc::channel(), JoinSet::new(), Vec::new());
        for name_server in name_servers {
            let cluster = Cluster::new(vec![name_server.clone()], security.clone());
            let last = addresses.borrow().clone();
            tasks.spawn(search(cluster, names.clone(), last, is_searching.subscribe(), found.clone()));
        }
        for broker in 0..names.len() {
            let (sender, sockets) = unbounded_channel();
            closed.push(sender);
            tasks.spawn(reopen(broker, sockets, addresses.clone(), security.clone(), opened.clone()));
        }
        Primaries { addresses, is_searching, closed, reopened, _tasks: tasks }
    }

    /// While this is set, the name servers are asked ten times as often.
    pub fn set_searching(&self, is_searching: bool) {
        self.is_searching.send_if_modified(|it| std::mem::replace(it, is_searching) != is_searching);
    }

    /// All the addresses, if one has changed since the last call.
    pub fn take_changed(&mut self) -> Option<Vec<String>> {
        self.addresses.has_changed().unwrap_or(false).then(|| self.addresses.borrow_and_update().clone())
    }

    pub fn reopen(&self, broker: usize, socket: usize, age: Duration) {
        // The task lasts as long as the runtime.
        let _ = self.closed[broker].send((socket, age));
    }

    pub fn take_reopened(&self) -> Option<Reopened> {
        self.reopened.try_recv().ok()
    }

    pub fn is_primary(&self, broker: usize, address: &str) -> bool {
        self.addresses.borrow()[broker] == address
    }
}

/// Asks one name server. Each has a task of its own, so that one which hangs holds up no other.
///
/// An address counts only when it differs from this name server's `last`. One that is cut off from the others goes on
/// naming the old primary, and must not bring the load back there.
async fn search(
    cluster: Cluster,
    names: Vec<String>,
    mut last: Vec<String>,
    mut is_searching: watch::Receiver<bool>,
    found: watch::Sender<Vec<String>>,
) {
    loop {
        let _ = timeout(LOOKUP_INTERVAL, is_searching.wait_for(|&is_searching| is_searching)).await;
        for (name, address) in cluster.primaries().await.unwrap_or_default() {
            if let Some(broker) = names.iter().position(|it| *it == name)
                && last[broker] != address
            {
                last[broker].clone_from(&address);
                found.send_modify(|addresses| addresses[broker] = address);
            }
        }
        sleep(PAUSE).await;
    }
}

/// Opens the sockets of one broker group, one after another, and keeps trying each until it succeeds.
async fn reopen(
    broker: usize,
    mut sockets: UnboundedReceiver<(usize, Duration)>,
    mut addresses: watch::Receiver<Vec<String>>,
    security: Security,
    opened: mpsc::Sender<Reopened>,
) {
    while let Some(first) = sockets.recv().await {
        // A node that accepts connections and closes them at once must not be tried in a tight loop.
        if first.1 < PAUSE {
            sleep(PAUSE).await;
        }
        let round: Vec<_> = std::iter::successors(Some(first), |_| sockets.try_recv().ok()).collect();
        for (socket, _) in round {
            let reopened = loop {
                let address = addresses.borrow_and_update()[broker].clone();
                let connected = tokio::select! {
                    connected = Connection::connect(&address, &security) => connected,
                    Ok(()) = addresses.changed() => continue,
                };
                match connected.ok().and_then(|stream| stream.detach().ok()) {
                    Some(stream) => break Reopened { socket, address, stream },
                    None => sleep(PAUSE).await,
                }
            };
            // The load may have ended meanwhile.
            let _ = opened.send(reopened);
        }
    }
}
