//! A backup: a checkpoint, with the extent of the tier that leads up to it.
//!
//! ```text
//! a small file's wrapping with the magic KRXB, around a Header in postcard | the checkpoint's file
//! ```

use std::fmt;

use bytes::{Buf, Bytes};
use serde::{Deserialize, Serialize};

use crate::log::tier::{Extent, Store, StoreError, Writer, names};
use crate::log::{Checkpoint, Geometry, LogError, Position, files};
use crate::runtime::buffer::{BLOCK_BYTES, round_up};

const MAGIC: &[u8; 4] = b"KRXB";
/// Where the wrapping has the length of what it wraps, and where that begins.
const LENGTH_AT: usize = 12;
const PAYLOAD_AT: usize = 16;

/// All that a backup's name tells. Of two backups of one log, the later has the greater name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct BackupName {
    /// The bounds of its extent. The checkpoint stands at the end.
    pub end: Position,
    pub start: Position,
    /// Who wrote the backup, and who uploaded the last segment before it.
    pub writer: Writer,
    pub segment_writer: Writer,
}

impl BackupName {
    pub fn new(extent: &Extent, writer: Writer) -> BackupName {
        let segment_writer = extent.writer_before(extent.end).unwrap_or_default();
        BackupName { end: extent.end, start: extent.start, writer, segment_writer }
    }

    pub fn parse(text: &str) -> Option<BackupName> {
        let [end, start, writer, segment_writer] = Vec::from_iter(text.split('_')).try_into().ok()?;
        Some(BackupName {
            end: Position(end.parse().ok()?),
            start: Position(start.parse().ok()?),
            writer: Writer::parse(writer)?,
            segment_writer: Writer::parse(segment_writer)?,
        })
    }

    pub fn object(&self, log_id: u64) -> String {
        format!("{}/{self}", names::backups(log_id))
    }

    /// Whether it is a backup of an earlier state of the log that has this extent, and not of a copy that went its own way.
    pub fn leads_to(&self, extent: &Extent) -> bool {
        self.end <= extent.start || extent.writer_before(self.end) == Some(self.segment_writer)
    }

    /// The backups of a log, in order.
    pub async fn list(store: &dyn Store, log_id: u64) -> Result<Vec<BackupName>, StoreError> {
        let listed = store.list(&names::backups(log_id)).await?;
        let mut found: Vec<_> = listed.iter().filter_map(|it| BackupName::parse(&it.name)).collect();
        found.sort_unstable();
        Ok(found)
    }
}

impl fmt::Display for BackupName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:020}_{:020}_{}_{}", self.end, self.start, self.writer, self.segment_writer)
    }
}

/// What a backup says of itself. It is stored, so its fields never change.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Header {
    pub geometry: Geometry,
    pub extent: Extent,
    pub broker: String,
    /// When the backup was written, and when its newest message was stored. That is 0 if there has been none.
    pub written_ms: i64,
    pub newest_store_ms: i64,
}

impl Header {
    pub fn encode(&self) -> Bytes {
        files::wrap(MAGIC, &[&postcard::to_stdvec(self).expect("a header is plain data")]).freeze()
    }

    /// Reads a backup's header, and not its checkpoint.
    pub async fn read(store: &dyn Store, name: &str) -> Result<Header, StoreError> {
        let mut front = store.get(name, Some(0..BLOCK_BYTES as u64)).await?;
        let len = header_bytes(name, &front)?;
        if len > front.len() {
            front = store.get(name, Some(0..len as u64)).await?;
        }
        Header::decode(name, &front)
    }

    fn decode(name: &str, object: &[u8]) -> Result<Header, StoreError> {
        let payload = files::unwrap(name, MAGIC, object).map_err(|error| fault(name, error))?;
        let header = postcard::from_bytes::<Header>(payload).ok().filter(|header| header.geometry.is_sound());
        header.ok_or_else(|| StoreError::Damaged(name.into()))
    }
}

/// Reads a whole backup, and checks it.
pub async fn read(store: &dyn Store, name: &str) -> Result<(Header, Checkpoint), StoreError> {
    let object = store.get(name, None).await?;
    let header = Header::decode(name, &object)?;
    let file = object.slice(header_bytes(name, &object)?.min(object.len())..);
    let checkpoint =
        Checkpoint::decode(file, &header.geometry, header.extent.end).map_err(|error| fault(name, error))?;
    Ok((header, checkpoint))
}

fn header_bytes(name: &str, front: &[u8]) -> Result<usize, StoreError> {
    let mut length = front.get(LENGTH_AT..PAYLOAD_AT).ok_or_else(|| StoreError::Damaged(name.into()))?;
    Ok(round_up(PAYLOAD_AT + length.get_u32() as usize))
}

fn fault(name: &str, error: LogError) -> StoreError {
    match error {
        LogError::Newer { .. } => StoreError::Newer(name.into()),
        _ => StoreError::Damaged(name.into()),
    }
}
