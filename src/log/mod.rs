//! The commit log, and all that is kept beside it. `docs/format.md` describes the bytes.
//!
//! Shards reserve places in the shared [`Log`] and write [`frame`]s there. The [`allocator`] keeps segments
//! ready ahead of them, and the [`archivist`] indexes, checkpoints and expires the segments behind them.

pub mod allocator;
pub mod archivist;
mod cache;
mod checkpoint;
pub mod files;
pub mod frame;
mod identity;
pub mod index;
pub mod inspect;
mod mark;
mod position;
pub mod reader;
pub mod record;
pub mod recovery;
pub mod repair;
mod scan;
mod shared;

pub use identity::SEGMENT_BYTES_DEFAULT;
pub use position::{Epoch, Geometry, Position, QueueKey, Segment, TopicId};
pub use shared::{Log, NoRoom, Place, Purpose, Settings, SharedPosition};

use crate::runtime::disk::DiskError;

/// Of frames and of every file. An index of another version is rebuilt; anything else newer is refused.
pub const FORMAT_VERSION: u16 = 1;

#[derive(Debug, thiserror::Error)]
pub enum LogError {
    #[error(transparent)]
    Disk(#[from] DiskError),
    #[error("{file} is damaged: {cause}")]
    Damaged { file: String, cause: String },
    #[error("{file} was written by a newer release ({what}): upgrade kerolox to open it")]
    Newer { file: String, what: String },
    #[error("{0}")]
    Unfit(String),
}

impl LogError {
    pub fn damaged(file: impl Into<String>, cause: impl Into<String>) -> LogError {
        LogError::Damaged { file: file.into(), cause: cause.into() }
    }

    fn is_missing_file(&self) -> bool {
        matches!(self, LogError::Disk(error) if error.kind() == std::io::ErrorKind::NotFound)
    }
}

/// An unguessable number, for ids and nonces.
pub fn random_id() -> u64 {
    getrandom::u64().expect("Linux always has random bytes")
}
