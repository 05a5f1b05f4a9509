//! What one attempt of a read may use, and how it can end.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use crate::engine::api::{Pulled, Response};
use crate::engine::append::Appender;
use crate::engine::mailbox::{CoordinatorMessage, Mailbox};
use crate::engine::session::{Pool, ReplyTo, Session};
use crate::engine::shared::Shared;
use crate::engine::tracker::Tracker;
use crate::log::index::keys::Keys;
use crate::log::{Entry, LogReader, Medium, Miss, QueueKey, TopicId};
use crate::metrics::Trace;
use crate::model::{ErrorKind, QueueOffset, RequestError};
use crate::runtime::Now;
use crate::security::{Caller, Direction};
use crate::state::{Catalog, ConnectionId, Consumers, Effort, Leases, Queues};

/// What a read borrows from its shard for one attempt. It cannot change the catalog or the queues, and only a
/// receive changes the leases and stages records.
pub struct ReadContext<'a> {
    pub shared: &'a Shared,
    pub catalog: &'a Catalog,
    pub consumers: &'a Consumers,
    pub queues: &'a Queues,
    pub leases: &'a mut Leases,
    pub appender: &'a mut Appender,
    pub keys: &'a Keys,
    pub reader: &'a mut LogReader,
    pub tracker: &'a mut Tracker,
    pub wakeups: &'a mut Wakeups,
    pub mailbox: &'a mut Mailbox,
    /// Scratch space for index entries.
    pub entries: &'a mut Vec<Entry>,
    /// What the current attempt has spent.
    pub effort: Effort,
    pub now: Now,
}

impl ReadContext<'_> {
    /// For a read that is no pull and no receive: it waits while its account is over a rate, unless its client has gone.
    /// The account may change meanwhile, so `caller` is brought up to date.
    pub fn await_quota(&self, caller: &mut Caller, direction: Direction, session: &Session) -> Attempt<()> {
        let (Some(principal), Some(accounts)) = (&mut caller.0, &self.shared.settings.accounts) else {
            return Ok(());
        };
        if principal.is_limited(direction) {
            *principal = Arc::new(accounts.load().renew(principal)?);
        }
        match principal.wait_until(direction, self.now.instant) {
            None => Ok(()),
            Some(_) if session.is_closed.load(Relaxed) => {
                Err(ErrorKind::Failed.because("the client has gone").into())
            }

            Some(until) => Err(Unready::Until(Wait::Quota, until)),
        }
    }

    /// The index entry of a retained message.
    pub fn entry(&mut self, key: QueueKey, offset: QueueOffset) -> Result<Entry, Miss> {
        self.reader.locate(key, self.queues.get(key).tail(), offset..offset + 1, self.entries)?;
        Ok(self.entries[0])
    }
}

/// How a read ends well.
pub enum Done {
    Respond(Response),
    Pulled(Pulled, Trace),
    /// The response leaves once all that has been staged is committed.
    RespondOnceCommitted(Response),
    /// The coordinator takes over, and answers the client.
    ToCoordinator(Box<dyn FnOnce(ReplyTo) -> CoordinatorMessage>),
    /// The read has become an append, which will answer the client, or its client has gone.
    NoResponse,
}

pub type Attempt<T> = Result<T, Unready>;

/// Why an attempt has no result.
pub enum Unready {
    /// The read is attempted once more at this time, and decides for itself what to do then.
    Until(Wait, Instant),
    /// The read waits for the disk or for room, and fails if that lasts for the disk's deadline.
    Stuck(Wait),
    /// The read has made progress, and has spent its slice of effort.
    Paused,
    /// The read goes on at this shard.
    Elsewhere(usize),
    Failed(RequestError),
}

impl Unready {
    pub fn no_room(session: &Session, pool: Pool) -> Unready {
        Unready::Stuck(Wait::Room(session.id, pool))
    }
}

impl From<RequestError> for Unready {
    fn from(error: RequestError) -> Unready {
        Unready::Failed(error)
    }
}

impl From<Miss> for Unready {
    fn from(miss: Miss) -> Unready {
        match miss {
            Miss::Pending(Medium::Disk) => Unready::Stuck(Wait::Disk),
            Miss::Pending(Medium::Tier) => Unready::Stuck(Wait::Tier),
            Miss::Failed(cause) => {
                tracing::error!(cause, "a read failed");
                Unready::Failed(ErrorKind::Damaged.because(cause))
            }
        }
    }
}

/// What a read waits for. The read queue relies on the order of the last four.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Wait {
    Message(QueueKey),
    /// For a group's commits to pass a cut of this ordered topic.
    Cut(TopicId),
    /// For a message that can be leased, in the line with this number. A wake-up is for the first in line only.
    Lease(TopicId, u64),
    /// For another member to leave the queue or the group. Only time tells that.
    OtherMember,
    /// For its account's rate to allow more. Only time tells that too.
    Quota,
    /// For a read of the tier.
    Tier,
    /// For a topic, or for news of the consumers.
    Catalog,
    /// For this connection's next slice of effort. `WaitingReads` relies on the order of this variant and the two below.
    Slice(ConnectionId),
    Disk,
    /// Only the first of a connection's is tried, so that thousands from one client cost no more than one.
    Room(ConnectionId, Pool),
}

/// Collects what has happened on a shard that reads may be waiting for. `WaitingReads` takes it in every round.
#[derive(Default)]
pub struct Wakeups {
    waits: Vec<Wait>,
    topics: Vec<TopicId>,
    /// The topics whose receives are woken.
    leased_topics: Vec<TopicId>,
}

impl Wakeups {
    pub fn wake(&mut self, wait: Wait) {
        if self.waits.last() != Some(&wait) {
            self.waits.push(wait);
        }
    }

    /// Wakes the pulls and the receives that are held on any queue of a topic.
    pub fn wake_topic(&mut self, topic: TopicId) {
        self.topics.push(topic);
        self.wake_receives(topic);
    }

    pub fn wake_receives(&mut self, topic: TopicId) {
        if self.leased_topics.last() != Some(&topic) {
            self.leased_topics.push(topic);
        }
    }

    /// The topics on whose queues something has changed. One may be named many times.
    pub fn changed_topics(&self) -> impl Iterator<Item = TopicId> {
        self.waits
            .iter()
            .filter_map(|wait| if let Wait::Message(key) = wait { Some(key.topic) } else { None })
    }

    pub fn clear(&mut self) {
        self.waits.clear();
        self.topics.clear();
        self.leased_topics.clear();
    }

    /// Names each wait once. `waiting` tells which queues of a woken topic have pulls.
    pub fn take(&mut self, waiting: &BTreeSet<(Wait, u64)>) -> Vec<Wait> {
        let mut waits = std::mem::take(&mut self.waits);
        for topic in self.topics.drain(..) {
            let [first, last] = [0, u32::MAX].map(|queue| Wait::Message(QueueKey { topic, queue }));
            waits.extend(waiting.range((first, 0)..=(last, u64::MAX)).map(|(wait, _)| *wait));
        }
        for topic in self.leased_topics.drain(..) {
            let mut after = (Wait::Lease(topic, 0), 0);
            while let Some(&(line @ Wait::Lease(found, _), _)) = waiting.range(after..).next()
                && found == topic
            {
                waits.push(line);
                after = (line, u64::MAX);
            }
        }
        waits.sort_unstable();
        waits.dedup();
        waits
    }
}
