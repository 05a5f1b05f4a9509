//! Keeps track of the groups whose members have different filters on a topic, as they do in a rolling deployment.
//!
//! The catalog lists such a group's filters, and a pull then passes over nothing that one of them wants. The list also
//! tells the queues' owners that the group's subscription does not speak for every member, so a pull must wait for its
//! own consumer's heartbeat.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use super::writer::Context;
use crate::engine::session::Session;
use crate::log::TopicId;
use crate::model::{ErrorKind, Name, Result, excerpt};
use crate::state::change::{CatalogChange, FilterText, MixedFilters};
use crate::state::filter::check_length;
use crate::state::members::{RETURN_WITHIN, SILENCE_MAX, Subscription};
use crate::state::{Catalog, Members, Subscriptions};

/// The members of all groups, each with its session.
pub type GroupMembers = Members<Arc<Session>>;

/// The most filters that the members of a clustering group can have on one topic.
const FILTERS_MAX: usize = 32;

/// Remembers the filters of members that are not connected but may still be running, and keeps the catalog's lists up
/// to date. The group coordinator tells it whenever a group's members change.
pub struct FilterHistory {
    /// The catalog as this run found it, until the members that it knew have had time to return.
    at_start: Option<(Catalog, Instant)>,
    /// By group and topic, for each list in the catalog.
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

    pub fn is_mixed(&self, group: &str) -> bool {
        self.episodes.contains_key(group)
    }

    /// Call when a group's subscription changes its filter. A member with the old one may be about to reconnect.
    pub fn handle_changed(&mut self, group: &Name, topic: &Name) {
        self.episode(group, topic).ends = None;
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
            if mixed.is_some_and(|it| it.texts.len() > 1 && it.texts.contains(&text))
                && let Some(episode) = episodes.get_mut(&subscription.topic)
            {
                episode.absent.insert(text, now + RETURN_WITHIN);
            }
        }
    }

    /// Counts the filters that a group has on another broker of the topic until this time, by which its members have all
    /// found this one. Returns false if they are too few to matter or too many to be true.
    pub fn expect(
        &mut self,
        group: &Name,
        topic: &Name,
        filters: &[(String, String)],
        until: Instant,
    ) -> bool {
        if !(2..=FILTERS_MAX).contains(&filters.len()) {
            return false;
        }
        let episode = self.episode(group, topic);
        for (kind, expression) in
            filters.iter().filter(|(kind, text)| kind.len() <= 16 && check_length(text).is_ok())
        {
            episode.absent.insert(
                FilterText { kind: kind.as_str().into(), expression: expression.as_str().into() },
                until,
            );
        }
        true
    }

    /// Brings the catalog's lists of a group's filters up to date. It fails only if a list would grow past a limit.
    pub fn settle(&mut self, group: &Name, members: &GroupMembers, cx: &mut Context) -> Result<()> {
        let mut episodes = self.episodes.remove(group).unwrap_or_default();
        let Some(entry) = cx.catalog().group(group) else { return Ok(()) };
        let mut online = BTreeMap::<&Name, BTreeSet<FilterText>>::new();
        for member in members.of(group).filter(|member| !member.subscriptions.is_guess) {
            for subscription in member.subscriptions.iter() {
                online.entry(&subscription.topic).or_default().insert(filter_text(subscription));
            }
        }
        let topics: BTreeSet<Name> =
            online.keys().copied().chain(entry.mixed.keys()).chain(episodes.keys()).cloned().collect();

        let (mut changes, mut outcome) = (Vec::new(), Ok(()));
        for topic in topics {
            let mut texts = online.remove(&topic).unwrap_or_default();
            texts.extend(self.before_start(group, &topic));
            let listed = entry.mixed.get(&topic).map_or(0, |mixed| mixed.texts.len());
            if texts.len() < 2 && listed == 0 && !episodes.contains_key(&topic) {
                continue;
            }
            let episode = episodes.entry(topic.clone()).or_default();
            episode.absent.retain(|_, until| cx.now < *until);
            texts.extend(episode.absent.keys().cloned());
            episode.ends = if texts.len() < 2 { episode.ends.or(Some(cx.now + SILENCE_MAX)) } else { None };
            let mut filters: Vec<_> = texts.into_iter().collect();
            if episode.ends.is_some_and(|ends| ends <= cx.now) {
                episodes.remove(&topic);
                filters.clear();
            } else if filters.is_empty() {
                continue;
            } else if entry.settings.is_broadcast {
                // Each member reads everything for itself, so it only matters that there is a list.
                filters.truncate(1);
            } else if filters.len() > listed.max(1)
                && let Err(error) = check_count(group, &topic, filters.len()).and(cx.check_memory())
            {
                outcome = Err(error);
                continue;
            }
            changes.push(MixedFilters { group: group.clone(), topic, filters });
        }
        if !episodes.is_empty() {
            self.episodes.insert(group.clone(), episodes);
        }
        for change in changes {
            cx.note(TopicId::NONE, CatalogChange::MixedFilters(change));
        }
        outcome
    }

    /// The groups whose lists must be settled again, because something that they rest on has run out.
    pub fn take_due(&mut self, catalog: &Catalog, now: Instant) -> BTreeSet<Name> {
        let is_due = |episode: &Episode| episode.absent.values().chain(&episode.ends).any(|at| *at <= now);
        let due = self.episodes.iter().filter(|(_, episodes)| episodes.values().any(is_due));
        let mut groups: BTreeSet<_> = due.map(|(group, _)| group.clone()).collect();
        if self.at_start.take_if(|(_, until)| *until <= now).is_some() {
            let expected = catalog.groups().filter(|group| group.has_members || !group.mixed.is_empty());
            groups.extend(expected.map(|group| group.settings.name.clone()));
        }
        groups
    }

    fn episode(&mut self, group: &Name, topic: &Name) -> &mut Episode {
        self.episodes.entry(group.clone()).or_default().entry(topic.clone()).or_default()
    }

    /// The filters of the members that the group had before this run began.
    fn before_start(&self, group: &str, topic: &str) -> Vec<FilterText> {
        let Some((catalog, _)) = &self.at_start else { return Vec::new() };
        if !catalog.group(group).is_some_and(|group| group.has_members) {
            return Vec::new();
        }
        match (catalog.mixed(group, topic), catalog.subscription(group, topic).map(|it| &it.subscription)) {
            (Some(mixed), _) => mixed.texts.clone(),
            (None, Some(logged)) => {
                vec![FilterText { kind: logged.kind.clone(), expression: logged.expression.clone() }]
            }
            (None, None) => Vec::new(),
        }
    }
}

fn filter_text(subscription: &Subscription) -> FilterText {
    FilterText { kind: subscription.kind.clone(), expression: subscription.expression.clone() }
}

fn check_count(group: &str, topic: &str, count: usize) -> Result<()> {
    if count > FILTERS_MAX {
        return Err(ErrorKind::Invalid.because(format!(
            "the members of group {group} have over {FILTERS_MAX} different filters on topic {}: give each filter its own group",
            excerpt(topic)
        )));
    }
    Ok(())
}
