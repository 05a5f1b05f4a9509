//! `kerolox bench` on a cluster whose primary changes in mid-run.

use std::fs;
use std::thread;
use std::time::Duration;

use serde_json::Value;

use super::nodes::Nodes;
use crate::support::link::{Link, Request, number};
use crate::support::process::{Broker, eventually, failure, kerolox};

fn has_begun(broker: &Broker) -> bool {
    number(&broker.connect().ok(&Request::on_queue(30, "t", 0)), "offset") > 0
}

/// What a run has saved and printed.
struct Outcome {
    run: Value,
    page: String,
    printed: String,
    old_primary: String,
}

/// Runs a load on a new cluster, and does something to the primary once the load has begun.
fn run_once(load: &str, seconds: u64, change: fn(&mut Nodes, usize)) -> Outcome {
    let (mut nodes, out) = (Nodes::formed(), tempfile::tempdir().unwrap());
    let primary = nodes.await_in_sync(3);
    let (old_primary, mut command) = (nodes.node(primary).address.clone(), kerolox());
    nodes.node(primary).stdout(&["topic", "create", "t", "--queues", "2"]);
    let common = "bench --topic t --size 16 --rate 1000 --in-flight 64 --warm-up 0s --timeout 90s";
    command.args(format!("{common} {load} --duration {seconds}s").split(' '));
    command.args(["--namesrv", &nodes.name_servers(primary), "--out"]).arg(out.path());
    let bench = thread::spawn(move || command.output().unwrap());
    eventually("the load has begun", || bench.is_finished() || has_begun(nodes.node(primary)));
    change(&mut nodes, primary);
    let output = bench.join().unwrap();
    let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(output.status.success(), "{printed}");
    let [json, page] =
        ["bench.json", "bench.html"].map(|name| fs::read_to_string(out.path().join(name)).unwrap());
    Outcome { run: serde_json::from_str(&json).unwrap(), page, printed, old_primary }
}

/// Checks what holds for any failover. On a busy machine a short load can end before the failover has caught it, so
/// longer ones are tried until `is_caught`.
fn check_failover(load: &str, readers: u64, change: fn(&mut Nodes, usize), is_caught: fn(&Value) -> bool) {
    let mut outcomes = [2, 8, 32].into_iter().map(|seconds| (seconds, run_once(load, seconds, change)));
    let caught = outcomes.find(|(_, outcome)| is_caught(&outcome.run["failovers"][0]));
    let (seconds, Outcome { run, page, printed, old_primary }) =
        caught.expect("no run reported the failover");
    let (failover, check) = (&run["failovers"][0], &run["check"]);
    let new_primary = failover["to"].as_str().unwrap();
    assert!(failover["from"] == *old_primary && new_primary != old_primary, "{printed}");
    assert!(failover["unknown"].as_u64().unwrap() <= 64, "{printed}");
    assert_eq!([&run["errors"], &check["missing"], &check["damaged"]], [0; 3], "{printed}");
    assert_eq!(check["expected"], readers * (seconds * 1000 - run["unsent"].as_u64().unwrap()));
    assert!(printed.contains("the figures include a failover") && printed.contains(new_primary), "{printed}");
    assert!(page.split_once(r#"id="failovers""#).unwrap().1.contains(new_primary));
}

#[test]
fn a_primary_that_is_killed_leaves_a_gap_and_loses_nothing() {
    let kill = |nodes: &mut Nodes, primary| {
        // The pause leaves sends unanswered, and gives the gap a least length.
        nodes.node(primary).freeze();
        thread::sleep(Duration::from_millis(200));
        nodes.running[primary] = None;
    };
    check_failover("--mode end-to-end --groups 2", 2, kill, |failover| {
        failover["gap_ms"].as_f64() >= Some(200.0) && failover["unknown"].as_u64() > Some(0)
    });
}

#[test]
fn a_handover_is_followed_although_no_connection_breaks() {
    let hand_over =
        |nodes: &mut Nodes, primary| _ = nodes.node(primary).stdout(&["cluster", "handover", "broker-a"]);
    check_failover("--mode send", 1, hand_over, |failover| failover["gap_ms"].as_f64() > Some(0.0));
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
