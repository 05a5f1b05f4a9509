//! Queue locks for orderly consumers (41, 42).
//!
//! A lock outlives its connection, and a change of holder is durable before it is answered, so that not even a
//! restart allows two holders. Only while the log takes no records are locks granted from memory.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use serde_json::json;

use super::groups::BODY_EXPANSION;
use super::{Context, Coordinator, Request};
use crate::engine::appender::unknown;
use crate::engine::dispatcher::{Declined, Incoming};
use crate::engine::offsets::find_queue;
use crate::engine::session::{Pool, ReplyTo, Session};
use crate::engine::settings::DISK_DEADLINE;
use crate::flush::Unconfirmed;
use crate::log::TopicId;
use crate::model::queue::MessageQueue;
use crate::model::{Name, RequestError, names};
use crate::state::Catalog;
use crate::state::change::{CatalogChange, Group, Lock};
use crate::state::locks::{Grant, Grants, LockKey};
use crate::wire::code::request;
use crate::wire::heartbeat::LockRequest;
use crate::wire::json_body;
use crate::wire::pull::QueueName;

/// Java waits one second for an answer, and then closes its connection.
const ANSWER_WITHIN: Duration = Duration::from_millis(750);
/// A client's new connection can be read before we see that it has closed its old one.
const CLOSE_SEEN_WITHIN: Duration = Duration::from_millis(200);
/// A successor begins every grant anew, after our last commit. For this long after a commit, a renewal that a client
/// trusts for 30 s therefore ends before the successor's grant of 60 s does.
const LEAD_TRUSTED_FOR: Duration = Duration::from_secs(25);
/// An orderly consumer locks its queues as soon as it has joined.
const LOCKS_WITHIN: Duration = Duration::from_secs(3);
/// One whose locks have lapsed goes on pulling, and asks again at its next renewal.
const RELOCKS_WITHIN: Duration = Duration::from_secs(25);
const LAPSE_REMEMBERED_FOR: Duration = Duration::from_secs(600);

/// Ends the logged holder's name if several connections have its client id. A restart forgets which of them held the
/// lock, and this makes the name nobody's, so that the lock is free only when its grant has run out.
const TWIN_SUFFIX: &str = " (one of several)";

/// The grants, and the requests for them that are not answered yet.
pub struct Locks {
    grants: Grants<Arc<Session>>,
    /// Requests for a lock that the same client id holds on another connection, with the time of their arrival.
    contested: VecDeque<(Instant, ReplyTo, LockRequest)>,
    unanswered: Vec<Unanswered>,
    /// In a cluster whose commits are too slow to wait for: a record that was staged at this time has committed, so no
    /// other node led then.
    lead_proved: Option<Instant>,
    /// The appender's mark and the time of the next such record.
    next_proof: Option<(u64, Instant)>,
    /// Orderly groups that have members and no lock, and when they stop counting as orderly.
    lockless: BTreeMap<Name, Instant>,
    last_lapse: Option<Instant>,
}

/// An answer that waits for the log.
struct Unanswered {
    reply_to: ReplyTo,
    group: Name,
    deadline: Instant,
    mark: u64,
    /// Each granted queue, with the mark at which its holder is durable. `None` answers an unlock.
    granted: Option<Vec<(MessageQueue, u64)>>,
}

/// Whether a client may have a lock.
#[derive(PartialEq, Eq)]
enum Availability {
    Free,
    Taken,
    /// Its own id holds it on another connection that is still open.
    Contested,
}

impl Locks {
    pub fn new(catalog: &Catalog, now: Instant) -> Locks {
        let (contested, unanswered, lockless) = Default::default();
        let grants = Grants::new(catalog, now);
        Locks {
            grants,
            contested,
            unanswered,
            lead_proved: None,
            next_proof: None,
            lockless,
            last_lapse: None,
        }
    }

    pub fn poll_deadline(&self) -> Option<Instant> {
        let contested = self.contested.front().map(|(arrived, ..)| *arrived + CLOSE_SEEN_WITHIN);
        self.unanswered.iter().map(|it| it.deadline).chain(contested).min()
    }
}

pub fn accept(incoming: &mut Incoming<'_>) -> Result<(), Declined> {
    let reply_to = incoming.reply_to(Pool::Control, BODY_EXPANSION * incoming.body.len())?;
    let request: LockRequest = json_body("lock request", incoming.body)?;
    names::check_group(&request.consumer_group)?;
    names::check_client_id(&request.client_id)?;
    let kind = if incoming.header.code == request::LOCK_QUEUES { Request::Lock } else { Request::Unlock };
    incoming.mailbox.tell_coordinator(kind(reply_to, request));
    Ok(())
}

impl Coordinator {
    pub(super) fn lock(&mut self, reply_to: ReplyTo, request: LockRequest, cx: &mut Context<'_>) {
        let group = Name::from(&*request.consumer_group);
        let mut keys = request.mq_set.iter().filter_map(|queue| self.lock_key(queue, &group));
        if keys.any(|key| {
            self.availability(&key, &request.client_id, reply_to.session(), cx.now) == Availability::Contested
        }) {
            self.locks.contested.push_back((cx.now, reply_to, request));
        } else {
            self.grant(cx.now, reply_to, request, cx);
        }
    }

    fn grant(&mut self, arrived: Instant, reply_to: ReplyTo, request: LockRequest, cx: &mut Context<'_>) {
        let (group, client) = (Name::from(request.consumer_group), Name::from(request.client_id));
        if let Err(error) = self.check_may_lead(cx).and_then(|()| self.note_orderly(&group, cx)) {
            return cx.mailbox.refuse(reply_to, &error);
        }
        let has_twin = self
            .members
            .of(&group)
            .any(|it| it.client_id == client && it.session.id != reply_to.session().id)
            && self.members.get(&group, reply_to.session().id).is_some();
        let holder: Name = if has_twin { format!("{client}{TWIN_SUFFIX}").into() } else { client.clone() };
        // Behind a stalled disk's backlog a record would not even be staged, so nothing could be waited for.
        let may_change = self.is_log_closed() || cx.appender.check_open().is_ok();
        let mut granted = Vec::new();
        for queue in request.mq_set {
            let Some(key) = self.lock_key(&queue, &group) else { continue };
            if self.availability(&key, &client, reply_to.session(), cx.now) != Availability::Free {
                continue;
            }
            let mark = if self.tentative.locks().get(&key) == Some(&holder) {
                self.locks.grants.get(&key).map_or(0, |grant| grant.barrier)
            } else if may_change && self.check_memory().is_ok() {
                self.set_holder(&key, Some(holder.clone()), cx);
                self.mark
            } else {
                continue;
            };
            self.locks.grants.put(
                key,
                Grant { renewed: cx.now, session: Some(reply_to.session().clone()), barrier: mark },
            );
            granted.push((queue, mark));
        }
        let mut mark = granted.iter().map(|(_, mark)| *mark).max().unwrap_or(0);
        if self.shared.is_in_group && !granted.is_empty() {
            self.prove_lead(cx);
            mark = self.mark;
            self.locks.next_proof.get_or_insert((mark, cx.now));
        }
        let deadline = arrived + ANSWER_WITHIN;
        self.locks.unanswered.push(Unanswered { reply_to, group, deadline, mark, granted: Some(granted) });
    }

    pub(super) fn unlock(&mut self, reply_to: ReplyTo, request: LockRequest, cx: &mut Context<'_>) {
        if let Err(error) = self.check_may_lead(cx) {
            return cx.mailbox.refuse(reply_to, &error);
        }
        let group = Name::from(request.consumer_group);
        for queue in &request.mq_set {
            let is_theirs = |key: &LockKey| {
                self.holder(key) == Some(&request.client_id)
                    && self.availability(key, &request.client_id, reply_to.session(), cx.now)
                        == Availability::Free
            };
            if let Some(key) = self.lock_key(queue, &group).filter(is_theirs) {
                self.set_holder(&key, None, cx);
            }
        }
        let (deadline, mark) = (cx.now + ANSWER_WITHIN, self.mark);
        self.locks.unanswered.push(Unanswered { reply_to, group, deadline, mark, granted: None });
    }

    /// Answers the requests whose records are durable, and those whose clients would not wait any longer.
    pub(super) fn poll_locks(&mut self, cx: &mut Context<'_>) {
        while let Some((arrived, reply_to, request)) =
            self.locks.contested.pop_front_if(|(arrived, ..)| *arrived + CLOSE_SEEN_WITHIN <= cx.now)
        {
            self.grant(arrived, reply_to, request, cx);
        }
        if let Some((_, staged)) = self.locks.next_proof.take_if(|(mark, _)| cx.appender.has_applied(*mark)) {
            self.locks.lead_proved = Some(staged).filter(|&staged| cx.now - staged >= ANSWER_WITHIN);
        }
        if self.locks.unanswered.is_empty() {
            return;
        }
        let is_from_memory = self.is_log_closed() && self.check_may_lead(cx).is_ok();
        let is_settled = |it: &Unanswered| is_from_memory || cx.appender.has_applied(it.mark);
        let is_lead_certain = !self.shared.is_in_group
            || self.locks.lead_proved.is_some_and(|at| cx.now - at < LEAD_TRUSTED_FOR);
        for answer in self.locks.unanswered.extract_if(.., |it| is_settled(it) || it.deadline <= cx.now) {
            let is_settled = is_settled(&answer);
            let Some(granted) = answer.granted else {
                cx.mailbox.succeed(answer.reply_to, |answer| answer.finish());
                continue;
            };
            // The disk is slow. The client gets what is safe already, and is soon told to ask for the rest again.
            let is_safe = |mark: u64| is_settled || (is_lead_certain && cx.appender.has_applied(mark));
            let queues: Vec<_> =
                granted.iter().filter(|(_, mark)| is_safe(*mark)).map(|(queue, _)| queue).collect();
            if queues.len() < granted.len() && self.members.of(&answer.group).next().is_some() {
                self.nudged.insert(answer.group, cx.now + DISK_DEADLINE);
            }
            if queues.is_empty() && !granted.is_empty() {
                cx.mailbox.refuse(answer.reply_to, &unknown(&Unconfirmed::Deadline));
            } else {
                cx.mailbox.succeed(answer.reply_to, |answer| answer.json(&json!({ "lockOKMQSet": queues })));
            }
        }
    }

    /// Call once a second.
    pub(super) fn expire_locks(&mut self, cx: &mut Context<'_>) {
        for key in self.locks.grants.expired(cx.now) {
            self.locks.last_lapse = Some(cx.now);
            self.set_holder(&key, None, cx);
            self.watch_for_locks(&key.1, cx.now);
        }
        let due: Vec<_> = self.locks.lockless.extract_if(.., |_, ends| *ends <= cx.now).collect();
        for (name, _) in due {
            if let Some(group) = self.tentative.group(&name).filter(|_| self.is_lockless(&name)) {
                let group = Group { takes_locks: false, ..group.settings.clone() };
                self.note(TopicId::NONE, CatalogChange::Group(group), cx);
            }
        }
    }

    /// Call at each heartbeat. A group whose members take no locks is no longer orderly, whatever it once was.
    pub(super) fn watch_for_locks(&mut self, group: &Name, now: Instant) {
        if self.is_lockless(group) {
            let has_lapsed = self.locks.last_lapse.is_some_and(|at| now - at < LAPSE_REMEMBERED_FOR);
            let patience = if has_lapsed { RELOCKS_WITHIN } else { LOCKS_WITHIN };
            self.locks.lockless.entry(group.clone()).or_insert(now + patience);
        }
    }

    fn is_lockless(&self, group: &str) -> bool {
        self.tentative.group(group).is_some_and(|group| group.settings.takes_locks)
            && !self.locks.grants.has_any(group)
            && self.members.of(group).next().is_some()
    }

    /// In a cluster a failed log means that another node is taking over, and will grant the locks.
    fn check_may_lead(&self, cx: &Context<'_>) -> Result<(), RequestError> {
        if self.shared.is_in_group && self.shared.progress.failure().is_some() {
            return cx.appender.check_open();
        }
        Ok(())
    }

    /// The client id that holds a lock.
    fn holder(&self, key: &LockKey) -> Option<&str> {
        let name = self.tentative.locks().get(key)?;
        let is_connection_known = self.locks.grants.get(key).is_some_and(|grant| grant.session.is_some());
        Some(name.strip_suffix(TWIN_SUFFIX).filter(|_| is_connection_known).unwrap_or(name))
    }

    fn availability(&self, key: &LockKey, client: &str, asker: &Session, now: Instant) -> Availability {
        let Some(grant) = self.locks.grants.unexpired(key, now) else { return Availability::Free };
        if self.holder(key) != Some(client) {
            return Availability::Taken;
        }
        let Some(holder) = grant.session.as_ref().filter(|holder| holder.id != asker.id) else {
            return Availability::Free;
        };
        // A member that was here while the holder renewed is another client with the same id, not its successor.
        let is_twin = self.members.get(&key.1, asker.id).is_some_and(|member| member.joined < grant.renewed);
        if is_twin {
            Availability::Taken
        } else if holder.is_closed.load(Relaxed) {
            Availability::Free
        } else {
            Availability::Contested
        }
    }

    /// Heartbeats do not say that a group is orderly; only a request for a lock does.
    fn note_orderly(&mut self, name: &Name, cx: &mut Context<'_>) -> Result<(), RequestError> {
        self.locks.lockless.remove(name);
        let known = self.tentative.group(name).map(|group| group.settings.clone());
        // Older Java clients take locks for a broadcast group too, but it commits nothing that could pass a cut.
        if known.as_ref().is_some_and(|group| group.takes_locks || group.is_broadcast) {
            return Ok(());
        } else if known.is_none() {
            self.check_memory()?;
        }
        let start = known.map(|group| group.start).unwrap_or_default();
        let group = Group { name: name.clone(), is_broadcast: false, start, takes_locks: true };
        self.note(TopicId::NONE, CatalogChange::Group(group), cx);
        Ok(())
    }

    fn lock_key(&self, queue: &MessageQueue, group: &Name) -> Option<LockKey> {
        let key =
            find_queue(&self.tentative, QueueName { topic: &queue.topic, queue_id: queue.queue_id }).ok()?;
        Some((key, group.clone()))
    }

    fn set_holder(&mut self, key: &LockKey, holder: Option<Name>, cx: &mut Context<'_>) {
        self.locks.grants.release(key);
        self.note(
            key.0.topic,
            CatalogChange::Lock(Lock { queue: key.0.queue, group: key.1.clone(), holder }),
            cx,
        );
    }
}
