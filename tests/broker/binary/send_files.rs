//! `kerolox send` on files and JSON Lines, and `kerolox consume` with a filter.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use serde_json::{Value, json};

use crate::support::process::{Broker, failure, kerolox};

pub fn json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn a_large_file_keeps_its_order_and_each_receipt_names_its_line() {
    let directory = tempfile::tempdir().unwrap();
    let broker = Broker::start(directory.path(), &["--shards", "2"]);
    let (file, lines) =
        (directory.path().join("in.txt"), (0..5000).map(|n| format!("{n:0200}\n")).collect::<String>());
    std::fs::write(&file, format!("\n{lines}")).unwrap();
    let receipts = json_lines(&broker.stdout(&["send", "t", "--file", file.to_str().unwrap(), "--json"]));
    assert_eq!(receipts.len(), 5000);
    assert!(receipts.iter().enumerate().all(|(n, it)| it["offset"] == n && it["line"] == n + 2));
    assert!(broker.stdout(&["consume", "t", "--to-end"]) == lines);
}

#[test]
fn json_lines_carry_labels_and_what_consume_prints_can_be_sent_again() {
    let directory = tempfile::tempdir().unwrap();
    let broker = Broker::start(directory.path(), &[]);
    let input = "\u{FEFF}{\"body\":\"a\\nb\",\"tag\":\"x\",\"keys\":[\"k\",7],\"properties\":{\"amount\":120}}\r\n\r\n\
        {\"body_base64\":\"/wA=\",\"tag\":null}\r\n{\"body\":\"soon\",\"delay\":\"1ms\"}\r\n{\"body\":\"late\",\"delay\":\"30days\"}";
    let flags = ["--format", "jsonl", "--tag", "usual", "--property", "amount=5"];
    assert!(broker.run(&[&["send", "t"], &flags[..]].concat(), input.as_bytes()).status.success());
    let saved = broker.stdout(&["consume", "t", "--count", "3", "--json"]);
    let copied = broker.run(&["send", "copy", "--format", "jsonl", "--quiet"], saved.as_bytes());
    assert_eq!(copied.stdout, b"Sent 3 messages to copy.\n");

    let copies = json_lines(&broker.stdout(&["consume", "copy", "--to-end", "--json"]));
    let seen: Vec<_> =
        copies.iter().map(|it| json!([it["body"], it["body_base64"], it["tag"], it["keys"]])).collect();
    let expected = [
        json!(["a\nb", null, "x", ["k", "7"]]),
        json!([null, "/wA=", "usual", []]),
        json!(["soon", null, "usual", []]),
    ];
    assert_eq!(seen, expected);
    assert!(
        copies[2]["properties"].get("TIMER_DELAY_MS").is_none()
            && !saved.contains(copies[0]["id"].as_str().unwrap())
    );
    assert_eq!(broker.stdout(&["consume", "copy", "--to-end", "--sql", "amount > 100"]), "a\nb\n");
    assert!(!broker.stdout(&["consume", "t", "--to-end", "--json"]).contains("late"));
    assert!(failure(broker.run(&["consume", "t", "--sql", "amount >"], b"")).contains("A filter looks like"));
}

#[test]
fn a_bad_line_is_named_and_only_those_before_it_are_sent() {
    let directory = tempfile::tempdir().unwrap();
    let broker = Broker::start(directory.path(), &[]);
    let faults: [(&[u8], _); 9] = [
        (br#"{"body":"a",}"#, "column 13"),
        (br#"{"bdoy":"a"}"#, "unknown field \"bdoy\""),
        (br#"{"body":"a","body":"b"}"#, "duplicate field"),
        (br#"{"body":{}}"#, "must be a string"),
        (br#"{"body":"a","delay":5}"#, "with its unit"),
        (br#"{"body":"a","delay":"2years"}"#, "366 days"),
        (br#"{"body":"a","deliver_at":"2030-01-01 00:00:00"}"#, "with its zone"),
        (br#"{"body":"a","properties":{"TRAN_MSG":true}}"#, "cannot be set"),
        (b"{\"body\":\"caf\xE9\"}", "not UTF-8"),
    ];
    for (line, cause) in faults {
        let input = [b"{\"body\":\"before\"}\n\n", line, b"\n{\"body\":\"after\"}\n"].concat();
        let error = failure(broker.run(&["send", "t", "--format", "jsonl"], &input));
        assert!(error.starts_with("Line 1: sent.\nLines from 2 on: not sent.\nerror: line 3: "), "{error}");
        assert!(error.contains(cause), "{error}");
    }
    assert!(failure(broker.run(&["send", "t"], b"one\rtwo\r")).contains("CR alone"));
    assert_eq!(broker.stdout(&["consume", "t", "--to-end"]), "before\n".repeat(faults.len()));
}

#[test]
fn a_line_goes_as_soon_as_it_comes_and_a_lost_broker_is_reported_by_line() {
    let directory = tempfile::tempdir().unwrap();
    let broker = Broker::start(directory.path(), &[]);
    let mut command = kerolox();
    command.args(["send", "t", "--namesrv", &broker.name_server]);
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut input = child.stdin.take().unwrap();
    input.write_all(b"one\ntwo\n").unwrap();
    assert_eq!(BufReader::new(child.stdout.as_mut().unwrap()).lines().take(2).count(), 2);
    drop(broker);
    input.write_all(b"three\n").unwrap();
    let error = failure(child.wait_with_output().unwrap());
    assert!(error.starts_with("Lines 1 to 2: sent.\n") && error.contains("on: not sent."), "{error}");
}
