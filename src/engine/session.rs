//! A connection as other shards see it, and the permits that bound what it has in flight.
//!
//! Every request that leaves its connection holds a permit until its answer is back, and every answer holds one
//! until the client has taken it. So the queues between shards need no limits of their own, and overload stops
//! the reading of sockets instead of growing memory.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use arc_swap::ArcSwapOption;
use crossbeam_utils::CachePadded;

use super::settings::Budget;
use crate::security::Account;
use crate::state::members::ConnectionId;

/// A connection with less than this in a pool may add a small request even when others have filled it.
pub const SMALL_BYTES: usize = 8 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Pool {
    Sends,
    /// Pulls that may be held. All shards share this one, since a consumer's pulls all come on one connection.
    Holds,
    Reads,
    Control,
    Output,
}

/// What all of one shard's connections hold.
#[derive(Debug)]
pub struct Pools {
    held: [Arc<CachePadded<AtomicUsize>>; 5],
    limits: [usize; 5],
}

impl Pools {
    pub fn for_shards(shards: usize, budget: &Budget) -> impl Iterator<Item = Arc<Pools>> + use<> {
        let limits = [
            budget.send_bytes,
            budget.hold_bytes,
            budget.read_bytes,
            budget.control_bytes,
            budget.output_bytes,
        ];
        let holds = Arc::default();
        (0..shards).map(move |_| {
            let mut pools = Pools { held: Default::default(), limits };
            pools.held[Pool::Holds as usize] = Arc::clone(&holds);
            Arc::new(pools)
        })
    }

    pub fn held(&self, pool: Pool) -> usize {
        self.held[pool as usize].load(Relaxed)
    }

    pub fn is_full(&self, pool: Pool) -> bool {
        self.held(pool) >= self.limits[pool as usize]
    }
}

#[derive(Debug)]
pub struct Session {
    pub id: ConnectionId,
    pub shard: usize,
    pub address: SocketAddr,
    /// Our address, as this client knows it.
    pub store_host: SocketAddr,
    /// Who signed its last heartbeat. It says what the connection may be sent, never what it may ask for.
    pub account: ArcSwapOption<Account>,
    /// Nothing more reaches its client.
    pub is_closed: AtomicBool,
    held: [AtomicUsize; 5],
    pools: Arc<Pools>,
}

impl Session {
    pub fn new(
        id: ConnectionId,
        shard: usize,
        address: SocketAddr,
        store_host: SocketAddr,
        pools: Arc<Pools>,
    ) -> Session {
        Session {
            id,
            shard,
            address,
            store_host,
            account: ArcSwapOption::empty(),
            is_closed: AtomicBool::new(false),
            held: Default::default(),
            pools,
        }
    }

    /// The broker as its own client, on the first shard and with pools of its own. No connection has its id.
    pub fn own(budget: &Budget) -> Arc<Session> {
        let (nowhere, pools) = (([0, 0, 0, 0], 0).into(), Pools::for_shards(1, budget).next());
        Arc::new(Session::new(ConnectionId(0), 0, nowhere, nowhere, pools.expect("one was asked for")))
    }

    pub fn held(&self, pool: Pool) -> usize {
        self.held[pool as usize].load(Relaxed)
    }

    /// Whether one more item may start. It may overshoot the limit, so that no item is too large ever to start.
    pub fn has_room(&self, pool: Pool, is_small: bool) -> bool {
        let (own, all) = (self.held[pool as usize].load(Relaxed), self.pools.held(pool));
        let limit = self.pools.limits[pool as usize];
        // The last stretch is for one item each, so it takes thousands of connections to fill it.
        let small_limit = if own == 0 { 2 * limit } else { limit + limit / 2 };
        (own < limit / 4 && all < limit) || (is_small && own < SMALL_BYTES && all < small_limit)
    }

    pub fn permit(self: &Arc<Session>, pool: Pool, bytes: usize) -> Permit {
        let mut permit = Permit { session: self.clone(), pool, bytes: 0 };
        permit.grow(bytes);
        permit
    }
}

#[derive(Debug)]
#[must_use]
pub struct Permit {
    session: Arc<Session>,
    pool: Pool,
    bytes: usize,
}

impl Permit {
    pub fn session(&self) -> &Arc<Session> {
        &self.session
    }

    /// Whether other permits have grown to several times the pool's limit since they were admitted.
    pub fn is_crowded(&self) -> bool {
        let pools = &self.session.pools;
        pools.held(self.pool).saturating_sub(self.bytes) >= 4 * pools.limits[self.pool as usize]
    }

    pub fn grow(&mut self, bytes: usize) {
        self.bytes += bytes;
        self.session.held[self.pool as usize].fetch_add(bytes, Relaxed);
        self.session.pools.held[self.pool as usize].fetch_add(bytes, Relaxed);
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.session.held[self.pool as usize].fetch_sub(self.bytes, Relaxed);
        self.session.pools.held[self.pool as usize].fetch_sub(self.bytes, Relaxed);
    }
}

/// A request that is owed one answer.
#[derive(Debug)]
#[must_use]
pub struct ReplyTo {
    pub permit: Permit,
    /// `None` for a oneway request.
    pub opaque: Option<i32>,
}

impl ReplyTo {
    pub fn session(&self) -> &Arc<Session> {
        self.permit.session()
    }
}
