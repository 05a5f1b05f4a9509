//! Where a reader starts on a queue for which it has no offset.
//!
//! A reader is owed every message that was stored since its [`Origin`], however late it first comes to the queue. So
//! only a reader that is new to the whole topic ever starts at a queue's max offset. `docs/guides/groups.md` lists the rules.

use std::time::Duration;

use super::change::{Origin, Start};
use super::{Catalog, reader};
use crate::log::{Entry, Position};
use crate::model::{Name, QueueOffset};

/// Decides whether one reader is owed anything of a topic's queues. Offset lookups, pulls and resizes all ask it, so
/// that they agree. Finding the exact offset needs the index, and is left to the engine.
#[derive(Clone, Copy, Debug)]
pub struct StartRule {
    pub origin: Origin,
    /// Where the reader's group asks to start.
    pub start: Start,
    /// A queue is *young* while its very first message is retained and is younger than this. Zero turns that rule off.
    young_age: Duration,
}

/// A queue's bounds, in offsets and in time. It is all that a [`StartRule`] needs to know of the queue.
#[derive(Clone, Copy, Debug, Default)]
pub struct Extent {
    pub min_offset: QueueOffset,
    pub max_offset: QueueOffset,
    /// The store times of offset 0 and of the last message. They are 0 if the queue has never had a message.
    pub first_store_ms: i64,
    pub last_store_ms: i64,
}

impl StartRule {
    /// `None` if the reader has neither an origin on the topic nor a subscription to it.
    pub fn of(catalog: &Catalog, topic: &Name, name: &Name, young_age: Duration) -> Option<StartRule> {
        let is_subscribed_group = catalog.subscription(name, topic).is_some();
        let origin = catalog.origin(topic, name).or(is_subscribed_group.then_some(Origin::UNKNOWN))?;
        Some(StartRule::with_origin(catalog, name, origin, young_age))
    }

    pub fn with_origin(catalog: &Catalog, name: &str, origin: Origin, young_age: Duration) -> StartRule {
        let start = catalog.group(reader::group(name)).map_or(Start::Last, |group| group.settings.start);
        let young_age = if reader::is_member(name) { Duration::ZERO } else { young_age };
        StartRule { origin, start, young_age }
    }

    /// Whether the queue was so young at the reader's origin that even a last-offset group reads all of it.
    pub fn finds_young(&self, queue: Extent) -> bool {
        let age_ms = self.origin.time_ms.saturating_sub(queue.first_store_ms);
        let is_young = !self.young_age.is_zero() && i128::from(age_ms) < self.young_age.as_millis() as i128;
        queue.min_offset == QueueOffset::ZERO && (is_young || queue.first_store_ms == 0)
    }

    /// Whether a retired queue may return to the route for this reader. A group whose origin is unknown may have come
    /// after the shrink, or lost the queue to a forced shrink, so it gets the queue back only if it asks for
    /// everything.
    pub fn may_reopen(&self, has_offset: bool) -> bool {
        self.origin != Origin::UNKNOWN || (self.start == Start::First && !has_offset)
    }

    /// False only if the reader is sure to start at the queue's max offset. It uses no index, so it errs towards true.
    pub fn may_want_any(&self, queue: Extent) -> bool {
        let wants_older = self.start != Start::Last || self.origin.chooses_start || self.finds_young(queue);
        let has_newer =
            self.origin.position == Position(0) || queue.last_store_ms >= self.origin.earliest_ms();
        queue.min_offset < queue.max_offset && (wants_older || has_newer)
    }
}

impl Origin {
    /// For a group that subscribed at an unknown time, which was before origins were kept or just before a crash.
    pub const UNKNOWN: Origin =
        Origin { position: Position(0), time_ms: 0, elsewhere_ms: None, chooses_start: false, left_ms: None };

    /// The earliest time at which any broker of the topic knew the reader.
    pub fn earliest_ms(&self) -> i64 {
        self.elsewhere_ms.map_or(self.time_ms, |elsewhere_ms| elsewhere_ms.min(self.time_ms))
    }

    /// Whether the message was stored after the origin. Positions tell that exactly, whatever the clock does.
    pub fn precedes(&self, entry: &Entry) -> bool {
        if entry.is_lost() {
            return entry.store_ms >= self.earliest_ms();
        }
        entry.position >= self.position || self.elsewhere_ms.is_some_and(|time_ms| entry.store_ms > time_ms)
    }
}
