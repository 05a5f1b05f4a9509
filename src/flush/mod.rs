//! Group commit and replication: one sync for all that the shards have written, the same frames synced on the
//! replicas meanwhile, and the futures that wait for both.
//!
//! Neither end of a replication link touches a socket or reads a clock.

mod completion;
mod core;
pub mod group;
pub mod levels;
pub mod link;
pub mod replica;
pub mod replication;
mod sender;

pub use self::completion::{Completion, Failure, FrameTimes, Progress, Stage, Unconfirmed};
pub use self::core::FlushCore;
pub use self::levels::NodeBelowLevel;
