//! Damaged disks, on the built binary. `tests/disks/run` has the full, slow and failing ones, which need root.

use std::fs;

use rustix::process::Signal;
use serde_json::{Value, json};

use super::log_tools::{FIRST, flip, log, verify};
use super::nodes::Nodes;
use crate::support::http::get;
use crate::support::link::{Link, Request, bodies, position};
use crate::support::process::{Broker, eventually, failure, kerolox, serve};

#[track_caller]
fn await_metric(broker: &Broker, wanted: &str) {
    let has_it = |line: &str| line.strip_suffix(".0").unwrap_or(line) == wanted;
    eventually(wanted, || get(broker, "/metrics").1.lines().any(has_it));
}

/// Sends three messages to `t`, and returns the position of the second.
fn send_three(broker: &Broker) -> u64 {
    broker.connect().ok(&Request::topic("t", 1));
    ["a", "b", "c"].map(|body| position(&broker.connect().ok(&Request::send("t", 0, body))))[1]
}

fn fill_a_segment(broker: &Broker) {
    (0..6).for_each(|_| _ = broker.connect().ok(&Request::send("filler", 0, vec![b'x'; 3 << 20])));
}

#[test]
fn a_start_names_the_damage_and_the_way_out_and_that_way_works() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path();
    assert!(failure(log(path, &["repair"])).contains("holds no log"));
    let broker = Broker::start(path, &[]);
    let at = send_three(&broker);
    assert!(failure(log(path, &["repair"])).contains("a broker is running"));
    broker.stop(Signal::TERM);
    flip(&path.join(FIRST), at + 50);
    let refusal = failure(serve(kerolox(), path, &[]).output().unwrap());
    let frame = format!("{FIRST} is damaged: at position {}", at / 4096 * 4096);
    assert!(refusal.contains(&frame) && refusal.contains("kerolox log repair"), "{refusal}");

    let report: Value =
        serde_json::from_slice(&log(path, &["repair", "--dry-run", "--json"]).stdout).unwrap();
    let lost = report["lost_offsets"].as_array().unwrap().iter().find(|it| it["topic"] == "t");
    assert_eq!(
        lost,
        Some(&json!({ "topic": "t", "queue": 0, "first": 1, "last": 1, "is_precaution": false }))
    );
    assert!(!verify(path).0, "a dry run changes nothing");
    let said = String::from_utf8(log(path, &["repair"]).stdout).unwrap();
    assert!(said.contains(FIRST) && said.ends_with("The broker can start.\n"), "{said}");
    assert!(path.join(report["actions"][0]["kept_in"].as_str().unwrap()).exists() && verify(path).0);
    assert!(log(path, &["repair"]).stdout.starts_with(b"Nothing needs repair."));
    assert_eq!(Broker::start(path, &[]).stdout(&["consume", "t", "--from", "first", "--to-end"]), "a\nc\n");
}

#[test]
fn a_bit_that_flips_in_the_last_frame_after_a_kill_costs_one_message_and_no_offset_is_used_again() {
    let directory = tempfile::tempdir().unwrap();
    let (broker, mark) = (Broker::start(directory.path(), &[]), directory.path().join("mark"));
    broker.connect().ok(&Request::topic("t", 1));
    // The mark follows the log by up to a second, and the kill is to come within that time.
    let earlier_mark = fs::read(&mark).unwrap();
    let mut sent: Vec<_> = (0..50).map(|number| format!("message {number}.")).collect();
    broker.connect().ok(&Request::batch(
        "t",
        0,
        &sent.iter().map(|it| it.clone().into_bytes()).collect::<Vec<_>>(),
    ));
    drop(broker);
    fs::write(&mark, earlier_mark).unwrap();
    let segment = directory.path().join(FIRST);
    let at = memchr::memmem::find(&fs::read(&segment).unwrap(), sent.remove(20).as_bytes()).unwrap();
    flip(&segment, at as u64);

    let broker = Broker::start(directory.path(), &[]);
    assert_eq!(bodies(broker.connect().drain("t", 0, 0)), sent);
    broker.connect().ok(&Request::send("t", 0, "next"));
    assert_eq!(bodies(broker.connect().drain("t", 0, 50)), ["next"]);
    await_metric(&broker, "kerolox_damaged_files 1");
    assert!(broker.log().contains("offsets 20 to 20 of t queue 0"), "{}", broker.log());
}

#[test]
fn damage_shows_in_the_log_the_metrics_and_the_page() {
    let directory = tempfile::tempdir().unwrap();
    let broker = Broker::start(directory.path(), &[]);
    let at = send_three(&broker);
    fill_a_segment(&broker);
    eventually("a segment is archived", || directory.path().join("00000000000016777216.checkpoint").exists());
    broker.stop(Signal::TERM);
    flip(&directory.path().join(FIRST), at + 50);
    let broker = Broker::start(directory.path(), &[]);
    await_metric(&broker, "kerolox_damaged_files 0");
    broker.connect().refused(&Request::pull("t", 0, 1), 1, &format!("{FIRST} is damaged: at position {at}"));
    await_metric(&broker, "kerolox_damaged_files 1");
    assert!(
        get(&broker, "/").1.contains(&format!("{FIRST} is damaged")) && broker.log().contains("found damage")
    );
}

#[test]
fn group_members_mend_a_segment_a_tail_and_the_controllers_file() {
    let mut nodes = Nodes::formed();
    let primary = nodes.await_in_sync(3);
    send_three(nodes.node(primary));
    fill_a_segment(nodes.node(primary));
    let last = position(&nodes.node(primary).connect().ok(&Request::send("t", 0, "d")));
    let paths = [0, 1, 2].map(|index| nodes.directories[index].path().to_owned());
    eventually("all have archived", || {
        paths.iter().all(|it| it.join("00000000000016777216.checkpoint").exists())
    });

    let wrecked = (primary + 1) % 3;
    nodes.running[wrecked].take().unwrap().stop(Signal::TERM);
    flip(&paths[wrecked].join("00000000000016777216.log"), last % (16 << 20) + 50);
    flip(&paths[wrecked].join("raft"), 20);
    assert!(failure(log(&paths[wrecked], &["repair"])).contains("mends it from a peer"));
    nodes.start(wrecked, &[]);
    await_metric(nodes.node(wrecked), "kerolox_mended_files_total 2");
    nodes.await_in_sync(3);

    // Its successor has none of the messages in memory.
    nodes.running[primary].take().unwrap().stop(Signal::TERM);
    nodes.start(primary, &[]);
    let primary = nodes.await_in_sync(3);
    fs::remove_file(paths[primary].join(FIRST)).unwrap();
    nodes.node(primary).connect().refused(&Request::pull("t", 0, 1), 1, &format!("{FIRST} is damaged"));
    eventually("it is mended", || nodes.node(primary).log().contains("a damaged segment is whole again"));
    assert_eq!(bodies(nodes.node(primary).connect().drain("t", 0, 0)), ["a", "b", "c", "d"]);
}
