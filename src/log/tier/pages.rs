//! A table of 64-bit words, in pages that can each be read and checked by itself.
//!
//! ```text
//! page    u32 checksum of the rest | u32 the number of its pack, or MANIFEST | 511 words
//! ```
//! The checksum is seeded with the log's id, and with the segment's position plus the page's number.

use bytes::{Buf, BufMut};

use crate::log::{Geometry, Segment};

pub const PAGE_BYTES: usize = 4096;
pub const WORDS_PER_PAGE: usize = PAGE_BYTES / 8 - 1;
/// Stands for the manifest where a pack has its number.
pub const MANIFEST: u32 = u32::MAX;

/// Names the table of one object.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TableId {
    pub segment: Segment,
    pub object: u32,
}

impl TableId {
    pub fn of_manifest(segment: Segment) -> TableId {
        TableId { segment, object: MANIFEST }
    }

    pub fn encode(self, geometry: &Geometry, words: &[u64], out: &mut Vec<u8>) {
        for (number, words) in words.chunks(WORDS_PER_PAGE).enumerate() {
            let start = out.len();
            out.put_u32(0);
            out.put_u32(self.object);
            words.iter().for_each(|&word| out.put_u64(word));
            out.resize(start + PAGE_BYTES, 0);
            let checksum = geometry.checksum(self.segment.0 + number, &out[start + 4..]);
            (&mut out[start..]).put_u32(checksum);
        }
    }

    /// The words of the pages from number `first` on. `None` if one is cut short or damaged.
    pub fn decode(self, geometry: &Geometry, first: usize, pages: &[u8]) -> Option<Vec<u64>> {
        let mut words = Vec::with_capacity(pages.len() / 8);
        for (number, mut page) in (first..).zip(pages.chunks(PAGE_BYTES)) {
            let is_intact = page.len() == PAGE_BYTES
                && page.get_u32() == geometry.checksum(self.segment.0 + number, page)
                && page.get_u32() == self.object;
            if !is_intact {
                return None;
            }
            words.extend(page.as_chunks().0.iter().map(|&word| u64::from_be_bytes(word)));
        }
        Some(words)
    }
}

pub fn join(high: u32, low: u32) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}

pub fn split(word: u64) -> (u32, u32) {
    ((word >> 32) as u32, word as u32)
}

/// How many of `count` sorted items come before the one that is sought.
pub fn count_before<E>(
    count: usize,
    mut is_before: impl FnMut(usize) -> Result<bool, E>,
) -> Result<usize, E> {
    let (mut low, mut high) = (0, count);
    while low < high {
        let middle = low.midpoint(high);
        (low, high) = if is_before(middle)? { (middle + 1, high) } else { (low, middle) };
    }
    Ok(low)
}
