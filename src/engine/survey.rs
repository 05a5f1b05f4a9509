//! Gathers the state of all a topic's queues. A survey visits each shard in turn, and ends at the coordinator.

use super::Shared;
use super::coordinator::Request;
use super::dispatcher::{Declined, Incoming};
use super::mailbox::{Mailbox, ShardMessage};
use super::session::{Pool, ReplyTo};
use super::watch::Watch;
use crate::log::{QueueKey, TopicId};
use crate::model::{Name, RequestError};
use crate::state::Queues;
use crate::state::resize::QueueSnapshot;
use crate::state::start::Extent;
use crate::state::topic::Topic;
use crate::wire::code::request;

/// A queue's report and its row in the answer, without the names in them.
const ROW_BYTES: usize = 320;

pub struct TopicScan {
    pub purpose: Purpose,
    pub topic: TopicId,
    pub queues: Vec<QueueSnapshot>,
    /// How many more offsets the fullest shard can take.
    pub offset_room: usize,
}

pub enum Purpose {
    /// RocketMQ's requests for a topic's offsets (202) and for its groups (300).
    Stats(ReplyTo),
    Groups(ReplyTo),
    Status(ReplyTo),
    /// Another broker's question about one reader, or about all (our own 9009).
    Readers(ReplyTo, Option<Name>),
    Resize,
    /// Whether a reader needs a retired queue.
    Reopen,
}

pub fn accept(incoming: &mut Incoming<'_>) -> Result<(), Declined> {
    let name = incoming.header.fields.field("topic").text()?;
    let (id, topic) = incoming.catalog.topic(name).ok_or_else(|| RequestError::no_topic(name))?;
    let reply_to = incoming.reply_to(Pool::Reads, topic.opened_queues as usize * (ROW_BYTES + name.len()))?;
    let purpose = match incoming.header.code {
        request::TOPIC_STATS => Purpose::Stats(reply_to),
        request::TOPIC_GROUPS => Purpose::Groups(reply_to),
        request::TOPIC_READERS => {
            let reader = incoming.header.fields.field("reader").value.filter(|name| !name.is_empty());
            Purpose::Readers(reply_to, reader.map(Name::from))
        }
        _ => Purpose::Status(reply_to),
    };
    TopicScan::start(purpose, id, topic, incoming.mailbox);
    Ok(())
}

impl TopicScan {
    pub fn start(purpose: Purpose, id: TopicId, topic: &Topic, mailbox: &mut Mailbox) {
        let count = if let Purpose::Stats(..) = purpose { topic.read_queues } else { topic.opened_queues };
        let queues = vec![QueueSnapshot::default(); count as usize];
        mailbox.send(
            0,
            ShardMessage::TopicScan(Box::new(TopicScan {
                purpose,
                topic: id,
                queues,
                offset_room: usize::MAX,
            })),
        );
    }

    pub fn visit(
        mut self: Box<Self>,
        queues: &Queues,
        watch: &Watch,
        shared: &Shared,
        mailbox: &mut Mailbox,
    ) {
        self.offset_room =
            self.offset_room.min(shared.budget.offsets_max.saturating_sub(queues.offset_count()));
        for (queue, report) in (0..).zip(&mut self.queues) {
            let key = QueueKey { topic: self.topic, queue };
            if mailbox.owner(key) == mailbox.shard {
                let queue = queues.get(key);
                let Extent { min_offset, max_offset, first_store_ms, last_store_ms } = queue.extent();
                *report = QueueSnapshot {
                    min_offset,
                    max_offset,
                    first_store_ms,
                    last_store_ms,
                    ..QueueSnapshot::default()
                };
                if !matches!(self.purpose, Purpose::Stats(..)) {
                    let reached = queue
                        .durable_offsets()
                        .map(|(group, offset)| (group.clone(), watch.reached(key, &group, offset)));
                    (report.offsets, report.pulls) = (reached.collect(), watch.pulls(key));
                }
            }
        }
        if mailbox.shard + 1 < mailbox.shards() {
            return mailbox.send(mailbox.shard + 1, ShardMessage::TopicScan(self));
        }
        mailbox.tell_coordinator(Request::Surveyed(self));
    }
}
