use kerolox::internals::log::tag_hash;
use kerolox::internals::wire::request::{EARLIEST_STORE_TIME, QUERY_OFFSET, SEARCH_OFFSET};
use kerolox::internals::wire::{FLAG_COMMIT, FLAG_HOLD, FLAG_SUBSCRIPTION};

use super::{SECOND, fill, with_topic};
use crate::support::link::{Link, Request, messages, number};

#[test]
fn each_place_of_an_offset_has_its_code() {
    let (_simulation, mut link) = with_topic();
    fill(&mut link, 0, 0..3);
    let mut pull = |request: Request| {
        let answer = link.call(&request);
        (answer.header.code, number(&answer, "nextBeginOffset"), messages(&answer).len())
    };
    assert_eq!(pull(Request::pull("t", 1, 0)), (19, 0, 0));
    assert_eq!(pull(Request::pull("t", 1, 5)), (21, 0, 0));
    assert_eq!(pull(Request::pull("t", 0, 3)), (19, 3, 0));
    assert_eq!(pull(Request::pull("t", 0, 4)), (21, 3, 0));
    assert_eq!(pull(Request::pull("t", 0, 1)), (0, 3, 2));
    assert_eq!(pull(Request::pull("t", 0, 0).with("maxMsgNums", 2)), (0, 2, 2));
    assert_eq!(pull(Request::pull("t", 0, 0).with("maxMsgBytes", 1)), (0, 1, 1));
    assert_eq!(pull(Request::pull("t", 0, 0).held().with("subscription", "other")), (20, 3, 0));
}

#[test]
fn a_held_pull_wakes_for_its_tag_only() {
    let (simulation, mut producer) = with_topic();
    let mut consumer = simulation.connect();
    consumer.write(&Request::pull("t", 0, 0).held().with("subscription", "a || é").encode());
    simulation.advance(SECOND);
    producer.ok(&Request::send("t", 0, "no").tagged("b"));
    simulation.advance(SECOND);
    assert!(consumer.try_read().is_none());
    producer.ok(&Request::send("t", 0, "yes").tagged("é"));
    simulation.advance(SECOND / 100);
    assert_eq!(messages(&consumer.try_read().unwrap()), [(1, b"yes".to_vec())]);

    consumer.write(&Request::pull("t", 0, 2).held().with("subscription", "a").encode());
    simulation.advance(SECOND);
    producer.ok(&Request::send("t", 0, "no").tagged("b"));
    let expired = consumer.read().unwrap();
    assert_eq!((expired.header.code, number(&expired, "nextBeginOffset")), (20, 3));
}

#[test]
fn tags_with_one_hash_are_told_apart() {
    let (_simulation, mut link) = with_topic();
    assert_eq!(tag_hash(b"costarring"), tag_hash(b"liquid"));
    ["costarring", "liquid"].iter().for_each(|tag| _ = link.ok(&Request::send("t", 0, *tag).tagged(tag)));
    assert_eq!(
        messages(&link.ok(&Request::pull("t", 0, 0).with("subscription", "liquid"))),
        [(1, b"liquid".to_vec())]
    );
}

#[test]
fn a_pull_commits_on_arrival_only_and_a_commit_may_go_back_but_not_past_the_end() {
    let (simulation, mut link) = with_topic();
    fill(&mut link, 0, 0..5);
    let mut consumer = simulation.connect();
    let pull = Request::pull("t", 0, 5).held().with("sysFlag", FLAG_SUBSCRIPTION | FLAG_HOLD | FLAG_COMMIT);
    consumer.write(&pull.with("commitOffset", 2).encode());
    simulation.advance(SECOND);
    assert_eq!(link.offset(QUERY_OFFSET, "t", 0), 2);
    link.ok(&Request::commit("t", 0, 4));
    fill(&mut link, 0, 5..6);
    assert_eq!(consumer.read().unwrap().header.code, 0);
    assert_eq!(link.offset(QUERY_OFFSET, "t", 0), 4);
    for (committed, stored) in [(1, 1), (99, 6)] {
        link.ok(&Request::commit("t", 0, committed));
        assert_eq!(link.offset(QUERY_OFFSET, "t", 0), stored);
    }
}

#[test]
fn search_by_time_spans_index_files_and_survives_a_clock_that_falls() {
    let (simulation, mut link) = with_topic();
    let mut times = Vec::new();
    for round in 0..10 {
        simulation.advance(SECOND);
        times.push(simulation.world().now.wall_ms);
        fill(&mut link, 0, round * 10..round * 10 + 10);
    }
    simulation.world().now.wall_ms -= 3_600_000;
    fill(&mut link, 0, 100..150);
    simulation.restart();

    let mut link = simulation.connect();
    let search = |time: i64| Request::on_queue(SEARCH_OFFSET, "t", 0).with("timestamp", time);
    for (round, &time) in (0..).zip(&times) {
        assert_eq!(number(&link.ok(&search(time)), "offset"), round * 10);
        let before = link.ok(&search(time - 1).with("boundaryType", "UPPER"));
        assert_eq!(number(&before, "offset"), (round * 10).max(1) - 1);
    }
    assert_eq!(number(&link.ok(&search(i64::MAX)), "offset"), 150);
    let earliest = number(&link.ok(&Request::on_queue(EARLIEST_STORE_TIME, "t", 0)), "timestamp") as i64;
    assert!((times[0]..times[1]).contains(&earliest));
}

#[test]
fn a_backlog_is_read_ahead_and_once_only() {
    let (simulation, mut link) = with_topic();
    let stored = fill(&mut link, 0, 0..400);
    simulation.world().settings.shards = 1;
    simulation.restart();
    // The archiver reads the first page of each index meanwhile.
    simulation.advance(SECOND);
    let (mut link, before) = (simulation.connect(), simulation.disk().bytes_read());
    link.ok(&Request::pull("t", 0, 0).with("maxMsgNums", 4));
    simulation.advance(SECOND);
    simulation.disk().set_faults(|faults| faults.stalled = true);
    assert_eq!(messages(&link.ok(&Request::pull("t", 0, 4).with("maxMsgNums", 4))), stored[4..8]);
    simulation.disk().set_faults(|faults| faults.stalled = false);
    for offset in 8..400 {
        assert_eq!(
            messages(&link.ok(&Request::pull("t", 0, offset).with("maxMsgNums", 1)))[0],
            stored[offset as usize]
        );
    }
    assert!(
        simulation.disk().bytes_read() - before <= 440 * 4096,
        "400 blocks of messages, and their indexes"
    );
}

#[test]
fn many_readers_at_many_depths_of_a_long_log_all_get_their_messages() {
    let (simulation, mut link) = with_topic();
    let stored = fill(&mut link, 0, 0..1900);
    let offsets = (0..1900).step_by(19);
    offsets
        .clone()
        .for_each(|offset| link.write(&Request::pull("t", 0, offset).numbered(offset as i32).encode()));
    for answer in offsets.map(|_| link.read().unwrap()) {
        assert_eq!(
            messages(&answer).first(),
            Some(&stored[answer.header.opaque as usize]),
            "{}",
            answer.header.remark
        );
    }
    assert!(simulation.files(".index").len() > 100);
}
