//! The page of one topic: its resize, its groups, its queues and its retention.

use maud::{Markup, html};

use super::layout::{Page, Tab};
use super::visit::{Visit, ask};
use super::widgets::{
    self, Action, Note, ROWS_MAX, Tone, actions, address, facts, group_link, number, omitted, rate,
};
use super::widgets::{queue_address, sentence, table, tiles, topic_link};
use crate::engine::api::{Question, Response};
use crate::metrics::Overview;
use crate::model::topic_status::RetentionStatus;
use crate::model::{Phase, QueueState, Result, TopicStatus, names};
use crate::server::http::snapshot::Serving;
use crate::words::time::in_words;
use crate::words::{self, time};

pub async fn page(visit: Visit) -> Result<Page> {
    let name = visit.query.text("name").to_owned();
    let status = ask!(visit, Question::TopicStatus(name.as_str().into()), Response::TopicStatus(it) => it)?;
    visit.draw(move |visit| Ok(Page::new(Tab::Topics, &name, body(visit, &name, &status)?))).await
}

fn body(visit: &Visit, name: &str, status: &TopicStatus) -> Result<Markup> {
    let serving = visit.serving()?;
    let overview = &serving.overview;
    let retained: u64 = status.queues.iter().map(|it| it.max_offset.count_from(it.min_offset)).sum();
    Ok(html! {
        h1 { span.muted { "Topic " } (name) }
        p {
            a href=(address("messages/", &[("topic", name)])) { "See its messages." }
            @if let Some(group) = names::group_of_topic(name) { " This topic belongs to group " (group_link(group)) "." }
        }
        (tiles(&[
            ("Stored/s", rate(overview.topic(name).and_then(|it| it.per_second))),
            ("Retained", number(retained)),
            ("Queues", number(status.read_queues)),
            ("Groups", number(status.groups.len())),
        ]))
        @if status.phase != Phase::Steady { (resize(status)) }
        (groups(name, status, overview))
        (queues(name, status))
        h2 { "Settings" }
        (settings(name, status, serving))
        (commands(visit, name, status))
    })
}

fn resize(status: &TopicStatus) -> Markup {
    let phase = html! { "A resize is under way. It is " (words::topic::phase(status)) "." };
    let blockers = status.blockers.iter().take(ROWS_MAX).map(|it| sentence(&words::topic::blocker(it)));
    let blockers = html! { @for blocker in blockers { div { (blocker) } } };
    widgets::notes("resize", &[Note::new(Tone::Warn, phase, blockers)])
}

fn groups(name: &str, status: &TopicStatus, overview: &Overview) -> Markup {
    let mut groups: Vec<_> = status
        .groups
        .iter()
        .map(|it| (overview.group(&it.group).and_then(|row| row.lag_on(name)), it))
        .collect();
    groups.sort_by_key(|&(lag, _)| u64::MAX - lag.unwrap_or(0));
    let rows = html! {
        @for (lag, it) in groups.iter().take(ROWS_MAX) {
            tr {
                td.text { (group_link(&it.group)) }
                td.number { (lag.map_or("-".into(), number)) }
                td.number { (number(it.members)) }
                td { (words::topic::group_kind(it.broadcast, it.orderly)) }
            }
        }
    };
    html! {
        h2 { "Groups" }
        @if groups.is_empty() { p.muted { "No group reads this topic." } } @else {
            (table("groups", &["Group", ">Lag", ">Members", "Kind"], rows))
            (omitted(groups.len()))
        }
    }
}

fn queues(name: &str, status: &TopicStatus) -> Markup {
    let state = |state| match state {
        QueueState::Active => "active",
        QueueState::Opening => "opening",
        QueueState::Idle => "idle",
        QueueState::Draining => "draining",
        QueueState::Retired => "retired",
    };
    let rows = html! {
        @for it in &status.queues {
            tr {
                td.number { a href=(queue_address(name, it.id, it.min_offset.0)) { (it.id) } }
                td.warn[it.state != QueueState::Active] { (state(it.state)) }
                td.number { (number(it.max_offset.count_from(it.min_offset))) }
                td.number { (number(it.min_offset.0)) }
                td.number { (number(it.max_offset.0)) }
                td.time { (time::format(it.last_store_ms)) }
            }
        }
    };
    html! {
        h2 { "Queues" }
        (table("queues", &[">Queue", "State", ">Messages", ">First offset", ">Next offset", "Last message"], rows))
    }
}

fn settings(name: &str, status: &TopicStatus, serving: &Serving) -> Markup {
    let mut rows = Vec::new();
    if let Some(retention) = &status.retention {
        let whose = if retention.is_own { "set for this topic" } else { "which is the broker's" };
        rows.push(("Retention", html! { (in_words(retention.ms)) ", " (whose) "." }));
        rows.push(("Tier", tier(retention, serving)));
    }
    if let Some((_, topic)) = serving.overview.catalog.topic(name) {
        rows.push(("Permission", html! { (words::permission(topic.perm)) }));
    }
    let order = match status.slots {
        Some(slots) => {
            html! { "Each key keeps its order through a resize. Producers see " (slots) " slots." }
        }
        None => html! { "Each queue keeps its order. A resize can move a key to another queue." },
    };
    rows.push(("Order", order));
    facts("settings", &rows)
}

fn tier(retention: &RetentionStatus, serving: &Serving) -> Markup {
    html! {
        @if let Some(tier) = &serving.tier {
            "Older messages leave the disk, and are served from the tier. "
            @for problem in &tier.problems { div.bad { (sentence(&problem.found)) } }
        } @else {
            "The broker has no tier, so all messages are on its disk."
            @if let Some(topic) = &retention.log_held_by {
                " Topic " (topic_link(topic)) " keeps the whole log there for " (in_words(retention.log_ms)) "."
            }
        }
    }
}

fn commands(visit: &Visit, name: &str, status: &TopicStatus) -> Markup {
    let (doubled, target) = ((2 * status.read_queues).to_string(), status.target_read_queues.to_string());
    let action = |purpose, command, flags| Action { purpose, command, subject: name, flags };
    let (resize, follow) = (["--queues", &doubled, "--wait"], ["--queues", &target, "--wait"]);
    let resizing = match status.phase {
        Phase::Steady => action("Resize it", "topic resize", &resize[..]),
        _ => action("Wait for the resize", "topic resize", &follow[..]),
    };
    actions(
        visit,
        &[
            resizing,
            action(
                "See what another retention would drop",
                "topic update",
                &["--retention", "7d", "--dry-run"],
            ),
            action("Turn producers away", "topic update", &["--permission", "read"]),
            action("Watch what arrives", "consume", &["--from", "last"]),
            action("Delete it", "topic delete", &[]),
        ],
    )
}
