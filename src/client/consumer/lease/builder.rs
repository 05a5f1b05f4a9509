//! A lease consumer's settings.

use std::sync::Arc;
use std::time::Duration;

use super::receiver::Receiver;
use super::{Arrivals, LEASE_TIME_MAX, LeaseConsumer};
use crate::client::consumer::supervisor::NewWorker;
use crate::client::consumer::{Consumer, ConsumerBuilder, Filter, Model};
use crate::client::{Error, Position, Security};

/// Kerolox retries a leased message no more often than this.
const RETRIES: u32 = 15;
const LEASE_TIME_MIN: Duration = Duration::from_secs(1);

/// The settings of a [`LeaseConsumer`].
#[derive(Clone, Debug)]
#[must_use]
pub struct LeaseConsumerBuilder {
    member: ConsumerBuilder,
    lease_time: Duration,
}

impl LeaseConsumer {
    /// Starts from the name servers' addresses, with `;` or `,` between them, and the name of the group to join.
    pub fn builder(name_servers: impl Into<String>, group: impl Into<String>) -> LeaseConsumerBuilder {
        let member = Consumer::builder(name_servers, group).start_at(Position::First).max_retries(RETRIES);
        LeaseConsumerBuilder { member, lease_time: Duration::from_secs(60) }
    }
}

impl LeaseConsumerBuilder {
    /// An account, TLS, or both. The default has neither.
    pub fn security(self, security: Security) -> Self {
        LeaseConsumerBuilder { member: self.member.security(security), ..self }
    }

    /// Adds a topic, or replaces its filter. The topic need not exist yet.
    pub fn subscribe(self, topic: impl Into<String>, filter: Filter) -> Self {
        LeaseConsumerBuilder { member: self.member.subscribe(topic, filter), ..self }
    }

    /// How long each message is hidden from the rest of the group, from 1 s to 12 hours. The default is 60 s.
    pub fn lease_time(self, time: Duration) -> Self {
        LeaseConsumerBuilder { lease_time: time, ..self }
    }

    /// Where to begin on a queue for which the group has no offset. The protocol has no [`Position::Time`] for leases.
    ///
    /// The default is [`Position::First`]. With [`Position::Last`], Apache RocketMQ takes a queue's end at the moment
    /// of the first receive from it, and so can skip messages that were sent after the group joined. Kerolox does not.
    pub fn start_at(self, position: Position) -> Self {
        LeaseConsumerBuilder { member: self.member.start_at(position), ..self }
    }

    /// How often a message is retried before it becomes a dead letter. A lease that runs out counts as a retry. The
    /// default is 15. Kerolox allows no more than that, and no more than the group's own limit.
    pub fn max_retries(self, retries: u32) -> Self {
        LeaseConsumerBuilder { member: self.member.max_retries(retries), ..self }
    }

    /// Joins the group. Fails if a setting is invalid, no name server can be reached, access is denied, or no broker
    /// accepts an SQL92 filter. Brokers that are down are joined when they are back.
    pub async fn connect(self) -> Result<LeaseConsumer, Error> {
        let LeaseConsumerBuilder { member, lease_time } = self;
        member.check()?;
        if !(LEASE_TIME_MIN..=LEASE_TIME_MAX).contains(&lease_time) {
            return Err(Error::Invalid("a lease lasts from 1 s to 12 hours".into()));
        } else if matches!(member.start, Position::Time(_)) {
            let remark = "leases start at the first or the last message: to start at a time, reset the group";
            return Err(Error::Invalid(remark.into()));
        }
        let arrivals = Arc::new(Arrivals::default());
        let for_receivers = arrivals.clone();
        let new_worker: NewWorker = Box::new(move |client, link| {
            let (source, arrivals) = (Arc::new(client), for_receivers.clone());
            Box::pin(Receiver { source, link, arrivals, lease_time }.run())
        });
        Ok(LeaseConsumer { arrivals, running: member.join(Model::Leases, new_worker).await? })
    }
}
