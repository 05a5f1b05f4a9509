//! Compresses bodies, and inflates them again, in the three formats that RocketMQ's clients use.

use std::io::{self, Read, Write};

use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};
use ruzstd::encoding::{CompressionLevel, compress_to_vec};

use super::{CODEC_LZ4, CODEC_MASK, CODEC_ZSTD, FLAG_COMPRESSED, Message};

/// The level that Java producers use.
const ZLIB_LEVEL: u32 = 5;

/// Compresses a body in the format that `codec`, one of the `CODEC_` flags, names.
pub fn compress(codec: i32, body: &[u8]) -> io::Result<Vec<u8>> {
    match codec {
        CODEC_LZ4 => {
            let mut encoder = lz4_flex::frame::FrameEncoder::new(Vec::new());
            encoder.write_all(body)?;
            Ok(encoder.finish()?)
        }
        CODEC_ZSTD => Ok(compress_to_vec(body, CompressionLevel::Fastest)),
        _ => {
            let mut encoder =
                flate2::write::ZlibEncoder::new(Vec::new(), flate2::Compression::new(ZLIB_LEVEL));
            encoder.write_all(body)?;
            encoder.finish()
        }
    }
}

/// The body as it was produced. Fails if it is malformed or would be longer than `bytes_max`.
pub fn inflate(message: &Message, bytes_max: u64) -> io::Result<Vec<u8>> {
    inflate_body(message.system_flag(), message.body, bytes_max)
}

/// Like [`inflate`], for a body that travels outside a stored message.
pub fn inflate_body(system_flag: i32, packed: &[u8], bytes_max: u64) -> io::Result<Vec<u8>> {
    let too_long = || io::Error::other(format!("it inflates to over {bytes_max} bytes"));
    let source: Box<dyn Read> = match system_flag & CODEC_MASK {
        _ if system_flag & FLAG_COMPRESSED == 0 => return Ok(packed.to_vec()),
        CODEC_LZ4 => Box::new(lz4_flex::frame::FrameDecoder::new(packed)),
        CODEC_ZSTD => {
            // A streaming decoder would fill its whole window, of up to 128 MiB, before the limit could stop it.
            let (mut decoder, mut input) = (FrameDecoder::new(), packed);
            decoder.init(&mut input).map_err(io::Error::other)?;
            let limit = BlockDecodingStrategy::UptoBytes(bytes_max as usize + 1);
            if !decoder.decode_blocks(input, limit).map_err(io::Error::other)? {
                return Err(too_long());
            }
            Box::new(decoder)
        }
        _ => Box::new(flate2::read::ZlibDecoder::new(packed)),
    };
    let mut body = Vec::new();
    if source.take(bytes_max + 1).read_to_end(&mut body)? as u64 > bytes_max {
        return Err(too_long());
    }
    Ok(body)
}

/// Whether the message says that it is compressed, but its body does not even begin as that codec's output does. A Java
/// consumer would drop it, and all that follow it in the same answer.
pub fn is_falsely_flagged(message: &Message) -> bool {
    if message.system_flag() & FLAG_COMPRESSED == 0 {
        return false;
    }
    match (message.system_flag() & CODEC_MASK, message.body) {
        (CODEC_LZ4, body) => !body.starts_with(&[0x04, 0x22, 0x4D, 0x18]),
        (CODEC_ZSTD, body) => !body.starts_with(&[0x28, 0xB5, 0x2F, 0xFD]),
        // A zlib header names the method 8, and is a multiple of 31.
        (_, &[method, check, ..]) => {
            method & 0x0F != 8 || !u16::from_be_bytes([method, check]).is_multiple_of(31)
        }
        _ => true,
    }
}
