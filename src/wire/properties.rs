//! A message's properties: `name 0x01 value 0x02`, repeated, the last 0x02 optional.

pub const BYTES_MAX: usize = i16::MAX as usize;

pub const TAGS: &[u8] = b"TAGS";
pub const KEYS: &[u8] = b"KEYS";
pub const UNIQUE_KEY: &[u8] = b"UNIQ_KEY";
pub const CLUSTER: &[u8] = b"CLUSTER";

/// The pairs in order. Like the clients, it passes over an item with no name or no value.
pub fn iter(mut properties: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    std::iter::from_fn(move || {
        while !properties.is_empty() {
            let end = memchr::memchr(2, properties).unwrap_or(properties.len());
            let item = &properties[..end];
            properties = properties.get(end + 1..).unwrap_or_default();
            match item.iter().position(|&byte| byte == 1) {
                Some(at) if at > 0 && at + 1 < item.len() => return Some((&item[..at], &item[at + 1..])),
                _ => {}
            }
        }
        None
    })
}

/// The last value under `name`, which is the one that a client's map ends up with.
pub fn get<'a>(properties: &'a [u8], name: &[u8]) -> Option<&'a [u8]> {
    iter(properties).filter(|(key, _)| *key == name).last().map(|(_, value)| value)
}

pub fn push(properties: &mut Vec<u8>, name: &[u8], value: &[u8]) {
    if properties.last().is_some_and(|&last| last != 2) {
        properties.push(2);
    }
    for part in [name, &[1], value, &[2]] {
        properties.extend_from_slice(part);
    }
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
