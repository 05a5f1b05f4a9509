//! Writes the second tier, and restores a log from it. `log/tier/` has its formats, and `log/read/tier/` its reader.
//!
//! A primary runs one [`Offloader`], which does four jobs side by side:
//!
//! | Job | Does |
//! |---|---|
//! | `upload` | repacks each full segment, stores it, and has the log say so |
//! | `backup` | stores a checkpoint once all the segments before it are there |
//! | `sweep` | deletes what the last backup says has expired, and what failed uploads have left |
//! | `lease` | tells other copies of this log that this one is running, and holds the sweep back while one of them is |

// Each module imports only from those below it.
mod offloader;
mod restore;

mod backup;
mod lease;
mod sweep;
mod upload;

mod context;
mod repack;

mod backup_file;
mod bucket;

pub use bucket::{Bucket, TierUrl};
pub use offloader::Offloader;
pub use restore::{Candidate, find_backups, restore};
