//! Why a read has no answer.

/// Why a [`LogReader`](super::LogReader) cannot answer now.
#[derive(Debug)]
pub enum Miss {
    /// A read or a rebuild is under way. Ask again after a poll.
    Pending(Medium),
    /// The data cannot be read. The text says why, and is for the client.
    Failed(String),
}

/// What a read waits for. Reads of the tier wait in a line of their own, so that a slow store holds up no other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Medium {
    Disk,
    Tier,
}
