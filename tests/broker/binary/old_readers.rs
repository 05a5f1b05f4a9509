//! Each client gets messages in a layout that it can parse. `tests/clients/run` has the real clients.

use std::io::Write;

use kerolox::internals::client::Response;
use kerolox::internals::wire::{Prefix, request};
use serde_json::Value;

use crate::support::link::{Link, Request, decoded, position, raw_frame};
use crate::support::process::{Broker, Socket};

/// A client's language, and the version that it announces.
type Client = (&'static str, i32);

const JAVA_4_4: Client = ("JAVA", 293);
const JAVA_4_9_3: Client = ("JAVA", 399);
const JAVA_4_9_8: Client = ("JAVA", 409);
const JAVA_5_0: Client = ("JAVA", 413);
const JAVA_5_5: Client = ("JAVA", 513);
const CPP: Client = ("CPP", 333);
const GO: Client = ("GO", 317);

const SHORT_MAGIC: [u8; 4] = [0xDA, 0xA3, 0x20, 0xA7];

fn call_as(link: &mut Socket, (language, version): Client, request: &Request) -> Response {
    let frame = request.encode();
    let header_end = Prefix::decode(&frame).unwrap().unwrap().header_end;
    let mut header: Value = serde_json::from_slice(&frame[8..header_end]).unwrap();
    (header["language"], header["version"]) = (language.into(), version.into());
    link.write(&raw_frame(0, header.to_string().as_bytes(), &frame[header_end..]));
    link.read_answer().unwrap()
}

/// The three requests that return messages, each for the one with this receipt and the key `k`.
fn reads(topic: &str, receipt: &Response) -> [Request; 3] {
    let by_position = Request::new(request::FIND_BY_POSITION).with("offset", position(receipt));
    [Request::pull(topic, 0, 0), Request::find(topic, "k"), by_position]
}

#[test]
fn a_long_retry_topic_is_served_under_a_name_that_the_reader_can_parse() {
    let directory = tempfile::tempdir().unwrap();
    let broker = Broker::start(directory.path(), &[]);
    let (mut link, topic) = (broker.connect(), format!("%RETRY%{}", "g".repeat(121)));
    let receipt = link.ok(&Request::send(&topic, 0, "m").property("RETRY_TOPIC", "t").property("KEYS", "k"));
    for read in reads(&topic, &receipt) {
        for (client, name) in
            [(JAVA_4_9_8, "t"), (JAVA_5_0, "t"), (CPP, "t"), (GO, &topic), (JAVA_5_5, &topic)]
        {
            let answer = call_as(&mut link, client, &read);
            let [message] = decoded(&answer)[..] else { panic!("{client:?}: {}", answer.header.remark) };
            assert_eq!((message.topic, message.body), (name.as_bytes(), &b"m"[..]), "{client:?}");
            assert_eq!(message.place().physical_offset, position(&receipt));
            assert_eq!(answer.body[4..8] == SHORT_MAGIC, client != JAVA_5_5, "{client:?}");
        }
    }
}

#[test]
fn a_long_dead_letter_topic_is_refused_to_a_reader_that_cannot_name_it() {
    let directory = tempfile::tempdir().unwrap();
    let broker = Broker::start(directory.path(), &[]);
    let (mut link, topic) = (broker.connect(), format!("%DLQ%{}", "g".repeat(123)));
    let receipt = link.ok(&Request::send(&topic, 0, "m").property("KEYS", "k"));
    for read in reads(&topic, &receipt) {
        let refusal = call_as(&mut link, JAVA_4_9_8, &read).header;
        assert!(refusal.code == 1 && refusal.remark.contains("longer than 127 bytes"), "{refusal:?}");
        assert_eq!(decoded(&call_as(&mut link, JAVA_5_5, &read))[0].topic, topic.as_bytes());
    }
}

#[test]
fn ipv6_hosts_are_served_only_to_readers_that_know_them() {
    let directory = tempfile::tempdir().unwrap();
    let broker = Broker::start(directory.path(), &["--listen", "[::1]:0"]);
    let mut link = broker.connect();
    let receipt = link.ok(&Request::send("t", 0, "m").property("KEYS", "k"));
    for read in reads("t", &receipt) {
        for (client, host) in [(JAVA_4_4, "0.0.0.0"), (CPP, "0.0.0.0"), (GO, "0.0.0.0"), (JAVA_4_9_3, "::1")]
        {
            let answer = call_as(&mut link, client, &read);
            let message = decoded(&answer)[0];
            let hosts = [message.draft().born_host, message.store_host()].map(|it| it.ip().to_string());
            assert_eq!((hosts, message.body), ([host, host].map(String::from), &b"m"[..]), "{client:?}");
        }
    }

    // A check of a transaction carries the message too.
    call_as(&mut link, JAVA_4_4, &Request::producer_heartbeat("old"));
    link.ok(&Request::send("t", 0, "half").half().property("CHECK_IMMUNITY_TIME_IN_SECONDS", 1));
    let check = link.read().unwrap();
    assert_eq!(check.header.code, request::CHECK_TRANSACTION);
    assert_eq!(decoded(&check)[0].system_flag() & 0x30, 0);
}

fn lz4(body: &[u8]) -> Vec<u8> {
    let mut encoder = lz4_flex::frame::FrameEncoder::new(Vec::new());
    encoder.write_all(body).unwrap();
    encoder.finish().unwrap()
}

fn zstd(body: &[u8]) -> Vec<u8> {
    ruzstd::encoding::compress_to_vec(body, ruzstd::encoding::CompressionLevel::Fastest)
}

#[test]
fn lz4_and_zstd_are_inflated_for_readers_that_know_only_zlib() {
    let directory = tempfile::tempdir().unwrap();
    let broker = Broker::start(directory.path(), &[]);
    let (mut link, body) = (broker.connect(), b"again and ".repeat(1000));
    for (topic, flag, compressed) in [("lz4", 0x101, lz4(&body)), ("zstd", 0x201, zstd(&body))] {
        let receipt =
            link.ok(&Request::send(topic, 0, &compressed[..]).with("f", flag).property("KEYS", "k"));
        for read in reads(topic, &receipt) {
            for client in [JAVA_4_9_3, CPP, GO, JAVA_4_9_8] {
                let answer = call_as(&mut link, client, &read);
                let message = decoded(&answer)[0];
                let expected = if client == JAVA_4_9_8 { (flag, &compressed[..]) } else { (0, &body[..]) };
                assert!((message.system_flag(), message.body) == expected, "{topic}, {client:?}");
            }
        }
    }
}

#[test]
fn a_plain_body_that_is_flagged_as_compressed_is_served_as_plain() {
    let directory = tempfile::tempdir().unwrap();
    let broker = Broker::start(directory.path(), &[]);
    let mut link = broker.connect();
    for flag in [0x1, 0x101, 0x201, 0x301] {
        link.ok(&Request::send("t", 0, "plain").with("f", flag));
    }
    let answer = call_as(&mut link, JAVA_5_5, &Request::pull("t", 0, 0));
    let served: Vec<_> =
        decoded(&answer).iter().map(|message| (message.system_flag(), message.body)).collect();
    assert_eq!(served, [(0, &b"plain"[..]); 4]);
}

#[test]
fn a_body_that_cannot_be_inflated_is_reported_and_not_passed_over() {
    let directory = tempfile::tempdir().unwrap();
    let broker = Broker::start(directory.path(), &[]);
    let mut link = broker.connect();
    // A zstd frame with a window of 128 MiB, and 1,000 blocks that each stand for 128 KiB of zeros.
    let huge = [&b"\x28\xb5\x2f\xfd\x00\x88"[..], &b"\x02\x00\x10\x00".repeat(1000)].concat();
    for (topic, body, cause) in
        [("huge", huge, "inflates to over"), ("junk", b"\x28\xb5\x2f\xfdjunk".to_vec(), "at offset 1")]
    {
        link.ok(&Request::send(topic, 0, "before"));
        link.ok(&Request::send(topic, 0, body).with("f", 0x201));
        let first = call_as(&mut link, GO, &Request::pull(topic, 0, 0));
        assert_eq!(first.header.fields.field("nextBeginOffset").value, Some("1"));
        let refusal = call_as(&mut link, GO, &Request::pull(topic, 0, 1)).header;
        assert!(refusal.code == 1 && refusal.remark.contains(cause), "{refusal:?}");
    }
}
