//! `kerolox bench` on a cluster whose primary changes in mid-run.

use std::fs;
use std::thread;

use serde_json::Value;

use super::nodes::Nodes;
use crate::support::link::{Link, Request, number};
use crate::support::process::{Broker, eventually, failure, kerolox};

/// 3,000 sends, over 3 s.
const FILL: &str = "--mode fill --backlog 48000 --rate 1000";

fn has_begun(broker: &Broker) -> bool {
    number(&broker.connect().ok(&Request::on_queue(30, "t", 0)), "offset") > 0
}

/// Runs a load, and does something to the primary once the load has begun. Checks what holds for any failover, and
/// returns the run and what was printed.
fn run_through(load: &str, change: impl FnOnce(&mut Nodes, usize)) -> (Value, String) {
    let (mut nodes, out) = (Nodes::formed(), tempfile::tempdir().unwrap());
    let primary = nodes.await_in_sync(3);
    let (old, mut command) = (nodes.node(primary).address.clone(), kerolox());
    nodes.node(primary).stdout(&["topic", "create", "t", "--queues", "2"]);
    command.args("bench --topic t --size 16 --in-flight 64 --timeout 90s".split(' ').chain(load.split(' ')));
    command.args(["--namesrv", &nodes.name_servers(primary), "--out"]).arg(out.path());
    let bench = thread::spawn(move || command.output().unwrap());
    eventually("the load has begun", || bench.is_finished() || has_begun(nodes.node(primary)));
    change(&mut nodes, primary);
    let output = bench.join().unwrap();
    let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(output.status.success(), "{printed}");

    let run: Value = serde_json::from_slice(&fs::read(out.path().join("bench.json")).unwrap()).unwrap();
    let (failover, check) = (&run["failovers"][0], &run["check"]);
    assert!(failover["from"] == *old && failover["to"].is_string() && failover["to"] != *old, "{printed}");
    assert!(failover["gap_ms"].as_f64() > Some(0.0), "{printed}");
    assert_eq!([&run["errors"], &check["missing"], &check["damaged"]], [0; 3], "{printed}");
    let page = fs::read_to_string(out.path().join("bench.html")).unwrap();
    assert!(page.split_once(r#"id="failovers""#).unwrap().1.contains(failover["to"].as_str().unwrap()));
    (run, printed)
}

#[test]
fn a_primary_that_is_killed_leaves_a_gap_and_loses_nothing() {
    let load = "--mode end-to-end --groups 2 --rate 1000 --warm-up 0s --duration 3s";
    let (run, printed) = run_through(load, |nodes, primary| {
        // Sends are certain to be in flight when a primary dies that has not answered for a while.
        nodes.node(primary).freeze();
        thread::sleep(std::time::Duration::from_millis(200));
        nodes.running[primary] = None;
    });
    let failover = &run["failovers"][0];
    assert!(failover["gap_ms"].as_f64() >= Some(190.0), "{printed}");
    assert!((1..=64).contains(&failover["unknown"].as_u64().unwrap()), "{printed}");
    assert_eq!(run["check"]["expected"].as_u64().unwrap() + 2 * run["unsent"].as_u64().unwrap(), 6000);
    assert!(
        printed.contains("the figures include a failover")
            && printed.contains(failover["to"].as_str().unwrap())
    );
}

#[test]
fn a_handover_is_followed_although_no_connection_breaks() {
    let (run, _) = run_through(FILL, |nodes, primary| {
        nodes.node(primary).stdout(&["cluster", "handover", "broker-a"]);
    });
    assert_eq!(run["check"]["expected"], 3000);
}

#[test]
fn a_broker_that_stays_dead_is_given_up_on() {
    let directory = tempfile::tempdir().unwrap();
    let (broker, mut command) = (Broker::start(directory.path(), &[]), kerolox());
    broker.stdout(&["topic", "create", "t", "--queues", "1"]);
    command
        .args("bench --topic t --rate 100 --duration 10m --timeout 2s --namesrv".split(' '))
        .arg(&broker.name_server);
    let bench = thread::spawn(move || command.output().unwrap());
    eventually("the load has begun", || bench.is_finished() || has_begun(&broker));
    drop(broker);
    let error = failure(bench.join().unwrap());
    assert!(
        error.contains("the connection") && error.contains("give --namesrv every name server"),
        "{error}"
    );
}
