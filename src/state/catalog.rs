//! Topics, groups, subscriptions, locks and epochs: all that no single queue owns.
//!
//! It has one writer. A clone shares its structure and costs next to nothing, so the other shards get snapshots.

use std::sync::Arc;

use imbl::{HashMap, OrdMap, OrdSet, Vector};

use super::change::{
    CatalogChange, FORMAT_LEVEL, FilterText, Group, GroupRules, Lock, MixedFilters, NamespaceClaim, Origin,
    OriginChange, Presence, Resource, Subscription, SubscriptionChange, TopicLabels,
};
use super::effort::Effort;
use super::filter::{Filter, LazyFilter};
use super::reader;
use super::topic::Topic;
use crate::log::{ApplyError, Epoch, Position, QueueKey, TopicId};
use crate::model::topic_status::Phase;
use crate::model::{Name, RequestError};

/// Estimates of the memory that an item costs, here and wherever else it leaves a trace.
const ITEM_BYTES: usize = 512;
const QUEUE_BYTES: usize = 256;

#[derive(Clone, Debug, Default)]
pub struct Catalog {
    /// Only the topics that are served.
    ids: HashMap<Name, (TopicId, Arc<Topic>)>,
    topics: OrdMap<TopicId, Arc<Topic>>,
    deleting: OrdMap<TopicId, Arc<Topic>>,
    resizing: OrdSet<TopicId>,
    labels: OrdMap<TopicId, TopicLabels>,
    last_topic_number: u32,
    groups: OrdMap<Name, GroupEntry>,
    locks: OrdMap<(QueueKey, Name), Name>,
    /// By topic and reader.
    origins: OrdMap<(Name, Name), Origin>,
    namespaces: OrdMap<Resource, Name>,
    epochs: Vector<Epoch>,
    format_level: u32,
    log_start: Position,
    weight_bytes: usize,
}

#[derive(Clone, Debug)]
pub struct GroupEntry {
    pub settings: Group,
    pub rules: GroupRules,
    pub subscriptions: Arc<OrdMap<Name, Arc<Subscribed>>>,
    pub has_members: bool,
    /// By topic. Only the topics on which the members' filters differ, or did so lately, have an entry.
    pub mixed: Arc<OrdMap<Name, Arc<Mixed>>>,
}

/// The different filters that a group's members have on one topic.
#[derive(Debug)]
pub struct Mixed {
    pub texts: Vec<FilterText>,
    /// One for each text.
    filters: Vec<LazyFilter>,
}

#[derive(Debug)]
pub struct Subscribed {
    pub subscription: Subscription,
    filter: LazyFilter,
}

impl Mixed {
    /// The filter of the text with this index.
    pub fn filter(&self, index: usize, effort: &mut Effort) -> &Result<Filter, RequestError> {
        self.filters[index].get(&self.texts[index].kind, &self.texts[index].expression, effort)
    }
}

impl Subscribed {
    pub fn filter(&self, effort: &mut Effort) -> &Result<Filter, RequestError> {
        self.filter.get(&self.subscription.kind, &self.subscription.expression, effort)
    }
}

impl Catalog {
    pub fn topic(&self, name: &str) -> Option<(TopicId, &Arc<Topic>)> {
        self.ids.get(name).map(|(id, topic)| (*id, topic))
    }

    /// `None` once the topic is being deleted.
    pub fn topic_by_id(&self, id: TopicId) -> Option<&Arc<Topic>> {
        self.topics.get(&id)
    }

    pub fn topics(&self) -> impl Iterator<Item = (TopicId, &Arc<Topic>)> {
        self.topics.iter().map(|(id, topic)| (*id, topic))
    }

    pub fn deleting(&self) -> &OrdMap<TopicId, Arc<Topic>> {
        &self.deleting
    }

    /// The topics that have not reached their target.
    pub fn resizing(&self) -> impl Iterator<Item = TopicId> {
        self.resizing.iter().copied()
    }

    pub fn next_topic_id(&self, is_ordered: bool) -> Option<TopicId> {
        TopicId::new(self.last_topic_number + 1, is_ordered)
    }

    pub fn subscribers(&self, topic: &str) -> impl Iterator<Item = &Group> {
        self.groups
            .values()
            .filter(move |group| group.subscriptions.contains_key(topic))
            .map(|group| &group.settings)
    }

    pub fn group(&self, name: &str) -> Option<&GroupEntry> {
        self.groups.get(name)
    }

    pub fn groups(&self) -> impl Iterator<Item = &GroupEntry> {
        self.groups.values()
    }

    /// How often a group's message is retried, unless its consumer says otherwise.
    pub fn retries_max(&self, group: &str) -> i32 {
        self.group(group).map_or(GroupRules::RETRIES_DEFAULT, |group| group.rules.retries_max)
    }

    pub fn labels(&self, id: TopicId) -> TopicLabels {
        self.labels.get(&id).cloned().unwrap_or_default()
    }

    pub fn subscription(&self, group: &str, topic: &str) -> Option<&Arc<Subscribed>> {
        self.groups.get(group)?.subscriptions.get(topic)
    }

    /// The holder of each lock, by queue and group.
    pub fn locks(&self) -> &OrdMap<(QueueKey, Name), Name> {
        &self.locks
    }

    pub fn mixed(&self, group: &str, topic: &str) -> Option<&Arc<Mixed>> {
        self.groups.get(group)?.mixed.get(topic)
    }

    pub fn origin(&self, topic: &Name, reader: &Name) -> Option<Origin> {
        self.origins.get(&(topic.clone(), reader.clone())).copied()
    }

    /// By topic and reader.
    pub fn origins(&self) -> &OrdMap<(Name, Name), Origin> {
        &self.origins
    }

    /// The readers that are known on a topic, from the name `first` on.
    pub fn origins_on(&self, topic: &Name, first: &Name) -> impl Iterator<Item = (&Name, &Origin)> + use<'_> {
        let (from_here, topic) = (self.origins.range((topic.clone(), first.clone())..), topic.clone());
        from_here
            .take_while(move |((other, _), _)| *other == topic)
            .map(|((_, reader), origin)| (reader, origin))
    }

    pub fn namespace(&self, resource: &Resource) -> Option<&Name> {
        self.namespaces.get(resource)
    }

    /// Those that reach into the retained log, oldest first.
    pub fn epochs(&self) -> Vec<Epoch> {
        self.epochs.iter().copied().collect()
    }

    pub fn format_level(&self) -> u32 {
        self.format_level
    }

    pub fn log_start(&self) -> Position {
        self.log_start
    }

    pub fn weight_bytes(&self) -> usize {
        self.weight_bytes
    }

    pub fn apply(&mut self, id: TopicId, change: CatalogChange) -> Result<(), ApplyError> {
        let (added, removed) = match change {
            CatalogChange::Epoch(epoch) => {
                self.epochs.push_back(epoch);
                (0, 0)
            }
            CatalogChange::Void(()) => (0, 0),
            CatalogChange::FormatLevel(level) if level > FORMAT_LEVEL => {
                return Err(ApplyError::Unknown(format!("format level {level}")));
            }
            CatalogChange::FormatLevel(level) => {
                self.format_level = level;
                (0, 0)
            }
            CatalogChange::LogStart(start) => {
                self.log_start = start;
                while self.epochs.get(1).is_some_and(|second| second.start <= start) {
                    self.epochs.pop_front();
                }
                (0, 0)
            }
            CatalogChange::Topic(topic) if !topic.is_sound() || id.number() == 0 => {
                return Err(ApplyError::Invalid("a topic has an impossible id or queue counts".into()));
            }
            CatalogChange::Topic(topic) => {
                let topic = Arc::new(topic);
                if topic.phase() == Phase::Steady {
                    self.resizing.remove(&id)
                } else {
                    self.resizing.insert(id)
                };
                self.last_topic_number = self.last_topic_number.max(id.number());
                self.ids.insert(topic.name.clone(), (id, topic.clone()));
                (topic_weight(&topic), self.topics.insert(id, topic).map_or(0, |old| topic_weight(&old)))
            }
            CatalogChange::TopicDeleting(()) => {
                let topic = self.topics.remove(&id).ok_or_else(|| unknown("topic"))?;
                self.ids.remove(&topic.name);
                self.resizing.remove(&id);
                self.labels.remove(&id);
                let removed = self.forget_topic(&topic.name);
                self.deleting.insert(id, topic);
                (0, removed)
            }
            CatalogChange::TopicDeleted(()) => {
                self.last_topic_number = self.last_topic_number.max(id.number());
                (0, self.deleting.remove(&id).map_or(0, |old| topic_weight(&old)))
            }
            CatalogChange::TopicLabels(labels) => {
                self.labels.insert(id, labels);
                (0, 0)
            }
            CatalogChange::Group(settings) => match self.groups.get_mut(&settings.name) {
                Some(known) => {
                    known.settings = settings;
                    (0, 0)
                }
                None => {
                    let (name, subscriptions) = (settings.name.clone(), Arc::default());
                    let rules = GroupRules::default_for(name.clone());
                    let (has_members, mixed) = Default::default();
                    self.groups
                        .insert(name, GroupEntry { settings, rules, subscriptions, has_members, mixed });
                    (2 * ITEM_BYTES, 0)
                }
            },
            CatalogChange::GroupRules(rules) => {
                self.groups.get_mut(&rules.group).ok_or_else(|| unknown("group"))?.rules = rules.clone();
                (0, 0)
            }
            CatalogChange::GroupDeleted(name) => (0, self.forget_group(name)?),
            CatalogChange::Origin(OriginChange { topic, reader, origin }) => {
                let (key, weight) = ((topic, reader.clone()), origin_weight(&reader));
                let old = match origin {
                    Some(origin) => self.origins.insert(key, origin),
                    None => self.origins.remove(&key),
                };
                (origin.map_or(0, |_| weight), old.map_or(0, |_| weight))
            }
            CatalogChange::MixedFilters(change) => self.apply_mixed_filters(change),
            CatalogChange::Presence(Presence { group, has_members }) => {
                // A repair may have lost the group's own record.
                if let Some(group) = self.groups.get_mut(&group) {
                    group.has_members = has_members;
                }
                (0, 0)
            }
            CatalogChange::Namespace(NamespaceClaim { resource, namespace }) => {
                (ITEM_BYTES, self.namespaces.insert(resource, namespace).map_or(0, |_| ITEM_BYTES))
            }
            CatalogChange::Subscription(change) => self.apply_subscription(change)?,
            CatalogChange::Lock(Lock { queue, group, holder }) => {
                let key = (QueueKey { topic: id, queue }, group);
                let weight =
                    |holder: &Option<Name>| holder.as_ref().map_or(0, |holder| ITEM_BYTES + holder.len());
                let old = self.locks.remove(&key);
                self.locks.extend(holder.clone().map(|holder| (key, holder)));
                (weight(&holder), weight(&old))
            }
        };
        self.weight_bytes = self.weight_bytes + added - removed;
        Ok(())
    }

    /// Returns the weight added and the weight removed.
    fn apply_subscription(&mut self, change: SubscriptionChange) -> Result<(usize, usize), ApplyError> {
        let group = self.groups.get_mut(&change.group).ok_or_else(|| unknown("group"))?;
        let subscriptions = Arc::make_mut(&mut group.subscriptions);

        let removed =
            subscriptions.remove(&change.topic).map_or(0, |old| subscription_weight(&old.subscription));
        let Some(subscription) = change.subscription else { return Ok((0, removed)) };
        let (added, filter) = (subscription_weight(&subscription), LazyFilter::default());
        subscriptions.insert(change.topic, Arc::new(Subscribed { subscription, filter }));
        Ok((added, removed))
    }

    /// Returns the weight added and the weight removed.
    fn apply_mixed_filters(
        &mut self,
        MixedFilters { group, topic, filters: texts }: MixedFilters,
    ) -> (usize, usize) {
        let Some(group) = self.groups.get_mut(&group) else { return (0, 0) };
        let table = Arc::make_mut(&mut group.mixed);
        let removed = table.remove(&topic).map_or(0, |old| mixed_weight(&old));
        if texts.is_empty() {
            return (0, removed);
        }
        let filters = texts.iter().map(|_| LazyFilter::default()).collect();
        let mixed = Mixed { texts, filters };
        let added = mixed_weight(&mixed);
        table.insert(topic, Arc::new(mixed));
        (added, removed)
    }

    /// Removes what a deleted topic leaves behind, and returns its weight. A reader that still subscribes keeps its
    /// origin, because it is owed all of a new topic of that name.
    fn forget_topic(&mut self, topic: &Name) -> usize {
        let mut removed = self.namespaces.remove(&Resource::Topic(topic.clone())).map_or(0, |_| ITEM_BYTES);
        let readers: Vec<_> =
            self.origins_on(topic, &Name::default()).map(|(reader, _)| reader.clone()).collect();
        for name in readers {
            if self.subscription(reader::group(&name), topic).is_none() {
                removed += origin_weight(&name);
                self.origins.remove(&(topic.clone(), name));
            }
        }
        removed
    }

    /// Removes a group with all that it has, and returns the weight of that.
    fn forget_group(&mut self, name: Name) -> Result<usize, ApplyError> {
        let group = self.groups.remove(&name).ok_or_else(|| unknown("group"))?;
        let mut removed = 2 * ITEM_BYTES;
        removed +=
            group.subscriptions.values().map(|it| subscription_weight(&it.subscription)).sum::<usize>();
        removed += group.mixed.values().map(|it| mixed_weight(it)).sum::<usize>();
        let origins: Vec<_> =
            self.origins.keys().filter(|(_, it)| *reader::group(it) == *name).cloned().collect();
        for key in origins {
            removed += origin_weight(&key.1);
            self.origins.remove(&key);
        }
        removed += self.namespaces.remove(&Resource::Group(name)).map_or(0, |_| ITEM_BYTES);
        Ok(removed)
    }

    /// Appends the records that build this catalog from an empty one.
    pub fn snapshot(&self, out: &mut Vec<u8>) {
        let mut put = |id, change: CatalogChange| change.encode(id, out);
        put(TopicId::NONE, CatalogChange::FormatLevel(self.format_level));
        put(TopicId::NONE, CatalogChange::LogStart(self.log_start));
        self.epochs.iter().for_each(|epoch| put(TopicId::NONE, CatalogChange::Epoch(*epoch)));
        put(TopicId(self.last_topic_number), CatalogChange::TopicDeleted(()));
        // These come first, because a served topic may have taken over the name of one.
        for (&id, topic) in &self.deleting {
            put(id, CatalogChange::Topic(Topic::clone(topic)));
            put(id, CatalogChange::TopicDeleting(()));
        }
        self.topics().for_each(|(id, topic)| put(id, CatalogChange::Topic(Topic::clone(topic))));
        self.labels.iter().for_each(|(&id, labels)| put(id, CatalogChange::TopicLabels(labels.clone())));
        for (group, entry) in &self.groups {
            put(TopicId::NONE, CatalogChange::Group(entry.settings.clone()));
            put(TopicId::NONE, CatalogChange::GroupRules(entry.rules.clone()));
            for (topic, subscribed) in entry.subscriptions.iter() {
                let subscription = Some(subscribed.subscription.clone());
                let change = SubscriptionChange { group: group.clone(), topic: topic.clone(), subscription };
                put(TopicId::NONE, CatalogChange::Subscription(change));
            }
            for (topic, mixed) in entry.mixed.iter() {
                let change =
                    MixedFilters { group: group.clone(), topic: topic.clone(), filters: mixed.texts.clone() };
                put(TopicId::NONE, CatalogChange::MixedFilters(change));
            }
            if entry.has_members {
                put(
                    TopicId::NONE,
                    CatalogChange::Presence(Presence { group: group.clone(), has_members: true }),
                );
            }
        }
        for ((topic, reader), origin) in &self.origins {
            let change = OriginChange { topic: topic.clone(), reader: reader.clone(), origin: Some(*origin) };
            put(TopicId::NONE, CatalogChange::Origin(change));
        }
        for (resource, namespace) in &self.namespaces {
            let claim = NamespaceClaim { resource: resource.clone(), namespace: namespace.clone() };
            put(TopicId::NONE, CatalogChange::Namespace(claim));
        }
        for ((key, group), holder) in &self.locks {
            let lock = Lock { queue: key.queue, group: group.clone(), holder: Some(holder.clone()) };
            put(key.topic, CatalogChange::Lock(lock));
        }
    }
}

fn subscription_weight(subscription: &Subscription) -> usize {
    ITEM_BYTES + Filter::weight_bytes(&subscription.kind, &subscription.expression)
}

fn mixed_weight(mixed: &Mixed) -> usize {
    mixed.texts.iter().map(|text| ITEM_BYTES + Filter::weight_bytes(&text.kind, &text.expression)).sum()
}

fn origin_weight(reader: &str) -> usize {
    ITEM_BYTES / 2 + reader.len()
}

fn topic_weight(topic: &Topic) -> usize {
    ITEM_BYTES + QUEUE_BYTES * topic.opened_queues.max(topic.target.read_queues) as usize
}

fn unknown(what: &str) -> ApplyError {
    ApplyError::Invalid(format!("a record names a {what} that does not exist"))
}
