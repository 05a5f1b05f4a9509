//! When each queue lock lapses, and on which connection it is held. The holders are logged, but the grants are not: a
//! restart begins them again.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::Catalog;
use crate::log::QueueKey;
use crate::model::Name;

/// Clients renew every 20 s and trust a grant for 30 s.
pub const LOCK_EXPIRY: Duration = Duration::from_secs(60);

/// A queue and a group.
pub type LockKey = (QueueKey, Name);

/// `P` is a way to reach a connection.
#[derive(Debug)]
pub struct Grant<P> {
    pub renewed: Instant,
    /// `None` after a restart, until the holder renews it.
    pub session: Option<P>,
    /// The journal's mark at which the holder is durable.
    pub barrier: u64,
}

#[derive(Debug)]
pub struct Grants<P> {
    grants: BTreeMap<LockKey, Grant<P>>,
    /// How many of them each group has.
    counts: BTreeMap<Name, usize>,
}

impl<P> Grants<P> {
    pub fn new(catalog: &Catalog, now: Instant) -> Grants<P> {
        let mut grants = Grants { grants: BTreeMap::new(), counts: BTreeMap::new() };
        for key in catalog.locks().keys() {
            grants.put(key.clone(), Grant { renewed: now, session: None, barrier: 0 });
        }
        grants
    }

    pub fn get(&self, key: &LockKey) -> Option<&Grant<P>> {
        self.grants.get(key)
    }

    pub fn unexpired(&self, key: &LockKey, now: Instant) -> Option<&Grant<P>> {
        self.get(key).filter(|grant| now < grant.renewed + LOCK_EXPIRY)
    }

    pub fn has_any(&self, group: &str) -> bool {
        self.counts.contains_key(group)
    }

    pub fn put(&mut self, key: LockKey, grant: Grant<P>) {
        let group = key.1.clone();
        if self.grants.insert(key, grant).is_none() {
            *self.counts.entry(group).or_default() += 1;
        }
    }

    pub fn release(&mut self, key: &LockKey) {
        if self.grants.remove(key).is_some() {
            let count = self.counts.get_mut(&key.1).expect("every grant is counted");
            *count -= 1;
            if *count == 0 {
                self.counts.remove(&key.1);
            }
        }
    }

    pub fn expired(&self, now: Instant) -> Vec<LockKey> {
        self.grants.keys().filter(|key| self.unexpired(key, now).is_none()).cloned().collect()
    }
}
