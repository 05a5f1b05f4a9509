//! Decides the next step of a topic's resize. `docs/guides/resizing.md` describes the phases.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::members::ConnectionId;
use super::reader;
use super::start::{Extent, StartRule};
use super::topic::Topic;
use crate::model::{Blocker, Name, Phase, QueueOffset, Reason};

/// A pull shows that a new queue has a consumer only if it comes this long into the phase. An earlier one may come from
/// a consumer that has fetched a route without the queue, and is about to drop the queue at the next rebalance.
const PULLS_COUNT_AFTER: Duration = Duration::from_secs(2);

/// One phase of one topic's resize, as a state machine without IO. The coordinator gathers a [`TopicSnapshot`], calls
/// [`Resize::decide`], and carries out the [`Step`].
///
/// All that must survive a crash is in the logged [`Topic`]. After a restart, a new `Resize` begins the phase again.
#[derive(Debug)]
pub struct Resize {
    pub topic: Arc<Topic>,
    began: Instant,
    /// How long a phase waits for a consumer that does not respond.
    grace: Duration,
    done: Done,
    /// What each broadcast member has said of its offsets, by group and client id.
    progress: BTreeMap<(Name, Name), MemberProgress>,
}

/// What the coordinator must do next for a resize.
#[derive(Debug, PartialEq, Eq)]
pub enum Step {
    /// Have the shards give these groups an offset on the changing queues, then call [`Resize::handle_prepared`].
    Open(Vec<Name>),
    /// Have the shards log where the changing queues end, then call [`Resize::handle_prepared`].
    Close,
    /// Have the shards move the consumer offsets on the changing queues to the max offset, so that a message which was
    /// filtered out or given up does not reopen its queue. These readers get an offset even if they have none. Then call
    /// [`Resize::handle_prepared`].
    Retire(Vec<Name>),
    /// Log this topic, which begins the next phase.
    Advance(Topic),
    Wait,
}

/// The last step that the shards have carried out in this phase.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Done {
    Nothing,
    OpenOrClose,
    Retire,
}

/// How far one broadcast member says that it has consumed. Such a member keeps its own offsets, so it must be asked.
#[derive(Debug)]
struct MemberProgress {
    /// By queue id. It is empty until the member has answered.
    offsets: BTreeMap<u32, QueueOffset>,
    /// When the member last answered, or else was first asked.
    heard_at: Instant,
    asked_at: Instant,
}

impl Resize {
    pub fn begin(topic: Arc<Topic>, grace: Duration, now: Instant) -> Resize {
        assert!(topic.is_sound(), "the catalog holds only valid queue counts: {topic:?}");
        Resize { topic, began: now, grace, done: Done::Nothing, progress: BTreeMap::new() }
    }

    /// Call when the shards have carried out the last [`Step`].
    pub fn handle_prepared(&mut self) {
        self.done = if self.done == Done::Nothing { Done::OpenOrClose } else { Done::Retire };
    }

    /// Call when a broadcast member has been asked for its offsets.
    pub fn handle_asked(&mut self, group: Name, client: Name, now: Instant) {
        let first = MemberProgress { offsets: BTreeMap::new(), heard_at: now, asked_at: now };
        self.progress.entry((group, client)).or_insert(first).asked_at = now;
    }

    /// Takes a broadcast member's answer. One that names no queue, as a lite pull consumer's does, is ignored.
    pub fn handle_progress(
        &mut self,
        group: Name,
        client: Name,
        offsets: BTreeMap<u32, QueueOffset>,
        now: Instant,
    ) {
        if !offsets.is_empty()
            && let Some(progress) = self.progress.get_mut(&(group, client))
        {
            progress.offsets = offsets;
            progress.heard_at = now;
        }
    }

    /// Forgets the members that are no longer being asked. Call once a second, before asking.
    pub fn forget_departed(&mut self, now: Instant) {
        self.progress.retain(|_, progress| now - progress.asked_at < self.grace.max(PULLS_COUNT_AFTER));
    }

    pub fn decide(&self, snapshot: &TopicSnapshot, now: Instant) -> Step {
        match self.topic.phase() {
            Phase::Steady => Step::Wait,
            Phase::Opening if self.done != Done::Nothing => Step::Advance(self.topic.advanced()),
            Phase::Draining if self.done == Done::Nothing => Step::Close,
            _ if !self.blockers(snapshot, now).is_empty() => Step::Wait,
            Phase::Opening => Step::Open(clustering(snapshot).map(|(group, _)| group.clone()).collect()),
            Phase::Draining if self.done == Done::OpenOrClose => {
                let is_forced = self.topic.target.is_forced;
                Step::Retire(if is_forced { snapshot.rules.keys().cloned().collect() } else { Vec::new() })
            }
            Phase::AwaitingReaders | Phase::Draining => Step::Advance(self.topic.advanced()),
        }
    }

    /// Who or what keeps the current phase from ending.
    pub fn blockers(&self, snapshot: &TopicSnapshot, now: Instant) -> Vec<Blocker> {
        match self.topic.phase() {
            Phase::Opening if self.new_offsets(snapshot) > snapshot.offset_room => {
                vec![Blocker { reason: Reason::NoMemory, group: None, member: None, messages: 0 }]
            }
            Phase::AwaitingReaders if now - self.began < self.grace => self.not_pulling(snapshot),
            Phase::Draining if !self.topic.target.is_forced && !is_disabled!(Drain) => {
                self.not_drained(snapshot, now)
            }
            _ => Vec::new(),
        }
    }

    /// How many consumer offsets [`Step::Open`] would add.
    fn new_offsets(&self, snapshot: &TopicSnapshot) -> usize {
        let (opening, groups) = (self.topic.changing_queues(), clustering(snapshot).count());
        let held = |id: u32| snapshot.queues.get(id as usize).map_or(0, |queue| queue.offsets.len());
        opening.map(|id| groups.saturating_sub(held(id))).sum()
    }

    /// The consumers that do not pull every new queue yet. Messages sent there would lie unread until they did.
    fn not_pulling(&self, snapshot: &TopicSnapshot) -> Vec<Blocker> {
        let pulls_all = |group: &Name, member: Option<ConnectionId>| {
            self.changing(snapshot).all(|(_, queue)| {
                queue.pulls.iter().any(|(puller, connection, at)| {
                    puller == group
                        && member.is_none_or(|id| id == *connection)
                        && *at >= self.began + PULLS_COUNT_AFTER
                })
            })
        };
        let mut blockers = Vec::new();
        for (name, group) in &snapshot.groups {
            if group.is_broadcast {
                for (client, _) in group.members.iter().filter(|(_, id)| !pulls_all(name, Some(*id))) {
                    blockers.push(blocker(Reason::NotPulling, name, Some(client), 0));
                }
                for client in &group.vanished {
                    blockers.push(blocker(Reason::Vanished, name, client.as_ref(), 0));
                }
            } else if !group.members.is_empty() && !pulls_all(name, None) {
                blockers.push(blocker(Reason::NotPulling, name, None, 0));
            }
        }
        blockers
    }

    /// The readers that have yet to consume messages of the draining queues.
    fn not_drained(&self, snapshot: &TopicSnapshot, now: Instant) -> Vec<Blocker> {
        // Counts the messages from the offset that `offset_of` gives for each queue. `None` counts all of the queue.
        let unread = |offset_of: &dyn Fn(u32, &QueueSnapshot) -> Option<QueueOffset>| -> u64 {
            self.changing(snapshot).map(|(id, queue)| queue.count_from(offset_of(id, queue))).sum()
        };
        let mut blockers = Vec::new();
        for (name, group) in clustering(snapshot) {
            let rule = snapshot.rules.get(name);
            let messages = self.changing(snapshot).map(|(_, queue)| queue.unread(name, rule)).sum();
            let reason = if group.members.is_empty() { Reason::Offline } else { Reason::Behind };
            blockers.push(blocker(reason, name, None, messages));
        }
        for (name, group) in snapshot.groups.iter().filter(|(_, group)| group.is_broadcast) {
            let progress_of = |client: &Name| self.progress.get(&(name.clone(), client.clone()));
            for (client, _) in &group.members {
                let progress = progress_of(client);
                let messages = if progress.is_some_and(|it| now - it.heard_at >= self.grace) {
                    // Only its pulls tell how far it is. A queue that it has never pulled does not wait for it.
                    let reader = reader::of_member(name, client);
                    unread(&|_, queue| queue.offset(&reader).or(Some(queue.max_offset)))
                } else {
                    unread(&|id, _| progress?.offsets.get(&id).copied())
                };
                let is_silent = progress.is_none_or(|it| it.offsets.is_empty());
                let reason = if is_silent { Reason::Silent } else { Reason::Behind };
                blockers.push(blocker(reason, name, Some(client), messages));
            }
            for client in &group.vanished {
                let messages = unread(&|id, _| progress_of(client.as_ref()?)?.offsets.get(&id).copied());
                blockers.push(blocker(Reason::Vanished, name, client.as_ref(), messages));
            }
        }
        if blockers.is_empty() {
            let messages = unread(&|_, _| None);
            blockers.push(Blocker { reason: Reason::NoGroup, group: None, member: None, messages });
        }
        blockers.retain(|blocker| blocker.messages > 0);
        blockers
    }

    fn changing<'a>(&self, snapshot: &'a TopicSnapshot) -> impl Iterator<Item = (u32, &'a QueueSnapshot)> {
        self.topic.changing_queues().map(|id| (id, &snapshot.queues[id as usize]))
    }
}

/// One queue at one moment, as its shard reports it to the coordinator in a topic scan.
#[derive(Clone, Debug, Default)]
pub struct QueueSnapshot {
    pub min_offset: QueueOffset,
    pub max_offset: QueueOffset,
    pub first_store_ms: i64,
    pub last_store_ms: i64,
    /// Each reader's durable offset, sorted by name.
    pub offsets: Vec<(Name, QueueOffset)>,
    /// The group, connection and time of each consumer's last pull, while the queue awaits readers.
    pub pulls: Vec<(Name, ConnectionId, Instant)>,
}

impl QueueSnapshot {
    fn offset(&self, group: &Name) -> Option<QueueOffset> {
        self.offsets.binary_search_by(|(other, _)| other.cmp(group)).ok().map(|index| self.offsets[index].1)
    }

    /// How many messages a reader has yet to consume. If it has no offset, its start rule decides between all and none.
    fn unread(&self, name: &Name, rule: Option<&StartRule>) -> u64 {
        let QueueSnapshot { min_offset, max_offset, first_store_ms, last_store_ms, .. } = *self;
        let extent = Extent { min_offset, max_offset, first_store_ms, last_store_ms };
        match (self.offset(name), rule) {
            (None, Some(rule)) if !rule.may_want_any(extent) => 0,
            (offset, _) => self.count_from(offset),
        }
    }

    /// How many retained messages lie at or after `offset`. `None` counts them all.
    fn count_from(&self, offset: Option<QueueOffset>) -> u64 {
        self.max_offset.count_from(offset.unwrap_or_default().max(self.min_offset))
    }
}

/// The members of one group that subscribes to the topic or has an offset in it.
#[derive(Clone, Debug, Default)]
pub struct GroupSnapshot {
    pub is_broadcast: bool,
    /// Its members lease, so they all read every queue.
    pub is_leasing: bool,
    /// The client id and connection of each member that is online.
    pub members: Vec<(Name, ConnectionId)>,
    /// The number of members to show. A gRPC client counts once, however many connections it has.
    pub distinct_members: usize,
    /// The client ids of broadcast members that lost their connection within the grace period. `None` stands for the
    /// members from before a restart of the broker, whose ids are not known.
    pub vanished: Vec<Option<Name>>,
}

/// All that a resize needs to know of a topic's queues and consumers. The coordinator makes one for each decision.
pub struct TopicSnapshot {
    /// One for each opened queue, by id.
    pub queues: Vec<QueueSnapshot>,
    pub groups: BTreeMap<Name, GroupSnapshot>,
    /// The start rule of each reader in these groups that has one.
    pub rules: BTreeMap<Name, StartRule>,
    /// How many more offsets the topic's shards can take.
    pub offset_room: usize,
}

impl TopicSnapshot {
    /// The read count that brings back every retired queue in which an online reader still has messages to consume.
    pub fn read_queues_needed(&self, topic: &Topic) -> u32 {
        let mut online = Vec::new();
        for (name, group) in &self.groups {
            if group.is_broadcast {
                online.extend(group.members.iter().map(|(client, _)| reader::of_member(name, client)));
            } else if !group.members.is_empty() {
                online.push(name.clone());
            }
        }
        let is_needed = |id: &u32| {
            let queue = &self.queues[*id as usize];
            online.iter().any(|name| {
                let Some(rule) = self.rules.get(name) else { return false };
                rule.may_reopen(queue.offset(name).is_some()) && queue.unread(name, Some(rule)) > 0
            })
        };
        (topic.read_queues..topic.opened_queues).rev().find(is_needed).map_or(topic.read_queues, |id| id + 1)
    }
}

fn clustering(snapshot: &TopicSnapshot) -> impl Iterator<Item = (&Name, &GroupSnapshot)> {
    snapshot.groups.iter().filter(|(_, group)| !group.is_broadcast)
}

fn blocker(reason: Reason, group: &Name, member: Option<&Name>, messages: u64) -> Blocker {
    Blocker { reason, group: Some(group.to_string()), member: member.map(Name::to_string), messages }
}
