//! Memory that direct IO accepts.

use bytes::{Buf, BytesMut};

/// The unit of all file IO: addresses, offsets and lengths are multiples of it.
pub const BLOCK_BYTES: usize = 4096;

/// An empty buffer that starts on a block boundary and has room for `capacity` bytes.
///
/// Growing it past `capacity` would move it, and the kernel would then refuse it.
pub fn aligned(capacity: usize) -> BytesMut {
    let mut buffer = BytesMut::with_capacity(capacity + BLOCK_BYTES);
    let lead = buffer.as_ptr().align_offset(BLOCK_BYTES);
    buffer.resize(lead, 0);
    buffer.advance(lead);
    buffer
}

/// `len` zero bytes, block-aligned.
pub fn zeroed(len: usize) -> BytesMut {
    let mut buffer = aligned(len);
    buffer.resize(len, 0);
    buffer
}

pub const fn round_up(bytes: usize) -> usize {
    bytes.next_multiple_of(BLOCK_BYTES)
}

/// Asks the CPU to fetch the cache line at `at`, if that lies in `bytes`.
#[inline(always)]
pub fn prefetch(bytes: &[u8], at: usize) {
    #[cfg(target_arch = "x86_64")]
    if let Some(byte) = bytes.get(at) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: every x86-64 has SSE, and a prefetch changes nothing that a program can see.
        unsafe { _mm_prefetch(std::ptr::from_ref(byte).cast(), _MM_HINT_T0) };
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = (bytes, at);
}
