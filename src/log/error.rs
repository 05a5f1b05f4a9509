//! The errors of the log.

use super::position::Position;
use crate::runtime::disk::DiskError;

pub const DAMAGE_REMEDY: &str = "a group member mends it from a peer; stop a standalone broker, and restore a backup or run `kerolox log repair`";

#[derive(Debug, thiserror::Error)]
pub enum LogError {
    #[error(transparent)]
    Disk(#[from] DiskError),
    #[error("{file} is damaged: {cause}")]
    Damaged { file: String, cause: String },
    /// Damage to something that this node cannot derive. A start that meets it knows how far the log is intact.
    #[error("{file} is damaged: {cause}. The way out: {DAMAGE_REMEDY}")]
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
            LogError::Disk(error) => error.is_failed_read() || error.is_not_found(),
            LogError::Newer { .. } | LogError::Unfit(_) => false,
        }
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ApplyError {
    #[error("{0}")]
    Unknown(String),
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
