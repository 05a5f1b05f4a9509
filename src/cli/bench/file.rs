//! Reads a workload's file. Its values go through the flags' parsers, so that both obey the same rules.

use std::error::Error;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::{Args, Command};
use toml::Value;

const FILE_BYTES_MAX: u64 = 64 << 10;

/// Reads a TOML file whose keys are the long flags of `T`.
pub fn read<T: Args>(path: &Path) -> Result<T> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(FILE_BYTES_MAX + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read the workload {}", path.display()))?;
    parse(&bytes).with_context(|| format!("in the workload {}", path.display()))
}

fn parse<T: Args>(bytes: &[u8]) -> Result<T> {
    ensure!(bytes.len() as u64 <= FILE_BYTES_MAX, "it is over 64KiB: is it the right file?");
    let text = str::from_utf8(bytes).ok().context("it is not UTF-8, but perhaps UTF-16: save it as UTF-8")?;
    let command = T::augment_args(Command::new("workload").no_binary_name(true));
    let known: Vec<_> = command.get_arguments().filter_map(|argument| argument.get_long()).collect();
    let (mut words, mut seen, mut unknown) = (Vec::new(), Vec::new(), Vec::new());
    for (key, value) in text.trim_start_matches('\u{FEFF}').parse::<toml::Table>()? {
        let flag = key.replace('_', "-");
        if !known.contains(&&*flag) {
            unknown.push(format!("{key:?}"));
            continue;
        }
        ensure!(!seen.contains(&flag), "key {flag} is set twice");
        let plain = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        let text = match &value {
            Value::Array(rates) if flag == "rate" => rates.iter().map(plain).collect::<Vec<_>>().join(","),
            Value::Array(_) | Value::Table(_) => bail!("key {key} takes a single value"),
            single => plain(single),
        };
        let word = format!("--{flag}={text}");
        if let Err(error) = command.clone().try_get_matches_from([&word]) {
            return Err(anyhow!(expectation(&error)).context(format!("key {key} cannot be {text:?}")));
        }
        words.push(word);
        seen.push(flag);
    }
    ensure!(unknown.is_empty(), "unknown key {}: the keys are {}", unknown.join(" and "), known.join(", "));
    Ok(T::from_arg_matches(&command.try_get_matches_from(words)?)?)
}

/// Says what value clap expected, without naming the flag, since the user wrote a key.
fn expectation(error: &clap::Error) -> String {
    match (error.source(), error.get(clap::error::ContextKind::ValidValue)) {
        (Some(cause), _) => cause.to_string(),
        (None, Some(values)) => format!("expected one of {values}"),
        (None, None) => error.kind().to_string(),
    }
}
