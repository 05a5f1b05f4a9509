//! No message is skipped: one property over random runs, and each of its rules by itself.

mod broadcast;
mod consumer;
mod filters;
mod property;
mod resets;
mod retired;
mod site;
mod starts;

use kerolox::internals::wire::FLAG_HOLD;
use kerolox::internals::wire::request::{MAX_OFFSET, QUERY_OFFSET};

use crate::support::link::{Link, Request, number};

/// A push consumer's pull on topic `t`, which leaves the filter to its heartbeat.
fn member_pull(queue: u32, offset: u64) -> Request {
    let pull = Request::pull("t", queue, offset).with("sysFlag", FLAG_HOLD).without("subscription");
    pull.with("suspendTimeoutMillis", 500).with("subVersion", 1)
}

/// Where a stock last-offset consumer of group `g` begins a queue of topic `t`.
fn beginning(link: &mut impl Link, queue: u32) -> u64 {
    let stored = link.call(&Request::on_queue(QUERY_OFFSET, "t", queue));
    if stored.header.code == 0 { number(&stored, "offset") } else { link.offset(MAX_OFFSET, "t", queue) }
}

/// Sends small messages to a queue of topic `t`. Each has its tag for a body.
fn send_tags(link: &mut impl Link, queue: u32, tags: &[&str]) {
    for tag in tags {
        link.ok(&Request::send("t", queue, *tag).tagged(tag));
    }
}
