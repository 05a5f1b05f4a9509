//! A pack: some of a segment's records, unchanged, and then a table of [`pages`](super::pages) that finds them.
//!
//! ```text
//! record   u32 its offset in the segment | the record
//! place    u32 offset in the segment, u32 length | byte in the pack      one for each record, by offset
//! key      as in an index file                                           they follow the places
//! ```
//! A record's checksum covers its position, so it vouches for that offset too.

use bytes::{Buf, BufMut, Bytes};

use super::manifest::PackInfo;
use super::pages::{TableId, join};
use crate::log::format::Record;
use crate::log::index::Entry;
use crate::log::index::keys::Keys;
use crate::log::{Geometry, Segment};

pub const PLACE_WORDS: usize = 2;
const OFFSET_BYTES: usize = 4;

/// What a record takes among a pack's records.
pub fn stored_bytes(record: &Record) -> usize {
    OFFSET_BYTES + record.bytes.len()
}

/// Fills one pack.
pub struct PackBuilder {
    table: TableId,
    class: u32,
    bytes: Vec<u8>,
    places: Vec<[u64; PLACE_WORDS]>,
    keys: Keys,
}

impl PackBuilder {
    /// `record_bytes` is the sum of the [`stored_bytes`] of what will follow.
    pub fn new(table: TableId, class: u32, record_bytes: usize) -> PackBuilder {
        PackBuilder {
            table,
            class,
            bytes: Vec::with_capacity(record_bytes),
            places: Vec::new(),
            keys: Keys::default(),
        }
    }

    /// The byte at which the next record goes.
    pub fn end(&self) -> u32 {
        self.bytes.len() as u32
    }

    pub fn push(&mut self, record: &Record) {
        let offset = self.table.segment.offset_of(record.position) as u32;
        self.places.push([join(offset, stored_bytes(record) as u32), self.end().into()]);
        self.bytes.put_u32(offset);
        self.bytes.put_slice(record.bytes);
        if record.is_queued() {
            Entry::of(record, &mut self.keys);
        }
    }

    /// Returns the object, in two parts. At least one record must have been pushed.
    pub fn finish(mut self, geometry: &Geometry) -> (PackInfo, Vec<Bytes>) {
        self.places.sort_unstable();
        let keys = self.keys.sorted(self.table.segment);
        let offset = |index: usize| (self.places[index][0] >> 32) as u32;
        let info = PackInfo {
            offsets: offset(0)..=offset(self.places.len() - 1),
            table_at: self.end(),
            records: self.places.len() as u32,
            keys: keys.len() as u32,
            class: self.class,
        };
        let mut table = Vec::new();
        self.table.encode(geometry, &[self.places.as_flattened(), &keys].concat(), &mut table);
        (info, vec![self.bytes.into(), table.into()])
    }
}

/// The records that were read from a pack. `None` unless they are all whole and intact.
pub fn records<'a>(geometry: &Geometry, segment: Segment, mut bytes: &'a [u8]) -> Option<Vec<Record<'a>>> {
    let mut records = Vec::new();
    while !bytes.is_empty() {
        let position = segment.0 + bytes.try_get_u32().ok()? as usize;
        let record = Record::decode(bytes, position).filter(|record| record.is_intact(geometry))?;
        bytes = &bytes[record.bytes.len()..];
        records.push(record);
    }
    Some(records)
}
