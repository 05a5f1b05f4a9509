//! Drives each topic's [`Resize`]: surveys the queues once a second, asks the consumers, and takes the next step.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use super::broadcast::progress_of;
use super::{Context, Coordinator, Finish};
use crate::engine::survey::{Purpose, TopicScan};
use crate::engine::sweep::Fanout;
use crate::log::TopicId;
use crate::model::topic_status::{Blocker, GroupStatus, Phase, QueueStatus, TopicStatus};
use crate::model::{ErrorKind, Name, QueueOffset};
use crate::state::change::CatalogChange;
use crate::state::members::RETURN_WITHIN;
use crate::state::ownership::UNSETTLED_FOR;
use crate::state::reader;
use crate::state::resize::{GroupSnapshot, QueueSnapshot, Resize, Step, TopicSnapshot};
use crate::state::start::StartRule;
use crate::state::topic::{Target, Topic};

const BLOCKERS_KEPT: usize = 10;

pub struct Resizes {
    started: Instant,
    jobs: BTreeMap<TopicId, Job>,
    /// Topics whose consumers may not have their last route yet, and until when.
    settling: BTreeMap<TopicId, Instant>,
    /// Topics that have a new reader, which may need their retired queues, and those whose survey for it is under way.
    to_examine: BTreeSet<TopicId>,
    examining: BTreeSet<TopicId>,
}

struct Job {
    resize: Resize,
    /// The appender's mark at which the phase is committed. No step is taken before.
    mark: u64,
    is_due: bool,
    /// The phase for which a survey or a sweep is under way. A job has one at a time, even across phases.
    awaited: Option<Arc<Topic>>,
    /// The first few, as of the last survey.
    blockers: Vec<Blocker>,
}

impl Resizes {
    pub fn new(now: Instant) -> Resizes {
        let (jobs, settling, to_examine, examining) = Default::default();
        Resizes { started: now, jobs, settling, to_examine, examining }
    }

    /// Takes a broadcast member's offsets, by queue id.
    pub fn handle_progress(
        &mut self,
        id: TopicId,
        group: Name,
        client: Name,
        offsets: BTreeMap<u32, QueueOffset>,
        now: Instant,
    ) {
        if let Some(job) = self.jobs.get_mut(&id) {
            job.resize.handle_progress(group, client, offsets, now);
        }
    }

    pub fn blockers(&self, id: TopicId) -> &[Blocker] {
        self.jobs.get(&id).map_or(&[], |job| &job.blockers)
    }
}

impl Coordinator {
    /// Call whenever a topic's record has been staged, and for each topic at the start.
    pub(super) fn begin_phase(&mut self, id: TopicId, now: Instant) {
        let Some(topic) = self.tentative.topic_by_id(id).cloned() else { return };
        let old = self.resizes.jobs.remove(&id);
        if topic.phase() == Phase::Steady && old.is_none() {
            return;
        }
        let (phase, read, active) = (topic.phase(), topic.read_queues, topic.active_queues);
        tracing::info!(topic = &*topic.name, ?phase, read, active, "resizing");
        self.resizes.settling.insert(id, now + UNSETTLED_FOR);
        let settings = &self.shared.settings;
        let resize = Resize::begin(topic, settings.resize_grace, now);
        self.resizes.jobs.insert(
            id,
            Job {
                resize,
                mark: self.mark,
                is_due: true,
                awaited: old.and_then(|job| job.awaited),
                blockers: Vec::new(),
            },
        );
    }

    pub(super) fn poll_resizes(&mut self, cx: &mut Context<'_>) {
        self.resizes.jobs.retain(|&id, job| {
            if job.awaited.is_some() || !cx.appender.has_applied(job.mark) {
                return true;
            } else if job.resize.topic.phase() == Phase::Steady || self.tentative.topic_by_id(id).is_none() {
                return false;
            } else if std::mem::take(&mut job.is_due) {
                job.awaited = Some(job.resize.topic.clone());
                TopicScan::start(Purpose::Resize, id, &job.resize.topic, cx.mailbox);
            }
            true
        });
        if self.resizes.to_examine.is_empty() || cx.appender.check_open().is_err() {
            return;
        }
        for id in &self.resizes.to_examine - &self.resizes.examining {
            self.resizes.to_examine.remove(&id);
            if let Some(topic) = self.tentative.topic_by_id(id) {
                self.resizes.examining.insert(id);
                TopicScan::start(Purpose::Reopen, id, topic, cx.mailbox);
            }
        }
    }

    /// Call when a reader has come to a topic. The retired queues that it needs are put back into the route.
    pub(super) fn examine_retired_queues(&mut self, name: &str) {
        if let Some((id, _)) = self.tentative.topic(name).filter(|(_, it)| it.opened_queues > it.read_queues)
        {
            self.resizes.to_examine.insert(id);
        }
    }

    /// Raises the read count, which begins a drain. A drain that is under way begins again, since what it knows of the
    /// readers may be out of date.
    pub(super) fn reopen(&mut self, id: TopicId, read_queues: u32, cx: &mut Context<'_>) {
        let Some(topic) = self.tentative.topic_by_id(id) else { return };
        let read_queues = read_queues.max(topic.read_queues);
        if read_queues > topic.target.read_queues && !is_disabled!(Reopen) {
            let target = Target { is_forced: false, ..topic.target };
            self.stage(id, CatalogChange::Topic(Topic { read_queues, target, ..Topic::clone(topic) }), cx);
        }
    }

    /// Asks broadcast members how far they are, and hurries the groups that gain by it.
    pub(super) fn nudge_consumers(&mut self, cx: &mut Context<'_>) {
        let (now, resizes) = (cx.now, &mut self.resizes);

        resizes.settling.retain(|_, until| now < *until);
        for job in resizes.jobs.values_mut() {
            job.is_due = true;
            job.resize.forget_departed(now);
        }
        let topics: BTreeSet<_> = resizes.settling.keys().chain(resizes.jobs.keys()).copied().collect();
        for id in topics {
            let Some(topic) = self.tentative.topic_by_id(id).cloned() else { continue };
            for group in self.tentative.subscribers(&topic.name).cloned().collect::<Vec<_>>() {
                // A notice makes a client act on a new route at once. That would only put the members of a
                // concurrent group further out of step, whereas these two kinds wait for their slowest member.
                if (group.is_broadcast || group.takes_locks) && self.resizes.settling.contains_key(&id) {
                    self.notify(&group.name, cx);
                }
                if group.is_broadcast && topic.phase() == Phase::Draining {
                    self.ask_members(id, &group.name, cx);
                }
            }
        }
    }

    pub(super) fn handle_survey(&mut self, survey: TopicScan, cx: &mut Context<'_>) {
        let TopicScan { purpose, topic: id, mut queues, offset_room } = survey;
        let purpose = match purpose {
            Purpose::Stats(reply_to) => return self.report_topic(reply_to, id, &queues, cx),
            Purpose::Groups(reply_to) => return self.report_groups(reply_to, id, &queues, cx),
            Purpose::Readers(reply_to, only) => return self.report_readers(reply_to, id, only, &queues, cx),
            Purpose::Reopen => {
                self.resizes.examining.remove(&id);
                Purpose::Reopen
            }
            own => own,
        };
        let Some(topic) = self.tentative.topic_by_id(id).cloned() else {
            match purpose {
                Purpose::Status(reply_to) => {
                    cx.mailbox.refuse(reply_to, &ErrorKind::NoSuchTopic.because("the topic was deleted"))
                }
                Purpose::Resize => _ = self.resizes.jobs.remove(&id),
                _ => {}
            }
            return;
        };
        queues.resize_with(topic.opened_queues as usize, QueueSnapshot::default);
        let offset_room = offset_room * if id.is_ordered() { 1 } else { cx.mailbox.shards() };
        let groups = self.readers(&topic.name, &queues, cx.now);
        let snapshot =
            TopicSnapshot { rules: self.start_rules(&topic.name, &groups), groups, queues, offset_room };
        if let Purpose::Status(reply_to) = purpose {
            let status = self.status(id, &topic, &snapshot, cx.now);
            return self.succeed(reply_to, cx, |answer| answer.json(&status));
        } else if let Purpose::Reopen = purpose {
            let needed = snapshot.read_queues_needed(&topic);
            if cx.appender.check_open().is_err() {
                self.resizes.to_examine.insert(id);
            } else if needed > topic.read_queues {
                self.reopen(id, needed, cx);
            }
            return;
        }
        let Some(job) = self.job_if_unchanged(id).filter(|_| cx.appender.check_open().is_ok()) else {
            return;
        };
        job.blockers = job.resize.blockers(&snapshot, cx.now).into_iter().take(BLOCKERS_KEPT).collect();
        let queues = topic.changing_queues();
        let sweep = match job.resize.decide(&snapshot, cx.now) {
            Step::Wait => return,
            Step::Advance(next) => return self.stage(id, CatalogChange::Topic(next), cx),
            Step::Open(groups) => Fanout::Open { topic: id, queues, groups: groups.into() },
            Step::Close => Fanout::Close { topic: id, queues },
            Step::Retire(readers) => Fanout::Retire { topic: id, queues, readers: readers.into() },
        };
        job.awaited = Some(topic);
        self.sweep(sweep, Finish::Prepare(id), cx);
    }

    pub(super) fn handle_prepared(&mut self, id: TopicId) {
        if let Some(job) = self.job_if_unchanged(id) {
            job.resize.handle_prepared();
            job.is_due = true;
        }
    }

    /// Ends the job's wait. What it waited for is of no use if a new target has begun another phase meanwhile.
    fn job_if_unchanged(&mut self, id: TopicId) -> Option<&mut Job> {
        let job = self.resizes.jobs.get_mut(&id)?;
        job.awaited.take().is_some_and(|awaited| Arc::ptr_eq(&awaited, &job.resize.topic)).then_some(job)
    }

    fn ask_members(&mut self, id: TopicId, group: &Name, cx: &mut Context<'_>) {
        let due: Vec<_> =
            self.members.of(group).map(|it| (it.session.clone(), progress_of(it, group, id))).collect();
        for (session, question) in due {
            if let Some(job) = self.resizes.jobs.get_mut(&id) {
                job.resize.handle_asked(group.clone(), question.client.clone(), cx.now);
            }
            self.ask_progress(&session, question, cx);
        }
    }

    /// For these groups and for the broadcast members that are known on the topic. A reader whose origin is still
    /// provisional has none yet, so it counts as wanting everything, but reopens nothing.
    fn start_rules(&self, topic: &Name, groups: &BTreeMap<Name, GroupSnapshot>) -> BTreeMap<Name, StartRule> {
        let known = self.tentative.origins_on(topic, &Name::default()).map(|(name, _)| name);
        let clustering = groups.iter().filter(|(_, readers)| !readers.is_broadcast).map(|(name, _)| name);
        let names = clustering.chain(known.filter(|name| reader::is_member(name)));
        let young_age = self.shared.settings.young_queue_age;
        names
            .filter(|&name| !self.provisional.contains_key(&(topic.clone(), name.clone())))
            .filter_map(|name| Some((name.clone(), StartRule::of(&self.tentative, topic, name, young_age)?)))
            .collect()
    }

    /// Every group that subscribes to the topic or has an offset in it.
    fn readers(&self, topic: &str, queues: &[QueueSnapshot], now: Instant) -> BTreeMap<Name, GroupSnapshot> {
        let subscribers = self.tentative.subscribers(topic).map(|group| &group.name);
        let committers = queues.iter().flat_map(|queue| &queue.offsets).map(|(name, _)| name);
        let committers = committers.filter(|name| !reader::is_member(name));
        let mut groups: BTreeMap<_, _> =
            subscribers.chain(committers).map(|name| (name.clone(), GroupSnapshot::default())).collect();
        let has_just_started =
            now - self.resizes.started < RETURN_WITHIN.min(self.shared.settings.resize_grace);
        for (name, readers) in &mut groups {
            readers.is_broadcast =
                self.tentative.group(name).is_some_and(|group| group.settings.is_broadcast);
            let reading = self.members.of(name).filter(|member| member.subscriptions.has_topic(topic));
            readers.members = reading.map(|member| (member.client_id.clone(), member.session.id)).collect();
            if readers.is_broadcast && self.tentative.subscription(name, topic).is_some() {
                readers.vanished = self
                    .members
                    .vanished(name)
                    .cloned()
                    .map(Some)
                    .chain(has_just_started.then_some(None))
                    .collect();
            }
        }
        groups
    }

    fn status(&self, id: TopicId, topic: &Topic, snapshot: &TopicSnapshot, now: Instant) -> TopicStatus {
        let queue = |(id, report): (u32, &QueueSnapshot)| QueueStatus {
            id,
            state: topic.queue_state(id),
            min_offset: report.min_offset,
            max_offset: report.max_offset,
            last_store_ms: (report.max_offset > QueueOffset::ZERO).then_some(report.last_store_ms),
        };
        let group = |(name, readers): (&Name, &GroupSnapshot)| GroupStatus {
            group: name.to_string(),
            members: readers.members.len(),
            broadcast: readers.is_broadcast,
            orderly: self.tentative.group(name).is_some_and(|group| group.settings.takes_locks),
        };
        TopicStatus {
            phase: topic.phase(),
            read_queues: topic.read_queues,
            active_queues: topic.active_queues,
            write_queues: topic.offer().write_queue_nums,
            target_read_queues: topic.target.read_queues,
            target_active_queues: topic.target.active_queues(),
            slots: topic.slots,
            queues: (0..).zip(&snapshot.queues).map(queue).collect(),
            groups: snapshot.groups.iter().map(group).collect(),
            blockers: self
                .resizes
                .jobs
                .get(&id)
                .map(|job| job.resize.blockers(snapshot, now))
                .unwrap_or_default(),
        }
    }
}
