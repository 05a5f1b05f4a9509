//! A member that leases messages one by one, which RocketMQ calls POP.
//!
//! The supervisor keeps a [`Receiver`](receiver::Receiver) on each topic of each broker. While the application waits,
//! each of them holds a receive open at its broker, and puts what it gets in the [`Arrivals`].

mod arrivals;
mod builder;
mod handle;
mod leased;
mod receiver;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use arrivals::Arrivals;
pub use builder::LeaseConsumerBuilder;
pub use leased::Lease;

use super::Running;
use crate::client::Error;

/// The most that either broker hands out in one answer.
const MESSAGES_MAX: usize = 32;
/// The longest that Kerolox hides a message.
const LEASE_TIME_MAX: Duration = Duration::from_secs(12 * 3600);

/// A member of a consumer group that gets its messages on [`Lease`]. Apache RocketMQ has this from version 5.
///
/// A [`Consumer`](super::Consumer) has its queues to itself. With leases any number of members share every queue, so
/// one that is slow holds up only the messages that it has. The broker hides each message from the rest of the group
/// until it is acknowledged or its time ends. It needs no `mqadmin setConsumeMode`.
///
/// The consumer rides out restarts, failovers and resizes by itself.
///
/// ```no_run
/// use kerolox::client::{Filter, LeaseConsumer};
///
/// # async fn render(_: &[u8]) -> std::io::Result<()> { Ok(()) }
/// # async fn run() -> Result<(), kerolox::client::Error> {
/// let mut consumer =
///     LeaseConsumer::builder("127.0.0.1:9876", "renderers").subscribe("jobs", Filter::all()).connect().await?;
/// loop {
///     for lease in consumer.receive(4).await? {
///         match render(lease.body()).await {
///             Ok(()) => lease.ack().await?,
///             Err(_) => lease.retry().await?,
///         }
///     }
/// }
/// # }
/// ```
pub struct LeaseConsumer {
    arrivals: Arc<Arrivals>,
    running: Running,
}

impl LeaseConsumer {
    /// Waits for messages, and returns at least one and at most `max_messages`, which is from 1 to 32. Their leases
    /// are all running, so ask for no more than you can finish in the [`lease_time`](LeaseConsumerBuilder::lease_time).
    ///
    /// It fails only for what a person must mend, such as a missing permission or a message that cannot be decoded, and
    /// can be called again afterwards.
    ///
    /// Cancelling this loses nothing. Messages that arrive later, as from a second broker, are kept for the next call.
    /// They go back to the group if that call has not come within half of their lease time.
    pub async fn receive(&mut self, max_messages: usize) -> Result<Vec<Lease>, Error> {
        if !(1..=MESSAGES_MAX).contains(&max_messages) {
            return Err(Error::Invalid(format!("a receive takes 1 to {MESSAGES_MAX} messages")));
        }
        self.arrivals.take(max_messages).await
    }

    /// The id under which brokers and their tools list this member.
    pub fn client_id(&self) -> &str {
        &self.running.client_id
    }

    /// Gives back the messages that no `receive` has returned, and leaves the group. The leases that you hold can
    /// still be acknowledged.
    ///
    /// Dropping the consumer does the same in the background, provided that the runtime lasts.
    pub async fn shutdown(self) -> Result<(), Error> {
        self.running.stop().await
    }
}

impl fmt::Debug for LeaseConsumer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("LeaseConsumer").field("client_id", &self.client_id()).finish_non_exhaustive()
    }
}
