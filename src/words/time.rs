//! Converts times and durations between the protocol's milliseconds and the text that people write and read.

use std::time::{Duration, UNIX_EPOCH};

use crate::client::ResetTo;
use crate::runtime::Now;

const DURATION_DIGITS_MAX: usize = 15;

pub fn now_ms() -> i64 {
    Now::read().wall_ms
}

/// Parses a length of time, such as `1h 30m`.
pub fn duration(text: &str) -> Result<Duration, String> {
    // The library panics on a sum of exactly 2^64 seconds, which cannot be written with this few digits.
    if text.bytes().filter(u8::is_ascii_digit).count() > DURATION_DIGITS_MAX {
        return Err(format!("a duration has at most {DURATION_DIGITS_MAX} digits"));
    }
    humantime::parse_duration(text.trim()).map_err(|error| error.to_string())
}

pub fn duration_ms(text: &str) -> Result<i64, String> {
    let duration = duration(text).map_err(|_| "expected a duration with its unit, such as 30s or 2h")?;
    Ok(duration.as_millis().try_into().unwrap_or(i64::MAX))
}

/// Parses RFC 3339. The zone is required, since the writer's, ours and the broker's can all differ.
pub fn instant_ms(text: &str) -> Result<i64, String> {
    let expected = "expected a time with its zone, such as 2026-01-31T12:00:00Z or 2026-01-31T20:00:00+08:00";
    let (local, east_minutes) = split_zone(text.trim()).ok_or(expected)?;
    let time = humantime::parse_rfc3339_weak(local).map_err(|_| expected)?;
    let since = time.duration_since(UNIX_EPOCH).map_err(|_| expected)?;
    Ok(since.as_millis() as i64 - 60_000 * east_minutes)
}

/// Parses a place in a topic's queues, for `group reset --to` and `consume --from`.
pub fn place(text: &str) -> Result<ResetTo, String> {
    let by_age = || Some(now_ms().saturating_sub(duration_ms(text).ok()?).max(0));
    let in_utc = || instant_ms(&format!("{text}Z")).ok();
    let time_ms = match text {
        "last" => return Ok(ResetTo::End),
        "first" => Some(0),
        _ => instant_ms(text).ok().or_else(in_utc).or_else(by_age),
    };
    let expected = "expected first, last, a time such as 2026-01-31T12:00:00Z, or an age such as 2h";
    Ok(ResetTo::Time(time_ms.ok_or(expected)?))
}

/// Formats a time in RFC 3339, or as "-" if it is unknown or out of range.
pub fn format(wall_ms: Option<i64>) -> String {
    // The format ends with the year 9999.
    let known = wall_ms.filter(|ms| (0..253_402_300_800_000).contains(ms));
    let since_epoch = known.map(|ms| Duration::from_millis(ms as u64));
    since_epoch.map_or("-".into(), |since| humantime::format_rfc3339_seconds(UNIX_EPOCH + since).to_string())
}

/// Formats a length of time, such as `3d 12h`.
pub fn in_words(ms: u64) -> String {
    let (days, rest_ms) = (ms / 86_400_000, ms % 86_400_000);
    // The library would count a year in days of 24 h as months, days, hours, minutes and seconds.
    match (days, humantime::format_duration(Duration::from_millis(rest_ms))) {
        (0, rest) => rest.to_string(),
        (days, _) if rest_ms == 0 => format!("{days}d"),
        (days, rest) => format!("{days}d {rest}"),
    }
}

/// Returns the text before the zone, and how many minutes the zone is ahead of UTC.
fn split_zone(text: &str) -> Option<(&str, i64)> {
    if let Some(local) = text.strip_suffix(['Z', 'z']) {
        return Some((local, 0));
    }
    let (local, zone) = text.split_at(text.rfind(['+', '-'])?);
    let (hours, minutes) = zone[1..].split_at_checked(2)?;
    let minutes = if minutes.is_empty() { "0" } else { minutes.trim_start_matches(':') };
    let number = |digits: &str, limit| digits.parse::<u8>().ok().filter(|&it| it < limit).map(i64::from);
    let minutes = 60 * number(hours, 24)? + number(minutes, 60)?;
    Some((local, if zone.starts_with('-') { -minutes } else { minutes }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_duration_of_any_size_is_parsed_or_refused() {
        assert_eq!(duration_ms(" 1h 30m "), Ok(5_400_000));
        for text in ["18446744073709551615s1000ms", "584542046091years", "1e9s", ""] {
            assert!(duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_time_needs_a_zone_and_is_moved_by_it() {
        for text in [
            "1970-01-02T00:00:00Z",
            "1970-01-02 08:00:00+08:00",
            "1970-01-01T20:30:00.000-0330",
            "1970-01-02 01:00:00+01",
        ] {
            assert_eq!(instant_ms(text), Ok(86_400_000), "{text}");
        }
        for text in ["1970-01-02T00:00:00", "1970-01-02", "02/01/1970", "1970-01-02T00:00:00+25:00", "é", ""]
        {
            assert!(instant_ms(text).is_err(), "{text}");
        }
    }
}
