//! What every shard is told at the start, and how the memory budget is shared out.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use crate::flush::Stage;
use crate::log::tier::TierSettings;
use crate::log::{self, CacheBudget};
use crate::message::DelayLevels;
use crate::metrics::meters::METER_BYTES;
use crate::model::{ErrorKind, RequestError};
use crate::runtime::Boot;
use crate::security::Directory;
use crate::state::leases::LEASE_BYTES;
use crate::state::pending;

/// How long a request may wait for the disk. It outlasts the stalls of a healthy one.
pub const DISK_DEADLINE: Duration = Duration::from_secs(10);

/// The broker's settings as the engine uses them. They are fixed for as long as it runs, apart from the accounts.
/// The catalog can override the retention.
#[derive(Clone, Debug)]
pub struct Settings {
    pub log: log::Settings,
    pub tier: Option<TierSettings>,
    pub shards: usize,
    /// What a send waits for before its answer.
    pub acknowledge_at: Stage,
    pub auto_create_topics: bool,
    /// A new group reads a queue from its start if the first message is younger than this.
    pub young_queue_age: Duration,
    /// How long a resize waits for a consumer that does not pull, does not answer or has vanished.
    pub resize_grace: Duration,
    /// The time between two checks of a transaction.
    pub check_interval: Duration,
    pub delay_levels: DelayLevels,
    /// The largest body of a message or a batch.
    pub message_bytes_max: usize,
    /// The machine's current boot, by which a jump of the clock is told from a restart. `None` if the host does not tell.
    pub boot: Option<Boot>,
    /// The address in message ids. `None` takes the one on which each client reached us, and a wildcard takes only
    /// its host from there, since the client may have come by the VIP port.
    pub store_host: Option<SocketAddr>,
    /// The broker is to take over from the RocketMQ broker of its name, and serves no client until it has.
    pub awaits_cut_over: bool,
    /// `None` lets everyone do everything.
    pub accounts: Option<Arc<Directory>>,
}

/// One shard's share of the memory. What is not listed goes to the newest index entries and the allocator's slack.
#[derive(Clone, Copy, Debug)]
pub struct Budget {
    pub cache: CacheBudget,
    /// Frames that have arrived in part, or wait to be handled.
    pub input_bytes: usize,
    pub send_bytes: usize,
    pub read_bytes: usize,
    pub control_bytes: usize,
    /// Output that its clients have not taken.
    pub output_bytes: usize,
    pub offsets_max: usize,
    /// What open leases take comes out of the cache of the backlog.
    pub leases_max: usize,
    /// Held pulls, on all shards together. The catalog, members, producers, meters and pending messages have one limit for
    /// the whole broker too.
    pub hold_bytes: usize,
    pub catalog_bytes: usize,
    /// Catalog bytes beyond this shrink the cache of the newest frames, but not below `tail_bytes_min` on each shard.
    pub catalog_bytes_free: usize,
    pub tail_bytes_min: usize,
    pub member_bytes: usize,
    pub producer_bytes: usize,
    pub meters_max: usize,
    /// The most timers and half messages. What they take comes out of the cache of the newest frames.
    pub pending_max: [usize; 2],
    /// Retries may go this far beyond the limit on timers, so that no topic's timers can keep them out.
    pub retries_extra: usize,
}

impl Settings {
    pub fn body_too_large(&self, bytes: usize) -> RequestError {
        let max = self.message_bytes_max;
        ErrorKind::IllegalMessage
            .because(format!("a body of {bytes} bytes is over the limit of {max} (--max-message-size)"))
    }

    pub fn budget(&self) -> Budget {
        let whole = |percent: usize| self.log.memory_bytes / 100 * percent;
        let share = |percent: usize| whole(percent) / self.shards;
        Budget {
            cache: CacheBudget { tail_bytes: share(15), backlog_bytes: share(12), index_bytes: share(3) },
            input_bytes: share(5),
            // More would only lengthen the queue in front of the disk.
            send_bytes: share(6).min(32 << 20),
            read_bytes: share(1),
            control_bytes: share(1),
            output_bytes: share(6),
            offsets_max: share(5) / 128,
            leases_max: share(10) / LEASE_BYTES,
            hold_bytes: whole(4),
            catalog_bytes: whole(32),
            catalog_bytes_free: whole(20),
            tail_bytes_min: share(2),
            member_bytes: whole(3),
            producer_bytes: whole(2),
            meters_max: whole(2) / METER_BYTES,
            pending_max: [whole(12) / pending::ITEM_BYTES, whole(1) / pending::ITEM_BYTES],
            retries_extra: whole(2) / pending::ITEM_BYTES,
        }
    }
}
