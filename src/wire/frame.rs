//! Finds frames in a byte stream.
//!
//! ```text
//! i32 length of all that follows | u8 encoding | u24 header length | header | body
//! ```

use crate::message::bytes::take_array;

/// Java clients drop a connection over a longer frame, and so do we.
pub const FRAME_BYTES_MAX: usize = 16 << 20;
/// Room for the longest properties with every character escaped.
pub const HEADER_BYTES_MAX: usize = 256 << 10;
pub const PREFIX_BYTES: usize = 8;

/// How a frame's header is written. The sender chooses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    Json,
    Binary,
}

/// What a frame's first bytes say about the rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Prefix {
    pub encoding: Encoding,
    /// Where the header ends and the body starts, counted from the frame's first byte.
    pub header_end: usize,
    pub frame_end: usize,
}

/// A frame's prefix is invalid. The next frame cannot be found, so the connection must close.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum FramingError {
    #[error("a frame of {0} bytes is outside the limits of 4 to {FRAME_BYTES_MAX}")]
    FrameLength(u32),
    #[error("a header of {0} bytes is longer than its frame or than the limit of {HEADER_BYTES_MAX}")]
    HeaderLength(usize),
    #[error("header encoding {0} is neither JSON (0) nor binary (1)")]
    Encoding(u8),
}

impl Prefix {
    /// `None` means that more bytes are needed.
    pub fn decode(mut input: &[u8]) -> Result<Option<Prefix>, FramingError> {
        let Some(length) = take_array(&mut input).map(u32::from_be_bytes) else { return Ok(None) };
        if !(4..=FRAME_BYTES_MAX).contains(&(length as usize)) {
            return Err(FramingError::FrameLength(length));
        }
        let Some([encoding, high, middle, low]) = take_array(&mut input) else { return Ok(None) };
        let encoding = match encoding {
            0 => Encoding::Json,
            1 => Encoding::Binary,
            other => return Err(FramingError::Encoding(other)),
        };
        let header_bytes = u32::from_be_bytes([0, high, middle, low]) as usize;
        if header_bytes > HEADER_BYTES_MAX.min(length as usize - 4) {
            return Err(FramingError::HeaderLength(header_bytes));
        }
        Ok(Some(Prefix { encoding, header_end: PREFIX_BYTES + header_bytes, frame_end: 4 + length as usize }))
    }

    pub fn body_bytes(&self) -> usize {
        self.frame_end - self.header_end
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prefix_is_judged_as_soon_as_it_can_be() {
        assert_eq!(Prefix::decode(&[0, 0, 0]), Ok(None));
        assert_eq!(Prefix::decode(&[0, 0, 0, 9, 1, 0]), Ok(None));
        let prefix = Prefix { encoding: Encoding::Binary, header_end: 10, frame_end: 13 };
        assert_eq!(Prefix::decode(&[0, 0, 0, 9, 1, 0, 0, 2]), Ok(Some(prefix)));
        assert_eq!(Prefix::decode(b"GET "), Err(FramingError::FrameLength(0x4745_5420)));
        assert_eq!(Prefix::decode(&[0, 0, 0, 3]), Err(FramingError::FrameLength(3)));
        assert_eq!(Prefix::decode(&[0, 0, 0, 9, 2, 0, 0, 2]), Err(FramingError::Encoding(2)));
        assert_eq!(Prefix::decode(&[0, 0, 0, 9, 0, 0, 0, 6]), Err(FramingError::HeaderLength(6)));
    }
}
