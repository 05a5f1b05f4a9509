//! Standard output, for people and for scripts.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};
use std::time::{Duration, UNIX_EPOCH};

use comfy_table::{Table, presets};
use serde::Serialize;

/// The other end of the pipe has what it wanted, as `head` does.
#[derive(Debug, thiserror::Error)]
#[error("standard output was closed")]
pub struct StdoutClosed;

/// Whole lines, as they are.
pub fn raw(lines: &[u8]) -> anyhow::Result<()> {
    match io::stdout().write_all(lines) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Err(StdoutClosed.into()),
        result => Ok(result?),
    }
}

pub fn line(text: impl Display) -> anyhow::Result<()> {
    raw((escaped_lines(&text.to_string()) + "\n").as_bytes())
}

pub fn json(value: &impl Serialize) -> anyhow::Result<()> {
    raw((serde_json::to_string(value)? + "\n").as_bytes())
}

/// For output that only reports on work, which goes on even if nobody reads of it.
pub fn ignore_closed(printed: anyhow::Result<()>) -> anyhow::Result<()> {
    printed.or_else(|error| if error.is::<StdoutClosed>() { Ok(()) } else { Err(error) })
}

pub fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> anyhow::Result<()> {
    let (mut table, rows) = (Table::new(), rows.into_iter().map(|row| row.map(|cell| escaped(&cell))));
    table.load_style(presets::NOTHING).set_header(header).add_rows(rows);
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    line(table.trim_fmt())
}

pub fn time(wall_ms: Option<i64>) -> String {
    // The format ends with the year 9999.
    let time = wall_ms
        .filter(|ms| (0..253_402_300_800_000).contains(ms))
        .map(|ms| UNIX_EPOCH + Duration::from_millis(ms as u64));
    time.map_or("-".into(), |time| humantime::format_rfc3339_seconds(time).to_string())
}

/// "1 queue", "2 queues".
pub fn count(number: impl Into<u64>, noun: &str) -> String {
    let number = number.into();
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Someone else's text, with nothing left in it that a terminal would act on: no control characters, and none of
/// those that reorder what follows them.
pub fn escaped(text: &str) -> String {
    escaped_but(text, &[])
}

/// The same for text that may have several lines.
pub fn escaped_lines(text: &str) -> String {
    escaped_but(text, &['\n', '\t'])
}

fn escaped_but(text: &str, kept: &[char]) -> String {
    let mut out = String::with_capacity(text.len());
    for it in text.chars() {
        let acts = it.is_control() || matches!(it, '\u{2028}'..='\u{202E}' | '\u{2066}'..='\u{2069}');
        if acts && !kept.contains(&it) { out.extend(it.escape_default()) } else { out.push(it) }
    }
    out
}
