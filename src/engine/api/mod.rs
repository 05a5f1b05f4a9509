//! The engine's interface to a front end: typed requests go in, and typed responses, notices and errors come out.
//!
//! A front end decodes a [`Request`] and submits it to its shard's dispatcher. Whatever the engine has to say to the
//! client comes back later as an [`Output`]. These are plain data, and none of them knows a request code or a header.

mod lease;
mod notice;
mod output;
mod question;
mod request;
mod response;

pub use lease::*;
pub use notice::{Call, CallAnswer, CallId, MemberId, Notice, ReplyMessage};
pub use output::{Outbound, Output};
pub use question::Question;
pub use request::*;
pub use response::*;
