//! `check-history FILE` checks a history that the Java cluster tests have recorded.
//!
//! It needs only the standard library, so `tests/cluster/run` builds it with `rustc` alone.
//! `cargo test --test history` runs the checker's own tests.

#[expect(dead_code, reason = "only the simulation reports a lost setting")]
mod checker;
mod file;
#[cfg(test)]
mod tests;

use std::process::ExitCode;

const SHOWN_MAX: usize = 20;

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}

fn run() -> Result<(), String> {
    let path = std::env::args().nth(1).ok_or("usage: check-history FILE")?;
    let text = std::fs::read_to_string(&path).map_err(|error| format!("{path}: {error}"))?;
    let history = file::check(&text)?;
    if !history.violations.is_empty() {
        let count = history.violations.len();
        let first = &history.violations[..count.min(SHOWN_MAX)];
        return Err(format!("{count} violations, where id 0 is the file's first send: {first:?}"));
    }
    if history.acknowledged == 0 {
        return Err("no send was acknowledged, so the history proves nothing".into());
    }
    Ok(())
}
