//! The HTTP port, `kerolox health`, `kerolox latency` and the logs.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use serde_json::Value;

use super::nodes::Nodes;
use crate::support::http::get;
use crate::support::link::{Link, Request};
use crate::support::process::{Broker, eventually, failure, kerolox};

const HOSTILE: &str = "<script>alert(1)</script>\"} 1\nkerolox_forged 1\\";

/// Returns the metrics once they have all these lines.
#[track_caller]
fn await_metrics(broker: &Broker, lines: &[&str]) -> String {
    let mut text = String::new();
    for wanted in lines {
        eventually(wanted, || {
            text = get(broker, "/metrics").1;
            text.lines().any(|line| line.strip_suffix(".0").unwrap_or(line) == *wanted)
        });
    }
    text
}

#[test]
fn health_figures_and_latencies_are_true_and_a_hostile_client_id_stays_text() {
    let directory = tempfile::tempdir().unwrap();
    let broker = Broker::start(directory.path(), &["--shards", "2", "--log-format", "json"]);
    for (path, status) in [("/healthz", 200), ("/readyz", 200), ("/", 200), ("/other", 404)] {
        assert_eq!(get(&broker, path).0, status, "{path}");
    }
    let (mut link, mut twin) = (broker.connect(), broker.connect());
    (0..20).for_each(|queue| _ = link.ok(&Request::send("t", queue, "m")));
    link.ok(&Request::send("t", 0, "m").after_ms(600_000));
    link.ok(&Request::commit("t", 1, 3));
    link.ok(&Request::pull("t", 1, 3));
    [&mut link, &mut twin]
        .into_iter()
        .for_each(|link| _ = link.ok(&Request::heartbeat(HOSTILE, "g", "t", |_| {})));

    let metrics = await_metrics(
        &broker,
        &[
            "kerolox_messages_stored_total 20",
            "kerolox_messages_pulled_total 2",
            r#"kerolox_cache_served_messages_total{cache="tail"} 2"#,
            r#"kerolox_pending_messages{kind="timer"} 1"#,
            r#"kerolox_topic_retained_messages{topic="t"} 20"#,
            r#"kerolox_group_lag_messages{group="g",topic="t"} 17"#,
            r#"kerolox_group_member{group="g",client_id="<script>alert(1)</script>\"} 1\nkerolox_forged 1\\"} 1"#,
            r#"kerolox_group_fault{group="g",kind="shared_client_id"} 1"#,
            r#"kerolox_stage_seconds_count{request="send",stage="sync"} 21"#,
            r#"kerolox_stage_seconds_count{request="pull",stage="total"} 1"#,
        ],
    );
    assert!(!metrics.contains("\nkerolox_forged"));
    let page = get(&broker, "/group?name=g").1;
    assert!(page.contains("&lt;script&gt;alert(1)") && !page.contains("<script"));
    let lines: Vec<Value> = broker.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(lines.iter().any(|line| line["level"] == "WARN" && line["group"] == "g"), "{lines:?}");

    link.ok(&Request::send("t", 0, "m"));
    let latency = |more: &[&str]| broker.stdout(&[&["latency", "--once", "--window", "1m"], more].concat());
    eventually("the send is timed", || latency(&[]).contains("<- slowest at p99"));
    let report: Value = serde_json::from_str(&latency(&["--json"])).unwrap();
    let stages =
        report["brokers"][0]["stages"].as_array().unwrap().iter().filter(|it| it["request"] == "send");
    assert_eq!(
        stages.map(|it| &it["stage"]).collect::<Vec<_>>(),
        ["decode", "hop", "seal", "write", "sync", "answer", "total"]
    );
}

#[test]
fn every_node_shows_the_replication() {
    let nodes = Nodes::formed();
    let primary = nodes.await_in_sync(3);
    let replica = (primary + 1) % 3;
    nodes.node(primary).connect().ok(&Request::send("t", 0, "m"));
    let in_sync =
        format!(r#"kerolox_replication_in_sync{{broker="broker-a",peer="{}"}} 1"#, nodes.peer(replica));
    await_metrics(nodes.node(replica), &["kerolox_primary 0", "kerolox_controller_has_quorum 1", &in_sync]);
    assert!(get(nodes.node(replica), "/cluster").1.contains(&nodes.peer(primary)));
    let timed = r#"kerolox_stage_seconds_count{request="send",stage="replica"} 1"#;
    await_metrics(nodes.node(primary), &["kerolox_primary 1", &in_sync, timed]);
}

#[test]
fn the_health_command_finds_the_port_as_serve_does_and_fails_with_the_cause() {
    let directory = tempfile::tempdir().unwrap();
    let broker = Broker::start(directory.path(), &[]);
    let health = |listen: &str, args: &[&str]| {
        kerolox().arg("health").args(args).env("KEROLOX_HTTP_LISTEN", listen).output().unwrap()
    };
    assert_eq!(health(&broker.http.replace("127.0.0.1", "0.0.0.0"), &[]).stdout, b"ok\n");
    let ready = health("off", &["--ready", "--json", "--http", &broker.http]);
    assert!(ready.status.success());
    assert_eq!(serde_json::from_slice::<Value>(&ready.stdout).unwrap()["status"], 200);
    assert!(failure(health("off", &[])).contains("--http-listen is off"));

    let port = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = port.local_addr().unwrap().to_string();
    let cases = [
        ("HTTP/1.0 503 Service Unavailable\r\n\r\nnot in sync\n", "/readyz answers 503: not in sync"),
        ("hello", "not HTTP"),
    ];
    std::thread::spawn(move || {
        for (response, _) in cases {
            let (mut stream, _) = port.accept().unwrap();
            BufReader::new(&stream).lines().find(|line| line.as_ref().unwrap().is_empty());
            stream.write_all(response.as_bytes()).unwrap();
        }
    });
    for (_, error) in cases {
        assert!(failure(health(&address, &["--ready"])).contains(error), "{error}");
    }
}
