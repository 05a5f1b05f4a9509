//! Drives each topic's [`Resize`]: surveys the queues once a second, asks the consumers, and takes the next step.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::questions;
use super::{Desk, Finish, Registrar};
use crate::log::TopicId;
use crate::shard::survey::{Purpose, Survey};
use crate::shard::sweep::Sweep;
use crate::state::Name;
use crate::state::change::CatalogChange;
use crate::state::resize::{Evidence, QueueReport, Readers, Resize, Step};
use crate::state::topic::Topic;
use crate::state::turns::UNSETTLED_FOR;
use crate::wire::Refusal;
use crate::wire::admin::decode_table;
use crate::wire::code::{request, response};
use crate::wire::command::Command;

use crate::wire::resize::{Blocker, GroupStatus, Phase, QueueStatus, TopicStatus};

/// After a start, every client that is alive has sent a heartbeat within this time.
const RETURN_WITHIN: Duration = Duration::from_secs(40);

const BLOCKERS_KEPT: usize = 10;

pub struct Resizes {
    started: Instant,
    jobs: BTreeMap<TopicId, Job>,
    /// Topics whose consumers may not have their last route yet, and until when.
    settling: BTreeMap<TopicId, Instant>,
}

struct Job {
    resize: Resize,
    /// The journal's mark at which the phase is committed. No step is taken before.
    mark: u64,
    is_due: bool,
    /// The phase for which a survey or a sweep is under way. A job has one at a time, even across phases.
    awaited: Option<Arc<Topic>>,
    /// The first few, as of the last survey.
    blockers: Vec<Blocker>,
}

impl Resizes {
    pub fn new(now: Instant) -> Resizes {
        Resizes { started: now, jobs: BTreeMap::new(), settling: BTreeMap::new() }
    }

    pub fn blockers(&self, id: TopicId) -> &[Blocker] {
        self.jobs.get(&id).map_or(&[], |job| &job.blockers)
    }
}

impl Registrar {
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
        let resize = Resize::begin(topic, settings.resize_grace, settings.omitted_rule, now);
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

    pub(super) fn poll_resizes(&mut self, desk: &mut Desk<'_>) {
        self.resizes.jobs.retain(|&id, job| {
            if job.awaited.is_some() || !desk.journal.has_applied(job.mark) {
                return true;
            } else if job.resize.topic.phase() == Phase::Steady || self.tentative.topic_by_id(id).is_none() {
                return false;
            } else if std::mem::take(&mut job.is_due) {
                job.awaited = Some(job.resize.topic.clone());
                Survey::start(Purpose::Resize, id, &job.resize.topic, desk.post);
            }
            true
        });
    }

    /// Asks broadcast members how far they are, and hurries the groups that gain by it.
    pub(super) fn nudge_consumers(&mut self, desk: &mut Desk<'_>) {
        let (now, resizes) = (desk.now, &mut self.resizes);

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
                    self.notify(&group.name, desk);
                }
                if group.is_broadcast && topic.phase() == Phase::Draining {
                    self.ask_progress(id, &topic.name, &group.name, desk);
                }
            }
        }
    }

    /// Takes a member's answer to a request 221. One that is no use counts as none.
    pub(super) fn handle_progress(
        &mut self,
        id: TopicId,
        group: Name,
        client: Name,
        body: &[u8],
        now: Instant,
    ) {
        if let Some((job, offsets)) =
            self.resizes.jobs.get_mut(&id).zip(decode_table(body, "messageQueueTable"))
        {
            let broker = &self.shared.routes.local().name;
            let ours = offsets
                .iter()
                .filter(|(queue, _)| queue.broker_name == *broker && *queue.topic == *job.resize.topic.name);
            let offsets = ours.map(|(queue, offset)| (queue.queue_id, *offset)).collect();
            job.resize.handle_progress(group, client, offsets, now);
        }
    }

    pub(super) fn handle_survey(&mut self, survey: Survey, desk: &mut Desk<'_>) {
        let Survey { purpose, topic: id, mut queues, offset_room } = survey;
        let purpose = match purpose {
            Purpose::Stats(ticket) => return self.report_topic(ticket, id, &queues, desk),
            Purpose::Groups(ticket) => return self.report_groups(ticket, id, &queues, desk),
            own => own,
        };
        let Some(topic) = self.tentative.topic_by_id(id).cloned() else {
            match purpose {
                Purpose::Status(ticket) => desk
                    .post
                    .refuse(ticket, &Refusal::new(response::TOPIC_NOT_EXIST, "the topic was deleted")),
                _ => _ = self.resizes.jobs.remove(&id),
            }
            return;
        };
        queues.resize_with(topic.opened_queues as usize, QueueReport::default);
        let offset_room = offset_room * if id.is_ordered() { 1 } else { desk.post.shards() };
        let evidence = Evidence { groups: self.readers(&topic.name, &queues, desk.now), queues, offset_room };
        if let Purpose::Status(ticket) = purpose {
            let status = self.status(id, &topic, &evidence, desk.now);
            return self.succeed(ticket, desk, |answer| answer.json(&status));
        }
        let Some(job) = self.job_if_unchanged(id).filter(|_| desk.journal.check_open().is_ok()) else {
            return;
        };
        job.blockers = job.resize.blockers(&evidence, desk.now).into_iter().take(BLOCKERS_KEPT).collect();
        let queues = topic.changing_queues();
        let sweep = match job.resize.decide(&evidence, desk.now) {
            Step::Wait => return,
            Step::Advance(next) => return self.stage(id, CatalogChange::Topic(next), desk),
            Step::Open(groups) => Sweep::Open { topic: id, queues, groups: groups.into() },
            Step::Close => Sweep::Close { topic: id, queues },
        };
        job.awaited = Some(topic);
        self.sweep(sweep, Finish::Prepare(id), desk);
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

    fn ask_progress(&mut self, id: TopicId, topic: &str, group: &Name, desk: &mut Desk<'_>) {
        for member in self.members.of(group) {
            if let Some(job) = self.resizes.jobs.get_mut(&id) {
                job.resize.handle_asked(group.clone(), member.client_id.clone(), desk.now);
            }
            let purpose = questions::Purpose::Progress(id, group.clone(), member.client_id.clone());
            let write = |command: Command<'_>| command.text("topic", topic).text("group", group).finish();
            self.questions.ask(&member.peer, request::CONSUMER_STATUS, write, purpose, desk);
        }
    }

    /// Every group that subscribes to the topic or has an offset in it.
    fn readers(&self, topic: &str, queues: &[QueueReport], now: Instant) -> BTreeMap<Name, Readers> {
        let subscribers = self.tentative.subscribers(topic).map(|group| &group.name);
        let committers = queues.iter().flat_map(|queue| &queue.offsets).map(|(group, _)| group);
        let mut groups: BTreeMap<_, _> =
            subscribers.chain(committers).map(|name| (name.clone(), Readers::default())).collect();
        let has_just_started =
            now - self.resizes.started < RETURN_WITHIN.min(self.shared.settings.resize_grace);
        for (name, readers) in &mut groups {
            readers.is_broadcast =
                self.tentative.group(name).is_some_and(|group| group.settings.is_broadcast);
            let reading =
                self.members.of(name).filter(|member| member.subscriptions.iter().any(|s| s.topic == topic));
            readers.members = reading.map(|member| (member.client_id.clone(), member.peer.id)).collect();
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

    fn status(&self, id: TopicId, topic: &Topic, evidence: &Evidence, now: Instant) -> TopicStatus {
        let queue = |(id, report): (u32, &QueueReport)| QueueStatus {
            id,
            state: topic.queue_state(id),
            min_offset: report.floor,
            max_offset: report.end,
            last_store_ms: (report.end > 0).then_some(report.last_store_ms),
        };
        let group = |(name, readers): (&Name, &Readers)| GroupStatus {
            group: name.to_string(),
            members: readers.members.len(),
            broadcast: readers.is_broadcast,
            orderly: self.tentative.group(name).is_some_and(|group| group.settings.takes_locks),
        };
        TopicStatus {
            phase: topic.phase(),
            read_queues: topic.read_queues,
            active_queues: topic.active_queues,
            write_queues: topic.offer(None).write_queue_nums,
            target_read_queues: topic.target.read_queues,
            target_active_queues: topic.target.active_queues(),
            slots: topic.slots,
            queues: (0..).zip(&evidence.queues).map(queue).collect(),
            groups: evidence.groups.iter().map(group).collect(),
            blockers: self
                .resizes
                .jobs
                .get(&id)
                .map(|job| job.resize.blockers(evidence, now))
                .unwrap_or_default(),
        }
    }
}
