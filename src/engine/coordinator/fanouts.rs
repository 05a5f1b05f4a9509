//! Changes that span the shards. Every shard logs its part, and only then does the catalog log the completion.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use super::writer::Context;
use crate::engine::api::Response;
use crate::engine::mailbox::{Fanout, FanoutId, ShardMessage};
use crate::engine::session::ReplyTo;
use crate::engine::settings::DISK_DEADLINE;
use crate::engine::shared::unknown;
use crate::flush::Unconfirmed;
use crate::log::{Position, TopicId};
use crate::model::Name;

/// Owns the fan-outs that are under way. Each runs to its end, even if its client has stopped waiting.
#[derive(Default)]
pub struct Fanouts {
    /// How many shards each one still waits for.
    open: BTreeMap<FanoutId, (usize, AfterFanout)>,
    /// Who waits for one, and until when.
    clients: BTreeMap<FanoutId, (ReplyTo, Instant)>,
    last_id: FanoutId,
}

/// What the coordinator does when all shards have logged their parts.
pub enum AfterFanout {
    /// A later fan-out of the same request finishes it.
    Nothing,
    DeleteTopic(TopicId),
    RaiseLogStart(Position),
    ContinueResize(TopicId),
    ForgetMembers(Arc<BTreeSet<Name>>),
    /// A client waits for these two.
    DeleteGroup(Name),
    Respond(Response),
}

impl Fanouts {
    pub fn start(&mut self, fanout: Fanout, after: AfterFanout, cx: &mut Context) {
        self.last_id.0 += 1;
        self.open.insert(self.last_id, (cx.mailbox.shards(), after));
        for shard in 0..cx.mailbox.shards() {
            cx.mailbox.send(shard, ShardMessage::Fanout(self.last_id, fanout.clone()));
        }
    }

    pub fn start_for(&mut self, client: ReplyTo, fanout: Fanout, after: AfterFanout, cx: &mut Context) {
        self.start(fanout, after, cx);
        self.clients.insert(self.last_id, (client, cx.now + DISK_DEADLINE));
    }

    /// Takes one shard's report. After the last it returns what to do next, and the client if one still waits.
    pub fn handle_done(&mut self, id: FanoutId) -> Option<(AfterFanout, Option<ReplyTo>)> {
        let (shards_left, _) = self.open.get_mut(&id).expect("each shard reports once");
        *shards_left -= 1;
        if *shards_left > 0 {
            return None;
        }
        let (_, after) = self.open.remove(&id)?;
        Some((after, self.clients.remove(&id).map(|(client, _)| client)))
    }

    /// Tells clients that the outcome is unknown, if the log has failed or their deadline has come.
    pub fn poll(&mut self, cx: &mut Context) {
        let failure = cx.shared.progress.failure();
        for (_, (client, _)) in
            self.clients.extract_if(.., |_, (_, until)| failure.is_some() || *until <= cx.now)
        {
            let cause = failure.cloned().map_or(Unconfirmed::Deadline, Unconfirmed::Failed);
            cx.mailbox.fail(client, unknown(&cause));
        }
    }
}
