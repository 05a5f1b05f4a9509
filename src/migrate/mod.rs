//! Moves a RocketMQ broker, with its history, into a Kerolox broker of the same name. `docs/guides/migrating.md` has the procedure.
//!
//! This code is a client of both sides, and keeps no state of its own: the Kerolox broker's log says how far each queue has
//! been copied and which phase the migration is in. So any step can be killed and run again, from any machine.

pub mod check;
pub mod cut_over;
pub mod follow;
pub mod status;

mod compare;
mod copier;
mod late;

mod accounts;
mod old_nodes;
mod transactions;

mod estate;

mod inventory;
mod new_broker;

mod old_broker;
mod queue_reader;

mod plain_acl;
mod saved_file;
mod server;

pub use estate::{Estate, Tally};
pub use plain_acl::PlainAcl;
