//! Points in the stream of one shard's metadata records.

/// Stands for all the records that a shard had staged at some moment. It counts their bytes since the shard started.
///
/// Whoever stages a record takes a barrier from the appender, and later asks whether the log has applied that far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Barrier(pub(super) u64);
