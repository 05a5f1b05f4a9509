//! Which clients are in which consumer group. It is not logged: clients repeat it in every heartbeat.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::time::{Duration, Instant};

use super::Name;
use crate::wire::header::Language;
use crate::wire::heartbeat::Subscription;

/// Clients send a heartbeat every 30 s.
pub const SILENCE_MAX: Duration = Duration::from_secs(120);

const VANISHED_MAX: usize = 10_000;

/// Names a connection among all shards.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnectionId(pub u64);

/// What a client is written in, and the release that it announces.
#[derive(Clone, Copy, Debug)]
pub struct Software {
    pub language: Language,
    pub version: i32,
}

/// `P` is a way to reach the member.
#[derive(Debug)]
pub struct Member<P> {
    pub peer: P,
    pub client_id: Name,
    pub software: Software,
    /// The application pulls, rather than being called.
    pub is_active: bool,
    pub subscriptions: Vec<Subscription>,
    pub joined: Instant,
    pub last_seen: Instant,
}

impl<P> Member<P> {
    fn weight_bytes(&self) -> usize {
        let text = self.subscriptions.iter().map(|s| 192 + s.topic.len() + s.sub_string.len());
        768 + self.client_id.len() + text.sum::<usize>()
    }

    fn topics(&self) -> BTreeSet<&str> {
        self.subscriptions.iter().map(|subscription| &*subscription.topic).collect()
    }
}

#[derive(Debug)]
pub struct Members<P> {
    groups: BTreeMap<Name, BTreeMap<ConnectionId, Member<P>>>,
    by_connection: BTreeSet<(ConnectionId, Name)>,
    /// When each broadcast member left without a goodbye, by group and client.
    vanished: BTreeMap<(Name, Name), Instant>,
    /// Groups whose members' subscriptions may differ from the logged ones.
    unsettled: BTreeSet<Name>,
    weight_bytes: usize,
}

impl<P> Default for Members<P> {
    fn default() -> Self {
        Members {
            groups: BTreeMap::new(),
            by_connection: BTreeSet::new(),
            vanished: BTreeMap::new(),
            unsettled: BTreeSet::new(),
            weight_bytes: 0,
        }
    }
}

impl<P> Members<P> {
    pub fn of(&self, group: &str) -> impl Iterator<Item = &Member<P>> {
        self.groups.get(group).into_iter().flat_map(BTreeMap::values)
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
        self.weight_bytes - before + member.weight_bytes() <= bytes_max
    }

    /// Returns whether the group must rebalance: the member is new, or reads other topics than before.
    pub fn join(&mut self, group: &Name, connection: ConnectionId, member: Member<P>) -> bool {
        let was_settled = !self.is_unsettled(group);
        let before = self.leave(group, connection);
        if was_settled && before.as_ref().is_some_and(|old| old.subscriptions == member.subscriptions) {
            self.settle(group);
        } else {
            self.unsettled.insert(group.clone());
        }
        let is_same =
            before.is_some_and(|old| old.client_id == member.client_id && old.topics() == member.topics());
        self.vanished.remove(&(group.clone(), member.client_id.clone()));
        self.weight_bytes += member.weight_bytes();
        self.by_connection.insert((connection, group.clone()));
        self.groups.entry(group.clone()).or_default().insert(connection, member);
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
        self.by_connection.remove(&(connection, group.clone()));
        self.weight_bytes -= member.weight_bytes();
        Some(member)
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

    /// Call when the group's logged subscriptions have gone.
    pub fn unsettle(&mut self, group: &Name) {
        if self.groups.contains_key(group) {
            self.unsettled.insert(group.clone());
        }
    }

    pub fn settle(&mut self, group: &str) {
        self.unsettled.remove(group);
    }

    pub fn groups_on(&self, connection: ConnectionId) -> Vec<Name> {
        let from_here = self.by_connection.range((connection, Name::default())..);
        from_here.take_while(|(other, _)| *other == connection).map(|(_, group)| group.clone()).collect()
    }

    pub fn silent(&self, now: Instant) -> Vec<(ConnectionId, Name)> {
        let is_silent = |member: &Member<P>| now - member.last_seen >= SILENCE_MAX;
        let all = self.by_connection.iter();
        all.filter(|(connection, group)| self.get(group, *connection).is_some_and(is_silent))
            .cloned()
            .collect()
    }

    /// For each topic that any member reads, the subscription with the highest version.
    pub fn subscriptions(&self, group: &str) -> BTreeMap<&str, &Subscription> {
        let mut newest = BTreeMap::<&str, &Subscription>::new();
        for subscription in self.of(group).flat_map(|member| &member.subscriptions) {
            let held = newest.entry(&subscription.topic).or_insert(subscription);
            if subscription.sub_version > held.sub_version {
                *held = subscription;
            }
        }
        newest
    }
}
