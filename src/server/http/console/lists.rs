//! The list of topics and the list of consumer groups.

use maud::html;

use super::findings::fault_in_words;
use super::layout::{Page, Tab};
use super::listing::{Column, Listing};
use super::visit::Visit;
use super::widgets::{Action, actions, group_link, number, rate, topic_link};
use crate::metrics::{GroupRow, TopicRow};
use crate::model::names::is_system_topic;
use crate::model::{Phase, Result};

const TOPICS: Listing<TopicRow> = Listing {
    page: "topics",
    name: |it| &it.name,
    columns: &[
        Column { title: "Topic", is_number: false, key: None, cell: |it| topic_link(&it.name) },
        Column {
            title: "Stored/s",
            is_number: true,
            key: Some(|it| (1e3 * it.per_second.unwrap_or(0.0)) as u64),
            cell: |it| html! { (rate(it.per_second)) },
        },
        Column {
            title: "Retained",
            is_number: true,
            key: Some(|it| it.messages.retained),
            cell: |it| html! { (number(it.messages.retained)) },
        },
        Column {
            title: "Ever stored",
            is_number: true,
            key: Some(|it| it.messages.stored),
            cell: |it| html! { (number(it.messages.stored)) },
        },
        Column {
            title: "Queues",
            is_number: true,
            key: Some(|it| it.read_queues.into()),
            cell: |it| html! { (it.read_queues) @if it.phase != Phase::Steady { span.warn { " → " (it.target_queues) } } },
        },
    ],
    first_sorted_by: 1,
    show_all: Some("With retry, dead-letter and system topics"),
};

const GROUPS: Listing<GroupRow> = Listing {
    page: "groups",
    name: |it| &it.name,
    columns: &[
        Column { title: "Group", is_number: false, key: None, cell: |it| group_link(&it.name) },
        Column {
            title: "Lag",
            is_number: true,
            key: Some(GroupRow::lag),
            cell: |it| html! { (number(it.lag())) },
        },
        Column {
            title: "Members",
            is_number: true,
            key: Some(|it| it.member_count as u64),
            cell: |it| html! { (number(it.member_count)) },
        },
        Column {
            title: "Expired unread",
            is_number: true,
            key: Some(GroupRow::expired),
            cell: |it| html! { span.bad[it.expired() > 0] { (number(it.expired())) } },
        },
        Column {
            title: "Faults",
            is_number: false,
            key: Some(|it| it.faults.len() as u64),
            cell: |it| html! { @for &fault in &it.faults { div.bad { (fault_in_words(fault)) } } },
        },
    ],
    first_sorted_by: 1,
    show_all: None,
};

pub fn topics(visit: &Visit) -> Result<Page> {
    let shows_all = !visit.query.text("all").is_empty() || visit.query.text("search").starts_with('%');
    let rows = visit.overview()?.topics.iter().filter(|it| shows_all || !is_system_topic(&it.name));
    let create = Action {
        purpose: "Create a topic",
        command: "topic create",
        subject: "NAME",
        flags: &["--queues", "4"],
    };
    let body = html! {
        h1 { "Topics" }
        (TOPICS.draw(rows.collect(), &visit.query)?)
        (actions(visit, &[create]))
    };
    Ok(Page::new(Tab::Topics, "Topics", body))
}

pub fn groups(visit: &Visit) -> Result<Page> {
    let body = html! {
        h1 { "Consumer groups" }
        p.muted { "A group's lag is the number of messages that it has yet to consume. Open a group to see why it lags." }
        (GROUPS.draw(visit.overview()?.groups.iter().collect(), &visit.query)?)
    };
    Ok(Page::new(Tab::Groups, "Groups", body))
}
