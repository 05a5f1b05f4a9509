use kerolox::internals::wire::FLAG_HOLD;
use kerolox::internals::wire::request::{self, LOCK_QUEUES, QUERY_OFFSET, UNLOCK_QUEUES};
use serde_json::Value;

use super::{SECOND, fill, with_topic};
use crate::support::link::{Link, Request, messages};
use crate::support::simulation::SimulatedLink;

fn members(link: &mut impl Link) -> Value {
    let answer = link.ok(&Request::new(request::GROUP_MEMBERS).with("consumerGroup", "g"));
    answer.json::<Value>().unwrap()["consumerIdList"].take()
}

fn notices(link: &mut SimulatedLink) -> usize {
    std::iter::from_fn(|| link.try_read())
        .filter(|frame| frame.header.code == request::MEMBERS_CHANGED)
        .count()
}

/// A push consumer's pull, which leaves the subscription to the group.
pub fn group_pull(version: i64) -> Request {
    Request::pull("t", 0, 0)
        .held()
        .with("sysFlag", FLAG_HOLD)
        .without("subscription")
        .with("subVersion", version)
}

#[test]
fn membership_ends_with_a_goodbye_a_closed_connection_or_silence() {
    let (simulation, mut a) = with_topic();
    let [mut b, mut c, mut d] = [(); 3].map(|()| simulation.connect());
    for (link, id) in [(&mut b, "b"), (&mut c, "c"), (&mut d, "d"), (&mut a, "a")] {
        link.ok(&Request::heartbeat(id, "g", "t", |_| {}));
    }
    assert_eq!(members(&mut a), serde_json::json!(["a", "b", "c", "d"]));
    b.ok(&Request::new(request::UNREGISTER_CLIENT).with("clientID", "b").with("consumerGroup", "g"));
    drop(c);
    simulation.advance(100 * SECOND);
    assert_eq!(notices(&mut a), 2);
    a.ok(&Request::heartbeat("a", "g", "t", |_| {}));
    assert_eq!(members(&mut d), serde_json::json!(["a", "d"]));
    simulation.advance(30 * SECOND);
    assert_eq!((notices(&mut a), members(&mut a)), (1, serde_json::json!(["a"])));
    a.ok(&Request::new(request::TOPIC_CONFIG).with("topic", "%RETRY%g"));
}

#[test]
fn a_pull_that_overtakes_the_heartbeat_is_held_and_the_subscription_is_durable() {
    let (simulation, mut link) = with_topic();
    ["a", "b"].iter().for_each(|tag| _ = link.ok(&Request::send("t", 0, *tag).tagged(tag)));
    let mut consumer = simulation.connect();
    consumer.write(&group_pull(1).encode());
    simulation.advance(SECOND);
    link.ok(&Request::heartbeat("c", "g", "t", |c| c["subscriptionDataSet"][0]["subString"] = "b".into()));
    assert_eq!(messages(&consumer.read().unwrap()), [(1, b"b".to_vec())]);
    consumer.refused(&group_pull(2), 25, "older subscription");
    consumer.refused(&group_pull(0).with("consumerGroup", "other"), 24, "no subscription");
    simulation.restart();
    // Go always sends version 0.
    assert_eq!(messages(&simulation.connect().ok(&group_pull(0))), [(1, b"b".to_vec())]);
}

#[test]
fn a_new_group_starts_where_it_asks_unless_the_queue_is_young_or_newer_than_the_group() {
    let (simulation, mut link) = with_topic();
    let start = |link: &mut SimulatedLink, group: &str, from: &str, topic: &str, queue| {
        link.ok(&Request::heartbeat("c", group, topic, |c| c["consumeFromWhere"] = from.into()));
        link.call(&Request::on_queue(QUERY_OFFSET, topic, queue).with("consumerGroup", group)).header.code
    };
    let (first, last, time) =
        ("CONSUME_FROM_FIRST_OFFSET", "CONSUME_FROM_LAST_OFFSET", "CONSUME_FROM_TIMESTAMP");
    fill(&mut link, 0, 0..1);
    assert_eq!([start(&mut link, "young", last, "t", 0), start(&mut link, "timed", time, "t", 0)], [0, 22]);
    assert_eq!(start(&mut link, "early", last, "later", 0), 17);
    link.ok(&Request::send("later", 0, "m"));
    link.ok(&Request::topic("t", 3));
    simulation.advance(SECOND);
    assert_eq!(start(&mut link, "timed", time, "t", 1), 0, "an empty queue");

    simulation.world().now.wall_ms += 3_600_000;
    simulation.restart();
    let mut link = simulation.connect();
    assert_eq!([start(&mut link, "old", last, "t", 0), start(&mut link, "all", first, "t", 0)], [22, 0]);
    assert_eq!(
        [start(&mut link, "early", last, "later", 0), start(&mut link, "late", last, "later", 0)],
        [0, 22]
    );
}

#[test]
fn a_lock_outlives_its_connection_and_a_restart_but_not_its_lease() {
    let (simulation, mut link) = with_topic();
    let is_granted = |client| {
        let answer = simulation.connect().ok(&Request::lock(LOCK_QUEUES, client, "g", "t", 1));
        answer.json::<Value>().unwrap()["lockOKMQSet"][0]["queueId"] == 1
    };
    assert_eq!([is_granted("a"), is_granted("b"), is_granted("a")], [true, false, true]);
    link.ok(&Request::lock(UNLOCK_QUEUES, "b", "g", "t", 1));
    simulation.advance(50 * SECOND);
    simulation.restart();
    simulation.advance(50 * SECOND);
    assert!(!is_granted("b"), "the lease began again");
    simulation.advance(11 * SECOND);
    assert!(is_granted("b"));
    simulation.connect().ok(&Request::lock(UNLOCK_QUEUES, "b", "g", "t", 1));
    simulation.restart();
    assert!(is_granted("a"));
}

#[test]
fn a_member_learns_its_queues_only_once_its_heartbeat_is_durable() {
    let (simulation, mut link) = with_topic();
    simulation.disk().set_faults(|faults| faults.stalled = true);
    link.write(&Request::heartbeat("c", "g", "t", |_| {}).encode());
    link.write(&Request::new(request::GROUP_MEMBERS).with("consumerGroup", "g").encode());
    simulation.advance(SECOND);
    assert!(std::iter::from_fn(|| link.try_read()).all(|frame| !frame.header.is_response()));
    simulation.disk().set_faults(|faults| faults.stalled = false);
    assert_eq!([(); 2].map(|()| link.read_answer().unwrap().header.code), [0, 0]);
}
