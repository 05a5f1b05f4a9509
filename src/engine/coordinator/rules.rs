//! An operator's changes to a consumer group: its rules (200), its deletion (207) and the reset of its offsets (222).

use std::collections::BTreeSet;
use std::time::Duration;

use super::{Context, Coordinator, Finish, Request};
use crate::engine::appender::Then;
use crate::engine::dispatcher::{Declined, Incoming};
use crate::engine::session::{Pool, ReplyTo};
use crate::engine::sweep::Fanout;
use crate::engine::tour::{GroupProgressScan, Row};
use crate::log::TopicId;
use crate::model::queue::MessageQueue;
use crate::model::{ErrorKind, Name, QueueOffset, RequestError, names};
use crate::state::change::{CatalogChange, Group, GroupRules, Start};
use crate::state::reader;
use crate::state::topic::SLOTS_MAX;
use crate::wire::admin::{GroupConfig, encode_offset_table};
use crate::wire::code::{request, response};
use crate::wire::command::Command;
use crate::wire::header::Language;
use crate::wire::json_body;

/// 4.x and Go consumers let go of a queue for 10 s when its offset moves, and take it again only at a rebalance.
const NUDGE_FOR: Duration = Duration::from_secs(13);

pub fn accept(incoming: &mut Incoming<'_>) -> Result<(), Declined> {
    let (reply_to, field) =
        (incoming.reply_to(Pool::Control, 512)?, |name| incoming.header.fields.field(name));
    let request = if incoming.header.code == request::UPDATE_GROUP {
        Request::UpdateGroup(reply_to, decode_rules(json_body("group configuration", incoming.body)?)?)
    } else {
        // The second is the 4.x tools' name for it.
        let with_offsets = field("cleanOffset").flag_or(false)? || field("removeOffset").flag_or(false)?;
        Request::DeleteGroup {
            reply_to,
            group: names::check_group(field("groupName").text()?)?.into(),
            with_offsets,
        }
    };
    incoming.mailbox.tell_coordinator(request);
    Ok(())
}

fn decode_rules(config: GroupConfig) -> Result<GroupRules, RequestError> {
    // With no retry queue, RocketMQ answers a send-back with success and drops the message.
    if !(1..=SLOTS_MAX as i32).contains(&config.retry_queue_nums) || config.retry_max_times < 0 {
        return Err(ErrorKind::Invalid
            .because(format!("retryQueueNums takes 1 to {SLOTS_MAX}, and retryMaxTimes 0 or more")));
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

impl Coordinator {
    pub(super) fn update_group(&mut self, reply_to: ReplyTo, rules: GroupRules, cx: &mut Context<'_>) {
        let is_new = self.tentative.group(&rules.group).is_none();
        if let Err(error) = if is_new { self.check_room(cx) } else { cx.appender.check_open() } {
            return cx.mailbox.refuse(reply_to, &error);
        } else if is_new {
            let group = Group {
                name: rules.group.clone(),
                is_broadcast: false,
                start: Start::Last,
                takes_locks: false,
            };
            self.stage(TopicId::NONE, CatalogChange::Group(group), cx);
        }
        self.stage(TopicId::NONE, CatalogChange::GroupRules(rules), cx);
        self.succeed(reply_to, cx, |answer| answer.finish());
    }

    /// The offsets go first, so that after a crash the group is still there to be deleted again. A group that has
    /// members is back at their next heartbeat.
    pub(super) fn delete_group(
        &mut self,
        reply_to: ReplyTo,
        group: Name,
        with_offsets: bool,
        cx: &mut Context<'_>,
    ) {
        // The broker's copies of broadcast members' offsets are of no use without the group.
        let is_broadcast = self.tentative.group(&group).is_some_and(|it| it.settings.is_broadcast);
        if let Err(error) = cx.appender.check_open_to_free_space() {
            cx.mailbox.refuse(reply_to, &error);
        } else if with_offsets || is_broadcast {
            self.sweep_for(reply_to, Fanout::Forget(group.clone()), Finish::DeleteGroup(group), cx);
        } else {
            self.finish_deleting_group(reply_to, group, cx);
        }
    }

    pub(super) fn finish_deleting_group(&mut self, reply_to: ReplyTo, group: Name, cx: &mut Context<'_>) {
        if let Err(error) = cx.appender.check_open_to_free_space() {
            return cx.mailbox.refuse(reply_to, &error);
        } else if self.tentative.group(&group).is_some() {
            self.members.unsettle(&group);
            self.stage(TopicId::NONE, CatalogChange::GroupDeleted(group), cx);
        } else {
            self.forget_origins(&group, cx);
        }
        self.prove_lead(cx);
        self.succeed(reply_to, cx, |answer| answer.finish());
    }

    /// A clustering group's offsets are logged, and each member hears of them at its next pull. Retired queues that the
    /// group must read again return to the route.
    pub(super) fn reset_offsets(&mut self, reply_to: ReplyTo, tour: GroupProgressScan, cx: &mut Context<'_>) {
        if let Err(error) = self.check_reset(&tour, cx) {
            return cx.mailbox.refuse(reply_to, &error);
        } else if self.shared.format_level() < self.tentative.format_level() {
            // The queues' owners may log the reset only after the new level has committed.
            return cx.appender.after_staged(Then::Reset(reply_to, tour), cx.now);
        }
        let GroupProgressScan { group, rows, .. } = tour;
        let id = rows[0].key.topic;
        let topic = self.tentative.topic_by_id(id).expect("the reset was checked").clone();
        let (routed, retired): (Vec<_>, Vec<_>) =
            rows.iter().partition(|row| row.key.queue < topic.read_queues);
        let replayed = retired.iter().filter(|row| row.new_offset < row.max_offset);
        let read_queues = replayed.map(|row| row.key.queue + 1).max().unwrap_or(topic.read_queues);
        let moves = |rows: &[&Row]| -> Vec<_> {
            let shown = rows.iter().filter(|row| row.key.queue < read_queues);
            shown.filter_map(|row| Some((self.queue_name(row.key)?, row.new_offset))).collect()
        };
        let (routed_moves, retired_moves) = (moves(&routed), moves(&retired));

        let (readers, rows) = if self.tentative.group(&group).is_some_and(|it| it.settings.is_broadcast) {
            if let Err(error) = self.move_broadcast_members(&group, &routed_moves, cx) {
                return cx.mailbox.refuse(reply_to, &error);
            }
            // Only a push consumer that is online is moved by that, and only on the queues that it has. The others
            // are moved back when they pull.
            let pushed = self.members.of(&group).filter(|member| !member.is_active);
            let told: BTreeSet<_> = pushed.filter_map(|member| member.broadcast_reader(&group)).collect();
            let known = self.tentative.origins_on(&topic.name, &group).map(|(name, _)| name.clone());
            let members = known.filter(|name| reader::is_member(name) && *reader::group(name) == *group);
            let (told, untold): (Vec<_>, Vec<_>) = members.partition(|name| told.contains(name));
            let offsets = rows.iter().map(|row| (row.key, row.new_offset)).collect();
            self.sweep(Fanout::Reset(untold.into(), offsets), Finish::Nothing, cx);
            (told, retired)
        } else {
            if self.members.of(&group).next().is_some() {
                self.nudged.insert(group.clone(), cx.now + NUDGE_FOR);
            }
            (vec![group], rows.iter().collect())
        };
        let mut answer = Vec::new();
        Command::answer(&mut answer, response::SUCCESS, reply_to.opaque.unwrap_or(0))
            .body_with(|out| encode_offset_table(out, routed_moves.into_iter().chain(retired_moves), None));
        let offsets = rows.iter().map(|row| (row.key, row.new_offset)).collect();
        self.sweep_for(reply_to, Fanout::Reset(readers.into(), offsets), Finish::Answer(answer), cx);
        self.reopen(id, read_queues, cx);
    }

    fn check_reset(
        &mut self,
        GroupProgressScan { group, rows, .. }: &GroupProgressScan,
        cx: &mut Context<'_>,
    ) -> Result<(), RequestError> {
        if rows.first().is_none_or(|row| self.tentative.topic_by_id(row.key.topic).is_none()) {
            return Err(ErrorKind::Invalid.because("the topic has no such queue"));
        }
        let known = self.tentative.group(group);
        if known.is_none() && rows.iter().all(|row| row.offset.is_none()) {
            return Err(RequestError::no_group(group));
        }
        // Only a running consumer can commit over a reset, so only then must the reset itself be logged.
        let may_be_running = known.is_some_and(|known| known.has_members && !known.settings.is_broadcast);
        cx.appender.check_open()?;
        let raised = self.raise_format_level(2, cx);
        if may_be_running { raised } else { Ok(()) }
    }

    /// They keep their own offsets, so they are told (220).
    fn move_broadcast_members(
        &self,
        group: &str,
        moves: &[(MessageQueue, QueueOffset)],
        cx: &mut Context<'_>,
    ) -> Result<(), RequestError> {
        if self.members.of(group).next().is_none() {
            let remark =
                format!("broadcast group {group} keeps its offsets in its members, and has none online");
            return Err(ErrorKind::GroupOffline.because(remark));
        } else if self.members.of(group).any(|member| !member.session.has_room(Pool::Output, true)) {
            return Err(
                ErrorKind::Failed.because(format!("a member of group {group} does not read what it is sent"))
            );
        }
        let Some((first, _)) = moves.first() else { return Ok(()) };
        for member in self.members.of(group) {
            let mut notice = Vec::new();
            let command = Command::oneway(&mut notice, request::MOVE_OFFSETS, 0).text("topic", &first.topic);
            let command = command.text("group", group).number("timestamp", 0).text("isForce", "true");
            if member.software.language == Language::CPP {
                let row = |(queue, offset): &(MessageQueue, QueueOffset)| serde_json::json!({ "topic": queue.topic, "brokerName": queue.broker_name, "queueId": queue.queue_id, "offset": offset });
                command
                    .json(&serde_json::json!({ "offsetTable": moves.iter().map(row).collect::<Vec<_>>() }));
            } else {
                command.body_with(|out| encode_offset_table(out, moves.iter().cloned(), None));
            }
            cx.mailbox.output(&member.session, notice, None);
        }
        Ok(())
    }
}
