//! Makes room for frames at the end of the log.

pub mod allocator;
pub mod blocking;
pub mod reserve;
mod space;
