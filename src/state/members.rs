//! Which clients are members of which consumer group. It is not logged, because clients repeat it in every heartbeat.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Bound;
use std::sync::Arc;
use std::time::{Duration, Instant};

use imbl::{OrdMap, OrdSet};
use serde::Serialize;

use super::reader;
use super::weight::Weight;
use crate::model::Name;

/// A client that has sent no heartbeat for this long is dropped. Clients send one every 30 s.
pub const SILENCE_MAX: Duration = Duration::from_secs(120);

/// Every client that is alive sends a heartbeat within this time of the broker's start, or of losing its connection.
pub const RETURN_WITHIN: Duration = Duration::from_secs(40);

const VANISHED_MAX: usize = 10_000;

/// The members of all consumer groups. A member is one connection's part in one group. The coordinator owns this table
/// and updates it from heartbeats. `P` is the engine's handle to a connection.
#[derive(Debug)]
pub struct Members<P> {
    /// A group without members has no entry.
    groups: BTreeMap<Name, BTreeMap<ConnectionId, Member<P>>>,
    /// One for each member, by connection and group. The shards get a copy in [`super::consumers::Consumers`].
    pub profiles: OrdMap<(ConnectionId, Name), Profile>,
    /// The groups whose members subscribe to different topics. The shards get a copy of this too.
    pub overlapping: OrdSet<Name>,
    /// When each broadcast member *vanished*, or lost its connection without unregistering, by group and client id.
    vanished: BTreeMap<(Name, Name), Instant>,
    /// The groups whose members' subscriptions may differ from the logged ones.
    unsettled: BTreeSet<Name>,
    weight: Weight,
}

impl<P> Default for Members<P> {
    fn default() -> Self {
        let (groups, profiles, overlapping, vanished, unsettled, weight) = Default::default();
        Members { groups, profiles, overlapping, vanished, unsettled, weight }
    }
}

impl<P> Members<P> {
    pub fn of(&self, group: &str) -> impl Iterator<Item = &Member<P>> {
        self.groups.get(group).into_iter().flat_map(BTreeMap::values)
    }

    /// The members as a person counts them. A gRPC client can be here on several connections, since it leaves old ones open or
    /// a load balancer spreads its calls. Only the one that was used last stands for it.
    pub fn distinct(&self, group: &str) -> impl Iterator<Item = &Member<P>> {
        let mut newest = BTreeMap::<&Name, &Member<P>>::new();
        for member in self.of(group).filter(|member| member.software.is_grpc) {
            let held = newest.entry(&member.client_id).or_insert(member);
            if member.last_seen > held.last_seen {
                *held = member;
            }
        }
        self.of(group).filter(|member| !member.software.is_grpc).chain(newest.into_values())
    }

    pub fn has_any(&self, group: &str) -> bool {
        self.groups.contains_key(group)
    }

    /// The groups that have members, from the one after `name` on.
    pub fn groups_after(&self, name: &str) -> impl Iterator<Item = &Name> {
        self.groups.range::<str, _>((Bound::Excluded(name), Bound::Unbounded)).map(|(name, _)| name)
    }

    pub fn get(&self, group: &str, connection: ConnectionId) -> Option<&Member<P>> {
        self.groups.get(group)?.get(&connection)
    }

    /// Whether `member` could join, or replace its earlier self, without the table growing past `bytes_max`.
    pub fn has_room(
        &self,
        group: &str,
        connection: ConnectionId,
        member: &Member<P>,
        bytes_max: usize,
    ) -> bool {
        let before = self.get(group, connection).map_or(0, Member::weight_bytes);
        self.weight.0 - before + member.weight_bytes() <= bytes_max
    }

    /// Adds a member, or replaces it after a heartbeat. Returns whether the group must rebalance, which it must if the
    /// member is new or subscribes to other topics than before.
    pub fn join(&mut self, group: &Name, connection: ConnectionId, member: Member<P>) -> bool {
        let key = (connection, group.clone());
        let profile = member.profile(group);
        // An unchanged table need not be published again.
        if self.profiles.get(&key) != Some(&profile) {
            self.profiles.insert(key, profile);
        }
        let before = self.get(group, connection);
        let is_same =
            before.is_some_and(|old| old.client_id == member.client_id && old.reads_same_topics(&member));
        let old_bytes = before.map_or(0, Member::weight_bytes);
        if before.is_none_or(|old| old.subscriptions != member.subscriptions) {
            self.unsettled.insert(group.clone());
        }
        self.vanished.remove(&(group.clone(), member.client_id.clone()));
        self.weight.remove(old_bytes);
        self.weight.add(member.weight_bytes());
        self.groups.entry(group.clone()).or_default().insert(connection, member);
        if !is_same {
            self.note_overlap(group);
        }
        !is_same
    }

    pub fn leave(&mut self, group: &Name, connection: ConnectionId) -> Option<Member<P>> {
        let members = self.groups.get_mut(group)?;
        let member = members.remove(&connection)?;
        if members.is_empty() {
            self.groups.remove(group);
            self.settle(group);
        } else {
            self.unsettled.insert(group.clone());
        }
        self.profiles.remove(&(connection, group.clone())).expect("every member has a profile");
        self.weight.remove(member.weight_bytes());
        self.note_overlap(group);
        Some(member)
    }

    fn note_overlap(&mut self, group: &Name) {
        let first = self.of(group).next();
        let differ = first.is_some_and(|first| self.of(group).any(|other| !other.reads_same_topics(first)));
        if differ {
            self.overlapping.insert(group.clone());
        } else {
            self.overlapping.remove(group);
        }
    }

    pub fn handle_asked_for_members(&mut self, group: &str, connection: ConnectionId, now: Instant) {
        if let Some(member) = self.groups.get_mut(group).and_then(|members| members.get_mut(&connection)) {
            member.asked_for_members = Some(now);
        }
    }

    /// Notes whether a broadcast member answers when it is asked for its offsets.
    pub fn set_silent(&mut self, group: &Name, connection: ConnectionId, is_silent: bool) {
        let member = self.groups.get_mut(group).and_then(|members| members.get_mut(&connection));
        // A lite pull consumer answers, but names no queue.
        if let Some(member) = member.filter(|member| member.is_silent != is_silent && !member.is_active) {
            member.is_silent = is_silent;
            self.profiles.insert((connection, group.clone()), member.profile(group));
        }
    }

    /// Every member with its connection and group, from the one after `last` on.
    pub fn all_after(
        &self,
        last: Option<&(ConnectionId, Name)>,
    ) -> impl Iterator<Item = (&(ConnectionId, Name), &Member<P>)> + use<'_, P> {
        let start = last.cloned().map_or(Bound::Unbounded, Bound::Excluded);
        self.profiles.range((start, Bound::Unbounded)).map(|(key, _)| (key, &self.groups[&key.1][&key.0]))
    }

    /// Remembers a member that may be back, unless it is here already on another connection.
    pub fn note_vanished(&mut self, group: &Name, client: Name, now: Instant) {
        if self.vanished.len() < VANISHED_MAX && self.of(group).all(|member| member.client_id != client) {
            self.vanished.insert((group.clone(), client), now);
        }
    }

    pub fn vanished(&self, group: &Name) -> impl Iterator<Item = &Name> {
        let from_here = self.vanished.range((group.clone(), Name::default())..);
        from_here.take_while(move |((other, _), _)| other == group).map(|((_, client), _)| client)
    }

    pub fn forget_vanished(&mut self, grace: Duration, now: Instant) {
        self.vanished.retain(|_, at| now - *at < grace);
    }

    pub fn is_unsettled(&self, group: &str) -> bool {
        self.unsettled.contains(group)
    }

    /// Call when the group's logged subscriptions have been deleted, so that its members' are logged again.
    pub fn unsettle(&mut self, group: &Name) {
        if self.groups.contains_key(group) {
            self.unsettled.insert(group.clone());
        }
    }

    /// Call when the group's logged subscriptions agree with its members'.
    pub fn settle(&mut self, group: &str) {
        self.unsettled.remove(group);
    }

    pub fn groups_on(&self, connection: ConnectionId) -> Vec<Name> {
        let from_here = self.profiles.range((connection, Name::default())..).map(|(key, _)| key);
        from_here.take_while(|(other, _)| *other == connection).map(|(_, group)| group.clone()).collect()
    }

    /// The connection and group of each member that has sent no heartbeat for [`SILENCE_MAX`].
    pub fn timed_out(&self, now: Instant) -> Vec<(ConnectionId, Name)> {
        let silent = self.all_after(None).filter(|(_, member)| now - member.last_seen >= SILENCE_MAX);
        silent.map(|(key, _)| key.clone()).collect()
    }

    /// For each topic that any member reads, the subscription with the highest version.
    pub fn subscriptions(&self, group: &str) -> BTreeMap<&str, &Subscription> {
        let mut newest = BTreeMap::<&str, &Subscription>::new();
        for subscription in self.of(group).flat_map(|member| member.subscriptions.iter()) {
            let held = newest.entry(&subscription.topic).or_insert(subscription);
            if subscription.version > held.version {
                *held = subscription;
            }
        }
        newest
    }
}

/// Identifies a client's connection. It is unique among all shards, and is not used again while the broker runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnectionId(pub u64);

/// The language of a client's library, and the version that it announces.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Software {
    pub language: &'static str,
    pub version: i32,
    /// It is a gRPC SDK, which always leases and whose client id no other client has.
    pub is_grpc: bool,
}

/// One consumer in one group, as its last heartbeat describes it. `P` is the engine's handle to its connection.
#[derive(Debug)]
pub struct Member<P> {
    pub session: P,
    pub client_id: Name,
    pub software: Software,
    /// The application pulls messages itself, as a lite pull consumer does. RocketMQ calls that consuming actively.
    pub is_active: bool,
    pub is_broadcast: bool,
    pub subscriptions: Subscriptions,
    pub joined: Instant,
    pub last_seen: Instant,
    /// When it last asked for the list of members on this connection.
    pub asked_for_members: Option<Instant>,
    /// See [`Profile::is_silent`].
    pub is_silent: bool,
}

/// A member's filter on one topic, as its heartbeat states it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Subscription {
    pub topic: Name,
    /// `TAG` or `SQL92`.
    pub kind: Name,
    pub expression: Name,
    /// It rises whenever the member subscribes again.
    pub version: i64,
}

/// What a shard needs to know of one member of a group in order to serve its pulls.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Profile {
    /// Its name as a reader, if it is a broadcast member.
    pub broadcast_reader: Option<Name>,
    /// The application pulls, rather than being called. Such a consumer does not say where it wants to begin.
    pub is_active: bool,
    /// It does not say how far it has consumed, so its pulls must stand in for that.
    pub is_silent: bool,
    /// Sorted by topic.
    pub subscriptions: Arc<[Subscription]>,
}

impl Profile {
    pub fn subscription(&self, topic: &str) -> Option<&Subscription> {
        let index = self.subscriptions.binary_search_by(|it| (*it.topic).cmp(topic)).ok()?;
        Some(&self.subscriptions[index])
    }
}

/// All the subscriptions of one member, with at most one for each topic. A clone is cheap.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Subscriptions {
    /// Sorted by topic.
    list: Arc<[Subscription]>,
    topics_hash: u64,
    /// The member's heartbeats have not listed its subscriptions so far, so these are copied from the group's.
    pub is_guess: bool,
}

impl Subscriptions {
    pub fn new(mut list: Vec<Subscription>, is_guess: bool) -> Subscriptions {
        list.sort_by(|a, b| a.topic.cmp(&b.topic).then(b.version.cmp(&a.version)));
        list.dedup_by(|a, b| a.topic == b.topic);
        let mut hasher = DefaultHasher::new();
        for subscription in &list {
            subscription.topic.hash(&mut hasher);
        }
        Subscriptions { list: list.into(), topics_hash: hasher.finish(), is_guess }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Subscription> {
        self.list.iter()
    }

    pub fn is_empty(&self) -> bool {
        self.list.is_empty()
    }

    pub fn has_topic(&self, topic: &str) -> bool {
        self.list.binary_search_by(|it| (*it.topic).cmp(topic)).is_ok()
    }
}

impl<P> Member<P> {
    pub fn reads_same_topics(&self, other: &Member<P>) -> bool {
        self.subscriptions.topics_hash == other.subscriptions.topics_hash
    }

    /// Its name as a reader, if it is a broadcast member.
    pub fn broadcast_reader(&self, group: &str) -> Option<Name> {
        self.is_broadcast.then(|| reader::of_member(group, &self.client_id))
    }

    fn weight_bytes(&self) -> usize {
        let text = self.subscriptions.iter().map(|s| 192 + s.topic.len() + s.expression.len());
        768 + self.client_id.len() + text.sum::<usize>()
    }

    fn profile(&self, group: &str) -> Profile {
        let Member { is_active, is_silent, subscriptions: own, .. } = self;
        let subscriptions = if own.is_guess { Arc::default() } else { own.list.clone() };
        let broadcast_reader = self.broadcast_reader(group);
        Profile { broadcast_reader, is_active: *is_active, is_silent: *is_silent, subscriptions }
    }
}
