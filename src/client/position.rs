//! A place in a queue that needs no offset to name it.

use std::time::SystemTime;

/// Where a new group starts, or where a reset puts one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Position {
    /// The oldest message that is retained.
    First,
    /// The end: only what arrives from now on.
    Last,
    /// The first message that was stored at or after this time.
    Time(SystemTime),
}
