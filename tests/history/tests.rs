//! The checker finds each violation in a history made to have it.

use crate::checker::Violation::{self, *};
use crate::checker::{History, QueueName, body};
use crate::file;

fn violations(events: &[&str]) -> Vec<Violation> {
    file::check(&events.join("\n")).unwrap().violations
}

fn queue() -> QueueName {
    ("broker-a".into(), 0)
}

#[test]
fn an_unknown_send_may_be_stored_or_not() {
    let events = [
        "OK a broker-a 0 0",
        "UNKNOWN stored # timed out",
        "UNKNOWN dropped",
        "FAIL refused",
        "PULL broker-a 0 0 2 0 1",
        "READ a broker-a 0 0",
        "READ stored broker-a 0 1",
        "HELD a broker-a 0 0",
        "HELD stored broker-a 0 1",
    ];
    assert_eq!(violations(&events), []);
}

#[test]
fn an_acknowledged_message_must_remain() {
    assert_eq!(violations(&["OK a broker-a 0 0"]), [LostWrite { id: 0 }]);
}

#[test]
fn a_message_that_was_read_must_remain_and_keep_its_offset() {
    assert_eq!(
        violations(&["UNKNOWN a", "READ a broker-a 0 0", "OK b broker-a 0 0", "HELD b broker-a 0 0"]),
        [TwoValues { queue: queue(), offset: 0 }, LostRead { queue: queue(), offset: 0 }]
    );
}

#[test]
fn only_what_may_have_been_stored_is_read() {
    assert_eq!(
        violations(&["FAIL refused", "HELD refused broker-a 0 0", "HELD unsent broker-a 0 1"]),
        [AbortedRead { id: 0 }, Garbled { queue: queue(), offset: 1 }]
    );
    assert_eq!(violations(&["FAIL refused", "READ refused broker-a 0 0"]), [AbortedRead { id: 0 }]);
}

#[test]
fn a_message_is_stored_once() {
    assert_eq!(
        violations(&["OK a broker-a 0 1", "HELD a broker-a 0 0", "HELD a broker-a 0 1"]),
        [Duplicate { id: 0 }]
    );
    assert_eq!(
        violations(&["OK a broker-a 0 0", "HELD a broker-a 0 0", "HELD a broker-b 0 0"]),
        [Duplicate { id: 0 }]
    );
}

#[test]
fn pulls_neither_skip_nor_go_back() {
    assert_eq!(
        violations(&[
            "OK a broker-a 0 1",
            "PULL broker-a 0 0 2 1",
            "PULL broker-a 0 2 1",
            "HELD a broker-a 0 1"
        ]),
        [SkippedPull { queue: queue(), offset: 0 }, BackwardPull { queue: queue(), offset: 1 }]
    );
}

#[test]
fn the_sends_of_one_connection_keep_their_order() {
    let mut history = History::default();
    let first = history.begin_send(0);
    let second = history.begin_send(0);
    history.check_queue(&queue(), 0, &[(0, body(second, 0)), (1, body(first, 0))], |_| false);
    assert_eq!(history.violations, [Reordered { id: first }]);
}

#[test]
fn a_line_that_is_no_event_is_refused() {
    for line in ["OK a", "READ a broker-a zero 0", "LOST a"] {
        assert!(file::check(line).is_err(), "{line}");
    }
}
