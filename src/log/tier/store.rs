//! What the tier asks of an object store. The broker runs on S3 or a directory, and the tests also on a faulty store.

use std::fmt::Debug;
use std::ops::Range;

use bytes::Bytes;
use futures_util::future::BoxFuture;

/// The outcome of a request. The request goes on whether or not this is polled, and any executor can poll it. It always
/// ends, at the latest with a timeout.
pub type Reply<T> = BoxFuture<'static, Result<T, StoreError>>;

/// Objects by name. A name is a path below the tier's prefix, with `/` between its parts. No call blocks.
pub trait Store: Debug + Send + Sync {
    /// Reads a range of an object, or all of it. A range that passes the object's end gives the bytes up to there.
    fn get(&self, name: &str, range: Option<Range<u64>>) -> Reply<Bytes>;
    /// On success the object is durable, and every later request sees it. After a failure it is whole or not there.
    fn put(&self, name: &str, parts: Vec<Bytes>) -> Reply<()>;
    /// All that lies directly in a directory, in any order. The empty name is the tier's prefix itself.
    fn list(&self, directory: &str) -> Reply<Vec<Listed>>;
    /// It is no error if the object is not there.
    fn delete(&self, name: &str) -> Reply<()>;
}

/// An object or a directory in a listing.
#[derive(Clone, Debug)]
pub struct Listed {
    /// The last part of its name.
    pub name: String,
    /// When it was written, by the store's own clock. It is 0 for a directory.
    pub modified_ms: i64,
}

/// Why an object could not be had. The messages are for operators.
#[derive(Clone, Debug, thiserror::Error)]
pub enum StoreError {
    #[error("the tier has no object {0}")]
    NotFound(String),
    #[error("the tier's object {0} is cut short or fails its checksum")]
    Damaged(String),
    #[error("the tier's object {0} was written by a newer release")]
    Newer(String),
    #[error("a request to the tier has failed: {0}")]
    Failed(String),
}
