//! The catalog: topics, groups, subscriptions, origins, locks and epochs. It is all the logged state that belongs
//! neither to one queue nor to the pending messages.

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use imbl::{HashMap, OrdMap, OrdSet, Vector};

use super::change::{
    CatalogChange, ConsumeMode, FORMAT_LEVEL, FilterText, Group, GroupRules, Lock, LoggedSubscription,
    MixedFilters, NamespaceClaim, Origin, OriginChange, Presence, Resource, RetryPolicyChange,
    SubscriptionChange, TopicLabels,
};
use super::effort::Effort;
use super::filter::Filter;
use super::reader;
use super::tenants::Tenants;
use super::topic::Topic;
use super::weight::Weight;
use crate::log::tier::Extent;
use crate::log::{ApplyError, Epoch, Position, QueueKey, RetentionLimits, TopicId, TopicRetentions};
use crate::model::broker::{BrokerSettings, Migration, MigrationPhase};
use crate::model::queue::PERM_INHERIT;
use crate::model::{Name, Phase, Queues, RequestError, RetryPolicy};

/// Estimates of the memory that one item and one queue cost, here and in the rest of the broker.
const ITEM_BYTES: usize = 512;
const QUEUE_BYTES: usize = 256;
const GROUP_BYTES: usize = 2 * ITEM_BYTES;

/// The broker's metadata. Only [`Catalog::apply`] changes it, and every topic in it has valid queue counts.
///
/// The coordinator is its only writer. A clone shares its structure and costs next to nothing, so the other shards read
/// immutable snapshots.
#[derive(Clone, Debug, Default)]
pub struct Catalog {
    /// `ids` and `topics` hold the same topics: those that are served.
    ids: HashMap<Name, (TopicId, Arc<Topic>)>,
    topics: OrdMap<TopicId, Arc<Topic>>,
    /// The topics that are no longer served, and whose queues do not all have a tombstone yet.
    deleting: OrdMap<TopicId, Arc<Topic>>,
    resizing: OrdSet<TopicId>,
    labels: OrdMap<TopicId, TopicLabels>,
    retentions: TopicRetentions,
    /// Topic ids are never used twice.
    last_topic_number: u32,
    groups: OrdMap<Name, GroupEntry>,
    /// The client id of each lock's holder, by queue and group.
    locks: OrdMap<(QueueKey, Name), Name>,
    /// By topic and reader.
    origins: OrdMap<(Name, Name), Origin>,
    namespaces: OrdMap<Resource, Name>,
    tenants: Tenants,
    settings: BrokerSettings,
    migration: Option<Arc<Migration>>,
    epochs: Vector<Epoch>,
    format_level: u32,
    log_start: Position,
    tier: Arc<Extent>,
    weight: Weight,
}

/// All that the catalog holds of one consumer group, apart from its origins and locks.
#[derive(Clone, Debug)]
pub struct GroupEntry {
    pub settings: Group,
    pub rules: GroupRules,
    /// By topic name.
    pub subscriptions: Arc<OrdMap<Name, Arc<Subscribed>>>,
    pub has_members: bool,
    /// By topic. Only the topics on which the members' filters differ, or did so lately, have an entry.
    pub mixed: Arc<OrdMap<Name, Arc<Mixed>>>,
    /// The topics on which the members that ask the broker for their queues are told to use leases.
    pub leased_topics: Arc<OrdSet<Name>>,
    pub retry_policy: Option<Arc<RetryPolicy>>,
}

/// The different filters that the members of one group have on one topic, as in a rolling deployment. Pulls use them to
/// find the messages that another member wants.
#[derive(Debug)]
pub struct Mixed {
    pub texts: Vec<FilterText>,
    /// One for each text.
    filters: Vec<LazyFilter>,
}

/// A group's logged subscription to one topic, with its filter, which is parsed when a pull first needs it.
#[derive(Debug)]
pub struct Subscribed {
    pub subscription: LoggedSubscription,
    filter: LazyFilter,
}

/// A filter that is parsed when a pull first needs it, because one heartbeat can bring megabytes of filters.
type LazyFilter = OnceLock<Result<Filter, RequestError>>;

impl Mixed {
    /// The filter of the text with this index.
    pub fn filter(&self, index: usize, effort: &mut Effort) -> &Result<Filter, RequestError> {
        let FilterText { kind, expression } = &self.texts[index];
        self.filters[index].get_or_init(|| Filter::parse_counted(kind, expression, effort))
    }

    fn weight(&self) -> usize {
        self.texts.iter().map(|it| ITEM_BYTES + Filter::weight_bytes(&it.kind, &it.expression)).sum()
    }
}

impl Subscribed {
    pub fn filter(&self, effort: &mut Effort) -> &Result<Filter, RequestError> {
        let LoggedSubscription { kind, expression, .. } = &self.subscription;
        self.filter.get_or_init(|| Filter::parse_counted(kind, expression, effort))
    }

    fn weight(&self) -> usize {
        ITEM_BYTES + Filter::weight_bytes(&self.subscription.kind, &self.subscription.expression)
    }
}

impl Catalog {
    pub fn topic(&self, name: &str) -> Option<(TopicId, &Arc<Topic>)> {
        self.ids.get(name).map(|(id, topic)| (*id, topic))
    }

    /// The same, for a request that fails without the topic.
    pub fn find_topic(&self, name: &str) -> Result<(TopicId, &Arc<Topic>), RequestError> {
        self.topic(name).ok_or_else(|| RequestError::no_topic(name))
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

    /// The topics that have not reached their target queue counts.
    pub fn resizing(&self) -> impl Iterator<Item = TopicId> {
        self.resizing.iter().copied()
    }

    pub fn next_topic_id(&self, is_ordered: bool) -> Option<TopicId> {
        TopicId::new(self.last_topic_number + 1, is_ordered)
    }

    pub fn subscribers(&self, topic: &str) -> impl Iterator<Item = &Group> {
        self.groups().filter(move |it| it.subscriptions.contains_key(topic)).map(|it| &it.settings)
    }

    /// The topics that a group subscribes to. A broadcast group has no offset in any, so it counts as having none.
    pub fn subscribed_topics(&self, group: &str) -> BTreeSet<TopicId> {
        let known = self.group(group).filter(|group| !group.settings.is_broadcast);
        let names = known.iter().flat_map(|group| group.subscriptions.keys());
        names.filter_map(|name| self.topic(name)).map(|(id, _)| id).collect()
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

    /// The readers that have an origin on a topic, from the name `first` on.
    pub fn origins_on(&self, topic: &Name, first: &Name) -> impl Iterator<Item = (&Name, &Origin)> + use<'_> {
        let from_here = self.origins.range((topic.clone(), first.clone())..);
        let topic = topic.clone();
        from_here.take_while(move |(key, _)| key.0 == topic).map(|((_, reader), origin)| (reader, origin))
    }

    pub fn namespace(&self, resource: &Resource) -> Option<&Name> {
        self.namespaces.get(resource)
    }

    pub fn tenants(&self) -> &Tenants {
        &self.tenants
    }

    pub fn settings(&self) -> BrokerSettings {
        self.settings
    }

    /// The limits that hold where the options say `configured`.
    pub fn retention(&self, configured: RetentionLimits) -> RetentionLimits {
        let bytes = self.settings.retention_bytes.or(configured.bytes).filter(|&bytes| bytes < u64::MAX);
        RetentionLimits {
            age: self.settings.retention_ms.map_or(configured.age, Duration::from_millis),
            bytes,
        }
    }

    pub fn topic_retentions(&self) -> &TopicRetentions {
        &self.retentions
    }

    pub fn tier(&self) -> &Arc<Extent> {
        &self.tier
    }

    /// What the route shows of these queues, given the permission of the whole broker.
    pub fn limit_offer(&self, queues: Queues) -> Queues {
        Queues { perm: queues.perm & (self.settings.perm | PERM_INHERIT), ..queues }
    }

    /// `None` unless this broker has taken over from RocketMQ, or has begun to.
    pub fn migration(&self) -> Option<&Migration> {
        self.migration.as_deref()
    }

    pub fn migration_phase(&self) -> Option<MigrationPhase> {
        self.migration().map(|migration| migration.phase)
    }

    /// The epochs that reach into the retained log, oldest first.
    pub fn epochs(&self) -> Vec<Epoch> {
        self.epochs.iter().copied().collect()
    }

    pub fn format_level(&self) -> u32 {
        self.format_level
    }

    pub fn log_start(&self) -> Position {
        self.log_start
    }

    /// An estimate of the memory that the catalog takes.
    pub fn weight_bytes(&self) -> usize {
        self.weight.0 + self.tenants.weight_bytes()
    }

    /// `id` is the topic in the record's envelope, which is `TopicId::NONE` for a change that concerns no topic.
    pub fn apply(&mut self, id: TopicId, change: CatalogChange) -> Result<(), ApplyError> {
        match change {
            CatalogChange::Epoch(epoch) => self.epochs.push_back(epoch),
            CatalogChange::Void(()) => {}
            CatalogChange::FormatLevel(level) if level > FORMAT_LEVEL => {
                return Err(ApplyError::Unknown(format!("format level {level}")));
            }
            CatalogChange::FormatLevel(level) => self.format_level = level,
            CatalogChange::LogStart(start) => {
                self.log_start = start;
                while self.epochs.get(1).is_some_and(|second| second.start <= start) {
                    self.epochs.pop_front();
                }
            }
            CatalogChange::Topic(topic) => self.put_topic(id, Arc::new(topic))?,
            CatalogChange::TopicDeleting(()) => self.stop_serving(id)?,
            CatalogChange::TopicDeleted(()) => {
                self.last_topic_number = self.last_topic_number.max(id.number());
                self.weight.remove(self.deleting.remove(&id).map_or(0, |old| topic_weight(&old)));
            }
            CatalogChange::TopicLabels(labels) => _ = self.labels.insert(id, labels),
            CatalogChange::Group(settings) => self.put_group(settings),
            CatalogChange::GroupRules(rules) => {
                self.groups.get_mut(&rules.group).ok_or_else(|| unknown("group"))?.rules = rules.clone();
            }
            CatalogChange::GroupDeleted(name) => self.delete_group(name)?,
            CatalogChange::Origin(change) => self.set_origin((change.topic, change.reader), change.origin),
            CatalogChange::MixedFilters(change) => self.set_mixed_filters(change),
            CatalogChange::Presence(Presence { group, has_members }) => {
                // A repair may have lost the group's own record.
                if let Some(group) = self.groups.get_mut(&group) {
                    group.has_members = has_members;
                }
            }
            CatalogChange::Namespace(NamespaceClaim { resource, namespace }) => {
                self.release_namespace(&resource);
                self.weight.add(ITEM_BYTES);
                self.namespaces.insert(resource, namespace);
            }
            CatalogChange::ConsumeMode(mode) => self.set_consume_mode(mode)?,
            CatalogChange::RetryPolicy(RetryPolicyChange { group, policy }) => {
                let group = self.groups.get_mut(&group).ok_or_else(|| unknown("group"))?;
                self.weight.remove(group.retry_policy.as_ref().map_or(0, |_| ITEM_BYTES));
                self.weight.add(policy.as_ref().map_or(0, |_| ITEM_BYTES));
                group.retry_policy = policy.map(Arc::new);
            }
            CatalogChange::Account(change) => self.tenants.set_account(change),
            // A repair may have lost the topic's own record.
            CatalogChange::TopicCreator(_) | CatalogChange::TopicRetention(_)
                if !self.topics.contains_key(&id) => {}
            CatalogChange::TopicCreator(account) => self.tenants.set_creator(id, account),
            CatalogChange::TopicRetention(Some(ms)) => {
                _ = self.retentions.insert(id, Duration::from_millis(ms))
            }
            CatalogChange::TopicRetention(None) => _ = self.retentions.remove(&id),
            CatalogChange::Tier(Some(change)) => Arc::make_mut(&mut self.tier).apply(change),
            CatalogChange::Tier(None) => self.tier = Arc::default(),
            CatalogChange::BrokerSettings(settings) => self.settings = settings,
            CatalogChange::Migration(migration) => self.migration = Some(Arc::new(migration)),
            CatalogChange::Subscription(change) => self.set_subscription(change)?,
            CatalogChange::Lock(Lock { queue, group, holder }) => {
                let key = (QueueKey { topic: id, queue }, group);
                self.weight.remove(self.locks.remove(&key).map_or(0, |old| ITEM_BYTES + old.len()));
                if let Some(holder) = holder {
                    self.weight.add(ITEM_BYTES + holder.len());
                    self.locks.insert(key, holder);
                }
            }
        }
        Ok(())
    }

    fn put_topic(&mut self, id: TopicId, topic: Arc<Topic>) -> Result<(), ApplyError> {
        if !topic.is_sound() || id.number() == 0 {
            return Err(ApplyError::Invalid("a topic has an impossible id or queue counts".into()));
        }
        self.resizing.remove(&id);
        if topic.phase() != Phase::Steady {
            self.resizing.insert(id);
        }
        self.last_topic_number = self.last_topic_number.max(id.number());
        self.ids.insert(topic.name.clone(), (id, topic.clone()));
        self.weight.add(topic_weight(&topic));
        self.weight.remove(self.topics.insert(id, topic).map_or(0, |old| topic_weight(&old)));
        Ok(())
    }

    /// Begins a topic's deletion, and frees its name. A reader that still subscribes keeps its origin, because it is
    /// owed every message of a new topic with that name.
    fn stop_serving(&mut self, id: TopicId) -> Result<(), ApplyError> {
        let topic = self.topics.remove(&id).ok_or_else(|| unknown("topic"))?;
        self.ids.remove(&topic.name);
        self.resizing.remove(&id);
        self.labels.remove(&id);
        self.retentions.remove(&id);
        self.tenants.forget_topic(id);
        self.release_namespace(&Resource::Topic(topic.name.clone()));
        let readers: Vec<_> =
            self.origins_on(&topic.name, &Name::default()).map(|(name, _)| name.clone()).collect();
        for name in readers {
            if self.subscription(reader::group(&name), &topic.name).is_none() {
                self.set_origin((topic.name.clone(), name), None);
            }
        }
        self.deleting.insert(id, topic);
        Ok(())
    }

    fn put_group(&mut self, settings: Group) {
        if let Some(known) = self.groups.get_mut(&settings.name) {
            known.settings = settings;
            return;
        }
        let rules = GroupRules::default_for(settings.name.clone());
        let (subscriptions, mixed, leased_topics, retry_policy) = Default::default();
        let entry = GroupEntry {
            settings,
            rules,
            subscriptions,
            has_members: false,
            mixed,
            leased_topics,
            retry_policy,
        };
        self.groups.insert(entry.settings.name.clone(), entry);
        self.weight.add(GROUP_BYTES);
    }

    /// Removes a group with its subscriptions, origins and namespace.
    fn delete_group(&mut self, name: Name) -> Result<(), ApplyError> {
        let group = self.groups.remove(&name).ok_or_else(|| unknown("group"))?;
        self.weight.remove(GROUP_BYTES + ITEM_BYTES * group.leased_topics.len());
        self.weight.remove(group.retry_policy.map_or(0, |_| ITEM_BYTES));
        self.weight.remove(group.subscriptions.values().map(|it| it.weight()).sum());
        self.weight.remove(group.mixed.values().map(|it| it.weight()).sum());
        let origins = self.origins.keys().filter(|(_, reader)| *reader::group(reader) == *name);
        for key in origins.cloned().collect::<Vec<_>>() {
            self.set_origin(key, None);
        }
        self.release_namespace(&Resource::Group(name));
        Ok(())
    }

    fn set_subscription(&mut self, change: SubscriptionChange) -> Result<(), ApplyError> {
        let group = self.groups.get_mut(&change.group).ok_or_else(|| unknown("group"))?;
        let by_topic = Arc::make_mut(&mut group.subscriptions);
        self.weight.remove(by_topic.remove(&change.topic).map_or(0, |old| old.weight()));
        if let Some(subscription) = change.subscription {
            let subscribed = Subscribed { subscription, filter: LazyFilter::default() };
            self.weight.add(subscribed.weight());
            by_topic.insert(change.topic, Arc::new(subscribed));
        }
        Ok(())
    }

    fn set_consume_mode(&mut self, mode: ConsumeMode) -> Result<(), ApplyError> {
        let group = self.groups.get_mut(&mode.group).ok_or_else(|| unknown("group"))?;
        let topics = Arc::make_mut(&mut group.leased_topics);
        self.weight.remove(topics.remove(&mode.topic).map_or(0, |_| ITEM_BYTES));
        if mode.uses_leases {
            self.weight.add(ITEM_BYTES);
            topics.insert(mode.topic);
        }
        Ok(())
    }

    fn set_mixed_filters(&mut self, change: MixedFilters) {
        let Some(group) = self.groups.get_mut(&change.group) else { return };
        let by_topic = Arc::make_mut(&mut group.mixed);
        self.weight.remove(by_topic.remove(&change.topic).map_or(0, |old| old.weight()));
        if !change.filters.is_empty() {
            let filters = change.filters.iter().map(|_| LazyFilter::default()).collect();
            let mixed = Mixed { texts: change.filters, filters };
            self.weight.add(mixed.weight());
            by_topic.insert(change.topic, Arc::new(mixed));
        }
    }

    /// `key` is a topic and a reader.
    fn set_origin(&mut self, key: (Name, Name), origin: Option<Origin>) {
        let bytes = ITEM_BYTES / 2 + key.1.len();
        self.weight.remove(self.origins.remove(&key).map_or(0, |_| bytes));
        if let Some(origin) = origin {
            self.weight.add(bytes);
            self.origins.insert(key, origin);
        }
    }

    fn release_namespace(&mut self, resource: &Resource) {
        self.weight.remove(self.namespaces.remove(resource).map_or(0, |_| ITEM_BYTES));
    }

    /// Appends the records that build this catalog from an empty one.
    pub fn snapshot(&self, out: &mut Vec<u8>) {
        let no_topic = TopicId::NONE;
        CatalogChange::FormatLevel(self.format_level).encode(no_topic, out);
        CatalogChange::LogStart(self.log_start).encode(no_topic, out);
        for epoch in &self.epochs {
            CatalogChange::Epoch(*epoch).encode(no_topic, out);
        }
        CatalogChange::TopicDeleted(()).encode(TopicId(self.last_topic_number), out);
        // The topics that are being deleted come first, because a served topic may have taken over the name of one.
        for (&id, topic) in &self.deleting {
            CatalogChange::Topic(Topic::clone(topic)).encode(id, out);
            CatalogChange::TopicDeleting(()).encode(id, out);
        }
        for (&id, topic) in &self.topics {
            CatalogChange::Topic(Topic::clone(topic)).encode(id, out);
        }
        for (&id, labels) in &self.labels {
            CatalogChange::TopicLabels(labels.clone()).encode(id, out);
        }
        for (&id, age) in &self.retentions {
            CatalogChange::TopicRetention(Some(age.as_millis() as u64)).encode(id, out);
        }
        for change in self.tier.changes() {
            CatalogChange::Tier(Some(change)).encode(no_topic, out);
        }
        self.tenants.snapshot(out);
        if self.settings != BrokerSettings::default() {
            CatalogChange::BrokerSettings(self.settings).encode(no_topic, out);
        }
        if let Some(migration) = self.migration() {
            CatalogChange::Migration(migration.clone()).encode(no_topic, out);
        }
        for (group, entry) in &self.groups {
            CatalogChange::Group(entry.settings.clone()).encode(no_topic, out);
            CatalogChange::GroupRules(entry.rules.clone()).encode(no_topic, out);
            for (topic, subscribed) in entry.subscriptions.iter() {
                let subscription = Some(subscribed.subscription.clone());
                let change = SubscriptionChange { group: group.clone(), topic: topic.clone(), subscription };
                CatalogChange::Subscription(change).encode(no_topic, out);
            }
            for (topic, mixed) in entry.mixed.iter() {
                let change =
                    MixedFilters { group: group.clone(), topic: topic.clone(), filters: mixed.texts.clone() };
                CatalogChange::MixedFilters(change).encode(no_topic, out);
            }
            for topic in entry.leased_topics.iter() {
                let mode = ConsumeMode { group: group.clone(), topic: topic.clone(), uses_leases: true };
                CatalogChange::ConsumeMode(mode).encode(no_topic, out);
            }
            if let Some(policy) = entry.retry_policy.as_deref() {
                let change = RetryPolicyChange { group: group.clone(), policy: Some(policy.clone()) };
                CatalogChange::RetryPolicy(change).encode(no_topic, out);
            }
            if entry.has_members {
                let presence = Presence { group: group.clone(), has_members: true };
                CatalogChange::Presence(presence).encode(no_topic, out);
            }
        }
        for ((topic, reader), origin) in &self.origins {
            let change = OriginChange { topic: topic.clone(), reader: reader.clone(), origin: Some(*origin) };
            CatalogChange::Origin(change).encode(no_topic, out);
        }
        for (resource, namespace) in &self.namespaces {
            let claim = NamespaceClaim { resource: resource.clone(), namespace: namespace.clone() };
            CatalogChange::Namespace(claim).encode(no_topic, out);
        }
        for ((key, group), holder) in &self.locks {
            let lock = Lock { queue: key.queue, group: group.clone(), holder: Some(holder.clone()) };
            CatalogChange::Lock(lock).encode(key.topic, out);
        }
    }
}

fn topic_weight(topic: &Topic) -> usize {
    ITEM_BYTES + QUEUE_BYTES * topic.opened_queues.max(topic.target.read_queues) as usize
}

fn unknown(what: &str) -> ApplyError {
    ApplyError::Invalid(format!("a record names a {what} that does not exist"))
}
