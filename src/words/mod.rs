//! The wording that the command line and the console share, and the times that people type into either.

pub mod time;
pub mod topic;

use crate::model::queue::{PERM_READ, PERM_WRITE};

/// A topic's or a broker's permission, as `topic update --permission` takes it.
pub fn permission(perm: u8) -> &'static str {
    match (perm & PERM_READ != 0, perm & PERM_WRITE != 0) {
        (true, true) => "read-write",
        (true, false) => "read",
        (false, true) => "write",
        (false, false) => "none",
    }
}

/// Formats a number with its noun: "1 queue", "2 queues".
pub fn count(number: impl Into<u64>, noun: &str) -> String {
    let number = number.into();
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Escapes all that a terminal would act on: control characters, and the characters that reorder the text after them.
pub fn escaped(text: &str) -> String {
    escaped_but(text, &[])
}

/// Like [`escaped`], but keeps line breaks and tabs.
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
