//! Requests to the HTTP port of the built binary.

use std::io::{Read, Write};

use super::process::{Broker, Socket, eventually};

/// The status and the body.
pub fn get(broker: &Broker, path: &str) -> (u16, String) {
    let answer = answer(broker, path, "Host: k\r\n");
    let (head, body) = answer.split_once("\r\n\r\n").unwrap();
    (head.split(' ').nth(1).unwrap().parse().unwrap(), body.to_owned())
}

/// Waits for this status with a body that holds `words`, and returns that body.
#[track_caller]
pub fn await_answer(broker: &Broker, path: &str, status: u16, words: &str) -> String {
    let mut last = (0, String::new());
    eventually(&format!("{path} answers {status} with {words:?}"), || {
        let answer = get(broker, path);
        if answer != last {
            eprintln!("{}{path}: {answer:?}", broker.http);
            last = answer;
        }
        last.0 == status && last.1.contains(words)
    });
    last.1
}

/// The whole answer, from its status line on. Each of the `headers` ends in CR LF.
pub fn answer(broker: &Broker, path: &str, headers: &str) -> String {
    let (mut stream, mut answer) = (Socket::to(&broker.http).stream, String::new());
    write!(stream, "GET {path} HTTP/1.1\r\n{headers}Connection: close\r\n\r\n").unwrap();
    stream.read_to_string(&mut answer).unwrap();
    answer
}
