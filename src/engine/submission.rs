//! What the handling of a request may use on its session's shard, before the request goes to the shard that serves it.

use super::api::{Declined, QueueName, RequestContext};
use super::mailbox::{Mailbox, Read, ReadKind};
use super::session::Pool;
use super::shared::{Shared, find_queue};
use crate::log::QueueKey;
use crate::model::Result;
use crate::state::Catalog;

/// One request on its way into the engine: who has made it, and what it is checked against.
pub struct Submission<'a> {
    pub from: &'a RequestContext<'a>,
    pub shared: &'a Shared,
    /// The committed catalog.
    pub catalog: &'a Catalog,
    pub mailbox: &'a mut Mailbox,
}

impl Submission<'_> {
    /// Admits a read that holds `heap_bytes` beside its own fields, and starts it on a shard.
    pub fn start_read(&mut self, shard: usize, kind: ReadKind, heap_bytes: usize) -> Result<(), Declined> {
        let reply_to = self.from.admit(Pool::Reads, size_of::<Read>() + heap_bytes)?;
        self.mailbox.start_read(shard, reply_to, kind);
        Ok(())
    }

    pub fn find_queue(&self, name: QueueName) -> Result<QueueKey> {
        find_queue(self.catalog, name.topic, name.queue_id)
    }
}
