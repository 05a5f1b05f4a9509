//! Logs each administrative change with the account that has asked for it.
//!
//! The line is written before the change is made, so no change goes without one, whatever happens next. If the change
//! then fails, a second line with the same `peer` and `request` says so.

use std::fmt::Write;
use std::net::SocketAddr;

use serde_json::Value;

use crate::model::RequestError;
use crate::security::Principal;
use crate::wire::signature::{ACCESS_KEY, SIGNATURE};
use crate::wire::{Header, broker_config, json_body, request};

/// The fields and the keys of a body whose values are never logged.
const HIDDEN: [&str; 6] = [ACCESS_KEY, SIGNATURE, "SecurityToken", "OnsChannel", "secret", "password"];
const DETAILS_BYTES_MAX: usize = 4096;
/// Of a larger body only the length is logged, since parsed JSON can take a hundred times its size.
const PARSED_BYTES_MAX: usize = 64 << 10;

/// What a request changes, if it is an operator's.
#[inline]
pub fn change_of(code: i32) -> Option<&'static str> {
    Some(match code {
        request::UPDATE_TOPIC
        | request::UPDATE_TOPICS
        | request::CREATE_ORDERED_TOPIC
        | request::EDIT_TOPIC => "create or update a topic",
        request::RESIZE_TOPIC => "resize a topic",
        request::DELETE_TOPIC => "delete a topic",
        request::DELETE_ROUTE => "delete a route",
        request::UPDATE_GROUP | request::UPDATE_GROUPS | request::SET_CONSUME_MODE => {
            "create or update a group"
        }
        request::DELETE_GROUP => "delete a group",
        request::RESET_OFFSETS => "reset a group's offsets",
        request::CONSUME_DIRECTLY => "have a message consumed",
        request::PUT_VALUE | request::DELETE_VALUE => "change a name server's value",
        request::WIPE_WRITE_PERM => "close a broker's routes to writes",
        request::ADD_WRITE_PERM => "open a broker's routes to writes",
        request::UPDATE_BROKER_CONFIG => "change the broker's settings",
        request::DELETE_EXPIRED => "delete expired segments",
        request::HAND_OVER | request::ELECT_PRIMARY => "move a primary",
        request::REPLACE_VOTER => "replace a voter",
        request::CREATE_USER => "create an account",
        request::UPDATE_USER | request::EDIT_ACCOUNT => "change an account",
        request::DELETE_USER => "delete an account",
        request::CREATE_ACL | request::UPDATE_ACL => "set an account's rules",
        request::DELETE_ACL => "remove an account's rules",
        request::MIGRATE => "take a step of a migration",
        _ => return None,
    })
}

/// Call for each request that has been admitted, with no `account` if access control is off. Returns whether it is a change.
#[inline]
pub fn admitted(account: Option<&Principal>, peer: SocketAddr, header: &Header, body: &[u8]) -> bool {
    let Some(change) = change_of(header.code) else { return false };
    let account = account.map(|it| &**it.name());
    tracing::info!(account, %peer, request = header.opaque, details = details(header, body), "audit: {change}");
    true
}

/// Call when an account lacks a right.
pub fn denied(account: &Principal, header: &Header, error: &RequestError) {
    if let Some(change) = change_of(header.code) {
        tracing::warn!(account = &**account.name(), cause = %error, "audit: refused to {change}");
    }
}

pub fn failed(peer: SocketAddr, opaque: i32, error: &RequestError) {
    tracing::warn!(%peer, request = opaque, cause = %error, "audit: the change has failed");
}

#[cold]
fn details(header: &Header, body: &[u8]) -> String {
    let mut text = String::new();
    for (key, value) in header.fields.iter().filter(|(key, _)| !HIDDEN.contains(key)) {
        write!(text, "{key}={value} ").expect("a string takes any text");
    }
    if body.len() > PARSED_BYTES_MAX {
        write!(text, "and a body of {} bytes", body.len()).expect("a string takes any text");
    } else if header.code == request::UPDATE_BROKER_CONFIG {
        // Only the settings that are taken are logged, since one of RocketMQ's others could hold a password.
        let edit = broker_config::decode_edit(&String::from_utf8_lossy(body));
        text.push_str(&edit.map(broker_config::encode_edit).unwrap_or_default().replace('\n', " "));
    } else if let Ok(Value::Object(mut object)) = json_body("body", body) {
        object.retain(|key, _| !HIDDEN.iter().any(|hidden| hidden.eq_ignore_ascii_case(key)));
        write!(text, "{}", Value::Object(object)).expect("a string takes any text");
    }
    text.truncate(text.floor_char_boundary(DETAILS_BYTES_MAX));
    text.trim_end().to_owned()
}
