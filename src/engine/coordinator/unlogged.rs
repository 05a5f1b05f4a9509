//! Changes to the catalog that take effect at once and are logged as soon as the log takes them.
//!
//! What consumers tell the broker is of this kind. They must be able to join, subscribe and lock while the disk is
//! full or the log has failed, since only their reading can empty the backlog, and while a cluster of mixed versions
//! cannot raise its format level.

use std::collections::BTreeMap;

use crate::log::{QueueKey, TopicId};
use crate::model::Name;
use crate::state::change::{
    CatalogChange, Lock, MixedFilters, NamespaceClaim, OriginChange, Presence, Resource, SubscriptionChange,
};
use crate::state::{Catalog, reader};

/// The items that differ between the tentative catalog and the log, each with what the log says of it. Every such
/// item exists in that catalog or in the committed one, so the limit on catalogs bounds this table too.
pub type Unlogged = BTreeMap<Item, Option<CatalogChange>>;

/// Names one item of the catalog. Items are logged in this order: a group before what belongs to it, and format
/// level 1 before level 2.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Item {
    Group(Name),
    Subscription { group: Name, topic: Name },
    Lock(QueueKey, Name),
    Origin { topic: Name, reader: Name },
    MixedFilters { group: Name, topic: Name },
    Presence(Name),
    Namespace(Resource),
}

impl Item {
    pub fn of(topic: TopicId, change: &CatalogChange) -> Item {
        match change.clone() {
            CatalogChange::Group(group) => Item::Group(group.name),
            CatalogChange::Subscription(SubscriptionChange { group, topic, .. }) => {
                Item::Subscription { group, topic }
            }
            CatalogChange::Lock(Lock { queue, group, .. }) => Item::Lock(QueueKey { topic, queue }, group),
            CatalogChange::Origin(OriginChange { topic, reader, .. }) => Item::Origin { topic, reader },
            CatalogChange::MixedFilters(MixedFilters { group, topic, .. }) => {
                Item::MixedFilters { group, topic }
            }
            CatalogChange::Presence(presence) => Item::Presence(presence.group),
            CatalogChange::Namespace(claim) => Item::Namespace(claim.resource),
            other => unreachable!("{other:?} must be logged before it takes effect"),
        }
    }

    /// The record that states the item as `catalog` has it. Some items have no record for their absence.
    pub fn record(&self, catalog: &Catalog) -> Option<CatalogChange> {
        Some(match self.clone() {
            Item::Group(name) => CatalogChange::Group(catalog.group(&name)?.settings.clone()),
            Item::Subscription { group, topic } => {
                let subscription = catalog.subscription(&group, &topic).map(|it| it.subscription.clone());
                CatalogChange::Subscription(SubscriptionChange { group, topic, subscription })
            }
            Item::Lock(key, group) => {
                let holder = catalog.locks().get(&(key, group.clone())).cloned();
                CatalogChange::Lock(Lock { queue: key.queue, group, holder })
            }
            Item::Origin { topic, reader } => {
                CatalogChange::Origin(OriginChange { origin: catalog.origin(&topic, &reader), topic, reader })
            }
            Item::MixedFilters { group, topic } => {
                let filters = catalog.mixed(&group, &topic).map(|it| it.texts.clone()).unwrap_or_default();
                CatalogChange::MixedFilters(MixedFilters { group, topic, filters })
            }
            Item::Presence(group) => {
                let has_members = catalog.group(&group).is_some_and(|it| it.has_members);
                CatalogChange::Presence(Presence { group, has_members })
            }
            Item::Namespace(resource) => {
                let namespace = catalog.namespace(&resource)?.clone();
                CatalogChange::Namespace(NamespaceClaim { resource, namespace })
            }
        })
    }

    pub fn topic_id(&self) -> TopicId {
        if let Item::Lock(key, _) = self { key.topic } else { TopicId::NONE }
    }

    /// Whether it goes when this group is deleted.
    pub fn belongs_to(&self, name: &str) -> bool {
        match self {
            Item::Group(group)
            | Item::Subscription { group, .. }
            | Item::MixedFilters { group, .. }
            | Item::Presence(group)
            | Item::Namespace(Resource::Group(group)) => **group == *name,
            Item::Origin { reader, .. } => reader::group(reader) == name,
            Item::Lock(..) | Item::Namespace(Resource::Topic(_)) => false,
        }
    }
}
