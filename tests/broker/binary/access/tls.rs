//! TLS on the client ports.

use std::io::{Read, Write};

use kerolox::internals::net::Stream;
use kerolox::internals::wire::request::CLUSTER_INFO;
use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::site::{Client, DENIED, Site, http_get, log_in};
use crate::support::link::{Link, Request, messages};
use crate::support::process::{Socket, eventually, failure};

#[test]
fn each_mode_takes_the_connections_that_it_should_on_both_ports() {
    for (mode, takes_plain, takes_tls) in
        [("off", true, false), ("permissive", true, true), ("enforcing", false, true)]
    {
        let site = Site::new();
        let [pem, key] = site.certify("node", "127.0.0.1", None);
        let broker = site.start(&["--tls", mode, "--tls-cert", &pem, "--tls-key", &key]);
        let requests = [Request::send("t", 0, vec![0; 100_000]), Request::new(CLUSTER_INFO)];
        for (port, request) in [&broker.address, &broker.name_server].into_iter().zip(&requests) {
            let mut plain = Socket::to(port);
            if takes_plain {
                plain.ok(request);
            } else {
                plain.refused(request, DENIED, "only TLS");
                assert!(plain.read().is_none());
            }
            match Client::open(port, None, Some(&site.trust("node"))) {
                Ok(mut client) => assert!(takes_tls && client.call(request).header.code == 0),
                Err(error) => assert!(!takes_tls && error.to_string().contains("TLS on"), "{error}"),
            }
        }
    }
}

#[test]
fn a_command_believes_only_a_trusted_certificate_for_the_address_that_it_dialled() {
    let (site, elsewhere) = (Site::new(), Site::new());
    let ([ca, _], [other, _]) =
        (site.certify("ca", "127.0.0.9", None), site.certify("other", "127.0.0.1", None));
    let [pem, key] = site.certify("node", "127.0.0.1", Some("ca"));
    let broker = site.start(&["--tls-cert", &pem, "--tls-key", &key]);
    broker.stdout(&["topic", "list", "--ca-file", &ca]);
    assert!(failure(broker.run(&["topic", "list"], b"")).contains("Give --ca-file"));
    assert!(failure(broker.run(&["topic", "list", "--ca-file", &other], b"")).contains("UnknownIssuer"));
    assert!(failure(broker.run(&["topic", "list", "--ca-file", &key], b"")).contains("no certificate"));

    let [pem, key] = site.certify("misnamed", "127.0.0.9", Some("ca"));
    let broker = elsewhere.start(&["--tls-cert", &pem, "--tls-key", &key]);
    assert!(failure(broker.run(&["topic", "list", "--ca-file", &ca], b"")).contains("not valid for name"));
}

#[test]
fn large_frames_pass_while_a_reader_lags_and_broken_handshakes_are_closed() {
    let site = Site::new();
    let [pem, key] = site.certify("node", "127.0.0.1", None);
    let broker = site.start(&["--memory", "128MiB", "--tls-cert", &pem, "--tls-key", &key]);
    // Two full records, of a greeting that claims to need four.
    let record = [&b"\x16\x03\x01\x40\x00\x01\x00\xff\x00"[..], &[0; 16_380]].concat();
    let hopeless: [&[u8]; 5] = [
        b"",
        b"\x16\x03\x01\x02\x00\x01",
        b"\x16\x03\x01\x00\x04junk",
        b"\x16\xff\xff\xff\xff",
        &record.repeat(2),
    ];
    let hopeless = hopeless.map(|bytes| {
        let mut stream = Socket::to(&broker.address).stream;
        stream.write_all(bytes).unwrap();
        stream
    });

    let mut client = Client::open(&broker.address, None, Some(&site.trust("node"))).unwrap();
    let sizes = [0, 1, 16_383, 16_384, 70_000, 3 << 20];
    let stored = sizes.map(|size| Vec::from_iter(std::iter::repeat_with(|| fastrand::u8(..)).take(size)));
    stored.iter().for_each(|body| drop(client.ok(&Request::send("t", 0, body.clone()))));
    assert!(client.drain("t", 0, 0).into_iter().map(|(_, body)| body).eq(stored.iter().cloned()));
    // More than the socket holds, so the broker must stop and go on in mid-record.
    (0..6).for_each(|_| client.write(&Request::pull("t", 0, 5).encode()));
    (0..6).for_each(|_| assert!(messages(&client.read_answer().unwrap())[0].1 == stored[5]));

    for mut stream in hopeless {
        let ended = stream.read_to_end(&mut Vec::new());
        assert!(!ended.is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock));
    }
    eventually("the stall is logged", || broker.log().contains("its TLS handshake has stalled"));
    assert!(broker.log().contains("24 KiB have come with no request in them"));
}

#[tokio::test]
async fn the_http_port_speaks_both_once_there_is_tls() {
    let site = Site::new();
    let [pem, key] = site.certify("node", "127.0.0.1", None);
    let broker = site.start(&["--tls-cert", &pem, "--tls-key", &key]);
    assert!(http_get(&broker, "/healthz", "").starts_with("HTTP/1.1 200"));
    let mut stream = Stream::connect(&broker.http, Some(&site.trust("node"))).await.unwrap();
    stream.write_all(b"GET /metrics HTTP/1.1\r\nHost: k\r\nConnection: close\r\n\r\n").await.unwrap();
    let mut answer = String::new();
    stream.read_to_string(&mut answer).await.unwrap();
    assert!(answer.starts_with("HTTP/1.1 200") && answer.ends_with("# EOF\n"), "{answer}");
}

#[test]
fn the_benchmark_signs_and_encrypts_and_reads_every_message_back() {
    let site = Site::new();
    let [pem, key] = site.certify("node", "127.0.0.1", None);
    let mut broker =
        site.start_with_accounts(&["--tls", "permissive", "--tls-cert", &pem, "--tls-key", &key]);
    log_in(&mut broker, "rival");
    let line = "bench --json --topic rival-t --mode backlog --backlog 8MiB --size 20000";
    for tls in [&[][..], &["--ca-file", &pem]] {
        let printed = broker.stdout(&[&Vec::from_iter(line.split(' ')), tls].concat());
        let drain: Value = serde_json::from_str(printed.lines().last().unwrap()).unwrap();
        let check = &drain["check"];
        assert!(
            check["expected"].as_u64() > Some(400) && check["missing"] == 0 && check["damaged"] == 0,
            "{drain}"
        );
    }
}
