//! What the console's pages say, and who may see them. `tests/browser` checks how they look.

use base64::prelude::{BASE64_STANDARD, Engine};

use super::access::site::{Client, Site};
use super::nodes::Nodes;
use crate::support::http;
use crate::support::link::{Link, Request, position};
use crate::support::process::{Broker, eventually};

/// The page's text, without its markup and with single spaces. It begins with the status line.
fn text(broker: &Broker, path: &str, headers: &str) -> String {
    let page = http::answer(broker, path, &format!("Host: {}\r\n{headers}", broker.http));
    let (status, main) =
        (page.lines().next().unwrap(), page.split_once("<main>").map_or("", |(_, main)| main));
    let words = main
        .split('<')
        .flat_map(|part| part.split_once('>').map_or(part, |(_, text)| text).split_whitespace());
    words.fold(status.to_owned(), |all, word| all + " " + word)
}

#[track_caller]
fn await_text(broker: &Broker, path: &str, wanted: &str) -> String {
    eventually(wanted, || text(broker, path, "").contains(wanted));
    text(broker, path, "")
}

#[test]
fn the_overview_leads_to_a_group_that_lags_and_its_page_says_why() {
    let directory = tempfile::tempdir().unwrap();
    let broker = Broker::start(directory.path(), &["--shards", "2"]);
    await_text(&broker, "/", "Nothing is wrong");
    let mut link = broker.connect();
    (0..10).for_each(|number| _ = link.ok(&Request::send("t", number % 2, "m")));
    link.ok(&Request::commit("t", 1, 3));
    await_text(&broker, "/", "1 thing to look at Group g is offline, with 7 messages to consume");
    await_text(&broker, "/group?name=g", "It is 7 messages behind on t , because no member is online");

    link.ok(&Request::heartbeat("one", "g", "t", |_| {}));
    link.ok(&Request::commit("t", 1, 5));
    eventually("the member is found to be stuck", || {
        link.ok(&Request::pull("t", 0, 0));
        text(&broker, "/group?name=g", "").contains("not finished. The oldest is offset 0 of queue 0")
    });
    link.ok(&Request::commit("t", 0, 5));
    await_text(&broker, "/group?name=g", "The group has consumed everything");
    await_text(&broker, "/", "Nothing is wrong");
}

#[test]
fn topics_are_searched_sorted_and_paged() {
    let directory = tempfile::tempdir().unwrap();
    let broker = Broker::start(directory.path(), &[]);
    let mut link = broker.connect();
    (100..220).for_each(|number| _ = link.ok(&Request::topic(&format!("Shop{number}"), 1)));
    link.ok(&Request::topic("%RETRY%g", 1));
    link.ok(&Request::send("Shop177", 0, "m"));
    let names = |query: &str| {
        let page = text(&broker, &format!("/topics?{query}"), "");
        Vec::from_iter(
            page.split(' ').filter(|it| it.starts_with("Shop") || it.starts_with('%')).map(String::from),
        )
    };
    eventually("the send is counted", || names("sort=Retained").first().is_some_and(|it| it == "Shop177"));
    await_text(&broker, "/topics", "120 in all. Page 1 of 3.");
    assert_eq!(names("sort=Topic&page=3"), Vec::from_iter((200..220).map(|number| format!("Shop{number}"))));
    assert_eq!(names("sort=Topic&page=99"), names("sort=Topic&page=3"));
    assert_eq!(names("search=+shop21&sort=Topic&reversed=on")[..2], ["Shop219", "Shop218"]);
    assert_eq!([names("search=retry"), names("search=retry&all=on")], [vec![], vec!["%RETRY%g"]]);
    for (path, status) in [
        ("/topics?page=-1", "400"),
        ("/topic?name=none", "404"),
        ("/group?name=%00", "404"),
        ("/topic", "404"),
    ] {
        assert!(text(&broker, path, "").starts_with(&format!("HTTP/1.1 {status}")), "{path}");
    }
}

#[test]
fn a_message_is_found_by_key_id_time_and_place_with_the_groups_that_have_consumed_it() {
    let directory = tempfile::tempdir().unwrap();
    let broker = Broker::start(directory.path(), &["--shards", "2"]);
    let mut link = broker.connect();
    link.ok(&Request::send("t", 0, "earlier"));
    let send =
        Request::send("t", 1, "<b>paid</b>").property("KEYS", "order-7 other").property("UNIQ_KEY", "ID7");
    let receipt = link.ok(&send.property("region", "eu"));
    let offset_id = receipt.header.fields.field("msgId").text().unwrap().to_owned();
    for group in ["done", "failed"] {
        link.ok(&Request::commit("t", 1, 1).with("consumerGroup", group));
    }
    link.ok(&Request::send_back(position(&receipt)).with("group", "failed").with("delayLevel", -1));
    link.ok(&Request::pull("t", 1, 0).with("consumerGroup", "busy"));
    link.ok(&Request::commit("t", 1, 0).with("consumerGroup", "busy"));
    link.ok(&Request::commit("t", 1, 0).with("consumerGroup", "idle"));

    let page = format!("/messages/?position={}", position(&receipt));
    let page = await_text(
        &broker,
        &page,
        "busy delivered, not finished done consumed failed dead letter idle not delivered yet",
    );
    assert!(page.contains("11 bytes. &lt;b&gt;paid&lt;/b&gt;") && page.contains("region eu"), "{page}");
    let found = |query: &str| {
        let page = text(&broker, &format!("/messages/?{query}"), "");
        (page.matches("earlier").count(), page.matches("paid").count())
    };
    for query in
        ["topic=t&key=order-7", "topic=t&key=ID7", &format!("key={offset_id}"), "topic=t&queue=1&offset=0"]
    {
        assert_eq!(found(query), (0, 1), "{query}");
    }
    assert_eq!(found("key=ID7"), (0, 2), "the dead letter is found too");
    assert_eq!(
        [found("topic=t"), found("topic=t&from=1h"), found("topic=t&from=2999-01-01T00:00:00Z")],
        [(1, 1), (1, 1), (0, 0)]
    );
    for (query, answer) in [
        ("topic=t&key=order", "No message was found"),
        ("topic=t&from=noon", "is no time"),
        ("topic=t&queue=99", "has no queue 99"),
        ("topic=t&queue=1&offset=18446744073709551615", "No message was found"),
        ("from=1h", "needs a topic"),
        ("from=18446744073709551615s1000ms", "is no time"),
        ("position=1", "No message is stored"),
        ("position=18446744073709551615", "No message is stored"),
    ] {
        let page = text(&broker, &format!("/messages/?{query}"), "");
        assert!(page.contains(answer), "{query}: {page}");
    }
    let rebound = http::answer(&broker, "/messages/?topic=t", "Host: elsewhere.test\r\n");
    assert!(rebound.starts_with("HTTP/1.1 403") && !rebound.contains("paid"), "{rebound}");
}

#[test]
fn with_accounts_a_message_is_shown_only_to_one_that_could_pull_it() {
    let site = Site::new();
    let broker = site.start_with_accounts(&["--http-token-file", &site.put("token", "the-hunter2-token")]);
    let mut root = Client::of(&broker.address, "root");
    let at = position(&root.ok(&Request::send("t", 0, "confidential").property("KEYS", "k")));
    root.ok(&Request::commit("t", 0, 1));
    root.ok(&Request::commit("t", 0, 1).with("consumerGroup", "rival-group"));
    let as_user = |path: &str, user: &str, password: &str| {
        let credentials = BASE64_STANDARD.encode(format!("{user}:{password}"));
        text(&broker, path, &format!("Authorization: Basic {credentials}\r\n"))
    };
    let detail = format!("/messages/?position={at}");
    eventually("the topic is listed", || as_user("/topics", "", "the-hunter2-token").contains("1 in all"));
    for path in [&*detail, "/messages/?topic=t", "/messages/?topic=t&key=k", "/messages/?key=k"] {
        assert!(as_user(path, "worker", "worker-hunter2").contains("confidential"), "{path}");
        for (user, password) in [("root", "the-hunter2-token"), ("worker", "wrong"), ("", "")] {
            assert!(as_user(path, user, password).starts_with("HTTP/1.1 401"), "{path} {user}");
        }
        for user in ["shop", "watcher", "rival", "nobody"] {
            let page = as_user(path, user, &format!("{user}-hunter2"));
            assert!(
                page.contains("lacks the right consume") || page.contains("No message was found"),
                "{user}: {page}"
            );
            assert!(!page.contains("confidential"), "{user}: {page}");
        }
    }
    let page = as_user(&detail, "worker", "worker-hunter2");
    assert!(page.contains("g consumed") && !page.contains("rival-group"), "{page}");
    assert!(as_user("/topics", "worker", "worker-hunter2").starts_with("HTTP/1.1 401"));
}

#[test]
fn a_replica_names_the_primary_and_a_lost_node_comes_first_on_the_overview() {
    let mut nodes = Nodes::formed();
    let primary = nodes.await_in_sync(3);
    let (replica, other) = ((primary + 1) % 3, (primary + 2) % 3);
    await_text(nodes.node(replica), "/cluster", &format!("{} primary yes yes", nodes.node(primary).address));
    let page = await_text(
        nodes.node(replica),
        "/topics",
        &format!("serves clients at {}", nodes.node(primary).address),
    );
    assert!(page.starts_with("HTTP/1.1 503"), "{page}");
    nodes.running[other] = None;
    await_text(nodes.node(primary), "/", &format!("1 problem {}: ", nodes.peer(other)));
}
