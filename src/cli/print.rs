//! Writes to standard output. Text for people is escaped, so that a name or a body cannot control the terminal.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};

use anyhow::Result;
use comfy_table::{Table, presets};
use serde::Serialize;

pub use crate::words::time::format as time;
pub use crate::words::{count, escaped, escaped_lines, permission};

/// The reader of our output has closed the pipe, as `head` does. The command then ends with success.
#[derive(Debug, thiserror::Error)]
#[error("standard output was closed")]
pub struct StdoutClosed;

/// Builds a row for [`table`] from values of any type that has `Display`.
macro_rules! row {
    ($($cell:expr),*) => { [$($cell.to_string()),*] };
}
pub(super) use row;

/// Writes whole lines without escaping them.
pub fn raw(lines: &[u8]) -> Result<()> {
    match io::stdout().write_all(lines) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Err(StdoutClosed.into()),
        result => Ok(result?),
    }
}

pub fn line(text: impl Display) -> Result<()> {
    raw((escaped_lines(&text.to_string()) + "\n").as_bytes())
}

pub fn json(value: &impl Serialize) -> Result<()> {
    raw((serde_json::to_string(value)? + "\n").as_bytes())
}

/// Lets a command go on with its work although nobody reads its output any more.
pub fn ignore_closed(printed: Result<()>) -> Result<()> {
    printed.or_else(|error| if error.is::<StdoutClosed>() { Ok(()) } else { Err(error) })
}

/// Prints rows, which [`row!`] builds, in aligned columns.
pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> Result<()> {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header);
    table.add_rows(rows.into_iter().map(|row| row.map(|cell| escaped(&cell))));
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    line(table.trim_fmt())
}

pub fn or_dash(value: Option<impl Display>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

pub fn yes_or_no(value: bool) -> &'static str {
    if value { "yes" } else { "no" }
}
