//! Puts sends into a frame: gives each message its offset and position, and prepares the answers.

use super::peer::Permit;
use super::produce::SendBatch;
use crate::log::frame::Builder;
use crate::log::{Position, record};
use crate::state::Queues;
use crate::wire::message::{self, Place};
use crate::wire::send::Receipt;

/// A batch that has its place in the log, and waits to hear what became of it.
pub struct Placed {
    pub permit: Permit,
    /// The answers if all goes well, and whom to tell if not.
    pub receipts: Vec<u8>,
    pub opaques: Vec<i32>,
}

/// Appends the batches' messages grouped by queue, so that a reader finds a queue's messages together. Within a
/// queue they keep their order.
pub fn place(batches: Vec<SendBatch>, frame: &mut Builder, queues: &mut Queues, now_ms: i64) -> Vec<Placed> {
    let mut order = Vec::with_capacity(batches.iter().map(|batch| batch.sends.len()).sum());
    for (batch_index, batch) in batches.iter().enumerate() {
        order.extend(
            batch.sends.iter().enumerate().map(|(index, send)| (send.key, batch_index as u32, index as u32)),
        );
    }
    order.sort_unstable();

    let mut receipts: Vec<_> =
        batches.iter().map(|batch| Vec::with_capacity(288 * batch.sends.len())).collect();
    let mut physical_offsets = Vec::new();
    for run in order.chunk_by(|a, b| a.0 == b.0) {
        let (queue_id, queue) = (run[0].0.queue, queues.get_mut(run[0].0));
        for &(_, batch_index, index) in run {
            let batch = &batches[batch_index as usize];
            let send = &batch.sends[index as usize];
            let mut first_offset = None;
            physical_offsets.clear();
            for record in record::iter(&batch.records[send.records.clone()], Position(0)) {
                let (queue_offset, store_ms) = queue.assign(now_ms);
                first_offset.get_or_insert(queue_offset);
                let position = frame.push(record.bytes, |payload, position| {
                    message::place(
                        payload,
                        Place { queue_id, queue_offset, physical_offset: position.0, store_ms },
                    );
                });
                physical_offsets.push(position.0);
            }
            if let (Some(opaque), Some(queue_offset)) = (send.opaque, first_offset) {
                let unique_key =
                    send.unique_key.clone().and_then(|key| str::from_utf8(&batch.records[key]).ok());
                let store_host = batch.permit.peer().store_host;
                Receipt {
                    store_host,
                    queue_id,
                    queue_offset,
                    physical_offsets: &physical_offsets,
                    unique_key,
                }
                .encode(opaque, &mut receipts[batch_index as usize]);
            }
        }
    }
    let placed = batches.into_iter().zip(receipts).map(|(batch, receipts)| Placed {
        permit: batch.permit,
        receipts,
        opaques: batch.sends.iter().filter_map(|send| send.opaque).collect(),
    });
    placed.collect()
}
