//! Finds a topic's messages by key or by unique key, newest first.
//!
//! The newest keys are in the memory of whichever shard stored the message, so a lookup visits each shard for them.
//! The last one reads the candidates, and then goes through the index files from the newest on. It passes over
//! the segments outside its time range, and while it waits for one read it starts those that it will need next.

use super::context::{Attempt, Done, ReadContext, Unready, Wait};
use super::fetch::adapt;
use crate::engine::api::{Declined, LookupRequest, Response};
use crate::engine::mailbox::{FIRST_SHARD, Lookup, LookupStep, ReadKind};
use crate::engine::session::{Pool, Session};
use crate::engine::submission::Submission;
use crate::log::index::keys::{self, ROUND};
use crate::log::{LogReader, Miss, Position, QueueKey};
use crate::message::Message;
use crate::message::properties::{KEYS, UNIQUE_KEY};
use crate::model::{ErrorKind, QueueOffset, excerpt};
use crate::security::{Direction, Right};

const MESSAGES_MAX: usize = 64;
/// No further message is added beyond this.
const BYTES_MAX: usize = 4 << 20;
/// The [`Effort`] of finding a candidate, beside that of reading its bytes.
const CANDIDATE_STEPS: usize = 2 << 10;
/// A lookup gives up after so many candidates.
const CANDIDATES_MAX: usize = 1 << 18;
/// A key does not tell its message's length, so this much is read ahead. A longer one takes a second read.
const RECORD_BYTES_GUESSED: usize = 4096;

/// Admits a lookup, and starts it on the first shard.
pub fn submit(request: LookupRequest, cx: &mut Submission) -> Result<(), Declined> {
    let LookupRequest { topic: name, key, is_unique, store_times_ms, messages_max, layout } = request;
    let (topic, found) = cx.catalog.find_topic(name)?;
    let min_offsets = vec![QueueOffset::ZERO; found.opened_queues as usize];
    let heap_bytes = key.len() + 16 * ROUND + size_of_val(&min_offsets[..]);
    layout.check_topic(name)?;
    let lookup = Lookup {
        topic,
        caller: cx.from.caller(),
        layout,
        key: key.into(),
        is_unique,
        search: keys::Search::new(topic, key.as_bytes(), store_times_ms, cx.shared.log.committed.get()),
        min_offsets,
        step: LookupStep::Gather,
        candidates: Vec::new(),
        wanted: messages_max.min(MESSAGES_MAX),
        examined: 0,
        found: Vec::new(),
        unsent: cx.from.session.permit(Pool::Output, 0),
    };
    cx.start_read(FIRST_SHARD, ReadKind::Lookup(lookup), heap_bytes)
}

impl Lookup {
    pub fn attempt(&mut self, session: &Session, cx: &mut ReadContext) -> Attempt<Done> {
        cx.await_quota(&mut self.caller, Direction::Out, session)?;
        let log = &cx.shared.log;
        if self.step == LookupStep::Gather {
            for (queue, min_offset) in (0..).zip(&mut self.min_offsets) {
                *min_offset =
                    cx.queues.get(QueueKey { topic: self.topic, queue }).min_offset().max(*min_offset);
            }
            let is_full = self.add(cx.keys.find(&self.search));
            if let Some(next) = cx.mailbox.next_shard() {
                return Err(Unready::Elsewhere(next));
            }
            // A shard may have forgotten what lies below this since we were there, but no more.
            let indexed = log.indexed.get();
            self.candidates.retain(|&position| position >= indexed);
            (self.step, self.search.before) = match self.candidates.first() {
                Some(&oldest) if is_full => (LookupStep::ReadAndGather, oldest),
                _ => (LookupStep::ReadAndSearchFiles, self.search.before.min(indexed)),
            };
        }
        let searched = self.search_on(session, cx);
        if matches!(searched, Err(Unready::Stuck(Wait::Disk | Wait::Tier))) {
            self.read_ahead(cx.reader);
        }
        searched?;
        if self.found.is_empty() {
            let remark = format!("no message in that time has the key {}", excerpt(&self.key));
            return Err(ErrorKind::NotFound.because(remark).into());
        }
        let messages = std::mem::take(&mut self.found);
        Ok(Done::Respond(Response::Found {
            messages,
            committed: log.committed.get(),
            time_ms: cx.now.wall_ms,
        }))
    }

    /// Returns `Ok` when the search is over.
    fn search_on(&mut self, session: &Session, cx: &mut ReadContext) -> Attempt<()> {
        while self.read_candidates(session, cx)? {
            if self.step == LookupStep::ReadAndGather {
                self.step = LookupStep::Gather;
                return Err(Unready::Elsewhere(FIRST_SHARD));
            }
            let Some((segment, found)) = cx.reader.find(&mut self.search)? else { break };
            let is_full = self.add(found);
            self.search.before = if is_full { self.candidates[0] } else { segment.0 };
        }
        Ok(())
    }

    /// Starts to read as many candidates as messages are still wanted, and the index files that will name them.
    fn read_ahead(&self, reader: &mut LogReader) {
        let mut positions: Vec<_> = self.candidates.iter().rev().take(self.wanted).copied().collect();
        if self.step == LookupStep::ReadAndSearchFiles {
            positions.extend(reader.find_ahead(&self.search, self.wanted - positions.len()));
        }
        reader.prefetch(positions.into_iter().map(|position| (position, RECORD_BYTES_GUESSED)));
    }

    /// Keeps the newest candidates, as many as make a round, and tells whether there may be older ones.
    fn add(&mut self, more: Vec<Position>) -> bool {
        self.candidates.extend(more);
        self.candidates.sort_unstable();
        self.candidates.dedup();
        self.candidates.drain(..self.candidates.len().saturating_sub(ROUND));
        self.candidates.len() == ROUND
    }

    /// Reads the candidates from the newest on, and tells whether more messages are wanted.
    fn read_candidates(&mut self, session: &Session, cx: &mut ReadContext) -> Attempt<bool> {
        while self.wanted > 0
            && let Some(&position) = self.candidates.last()
        {
            if cx.effort.fills_slice() {
                return Err(Unready::Paused);
            } else if !session.has_room(Pool::Output, false) {
                return Err(Unready::no_room(session, Pool::Output));
            }
            let stored =
                cx.reader.record(position)?.and_then(|record| Some((record.topic, record.message()?)));
            let bytes =
                stored.as_ref().map_or(0, |(_, message)| message.body.len() + message.properties.len());
            cx.effort.add(CANDIDATE_STEPS + bytes);
            match stored {
                Some((topic, message)) if topic == self.topic && self.is_wanted(&message) => {
                    self.caller.check_message(Right::Consume, message.topic)?;
                    adapt(self.layout, message, &mut cx.effort)?.write(session.store_host, &mut self.found);
                    self.caller.charge_output(bytes, 1, cx.now.instant);
                    self.unsent.resize(self.found.capacity());
                    self.wanted = if self.found.len() < BYTES_MAX { self.wanted - 1 } else { 0 };
                }
                None if position >= cx.shared.log.start.get() => {
                    return Err(Miss::Failed(cx.reader.damage_at(position).to_string()).into());
                }
                _ => {}
            }
            self.candidates.pop();
            self.examined += 1;
            if self.examined == CANDIDATES_MAX {
                let remark = format!(
                    "{CANDIDATES_MAX} messages with this key lie outside the time that was asked for"
                );
                return Err(ErrorKind::OverLimit.because(remark).into());
            }
        }
        Ok(self.wanted > 0)
    }

    fn is_wanted(&self, message: &Message) -> bool {
        let key = self.key.as_bytes();
        let has_key = || keys::words(message.property(KEYS).unwrap_or_default()).any(|word| word == key);
        let place = message.place();
        let has_expired =
            self.min_offsets.get(place.queue_id as usize).is_some_and(|&min| place.queue_offset < min);
        !has_expired
            && self.search.times.contains(&place.store_ms)
            && (message.property(UNIQUE_KEY) == Some(key) || (!self.is_unique && has_key()))
    }
}
