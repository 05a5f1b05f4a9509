//! Standard output, for people and for scripts.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};
use std::time::{Duration, UNIX_EPOCH};

use comfy_table::{Table, presets};
use serde::Serialize;

/// The other end of the pipe has what it wanted, as `head` does.
#[derive(Debug, thiserror::Error)]
#[error("standard output was closed")]
pub struct ReaderGone;

pub fn bytes(line: &[u8]) -> anyhow::Result<()> {
    match io::stdout().write_all(&[line, b"\n"].concat()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Err(ReaderGone.into()),
        result => Ok(result?),
    }
}

pub fn line(text: impl Display) -> anyhow::Result<()> {
    bytes(text.to_string().as_bytes())
}

pub fn json(value: &impl Serialize) -> anyhow::Result<()> {
    bytes(&serde_json::to_vec(value)?)
}

pub fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> anyhow::Result<()> {
    let mut table = Table::new();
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

/// Someone else's text, with nothing left in it that a terminal would act on.
pub fn escaped(text: &str) -> String {
    text.chars()
        .flat_map(|it| if "'\"\\".contains(it) { vec![it] } else { it.escape_debug().collect() })
        .collect()
}
