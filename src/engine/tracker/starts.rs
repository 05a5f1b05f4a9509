//! What a queue's owner remembers of consumers that are about to begin a queue.
//!
//! A consumer without an offset works out for itself where to begin, by asking for the queue's end or searching by
//! time. Those requests name no group, so they look like any tool's. These tables connect them with what the same
//! client asks just before or just after.

use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use crate::engine::api::ClientKey;
use crate::log::QueueKey;
use crate::model::QueueOffset;
use crate::state::ConnectionId;

/// A consumer asks its next question at once. This allows for a pause of its process.
const LIMIT_LASTS: Duration = Duration::from_secs(10);
/// Its first pull may have to wait for its heartbeat, which can be 30 s away, and for a lock.
const END_LASTS: Duration = Duration::from_secs(120);

/// One shard's two tables, each with a limit on its entries and a time after which they go.
pub struct StartHints {
    /// For connections that have been told that their group has no offset.
    limits: FxHashMap<(QueueKey, ConnectionId), (StartLimit, Instant)>,
    /// The ends that clients have been told, since a broadcast member begins there.
    ends: FxHashMap<(QueueKey, ClientKey, QueueOffset), Instant>,
    entries_max: usize,
}

/// The latest offsets at which a group may begin without missing what it is owed.
#[derive(Clone, Copy, Debug)]
pub struct StartLimit {
    /// It is told this if it asks for the queue's end.
    pub at_end: QueueOffset,
    /// It is told no more than this if it searches by time.
    pub by_time: QueueOffset,
}

impl StartHints {
    pub fn new(entries_max: usize) -> StartHints {
        StartHints { limits: FxHashMap::default(), ends: FxHashMap::default(), entries_max }
    }

    /// Returns false if the table is full.
    pub fn set_limit(
        &mut self,
        key: QueueKey,
        connection: ConnectionId,
        limit: StartLimit,
        now: Instant,
    ) -> bool {
        let has_room = self.limits.len() < self.entries_max;
        if has_room {
            self.limits.insert((key, connection), (limit, now + LIMIT_LASTS));
        }
        has_room
    }

    /// A limit holds for the connection's next request about the queue, whichever that is.
    pub fn take_limit(&mut self, key: QueueKey, connection: ConnectionId) -> Option<StartLimit> {
        if self.limits.is_empty() {
            return None;
        }
        self.limits.remove(&(key, connection)).map(|(limit, _)| limit)
    }

    pub fn note_end(&mut self, key: QueueKey, client: ClientKey, end: QueueOffset, now: Instant) {
        if self.ends.len() < self.entries_max {
            self.ends.insert((key, client, end), now + END_LASTS);
        }
    }

    /// Whether the client has lately been told that the queue ends at this offset. A full table says that it has.
    pub fn was_told_end(&self, key: QueueKey, client: ClientKey, offset: QueueOffset) -> bool {
        self.ends.len() >= self.entries_max || self.ends.contains_key(&(key, client, offset))
    }

    pub fn expire(&mut self, now: Instant) {
        self.limits.retain(|_, (_, until)| now < *until);
        self.ends.retain(|_, until| now < *until);
    }
}
