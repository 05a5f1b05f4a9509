//! What the shards know of the consumer groups.
//!
//! The coordinator publishes it as soon as it has decided, without waiting for the log. So consumers can join, change
//! their filters and read while the disk is full or the log has failed.

use imbl::{OrdMap, OrdSet};

use super::Catalog;
use super::change::Origin;
use super::members::{ConnectionId, Profile};
use crate::model::Name;

/// An immutable snapshot of the groups and their members. Pulls and offset requests read it on every shard. A clone
/// shares its structure.
#[derive(Clone, Debug, Default)]
pub struct Consumers {
    /// The coordinator's own catalog, which has changes that are not committed yet. Use it for groups, subscriptions,
    /// origins and namespaces. Topics must be looked up in the committed catalog.
    pub tentative: Catalog,
    /// The members, by connection and group.
    pub profiles: OrdMap<(ConnectionId, Name), Profile>,
    /// The groups whose members subscribe to different topics, so that two members can hold the same queue.
    pub overlapping: OrdSet<Name>,
    /// By topic and reader: origins that are not final, because the topic's other brokers have yet to answer.
    pub provisional: OrdMap<(Name, Name), Origin>,
}

impl Consumers {
    pub fn profile(&self, connection: ConnectionId, group: &Name) -> Option<&Profile> {
        self.profiles.get(&(connection, group.clone()))
    }

    /// The name and the profile of each broadcast member on a connection.
    pub fn broadcast_members_on(&self, connection: ConnectionId) -> impl Iterator<Item = (&Name, &Profile)> {
        let from_here = self.profiles.range((connection, Name::default())..);
        let profiles = from_here.take_while(move |((other, _), _)| *other == connection);
        profiles.filter_map(|(_, profile)| Some((profile.broadcast_reader.as_ref()?, profile)))
    }

    pub fn is_provisional(&self, topic: &Name, reader: &Name) -> bool {
        self.provisional.contains_key(&(topic.clone(), reader.clone()))
    }
}
