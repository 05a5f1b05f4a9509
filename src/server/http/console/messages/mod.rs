//! The page that finds messages: by key or id, by time, or by their place in a queue.

mod detail;
mod search;

use maud::{Markup, html};
use search::{Found, Search, Summary};

use super::layout::{Page, Tab};
use super::visit::{Query, Visit};
use super::widgets::{address, foreign, queue_address, sentence, table, topic_link};
use crate::model::{ErrorKind, Result};
use crate::words::time;

pub async fn page(visit: Visit) -> Result<Page> {
    visit.serving()?;
    if let Some(position) = visit.query.number("position")? {
        return detail::page(visit, position).await;
    }
    let found = match Search::parse(&visit.query) {
        Ok(Some(search)) => search.run(&visit).await.map(Some),
        other => other.map(|_| None),
    };
    let results = match found {
        Ok(None) => html! { p.muted { "Give a key or an id, or name a topic to see its newest messages." } },
        Ok(Some(found)) => results(&found, &visit.query),
        // These are mistakes in the form, which stays so that they can be put right.
        Err(error) if matches!(error.kind, ErrorKind::Invalid | ErrorKind::NoSuchTopic) => {
            html! { p.bad #error { (sentence(&error.remark)) } }
        }
        Err(error) => return Err(error),
    };
    Ok(Page::new(Tab::Messages, "Messages", html! { h1 { "Messages" } (form(&visit.query)) (results) }))
}

fn form(query: &Query) -> Markup {
    let field = |name, label, example, size: u8| {
        html! { label { (label) input name=(name) value=(query.text(name)) placeholder=(example) size=(size); } }
    };
    html! {
        form action="messages/" {
            (field("topic", "Topic", "", 18))
            (field("key", "Key or id", "", 30))
            (field("from", "Or from a time", "10m, or 2026-01-31T12:00:00Z", 28))
            (field("queue", "Queue", "all", 4))
            button { "Find" }
        }
    }
}

fn results(Found { messages, remark }: &Found, query: &Query) -> Markup {
    let row = |it: &Summary| {
        html! {
            tr {
                td.time { a href=(address("messages/", &[("position", &it.place.physical_offset.to_string())])) { (time::format(Some(it.place.store_ms))) } }
                td { (topic_link(&it.topic)) }
                td.number { (it.place.queue_id) }
                td.number { (it.place.queue_offset) }
                td { (foreign(&it.tag)) }
                td { (foreign(&it.keys)) }
                td.text { (foreign(&it.body)) }
            }
        }
    };
    html! {
        @if messages.is_empty() {
            p #empty {
                "No message was found. "
                @if !query.text("key").is_empty() {
                    "Keys match whole, and by case. The message may also have expired, or be waiting for its time or its transaction."
                }
            }
        } @else {
            (table("messages", &["Stored", "Topic", ">Queue", ">Offset", "Tag", "Keys", "Body"], html! { @for it in messages { (row(it)) } }))
        }
        @if let Some(remark) = remark { p.muted { (remark) } }
        @if let Some(last) = messages.last().filter(|_| messages.len() == search::MESSAGES_MAX && !query.text("queue").is_empty()) {
            p { a href=(queue_address(&last.topic, last.place.queue_id, last.place.queue_offset.0 + 1)) { "Next in this queue" } }
        }
    }
}
