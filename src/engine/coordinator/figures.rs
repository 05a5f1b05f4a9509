//! Rates and totals for tools: of the broker (28), of a topic (202, 300) and of one flow (315).

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::Relaxed;

use serde_json::json;

use super::{Context, Coordinator, Request};
use crate::engine::dispatcher::{Declined, Incoming};
use crate::engine::session::{Pool, ReplyTo};
use crate::log::{QueueKey, Space, TopicId};
use crate::metrics::meters::{Flow, Span, Total};
use crate::model::queue::QueueStats;
use crate::model::{ErrorKind, RequestError, excerpt, names};
use crate::state::reader;
use crate::state::resize::QueueSnapshot;
use crate::wire::admin::encode_offset_table;
use crate::wire::command::VERSION;

const SPANS: [Span; 3] = [Span::Minute, Span::Hour, Span::Day];
/// Tools insist on these. There are no thread pools to queue for, and no page cache to lock.
const ALWAYS_ZERO: [&str; 5] = [
    "sendThreadPoolQueueSize",
    "pullThreadPoolQueueSize",
    "sendThreadPoolQueueHeadWaitTimeMills",
    "pullThreadPoolQueueHeadWaitTimeMills",
    "pageCacheLockTimeMills",
];

pub fn accept(incoming: &mut Incoming<'_>) -> Result<(), Declined> {
    let field = |name| incoming.header.fields.field(name).text();
    let (name, group) = match (field("statsName")?, field("statsKey")?) {
        ("TOPIC_PUT_NUMS", topic) => (topic, None),
        ("GROUP_GET_NUMS", key) => {
            let (topic, group) = key
                .split_once('@')
                .ok_or_else(|| ErrorKind::Invalid.because("field statsKey takes TOPIC@GROUP"))?;
            (topic, Some(names::check_group(group)?.into()))
        }
        (other, _) => {
            return Err(ErrorKind::Failed
                .because(format!("the figure {} is not kept", excerpt(other)))
                .into());
        }
    };
    let (topic, _) = incoming.catalog.topic(name).ok_or_else(|| RequestError::no_topic(name))?;
    incoming.mailbox.tell_coordinator(Request::Rates(incoming.reply_to(Pool::Control, 256)?, (topic, group)));
    Ok(())
}

impl Coordinator {
    pub(super) fn report_rates(&self, reply_to: ReplyTo, flow: &Flow, cx: &mut Context<'_>) {
        let item = |span| {
            self.meters.read(flow, span, cx.now).map(|it| json!({ "sum": it.sum, "tps": it.per_second }))
        };
        let [Some(minute), Some(hour), Some(day)] = SPANS.map(item) else {
            return cx.mailbox.refuse(
                reply_to,
                &ErrorKind::OverLimit.because("the meters fill their share of memory: raise --memory"),
            );
        };
        cx.mailbox.succeed(reply_to, |answer| {
            answer.json(&json!({ "statsMinute": minute, "statsHour": hour, "statsDay": day }))
        });
    }

    pub(super) fn report_topic(
        &self,
        reply_to: ReplyTo,
        topic: TopicId,
        queues: &[QueueSnapshot],
        cx: &mut Context<'_>,
    ) {
        let rate =
            self.meters.read(&(topic, None), Span::Minute, cx.now).map(|it| ("topicPutTps", it.per_second));
        let rows = (0..).zip(queues).filter_map(|(queue, report)| {
            let stats = QueueStats {
                last_update_timestamp: report.last_store_ms,
                max_offset: report.max_offset.0,
                min_offset: report.min_offset.0,
            };
            Some((self.queue_name(QueueKey { topic, queue })?, stats))
        });
        cx.mailbox.succeed(reply_to, |answer| answer.body_with(|out| encode_offset_table(out, rows, rate)));
    }

    /// Those that subscribe to the topic or have an offset in it.
    pub(super) fn report_groups(
        &self,
        reply_to: ReplyTo,
        topic: TopicId,
        queues: &[QueueSnapshot],
        cx: &mut Context<'_>,
    ) {
        let subscribers =
            self.tentative.topic_by_id(topic).into_iter().flat_map(|it| self.tentative.subscribers(&it.name));
        let committers = queues.iter().flat_map(|queue| &queue.offsets).map(|(name, _)| name);
        let committers = committers.filter(|name| !reader::is_member(name));
        let groups: BTreeSet<_> = subscribers.map(|group| &group.name).chain(committers).collect();
        cx.mailbox.succeed(reply_to, |answer| answer.json(&json!({ "groupList": groups })));
    }

    pub(super) fn report_status(&self, reply_to: ReplyTo, oldest_ms: Option<i64>, cx: &mut Context<'_>) {
        let (log, meters) = (&self.shared.log, &self.meters);
        let Some(Space { free_bytes: free, total_bytes: size }) = log.space() else {
            return cx.mailbox.refuse(
                reply_to,
                &ErrorKind::Failed.because("the data directory's space cannot be measured"),
            );
        };
        let rates = |total| {
            SPANS.map(|span| format!("{:.2}", meters.read_total(total, span, cx.now).per_second)).join(" ")
        };
        let [timers, halves] =
            self.shared.pending_counts.each_ref().map(|count| count.load(Relaxed).to_string());
        let figures = [
            ("brokerActive", self.shared.progress.failure().is_none().to_string()),
            ("brokerVersion", VERSION.to_string()),
            ("brokerVersionDesc", "V5_3_3".into()),
            ("keroloxVersion", env!("CARGO_PKG_VERSION").into()),
            ("runtime", format!("{} s", meters.uptime(cx.now).as_secs())),
            ("putTps", rates(&meters.stored)),
            // Under its 5.x name, its 4.x name, and the dashboard's.
            ("getTransferredTps", rates(&meters.pulled)),
            ("getTransferedTps", rates(&meters.pulled)),
            ("getTotalTps", rates(&meters.pulled)),
            ("earliestMessageTimeStamp", oldest_ms.unwrap_or(-1).to_string()),
            ("commitLogDiskRatio", format!("{:.4}", 1.0 - free.min(size) as f64 / size.max(1) as f64)),
            ("commitLogMinOffset", log.start.get().to_string()),
            ("commitLogMaxOffset", log.committed.get().to_string()),
            ("timerCongestNum", timers),
            ("halfMessageNum", halves),
        ];
        let figures = figures.into_iter().chain(ALWAYS_ZERO.map(|key| (key, "0".into())));
        let mut table: BTreeMap<_, _> = figures.map(|(key, value)| (key.to_owned(), value)).collect();
        for (verb, Total { counts, .. }) in [("Put", &meters.stored), ("Get", &meters.pulled)] {
            let moments = ["TodayNow", "TodayMorning", "YesterdayMorning"].into_iter().zip(counts);
            table.extend(
                moments.map(|(moment, count)| (format!("msg{verb}Total{moment}"), count.to_string())),
            );
        }
        cx.mailbox.succeed(reply_to, |answer| answer.json(&json!({ "table": table })));
    }
}
