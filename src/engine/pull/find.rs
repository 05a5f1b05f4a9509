//! Chooses a pull's messages from the index, and reads and judges them for one slice of effort.

use super::filters::{Copies, Filters};
use super::judge::{Judge, WantedBy};
use super::{MESSAGES_MAX, Pull, answer};
use crate::engine::reads::{ReadContext, Unready, Wait};
use crate::engine::session::{Pool, ReplyTo, SMALL_BYTES};
use crate::log::QueueKey;
use crate::log::index::Entry;
use crate::log::read::Miss;
use crate::model::QueueOffset;
use crate::state::effort::Effort;
use crate::state::filter::Filter;
use crate::state::topic::Topic;
use crate::wire::code::response;

/// Index entries that one pull looks at for a tag.
const SCAN_MAX: u64 = 4096;
/// The [`Effort`] of testing one index entry against one filter.
const ENTRY_STEPS: usize = 64;

/// What one attempt has found from the pull's offset on.
pub struct Found {
    /// The answer, if there are messages for the puller.
    pub answer: Option<Vec<u8>>,
    pub copies: Copies,
    /// It has stopped at a message that another member must take.
    pub is_blocked: bool,
}

impl Pull {
    /// Reads on from the pull's offset, and moves that past all that it has dealt with.
    pub(super) fn find(
        &mut self,
        reply_to: &ReplyTo,
        key: QueueKey,
        filters: &Filters<'_>,
        end: QueueOffset,
        cx: &mut ReadContext<'_>,
    ) -> Result<Found, Unready> {
        if filters.retry_topic.is_some() && !reply_to.session().has_room(Pool::Sends, false) {
            return Err(Unready::Stuck(Wait::Room(reply_to.session().id, Pool::Sends)));
        }
        // Choosing further messages in each of many slices would be wasted work.
        let scan_end = if self.is_judging { self.next + 1 } else { end };
        let (chosen, scanned_to) = self.choose(reply_to, key, filters, scan_end, cx)?;
        self.is_judging = false;
        let (queue, reader) = (cx.queues.get(key), &mut *cx.reader);
        let mut found = Found { answer: None, copies: Copies::default(), is_blocked: false };
        let (mut cursor, mut messages) = (reader.cursor(), Vec::with_capacity(chosen.len()));
        let (mut judge, effort) = (Judge::new(filters, cx.judgements, cx.now.instant), &mut cx.effort);
        // Whatever stops the loop early, the next pull starts on that message. If it is a fault, that pull hears of it.
        let mut done = 0;
        while let Some(&(offset, entry)) = chosen.get(done)
            && messages.len() < self.messages_max
            && (done == 0 || !effort.fills_slice())
        {
            let message = match cursor.message(key, offset, &entry) {
                Some(message) => message,
                None if done == 0 => {
                    return Err(Miss::Failed(reader.damage_at(entry.position).to_string()).into());
                }
                None => break,
            };
            effort.add(entry.len as usize);
            let Some(wanted_by) = judge.wanted_by(entry.position, &message, effort) else {
                self.is_judging = done == 0;
                break;
            };
            match (wanted_by, filters.retry_topic) {
                (WantedBy::Nobody, _) => {}
                (WantedBy::Puller, _) => match self.layout.adapt(message) {
                    Ok(served) => {
                        effort.add(served.effort());
                        messages.push(served);
                    }
                    Err(refusal) => {
                        // It may have inflated megabytes before it failed.
                        effort.add(Effort::SLICE_STEPS);
                        if done == 0 {
                            return Err(refusal.into());
                        }
                        break;
                    }
                },
                (WantedBy::OtherMember, Some(retry_topic)) => {
                    if !found.copies.add(&message, retry_topic, reply_to, cx.shared) {
                        break;
                    }
                }
                (WantedBy::OtherMember, None) => {
                    found.is_blocked = true;
                    break;
                }
            }
            done += 1;
        }
        self.next = chosen.get(done).map_or(scanned_to, |(offset, _)| *offset);
        found.answer =
            (!messages.is_empty()).then(|| answer(reply_to, response::SUCCESS, self.next, queue, &messages));

        let count = messages.len();
        cx.activity.handle_served(key, &self.group, self.next, count);
        if let Some(member) = &self.member {
            cx.activity.handle_moved(key, member, self.next);
        }
        if let Some((_, last)) = chosen.last() {
            reader.count_served(&chosen[0].1, count);
            reader.read_ahead(key, queue.tail(), last, self.next..end, |entry| filters.may_match(entry));
        }
        Ok(found)
    }

    /// Finds what a group at the end of a retiring queue has not committed only because there was nothing in it for
    /// the group. A lite pull consumer commits no further than the last message that it got.
    ///
    /// Returns whether it has stopped only because its slice of effort is spent.
    pub(super) fn skim(
        &self,
        key: QueueKey,
        topic: &Topic,
        filters: &Filters<'_>,
        cx: &mut ReadContext<'_>,
    ) -> bool {
        let subscribed = cx.consumers.catalog.subscription(&self.group, &topic.name);
        let speaks_for_group = filters.is_mixed()
            || subscribed.is_some_and(|it| it.filter(&mut cx.effort).as_ref() == Ok(&filters.own));
        let queue = cx.queues.get(key);
        let Some(offset) = queue.offset(&self.group).filter(|_| speaks_for_group) else { return false };
        let from = cx.watch.reached(key, &self.group, offset).max(queue.min_offset());
        if cx
            .reader
            .locate(key, queue.tail(), from..queue.max_offset().min(from + SCAN_MAX), cx.entries)
            .is_err()
        {
            return false;
        }
        let (reader, entries) = (&mut *cx.reader, &*cx.entries);
        // What is not in memory yet will be by a later pull.
        let ready = if filters.reads_all() { reader.load(entries).unwrap_or(0) } else { 0 };
        let (mut judge, effort) = (Judge::new(filters, cx.judgements, cx.now.instant), &mut cx.effort);
        effort.add(scan_steps(entries, filters));
        let (mut reached, mut has_judged, mut has_paused) = (from, false, false);
        for (index, entry) in entries.iter().enumerate() {
            if filters.may_match(entry) {
                if index >= ready {
                    break;
                } else if has_judged && effort.fills_slice() {
                    has_paused = true;
                    break;
                }
                let Some(message) = reader.cursor().message(key, reached, entry) else { break };
                effort.add(entry.len as usize);
                let wanted_by = judge.wanted_by(entry.position, &message, effort);
                (has_judged, has_paused) = (true, wanted_by.is_none());
                if wanted_by != Some(WantedBy::Nobody) {
                    break;
                }
            }
            reached += 1;
        }
        cx.watch.note_unwanted(key, &self.group, offset..reached);
        has_paused
    }

    /// The offsets and entries of the messages to serve, all in memory, and the offset after those looked at.
    fn choose(
        &self,
        reply_to: &ReplyTo,
        key: QueueKey,
        filters: &Filters<'_>,
        end: QueueOffset,
        cx: &mut ReadContext<'_>,
    ) -> Result<(Vec<(QueueOffset, Entry)>, QueueOffset), Unready> {
        let (queue, entries) = (cx.queues.get(key), &mut *cx.entries);
        let has_room = reply_to.session().has_room(Pool::Output, false);
        if !has_room && !reply_to.session().has_room(Pool::Output, true) {
            return Err(Unready::Stuck(Wait::Room(reply_to.session().id, Pool::Output)));
        }
        let bytes_max = if has_room { self.bytes_max } else { self.bytes_max.min(SMALL_BYTES) };
        let chosen_max =
            if filters.reads_all() || filters.is_mixed() { MESSAGES_MAX } else { self.messages_max };
        let scan = if filters.own == Filter::All { self.messages_max as u64 } else { SCAN_MAX };
        cx.reader.locate(key, queue.tail(), self.next..end.min(self.next + scan), entries)?;
        cx.effort.add(scan_steps(entries, filters));

        let (mut chosen, mut bytes, mut scanned_to) = (Vec::new(), 0, self.next + entries.len() as u64);
        for (offset, entry) in
            self.next.onwards().zip(&*entries).filter(|(_, entry)| filters.may_match(entry))
        {
            bytes += entry.len as usize;
            if chosen.is_empty() && bytes > SMALL_BYTES && !has_room {
                return Err(Unready::Stuck(Wait::Room(reply_to.session().id, Pool::Output)));
            } else if chosen.len() == chosen_max || (bytes > bytes_max && !chosen.is_empty()) {
                scanned_to = offset;
                break;
            }
            chosen.push((offset, *entry));
        }
        entries.clear();
        entries.extend(chosen.iter().map(|(_, entry)| entry));
        let ready = cx.reader.load(entries)?;
        scanned_to = chosen.get(ready).map_or(scanned_to, |(offset, _)| *offset);
        chosen.truncate(ready);
        Ok((chosen, scanned_to))
    }
}

fn scan_steps(entries: &[Entry], filters: &Filters<'_>) -> usize {
    // An SQL92 filter lets every entry pass, so that few of the other filters are asked.
    let tests = if filters.own.reads_all() { 1 } else { filters.all().count() };
    entries.len() * tests * ENTRY_STEPS
}
