//! `--delay-levels` and `--max-message-size`, through the binary, the command line and the Rust client.

use kerolox::client::{Message, Producer};
use kerolox::internals::wire::request::BROKER_CONFIG;

use crate::support::link::{Link, Request, decoded, position};
use crate::support::process::{Broker, failure, kerolox, serve};

fn config(link: &mut impl Link) -> String {
    String::from_utf8(link.ok(&Request::new(BROKER_CONFIG)).body).unwrap()
}

fn send_from_rust(broker: &Broker, message: &Message) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        Producer::builder(&broker.name_server).connect().await.unwrap().send(message).await.unwrap();
    });
}

#[test]
fn delays_and_retries_take_the_levels_that_are_set() {
    let directory = tempfile::tempdir().unwrap();
    let levels = format!("{}1s", "2h ".repeat(18));
    let broker = Broker::start(directory.path(), &["--delay-levels", &levels]);
    let mut link = broker.connect();
    assert!(config(&mut link).contains(&format!("messageDelayLevel={levels}\n")));
    link.ok(&Request::topic("t", 1));
    link.ok(&Request::send("t", 0, "level 1").property("DELAY", 1));
    send_from_rust(&broker, &Message::new("t", "level 19").delay_level(19));
    link.ok(&Request::send("t", 0, "level 20").property("DELAY", 20));
    for (offset, body) in (0..).zip(["level 19", "level 20"]) {
        assert_eq!(decoded(&link.ok(&Request::pull("t", 0, offset).held()))[0].body, body.as_bytes());
    }

    // The Rust client asks for a pause of a second in this way.
    let at = position(&link.ok(&Request::send("t", 0, "failed")));
    link.ok(&Request::send_back(at).with("delayLevel", 1).with("delayMs", 1000));
    assert_eq!(decoded(&link.ok(&Request::pull("%RETRY%g", 0, 0).held()))[0].text(b"DELAY"), "19");
}

#[test]
fn the_largest_message_that_can_be_allowed_is_sent_retried_and_read() {
    const BYTES: usize = 8128 << 10;
    let directory = tempfile::tempdir().unwrap();
    let broker = Broker::start(directory.path(), &["--max-message-size", "8MiB"]);
    let mut link = broker.connect();
    assert!(config(&mut link).contains(&format!("maxMessageSize={BYTES}\n")));
    link.ok(&Request::topic("t", 1));
    link.refused(&Request::send("t", 0, vec![0; BYTES + 1]), 13, "--max-message-size");
    let largest = Request::send("t", 0, vec![b'a'; BYTES]).property("v", "x".repeat(32_600));
    let at = position(&link.ok(&largest));
    link.ok(&Request::send_back(at).with("delayLevel", 1));
    assert_eq!(decoded(&link.ok(&Request::pull("%RETRY%g", 0, 0).held()))[0].body.len(), BYTES);

    send_from_rust(&broker, &Message::new("t", vec![b'b'; 5 << 20]));
    assert!(broker.run(&["send", "t"], &vec![b'c'; 5 << 20]).status.success());
    assert_eq!(broker.stdout(&["consume", "t", "--to-end"]).len(), BYTES + (10 << 20) + 3);
}

#[test]
fn a_low_size_limit_holds_and_the_command_line_keeps_its_batches_within_it() {
    let (directory, file) = (tempfile::tempdir().unwrap(), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&file, "max-message-size = \"1KiB\"\ndelay-levels = [\"2s\", \"1d\"]\n").unwrap();
    let broker = Broker::start(directory.path(), &["--config", file.path().to_str().unwrap()]);
    let mut link = broker.connect();
    assert!(config(&mut link).contains("messageDelayLevel=2s 1d\n"));
    link.ok(&Request::send("u", 0, vec![0; 1024]));
    link.refused(&Request::send("u", 0, vec![0; 1025]), 13, "over the limit of 1024");
    link.refused(&Request::batch("u", 0, &[vec![0; 600], vec![0; 600]]), 13, "over the limit of 1024");

    let lines = "line\n".repeat(100);
    let error =
        failure(broker.run(&["send", "t"], format!("{lines}{}\nafter\n", "x".repeat(1025)).as_bytes()));
    assert!(error.contains("line 101") && error.contains("1024 bytes"), "{error}");
    assert_eq!(broker.stdout(&["consume", "t", "--to-end"]), lines);
}

#[test]
fn a_bad_value_stops_the_start() {
    let directory = tempfile::tempdir().unwrap();
    for (variable, value, cause) in [
        ("KEROLOX_DELAY_LEVELS", "1s 5 10s", "the level \"5\""),
        ("KEROLOX_MAX_MESSAGE_SIZE", "9MiB", "1KiB to 8MiB"),
    ] {
        let error = failure(serve(kerolox(), directory.path(), &[]).env(variable, value).output().unwrap());
        assert!(error.contains(cause), "{error}");
    }
}
