//! A queue that a shrink has retired returns to the route for whoever needs its messages.

use kerolox::internals::model::Phase;
use kerolox::internals::wire::request::{LOCK_QUEUES, QUERY_OFFSET};

use super::{beginning, send_tags};
use crate::simulated::{SECOND, with_topic};
use crate::support::link::{Link, Request, number};
use crate::support::simulation::{SimulatedLink, Simulation};

/// Four queues with three messages each, which group `g` has consumed, shrunk to one. No queue counts as young.
fn shrunk(topic: Request) -> (Simulation, SimulatedLink) {
    let simulation = Simulation::started(|settings| settings.young_queue_age = Default::default());
    let mut link = simulation.connect();
    link.ok(&topic);
    for queue in 0..4 {
        send_tags(&mut link, queue, &["a", "b", "c"]);
        link.ok(&Request::commit("t", queue, 3));
    }
    link.ok(&Request::resize("t", 1));
    simulation.advance(3 * SECOND);
    assert_eq!(simulation.route("t").0, 1);
    (simulation, link)
}

fn join(link: &mut SimulatedLink, group: &str, from: &str) {
    link.ok(&Request::heartbeat("c", group, "t", |it| it["consumeFromWhere"] = from.into()));
}

#[test]
fn a_reset_brings_retired_queues_back_until_they_are_consumed_again() {
    let (simulation, mut link) = shrunk(Request::topic("t", 4));
    link.ok(&Request::reset("t", 0));
    assert_eq!(simulation.route("t"), (4, 1));
    simulation.restart();
    simulation.advance(60 * SECOND);
    assert_eq!(simulation.route("t"), (4, 1));

    let mut link = simulation.connect();
    for queue in 0..4 {
        let offset = beginning(&mut link, queue);
        assert_eq!(link.drain("t", queue, offset).len(), 3);
        link.ok(&Request::commit("t", queue, 3));
    }
    simulation.advance(3 * SECOND);
    assert_eq!((simulation.route("t"), link.status("t").phase), ((1, 1), Phase::Steady));
}

#[test]
fn a_new_group_brings_them_back_only_if_it_wants_old_messages() {
    let (simulation, mut link) = shrunk(Request::topic("t", 4));
    join(&mut link, "late", "CONSUME_FROM_LAST_OFFSET");
    join(&mut link, "g", "CONSUME_FROM_FIRST_OFFSET");
    link.ok(&Request::reset("t", -1));
    simulation.advance(3 * SECOND);
    assert_eq!(simulation.route("t"), (1, 1));

    join(&mut link, "all", "CONSUME_FROM_FIRST_OFFSET");
    simulation.advance(3 * SECOND);
    assert_eq!(simulation.route("t"), (4, 1));
    let blockers = link.status("t").blockers;
    assert_eq!(
        blockers.iter().map(|it| (it.group.as_deref(), it.messages)).collect::<Vec<_>>(),
        [(Some("all"), 9)]
    );
}

#[test]
fn growing_back_does_not_put_a_group_past_what_it_has_not_read() {
    let (simulation, mut link) = shrunk(Request::topic("t", 4));
    join(&mut link, "all", "CONSUME_FROM_FIRST_OFFSET");
    drop(link);
    let mut link = simulation.connect();
    link.ok(&Request::resize("t", 4));
    simulation.advance(15 * SECOND);
    assert_eq!(simulation.route("t"), (4, 4));
    let query = Request::on_queue(QUERY_OFFSET, "t", 3);
    assert_eq!(number(&link.ok(&query.with("consumerGroup", "all")), "offset"), 0);
    assert_eq!(beginning(&mut link, 3), 3);
}

#[test]
fn what_a_forced_shrink_gave_up_stays_given_up() {
    let (simulation, mut link) = with_topic();
    join(&mut link, "g", "CONSUME_FROM_FIRST_OFFSET");
    send_tags(&mut link, 1, &["a", "b"]);
    link.ok(&Request::resize("t", 1).with("force", true));
    simulation.advance(3 * SECOND);
    link.ok(&Request::commit("t", 1, 1));
    join(&mut simulation.connect(), "g", "CONSUME_FROM_FIRST_OFFSET");
    simulation.advance(3 * SECOND);
    assert_eq!(simulation.route("t"), (1, 1));
}

#[test]
fn a_new_orderly_group_reads_the_retired_queues_before_what_came_after_the_shrink() {
    let (simulation, mut link) = shrunk(Request::ordered_topic("t", 4, 4));
    send_tags(&mut link, 3, &["later"]);
    link.ok(&Request::heartbeat("c", "o", "t", |it| {
        it["consumeFromWhere"] = "CONSUME_FROM_FIRST_OFFSET".into()
    }));
    link.ok(&Request::lock(LOCK_QUEUES, "c", "o", "t", 0));
    let commit = |link: &mut SimulatedLink, queue| {
        _ = link.ok(&Request::commit("t", queue, 3).with("consumerGroup", "o"))
    };
    let pull = Request::pull("t", 0, 3).with("consumerGroup", "o");
    commit(&mut link, 0);
    assert_eq!(link.call(&pull).header.code, 19);
    simulation.advance(SECOND);
    assert_eq!(simulation.route("t").0, 4);
    (1..4).for_each(|queue| commit(&mut link, queue));
    assert_eq!(link.call(&pull).header.code, 0);
}
