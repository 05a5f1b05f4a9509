//! Which segments the tier holds, and who wrote them. The log stores this, so the fields never change.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::log::{Epoch, Position};

/// The primary of one epoch. Every object has its writer in its name, so no two writers ever write the same object.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Writer {
    pub epoch: u64,
    pub nonce: u64,
}

impl Writer {
    /// Stands for a log that has been restored after this epoch, until that log has a primary.
    pub fn restored_after(epoch: u64) -> Writer {
        Writer { epoch, nonce: 0 }
    }

    pub fn of(epoch: &Epoch) -> Writer {
        Writer { epoch: epoch.number, nonce: epoch.nonce }
    }

    pub fn parse(text: &str) -> Option<Writer> {
        let (epoch, nonce) = text.split_once('-')?;
        Some(Writer { epoch: epoch.parse().ok()?, nonce: u64::from_str_radix(nonce, 16).ok()? })
    }
}

impl fmt::Display for Writer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}-{:016x}", self.epoch, self.nonce)
    }
}

/// The segments from `start` to `end` are durably in the tier. The default is that of a log without a tier.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extent {
    pub start: Position,
    pub end: Position,
    /// The epoch after which this log went on from a backup, or 0. The writers up to it may still be running.
    pub restored_epoch: u64,
    /// Each writer, with the first segment that it uploaded, in order.
    writers: Vec<(Position, Writer)>,
}

/// A record that sets an extent's bounds, and says that `writer` has uploaded the segments from `from` on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ExtentChange {
    pub start: Position,
    pub end: Position,
    pub restored_epoch: u64,
    pub from: Position,
    pub writer: Writer,
}

impl Extent {
    /// Whether the log has a tier. That may still hold nothing.
    pub fn exists(&self) -> bool {
        !self.writers.is_empty()
    }

    /// Whether it holds anything below the start of the local log.
    pub fn reaches_below(&self, local_start: Position) -> bool {
        self.start < self.end.min(local_start)
    }

    /// Who uploaded the segment at `position`. It is still known for the last one before `start`.
    pub fn writer_at(&self, position: Position) -> Option<Writer> {
        let count = self.writers.partition_point(|(from, _)| *from <= position);
        self.writers[..count].last().map(|(_, writer)| *writer).filter(|_| position < self.end)
    }

    /// Who uploaded the segment that ends at `end`. Two logs that agree on that are the same up to there.
    pub fn writer_before(&self, end: Position) -> Option<Writer> {
        self.writer_at(Position(end.0.checked_sub(1)?))
    }

    pub fn writers(&self) -> impl Iterator<Item = Writer> {
        self.writers.iter().map(|(_, writer)| *writer)
    }

    /// Forgets all that the tier holds, and begins it anew.
    pub fn begin(&mut self, start: Position, writer: Writer) {
        let restored_epoch = self.restored_epoch;
        self.apply(ExtentChange { start, end: start, restored_epoch, from: start, writer });
    }

    /// Forgets the segments from `end` on, which `writer` will upload again.
    pub fn cut(&mut self, end: Position, writer: Writer) {
        let Extent { start, restored_epoch, .. } = *self;
        self.apply(ExtentChange { start, end, restored_epoch, from: end, writer });
    }

    /// Adds the segment that ends at `end`.
    pub fn extend(&mut self, end: Position, writer: Writer) {
        if self.writers.last().is_none_or(|(_, last)| *last != writer) {
            self.writers.push((self.end, writer));
        }
        self.end = end;
    }

    /// The extent as it was when it ended at `end`.
    pub fn up_to(&self, end: Position) -> Extent {
        let count = self.writers.partition_point(|(from, _)| *from < end).max(1);
        Extent { end, writers: self.writers.iter().take(count).copied().collect(), ..*self }
    }

    pub fn apply(&mut self, change: ExtentChange) {
        self.start = change.start;
        self.end = change.end;
        self.restored_epoch = change.restored_epoch;
        self.writers.retain(|(from, _)| *from < change.from);
        self.writers.push((change.from, change.writer));
        let expired = self.writers.partition_point(|(from, _)| *from < self.start).saturating_sub(1);
        self.writers.drain(..expired);
    }

    /// The records that build this extent. Only the last is needed to bring an earlier one of the same epoch up to date.
    pub fn changes(&self) -> impl DoubleEndedIterator<Item = ExtentChange> {
        let Extent { start, end, restored_epoch, .. } = *self;
        self.writers.iter().map(move |&(from, writer)| ExtentChange {
            start,
            end,
            restored_epoch,
            from,
            writer,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_segment_keeps_its_writer_until_it_expires() {
        let [first, second] = [1, 2].map(|epoch| Writer { epoch, nonce: 7 });
        let mut extent = Extent::default();
        extent.begin(Position(100), first);
        extent.extend(Position(200), first);
        extent.extend(Position(300), second);
        let found = [99, 100, 199, 200, 299, 300].map(|position| extent.writer_at(Position(position)));
        assert_eq!(found, [None, Some(first), Some(first), Some(second), Some(second), None]);
        assert_eq!(Vec::from_iter(extent.up_to(Position(200)).writers()), [first]);

        extent.start = Position(300);
        let mut replayed = Extent::default();
        extent.changes().for_each(|change| replayed.apply(change));
        assert_eq!(Vec::from_iter(replayed.writers()), [second]);
        assert_eq!(Writer::parse(&second.to_string()), replayed.writer_before(Position(300)));
    }
}
