//! What a reader is owed of a queue for which it has no offset.
//!
//! A reader is owed every message that was stored since its [`Origin`], however late it first comes to the queue. So
//! only a reader that is new to the whole topic ever begins at a queue's end.

use std::time::Duration;

use super::change::{Origin, Start};
use super::{Catalog, reader};
use crate::log::Position;
use crate::log::index::Entry;
use crate::model::{Name, QueueOffset};

impl Origin {
    /// For a group that subscribed at an unknown time, which was before origins were kept or just before a crash.
    pub const UNKNOWN: Origin =
        Origin { position: Position(0), time_ms: 0, elsewhere_ms: None, chooses_start: false, left_ms: None };

    /// Since when any broker has known the reader.
    pub fn earliest_ms(&self) -> i64 {
        self.elsewhere_ms.map_or(self.time_ms, |elsewhere_ms| elsewhere_ms.min(self.time_ms))
    }

    /// Whether the message was stored after this moment. Positions tell that exactly, whatever the clock does.
    pub fn precedes(&self, entry: &Entry) -> bool {
        if entry.is_lost() {
            return entry.store_ms >= self.earliest_ms();
        }
        entry.position >= self.position || self.elsewhere_ms.is_some_and(|time_ms| entry.store_ms > time_ms)
    }
}

/// The facts about a queue on which the start rules turn.
#[derive(Clone, Copy, Debug, Default)]
pub struct Extent {
    pub min_offset: QueueOffset,
    pub max_offset: QueueOffset,
    /// The store times of its very first message and of its last. They are 0 if it has had none.
    pub first_store_ms: i64,
    pub last_store_ms: i64,
}

/// Where one reader begins on the queues of one topic.
#[derive(Clone, Copy, Debug)]
pub struct StartRule {
    pub origin: Origin,
    /// What its group asks for.
    pub start: Start,
    /// Zero if young queues get no special treatment.
    young_age: Duration,
}

impl StartRule {
    /// `None` if the reader is not known on the topic.
    pub fn of(catalog: &Catalog, topic: &Name, name: &Name, young_age: Duration) -> Option<StartRule> {
        let is_subscribed_group = catalog.subscription(name, topic).is_some();
        let origin = catalog.origin(topic, name).or(is_subscribed_group.then_some(Origin::UNKNOWN))?;
        Some(StartRule::with_origin(catalog, name, origin, young_age))
    }

    pub fn with_origin(catalog: &Catalog, name: &str, origin: Origin, young_age: Duration) -> StartRule {
        let start = catalog.group(reader::group(name)).map_or(Start::Last, |group| group.settings.start);
        StartRule {
            origin,
            start,
            young_age: if reader::is_member(name) { Duration::ZERO } else { young_age },
        }
    }

    /// Whether the queue was so young at the reader's origin that even a last-offset group reads all of it.
    pub fn finds_young(&self, queue: Extent) -> bool {
        let age_ms = self.origin.time_ms.saturating_sub(queue.first_store_ms);
        let is_young = !self.young_age.is_zero() && i128::from(age_ms) < self.young_age.as_millis() as i128;
        queue.min_offset == QueueOffset::ZERO && (is_young || queue.first_store_ms == 0)
    }

    /// Whether a retired queue returns to the route for the reader. A group whose origin is unknown may have come after
    /// the shrink, or have had the queue forced from it, so it must clearly want everything.
    pub fn may_reopen(&self, has_offset: bool) -> bool {
        self.origin != Origin::UNKNOWN || (self.start == Start::First && !has_offset)
    }

    /// False only if the reader is sure to begin at the queue's end. It needs no index, so it errs towards true.
    pub fn may_want_any(&self, queue: Extent) -> bool {
        let wants_older = self.start != Start::Last || self.origin.chooses_start || self.finds_young(queue);
        let has_newer =
            self.origin.position == Position(0) || queue.last_store_ms >= self.origin.earliest_ms();
        queue.min_offset < queue.max_offset && (wants_older || has_newer)
    }
}
