//! Decides who wants a message, over several slices of effort if the filters are costly.

use std::hash::{DefaultHasher, Hasher};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::filters::Filters;
use crate::log::Position;
use crate::message::Message;
use crate::state::effort::Effort;
use crate::state::filter::Filter;
use crate::state::sql::Progress;

/// While this many are kept, a further costly judgement starts over each time, until one of them has ended.
const JUDGEMENTS_MAX: usize = 256;
/// A judgement that no pull has taken up for this long is forgotten.
const ABANDONED_AFTER: Duration = Duration::from_secs(15);

/// Who wants a message.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WantedBy {
    Puller,
    OtherMember,
    Nobody,
}

/// A shard's unfinished judgements, by the message's position and the fingerprint of the filters.
///
/// They are kept apart from the pulls, so that a pull can be answered in time and the next one goes on with its work.
#[derive(Default)]
pub struct Judgements(FxHashMap<(Position, u64), Paused>);

/// Where a judgement has stopped.
struct Paused {
    /// The index of a filter in [`Filters::all`]. The SQL92 filters before it have rejected the message.
    filter: usize,
    progress: Progress,
    at: Instant,
}

impl Judgements {
    pub fn handle_second(&mut self, now: Instant) {
        self.0.retain(|_, paused| now < paused.at + ABANDONED_AFTER);
    }
}

/// Judges the messages of one attempt of a pull.
pub struct Judge<'a> {
    filters: &'a Filters<'a>,
    /// Tells these filters from any that differ in an SQL92 filter or in its index. `None` if there is no such filter.
    fingerprint: Option<u64>,
    unfinished: &'a mut Judgements,
    now: Instant,
}

impl<'a> Judge<'a> {
    pub fn new(filters: &'a Filters<'a>, unfinished: &'a mut Judgements, now: Instant) -> Judge<'a> {
        let fingerprint = filters.reads_all().then(|| {
            let mut hasher = DefaultHasher::new();
            filters.all().for_each(|filter| hasher.write_u64(filter.fingerprint().unwrap_or(0)));
            hasher.finish()
        });
        Judge { filters, fingerprint, unfinished, now }
    }

    /// `None` if it has paused. Every call makes progress, whatever the effort so far.
    pub fn wanted_by(
        &mut self,
        position: Position,
        message: &Message<'_>,
        effort: &mut Effort,
    ) -> Option<WantedBy> {
        if matches!(self.filters.own, Filter::All) {
            return Some(WantedBy::Puller);
        }
        let paused = self.fingerprint.and_then(|filters| self.unfinished.0.remove(&(position, filters)));
        let (first, mut progress) = paused.map(|it| (it.filter, it.progress)).unwrap_or_default();
        let mut may_pause = false;
        for (index, filter) in self.filters.all().enumerate() {
            let is_match = if filter.reads_all() {
                let repeats_own = index > 0 && filter.fingerprint() == self.filters.own.fingerprint();
                if index < first || repeats_own {
                    continue;
                }
                let must_pause = may_pause && effort.fills_slice();
                let outcome = if must_pause { None } else { filter.matches(message, &mut progress, effort) };
                if outcome.is_none() {
                    self.keep(position, Paused { filter: index, progress, at: self.now });
                    return None;
                }
                (progress, may_pause) = (Progress::default(), true);
                outcome
            } else {
                // Tags are cheap and no part of the fingerprint, so they are tested afresh each time.
                filter.matches(message, &mut Progress::default(), effort)
            };
            if is_match == Some(true) {
                return Some(if index == 0 { WantedBy::Puller } else { WantedBy::OtherMember });
            }
        }
        Some(WantedBy::Nobody)
    }

    fn keep(&mut self, position: Position, paused: Paused) {
        if let Some(filters) = self.fingerprint
            && self.unfinished.0.len() < JUDGEMENTS_MAX
        {
            self.unfinished.0.insert((position, filters), paused);
        }
    }
}
