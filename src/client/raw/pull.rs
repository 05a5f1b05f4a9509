//! Reads the answer to a pull.

use std::io;

use super::{Answer, Error};
use crate::message::{Message, compression};
use crate::wire::code::response;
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
    compression::inflate(message, INFLATED_BYTES_MAX)
}
