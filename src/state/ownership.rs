//! Which member of a group may pull a queue while the members disagree about who owns it.
//!
//! Each member assigns itself queues from its own copy of the route, and the copies are up to 50 s apart. So during a
//! resize two members often pull one queue, and both would consume every message in it. The broker cannot change their
//! assignments. Instead it serves only the member that had the queue first. When that member stops pulling, the other
//! one is served from the group's offset, not from the stale offset that it began with.
//!
//! The same applies for as long as a group's members subscribe to different topics: see [`super::assignment`].

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::members::ConnectionId;
use crate::log::{QueueKey, TopicId};
use crate::model::{Name, QueueOffset};

/// How long routes may differ after a change. It is longer than a client takes to fetch a route and act on it.
pub const UNSETTLED_FOR: Duration = Duration::from_secs(90);
/// A member that has no pull open for this long has given up the queue, or is too slow to need it.
const ABSENCE: Duration = Duration::from_secs(1);
/// How many waiting members are remembered for one queue.
const WAITING_MAX: usize = 8;
/// Once this many queues have an owner, further queues are served to every member that asks.
const OWNERS_MAX: usize = 1 << 16;

/// The member that owns each contested queue of one shard. Pulls ask it before they are served. It is not logged, and
/// it is empty while no topic is being resized and all members agree.
#[derive(Debug, Default)]
pub struct QueueOwnership {
    /// The topics whose routes may differ, and until when.
    unsettled: HashMap<TopicId, Instant>,
    /// By queue and group.
    owners: HashMap<(QueueKey, Name), Owner>,
}

/// The member that is served one queue for its group.
#[derive(Debug)]
struct Owner {
    member: ConnectionId,
    /// From this time on, another member may take the queue over.
    until: Instant,
    /// The members that are kept waiting, each with the group's offset when its wait began.
    waiting: Vec<(ConnectionId, QueueOffset)>,
}

/// What to do with a member's pull.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Claim {
    /// Serve it from the offset that it asks for.
    Serve,
    /// Serve it from the group's offset, which has moved on while the member waited.
    CatchUp,
    /// Hold it, because another member owns the queue.
    Wait,
}

impl QueueOwnership {
    /// Call while a topic's route is changing.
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

    /// Decides on a member's pull. `offset` is the group's offset on the queue, and `overlaps` says that the group's
    /// members subscribe to different topics.
    pub fn claim(
        &mut self,
        key: QueueKey,
        group: &Name,
        member: ConnectionId,
        offset: QueueOffset,
        overlaps: bool,
        now: Instant,
    ) -> Claim {
        let is_unsettled = overlaps || self.is_unsettled(key.topic);
        let Some(owner) = self.owners.get_mut(&(key, group.clone())) else {
            if is_unsettled && self.owners.len() < OWNERS_MAX {
                let owner = Owner { member, until: now + ABSENCE, waiting: Vec::new() };
                self.owners.insert((key, group.clone()), owner);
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
            owner.waiting.push((owner.member, offset));
            owner.member = member;
        }
        if is_unsettled {
            owner.until = now + ABSENCE;
        }
        // If nobody has consumed meanwhile, an offset below the group's is one that the member chose.
        if waited_from.is_some_and(|from| from < offset) { Claim::CatchUp } else { Claim::Serve }
    }

    /// Call when a member's pull is held until `until`. An owner keeps its queue while its pull is held.
    pub fn extend(
        &mut self,
        key: QueueKey,
        group: &Name,
        member: ConnectionId,
        overlaps: bool,
        until: Instant,
    ) {
        if (overlaps || self.is_unsettled(key.topic))
            && let Some(owner) =
                self.owners.get_mut(&(key, group.clone())).filter(|owner| owner.member == member)
        {
            owner.until = until + ABSENCE;
        }
    }

    /// Whether the member is kept waiting. The offset that such a member commits is the stale one that it began with.
    pub fn is_waiting(&self, key: QueueKey, group: &Name, member: ConnectionId) -> bool {
        let is_among = |owner: &Owner| owner.waiting.iter().any(|(other, _)| *other == member);
        !self.owners.is_empty() && self.owners.get(&(key, group.clone())).is_some_and(is_among)
    }

    pub fn expire(&mut self, now: Instant) {
        self.unsettled.retain(|_, until| now < *until);
        self.owners.retain(|_, owner| now < owner.until + 30 * ABSENCE);
    }
}
