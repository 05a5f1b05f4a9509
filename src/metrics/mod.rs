//! What the broker measures of itself: the rates of messages, and the latency of each stage of a request.

pub mod latency;
pub mod meters;
pub mod overview;
