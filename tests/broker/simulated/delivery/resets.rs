//! A reset of offsets holds, whatever the consumers and the broker do meanwhile.

use kerolox::internals::wire::request::QUERY_OFFSET;
use kerolox::internals::wire::{FLAG_COMMIT, FLAG_HOLD};

use super::{member_pull, send_tags};
use crate::simulated::{SECOND, fill, with_topic};
use crate::support::link::{Link, Request, number, raw_frame};
use crate::support::simulation::{SimulatedLink, Simulation};

/// The code and the next offset in the answer to a pull that commits the offset which it asks for.
fn committing_pull(member: &mut SimulatedLink, offset: u64) -> (i32, u64) {
    let answer = member
        .call(&member_pull(0, offset).with("sysFlag", FLAG_HOLD | FLAG_COMMIT).with("commitOffset", offset));
    (answer.header.code, number(&answer, "nextBeginOffset"))
}

/// A member of group `g` has consumed ten messages, and the group has then been reset to the first.
fn reset_under_a_consumer() -> (Simulation, SimulatedLink) {
    let (simulation, mut member) = with_topic();
    member.ok(&Request::heartbeat("c", "g", "t", |_| {}));
    send_tags(&mut member, 0, &["m"; 10]);
    committing_pull(&mut member, 10);
    simulation.connect().ok(&Request::reset("t", 0));
    (simulation, member)
}

#[test]
fn a_reset_survives_a_restart_checkpoints_and_any_wait() {
    let (simulation, mut member) = reset_under_a_consumer();
    fill(&mut member, 1, 0..60);
    simulation.restart();
    let mut member = simulation.connect();
    member.refused(&Request::commit("t", 0, 10), 1, "has been reset");
    simulation.advance(600 * SECOND);
    let mut member = simulation.connect();
    member.write(&Request::commit("t", 0, 10).oneway().encode());
    assert_eq!([committing_pull(&mut member, 10), committing_pull(&mut member, 0)], [(21, 0), (0, 10)]);

    committing_pull(&mut member, 10);
    simulation.advance(62 * SECOND);
    send_tags(&mut member, 0, &["m"]);
    simulation.restart();
    assert_eq!(simulation.connect().call(&member_pull(0, 11)).header.code, 19, "it is over");
}

#[test]
fn a_second_holder_of_the_queue_cannot_commit_over_a_reset_that_the_first_has_taken_up() {
    let (simulation, mut first) = reset_under_a_consumer();
    let mut second = simulation.connect();
    second.ok(&Request::heartbeat("d", "g", "t", |_| {}));
    assert_eq!([committing_pull(&mut first, 10), committing_pull(&mut first, 0)], [(21, 0), (0, 10)]);
    assert_eq!(committing_pull(&mut second, 10), (21, 0));
    assert_eq!(first.offset(QUERY_OFFSET, "t", 0), 0);
}

#[test]
fn one_queue_of_an_offline_group_can_be_reset_twice() {
    let (simulation, mut link) = with_topic();
    send_tags(&mut link, 0, &["m"; 10]);
    for offset in [3, 7] {
        // These are the two steps of `mqadmin resetOffsetByTime -q -o`.
        let mut tool = simulation.connect();
        tool.ok(&Request::commit("t", 0, offset));
        tool.ok(&Request::reset("t", 0).with("queueId", 0).with("offset", offset));
        assert_eq!(link.offset(QUERY_OFFSET, "t", 0), offset);
    }
}

#[test]
fn a_consumer_that_asks_for_an_answer_is_not_taken_for_a_tool_after_it_reconnects() {
    let (simulation, _) = reset_under_a_consumer();
    let (commit, mut link) = (Request::commit("t", 0, 10), simulation.connect());
    link.refused(&commit.clone().with("clientID", "c"), 1, "has been reset");
    let from_go = String::from_utf8_lossy(&commit.encode()[8..]).replace("OTHER", "GO");
    link.write(&raw_frame(0, from_go.as_bytes(), b""));
    assert_eq!((link.read_answer().unwrap().header.code, link.offset(QUERY_OFFSET, "t", 0)), (1, 0));
}
