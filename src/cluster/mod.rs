//! The name server, and this broker's registration with others. All of it runs on the control thread.

pub mod announcer;
pub mod name_server;
pub mod routes;
