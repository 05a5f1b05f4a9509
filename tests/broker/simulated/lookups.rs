//! Lookups by key and by physical offset, SQL92 filters, and replies.

use kerolox::internals::runtime::Disk;
use kerolox::internals::wire::Command;
use kerolox::internals::wire::request::{self, FIND_BY_POSITION};

use super::{SECOND, fill, with_topic};
use crate::support::link::{Link, Request, bodies, decoded, messages, number, position};

fn found(link: &mut impl Link, request: &Request) -> Vec<String> {
    bodies(messages(&link.ok(request)))
}

#[test]
fn keys_are_found_in_memory_in_index_files_and_in_rebuilt_ones() {
    let (simulation, mut link) = with_topic();
    let mut times = Vec::new();
    for round in 0..8 {
        simulation.advance(SECOND);
        times.push(simulation.world().now.wall_ms);
        let send = Request::send("t", round, round.to_string()).property("UNIQ_KEY", format!("u{round}"));
        link.ok(&send.clone().property("KEYS", format!("all  k{}", round % 4)));
        link.ok(&send.with("b", "other").property("KEYS", "all elsewhere"));
        fill(&mut link, 0, 0..(if round < 6 { 9 } else { 0 }));
    }
    let crowded: Vec<_> = (0..500).map(|key| key.to_string()).collect();
    link.ok(&Request::send("t", 0, "crowded").property("KEYS", crowded.join(" ")));
    for loses_indexes in [false, true, false] {
        assert_eq!(found(&mut link, &Request::find("t", "all")), ["7", "6", "5", "4", "3", "2", "1", "0"]);
        assert_eq!(found(&mut link, &Request::find("t", "k1")), ["5", "1"]);
        assert_eq!(found(&mut link, &Request::find("t", "499")), ["crowded"]);
        assert_eq!(found(&mut link, &Request::find("t", "all").with("maxNum", 2)), ["7", "6"]);
        let window =
            Request::find("t", "all").with("beginTimestamp", times[1]).with("endTimestamp", times[3] - 1);
        assert_eq!(found(&mut link, &window), ["2", "1"]);
        assert_eq!(found(&mut link, &Request::find("t", "u2").with("_UNIQUE_KEY_QUERY", true)), ["2"]);
        for miss in [Request::find("t", "elsewhere"), Request::find("t", "k1").with("indexType", "U")] {
            link.refused(&miss, 22, "no message");
        }
        simulation.kill();
        simulation
            .files(".index")
            .iter()
            .filter(|_| loses_indexes)
            .for_each(|it| simulation.disk().remove(it).unwrap());
        simulation.world().settings.shards += 1;
        simulation.start().unwrap();
        link = simulation.connect();
    }
    link.refused(&Request::find("t", "a").with("indexType", "T"), 3, "by key or unique key");
}

#[test]
fn an_old_message_is_found_behind_many_newer_ones_with_its_key() {
    let simulation = crate::support::simulation::Simulation::started(|settings| {
        (settings.log.segment_bytes, settings.log.memory_bytes) = (Some(1 << 20), 16 << 20);
    });
    let mut link = simulation.connect();
    let send = |body| Request::send("t", 0, body).property("KEYS", "hot hot");
    link.ok(&send("old"));
    let window = Request::find("t", "hot").with("endTimestamp", simulation.world().now.wall_ms);
    simulation.advance(SECOND);
    for _ in 0..2 {
        (0..1500).for_each(|queue| link.write(&send("new").with("e", queue).encode()));
        assert!((0..1500).all(|_| link.read().unwrap().header.code == 0));
        assert_eq!(found(&mut link, &window), ["old"]);
        assert_eq!(found(&mut link, &Request::find("t", "hot").with("maxNum", 1000)).len(), 64);
        fill(&mut link, 0, 0..260);
    }
    assert!(!simulation.files(".index").is_empty());
}

#[test]
fn a_physical_offset_finds_its_message_until_the_topic_goes() {
    let (simulation, mut link) = with_topic();
    let at = position(&link.ok(&Request::send("t", 1, "m")));
    simulation.restart();
    let (mut link, fetch) =
        (simulation.connect(), |offset: u64| Request::new(FIND_BY_POSITION).with("offset", offset));
    assert_eq!(found(&mut link, &fetch(at)), ["m"]);
    (0..2 * at)
        .step_by(8)
        .filter(|&other| other != at)
        .for_each(|it| link.refused(&fetch(it), 1, "no message"));
    link.ok(&Request::delete_topic("t"));
    link.refused(&fetch(at), 1, "no message");
}

#[test]
fn a_selector_looks_past_what_it_does_not_want_and_a_held_pull_waits_for_a_match() {
    let (simulation, mut link) = with_topic();
    let send = |n: u32| {
        Request::send("t", 0, n.to_string()).property("n", n).tagged(["even", "odd"][n as usize % 2])
    };
    (0..100).for_each(|n| link.write(&send(n).encode()));
    assert!((0..100).all(|_| link.read().unwrap().header.code == 0));
    let pull = |offset| Request::pull("t", 0, offset).sql("TAGS = 'odd' AND n NOT BETWEEN 4 AND 94");
    let answer = link.ok(&pull(0).with("maxMsgNums", 3));
    assert_eq!(
        (bodies(messages(&answer)), number(&answer, "nextBeginOffset")),
        (["1", "3", "95"].map(String::from).into(), 96)
    );

    let mut consumer = simulation.connect();
    consumer.write(&pull(100).held().encode());
    simulation.advance(SECOND);
    link.ok(&send(100));
    simulation.advance(SECOND);
    assert!(consumer.try_read().is_none());
    link.ok(&send(101));
    assert_eq!(bodies(messages(&consumer.read().unwrap())), ["101"]);
}

#[test]
fn a_reply_is_stored_only_if_its_requester_has_taken_it() {
    let (simulation, mut responder) = with_topic();
    let reply = Request::send("c_REPLY_TOPIC", 0, "pong")
        .property("REPLY_TO_CLIENT", "asker")
        .as_code(request::REPLY_SHORT);
    responder.refused(&reply, 1, "\"asker\" is not online");
    let mut requester = simulation.connect();
    requester.ok(&Request::producer_heartbeat("asker"));

    responder.write(&reply.encode());
    let push = requester.read().unwrap();
    assert_eq!((push.header.code, &push.body[..]), (request::PUSH_REPLY, &b"pong"[..]));
    assert!(push.header.fields.field("properties").text().unwrap().contains("PUSH_REPLY_TIME"));
    let mut answer = Vec::new();
    Command::response(&mut answer, 0, push.header.opaque).finish();
    requester.write(&answer);
    assert_eq!(responder.read().unwrap().header.code, 0);

    responder.refused(&reply, 1, "did not answer in time");
    responder.write(&reply.encode());
    simulation.advance(SECOND);
    drop(requester);
    assert!(responder.read().unwrap().header.remark.contains("has gone"));
    assert_eq!(decoded(&responder.ok(&Request::pull("c_REPLY_TOPIC", 0, 0))).len(), 1);
}
