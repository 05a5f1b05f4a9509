//! Group commit: one sync for all that the shards have written, and the futures that wait for it.

mod completion;
mod core;

pub use self::completion::{Completion, Progress, Stage, Unconfirmed};
pub use self::core::FlushCore;
