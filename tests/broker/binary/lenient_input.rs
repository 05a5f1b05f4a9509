//! What RocketMQ takes from a client is taken here too, and read by Java's rules.

use kerolox::internals::message::Item;
use kerolox::internals::wire::request;
use serde_json::Value;
use tempfile::TempDir;

use crate::support::link::{Link, Request, bodies, decoded, messages, position, raw_frame};
use crate::support::process::{Broker, Socket, failure};

/// A broker with the topic `t` of two queues, and a connection to it.
fn with_topic() -> (TempDir, Broker, Socket) {
    let directory = tempfile::tempdir().unwrap();
    let broker = Broker::start(directory.path(), &[]);
    let mut link = broker.connect();
    link.ok(&Request::topic("t", 2));
    (directory, broker, link)
}

/// The request's frame, with `raw` in place of the `@` in its header.
fn with_raw_bytes(request: &Request, raw: &[u8]) -> Vec<u8> {
    let frame = request.encode();
    let header_end = 8 + u32::from_be_bytes(frame[4..8].try_into().unwrap()) as usize;
    let parts: Vec<_> = frame[8..header_end].split(|&byte| byte == b'@').collect();
    raw_frame(0, &parts.join(raw), &frame[header_end..])
}

/// A send to `t` with a binary header.
fn binary_send(properties: &[u8]) -> Vec<u8> {
    let mut fields = Vec::new();
    let pairs =
        [(b'b', &b"t"[..]), (b'e', b"0"), (b'f', b"0"), (b'g', b"1"), (b'h', b"0"), (b'i', properties)];
    for (key, value) in pairs {
        fields.extend([&[0, 1, key][..], &(value.len() as u32).to_be_bytes(), value].concat());
    }
    let code = (request::SEND_SHORT as u16).to_be_bytes();
    raw_frame(1, &[&code[..], &[0; 15], &(fields.len() as u32).to_be_bytes(), &fields].concat(), b"m")
}

#[test]
fn text_that_is_not_strict_json_or_utf8_is_stored_as_rocketmq_stores_it() {
    let (_directory, _broker, mut link) = with_topic();
    let send = Request::send("t", 0, "m").property("KEYS", "@");
    let cases = [
        (with_raw_bytes(&send, b"cut\xe4\xb8"), "cut\u{fffd}"),
        (with_raw_bytes(&send, br"half\ud83d"), "half?"),
        (with_raw_bytes(&send, b"a\tb"), "a\tb"),
        (binary_send(b"KEYS\x01binary\xff\x02"), "binary\u{fffd}"),
    ];
    for (frame, key) in cases {
        link.write(&frame);
        let receipt = link.read_answer().unwrap().header;
        assert_eq!(receipt.code, 0, "{key}: {}", receipt.remark);
        assert_eq!(decoded(&link.ok(&Request::find("t", key)))[0].text(b"KEYS"), key);
    }
    link.ok(&Request::new(request::HEARTBEAT).body(&b"{\"clientID\":\"host\xff\"}"[..]));

    // Such a client would get messages with U+FFFD in their tags, and drop them.
    link.write(&with_raw_bytes(&Request::pull("t", 0, 0).with("subscription", "@"), b"\xb8\xb6"));
    let refusal = link.read_answer().unwrap().header;
    assert!(refusal.code == 23 && refusal.remark.contains("is not UTF-8"), "{refusal:?}");
}

#[test]
fn each_value_that_rocketmq_takes_in_a_send_is_taken() {
    let (_directory, _broker, mut link) = with_topic();
    let cases = [
        ("j", "70000", 70_000),
        ("j", "-1", 0),
        ("d", "-1", 0),
        ("l", "", 0),
        ("m", "False", 0),
        ("f", "1792", 0),
    ];
    for (offset, (field, value, attempts)) in (0..).zip(cases) {
        link.ok(&Request::send("t", 0, "m").with(field, value));
        assert_eq!(decoded(&link.ok(&Request::pull("t", 0, offset)))[0].draft().reconsume_times, attempts);
    }
    let mut packed = Vec::new();
    Item { user_flag: 0, body: b"no size", properties: b"" }.pack(&mut packed);
    packed[..4].fill(0);
    link.ok(&Request::send("t", 1, packed).with("m", "TRUE"));
    assert_eq!(bodies(link.drain("t", 1, 0)), ["no size"]);
}

#[test]
fn each_value_that_rocketmq_takes_in_a_pull_is_taken() {
    let (_directory, _broker, mut link) = with_topic();
    link.ok(&Request::send("t", 0, "m"));
    link.ok(&Request::commit("t", 0, 1));
    let pull = || Request::pull("t", 0, 0);
    for request in [
        pull().with("maxMsgNums", 0),
        pull().with("queueOffset", -1),
        pull().held().with("suspendTimeoutMillis", -1),
        pull().with("sysFlag", 5).with("commitOffset", -1),
    ] {
        assert_eq!(bodies(messages(&link.ok(&request))), ["m"]);
    }
    assert_eq!(link.offset(request::QUERY_OFFSET, "t", 0), 1);
}

#[test]
fn a_producer_group_may_have_any_character() {
    let (_directory, _broker, mut link) = with_topic();
    link.ok(&Request::new(request::HEARTBEAT)
        .body(r#"{"clientID":"go","producerDataSet":[{"groupName":"a.b"}]}"#));
    link.ok(&Request::new(request::PRODUCER_CONNECTIONS).with("producerGroup", "a.b"));
    let half = Request::send("t", 0, "m").with("f", 4).property("TRAN_MSG", true).property("PGROUP", "a.b");
    let receipt = link.ok(&half.property("CHECK_IMMUNITY_TIME_IN_SECONDS", 1));
    assert_eq!(link.read().unwrap().header.code, request::CHECK_TRANSACTION);
    link.ok(&Request::verdict(position(&receipt), 8).with("producerGroup", "a.b"));
    assert_eq!(bodies(link.drain("t", 0, 0)), ["m"]);
    link.ok(&Request::new(request::UNREGISTER_CLIENT).with("clientID", "go").with("producerGroup", "a.b"));
}

#[test]
fn a_count_of_zero_hides_queues_from_the_route_and_keeps_their_messages() {
    let (directory, broker, mut link) = with_topic();
    let counts = |broker: &Broker| {
        let route = Socket::to(&broker.name_server).ok(&Request::new(request::ROUTE).with("topic", "t"));
        let queues = route.json::<Value>().unwrap()["queueDatas"][0].take();
        ["readQueueNums", "writeQueueNums", "perm"].map(|name| queues[name].as_u64().unwrap())
    };
    link.ok(&Request::send("t", 1, "before"));
    link.ok(&Request::topic("t", 2).with("writeQueueNums", 0));
    assert_eq!(counts(&broker), [2, 0, 6]);
    link.ok(&Request::send("t", 1, "by a stale route"));
    link.ok(&Request::topic("t", 0));

    drop(broker);
    let broker = Broker::start(directory.path(), &[]);
    let mut link = broker.connect();
    assert_eq!(counts(&broker), [0, 0, 6]);
    link.ok(&Request::topic("t", 2));
    assert_eq!(counts(&broker), [2, 2, 6]);
    assert_eq!(bodies(link.drain("t", 1, 0)), ["before", "by a stale route"]);
    assert!(failure(broker.run(&["topic", "create", "u", "--queues", "0"], b"")).contains("1 to 65536"));
}

#[test]
fn attributes_that_ask_for_what_every_topic_does_are_taken() {
    let (_directory, _broker, mut link) = with_topic();
    for attributes in ["+queue.type=BatchCQ", "+reserve.time=-1,-cleanup.policy"] {
        link.ok(&Request::topic("batched", 1).with("attributes", attributes));
    }
    link.ok(&Request::batch("batched", 0, &[b"1".to_vec(), b"2".to_vec()]));
    assert_eq!(bodies(link.drain("batched", 0, 0)), ["1", "2"]);
}

#[test]
fn a_subscription_selects_each_tag_that_its_client_reads_in_it() {
    let (_directory, _broker, mut link) = with_topic();
    for tag in ["pay", "pay\u{3000}", "\u{a0}", "tab\t"] {
        link.ok(&Request::send("t", 0, tag).tagged(tag));
    }
    for (subscription, tag) in
        [("pay\u{3000}", "pay\u{3000}"), ("\u{a0}", "\u{a0}"), ("x || pay\u{1f}", "pay"), (" tab\t", "tab\t")]
    {
        let pulled = link.ok(&Request::pull("t", 0, 0).with("subscription", subscription));
        assert_eq!(bodies(messages(&pulled)), [tag]);
    }
}

#[test]
fn sql92_compares_numbers_of_any_form_by_value() {
    let (_directory, _broker, mut link) = with_topic();
    let amounts = ["150.5", "3000000000", "１５０", "0x1p8", "99.5", "unknown"];
    for amount in amounts {
        link.ok(&Request::send("t", 0, amount).property("amount", amount).tagged("paid"));
    }
    let mut select = |filter| bodies(messages(&link.ok(&Request::pull("t", 0, 0).sql(filter))));
    assert_eq!(select("amount > 100"), amounts[..4]);
    assert_eq!(select("amount > 100 OR TAGS = 'paid'"), amounts);
}
