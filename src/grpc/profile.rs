//! What a client has shown of itself, and the heartbeat that tells the engine so.
//!
//! A client states its subscriptions in its settings, but some SDKs repeat those only minutes after a broken connection.
//! So each receive states its own too, and no call depends on the settings.

use std::collections::{BTreeMap, BTreeSet};

use super::messages::LAYOUT;
use super::proto::{FilterExpression, FilterType, Language};
use crate::engine::api::{ConsumerHeartbeat, Heartbeat};
use crate::model::{Name, names};
use crate::security::{Principal, Right};
use crate::state::Software;
use crate::state::change::Start;
use crate::state::members::Subscription;

/// The most topics that are remembered from transactions alone. SDKs add them to their settings in time.
const TRANSACTED_MAX: usize = 256;
/// RocketMQ's number for its release 5.0.0, which tools show as the version of every gRPC client.
const VERSION: i32 = 413;

/// One client's part in groups and transactions. The engine's limits on members bound it.
#[derive(Default)]
pub struct Profile {
    /// It rises with each change.
    pub revision: u64,
    pub language: Language,
    /// By group and topic.
    pub subscriptions: BTreeMap<Name, BTreeMap<Name, Subscription>>,
    /// The topics that its settings name, and those of its transactions. It is asked for verdicts on both.
    pub published: BTreeSet<Name>,
    transacted: BTreeSet<Name>,
}

/// The kind and the expression of a filter, as the engine takes them.
pub fn filter_text(filter: &Option<FilterExpression>) -> (&'static str, &str) {
    match filter {
        Some(filter) if filter.kind() == FilterType::Sql => ("SQL92", &filter.expression),
        Some(filter) if !filter.expression.is_empty() => ("TAG", &filter.expression),
        _ => ("TAG", "*"),
    }
}

impl Profile {
    /// Returns whether that has changed anything.
    pub fn subscribe(
        &mut self,
        group: &str,
        topic: &str,
        (kind, expression): (&str, &str),
        now_ms: i64,
    ) -> bool {
        let known = self.subscriptions.get(group).and_then(|topics| topics.get(topic));
        if known.is_some_and(|known| *known.kind == *kind && *known.expression == *expression) {
            return false;
        }
        let version = now_ms.max(known.map_or(0, |known| known.version + 1));
        let subscription =
            Subscription { topic: topic.into(), kind: kind.into(), expression: expression.into(), version };
        self.subscriptions.entry(group.into()).or_default().insert(topic.into(), subscription);
        true
    }

    pub fn unsubscribe(&mut self, group: &str, topic: &str) {
        if let Some(topics) = self.subscriptions.get_mut(group) {
            topics.remove(topic);
        }
        self.subscriptions.retain(|_, topics| !topics.is_empty());
    }

    pub fn publish<'a>(&mut self, topics: impl Iterator<Item = &'a str>) {
        self.published = topics.map(Name::from).chain(self.transacted.iter().cloned()).collect();
    }

    /// Returns whether that has changed anything.
    pub fn note_transaction(&mut self, topic: &str) -> bool {
        if self.transacted.len() < TRANSACTED_MAX && self.transacted.insert(topic.into()) {
            return self.published.insert(topic.into());
        }
        false
    }

    /// Returns whether that has changed anything.
    pub fn stop_publishing(&mut self) -> bool {
        self.transacted.clear();
        !std::mem::take(&mut self.published).is_empty()
    }

    /// Every topic that it sends to or reads.
    pub fn topics(&self) -> BTreeSet<Name> {
        self.subscriptions.values().flat_map(BTreeMap::keys).chain(&self.published).cloned().collect()
    }

    /// It leaves out what the account has lost its rights to.
    pub fn heartbeat(&self, client_id: &Name, account: Option<&Principal>) -> Heartbeat {
        let groups =
            self.subscriptions.iter().filter(|(group, _)| account.is_none_or(|it| it.may_join(group)));
        let consumer = |(group, topics): (&Name, &BTreeMap<Name, Subscription>)| {
            let readable = topics
                .values()
                .filter(|it| account.is_none_or(|account| account.may(Right::Consume, &it.topic)));
            let mut subscriptions: Vec<_> = readable.cloned().collect();
            // Receives also serve the retries that pull consumers of the group have left.
            let topic = Name::from(names::retry_topic(group));
            if !topics.contains_key(&topic) {
                subscriptions.push(Subscription {
                    topic,
                    kind: "TAG".into(),
                    expression: "*".into(),
                    version: 0,
                });
            }
            ConsumerHeartbeat {
                group: group.clone(),
                is_broadcast: false,
                is_active: false,
                start: Start::Last,
                subscriptions,
            }
        };
        Heartbeat {
            client_id: client_id.clone(),
            software: Software { language: language_name(self.language), version: VERSION, is_grpc: true },
            layout: LAYOUT,
            producer_groups: self.published.iter().cloned().collect(),
            consumers: groups.map(consumer).collect(),
            omits_subscriptions: false,
        }
    }
}

/// The name that RocketMQ's tools know.
fn language_name(language: Language) -> &'static str {
    match language {
        Language::Java => "JAVA",
        Language::Cpp => "CPP",
        Language::DotNet => "DOTNET",
        Language::Go => "GO",
        Language::Rust => "RUST",
        Language::Python => "PYTHON",
        Language::Php => "PHP",
        Language::Node => "NODE_JS",
        Language::Ruby => "RUBY",
        Language::Unspecified => "OTHER",
    }
}
