//! Kerolox is a message broker for Linux that stock Apache RocketMQ clients use unchanged, and that syncs every
//! message to disk before it answers.
//!
//! This crate is the `kerolox` program and [`client`], a library for Kerolox and for Apache RocketMQ. With
//! `default-features = false` it is the client alone, and builds wherever `tokio` and `ring` do.

// The client alone uses only part of the layers below it.
#![cfg_attr(not(feature = "broker"), allow(dead_code, unused_imports))]

// It comes first so that every module can use its macro.
#[cfg(feature = "broker")]
#[macro_use]
mod mutation;

// Only `client` is public API, and `cli` is the program. Each module may import only from those listed below it.

#[cfg(feature = "testing")]
#[doc(hidden)]
pub mod internals;

#[cfg(feature = "broker")]
#[doc(hidden)]
pub mod cli;

#[cfg(feature = "broker")]
mod bench;

#[cfg(feature = "broker")]
mod migrate;

#[cfg(feature = "broker")]
mod server;

#[cfg(feature = "broker")]
mod plot;

#[cfg(feature = "broker")]
mod words;

#[cfg(feature = "broker")]
mod remoting;

#[cfg(feature = "broker")]
mod grpc;

#[cfg(feature = "broker")]
mod engine;

#[cfg(feature = "broker")]
mod tier;

#[cfg(feature = "broker")]
mod cluster;

#[warn(missing_docs)]
pub mod client;

#[cfg(feature = "broker")]
mod security;

#[cfg(feature = "broker")]
mod metrics;

#[cfg(feature = "broker")]
mod state;

#[cfg(feature = "broker")]
mod flush;

#[cfg(feature = "broker")]
mod log;

mod wire;

mod message;

mod model;

mod net;

#[cfg(feature = "broker")]
mod runtime;
