//! Kerolox is a message broker for Linux that stock Apache RocketMQ clients use unchanged, and that syncs every
//! message to disk before it answers.
//!
//! This crate is the `kerolox` program, and has no public API yet: its modules are visible only to its own tests
//! and benchmarks. Each may import only from those listed below it.

#[doc(hidden)]
pub mod cli;

mod bench;

mod server;

#[cfg(feature = "broker")]
#[doc(hidden)]
pub mod plot;

#[doc(hidden)]
pub mod shard;

#[doc(hidden)]
pub mod cluster;

#[doc(hidden)]
pub mod client;

#[doc(hidden)]
pub mod state;

#[doc(hidden)]
pub mod flush;

#[doc(hidden)]
pub mod log;

#[doc(hidden)]
pub mod wire;

#[doc(hidden)]
pub mod runtime;
