//! The small parts that several pages use: figures, links, notes and commands.

use std::time::Duration;

use maud::{Markup, html};

use super::visit::Visit;
use crate::plot;
use crate::words;

/// The most rows in a table that has no pages.
pub const ROWS_MAX: usize = 200;
const SHORT_CHARS: usize = 80;
const PHONE_COLUMNS_MAX: usize = 3;

pub fn number(value: impl TryInto<u64>) -> String {
    plot::number(value.try_into().unwrap_or(u64::MAX) as f64, 0)
}

/// A number with its noun: "1 queue", "2,048 queues".
pub fn count(value: impl TryInto<u64>, noun: &str) -> String {
    let value = number(value);
    format!("{value} {noun}{}", if value == "1" { "" } else { "s" })
}

/// Messages in a second. It is `None` if there was no room to measure them.
pub fn rate(per_second: Option<f64>) -> String {
    per_second.map_or("-".into(), |it| plot::number(it, usize::from(it > 0.0 && it < 100.0)))
}

pub fn milliseconds(us: u64) -> String {
    plot::number(us as f64 / 1e3, if us < 10_000 { 2 } else { 0 })
}

/// A length of time in its two largest units.
pub fn roughly(time: Duration) -> String {
    let exact = words::time::in_words(time.as_secs().saturating_mul(1000));
    exact.split(' ').take(2).collect::<Vec<_>>().join(" ")
}

/// Gives a clause its capital letter and its full stop.
pub fn sentence(clause: &str) -> String {
    let mut characters = clause.trim_end_matches('.').chars();
    characters.next().into_iter().flat_map(char::to_uppercase).chain(characters).chain(['.']).collect()
}

/// The start of a text that may be long.
pub fn shortened(text: &str) -> String {
    match text.char_indices().nth(SHORT_CHARS) {
        Some((cut, _)) => format!("{}…", &text[..cut]),
        None => text.into(),
    }
}

/// A client's own text, with the characters that would hide or reorder their neighbours made visible.
pub fn foreign(text: &str) -> Markup {
    html! { code { (words::escaped(text)) } }
}

/// The address of a page with these parameters. Empty ones are left out.
pub fn address(page: &str, parameters: &[(&str, &str)]) -> String {
    let given = parameters.iter().filter(|(_, value)| !value.is_empty());
    format!("{page}?{}", form_urlencoded::Serializer::new(String::new()).extend_pairs(given).finish())
}

pub fn topic_link(name: &str) -> Markup {
    html! { a href=(address("topic", &[("name", name)])) { (name) } }
}

pub fn group_link(name: &str) -> Markup {
    html! { a href=(address("group", &[("name", name)])) { (name) } }
}

/// The address of a list of one queue's messages, from an offset on.
pub fn queue_address(topic: &str, queue: u32, offset: u64) -> String {
    address("messages/", &[("topic", topic), ("queue", &queue.to_string()), ("offset", &offset.to_string())])
}

/// A row of large figures, each with its name.
pub fn tiles(figures: &[(&str, String)]) -> Markup {
    html! { dl.tiles { @for (name, value) in figures { div { dt { (name) } dd { (value) } } } } }
}

/// Names and their values, one pair to a line.
pub fn facts(id: &str, rows: &[(&str, Markup)]) -> Markup {
    html! { div.card { dl.facts id=(id) { @for (name, value) in rows { dt { (name) } dd { (value) } } } } }
}

/// A table in a box. A title that begins with `>` is that of a column of numbers.
///
/// On a phone, a table with many columns gives each row a block of its own, in which the stylesheet repeats the titles.
pub fn table(id: &str, titles: &[&str], rows: Markup) -> Markup {
    let variables = (1..)
        .zip(titles)
        .map(|(column, title)| format!("--title-{column}:\"{}\";", title.trim_start_matches('>')));
    html! {
        div.card {
            table.stacks[titles.len() > PHONE_COLUMNS_MAX] id=(id) style=(variables.collect::<String>()) {
                tr {
                    @for title in titles {
                        @if let Some(title) = title.strip_prefix('>') { th.number { (title) } } @else { th { (title) } }
                    }
                }
                (rows)
            }
        }
    }
}

/// Says so if a table shows only [`ROWS_MAX`] of its rows.
pub fn omitted(rows: usize) -> Markup {
    html! { @if rows > ROWS_MAX { p.muted { (number(rows - ROWS_MAX)) " more are left out." } } }
}

/// How much attention a [`Note`] needs. The most urgent sorts first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tone {
    Bad,
    Warn,
    Good,
}

/// Something that the console has found, and what to do about it.
pub struct Note {
    pub tone: Tone,
    pub found: Markup,
    pub remedy: Markup,
}

impl Note {
    pub fn new(tone: Tone, found: Markup, remedy: Markup) -> Note {
        Note { tone, found, remedy }
    }
}

pub fn notes(id: &str, notes: &[Note]) -> Markup {
    let class = |tone| match tone {
        Tone::Bad => "is-bad",
        Tone::Warn => "is-warn",
        Tone::Good => "is-good",
    };
    html! { ul.notes id=(id) { @for it in notes { li class=(class(it.tone)) { strong { (it.found) } " " (it.remedy) } } } }
}

/// A command for someone to run. `subject` is the name that it acts on.
pub struct Action<'a> {
    pub purpose: &'a str,
    pub command: &'a str,
    pub subject: &'a str,
    pub flags: &'a [&'a str],
}

impl Action<'_> {
    /// The line to type. A name can hold `|` or begin with `-`, and must not act on the shell or pass for a flag.
    fn line(&self, name_server: Option<&str>) -> String {
        let mut flags = self.flags.to_vec();
        flags.extend(name_server.into_iter().flat_map(|address| ["-n", address]));
        let arguments = match self.subject {
            "" => flags,
            subject if subject.starts_with('-') => [&flags[..], &["--", subject]].concat(),
            subject => [&[subject], &flags[..]].concat(),
        };
        // Quoting fails only on a NUL, which no name has.
        format!("kerolox {} {}", self.command, shlex::try_join(arguments).unwrap_or_default())
            .trim_end()
            .into()
    }
}

pub fn actions(visit: &Visit, actions: &[Action]) -> Markup {
    html! {
        h2 { "Commands" }
        p.muted { "The console changes nothing. To act, run one of these." }
        div.card {
            dl.facts #commands {
                @for it in actions { dt { (it.purpose) } dd { code.command { (it.line(visit.name_server.as_deref())) } } }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_stays_one_argument_of_a_command() {
        let line = |subject, name_server| {
            Action { purpose: "", command: "topic resize", subject, flags: &["--queues", "8"] }
                .line(name_server)
        };
        assert_eq!(line("orders", None), "kerolox topic resize orders --queues 8");
        assert_eq!(line("a|reboot", None), "kerolox topic resize 'a|reboot' --queues 8");
        assert_eq!(
            line("--force", Some("10.0.0.1:9876")),
            "kerolox topic resize --queues 8 -n 10.0.0.1:9876 -- --force"
        );
    }
}
