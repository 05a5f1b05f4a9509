//! Encoded sends on their way to the shard that gives them a place.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use super::mailbox::{Mailbox, SCHEDULER, ShardMessage};
use super::scheduler::News;
use super::session::{Permit, Pool, Session};
use super::settings::DISK_DEADLINE;
use crate::log::record::{KIND_HALF, KIND_MESSAGE, KIND_RELEASE, KIND_TIMER};
use crate::log::{Position, QueueKey, TopicId};
use crate::message::schedule::{Kind, Schedule};
use crate::model::RequestError;
use crate::state::topic::Topic;
use crate::wire::command::Command;

/// A send's bookkeeping and its answer.
pub const SEND_BYTES: usize = 384;

/// Sends from one connection to the queues of one shard, in the order sent. They go into one frame.
pub struct AppendBatch {
    pub permit: Permit,
    pub deadline: Instant,
    /// `None` if they are not timed, because they did not come straight from a client.
    pub timing: Option<Timing>,
    /// Unsealed records whose place is blank.
    pub records: Vec<u8>,
    pub sends: Vec<Append>,
}

/// When a batch's bytes were read, and when it ended each of its first stages.
#[derive(Clone, Copy, Debug)]
pub struct Timing {
    pub read: Instant,
    pub decoded: Option<Instant>,
    pub arrived: Option<Instant>,
}

/// One request: a message, or a client's batch of them.
pub struct Append {
    pub opaque: Option<i32>,
    /// Only success is answered.
    pub hides_failure: bool,
    pub delivery: Delivery,
    /// The id that the sender named, and the queue that it is mapped to so far.
    pub asked_queue: u32,
    pub key: QueueKey,
    /// These two point into the batch's `records`.
    pub records: Range<usize>,
    pub unique_key: Option<Range<usize>>,
    /// A whole frame that answers success in place of a receipt. It is boxed to keep ordinary sends small.
    #[expect(clippy::box_collection)]
    pub answer: Option<Box<Vec<u8>>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    Deliver,
    /// It becomes pending, on the scheduler's shard. Its queue id is mapped when it is released.
    Wait(Schedule),
    /// The scheduler hears what becomes of it.
    Release(Position),
    /// A release that retention waits for, and that may therefore use the reserve of a full disk.
    ReleaseExpiring(Position),
}

impl Delivery {
    pub fn of(schedule: Option<Schedule>) -> Delivery {
        schedule.map_or(Delivery::Deliver, Delivery::Wait)
    }

    pub fn kind_and_trailer(self) -> (u8, Option<u64>) {
        match self {
            Delivery::Deliver => (KIND_MESSAGE, None),
            Delivery::Wait(Schedule { kind: Kind::Half, due_ms, .. }) => (KIND_HALF, Some(due_ms as u64)),
            Delivery::Wait(timer) => (KIND_TIMER, Some(timer.due_ms as u64)),
            Delivery::Release(id) | Delivery::ReleaseExpiring(id) => (KIND_RELEASE, Some(id.0)),
        }
    }

    /// The shard that writes it.
    pub fn owner(self, key: QueueKey, mailbox: &Mailbox) -> usize {
        if let Delivery::Wait(_) = self { SCHEDULER } else { mailbox.owner(key) }
    }
}

impl Append {
    /// One that the broker makes itself. [`AppendBatch::post_alone`] gives it its record.
    pub fn own(delivery: Delivery, (id, topic): (TopicId, &Topic), asked_queue: u32) -> Append {
        let key = QueueKey { topic: id, queue: topic.queue_for(asked_queue) };
        Append {
            opaque: None,
            hides_failure: false,
            delivery,
            asked_queue,
            key,
            records: 0..0,
            unique_key: None,
            answer: None,
        }
    }

    pub fn failure_opaque(&self) -> Option<i32> {
        self.opaque.filter(|_| !self.hides_failure)
    }
}

impl AppendBatch {
    /// Posts a send with all of `records`, at the expense of `session`.
    pub fn post_alone(
        send: Append,
        records: Vec<u8>,
        session: &Arc<Session>,
        mailbox: &mut Mailbox,
        now: Instant,
    ) {
        let answer_bytes = send.answer.as_ref().map_or(0, |answer| answer.capacity());
        let permit = session.permit(Pool::Sends, records.capacity() + answer_bytes + SEND_BYTES);
        let (owner, sends) =
            (send.delivery.owner(send.key, mailbox), vec![Append { records: 0..records.len(), ..send }]);
        mailbox.send(
            owner,
            ShardMessage::Sends(AppendBatch {
                permit,
                deadline: now + DISK_DEADLINE,
                timing: None,
                records,
                sends,
            }),
        );
    }

    /// Whether it may use the reserve of a full disk. Such a send has a batch to itself.
    pub fn frees_space(&self) -> bool {
        self.sends.first().is_some_and(|send| matches!(send.delivery, Delivery::ReleaseExpiring(_)))
    }

    pub fn record_bytes(&self) -> usize {
        self.sends.iter().map(|send| send.records.len()).sum()
    }
}

/// Refuses sends that have no place, and never will.
pub fn refuse_unplaced(permit: Permit, sends: &[Append], error: &RequestError, mailbox: &mut Mailbox) {
    for send in sends {
        if let Delivery::Release(id) | Delivery::ReleaseExpiring(id) = send.delivery {
            mailbox.tell_scheduler(News::Unplaced(id, error.clone()));
        }
    }
    refuse_all(permit, sends.iter().filter_map(Append::failure_opaque), error, mailbox);
}

/// Answers every one of `opaques` with the same error.
pub fn refuse_all(
    permit: Permit,
    opaques: impl Iterator<Item = i32>,
    error: &RequestError,
    mailbox: &mut Mailbox,
) {
    let mut answers = Vec::new();
    opaques.for_each(|opaque| Command::refusal(&mut answers, error, opaque));
    mailbox.output(&permit.session().clone(), answers, Some(permit));
}
