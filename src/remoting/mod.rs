//! The front end for RocketMQ's remoting protocol.

pub mod framing;
pub mod name_server;
