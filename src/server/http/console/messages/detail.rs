//! The page of one message: its place, its properties, its body, and which groups have consumed it.

use maud::{Markup, html};

use super::search;
use crate::engine::api::{Consumption, Question, Response};
use crate::log::Position;
use crate::message::properties::{self, KEYS, TAGS, UNIQUE_KEY};
use crate::message::{FLAG_COMPRESSED, Message, compression, push_offset_id};
use crate::model::{ErrorKind, Name, Result, names};
use crate::server::http::console::layout::{Page, Tab};
use crate::server::http::console::visit::{Visit, ask};
use crate::server::http::console::widgets::{
    self, Action, ROWS_MAX, actions, address, count, facts, foreign, group_link,
};
use crate::server::http::console::widgets::{omitted, queue_address, shortened, table, topic_link};
use crate::state::reader;
use crate::words::{self, time};

const SHOWN_BYTES_MAX: usize = 64 << 10;
const INFLATED_BYTES_MAX: u64 = 12 << 20;
const HEX_BYTES_PER_LINE: usize = 16;
/// The dead letters of no more groups than this are searched for the message.
const DEAD_LETTER_SEARCHES_MAX: usize = 20;

/// How far one reader has got with the message.
struct Reader {
    name: Name,
    consumption: Consumption,
    /// The position of the message's copy among the group's dead letters.
    dead_letter: Option<u64>,
}

pub async fn page(visit: Visit, position: u64) -> Result<Page> {
    let bytes = search::fetch(&visit, Position(position)).await.map_err(|error| match error.kind {
        ErrorKind::Failed => ErrorKind::NotFound.because(error.remark),
        _ => error,
    })?;
    let readers = readers(&visit, &decode(&bytes)?).await?;
    visit
        .draw(move |visit| {
            Ok(Page::new(Tab::Messages, "Message", body(visit, &decode(&bytes)?, readers.as_deref())?))
        })
        .await
}

fn decode(mut bytes: &[u8]) -> Result<Message<'_>> {
    Message::decode(&mut bytes).ok_or_else(|| ErrorKind::Damaged.because("the message cannot be decoded"))
}

/// `None` if the message is in no queue, as a timer or a half message is. An account is told only of groups that it may see.
async fn readers(visit: &Visit, message: &Message<'_>) -> Result<Option<Vec<Reader>>> {
    let (topic, place) = (Name::from(message.draft().topic), message.place());
    let (queue_id, offset) = (place.queue_id, place.queue_offset);
    let question = Question::IndexEntries { topic: topic.clone(), queue_id, from: offset, count: 1 };
    match ask!(visit, question, Response::IndexEntries { entries, .. } => entries) {
        Ok(entries) if entries.iter().any(|it| it.position.0 == place.physical_offset) => {}
        Err(error) if !matches!(error.kind, ErrorKind::Invalid | ErrorKind::NoSuchTopic) => {
            return Err(error);
        }
        _ => return Ok(None),
    }
    let mut all = ask!(visit, Question::Consumption { topic: topic.clone(), queue_id, offset }, Response::Consumption(it) => it)?;
    all.retain(|(name, _)| visit.account.as_ref().is_none_or(|it| it.see_group(reader::group(name)).is_ok()));

    let (mut readers, mut searches) = (Vec::new(), 0);
    for (name, consumption) in all {
        let (dead_letters, id) = (names::dead_letter_topic(&name), message.text(UNIQUE_KEY));
        let has_any = *topic != *dead_letters && visit.overview()?.catalog.topic(&dead_letters).is_some();
        let mut dead_letter = None;
        if has_any && !id.is_empty() && searches < DEAD_LETTER_SEARCHES_MAX {
            searches += 1;
            dead_letter = match search::look_up(visit, dead_letters.into(), id.into(), 1).await {
                Err(error) if error.kind == ErrorKind::Denied => None,
                found => found?.first().map(|it| it.place.physical_offset),
            };
        }
        readers.push(Reader { name, consumption, dead_letter });
    }
    Ok(Some(readers))
}

fn body(visit: &Visit, message: &Message, readers: Option<&[Reader]>) -> Result<Markup> {
    let (draft, place) = (message.draft(), message.place());
    let mut offset_id = Vec::new();
    push_offset_id(&mut offset_id, message.store_host(), place.physical_offset);
    let offset_id = String::from_utf8_lossy(&offset_id);
    let place_in_queue = html! {
        @if readers.is_some() {
            a href=(queue_address(draft.topic, place.queue_id, place.queue_offset.0)) { "queue " (place.queue_id) ", offset " (place.queue_offset) }
        } @else { "In no queue. This is a timer, a retry or a half message as it was first stored." }
    };
    let others =
        properties::iter(message.properties).filter(|(name, _)| ![UNIQUE_KEY, TAGS, KEYS].contains(name));
    let text = |bytes| foreign(&String::from_utf8_lossy(bytes));
    let others: Vec<_> = others
        .map(|(name, value)| html! { tr { td.text { (text(name)) } td.text { (text(value)) } } })
        .collect();
    let print =
        Action { purpose: "Print it in full", command: "message", subject: &offset_id, flags: &["--json"] };
    Ok(html! {
        h1 { "Message" }
        (facts("message", &[
            ("Topic", topic_link(draft.topic)),
            ("Place", place_in_queue),
            ("Id", foreign(message.text(UNIQUE_KEY))),
            ("Offset id", foreign(&offset_id)),
            ("Tag", foreign(message.text(TAGS))),
            ("Keys", foreign(message.text(KEYS))),
            ("Sent", html! { (time::format(Some(draft.born_ms))) ", by the producer's clock" }),
            ("Stored", html! { (time::format(Some(place.store_ms))) }),
            ("Retries", html! { (draft.reconsume_times) }),
        ]))
        (message_body(message))
        @if !others.is_empty() {
            h2 { "Properties" }
            (table("properties", &["Name", "Value"], html! { @for row in others { (row) } }))
        }
        @if let Some(readers) = readers { (groups(visit, draft.topic, readers)?) }
        (actions(visit, &[print]))
    })
}

fn message_body(message: &Message) -> Markup {
    let body = match compression::inflate(message, INFLATED_BYTES_MAX) {
        Ok(body) => body,
        Err(cause) => {
            return html! { h2 { "Body" } p.bad { "It is compressed, and cannot be inflated: " (cause) "." } };
        }
    };
    let (shown, shown_bytes) = match str::from_utf8(&body) {
        Ok(text) => {
            let start = &text[..text.floor_char_boundary(SHOWN_BYTES_MAX)];
            (words::escaped_lines(start), start.len())
        }
        Err(_) => {
            let start = &body[..body.len().min(SHOWN_BYTES_MAX / HEX_BYTES_PER_LINE)];
            (start.chunks(HEX_BYTES_PER_LINE).map(hex::encode).collect::<Vec<_>>().join("\n"), start.len())
        }
    };
    html! {
        h2 { "Body" }
        p.muted {
            (count(body.len(), "byte")) "."
            @if message.system_flag() & FLAG_COMPRESSED != 0 { " Compressed, it takes " (widgets::number(message.body.len())) "." }
            @if str::from_utf8(&body).is_err() { " It is not UTF-8 text, so it is shown in hexadecimal." }
            @if shown_bytes < body.len() { " Only the first " (widgets::number(shown_bytes)) " are shown." }
        }
        // HTML drops a line break that comes first in this element, so the body must not be the first thing in it.
        pre.card #body { span { (shown) } }
    }
}

fn groups(visit: &Visit, topic: &str, readers: &[Reader]) -> Result<Markup> {
    let catalog = &visit.overview()?.catalog;
    let state = |it: &Reader| match (it.dead_letter, it.consumption) {
        (Some(position), _) => {
            html! { a.bad href=(address("messages/", &[("position", &position.to_string())])) { "dead letter" } }
        }
        (None, Consumption::Consumed) => html! { span.good { "consumed" } },
        (None, Consumption::Pulled) => html! { span.warn { "delivered, not finished" } },
        (None, Consumption::Leased(attempts)) => {
            html! { span.warn { "delivered " (count(attempts, "time")) ", not acknowledged" } }
        }
        (None, Consumption::Waiting) => html! { "not delivered yet" },
    };
    let rows = html! {
        @for it in readers.iter().take(ROWS_MAX) {
            @let group = reader::group(&it.name);
            tr {
                td.text { (group_link(group)) @if let Some(member) = reader::client_id(&it.name) { ", member " (foreign(member)) } }
                td { (state(it)) }
                td.text { @if let Some(it) = catalog.subscription(group, topic) { (foreign(&shortened(&it.subscription.expression))) } }
            }
        }
    };
    Ok(html! {
        h2 { "Groups" }
        @if readers.is_empty() { p.muted { "No group is known to read this queue." } } @else {
            (table("groups", &["Group", "State", "Filter"], rows))
            (omitted(readers.len()))
            p.muted {
                "A message counts as consumed once the group has moved past it. A group also does that if its filter skips the "
                "message, if it began or was reset beyond it, and when it hands the message back for a retry."
            }
        }
    })
}
