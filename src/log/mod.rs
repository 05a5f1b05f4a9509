//! The commit log, and all that is kept beside it. `docs/format.md` describes the bytes.
//!
//! Shards reserve places in the shared [`Log`] and write [`frame`]s there. The [`allocator`] keeps segments
//! ready ahead of them, and the [`archiver`] indexes, checkpoints, scrubs and expires the segments behind them.

pub mod allocator;
pub mod archiver;
mod cache;
mod checkpoint;
pub mod damage;
pub mod files;
pub mod frame;
mod identity;
pub mod index;
pub mod inspect;
mod mark;
mod mend;
mod position;
pub mod reader;
pub mod record;
pub mod recovery;
mod remains;
pub mod repair;
pub mod salvage;
mod saved_tails;
mod scan;
mod scrub;
mod shared;
pub mod steady;

pub use identity::SEGMENT_BYTES_DEFAULT;
pub use position::{Epoch, Geometry, Position, QueueKey, Segment, TopicId};
pub use shared::{Log, NoRoom, Place, Purpose, Settings, SharedPosition, Space};

use crate::runtime::disk::DiskError;

/// Of frames and of every file. An index of another version is rebuilt; anything else newer is refused.
pub const FORMAT_VERSION: u16 = 1;

pub const WAY_OUT: &str = "a group member mends it from a peer; stop a standalone broker, and restore a backup or run `kerolox log repair`";

#[derive(Debug, thiserror::Error)]
pub enum LogError {
    #[error(transparent)]
    Disk(#[from] DiskError),
    #[error("{file} is damaged: {cause}")]
    Damaged { file: String, cause: String },
    /// Damage to something that this node cannot derive. A start that meets it knows how far the log is intact.
    #[error("{file} is damaged: {cause}. The way out: {WAY_OUT}")]
    NeedsRepair { file: String, cause: String, intact_to: Option<Position> },
    #[error("{file} was written by a newer release ({what}): upgrade kerolox to open it")]
    Newer { file: String, what: String },
    #[error("{0}")]
    Unfit(String),
}

impl LogError {
    pub fn damaged(file: impl Into<String>, cause: impl Into<String>) -> LogError {
        LogError::Damaged { file: file.into(), cause: cause.into() }
    }

    /// Whether the file that was being read is at fault, and not the process or the machine.
    pub fn is_damage(&self) -> bool {
        match self {
            LogError::Damaged { .. } | LogError::NeedsRepair { .. } => true,
            LogError::Disk(error) => error.verb == "read" || self.is_missing_file(),
            LogError::Newer { .. } | LogError::Unfit(_) => false,
        }
    }

    fn is_missing_file(&self) -> bool {
        matches!(self, LogError::Disk(error) if error.kind() == std::io::ErrorKind::NotFound)
    }
}

/// An unguessable number, for ids and nonces. In a simulation it comes from the seed.
pub fn random_id() -> u64 {
    #[cfg(feature = "testing")]
    if let Some(id) = crate::runtime::replay::SeededIds::draw() {
        return id;
    }
    getrandom::u64().expect("Linux always has random bytes")
}
