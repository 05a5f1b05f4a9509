//! Decides which bodies a producer compresses.

use std::borrow::Cow;

use crate::message::{CODEC_LZ4, CODEC_ZLIB, CODEC_ZSTD, FLAG_COMPRESSED, compression};

/// A format for [`ProducerBuilder::compression`](super::ProducerBuilder::compression). Consumers need no setting,
/// because each message says how it is compressed.
///
/// Java clients before 4.9.4, and the Go and C++ clients, know only zlib. Kerolox inflates the other formats for them,
/// and Apache RocketMQ does not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Compression {
    /// The format that every client can inflate, and Java's default.
    Zlib,
    /// The fastest of the three.
    Lz4,
    /// Zstandard, at its fastest level.
    Zstd,
}

/// A producer's settings for compression.
#[derive(Clone, Copy)]
pub struct Compressor {
    pub format: Option<Compression>,
    pub bytes_min: usize,
}

impl Compressor {
    /// Returns the body as it travels, and the system flags that describe it.
    pub fn apply(self, body: &[u8]) -> (Cow<'_, [u8]>, i32) {
        let codec = match self.format.filter(|_| body.len() >= self.bytes_min) {
            None => return (body.into(), 0),
            Some(Compression::Zlib) => CODEC_ZLIB,
            Some(Compression::Lz4) => CODEC_LZ4,
            Some(Compression::Zstd) => CODEC_ZSTD,
        };
        match compression::compress(codec, body) {
            Ok(packed) if packed.len() < body.len() => (packed.into(), FLAG_COMPRESSED | codec),
            _ => (body.into(), 0),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FORMATS: [Compression; 3] = [Compression::Zlib, Compression::Lz4, Compression::Zstd];

    #[test]
    fn a_body_of_any_shape_inflates_to_itself_and_never_grows() {
        let mut random = fastrand::Rng::with_seed(1);
        for bytes in [0, 1, 100, 5000, 128 << 10, 140_000] {
            for highest in [0, 1, 15, 255] {
                let body: Vec<u8> = (0..bytes).map(|_| random.u8(..=highest)).collect();
                for format in FORMATS {
                    let (packed, flag) = Compressor { format: Some(format), bytes_min: 0 }.apply(&body);
                    let inflated = compression::inflate_body(flag, &packed, 1 << 20).unwrap();
                    assert!(
                        packed.len() <= bytes && inflated == body,
                        "{format:?}, {bytes} bytes to {highest}"
                    );
                }
            }
        }
    }

    #[test]
    fn compression_begins_at_the_threshold() {
        let compressor = Compressor { format: Some(Compression::Zlib), bytes_min: 100 };
        assert_eq!(
            [99, 100].map(|bytes| compressor.apply(&vec![0; bytes]).1),
            [0, FLAG_COMPRESSED | CODEC_ZLIB]
        );
    }
}
