//! Moves a broadcast member that begins a queue at its end back to the first message that it is owed.
//!
//! Such a member keeps its offsets in a file of its own. When it has none for a queue, it asks for the queue's end and
//! pulls from there. That is right for a member that is new to the topic, but not for one that was away while the queue
//! was added, or that has found a new broker later than the producers have. A client takes whatever a pull gives it,
//! so the pull is simply served from the earlier offset.

use super::Pull;
use super::filters::await_heartbeat;
use crate::engine::mailbox::{Mailbox, ShardMessage};
use crate::engine::offsets::MemberOffsets;
use crate::engine::reads::{ReadContext, Unready, Wait};
use crate::engine::start::NEIGHBOURS_WAIT;
use crate::log::QueueKey;
use crate::model::ErrorKind;
use crate::state::consumers::Profile;
use crate::state::members::ConnectionId;
use crate::state::topic::Topic;

impl Pull {
    /// Call before anything is served. It sets where the pull begins, and has the member's offset noted.
    pub(super) fn follow_member(
        &mut self,
        (key, topic): (QueueKey, &Topic),
        (connection, profile): (ConnectionId, Option<&Profile>),
        cx: &mut ReadContext<'_>,
        mailbox: &mut Mailbox,
    ) -> Result<(), Unready> {
        let (catalog, queue, now) = (&cx.consumers.catalog, cx.queues.get(key), cx.now.instant);
        // A reset that comes while the pull is held makes it begin again.
        let is_settled = self.member.as_ref().is_some_and(|reader| {
            cx.activity.resets.get(key, reader).is_none()
                || cx.activity.last_pull(key, reader).is_some_and(|last| last.next == self.next)
        });
        if is_settled || is_disabled!(FollowBroadcastMembers) {
            return Ok(());
        }
        let was_told_end =
            |cx: &ReadContext<'_>| cx.activity.beginnings.was_told_end(key, self.asker, self.asked);
        let Some(profile) = profile else {
            // Only its heartbeat says which member it is.
            let is_broadcast = catalog.group(&self.group).is_some_and(|group| group.settings.is_broadcast);
            if is_broadcast && was_told_end(cx) {
                return Err(await_heartbeat(&self.group, topic, false, self.arrived, cx));
            }
            return Ok(());
        };
        let Some(reader) = &profile.broadcast_reader else { return Ok(()) };
        if cx.consumers.is_provisional(&topic.name, reader) {
            let until = self.arrived + NEIGHBOURS_WAIT;
            let late = ErrorKind::Failed
                .because("the topic's other brokers have not said yet whether they know this consumer");
            return Err(if now < until { Unready::Until(Wait::Catalog, until) } else { late.into() });
        }
        let Some(origin) = catalog.origin(&topic.name, reader).filter(|_| self.asked <= queue.max_offset())
        else {
            return Ok(());
        };

        let last_pull = cx.activity.last_pull(key, reader);
        let goes_on = last_pull.is_some_and(|last| last.member == connection && last.next == self.asked);
        let begins_at_end = !goes_on && was_told_end(cx);
        // Without a noted offset this is the member's first pull of the queue, unless there was no room to note one.
        let would_be_noted = !goes_on && cx.shared.has_room_for_member(cx.queues);
        let noted = queue.offset(reader);
        let is_reset = !goes_on && cx.activity.resets.get(key, reader).is_some();
        // Its application has chosen this offset, perhaps before the heartbeat that told us who it is.
        let has_sought = profile.is_active && self.has_jumped && !cx.watch.ownership.is_unsettled(key.topic);
        let owed = match noted {
            Some(offset) if is_reset => offset,
            _ if has_sought => self.asked,
            Some(offset) if begins_at_end => offset,
            None if begins_at_end || would_be_noted => self.origin_search.find(key, origin, cx)?,
            _ => self.asked,
        };
        self.next = self.asked.min(owed.max(queue.min_offset()));

        // A reset is over only when a pull shows that the member has gone on from it.
        if self.next == self.asked {
            cx.activity.resets.end(key, reader);
        }
        cx.activity.handle_pull(key, reader, connection, self.next, now);
        if profile.is_active {
            cx.activity.remember_through_pauses(key, reader, now);
        }
        if noted.is_none() || (profile.is_silent && noted != Some(self.next)) {
            let offsets =
                MemberOffsets { reader: reader.clone(), offsets: vec![(key, self.next)], may_add: true };
            mailbox.send(mailbox.shard, ShardMessage::MemberOffsets(offsets));
        }
        self.member = Some(reader.clone());
        Ok(())
    }
}
