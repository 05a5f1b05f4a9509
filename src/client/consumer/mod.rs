//! One member of a consumer group.
//!
//! A [`Supervisor`](supervisor::Supervisor) task follows the routes and the group's members, and keeps a worker task on
//! each queue that is assigned to this member. A worker pulls messages into its queue's window. The application takes
//! them from the windows through the [`Inbox`], and settles each one by its [`Delivery`].
//!
//! A broadcast member is assigned every queue, and keeps its offsets in an [`OffsetFile`]. A [`LeaseConsumer`] has the
//! same supervisor, with workers of another kind.

mod allocation;
mod backoff;
mod broadcast;
mod builder;
mod delivery;
mod filter;
mod inbox;
mod lease;
mod link;
mod membership;
mod offset_file;
mod queue_client;
mod resets;
mod send_back;
mod supervisor;
mod window;
mod worker;

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

pub use builder::ConsumerBuilder;
pub use delivery::Delivery;
pub use filter::Filter;
use futures_core::Stream;
use inbox::{Inbox, SharedWindow, Taken};
pub use lease::{Lease, LeaseConsumer, LeaseConsumerBuilder};
use link::{Instruction, SupervisorLink};
use membership::Membership;
use offset_file::OffsetFile;
use queue_client::{Member, Model, Pulled, QueueClient};
use resets::Resets;
use supervisor::Running;
use tokio::task::coop;
use window::{DeliveryTag, Entry, Outcome, Settings, Window};

use super::Error;

/// A member of a consumer group, and an endless [`Stream`] of its [`Delivery`]s.
///
/// The members share the topics' queues, whether they are written in Rust or in Java, unless the group is a
/// [`broadcast`](ConsumerBuilder::broadcast) group. The consumer rides out restarts, failovers and resizes by itself.
/// It yields an error only for what a person must mend, such as a missing permission or a message that cannot be
/// decoded, and it goes on afterwards.
///
/// Unless the group is [`orderly`](ConsumerBuilder::orderly), any number of deliveries can be out at once, up to the
/// [buffer's limit](ConsumerBuilder::max_buffered), and can be acknowledged in any order.
///
/// ```no_run
/// use kerolox::client::{Consumer, Filter};
///
/// # async fn ship(_: &[u8]) -> std::io::Result<()> { Ok(()) }
/// # async fn run() -> Result<(), kerolox::client::Error> {
/// let mut consumer =
///     Consumer::builder("127.0.0.1:9876", "shipping").subscribe("orders", Filter::all()).connect().await?;
/// loop {
///     let delivery = consumer.recv().await?;
///     tokio::spawn(async move {
///         match ship(delivery.body()).await {
///             Ok(()) => delivery.ack(),
///             Err(_) => delivery.retry(),
///         }
///     });
/// }
/// # }
/// ```
pub struct Consumer {
    inbox: Arc<Inbox>,
    running: Running,
}

impl Consumer {
    /// The stream's next item. Cancelling this loses nothing.
    pub async fn recv(&mut self) -> Result<Delivery, Error> {
        poll_fn(|context| self.poll_recv(context)).await
    }

    /// The id under which brokers and their tools list this member.
    pub fn client_id(&self) -> &str {
        &self.running.client_id
    }

    /// Waits for the deliveries that are out, up to the [`shutdown_grace`](ConsumerBuilder::shutdown_grace). Then it
    /// commits the offsets, releases the locks and leaves the group. After an error, messages may be delivered again.
    ///
    /// Dropping the consumer does the same in the background, provided that the runtime lasts.
    pub async fn shutdown(self) -> Result<(), Error> {
        self.running.stop().await
    }

    fn poll_recv(&self, context: &mut Context) -> Poll<Result<Delivery, Error>> {
        // An application that never waits for anything else must still let commits and lock renewals run.
        let budget = ready!(coop::poll_proceed(context));
        let next = ready!(self.inbox.poll_next(context));
        budget.made_progress();
        Poll::Ready(next.and_then(Delivery::new))
    }
}

impl Stream for Consumer {
    type Item = Result<Delivery, Error>;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Self::Item>> {
        self.poll_recv(context).map(Some)
    }
}

impl fmt::Debug for Consumer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Consumer").field("client_id", &self.client_id()).finish_non_exhaustive()
    }
}
