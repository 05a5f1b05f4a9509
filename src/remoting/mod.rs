//! The front end for RocketMQ's remoting protocol.

pub mod name_server;
