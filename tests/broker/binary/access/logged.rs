//! Accounts in the log, denials, sources, client certificates and the audit log.

use std::os::unix::fs::PermissionsExt;

use kerolox::internals::wire::request::{CLUSTER_INFO, CREATE_USER, LIST_USERS};
use rustix::process::Signal;
use serde_json::json;

use super::peers::form;
use super::site::{Client, DENIED, Site, log_in};
use crate::binary::log_tools::log;
use crate::binary::nodes::Nodes;
use crate::support::http::get;
use crate::support::link::{Link, Request};
use crate::support::process::{Broker, eventually, failure, kerolox};

/// Runs `kerolox account create` for an account whose secret is its name and then `-hunter2`.
fn create(site: &Site, broker: &Broker, name: &str, flags: &str) {
    let secret = site.put("new-secret", format!("{name}-hunter2\r\n"));
    let flags: Vec<_> = flags.split_whitespace().collect();
    broker.stdout(&[&["account", "create", name, "--new-secret-file", &secret], &flags[..]].concat());
}

fn start(site: &Site, args: &[&str]) -> Broker {
    let mut broker = site.start_with_accounts(args);
    log_in(&mut broker, "root");
    broker
}

#[test]
fn an_account_is_created_changed_and_deleted_while_its_client_is_connected() {
    let site = Site::new();
    let broker = start(&site, &[]);
    create(
        &site,
        &broker,
        "till",
        "--allow topics.send=pay-*,t --deny topics.send=pay-audit --quota bytes-in=10MiB",
    );
    drop(broker);

    let broker = start(&site, &[]);
    let (mut till, send) = (Client::of(&broker.address, "till"), |topic| Request::send(topic, 0, "m"));
    till.ok(&send("pay-eu"));
    till.refused(&send("pay-audit"), DENIED, "lacks the right send");
    let described = broker.stdout(&["account", "describe", "till"]);
    for part in ["kept in the log", "bytes-in=10.0 MiB", "1 connection, 1 topic", "deny   topic  pay-audit"] {
        assert!(described.contains(part), "{described}");
    }

    broker.stdout(&["account", "update", "till", "--revoke", "topics.send=pay-audit,t"]);
    till.ok(&send("pay-audit"));
    till.refused(&send("t"), DENIED, "lacks the right send");
    broker.stdout(&["account", "update", "till", "--disabled"]);
    till.refused(&send("pay-eu"), DENIED, "is disabled");
    broker.stdout(&["account", "delete", "till"]);
    till.refused(&send("pay-eu"), DENIED, "is wrong");
    assert!(failure(broker.run(&["account", "delete", "till"], b"")).contains("there is no account till"));
}

#[test]
fn a_denial_can_keep_a_group_from_its_dead_letters_and_a_producer_from_creating_topics() {
    let site = Site::new();
    let broker = start(&site, &[]);
    create(
        &site,
        &broker,
        "till",
        "--allow groups.consume=g --allow topics.send=new --deny topics.admin=*,%DLQ%*",
    );
    let (mut till, send) = (Client::of(&broker.address, "till"), |topic| Request::send(topic, 0, "m"));
    till.ok(&send("%RETRY%g"));
    till.refused(&send("%DLQ%g"), DENIED, "lacks the right send");
    till.refused(&send("new"), DENIED, "lacks the right create");
    assert_eq!(std::fs::metadata(site.path("data")).unwrap().permissions().mode() & 0o007, 0);
}

#[test]
fn no_request_changes_an_account_of_the_file_or_grants_itself_a_right() {
    let site = Site::new();
    let mut broker = start(&site, &[]);
    for change in [&["account", "update", "shop", "--super"][..], &["account", "delete", "root"]] {
        assert!(failure(broker.run(change, b"")).contains("is in the accounts file"));
    }
    create(&site, &broker, "clerk", "--cluster-rights admin");
    log_in(&mut broker, "clerk");
    assert!(
        failure(broker.run(&["account", "update", "clerk", "--super"], b""))
            .contains("accounts on the cluster")
    );
    Client::of(&broker.address, "clerk").refused(
        &Request::account("clerk", "update", json!({ "is_super": true })),
        DENIED,
        "accounts",
    );

    let (other, edit) = (Site::new(), Request::tenant("till", json!({})));
    other.start(&[]).connect().refused(&edit, 3, "access control is off");
}

#[test]
fn each_change_is_logged_with_its_account_and_no_secret_is_shown_anywhere() {
    let site = Site::new();
    let broker = start(&site, &[]);
    create(&site, &broker, "till", "--quota connections=5 --allow topics.send=receipts");
    let mut root = Client::of(&broker.address, "root");
    let user = Request::new(CREATE_USER).with("username", "clerk");
    root.refused(&user.clone().body(r#"{"password":"clerk-hunter2","userType":7}"#), 29, "malformed user");
    root.ok(&user.body(r#"{"username":"clerk","password":"clerk-hunter2"}"#));
    Client::of(&broker.address, "rival").ok(&Request::topic("rival-t", 1));
    Client::of(&broker.address, "shop").refused(&Request::delete_topic("rival-t"), DENIED, "delete");

    let lines = broker.log();
    let audited = [
        ("change an account", "root", "till"),
        ("change an account", "root", r#"\"revoked\":[],\"rules\":[{"#),
        ("create an account", "root", "clerk"),
        ("create or update a topic", "rival", "rival-t"),
        ("refused to delete a topic", "shop", "rival-t"),
    ];
    for (change, account, subject) in audited {
        let is_it = |line: &str| {
            line.contains(&format!("audit: {change}"))
                && line.contains(&format!("account=\"{account}\""))
                && line.contains(subject)
        };
        assert!(lines.lines().any(is_it), "{change}: {lines}");
    }

    let metrics = get(&broker, "/metrics").1;
    assert!(metrics.contains("kerolox_account_connections{account=\"till\"} 0"), "{metrics}");
    let users = String::from_utf8(root.ok(&Request::new(LIST_USERS)).body).unwrap();
    let mut shown = vec![
        lines,
        metrics,
        users,
        get(&broker, "/").1,
        broker.stdout(&["account", "describe", "till", "--json"]),
    ];
    broker.stop(Signal::TERM);
    for args in [&["dump"][..], &["dump", "--json"]] {
        shown.push(String::from_utf8(log(site.path("data").as_ref(), args).stdout).unwrap());
        assert!(shown.last().unwrap().contains("till"));
    }
    assert!(shown.iter().all(|text| !text.contains("hunter2")));
}

#[test]
fn an_account_can_be_tied_to_sources_and_to_client_certificates() {
    let site = Site::new();
    let ([pem, key], [ca, _]) =
        (site.certify("node", "127.0.0.1", None), site.certify("ca", "127.0.0.9", None));
    for (name, host, issuer) in [
        ("till", "till.test", Some("ca")),
        ("other", "other.test", Some("ca")),
        ("forged", "till.test", None),
    ] {
        site.certify(name, host, issuer);
    }
    let broker =
        start(&site, &["--tls", "permissive", "--tls-cert", &pem, "--tls-key", &key, "--tls-client-ca", &ca]);
    let showing = |name: &str, account| {
        let trust = site
            .trust("node")
            .with_identity(&site.get(&format!("{name}.pem")), &site.get(&format!("{name}.key")));
        Client::open(&broker.address, account, Some(&trust.unwrap()))
    };
    let send = Request::send("t", 0, "m");

    create(&site, &broker, "far", "--allow topics.send=t --sources 10.0.0.0/8");
    Client::of(&broker.address, "far").refused(&send, DENIED, "may not connect from 127.0.0.1");
    create(&site, &broker, "both", "--allow topics.send=t --certificates other.test");
    Client::of(&broker.address, "both").refused(&send, DENIED, "needs a client certificate");
    showing("till", Some("both")).unwrap().refused(&send, DENIED, "needs a client certificate");
    showing("other", Some("both")).unwrap().ok(&send);

    broker.stdout(&["account", "create", "till", "--certificates", "till.test", "--allow", "topics.send=t"]);
    showing("other", None).unwrap().refused(&send, DENIED, "not signed");
    let send_with = |name: &str| {
        let [chain, key] = ["pem", "key"].map(|ending| site.path(&format!("{name}.{ending}")));
        let args = [
            "send",
            "t",
            "m",
            "-n",
            &broker.name_server,
            "--ca-file",
            &pem,
            "--cert-file",
            &chain,
            "--key-file",
            &key,
        ];
        kerolox().args(args).output().unwrap().status.success()
    };
    assert_eq!([send_with("till"), send_with("forged")], [true, false]);
}

#[test]
fn a_logged_account_holds_on_every_node_through_a_relay_and_after_a_failover() {
    let (site, mut nodes) = (Site::new(), Nodes::new());
    let primary = form(&site, &mut nodes, &[], None);
    // The nodes dial each other from 127.0.0.1, so a relay that lent its own address would let anyone in.
    create(&site, nodes.node(primary), "till", "--allow topics.send=t --sources 127.0.0.1,127.0.0.5");
    create(&site, nodes.node(primary), "gone", "--allow topics.send=t");
    nodes.node(primary).stdout(&["account", "delete", "gone"]);
    let (replica, send) = (nodes.node((primary + 1) % 3), Request::send("t", 0, "m"));
    let code_at_name_server = |node: &Broker, account| {
        Client::of(&node.name_server, account).call(&Request::new(CLUSTER_INFO)).header.code
    };
    assert_eq!([code_at_name_server(replica, "till"), code_at_name_server(replica, "gone")], [0, DENIED]);
    Client::dialling_from("127.0.0.5", &replica.address, "till").ok(&send);
    Client::dialling_from("127.0.0.6", &replica.address, "till").refused(
        &send,
        DENIED,
        "may not connect from 127.0.0.6",
    );

    nodes.running[primary] = None;
    let successor = nodes.node(nodes.await_in_sync(2));
    eventually("it takes sends", || Client::of(&successor.address, "till").call(&send).header.code == 0);
    Client::of(&successor.address, "gone").refused(&send, DENIED, "is wrong");
}
