//! Puts sends into a frame: gives each message its offset and position, and prepares the answers.

use super::batch::{Errand, Send, SendBatch, Timing};
use super::peer::Permit;
use crate::log::frame::Builder;
use crate::log::{Position, record};
use crate::state::Queues;
use crate::wire::message::{self, Place};
use crate::wire::schedule::{Schedule, recall_handle};
use crate::wire::send::Receipt;

/// A batch that has its place in the log, and waits to hear what became of it.
pub struct Placed {
    pub permit: Permit,
    pub timing: Option<Timing>,
    /// The answers if all goes well, and whom to tell if not.
    pub receipts: Vec<u8>,
    pub opaques: Vec<i32>,
}

/// Appends the batches' messages grouped by queue, so that a reader finds a queue's messages together. Within a
/// queue they keep their order.
pub fn place(
    batches: Vec<SendBatch>,
    frame: &mut Builder,
    queues: &mut Queues,
    broker: &str,
    now_ms: i64,
) -> Vec<Placed> {
    let mut order = Vec::with_capacity(batches.iter().map(|batch| batch.sends.len()).sum());
    for (batch_index, batch) in (0u32..).zip(&batches) {
        let key = |send: &Send| Some(send.key).filter(|_| !matches!(send.errand, Errand::Wait(_)));
        order.extend((0u32..).zip(&batch.sends).map(|(index, send)| (key(send), batch_index, index)));
    }
    order.sort_unstable();

    let mut receipts: Vec<_> =
        batches.iter().map(|batch| Vec::with_capacity(288 * batch.sends.len())).collect();
    let mut physical_offsets = Vec::new();
    for run in order.chunk_by(|a, b| a.0 == b.0) {
        let mut queue = run[0].0.map(|key| queues.get_mut(key));
        for &(key, batch_index, index) in run {
            let batch = &batches[batch_index as usize];
            let send = &batch.sends[index as usize];
            let (queue_id, mut first) = (key.map_or(send.asked_queue, |key| key.queue), None);
            physical_offsets.clear();
            for record in record::iter(&batch.records[send.records.clone()], Position(0)) {
                let position = frame.push(record.bytes, |payload, Position(physical_offset)| {
                    // A pending message has its id for an offset, which a transaction's verdict must repeat.
                    let (queue_offset, store_ms) =
                        queue.as_mut().map_or((physical_offset, now_ms), |it| it.assign(now_ms));
                    first.get_or_insert((record, queue_offset));
                    message::place(payload, Place { queue_id, queue_offset, physical_offset, store_ms });
                });
                physical_offsets.push(position.0);
            }
            if let (Some(opaque), Some((record, queue_offset))) = (send.opaque, first) {
                let unique_key =
                    send.unique_key.clone().and_then(|key| str::from_utf8(&batch.records[key]).ok());
                let handle = match send.errand {
                    Errand::Wait(Schedule::Timer(due_ms)) => record.message().map(|timer| {
                        recall_handle(
                            timer.draft().topic,
                            broker,
                            due_ms as u64,
                            unique_key.unwrap_or(""),
                            queue_offset,
                        )
                    }),
                    _ => None,
                };
                let (store_host, physical_offsets) = (batch.permit.peer().store_host, &physical_offsets[..]);
                Receipt {
                    store_host,
                    queue_id,
                    queue_offset,
                    physical_offsets,
                    unique_key,
                    recall_handle: handle.as_deref(),
                }
                .encode(opaque, &mut receipts[batch_index as usize]);
            }
        }
    }
    let placed = batches.into_iter().zip(receipts).map(|(batch, receipts)| Placed {
        permit: batch.permit,
        timing: batch.timing,
        receipts,
        opaques: batch.sends.iter().filter_map(Send::failure_opaque).collect(),
    });
    placed.collect()
}
