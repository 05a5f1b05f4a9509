//! Messages by key or by unique key (12), newest first.
//!
//! The newest keys are in the memory of whichever shard stored the message, so a lookup visits each shard for them.
//! The last one reads the candidates, and then goes through the index files from the newest on. It passes over
//! the segments outside its time range, and while it waits for one read it starts those that it will need next.

use super::dispatcher::{Declined, Incoming};
use super::mailbox::Mailbox;
use super::reads::{Done, Read, ReadContext, ReadKind, Unready, Wait};
use super::session::{Permit, Pool, ReplyTo};
use crate::log::index::keys::{self, ROUND, Search};
use crate::log::read::{Miss, Reader};
use crate::log::{Position, TopicId};
use crate::message::Message;
use crate::message::layout::Layout;
use crate::message::properties::{self, KEYS, UNIQUE_KEY};
use crate::model::{ErrorKind, RequestError, excerpt};
use crate::state::effort::Effort;
use crate::wire::code::response;
use crate::wire::command::Command;

const MESSAGES_MAX: usize = 64;
/// No further message is added beyond this.
const BYTES_MAX: usize = 4 << 20;
/// The [`Effort`] of finding a candidate, beside that of reading its bytes.
const CANDIDATE_STEPS: usize = 2 << 10;
/// A lookup gives up after so many candidates.
const CANDIDATES_MAX: usize = 1 << 18;
/// A key does not tell its message's length, so this much is read ahead. A longer one takes a second read.
const RECORD_BYTES_GUESSED: usize = 4096;

pub struct Lookup {
    topic: TopicId,
    key: Box<str>,
    is_unique: bool,
    layout: Layout,
    search: Search,
    step: Step,
    /// Oldest first.
    candidates: Vec<Position>,
    wanted: usize,
    examined: usize,
    /// It counts as an unread answer from the first message on.
    found: Vec<u8>,
    unsent: Permit,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Step {
    /// From one shard to the next.
    Gather,
    /// The last round was full, so there may be more in memory.
    ReadAndGather,
    ReadAndSearchFiles,
}

pub fn accept(incoming: &mut Incoming<'_>) -> Result<(), Declined> {
    let field = |name| incoming.header.fields.field(name);
    let (name, key, index) = (field("topic").text()?, field("key").text()?, field("indexType").value);
    if !matches!(index, None | Some("" | "K" | "U"))
        || field("lastKey").value.is_some_and(|key| !key.is_empty())
    {
        let remark = "a lookup goes by key or unique key, and has one page";
        return Err(ErrorKind::Unsupported.because(remark).into());
    }
    let wanted = field("maxNum").number_or(MESSAGES_MAX)?.min(MESSAGES_MAX);
    if wanted == 0 || !(1..=properties::BYTES_MAX).contains(&key.len()) {
        return Err(ErrorKind::Invalid
            .because("a lookup takes a key that a message could have, and a maxNum of 1 or more")
            .into());
    }
    let times = field("beginTimestamp").number_or(0)?..=field("endTimestamp").number_or(i64::MAX)?;
    let (topic, _) = incoming.catalog.topic(name).ok_or_else(|| RequestError::no_topic(name))?;
    let layout = Layout::of(incoming.header);
    layout.check_topic(name)?;
    let lookup = Lookup {
        topic,
        layout,
        key: key.into(),
        is_unique: field("_UNIQUE_KEY_QUERY").flag_or(false)? || index == Some("U"),
        search: Search::new(topic, key.as_bytes(), times, incoming.shared.log.committed.get()),
        step: Step::Gather,
        candidates: Vec::new(),
        wanted,
        examined: 0,
        found: Vec::new(),
        unsent: incoming.connection.session.permit(Pool::Output, 0),
    };
    let reply_to = incoming.reply_to(Pool::Reads, size_of::<Read>() + key.len() + 16 * ROUND)?;
    incoming.mailbox.read_on(0, reply_to, ReadKind::Lookup(lookup));
    Ok(())
}

impl Lookup {
    pub fn attempt(
        &mut self,
        reply_to: &ReplyTo,
        cx: &mut ReadContext<'_>,
        mailbox: &Mailbox,
    ) -> Result<Done, Unready> {
        let log = &cx.shared.log;
        if self.step == Step::Gather {
            let is_full = self.add(cx.keys.find(&self.search));
            if mailbox.shard + 1 < mailbox.shards() {
                return Err(Unready::Elsewhere(mailbox.shard + 1));
            }
            // A shard may have forgotten what lies below this since we were there, but no more.
            let indexed = log.indexed.get();
            self.candidates.retain(|&position| position >= indexed);
            (self.step, self.search.before) = match self.candidates.first().filter(|_| is_full) {
                Some(&oldest) => (Step::ReadAndGather, oldest),
                None => (Step::ReadAndSearchFiles, self.search.before.min(indexed)),
            };
        }
        let searched = self.search_on(reply_to, cx);
        if matches!(searched, Err(Unready::Stuck(Wait::Disk))) {
            self.read_ahead(cx.reader);
        }
        searched?;
        if self.found.is_empty() {
            let remark = format!("no message in that time has the key {}", excerpt(&self.key));
            return Err(ErrorKind::NotFound.because(remark).into());
        }
        let mut out = Vec::with_capacity(256 + self.found.len());
        Command::answer(&mut out, response::SUCCESS, reply_to.opaque.unwrap_or(0))
            .number("indexLastUpdateTimestamp", cx.now.wall_ms)
            .number("indexLastUpdatePhyoffset", log.committed.get().0)
            .body(&self.found);
        Ok(Done::Answer(out))
    }

    /// Returns when the search is over.
    fn search_on(&mut self, reply_to: &ReplyTo, cx: &mut ReadContext<'_>) -> Result<(), Unready> {
        while self.read_candidates(reply_to, cx)? {
            if self.step == Step::ReadAndGather {
                self.step = Step::Gather;
                return Err(Unready::Elsewhere(0));
            }
            let Some((segment, found)) = cx.reader.find(&mut self.search)? else { break };
            let is_full = self.add(found);
            self.search.before = if is_full { self.candidates[0] } else { segment.0 };
        }
        Ok(())
    }

    /// Starts to read as many candidates as messages are still wanted, and the index files that will name them.
    fn read_ahead(&self, reader: &mut Reader) {
        let mut positions: Vec<_> = self.candidates.iter().rev().take(self.wanted).copied().collect();
        if self.step == Step::ReadAndSearchFiles {
            positions.extend(reader.find_ahead(&self.search, self.wanted - positions.len()));
        }
        reader.prefetch(positions.into_iter().map(|position| (position, RECORD_BYTES_GUESSED)));
    }

    /// Keeps the newest of a round, and tells whether there may be older ones.
    fn add(&mut self, more: Vec<Position>) -> bool {
        self.candidates.extend(more);
        self.candidates.sort_unstable();
        self.candidates.dedup();
        self.candidates.drain(..self.candidates.len().saturating_sub(ROUND));
        self.candidates.len() == ROUND
    }

    /// Returns whether more messages are wanted.
    fn read_candidates(&mut self, reply_to: &ReplyTo, cx: &mut ReadContext<'_>) -> Result<bool, Unready> {
        while let Some(&position) = self.candidates.last().filter(|_| self.wanted > 0) {
            if cx.effort.fills_slice() {
                return Err(Unready::Paused);
            } else if !reply_to.session().has_room(Pool::Output, false) {
                return Err(Unready::Stuck(Wait::Room(reply_to.session().id, Pool::Output)));
            }
            let stored =
                cx.reader.record(position)?.and_then(|record| Some((record.topic, record.message()?)));
            let bytes =
                stored.as_ref().map_or(0, |(_, message)| message.body.len() + message.properties.len());
            cx.effort.add(CANDIDATE_STEPS + bytes);
            match stored {
                Some((topic, message)) if topic == self.topic && self.is_wanted(&message) => {
                    let capacity = self.found.capacity();
                    let served =
                        self.layout.adapt(message).inspect_err(|_| cx.effort.add(Effort::SLICE_STEPS))?;
                    cx.effort.add(served.effort());
                    served.write(reply_to.session().store_host, &mut self.found);
                    self.unsent.grow(self.found.capacity() - capacity);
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
                return Err(ErrorKind::Failed.because(remark).into());
            }
        }
        Ok(self.wanted > 0)
    }

    fn is_wanted(&self, message: &Message<'_>) -> bool {
        let key = self.key.as_bytes();
        let has_key = || keys::words(message.property(KEYS).unwrap_or_default()).any(|word| word == key);
        self.search.times.contains(&message.place().store_ms)
            && (message.property(UNIQUE_KEY) == Some(key) || (!self.is_unique && has_key()))
    }
}
