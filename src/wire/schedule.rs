//! When a message asks to be delivered: by a delay level, by a timer, or once its transaction commits.

use base64::prelude::{BASE64_URL_SAFE, Engine};

use super::names::{self, DEAD_LETTER_PREFIX, RETRY_PREFIX};
use super::properties::{self, CHECK_AFTER_SECONDS, DELAY, IS_HALF, PRODUCER_GROUP, REAL_QUEUE, REAL_TOPIC};
use super::properties::{TIMER_DELAY_MS, TIMER_DELAY_SECONDS, TIMER_DELIVER_MS, TIMER_DUE_MS};
use super::{Refusal, excerpt};

pub const LEVEL_SECONDS: [i64; 18] =
    [1, 5, 10, 30, 60, 120, 180, 240, 300, 360, 420, 480, 540, 600, 1200, 1800, 3600, 7200];
/// A year, even a leap year.
const DELAY_DAYS_MAX: i64 = 366;
const DELAY_MS_MAX: i64 = DELAY_DAYS_MAX * 86_400_000;
/// A producer's own verdict usually comes well before this.
const FIRST_CHECK_MS: i64 = 6000;

/// How a message waits. Each holds a due time: for a half message, that of its first check.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Schedule {
    Level(i64),
    Timer(i64),
    Half(i64),
}

impl Schedule {
    /// `None` means at once. Retries and dead letters carry the properties of their first delivery, which have had
    /// their effect.
    pub fn of(topic: &str, properties: &[u8], now_ms: i64) -> Result<Option<Schedule>, Refusal> {
        if topic.starts_with(DEAD_LETTER_PREFIX) {
            return Ok(None);
        }
        let level =
            number(properties, DELAY)?.filter(|&level| level > 0).map(|level| Schedule::level(level, now_ms));
        if topic.starts_with(RETRY_PREFIX) {
            return Ok(level);
        }
        let delay = if level.is_some() { level } else { Schedule::timer(properties, now_ms)? };
        if !properties::get(properties, IS_HALF).is_some_and(|value| value.eq_ignore_ascii_case(b"true")) {
            return Ok(delay);
        } else if delay.is_some() {
            return Err(Refusal::illegal_message("a transactional message cannot be delayed"));
        }
        let group = properties::get(properties, PRODUCER_GROUP).unwrap_or_default();
        names::check_group(&String::from_utf8_lossy(group))
            .map_err(|fault| Refusal::illegal_message(format!("in the property PGROUP, {}", fault.remark)))?;
        let seconds = number(properties, CHECK_AFTER_SECONDS)?.filter(|&seconds| seconds >= 0);
        let wait_ms = seconds.map_or(FIRST_CHECK_MS, |seconds| seconds.saturating_mul(1000));
        Ok(Some(Schedule::Half(within_limit(now_ms.saturating_add(wait_ms), now_ms)?)))
    }

    /// Levels count from 1, and a higher one than there is means the last.
    pub fn level(level: i64, now_ms: i64) -> Schedule {
        Schedule::Level(
            now_ms + 1000 * LEVEL_SECONDS[level.clamp(1, LEVEL_SECONDS.len() as i64) as usize - 1],
        )
    }

    fn timer(properties: &[u8], now_ms: i64) -> Result<Option<Schedule>, Refusal> {
        let due_ms = if properties::get(properties, TIMER_DUE_MS).is_some() {
            None
        } else if let Some(seconds) = number(properties, TIMER_DELAY_SECONDS)? {
            Some(now_ms.saturating_add(seconds.saturating_mul(1000)))
        } else if let Some(ms) = number(properties, TIMER_DELAY_MS)? {
            Some(now_ms.saturating_add(ms))
        } else {
            number(properties, TIMER_DELIVER_MS)?
        };
        due_ms
            .filter(|&due_ms| due_ms > now_ms)
            .map(|due_ms| within_limit(due_ms, now_ms).map(Schedule::Timer))
            .transpose()
    }

    pub fn due_ms(self) -> i64 {
        let (Schedule::Level(due_ms) | Schedule::Timer(due_ms) | Schedule::Half(due_ms)) = self;
        due_ms
    }

    /// The properties with what RocketMQ leaves on a message that has waited, which applications read.
    pub fn stamp(self, properties: &[u8], topic: &str, queue: u32) -> Vec<u8> {
        let mut stamped = properties::without(properties, &[REAL_TOPIC, REAL_QUEUE]);
        properties::push(&mut stamped, REAL_TOPIC, topic.as_bytes());
        properties::push_number(&mut stamped, REAL_QUEUE, queue);
        if let Schedule::Timer(due_ms) = self {
            properties::push_number(&mut stamped, TIMER_DUE_MS, due_ms);
        }
        stamped
    }
}

fn within_limit(due_ms: i64, now_ms: i64) -> Result<i64, Refusal> {
    if due_ms - now_ms > DELAY_MS_MAX {
        return Err(Refusal::illegal_message(format!("a delay is limited to {DELAY_DAYS_MAX} days")));
    }
    Ok(due_ms)
}

fn number(properties: &[u8], name: &[u8]) -> Result<Option<i64>, Refusal> {
    let Some(text) = properties::get(properties, name).map(String::from_utf8_lossy) else { return Ok(None) };
    text.parse().map(Some).map_err(|_| {
        let name = String::from_utf8_lossy(name);
        Refusal::illegal_message(format!("the property {name} is not a whole number: {}", excerpt(&text)))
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_way_of_asking_gets_its_time() {
        let of = |topic, text: &str| {
            Schedule::of(topic, text.replace('=', "\u{1}").replace(',', "\u{2}").as_bytes(), 100)
                .map_err(|it| it.code)
        };
        let cases = [
            ("DELAY=0", Ok(None)),
            ("DELAY=3,TIMER_DELAY_MS=x", Ok(Some(Schedule::Level(10_100)))),
            ("DELAY=99", Ok(Some(Schedule::Level(7_200_100)))),
            ("TIMER_DELAY_MS=5,TIMER_DELAY_SEC=2", Ok(Some(Schedule::Timer(2100)))),
            ("TIMER_DELIVER_MS=900,TIMER_DELAY_MS=5", Ok(Some(Schedule::Timer(105)))),
            ("TIMER_DELIVER_MS=100", Ok(None)),
            ("TIMER_DELAY_SEC=-9223372036854775808", Ok(None)),
            ("TIMER_DELAY_SEC=2,TIMER_OUT_MS=7", Ok(None)),
            ("TIMER_DELAY_SEC=31622400", Ok(Some(Schedule::Timer(31_622_400_100)))),
            ("TIMER_DELAY_SEC=31622401", Err(13)),
            ("TIMER_DELAY_SEC=9223372036854775807", Err(13)),
            ("TIMER_DELAY_MS=soon", Err(13)),
            ("TRAN_MSG=true,PGROUP=p", Ok(Some(Schedule::Half(6100)))),
            ("TRAN_MSG=true,PGROUP=p,CHECK_IMMUNITY_TIME_IN_SECONDS=1", Ok(Some(Schedule::Half(1100)))),
            ("TRAN_MSG=true", Err(13)),
            ("TRAN_MSG=true,PGROUP=p,DELAY=1", Err(13)),
        ];
        cases.iter().for_each(|(text, expected)| assert_eq!(of("t", text), *expected, "{text}"));
        assert_eq!(of("%RETRY%g", "TRAN_MSG=true,TIMER_DELAY_SEC=9"), Ok(None));
        assert_eq!(of("%RETRY%g", "TRAN_MSG=true,DELAY=1"), Ok(Some(Schedule::Level(1100))));
        assert_eq!(of("%DLQ%g", "DELAY=1"), Ok(None));
    }
}
