//! Passes the offset resets that a broker pushes on to the workers.
//!
//! RocketMQ 4 resets a group that is online only by telling its members. Kerolox and RocketMQ 5 answer their pulls.

use std::collections::BTreeMap;
use std::sync::Mutex;

use tokio::sync::watch;

use crate::client::raw::Response;
use crate::model::MessageQueue;
use crate::wire::admin::decode_table;

/// A channel to the worker of each queue that this member has held. The connections' listener writes a broker's reset
/// notices into it.
#[derive(Default)]
pub struct Resets(Mutex<BTreeMap<MessageQueue, watch::Sender<u64>>>);

impl Resets {
    /// The receiver changes to the new offset at each reset of the queue from now on.
    pub fn listen(&self, queue: &MessageQueue) -> watch::Receiver<u64> {
        self.0.lock().expect("no holder panics").entry(queue.clone()).or_default().subscribe()
    }

    /// The notice lists all of a topic's queues on its broker, whichever member holds them.
    pub fn handle_notice(&self, notice: &Response) {
        let Some(offsets) = decode_table::<u64>(&notice.body, "offsetTable") else {
            return tracing::warn!("a broker has reset this group's offsets in a form that cannot be read");
        };
        let workers = self.0.lock().expect("no holder panics");
        for (queue, offset) in offsets {
            if let Some(worker) = workers.get(&queue) {
                worker.send_replace(offset);
            }
        }
    }
}
