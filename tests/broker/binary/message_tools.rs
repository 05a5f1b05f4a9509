//! `kerolox message` and `kerolox dlq`.

use kerolox::internals::wire::request;
use serde_json::{Value, json};

use super::send_files::json_lines;
use crate::support::link::{Link, Request, position};
use crate::support::process::{Broker, failure};

fn json_of(broker: &Broker, args: &[&str]) -> Vec<Value> {
    json_lines(&broker.stdout(&[args, &["--json"]].concat()))
}

fn kill_letter(link: &mut impl Link, body: &str) {
    let sent = link.ok(&Request::send("t", 0, body).tagged("x"));
    link.ok(&Request::send_back(position(&sent)).with("delayLevel", -1));
}

#[test]
fn a_message_is_found_by_id_offset_id_and_key_and_its_text_is_escaped() {
    let directory = tempfile::tempdir().unwrap();
    let broker = Broker::start(directory.path(), &[]);
    let sent = json_of(&broker, &["send", "t", "\u{1b}[2Jनमस्ते", "--key", "k", "--key", "both"]).remove(0);
    broker.stdout(&["send", "u", "other", "--key", "both"]);
    for wanted in [sent["id"].as_str().unwrap(), sent["offset_id"].as_str().unwrap(), "k"] {
        let found = json_of(&broker, &["message", wanted]);
        assert_eq!((found.len(), &found[0]["id"], &found[0]["topic"]), (1, &sent["id"], &json!("t")));
    }
    assert_eq!(json_of(&broker, &["message", "both"]).len(), 2);
    assert_eq!(json_of(&broker, &["message", "both", "--topic", "u"])[0]["body"], "other");
    assert!(broker.stdout(&["message", "k"]).ends_with("\n\\u{1b}[2Jनमस्ते\n"));
    assert!(failure(broker.run(&["message", "K"], b"")).contains("no message has the id or key \"K\""));
}

#[test]
fn dead_letters_go_back_to_their_group_alone_and_only_once() {
    let directory = tempfile::tempdir().unwrap();
    let broker = Broker::start(directory.path(), &[]);
    assert!(failure(broker.run(&["dlq", "list", "g"], b"")).contains("kerolox group list"));
    ["a\u{7}", "b", "c"].iter().for_each(|body| kill_letter(&mut broker.connect(), body));
    let letters = json_of(&broker, &["dlq", "list", "g"]);
    assert!(broker.stdout(&["dlq", "list", "g"]).contains("a\\u{7}\n"));
    assert_eq!(
        json_of(&broker, &["dlq", "resend", "g", "--count", "1"]),
        [json!({ "group": "g", "resent": 1, "left": 2 })]
    );

    drop(broker);
    let broker = Broker::start(directory.path(), &[]);
    let listed = json_of(&broker, &["dlq", "list", "g", "--all"]);
    assert_eq!(listed.iter().map(|it| &it["resent"]).collect::<Vec<_>>(), [true, false, false]);
    for resent in [2, 0] {
        assert_eq!(json_of(&broker, &["dlq", "resend", "g"])[0]["resent"], resent);
    }
    let retries = json_of(&broker, &["consume", "%RETRY%g", "--to-end"]);
    let seen = |it: &Value| json!([it["id"], it["body"], it["tag"], it["properties"]["RETRY_TOPIC"]]);
    assert_eq!(retries.iter().map(seen).collect::<Vec<_>>(), letters.iter().map(seen).collect::<Vec<_>>());
    assert_eq!([&letters[0]["retries"], &retries[0]["retries"]], [1, 0]);
    assert_eq!(broker.stdout(&["consume", "t", "--to-end"]).lines().count(), 3);

    broker.stdout(&["dlq", "resend", "g", "--all", "--to-original-topic"]);
    assert_eq!(broker.stdout(&["consume", "t", "--to-end"]).lines().count(), 6);
}

#[test]
fn a_group_that_holds_locks_is_explained_and_keeps_its_dead_letters() {
    let directory = tempfile::tempdir().unwrap();
    let broker = Broker::start(directory.path(), &[]);
    let mut link = broker.connect();
    ["a", "b"].iter().for_each(|body| kill_letter(&mut link, body));
    link.ok(&Request::heartbeat("c", "g", "t", |_| {}));
    link.ok(&Request::lock(request::LOCK_QUEUES, "c", "g", "t", 0));
    let error = failure(broker.run(&["dlq", "resend", "g"], b""));
    assert!(error.contains("0 of 2") && error.contains("holds queue locks"), "{error}");
    let letters = json_of(&broker, &["dlq", "list", "g"]);
    assert_eq!(letters.iter().map(|it| &it["body"]).collect::<Vec<_>>(), ["b", "a"]);
}
