//! Members, locks and namespaces when things are not as they should be.

use kerolox::internals::wire::request::{self, LOCK_QUEUES, QUERY_OFFSET, UNLOCK_QUEUES};
use serde_json::{Value, json};

use super::groups::group_pull;
use super::{SECOND, fill, with_topic};
use crate::support::link::{Link, Request, messages};
use crate::support::simulation::{SimulatedLink, Simulation};

fn join(simulation: &Simulation, client: &str) -> SimulatedLink {
    let mut link = simulation.connect();
    link.ok(&Request::heartbeat(client, "g", "t", |_| {}));
    link
}

/// The place that a stock client finds for its id, and the number of members.
fn place(member: &mut SimulatedLink, client: &str) -> (usize, usize) {
    let answer = member.ok(&Request::new(request::GROUP_MEMBERS).with("consumerGroup", "g"));
    let mut ids: Vec<String> =
        serde_json::from_value(answer.json::<Value>().unwrap()["consumerIdList"].take()).unwrap();
    ids.sort();
    (ids.iter().position(|id| id == client).unwrap(), ids.len())
}

fn gets_lock(link: &mut SimulatedLink, client: &str, queue: u32) -> bool {
    let answer = link.call(&Request::lock(LOCK_QUEUES, client, "g", "t", queue));
    answer.json::<Value>().is_ok_and(|granted| granted["lockOKMQSet"][0].is_object())
}

#[test]
fn connections_that_share_a_client_id_take_different_queues() {
    let (simulation, _) = with_topic();
    let mut members = ["a", "twin", "twin!", "twin", "twin", "z"].map(|id| (join(&simulation, id), id));
    let mut places = members.each_mut().map(|(link, id)| place(link, id));
    places.sort_unstable();
    assert_eq!(places, [0, 1, 2, 3, 4, 5].map(|place| (place, 6)));
}

#[test]
fn a_dead_connection_of_a_client_that_has_reconnected_is_dealt_nothing() {
    let (simulation, _) = with_topic();
    let _dead = join(&simulation, "c");
    simulation.advance(SECOND);
    let mut member = join(&simulation, "c");
    simulation.advance(11 * SECOND);
    assert_eq!(place(&mut member, "c"), (0, 1));
}

#[test]
fn a_lock_has_one_holder_among_connections_that_share_a_client_id() {
    let (simulation, _) = with_topic();
    let [mut first, mut second] = [(); 2].map(|()| join(&simulation, "twin"));
    assert_eq!([gets_lock(&mut first, "twin", 0), gets_lock(&mut second, "twin", 0)], [true, false]);
    second.ok(&Request::lock(UNLOCK_QUEUES, "twin", "g", "t", 0));
    assert!(!gets_lock(&mut simulation.connect(), "twin", 0));

    drop(first);
    assert!(!gets_lock(&mut second, "twin", 0), "the first may still be consuming");
    assert!(gets_lock(&mut simulation.connect(), "twin", 0), "the first has reconnected");
}

#[test]
fn with_a_slow_disk_a_lock_request_is_answered_before_java_gives_up() {
    let (simulation, mut link) = with_topic();
    assert!(gets_lock(&mut link, "c", 0));
    simulation.disk().set_faults(|faults| faults.stalled = true);
    let start = simulation.world().now.instant;
    assert!(!gets_lock(&mut link, "c", 1), "a new holder must be durable");
    assert!(gets_lock(&mut link, "c", 0), "a renewal waits for nothing");
    assert!(simulation.world().now.instant - start < SECOND);
    simulation.disk().set_faults(|faults| faults.stalled = false);
    assert!(gets_lock(&mut link, "c", 1));
}

#[test]
fn a_group_that_stops_taking_locks_is_no_longer_held_at_a_cut() {
    let simulation = Simulation::started(|_| {});
    let mut link = simulation.connect();
    link.ok(&Request::ordered_topic("t", 2, 8));
    assert!(gets_lock(&mut link, "old", 0));
    link.ok(&Request::lock(UNLOCK_QUEUES, "old", "g", "t", 0));
    let mut member = join(&simulation, "new");
    fill(&mut link, 1, 0..1);
    link.ok(&Request::resize("t", 1));
    let after = fill(&mut link, 0, 0..1);
    simulation.advance(5 * SECOND);
    assert_eq!(member.drain("t", 0, 0), after);
    assert!(!link.status("t").groups[0].orderly);
}

/// A restarted orderly consumer with a newer subscription, and a group that is new, both work.
fn consumers_work(simulation: &Simulation) {
    let mut member = simulation.connect();
    member
        .ok(&Request::heartbeat("new", "g", "t", |it| it["subscriptionDataSet"][0]["subVersion"] = 2.into()));
    assert!(place(&mut member, "new").1 > 0);
    assert!(gets_lock(&mut member, "new", 0) && !gets_lock(&mut simulation.connect(), "other", 0));
    assert!(!messages(&member.ok(&group_pull(2))).is_empty());
    member.write(&Request::commit("t", 0, 1).oneway().encode());
    assert_eq!(member.offset(QUERY_OFFSET, "t", 0), 1);

    member.ok(&Request::heartbeat("new", "fresh", "t", |_| {}));
    assert!(!messages(&member.ok(&group_pull(1).with("consumerGroup", "fresh"))).is_empty());
}

#[test]
fn consumers_join_lock_and_read_on_a_full_disk_and_the_log_catches_up() {
    let (simulation, mut link) = with_topic();
    drop(join(&simulation, "old"));
    fill(&mut link, 0, 0..2);
    simulation.disk().set_faults(|faults| faults.capacity_bytes = Some(0));
    while link.call(&Request::send("t", 1, vec![0; 3000])).header.code == 0 {}
    let filler = |offset: u64| Request::commit("t", 1, offset % 2).with("consumerGroup", "filler");
    assert!((0..1000).any(|offset| link.call(&filler(offset)).header.code == 14));
    consumers_work(&simulation);
    link.ok(&Request::new(request::DELETE_GROUP).with("groupName", "fresh"));

    simulation.disk().set_faults(|faults| faults.capacity_bytes = None);
    simulation.advance(10 * SECOND);
    simulation.restart();
    let mut link = simulation.connect();
    assert_eq!((link.offset(QUERY_OFFSET, "t", 0), gets_lock(&mut link, "other", 0)), (1, false));
    link.ok(&group_pull(2));
}

#[test]
fn consumers_join_lock_and_read_after_the_log_has_failed() {
    let (simulation, mut link) = with_topic();
    drop(join(&simulation, "old"));
    fill(&mut link, 0, 0..2);
    simulation.disk().set_faults(|faults| faults.calls_until_error = Some(0));
    assert_eq!(link.call(&Request::send("t", 0, "m")).header.code, 1);
    consumers_work(&simulation);
}

#[test]
fn a_heartbeat_without_subscriptions_keeps_them_and_is_asked_for_a_full_one() {
    let (simulation, mut link) = with_topic();
    let stored = fill(&mut link, 0, 0..1);
    link.ok(&Request::heartbeat("c", "g", "t", |_| {}));
    let body = json!({
        "clientID": "c", "heartbeatFingerprint": 7, "withoutSub": true,
        "consumerDataSet": [{ "groupName": "g", "messageModel": "CLUSTERING", "subscriptionDataSet": [] }],
    });
    let short = Request::new(request::HEARTBEAT).body(body.to_string());
    let check = |member: &mut SimulatedLink| {
        assert_eq!(member.ok(&short).header.fields.field("IS_SUB_CHANGE").value, Some("true"));
        assert_eq!(messages(&member.ok(&group_pull(1))), stored);
    };
    check(&mut link);
    simulation.restart();
    check(&mut simulation.connect());
}

#[test]
fn a_second_namespace_is_refused_on_a_topic_and_on_a_group_until_that_is_deleted() {
    let (simulation, mut link) = with_topic();
    let within = |namespace: &str, request: Request| request.with("nsd", true).with("ns", namespace);
    link.ok(&within("alpha", Request::send("orders", 0, "m")));
    link.ok(&within("alpha", Request::heartbeat("c", "g", "orders", |_| {})));
    simulation.restart();

    let mut link = simulation.connect();
    let others = [
        Request::pull("orders", 0, 0).with("consumerGroup", "other"),
        Request::send("orders", 0, "m"),
        Request::find("orders", "key"),
        Request::heartbeat("c", "g", "t", |_| {}),
        Request::commit("t", 0, 0),
        Request::send("%RETRY%g", 0, "m"),
    ];
    others.into_iter().for_each(|request| link.refused(&within("beta", request), 16, "adds a prefix"));
    assert_eq!(messages(&link.ok(&within("alpha", Request::pull("orders", 0, 0)))).len(), 1);
    assert_eq!(link.drain("orders", 0, 0).len(), 1, "tools name no namespace");
    ["alpha", "beta"]
        .iter()
        .for_each(|name| _ = link.ok(&within(name, Request::send("RMQ_SYS_TRACE_TOPIC", 0, "m"))));

    link.ok(&Request::delete_topic("orders"));
    link.ok(&Request::new(request::DELETE_GROUP).with("groupName", "g"));
    link.ok(&within("beta", Request::send("orders", 0, "m")));
    link.ok(&within("beta", Request::heartbeat("c", "g", "orders", |_| {})));
}

#[test]
fn after_a_restart_neither_twin_gets_a_lock_until_its_lease_has_run_out() {
    let (simulation, _) = with_topic();
    let [mut first, _second] = [(); 2].map(|()| join(&simulation, "twin"));
    assert!(gets_lock(&mut first, "twin", 0));
    simulation.restart();
    let mut either = join(&simulation, "twin");
    assert!(!gets_lock(&mut either, "twin", 0));
    simulation.advance(61 * SECOND);
    assert!(gets_lock(&mut either, "twin", 0));
}
