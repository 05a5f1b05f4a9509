mod backlog;
mod bad_input;
mod broken_tail;
mod clock;
mod consuming;
mod costly_reads;
mod cpp;
mod damage;
mod delivery;
mod durability;
mod failed_queries;
mod groups;
mod imports;
mod latency;
mod leases;
mod live_settings;
mod lookups;
mod members;
mod no_wire;
mod operating;
mod overload;
mod pending;
mod power_cuts;
mod quotas;
mod raft_file;
mod repair;
mod replication;
mod resizing;
mod retention;
mod scrub;
mod sending;
mod slow_disk;
pub mod tier;
mod topic_retention;
mod values_file;

use std::time::Duration;

use crate::support::history::body;
use crate::support::link::{Link, Messages, Request};
use crate::support::simulation::{SimulatedLink, Simulation};

const SECOND: Duration = Duration::from_secs(1);

/// A broker with three shards and the topic `t` of two queues, and a connection to it.
fn with_topic() -> (Simulation, SimulatedLink) {
    let simulation = Simulation::started(|_| {});
    let mut link = simulation.connect();
    link.ok(&Request::topic("t", 2));
    (simulation, link)
}

/// Sends messages of 3,000 bytes to a queue of `t`, one block each, and returns them as a drain would.
fn fill(link: &mut impl Link, queue: u32, offsets: std::ops::Range<u64>) -> Messages {
    let messages: Vec<_> = offsets.map(|offset| (offset, body(offset, 3000))).collect();
    messages.iter().for_each(|(_, body)| _ = link.ok(&Request::send("t", queue, body.clone())));
    messages
}
