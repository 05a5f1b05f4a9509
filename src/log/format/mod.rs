//! The bytes on disk: one file here for each kind of thing that is stored, with its layout, encoder and decoder.
//!
//! The log is a row of segments, a segment is a row of [`frame`]s, and a frame holds [`record`]s. Beside the segments
//! lie the small [`files`]: the [`identity`], the [`mark`] and the [`checkpoint`]s.

pub mod checkpoint;
pub mod files;
pub mod frame;
pub mod identity;
pub mod mark;
pub mod record;
mod scanner;
mod steady_clock;

pub use checkpoint::Checkpoint;
pub use files::Listing;
pub use frame::{Builder, Frame, HEADER_BYTES, Header, Stamp};
pub use mark::{Mark, Slot};
pub use record::{ENVELOPE_BYTES, Record};
pub use scanner::{CHUNK_BYTES, Scanner};
pub use steady_clock::{JUMP_MS_MIN, SteadyClock, WallClock};

/// The version of frames and small files. A newer one is refused. Index files have a version of their own.
pub const FORMAT_VERSION: u16 = 1;

/// An unguessable number, for ids and nonces. In a simulation it comes from the seed.
pub fn random_id() -> u64 {
    #[cfg(feature = "testing")]
    if let Some(id) = crate::runtime::replay::SeededIds::draw() {
        return id;
    }
    getrandom::u64().expect("Linux always has random bytes")
}
