//! Searches the tier's manifests and packs. A search that lacks a page starts its request and returns a [`Miss`]. It
//! starts from its beginning when it is called again.

use std::collections::BTreeSet;
use std::ops::Range;

use super::fetcher::{Fetcher, Table};
use crate::log::index::keys::{self, PackProgress, Search};
use crate::log::read::disk_reads::Urgency;
use crate::log::read::miss::Miss;
use crate::log::tier::StoreError;
use crate::log::tier::manifest::{Head, PackInfo, Row};
use crate::log::tier::pack::PLACE_WORDS;
use crate::log::tier::pages::{TableId, count_before, split};
use crate::log::{Position, QueueKey, Segment, TopicId};
use crate::model::QueueOffset;

/// Where an offset lies, as one manifest has it.
enum Direction {
    Earlier,
    Here(Row),
    Later,
}

/// Why a search of a pack's table has stopped.
enum Stop {
    Expired,
    Miss(Miss),
}

impl Fetcher {
    pub fn head(&mut self, segment: Segment) -> Result<Head, Miss> {
        let head = Head::decode(self.manifest_words(segment, 0)?);
        head.ok_or_else(|| self.fail(TableId::of_manifest(segment), StoreError::Newer))
    }

    /// The segment and the row of the chunk that has an offset. `hint` is tried first, and then the segment after it.
    pub fn find_chunk(
        &mut self,
        key: QueueKey,
        offset: QueueOffset,
        hint: Option<Segment>,
    ) -> Result<(Segment, Row), Miss> {
        let (extent, segment_bytes) = (self.log.tier.extent(), self.log.geometry.segment_bytes);
        let (mut low, mut high) = (0, (extent.end - extent.start) / segment_bytes);
        let mut guesses =
            hint.map(|hint| (hint.0 - extent.start) / segment_bytes).into_iter().flat_map(|it| [it, it + 1]);
        while low < high {
            let middle = guesses.find(|guess| (low..high).contains(guess)).unwrap_or(low.midpoint(high));
            let segment = Segment(extent.start + middle * segment_bytes);
            match self.direction(segment, key, offset)? {
                Direction::Earlier => high = middle,
                Direction::Here(row) => return Ok((segment, row)),
                Direction::Later => low = middle + 1,
            }
        }
        Err(Miss::Failed(format!("offset {offset} is neither on the disk nor in the tier")))
    }

    /// The row of the chunk that has an offset, if it is in this segment and the manifest's page is in memory.
    pub fn chunk_in(&mut self, segment: Segment, key: QueueKey, offset: QueueOffset) -> Option<Row> {
        match self.direction(segment, key, offset) {
            Ok(Direction::Here(row)) => Some(row),
            _ => None,
        }
    }

    fn direction(&mut self, segment: Segment, key: QueueKey, offset: QueueOffset) -> Result<Direction, Miss> {
        let head = self.head(segment)?;
        let count = count_before(head.rows, |index| {
            self.row(segment, &head, index).map(|row| (row.key, row.first) <= (key, offset))
        })?;
        if count > 0 {
            match self.row(segment, &head, count - 1)? {
                row if row.key == key && offset < row.end() => return Ok(Direction::Here(row)),
                row if row.key == key => return Ok(Direction::Later),
                _ => {}
            }
        }
        let begins_later = count < head.rows && self.row(segment, &head, count)?.key == key;
        Ok(if begins_later { Direction::Earlier } else { Direction::Later })
    }

    /// The pack and the bytes of the record at a position. `None` if no message is there, or if it has expired.
    pub fn find_record(&mut self, position: Position) -> Result<Option<(TableId, Range<u64>)>, Miss> {
        let segment = self.log.geometry.segment(position);
        let (head, offset) = (self.head(segment)?, segment.offset_of(position) as u32);
        let found = self.search_packs(segment, &head, 0..head.packs as u32, |fetcher, table, pack| {
            if !pack.offsets.contains(&offset) {
                return Ok(None);
            }
            let mut place = |index: usize| fetcher.pack_words::<PLACE_WORDS>(table, index * PLACE_WORDS);
            let index = count_before(pack.records as usize, |index| Ok(split(place(index)?[0]).0 < offset))?;
            let [offset_and_len, at] = place(index)?;
            let (found, len) = split(offset_and_len);
            Ok((found == offset).then_some((table.id, at..at + u64::from(len))))
        })?;
        Ok(found.into_iter().flatten().next())
    }

    /// The newest positions in a segment that a search by key may be after. The search remembers the packs that it has
    /// finished, so only one pack's pages must be in the cache at once. It reads up to `packs_ahead` further ones meanwhile.
    pub fn find_keys(
        &mut self,
        segment: Segment,
        head: &Head,
        search: &mut Search,
        packs_ahead: &mut usize,
    ) -> Result<Vec<Position>, Miss> {
        if search.in_packs.before != search.before {
            search.in_packs = PackProgress { before: search.before, ..PackProgress::default() };
        }
        let mut pending = None;
        for number in self.packs_of(segment, head, search.topic)?.split_off(&search.in_packs.next_pack) {
            if pending.is_some() || self.urgency == Urgency::Ahead {
                let Some(left) = packs_ahead.checked_sub(1) else { break };
                *packs_ahead = left;
            }
            let found = self.search_packs(segment, head, [number], |fetcher, table, pack| {
                let first_key = pack.records as usize * PLACE_WORDS;
                let mut key_at = |index| fetcher.pack_words(table, first_key + index).map(|[key]| key);
                keys::find_sorted(segment, search, pack.keys as usize, &mut key_at)
            });
            match found {
                Ok(_) if pending.is_some() => {}
                Ok(found) => {
                    search.in_packs.found.extend(found.concat());
                    search.in_packs.next_pack = number + 1;
                }
                Err(miss @ Miss::Pending(_)) => pending = Some(miss),
                Err(miss) => return Err(miss),
            }
        }
        pending.map_or_else(|| Ok(search.in_packs.found.clone()), Err)
    }

    /// Searches each of these packs that has not expired. It starts the requests for all of them before it waits for any.
    fn search_packs<T>(
        &mut self,
        segment: Segment,
        head: &Head,
        numbers: impl IntoIterator<Item = u32>,
        mut search: impl FnMut(&mut Fetcher, Table, &PackInfo) -> Result<T, Stop>,
    ) -> Result<Vec<T>, Miss> {
        let (mut found, mut pending) = (Vec::new(), None);
        for number in numbers {
            let pack = PackInfo::decode(self.manifest_words(segment, head.pack_at(number as usize))?);
            match search(self, Table { id: TableId { segment, object: number }, at: pack.table_at }, &pack) {
                Ok(result) => found.push(result),
                Err(Stop::Expired) => {}
                Err(Stop::Miss(miss @ Miss::Pending(_))) => pending = Some(miss),
                Err(Stop::Miss(miss)) => return Err(miss),
            }
        }
        pending.map_or(Ok(found), Err)
    }

    /// The packs that hold messages of a topic.
    fn packs_of(&mut self, segment: Segment, head: &Head, topic: TopicId) -> Result<BTreeSet<u32>, Miss> {
        let first =
            count_before(head.rows, |index| self.row(segment, head, index).map(|row| row.key.topic < topic))?;
        let mut packs = BTreeSet::new();
        for index in first..head.rows {
            let row = self.row(segment, head, index)?;
            if row.key.topic != topic {
                break;
            } else if row.count > 0 {
                packs.insert(row.pack);
            }
        }
        Ok(packs)
    }

    fn row(&mut self, segment: Segment, head: &Head, index: usize) -> Result<Row, Miss> {
        self.manifest_words(segment, head.row_at(index)).map(Row::decode)
    }

    fn manifest_words<const N: usize>(&mut self, segment: Segment, first: usize) -> Result<[u64; N], Miss> {
        let words = self.words(Table { id: TableId::of_manifest(segment), at: 0 }, first)?;
        Ok(words.expect("only a pack can have expired"))
    }

    fn pack_words<const N: usize>(&mut self, table: Table, first: usize) -> Result<[u64; N], Stop> {
        self.words(table, first).map_err(Stop::Miss)?.ok_or(Stop::Expired)
    }
}
