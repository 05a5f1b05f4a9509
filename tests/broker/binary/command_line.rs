use serde_json::{Value, json};

use crate::support::link::{Link, Request};
use crate::support::process::{Broker, failure};

fn json_of(broker: &Broker, args: &[&str]) -> Value {
    serde_json::from_str(&broker.stdout(&[args, &["--json"]].concat())).unwrap()
}

#[test]
fn a_topic_is_created_listed_filled_described_read_and_deleted() {
    let directory = tempfile::tempdir().unwrap();
    let broker = Broker::start(directory.path(), &[]);
    broker.stdout(&["topic", "create", "orders", "--queues", "2"]);
    assert!(
        failure(broker.run(&["topic", "create", "orders"], b"")).contains("exists already, with 2 queues")
    );
    assert_eq!(
        json_of(&broker, &["topic", "list"]),
        json!([{ "topic": "orders", "queues": 2, "brokers": ["broker-a"] }])
    );

    let sent = json_of(&broker, &["send", "orders", "héllo", "--queue", "1", "--tag", "a", "--key", "k"]);
    broker.stdout(&["send", "orders", "other", "--queue", "1"]);
    let queues = json_of(&broker, &["topic", "describe", "orders"])["brokers"][0]["queues"].take();
    assert_eq!([&queues[0]["max_offset"], &queues[1]["max_offset"]], [0, 2]);
    let read = json_of(&broker, &["consume", "orders", "--tag", "a", "--count", "1"]);
    assert_eq!(
        [&read["id"], &read["body"], &read["properties"]["KEYS"]],
        [&sent["id"], &json!("héllo"), &json!("k")]
    );
    assert_eq!(broker.stdout(&["consume", "orders", "--to-end"]), "héllo\nother\n");
    assert_eq!(broker.stdout(&["consume", "orders", "--to-end", "--from", "last"]), "");

    broker.stdout(&["topic", "delete", "orders"]);
    for command in
        [&["topic", "describe", "orders"][..], &["topic", "delete", "orders"], &["consume", "orders"]]
    {
        assert!(failure(broker.run(command, b"")).contains("does not exist"));
    }
    assert!(failure(broker.run(&["topic", "create", "a/b"], b"")).contains("illegal character"));
}

#[test]
fn lines_are_sent_as_people_save_them() {
    let directory = tempfile::tempdir().unwrap();
    let broker = Broker::start(directory.path(), &[]);
    assert!(broker.run(&["send", "t"], b"\xEF\xBB\xBFone\r\n\r\n  \n two\nthree").status.success());
    assert!(failure(broker.run(&["send", "t"], b"\xFF\xFEa\0")).contains("UTF-16"));
    let long = [&b"\n"[..], &vec![b'x'; (4 << 20) + 1]].concat();
    assert!(failure(broker.run(&["send", "t"], &long)).contains("line 2"));
    assert_eq!(broker.stdout(&["consume", "t", "--to-end"]), "one\n two\nthree\n");
}

#[test]
fn compressed_and_binary_bodies_are_shown_as_they_were_produced() {
    let directory = tempfile::tempdir().unwrap();
    let broker = Broker::start(directory.path(), &[]);
    let mut zlib = flate2::write::ZlibEncoder::new(Vec::new(), flate2::Compression::default());
    std::io::Write::write_all(&mut zlib, b"\xFF\x00").unwrap();
    broker.connect().ok(&Request::send("t", 0, zlib.finish().unwrap()).with("f", 0x301));
    assert_eq!(json_of(&broker, &["consume", "t", "--to-end"])["body_base64"], "/wA=");
}

#[test]
fn bench_reports_what_the_queues_received() {
    let directory = tempfile::tempdir().unwrap();
    let broker = Broker::start(directory.path(), &[]);
    let report = json_of(
        &broker,
        &["bench", "--in-flight", "10", "--size", "10", "--warm-up", "0s", "--duration", "1s"],
    );
    let queues = json_of(&broker, &["topic", "describe", "kerolox-bench"])["brokers"][0]["queues"].take();
    let stored: u64 =
        queues.as_array().unwrap().iter().map(|queue| queue["max_offset"].as_u64().unwrap()).sum();
    assert_eq!(
        (&report["errors"], stored - report["messages"].as_u64().unwrap()),
        (&json!(0), 10),
        "{report}"
    );
}

#[test]
fn an_unreachable_name_server_is_named_and_the_next_one_is_tried() {
    let directory = tempfile::tempdir().unwrap();
    let broker = Broker::start(directory.path(), &[]);
    // Bound and never listening, so that nobody else can have the port.
    let closed = tokio::net::TcpSocket::new_v4().unwrap();
    closed.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let nobody = closed.local_addr().unwrap().to_string();
    let error = failure(broker.run(&["topic", "list", "--namesrv", &nobody], b""));
    assert!(error.contains(&nobody) && error.contains("kerolox serve"), "{error}");
    assert_eq!(
        json_of(&broker, &["topic", "list", "--namesrv", &format!("{nobody};{}", broker.name_server)]),
        json!([])
    );
}

#[test]
fn a_resize_is_followed_described_and_forced() {
    let directory = tempfile::tempdir().unwrap();
    let broker = Broker::start(directory.path(), &["--resize-grace", "0s"]);
    broker.stdout(&["topic", "create", "t", "--queues", "1"]);
    assert_eq!(
        broker.stdout(&["topic", "resize", "t", "--queues", "3", "--wait"]),
        "Topic t has 3 queues.\n"
    );
    let mut members = ["a", "b"].map(|client| (broker.connect(), client));
    for (link, client) in &mut members {
        link.ok(&Request::heartbeat(client, "g", "t", |_| {}));
        link.ok(&Request::lock(kerolox::internals::wire::request::LOCK_QUEUES, client, "g", "t", 0));
        link.ok(&Request::send("t", 2, "unread"));
    }

    let warnings =
        String::from_utf8(broker.run(&["topic", "resize", "t", "--queues", "1"], b"").stderr).unwrap();
    assert!(warnings.contains("group g is orderly, but topic t was not created --ordered"), "{warnings}");
    let described = broker.stdout(&["topic", "describe", "t"]);
    for part in [
        "3 read and 1 write queues",
        "Phase: draining",
        "group g has 2 messages to go",
        "2 members for 1 queue",
    ] {
        assert!(described.contains(part), "{described}");
    }
    let forced = broker.run(&["topic", "resize", "t", "--queues", "1", "--force"], b"");
    assert!(String::from_utf8(forced.stderr).unwrap().contains("group g gives up 2 messages"));
    let status = json_of(&broker, &["topic", "describe", "t"])["brokers"][0].take();
    assert_eq!([&status["phase"], &status["queues"][2]["state"]], ["steady", "retired"]);

    broker.stdout(&["topic", "create", "o", "--ordered", "--slots", "16"]);
    let faults = [
        ("t", "0", "1 to 65536"),
        ("t", "-2", "is -2"),
        ("o", "17", "16 slots"),
        ("none", "2", "does not exist"),
    ];
    for (topic, queues, cause) in faults {
        assert!(failure(broker.run(&["topic", "resize", topic, "--queues", queues], b"")).contains(cause));
    }
    assert!(
        failure(broker.run(&["topic", "create", "t", "--queues", "1", "--ordered"], b""))
            .contains("is not ordered")
    );
}
