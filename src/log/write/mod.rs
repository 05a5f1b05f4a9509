//! The writers' side of the log.
//!
//! A shard [`reserve`]s a place, builds its frame and submits the write itself. The [`allocator`] keeps segments ready
//! for that, and `space` decides what may still be written on a full disk. Replicas and repairs use [`blocking`]
//! writes.

pub mod allocator;
pub mod blocking;
pub mod reserve;
mod space;
