//! Puts the history that `tests/cluster/run` recorded from real processes through the simulation's checker.

use std::collections::{BTreeMap, HashMap};

use crate::support::history::{History, Outcome, QueueName, body};

/// Each line is an event, a message's body and, if it has one, its queue and offset. The sends come first.
fn check(events: &str) -> History {
    let (mut history, mut ids) = (History::default(), HashMap::new());
    let mut held: BTreeMap<QueueName, Vec<(u64, Vec<u8>)>> = BTreeMap::new();
    for line in events.lines() {
        let words: Vec<_> = line.split(' ').collect();
        let place = || ((String::new(), words[2].parse().unwrap()), words[3].parse::<u64>().unwrap());
        if matches!(words[0], "OK" | "FAIL" | "UNKNOWN") {
            // The producer's threads race, so no two sends have an order to keep.
            ids.insert(words[1], history.begin_send(ids.len() as u64));
        }
        let id = ids.get(words[1]).copied().unwrap_or(u64::MAX);
        match words[0] {
            "UNKNOWN" => {}
            "FAIL" => history.conclude(id, Outcome::NotStored),
            "HELD" => held.entry(place().0).or_default().push((place().1, body(id, 0))),
            event @ ("OK" | "READ") => {
                (event == "OK").then(|| history.conclude(id, Outcome::Stored));
                held.entry(place().0).or_default();
                history.read(&place().0, place().1, &body(id, 0));
            }
            other => panic!("unknown event {other}"),
        }
    }
    for (queue, mut messages) in held {
        messages.sort();
        history.check_queue(&queue, 0, &messages, |_| false);
    }
    history
}

#[test]
fn a_recorded_loss_is_found() {
    let violations = |events| format!("{:?}", check(events).violations);
    assert_eq!(violations("OK a 0 0\nUNKNOWN b\nREAD a 0 0\nHELD a 0 0"), "[]");
    assert_eq!(violations("OK a 0 0"), "[LostWrite { id: 0 }]");
    assert_eq!(violations("FAIL a\nHELD a 0 0"), "[AbortedRead { id: 0 }]");
}

#[test]
#[ignore = "tests/cluster/run names the file in $EVENTS"]
fn the_history_of_real_processes_is_sound() {
    let history = check(&std::fs::read_to_string(std::env::var("EVENTS").unwrap()).unwrap());
    println!("{} messages were acknowledged", history.acknowledged);
    assert_eq!((history.violations, history.acknowledged > 0), (vec![], true));
}
