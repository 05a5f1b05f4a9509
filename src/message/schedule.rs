//! When a message asks to be delivered: by a delay level, by a timer, or once its transaction commits.

use std::fmt;
use std::sync::Arc;

use base64::prelude::{BASE64_URL_SAFE, Engine};

use super::properties::{
    self, CHECK_AFTER_SECONDS, DELAY, IS_HALF, PRODUCER_GROUP, REAL_QUEUE, REAL_TOPIC, TIMER_DELAY_MS,
    TIMER_DELAY_SECONDS, TIMER_DELIVER_MS, TIMER_DUE_MS, TIMER_FIRED_FOR,
};
use crate::model::names::{self, DEAD_LETTER_PREFIX, RETRY_PREFIX};
use crate::model::{ErrorKind, RequestError, Result, excerpt, java};

/// RocketMQ's default delay levels.
pub const LEVEL_SECONDS: [i64; 18] =
    [1, 5, 10, 30, 60, 120, 180, 240, 300, 360, 420, 480, 540, 600, 1200, 1800, 3600, 7200];
const LEVELS_MAX: usize = 255;
/// The units of a delay level, largest first.
const UNIT_SECONDS: [(char, i64); 4] = [('d', 86_400), ('h', 3600), ('m', 60), ('s', 1)];
/// A year, even a leap year.
pub const DELAY_DAYS_MAX: i64 = 366;
pub const DELAY_MS_MAX: i64 = DELAY_DAYS_MAX * 86_400_000;
/// A producer's own verdict usually comes well before this.
const FIRST_CHECK_MS: i64 = 6000;
/// The properties that ask for a timer. The first one that a message has is the one that counts.
const TIMER_PROPERTIES: [&[u8]; 3] = [TIMER_DELAY_SECONDS, TIMER_DELAY_MS, TIMER_DELIVER_MS];

/// The delay of each level in seconds, as RocketMQ's `messageDelayLevel` lists them. There is at least one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DelayLevels(Arc<[i64]>);

impl DelayLevels {
    /// Reads a list such as `1s 30s 5m 2h 1d`, with spaces or commas between the levels.
    pub fn parse(text: &str) -> Result<DelayLevels, String> {
        let mut levels = Vec::new();
        for word in text.split(|it: char| it.is_whitespace() || it == ',').filter(|word| !word.is_empty()) {
            let seconds = UNIT_SECONDS.iter().find_map(|&(unit, seconds)| {
                Some(i64::from(word.strip_suffix(unit)?.parse::<u32>().ok()?) * seconds)
            });
            match seconds {
                Some(seconds) if (1..=DELAY_MS_MAX / 1000).contains(&seconds) => levels.push(seconds),
                _ => {
                    return Err(format!(
                        "the level {} is not a whole number of s, m, h or d, from 1s to {DELAY_DAYS_MAX}d",
                        excerpt(word)
                    ));
                }
            }
        }
        if levels.is_empty() || levels.len() > LEVELS_MAX {
            return Err(format!("expected 1 to {LEVELS_MAX} levels, such as \"1s 30s 5m 2h\""));
        }
        Ok(DelayLevels(levels.into()))
    }

    /// Levels count from 1, and a higher one than there is means the last.
    pub fn delay_ms(&self, level: i64) -> i64 {
        1000 * self.0[level.clamp(1, self.0.len() as i64) as usize - 1]
    }

    /// The delay of each level, in order.
    pub fn all_ms(&self) -> Vec<u64> {
        self.0.iter().map(|&seconds| 1000 * seconds as u64).collect()
    }

    /// The level with the shortest delay that lasts at least `ms`, or else the longest one.
    pub fn covering(&self, ms: i64) -> i64 {
        let levels = 1..=self.0.len() as i64;
        let long_enough = levels.clone().filter(|&level| self.delay_ms(level) >= ms);
        let shortest = long_enough.min_by_key(|&level| self.delay_ms(level));
        shortest.or(levels.max_by_key(|&level| self.delay_ms(level))).expect("there is at least one level")
    }
}

impl Default for DelayLevels {
    fn default() -> DelayLevels {
        DelayLevels(LEVEL_SECONDS.into())
    }
}

impl fmt::Display for DelayLevels {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let words = self.0.iter().filter_map(|seconds| {
            let (unit, length) = UNIT_SECONDS.iter().find(|(_, length)| seconds % length == 0)?;
            Some(format!("{}{unit}", seconds / length))
        });
        f.write_str(&words.collect::<Vec<_>>().join(" "))
    }
}

/// When and why a message is to be delivered later. The engine reads it from a send's properties, and the scheduler
/// keeps the message until then.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Schedule {
    pub kind: Kind,
    /// By the wall clock at the time of the send. For a half message it is the time of the first check.
    pub due_ms: i64,
    /// From the send to `due_ms`.
    pub delay_ms: i64,
}

/// What a message waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The delay of a level, as retries do.
    Level,
    /// A timer that names a delay.
    After,
    /// A timer that names a time on the wall clock.
    At,
    /// Its transaction's verdict.
    Half,
}

/// What decides a message's schedule, beside its topic and its properties.
#[derive(Clone, Copy, Debug)]
pub struct Context<'a> {
    pub now_ms: i64,
    pub levels: &'a DelayLevels,
    /// The sender's producer group, if the request's flags say that it holds a half message.
    pub prepared_by: Option<&'a str>,
}

impl Schedule {
    /// `None` means at once. Retries and dead letters carry the properties of their first delivery, which have had
    /// their effect.
    pub fn of(topic: &str, properties: &[u8], context: Context) -> Result<Option<Schedule>> {
        let Context { now_ms, levels, prepared_by } = context;
        if topic.starts_with(DEAD_LETTER_PREFIX) {
            return Ok(None);
        }
        let level = number(properties, DELAY)?.filter(|&level| level > 0);
        let level = level.map(|level| Schedule::level(levels, level, now_ms));
        if topic.starts_with(RETRY_PREFIX) {
            return Ok(level);
        }
        let delay = if level.is_some() { level } else { Schedule::timer(properties, now_ms)? };
        if !begins_transaction(properties, prepared_by) {
            return Ok(delay);
        } else if delay.is_some() {
            return Err(ErrorKind::IllegalMessage.because("a transactional message cannot be delayed"));
        }
        let group = properties::get(properties, PRODUCER_GROUP).unwrap_or_default();
        names::check_producer_group(&String::from_utf8_lossy(group)).map_err(|fault| {
            ErrorKind::IllegalMessage.because(format!("in the property PGROUP, {}", fault.remark))
        })?;
        let seconds = number(properties, CHECK_AFTER_SECONDS)?.filter(|&seconds| seconds >= 0);
        let wait_ms = seconds.map_or(FIRST_CHECK_MS, |seconds| seconds.saturating_mul(1000));
        Schedule::within_limit(Kind::Half, wait_ms, now_ms).map(Some)
    }

    pub fn level(levels: &DelayLevels, level: i64, now_ms: i64) -> Schedule {
        let delay_ms = levels.delay_ms(level);
        Schedule { kind: Kind::Level, due_ms: now_ms + delay_ms, delay_ms }
    }

    fn timer(properties: &[u8], now_ms: i64) -> Result<Option<Schedule>> {
        for (index, name) in TIMER_PROPERTIES.into_iter().enumerate() {
            if has_fired(properties, index) {
                continue;
            }
            let Some(value) = number(properties, name)? else { continue };
            let (kind, delay_ms) = match name {
                TIMER_DELAY_SECONDS => (Kind::After, value.saturating_mul(1000)),
                TIMER_DELAY_MS => (Kind::After, value),
                _ => (Kind::At, value.saturating_sub(now_ms)),
            };
            if delay_ms <= 0 {
                break;
            }
            return Schedule::within_limit(kind, delay_ms, now_ms).map(Some);
        }
        Ok(None)
    }

    fn within_limit(kind: Kind, delay_ms: i64, now_ms: i64) -> Result<Schedule> {
        if delay_ms > DELAY_MS_MAX {
            let remark = format!("a delay is limited to {DELAY_DAYS_MAX} days");
            return Err(ErrorKind::IllegalMessage.because(remark));
        }
        Ok(Schedule { kind, due_ms: now_ms + delay_ms, delay_ms })
    }

    /// Whether it is a timer, which its producer can recall.
    pub fn is_timer(self) -> bool {
        matches!(self.kind, Kind::After | Kind::At)
    }

    /// The properties with what RocketMQ leaves on a message that has waited, which applications read.
    pub fn stamp(self, properties: &[u8], topic: &str, queue: u32) -> Vec<u8> {
        let replaced: &[&[u8]] = if self.is_timer() {
            &[REAL_TOPIC, REAL_QUEUE, TIMER_DUE_MS, TIMER_FIRED_FOR]
        } else {
            &[REAL_TOPIC, REAL_QUEUE]
        };
        let mut stamped = properties::without(properties, replaced);
        properties::push(&mut stamped, REAL_TOPIC, topic.as_bytes());
        properties::push_number(&mut stamped, REAL_QUEUE, queue);
        if self.is_timer() {
            properties::push_number(&mut stamped, TIMER_DUE_MS, self.due_ms);
        }
        stamped
    }
}

/// Whether the properties say `TRAN_MSG=true`, as those of a half message and of a committed one do.
pub fn is_transactional(properties: &[u8]) -> bool {
    properties::get(properties, IS_HALF).is_some_and(|value| value.eq_ignore_ascii_case(b"true"))
}

/// Tells a half message from a committed one that a consumer forwards, which also has `TRAN_MSG`.
///
/// A transactional send always sets `PGROUP` to the sender's group, and this broker removes it at the commit. RocketMQ
/// leaves it there. So on a message that has been through a broker, as `REAL_TOPIC` shows, it counts only if it is the
/// sender's own group.
fn begins_transaction(properties: &[u8], prepared_by: Option<&str>) -> bool {
    if !is_transactional(properties) {
        return false;
    }
    let Some(group) = properties::get(properties, PRODUCER_GROUP) else { return false };
    properties::get(properties, REAL_TOPIC).is_none() || prepared_by.map(str::as_bytes) == Some(group)
}

/// The properties with which a timer is delivered. They note the values that it fired for, so that a forwarded copy
/// waits only if one of them has been changed. `None` if the message is no timer, or has the note already.
pub fn note_firing(properties: &[u8]) -> Option<Vec<u8>> {
    if properties::get(properties, TIMER_DUE_MS).is_none()
        || properties::get(properties, TIMER_FIRED_FOR).is_some()
    {
        return None;
    }
    let mut noted = properties.to_vec();
    let values = TIMER_PROPERTIES.map(|name| noted_value(properties, name));
    properties::push(&mut noted, TIMER_FIRED_FOR, values.join(",").as_bytes());
    Some(noted)
}

/// Empty unless the property is a number.
fn noted_value(properties: &[u8], name: &[u8]) -> String {
    number(properties, name).ok().flatten().map(|value| value.to_string()).unwrap_or_default()
}

/// Whether the message has fired as a timer before, with this one of [`TIMER_PROPERTIES`] as it is now.
fn has_fired(properties: &[u8], index: usize) -> bool {
    let name = TIMER_PROPERTIES[index];
    if properties::get(properties, TIMER_DUE_MS).is_none() {
        return false;
    }
    match properties::get(properties, TIMER_FIRED_FOR) {
        Some(note) => {
            note.split(|&byte| byte == b',').nth(index) == Some(noted_value(properties, name).as_bytes())
        }
        // RocketMQ leaves no note, so a delay is taken for the old one. A time that has fired is past anyway.
        None => name != TIMER_DELIVER_MS,
    }
}

/// Whether a stored timer with this due time asked for a time on the wall clock, rather than for a delay.
pub fn is_absolute(properties: &[u8], due_ms: i64) -> bool {
    number(properties, TIMER_DELIVER_MS).is_ok_and(|time_ms| time_ms == Some(due_ms))
}

fn number(properties: &[u8], name: &[u8]) -> Result<Option<i64>> {
    let Some(text) = properties::get(properties, name).map(String::from_utf8_lossy) else { return Ok(None) };
    java::parse_long(&text).map(Some).ok_or_else(|| {
        let name = String::from_utf8_lossy(name);
        ErrorKind::IllegalMessage
            .because(format!("the property {name} is not a whole number: {}", excerpt(&text)))
    })
}

/// What lets a producer take a timer back. Java clients read the first five words, and pass on the whole.
pub fn recall_handle(topic: &str, broker: &str, due_ms: u64, unique_key: &str, id: u64) -> String {
    BASE64_URL_SAFE.encode(format!("v1 {topic} {broker} {due_ms} {unique_key} {id}"))
}

/// The id that a handle claims. Only the message itself can show whether the handle is true.
pub fn recalled_id(handle: &str) -> Option<u64> {
    String::from_utf8(BASE64_URL_SAFE.decode(handle).ok()?).ok()?.rsplit(' ').next()?.parse().ok()
}

/// The broker that a handle names.
pub fn recalled_broker(handle: &str) -> Option<String> {
    recall_word(handle, 2)
}

/// The topic that a handle names.
pub fn recalled_topic(handle: &str) -> Option<String> {
    recall_word(handle, 1)
}

fn recall_word(handle: &str, index: usize) -> Option<String> {
    String::from_utf8(BASE64_URL_SAFE.decode(handle).ok()?).ok()?.split(' ').nth(index).map(String::from)
}

pub fn bad_recall_handle() -> RequestError {
    let remark = "the recall handle names no pending timer of this topic: it is false, or the timer has fired or was recalled";
    ErrorKind::NotPending.because(remark)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn encoded(text: &str) -> Vec<u8> {
        text.replace('=', "\u{1}").replace(';', "\u{2}").into_bytes()
    }

    /// The kind and the due time at 100 ms, or the code of the refusal.
    fn of(topic: &str, text: &str, prepared_by: Option<&str>) -> Result<Option<(Kind, i64)>, ErrorKind> {
        let context = Context { now_ms: 100, levels: &DelayLevels::default(), prepared_by };
        let schedule = Schedule::of(topic, &encoded(text), context).map_err(|it| it.kind)?;
        Ok(schedule.map(|it| (it.kind, it.due_ms)))
    }

    #[test]
    fn each_way_of_asking_gets_its_time() {
        let cases = [
            ("DELAY=0", Ok(None)),
            ("DELAY=3;TIMER_DELAY_MS=x", Ok(Some((Kind::Level, 10_100)))),
            ("DELAY=99", Ok(Some((Kind::Level, 7_200_100)))),
            ("TIMER_DELAY_MS=5;TIMER_DELAY_SEC=2", Ok(Some((Kind::After, 2100)))),
            ("TIMER_DELIVER_MS=900;TIMER_DELAY_MS=5", Ok(Some((Kind::After, 105)))),
            ("TIMER_DELIVER_MS=100", Ok(None)),
            ("TIMER_DELAY_SEC=-9223372036854775808", Ok(None)),
            ("TIMER_DELAY_SEC=2;TIMER_OUT_MS=7", Ok(None)),
            ("TIMER_DELAY_SEC=2;TIMER_OUT_MS=7;TIMER_DELIVER_MS=900", Ok(Some((Kind::At, 900)))),
            ("TIMER_DELAY_SEC=2;TIMER_OUT_MS=7;TIMER_FIRED_FOR=2,,", Ok(None)),
            ("TIMER_DELAY_SEC=3;TIMER_OUT_MS=7;TIMER_FIRED_FOR=2,,", Ok(Some((Kind::After, 3100)))),
            (
                "TIMER_DELAY_SEC=2;TIMER_DELAY_MS=5;TIMER_OUT_MS=7;TIMER_FIRED_FOR=2,,",
                Ok(Some((Kind::After, 105))),
            ),
            ("TIMER_DELAY_SEC=2;TIMER_FIRED_FOR=2,,", Ok(Some((Kind::After, 2100)))),
            ("TIMER_DELAY_SEC=31622400", Ok(Some((Kind::After, 31_622_400_100)))),
            ("TIMER_DELAY_SEC=31622401", Err(ErrorKind::IllegalMessage)),
            ("TIMER_DELAY_SEC=9223372036854775807", Err(ErrorKind::IllegalMessage)),
            ("TIMER_DELAY_MS=soon", Err(ErrorKind::IllegalMessage)),
            ("TRAN_MSG=true;PGROUP=p", Ok(Some((Kind::Half, 6100)))),
            ("TRAN_MSG=true;PGROUP=p;CHECK_IMMUNITY_TIME_IN_SECONDS=1", Ok(Some((Kind::Half, 1100)))),
            ("TRAN_MSG=true", Ok(None)),
            ("TRAN_MSG=true;PGROUP=p;DELAY=1", Err(ErrorKind::IllegalMessage)),
            ("TRAN_MSG=true;PGROUP=p;REAL_TOPIC=t", Ok(None)),
            ("TRAN_MSG=true;PGROUP=p;REAL_TOPIC=t;DELAY=1", Ok(Some((Kind::Level, 1100)))),
        ];
        cases.iter().for_each(|(text, expected)| assert_eq!(of("t", text, None), *expected, "{text}"));
        assert_eq!(of("%RETRY%g", "TRAN_MSG=true;TIMER_DELAY_SEC=9", None), Ok(None));
        assert_eq!(of("%RETRY%g", "TRAN_MSG=true;DELAY=1", None), Ok(Some((Kind::Level, 1100))));
        assert_eq!(of("%DLQ%g", "DELAY=1", None), Ok(None));
    }

    #[test]
    fn levels_are_read_and_shown_as_rocketmq_writes_them() {
        let stock = "1s 5s 10s 30s 1m 2m 3m 4m 5m 6m 7m 8m 9m 10m 20m 30m 1h 2h";
        assert_eq!(DelayLevels::parse(stock), Ok(DelayLevels::default()));
        assert_eq!(DelayLevels::default().to_string(), stock);
        let unsorted = DelayLevels::parse(" 90s,\t2d  5s\n").unwrap();
        assert_eq!([0, 1, 2, 3, 4].map(|level| unsorted.delay_ms(level) / 1000), [90, 90, 172_800, 5, 5]);
        assert_eq!([0, 5001, i64::MAX].map(|ms| unsorted.covering(ms)), [3, 1, 2]);
        for bad in ["", "5", "s", "0s", "-1s", "1.5s", "5ms", "367d", "1s;2s", "é", &"1s ".repeat(256)] {
            assert!(DelayLevels::parse(bad).is_err(), "{bad}");
        }
    }
}
