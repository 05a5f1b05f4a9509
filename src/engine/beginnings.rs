//! What a queue's owner remembers of consumers that are about to begin a queue.
//!
//! A consumer without an offset works out for itself where to begin, by asking for the queue's end or searching by
//! time. Those requests name no group, so they look like any tool's. These tables connect them with what the same
//! client asks just before or just after.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::session::Session;
use crate::log::QueueKey;
use crate::model::QueueOffset;
use crate::state::members::ConnectionId;
use crate::wire::header::{Header, Language};

/// A consumer asks its next question at once. This allows for a pause of its process.
const LIMIT_LASTS: Duration = Duration::from_secs(10);
/// Its first pull may have to wait for its heartbeat, which can be 30 s away, and for a lock.
const END_LASTS: Duration = Duration::from_secs(120);
/// The number that Java 4.5.1 announces. It was the first to make all its requests on one connection by default.
const VERSION_4_5_1: i32 = 315;

/// Tells one client's requests from another's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Asker {
    Connection(ConnectionId),
    /// Old Java clients ask for offsets on the VIP port and pull on the main one.
    Host(IpAddr),
}

impl Asker {
    pub fn of(header: &Header, session: &Session) -> Asker {
        if header.language == Language::JAVA && header.version < VERSION_4_5_1 {
            Asker::Host(session.address.ip())
        } else {
            Asker::Connection(session.id)
        }
    }
}

/// The latest offsets at which a group may begin without missing what it is owed.
#[derive(Clone, Copy, Debug)]
pub struct Limit {
    /// If it asks for the queue's end, and if it searches by time.
    pub at_end: QueueOffset,
    pub by_time: QueueOffset,
}

pub struct Beginnings {
    /// For connections that have been told that their group has no offset.
    limits: FxHashMap<(QueueKey, ConnectionId), (Limit, Instant)>,
    /// The ends that clients have been told, since a broadcast member begins there.
    ends: FxHashMap<(QueueKey, Asker, QueueOffset), Instant>,
    /// Of each table.
    entries_max: usize,
}

impl Beginnings {
    pub fn new(entries_max: usize) -> Beginnings {
        Beginnings { limits: FxHashMap::default(), ends: FxHashMap::default(), entries_max }
    }

    /// Returns false if the table is full.
    pub fn set_limit(&mut self, key: QueueKey, connection: ConnectionId, limit: Limit, now: Instant) -> bool {
        let has_room = self.limits.len() < self.entries_max;
        if has_room {
            self.limits.insert((key, connection), (limit, now + LIMIT_LASTS));
        }
        has_room
    }

    /// A limit holds for the connection's next request about the queue, whichever that is.
    pub fn take_limit(&mut self, key: QueueKey, connection: ConnectionId) -> Option<Limit> {
        if self.limits.is_empty() {
            None
        } else {
            self.limits.remove(&(key, connection)).map(|(limit, _)| limit)
        }
    }

    pub fn note_end(&mut self, key: QueueKey, asker: Asker, end: QueueOffset, now: Instant) {
        if self.ends.len() < self.entries_max {
            self.ends.insert((key, asker, end), now + END_LASTS);
        }
    }

    /// Whether the client has lately been told that the queue ends at this offset. If in doubt, it has.
    pub fn was_told_end(&self, key: QueueKey, asker: Asker, offset: QueueOffset) -> bool {
        self.ends.len() >= self.entries_max || self.ends.contains_key(&(key, asker, offset))
    }

    pub fn expire(&mut self, now: Instant) {
        self.limits.retain(|_, (_, until)| now < *until);
        self.ends.retain(|_, until| now < *until);
    }
}
