//! Reads the answer to a pull.

use std::io::{self, Read};

use super::{Answer, Error};
use crate::wire::code::response;
use crate::wire::message::{CODEC_MASK, FLAG_COMPRESSED, Message};
use crate::wire::pull::PullOffsets;

const INFLATED_BYTES_MAX: u64 = 256 << 20;

/// Fails unless the answer has one of the four codes that report on the queue.
pub fn pulled_offsets(answer: &Answer) -> Result<PullOffsets, Error> {
    match answer.header.code {
        response::SUCCESS | response::PULL_NOT_FOUND..=response::PULL_OFFSET_MOVED => {
            PullOffsets::decode(&answer.header.fields).map_err(Error::malformed)
        }
        _ => Err(answer.refusal().into()),
    }
}

pub fn inflate(message: &Message<'_>) -> io::Result<Vec<u8>> {
    let source: Box<dyn Read> = match (message.system_flag() & CODEC_MASK) >> 8 {
        _ if message.system_flag() & FLAG_COMPRESSED == 0 => return Ok(message.body.to_vec()),
        1 => Box::new(lz4_flex::frame::FrameDecoder::new(message.body)),
        2 => Box::new(ruzstd::decoding::StreamingDecoder::new(message.body).map_err(io::Error::other)?),
        _ => Box::new(flate2::read::ZlibDecoder::new(message.body)),
    };
    let mut body = Vec::new();
    if source.take(INFLATED_BYTES_MAX + 1).read_to_end(&mut body)? as u64 > INFLATED_BYTES_MAX {
        return Err(io::Error::other(format!("it inflates to over {INFLATED_BYTES_MAX} bytes")));
    }
    Ok(body)
}
