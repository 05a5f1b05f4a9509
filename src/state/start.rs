//! Where a group begins on a queue for which it has no offset.

use std::time::Duration;

use super::Catalog;
use super::change::Start;
use super::queues::Queue;
use crate::log::QueueKey;
use crate::runtime::clock::Now;

/// `None` leaves it to the client, which then asks for the queue's end or searches by time.
pub fn first_offset(
    catalog: &Catalog,
    group: &str,
    key: QueueKey,
    queue: &Queue,
    young_age: Duration,
    now: Now,
) -> Option<u64> {
    let subscribed =
        catalog.topic_by_id(key.topic).and_then(|topic| catalog.subscription(group, &topic.name));
    let was_there_first = subscribed.is_some_and(|subscribed| {
        let (topic, queues) = subscribed.subscription.found;
        topic != key.topic || queues <= key.queue
    });
    let is_young =
        queue.floor() == 0 && !young_age.is_zero() && !now.has_aged(queue.first_store_ms(), young_age);
    let reads_all = match catalog.group(group).map_or(Start::Last, |group| group.settings.start) {
        // On an empty queue, the client's next question would race with the first message.
        _ if was_there_first || queue.end() == queue.floor() => true,
        Start::First => true,
        Start::Last => is_young,
        Start::Timestamp => false,
    };
    reads_all.then_some(queue.floor())
}
