//! A client's word on a pending message: the end of a transaction (37), or the recall of a timer (370).
//!
//! Either names its message by id alone, so it counts only if the message itself bears out the rest of the request.

use std::time::Instant;

use super::{Context, Found, News, Scheduler, Unread};
use crate::engine::appender::Then;
use crate::engine::dispatcher::{Declined, Incoming};
use crate::engine::session::{Pool, ReplyTo};
use crate::engine::settings::DISK_DEADLINE;
use crate::log::Position;
use crate::log::record::{KIND_HALF, KIND_TIMER};
use crate::message::properties::{self, PRODUCER_GROUP, UNIQUE_KEY};
use crate::message::schedule::{recall_handle, recalled_id};
use crate::message::{Draft, TRANSACTION_COMMIT, TRANSACTION_ROLLBACK};
use crate::model::{ErrorKind, Name, RequestError, names};
use crate::security::{Caller, Right};
use crate::wire::code::{request, response};
use crate::wire::command::Command;

pub struct Verdict {
    pub id: Position,
    pub deadline: Instant,
    caller: Caller,
    kind: Kind,
}

enum Kind {
    /// A producer that does not know yet sends neither a commit nor a rollback.
    End {
        group: Name,
        state_offset: u64,
        outcome: i32,
    },
    Recall {
        topic: Name,
        handle: Box<str>,
    },
}

pub fn accept(incoming: &mut Incoming<'_>) -> Result<(), Declined> {
    let field = |name| incoming.header.fields.field(name);
    let (deadline, caller) = (incoming.now.instant + DISK_DEADLINE, incoming.caller());
    let (verdict, bytes) = if incoming.header.code == request::RECALL {
        let (topic, handle) =
            (names::check_topic(field("topic").text()?)?.into(), field("recallHandle").text()?);
        let id = Position(recalled_id(handle).ok_or_else(bad_handle)?);
        (Verdict { id, deadline, caller, kind: Kind::Recall { topic, handle: handle.into() } }, handle.len())
    } else {
        let outcome = field("commitOrRollback").number()?;
        if !matches!(outcome, 0 | TRANSACTION_COMMIT | TRANSACTION_ROLLBACK) {
            return Err(ErrorKind::Invalid.because("field commitOrRollback takes 8, 12 or 0").into());
        }
        let group = names::check_producer_group(field("producerGroup").text()?)?.into();
        let kind = Kind::End { group, state_offset: field("tranStateTableOffset").number()?, outcome };
        (Verdict { id: Position(field("commitLogOffset").number()?), deadline, caller, kind }, 0)
    };
    let reply_to = incoming.reply_to(Pool::Reads, 256 + bytes)?;
    incoming.mailbox.tell_scheduler(News::Verdict(reply_to, verdict));
    Ok(())
}

impl Scheduler {
    /// `found` is `None` if no such message is pending, or another verdict came first.
    pub(super) fn judge(
        &mut self,
        reply_to: ReplyTo,
        verdict: &Verdict,
        found: Option<Result<Found<'_>, Unread>>,
        cx: &mut Context<'_>,
    ) {
        let found = match self.verify(verdict, found) {
            Ok(found) => found,
            Err(error) => return cx.mailbox.refuse(reply_to, &error),
        };
        match (&verdict.kind, cx.catalog.topic_by_id(found.record.topic)) {
            (Kind::End { outcome: 0, .. }, _) => cx.mailbox.succeed(reply_to, |answer| answer.finish()),
            (Kind::End { outcome: TRANSACTION_COMMIT, .. }, None) => {
                Scheduler::drop_message(verdict.id, cx);
                cx.mailbox.refuse(reply_to, &ErrorKind::NoSuchTopic.because("the topic was deleted"));
            }
            (Kind::End { outcome: TRANSACTION_COMMIT, .. }, Some(topic)) => {
                let half = found.message.draft();
                // `TRAN_MSG` stays, because consumers give a transaction id only to a message that has it. `PGROUP`
                // goes, so that a plain send of the consumed message cannot be taken for a new transaction.
                let properties = &properties::without(half.properties, &[PRODUCER_GROUP]);
                let system_flag = half.system_flag | TRANSACTION_COMMIT;
                let committed = Draft { system_flag, properties, prepared_offset: verdict.id.0, ..half };
                self.release(
                    &found,
                    &committed,
                    (found.record.topic, topic),
                    Some((reply_to, verdict.deadline)),
                    cx,
                );
            }
            _ => {
                Scheduler::drop_message(verdict.id, cx);
                let mut answer = Vec::new();
                Command::answer(&mut answer, response::SUCCESS, reply_to.opaque.unwrap_or(0))
                    .text("msgId", found.message.text(UNIQUE_KEY))
                    .finish();
                cx.appender.after_staged(Then::Answer(reply_to, answer), cx.now.instant);
            }
        }
    }

    fn verify<'a>(
        &self,
        verdict: &Verdict,
        found: Option<Result<Found<'a>, Unread>>,
    ) -> Result<Found<'a>, RequestError> {
        let (id, illegal) = (verdict.id, |remark| ErrorKind::NotPending.because(remark));
        let found = found
            .transpose()
            .map_err(|(Unread::Damaged(cause) | Unread::Failed(cause))| ErrorKind::Failed.because(cause))?;
        if let Some(found) = &found {
            verdict.caller.check_message(Right::Send, found.message.topic)?;
        }
        match &verdict.kind {
            Kind::End { group, state_offset, .. } => match found.filter(|it| it.record.kind == KIND_HALF) {
                None => Err(illegal(format!("no half message awaits a verdict at physical offset {id}"))),
                Some(found) if found.message.text(PRODUCER_GROUP) != &**group => {
                    Err(illegal(format!("the half message at physical offset {id} is not of group {group}")))
                }
                Some(found) if found.message.place().queue_offset.0 != *state_offset => Err(illegal(
                    format!("the half message at physical offset {id} has another tranStateTableOffset"),
                )),
                Some(found) => Ok(found),
            },
            Kind::Recall { topic, handle } => {
                let is_meant = |Found { record, message, .. }: &Found<'_>| {
                    let (broker, due_ms) = (&self.shared.routes.local().name, record.trailer().unwrap_or(0));
                    record.kind == KIND_TIMER
                        && message.topic == topic.as_bytes()
                        && **handle == recall_handle(topic, broker, due_ms, message.text(UNIQUE_KEY), id.0)
                };
                found.filter(is_meant).ok_or_else(bad_handle)
            }
        }
    }
}

fn bad_handle() -> RequestError {
    let remark = "the recall handle names no pending timer of this topic: it is false, or the timer has fired or was recalled";
    ErrorKind::NotPending.because(remark)
}
