//! A leased message in the application's hands, and the requests that settle it.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use super::LEASE_TIME_MAX;
use super::handle::{Grant, Handle};
use crate::client::consumer::send_back::send_back;
use crate::client::consumer::{Entry, Outcome, QueueClient, backoff};
use crate::client::failover::Destination;
use crate::client::raw::Response;
use crate::client::{Error, Result, StoredMessage, whole_ms};
use crate::model::names;
use crate::wire::{Command, request};

/// How long a request about a lease keeps trying. This outlasts a failover.
const PATIENCE: Duration = Duration::from_secs(30);

/// A [`StoredMessage`] that is hidden from the rest of its group for a time. It can move to another task or thread.
///
/// If it is dropped, or its time ends first, the message goes to the next member that asks. So an error from one of
/// these methods loses nothing: at worst the message comes again. They follow a failover for up to 30 s, except
/// where they store a dead letter.
///
/// Once the message has been leased again, Kerolox refuses them with code 208. Apache RocketMQ does not notice.
#[must_use = "a lease that is dropped comes again when its time ends"]
pub struct Lease {
    message: StoredMessage,
    claim: Claim,
}

impl Lease {
    pub(super) fn new(message: StoredMessage, claim: Claim) -> Lease {
        Lease { message, claim }
    }

    /// The message is done with. Returns once the broker has confirmed that.
    pub async fn ack(self) -> Result<(), Error> {
        self.claim.acknowledge().await
    }

    /// Makes the lease end this long from now, which may be sooner than before. The most is 12 hours.
    ///
    /// The lease gets a new handle. If this future is dropped that may be lost, and the message then comes again.
    pub async fn extend(&mut self, time: Duration) -> Result<(), Error> {
        let grant = Grant::decode(&self.claim.hide(time, false).await?)?;
        self.claim.handle.renew(grant);
        Ok(())
    }

    /// Has the message delivered again, to any member: after 10 s, then 30 s, and so on up to two hours. After
    /// [`max_retries`](super::LeaseConsumerBuilder::max_retries) it becomes a dead letter instead.
    pub async fn retry(self) -> Result<(), Error> {
        let pause = backoff::pause(self.retries());
        self.retry_after(pause).await
    }

    /// Like [`retry`](Self::retry), with a pause of your own, of up to 12 hours.
    pub async fn retry_after(self, pause: Duration) -> Result<(), Error> {
        if self.retries() >= self.claim.retries_max() {
            return self.dead_letter().await;
        }
        self.claim.hide(pause, false).await.map(drop)
    }

    /// Gives up on the message, and moves it to the topic `%DLQ%` followed by the group's name.
    pub async fn dead_letter(self) -> Result<(), Error> {
        self.claim.dead_letter().await
    }

    /// Returns a message that the application has never seen, so that this delivery counts as no attempt.
    pub(super) async fn give_back(self) -> Result<()> {
        self.claim.hide(Duration::ZERO, true).await.map(drop)
    }

    pub(super) fn is_from(&self, source: &Arc<QueueClient>) -> bool {
        Arc::ptr_eq(&self.claim.source, source)
    }
}

impl Deref for Lease {
    type Target = StoredMessage;

    fn deref(&self) -> &StoredMessage {
        &self.message
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_tuple("Lease").field(&self.message).finish()
    }
}

/// All that it takes to settle a lease, even of a message that cannot be inflated.
pub struct Claim {
    /// The topic and the broker that it came from.
    pub source: Arc<QueueClient>,
    pub handle: Handle,
    /// The message as it was received, of which a dead letter is a copy.
    pub record: Arc<[u8]>,
}

impl Claim {
    /// A dead letter comes with the retries that it has used up, so no limit holds for those who read it.
    pub fn retries_max(&self) -> u32 {
        let is_dead_letter = self.source.queue.topic.starts_with(names::DEAD_LETTER_PREFIX);
        if is_dead_letter { u32::MAX } else { self.source.member.settings.retries_max }
    }

    pub async fn acknowledge(&self) -> Result<()> {
        let finish = |command: Command<'_>| self.name(command).finish();
        self.destination().ask(PATIENCE, request::ACKNOWLEDGE, finish).await.map(drop)
    }

    /// The copy is stored first, so a failure in between repeats the message and does not lose it.
    pub async fn dead_letter(&self) -> Result<()> {
        let entry = Entry { record: self.record.clone(), retries: 0 };
        send_back(&self.source, &entry, Outcome::DeadLetter).await?;
        self.acknowledge().await
    }

    async fn hide(&self, time: Duration, is_suspension: bool) -> Result<Response> {
        if time > LEASE_TIME_MAX {
            return Err(Error::Invalid("a message can be hidden for 12 hours at most".into()));
        }
        let finish = |command: Command<'_>| {
            let command = self.name(command).number("invisibleTime", whole_ms(time));
            command.text("suspend", if is_suspension { "true" } else { "false" }).finish();
        };
        self.destination().ask(PATIENCE, request::CHANGE_INVISIBLE_TIME, finish).await
    }

    fn name<'a>(&self, command: Command<'a>) -> Command<'a> {
        let QueueClient { member, queue, .. } = &*self.source;
        self.handle.encode(command.text("consumerGroup", &member.group), &queue.broker_name)
    }

    fn destination(&self) -> Destination<'_> {
        let QueueClient { member, queue, .. } = &*self.source;
        let address = self.source.address().ok();
        Destination { cluster: &member.cluster, topic: &queue.topic, broker: &queue.broker_name, address }
    }
}
