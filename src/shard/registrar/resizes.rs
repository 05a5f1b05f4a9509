//! Drives each topic's [`Resize`]: surveys the queues once a second, asks the consumers, and takes the next step.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Desk, Finish, Registrar, Request};
use crate::log::TopicId;
use crate::shard::intake::{Declined, Incoming};
use crate::shard::peer::{Permit, Pool};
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
use crate::wire::heartbeat::MessageQueue;
use crate::wire::resize::{GroupStatus, Phase, QueueStatus, TopicStatus};

/// After a start, every client that is alive has sent a heartbeat within this time.
const RETURN_WITHIN: Duration = Duration::from_secs(40);
const ANSWER_WITHIN: Duration = Duration::from_secs(10);

pub struct Resizes {
    started: Instant,
    jobs: BTreeMap<TopicId, Job>,
    /// Topics whose consumers may not have their last route yet, and until when.
    settling: BTreeMap<TopicId, Instant>,
    /// The requests 221 that may yet be answered, oldest first.
    questions: VecDeque<Question>,
    next_question: i32,
}

struct Job {
    resize: Resize,
    /// The journal's mark at which the phase is committed. No step is taken before.
    mark: u64,
    is_due: bool,
    /// The phase for which a survey or a sweep is under way. A job has one at a time, even across phases.
    awaited: Option<Arc<Topic>>,
}

struct Question {
    number: i32,
    asked: Instant,
    topic: TopicId,
    group: Name,
    client: Name,
}

/// A consumer's answer to a request 221.
pub struct Progress {
    permit: Permit,
    number: i32,
    offsets: Vec<(MessageQueue, u64)>,
}

impl Resizes {
    pub fn new(now: Instant) -> Resizes {
        let (jobs, settling, questions) = Default::default();
        Resizes { started: now, jobs, settling, questions, next_question: 0 }
    }
}

/// Takes an answer from a client. Request 221 is the only one that wants any, and one that is no use counts as none.
pub fn accept_answer(incoming: &mut Incoming<'_>) -> Result<(), Declined> {
    if incoming.header.code == response::SUCCESS && incoming.connection.has_sent_heartbeat {
        let permit = incoming.ticket(Pool::Control, 2 * incoming.body.len())?.permit;
        if let Some(offsets) = decode_table(incoming.body, "messageQueueTable") {
            incoming.post.tell_registrar(Request::Progress(Progress {
                permit,
                number: incoming.header.opaque,
                offsets,
            }));
        }
    }
    Ok(())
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
            Job { resize, mark: self.mark, is_due: true, awaited: old.and_then(|job| job.awaited) },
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
        resizes.questions.retain(|question| now - question.asked < ANSWER_WITHIN);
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

    pub(super) fn handle_progress(
        &mut self,
        Progress { permit, number, offsets }: Progress,
        desk: &mut Desk<'_>,
    ) {
        let is_meant = |question: &&Question| {
            let member = self.members.get(&question.group, permit.peer().id);
            question.number == number && member.is_some_and(|member| member.client_id == question.client)
        };
        if let Some(Question { topic, group, client, .. }) = self.resizes.questions.iter().find(is_meant)
            && let Some(job) = self.resizes.jobs.get_mut(topic)
        {
            let broker = &self.shared.routes.local().name;
            let ours = offsets
                .iter()
                .filter(|(queue, _)| queue.broker_name == *broker && *queue.topic == *job.resize.topic.name);
            let offsets = ours.map(|(queue, offset)| (queue.queue_id, *offset)).collect();
            job.resize.handle_progress(group.clone(), client.clone(), offsets, desk.now);
        }
        desk.post.output(&permit.peer().clone(), Vec::new(), Some(permit));
    }

    pub(super) fn handle_survey(&mut self, survey: Survey, desk: &mut Desk<'_>) {
        let Survey { purpose, topic: id, mut queues, offset_room } = survey;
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
            let resizes = &mut self.resizes;
            if let Some(job) = resizes.jobs.get_mut(&id) {
                job.resize.handle_asked(group.clone(), member.client_id.clone(), desk.now);
            }
            if !member.peer.has_room(Pool::Output, true) {
                continue;
            }
            resizes.next_question = resizes.next_question.wrapping_add(1);
            let (number, client, mut frame) = (resizes.next_question, member.client_id.clone(), Vec::new());
            Command::request(&mut frame, request::CONSUMER_STATUS, number)
                .text("topic", topic)
                .text("group", group)
                .finish();
            desk.post.output(&member.peer, frame, None);
            resizes.questions.push_back(Question {
                number,
                asked: desk.now,
                topic: id,
                group: group.clone(),
                client,
            });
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
