//! The resize of one topic: from what the queues' owners and the consumers report, to the next step.
//!
//! All that must survive a crash is in the logged [`Topic`]. A [`Resize`] lasts for one phase, and one that is made
//! anew begins that phase again.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::members::ConnectionId;
use super::reader;
use super::start::{Extent, StartRule};
use super::topic::Topic;
use crate::model::topic_status::{Blocker, Phase, Reason};
use crate::model::{Name, QueueOffset};

/// Only pulls that come this long into the phase show that a queue has a reader. An earlier one may come from a
/// consumer that has fetched a route without the queue, and is about to drop it on our next rebalance notice.
const PULLS_COUNT_AFTER: Duration = Duration::from_secs(2);

/// One queue, as its owner sees it.
#[derive(Clone, Debug, Default)]
pub struct QueueSnapshot {
    pub min_offset: QueueOffset,
    pub max_offset: QueueOffset,
    pub first_store_ms: i64,
    pub last_store_ms: i64,
    /// How far each reader has durably got, sorted by name.
    pub offsets: Vec<(Name, QueueOffset)>,
    /// Who has pulled it while it waited for readers, and when last.
    pub pulls: Vec<(Name, ConnectionId, Instant)>,
}

impl QueueSnapshot {
    fn offset(&self, group: &Name) -> Option<QueueOffset> {
        self.offsets.binary_search_by(|(other, _)| other.cmp(group)).ok().map(|index| self.offsets[index].1)
    }

    /// How many messages a reader has yet to consume. Without an offset that is all or none, by its start rule.
    fn unread(&self, name: &Name, rule: Option<&StartRule>) -> u64 {
        let QueueSnapshot { min_offset, max_offset, first_store_ms, last_store_ms, .. } = *self;
        let extent = Extent { min_offset, max_offset, first_store_ms, last_store_ms };
        match self.offset(name) {
            Some(offset) => max_offset.count_from(offset.max(min_offset)),
            None if rule.is_none_or(|rule| rule.may_want_any(extent)) => max_offset.count_from(min_offset),
            None => 0,
        }
    }
}

/// A group that subscribes to the topic or has an offset in it.
#[derive(Clone, Debug, Default)]
pub struct GroupSnapshot {
    pub is_broadcast: bool,
    pub members: Vec<(Name, ConnectionId)>,
    /// Broadcast members that left without a goodbye within the grace period. `None` is whoever was there before a
    /// restart.
    pub vanished: Vec<Option<Name>>,
}

pub struct TopicSnapshot {
    /// One for each opened queue.
    pub queues: Vec<QueueSnapshot>,
    pub groups: BTreeMap<Name, GroupSnapshot>,
    /// For the readers among these groups that are known on the topic.
    pub rules: BTreeMap<Name, StartRule>,
    /// How many more offsets the topic's shards can take.
    pub offset_room: usize,
}

impl TopicSnapshot {
    /// The read count that takes in every retired queue of which an online reader has yet to consume something.
    pub fn read_queues_needed(&self, topic: &Topic) -> u32 {
        let mut online = Vec::new();
        for (group, readers) in self.groups.iter().filter(|(_, readers)| !readers.members.is_empty()) {
            if readers.is_broadcast {
                online.extend(readers.members.iter().map(|(client, _)| reader::of_member(group, client)));
            } else {
                online.push(group.clone());
            }
        }
        let is_needed = |id: &u32| {
            let queue = &self.queues[*id as usize];
            online.iter().any(|name| {
                let rule = self.rules.get(name).filter(|rule| rule.may_reopen(queue.offset(name).is_some()));
                rule.is_some() && queue.unread(name, rule) > 0
            })
        };
        (topic.read_queues..topic.opened_queues).rev().find(is_needed).map_or(topic.read_queues, |id| id + 1)
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Step {
    /// Have the owners set these groups' offsets on the changing queues, then call [`Resize::handle_prepared`].
    Open(Vec<Name>),
    /// Have the owners log the ends of the changing queues, then call [`Resize::handle_prepared`].
    Close,
    /// Have the owners move the offsets on the changing queues to their ends, so that nothing which was filtered out or
    /// given up reopens them. These readers get an offset even if they have none. Then call [`Resize::handle_prepared`].
    Retire(Vec<Name>),
    /// Log this. It begins the next phase.
    Advance(Topic),
    Wait,
}

#[derive(Debug)]
pub struct Resize {
    pub topic: Arc<Topic>,
    since: Instant,
    grace: Duration,
    swept: Swept,
    /// Of the broadcast members, by group and client.
    progress: BTreeMap<(Name, Name), Progress>,
}

/// What the queues' owners have done in this phase.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Swept {
    Nothing,
    /// [`Step::Open`] or [`Step::Close`].
    Prepared,
    /// [`Step::Retire`] too.
    Retired,
}

#[derive(Debug)]
struct Progress {
    /// Empty until it has answered.
    offsets: BTreeMap<u32, QueueOffset>,
    /// When it last answered, or else was first asked.
    heard_at: Instant,
    asked_at: Instant,
}

impl Resize {
    pub fn begin(topic: Arc<Topic>, grace: Duration, now: Instant) -> Resize {
        Resize { topic, since: now, grace, swept: Swept::Nothing, progress: BTreeMap::new() }
    }

    pub fn handle_prepared(&mut self) {
        self.swept = if self.swept == Swept::Nothing { Swept::Prepared } else { Swept::Retired };
    }

    pub fn handle_asked(&mut self, group: Name, client: Name, now: Instant) {
        let first = Progress { offsets: BTreeMap::new(), heard_at: now, asked_at: now };
        self.progress.entry((group, client)).or_insert(first).asked_at = now;
    }

    /// An answer that names no queue, as a lite pull consumer's does, counts as none.
    pub fn handle_progress(
        &mut self,
        group: Name,
        client: Name,
        offsets: BTreeMap<u32, QueueOffset>,
        now: Instant,
    ) {
        if let Some(progress) = self.progress.get_mut(&(group, client)).filter(|_| !offsets.is_empty()) {
            (progress.offsets, progress.heard_at) = (offsets, now);
        }
    }

    /// Call once a second, before asking.
    pub fn forget_departed(&mut self, now: Instant) {
        self.progress.retain(|_, progress| now - progress.asked_at < self.grace.max(PULLS_COUNT_AFTER));
    }

    pub fn decide(&self, snapshot: &TopicSnapshot, now: Instant) -> Step {
        match self.topic.phase() {
            Phase::Steady => Step::Wait,
            Phase::Opening if self.swept != Swept::Nothing => Step::Advance(self.topic.advanced()),
            Phase::Draining if self.swept == Swept::Nothing => Step::Close,
            _ if !self.blockers(snapshot, now).is_empty() => Step::Wait,
            Phase::Opening => Step::Open(clustering(snapshot).map(|(group, _)| group.clone()).collect()),
            Phase::Draining if self.swept == Swept::Prepared => {
                let readers = snapshot.rules.keys().filter(|_| self.topic.target.is_forced);
                Step::Retire(readers.cloned().collect())
            }
            Phase::AwaitingReaders | Phase::Draining => Step::Advance(self.topic.advanced()),
        }
    }

    pub fn blockers(&self, snapshot: &TopicSnapshot, now: Instant) -> Vec<Blocker> {
        match self.topic.phase() {
            Phase::Opening if self.new_offsets(snapshot) > snapshot.offset_room => {
                vec![Blocker { reason: Reason::NoMemory, group: None, member: None, messages: 0 }]
            }
            Phase::AwaitingReaders if now - self.since < self.grace => self.not_pulling(snapshot),
            Phase::Draining if !self.topic.target.is_forced && !is_disabled!(Drain) => {
                self.not_drained(snapshot, now)
            }
            _ => Vec::new(),
        }
    }

    fn new_offsets(&self, snapshot: &TopicSnapshot) -> usize {
        let (opening, groups) = (self.topic.changing_queues(), clustering(snapshot).count());
        let held = |id: u32| snapshot.queues.get(id as usize).map_or(0, |queue| queue.offsets.len());
        opening.map(|id| groups.saturating_sub(held(id))).sum()
    }

    /// Without this wait, messages on the new queues would lie unread until the consumers had the new route.
    fn not_pulling(&self, snapshot: &TopicSnapshot) -> Vec<Blocker> {
        let pulls_all = |group: &Name, member: Option<ConnectionId>| {
            self.changing(snapshot).all(|(_, queue)| {
                queue.pulls.iter().any(|(puller, connection, at)| {
                    puller == group
                        && member.is_none_or(|id| id == *connection)
                        && *at >= self.since + PULLS_COUNT_AFTER
                })
            })
        };
        let mut blockers = Vec::new();
        for (group, readers) in &snapshot.groups {
            if readers.is_broadcast {
                let late =
                    readers.members.iter().filter(|(_, connection)| !pulls_all(group, Some(*connection)));
                blockers.extend(late.map(|(client, _)| blocker(Reason::NotPulling, group, Some(client), 0)));
                blockers.extend(
                    readers
                        .vanished
                        .iter()
                        .map(|client| blocker(Reason::Vanished, group, client.as_ref(), 0)),
                );
            } else if !readers.members.is_empty() && !pulls_all(group, None) {
                blockers.push(blocker(Reason::NotPulling, group, None, 0));
            }
        }
        blockers
    }

    fn not_drained(&self, snapshot: &TopicSnapshot, now: Instant) -> Vec<Blocker> {
        let unread = |offset_of: &dyn Fn(u32, &QueueSnapshot) -> Option<QueueOffset>| -> u64 {
            let left = |(id, queue): (u32, &QueueSnapshot)| {
                queue.max_offset.count_from(offset_of(id, queue).unwrap_or_default().max(queue.min_offset))
            };
            self.changing(snapshot).map(left).sum()
        };
        let mut blockers = Vec::new();
        for (group, readers) in clustering(snapshot) {
            let rule = snapshot.rules.get(group);
            let messages = self.changing(snapshot).map(|(_, queue)| queue.unread(group, rule)).sum();
            let reason = if readers.members.is_empty() { Reason::Offline } else { Reason::Behind };
            blockers.push(blocker(reason, group, None, messages));
        }
        for (group, readers) in snapshot.groups.iter().filter(|(_, readers)| readers.is_broadcast) {
            let present = readers.members.iter().map(|(client, _)| (Some(client), true));
            for (client, is_present) in
                present.chain(readers.vanished.iter().map(|client| (client.as_ref(), false)))
            {
                let progress = client.and_then(|client| self.progress.get(&(group.clone(), client.clone())));

                let reason = match is_present {
                    false => Reason::Vanished,
                    true if progress.is_none_or(|progress| progress.offsets.is_empty()) => Reason::Silent,
                    true => Reason::Behind,
                };
                let is_given_up = is_present && progress.is_some_and(|it| now - it.heard_at >= self.grace);
                let messages = match client.filter(|_| is_given_up) {
                    // Only its pulls tell how far it is. A queue that it has never pulled does not wait for it.
                    Some(client) => {
                        let name = reader::of_member(group, client);
                        unread(&|_, queue| queue.offset(&name).or(Some(queue.max_offset)))
                    }
                    None => unread(&|id, _| progress?.offsets.get(&id).copied()),
                };
                blockers.push(blocker(reason, group, client, messages));
            }
        }
        if blockers.is_empty() {
            blockers.push(Blocker {
                reason: Reason::NoGroup,
                group: None,
                member: None,
                messages: unread(&|_, _| None),
            });
        }
        blockers.retain(|blocker| blocker.messages > 0);
        blockers
    }

    fn changing<'a>(
        &self,
        snapshot: &'a TopicSnapshot,
    ) -> impl Iterator<Item = (u32, &'a QueueSnapshot)> + use<'a> {
        self.topic.changing_queues().map(|id| (id, &snapshot.queues[id as usize]))
    }
}

fn clustering(snapshot: &TopicSnapshot) -> impl Iterator<Item = (&Name, &GroupSnapshot)> {
    snapshot.groups.iter().filter(|(_, readers)| !readers.is_broadcast)
}

fn blocker(reason: Reason, group: &Name, member: Option<&Name>, messages: u64) -> Blocker {
    Blocker { reason, group: Some(group.to_string()), member: member.map(Name::to_string), messages }
}
