//! Reads that do not move a consumer on: lookups by key, by position and by time, and the scans for tools and metrics.
//! `context` has what they share with pulls.

mod consumption;
mod context;
mod fetch;
pub mod lookup;
pub mod scans;
pub mod search;

pub use context::{Attempt, Done, ReadContext, Unready, Wait, Wakeups};
pub use fetch::{adapt, no_message};
