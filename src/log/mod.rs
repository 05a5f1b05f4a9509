//! The commit log, and the files that are kept beside it. `docs/internals/format.md` describes the bytes.
//!
//! Shards reserve places in the shared [`Log`] and write [`frame`]s there. The [`Allocator`] keeps segments ready ahead
//! of them, and the [`Archiver`] indexes, checkpoints, scrubs and expires the segments behind them. The log does not
//! interpret records, apart from indexing messages: the layers above give it a state to replay them into.
//!
//! Each part imports only from those above it in this table. An item that is re-exported counts as part of the
//! file that defines it.
//!
//! | Part | Job |
//! |---|---|
//! | `position`, `error`, `settings` | the numbers, errors and options that all parts use |
//! | `format/` | the bytes of records, frames and the small files |
//! | `index/` | from a queue offset or a key to a position: the entries in memory, and their files |
//! | `tier/` | the formats of the second tier, and the trait of its store |
//! | `damage`, `shared` | what the log's threads share |
//! | `ages` | how long each topic is kept |
//! | `write/` | reserves places for frames, and keeps segments and free space ready for them |
//! | `read/` | a shard's reads and caches |
//! | `archive/` | background work on full segments: checkpoints, retention, the scrub, mending from a peer |
//! | `recovery/` | opens a log, and truncates or replaces a replica's |
//! | `repair/` | inspects a log that is not open, and repairs it by giving up what is damaged |

mod ages;
mod archive;
mod damage;
mod error;
mod format;
pub mod index;
mod position;
pub mod read;
pub mod recovery;
pub mod repair;
mod settings;
mod shared;
pub mod tier;
mod write;

pub use archive::Archiver;
pub use damage::MendMessage;
pub use error::{ApplyError, LogError, Result};
pub use format::{Checkpoint, FORMAT_VERSION, JUMP_MS_MIN, Scanner, files, frame, random_id, record};
pub use frame::{Builder, Frame};
pub use index::{Entry, Gap, Runs, Tail};
pub use inspect::{Directory, Finding, Model, Report, Severity, Walk};
pub use position::{Epoch, Geometry, Position, QueueKey, Segment, SharedPosition, TopicId};
pub use read::{CacheBudget, CacheFigures, LogReader, Medium, Miss};
pub use record::Record;
pub use recovery::{DamagedLog, Opened, Replay, Seed};
pub use repair::inspect;
pub use settings::{RetentionLimits, SEGMENT_BYTES_DEFAULT, Settings, TopicRetentions};
pub use shared::{Expiry, Log, Snapshot, Space, StateEncoder};
pub use write::allocator::Allocator;
pub use write::blocking::write_frames;
pub use write::reserve::{NoRoom, Purpose, Reservation};
