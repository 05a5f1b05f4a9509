//! Turns a connection's bytes into requests, and sends each to the shard that owns what it names.

use std::sync::Arc;

use super::connections::{Blocked, Connection, Pace};
use super::mailbox::Mailbox;
use super::produce::Gather;
use super::session::{Pool, ReplyTo, SMALL_BYTES};
use super::{
    Shared, configs, coordinator, fetch, guard, lookup, offsets, pull, reply, retry, scheduler, search,
    survey, tour,
};
use crate::model::{ErrorKind, RequestError};
use crate::runtime::clock::Now;
use crate::security::{Account, Caller};
use crate::state::Catalog;
use crate::wire::code::{request, response};
use crate::wire::command::Command;
use crate::wire::frame::{PREFIX_BYTES, Prefix};
use crate::wire::header::Header;
use crate::wire::repeat::Decoder;
use crate::wire::send;

/// What a request costs beyond its own bytes, until it is answered.
const REQUEST_BYTES: usize = 256;
/// After this much text of filters, a connection lets the shard do something else.
const PARSED_BYTES_MAX: usize = 8 << 10;

/// A decoded request, and what its handler may look at on the connection's shard.
pub struct Incoming<'a> {
    pub header: &'a Header,
    pub body: &'a [u8],
    /// Who has signed it, if there is access control.
    pub account: Option<&'a Arc<Account>>,
    /// How much more has been read from the connection already.
    pub bytes_behind: usize,
    pub connection: &'a mut Connection,
    pub catalog: &'a Catalog,
    pub shared: &'a Shared,
    pub mailbox: &'a mut Mailbox,
    pub now: Now,
    /// Answers that are known at once.
    pub answers: &'a mut Vec<u8>,
}

/// Why a handler did not take a request.
pub enum Declined {
    Refused(RequestError),
    /// It will be offered again.
    Blocked(Blocked),
}

impl From<RequestError> for Declined {
    fn from(error: RequestError) -> Declined {
        Declined::Refused(error)
    }
}

impl Incoming<'_> {
    pub fn caller(&self) -> Caller {
        Caller(self.account.cloned())
    }

    pub fn check_room(&self, pool: Pool, bytes: usize) -> Result<(), Declined> {
        let is_small = bytes <= SMALL_BYTES;
        let blocked = Declined::Blocked(Blocked::Room { pool, is_small });
        if self.connection.session.has_room(pool, is_small) { Ok(()) } else { Err(blocked) }
    }

    /// Call before parsing a filter of this many bytes.
    pub fn admit_filter(&mut self, bytes: usize) -> Result<(), Declined> {
        if self.connection.parsed_bytes >= PARSED_BYTES_MAX {
            return Err(Declined::Blocked(Blocked::Parsing));
        }
        self.connection.parsed_bytes += bytes;
        Ok(())
    }

    /// Answers at once.
    pub fn succeed(&mut self, finish: impl FnOnce(Command<'_>)) -> Result<(), Declined> {
        if let Some(opaque) = self.header.answer_to() {
            let start = self.answers.len();
            finish(Command::answer(self.answers, response::SUCCESS, opaque));
            Command::refuse_if_too_long(self.answers, start, opaque);
        }
        Ok(())
    }

    /// Admits a request that holds `bytes` of memory until it is answered.
    pub fn reply_to(&self, pool: Pool, bytes: usize) -> Result<ReplyTo, Declined> {
        self.check_room(pool, bytes)?;
        Ok(ReplyTo {
            permit: self.connection.session.permit(pool, REQUEST_BYTES + bytes),
            opaque: self.header.answer_to(),
        })
    }
}

/// The one list of the requests that a broker serves. Each needs a rule in [`crate::security`] too.
fn dispatch(incoming: &mut Incoming<'_>, gather: &mut Gather) -> Result<(), Declined> {
    if let Some(namespace) = incoming.header.fields.namespace() {
        coordinator::namespaces::check(incoming, namespace)?;
    }
    match incoming.header.code {
        _ if incoming.header.is_response() => coordinator::questions::accept_answer(incoming),
        code if send::is_send(code) => gather.accept(incoming),
        request::PULL | request::LITE_PULL => pull::accept(incoming),
        request::QUERY_OFFSET | request::COMMIT_OFFSET | request::MAX_OFFSET | request::MIN_OFFSET => {
            offsets::accept(incoming)
        }
        request::SEND_BACK => retry::accept(incoming),
        request::REPLY | request::REPLY_SHORT => reply::accept(incoming, gather),
        request::END_TRANSACTION | request::RECALL => scheduler::verdicts::accept(incoming),
        request::FIND_BY_KEY => lookup::accept(incoming),
        request::FIND_BY_POSITION | request::CONSUME_DIRECTLY => fetch::accept(incoming),
        request::SEARCH_OFFSET | request::EARLIEST_STORE_TIME | request::BROKER_STATUS => {
            search::accept(incoming)
        }
        request::TOPIC_STATS | request::TOPIC_GROUPS | request::TOPIC_STATUS | request::TOPIC_READERS => {
            survey::accept(incoming)
        }
        request::GROUP_PROGRESS | request::GROUP_STATUS | request::RESET_OFFSETS => tour::accept(incoming),
        request::TOPIC_CONFIG
        | request::ALL_TOPIC_CONFIGS
        | request::GROUP_CONFIG
        | request::ALL_GROUP_CONFIGS
        | request::BROKER_CONFIG
        | request::SYSTEM_TOPICS => configs::accept(incoming),
        request::UPDATE_TOPIC
        | request::DELETE_TOPIC
        | request::RESIZE_TOPIC
        | request::CREATE_ORDERED_TOPIC => coordinator::topics::accept(incoming),
        request::HEARTBEAT | request::UNREGISTER_CLIENT | request::GROUP_MEMBERS | request::CHECK_FILTER => {
            coordinator::groups::accept(incoming)
        }
        request::LOCK_QUEUES | request::UNLOCK_QUEUES => coordinator::locks::accept(incoming),
        request::UPDATE_GROUP | request::DELETE_GROUP => coordinator::rules::accept(incoming),
        request::CONSUMER_CONNECTIONS | request::PRODUCER_CONNECTIONS => {
            coordinator::reports::accept(incoming)
        }
        request::RUNNING_INFO => coordinator::questions::accept(incoming),
        request::LATENCY => coordinator::census::accept(incoming),
        request::RATES => coordinator::figures::accept(incoming),
        other => Err(crate::wire::code::unsupported(other).into()),
    }
}

/// How many more bytes the frame at the start of `inbox` needs before anything can be done with it.
pub fn bytes_lacking(inbox: &[u8], body_bytes_max: usize) -> usize {
    let prefix = Prefix::decode(inbox).ok().flatten();
    let needed = prefix.map_or(PREFIX_BYTES, |prefix| bytes_needed(prefix, body_bytes_max));
    needed.saturating_sub(inbox.len())
}

/// An oversized frame is refused as soon as its header is there.
fn bytes_needed(prefix: Prefix, body_bytes_max: usize) -> usize {
    if prefix.body_bytes() > body_bytes_max { prefix.header_end } else { prefix.frame_end }
}

/// Buffers that one shard uses for all its connections.
pub struct Dispatcher {
    shared: Arc<Shared>,
    body_bytes_max: usize,
    decoder: Decoder,
    gather: Gather,
    answers: Vec<u8>,
}

impl Dispatcher {
    pub fn new(shared: Arc<Shared>) -> Dispatcher {
        Dispatcher {
            gather: Gather::new(shared.settings.shards),
            body_bytes_max: shared.settings.request_bytes_max(),
            shared,
            decoder: Decoder::default(),
            answers: Vec::new(),
        }
    }

    pub fn handle_new_catalog(&mut self) {
        self.gather.handle_new_catalog();
    }

    /// Handles what the connection had left over, then `input`, and keeps what cannot be handled yet.
    pub fn feed(
        &mut self,
        connection: &mut Connection,
        mut input: &[u8],
        catalog: &Catalog,
        mailbox: &mut Mailbox,
        now: Now,
    ) {
        (connection.blocked, connection.parsed_bytes) = (None, 0);
        if connection.inbox.is_empty() {
            connection.input_pace = Pace::begin(now.instant);
        }
        connection.input_pace.add(input.len(), now.instant);
        let mut inbox = std::mem::take(&mut connection.inbox);
        // Only the rest of a broken frame is copied; the frames after it are read where they lie.
        while !inbox.is_empty() {
            inbox.extend_from_slice(
                input
                    .split_off(..bytes_lacking(&inbox, self.body_bytes_max).min(input.len()))
                    .unwrap_or_default(),
            );
            inbox.drain(..self.consume(connection, &inbox, catalog, mailbox, now));
            if input.is_empty() || connection.blocked.is_some() || connection.is_closing {
                break;
            }
        }
        if inbox.is_empty() {
            input = &input[self.consume(connection, input, catalog, mailbox, now)..];
        }
        inbox.extend_from_slice(input);
        connection.inbox = inbox;
        self.gather.flush(mailbox);
        self.flush_answers(connection, now);
    }

    /// Handles whole frames until one is blocked, and returns the bytes used.
    fn consume(
        &mut self,
        connection: &mut Connection,
        input: &[u8],
        catalog: &Catalog,
        mailbox: &mut Mailbox,
        now: Now,
    ) -> usize {
        let mut rest = input;
        while !connection.is_closing {
            let discarded = connection.discard_bytes.min(rest.len());
            connection.discard_bytes -= discarded;
            rest = &rest[discarded..];
            let prefix = match Prefix::decode(rest) {
                Ok(Some(prefix)) if rest.len() >= bytes_needed(prefix, self.body_bytes_max) => prefix,
                Ok(_) => break,
                Err(error) => {
                    lose_framing(connection, &error);
                    break;
                }
            };
            let (frame, after) = rest.split_at(bytes_needed(prefix, self.body_bytes_max));
            if let Err(blocked) = self.handle_frame(connection, prefix, rest, catalog, mailbox, now) {
                connection.blocked = Some(blocked);
                break;
            }
            connection.discard_bytes = prefix.frame_end - frame.len();
            connection.input_pace = Pace::begin(now.instant);
            rest = after;
            if self.answers.len() >= SMALL_BYTES {
                self.flush_answers(connection, now);
            }
        }
        input.len() - rest.len()
    }

    fn handle_frame(
        &mut self,
        connection: &mut Connection,
        prefix: Prefix,
        input: &[u8],
        catalog: &Catalog,
        mailbox: &mut Mailbox,
        now: Now,
    ) -> Result<(), Blocked> {
        if !connection.session.has_room(Pool::Output, true) {
            return Err(Blocked::Room { pool: Pool::Output, is_small: true });
        }
        let Dispatcher { shared, body_bytes_max, decoder, gather, answers } = self;
        let (frame, behind) = input.split_at(bytes_needed(prefix, *body_bytes_max));
        let header = match decoder.decode(prefix, frame) {
            Ok(header) => header,
            Err(error) => {
                match error.opaque {
                    Some(opaque) => {
                        Command::refusal(answers, &ErrorKind::Invalid.because(error.to_string()), opaque)
                    }
                    None => lose_framing(connection, &error),
                }
                return Ok(());
            }
        };
        let outcome = if frame.len() < prefix.frame_end {
            Err(shared.settings.refuse_body(prefix.body_bytes()).into())
        } else {
            let (body, bytes_behind) = (&frame[prefix.header_end..], behind.len());
            let accounts = shared.settings.accounts.as_ref().map(|accounts| accounts.load());
            match accounts.as_ref().map_or(Ok(None), |it| guard::admit(it, header, body, connection)) {
                Ok(account) => dispatch(
                    &mut Incoming {
                        header,
                        body,
                        account,
                        bytes_behind,
                        connection,
                        catalog,
                        shared,
                        mailbox,
                        now,
                        answers,
                    },
                    gather,
                ),
                Err(_) if retry::hides_failure(header) => Ok(()),
                Err(error) => Err(error.into()),
            }
        };
        match (outcome, header.answer_to()) {
            (Err(Declined::Blocked(blocked)), _) => return Err(blocked),
            (Err(Declined::Refused(error)), Some(opaque)) => Command::refusal(answers, &error, opaque),
            (Err(Declined::Refused(error)), None) => {
                tracing::debug!(peer = %connection.session.address, %error, "refused a oneway request");
            }
            (Ok(()), _) => {}
        }
        connection.topic_refusal = None;
        Ok(())
    }

    fn flush_answers(&mut self, connection: &mut Connection, now: Now) {
        if !self.answers.is_empty() {
            let permit = connection.session.permit(Pool::Output, self.answers.capacity());
            connection.push_output(std::mem::take(&mut self.answers), permit, None, now.instant);
        }
    }
}

fn lose_framing(connection: &mut Connection, error: &dyn std::error::Error) {
    tracing::warn!(peer = %connection.session.address, %error, "closing a connection that does not speak the protocol");
    connection.is_closing = true;
}
