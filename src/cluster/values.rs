//! The name server's key-value table, which `mqadmin` writes to for topics that it calls ordered.
//!
//! Each node keeps the table in a small file, and answers a change once that is synced. The nodes of a cluster copy
//! each other's entries, and the later change to a key wins. So the table needs neither a primary nor a quorum, as in
//! RocketMQ, where each name server has a table of its own and tools write to all of them.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::Arc;

use arc_swap::ArcSwap;
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;

use crate::log::LogError;
use crate::log::files::{self, VALUES, VALUES_MAGIC};
use crate::model::{ErrorKind, Result};
use crate::runtime::Disk;

pub const BYTES_MAX: usize = 1 << 20;
/// Nodes that were cut off from each other can each have filled the table.
const MERGED_BYTES_MAX: usize = 4 * BYTES_MAX;
/// Deletions are remembered up to this size, so that a node which was down does not bring their keys back.
const DELETED_BYTES_MAX: usize = BYTES_MAX;
const ENTRY_BYTES: usize = 128;

/// A namespace and a key.
pub type Key = (String, String);

/// The last change to a key. Of two changes the greater wins. Its encoding is part of the file and peer formats.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Change {
    /// The wall clock's milliseconds, or one more than the key's change before if that is later.
    pub time_ms: i64,
    /// `None` for a deletion.
    value: Option<String>,
}

/// Some or all of a table.
pub type Entries = BTreeMap<Key, Change>;

/// This node's key-value table. Readers see only what is synced to disk. The name server's port reads and changes it,
/// and the controller copies entries from the other nodes.
pub struct Values {
    disk: Arc<dyn Disk>,
    /// The entries and their digest.
    table: ArcSwap<(Entries, u64)>,
    /// Held from reading the table until its successor is synced.
    writing: Mutex<()>,
}

impl Values {
    /// A damaged file is set aside, since only tools read the table. In a cluster the other nodes fill it again.
    pub fn open(disk: Arc<dyn Disk>) -> Result<Values, LogError> {
        let decode = |payload: bytes::Bytes| {
            postcard::from_bytes(&payload).map_err(|error| LogError::damaged(VALUES, error.to_string()))
        };
        let loaded = files::load(&*disk, VALUES, VALUES_MAGIC);
        let entries: Entries = match loaded.and_then(|payload| payload.map(decode).transpose()) {
            Err(error @ LogError::Damaged { .. }) => {
                let kept_in = files::set_aside(&*disk, VALUES)?;
                tracing::error!(%error, kept_in, "the name server starts without its keys and values");
                Entries::new()
            }
            loaded => loaded?.unwrap_or_default(),
        };
        let digest = digest_of(&encode(&entries));
        Ok(Values { disk, table: ArcSwap::from_pointee((entries, digest)), writing: Mutex::new(()) })
    }

    /// Equal on nodes whose tables are equal.
    pub fn digest(&self) -> u64 {
        self.table.load().1
    }

    /// As many of the entries that follow `after` as fit in one message to a peer.
    pub fn page(&self, after: Option<Key>) -> Entries {
        let (table, mut bytes) = (self.table.load(), 0);
        let rest = table.0.range((after.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded));
        let fitting = rest.take_while(|(key, change)| {
            bytes += weight(key, change);
            bytes <= BYTES_MAX
        });
        fitting.map(|(key, change)| (key.clone(), change.clone())).collect()
    }

    /// Takes over each of another node's changes that is later than ours.
    pub async fn merge(&self, theirs: Entries) -> Result<()> {
        let _writing = self.writing.lock().await;
        let mut entries = self.table.load().0.clone();
        for (key, change) in theirs {
            if weight(&key, &change) <= BYTES_MAX && entries.get(&key).is_none_or(|ours| *ours < change) {
                entries.insert(key, change);
            }
        }
        check_size(live_bytes(&entries), MERGED_BYTES_MAX)?;
        self.store(entries).await
    }

    pub fn get(&self, key: &Key) -> Option<String> {
        self.table.load().0.get(key)?.value.clone()
    }

    /// Stores a value, or deletes the key if `value` is `None`. Returns once the change is synced.
    pub async fn set(&self, key: Key, value: Option<String>, now_ms: i64) -> Result<()> {
        let _writing = self.writing.lock().await;
        let mut entries = self.table.load().0.clone();
        let time_ms = entries.get(&key).map_or(now_ms, |last| now_ms.max(last.time_ms.saturating_add(1)));
        let (is_put, change) = (value.is_some(), Change { time_ms, value });
        check_size(weight(&key, &change), BYTES_MAX)?;
        entries.insert(key, change);
        if is_put {
            check_size(live_bytes(&entries), BYTES_MAX)?;
        }
        self.store(entries).await
    }

    async fn store(&self, mut entries: Entries) -> Result<()> {
        debug_assert!(self.writing.try_lock().is_err(), "the caller holds `writing`");
        forget_oldest_deletions(&mut entries);
        if entries == self.table.load().0 {
            return Ok(());
        }
        let (disk, payload) = (self.disk.clone(), encode(&entries));
        let digest = digest_of(&payload);
        let stored =
            tokio::task::spawn_blocking(move || files::store(&*disk, VALUES, VALUES_MAGIC, &payload));
        let failed = |cause: String| ErrorKind::Failed.because(format!("the change was not saved: {cause}"));
        let stored = stored.await.map_err(|error| failed(error.to_string()))?;
        stored.map_err(|error| failed(error.to_string()))?;
        self.table.store(Arc::new((entries, digest)));
        Ok(())
    }
}

fn weight((namespace, key): &Key, change: &Change) -> usize {
    ENTRY_BYTES + namespace.len() + key.len() + change.value.as_ref().map_or(0, String::len)
}

fn live_bytes(entries: &Entries) -> usize {
    entries.iter().filter(|(_, change)| change.value.is_some()).map(|(key, change)| weight(key, change)).sum()
}

fn check_size(bytes: usize, bytes_max: usize) -> Result<()> {
    if bytes > bytes_max {
        return Err(
            ErrorKind::OverLimit.because(format!("keys and values are limited to {bytes_max} bytes in all"))
        );
    }
    Ok(())
}

/// Every node chooses the same ones, so their tables still become equal.
fn forget_oldest_deletions(entries: &mut Entries) {
    let deleted = entries.iter().filter(|(_, change)| change.value.is_none());
    let mut deleted: Vec<_> = deleted.map(|(key, change)| (change.clone(), key.clone())).collect();
    deleted.sort_unstable();
    let mut bytes = 0;
    for (change, key) in deleted.iter().rev() {
        bytes += weight(key, change);
        if bytes > DELETED_BYTES_MAX {
            entries.remove(key);
        }
    }
}

fn encode(entries: &Entries) -> Vec<u8> {
    postcard::to_stdvec(entries).expect("plain data")
}

fn digest_of(payload: &[u8]) -> u64 {
    let digest = ring::digest::digest(&ring::digest::SHA256, payload);
    u64::from_be_bytes(*digest.as_ref().first_chunk().expect("a digest has 32 bytes"))
}
