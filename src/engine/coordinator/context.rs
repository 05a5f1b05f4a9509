//! What every part of the coordinator may use.

use std::time::Instant;

use crate::engine::append::Appender;
use crate::engine::mailbox::Mailbox;
use crate::engine::shared::Shared;
use crate::log::QueueKey;
use crate::model::queue::MessageQueue;
use crate::runtime::clock::Now;
use crate::state::Catalog;

/// What the coordinator borrows from its shard for one call.
pub struct Context<'a> {
    pub shared: &'a Shared,
    pub appender: &'a mut Appender,
    pub mailbox: &'a mut Mailbox,
    pub now: Instant,
    pub wall_ms: i64,
}

impl<'a> Context<'a> {
    pub fn new(
        shared: &'a Shared,
        appender: &'a mut Appender,
        mailbox: &'a mut Mailbox,
        now: Now,
    ) -> Context<'a> {
        Context { shared, appender, mailbox, now: now.instant, wall_ms: now.wall_ms }
    }

    /// How clients name a queue. `None` once its topic is deleted.
    pub fn queue_name(&self, key: QueueKey, catalog: &Catalog) -> Option<MessageQueue> {
        let topic = catalog.topic_by_id(key.topic)?.name.to_string();
        Some(MessageQueue {
            broker_name: self.shared.routes.local().name.clone(),
            queue_id: key.queue,
            topic,
        })
    }
}
