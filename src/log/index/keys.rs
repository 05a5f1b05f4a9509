//! The key index: for each unique key and each word of `KEYS`, a hash of it and its topic, and a position.
//!
//! A key is a `u64`, the hash above the position's low half. In memory they stay in the log's order, so that a send
//! pays only for a push; they are sorted on their way into an index file. A hit is only a candidate: whoever searches
//! reads the message.

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::sync::Arc;

use super::Runs;
use crate::log::format::Record;
use crate::log::{Position, Segment, TopicId};

/// A search takes this many candidates at a time.
pub const ROUND: usize = 256;
/// A message with more keys than one for this many of its bytes gets one entry, which every search of its topic
/// meets. That bounds the index's memory and misses nothing.
const BYTES_PER_KEY_MIN: usize = 24;
const ANY_KEY: &[u8] = b"";

/// A search for one key of one topic, and how far it has got. It goes from the newest message to the oldest.
#[derive(Clone, Debug)]
pub struct Search {
    /// The hash of the key, and the hash that stands for any key of the topic.
    hashes: [u32; 2],
    pub(crate) topic: TopicId,
    pub times: RangeInclusive<i64>,
    /// The search has looked at everything from this position on.
    pub before: Position,
    /// How far it has got with the packs of the segment that it is in, if that is in the tier.
    pub(crate) in_packs: PackProgress,
}

impl Search {
    pub fn new(topic: TopicId, key: &[u8], times: RangeInclusive<i64>, before: Position) -> Search {
        Search {
            hashes: [hash(topic, key), hash(topic, ANY_KEY)],
            topic,
            times,
            before,
            in_packs: PackProgress::default(),
        }
    }
}

/// What the packs below `next_pack` hold of the positions below `before`.
#[derive(Clone, Debug, Default)]
pub(crate) struct PackProgress {
    pub before: Position,
    pub next_pack: u32,
    pub found: Vec<Position>,
}

/// One shard's keys that no index file holds yet.
#[derive(Debug, Default)]
pub struct Keys {
    /// The keys of the current segment, with the position of the first.
    open: (Position, Vec<u64>),
    /// The keys of full segments, each with the segment's start, until their index files are written.
    ended: VecDeque<(Position, Arc<Vec<u64>>)>,
}

impl Keys {
    pub(crate) fn push(&mut self, record: &Record, unique_key: Option<&[u8]>, keys: Option<&[u8]>) {
        let (first, open) = &mut self.open;
        if open.is_empty() {
            *first = record.position;
        }
        let entry = |key| u64::from(hash(record.topic, key)) << 32 | u64::from(record.position.0 as u32);
        open.extend(unique_key.map(entry));
        match keys {
            // Most messages have one key.
            Some(key @ [_, ..]) if memchr::memchr(b' ', key).is_none() => open.push(entry(key)),
            Some(keys) if words(keys).count() * BYTES_PER_KEY_MIN > record.bytes.len() => {
                open.push(entry(ANY_KEY))
            }
            Some(keys) => open.extend(words(keys).map(entry)),
            None => {}
        }
    }

    /// Gives the keys of a segment that has ended to its index file.
    pub fn end_segment(&mut self, segment: Segment, runs: &mut Runs) {
        runs.keys = Arc::new(std::mem::take(&mut self.open.1));
        self.ended.push_back((segment.0, runs.keys.clone()));
    }

    /// The keys of the current segment, as its index file will have them.
    pub(crate) fn sorted(&self, segment: Segment) -> Vec<u64> {
        sorted(segment, [&self.open.1[..]].into_iter())
    }

    /// Drops the keys that index files hold now.
    pub fn forget(&mut self, indexed: Position) {
        self.ended.retain(|(start, _)| *start >= indexed);
    }

    /// The newest [`ROUND`] positions that the search may be after.
    pub fn find(&self, search: &Search) -> Vec<Position> {
        let ended = self.ended.iter().map(|(start, keys)| (*start, &keys[..]));
        let mut found = Vec::new();
        for (base, keys) in ended.chain([(self.open.0, &self.open.1[..])]).rev() {
            let position = |key: &u64| base + distance(base, *key) as usize;
            let earlier = &keys[..keys.partition_point(|key| position(key) < search.before)];
            let is_hit = |key: &&u64| search.hashes.contains(&((**key >> 32) as u32));
            for hit in earlier.iter().rev().filter(is_hit).map(position) {
                // A message may have a key twice.
                if found.last() != Some(&hit) {
                    found.push(hit);
                }
                if found.len() == ROUND {
                    return found;
                }
            }
        }
        found
    }
}

/// The keys in a `KEYS` property.
pub fn words(keys: &[u8]) -> impl Iterator<Item = &[u8]> {
    keys.split(|&byte| byte == b' ').filter(|word| !word.is_empty())
}

/// The keys as a file has them: with offsets in the segment.
pub(crate) fn sorted<'a>(segment: Segment, shares: impl Iterator<Item = &'a [u64]>) -> Vec<u64> {
    let mut keys: Vec<_> =
        shares.flatten().map(|&key| key >> 32 << 32 | u64::from(distance(segment.0, key))).collect();
    keys.sort_unstable();
    keys.dedup();
    keys
}

/// The newest positions that the search may be after, among `count` keys as a file has them: [`ROUND`] for each hash at most.
pub(crate) fn find_sorted<E>(
    segment: Segment,
    search: &Search,
    count: usize,
    key_at: &mut impl FnMut(usize) -> Result<u64, E>,
) -> Result<Vec<Position>, E> {
    let mut found = Vec::new();
    for hash in search.hashes {
        let bound = u64::from(hash) << 32 | segment.offset_of(search.before);
        let end = count_below(bound, count, key_at)?;
        for index in (end.saturating_sub(ROUND)..end).rev() {
            match key_at(index)? {
                key if key >> 32 == u64::from(hash) => found.push(segment.0 + key as u32 as usize),
                _ => break,
            }
        }
    }
    Ok(found)
}

/// How many of `count` sorted keys lie below `bound`. Hashes are spread evenly, so the search starts where the bound
/// should be and widens, and mostly stays within one read.
fn count_below<E>(
    bound: u64,
    count: usize,
    key_at: &mut impl FnMut(usize) -> Result<u64, E>,
) -> Result<usize, E> {
    let guess = (((bound >> 32) * count as u64) >> 32) as usize;
    let (mut low, mut high, mut step) = (guess, guess, 32);
    while low > 0 && key_at(low - 1)? >= bound {
        (high, low, step) = (low - 1, low.saturating_sub(step), 2 * step);
    }
    while high < count && key_at(high)? < bound {
        (low, high, step) = (high + 1, count.min(high + step), 2 * step);
    }
    while low < high {
        let middle = low.midpoint(high);
        (low, high) = if key_at(middle)? < bound { (middle + 1, high) } else { (low, middle) };
    }
    Ok(low)
}

/// From `base` to a key's position, which is less than a segment further on.
fn distance(base: Position, key: u64) -> u32 {
    (key as u32).wrapping_sub(base.0 as u32)
}

/// Index files hold these hashes, so changing the function needs a new index version.
fn hash(topic: TopicId, key: &[u8]) -> u32 {
    let mix = |state: u64, word: u64| {
        let product = u128::from(state ^ word) * 0x9E37_79B9_7F4A_7C15;
        product as u64 ^ (product >> 64) as u64
    };
    let (words, rest) = key.as_chunks();
    let seed = mix(topic.0.into(), (key.len() as u64) << 32);
    let state = words.iter().fold(seed, |state, &word| mix(state, u64::from_le_bytes(word)));
    (mix(state, rest.iter().fold(0, |word, &byte| word << 8 | u64::from(byte))) >> 32) as u32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_widening_search_agrees_with_a_plain_one_however_the_keys_bunch() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let (shift, count) = (rng.u32(..64), rng.usize(..400));
            let mut keys: Vec<_> = (0..count).map(|_| rng.u64(..) >> shift).collect();
            keys.sort_unstable();
            for bound in [0, u64::MAX, rng.u64(..), rng.choice(&keys).copied().unwrap_or(7)] {
                let found = count_below(bound, count, &mut |index| Ok::<_, ()>(keys[index]));
                assert_eq!(found, Ok(keys.partition_point(|&key| key < bound)));
            }
        }
    }
}
