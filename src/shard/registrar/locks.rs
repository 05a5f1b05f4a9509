//! Queue locks for orderly consumers (41, 42).
//!
//! A lock outlives its connection, and a change of holder is logged before it is answered, so that not even a
//! restart allows two holders.

use serde_json::json;

use super::groups::BODY_EXPANSION;
use super::{Desk, Registrar, Request};
use crate::log::TopicId;
use crate::shard::intake::{Declined, Incoming};
use crate::shard::offsets::find_queue;
use crate::shard::peer::{Pool, Ticket};
use crate::state::Name;
use crate::state::change::{CatalogChange, Group, Lock};
use crate::state::leases::LockKey;
use crate::wire::code::request;
use crate::wire::heartbeat::{LockRequest, MessageQueue};
use crate::wire::pull::QueueName;
use crate::wire::{Refusal, json_body, names};

pub fn accept(incoming: &mut Incoming<'_>) -> Result<(), Declined> {
    let ticket = incoming.ticket(Pool::Control, BODY_EXPANSION * incoming.body.len())?;
    let request: LockRequest = json_body("lock request", incoming.body)?;
    names::check_group(&request.consumer_group)?;
    names::check_client_id(&request.client_id)?;
    let kind = if incoming.header.code == request::LOCK_QUEUES { Request::Lock } else { Request::Unlock };
    incoming.post.tell_registrar(kind(ticket, request));
    Ok(())
}

impl Registrar {
    pub(super) fn lock(&mut self, ticket: Ticket, request: LockRequest, desk: &mut Desk<'_>) {
        let (group, client) = (Name::from(request.consumer_group), Name::from(request.client_id));
        if let Err(refusal) = self.note_orderly(&group, desk) {
            return desk.post.refuse(ticket, &refusal);
        }
        let mut granted = request.mq_set;
        granted.retain(|queue| {
            let Some(key) = self.lock_key(queue, &group) else { return false };
            if self.tentative.locks().get(&key) != Some(&client) {
                if self.leases.is_running(&key, desk.now) || self.check_room(desk).is_err() {
                    return false;
                }
                self.set_holder(&key, Some(client.clone()), desk);
            }
            self.leases.renew(key, desk.now);
            true
        });
        if !granted.is_empty() {
            self.prove_lead(desk);
        }
        self.succeed(ticket, desk, |answer| answer.json(&json!({ "lockOKMQSet": granted })));
    }

    pub(super) fn unlock(&mut self, ticket: Ticket, request: LockRequest, desk: &mut Desk<'_>) {
        if let Err(refusal) = desk.journal.check_open() {
            return desk.post.refuse(ticket, &refusal);
        }
        let group = Name::from(request.consumer_group);
        for queue in &request.mq_set {
            let is_theirs =
                |key: &LockKey| self.tentative.locks().get(key).is_some_and(|id| **id == request.client_id);
            if let Some(key) = self.lock_key(queue, &group).filter(is_theirs) {
                self.set_holder(&key, None, desk);
            }
        }
        self.succeed(ticket, desk, |answer| answer.finish());
    }

    pub(super) fn release_lapsed_locks(&mut self, desk: &mut Desk<'_>) {
        if desk.journal.check_open().is_ok() {
            self.leases.lapsed(desk.now).iter().for_each(|key| self.set_holder(key, None, desk));
        }
    }

    /// Heartbeats do not say that a group is orderly; only this does.
    fn note_orderly(&mut self, name: &Name, desk: &mut Desk<'_>) -> Result<(), Refusal> {
        let known = self.tentative.group(name).map(|group| group.settings.clone());
        // Older Java clients take locks for a broadcast group too, but it commits nothing that could pass a cut.
        if known.as_ref().is_some_and(|group| group.takes_locks || group.is_broadcast) {
            return Ok(());
        }
        if known.is_none() { self.check_room(desk) } else { desk.journal.check_open() }?;
        let start = known.map(|group| group.start).unwrap_or_default();
        let group = Group { name: name.clone(), is_broadcast: false, start, takes_locks: true };
        self.stage(TopicId::NONE, CatalogChange::Group(group), desk);
        Ok(())
    }

    fn lock_key(&self, queue: &MessageQueue, group: &Name) -> Option<LockKey> {
        let key =
            find_queue(&self.tentative, QueueName { topic: &queue.topic, queue_id: queue.queue_id }).ok()?;
        Some((key, group.clone()))
    }

    fn set_holder(&mut self, key: &LockKey, holder: Option<Name>, desk: &mut Desk<'_>) {
        self.leases.release(key);
        self.stage(
            key.0.topic,
            CatalogChange::Lock(Lock { queue: key.0.queue, group: key.1.clone(), holder }),
            desk,
        );
    }
}
