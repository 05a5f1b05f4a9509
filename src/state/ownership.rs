//! Who may pull a queue while the members of a group disagree about whose it is.
//!
//! Each member deals out the queues from its own copy of the route, and the copies are up to 50 s apart. So round a
//! resize two members often hold one queue, and both would consume all that arrives in it. The broker cannot change
//! their minds, but it can serve only the member that had the queue, and when that one stops, move the other on to
//! the group's offset instead of the stale one that it began with.
//!
//! The same holds for as long as the members read different topics: see [`super::assignment`].

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::members::ConnectionId;
use crate::log::{QueueKey, TopicId};
use crate::model::{Name, QueueOffset};

/// Longer than a client takes to fetch a route and act on it.
pub const UNSETTLED_FOR: Duration = Duration::from_secs(90);
/// A member that has no pull open for this long has given up the queue, or is too slow to need it.
const ABSENCE: Duration = Duration::from_secs(1);
const WAITING_MAX: usize = 8;
/// Past this, further queues are served to whoever asks.
const OWNERS_MAX: usize = 1 << 16;

#[derive(Debug, Default)]
pub struct QueueOwnership {
    /// The topics whose routes may differ, and until when.
    unsettled: HashMap<TopicId, Instant>,
    owners: HashMap<(QueueKey, Name), Owner>,
}

#[derive(Debug)]
struct Owner {
    member: ConnectionId,
    until: Instant,
    /// Members that another is served instead of, each with the group's offset when that began.
    waiting: Vec<(ConnectionId, QueueOffset)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Claim {
    Serve,
    /// The group has moved on while it waited: serve it from the group's offset.
    CatchUp,
    Wait,
}

impl QueueOwnership {
    pub fn unsettle(&mut self, topic: TopicId, now: Instant) {
        self.unsettled.insert(topic, now + UNSETTLED_FOR);
    }

    /// Whether consumers may still be letting go of the topic's queues, or taking them up, because of a resize.
    pub fn is_unsettled(&self, topic: TopicId) -> bool {
        self.unsettled.contains_key(&topic)
    }

    pub fn is_idle(&self) -> bool {
        self.unsettled.is_empty() && self.owners.is_empty()
    }

    /// `offset` is the group's on this queue, and `overlaps` says that its members read different topics.
    pub fn claim(
        &mut self,
        key: QueueKey,
        group: &Name,
        member: ConnectionId,
        offset: QueueOffset,
        overlaps: bool,
        now: Instant,
    ) -> Claim {
        let is_unsettled = overlaps || self.unsettled.contains_key(&key.topic);
        let Some(owner) = self.owners.get_mut(&(key, group.clone())) else {
            if is_unsettled && self.owners.len() < OWNERS_MAX {
                self.owners.insert(
                    (key, group.clone()),
                    Owner { member, until: now + ABSENCE, waiting: Vec::new() },
                );
            }
            return Claim::Serve;
        };
        let waited_from =
            owner.waiting.extract_if(.., |(other, _)| *other == member).last().map(|(_, from)| from);
        if is_unsettled && owner.member != member {
            owner.waiting.drain(..owner.waiting.len().saturating_sub(WAITING_MAX - 1));
            if now < owner.until {
                owner.waiting.push((member, waited_from.unwrap_or(offset)));
                return Claim::Wait;
            }
            owner.waiting.push((std::mem::replace(&mut owner.member, member), offset));
        }
        if is_unsettled {
            owner.until = now + ABSENCE;
        }
        // If nobody has consumed meanwhile, a position below the group's is one that the member chose.
        if waited_from.is_some_and(|from| from < offset) { Claim::CatchUp } else { Claim::Serve }
    }

    /// The member's pull is held until `until`, so it is not absent.
    pub fn extend(
        &mut self,
        key: QueueKey,
        group: &Name,
        member: ConnectionId,
        overlaps: bool,
        until: Instant,
    ) {
        if (overlaps || self.unsettled.contains_key(&key.topic))
            && let Some(owner) =
                self.owners.get_mut(&(key, group.clone())).filter(|owner| owner.member == member)
        {
            owner.until = until + ABSENCE;
        }
    }

    /// Whether the offset that this member commits is the stale one that it began with.
    pub fn is_waiting(&self, key: QueueKey, group: &Name, member: ConnectionId) -> bool {
        !self.owners.is_empty()
            && self
                .owners
                .get(&(key, group.clone()))
                .is_some_and(|owner| owner.waiting.iter().any(|(other, _)| *other == member))
    }

    pub fn expire(&mut self, now: Instant) {
        self.unsettled.retain(|_, until| now < *until);
        self.owners.retain(|_, owner| now < owner.until + 30 * ABSENCE);
    }
}
