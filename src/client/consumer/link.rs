//! A worker's end of its link to the supervisor.

use std::sync::Arc;

use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use crate::client::{Error, ErrorKind};
use crate::model::MessageQueue;
use crate::wire::response;

/// The refusals that no retry can mend.
const FOR_A_PERSON: [i32; 3] =
    [response::NO_PERMISSION, response::SUBSCRIPTION_PARSE_FAILED, response::GROUP_NOT_EXIST];

/// What the supervisor wants of a worker.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Instruction {
    Consume,
    /// The queue is now another member's.
    Release,
    /// The consumer shuts down, and waits until then for the deliveries in flight.
    Stop(Instant),
}

/// Brings a worker its instructions, and tells the supervisor of its failures.
pub struct SupervisorLink {
    pub instructions: watch::Receiver<Instruction>,
    /// Wakes the supervisor, to refresh the routes and the connections.
    pub refresh: Arc<Notify>,
}

impl SupervisorLink {
    /// If the supervisor is gone, that counts as `Stop`.
    pub async fn await_instruction(&self, is_awaited: impl Fn(Instruction) -> bool) -> Instruction {
        let mut instructions = self.instructions.clone();
        match instructions.wait_for(|&it| is_awaited(it)).await {
            Ok(instruction) => *instruction,
            Err(_) => Instruction::Stop(Instant::now()),
        }
    }

    /// Logs a failure, or returns it for the application if only a person can mend it. A run of failures of the same
    /// sort is reported once.
    pub fn sort_failure(
        &self,
        error: Error,
        queue: &MessageQueue,
        last_needed_person: &mut Option<bool>,
    ) -> Option<Error> {
        self.refresh.notify_one();
        let needs_a_person = matches!(error.kind(), ErrorKind::Malformed | ErrorKind::Storage)
            || FOR_A_PERSON.iter().any(|&code| error.has_code(code));
        if last_needed_person.replace(needs_a_person) == Some(needs_a_person) {
            tracing::debug!("still cannot read {queue:?}: {error}");
        } else if needs_a_person {
            return Some(error);
        } else {
            tracing::warn!("cannot read {queue:?}, and will keep trying: {error}");
        }
        None
    }
}
