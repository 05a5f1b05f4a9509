//! Takes numbers and counted strings off the front of a slice. Each function returns `None` if the slice is too short.

/// Takes `len` bytes off the front of `input`.
pub fn take<'a>(input: &mut &'a [u8], len: usize) -> Option<&'a [u8]> {
    input.split_off(..len)
}

pub fn take_array<const N: usize>(input: &mut &[u8]) -> Option<[u8; N]> {
    take(input, N)?.try_into().ok()
}

pub fn take_i32(input: &mut &[u8]) -> Option<i32> {
    take_array(input).map(i32::from_be_bytes)
}

/// Takes bytes that follow their own length, a big-endian number of `N` bytes.
pub fn take_counted<'a, const N: usize>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let len = take_array::<N>(input)?.iter().fold(0, |len, &byte| len << 8 | usize::from(byte));
    take(input, len)
}
