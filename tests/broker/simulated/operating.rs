//! What operators see of groups and do to them.

use kerolox::internals::model::{FaultKind, GroupReport, QueueProgress};
use kerolox::internals::wire::decode_table;
use kerolox::internals::wire::request::{self, QUERY_OFFSET};
use serde_json::{Value, json};

use super::{SECOND, fill, with_topic};
use crate::support::link::{Link, Request, number};

fn report(link: &mut impl Link) -> GroupReport {
    link.ok(&Request::new(request::GROUP_STATUS).with("consumerGroup", "g")).json().unwrap()
}

fn faults(link: &mut impl Link) -> Vec<FaultKind> {
    report(link).faults.iter().map(|fault| fault.kind).collect()
}

#[test]
fn progress_rates_and_totals_are_true() {
    let (simulation, mut link) = with_topic();
    let began_ms = simulation.world().now.wall_ms;
    fill(&mut link, 0, 0..10);
    let tenth_ms = simulation.world().now.wall_ms;
    simulation.advance(SECOND);
    fill(&mut link, 0, 10..60);
    fill(&mut link, 1, 0..5);
    link.ok(&Request::commit("t", 0, 10));
    (10..17).for_each(|offset| _ = link.ok(&Request::pull("t", 0, offset).with("maxMsgNums", 1)));
    simulation.advance(2 * SECOND);

    let answer = link.ok(&Request::new(request::GROUP_PROGRESS).with("consumerGroup", "g"));
    let rows: Vec<(_, QueueProgress)> = decode_table(&answer.body, "offsetTable").unwrap();
    let offsets: Vec<_> =
        rows.iter().map(|(_, it)| [it.consumer_offset, it.pull_offset, it.broker_offset]).collect();
    assert_eq!(offsets, [[10, 17, 60], [0, 0, 5]]);
    assert!((began_ms + 1..=tenth_ms).contains(&rows[0].1.last_timestamp) && rows[1].1.last_timestamp == 0);
    assert_eq!(["msgPutTotalTodayNow", "msgGetTotalTodayNow"].map(|key| link.figure(key)), ["65", "7"]);
    assert!((began_ms..tenth_ms).contains(&link.figure("earliestMessageTimeStamp").parse().unwrap()));
    for (name, key, sum) in
        [("TOPIC_PUT_NUMS", "t", 65), ("GROUP_GET_NUMS", "t@g", 7), ("GROUP_GET_NUMS", "t@h", 0)]
    {
        let rates: Value = link
            .ok(&Request::new(request::RATES).with("statsName", name).with("statsKey", key))
            .json()
            .unwrap();
        assert_eq!([&rates["statsMinute"]["sum"], &rates["statsDay"]["sum"]], [sum, sum]);
    }
    assert_eq!(
        link.ok(&Request::new(request::TOPIC_GROUPS).with("topic", "t")).body,
        br#"{"groupList":["g"]}"#
    );
}

#[test]
fn a_reset_holds_against_an_online_consumer_and_a_restart() {
    let (simulation, mut admin) = with_topic();
    fill(&mut admin, 0, 0..30);
    simulation.advance(SECOND);
    let middle_ms = simulation.world().now.wall_ms;
    fill(&mut admin, 0, 30..40);
    admin.refused(&Request::reset("t", 0), 26, "does not exist");
    let mut consumer = simulation.connect();
    consumer.ok(&Request::commit("t", 0, 40));
    consumer.write(&Request::pull("t", 0, 40).held().encode());
    simulation.advance(SECOND);

    let moved: Vec<(_, u64)> =
        decode_table(&admin.ok(&Request::reset("t", middle_ms)).body, "offsetTable").unwrap();
    assert_eq!(moved.iter().map(|(_, offset)| *offset).collect::<Vec<_>>(), [30, 0]);
    let answer = consumer.read().unwrap();
    assert_eq!((answer.header.code, number(&answer, "nextBeginOffset")), (21, 30));
    let mut former_owner = simulation.connect();
    assert!((0..2).all(|_| former_owner.call(&Request::pull("t", 0, 38)).header.code == 21));
    consumer.refused(&Request::commit("t", 0, 40), 1, "has been reset");
    consumer.ok(&Request::pull("t", 0, 30));
    consumer.ok(&Request::commit("t", 0, 35));

    admin.ok(&Request::reset("t", -1).with("isForce", false));
    assert_eq!(admin.offset(QUERY_OFFSET, "t", 0), 35, "only force skips messages");
    admin.refused(&Request::reset("t", 0).with("queueId", 0).with("offset", 41), 29, "outside the queue");
    admin.ok(&Request::reset("t", 0).with("queueId", 0).with("offset", 3));
    simulation.connect().ok(&Request::pull("t", 0, 3));
    simulation.restart();
    assert_eq!(simulation.connect().offset(QUERY_OFFSET, "t", 0), 3);
}

#[test]
fn rules_and_deletions_are_logged() {
    let (simulation, mut link) = with_topic();
    fill(&mut link, 0, 0..3);
    link.ok(&Request::commit("t", 0, 2));
    link.ok(&Request::new(request::UPDATE_GROUP)
        .body(json!({ "groupName": "g", "consumeEnable": false }).to_string()));
    link.ok(&Request::topic("t", 2).with("attributes", "+message.type=FIFO").with("order", true));
    fill(&mut link, 1, 0..40);
    simulation.restart();
    let mut link = simulation.connect();
    link.refused(&Request::pull("t", 0, 0), 16, "consumeEnable");
    let config: Value = link.ok(&Request::new(request::TOPIC_CONFIG).with("topic", "t")).json().unwrap();
    assert_eq!((&config["attributes"], &config["order"]), (&json!({ "message.type": "FIFO" }), &json!(true)));

    let delete = Request::new(request::DELETE_GROUP).with("groupName", "g");
    link.ok(&delete);
    link.ok(&Request::pull("t", 0, 0));
    assert_eq!(link.offset(QUERY_OFFSET, "t", 0), 2);
    link.ok(&delete.with("removeOffset", true));
    simulation.restart();
    simulation.connect().refused(
        &Request::new(request::GROUP_STATUS).with("consumerGroup", "g"),
        26,
        "does not exist",
    );
}

#[test]
fn silent_faults_show_while_they_last() {
    let (simulation, mut link) = with_topic();
    fill(&mut link, 1, 0..3);
    let member = |client, tags: &str| {
        let mut link = simulation.connect();
        link.ok(&Request::heartbeat(client, "g", "t", |it| {
            it["subscriptionDataSet"][0]["subString"] = tags.into()
        }));
        link
    };
    let (mut first, _second) = (member("first", "a||b"), member("second", "b || a"));
    assert_eq!(faults(&mut link), []);
    let third = member("first", "c\n");
    assert_eq!(faults(&mut link), [FaultKind::DifferentSubscriptions, FaultKind::SharedClientId]);
    drop(third);
    simulation.advance(6 * SECOND);
    assert_eq!(report(&mut link).faults[0].detail, "no member pulls queue 1 of topic t, with a backlog of 3");

    first.call(&Request::pull("t", 1, 0));
    let GroupReport { queues, faults: none, .. } = report(&mut link);
    assert_eq!((queues[1].lag, queues[1].owner.as_deref(), none), (3, Some("first"), vec![]));
    simulation.advance(31 * SECOND);
    assert_eq!(faults(&mut link), [FaultKind::UnpulledBacklog]);
}
