//! A message in the application's hands.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::{DeliveryTag, Outcome, SharedWindow, Taken};
use crate::client::{Error, StoredMessage, WAIT_MAX};
use crate::message::Message;

/// A [`StoredMessage`] that waits for its outcome. It can move to another task or thread.
///
/// Dropping it is the same as [`retry`](Self::retry), so an early return or a panic loses no message. None of the
/// outcomes waits: the consumer passes them on. If its queue has meanwhile gone to another member, they do nothing,
/// and that member gets the message again.
#[must_use = "a delivery that is dropped is retried"]
pub struct Delivery {
    message: StoredMessage,
    shared: Arc<SharedWindow>,
    tag: DeliveryTag,
    outcome: Outcome,
}

impl Delivery {
    /// A message that cannot be inflated becomes a dead letter, so that it is neither lost nor in the way.
    pub(super) fn new(Taken { shared, tag, entry }: Taken) -> Result<Delivery, Error> {
        let message = Message::decode(&mut &entry.record[..]).expect("it was decoded when it was pulled");
        match StoredMessage::new(&message, shared.broker.clone(), entry.retries) {
            Ok(message) => Ok(Delivery { message, shared, tag, outcome: Outcome::Retry(None) }),
            Err(error) => {
                shared.change(|window| window.settle(tag, Outcome::DeadLetter, Instant::now()));
                Err(error)
            }
        }
    }

    /// The message is done with. The group's offset passes it once all before it in its queue are done with too.
    pub fn ack(mut self) {
        self.outcome = Outcome::Ack;
    }

    /// Has the message delivered again, or after [`max_retries`](super::ConsumerBuilder::max_retries) makes it a dead
    /// letter.
    ///
    /// In a concurrent group it comes to any member, after 10 s, then 30 s, and so on up to two hours. In an orderly
    /// group it comes here after a second, and its queue waits. In a broadcast group it always comes here.
    pub fn retry(self) {
        drop(self);
    }

    /// Like [`retry`](Self::retry), with a pause of your own. A concurrent group that is no broadcast group rounds
    /// it up to one of the broker's delay levels, of which the last is two hours.
    pub fn retry_after(mut self, pause: Duration) {
        self.outcome = Outcome::Retry(Some(pause.min(WAIT_MAX)));
    }

    /// Gives up on the message, and moves it to the topic `%DLQ%` followed by the group's name.
    pub fn dead_letter(mut self) {
        self.outcome = Outcome::DeadLetter;
    }
}

impl Deref for Delivery {
    type Target = StoredMessage;

    fn deref(&self) -> &StoredMessage {
        &self.message
    }
}

impl Drop for Delivery {
    fn drop(&mut self) {
        self.shared.change(|window| window.settle(self.tag, self.outcome, Instant::now()));
    }
}

impl fmt::Debug for Delivery {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_tuple("Delivery").field(&self.message).finish()
    }
}
