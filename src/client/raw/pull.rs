//! Reads the answer to a pull.

use std::io;

use super::{Error, Response, Result};
use crate::message::{Message, compression};
use crate::wire::{PullOffsets, response};

pub const INFLATED_BYTES_MAX: u64 = 256 << 20;

/// Fails unless the answer has one of the four codes that report on the queue.
pub fn pulled_offsets(response: &Response) -> Result<PullOffsets> {
    match response.header.code {
        response::SUCCESS | response::PULL_NOT_FOUND..=response::PULL_OFFSET_MOVED => {
            PullOffsets::decode(&response.header.fields).map_err(Error::malformed)
        }
        _ => Err(response.refusal().into()),
    }
}

pub fn inflate(message: &Message) -> io::Result<Vec<u8>> {
    compression::inflate(message, INFLATED_BYTES_MAX)
}
