//! A frame from a server, and the helpers with which callers build common requests and read their responses.

use std::str::FromStr;

use serde::de::DeserializeOwned;

use super::{Error, Result};
use crate::model::MessageQueue;
use crate::wire::admin::decode_table;
use crate::wire::route::quote_number_keys;
use crate::wire::{Command, Header, Refusal, response};

/// A decoded frame from a server, with any response code. A server's notice arrives in this form too.
#[doc(hidden)]
#[derive(Debug)]
pub struct Response {
    pub header: Header,
    pub body: Vec<u8>,
}

impl Response {
    pub fn refusal(&self) -> Refusal {
        Refusal::new(self.header.code, &self.header.remark)
    }

    /// Turns any code but `SUCCESS` into an error.
    pub fn success(self) -> Result<Response> {
        if self.header.code == response::SUCCESS { Ok(self) } else { Err(self.refusal().into()) }
    }

    pub fn json<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_slice(&quote_number_keys(&self.body))
            .map_err(|error| Error::Malformed(error.to_string()))
    }

    /// Reads a numeric field of the header.
    pub fn number<T: FromStr + From<u8>>(&self, name: &'static str) -> Result<T> {
        self.header.fields.field(name).number().map_err(Error::malformed)
    }

    /// Reads a body that has a row for each queue. `what` names the table in the error.
    pub fn offset_table<T: DeserializeOwned>(&self, what: &str) -> Result<Vec<(MessageQueue, T)>> {
        decode_table(&self.body, "offsetTable").ok_or_else(|| Error::Malformed(what.to_owned()))
    }
}

/// Reads the outcome of a request for which one response code means "there is none" and is no failure.
pub trait OrNone<T> {
    /// Returns `None` if the server refused with `code`.
    fn none_if(self, code: i32) -> Result<Option<T>>;
}

impl<T> OrNone<T> for Result<T> {
    fn none_if(self, code: i32) -> Result<Option<T>> {
        match self {
            Err(error) if error.has_code(code) => Ok(None),
            outcome => outcome.map(Some),
        }
    }
}

/// A closure that completes a request: it adds the fields and the body to a command that has its code and its number.
pub trait Finish: FnOnce(Command<'_>) {}

impl<F: FnOnce(Command<'_>)> Finish for F {}

/// Completes a request that has no fields.
pub fn no_fields(command: Command) {
    command.finish();
}

/// Completes a request whose only field is a topic.
pub fn topic_field(topic: &str) -> impl Finish + Copy {
    move |command| command.text("topic", topic).finish()
}

/// Completes a request whose only field is a consumer group.
pub fn group_field(group: &str) -> impl Finish + Copy {
    move |command| command.text("consumerGroup", group).finish()
}
