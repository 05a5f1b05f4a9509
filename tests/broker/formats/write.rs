//! Writes the directories of a new format version. A simulated broker has segments small enough to commit.

use std::fs;
use std::path::Path;
use std::time::Duration;

use kerolox::internals::log::{Builder, FORMAT_VERSION, Stamp, files, recovery};
use kerolox::internals::runtime::Disk;
use kerolox::internals::wire::request;
use rustix::process::Signal;

use super::{MEMBER, command, folder};
use crate::simulated::tier::give_tier;
use crate::support::accounts::guard;
use crate::support::faulty_store::FaultyStore;
use crate::support::link::{Link, Request, position};
use crate::support::process::{Broker, Socket, eventually, kerolox};
use crate::support::simulation::{SEGMENT_BYTES, Simulation};

const SECOND: Duration = Duration::from_secs(1);
/// In the past for any reader, so that the pending timer is due.
const WALL_MS: i64 = 1_700_000_000_000;

pub fn bulk(offset: u64) -> Vec<u8> {
    vec![offset as u8; 20_000]
}

#[test]
#[ignore = "run it once for each new format version"]
fn the_directories_of_this_version() {
    assert!(!folder(FORMAT_VERSION, "").exists(), "a version's directories never change");
    save(&standalone(), &folder(FORMAT_VERSION, "standalone"));

    repaired(&folder(FORMAT_VERSION, "repaired"));

    let (directory, empty) = (folder(FORMAT_VERSION, "member"), started());
    empty.advance(SECOND);
    save(&empty, &directory);
    let broker = Broker::spawn(command(&directory, &[&MEMBER[..], &["--relay-grace", "0s"]].concat()));
    eventually("it leads", || broker.run(&["topic", "create", "t", "--queues", "1"], b"").status.success());
    broker.connect().ok(&Request::send("t", 0, "in a cluster"));
    broker.stop(Signal::TERM);
    // As if it had been stopped in a truncation, of nothing but spare space.
    let end = super::frames(&super::read(&directory)).last().unwrap().header.end();
    recovery::intend_truncation(&empty.disk(), end, end + 4096).unwrap();
    fs::write(directory.join(files::INTENT), content(&empty, files::INTENT)).unwrap();
}

#[test]
#[ignore = "run it once, when format level 2 is released"]
fn the_directory_of_level_2() {
    let directory = folder(FORMAT_VERSION, "level-2");
    assert!(!directory.exists(), "a level's directory never changes");
    let simulation = started_as_a_copy();
    let [mut link, mut other] = [(); 2].map(|()| simulation.connect_as("root"));
    let wanting = |tag: &str| {
        Request::heartbeat(tag, "mixed", "t", |it| {
            let retries = serde_json::json!({ "topic": "%RETRY%mixed", "subVersion": 1 });
            it["subscriptionDataSet"] =
                serde_json::json!([{ "topic": "t", "subString": tag, "subVersion": 1 }, retries]);
        })
    };
    other.ok(&wanting("b"));
    let requests = [
        Request::send("t", 0, "a").tagged("a").with("ns", "alpha"),
        Request::send("t", 0, "b").tagged("b"),
        Request::heartbeat("c", "late", "t", |_| {}),
        Request::send("t", 0, "c").tagged("c"),
        Request::send("t", 1, "a timer").after_ms(3_600_000),
        wanting("a"),
        Request::commit("t", 0, 3),
        Request::reset("t", 0),
        Request::consume_mode("t", "POP"),
        Request::new(request::UPDATE_GROUP).body(
            r#"{"groupName":"patient","groupRetryPolicy":{"type":"EXPONENTIAL","exponentialRetryPolicy":{"initial":7}}}"#,
        ),
        Request::pop(1000).with("consumerGroup", "leasing").with("queueId", 0),
    ];
    requests.iter().for_each(|request| _ = link.ok(request));
    link.ok(&Request::new(request::UPDATE_BROKER_CONFIG).body("retentionBytes=1000000000"));
    link.ok(&Request::tenant("till", serde_json::json!({ "pending": 1, "topics": 1 })));
    simulation
        .connect_as("till")
        .ok(&Request::send("tills", 0, "a charged timer").after_ms(366 * 86_400_000));
    simulation.world().now.wall_ms += 60_000;
    simulation.advance(3 * SECOND);
    save(&simulation, &directory);

    // Only a whole node has a name server, so the file of its values comes from another directory.
    let scratch = tempfile::tempdir().unwrap();
    let broker = Broker::start(scratch.path(), &[]);
    let value = Request::new(request::PUT_VALUE).with("namespace", "n").with("key", "k").with("value", "v");
    Socket::to(&broker.name_server).ok(&value);
    fs::copy(scratch.path().join("values"), directory.join("values")).unwrap();
}

#[test]
#[ignore = "run it once, when format level 2 is released"]
fn the_directory_with_a_tier() {
    let (directory, objects) = (folder(FORMAT_VERSION, "tiered"), folder(FORMAT_VERSION, "tier"));
    assert!(!directory.exists() && !objects.exists(), "a level's directory never changes");
    let (simulation, store) = (Simulation::new(1), FaultyStore::default());
    simulation.world().now.wall_ms = WALL_MS;
    give_tier(&simulation, &store);
    simulation.start().unwrap();
    let mut link = simulation.connect();
    link.ok(&Request::topic("audit", 1).with("attributes", "+reserve.time=876000"));
    link.ok(&Request::send("audit", 0, "old").property("KEYS", "entry-1"));
    link.ok(&Request::send("audit", 0, "a timer").after_ms(3_600_000));
    for offset in 0..12 {
        link.ok(&Request::send("bulk", 0, bulk(offset)));
        simulation.advance(SECOND);
    }
    simulation.advance(60 * SECOND);
    assert!(simulation.log().start.get().0 > 0, "the first segment is only in the tier");
    save(&simulation, &directory);
    for (name, (bytes, _)) in &store.state().objects {
        fs::create_dir_all(objects.join(name).parent().unwrap()).unwrap();
        fs::write(objects.join(name), bytes).unwrap();
    }
}

/// A guarded broker that has taken over from RocketMQ, with two of its messages in queue 2 of topic `t`.
fn started_as_a_copy() -> Simulation {
    let simulation = Simulation::new(1);
    simulation.world().now.wall_ms = WALL_MS;
    simulation.world().settings.awaits_cut_over = true;
    guard(&mut simulation.world().settings);
    simulation.start().unwrap();
    let step = |from, to| Request::step(from, to, serde_json::json!([]));
    let mut link = simulation.connect_as("root");
    for request in [
        step(None, "copying"),
        Request::topic("t", 4),
        Request::import(2, 70..70),
        Request::import(2, 70..72),
        step(Some("copying"), "serving"),
    ] {
        link.ok(&request);
    }
    simulation
}

fn repaired(directory: &Path) {
    let simulation = started();
    let mut link = simulation.connect();
    link.ok(&Request::topic("t", 1));
    let first = position(&link.ok(&Request::send("t", 0, "before")));
    link.ok(&Request::batch("t", 0, &["lost to damage".into(), "after".into()]));
    (0..4).for_each(|offset| _ = link.ok(&Request::send("bulk", 0, bulk(offset))));
    simulation.advance(2 * SECOND);
    simulation.disk().tamper(&simulation.files(".log")[0], |bytes| bytes[first as usize + 4096 + 100] ^= 1);
    save(&simulation, directory);
    assert!(kerolox().args(["log", "repair", "--data-dir"]).arg(directory).status().unwrap().success());
}

fn started() -> Simulation {
    let simulation = Simulation::new(1);
    simulation.world().now.wall_ms = WALL_MS;
    simulation.start().unwrap();
    simulation
}

fn standalone() -> Simulation {
    let simulation = started();
    let mut sent = 0..;
    let mut send_bulk = |count| {
        let mut link = simulation.connect();
        sent.by_ref().take(count).for_each(|offset| _ = link.ok(&Request::send("bulk", 0, bulk(offset))));
    };
    send_bulk(12);
    simulation.world().settings.log.retention_bytes = Some(2 * SEGMENT_BYTES as u64);
    simulation.restart();
    simulation.advance(2 * SECOND);
    simulation.world().settings.log.retention_bytes = None;
    leave_a_torn_tail(&simulation);

    let mut link = simulation.connect();
    let delete_group = Request::new(request::DELETE_GROUP).with("groupName", "h").with("cleanOffset", true);
    let requests = [
        Request::topic("orders", 2).with("order", true),
        Request::send("orders", 0, "first")
            .tagged("new")
            .property("KEYS", "order-1")
            .property("colour", "grün"),
        Request::batch("orders", 0, &["one of a batch".into(), "two of a batch".into()]),
        Request::heartbeat("c", "g", "orders", |_| {}),
        Request::new(request::UPDATE_GROUP).body(r#"{"groupName":"g","retryMaxTimes":3}"#),
        Request::commit("orders", 0, 2),
        Request::heartbeat("d", "h", "orders", |_| {}),
        Request::commit("orders", 0, 1).with("consumerGroup", "h"),
        Request::new(request::UNREGISTER_CLIENT).with("clientID", "d").with("consumerGroup", "h"),
        delete_group,
        Request::send("deleted", 0, "gone"),
        Request::delete_topic("deleted"),
        Request::topic("shrunk", 2),
        Request::send("shrunk", 1, "on a closed queue"),
        Request::resize("shrunk", 1),
        Request::ordered_topic("ordered", 1, 4),
        Request::send("ordered", 1, "slot 1 of one"),
        Request::resize("ordered", 2),
        Request::send("later", 0, "released").after_ms(1000),
        Request::send("later", 0, "pending timer").after_ms(3_600_000),
        Request::send("later", 0, "pending half").half(),
        Request::producer_heartbeat("p"),
    ];
    requests.iter().for_each(|request| _ = link.ok(request));
    simulation.advance(20 * SECOND);
    link.ok(&Request::send("ordered", 1, "slot 1 of two"));
    for (body, outcome) in [("committed", 8), ("rolled back", 12)] {
        let id = position(&link.ok(&Request::send("later", 0, body).half()));
        link.ok(&Request::verdict(id, outcome));
    }
    link.ok(&Request::lock(request::LOCK_QUEUES, "c", "g", "orders", 0));
    send_bulk(4);
    link.ok(&Request::send("orders", 0, "last"));
    simulation.advance(2 * SECOND);
    simulation
}

/// The restart saves it in a `.cut` file.
fn leave_a_torn_tail(simulation: &Simulation) {
    let log = simulation.world().engine.as_ref().unwrap().shared.log.clone();
    let (durable, position) = (log.durable.get(), log.durable.get() + 4096);
    let frame = Builder::new(log.geometry, Stamp { position, epoch: log.epoch(), durable }, 0).finish();
    let segment = log.geometry.segment(position);
    log.disk.write(&log.writable(segment), segment.offset_of(position), &frame.bytes).unwrap();
    simulation.kill();
    simulation.start().unwrap();
}

fn save(simulation: &Simulation, directory: &Path) {
    fs::create_dir_all(directory).unwrap();
    fs::write(directory.join("lock"), "").unwrap();
    for name in simulation.files("") {
        fs::write(directory.join(&name), content(simulation, &name)).unwrap();
    }
}

fn content(simulation: &Simulation, name: &str) -> bytes::Bytes {
    let disk = simulation.disk();
    let file = disk.open(name).unwrap();
    disk.read(&file, 0, disk.size(&file).unwrap() as usize).unwrap()
}
