//! Completes an [`Overview`] with what only the coordinator knows, and answers for the latencies (our own 9008).

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::{Coordinator, Request};
use crate::engine::dispatcher::{Declined, Incoming};
use crate::engine::overview::{GroupRow, Messages, MetricsScan, Overview, ROWS_MAX, TopicRow, Traffic};
use crate::engine::session::Pool;
use crate::log::TopicId;
use crate::metrics::latency::WINDOW_MAX;
use crate::metrics::meters::{Span, Total};
use crate::model::{ErrorKind, Name};

pub fn accept(incoming: &mut Incoming<'_>) -> Result<(), Declined> {
    let window = Duration::from_secs(incoming.header.fields.field("windowSeconds").number()?);
    if window.is_zero() || window > WINDOW_MAX {
        return Err(ErrorKind::Invalid
            .because(format!("a window takes 1 to {} seconds", WINDOW_MAX.as_secs()))
            .into());
    }
    // Each takes milliseconds. Charged as much as this, only a few are ever under way.
    let reply_to = incoming.reply_to(Pool::Control, 256 << 10)?;
    incoming.mailbox.tell_coordinator(Request::Latency(reply_to, window));
    Ok(())
}

impl Coordinator {
    pub(super) fn complete(
        &self,
        MetricsScan { overview, messages, consumed, reply }: MetricsScan,
        now: Instant,
    ) {
        let catalog = &self.tentative;
        let topics = catalog.topics().take(ROWS_MAX).map(|(id, topic)| TopicRow {
            name: topic.name.clone(),
            read_queues: topic.read_queues,
            active_queues: topic.active_queues,
            target_queues: topic.target.read_queues,
            phase: topic.phase(),
            blockers: self.resizes.blockers(id).to_vec(),
            messages: messages.get(&id).copied().unwrap_or_default(),
            per_second: self.meters.read(&(id, None), Span::Minute, now).map(|reading| reading.per_second),
        });
        let names: BTreeSet<_> =
            catalog.groups().map(|group| &group.settings.name).chain(consumed.keys()).collect();
        let mut room = ROWS_MAX;
        let groups = names.iter().take(ROWS_MAX).map(|&name| {
            let client_ids: BTreeSet<_> =
                self.members.of(name).take(room).map(|it| it.client_id.clone()).collect();
            room -= client_ids.len();
            GroupRow {
                name: name.clone(),
                member_count: self.members.of(name).count(),
                client_ids: client_ids.into_iter().collect(),
                lags: self.lags(name, consumed.get(name).cloned().unwrap_or_default(), &messages),
                faults: self.patrol.faults(name),
            }
        });
        let traffic = |total: &Total| Traffic {
            count: total.counts[0],
            per_second: self.meters.read_total(total, Span::Minute, now).per_second,
        };
        // Whoever asked may have gone.
        let _ = reply.send(Overview {
            topics: topics.collect(),
            groups: groups.collect(),
            topic_count: catalog.topics().count(),
            group_count: names.len(),
            stored: traffic(&self.meters.stored),
            pulled: traffic(&self.meters.pulled),
            pending: self.shared.pending_counts.each_ref().map(|count| count.load(Relaxed)),
            latencies: self.latencies.clone(),
            ..overview
        });
    }

    /// On the topics that the group subscribes to or has an offset in.
    fn lags(
        &self,
        group: &str,
        mut consumed: BTreeMap<TopicId, u64>,
        messages: &BTreeMap<TopicId, Messages>,
    ) -> Vec<(Name, u64)> {
        let known = self.tentative.group(group).filter(|group| !group.settings.is_broadcast);
        let subscribed = known.iter().flat_map(|group| group.subscriptions.keys());
        subscribed
            .filter_map(|name| self.tentative.topic(name))
            .for_each(|(id, _)| _ = consumed.entry(id).or_default());
        let lags = consumed.into_iter().filter_map(|(id, passed)| {
            let retained = messages.get(&id).map_or(0, |messages| messages.routed);
            Some((self.tentative.topic_by_id(id)?.name.clone(), retained.saturating_sub(passed)))
        });
        lags.collect()
    }
}
