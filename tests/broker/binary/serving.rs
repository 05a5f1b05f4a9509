use kerolox::internals::wire::request::QUERY_OFFSET;
use rustix::process::Signal;

use crate::support::history::body;
use crate::support::link::{Link, Request, messages};
use crate::support::process::{Broker, eventually};

#[test]
fn either_signal_stops_cleanly_and_keeps_an_offset_that_was_not_yet_logged() {
    let directory = tempfile::tempdir().unwrap();
    for (round, signal) in [(1, Signal::TERM), (2, Signal::INT)] {
        let broker = Broker::start(directory.path(), &["--shards", "3"]);
        let mut link = broker.connect();
        link.ok(&Request::send("t", 0, "m"));
        assert_eq!(link.offset(QUERY_OFFSET, "t", 0), round - 1);
        link.write(&Request::pull("t", 1, 0).held().encode());
        link.write(&Request::commit("t", 0, round).oneway().encode());
        assert_eq!(link.offset(QUERY_OFFSET, "t", 0), round);
        broker.stop(signal);
    }
}

#[test]
fn the_largest_messages_cross_segments_and_come_back_from_disk() {
    let directory = tempfile::tempdir().unwrap();
    let stored: Vec<_> = (0..9).map(|offset| (offset, body(offset, 4 << 20))).collect();
    let broker = Broker::start(directory.path(), &["--shards", "4", "--memory", "128MiB"]);
    let mut link = broker.connect();
    stored.iter().for_each(|(_, body)| _ = link.ok(&Request::send("t", 0, body.clone())));
    let many = Request::batch("t", 0, &vec![vec![1]; 100_000]);
    link.refused(&many, 13, "the limit is 8388608");
    link.refused(
        &Request::send("t", 0, "m").with("i", format!("k\u{1}{}", "v".repeat(32_767))),
        13,
        "properties",
    );
    assert!(link.drain("t", 0, 0) == stored);
}

#[test]
fn a_held_pull_is_woken_by_a_commit_and_never_blocks_its_connection() {
    let directory = tempfile::tempdir().unwrap();
    let broker = Broker::start(directory.path(), &["--shards", "3"]);
    let (mut consumer, mut producer) = (broker.connect(), broker.connect());
    producer.ok(&Request::topic("t", 3));
    for round in 0..300 {
        let (queue, offset) = (round % 3, u64::from(round / 3));
        consumer.write(&Request::pull("t", queue, offset).held().numbered(1).encode());
        assert_eq!(consumer.call(&Request::pull("t", queue, offset).numbered(2)).header.opaque, 2);
        producer.ok(&Request::send("t", queue, "m"));
        assert_eq!(messages(&consumer.read().unwrap()), [(offset, b"m".to_vec())]);
    }
}

#[test]
fn retention_frees_the_disk() {
    let directory = tempfile::tempdir().unwrap();
    let broker = Broker::start(directory.path(), &["--retention-size", "32MiB"]);
    let mut link = broker.connect();
    (0..100).for_each(|_| _ = link.ok(&Request::send("t", 0, vec![1; 1 << 20])));
    eventually("the first segment has gone", || !directory.path().join(format!("{:020}.log", 0)).exists());
    eventually("only the last messages are kept", || (15..=32).contains(&link.drain("t", 0, 0).len()));
}
