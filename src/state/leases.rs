//! When each queue lock lapses, and on which connection it is held. The holders are logged, but the leases are not: a
//! restart begins them again.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::Catalog;
use crate::log::QueueKey;
use crate::model::Name;

/// Clients renew every 20 s and trust a grant for 30 s.
pub const LEASE: Duration = Duration::from_secs(60);

/// A queue and a group.
pub type LockKey = (QueueKey, Name);

/// `P` is a way to reach a connection.
#[derive(Debug)]
pub struct Lease<P> {
    pub renewed: Instant,
    /// `None` after a restart, until the holder renews it.
    pub session: Option<P>,
    /// The journal's mark at which the holder is durable.
    pub mark: u64,
}

#[derive(Debug)]
pub struct Leases<P> {
    leases: BTreeMap<LockKey, Lease<P>>,
    /// How many of them each group has.
    counts: BTreeMap<Name, usize>,
}

impl<P> Leases<P> {
    pub fn begin(catalog: &Catalog, now: Instant) -> Leases<P> {
        let mut leases = Leases { leases: BTreeMap::new(), counts: BTreeMap::new() };
        for key in catalog.locks().keys() {
            leases.put(key.clone(), Lease { renewed: now, session: None, mark: 0 });
        }
        leases
    }

    pub fn get(&self, key: &LockKey) -> Option<&Lease<P>> {
        self.leases.get(key)
    }

    pub fn running(&self, key: &LockKey, now: Instant) -> Option<&Lease<P>> {
        self.get(key).filter(|lease| now < lease.renewed + LEASE)
    }

    pub fn has_any(&self, group: &str) -> bool {
        self.counts.contains_key(group)
    }

    pub fn put(&mut self, key: LockKey, lease: Lease<P>) {
        let group = key.1.clone();
        if self.leases.insert(key, lease).is_none() {
            *self.counts.entry(group).or_default() += 1;
        }
    }

    pub fn release(&mut self, key: &LockKey) {
        if self.leases.remove(key).is_some() {
            let count = self.counts.get_mut(&key.1).expect("every lease is counted");
            *count -= 1;
            if *count == 0 {
                self.counts.remove(&key.1);
            }
        }
    }

    pub fn lapsed(&self, now: Instant) -> Vec<LockKey> {
        self.leases.keys().filter(|key| self.running(key, now).is_none()).cloned().collect()
    }
}
