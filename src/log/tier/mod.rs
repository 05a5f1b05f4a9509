//! The second tier, as far as the log knows it: what it holds, how its objects are named and laid out, and how to ask a
//! store for them. `read/tier/` reads it, and the `tier` layer above the state writes it. `docs/internals/format.md` has the bytes.
//!
//! Each full segment becomes some [`pack`]s and one [`manifest`]. A pack holds records of about the same retention,
//! grouped by queue, so that it can be deleted when they expire and a queue can be read without the others.

mod extent;
pub mod manifest;
pub mod names;
pub mod pack;
pub mod pages;
mod shared;
pub mod store;

pub use extent::{Extent, ExtentChange, Writer};
pub use shared::{Job, Tier, TierSettings};
pub use store::{Store, StoreError};
