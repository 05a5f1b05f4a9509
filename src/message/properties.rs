//! A message's properties: `name 0x01 value 0x02`, repeated, the last 0x02 optional.

use wide::u8x16;

use super::scan::{self, Finder, Wanted};
use crate::model::{ErrorKind, Result};

pub const BYTES_MAX: usize = i16::MAX as usize;

pub const TAGS: &[u8] = b"TAGS";
pub const KEYS: &[u8] = b"KEYS";
pub const UNIQUE_KEY: &[u8] = b"UNIQ_KEY";
pub const MESSAGE_GROUP: &[u8] = b"__SHARDINGKEY";
pub const CLUSTER: &[u8] = b"CLUSTER";
pub const DELAY: &[u8] = b"DELAY";
pub const TIMER_DELAY_SECONDS: &[u8] = b"TIMER_DELAY_SEC";
pub const TIMER_DELAY_MS: &[u8] = b"TIMER_DELAY_MS";
pub const TIMER_DELIVER_MS: &[u8] = b"TIMER_DELIVER_MS";
/// A timer's due time, which the broker adds.
pub const TIMER_DUE_MS: &[u8] = b"TIMER_OUT_MS";
/// The values of `TIMER_DELAY_SEC`, `TIMER_DELAY_MS` and `TIMER_DELIVER_MS` when the timer fired, with commas between.
pub const TIMER_FIRED_FOR: &[u8] = b"TIMER_FIRED_FOR";
pub const IS_HALF: &[u8] = b"TRAN_MSG";
pub const PRODUCER_GROUP: &[u8] = b"PGROUP";
pub const CHECK_AFTER_SECONDS: &[u8] = b"CHECK_IMMUNITY_TIME_IN_SECONDS";
pub const CHECK_COUNT: &[u8] = b"TRANSACTION_CHECK_TIMES";
pub const REAL_TOPIC: &[u8] = b"REAL_TOPIC";
pub const REAL_QUEUE: &[u8] = b"REAL_QID";
pub const RETRY_TOPIC: &[u8] = b"RETRY_TOPIC";
pub const ORIGIN_ID: &[u8] = b"ORIGIN_MESSAGE_ID";
pub const REPLY_TO: &[u8] = b"REPLY_TO_CLIENT";
/// Ties a reply to its request.
pub const CORRELATION_ID: &[u8] = b"CORRELATION_ID";
/// How long a requester waits, in milliseconds.
pub const REQUEST_TIMEOUT_MS: &[u8] = b"TTL";
/// It is `reply` on a reply.
pub const MESSAGE_TYPE: &[u8] = b"MSG_TYPE";
/// The handle of a lease, which Apache's broker adds to a message that it hands out again.
pub const LEASE_HANDLE: &[u8] = b"POP_CK";
pub const REPLY_PUSH_MS: &[u8] = b"PUSH_REPLY_TIME";

/// The bytes that end a name and a value.
struct Separators;

impl Wanted for Separators {
    #[inline(always)]
    fn test(bytes: u8x16) -> u8x16 {
        scan::equal(bytes, 1) | scan::equal(bytes, 2)
    }
}

/// The pairs in order. Like the clients, it passes over an item with no name or no value.
#[inline(always)]
pub fn iter(properties: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    let (mut separators, mut at) = (Finder::<Separators>::new(properties), 0);
    std::iter::from_fn(
        #[inline(always)]
        move || {
            while at < properties.len() {
                let start = at;
                let middle = separators.find(start);
                let mut end = middle;
                // A value may hold the byte that ends a name.
                while properties.get(end) == Some(&1) {
                    end = separators.find(end + 1);
                }
                at = end + 1;
                if start < middle && middle + 1 < end {
                    return Some((&properties[start..middle], &properties[middle + 1..end]));
                }
            }
            None
        },
    )
}

/// The last value under `name`, which is the one that a client's map ends up with.
pub fn get<'a>(properties: &'a [u8], name: &[u8]) -> Option<&'a [u8]> {
    iter(properties).filter(|(key, _)| *key == name).last().map(|(_, value)| value)
}

#[inline]
pub fn push(properties: &mut Vec<u8>, name: &[u8], value: &[u8]) {
    if properties.last().is_some_and(|&last| last != 2) {
        properties.push(2);
    }
    properties.extend_from_slice(name);
    properties.push(1);
    properties.extend_from_slice(value);
    properties.push(2);
}

/// A copy that lacks the pairs with these names.
pub fn without(properties: &[u8], names: &[&[u8]]) -> Vec<u8> {
    let mut kept = Vec::with_capacity(properties.len() + 128);
    for (name, value) in iter(properties).filter(|(name, _)| !names.contains(name)) {
        push(&mut kept, name, value);
    }
    kept
}

pub fn push_number(properties: &mut Vec<u8>, name: &[u8], value: impl itoa::Integer) {
    push(properties, name, itoa::Buffer::new().format(value).as_bytes());
}

pub fn check_length(properties: &[u8], bytes_max: usize) -> Result<()> {
    if properties.len() > bytes_max {
        let remark = format!("properties of {} bytes are over the limit of {bytes_max}", properties.len());
        return Err(ErrorKind::IllegalMessage.because(remark));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn broken_items_are_passed_over_and_a_missing_end_is_mended() {
        let mut properties = b"a\x01b\x02\x02junk\x02\x01x\x02e\x01\x02a\x01c".to_vec();
        push(&mut properties, b"k", b"v");
        let pairs: Vec<_> = iter(&properties).map(|(name, value)| (name[0], value[0])).collect();
        assert_eq!(pairs, [(b'a', b'b'), (b'a', b'c'), (b'k', b'v')]);
        assert_eq!(get(&properties, b"a"), Some(&b"c"[..]));
    }
}
