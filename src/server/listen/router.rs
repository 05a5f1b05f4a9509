//! Where a client's connection goes: to a shard, or on to the primary.
//!
//! Stock clients find a new primary only at their next route poll. Until then their frames are relayed as they are,
//! including those of a connection that was being served here when the role moved.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use socket2::SockRef;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpListener;
use tokio::sync::{Semaphore, watch};
use tokio::time::{sleep, timeout};

use super::acceptor::Acceptor;
use super::ports;
use super::relay::relay;
use crate::engine::Shared;
use crate::engine::driver::{Arrivals, Client};
use crate::net::Stream;
use crate::runtime::executor::Nudge;

/// A connection that has no primary to go to for this long is closed.
const WAIT_MAX: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_millis(50);
/// What the kernel takes for a client that is not reading. Left alone it takes megabytes for each, beside `--memory`.
const UNSENT_BYTES_MAX: u32 = 128 << 10;
/// More handshakes at once would all miss their deadline when a handover moves thousands of connections.
const TLS_DIALS_MAX: usize = 32;

#[derive(Clone, Default)]
pub enum Destination {
    #[default]
    Nowhere,
    Shards(Arc<Shared>, Vec<Arc<Arrivals>>),
    /// The address of a primary that is known to serve, so that no connection goes round in a circle.
    Relay(String),
}

pub struct ClientRouter {
    pub destination: watch::Sender<Destination>,
    /// How many connections wait for a primary or are relayed.
    in_transit: AtomicUsize,
    next_shard: AtomicUsize,
    own_address: String,
    acceptor: Arc<Acceptor>,
    tls_dials: Semaphore,
}

impl ClientRouter {
    pub fn new(own_address: &str, acceptor: Arc<Acceptor>) -> Arc<ClientRouter> {
        Arc::new(ClientRouter {
            destination: watch::Sender::default(),
            in_transit: AtomicUsize::new(0),
            next_shard: AtomicUsize::new(0),
            own_address: own_address.to_owned(),
            acceptor,
            tls_dials: Semaphore::new(TLS_DIALS_MAX),
        })
    }

    pub fn route_to(&self, destination: Destination) {
        self.destination.send_replace(destination);
    }

    pub fn in_transit(&self) -> usize {
        self.in_transit.load(Relaxed)
    }

    pub async fn accept(self: Arc<Self>, port: TcpListener, slots: Arc<Semaphore>) {
        loop {
            let (stream, slot) = ports::accept(&port, &slots).await;
            if let Err(error) = SockRef::from(&stream).set_tcp_notsent_lowat(UNSENT_BYTES_MAX) {
                tracing::debug!(%error, "cannot bound a socket's unsent bytes");
            }
            let router = self.clone();
            tokio::spawn(async move {
                if let Some(Ok(stream)) = router.acceptor.admit(stream).await.map(Stream::detach) {
                    router.deliver(Client { stream, slot, output: Vec::new() });
                }
            });
        }
    }

    pub fn deliver(self: &Arc<Self>, client: Client) {
        let router = self.clone();
        router.in_transit.fetch_add(1, Relaxed);
        tokio::spawn(async move {
            if let Err(error) = router.pass_on(client).await {
                tracing::debug!(%error, "closed a connection on its way to the primary");
            }
            router.in_transit.fetch_sub(1, Relaxed);
        });
    }

    /// Wakes the shards now and then while there are many connections: see [`Nudge`].
    pub async fn nudge_shards(self: Arc<Self>, slots: Arc<Semaphore>, connections_max: usize) {
        loop {
            let is_crowded = connections_max - slots.available_permits() >= Nudge::SOCKETS;
            if is_crowded && let Destination::Shards(_, shards) = &*self.destination.borrow() {
                shards.iter().for_each(|shard| shard.nudge.send());
            }
            sleep(Duration::from_millis(if is_crowded { 20 } else { 500 })).await;
        }
    }

    async fn pass_on(&self, Client { stream, slot, output }: Client) -> io::Result<()> {
        let (is_tls, mut stream) = (stream.tls.is_some(), Stream::attach(stream)?);
        timeout(WAIT_MAX, stream.write_all(&output)).await??;
        let mut destinations = self.destination.subscribe();
        let find = async {
            loop {
                let turn = if is_tls { self.tls_dials.acquire().await.ok() } else { None };
                let destination = destinations.borrow_and_update().clone();
                match destination {
                    Destination::Shards(shared, shards) => return Ok((shared, shards)),
                    Destination::Relay(address) => {
                        if let Ok(Ok(primary)) =
                            timeout(10 * RETRY, self.acceptor.dial(&address, is_tls)).await
                        {
                            return Err((primary, address));
                        }
                    }
                    Destination::Nowhere => {}
                }
                drop(turn);
                let _ = timeout(RETRY, destinations.changed()).await;
            }
        };
        match timeout(WAIT_MAX, find).await? {
            Ok((shared, shards)) => {
                let index = self.next_shard.fetch_add(1, Relaxed) % shards.len();
                shards[index].sockets.push(Client { stream: stream.detach()?, slot, output: Vec::new() });
                shared.bells[index].ring();
                Ok(())
            }
            Err(first) => {
                let primary_now = || match &*self.destination.borrow() {
                    Destination::Nowhere => None,
                    Destination::Shards(..) => Some(self.own_address.clone()),
                    Destination::Relay(address) => Some(address.clone()),
                };
                relay(stream, first, &self.acceptor, primary_now).await
            }
        }
    }
}
