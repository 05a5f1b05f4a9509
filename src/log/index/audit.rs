//! Compares an index file with the messages of its segment.

use std::hash::{DefaultHasher, Hash, Hasher};

use bytes::Buf;
use rustc_hash::FxHashMap;

use super::file::{self, Head, KEYS_PER_SLOT, Row, slot_at};
use super::keys::Keys;
use super::{Entry, TAG_UNKNOWN};
use crate::log::format::Record;
use crate::log::{Geometry, QueueKey, Segment};
use crate::model::QueueOffset;
use crate::runtime::buffer::BLOCK_BYTES;

/// What an index file must hold, worked out from its segment's records.
#[derive(Default)]
pub struct Expected {
    /// For each queue, the sum of the hashes of its entries.
    sums: FxHashMap<QueueKey, u64>,
    keys: Keys,
}

impl Expected {
    pub fn add(&mut self, record: &Record) {
        if record.is_queued()
            && let Some((key, offset, entry)) = Entry::of(record, &mut self.keys)
        {
            let sum = self.sums.entry(key).or_default();
            *sum = sum.wrapping_add(hash(offset, entry));
        }
    }
}

/// Why an index file has not passed the audit.
pub enum Fault {
    OtherVersion,
    /// The file was built while the log was damaged, and the log is whole now.
    Partial,
    /// The byte of the file at which the damage lies, and what is wrong there.
    Damaged(usize, &'static str),
}

/// Checks a whole index file. Without `expected`, only its own checksums and lengths are checked.
pub fn audit(
    geometry: &Geometry,
    segment: Segment,
    bytes: &[u8],
    expected: Option<&Expected>,
) -> Result<(), Fault> {
    let cut_short = Fault::Damaged(bytes.len(), "it is cut short");
    let Some(first) = bytes.get(..BLOCK_BYTES) else { return Err(cut_short) };
    if first[8..10] != file::VERSION.to_be_bytes()
        && first[..4] == geometry.checksum(segment.0, &first[4..]).to_be_bytes()
    {
        return Err(Fault::OtherVersion);
    }
    for (at, page) in (0..).step_by(BLOCK_BYTES).zip(bytes.chunks(BLOCK_BYTES)) {
        file::check(geometry, segment, at, page)
            .map_err(|_| Fault::Damaged(at, "a page fails its checksum"))?;
    }
    let head = Head::of(bytes);
    if !head.fits_in(bytes.len()) {
        return Err(cut_short);
    }
    let Some(expected) = expected else { return Ok(()) };
    if first[file::PARTIAL_AT] != 0 {
        return Err(Fault::Partial);
    }
    // A queue that was deleted within the segment has messages and no row, so the rows lead.
    for at in (1..=head.rows).map(slot_at) {
        let row = Row::decode(&bytes[at..]);
        let slots = (row.start as usize..head.first_key_slot()).take(row.count as usize);
        let entries = slots.map(|slot| file::decode_entry(&bytes[slot_at(slot)..]));
        let sum = row
            .first
            .onwards()
            .zip(entries)
            .map(|(offset, entry)| hash(offset, entry))
            .fold(0, u64::wrapping_add);
        if row.count > 0 && expected.sums.get(&row.key).copied().unwrap_or(0) != sum {
            return Err(Fault::Damaged(at, "a queue's entries are not those of its messages in the segment"));
        }
    }
    let key_at = |index| slot_at(head.first_key_slot() + index / KEYS_PER_SLOT) + index % KEYS_PER_SLOT * 8;
    let keys = (0..head.keys).map(|index| (&bytes[key_at(index)..]).get_u64());
    if !keys.eq(expected.keys.sorted(segment)) {
        return Err(Fault::Damaged(key_at(0), "its keys are not those of the messages in the segment"));
    }
    Ok(())
}

/// An entry that only holds the place of a lost message counts for nothing.
fn hash(offset: QueueOffset, entry: Entry) -> u64 {
    if entry.tag_hash == TAG_UNKNOWN {
        return 0;
    }
    let mut hasher = DefaultHasher::new();
    (offset, entry.position, entry.len, entry.tag_hash, entry.store_ms).hash(&mut hasher);
    hasher.finish()
}
