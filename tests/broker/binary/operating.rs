//! The commands with which an operator changes a running broker, and the questions that they ask first.

use std::fs::File;
use std::io::{Read, Write};

use rustix::pty::{OpenptFlags, grantpt, openpt, ptsname, unlockpt};
use serde_json::{Value, json};

use super::send_files::json_lines;
use crate::support::link::{Link, Request, decoded, position};
use crate::support::process::{Broker, failure, kerolox, serve};

fn json_of(broker: &Broker, line: &str) -> Value {
    json_lines(&broker.stdout(&Vec::from_iter(line.split(' ').chain(["--json"])))).remove(0)
}

/// Runs a command on a terminal at which somebody types `answer`. Returns whether it succeeded, and what it showed.
fn on_terminal(broker: &Broker, line: &str, answer: &str) -> (bool, String) {
    let terminal = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
    grantpt(&terminal).and_then(|()| unlockpt(&terminal)).unwrap();
    let path = ptsname(&terminal, Vec::new()).unwrap().into_string().unwrap();
    let open = || File::options().read(true).write(true).open(&path).unwrap();
    let mut command = kerolox();
    command
        .args(line.split(' '))
        .args(["-n", &broker.name_server])
        .stdin(open())
        .stdout(open())
        .stderr(open());
    let mut child = command.spawn().unwrap();
    drop(command);

    let (mut terminal, mut shown) = (File::from(terminal), Vec::new());
    terminal.write_all(answer.as_bytes()).unwrap();
    // The read ends with an error once the command has closed its side.
    let _ = terminal.read_to_end(&mut shown);
    (child.wait().unwrap().success(), String::from_utf8(shown).unwrap())
}

#[test]
fn a_deletion_on_a_terminal_says_what_it_destroys_and_asks() {
    let directory = tempfile::tempdir().unwrap();
    let broker = Broker::start(directory.path(), &[]);
    let mut link = broker.connect();
    let sent = ["a", "b", "c"].map(|body| link.ok(&Request::send("t", 0, body)));
    link.ok(&Request::send_back(position(&sent[0])).with("delayLevel", -1));
    link.ok(&Request::commit("t", 0, 1));
    broker.stdout(&["group", "create", "idle"]);

    let questions = [
        ("topic delete t", "with 3 messages and the offsets of g"),
        ("group delete g", "1 dead letter. It is 2 messages behind"),
        ("broker update --retention-size 1GiB", "will be deleted for good"),
    ];
    for (line, consequence) in questions {
        let (is_done, shown) = on_terminal(&broker, line, "\n");
        assert!(!is_done && shown.contains(consequence) && shown.contains("nothing was changed"), "{shown}");
    }
    assert_eq!(link.drain("t", 0, 0).len(), 3);
    for (line, answer) in
        [("topic delete t", "y\n"), ("group delete idle --yes", ""), ("broker update --retention 30d", "")]
    {
        let (is_done, shown) = on_terminal(&broker, line, answer);
        assert!(is_done, "{shown}");
    }
    assert_eq!(json_of(&broker, "topic list"), json!([]));
}

#[test]
fn retention_and_permissions_change_without_a_restart() {
    let directory = tempfile::tempdir().unwrap();
    let broker = Broker::start(directory.path(), &["--retention-size", "1GiB"]);
    let shown = |line| {
        let row = json_of(&broker, line)[0].take();
        json!([row["permission"], row["retention_ms"], row["retention_bytes"]])
    };
    assert_eq!(
        shown("broker update --retention 2s --retention-size none"),
        json!(["read-write", 2000, null])
    );
    assert_eq!(shown("broker update --retention-size default"), json!(["read-write", 2000, 1 << 30]));

    broker.stdout(&["topic", "create", "t"]);
    for (close, open) in [
        ("broker drain broker-a", "broker resume broker-a"),
        ("topic update t --permission 4", "topic update t --permission read-write"),
    ] {
        json_of(&broker, close);
        assert!(failure(broker.run(&["send", "t", "m"], b"")).contains("no writable queue"));
        json_of(&broker, open);
        broker.stdout(&["send", "t", "m"]);
    }
    assert!(failure(broker.run(&["broker", "drain", "broker-z"], b"")).contains("broker-z"));
}

#[test]
fn a_time_selects_messages_for_consume_and_for_a_reset_that_only_shows_itself() {
    let directory = tempfile::tempdir().unwrap();
    let broker = Broker::start(directory.path(), &[]);
    let mut link = broker.connect();
    link.ok(&Request::topic("t", 1));
    for body in ["a", "b", "c"] {
        link.ok(&Request::send("t", 0, body));
        std::thread::sleep(std::time::Duration::from_millis(2));
    }
    link.ok(&Request::commit("t", 0, 2));
    let stored_ms = decoded(&link.ok(&Request::pull("t", 0, 1)))[0].place().store_ms;
    let time = humantime::format_rfc3339_millis(
        std::time::UNIX_EPOCH + std::time::Duration::from_millis(stored_ms as u64),
    )
    .to_string();
    for (from, bodies) in [(&*time, "b\nc\n"), ("1h", "a\nb\nc\n"), ("2999-01-01T00:00:00Z", "")] {
        assert_eq!(broker.stdout(&["consume", "t", "--to-end", "--from", from]), bodies);
    }
    for (to, expected) in [(&*time, json!([1, 0, 1])), ("last", json!([3, 1, 0]))] {
        let preview = json_of(&broker, &format!("group reset g --topic t --dry-run --to {to}"));
        assert_eq!(
            json!([preview["queues"][0]["offset"], preview["skipped"], preview["repeated"]]),
            expected
        );
    }
    assert_eq!(json_of(&broker, "group describe g")["brokers"][0]["queues"][0]["offset"], 2);
}

#[test]
fn one_dead_letter_is_sent_again_by_its_id() {
    let directory = tempfile::tempdir().unwrap();
    let broker = Broker::start(directory.path(), &[]);
    let mut link = broker.connect();
    for id in ["a", "b", "c"] {
        let sent = link.ok(&Request::send("t", 0, id).property("UNIQ_KEY", id));
        link.ok(&Request::send_back(position(&sent)).with("delayLevel", -1));
    }
    assert!(
        failure(broker.run(&["dlq", "resend", "g", "--id", "a", "--id", "z"], b"")).contains("with the id z")
    );
    assert_eq!(json_of(&broker, "dlq resend g --id b")["resent"], 1);
    assert_eq!(broker.stdout(&["consume", "%RETRY%g", "--to-end"]), "b\n");
    assert_eq!(json_of(&broker, "dlq list g")["body"], "a");
}

#[test]
fn rocketmqs_own_files_lead_to_the_command_that_reads_them() {
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("file");
    for (text, flag) in [
        ("\u{feff}brokerName = broker-a\r\n", "--broker-conf"),
        ("accounts:\n  - accessKey: a\n    secretKey: hunter2\n", "--acl"),
    ] {
        std::fs::write(&file, text).unwrap();
        for given_as in ["--config", "--acl-file"] {
            let said = failure(
                serve(kerolox(), directory.path(), &[given_as, file.to_str().unwrap()]).output().unwrap(),
            );
            assert!(
                said.contains(&format!("kerolox migrate check --from NAMESRV {flag} FILE"))
                    && !said.contains("hunter2"),
                "{said}"
            );
        }
    }
}
