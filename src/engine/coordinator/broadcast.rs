//! Follows the members of broadcast groups, which keep their own offsets.
//!
//! A member that has no offset for a queue begins at its end, and would miss what came while it was away or had not
//! found the queue yet. So the broker keeps a copy of each member's offsets, by asking it, and an origin for the
//! queues that it has never read. A member is forgotten once it has been away for the retention time.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::calls::{ClientCalls, MemberProgress};
use super::fanouts::{AfterFanout, Fanouts};
use super::filters::GroupMembers;
use super::groups::GroupCoordinator;
use super::origins::{forget_readers, set_origin};
use super::resizer::Resizer;
use super::writer::Context;
use crate::engine::mailbox::{Fanout, MemberOffsets, ShardMessage};
use crate::log::QueueKey;
use crate::model::Name;
use crate::state::change::Origin;
use crate::state::{ConnectionId, reader};

/// A member that loses its own offsets gets the messages of about this long again.
const ROUND_INTERVAL: Duration = Duration::from_secs(5);
/// A round takes longer if it has more calls than this allows.
const CALLS_PER_SECOND: usize = 1000;
const EXPIRY_INTERVAL: Duration = Duration::from_secs(60);

/// Goes round the broadcast members to ask how far they are, and looks for those that have gone for good.
pub struct BroadcastPoller {
    /// The last member of the round so far. It is `None` between rounds.
    last: Option<(ConnectionId, Name)>,
    next_round: Instant,
    next_expiry: Instant,
}

impl BroadcastPoller {
    pub fn new(now: Instant) -> BroadcastPoller {
        BroadcastPoller { last: None, next_round: now + ROUND_INTERVAL, next_expiry: now + EXPIRY_INTERVAL }
    }

    pub fn handle_second(
        &mut self,
        members: &GroupMembers,
        calls: &mut ClientCalls,
        fanouts: &mut Fanouts,
        cx: &mut Context,
    ) {
        if cx.now >= self.next_expiry {
            self.next_expiry = cx.now + EXPIRY_INTERVAL;
            expire(members, fanouts, cx);
        }
        if self.last.is_none() {
            if cx.now < self.next_round {
                return;
            }
            self.next_round = cx.now + ROUND_INTERVAL;
        }
        let catalog = cx.catalog().clone();
        let mut count = 0;
        let rest = members.all_after(self.last.take().as_ref());
        for (key, member) in rest.filter(|(_, member)| member.is_broadcast && !member.is_active) {
            for (id, topic) in member.subscriptions.iter().filter_map(|it| catalog.topic(&it.topic)) {
                calls.ask_progress(member, &key.1, (id, topic), cx);
                count += 1;
            }
            if count >= CALLS_PER_SECOND {
                self.last = Some(key.clone());
                break;
            }
        }
    }
}

/// Passes a member's offsets on to the queues' owners and to the resizer.
pub fn note_progress(
    progress: MemberProgress,
    groups: &mut GroupCoordinator,
    resizer: &mut Resizer,
    cx: &mut Context,
) {
    let MemberProgress { topic: id, member, connection, offsets } = progress;
    groups.members.set_silent(&member.group, connection, offsets.is_none());
    let (Some(offsets), Some(topic)) = (offsets, cx.catalog().topic_by_id(id)) else { return };
    let broker = &cx.shared.routes.local().name;
    let ours = offsets.iter().filter(|(queue, _)| {
        queue.broker_name == *broker && *queue.topic == *topic.name && queue.queue_id < topic.opened_queues
    });
    let by_queue: BTreeMap<_, _> = ours.map(|(queue, offset)| (queue.queue_id, *offset)).collect();

    let reader = reader::of_member(&member.group, &member.client_id);
    for shard in 0..cx.mailbox.shards() {
        let all = by_queue.iter().map(|(&queue, &offset)| (QueueKey { topic: id, queue }, offset));
        let offsets: Vec<_> = all.filter(|(key, _)| cx.mailbox.owner(*key) == shard).collect();
        if !offsets.is_empty() {
            let offsets = MemberOffsets { reader: reader.clone(), offsets, may_add: false };
            cx.mailbox.send(shard, ShardMessage::MemberOffsets(offsets));
        }
    }
    resizer.handle_progress(id, member, by_queue, cx.now);
}

/// Notes when members have gone, and begins to forget those that have been away for the retention time.
fn expire(members: &GroupMembers, fanouts: &mut Fanouts, cx: &mut Context) {
    let online = online_readers(members);
    let retention_ms = i64::try_from(cx.shared.log.longest_retention().as_millis()).unwrap_or(i64::MAX);
    // The steady clock does not jump, so a wrong wall clock cannot make members expire early.
    let now_ms = cx.wall_ms.min(cx.shared.log.clock.load().ms);
    let (mut expired, mut kept) = (BTreeSet::new(), BTreeSet::new());
    for ((topic, name), origin) in cx.catalog().origins().clone() {
        if !reader::is_member(&name) || online.contains(&name) {
            continue;
        }
        let left_ms = origin.left_ms.unwrap_or(now_ms);
        set_origin(&topic, &name, Some(Origin { left_ms: Some(left_ms), ..origin }), cx);
        if now_ms.saturating_sub(left_ms) > retention_ms {
            expired.insert(name);
        } else {
            kept.insert(name);
        }
    }
    let expired = Arc::new(&expired - &kept);
    // The offsets go first, so that a crash leaves none without an origin.
    if !expired.is_empty() && cx.appender.check_open().is_ok() {
        fanouts.start(Fanout::ForgetMembers(expired.clone()), AfterFanout::ForgetMembers(expired), cx);
    }
}

/// Call when the offsets of these expired members have gone. Those that have come back meanwhile are kept.
pub fn forget_origins(expired: &BTreeSet<Name>, members: &GroupMembers, cx: &mut Context) {
    let online = online_readers(members);
    forget_readers(|name| expired.contains(name) && !online.contains(name), cx);
}

fn online_readers(members: &GroupMembers) -> BTreeSet<Name> {
    members.all_after(None).filter_map(|((_, group), member)| member.broadcast_reader(group)).collect()
}
