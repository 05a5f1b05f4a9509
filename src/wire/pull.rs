//! The flags of a pull, and the offsets in its response.

use super::command::Command;
use super::header::Fields;
use crate::model::Result;

pub const FLAG_COMMIT: i32 = 1;
pub const FLAG_HOLD: i32 = 2;
pub const FLAG_SUBSCRIPTION: i32 = 4;

/// What every pull's answer says about the queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PullOffsets {
    pub next: u64,
    pub min: u64,
    pub max: u64,
}

impl PullOffsets {
    pub fn encode<'a>(&self, answer: Command<'a>) -> Command<'a> {
        answer
            .number("nextBeginOffset", self.next)
            .number("minOffset", self.min)
            .number("maxOffset", self.max)
            .number("suggestWhichBrokerId", 0)
    }

    pub fn decode(fields: &Fields) -> Result<PullOffsets> {
        Ok(PullOffsets {
            next: fields.field("nextBeginOffset").number()?,
            min: fields.field("minOffset").number()?,
            max: fields.field("maxOffset").number()?,
        })
    }
}
