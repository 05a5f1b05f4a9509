//! Offsets that an operator has set, and that a consumer may not have heard of yet.
//!
//! A consumer that has not heard of a reset goes on committing its old offset, which would undo the reset. So until a
//! connection shows that it knows, its commits are refused and its pulls are sent to the group's offset. That lasts
//! until a minute after the first one knows, since two members can hold one queue for that long. The log holds these
//! resets too, so the same is true after a restart or a failover.

use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use crate::log::QueueKey;
use crate::model::{Name, QueueOffset};
use crate::state::change::{self, QueueChange};
use crate::state::members::RETURN_WITHIN;
use crate::state::{Catalog, ConnectionId, Queues};

/// Longer than the members of a group can disagree about whose a queue is.
const GUARDED_FOR: Duration = Duration::from_secs(60);
/// Beyond this, the connection that was noted first is forgotten, and is told again.
const CONNECTIONS_MAX: usize = 8;

/// One shard's open resets. There is at most one for each offset, so the limit on offsets bounds them.
#[derive(Default)]
pub struct Resets {
    open: FxHashMap<(QueueKey, Name), Reset>,
    /// The resets that are over, while the log still says otherwise.
    ended: Vec<(QueueKey, Name)>,
}

/// The reset of one offset, with what each connection that has asked knows of it.
pub struct Reset {
    connections: Vec<(ConnectionId, Awareness)>,
    /// When the first consumer showed that it knows.
    taken_up: Option<Instant>,
    is_logged: bool,
    /// After a restart, the consumer's connection looks like a tool's until its heartbeat has come.
    members_known_from: Instant,
}

/// How far a connection is with a reset.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Awareness {
    /// It had the queue at the time, so it must be told even if it happens to ask for the new offset.
    Stale,
    /// A pull has been sent to the new offset.
    Told,
    /// A pull has asked for the new offset.
    Knows,
}

impl Reset {
    pub fn is_taken_up(&self) -> bool {
        self.taken_up.is_some()
    }

    pub fn is_known_to(&self, connection: ConnectionId) -> bool {
        self.awareness(connection) == Some(Awareness::Knows)
    }

    /// Whether a commit from a connection that is not a member of the group can only be an operator's.
    pub fn is_operator(&self, connection: ConnectionId, now: Instant) -> bool {
        self.awareness(connection).is_none() && now >= self.members_known_from
    }

    fn awareness(&self, connection: ConnectionId) -> Option<Awareness> {
        self.connections.iter().find(|(other, _)| *other == connection).map(|(_, awareness)| *awareness)
    }

    fn set(&mut self, connection: ConnectionId, awareness: Awareness) {
        self.connections.retain(|(other, _)| *other != connection);
        if self.connections.len() == CONNECTIONS_MAX {
            self.connections.remove(0);
        }
        self.connections.push((connection, awareness));
    }
}

impl Resets {
    pub fn recover(queues: &Queues, now: Instant) -> Resets {
        let members_known_from = now + RETURN_WITHIN;
        let open = queues.resets().map(|(key, reader)| {
            (
                (key, reader.clone()),
                Reset { connections: Vec::new(), taken_up: None, is_logged: true, members_known_from },
            )
        });
        Resets { open: open.collect(), ended: Vec::new() }
    }

    pub fn get(&self, key: QueueKey, reader: &Name) -> Option<&Reset> {
        if self.open.is_empty() { None } else { self.open.get(&(key, reader.clone())) }
    }

    fn get_mut(&mut self, key: QueueKey, reader: &Name) -> Option<&mut Reset> {
        if self.open.is_empty() { None } else { self.open.get_mut(&(key, reader.clone())) }
    }

    /// `holder` is who has the queue. `log` takes the record, and is `None` while the log's format level has no such
    /// kind. The record of the offset itself must be there already.
    pub fn begin(
        &mut self,
        (key, reader): (QueueKey, &Name),
        offset: QueueOffset,
        holder: Option<ConnectionId>,
        log: Option<&mut Vec<u8>>,
        now: Instant,
    ) {
        let connections = holder.map(|holder| (holder, Awareness::Stale)).into_iter().collect();
        let reset = Reset { connections, taken_up: None, is_logged: log.is_some(), members_known_from: now };
        self.open.insert((key, reader.clone()), reset);
        if let Some(out) = log {
            let record = change::Reset { queue: key.queue, group: reader.clone(), offset: Some(offset) };
            QueueChange::Reset(record).encode(key.topic, out);
        }
    }

    /// Call as a pull for the offset `asked` arrives, before its commit. `current` is the group's offset.
    pub fn handle_pull(
        &mut self,
        (key, group): (QueueKey, &Name),
        connection: ConnectionId,
        asked: QueueOffset,
        current: QueueOffset,
        now: Instant,
    ) {
        let Some(reset) = self.get_mut(key, group) else { return };
        // A member that has taken the queue since begins at the group's offset by itself, which may have moved on.
        let is_in_step = asked == current || (reset.is_taken_up() && asked < current);
        if is_in_step && reset.awareness(connection) != Some(Awareness::Stale) {
            reset.set(connection, Awareness::Knows);
            reset.taken_up.get_or_insert(now);
        }
    }

    /// Whether this connection's pull must be sent to the group's offset. The caller then does that.
    pub fn must_tell(&mut self, key: QueueKey, group: &Name, connection: ConnectionId) -> bool {
        let Some(reset) = self.get_mut(key, group).filter(|reset| !reset.is_known_to(connection)) else {
            return false;
        };
        reset.set(connection, Awareness::Told);
        true
    }

    pub fn end(&mut self, key: QueueKey, reader: &Name) {
        if self.open.remove(&(key, reader.clone())).is_some_and(|reset| reset.is_logged) {
            self.ended.push((key, reader.clone()));
        }
    }

    pub fn expire(&mut self, now: Instant) {
        let over = self.open.extract_if(|_, reset| reset.taken_up.is_some_and(|at| now - at >= GUARDED_FOR));
        self.ended.extend(over.filter(|(_, reset)| reset.is_logged).map(|(key, _)| key));
    }

    /// Call when these offsets are deleted, which ends their resets in the log too.
    pub fn forget(&mut self, is_meant: impl Fn(QueueKey, &str) -> bool) {
        self.open.retain(|(key, reader), _| !is_meant(*key, reader));
    }

    pub fn has_ended(&self) -> bool {
        !self.ended.is_empty()
    }

    /// Appends a record for each reset that is over, unless another has followed it.
    pub fn log_ended(&mut self, catalog: &Catalog, out: &mut Vec<u8>) {
        for (key, group) in self.ended.drain(..).filter(|ended| !self.open.contains_key(ended)) {
            if catalog.topic_by_id(key.topic).is_some() {
                QueueChange::Reset(change::Reset { queue: key.queue, group, offset: None })
                    .encode(key.topic, out);
            }
        }
    }
}
