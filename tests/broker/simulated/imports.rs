//! What a broker does for `kerolox migrate`: imports, and the phases of a cut-over.

use kerolox::internals::runtime::Disk;
use kerolox::internals::wire::request::{MAX_OFFSET, MIN_OFFSET, QUERY_OFFSET, SEARCH_OFFSET};
use serde_json::json;

use super::SECOND;
use crate::support::link::{Link, Messages, Request, decoded, messages, number};
use crate::support::migration::{STORED_FROM_MS, old_body};
use crate::support::simulation::{SimulatedLink, Simulation};

fn copying(seed: u64) -> (Simulation, SimulatedLink) {
    let simulation = Simulation::new(seed);
    simulation.world().settings.awaits_cut_over = true;
    simulation.start().unwrap();
    let mut link = simulation.connect();
    link.ok(&Request::step(None, "copying", json!([])));
    link.ok(&Request::topic("t", 2));
    (simulation, link)
}

fn serve(link: &mut impl Link) {
    link.ok(&Request::step(Some("copying"), "serving", json!([])));
}

fn old_messages(offsets: std::ops::Range<u64>) -> Messages {
    offsets.map(|offset| (offset, old_body(offset))).collect()
}

fn offset_in(link: &mut impl Link, request: &Request) -> u64 {
    number(&link.ok(request), "offset")
}

#[test]
fn a_copy_keeps_offsets_keys_and_store_times_and_sends_go_on_from_its_end() {
    let (simulation, mut link) = copying(1);
    link.refused(&Request::copied(1), 22, "nothing has been imported");
    link.refused(&Request::import(1, 5000..5010), 22, "nothing has been imported");
    link.ok(&Request::import(1, 5000..5000));
    for from in (5000..5100).step_by(10) {
        assert_eq!(offset_in(&mut link, &Request::import(1, from..from + 10)), from + 10);
    }
    serve(&mut link);
    simulation.advance(SECOND);
    simulation.world().settings.shards = 2;
    // The messages are years old. Indexes that are built anew must not make them expire either.
    simulation.files(".index").iter().for_each(|name| simulation.disk().remove(name).unwrap());
    simulation.disk().sync_names().unwrap();
    simulation.restart();
    simulation.advance(5 * SECOND);

    let mut link = simulation.connect();
    assert_eq!([MIN_OFFSET, MAX_OFFSET].map(|code| link.offset(code, "t", 1)), [5000, 5100]);
    assert_eq!(link.drain("t", 1, 0), old_messages(5000..5100));
    let stored_ms = STORED_FROM_MS + 5_042_000;
    assert_eq!(
        offset_in(&mut link, &Request::on_queue(SEARCH_OFFSET, "t", 1).with("timestamp", stored_ms)),
        5042
    );
    let found = link.ok(&Request::find("t", "id-5042").with("_UNIQUE_KEY_QUERY", true));
    assert_eq!(decoded(&found)[0].place().store_ms, stored_ms);
    assert_eq!(number(&link.ok(&Request::send("t", 1, "new")), "queueOffset"), 5100);
}

#[test]
fn power_cuts_and_repeated_imports_leave_no_gap_and_no_duplicate() {
    for seed in 0..30 {
        let (simulation, mut link) = copying(seed);
        let mut rng = fastrand::Rng::with_seed(seed);
        let first = rng.u64(..1000);
        let (mut copied, end) = (offset_in(&mut link, &Request::import(0, first..first)), first + 150);
        for round in 0.. {
            if copied == end {
                break;
            }
            assert!(round < 1000, "seed {seed}: the copy stands still at {copied}");
            let import = Request::import(0, copied..end.min(copied + rng.u64(1..12)));
            let mut rival = simulation.connect();
            rival.write(&import.encode());
            link.write(&import.encode());
            if rng.u8(..4) == 0 {
                (0..rng.u32(..200)).for_each(|_| simulation.step());
                simulation.restart();
                link = simulation.connect();
            } else {
                link.read_answer();
                rival.read_answer();
            }
            let cursor = offset_in(&mut link, &Request::copied(0));
            assert!(cursor >= copied, "seed {seed}");
            copied = cursor;
        }
        serve(&mut link);
        assert_eq!(link.drain("t", 0, 0), old_messages(first..end), "seed {seed}");
    }
}

#[test]
fn no_client_is_served_before_the_last_step_and_there_is_no_way_back_after_it() {
    let (simulation, mut link) = copying(1);
    link.ok(&Request::import(0, 0..3));
    assert_eq!(offset_in(&mut link, &Request::import(0, 4..5)), 3);
    link.refused(&Request::import(0, 4..4), 29, "ends at offset 3 here");
    link.ok(&Request::step(Some("copying"), "routed", json!([])));
    // The log says so, with or without the flag.
    simulation.world().settings.awaits_cut_over = false;
    simulation.restart();
    let mut link = simulation.connect();
    for request in [Request::send("t", 0, "m"), Request::pull("t", 0, 0), Request::pop(1000)] {
        link.refused(&request, 14, "kerolox migrate cut-over");
    }
    link.refused(&Request::step(Some("copying"), "serving", json!([])), 29, "has taken a step");

    link.ok(&Request::step(Some("routed"), "serving", json!([])));
    link.refused(&Request::step(Some("serving"), "copying", json!([])), 29, "cannot go back");
    link.ok(&Request::commit("t", 0, 3));
    link.refused(&Request::commit("t", 0, 1).with("keroloxPhase", "copying"), 14, "another phase");
    assert_eq!(link.offset(QUERY_OFFSET, "t", 0), 3);
}

#[test]
fn a_broker_that_serves_clients_of_its_own_takes_no_copy() {
    let (_simulation, mut link) = super::with_topic();
    link.refused(&Request::step(None, "copying", json!([])), 29, "--await-cut-over");
    link.refused(&Request::import(0, 0..1), 29, "no migration has begun");
}

#[test]
fn a_late_message_goes_at_the_end_of_its_queue_once() {
    let (_simulation, mut link) = copying(1);
    link.ok(&Request::import(0, 0..2));
    serve(&mut link);
    link.ok(&Request::send("t", 0, "new"));
    link.refused(&Request::import(0, 2..3), 29, "the cut-over has been made");
    for _ in 0..2 {
        assert_eq!(offset_in(&mut link, &Request::import(0, 2..3).with("keepsPlaces", false)), 3);
    }
    assert_eq!(link.drain("t", 0, 2), [(2, b"new".to_vec()), (3, old_body(2))]);
}

#[test]
fn readers_from_rocketmq_neither_skip_nor_repeat() {
    let (simulation, mut link) = copying(1);
    // These were stored in the last minute, in which a broadcast member may not have found a new queue yet.
    simulation.world().now.wall_ms = STORED_FROM_MS + 10_000;
    link.ok(&Request::import(0, 0..10));
    let groups = json!([
        { "name": "g", "is_broadcast": true, "topics": ["t"], "members": ["c"] },
        { "name": "offline", "is_broadcast": false, "topics": ["t"], "members": [] },
    ]);
    link.ok(&Request::step(Some("copying"), "serving", groups));
    link.ok(&Request::heartbeat("c", "g", "t", |it| it["messageModel"] = "BROADCASTING".into()));
    assert_eq!(messages(&link.ok(&Request::pull("t", 0, 8))), old_messages(8..10));
    assert_eq!(
        offset_in(&mut link, &Request::on_queue(QUERY_OFFSET, "t", 0).with("consumerGroup", "offline")),
        0
    );
}
