use kerolox::internals::message::Message;
use kerolox::internals::wire::request::{MAX_OFFSET, QUERY_OFFSET};

use super::{SECOND, fill, with_topic};
use crate::support::link::{Link, Request, number};
use crate::support::simulation::Simulation;

#[test]
fn a_stale_queue_id_is_mapped_onto_the_queues_that_are_read() {
    let (_simulation, mut link) = with_topic();
    assert_eq!(number(&link.ok(&Request::send("t", 7, "a")), "queueId"), 1);
    assert!(number(&link.ok(&Request::send("t", 0, "b").with("e", -1)), "queueId") < 2);
    link.ok(&Request::topic("wide", 2).with("writeQueueNums", 8));
    assert_eq!(number(&link.ok(&Request::send("wide", 6, "c")), "queueId"), 0);
}

#[test]
fn a_message_comes_back_as_it_was_sent_under_the_id_that_was_answered() {
    let (_simulation, mut link) = with_topic();
    let sent = link.ok(&Request::send("t", 1, "body").with("g", 77).with("i", "k\u{1}v\"é"));
    let pulled = link.ok(&Request::pull("t", 1, 0));
    let message = Message::decode(&mut &pulled.body[..]).unwrap();
    assert_eq!((message.body, message.topic, message.born_ms()), (&b"body"[..], &b"t"[..], 77));
    assert_eq!(
        [&b"k"[..], b"CLUSTER"].map(|name| message.property(name).unwrap()),
        ["v\"é".as_bytes(), b"c"]
    );
    let field = |name| sent.header.fields.field(name).text().unwrap();
    assert_eq!(field("msgId"), format!("7F00000100000001{:016X}", message.place().physical_offset));
    assert_eq!(Some(field("transactionId").as_bytes()), message.property(b"UNIQ_KEY"));
}

#[test]
fn sends_that_create_their_topic_keep_their_order() {
    let simulation = Simulation::started(|_| {});
    let mut link = simulation.connect();
    let sent: Vec<_> = (0..50).map(|offset| (offset, offset.to_string().into_bytes())).collect();
    sent.iter().for_each(|(_, body)| link.write(&Request::send("new", 3, body.clone()).encode()));
    assert!(sent.iter().all(|_| link.read().unwrap().header.code == 0));
    assert_eq!(link.drain("new", 3, 0), sent);
    assert_eq!(simulation.route("new"), (4, 4));
}

#[test]
fn a_deleted_topic_leaves_nothing_to_its_namesake_whenever_the_power_fails() {
    for steps in (0..200).step_by(8) {
        let (simulation, mut link) = with_topic();
        fill(&mut link, 0, 0..20);
        link.ok(&Request::commit("t", 0, 9));
        link.write(&[Request::delete_topic("t").encode(), Request::topic("t", 1).encode()].concat());
        assert_eq!([(); 2].map(|()| link.read().unwrap().header.code), [0, 0]);
        (0..steps).for_each(|_| simulation.step());
        for _ in 0..2 {
            simulation.restart();
            simulation.advance(SECOND);
        }
        let mut link = simulation.connect();
        assert_eq!([MAX_OFFSET, QUERY_OFFSET].map(|code| link.offset(code, "t", 0)), [0, 0]);
        assert_eq!(fill(&mut link, 0, 0..20), link.drain("t", 0, 0));
    }
}
