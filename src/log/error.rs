//! Why the log could not be opened, read or repaired.

use super::Position;
use crate::runtime::DiskError;

/// What an operator can do about damage. It ends every message that reports some.
pub const DAMAGE_REMEDY: &str = "a group member mends it from a peer; stop a standalone broker, and restore a backup or run `kerolox log repair`";

/// The result of an operation on the log.
pub type Result<T, E = LogError> = std::result::Result<T, E>;

/// Why an operation on the log has failed. The messages are for operators, and name the file.
#[derive(Debug, thiserror::Error)]
pub enum LogError {
    #[error(transparent)]
    Disk(#[from] DiskError),
    /// A file fails its checks. The caller decides whether another file can stand in for it.
    #[error("{file} is damaged: {cause}")]
    Damaged { file: String, cause: String },
    /// Damage to something that this node cannot derive from its other files. `intact_to` is how far the log is intact,
    /// if a start has found that out.
    #[error("{file} is damaged: {cause}. The way out: {DAMAGE_REMEDY}")]
    NeedsRepair { file: String, cause: String, intact_to: Option<Position> },
    #[error("{file} was written by a newer release ({what}): upgrade kerolox to open it")]
    Newer { file: String, what: String },
    /// The log is sound, but does not suit the options or the command.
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
            LogError::Disk(error) => error.is_failed_read() || error.is_not_found(),
            LogError::Newer { .. } | LogError::Unfit(_) => false,
        }
    }
}

/// Why a state has refused a record whose checksum holds.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ApplyError {
    /// The kind or version is one that only a newer release writes.
    #[error("{0}")]
    Unknown(String),
    /// The record is malformed, or contradicts the state.
    #[error("{0}")]
    Invalid(String),
}

impl ApplyError {
    /// The error to report for a record of `file`.
    pub(super) fn in_file(self, file: String) -> LogError {
        match self {
            ApplyError::Unknown(what) => LogError::Newer { file, what },
            ApplyError::Invalid(cause) => LogError::Damaged { file, cause },
        }
    }
}
