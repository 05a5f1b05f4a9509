//! Requests from the broker to its clients that want an answer.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::writer::Context;
use crate::engine::api::{Call, CallAnswer, CallId, MemberId, Notice, Response};
use crate::engine::mailbox::{AppendBatch, Mailbox, OnAnswer, ShardMessage};
use crate::engine::session::{Pool, Session};
use crate::engine::settings::DISK_DEADLINE;
use crate::log::TopicId;
use crate::model::{ErrorKind, MessageQueue, Name, QueueOffset, RequestError};
use crate::state::{ConnectionId, Member, Topic};

const ANSWER_WITHIN: Duration = Duration::from_secs(10);

/// Owns the calls that clients have not answered yet, and ends each by its deadline. It needs no limit, since a call
/// either holds a permit or is one of the few that a broadcast member gets.
#[derive(Default)]
pub struct ClientCalls {
    open: BTreeMap<(ConnectionId, CallId), (Instant, OnAnswer)>,
    last_id: CallId,
}

/// What a broadcast member has said of its progress in a topic.
pub struct MemberProgress {
    pub topic: TopicId,
    pub member: MemberId,
    pub connection: ConnectionId,
    /// `None` if it gave no usable answer.
    pub offsets: Option<Vec<(MessageQueue, QueueOffset)>>,
}

impl ClientCalls {
    pub fn start(&mut self, session: &Arc<Session>, call: Call, on_answer: OnAnswer, cx: &mut Context) {
        if !session.has_room(Pool::Output, true) {
            return fail(
                on_answer,
                ErrorKind::OverLimit.because("the client does not read what it is sent"),
                cx.mailbox,
            );
        }
        self.last_id.0 = self.last_id.0.wrapping_add(1);
        cx.mailbox.notify(session, Notice::Call(self.last_id, call));
        self.open.insert((session.id, self.last_id), (cx.now + ANSWER_WITHIN, on_answer));
    }

    /// Asks a broadcast member how far it has consumed a topic.
    pub fn ask_progress(
        &mut self,
        member: &Member<Arc<Session>>,
        group: &Name,
        (id, topic): (TopicId, &Topic),
        cx: &mut Context,
    ) {
        let call = Call::Progress { topic: topic.name.clone(), group: group.clone() };
        let asked = MemberId { group: group.clone(), client_id: member.client_id.clone() };
        self.start(&member.session, call, OnAnswer::NoteProgress(id, asked), cx);
    }

    /// An answer counts only on the connection that was called. A member's progress is returned for the caller to note.
    pub fn handle_answer(
        &mut self,
        connection: ConnectionId,
        answer: CallAnswer,
        cx: &mut Context,
    ) -> Option<MemberProgress> {
        let (_, on_answer) = self.open.remove(&(connection, answer.call))?;
        match (on_answer, answer.body) {
            (OnAnswer::NoteProgress(topic, member), _) => {
                return Some(MemberProgress { topic, member, connection, offsets: answer.offsets });
            }
            (on_answer, Err(error)) => fail(on_answer, error, cx.mailbox),
            (OnAnswer::Relay(reply_to), Ok(body)) => cx.mailbox.respond(reply_to, Response::Relayed(body)),
            (OnAnswer::Store(writer, batch), Ok(_)) => {
                let batch = AppendBatch { deadline: cx.now + DISK_DEADLINE, timing: None, ..batch };
                cx.mailbox.send(writer, ShardMessage::Append(batch));
            }
        }
        None
    }

    /// Fails the calls whose time is up, and returns the members that have not told their progress.
    pub fn expire(&mut self, cx: &mut Context) -> Vec<MemberProgress> {
        let mut silent = Vec::new();
        for ((connection, _), (_, on_answer)) in self.open.extract_if(.., |_, (until, _)| *until <= cx.now) {
            match on_answer {
                OnAnswer::NoteProgress(topic, member) => {
                    silent.push(MemberProgress { topic, member, connection, offsets: None })
                }
                other => {
                    fail(other, ErrorKind::Failed.because("the client did not answer in time"), cx.mailbox)
                }
            }
        }
        silent
    }

    /// Fails the calls to one connection, or to all.
    pub fn fail_to(&mut self, to: Option<ConnectionId>, error: &RequestError, mailbox: &mut Mailbox) {
        let (first, last) = to.map_or((ConnectionId(0), ConnectionId(u64::MAX)), |id| (id, id));
        for (_, (_, on_answer)) in
            self.open.extract_if((first, CallId(0))..=(last, CallId(u32::MAX)), |_, _| true)
        {
            fail(on_answer, error.clone(), mailbox);
        }
    }
}

/// Tells whoever waits for a call that it will not be answered.
pub fn fail(on_answer: OnAnswer, error: RequestError, mailbox: &mut Mailbox) {
    match on_answer {
        OnAnswer::NoteProgress(..) => {}
        OnAnswer::Relay(reply_to) => mailbox.fail(reply_to, error),
        OnAnswer::Store(_, batch) => mailbox.fail_unplaced(batch.permit, &batch.appends, &error),
    }
}
