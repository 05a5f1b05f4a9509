//! When each queue lock expires, and on which connection it is held. The holders are logged, but the times are not: a
//! restart begins them again.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::engine::append::Barrier;
use crate::engine::session::Session;
use crate::log::QueueKey;
use crate::model::Name;
use crate::state::Catalog;

/// Clients renew every 20 s and trust a grant for 30 s.
const LOCK_LASTS: Duration = Duration::from_secs(60);

/// A queue and a group.
pub type LockKey = (QueueKey, Name);

/// Has an entry for each lock that the catalog names a holder for.
#[derive(Default)]
pub struct LockTable {
    grants: BTreeMap<LockKey, Grant>,
    /// How many of them each group has.
    counts: BTreeMap<Name, usize>,
}

/// The latest grant or renewal of one lock.
pub struct Grant {
    pub renewed: Instant,
    /// `None` after a restart, until the holder renews the lock.
    pub session: Option<Arc<Session>>,
    /// The point at which the holder is durable.
    pub barrier: Barrier,
}

impl LockTable {
    pub fn recover(catalog: &Catalog, now: Instant) -> LockTable {
        let mut table = LockTable::default();
        for key in catalog.locks().keys() {
            table.put(key.clone(), Grant { renewed: now, session: None, barrier: Barrier::default() });
        }
        table
    }

    pub fn get(&self, key: &LockKey) -> Option<&Grant> {
        self.grants.get(key)
    }

    pub fn unexpired(&self, key: &LockKey, now: Instant) -> Option<&Grant> {
        self.get(key).filter(|grant| now < grant.renewed + LOCK_LASTS)
    }

    pub fn expired(&self, now: Instant) -> Vec<LockKey> {
        self.grants.keys().filter(|key| self.unexpired(key, now).is_none()).cloned().collect()
    }

    pub fn has_any(&self, group: &str) -> bool {
        self.counts.contains_key(group)
    }

    pub fn put(&mut self, key: LockKey, grant: Grant) {
        let group = key.1.clone();
        if self.grants.insert(key, grant).is_none() {
            *self.counts.entry(group).or_default() += 1;
        }
    }

    pub fn remove(&mut self, key: &LockKey) {
        if self.grants.remove(key).is_some() {
            let count = self.counts.get_mut(&key.1).expect("every grant is counted");
            *count -= 1;
            if *count == 0 {
                self.counts.remove(&key.1);
            }
        }
    }
}
