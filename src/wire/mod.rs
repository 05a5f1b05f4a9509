//! The RocketMQ remoting protocol, as bytes in and bytes out. Nothing here does IO.

pub mod admin;
pub mod code;
pub mod command;
pub mod frame;
pub mod header;
pub mod heartbeat;
mod json;
mod lenient;
pub mod pull;
pub mod repeat;
pub mod route;
pub mod send;
pub mod signature;

use serde::de::DeserializeOwned;

use crate::model::excerpt;

/// An error answer: a response code and a remark that names the cause.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{remark} (code {code})")]
pub struct Refusal {
    pub code: i32,
    pub remark: String,
}

impl Refusal {
    pub fn new(code: i32, remark: impl Into<String>) -> Refusal {
        Refusal { code, remark: remark.into() }
    }

    pub fn invalid(remark: impl Into<String>) -> Refusal {
        Refusal::new(code::response::INVALID_PARAMETER, remark)
    }

    pub fn illegal_message(remark: impl Into<String>) -> Refusal {
        Refusal::new(code::response::MESSAGE_ILLEGAL, remark)
    }

    pub fn system(remark: impl Into<String>) -> Refusal {
        Refusal::new(code::response::SYSTEM_ERROR, remark)
    }

    pub fn no_topic(topic: &str) -> Refusal {
        Refusal::new(code::response::TOPIC_NOT_EXIST, format!("topic {} does not exist", excerpt(topic)))
    }

    pub fn unsupported(request_code: i32) -> Refusal {
        let remark = format!("request code {request_code} is not supported");
        Refusal::new(code::response::REQUEST_CODE_NOT_SUPPORTED, remark)
    }
}

/// Decodes a request's JSON body, where `what` names it for the sender.
pub fn json_body<T: DeserializeOwned>(what: &str, body: &[u8]) -> Result<T, Refusal> {
    serde_json::from_slice(body).or_else(|_| serde_json::from_str(&lenient::repair_json(body))).map_err(
        |error| {
            let cause: String = error.to_string().chars().take(200).collect();
            Refusal::invalid(format!("malformed {what}: {cause}"))
        },
    )
}
