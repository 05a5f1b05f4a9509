//! The rates and the latencies of the whole broker, and the reports that are made of them.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::filters::GroupMembers;
use super::reports::{HealthCheck, subscribed_topic};
use super::resizer::Resizer;
use super::unread::ExpiredUnread;
use super::writer::Context;
use crate::engine::api::{BrokerStatus, MessageCounts, Response, TopicProgress};
use crate::engine::mailbox::{GroupProgressScan, MetricsScan, ProgressRow};
use crate::metrics::latency::WINDOW_MAX;

use crate::log::{QueueKey, TopicId};
use crate::metrics::overview::ROWS_MAX;
use crate::metrics::{Count, Flow, GroupRow, Latencies, Measure, Meters, Overview, Span, Traffic};
use crate::model::{ErrorKind, MessageQueue, QueueProgress, QueueStats, Result};
use crate::state::QueueSnapshot;

const SPANS: [Span; 3] = [Span::Minute, Span::Hour, Span::Day];

/// Owns the meters and the histograms, to which every shard adds its counts once a second. None of it is logged.
pub struct Stats {
    meters: Meters,
    latencies: Latencies,
    /// The latencies that the shards have sent in this second.
    new_latencies: Vec<Count>,
    pub expired_unread: ExpiredUnread,
}

impl Stats {
    pub fn new(meters_max: usize, now: Instant) -> Stats {
        Stats {
            meters: Meters::new(meters_max, now),
            latencies: Latencies::default(),
            new_latencies: Vec::new(),
            expired_unread: ExpiredUnread::default(),
        }
    }

    pub fn add(&mut self, flows: Vec<(Flow, u64)>, latencies: Vec<Count>, now: Instant) {
        for (flow, count) in flows {
            self.meters.add(flow, count, now);
        }
        self.new_latencies.extend(latencies);
    }

    pub fn handle_second(&mut self, cx: &Context) {
        self.meters.handle_second(cx.wall_ms, cx.now);
        self.expired_unread.handle_second(cx.catalog(), cx.now);
        self.latencies.handle_second(std::mem::take(&mut self.new_latencies), cx.now);
    }

    pub fn latency(&self, window: Duration, now: Instant) -> Response {
        Response::Latency(self.latencies.report(window, now))
    }

    pub fn rates(&self, flow: &Flow, now: Instant) -> Result<Response> {
        match SPANS.map(|span| self.meters.read(flow, span, now)) {
            [Some(minute), Some(hour), Some(day)] => Ok(Response::Rates([minute, hour, day])),
            _ => Err(ErrorKind::OverLimit.because("the meters fill their share of memory: raise --memory")),
        }
    }

    /// Over the last minute. It is `None` if there was no room to measure the flow.
    fn per_second(&self, flow: Flow, now: Instant) -> Option<f64> {
        self.meters.read(&flow, Span::Minute, now).map(|reading| reading.per_second)
    }

    fn counts(&self, measure: Measure, now: Instant) -> MessageCounts {
        MessageCounts {
            per_second: self.meters.recent_rates(measure, now),
            totals: self.meters.total(measure).counts,
        }
    }

    pub fn broker_status(&self, oldest_ms: Option<i64>, cx: &Context) -> Result<Response> {
        let (shared, now) = (cx.shared, cx.now);
        let [send_latencies, pull_latencies] = self.latencies.totals(WINDOW_MAX, now);
        let unmeasured = || ErrorKind::Failed.because("the data directory's space cannot be measured");
        let [timers, half_messages] = shared.pending_counts();
        Ok(Response::BrokerStatus(Box::new(BrokerStatus {
            is_active: shared.progress.failure().is_none(),
            uptime: self.meters.uptime(now),
            started_ms: cx.wall_ms - self.meters.uptime(now).as_millis() as i64,
            stored_bytes: self.meters.total(Measure::StoredBytes).counts[0],
            full_pulls: self.counts(Measure::FullPulls, now),
            empty_pulls: self.counts(Measure::EmptyPulls, now),
            send_latencies,
            pull_latencies,
            unsynced_bytes: shared.log.unsynced_bytes(),
            stored: self.counts(Measure::Stored, now),
            pulled: self.counts(Measure::Pulled, now),
            oldest_ms,
            space: shared.log.space().ok_or_else(unmeasured)?,
            retained: shared.log.retained_from()..shared.log.committed.get(),
            timers,
            half_messages,
        })))
    }

    pub fn topic_stats(&self, topic: TopicId, queues: &[QueueSnapshot], cx: &Context) -> Response {
        let rows = (0..).zip(queues).filter_map(|(queue, it)| {
            let stats = QueueStats {
                last_update_timestamp: it.last_store_ms,
                max_offset: it.max_offset.0,
                min_offset: it.min_offset.0,
            };
            Some((cx.queue_name(QueueKey { topic, queue })?, stats))
        });
        Response::TopicStats {
            queues: rows.collect(),
            per_second: self.per_second((Measure::Stored, topic, None), cx.now),
        }
    }

    pub fn group_progress(&self, scan: GroupProgressScan, members: &GroupMembers, cx: &Context) -> Response {
        let GroupProgressScan { group, mut rows, has_two_passes, .. } = scan;
        // A topic that the members have stopped reading would show as a lag that only grows.
        if has_two_passes && members.of(&group).any(|member| !member.subscriptions.is_empty()) {
            rows.retain(|row| subscribed_topic(&group, row, cx.catalog()).is_some());
        }
        let topics: BTreeSet<_> = rows.iter().map(|row| row.key.topic).collect();
        let rates = topics
            .into_iter()
            .filter_map(|topic| self.per_second((Measure::Pulled, topic, Some(group.clone())), cx.now));
        // Unlike `sum`, this makes no negative zero of an empty list.
        let per_second = rates.fold(0.0, |sum, rate| sum + rate);
        Response::GroupProgress { queues: progress_of(&rows, cx), per_second }
    }

    /// Like [`Stats::group_progress`], for every group and topic.
    pub fn all_progress(
        &self,
        scan: GroupProgressScan,
        members: &GroupMembers,
        cx: &Context,
    ) -> Vec<TopicProgress> {
        let runs = scan.rows.chunk_by(|a, b| (&a.group, a.key.topic) == (&b.group, b.key.topic));
        let is_read = |first: &ProgressRow| {
            subscribed_topic(&first.group, first, cx.catalog()).is_some()
                || members.of(&first.group).all(|member| member.subscriptions.is_empty())
        };
        let progress = runs.filter(|rows| is_read(&rows[0])).map(|rows| {
            let (group, topic) = (rows[0].group.clone(), rows[0].key.topic);
            TopicProgress {
                per_second: self
                    .per_second((Measure::Pulled, topic, Some(group.clone())), cx.now)
                    .unwrap_or_default(),
                group,
                queues: progress_of(rows, cx),
            }
        });
        progress.collect()
    }

    /// Adds what only the coordinator knows, and hands the survey to whoever asked for it.
    pub fn complete_survey(
        &self,
        scan: MetricsScan,
        members: &GroupMembers,
        resizer: &Resizer,
        health: &HealthCheck,
        cx: &Context,
    ) {
        let MetricsScan { mut survey, reply } = scan;
        let names: BTreeSet<_> =
            cx.catalog().groups().map(|group| &group.settings.name).chain(survey.consumed.keys()).collect();
        let mut room = ROWS_MAX;
        let groups = names.into_iter().map(|name| {
            let client_ids: BTreeSet<_> =
                members.of(name).take(room).map(|it| it.client_id.clone()).collect();
            room -= client_ids.len();
            GroupRow {
                name: name.clone(),
                member_count: members.distinct(name).count(),
                client_ids: client_ids.into_iter().collect(),
                lags: Vec::new(),
                expired_unread: self.expired_unread.of(name, cx.catalog()),
                faults: health.faults(name),
            }
        });
        let traffic = |measure| {
            let MessageCounts { per_second: [_, per_second, _], totals: [count, ..] } =
                self.counts(measure, cx.now);
            Traffic { count, per_second }
        };
        survey.overview = Overview {
            catalog: cx.catalog().clone(),
            groups: groups.collect(),
            stored: traffic(Measure::Stored),
            pulled: traffic(Measure::Pulled),
            pending: cx.shared.pending_counts(),
            latencies: self.latencies.clone(),
            ..survey.overview
        };
        survey.rates = self.meters.stored_rates(cx.now);
        survey.has_all_rates = !self.meters.is_full();
        survey.blockers = cx.catalog().resizing().map(|id| (id, resizer.blockers(id).to_vec())).collect();
        // Whoever asked may have gone.
        let _ = reply.send(survey);
    }
}

fn progress_of(rows: &[ProgressRow], cx: &Context) -> Vec<(MessageQueue, QueueProgress)> {
    let queues = rows.iter().filter_map(|row| {
        let pulled = row.last_pull.map(|(_, next)| next).unwrap_or_default();
        let progress = QueueProgress {
            broker_offset: row.max_offset.0,
            consumer_offset: row.reached().0,
            last_timestamp: row.consumed_ms,
            pull_offset: pulled.clamp(row.reached(), row.max_offset).0,
        };
        Some((cx.queue_name(row.key)?, progress))
    });
    queues.collect()
}
