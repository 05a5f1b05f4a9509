//! Queue locks, with which one member of an orderly group has a queue to itself.
//!
//! A lock outlives its connection, and a change of holder is durable before it is answered, so that not even a
//! restart allows two holders. Only while the log takes no records are locks granted from memory.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::filters::GroupMembers;
use super::groups::GroupCoordinator;
use super::lock_table::{Grant, LockKey, LockTable};
use super::writer::Context;
use crate::engine::api::{LockRequest, Response};
use crate::engine::append::Barrier;
use crate::engine::session::{ReplyTo, Session};
use crate::engine::settings::DISK_DEADLINE;
use crate::engine::shared::{find_queue, unknown};
use crate::flush::Unconfirmed;
use crate::log::TopicId;
use crate::model::{MessageQueue, Name, Result};
use crate::state::change::{CatalogChange, Group, Lock};
use crate::state::{Catalog, ConnectionId, Members};

/// Java waits one second for a response, and then closes its connection.
const ANSWER_WITHIN: Duration = Duration::from_millis(750);
/// A client's new connection can be read before we see that it has closed its old one.
const CLOSE_SEEN_WITHIN: Duration = Duration::from_millis(200);
/// A successor begins every lock's 60 s anew, after our last commit. For this long after a commit, a renewal that a
/// client trusts for 30 s therefore ends before the successor could give the lock to another.
const LEAD_TRUSTED_FOR: Duration = Duration::from_secs(25);
/// An orderly consumer locks its queues as soon as it has joined.
const LOCKS_WITHIN: Duration = Duration::from_secs(3);
/// One whose locks have expired goes on pulling, and asks again at its next renewal.
const RELOCKS_WITHIN: Duration = Duration::from_secs(25);
const EXPIRY_REMEMBERED_FOR: Duration = Duration::from_secs(600);

/// Ends the logged holder's name if several connections have its client id. A restart forgets which of them held the
/// lock, and this makes the name nobody's, so that the lock is free only when it has expired.
const TWIN_SUFFIX: &str = " (one of several)";

/// Owns the locks' times and the requests for them that are not answered yet. It promises that no two clients hold one
/// lock, and that every request is answered within 750 ms.
pub struct QueueLocks {
    table: LockTable,
    /// Requests for a lock that the same client id holds on another connection, with the time of their arrival.
    contested: VecDeque<(Instant, ReplyTo, LockRequest)>,
    unanswered: Vec<Unanswered>,
    /// In a cluster whose commits are too slow to wait for: a record that was staged at this time has committed, so no
    /// other node led then.
    lead_proved: Option<Instant>,
    /// The barrier and the time of the next such record.
    next_proof: Option<(Barrier, Instant)>,
    /// Orderly groups that have members and no lock, and when they stop counting as orderly.
    lockless: BTreeMap<Name, Instant>,
    last_expiry: Option<Instant>,
}

/// A response that waits for the log.
struct Unanswered {
    reply_to: ReplyTo,
    group: Name,
    deadline: Instant,
    barrier: Barrier,
    /// Each granted queue, with the point at which its holder is durable. `None` for an unlock.
    granted: Option<Vec<(MessageQueue, Barrier)>>,
}

/// Whether a client may have a lock.
#[derive(PartialEq, Eq)]
enum Availability {
    Free,
    Taken,
    /// Its own id holds the lock on another connection that is still open.
    Contested,
}

/// The client that asks for locks, and what its request is judged by.
struct Asker<'a> {
    client_id: &'a str,
    connection: ConnectionId,
    members: &'a Members<Arc<Session>>,
    now: Instant,
}

impl QueueLocks {
    pub fn new(catalog: &Catalog, now: Instant) -> QueueLocks {
        let (contested, unanswered, lead_proved, next_proof, lockless, last_expiry) = Default::default();
        let table = LockTable::recover(catalog, now);
        QueueLocks { table, contested, unanswered, lead_proved, next_proof, lockless, last_expiry }
    }

    pub fn poll_deadline(&self) -> Option<Instant> {
        let contested = self.contested.front().map(|(arrived, ..)| *arrived + CLOSE_SEEN_WITHIN);
        self.unanswered.iter().map(|it| it.deadline).chain(contested).min()
    }

    pub fn lock(
        &mut self,
        reply_to: ReplyTo,
        request: LockRequest,
        members: &GroupMembers,
        cx: &mut Context,
    ) {
        let asker =
            Asker { client_id: &request.client_id, connection: reply_to.session().id, members, now: cx.now };
        let mut keys =
            request.queues.iter().filter_map(|queue| lock_key(queue, &request.group, cx.catalog()));
        if keys.any(|key| self.availability(&key, &asker, cx.catalog()) == Availability::Contested) {
            self.contested.push_back((cx.now, reply_to, request));
        } else {
            self.grant(cx.now, reply_to, request, members, cx);
        }
    }

    fn grant(
        &mut self,
        arrived: Instant,
        reply_to: ReplyTo,
        request: LockRequest,
        members: &GroupMembers,
        cx: &mut Context,
    ) {
        let LockRequest { group, client_id, queues } = request;
        if let Err(error) = check_may_lead(cx).and_then(|()| self.note_orderly(&group, cx)) {
            return cx.mailbox.fail(reply_to, error);
        }
        let session = reply_to.session();
        let asker = Asker { client_id: &client_id, connection: session.id, members, now: cx.now };
        let has_twin = members.of(&group).any(|it| it.client_id == client_id && it.session.id != session.id)
            && members.get(&group, session.id).is_some();
        let holder: Name =
            if has_twin { format!("{client_id}{TWIN_SUFFIX}").into() } else { client_id.clone() };
        // Behind a stalled disk's backlog a record would not even be staged, so nothing could be waited for.
        let may_change = cx.shared.is_log_closed() || cx.appender.check_open().is_ok();
        let mut granted = Vec::new();
        for queue in queues {
            let Some(key) = lock_key(&queue, &group, cx.catalog()) else { continue };
            if self.availability(&key, &asker, cx.catalog()) != Availability::Free {
                continue;
            }
            let barrier = if cx.catalog().locks().get(&key) == Some(&holder) {
                self.table.get(&key).map(|grant| grant.barrier).unwrap_or_default()
            } else if may_change && cx.check_memory().is_ok() {
                self.set_holder(&key, Some(holder.clone()), cx);
                cx.writer.barrier
            } else {
                continue;
            };
            self.table.put(key, Grant { renewed: cx.now, session: Some(session.clone()), barrier });
            granted.push((queue, barrier));
        }
        let mut barrier = granted.iter().map(|(_, barrier)| *barrier).max().unwrap_or_default();
        if cx.shared.is_replicated && !granted.is_empty() {
            cx.confirm_primary();
            barrier = cx.writer.barrier;
            self.next_proof.get_or_insert((barrier, cx.now));
        }
        let deadline = arrived + ANSWER_WITHIN;
        self.unanswered.push(Unanswered { reply_to, group, deadline, barrier, granted: Some(granted) });
    }

    pub fn unlock(
        &mut self,
        reply_to: ReplyTo,
        request: LockRequest,
        members: &GroupMembers,
        cx: &mut Context,
    ) {
        if let Err(error) = check_may_lead(cx) {
            return cx.mailbox.fail(reply_to, error);
        }
        let LockRequest { group, client_id, queues } = request;
        let asker = Asker { client_id: &client_id, connection: reply_to.session().id, members, now: cx.now };
        for queue in &queues {
            if let Some(key) = lock_key(queue, &group, cx.catalog())
                && self.holder(&key, cx.catalog()) == Some(&client_id)
                && self.availability(&key, &asker, cx.catalog()) == Availability::Free
            {
                self.set_holder(&key, None, cx);
            }
        }
        let deadline = cx.now + ANSWER_WITHIN;
        self.unanswered.push(Unanswered {
            reply_to,
            group,
            deadline,
            barrier: cx.writer.barrier,
            granted: None,
        });
    }

    /// Answers the requests whose records are durable, and those whose clients would not wait any longer.
    pub fn poll(&mut self, groups: &mut GroupCoordinator, cx: &mut Context) {
        while let Some((arrived, reply_to, request)) =
            self.contested.pop_front_if(|(arrived, ..)| *arrived + CLOSE_SEEN_WITHIN <= cx.now)
        {
            self.grant(arrived, reply_to, request, &groups.members, cx);
        }
        if let Some((_, staged)) = self.next_proof.take_if(|(barrier, _)| cx.appender.has_applied(*barrier)) {
            self.lead_proved = if cx.now - staged >= ANSWER_WITHIN { Some(staged) } else { None };
        }
        if self.unanswered.is_empty() {
            return;
        }
        let is_from_memory = cx.shared.is_log_closed() && check_may_lead(cx).is_ok();
        let is_settled = |it: &Unanswered| is_from_memory || cx.appender.has_applied(it.barrier);
        let is_lead_certain =
            !cx.shared.is_replicated || self.lead_proved.is_some_and(|at| cx.now - at < LEAD_TRUSTED_FOR);
        for request in self.unanswered.extract_if(.., |it| is_settled(it) || it.deadline <= cx.now) {
            let is_settled = is_settled(&request);
            let Some(mut granted) = request.granted else {
                cx.mailbox.respond(request.reply_to, Response::Done);
                continue;
            };
            // If the disk is slow, the client gets what is safe already, and is soon told to ask for the rest again.
            let count = granted.len();
            granted
                .retain(|(_, barrier)| is_settled || (is_lead_certain && cx.appender.has_applied(*barrier)));
            if granted.len() < count && groups.members.has_any(&request.group) {
                groups.keep_rebalancing(request.group, cx.now + DISK_DEADLINE);
            }
            if granted.is_empty() && count > 0 {
                cx.mailbox.fail(request.reply_to, unknown(&Unconfirmed::Deadline));
            } else {
                cx.mailbox.respond(
                    request.reply_to,
                    Response::Locked(granted.into_iter().map(|(queue, _)| queue).collect()),
                );
            }
        }
    }

    /// Frees the locks that were not renewed, and notes the groups that have stopped being orderly. Call it once a second.
    pub fn expire(&mut self, members: &GroupMembers, cx: &mut Context) {
        for key in self.table.expired(cx.now) {
            self.last_expiry = Some(cx.now);
            self.set_holder(&key, None, cx);
            self.watch(&key.1, members, cx.catalog(), cx.now);
        }
        let due: Vec<_> = self.lockless.extract_if(.., |_, ends| *ends <= cx.now).collect();
        for (name, _) in due {
            if self.is_lockless(&name, members, cx.catalog())
                && let Some(group) = cx.catalog().group(&name)
            {
                let group = Group { takes_locks: false, ..group.settings.clone() };
                cx.note(TopicId::NONE, CatalogChange::Group(group));
            }
        }
    }

    /// Call at each heartbeat. A group whose members take no locks is no longer orderly, whatever it once was.
    pub fn watch(&mut self, group: &Name, members: &GroupMembers, catalog: &Catalog, now: Instant) {
        if self.is_lockless(group, members, catalog) {
            let has_expired = self.last_expiry.is_some_and(|at| now - at < EXPIRY_REMEMBERED_FOR);
            let patience = if has_expired { RELOCKS_WITHIN } else { LOCKS_WITHIN };
            self.lockless.entry(group.clone()).or_insert(now + patience);
        }
    }

    fn is_lockless(&self, group: &str, members: &GroupMembers, catalog: &Catalog) -> bool {
        catalog.group(group).is_some_and(|group| group.settings.takes_locks)
            && !self.table.has_any(group)
            && members.has_any(group)
    }

    /// The client id that holds a lock.
    fn holder<'a>(&self, key: &LockKey, catalog: &'a Catalog) -> Option<&'a str> {
        let name = catalog.locks().get(key)?;
        let is_connection_known = self.table.get(key).is_some_and(|grant| grant.session.is_some());
        match name.strip_suffix(TWIN_SUFFIX) {
            Some(client_id) if is_connection_known => Some(client_id),
            _ => Some(name),
        }
    }

    fn availability(&self, key: &LockKey, asker: &Asker, catalog: &Catalog) -> Availability {
        let Some(grant) = self.table.unexpired(key, asker.now) else { return Availability::Free };
        if self.holder(key, catalog) != Some(asker.client_id) {
            return Availability::Taken;
        }
        let Some(holder) = grant.session.as_ref().filter(|holder| holder.id != asker.connection) else {
            return Availability::Free;
        };
        // A member that was here while the holder renewed is another client with the same id, not its successor.
        let is_twin =
            asker.members.get(&key.1, asker.connection).is_some_and(|member| member.joined < grant.renewed);
        if is_twin {
            Availability::Taken
        } else if holder.is_closed.load(Relaxed) {
            Availability::Free
        } else {
            Availability::Contested
        }
    }

    /// Heartbeats do not say that a group is orderly. Only a request for a lock does.
    fn note_orderly(&mut self, name: &Name, cx: &mut Context) -> Result<()> {
        self.lockless.remove(name);
        let start = match cx.catalog().group(name).map(|group| &group.settings) {
            // Older Java clients take locks for a broadcast group too, but it commits nothing that could pass a cut.
            Some(group) if group.takes_locks || group.is_broadcast => return Ok(()),
            Some(group) => group.start,
            None => {
                cx.check_memory()?;
                Default::default()
            }
        };
        let group = Group { name: name.clone(), is_broadcast: false, start, takes_locks: true };
        cx.note(TopicId::NONE, CatalogChange::Group(group));
        Ok(())
    }

    fn set_holder(&mut self, key: &LockKey, holder: Option<Name>, cx: &mut Context) {
        self.table.remove(key);
        cx.note(key.0.topic, CatalogChange::Lock(Lock { queue: key.0.queue, group: key.1.clone(), holder }));
    }
}

/// In a cluster a failed log means that another node is taking over, and will grant the locks.
fn check_may_lead(cx: &Context) -> Result<()> {
    if cx.shared.is_replicated && cx.shared.progress.failure().is_some() {
        return cx.appender.check_open();
    }
    Ok(())
}

fn lock_key(queue: &MessageQueue, group: &Name, catalog: &Catalog) -> Option<LockKey> {
    Some((find_queue(catalog, &queue.topic, queue.queue_id).ok()?, group.clone()))
}
