//! Kerolox is a message broker for Linux that stock Apache RocketMQ clients use unchanged, and that syncs every
//! message to disk before it answers.
//!
//! This crate is the `kerolox` program and [`client`], a library for Kerolox and for Apache RocketMQ. With
//! `default-features = false` it is the client alone, and builds wherever `tokio` and `ring` do.

// It comes first so that every module can use its macro.
#[cfg(feature = "broker")]
#[doc(hidden)]
#[macro_use]
pub mod mutation;

// Only `client` is public API: the other modules are visible for the tests and benchmarks. Each may import only from
// those listed below it.

#[cfg(feature = "broker")]
#[doc(hidden)]
pub mod cli;

#[cfg(feature = "broker")]
mod bench;

#[cfg(feature = "broker")]
#[doc(hidden)]
pub mod server;

#[cfg(feature = "broker")]
#[doc(hidden)]
pub mod plot;

#[cfg(feature = "broker")]
#[doc(hidden)]
pub mod remoting;

#[cfg(feature = "broker")]
#[doc(hidden)]
pub mod engine;

#[cfg(feature = "broker")]
#[doc(hidden)]
pub mod cluster;

#[warn(missing_docs)]
pub mod client;

#[cfg(feature = "broker")]
#[doc(hidden)]
pub mod security;

#[cfg(feature = "broker")]
#[doc(hidden)]
pub mod metrics;

#[cfg(feature = "broker")]
#[doc(hidden)]
pub mod state;

#[cfg(feature = "broker")]
#[doc(hidden)]
pub mod flush;

#[cfg(feature = "broker")]
#[doc(hidden)]
pub mod log;

#[doc(hidden)]
pub mod wire;

#[doc(hidden)]
pub mod message;

#[doc(hidden)]
pub mod model;

#[doc(hidden)]
pub mod net;

#[cfg(feature = "broker")]
#[doc(hidden)]
pub mod runtime;
