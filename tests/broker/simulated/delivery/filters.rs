//! Members of one group that want different things.

use kerolox::internals::wire::request::{self, LOCK_QUEUES};
use serde_json::{Value, json};

use super::{member_pull, send_tags};
use crate::simulated::{SECOND, with_topic};
use crate::support::link::{Link, Request, bodies, decoded, messages, number};
use crate::support::simulation::{SimulatedLink, Simulation};

fn heartbeat(tag: &str) -> Request {
    Request::heartbeat(tag, "g", "t", |it| it["subscriptionDataSet"][0]["subString"] = tag.into())
}

fn join(simulation: &Simulation, tag: &str) -> SimulatedLink {
    let mut link = simulation.connect();
    link.ok(&heartbeat(tag));
    link
}

fn leave(member: &mut SimulatedLink) {
    member.ok(&Request::new(request::UNREGISTER_CLIENT).with("consumerGroup", "g"));
}

/// The bodies that a member's pull gets, and where it is to go on.
fn pull(member: &mut SimulatedLink, offset: u64) -> (Vec<String>, u64) {
    let answer = member.call(&member_pull(0, offset));
    (bodies(messages(&answer)), number(&answer, "nextBeginOffset"))
}

fn retries(link: &mut SimulatedLink) -> Vec<String> {
    bodies(link.drain("%RETRY%g", 0, 0))
}

#[test]
fn what_only_another_member_wants_is_in_the_retry_topic_before_the_pull_is_answered() {
    let (simulation, mut link) = with_topic();
    let [mut a, _b] = ["a", "b"].map(|tag| join(&simulation, tag));
    send_tags(&mut link, 0, &["b", "a", "c", "b"]);
    assert_eq!(pull(&mut a, 0), (vec!["a".into()], 4));
    simulation.restart();
    let mut link = simulation.connect();
    assert_eq!(retries(&mut link), ["b", "b"]);
    let copies = link.ok(&Request::pull("%RETRY%g", 0, 0));
    assert_eq!(
        (decoded(&copies)[0].text(b"RETRY_TOPIC"), decoded(&copies)[0].draft().reconsume_times),
        ("t", 0)
    );
}

#[test]
fn a_pull_whose_copies_cannot_be_stored_does_not_move_on() {
    let (simulation, mut link) = with_topic();
    let [mut a, _b] = ["a", "b"].map(|tag| join(&simulation, tag));
    send_tags(&mut link, 0, &["b", "a"]);
    simulation.disk().set_faults(|faults| faults.stalled = true);
    assert_eq!(a.call(&member_pull(0, 0)).header.code, 1);
}

#[test]
fn an_orderly_group_waits_until_its_members_agree() {
    let (simulation, mut link) = with_topic();
    let [mut a, mut b] = ["a", "b"].map(|tag| join(&simulation, tag));
    a.ok(&Request::lock(LOCK_QUEUES, "a", "g", "t", 0));
    send_tags(&mut link, 0, &["a", "c", "b", "a"]);
    assert_eq!([pull(&mut a, 0), pull(&mut a, 2)], [(vec!["a".into()], 2), (vec![], 2)]);
    leave(&mut b);
    assert_eq!((pull(&mut a, 2), retries(&mut link)), ((vec!["a".into()], 4), vec![]));
}

#[test]
fn after_a_restart_a_member_that_is_not_back_yet_still_counts() {
    let (simulation, mut link) = with_topic();
    let _old = join(&simulation, "a");
    send_tags(&mut link, 0, &["a", "b"]);
    simulation.restart();
    let mut b = join(&simulation, "b");
    simulation.connect().refused(&member_pull(0, 0), 24, "no subscription");
    assert_eq!((pull(&mut b, 0), retries(&mut b)), ((vec!["b".into()], 2), vec!["a".into()]));

    simulation.advance(41 * SECOND);
    send_tags(&mut b, 0, &["a"]);
    assert_eq!((pull(&mut b, 2).1, retries(&mut b).len()), (3, 1));
}

#[test]
fn a_filter_that_changes_while_the_group_is_stopped_sends_nothing_to_the_retry_topic() {
    let (simulation, mut link) = with_topic();
    leave(&mut join(&simulation, "a"));
    send_tags(&mut link, 0, &["a", "b"]);
    simulation.restart();
    let mut b = join(&simulation, "b");
    assert_eq!((pull(&mut b, 0), retries(&mut b)), ((vec!["b".into()], 2), vec![]));
}

#[test]
fn one_filter_too_many_is_refused() {
    let (simulation, mut link) = with_topic();
    let _members: Vec<_> = (0..32).map(|number| join(&simulation, &format!("tag{number}"))).collect();
    link.refused(&heartbeat("one-more"), 29, "over 32 different filters");
}

#[test]
fn a_canary_that_reads_another_topic_is_dealt_all_of_it_and_shares_the_rest() {
    let (simulation, mut link) = with_topic();
    let [mut a, _b] = ["a", "b"].map(|id| {
        let mut member = simulation.connect();
        member.ok(&Request::heartbeat(id, "g", "t", |_| {}));
        member
    });
    let mut canary = simulation.connect();
    canary.ok(&Request::heartbeat("canary", "g", "t", |it| {
        it["subscriptionDataSet"] =
            json!([{ "topic": "t", "subVersion": 1 }, { "topic": "new", "subVersion": 1 }]);
    }));
    let list = Request::new(request::GROUP_MEMBERS).with("consumerGroup", "g");
    let ids = [&mut a, &mut canary]
        .map(|member| member.ok(&list).json::<Value>().unwrap()["consumerIdList"].take());
    assert_eq!(ids, [json!(["a", "b"]), json!(["canary"])]);

    send_tags(&mut link, 0, &["x", "y"]);
    assert_eq!(
        [pull(&mut a, 0).0.len(), pull(&mut canary, 0).0.len()],
        [2, 0],
        "one member is served at a time"
    );
}
