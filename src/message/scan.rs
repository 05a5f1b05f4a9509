//! Finds a byte among a few dozen, eight at a time. At that length a call to `memchr` costs more than the search.

const ONES: u64 = u64::MAX / 255;

/// The index of the first matching byte from `at` on, or the length. `matches` takes eight bytes, and sets the top bit
/// of each that matches.
#[inline(always)]
pub fn find(bytes: &[u8], mut at: usize, matches: impl Fn(u64) -> u64) -> usize {
    let first_in = |word: u64| (matches(word) & (ONES << 7)).trailing_zeros() as usize / 8;
    while let Some(&chunk) = bytes[at..].first_chunk() {
        match first_in(u64::from_le_bytes(chunk)) {
            8 => at += 8,
            found => return at + found,
        }
    }
    let word = match bytes.last_chunk() {
        Some(&last) => u64::from_le_bytes(last).unbounded_shr(8 * (at + 8 - bytes.len()) as u32),
        None => bytes[at..].iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte)),
    };
    bytes.len().min(at + first_in(word))
}

/// Sets the top bit of each byte below `limit`, which is at most 128. A borrow can set a wrong bit, but only above a
/// right one.
#[inline(always)]
pub fn bytes_below(word: u64, limit: u8) -> u64 {
    word.wrapping_sub(ONES * u64::from(limit)) & !word
}

#[inline(always)]
pub fn bytes_equal(word: u64, byte: u8) -> u64 {
    bytes_below(word ^ (ONES * u64::from(byte)), 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_finds_what_a_plain_search_does() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let mut byte = || if rng.u8(..4) == 0 { rng.u8(..8) } else { rng.u8(..) };
            let bytes: Vec<_> = (0..byte() % 40).map(|_| byte()).collect();
            let at = usize::from(byte()) % (bytes.len() + 1);
            let plain = bytes[at..].iter().take_while(|&&byte| byte >= 2 && byte != 5).count();
            assert_eq!(find(&bytes, at, |word| bytes_below(word, 2) | bytes_equal(word, 5)), at + plain);
        }
    }
}
