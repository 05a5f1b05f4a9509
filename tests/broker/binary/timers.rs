//! 100,000 timers that fall due together, with the broker killed among their releases.

use std::time::Duration;

use kerolox::internals::runtime::Now;
use kerolox::internals::wire::request::MAX_OFFSET;

use super::nodes::Nodes;
use crate::support::history::body;
use crate::support::link::{Link, Request, decoded, number};
use crate::support::process::{Broker, eventually};

const TIMERS: u64 = 100_000;
const QUEUES: u32 = 4;

/// Returns their due time. If sending outlasts `lead`, they are put on another topic with more.
fn set_timers(broker: &Broker) -> (String, i64) {
    let mut link = broker.connect();
    for lead_ms in [4000, 16_000, 64_000] {
        let (topic, due_ms) = (format!("t{lead_ms}"), Now::read().wall_ms + lead_ms);
        link.ok(&Request::topic(&topic, QUEUES));
        for first in (0..TIMERS).step_by(2000) {
            let send =
                |id| Request::send(&topic, id as u32, body(id, 200)).property("TIMER_DELIVER_MS", due_ms);
            link.write(&(first..first + 2000).flat_map(|id| send(id).encode()).collect::<Vec<_>>());
            assert!((0..2000).all(|_| link.read().unwrap().header.code == 0));
        }
        if Now::read().wall_ms < due_ms {
            return (topic, due_ms);
        }
    }
    panic!("the timers could not be set in time");
}

fn released(link: &mut impl Link, topic: &str) -> u64 {
    (0..QUEUES).map(|queue| link.offset(MAX_OFFSET, topic, queue)).sum()
}

fn await_some_released(broker: &Broker, topic: &str) {
    let mut link = broker.connect();
    while link.call(&Request::pull(topic, 0, 0).held()).header.code == 19 {}
    while link.offset(MAX_OFFSET, topic, 0) < TIMERS / 40 {
        std::thread::sleep(Duration::from_millis(1));
    }
    println!("killing the broker with {} released", released(&mut link, topic));
}

fn check_all_arrive_once(broker: &Broker, topic: &str, due_ms: i64) {
    let (mut link, mut ids) = (broker.connect(), Vec::new());
    eventually("no timer is pending", || link.figure("timerCongestNum") == "0");
    assert_eq!(released(&mut link, topic), TIMERS);
    for queue in 0..QUEUES {
        let mut offset = 0;
        while offset < TIMERS / u64::from(QUEUES) {
            let answer = link.ok(&Request::pull(topic, queue, offset).with("maxMsgNums", 1024));
            assert!(decoded(&answer).iter().all(|message| message.place().store_ms > due_ms));
            ids.extend(decoded(&answer).iter().map(|it| u64::from_be_bytes(*it.body.first_chunk().unwrap())));
            offset = number(&answer, "nextBeginOffset");
        }
    }
    ids.sort_unstable();
    assert!(ids.into_iter().eq(0..TIMERS));
    assert!(!broker.log().contains("ERROR"));
}

#[test]
fn exactly_all_arrive_after_a_kill() {
    let directory = tempfile::tempdir().unwrap();
    let broker = Broker::start(directory.path(), &["--shards", "3"]);
    let (topic, due_ms) = set_timers(&broker);
    await_some_released(&broker, &topic);
    drop(broker);
    check_all_arrive_once(&Broker::start(directory.path(), &["--shards", "2"]), &topic, due_ms);
}

#[test]
fn exactly_all_arrive_after_a_failover() {
    let mut nodes = Nodes::formed();
    let primary = nodes.await_in_sync(3);
    let (topic, due_ms) = set_timers(nodes.node(primary));
    await_some_released(nodes.node(primary), &topic);
    nodes.running[primary] = None;
    check_all_arrive_once(nodes.node(nodes.await_in_sync(2)), &topic, due_ms);
}
