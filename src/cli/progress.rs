//! Progress bars on standard error. A bar is drawn only on a terminal, and wiped when it is dropped.

use std::io::{self, IsTerminal};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

const TICK: Duration = Duration::from_millis(120);

/// Starts a spinner, for a wait of unknown length.
pub fn spinner(doing: &'static str) -> ProgressBar {
    start(None, "{spinner} {elapsed} {msg}").with_message(doing)
}

pub fn bytes(total: Option<u64>) -> ProgressBar {
    match total {
        Some(_) => start(total, "{wide_bar} {bytes} of {total_bytes}, {bytes_per_sec}, {eta} left"),
        None => start(total, "{spinner} {bytes}, {bytes_per_sec}"),
    }
}

pub fn items(total: u64, plural: &'static str) -> ProgressBar {
    start(Some(total), "{wide_bar} {human_pos} of {human_len} {msg}, {eta} left").with_message(plural)
}

/// Starts a bar whose message names the present step of some work, and whose position is the share done of that step.
pub fn steps(length: u64, title: String) -> ProgressBar {
    start(Some(length), "{prefix}: {msg:12} {wide_bar} {percent:>3}% {elapsed}").with_prefix(title)
}

/// Starts a bar of bytes, and returns a callback that sets how many are done and their total. The callback owns the bar.
pub fn bytes_callback() -> impl Fn(u64, u64) {
    let bar = bytes(Some(0));
    move |done, total| {
        bar.set_length(total);
        bar.set_position(done);
    }
}

/// Starts a bar only if standard output is not a terminal. A command that prints as it goes shows its progress there
/// already, and a bar would be in the way.
pub fn unless_printing(bar: impl FnOnce() -> ProgressBar) -> ProgressBar {
    if io::stdout().is_terminal() { ProgressBar::hidden() } else { bar() }
}

fn start(total: Option<u64>, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the templates are in this file");
    let bar = total.map_or_else(ProgressBar::no_length, ProgressBar::new);
    let bar = bar.with_style(style).with_finish(ProgressFinish::AndClear);
    if !bar.is_hidden() {
        bar.enable_steady_tick(TICK);
    }
    bar
}
