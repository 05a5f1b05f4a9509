//! What a node knows of other nodes: the name server's tables, this broker's registration elsewhere, and the
//! controller. All of it runs on the control thread. `remoting::name_server` puts the tables on the wire.

pub mod address;
pub mod announcer;
pub mod certificates;
pub mod controller;
pub mod dial_fault;
pub mod election;
pub mod neighbours;
mod node_table;
pub mod reach;
pub mod report;
pub mod routes;
pub mod values;

pub use controller::{Controller, View};
pub use neighbours::{Neighbours, OtherReaders, ReaderQuery, RouteQuery, SecuritySources};
pub use report::Report;
pub use routes::{LocalBroker, Registration, Routes};
