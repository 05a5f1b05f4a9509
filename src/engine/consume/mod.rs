//! What a queue's owner does for consumers: pulls, their offsets, where they begin, and the messages that they hand back.

pub mod fanout;
mod offsets;
pub mod pull;
mod send_back;
mod start;

pub use offsets::OffsetContext;
