//! A group that is known on a topic never begins a queue at its end.

use std::time::Duration;

use kerolox::internals::wire::request::{MAX_OFFSET, QUERY_OFFSET, SEARCH_OFFSET};

use super::site::Site;
use super::{beginning, send_tags};
use crate::simulated::{SECOND, with_topic};
use crate::support::link::{Link, Request, number};
use crate::support::simulation::Simulation;

const TWO_HOURS_MS: i64 = 7_200_000;

fn heartbeat() -> Request {
    Request::heartbeat("c", "g", "t", |_| {})
}

/// A broker whose topic has three messages that are two hours old, in queue 0.
fn with_old_messages() -> Simulation {
    let (simulation, mut link) = with_topic();
    send_tags(&mut link, 0, &["old"; 3]);
    simulation.world().now.wall_ms += TWO_HOURS_MS;
    simulation
}

/// Where group `g` begins queue 0 on one broker of a site, after its heartbeat there.
fn beginning_on(site: &Site, broker: usize) -> u64 {
    let mut link = site.brokers[broker].connect();
    site.call(&mut link, &heartbeat());
    site.tick(SECOND, 500);
    beginning(&mut link, 0)
}

#[test]
fn a_group_that_never_committed_gets_what_came_after_its_first_heartbeat() {
    let simulation = with_old_messages();
    let mut link = simulation.connect();
    link.ok(&heartbeat());
    assert_eq!(beginning(&mut link, 0), 3);
    // The clock falls, so only positions can tell which messages are newer.
    simulation.world().now.wall_ms -= 60_000;
    send_tags(&mut link, 0, &["new"; 40]);
    simulation.world().now.wall_ms += TWO_HOURS_MS;
    simulation.restart();
    assert_eq!(beginning(&mut simulation.connect(), 0), 3);
}

#[test]
fn a_message_between_a_new_groups_two_questions_is_not_missed() {
    let simulation = with_old_messages();
    let mut link = simulation.connect();
    link.ok(&heartbeat());
    link.refused(&Request::on_queue(QUERY_OFFSET, "t", 0), 22, "no offset");
    send_tags(&mut simulation.connect(), 0, &["new"]);
    assert_eq!(
        [(); 2].map(|()| link.offset(MAX_OFFSET, "t", 0)),
        [3, 4],
        "only the first answer is held back"
    );
}

#[test]
fn with_the_offset_table_full_commits_are_counted_and_nothing_is_skipped() {
    let simulation = with_old_messages();
    let mut link = simulation.connect();
    link.ok(&Request::topic("filler", 1800));
    (0..1800).for_each(|queue| link.write(&Request::commit("filler", queue, 0).oneway().encode()));
    link.ok(&heartbeat());
    simulation.advance(SECOND);
    assert_eq!(beginning(&mut link, 0), 3);
    link.refused(&Request::commit("t", 0, 3), 1, "offsets per shard");

    let mut survey = simulation.world().engine.as_ref().unwrap().shared.survey();
    simulation.advance(SECOND);
    let table = survey.try_recv().unwrap().into_overview().offsets;
    assert_eq!((table.count, table.dropped_commits), (table.limit, 1801 - table.limit as u64));
    send_tags(&mut link, 0, &["new"; 5]);
    simulation.world().now.wall_ms += TWO_HOURS_MS;
    simulation.restart();
    let mut link = simulation.connect();
    link.ok(&heartbeat());
    assert_eq!(beginning(&mut link, 0), 3);
}

#[test]
fn a_lite_pull_consumer_gets_the_start_that_its_application_asks_for() {
    let (simulation, mut link) = with_topic();
    send_tags(&mut link, 0, &["early"; 3]);
    simulation.advance(SECOND);
    let between_ms = simulation.world().now.wall_ms;
    send_tags(&mut link, 0, &["late"; 2]);
    link.ok(&Request::heartbeat("c", "g", "t", |it| it["consumeType"] = "CONSUME_ACTIVELY".into()));

    link.refused(&Request::on_queue(QUERY_OFFSET, "t", 0), 22, "no offset");
    let search = Request::on_queue(SEARCH_OFFSET, "t", 0).with("timestamp", between_ms);
    assert_eq!(number(&link.ok(&search), "offset"), 3);
    assert_eq!(beginning(&mut link, 0), 0, "the last offset of a young queue is its first");
}

#[test]
fn a_timestamp_group_that_never_committed_does_not_search_past_its_origin() {
    let simulation = with_old_messages();
    let mut link = simulation.connect();
    link.ok(&Request::heartbeat("c", "g", "t", |it| {
        it["consumeFromWhere"] = "CONSUME_FROM_TIMESTAMP".into()
    }));
    send_tags(&mut link, 0, &["new"; 2]);
    simulation.world().now.wall_ms += TWO_HOURS_MS;
    link.refused(&Request::on_queue(QUERY_OFFSET, "t", 0), 22, "no offset");
    let half_an_hour_ago = simulation.world().now.wall_ms - 1_800_000;
    let search = Request::on_queue(SEARCH_OFFSET, "t", 0).with("timestamp", half_an_hour_ago);
    assert_eq!(number(&link.ok(&search), "offset"), 3);
}

#[test]
fn a_group_that_another_broker_knows_gets_all_of_a_new_broker_even_if_that_one_has_gone() {
    let site = Site::start(1, 2, |_| {});
    site.brokers[0].connect().ok(&Request::topic("t", 1));
    beginning_on(&site, 0);
    site.tick(SECOND, 500);
    site.brokers[1].connect().ok(&Request::topic("t", 1));
    site.tick(SECOND, 500);
    send_tags(&mut site.brokers[1].connect(), 0, &["new"; 3]);
    site.brokers[0].connect().ok(&Request::delete_topic("t"));
    site.tick(Duration::from_secs(7200), 500);
    assert_eq!(beginning_on(&site, 1), 0);
}

#[test]
fn a_group_that_is_new_to_both_brokers_begins_where_it_came_to_the_first() {
    let site = Site::start(1, 2, |_| {});
    for broker in &site.brokers {
        broker.connect().ok(&Request::topic("t", 1));
        send_tags(&mut broker.connect(), 0, &["old"; 3]);
    }
    site.tick(SECOND, 500);
    assert_eq!(beginning_on(&site, 0), 3);
    send_tags(&mut site.brokers[1].connect(), 0, &["new"; 2]);
    site.tick(60 * SECOND, 500);
    assert_eq!(beginning_on(&site, 1), 3);
}

#[test]
fn if_another_broker_cannot_be_asked_a_group_reads_everything() {
    let site = Site::start(1, 2, |_| {});
    site.brokers[1].connect().ok(&Request::topic("t", 1));
    send_tags(&mut site.brokers[1].connect(), 0, &["old"; 3]);
    site.brokers[0].kill();
    assert_eq!(beginning_on(&site, 1), 0);
}
