//! The bytes on disk.

pub mod checkpoint;
pub mod files;
pub mod frame;
pub mod identity;
pub mod mark;
pub mod record;
pub mod scanner;
pub mod steady_clock;

/// Of frames and of every file. An index of another version is rebuilt; anything else newer is refused.
pub const FORMAT_VERSION: u16 = 1;

/// An unguessable number, for ids and nonces. In a simulation it comes from the seed.
pub fn random_id() -> u64 {
    #[cfg(feature = "testing")]
    if let Some(id) = crate::runtime::replay::SeededIds::draw() {
        return id;
    }
    getrandom::u64().expect("Linux always has random bytes")
}
