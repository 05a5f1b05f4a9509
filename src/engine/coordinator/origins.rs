//! Gives each reader its [`Origin`] on a topic, and tells the topic's other brokers of them (our own 9009).
//!
//! A reader that is new here may have been reading the topic on another broker for a long time. So if there may be
//! other brokers, its origin stays provisional until they have answered. They are also asked for all their readers
//! when a topic is created here, because they may be gone by the time that one of those comes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::{Context, Coordinator, Request};
use crate::cluster::neighbours::{OtherReaders, ReaderQuery};
use crate::engine::mailbox::{COORDINATOR, ShardMessage};
use crate::engine::session::ReplyTo;
use crate::log::{Position, TopicId};
use crate::model::group_status::KnownReader;
use crate::model::{Name, names};
use crate::state::change::{CatalogChange, Origin, OriginChange};
use crate::state::reader;
use crate::state::resize::QueueSnapshot;

/// A running consumer finds a new broker within this time: it fetches routes every 30 s and acts on them every 20 s.
const DISCOVERY: Duration = Duration::from_secs(60);
/// What a question to the other brokers costs until it is answered.
const QUESTION_BYTES: usize = 1024;

/// The other brokers' answer to a [`ReaderQuery`].
pub struct Answered {
    topic: Name,
    reader: Option<Name>,
    findings: OtherReaders,
}

impl Coordinator {
    /// Call when a reader comes to a topic. It is known there from now on, unless it has been since earlier.
    pub(super) fn ensure_origin(
        &mut self,
        topic: &Name,
        name: &Name,
        chooses_start: bool,
        cx: &mut Context<'_>,
    ) {
        let (key, known) = ((topic.clone(), name.clone()), self.tentative.origin(topic, name));
        if self.provisional.contains_key(&key) || (known.is_none() && !self.has_origin_room(name)) {
            return;
        }
        let new =
            Origin { position: self.shared.log.committed.get(), time_ms: cx.wall_ms, ..Origin::UNKNOWN };
        let origin = Origin { chooses_start, ..known.unwrap_or(new) };
        if self.tentative.topic(topic).is_some() && self.ask_neighbours(topic, Some(name)) {
            self.provisional.insert(key, origin);
            self.must_publish = true;
        } else {
            self.set_origin(topic, name, Some(origin), cx);
        }
    }

    pub(super) fn set_origin(
        &mut self,
        topic: &Name,
        name: &Name,
        origin: Option<Origin>,
        cx: &mut Context<'_>,
    ) {
        let change = OriginChange { topic: topic.clone(), reader: name.clone(), origin };
        self.note(TopicId::NONE, CatalogChange::Origin(change), cx);
    }

    /// Broadcast members can come with a new name at every start, so they leave room for topics and groups.
    fn has_origin_room(&self, name: &str) -> bool {
        let bytes_max = self.shared.budget.catalog_bytes;
        let bytes = self.tentative.weight_bytes() + self.open_questions * QUESTION_BYTES;
        bytes < if reader::is_member(name) { bytes_max / 4 * 3 } else { bytes_max }
    }

    /// Asks about one reader, or about all. Returns false if no other broker can have the topic.
    pub(super) fn ask_neighbours(&mut self, topic: &Name, name: Option<&Name>) -> bool {
        let neighbours = &self.shared.neighbours;
        if !neighbours.may_have(topic) || !self.has_origin_room("") || is_disabled!(AskNeighbours) {
            return false;
        }
        let (inboxes, topic, reader) = (Arc::downgrade(&self.shared.inboxes), topic.clone(), name.cloned());
        neighbours.ask(ReaderQuery {
            topic: topic.clone(),
            reader: reader.clone(),
            reply: Box::new(move |findings| {
                let request = Request::NeighboursAnswered(Answered { topic, reader, findings });
                if let Some(inboxes) = inboxes.upgrade() {
                    inboxes[COORDINATOR].push(vec![ShardMessage::Coordinator(Box::new(request))]);
                }
            }),
        });
        self.open_questions += 1;
        true
    }

    pub(super) fn handle_neighbours(
        &mut self,
        Answered { topic, reader: asked, findings }: Answered,
        cx: &mut Context<'_>,
    ) {
        self.open_questions -= 1;
        let Some(name) = asked else {
            return self.inherit_readers(&topic, findings.readers, cx);
        };
        let Some(mut origin) = self.provisional.remove(&(topic.clone(), name.clone())) else { return };
        self.must_publish = true;
        let earlier = self.tentative.origin(&topic, &name);
        if let Some(doubt) = findings.doubt.filter(|_| earlier.is_none()) {
            if reader::is_member(&name) {
                origin.elsewhere_ms = Some(origin.time_ms - DISCOVERY.as_millis() as i64);
            } else {
                let (topic, group) = (&*topic, &*name);
                tracing::warn!(
                    topic,
                    group,
                    doubt,
                    "another broker may know this group, so it reads all of the topic here"
                );
                origin.position = Position(0);
            }
        }
        for known in findings.readers.iter().filter(|known| *known.reader == *name) {
            backdate(&mut origin, known, cx.wall_ms);
            self.expect_filters(&name, &topic, &known.filters, DISCOVERY, cx);
        }
        // The answer to the question about all readers may have come first.
        let earlier = earlier.filter(|earlier| earlier.earliest_ms() < origin.earliest_ms());
        self.set_origin(&topic, &name, earlier.or(Some(origin)), cx);
        self.examine_retired_queues(&topic);
    }

    /// The readers that a new topic has on its other brokers are owed all of it here.
    fn inherit_readers(&mut self, topic: &Name, readers: Vec<KnownReader>, cx: &mut Context<'_>) {
        for known in readers.iter().filter(|known| is_reader_name(&known.reader)) {
            let name = Name::from(&*known.reader);
            // A node of format level 1 would take a member's offsets for those of a group.
            if reader::is_member(&name) && self.raise_format_level(2, cx).is_err() {
                continue;
            }
            let old = self.tentative.origin(topic, &name);
            if self.tentative.topic(topic).is_some() && (old.is_some() || self.has_origin_room(&name)) {
                let position = self.shared.log.committed.get();
                let mut origin = old.unwrap_or(Origin { position, time_ms: cx.wall_ms, ..Origin::UNKNOWN });
                backdate(&mut origin, known, cx.wall_ms);
                self.set_origin(topic, &name, Some(origin), cx);
            }
        }
    }

    /// Answers another broker's question.
    pub(super) fn report_readers(
        &self,
        reply_to: ReplyTo,
        id: TopicId,
        only: Option<Name>,
        queues: &[QueueSnapshot],
        cx: &mut Context<'_>,
    ) {
        let mut since_ms = BTreeMap::<&Name, Option<i64>>::new();
        if let Some(topic) = self.tentative.topic_by_id(id) {
            let subscribers = self.tentative.subscribers(&topic.name).filter(|group| !group.is_broadcast);
            let committers = queues.iter().flat_map(|queue| &queue.offsets).map(|(name, _)| name);
            since_ms.extend(subscribers.map(|group| &group.name).chain(committers).map(|name| (name, None)));
            let provisional = self.provisional.iter().filter(|((other, _), _)| *other == topic.name);
            let provisional = provisional.map(|((_, name), origin)| (name, origin));
            let origins = provisional.chain(self.tentative.origins_on(&topic.name, &Name::default()));
            since_ms.extend(origins.map(|(name, origin)| (name, Some(origin.earliest_ms()))));
        }
        since_ms.retain(|name, _| only.as_ref().is_none_or(|only| only == *name));
        let topic = self.tentative.topic_by_id(id).map(|topic| &topic.name);
        let mixed = only.as_ref().zip(topic).and_then(|(group, topic)| self.tentative.mixed(group, topic));
        let texts = mixed.into_iter().flat_map(|mixed| &mixed.texts);
        let filters: Vec<_> =
            texts.map(|text| (text.kind.to_string(), text.expression.to_string())).collect();
        let known = since_ms.into_iter().map(|(name, since_ms)| KnownReader {
            reader: name.to_string(),
            filters: filters.clone(),
            age_ms: since_ms.map(|since_ms| cx.wall_ms.saturating_sub(since_ms).max(0)),
        });
        let known: Vec<_> = known.collect();
        cx.mailbox.succeed(reply_to, |answer| answer.json(&known));
    }

    /// For a group that is deleted without having a record of its own, such as one that never sent a heartbeat.
    pub(super) fn forget_origins(&mut self, group: &str, cx: &mut Context<'_>) {
        let origins = self.tentative.origins().clone();
        for (topic, name) in origins.keys().filter(|(_, name)| reader::group(name) == group) {
            self.set_origin(topic, name, None, cx);
        }
    }
}

/// Brokers tell each other ages and not times, so that their clocks need not agree.
fn backdate(origin: &mut Origin, known: &KnownReader, now_ms: i64) {
    let since_ms = known.age_ms.map_or(0, |age_ms| now_ms.saturating_sub(age_ms.max(0)).max(0));
    if since_ms < origin.earliest_ms() {
        origin.elsewhere_ms = Some(since_ms);
    }
}

fn is_reader_name(name: &str) -> bool {
    names::check_group(reader::group(name)).is_ok()
        && reader::client_id(name).is_none_or(|client_id| names::check_client_id(client_id).is_ok())
}
