//! The release writes every kind of state and is stopped or killed. This build must find all of it.

use std::path::Path;

use kerolox::internals::client::Response;
use kerolox::internals::wire::request::{self, QUERY_OFFSET};
use rustix::process::Signal;
use serde_json::Value;

use super::super::nodes::Nodes;
use super::{ask_for_level_2, assert_refused_untouched, release, start};
use crate::support::link::{Link, Request, bodies, decoded, number, position};
use crate::support::process::{Broker, Socket, eventually, kerolox, serve};

/// With segments of 16 MiB, this many messages of 1 MiB end one.
const BULK_MESSAGES: u64 = 17;

/// What the release was told, beyond the fixed names and bodies.
struct Written {
    /// Each half of the state has names that end in its own suffix.
    suffix: &'static str,
    distant_timer: Response,
    half_message: u64,
}

fn bulk(offset: u64) -> Vec<u8> {
    vec![offset as u8; 1 << 20]
}

/// Writes the state twice, so that one copy comes back from a checkpoint and the other from the log's tail.
fn write_all(broker: &Broker, directory: &Path) -> [Written; 2] {
    let mut link = broker.connect();
    let early = write(&mut link, "early");
    for offset in 0..BULK_MESSAGES {
        link.ok(&Request::send("bulk", 0, bulk(offset)));
    }
    eventually("there is a checkpoint", || {
        let mut files = std::fs::read_dir(directory).unwrap();
        files.any(|file| file.unwrap().path().extension().is_some_and(|it| it == "checkpoint"))
    });
    [early, write(&mut link, "late")]
}

fn write(link: &mut Socket, suffix: &'static str) -> Written {
    let [orders, shrunk, ordered, later, deleted, group] = names(suffix);
    let rules = serde_json::json!({ "groupName": group, "retryMaxTimes": 3 });
    let requests = [
        Request::topic(&orders, 2).with("order", true),
        Request::send(&orders, 0, "first").tagged("new").property("KEYS", "order-1"),
        Request::batch(&orders, 0, &["second".into(), "third".into()]),
        Request::heartbeat("holder", &group, &orders, |_| {}),
        Request::new(request::UPDATE_GROUP).body(rules.to_string()),
        Request::commit(&orders, 0, 2).with("consumerGroup", &group),
        Request::lock(request::LOCK_QUEUES, "holder", &group, &orders, 0),
        Request::send(&deleted, 0, "gone"),
        Request::delete_topic(&deleted),
        Request::topic(&shrunk, 2),
        Request::send(&shrunk, 1, "on a closing queue"),
        Request::commit(&shrunk, 1, 0),
        Request::resize(&shrunk, 1),
        Request::ordered_topic(&ordered, 1, 4),
        Request::send(&ordered, 1, "before the resize"),
        Request::resize(&ordered, 2),
        Request::send(&later, 0, "soon").after_ms(3000),
    ];
    for request in &requests {
        link.ok(request);
    }
    for (body, outcome) in [("committed", 8), ("rolled back", 12)] {
        let id = position(&link.ok(&Request::send(&later, 1, body).half()));
        link.ok(&Request::verdict(id, outcome));
    }
    Written {
        suffix,
        distant_timer: link.ok(&Request::send(&later, 0, "distant").after_ms(3_600_000)),
        half_message: position(&link.ok(&Request::send(&later, 1, "undecided").half())),
    }
}

fn names(suffix: &str) -> [String; 6] {
    ["orders", "shrunk", "ordered", "later", "deleted", "group"].map(|name| format!("{name}-{suffix}"))
}

/// Checks all that stays as it is however often it is read.
fn check(broker: &Broker, written: &[Written]) {
    let mut link = broker.connect();
    assert!(link.drain("bulk", 0, 0).into_iter().eq((0..BULK_MESSAGES).map(|offset| (offset, bulk(offset)))));
    for Written { suffix, .. } in written {
        let [orders, shrunk, ordered, later, deleted, group] = names(suffix);
        assert_eq!(bodies(link.drain(&orders, 0, 0)), ["first", "second", "third"]);
        let found = link.ok(&Request::find(&orders, "order-1"));
        assert_eq!((decoded(&found)[0].body, decoded(&found)[0].text(b"TAGS")), (&b"first"[..], "new"));
        let topic: Value =
            link.ok(&Request::new(request::TOPIC_CONFIG).with("topic", &orders)).json().unwrap();
        assert_eq!((&topic["readQueueNums"], &topic["order"]), (&2.into(), &true.into()));
        link.refused(&Request::pull(&deleted, 0, 0), 17, "does not exist");

        let offset = link.ok(&Request::on_queue(QUERY_OFFSET, &orders, 0).with("consumerGroup", &group));
        assert_eq!(number(&offset, "offset"), 2);
        let rules: Value =
            link.ok(&Request::new(request::GROUP_CONFIG).with("group", &group)).json().unwrap();
        assert_eq!(rules["retryMaxTimes"], 3);
        let lock: Value =
            link.ok(&Request::lock(request::LOCK_QUEUES, "other", &group, &orders, 0)).json().unwrap();
        assert_eq!(lock["lockOKMQSet"], Value::Array(Vec::new()), "the lock is still held");

        let (shrinking, growing) = (link.status(&shrunk), link.status(&ordered));
        assert_eq!(
            (shrinking.read_queues, shrinking.target_read_queues, growing.target_active_queues),
            (2, 1, 2)
        );
        assert_eq!(bodies(link.drain(&shrunk, 1, 0)), ["on a closing queue"]);
        assert_eq!(bodies(link.drain(&ordered, 0, 0)), ["before the resize"]);

        eventually("the timer has fired", || !link.drain(&later, 0, 0).is_empty());
        assert_eq!(bodies(link.drain(&later, 0, 0)), ["soon"]);
        assert_eq!(bodies(link.drain(&later, 1, 0)), ["committed"]);
    }
}

/// Ends the pending messages, which shows that they were still pending.
fn settle(broker: &Broker, written: &[Written]) {
    let mut link = broker.connect();
    for Written { suffix, distant_timer, half_message } in written {
        let [_, _, _, later, ..] = names(suffix);
        link.ok(&Request::recall(&later, distant_timer));
        link.ok(&Request::verdict(*half_message, 8));
        assert_eq!(bodies(link.drain(&later, 1, 0)), ["committed", "undecided"]);
    }
}

fn verify(directory: &Path) {
    let verified = kerolox().args(["log", "verify", "--data-dir"]).arg(directory).output().unwrap();
    assert!(verified.status.success(), "{verified:?}");
}

#[test]
#[ignore = "tests/upgrade runs it"]
fn a_standalone_brokers_directory_opens_whole_and_the_release_refuses_it_once_its_level_has_risen() {
    for is_killed in [false, true] {
        let directory = tempfile::tempdir().unwrap();
        let directory = directory.path();
        let old = Broker::spawn(serve(release(), directory, &["--shards", "2"]));
        let written = write_all(&old, directory);
        if is_killed {
            drop(old)
        } else {
            old.stop(Signal::TERM)
        }
        verify(directory);

        let new = Broker::start(directory, &[]);
        check(&new, &written);
        ask_for_level_2(&new, "bulk").unwrap();
        if is_killed {
            drop(new)
        } else {
            new.stop(Signal::TERM)
        }
        assert_refused_untouched(serve(release(), directory, &[]), directory);

        let new = Broker::start(directory, &[]);
        check(&new, &written);
        settle(&new, &written);
    }
}

#[test]
#[ignore = "tests/upgrade runs it"]
fn the_directories_of_a_cluster_open_whole() {
    for is_killed in [false, true] {
        let mut nodes = Nodes::new();
        (0..3).for_each(|index| start(&mut nodes, index, release()));
        let primary = nodes.await_in_sync(3);
        let written = write_all(nodes.node(primary), nodes.directories[primary].path());
        let signal = if is_killed { Signal::KILL } else { Signal::TERM };
        (0..3).for_each(|index| nodes.node(index).signal(signal));
        for index in 0..3 {
            let mut node = nodes.running[index].take().unwrap();
            eventually("it has stopped", || is_killed || node.has_exited_cleanly());
            drop(node);
            verify(nodes.directories[index].path());
        }

        (0..3).for_each(|index| start(&mut nodes, index, kerolox()));
        let primary = nodes.await_in_sync(3);
        check(nodes.node(primary), &written);
        nodes.running[primary] = None;
        let successor = nodes.node(nodes.await_in_sync(2));
        check(successor, &written);
        settle(successor, &written);
    }
}
