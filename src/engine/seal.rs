//! Puts sends into a frame: gives each message its offset and position, and prepares the answers.

use super::batch::{Append, AppendBatch, Delivery, Timing};
use super::session::Permit;
use crate::log::frame::Builder;
use crate::log::{Position, QueueKey, record};
use crate::message::schedule::{Kind, Schedule, recall_handle};
use crate::message::{self, Place};
use crate::model::QueueOffset;
use crate::state::Queues;
use crate::state::clock::STEP_MS_MIN;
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
/// queue they keep their order. Also returns the queues.
pub fn place(
    batches: Vec<AppendBatch>,
    frame: &mut Builder,
    queues: &mut Queues,
    broker: &str,
    now_ms: i64,
) -> (Vec<Placed>, Vec<QueueKey>) {
    // Queue, batch and send as one number, which sorts several times faster than a tuple.
    let mut order = Vec::with_capacity(batches.iter().map(|batch| batch.sends.len()).sum());
    for (batch_index, batch) in (0u128..).zip(&batches) {
        let queue =
            |send| queue_of(send).map_or(0, |key| u128::from(key.topic.0) << 32 | u128::from(key.queue));
        order.extend(
            (0..).zip(&batch.sends).map(|(index, send)| queue(send) << 64 | batch_index << 32 | index),
        );
    }
    order.sort_unstable();
    let find = |place: u128| {
        let batch_index = (place >> 32) as u32 as usize;
        (batch_index, &batches[batch_index].sends[place as u32 as usize])
    };

    let mut receipts: Vec<_> =
        batches.iter().map(|batch| Vec::with_capacity(288 * batch.sends.len())).collect();
    let mut physical_offsets = Vec::new();
    let runs = || order.chunk_by(|a, b| a >> 64 == b >> 64);
    let keys: Vec<_> = runs().filter_map(|run| queue_of(find(run[0]).1)).collect();
    queues.warm(&keys);
    for run in runs() {
        let key = queue_of(find(run[0]).1);
        let mut queue = key.map(|key| queues.get_mut(key));
        for (batch_index, send) in run.iter().copied().map(find) {
            let batch = &batches[batch_index];
            let (queue_id, mut first) = (key.map_or(send.asked_queue, |key| key.queue), None);
            physical_offsets.clear();
            for record in record::iter(&batch.records[send.records.clone()], Position(0)) {
                let position = frame.push(record.bytes, |payload, Position(physical_offset)| {
                    // A pending message has its id for an offset, which a transaction's verdict must repeat.
                    let (queue_offset, store_ms) =
                        queue.as_mut().map_or((QueueOffset(physical_offset), now_ms), |it| it.assign(now_ms));
                    first.get_or_insert((record, queue_offset));
                    message::place(payload, Place { queue_id, queue_offset, physical_offset, store_ms });
                    if let Delivery::Wait(schedule) = send.delivery {
                        let trailer =
                            payload.last_chunk_mut().expect("a pending message ends in its due time");
                        *trailer = due_ms(schedule, now_ms).to_be_bytes();
                    }
                });
                physical_offsets.push(position.0);
            }
            if let Some(answer) = send.answer.as_ref().filter(|_| send.opaque.is_some()) {
                receipts[batch_index].extend_from_slice(answer);
            } else if let (Some(opaque), Some((record, queue_offset))) = (send.opaque, first) {
                let unique_key =
                    send.unique_key.clone().and_then(|key| str::from_utf8(&batch.records[key]).ok());
                let handle = match send.delivery {
                    Delivery::Wait(schedule) if schedule.is_timer() => record.message().map(|timer| {
                        recall_handle(
                            timer.draft().topic,
                            broker,
                            due_ms(schedule, now_ms) as u64,
                            unique_key.unwrap_or(""),
                            queue_offset.0,
                        )
                    }),
                    _ => None,
                };
                let (store_host, physical_offsets) =
                    (batch.permit.session().store_host, &physical_offsets[..]);
                Receipt {
                    store_host,
                    queue_id,
                    queue_offset: queue_offset.0,
                    physical_offsets,
                    unique_key,
                    recall_handle: handle.as_deref(),
                }
                .encode(opaque, &mut receipts[batch_index]);
            }
        }
    }
    let placed = batches.into_iter().zip(receipts).map(|(batch, receipts)| Placed {
        permit: batch.permit,
        timing: batch.timing,
        receipts,
        opaques: batch.sends.iter().filter_map(Append::failure_opaque).collect(),
    });
    (placed.collect(), keys)
}

/// The due time to store. A delay that was accepted before a jump of the clock, or long ago, counts from now.
fn due_ms(schedule: Schedule, now_ms: i64) -> i64 {
    let from_now_ms = now_ms + schedule.delay_ms;
    let is_stale = schedule.kind != Kind::At && (from_now_ms - schedule.due_ms).abs() >= STEP_MS_MIN;
    if is_stale { from_now_ms } else { schedule.due_ms }
}

fn queue_of(send: &Append) -> Option<QueueKey> {
    Some(send.key).filter(|_| !matches!(send.delivery, Delivery::Wait(_)))
}
