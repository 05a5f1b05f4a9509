//! What differs between the stock clients, as told by the language and the release that each announces.

use super::audit;
use crate::engine::api::ClientKey;
use crate::engine::{RequestId, Session};
use crate::message::{Layout, TopicLength};
use crate::model::ErrorKind;
use crate::state::Software;
use crate::wire::{Header, Language, request};

/// The numbers that Java clients announce. 4.5.1 was the first to make all its requests on one connection by default,
/// and each of the others added something to the message layout.
const VERSION_4_5_1: i32 = 315;
const VERSION_4_6_0: i32 = 333;
const VERSION_4_9_4: i32 = 401;
const VERSION_5_1_0: i32 = 433;

/// These mark the id of a request whose client would misread an error. The bits below them hold the header's `opaque`.
const HIDES_FAILURE: u64 = 1 << 32;
const HIDES_FAILED_QUERY: u64 = 1 << 33;
const DISGUISES_FAILED_QUERY: u64 = 1 << 34;
/// This marks an operator's change, whose failure is logged.
const IS_AUDITED: u64 = 1 << 35;

/// How a client is told that its request has failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FailureForm {
    Error,
    /// There is no response, so the request times out.
    Silence,
    /// A success with this negative offset, which the clients use among themselves for "could not find out".
    Offset(i64),
}

/// The language and the release of one client.
#[derive(Clone, Copy)]
pub struct Dialect {
    pub language: Language,
    version: i32,
}

impl Dialect {
    pub fn of(header: &Header) -> Dialect {
        Dialect { language: header.language, version: header.version }
    }

    pub fn software(self) -> Software {
        Software { language: self.language.name(), version: self.version, is_grpc: false }
    }

    /// The parts of the message layout that the client can parse.
    pub fn layout(self) -> Layout {
        match self.language {
            // Our own client calls its language `OTHER`, and announces the Java release that it matches.
            Language::JAVA | Language::OTHER => Layout {
                has_ipv6_hosts: self.version >= VERSION_4_6_0,
                has_zlib: true,
                has_lz4_and_zstd: self.version >= VERSION_4_9_4,
                survives_bad_bodies: self.language == Language::OTHER,
                topic_length: if self.version >= VERSION_5_1_0 {
                    TopicLength::ByMagic
                } else {
                    TopicLength::SignedByte
                },
            },
            // Every Go release announces the same version, so it gets what the first ones can parse.
            Language::GO => Layout { topic_length: TopicLength::UnsignedByte, ..Layout::OLDEST },
            _ => Layout::OLDEST,
        }
    }

    /// Old Java clients ask for offsets on the VIP port and pull on the main one, so only their host tells them apart.
    pub fn client_key(self, session: &Session) -> ClientKey {
        if self.language == Language::JAVA && self.version < VERSION_4_5_1 {
            ClientKey::Host(session.address.ip())
        } else {
            ClientKey::Connection(session.id)
        }
    }
}

/// The id under which the engine answers this request. A oneway request has none.
#[inline]
pub fn request_id(header: &Header) -> Option<RequestId> {
    let opaque = u64::from(header.response_opaque()? as u32);
    let mark = match (header.code, header.language) {
        // Go takes any response to a send-back for success, and would drop the message. A timeout makes it keep it.
        (request::SEND_BACK, Language::GO) => HIDES_FAILURE,
        // Java 4 takes any error here for "no offset", and may skip to the queue's end. After a timeout it asks again.
        (request::QUERY_OFFSET, Language::JAVA) if header.version < VERSION_5_1_0 => HIDES_FAILED_QUERY,
        // C++ and the first Go releases take a timeout for that too.
        (request::QUERY_OFFSET, Language::CPP | Language::GO) => DISGUISES_FAILED_QUERY,
        (code, _) if audit::change_of(code).is_some() => IS_AUDITED,
        _ => 0,
    };
    Some(RequestId(opaque | mark))
}

pub fn opaque(request: RequestId) -> i32 {
    request.0 as i32
}

pub fn is_audited(request: RequestId) -> bool {
    request.0 & IS_AUDITED != 0
}

pub fn failure_form(request: RequestId, kind: ErrorKind) -> FailureForm {
    let is_marked = |mark| request.0 & mark != 0;
    if is_marked(HIDES_FAILURE) {
        FailureForm::Silence
    } else if kind == ErrorKind::NotFound {
        // The group really has no offset.
        FailureForm::Error
    } else if is_marked(HIDES_FAILED_QUERY) {
        FailureForm::Silence
    } else if is_marked(DISGUISES_FAILED_QUERY) {
        FailureForm::Offset(-2)
    } else {
        FailureForm::Error
    }
}
