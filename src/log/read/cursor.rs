//! Finds the records of index entries in a reader's caches.

use super::LogReader;
use super::cache::Extent;
use crate::log::QueueKey;
use crate::log::format::Record;
use crate::log::index::Entry;
use crate::message::Message;
use crate::model::QueueOffset;
use crate::runtime::buffer;

/// Looks up a row of messages in the caches. It remembers the last extent, because a queue's next message mostly lies
/// there too.
pub struct Cursor<'a> {
    reader: &'a LogReader,
    extent: Extent<'a>,
    is_from_disk: bool,
}

impl<'a> Cursor<'a> {
    pub(super) fn new(reader: &'a LogReader) -> Cursor<'a> {
        Cursor { reader, extent: Extent::default(), is_from_disk: false }
    }

    /// The message of `entry`. `None` if it is not cached, fails its checksum or is not the one at `offset` of this
    /// queue. Only what came from disk is checksummed.
    pub fn message(&mut self, key: QueueKey, offset: QueueOffset, entry: &Entry) -> Option<Message<'a>> {
        let record = Record::decode(self.seek(entry)?, entry.position)?;
        // The queue's next message mostly follows this one.
        buffer::prefetch(record.bytes, record.bytes.len(), record.bytes.len());
        if self.is_from_disk && !record.is_intact(&self.reader.log.geometry) {
            return None;
        }
        let message = Message::decode(&mut record.payload())?;
        let place = message.place();
        let is_the_one = record.is_queued()
            && (record.topic, place.queue_id, place.queue_offset) == (key.topic, key.queue, offset);
        is_the_one.then_some(message)
    }

    pub(super) fn seek(&mut self, entry: &Entry) -> Option<&'a [u8]> {
        let (position, len) = (entry.position, entry.len as usize);
        self.extent.get(position, len).or_else(|| {
            (self.extent, self.is_from_disk) = match self.reader.tail.extent(position, len) {
                Some(extent) => (extent, false),
                None if entry.is_lost() => return Some(&[]),
                None if let Some(record) = self.reader.tier.cached(position) => {
                    // The tier's records were checked when they arrived.
                    (self.extent, self.is_from_disk) = Default::default();
                    return Some(record);
                }
                None => (self.reader.backlog.extent(position, len)?, true),
            };
            self.extent.get(position, len)
        })
    }
}
