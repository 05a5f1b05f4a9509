//! The one writer of the catalog.

use std::collections::VecDeque;

use super::context::Context;
use super::unlogged::{Item, Unlogged};
use crate::engine::api::Response;
use crate::engine::append::{AfterCommit, Barrier};
use crate::engine::session::ReplyTo;
use crate::engine::shared::Shared;
use crate::log::TopicId;
use crate::model::{ErrorKind, RequestError};
use crate::state::Catalog;
use crate::state::change::CatalogChange;

/// Owns the tentative catalog, which has every decided change applied already, and stages the records of those changes.
///
/// The other parts of the coordinator decide on that catalog, and change it in one of two ways. What an operator asks
/// for is [staged](CatalogWriter::stage), and answered once it has committed. What consumers say of themselves is
/// [noted](CatalogWriter::note): it takes effect at once, and is logged as soon as the log takes it. The other shards
/// and the name servers hear of a topic only after its record has committed.
pub struct CatalogWriter {
    /// Read it freely, but change it only through this type.
    pub(super) catalog: Catalog,
    /// The point after the last record that was staged here.
    pub(super) barrier: Barrier,
    /// Something other than a topic has changed since the shards were last told of the consumers.
    pub(super) has_changed_consumers: bool,
    unlogged: Unlogged,
    staged_topics: Vec<StagedTopic>,
    /// The clients that wait for the name servers to know this revision of the routes.
    unannounced: VecDeque<(u64, ReplyTo)>,
}

/// A topic whose record has been staged, and that the other parts have not been told of yet.
pub struct StagedTopic {
    pub id: TopicId,
    pub is_new: bool,
    pub barrier: Barrier,
}

impl CatalogWriter {
    pub(super) fn new(catalog: Catalog) -> CatalogWriter {
        let (barrier, unlogged, staged_topics, unannounced) = Default::default();
        CatalogWriter { catalog, barrier, has_changed_consumers: false, unlogged, staged_topics, unannounced }
    }

    /// Stages a record, and applies it to the tentative catalog. The caller has checked that the appender is open.
    pub(super) fn stage(&mut self, topic: TopicId, change: CatalogChange, cx: &mut Context<'_>) {
        // The log must have the group before a record that rests on it.
        match &change {
            CatalogChange::GroupRules(rules) => self.stage_item(&Item::Group(rules.group.clone()), cx),
            CatalogChange::GroupDeleted(name) => {
                self.stage_item(&Item::Group(name.clone()), cx);
                self.unlogged.retain(|item, _| !item.belongs_to(name));
            }
            _ => {}
        }
        assert!(
            change.format_level() <= self.catalog.format_level().max(1),
            "the level is raised before {change:?}"
        );
        change.encode(topic, cx.appender.stage());
        self.barrier = cx.appender.barrier();
        if let CatalogChange::Topic(_) = change {
            let is_new = self.catalog.topic_by_id(topic).is_none();
            self.staged_topics.push(StagedTopic { id: topic, is_new, barrier: self.barrier });
        } else {
            self.has_changed_consumers = true;
        }
        let is_deletion = matches!(change, CatalogChange::TopicDeleting(()));
        self.catalog.apply(topic, change).expect("only what applies is staged");
        if is_deletion {
            // The deletion may have undone changes that were still waiting for the log.
            self.unlogged.retain(|item, logged| item.record(&self.catalog) != *logged);
        }
    }

    /// Makes a change take effect now, and stages its record unless that has to wait.
    pub(super) fn note(&mut self, topic: TopicId, change: CatalogChange, cx: &mut Context<'_>) {
        let item = Item::of(topic, &change);
        let before = item.record(&self.catalog);
        if before.as_ref() == Some(&change) {
            return;
        }
        let logged = self.unlogged.remove(&item).unwrap_or(before);
        if logged.as_ref() != Some(&change) {
            self.unlogged.insert(item, logged);
        }
        self.catalog.apply(topic, change).expect("only what applies is noted");
        self.has_changed_consumers = true;
        self.stage_unlogged(cx);
    }

    /// Stages as many of the noted changes as the log takes now.
    pub(super) fn stage_unlogged(&mut self, cx: &mut Context<'_>) {
        while let Some(item) = self.unlogged.keys().next().cloned()
            && cx.appender.check_open().is_ok()
        {
            let level = item.record(&self.catalog).map_or(1, |record| record.format_level());
            if self.raise_format_level(level, cx).is_err() {
                return;
            }
            self.stage_item(&item, cx);
        }
    }

    fn stage_item(&mut self, item: &Item, cx: &mut Context<'_>) {
        if self.unlogged.remove(item).is_some()
            && let Some(record) = item.record(&self.catalog)
        {
            record.encode(item.topic_id(), cx.appender.stage());
            self.barrier = cx.appender.barrier();
        }
    }

    pub(super) fn take_staged_topics(&mut self) -> Vec<StagedTopic> {
        std::mem::take(&mut self.staged_topics)
    }

    /// Call before staging a record of this format level. It fails while a node of the group may not know the level.
    pub fn raise_format_level(&mut self, level: u32, cx: &mut Context<'_>) -> Result<(), RequestError> {
        if self.catalog.format_level() < level {
            cx.appender.check_open()?;
            cx.shared
                .progress
                .allow_format_level(level)
                .map_err(|cause| ErrorKind::Failed.because(cause.to_string()))?;
            tracing::info!(level, "raising the log's format level");
            self.stage(TopicId::NONE, CatalogChange::FormatLevel(level), cx);
        }
        Ok(())
    }

    /// Call before answering a request for a change, which may have changed nothing only because our state is stale.
    /// In a group this gives the response a record to wait for, which a deposed primary cannot commit.
    pub(super) fn prove_lead(&mut self, cx: &mut Context<'_>) {
        if !cx.shared.is_in_group {
            return;
        }
        if cx.appender.stage().is_empty() && !cx.shared.log.is_reserve_low() {
            CatalogChange::LogStart(self.catalog.log_start()).encode(TopicId::NONE, cx.appender.stage());
        }
        self.barrier = cx.appender.barrier();
    }

    /// Ask before any change that makes the catalog larger.
    pub(super) fn check_memory(&self, shared: &Shared) -> Result<(), RequestError> {
        if self.catalog.weight_bytes() >= shared.budget.catalog_bytes {
            let remark =
                "topics, queues, groups and locks fill their share of memory: delete some, or raise --memory";
            return Err(ErrorKind::OverLimit.because(remark));
        }
        Ok(())
    }

    /// Responds once every change that was staged here has committed.
    pub(super) fn respond_once_durable(&self, reply_to: ReplyTo, response: Response, cx: &mut Context<'_>) {
        if cx.appender.has_applied(self.barrier) {
            cx.mailbox.respond(reply_to, response);
        } else {
            cx.appender.after_commit(AfterCommit::Respond(reply_to, response), cx.now);
        }
    }

    /// Responds once the name servers know the routes as they are now.
    pub fn respond_once_announced(&mut self, reply_to: ReplyTo, cx: &Context<'_>) {
        self.unannounced.push_back((cx.shared.announcer.revision(), reply_to));
    }

    pub(super) fn poll_announced(&mut self, cx: &mut Context<'_>) {
        let announcer = &cx.shared.announcer;
        while let Some((_, reply_to)) =
            self.unannounced.pop_front_if(|(revision, _)| announcer.has_announced(*revision))
        {
            cx.mailbox.respond(reply_to, Response::Done);
        }
    }
}
