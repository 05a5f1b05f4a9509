//! An operator's changes to a consumer group: its rules (200), its deletion (207) and the reset of its offsets (222).

use std::time::Duration;

use super::{Desk, Finish, Registrar, Request};
use crate::log::TopicId;
use crate::shard::configs::no_group;
use crate::shard::intake::{Declined, Incoming};
use crate::shard::peer::{Pool, Ticket};
use crate::shard::sweep::Sweep;
use crate::shard::tour::{Row, Tour};
use crate::state::Name;
use crate::state::change::{CatalogChange, Group, GroupRules, Start};
use crate::state::topic::SLOTS_MAX;
use crate::wire::admin::encode_offset_table;
use crate::wire::code::{request, response};
use crate::wire::command::Command;
use crate::wire::group::GroupConfig;
use crate::wire::header::Language;
use crate::wire::heartbeat::MessageQueue;
use crate::wire::{Refusal, json_body, names};

/// 4.x and Go consumers let go of a queue for 10 s when its offset moves, and take it again only at a rebalance.
const NUDGE_FOR: Duration = Duration::from_secs(13);

pub fn accept(incoming: &mut Incoming<'_>) -> Result<(), Declined> {
    let (ticket, field) = (incoming.ticket(Pool::Control, 512)?, |name| incoming.header.fields.field(name));
    let request = if incoming.header.code == request::UPDATE_GROUP {
        Request::UpdateGroup(ticket, decode_rules(json_body("group configuration", incoming.body)?)?)
    } else {
        // The second is the 4.x tools' name for it.
        let with_offsets = field("cleanOffset").flag_or(false)? || field("removeOffset").flag_or(false)?;
        Request::DeleteGroup {
            ticket,
            group: names::check_group(field("groupName").text()?)?.into(),
            with_offsets,
        }
    };
    incoming.post.tell_registrar(request);
    Ok(())
}

fn decode_rules(config: GroupConfig) -> Result<GroupRules, Refusal> {
    // With no retry queue, RocketMQ answers a send-back with success and drops the message.
    if !(1..=SLOTS_MAX as i32).contains(&config.retry_queue_nums) || config.retry_max_times < 0 {
        return Err(Refusal::invalid(format!(
            "retryQueueNums takes 1 to {SLOTS_MAX}, and retryMaxTimes 0 or more"
        )));
    }
    Ok(GroupRules {
        group: names::check_group(&config.group_name)?.into(),
        may_consume: config.consume_enable,
        may_broadcast: config.consume_broadcast_enable,
        is_notified: config.notify_consumer_ids_changed_enable,
        retries_max: config.retry_max_times,
        retry_queues: config.retry_queue_nums as u32,
        is_orderly: config.consume_message_orderly,
        starts_at_min: config.consume_from_min_enable,
    })
}

impl Registrar {
    pub(super) fn update_group(&mut self, ticket: Ticket, rules: GroupRules, desk: &mut Desk<'_>) {
        let is_new = self.tentative.group(&rules.group).is_none();
        if let Err(refusal) = if is_new { self.check_room(desk) } else { desk.journal.check_open() } {
            return desk.post.refuse(ticket, &refusal);
        } else if is_new {
            let group = Group {
                name: rules.group.clone(),
                is_broadcast: false,
                start: Start::Last,
                takes_locks: false,
            };
            self.stage(TopicId::NONE, CatalogChange::Group(group), desk);
        }
        self.stage(TopicId::NONE, CatalogChange::GroupRules(rules), desk);
        self.succeed(ticket, desk, |answer| answer.finish());
    }

    /// The offsets go first, so that after a crash the group is still there to be deleted again. A group that has
    /// members is back at their next heartbeat.
    pub(super) fn delete_group(
        &mut self,
        ticket: Ticket,
        group: Name,
        with_offsets: bool,
        desk: &mut Desk<'_>,
    ) {
        if let Err(refusal) = desk.journal.check_open_to_free_space() {
            return desk.post.refuse(ticket, &refusal);
        } else if with_offsets {
            return self.sweep_for(ticket, Sweep::Forget(group.clone()), Finish::DeleteGroup(group), desk);
        } else if self.tentative.group(&group).is_some() {
            self.members.unsettle(&group);
            self.stage(TopicId::NONE, CatalogChange::GroupDeleted(group), desk);
        }
        self.prove_lead(desk);
        self.succeed(ticket, desk, |answer| answer.finish());
    }

    /// A clustering group's offsets are logged, and each member hears of them at its next pull.
    pub(super) fn reset_offsets(&mut self, ticket: Ticket, tour: Tour, desk: &mut Desk<'_>) {
        let Tour { group, rows, .. } = tour;
        let moves: Vec<_> =
            rows.iter().filter_map(|row| Some((self.queue_name(row.key)?, row.new_offset))).collect();
        let known = self.tentative.group(&group);
        let outcome = match known {
            _ if moves.is_empty() => Err(Refusal::invalid("the topic has no such queue")),
            None if rows.iter().all(|row| row.offset.is_none()) => Err(no_group(&group)),
            Some(known) if known.settings.is_broadcast => self.move_broadcast_members(&group, &moves, desk),
            _ => desk.journal.check_open(),
        };
        if let Err(refusal) = outcome {
            return desk.post.refuse(ticket, &refusal);
        }
        let mut answer = Vec::new();
        Command::answer(&mut answer, response::SUCCESS, ticket.opaque.unwrap_or(0))
            .body_with(|out| encode_offset_table(out, moves.into_iter(), None));
        if known.is_some_and(|known| known.settings.is_broadcast) {
            return desk.post.answer_with(ticket, |out, _| *out = answer);
        } else if self.members.of(&group).next().is_some() {
            self.nudged.insert(group.clone(), desk.now + NUDGE_FOR);
        }
        let offsets = rows.iter().map(|Row { key, new_offset, .. }| (*key, *new_offset)).collect();
        self.sweep_for(ticket, Sweep::Reset(group, offsets), Finish::Answer(answer), desk);
    }

    /// They keep their own offsets, so they are told (220).
    fn move_broadcast_members(
        &self,
        group: &str,
        moves: &[(MessageQueue, u64)],
        desk: &mut Desk<'_>,
    ) -> Result<(), Refusal> {
        if self.members.of(group).next().is_none() {
            let remark =
                format!("broadcast group {group} keeps its offsets in its members, and has none online");
            return Err(Refusal::new(response::CONSUMER_NOT_ONLINE, remark));
        } else if self.members.of(group).any(|member| !member.peer.has_room(Pool::Output, true)) {
            return Err(Refusal::system(format!("a member of group {group} does not read what it is sent")));
        }
        for member in self.members.of(group) {
            let mut notice = Vec::new();
            let command =
                Command::oneway(&mut notice, request::MOVE_OFFSETS, 0).text("topic", &moves[0].0.topic);
            let command = command.text("group", group).number("timestamp", 0).text("isForce", "true");
            if member.software.language == Language::CPP {
                let row = |(queue, offset): &(MessageQueue, u64)| serde_json::json!({ "topic": queue.topic, "brokerName": queue.broker_name, "queueId": queue.queue_id, "offset": offset });
                command
                    .json(&serde_json::json!({ "offsetTable": moves.iter().map(row).collect::<Vec<_>>() }));
            } else {
                command.body_with(|out| encode_offset_table(out, moves.iter().cloned(), None));
            }
            desk.post.output(&member.peer, notice, None);
        }
        Ok(())
    }
}
