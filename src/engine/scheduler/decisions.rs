//! A client's decision on a pending message: the end of a transaction, or the recall of a timer.
//!
//! Either names its message by id alone, so it counts only if the message itself bears out the rest of the request.

use super::{Context, Found, ReadError, Scheduler};
use crate::engine::api::{Decision, Response, Verdict};
use crate::engine::append::AfterCommit;
use crate::engine::mailbox::DecisionJob;
use crate::engine::session::ReplyTo;
use crate::engine::shared::topic_deleted;
use crate::log::record::{KIND_HALF, KIND_TIMER};
use crate::message::properties::{self, PRODUCER_GROUP, UNIQUE_KEY};
use crate::message::schedule::{bad_recall_handle, recall_handle};
use crate::message::{Draft, TRANSACTION_COMMIT};
use crate::model::{ErrorKind, Result};
use crate::security::Right;

impl Scheduler {
    /// `found` is `None` if no such message is pending, or another decision came first.
    pub(super) fn decide(
        &mut self,
        reply_to: ReplyTo,
        job: &DecisionJob,
        found: Option<Result<Found, ReadError>>,
        cx: &mut Context,
    ) {
        let found = match self.verify(job, found) {
            Ok(found) => found,
            Err(error) => return cx.mailbox.fail(reply_to, error),
        };
        match job.decision {
            Decision::EndTransaction { verdict: Verdict::Unknown, .. } => {
                cx.mailbox.respond(reply_to, Response::Done)
            }
            Decision::EndTransaction { verdict: Verdict::Commit, .. } => {
                let Some(topic) = cx.catalog.topic_by_id(found.record.topic) else {
                    Scheduler::drop_message(job.id, cx);
                    return cx.mailbox.fail(reply_to, topic_deleted());
                };
                let half = found.message.draft();
                // `TRAN_MSG` stays, because consumers give a transaction id only to a message that has it. `PGROUP`
                // goes, so that a plain send of the consumed message cannot be taken for a new transaction.
                let properties = &properties::without(half.properties, &[PRODUCER_GROUP]);
                let system_flag = half.system_flag | TRANSACTION_COMMIT;
                let committed = Draft { system_flag, properties, prepared_offset: job.id.0, ..half };
                self.release(
                    &found,
                    committed,
                    (found.record.topic, topic),
                    Some((reply_to, job.deadline)),
                    cx,
                );
            }
            Decision::EndTransaction { verdict: Verdict::Rollback, .. } | Decision::Recall { .. } => {
                Scheduler::drop_message(job.id, cx);
                let response = Response::Dropped { unique_key: found.message.text(UNIQUE_KEY).into() };
                cx.appender.after_commit(AfterCommit::Respond(reply_to, response), cx.now.instant);
            }
        }
    }

    fn verify<'a>(
        &self,
        job: &DecisionJob,
        found: Option<Result<Found<'a>, ReadError>>,
    ) -> Result<Found<'a>> {
        let found = match found.transpose() {
            Ok(found) => found,
            Err(ReadError::Damaged(cause) | ReadError::Failed(cause)) => {
                return Err(ErrorKind::Damaged.because(cause));
            }
        };
        if let Some(found) = &found {
            job.caller.check_message(Right::Send, found.message.topic)?;
        }
        let id = job.id;
        match &job.decision {
            Decision::EndTransaction { group, state_offset, .. } => {
                let remark = match found.filter(|it| it.record.kind == KIND_HALF) {
                    None => format!("no half message awaits a verdict at physical offset {id}"),
                    Some(found) if found.message.text(PRODUCER_GROUP) != &**group => {
                        format!("the half message at physical offset {id} is not of group {group}")
                    }
                    Some(found) if found.message.place().queue_offset != *state_offset => {
                        format!("the half message at physical offset {id} has another tranStateTableOffset")
                    }
                    Some(found) => return Ok(found),
                };
                Err(ErrorKind::NotPending.because(remark))
            }
            Decision::Recall { topic, handle } => {
                let is_meant = |Found { record, message, .. }: &Found<'_>| {
                    let (broker, due_ms) = (&self.shared.routes.local().name, record.trailer().unwrap_or(0));
                    record.kind == KIND_TIMER
                        && message.topic == topic.as_bytes()
                        && **handle == recall_handle(topic, broker, due_ms, message.text(UNIQUE_KEY), id.0)
                };
                found.filter(is_meant).ok_or_else(bad_recall_handle)
            }
        }
    }
}
