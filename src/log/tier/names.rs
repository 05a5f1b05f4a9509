//! The names of the tier's objects. All of one log's lie in a directory that is named after its id.
//!
//! ```text
//! LOG/segments/POSITION/WRITER.manifest
//! LOG/segments/POSITION/WRITER.NUMBER.pack
//! LOG/segments/POSITION/WRITER.NUMBER.expired    says that the pack was deleted on purpose
//! LOG/backups/POSITION_START_WRITER_WRITER
//! LOG/writers/WRITER
//! ```

use super::extent::Writer;
use crate::log::Segment;

pub const MANIFEST: &str = "manifest";
pub const PACK: &str = "pack";
pub const EXPIRED: &str = "expired";

pub fn backups(log_id: u64) -> String {
    format!("{log_id:016x}/backups")
}

pub fn writers(log_id: u64) -> String {
    format!("{log_id:016x}/writers")
}

pub fn lease(log_id: u64, writer: Writer) -> String {
    format!("{}/{writer}", writers(log_id))
}

pub fn segment_directory(log_id: u64, segment: Segment) -> String {
    format!("{log_id:016x}/segments/{:020}", segment.0)
}

/// Names the objects that one writer has made of one segment.
#[derive(Clone, Copy, Debug)]
pub struct SegmentNames {
    pub log_id: u64,
    pub segment: Segment,
    pub writer: Writer,
}

impl SegmentNames {
    pub fn directory(&self) -> String {
        segment_directory(self.log_id, self.segment)
    }

    pub fn manifest(&self) -> String {
        format!("{}/{}.{MANIFEST}", self.directory(), self.writer)
    }

    pub fn pack(&self, number: u32) -> String {
        format!("{}/{}.{number}.{PACK}", self.directory(), self.writer)
    }

    pub fn expiry_note(&self, number: u32) -> String {
        format!("{}/{}.{number}.{EXPIRED}", self.directory(), self.writer)
    }
}

/// The writer of an object in a segment's directory, given the last part of its name.
pub fn writer_of(name: &str) -> Option<Writer> {
    Writer::parse(name.split_once('.')?.0)
}
