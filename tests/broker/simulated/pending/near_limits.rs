//! A message that was accepted close to a limit can still be retried, made a dead letter, delayed and released.

use kerolox::internals::message::properties::BYTES_MAX;
use kerolox::internals::message::{Item, Message};

use crate::simulated::{SECOND, with_topic};
use crate::support::link::{Link, Request, decoded, position};
use crate::support::simulation::{SimulatedLink, Simulation};

fn with_large_frames(topic: &str) -> (Simulation, SimulatedLink) {
    let simulation =
        Simulation::started(|it| (it.log.segment_bytes, it.log.memory_bytes) = (Some(1 << 20), 16 << 20));
    let mut link = simulation.connect();
    link.ok(&Request::topic(topic, 1));
    (simulation, link)
}

/// A batch of one, to which the broker adds no property.
fn batch_of(topic: &str, body: &[u8], properties: &str) -> Request {
    let mut packed = Vec::new();
    Item { user_flag: 0, body, properties: properties.as_bytes() }.pack(&mut packed);
    Request::send(topic, 0, packed).with("m", true)
}

/// Checks what a stock consumer would hand to its listener.
#[track_caller]
fn assert_whole(message: &Message<'_>, topic: &str, value: &str) {
    assert!(message.properties.len() <= BYTES_MAX);
    assert_eq!(message.property(b"RETRY_TOPIC").unwrap_or(message.topic), topic.as_bytes());
    assert!(message.text(b"v") == value, "a property of {} bytes has changed", value.len());
}

#[test]
fn the_longest_properties_go_through_retries_to_the_dead_letter_topic() {
    let (topic, group) = ("t".repeat(127), "g".repeat(120));
    let (simulation, mut link) = with_large_frames(&topic);
    for (round, bytes) in (0..).zip([32_400, 32_600, 32_700, BYTES_MAX]) {
        let value = "x".repeat(bytes - 2);
        let properties = format!("v\u{1}{value}");
        let single = Request::send(&topic, 0, "m").with("i", &properties);
        let send = if bytes <= 32_700 { single } else { batch_of(&topic, b"m", &properties) };
        let mut at = position(&link.ok(&send));
        for (prefix, offset) in [("%RETRY%", 2 * round), ("%RETRY%", 2 * round + 1), ("%DLQ%", round)] {
            let send_back = Request::send_back(at).with("group", &group).with("delayLevel", 1);
            link.ok(&send_back.with("maxReconsumeTimes", 2));
            simulation.advance(2 * SECOND);
            let answer = link.ok(&Request::pull(&format!("{prefix}{group}"), 0, offset));
            let [copy] = decoded(&answer)[..] else { panic!("one message") };
            assert_whole(&copy, &topic, &value);
            at = copy.place().physical_offset;
        }
    }
}

#[test]
fn a_consumer_that_sends_its_own_copy_is_not_refused_for_what_it_has_added() {
    let (_simulation, mut link) = with_large_frames("t");
    for (offset, bytes) in (0..).zip([32_700, BYTES_MAX]) {
        let value = "x".repeat(bytes - 2);
        // As an orderly Java consumer does when it is out of attempts.
        let copy = Request::send("%RETRY%g", 0, "m").with("j", 17).property("v", &value);
        let copy = copy.property("RETRY_TOPIC", "t").property("ORIGIN_MESSAGE_ID", "0".repeat(32));
        link.ok(&copy.property("MIN_OFFSET", 0).property("MAX_OFFSET", 9).property("DELAY", 18));
        assert_whole(&decoded(&link.ok(&Request::pull("%DLQ%g", 0, offset)))[0], "t", &value);
    }
    let too_long = Request::send("%RETRY%g", 0, "m").property("v", "x".repeat(BYTES_MAX));
    link.refused(&too_long, 13, "over the limit of 32767");
}

#[test]
fn the_longest_properties_can_wait_and_are_released_whole() {
    let (_simulation, mut link) = with_large_frames("t");
    for (offset, (name, delay, bytes)) in (0..).zip([("DELAY", 1, 32_700), ("TIMER_DELAY_MS", 900, 32_660)]) {
        let value = "x".repeat(bytes);
        let receipt = link.ok(&Request::send("t", 0, "m").property("v", &value).property(name, delay));
        let answer = link.ok(&Request::pull("t", 0, offset).held());
        assert_whole(&decoded(&answer)[0], "t", &value);
        let key = receipt.header.fields.field("transactionId").value;
        assert_eq!(key, Some(decoded(&answer)[0].text(b"UNIQ_KEY")));
    }
}

#[test]
fn the_largest_record_that_fits_a_frame_can_be_retried() {
    let (simulation, mut link) = with_topic();
    let mut receipts = (0..32 << 10).rev().map(|bytes| link.call(&batch_of("t", &vec![0; bytes], "v\u{1}x")));
    let at = position(&receipts.find(|receipt| receipt.header.code == 0).unwrap());
    link.ok(&Request::send_back(at).with("delayLevel", 1));
    simulation.advance(2 * SECOND);
    assert_whole(&decoded(&link.ok(&Request::pull("%RETRY%g", 0, 0)))[0], "t", "x");
}
