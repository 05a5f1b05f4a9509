//! Every kind of read gives the same from the tier as from the disk.

use kerolox::internals::wire::request::{EARLIEST_STORE_TIME, FIND_BY_POSITION, QUERY_OFFSET, SEARCH_OFFSET};

use super::{push_off_the_disk, tiered};
use crate::simulated::{SECOND, fill};
use crate::support::faulty_store::FaultyStore;
use crate::support::link::{Link, Request, bodies, decoded, messages, number, position};
use crate::support::pop::deliveries;
use crate::support::simulation::{SEGMENT_BYTES, SimulatedLink};

#[test]
fn pulls_filters_seeks_and_lookups_answer_as_they_did_from_the_disk() {
    let store = FaultyStore::default();
    let (simulation, mut link) = tiered(1, &store);
    let mut questions = vec![
        Request::find("t", "key-3"),
        Request::find("t", "none"),
        Request::on_queue(EARLIEST_STORE_TIME, "t", 1),
    ];
    // Nothing leaves the disk while the store is this slow.
    store.state().latency_ms = 7000;
    for number in 0..120u64 {
        let send = Request::send("t", u32::from(number % 40 == 7), format!("{number:>900}"));
        let send = send
            .tagged(["a", "b", "c"][number as usize % 3])
            .property("KEYS", format!("key-{}", number % 10));
        let receipt = link.ok(&send.property("n", number));
        simulation.tick(SECOND / 100, 10);
        if number % 17 == 0 {
            let now_ms = simulation.world().now.wall_ms;
            questions.extend([
                Request::new(FIND_BY_POSITION).with("offset", position(&receipt)),
                Request::new(FIND_BY_POSITION).with("offset", position(&receipt) + 1),
                Request::on_queue(SEARCH_OFFSET, "t", 0).with("timestamp", now_ms),
                Request::find("t", "key-5").with("beginTimestamp", now_ms - 300).with("endTimestamp", now_ms),
                Request::pull("t", 0, number).with("maxMsgNums", 1).with("subscription", "b"),
            ]);
        }
    }
    let answers = |link: &mut SimulatedLink| {
        let found = Vec::from_iter(questions.iter().map(|question| {
            let answer = link.call(question);
            let field = |name| answer.header.fields.field(name).value.map(str::to_owned);
            let figure = field("offset").or(field("timestamp"));
            (answer.header.code, answer.body, figure)
        }));
        (found, link.drain("t", 0, 0), link.drain("t", 1, 0))
    };
    let from_disk = answers(&mut link);
    assert_eq!(simulation.log().start.get().0, 0);
    assert_eq!((from_disk.1.len(), decoded(&link.ok(&questions[0])).len()), (117, 12));

    store.state().latency_ms = 30;
    push_off_the_disk(&simulation);
    simulation.world().settings.shards = 2;
    simulation.restart();
    let mut link = simulation.connect();
    assert!(answers(&mut link) == from_disk);
    let mut offset = 0;
    let matched = loop {
        let answer = link.call(&Request::pull("t", 0, offset).sql("n = 100"));
        if answer.header.code == 0 {
            break bodies(messages(&answer));
        }
        offset = number(&answer, "nextBeginOffset");
    };
    assert_eq!(matched, [format!("{:>900}", 100)]);
}

#[test]
fn resets_retries_and_leases_reach_into_the_tier() {
    let (simulation, mut link) = tiered(1, &FaultyStore::default());
    let first = position(&link.ok(&Request::send("t", 0, "first")));
    (1..90).for_each(|number| _ = link.ok(&Request::send("t", 0, format!("{number:>2000}"))));
    link.ok(&Request::commit("t", 0, 90));
    push_off_the_disk(&simulation);
    simulation.restart();

    let mut link = simulation.connect();
    link.ok(&Request::send_back(first));
    simulation.advance(15 * SECOND);
    assert_eq!(bodies(link.drain("%RETRY%g", 0, 0)), ["first"]);
    link.ok(&Request::reset("t", 0));
    assert_eq!(link.offset(QUERY_OFFSET, "t", 0), 0);

    // The second time, each message comes because its lease has ended.
    for attempt in 0..2 {
        let mut offsets = Vec::new();
        while offsets.len() < 90 {
            let leased = deliveries(&link.call(&Request::pop(20_000).with("consumerGroup", "leasing")));
            assert!(leased.iter().all(|it| it.reconsume_times == attempt));
            offsets.extend(leased.iter().map(|it| it.offset));
        }
        offsets.sort_unstable();
        assert_eq!(offsets, Vec::from_iter(0..90));
        simulation.advance(25 * SECOND);
    }
}

#[test]
fn a_replay_reads_each_chunk_once_and_neighbours_with_one_request() {
    let store = FaultyStore::default();
    let (simulation, mut link) = tiered(1, &store);
    let sent = Vec::from_iter((0..200).map(|number| format!("{number:>3500}")));
    sent.iter().for_each(|body| _ = link.ok(&Request::send("t", 0, body.as_str())));
    push_off_the_disk(&simulation);
    simulation.world().settings.shards = 1;
    simulation.restart();
    store.state().pack_reads.clear();
    store.state().latency_ms = 30;

    assert_eq!(bodies(simulation.connect().drain("t", 0, 0)), sent);
    let reads = store.state().pack_reads.clone();
    let (all_bytes, chunk_bytes_max) = (reads.iter().sum::<usize>(), SEGMENT_BYTES / 4);
    assert!(all_bytes < sent.len() * 4000, "{reads:?}");
    assert!(all_bytes / reads.len() > chunk_bytes_max, "{reads:?}");
}

#[test]
fn a_retired_queue_keeps_its_messages_in_the_tier() {
    let (simulation, mut link) = tiered(1, &FaultyStore::default());
    let stored = fill(&mut link, 1, 0..30);
    link.ok(&Request::resize("t", 1).with("force", true));
    push_off_the_disk(&simulation);
    simulation.restart();
    assert_eq!(simulation.route("t"), (1, 1));
    assert_eq!(simulation.connect().drain("t", 1, 0), stored);
}

#[test]
fn a_log_that_gets_a_tier_later_uploads_what_it_has() {
    let (simulation, mut link) = crate::simulated::with_topic();
    let stored = fill(&mut link, 0, 0..80);
    super::give_tier(&simulation, &FaultyStore::default());
    simulation.restart();
    push_off_the_disk(&simulation);
    assert_eq!(simulation.connect().drain("t", 0, 0), stored);
}
