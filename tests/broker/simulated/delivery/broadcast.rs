//! A broadcast member gets all that came while it was away.

use kerolox::internals::wire::request::{self, MAX_OFFSET};

use super::{member_pull, send_tags};
use crate::simulated::{SECOND, with_topic};
use crate::support::link::{Link, Request, bodies, messages, progress};
use crate::support::simulation::{SimulatedLink, Simulation};

fn join(simulation: &Simulation, client: &str) -> SimulatedLink {
    let mut link = simulation.connect();
    link.ok(&Request::heartbeat(client, "g", "t", |it| it["messageModel"] = "BROADCASTING".into()));
    link
}

fn leave(mut member: SimulatedLink) {
    member.ok(&Request::new(request::UNREGISTER_CLIENT).with("consumerGroup", "g"));
}

/// What a member gets of a queue for which it has no offset of its own.
fn from_the_end(member: &mut SimulatedLink, queue: u32) -> Vec<String> {
    let end = member.offset(MAX_OFFSET, "t", queue);
    bodies(messages(&member.call(&member_pull(queue, end))))
}

/// Answers the broker's questions for six seconds.
fn report(simulation: &Simulation, member: &mut SimulatedLink, offsets: &[(u32, u64)]) {
    for _ in 0..6 {
        simulation.advance(SECOND);
        while let Some(frame) = member.try_read() {
            if frame.header.code == request::CONSUMER_STATUS {
                member.write(&progress(frame.header.opaque, offsets.to_vec()));
            }
        }
    }
    simulation.advance(SECOND);
}

#[test]
fn a_member_that_was_away_while_the_topic_grew_gets_the_new_queues_and_a_new_member_does_not() {
    let (simulation, mut link) = with_topic();
    leave(join(&simulation, "old"));
    link.ok(&Request::resize("t", 4));
    simulation.advance(15 * SECOND);
    send_tags(&mut link, 3, &["a", "b"]);
    simulation.restart();
    assert_eq!(from_the_end(&mut join(&simulation, "new"), 3), [""; 0]);
    assert_eq!(from_the_end(&mut join(&simulation, "old"), 3), ["a", "b"]);
}

#[test]
fn a_member_that_was_away_while_the_topic_shrank_gets_the_retired_queue_back() {
    let (simulation, mut link) = with_topic();
    let mut member = join(&simulation, "m");
    from_the_end(&mut member, 1);
    send_tags(&mut link, 1, &["a", "b", "c"]);
    member.ok(&member_pull(1, 0));
    report(&simulation, &mut member, &[(1, 1)]);
    leave(member);
    link.ok(&Request::commit("t", 1, 3).with("consumerGroup", "other"));
    link.ok(&Request::resize("t", 1));
    simulation.advance(15 * SECOND);
    assert_eq!(simulation.route("t"), (1, 1));

    let mut member = join(&simulation, "m");
    simulation.advance(SECOND);
    assert_eq!(simulation.route("t"), (2, 1));
    assert_eq!(from_the_end(&mut member, 1), ["b", "c"], "it had pulled these, but not consumed them");
    report(&simulation, &mut member, &[(1, 3)]);
    assert_eq!(simulation.route("t"), (1, 1));
}

#[test]
fn a_member_with_its_own_offsets_gets_nothing_twice() {
    let (simulation, mut link) = with_topic();
    let mut member = join(&simulation, "m");
    from_the_end(&mut member, 0);
    send_tags(&mut link, 0, &["a", "b"]);
    member.ok(&member_pull(0, 0));
    leave(member);
    assert_eq!(from_the_end(&mut join(&simulation, "other"), 0), [""; 0]);
    assert_eq!(join(&simulation, "m").call(&member_pull(0, 2)).header.code, 19);
}

#[test]
fn a_crash_between_a_members_question_and_its_pull_costs_it_nothing() {
    let (simulation, mut link) = with_topic();
    let mut member = join(&simulation, "m");
    from_the_end(&mut member, 0);
    leave(member);
    send_tags(&mut link, 0, &["a", "b"]);
    let end = join(&simulation, "m").offset(MAX_OFFSET, "t", 0);
    simulation.restart();
    assert_eq!(bodies(messages(&join(&simulation, "m").call(&member_pull(0, end)))), ["a", "b"]);
}

#[test]
fn members_with_different_filters_each_get_their_own() {
    let (simulation, mut link) = with_topic();
    let members = ["a", "b"].map(|tag| {
        let mut member = simulation.connect();
        member.ok(&Request::heartbeat(tag, "g", "t", |it| {
            (it["messageModel"], it["subscriptionDataSet"][0]["subString"]) =
                ("BROADCASTING".into(), tag.into());
        }));
        member
    });
    send_tags(&mut link, 0, &["a", "b", "c"]);
    assert_eq!(members.map(|mut member| bodies(messages(&member.ok(&member_pull(0, 0))))), [["a"], ["b"]]);
    assert_eq!(link.offset(MAX_OFFSET, "%RETRY%g", 0), 0);
}

#[test]
fn a_member_is_no_group_and_is_forgotten_after_the_retention_time() {
    let simulation = Simulation::started(|settings| settings.log.retention = 100 * SECOND);
    let offsets = || {
        let mut survey = simulation.world().engine.as_ref().unwrap().shared.survey();
        simulation.advance(SECOND);
        let overview = survey.try_recv().unwrap().into_overview();
        assert_eq!(overview.groups.len(), 1);
        overview.offsets.count
    };
    simulation.connect().ok(&Request::topic("t", 2));
    let mut member = join(&simulation, "m");
    from_the_end(&mut member, 0);
    let groups = member.ok(&Request::new(request::TOPIC_GROUPS).with("topic", "t"));
    assert_eq!(groups.json::<serde_json::Value>().unwrap()["groupList"], serde_json::json!(["g"]));
    leave(member);
    simulation.advance(90 * SECOND);
    assert_eq!(offsets(), 1);
    simulation.advance(160 * SECOND);
    assert_eq!(offsets(), 0);
    let readers = simulation.connect().ok(&Request::new(request::TOPIC_READERS).with("topic", "t"));
    assert_eq!(readers.body, b"[]");
}

#[test]
fn a_reset_reaches_a_member_that_is_away() {
    let (simulation, mut link) = with_topic();
    send_tags(&mut link, 0, &["a", "b"]);
    leave(join(&simulation, "away"));
    let _online = join(&simulation, "online");
    link.ok(&Request::reset("t", 0));
    assert_eq!(bodies(messages(&join(&simulation, "away").call(&member_pull(0, 2)))), ["a", "b"]);
}

#[test]
fn a_group_that_turns_from_broadcast_to_clustering_begins_at_the_end() {
    let simulation = Simulation::started(|settings| settings.young_queue_age = Default::default());
    let mut link = simulation.connect();
    link.ok(&Request::topic("t", 1));
    leave(join(&simulation, "m"));
    send_tags(&mut link, 0, &["a", "b"]);
    link.ok(&Request::heartbeat("m", "g", "t", |_| {}));
    assert_eq!(super::beginning(&mut link, 0), 2);
}

/// A lite pull consumer that has pulled queue 0 and is at its beginning.
fn lite_member(simulation: &Simulation) -> SimulatedLink {
    let mut member = simulation.connect();
    member.ok(&Request::heartbeat("m", "g", "t", |it| {
        (it["messageModel"], it["consumeType"]) = ("BROADCASTING".into(), "CONSUME_ACTIVELY".into());
    }));
    from_the_end(&mut member, 0);
    member
}

#[test]
fn a_reset_reaches_a_lite_pull_member_whose_pull_is_held() {
    let (simulation, mut link) = with_topic();
    send_tags(&mut link, 0, &["a", "b"]);
    let mut member = lite_member(&simulation);
    member.write(&member_pull(0, 2).with("suspendTimeoutMillis", 15_000).encode());
    simulation.advance(SECOND);
    link.ok(&Request::reset("t", 0));
    assert_eq!(bodies(messages(&member.read_answer().unwrap())), ["a", "b"]);
}

#[test]
fn a_member_that_seeks_to_the_end_of_a_queue_that_it_reads_is_obeyed() {
    let (simulation, mut link) = with_topic();
    let mut member = lite_member(&simulation);
    send_tags(&mut link, 0, &["a", "b"]);
    simulation.advance(60 * SECOND);
    assert_eq!(from_the_end(&mut member, 0), [""; 0]);
}

#[test]
fn a_member_that_lets_go_of_a_queue_in_a_resize_and_takes_it_up_again_is_not_seeking() {
    let (simulation, mut link) = with_topic();
    let mut member = lite_member(&simulation);
    link.ok(&Request::resize("t", 3));
    send_tags(&mut link, 0, &["a", "b"]);
    assert_eq!(from_the_end(&mut member, 0), ["a", "b"]);
}

#[test]
fn a_member_that_lets_go_of_what_it_has_pulled_in_a_resize_gets_it_again() {
    let (simulation, mut link) = with_topic();
    let mut member = join(&simulation, "m");
    from_the_end(&mut member, 1);
    link.ok(&Request::resize("t", 3));
    send_tags(&mut link, 1, &["a", "b"]);
    member.ok(&member_pull(1, 0));
    assert_eq!(from_the_end(&mut member, 1), ["a", "b"]);
}
