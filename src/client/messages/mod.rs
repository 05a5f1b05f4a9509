//! Messages as an operator handles them: whole, by their place, and as no member of any group.

pub mod dead_letters;
pub mod lookup;
mod read;
mod stored;
mod topic_reader;
mod write;

pub use read::{Filter, read, spans};
pub use stored::{SPENT_PROPERTIES, Stored};
pub use topic_reader::TopicReader;
pub use write::{Receipt, WriteRequest, body_bytes_max, keeps_order, write};
