//! Retention for each topic and a tier in a directory, through the command line. `tests/cluster` has the test against S3.

use std::path::Path;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::http::await_answer;
use crate::support::link::{Link, Request, bodies};
use crate::support::process::{Broker, eventually, failure, kerolox, serve};

fn run(broker: &Broker, line: &str) -> String {
    broker.stdout(&Vec::from_iter(line.split(' ')))
}

fn url(directory: &Path) -> String {
    format!("file://{}", directory.display())
}

#[test]
fn a_cut_in_retention_says_what_it_drops_and_the_loss_is_counted() {
    let directory = tempfile::tempdir().unwrap();
    let broker = Broker::start(directory.path(), &[]);
    run(&broker, "topic create audit --retention 365d");
    run(&broker, "topic create t --queues 1");
    let mut link = broker.connect();
    (0..10).for_each(|_| _ = link.ok(&Request::send("t", 0, "m")));
    link.ok(&Request::commit("t", 0, 4));
    let described = run(&broker, "topic describe t");
    assert!(described.contains("Retention: 3d, the broker's"), "{described}");
    assert!(described.contains("Topic audit keeps the whole log on the disk for 365d"), "{described}");
    let again = broker.run(&["topic", "create", "audit", "--retention", "1h"], b"");
    assert!(failure(again).contains("with a retention of 365d"));

    eventually("the messages are a second old", || {
        let preview: Value =
            serde_json::from_str(&run(&broker, "topic update t --retention 1s --dry-run --json")).unwrap();
        preview["cut"] == json!({ "dropped": 10, "unread": { "g": 6 } })
    });
    assert_eq!(link.drain("t", 0, 0).len(), 10);
    let said = broker.run(&["topic", "update", "t", "--retention", "1s"], b"").stderr;
    assert!(String::from_utf8(said).unwrap().contains("Group g has not read 6 of them"));
    await_answer(
        &broker,
        "/metrics",
        200,
        r#"kerolox_group_expired_unread_messages_total{group="g",topic="t"} 6"#,
    );
    eventually("it is logged", || broker.log().contains("expired before the group read them"));
}

#[test]
fn a_broker_is_restored_from_its_tier_and_the_doctor_sees_a_lost_one() {
    let [first, second, tier] = [(); 3].map(|()| tempfile::tempdir().unwrap());
    let url = url(tier.path());
    let flags = ["--tier-url", &url, "--tier-interval", "1s", "--local-retention", "1s"];
    let restore = |more: &[&str]| {
        kerolox()
            .args(["log", "restore", "--from", &url, "--data-dir"])
            .arg(second.path())
            .args(more)
            .output()
            .unwrap()
    };
    assert!(failure(restore(&[])).contains("holds no backup"));
    let broker = Broker::start(first.path(), &flags);
    let sent = ["one", "two", "three"];
    sent.iter().for_each(|body| _ = broker.connect().ok(&Request::send("t", 0, *body)));
    let last_ms = broker.connect().status("t").queues[0].last_store_ms;
    eventually("the backup has them", || {
        serde_json::from_slice::<Value>(&restore(&["--dry-run", "--json"]).stdout)
            .is_ok_and(|it| it["newest_store_ms"] == json!(last_ms))
    });
    drop(broker);

    let said = String::from_utf8(restore(&[]).stdout).unwrap();
    assert!(
        said.contains("It has the messages up to 2") && said.contains("--broker-name broker-a"),
        "{said}"
    );
    assert!(failure(restore(&[])).contains("holds a log already"));
    let broker = Broker::start(second.path(), &flags);
    assert_eq!(bodies(broker.connect().drain("t", 0, 0)), sent);

    broker.stop(Signal::TERM);
    let other = tempfile::tempdir().unwrap();
    let broker = Broker::start(second.path(), &["--tier-url", &self::url(other.path())]);
    await_answer(&broker, "/metrics", 200, r#"kerolox_tier_problem{kind="tier_upload_failed"} 1"#);
    let mut doctor = kerolox();
    doctor.args(["doctor", "--data-dir"]).arg(second.path());
    doctor.env("KEROLOX_TIER_URL", self::url(other.path())).env("KEROLOX_LISTEN", &broker.address);
    let said = String::from_utf8(doctor.output().unwrap().stdout).unwrap();
    assert!(
        said.contains("took a write, a read") && said.contains("the one that this log has had"),
        "{said}"
    );
}

#[test]
fn a_tier_that_cannot_work_stops_the_start_with_the_reason() {
    let directory = tempfile::tempdir().unwrap();
    for (flags, cause) in [
        (["--tier-url", "bucket/prefix"], "expected s3://BUCKET/PREFIX"),
        (["--tier-url", "https://storage.test/bucket"], "AWS_ENDPOINT_URL"),
        (["--tier-url", "file://relative"], "file:///DIRECTORY"),
        (["--tier-url", &url(&directory.path().join("not mounted"))], "no such directory"),
        (["--local-retention", "1h"], "need --tier-url"),
    ] {
        let error = failure(serve(kerolox(), directory.path(), &flags).output().unwrap());
        assert!(error.contains(cause), "{error}");
    }
}
