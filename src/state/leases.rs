//! When each queue lock lapses. The holders are logged, but the leases are not: a restart begins them again.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::{Catalog, Name};
use crate::log::QueueKey;

/// Clients renew every 20 s and trust a grant for 30 s.
pub const LEASE: Duration = Duration::from_secs(60);

/// A queue and a group.
pub type LockKey = (QueueKey, Name);

#[derive(Debug)]
pub struct Leases(BTreeMap<LockKey, Instant>);

impl Leases {
    pub fn begin(catalog: &Catalog, now: Instant) -> Leases {
        Leases(catalog.locks().keys().map(|key| (key.clone(), now + LEASE)).collect())
    }

    pub fn is_running(&self, key: &LockKey, now: Instant) -> bool {
        self.0.get(key).is_some_and(|&end| now < end)
    }

    pub fn renew(&mut self, key: LockKey, now: Instant) {
        self.0.insert(key, now + LEASE);
    }

    pub fn release(&mut self, key: &LockKey) {
        self.0.remove(key);
    }

    pub fn lapsed(&self, now: Instant) -> Vec<LockKey> {
        self.0.iter().filter(|(_, end)| **end <= now).map(|(key, _)| key.clone()).collect()
    }
}
