//! Requests to clients that want an answer: how far a broadcast member is (221), a tool's question that is passed on
//! (307, 309), and a reply for its requester (326).

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::broadcast::Progress;
use super::{Context, Coordinator, Request};
use crate::engine::batch::{AppendBatch, refuse_unplaced};
use crate::engine::dispatcher::{Declined, Incoming};
use crate::engine::guard::is_trusted;
use crate::engine::mailbox::{Mailbox, ShardMessage};
use crate::engine::session::{Permit, Pool, ReplyTo, Session};
use crate::engine::settings::DISK_DEADLINE;
use crate::model::{ErrorKind, Name, RequestError, excerpt, names};
use crate::state::members::ConnectionId;
use crate::wire::code::{request, response};
use crate::wire::command::Command;
use crate::wire::header::Fields;
use crate::wire::pull::consumer_group;

const ANSWER_WITHIN: Duration = Duration::from_secs(10);

pub struct Ask {
    pub to: Addressee,
    pub code: i32,
    /// Completes the request.
    pub write: Box<dyn FnOnce(Command<'_>) + Send>,
    pub purpose: Purpose,
}

/// By client id.
pub enum Addressee {
    Member(Name, Name),
    Producer(Name),
}

/// What the answer is for.
pub enum Purpose {
    /// How far a broadcast member has consumed a topic.
    Progress(Progress),
    Relay(ReplyTo),
    /// A reply is stored by this shard once its requester has it.
    Store(usize, AppendBatch),
}

pub struct Answer {
    permit: Permit,
    number: i32,
    outcome: Result<Vec<u8>, RequestError>,
}

/// Each holds a permit, or is one a second for a member.
#[derive(Default)]
pub struct Questions {
    open: BTreeMap<(ConnectionId, i32), (Instant, Purpose)>,
    next_number: i32,
}

impl Addressee {
    pub fn member(fields: &Fields) -> Result<Addressee, RequestError> {
        let client = names::check_client_id(fields.field("clientId").text()?)?;
        Ok(Addressee::Member(consumer_group(fields)?.into(), client.into()))
    }
}

/// Takes a tool's request for a consumer's running info.
pub fn accept(incoming: &mut Incoming<'_>) -> Result<(), Declined> {
    let fields = &incoming.header.fields;
    let (to, wants_stacks) = (Addressee::member(fields)?, fields.field("jstackEnable").flag_or(false)?);
    let (group, client) = (consumer_group(fields)?.to_owned(), fields.field("clientId").text()?.to_owned());
    let write = Box::new(move |command: Command<'_>| {
        let command = command.text("consumerGroup", &group).text("clientId", &client);
        command.text("jstackEnable", &wants_stacks.to_string()).finish();
    });
    let purpose = Purpose::Relay(incoming.reply_to(Pool::Reads, 2048)?);
    incoming.mailbox.tell_coordinator(Request::Ask(Ask { to, code: request::RUNNING_INFO, write, purpose }));
    Ok(())
}

pub fn accept_answer(incoming: &mut Incoming<'_>) -> Result<(), Declined> {
    if incoming.connection.has_sent_heartbeat {
        let (header, permit) =
            (incoming.header, incoming.reply_to(Pool::Control, 2 * incoming.body.len())?.permit);
        let outcome = match header.code {
            response::SUCCESS => Ok(incoming.body.to_vec()),
            code => Err(ErrorKind::Failed
                .because(format!("the client answered with code {code}: {}", excerpt(&header.remark)))),
        };
        incoming.mailbox.tell_coordinator(Request::Answered(Answer {
            permit,
            number: header.opaque,
            outcome,
        }));
    }
    Ok(())
}

impl Purpose {
    fn fail(self, error: &RequestError, mailbox: &mut Mailbox) {
        match self {
            Purpose::Progress(..) => {}
            Purpose::Relay(reply_to) => mailbox.refuse(reply_to, error),
            Purpose::Store(_, batch) => refuse_unplaced(batch.permit, &batch.sends, error, mailbox),
        }
    }
}

impl Questions {
    pub fn ask(
        &mut self,
        session: &Arc<Session>,
        code: i32,
        write: impl FnOnce(Command<'_>),
        purpose: Purpose,
        cx: &mut Context<'_>,
    ) {
        if !session.has_room(Pool::Output, true) {
            return purpose
                .fail(&ErrorKind::Failed.because("the client does not read what it is sent"), cx.mailbox);
        }
        self.next_number = self.next_number.wrapping_add(1);
        let mut frame = Vec::new();
        write(Command::request(&mut frame, code, self.next_number));
        cx.mailbox.output(session, frame, None);
        self.open.insert((session.id, self.next_number), (cx.now + ANSWER_WITHIN, purpose));
    }

    /// Fails the questions to one connection, or to all.
    pub fn give_up(&mut self, to: Option<ConnectionId>, cause: &str, mailbox: &mut Mailbox) {
        let (first, last) = to.map_or((ConnectionId(0), ConnectionId(u64::MAX)), |id| (id, id));
        for (_, (_, purpose)) in self.open.extract_if((first, i32::MIN)..=(last, i32::MAX), |_, _| true) {
            purpose.fail(&ErrorKind::Failed.because(cause), mailbox);
        }
    }
}

impl Coordinator {
    /// Call once a second.
    pub(super) fn expire_questions(&mut self, cx: &mut Context<'_>) {
        let late: Vec<_> = self.questions.open.extract_if(.., |_, (until, _)| *until <= cx.now).collect();
        for (_, (_, purpose)) in late {
            match purpose {
                Purpose::Progress(question) => self.handle_progress(question, None, cx),
                other => {
                    other.fail(&ErrorKind::Failed.because("the client did not answer in time"), cx.mailbox)
                }
            }
        }
    }

    pub(super) fn ask(&mut self, Ask { to, code, write, purpose }: Ask, cx: &mut Context<'_>) {
        let (client, session) = match &to {
            Addressee::Member(group, client) => {
                let named = self.members.of(group).filter(|member| member.client_id == *client);
                (client, named.max_by_key(|member| member.last_seen).map(|member| &member.session))
            }
            Addressee::Producer(client) => {
                (client, self.producers.named(client).map(|producer| &producer.session))
            }
        };
        match session.filter(|session| is_trusted(session, &self.shared.settings)) {
            Some(session) => self.questions.ask(session, code, write, purpose, cx),
            None => purpose.fail(
                &ErrorKind::Failed.because(format!("the client {} is not online", excerpt(client))),
                cx.mailbox,
            ),
        }
    }

    pub(super) fn handle_answer(&mut self, Answer { permit, number, outcome }: Answer, cx: &mut Context<'_>) {
        match (self.questions.open.remove(&(permit.session().id, number)), outcome) {
            (None, _) => {}
            (Some((_, Purpose::Progress(question))), outcome) => {
                self.handle_progress(question, outcome.as_deref().ok(), cx);
            }
            (Some((_, purpose)), Err(error)) => purpose.fail(&error, cx.mailbox),
            (Some((_, Purpose::Relay(reply_to))), Ok(body)) => {
                cx.mailbox.succeed(reply_to, |answer| answer.body(&body))
            }
            (Some((_, Purpose::Store(owner, batch))), Ok(_)) => {
                cx.mailbox.send(
                    owner,
                    ShardMessage::Sends(AppendBatch {
                        deadline: cx.now + DISK_DEADLINE,
                        timing: None,
                        ..batch
                    }),
                );
            }
        }
        cx.mailbox.output(&permit.session().clone(), Vec::new(), Some(permit));
    }
}
