//! Drives each topic's [`Resize`]: scans the queues once a second, asks the consumers, and takes the next step.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use super::calls::ClientCalls;
use super::fanouts::{AfterFanout, Fanouts};
use super::groups::GroupCoordinator;
use super::writer::Context;
use crate::engine::api::MemberId;
use crate::engine::append::Barrier;
use crate::engine::mailbox::{FIRST_SHARD, Fanout, ShardMessage, TopicScan, TopicScanGoal};
use crate::engine::shared::topic_deleted;
use crate::log::TopicId;
use crate::model::topic_status::GroupStatus;
use crate::model::{Blocker, Name, Phase, QueueOffset, QueueStatus, Result, TopicStatus};
use crate::state::change::CatalogChange;
use crate::state::members::RETURN_WITHIN;
use crate::state::ownership::UNSETTLED_FOR;
use crate::state::resize::Step;
use crate::state::{
    Catalog, GroupSnapshot, QueueSnapshot, Resize, StartRule, Target, Topic, TopicSnapshot, reader,
};

const BLOCKERS_KEPT: usize = 10;

/// Owns the resizes that are under way. The rules are in [`Resize`], which does no IO. This type gathers the evidence
/// for them and carries out their steps, and takes no step before the last one has committed.
pub struct Resizer {
    started: Instant,
    jobs: BTreeMap<TopicId, Job>,
    /// Topics whose consumers may not have their last route yet, and until when.
    settling: BTreeMap<TopicId, Instant>,
    /// Topics that have a new reader, which may need their retired queues, and those whose scan for that is under way.
    to_examine: BTreeSet<TopicId>,
    examining: BTreeSet<TopicId>,
}

/// One phase of one topic's resize.
struct Job {
    resize: Resize,
    /// The point at which the phase is committed.
    barrier: Barrier,
    is_due: bool,
    /// The phase for which a scan or a fan-out is under way. A job has one at a time, even across phases.
    awaited: Option<Arc<Topic>>,
    /// The first few, as of the last scan.
    blockers: Vec<Blocker>,
}

/// A topic and what is known of its queues and readers. It is an error if the topic was deleted during the scan.
type Scanned = Result<(Arc<Topic>, TopicSnapshot)>;

impl Resizer {
    pub fn new(now: Instant) -> Resizer {
        let (jobs, settling, to_examine, examining) = Default::default();
        Resizer { started: now, jobs, settling, to_examine, examining }
    }

    pub fn blockers(&self, id: TopicId) -> &[Blocker] {
        self.jobs.get(&id).map_or(&[], |job| &job.blockers)
    }

    /// Call whenever a topic's record has been staged, and for each topic at the start.
    pub fn begin_phase(&mut self, id: TopicId, barrier: Barrier, cx: &Context) {
        let Some(topic) = cx.catalog().topic_by_id(id).cloned() else { return };
        let old = self.jobs.remove(&id);
        if topic.phase() == Phase::Steady && old.is_none() {
            return;
        }
        let (phase, read, active) = (topic.phase(), topic.read_queues, topic.active_queues);
        tracing::info!(topic = &*topic.name, ?phase, read, active, "resizing");
        self.settling.insert(id, cx.now + UNSETTLED_FOR);
        let resize = Resize::begin(topic, cx.shared.settings.resize_grace, cx.now);
        let awaited = old.and_then(|job| job.awaited);
        self.jobs.insert(id, Job { resize, barrier, is_due: true, awaited, blockers: Vec::new() });
    }

    /// Starts the scans that are due, and drops the jobs that are over.
    pub fn poll(&mut self, cx: &mut Context) {
        let catalog = &cx.writer.catalog;
        let mut scan = |goal, id, topic: &Topic| {
            cx.mailbox.send(FIRST_SHARD, ShardMessage::TopicScan(TopicScan::new(goal, id, topic)));
        };
        self.jobs.retain(|&id, job| {
            if job.awaited.is_some() || !cx.appender.has_applied(job.barrier) {
                return true;
            } else if job.resize.topic.phase() == Phase::Steady || catalog.topic_by_id(id).is_none() {
                return false;
            } else if job.is_due {
                job.is_due = false;
                job.awaited = Some(job.resize.topic.clone());
                scan(TopicScanGoal::Resize, id, &job.resize.topic);
            }
            true
        });
        if self.to_examine.is_empty() || cx.appender.check_open().is_err() {
            return;
        }
        for id in &self.to_examine - &self.examining {
            self.to_examine.remove(&id);
            if let Some(topic) = catalog.topic_by_id(id) {
                self.examining.insert(id);
                scan(TopicScanGoal::Reopen, id, topic);
            }
        }
    }

    /// Makes every job due, asks broadcast members how far they are, and hurries the groups that gain by it.
    pub fn handle_second(&mut self, groups: &GroupCoordinator, calls: &mut ClientCalls, cx: &mut Context) {
        self.settling.retain(|_, until| cx.now < *until);
        for job in self.jobs.values_mut() {
            job.is_due = true;
            job.resize.forget_departed(cx.now);
        }
        let catalog = cx.catalog().clone();
        let topics: BTreeSet<_> = self.settling.keys().chain(self.jobs.keys()).copied().collect();
        for id in topics {
            let Some(topic) = catalog.topic_by_id(id) else { continue };
            for group in catalog.subscribers(&topic.name) {
                // A notice makes a client act on a new route at once. That would only put the members of a
                // concurrent group further out of step, whereas these two kinds wait for their slowest member.
                if (group.is_broadcast || group.takes_locks) && self.settling.contains_key(&id) {
                    groups.rebalance(&group.name, cx);
                }
                if !group.is_broadcast || topic.phase() != Phase::Draining {
                    continue;
                }
                for member in groups.members.of(&group.name) {
                    if let Some(job) = self.jobs.get_mut(&id) {
                        job.resize.handle_asked(group.name.clone(), member.client_id.clone(), cx.now);
                    }
                    calls.ask_progress(member, &group.name, (id, topic), cx);
                }
            }
        }
    }

    /// Takes a broadcast member's offsets, by queue id.
    pub fn handle_progress(
        &mut self,
        id: TopicId,
        member: MemberId,
        offsets: BTreeMap<u32, QueueOffset>,
        now: Instant,
    ) {
        if let Some(job) = self.jobs.get_mut(&id) {
            job.resize.handle_progress(member.group, member.client_id, offsets, now);
        }
    }

    /// Call when a reader has come to a topic. The retired queues that it needs are put back into the route.
    pub fn examine_retired_queues(&mut self, name: &str, catalog: &Catalog) {
        if let Some((id, topic)) = catalog.topic(name)
            && topic.opened_queues > topic.read_queues
        {
            self.to_examine.insert(id);
        }
    }

    pub fn reopen_if_needed(&mut self, id: TopicId, scanned: Scanned, cx: &mut Context) {
        self.examining.remove(&id);
        let Ok((topic, snapshot)) = scanned else { return };
        let needed = snapshot.read_queues_needed(&topic);
        if cx.appender.check_open().is_err() {
            self.to_examine.insert(id);
        } else if needed > topic.read_queues {
            reopen(id, needed, cx);
        }
    }

    pub fn take_step(&mut self, id: TopicId, scanned: Scanned, fanouts: &mut Fanouts, cx: &mut Context) {
        let Ok((topic, snapshot)) = scanned else {
            self.jobs.remove(&id);
            return;
        };
        let Some(job) = self.end_wait(id) else { return };
        if cx.appender.check_open().is_err() {
            return;
        }
        job.blockers = job.resize.blockers(&snapshot, cx.now).into_iter().take(BLOCKERS_KEPT).collect();
        let queues = topic.changing_queues();
        let fanout = match job.resize.decide(&snapshot, cx.now) {
            Step::Wait => return,
            Step::Advance(next) => return cx.stage(id, CatalogChange::Topic(next)),
            Step::Open(groups) => Fanout::Open { topic: id, queues, groups: groups.into() },
            Step::Close => Fanout::Close { topic: id, queues },
            Step::Retire(readers) => Fanout::Retire { topic: id, queues, readers: readers.into() },
        };
        job.awaited = Some(topic);
        fanouts.start(fanout, AfterFanout::ContinueResize(id), cx);
    }

    /// Call when the fan-out of a step is done.
    pub fn handle_prepared(&mut self, id: TopicId) {
        if let Some(job) = self.end_wait(id) {
            job.resize.handle_prepared();
            job.is_due = true;
        }
    }

    /// Returns the job, unless a new target has begun another phase meanwhile, for which the result is of no use.
    fn end_wait(&mut self, id: TopicId) -> Option<&mut Job> {
        let job = self.jobs.get_mut(&id)?;
        let awaited = job.awaited.take()?;
        if Arc::ptr_eq(&awaited, &job.resize.topic) { Some(job) } else { None }
    }

    /// Adds what the coordinator knows of a topic's readers to what a scan has found of its queues.
    pub fn snapshot(
        &self,
        id: TopicId,
        mut queues: Vec<QueueSnapshot>,
        offset_room: usize,
        groups: &GroupCoordinator,
        cx: &Context,
    ) -> Scanned {
        let topic = cx.catalog().topic_by_id(id).ok_or_else(topic_deleted)?;
        queues.resize_with(topic.opened_queues as usize, QueueSnapshot::default);
        let has_just_started = cx.now - self.started < RETURN_WITHIN.min(cx.shared.settings.resize_grace);
        let mut readers = BTreeMap::new();
        for name in groups_of(&topic.name, &queues, cx.catalog()) {
            let is_broadcast = cx.catalog().group(name).is_some_and(|group| group.settings.is_broadcast);
            let reading =
                groups.members.of(name).filter(|member| member.subscriptions.has_topic(&topic.name));
            let members = reading.map(|member| (member.client_id.clone(), member.session.id)).collect();
            let distinct = Vec::from_iter(
                groups.members.distinct(name).filter(|member| member.subscriptions.has_topic(&topic.name)),
            );
            let is_leasing =
                cx.catalog().group(name).is_some_and(|group| group.leased_topics.contains(&topic.name))
                    || distinct.iter().any(|member| member.software.is_grpc);
            let mut group = GroupSnapshot {
                is_broadcast,
                is_leasing,
                members,
                distinct_members: distinct.len(),
                vanished: Vec::new(),
            };
            if is_broadcast && cx.catalog().subscription(name, &topic.name).is_some() {
                group.vanished.extend(groups.members.vanished(name).cloned().map(Some));
                if has_just_started {
                    group.vanished.extend([None]);
                }
            }
            readers.insert(name.clone(), group);
        }

        // A reader whose origin is still provisional has no rule, so it counts as wanting everything but reopens nothing.
        let clustering = readers.iter().filter(|(_, group)| !group.is_broadcast).map(|(name, _)| name);
        let known = cx.catalog().origins_on(&topic.name, &Name::default()).map(|(name, _)| name);
        let young_age = cx.shared.settings.young_queue_age;
        let rules = clustering
            .chain(known.filter(|name| reader::is_member(name)))
            .filter(|&name| !groups.origins.provisional.contains_key(&(topic.name.clone(), name.clone())))
            .filter_map(|name| {
                Some((name.clone(), StartRule::of(cx.catalog(), &topic.name, name, young_age)?))
            })
            .collect();
        // An ordered topic's queues are all on one shard.
        let offset_room = offset_room * if id.is_ordered() { 1 } else { cx.mailbox.shards() };
        Ok((topic.clone(), TopicSnapshot { rules, groups: readers, queues, offset_room }))
    }

    pub fn status(
        &self,
        id: TopicId,
        topic: &Topic,
        snapshot: &TopicSnapshot,
        catalog: &Catalog,
        now: Instant,
    ) -> TopicStatus {
        let queue = |(id, queue): (u32, &QueueSnapshot)| QueueStatus {
            id,
            state: topic.queue_state(id),
            min_offset: queue.min_offset,
            max_offset: queue.max_offset,
            last_store_ms: (queue.max_offset > QueueOffset::ZERO).then_some(queue.last_store_ms),
        };
        let group = |(name, readers): (&Name, &GroupSnapshot)| GroupStatus {
            group: name.to_string(),
            members: readers.distinct_members,
            broadcast: readers.is_broadcast,
            leasing: readers.is_leasing,
            orderly: catalog.group(name).is_some_and(|group| group.settings.takes_locks),
        };
        TopicStatus {
            phase: topic.phase(),
            read_queues: topic.read_queues,
            active_queues: topic.active_queues,
            write_queues: topic.offer().write_queue_nums,
            target_read_queues: topic.target.read_queues,
            target_active_queues: topic.target.active_queues(),
            slots: topic.slots,
            retention: None,
            queues: (0..).zip(&snapshot.queues).map(queue).collect(),
            groups: snapshot.groups.iter().map(group).collect(),
            blockers: self.jobs.get(&id).map(|job| job.resize.blockers(snapshot, now)).unwrap_or_default(),
        }
    }
}

/// Every group that subscribes to a topic or has an offset in it.
pub fn groups_of<'a>(
    topic: &'a str,
    queues: &'a [QueueSnapshot],
    catalog: &'a Catalog,
) -> BTreeSet<&'a Name> {
    let subscribers = catalog.subscribers(topic).map(|group| &group.name);
    let committers = queues.iter().flat_map(|queue| &queue.offsets).map(|(name, _)| name);
    subscribers.chain(committers.filter(|name| !reader::is_member(name))).collect()
}

/// Raises a topic's read count, which begins a drain. A drain that is under way begins again, since what it knows of the
/// readers may be out of date.
pub fn reopen(id: TopicId, read_queues: u32, cx: &mut Context) {
    let Some(topic) = cx.catalog().topic_by_id(id) else { return };
    let read_queues = read_queues.max(topic.read_queues);
    if read_queues > topic.target.read_queues && !is_disabled!(Reopen) {
        let target = Target { is_forced: false, ..topic.target };
        cx.stage(id, CatalogChange::Topic(Topic { read_queues, target, ..Topic::clone(topic) }));
    }
}
