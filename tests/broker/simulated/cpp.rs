//! The C++ client's habits, in frames of our own.

use kerolox::internals::client::Response;
use kerolox::internals::message::Item;
use kerolox::internals::wire::request;
use serde_json::{Value, json};

use super::{SECOND, with_topic};
use crate::support::link::{Link, Request, bodies, decoded, messages, number, position, raw_frame};
use crate::support::simulation::SimulatedLink;

/// Bare numbers, a final newline, empty ACL fields and never the oneway bit. It reads only JSON, and only strings.
fn call(link: &mut SimulatedLink, code: i32, mut fields: Value, body: &[u8]) -> Response {
    ["AccessKey", "OnsChannel", "Signature"].into_iter().for_each(|name| fields[name] = "".into());
    let header = json!({ "code": code, "extFields": fields, "flag": 0, "language": "CPP", "opaque": 7, "remark": "", "version": 333 });
    link.write(&raw_frame(0, format!("{header}\n").as_bytes(), body));
    loop {
        let raw = link.read_raw();
        let header_end = 8 + u32::from_be_bytes(raw[4..8].try_into().unwrap()) as usize;
        let header: Value = serde_json::from_slice(&raw[8..header_end]).unwrap();
        assert!(header["extFields"].as_object().unwrap().values().all(Value::is_string), "{header}");
        if let Some(answer) = link.try_read().filter(|frame| frame.header.is_response()) {
            assert_eq!(answer.header.code, 0, "{}", answer.header.remark);
            return answer;
        }
    }
}

fn send(properties: &str) -> Value {
    json!({ "a": "producers", "b": "t", "c": "TBW102", "d": 4, "e": 1, "f": 0, "g": "1", "h": 0, "i": properties, "j": "0" })
}

fn heartbeat(model: u8) -> Vec<u8> {
    let subscription = json!({ "topic": "t", "subString": "7", "subVersion": "1800000000000", "tagsSet": ["7"], "codeSet": [7] });
    let consumer = json!({
        "groupName": "g", "consumeType": 1, "messageModel": model, "consumeFromWhere": 4, "subscriptionDataSet": [subscription],
    });
    json!({ "clientID": "1@cpp", "consumerDataSet": [consumer] }).to_string().into()
}

#[test]
fn it_sends_batches_transactions_and_retries_in_its_own_way() {
    let (simulation, mut link) = with_topic();
    let mut packed = Vec::new();
    [b"1", b"2"]
        .iter()
        .for_each(|body| Item { user_flag: 0, body: &body[..], properties: b"TAGS\x017" }.pack(&mut packed));
    let mut batch = send("");
    batch["m"] = "true".into();
    call(&mut link, request::SEND_SHORT, batch, &packed);
    let old_batch = json!({ "topic": "t", "queueId": 1, "sysFlag": 0, "bornTimestamp": "1", "flag": 0, "batch": "1", "unitMode": "0" });
    call(&mut link, request::SEND, old_batch, &packed);
    call(&mut link, request::SEND_SHORT, send("TAGS\u{1}8\u{2}"), b"other tag");
    let half = call(
        &mut link,
        request::SEND_SHORT,
        send("TAGS\u{1}7\u{2}TRAN_MSG\u{1}true\u{2}PGROUP\u{1}producers\u{2}"),
        b"half",
    );
    let verdict = json!({
        "producerGroup": "producers", "commitLogOffset": position(&half), "tranStateTableOffset": number(&half, "queueOffset"),
        "commitOrRollback": 8, "fromTransactionCheck": "0",
    });
    call(&mut link, request::END_TRANSACTION, verdict, b"");

    call(&mut link, request::HEARTBEAT, json!({}), &heartbeat(1));
    let pull = json!({
        "consumerGroup": "g", "topic": "t", "queueId": 1, "queueOffset": "0", "maxMsgNums": 32, "sysFlag": 6, "commitOffset": "0",
        "suspendTimeoutMillis": "15000", "subVersion": "0", "subscription": "7",
    });
    let pulled = call(&mut link, request::PULL, pull, b"");
    assert_eq!(bodies(messages(&pulled)), ["1", "2", "1", "2", "half"]);
    assert!(
        decoded(&pulled).iter().all(|message| message.system_flag() & 0x30 == 0),
        "it cannot read IPv6 hosts"
    );

    let offset = decoded(&pulled)[1].place().physical_offset.to_string();
    call(&mut link, request::SEND_BACK, json!({ "group": "g", "delayLevel": 1, "offset": offset }), b"");
    call(
        &mut link,
        request::UNREGISTER_CLIENT,
        json!({ "clientID": "1@cpp", "producerGroup": "", "consumerGroup": "g" }),
        b"",
    );
    simulation.advance(2 * SECOND);
    assert_eq!(bodies(link.drain("%RETRY%g", 0, 0)), ["2"]);
    link.refused(&Request::new(request::CONSUMER_CONNECTIONS).with("consumerGroup", "g"), 206, "no members");
}

#[test]
fn it_gets_new_offsets_as_an_array_and_a_tool_is_told_when_it_stays_silent() {
    let (simulation, mut member) = with_topic();
    call(&mut member, request::SEND_SHORT, send(""), b"m");
    call(&mut member, request::HEARTBEAT, json!({}), &heartbeat(0));
    let mut admin = simulation.connect();
    let listed: Value =
        admin.ok(&Request::new(request::CONSUMER_CONNECTIONS).with("consumerGroup", "g")).json().unwrap();
    let seen =
        [&listed["connectionSet"][0]["language"], &listed["messageModel"], &listed["consumeFromWhere"]];
    assert_eq!(seen, ["CPP", "BROADCASTING", "CONSUME_FROM_FIRST_OFFSET"]);

    admin.ok(&Request::reset("t", -1));
    let notice = std::iter::from_fn(|| member.read())
        .find(|frame| frame.header.code == request::MOVE_OFFSETS)
        .unwrap();
    let row =
        |queue: u32| json!({ "topic": "t", "brokerName": "broker-a", "queueId": queue, "offset": queue });
    assert_eq!(notice.json::<Value>().unwrap(), json!({ "offsetTable": [row(0), row(1)] }));
    let question = Request::new(request::RUNNING_INFO).with("consumerGroup", "g").with("clientId", "1@cpp");
    admin.refused(&question, 1, "did not answer in time");
}
