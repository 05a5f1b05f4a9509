//! A consumer sends on a message that it got, with all its properties, as `producer.send(consumed)` does in Java.

use kerolox::internals::message::Item;
use kerolox::internals::wire::request::MAX_OFFSET;

use crate::simulated::{SECOND, with_topic};
use crate::support::link::{Link, Request, bodies, decoded, position};

const COMMIT: i32 = 8;
const ROLLBACK: i32 = 12;

fn properties_at(link: &mut impl Link, queue: u32, offset: u64) -> String {
    let answer = link.ok(&Request::pull("t", queue, offset).held());
    String::from_utf8(decoded(&answer)[0].properties.to_vec()).unwrap()
}

#[test]
fn a_committed_message_says_that_it_was_transactional_and_can_be_forwarded() {
    let (simulation, mut link) = with_topic();
    let id = position(&link.ok(&Request::send("t", 0, "committed").half()));
    link.ok(&Request::verdict(id, COMMIT));
    let properties = properties_at(&mut link, 0, 0);
    for pair in ["TRAN_MSG\u{1}true", "REAL_TOPIC\u{1}t", "REAL_QID\u{1}0"] {
        assert!(properties.split('\u{2}').any(|it| it == pair), "{properties:?}");
    }

    // Stock clients set the flag of a half message whenever they see `TRAN_MSG`.
    let forward = |body| Request::send("t", 1, body).with("a", "relays").with("f", 4).with("i", &properties);
    link.ok(&forward("plain"));
    link.ok(&forward("same group").with("a", "producers"));
    // A message that RocketMQ has committed still has its `PGROUP`.
    link.ok(&forward("other group").property("PGROUP", "producers"));
    link.ok(&forward("unflagged").property("PGROUP", "relays").with("f", 0));
    let mut packed = Vec::new();
    Item { user_flag: 0, body: b"batched", properties: properties.as_bytes() }.pack(&mut packed);
    link.ok(&Request::send("t", 1, packed).with("m", true));
    link.ok(&forward("delayed").property("DELAY", 1));
    let half = position(&link.ok(&forward("in a new transaction").property("PGROUP", "relays")));
    assert_eq!(bodies(link.drain("t", 1, 0)), ["plain", "same group", "other group", "unflagged", "batched"]);
    link.ok(&Request::verdict(half, ROLLBACK).with("producerGroup", "relays"));
    simulation.advance(2 * SECOND);
    assert_eq!(bodies(link.drain("t", 1, 5)), ["delayed"]);
}

#[test]
fn a_fired_timer_waits_again_only_for_a_new_value() {
    let (simulation, mut link) = with_topic();
    link.ok(&Request::send("t", 0, "first").after_ms(1000));
    let fired = properties_at(&mut link, 0, 0);
    let forward = |body| Request::send("t", 1, body).with("i", &fired);
    let now_ms = simulation.world().now.wall_ms;
    link.ok(&forward("new delay").after_ms(3000));
    link.ok(&forward("new time").property("TIMER_DELIVER_MS", now_ms + 4000));
    link.ok(&forward("untouched"));
    simulation.advance(2 * SECOND);
    assert_eq!(bodies(link.drain("t", 1, 0)), ["untouched"]);
    simulation.advance(3 * SECOND);
    assert_eq!(bodies(link.drain("t", 1, 1)), ["new delay", "new time"]);

    // After the second firing, it is the second value that has been used.
    let again = Request::send("t", 0, "again").with("i", properties_at(&mut link, 1, 1));
    link.ok(&again.clone().after_ms(1000));
    link.ok(&again);
    assert_eq!(link.offset(MAX_OFFSET, "t", 0), 2);
    simulation.advance(2 * SECOND);
    assert_eq!(link.offset(MAX_OFFSET, "t", 0), 3);
}
