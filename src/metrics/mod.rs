//! What the broker measures of itself: the rates of messages, and the latency of each stage of a request.

pub mod latency;
pub mod meters;
pub mod overview;
mod survey;

pub use latency::{Count, Latencies, Recorder, Trace};
pub use meters::{Flow, Measure, Meters, Reading, Span};
pub use overview::{GroupRow, Overview, TopicRow, Traffic};
pub use survey::Survey;
