//! The ports, and the way of a client's connection from its port to a shard or to the primary.

pub mod acceptor;
pub mod listeners;
pub mod ports;
mod relay;
pub mod router;
mod vip;
