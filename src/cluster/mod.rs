//! The name server, this broker's registration with others, and the controller. All of it runs on the control thread.

pub mod announcer;
pub mod certificates;
pub mod controller;
pub mod election;
pub mod neighbours;
mod node_table;
pub mod routes;
pub mod values;
