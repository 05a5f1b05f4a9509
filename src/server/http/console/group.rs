//! The page of one consumer group: why it lags, and its members, queues, leases, faults and dead letters.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use maud::{Markup, html};

use super::history::Marks;
use super::lag::{QueueLag, Reading};
use super::lag_words::{age, explain};
use super::layout::{Page, Tab};
use super::visit::{Visit, ask};
use super::widgets::{
    self, Action, Note, ROWS_MAX, Tone, actions, address, count, foreign, number, omitted, rate,
};
use super::widgets::{queue_address, sentence, table, tiles, topic_link};
use crate::engine::api::{Question, Response};
use crate::metrics::Overview;
use crate::model::queue::PERM_READ;
use crate::model::{FaultKind, GroupReport, Name, QueueOffset, QueueReport, Result, names};
use crate::words;

/// The lag is explained on this many topics, and the age of the oldest message is looked up in this many queues of each.
const TOPICS_MAX: usize = 10;
const QUEUES_MAX: usize = 32;

/// All that the page shows.
struct Group {
    name: Name,
    report: GroupReport,
    /// The topics with the most lag, from the most on.
    readings: Vec<(Name, Reading)>,
}

pub async fn page(visit: Visit, marks: Vec<Arc<Marks>>) -> Result<Page> {
    let name = Name::from(visit.query.text("name"));
    let mut report = *ask!(visit, Question::GroupStatus(name.clone()), Response::GroupStatus(it) => it)?;
    report.queues.sort_by_key(|queue| u64::MAX - queue.lag);
    let readings = read_topics(&visit, &name, &report, &marks).await?;
    let group = Group { name, report, readings };
    visit.draw(move |visit| Ok(Page::new(Tab::Groups, &*group.name, group.body(visit)?))).await
}

async fn read_topics(
    visit: &Visit,
    group: &Name,
    report: &GroupReport,
    marks: &[Arc<Marks>],
) -> Result<Vec<(Name, Reading)>> {
    let overview = visit.overview()?;
    let progress = ask!(visit, Question::GroupProgress(group.clone()), Response::GroupProgress { queues, .. } => queues)?;
    let progress: BTreeMap<_, _> =
        progress.iter().map(|(queue, it)| ((&*queue.topic, queue.queue_id), it)).collect();
    let mut by_topic: BTreeMap<&str, Vec<&QueueReport>> = BTreeMap::new();
    for queue in &report.queues {
        by_topic.entry(&queue.topic).or_default().push(queue);
    }
    let mut by_topic = Vec::from_iter(by_topic);
    by_topic.sort_by_cached_key(|(_, queues)| u64::MAX - queues.iter().map(|it| it.lag).sum::<u64>());

    let mut readings = Vec::new();
    for (name, reports) in by_topic.into_iter().take(TOPICS_MAX) {
        let (topic, mut queues) = (Name::from(name), Vec::new());
        for (index, it) in reports.into_iter().enumerate() {
            // The progress leaves out a topic that the members have stopped subscribing to.
            let Some(progress) = progress.get(&(name, it.queue)) else { continue };
            let (offset, pulled) =
                (progress.consumer_offset, progress.pull_offset - progress.consumer_offset);
            let mut queue = QueueLag {
                id: it.queue,
                offset,
                lag: it.lag,
                held: pulled.max(it.leases),
                ..Default::default()
            };
            if it.lag > 0 && index < QUEUES_MAX {
                queue.waited = age_of(visit, &topic, &queue).await;
            }
            queues.push(queue);
        }
        let question = Question::PullRate { topic: topic.clone(), group: group.clone() };
        let pulled = ask!(visit, question, Response::Rates([minute, ..]) => minute).ok();
        let catalog = &overview.catalog;
        let reading = Reading {
            members: report.members.len(),
            is_forbidden: catalog.group(group).is_some_and(|it| !it.rules.may_consume)
                || catalog
                    .topic(name)
                    .is_some_and(|(_, it)| catalog.limit_offer(it.offer()).perm & PERM_READ == 0),
            stored_per_second: overview.topic(name).and_then(|it| it.per_second).unwrap_or(0.0),
            pulled_per_second: pulled.as_ref().map_or(0.0, |minute| minute.per_second),
            pulled: pulled.map_or(0, |minute| minute.sum),
            advance_per_second: marks
                .iter()
                .find_map(|marks| marks.advance(overview, visit.snapshot.taken, group, &topic)),
            has_leases: report.queues.iter().any(|it| it.leases > 0 && it.topic == name)
                || catalog.group(group).is_some_and(|it| it.leased_topics.contains(name)),
            queues,
        };
        readings.push((topic, reading));
    }
    Ok(readings)
}

/// How long ago the queue's first unfinished message was stored. One whose index cannot be read is in the tier, and so is old.
async fn age_of(visit: &Visit, topic: &Name, queue: &QueueLag) -> Duration {
    let question = Question::IndexEntries {
        topic: topic.clone(),
        queue_id: queue.id,
        from: QueueOffset(queue.offset),
        count: 1,
    };
    match ask!(visit, question, Response::IndexEntries { entries, .. } => entries.first().map(|it| it.store_ms))
    {
        Ok(Some(stored_ms)) => Duration::from_millis((words::time::now_ms() - stored_ms).max(0) as u64),
        Ok(None) => Duration::ZERO,
        Err(_) => Duration::MAX,
    }
}

impl Group {
    fn body(&self, visit: &Visit) -> Result<Markup> {
        let (Group { name, report, .. }, overview) = (self, visit.overview()?);
        let sum = |value: fn(&QueueReport) -> u64| number(report.queues.iter().map(value).sum::<u64>());
        let dead_letters = names::dead_letter_topic(name);
        let dead = overview.topic(&dead_letters).map_or(0, |it| it.messages.retained);
        Ok(html! {
            h1 { span.muted { "Group " } (name) }
            (widgets::notes("findings", &self.findings(overview)))
            (tiles(&[
                ("Lag", if report.broadcast { "-".into() } else { sum(|it| it.lag) }),
                ("Members", number(report.members.len())),
                ("Open leases", sum(|it| it.leases)),
                ("Dead letters", number(dead)),
                ("Kind", words::topic::group_kind(report.broadcast, report.orderly).into()),
            ]))
            @if !self.readings.is_empty() { (self.topics()) }
            (self.members())
            @if !report.queues.is_empty() { (self.queues()) }
            @if dead > 0 {
                h2 { "Dead letters" }
                p #dead-letters {
                    "The group has given up on " (count(dead, "message")) ", counting any that have been sent again since. "
                    a href=(address("messages/", &[("topic", &dead_letters)])) { "See them." }
                }
            }
            (self.commands(visit))
        })
    }

    /// The faults first, and then why the group lags.
    fn findings(&self, overview: &Overview) -> Vec<Note> {
        let mut notes = Vec::new();
        for fault in &self.report.faults {
            let remedy = match fault.kind {
                FaultKind::DifferentSubscriptions => {
                    "Finish the deployment, or give each subscription its own group."
                }
                FaultKind::SharedClientId => "",
                FaultKind::UnpulledBacklog => "Look for a consumer that is stuck, or that has an old route.",
            };
            notes.push(Note::new(Tone::Bad, html! { (sentence(&fault.detail)) }, html! { (remedy) }));
        }
        for (topic, lost) in
            overview.group(&self.name).iter().flat_map(|it| &it.expired_unread).take(TOPICS_MAX)
        {
            let found = html! { (count(*lost, "message")) " of " (topic_link(topic)) " expired before the group read them." };
            notes.push(Note::new(
                Tone::Bad,
                found,
                html! { "Consume faster, or give the topic a longer retention." },
            ));
        }
        notes.extend(
            self.readings
                .iter()
                .filter_map(|(topic, reading)| Some(explain(topic, reading, reading.cause()?))),
        );
        for (topic, _) in self.readings.iter().filter(|(_, reading)| reading.queues.is_empty()) {
            let lag: u64 = self.report.queues.iter().filter(|it| it.topic == **topic).map(|it| it.lag).sum();
            if lag > 0 {
                let found = html! { "It is " (count(lag, "message")) " behind on " (topic_link(topic)) ", because no member subscribes to that topic any more." };
                notes.push(Note::new(
                    Tone::Warn,
                    found,
                    html! { "If that is intended, there is nothing to do." },
                ));
            }
        }
        if self.report.broadcast {
            let reason = html! { "Each member of a broadcast group keeps its own offsets." };
            notes.push(Note::new(Tone::Good, html! { "The group has no lag of its own." }, reason));
        } else if notes.is_empty() {
            notes.push(Note::new(Tone::Good, html! { "The group has consumed everything." }, html! {}));
        }
        notes.sort_by_key(|note| note.tone);
        notes
    }

    fn topics(&self) -> Markup {
        let is_worth_a_row = |topic: &str, it: &Reading| {
            it.lag() > 0 || !(it.queues.is_empty() || names::is_group_topic(topic))
        };
        let rows = html! {
            @for (topic, it) in self.readings.iter().filter(|(topic, it)| is_worth_a_row(topic, it)) {
                tr {
                    td.text { (topic_link(topic)) }
                    td.number { (number(it.lag())) }
                    td.number { (it.oldest().map_or("-".into(), |queue| age(queue.waited))) }
                    td.number { (rate(Some(it.stored_per_second))) }
                    td.number { (rate(Some(it.pulled_per_second))) }
                }
            }
        };
        html! { h2 { "Topics" } (table("topics", &["Topic", ">Lag", ">Oldest has waited", ">Stored/s", ">Delivered/s"], rows)) }
    }

    fn members(&self) -> Markup {
        let members = &self.report.members;
        let rows = html! {
            @for it in members.iter().take(ROWS_MAX) {
                tr {
                    td.text { (foreign(&it.client_id)) }
                    td { (it.address) }
                    td { (it.language) }
                    td.text {
                        @for (topic, filter) in it.subscriptions.iter().filter(|it| !names::is_group_topic(&it.0)).take(TOPICS_MAX) {
                            div { (topic) ": " (foreign(&widgets::shortened(filter))) }
                        }
                    }
                }
            }
        };
        html! {
            h2 { "Members" }
            @if members.is_empty() { p.muted { "No member is online." } } @else {
                (table("members", &["Client id", "Address", "Language", "Subscribes to"], rows))
                (omitted(members.len()))
            }
        }
    }

    fn queues(&self) -> Markup {
        let rows = html! {
            @for it in self.report.queues.iter().take(ROWS_MAX) {
                tr {
                    td.text { (topic_link(&it.topic)) }
                    td.number { (it.queue) }
                    td.number { (number(it.lag)) }
                    td.number { (number(it.leases)) }
                    td.number {
                        @if let Some(QueueOffset(at)) = it.offset { a href=(queue_address(&it.topic, it.queue, at)) { (number(at)) } } @else { "-" }
                    }
                    td.number { (number(it.max_offset.0)) }
                    td.text { @if let Some(owner) = &it.owner { (foreign(owner)) } @else { span.muted { "nobody" } } }
                }
            }
        };
        html! {
            h2 { "Queues" }
            (table("queues", &["Topic", ">Queue", ">Lag", ">Leases", ">Group's offset", ">Queue's end", "Pulled by"], rows))
            (omitted(self.report.queues.len()))
        }
    }

    fn commands(&self, visit: &Visit) -> Markup {
        let topic = self
            .readings
            .iter()
            .map(|(topic, _)| &**topic)
            .find(|it| !names::is_group_topic(it))
            .unwrap_or("TOPIC");
        // In this form, a name that begins with `-` is not taken for a flag.
        let joined = format!("--topic={topic}");
        let topic = if topic.starts_with('-') { vec![&*joined] } else { vec!["--topic", topic] };
        let (skip, replay) =
            ([&topic[..], &["--to", "last", "--dry-run"]].concat(), [&topic[..], &["--to", "1h"]].concat());
        let action = |purpose, command, flags| Action { purpose, command, subject: &self.name, flags };
        actions(
            visit,
            &[
                action("See what skipping the backlog would skip", "group reset", &skip[..]),
                action("Consume the last hour again", "group reset", &replay[..]),
                action("Send the dead letters again", "dlq resend", &[]),
                action("Delete it, with its offsets", "group delete", &[]),
            ],
        )
    }
}
