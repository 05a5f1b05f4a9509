//! Keeps track of the groups whose members have different filters on a topic, as they do in a rolling deployment.
//!
//! The catalog lists such a group's filters, and a pull then passes over nothing that one of them wants. The list also
//! tells the queues' owners that the group's subscription does not speak for every member, so a pull must wait for its
//! own consumer's heartbeat.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::{Context, Coordinator};
use crate::log::TopicId;
use crate::model::{ErrorKind, Name, RequestError, excerpt};
use crate::state::Catalog;
use crate::state::change::{CatalogChange, FilterText, MixedFilters, Presence};
use crate::state::filter::check_length;
use crate::state::members::{RETURN_WITHIN, SILENCE_MAX, Subscriptions};
use crate::wire::heartbeat::Subscription;

/// The most filters that the members of a clustering group can have on one topic.
const FILTERS_MAX: usize = 32;

/// What the coordinator remembers of members that are not connected, but may still be running.
pub struct FilterHistory {
    /// The catalog as this run found it, until the members that it knew have had time to return.
    at_start: Option<(Catalog, Instant)>,
    /// By group and topic, for each entry in the catalog's list.
    episodes: BTreeMap<Name, BTreeMap<Name, Episode>>,
}

/// A stretch of time in which a group's filters on one topic differ.
#[derive(Default)]
struct Episode {
    /// The filters of members that have lost their connection or have not found this broker yet, and until when they count.
    absent: BTreeMap<FilterText, Instant>,
    /// Set once the members agree again.
    ends: Option<Instant>,
}

impl FilterHistory {
    pub fn new(catalog: &Catalog, now: Instant) -> FilterHistory {
        FilterHistory { at_start: Some((catalog.clone(), now + RETURN_WITHIN)), episodes: BTreeMap::new() }
    }

    /// Call when a group's subscription changes its filter. A member with the old one may be about to reconnect.
    pub fn handle_changed(&mut self, group: &Name, topic: &Name) {
        self.episodes.entry(group.clone()).or_default().entry(topic.clone()).or_default().ends = None;
    }

    /// Call when a member has gone without a goodbye.
    pub fn handle_lost(
        &mut self,
        group: &str,
        subscriptions: &Subscriptions,
        catalog: &Catalog,
        now: Instant,
    ) {
        let Some(episodes) = self.episodes.get_mut(group) else { return };
        for subscription in subscriptions.iter() {
            let text = filter_text(subscription);
            let mixed = catalog.mixed(group, &subscription.topic);
            let is_one_of_several = mixed.is_some_and(|it| it.texts.len() > 1 && it.texts.contains(&text));
            if let Some(episode) = episodes.get_mut(&*subscription.topic).filter(|_| is_one_of_several) {
                episode.absent.insert(text, now + RETURN_WITHIN);
            }
        }
    }

    pub fn is_mixed(&self, group: &str) -> bool {
        self.episodes.contains_key(group)
    }

    /// The filters of the members that the group had before this run began.
    fn before_start(&self, group: &str, topic: &str) -> Vec<FilterText> {
        let Some((catalog, _)) = &self.at_start else { return Vec::new() };
        if !catalog.group(group).is_some_and(|group| group.has_members) {
            return Vec::new();
        }
        match (catalog.mixed(group, topic), catalog.subscription(group, topic)) {
            (Some(mixed), _) => mixed.texts.clone(),
            (None, Some(it)) => {
                vec![FilterText {
                    kind: it.subscription.kind.clone(),
                    expression: it.subscription.expression.clone(),
                }]
            }
            (None, None) => Vec::new(),
        }
    }
}

fn filter_text(subscription: &Subscription) -> FilterText {
    FilterText { kind: subscription.kind().into(), expression: subscription.sub_string.as_str().into() }
}

impl Coordinator {
    /// Brings the catalog's lists of a group's filters up to date. It fails if the members have too many.
    pub(super) fn settle_filters(&mut self, group: &Name, cx: &mut Context<'_>) -> Result<(), RequestError> {
        let Some(entry) = self.tentative.group(group).cloned() else {
            self.filters.episodes.remove(group);
            return Ok(());
        };
        let mut online = BTreeMap::<&str, BTreeMap<(&str, &str), &Subscription>>::new();
        for member in self.members.of(group).filter(|member| !member.subscriptions.is_guess) {
            for it in member.subscriptions.iter() {
                online.entry(&it.topic).or_default().insert((it.kind(), &it.sub_string), it);
            }
        }
        let mut episodes = self.filters.episodes.remove(group).unwrap_or_default();
        let earlier = entry.mixed.keys().chain(episodes.keys()).cloned();
        let topics: BTreeSet<Name> = online.keys().map(|&topic| topic.into()).chain(earlier).collect();

        let (mut changes, mut outcome) = (Vec::new(), Ok(()));
        for topic in topics {
            let mut texts: BTreeSet<_> = self.filters.before_start(group, &topic).into_iter().collect();
            texts
                .extend(online.get(&*topic).into_iter().flat_map(BTreeMap::values).map(|it| filter_text(it)));
            let listed = entry.mixed.get(&topic).map_or(&[][..], |mixed| &mixed.texts);
            if texts.len() < 2 && listed.is_empty() && !episodes.contains_key(&topic) {
                continue;
            }
            let episode = episodes.entry(topic.clone()).or_default();
            episode.absent.retain(|_, until| cx.now < *until);
            texts.extend(episode.absent.keys().cloned());
            episode.ends = (texts.len() < 2).then(|| episode.ends.unwrap_or(cx.now + SILENCE_MAX));
            let mut filters: Vec<_> = texts.into_iter().collect();
            if episode.ends.is_some_and(|ends| ends <= cx.now) {
                episodes.remove(&topic);
                filters.clear();
            } else if filters.is_empty() {
                continue;
            } else if entry.settings.is_broadcast {
                // Each member reads everything for itself, so it only matters that there is a list.
                filters.truncate(1);
            } else if filters.len() > listed.len().max(1) {
                let checked = check_count(group, &topic, filters.len()).and(self.check_memory());
                if checked.is_err() {
                    outcome = checked;
                    continue;
                }
            }
            changes.push(MixedFilters { group: group.clone(), topic, filters });
        }
        if !episodes.is_empty() {
            self.filters.episodes.insert(group.clone(), episodes);
        }
        for change in changes {
            self.note(TopicId::NONE, CatalogChange::MixedFilters(change), cx);
        }
        outcome
    }

    /// Counts the filters that a group has on another broker of the topic, until its members have all found this one.
    pub(super) fn expect_filters(
        &mut self,
        group: &Name,
        topic: &Name,
        filters: &[(String, String)],
        time: Duration,
        cx: &mut Context<'_>,
    ) {
        if !(2..=FILTERS_MAX).contains(&filters.len()) || self.check_memory().is_err() {
            return;
        }
        let episode =
            self.filters.episodes.entry(group.clone()).or_default().entry(topic.clone()).or_default();
        for (kind, expression) in
            filters.iter().filter(|(kind, text)| kind.len() <= 16 && check_length(text).is_ok())
        {
            let text = FilterText { kind: kind.as_str().into(), expression: expression.as_str().into() };
            episode.absent.insert(text, cx.now + time);
        }
        if let Err(error) = self.settle_filters(group, cx) {
            tracing::warn!(group = &**group, %error, "cannot honour the filters that the group has on another broker");
        }
    }

    /// Logs whether the group has members, for the next run.
    pub(super) fn note_presence(&mut self, group: &Name, cx: &mut Context<'_>) {
        let has_members = self.members.of(group).next().is_some();
        if self.tentative.group(group).is_some() {
            self.note(
                TopicId::NONE,
                CatalogChange::Presence(Presence { group: group.clone(), has_members }),
                cx,
            );
        }
    }

    /// Call once a second.
    pub(super) fn expire_filters(&mut self, cx: &mut Context<'_>) {
        let is_due = |episode: &Episode| episode.absent.values().chain(&episode.ends).any(|at| *at <= cx.now);
        let due = self.filters.episodes.iter().filter(|(_, episodes)| episodes.values().any(is_due));
        let mut groups: BTreeSet<_> = due.map(|(group, _)| group.clone()).collect();
        if self.filters.at_start.take_if(|(_, until)| *until <= cx.now).is_some() {
            let expected =
                self.tentative.groups().filter(|group| group.has_members || !group.mixed.is_empty());
            groups.extend(expected.map(|group| group.settings.name.clone()));
        }
        for group in &groups {
            self.note_presence(group, cx);
            // The lists can only get shorter here, which is never refused.
            let _ = self.settle_filters(group, cx);
        }
    }
}

fn check_count(group: &str, topic: &str, count: usize) -> Result<(), RequestError> {
    if count > FILTERS_MAX {
        return Err(ErrorKind::Invalid.because(format!(
            "the members of group {group} have over {FILTERS_MAX} different filters on topic {}: give each filter its own group",
            excerpt(topic)
        )));
    }
    Ok(())
}
