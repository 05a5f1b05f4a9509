//! Bad files at the start, and reloads.

use std::fs;

use kerolox::internals::wire::request::{CLUSTER_INFO, ROUTE};

use super::site::{ACCOUNTS, Client, DENIED, Site, http_get};
use crate::support::link::{Link, Request};
use crate::support::process::{Socket, eventually, failure};

#[test]
fn a_bad_file_or_a_missing_flag_stops_the_start_and_shows_no_secret() {
    let site = Site::new();
    let ([pem, key], [_, other_key]) =
        (site.certify("node", "127.0.0.9", None), site.certify("other", "127.0.0.1", None));
    let (acl, broken) =
        (site.put("acl.toml", ACCOUNTS), site.put("broken", "[accounts.a]\nsecret = \"hunter222"));
    let (short, secret) = (site.put("short", "hunter2"), site.put("secret", "hunter2".repeat(3)));
    let (cut, absent) = (site.put("cut", &site.get("node.pem")[..200]), site.path("absent"));
    let cluster =
        ["--peers", "127.0.0.1:1", "--peer-advertise", "127.0.0.1:1", "--peer-listen", "127.0.0.1:0"];
    let cases: [(&[&str], &[&str], &str); 14] = [
        (&[], &["--acl-file", &broken], "line 2 is not valid TOML"),
        (&[], &["--acl-file", &absent], "cannot read --acl-file"),
        (&[], &["--acl-file", &site.put("huge", vec![b' '; 5 << 20])], "larger than 4 MiB"),
        (&[], &["--http-token-file", &short], "16 bytes or more"),
        (&[], &["--http-token-file", &broken], "more than one line"),
        (&[], &["--tls", "permissive"], "add --tls-cert"),
        (&[], &["--tls-cert", &pem], "go together"),
        (&[], &["--tls-cert", &key, "--tls-key", &key], "holds no certificate"),
        (&[], &["--tls-cert", &cut, "--tls-key", &key], "cut short"),
        (&[], &["--tls-cert", &pem, "--tls-key", &pem], "holds no private key"),
        (&[], &["--tls-cert", &pem, "--tls-key", &other_key], "is not the key of"),
        (&[], &["--peer-secret-file", &secret], "add --peers"),
        (&cluster, &["--acl-file", &acl], "--peer-secret-file"),
        (&cluster, &["--tls-cert", &pem, "--tls-key", &key], "would not believe --tls-cert at 127.0.0.1"),
    ];
    for (base, args, cause) in cases {
        let error = failure(site.fail_to_start(&[base, args].concat()));
        assert!(error.contains(cause) && !error.contains("hunter2"), "{args:?}: {error}");
    }
    assert!(!fs::exists(site.path("data")).unwrap());
}

#[test]
fn accounts_change_on_open_connections_and_a_bad_file_keeps_the_old_ones() {
    let site = Site::new();
    let broker = site.start_with_accounts(&[]);
    let (mut shop, mut stranger) = (Client::of(&broker.address, "shop"), Socket::to(&broker.name_server));
    let (send, route) = (|topic| Request::send(topic, 0, "m"), Request::new(ROUTE).with("topic", "t"));
    shop.ok(&send("t"));
    stranger.refused(&route, DENIED, "not signed");

    site.put("acl.toml", "[accounts.shop]\nsecret = \"shop-hunter2\ntopics.send = ['u']");
    eventually("the fault is logged", || broker.log().contains("line 2 is not valid TOML"));
    fs::remove_file(site.path("acl.toml")).unwrap();
    eventually("the loss is logged", || broker.log().contains("cannot read --acl-file"));
    shop.ok(&send("t"));
    shop.refused(&send("u"), DENIED, "lacks");

    site.put(
        "acl.toml",
        "public-routes = true\n[accounts.shop]\nsecret = 'shop-hunter2'\ntopics.send = ['u']",
    );
    eventually("it is reloaded", || broker.log().contains("reloaded the accounts"));
    shop.ok(&send("u"));
    shop.refused(&send("t"), DENIED, "lacks");
    Client::of(&broker.address, "root").refused(&send("t"), DENIED, "is wrong");
    stranger.ok(&route);
    stranger.refused(&Request::new(CLUSTER_INFO), DENIED, "not signed");
    assert!(!broker.log().contains("hunter2"));
}

#[test]
fn a_new_certificate_serves_new_connections_and_a_bad_one_keeps_the_old() {
    let site = Site::new();
    for name in ["old", "new"] {
        site.certify(name, "127.0.0.1", None);
    }
    let (pem, key) = (site.put("live.pem", site.get("old.pem")), site.put("live.key", site.get("old.key")));
    let broker = site.start(&["--tls-cert", &pem, "--tls-key", &key]);
    let open = |name| Client::open(&broker.address, None, Some(&site.trust(name)));
    let mut early = open("old").unwrap();

    site.put("live.pem", site.get("new.pem"));
    eventually("the fault is logged", || broker.log().contains("is not the key of"));
    assert!(open("old").is_ok() && open("new").is_err());
    site.put("live.key", site.get("new.key"));
    eventually("it is reloaded", || broker.log().contains("reloaded the certificates"));
    assert!(open("old").is_err() && open("new").is_ok());
    early.ok(&Request::send("t", 0, "m"));
}

#[test]
fn the_page_and_the_metrics_ask_for_the_token_and_the_health_checks_do_not() {
    let site = Site::new();
    let broker =
        site.start_with_accounts(&["--http-token-file", &site.put("token", "first-hunter2-token\n")]);
    let status = |path, authorization| http_get(&broker, path, authorization)[9..12].to_owned();
    for path in ["/", "/topics", "/groups", "/cluster", "/latency", "/metrics"] {
        for wrong in
            ["", "Bearer", "Bearer first-hunter2-toke", "Other first-hunter2-token", "Basic !", "Basic YTpi"]
        {
            let answer = http_get(&broker, path, wrong);
            assert!(
                answer.starts_with("HTTP/1.1 401") && answer.contains("Basic realm"),
                "{wrong}: {answer}"
            );
        }
        let answer = http_get(&broker, path, "bearer first-hunter2-token");
        assert!(answer.starts_with("HTTP/1.1 200") && !answer.contains("hunter2"));
        assert_eq!(status(path, "Basic bWU6Zmlyc3QtaHVudGVyMi10b2tlbg=="), "200");
    }
    assert_eq!([status("/healthz", ""), status("/readyz", "")], ["200", "200"]);

    site.put("token", "second-hunter2-token");
    eventually("the new token holds", || status("/", "Bearer second-hunter2-token") == "200");
    assert_eq!(status("/", "Bearer first-hunter2-token"), "401");
}
