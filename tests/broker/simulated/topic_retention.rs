//! Topics with a retention of their own, on a broker without a tier.

use kerolox::internals::wire::request::{EDIT_TOPIC, FIND_BY_POSITION, MIN_OFFSET, TOPIC_CONFIG};
use serde_json::Value;

use super::{SECOND, fill, with_topic};
use crate::support::link::{Link, Request, position};
use crate::support::simulation::Simulation;

pub fn retention(topic: &str, seconds: i64) -> Request {
    Request::new(EDIT_TOPIC)
        .with("topic", topic)
        .with("retentionMs", if seconds < 0 { -1 } else { 1000 * seconds })
}

#[test]
fn a_short_retention_stops_every_kind_of_read_on_time_and_not_before() {
    let (simulation, mut link) = with_topic();
    link.ok(&retention("t", 20));
    link.ok(&Request::send("other", 0, "kept"));
    let first = position(&link.ok(&Request::send("t", 0, "first").property("KEYS", "k")));
    fill(&mut link, 0, 1..40);
    simulation.advance(10 * SECOND);
    let later = fill(&mut link, 0, 40..50);
    let by_id = Request::new(FIND_BY_POSITION).with("offset", first);

    simulation.advance(8 * SECOND);
    assert_eq!(link.offset(MIN_OFFSET, "t", 0), 0);
    link.ok(&by_id);
    link.ok(&Request::find("t", "k"));
    simulation.advance(5 * SECOND);
    assert_eq!(link.drain("t", 0, 0), later);
    link.refused(&by_id, 1, "no message is stored");
    link.refused(&Request::find("t", "k"), 22, "no message");

    // What has expired does not come back, whatever the retention becomes.
    link.ok(&retention("t", -1));
    simulation.restart();
    simulation.advance(100 * SECOND);
    let mut link = simulation.connect();
    assert_eq!((link.drain("t", 0, 0), link.drain("other", 0, 0).len()), (later, 1));
}

#[test]
fn a_long_retention_holds_the_log_but_not_the_other_topics_messages() {
    let simulation = Simulation::started(|settings| settings.log.retention = 30 * SECOND);
    let mut link = simulation.connect();
    [Request::topic("t", 1), Request::topic("audit", 1), retention("audit", 300)]
        .iter()
        .for_each(|it| _ = link.ok(it));
    link.ok(&Request::send("audit", 0, "entry"));
    fill(&mut link, 0, 0..60);
    let status = link.status("t").retention.unwrap();
    assert_eq!((status.ms, status.log_held_by.as_deref(), status.log_ms), (30_000, Some("audit"), 300_000));

    simulation.advance(40 * SECOND);
    assert_eq!(link.offset(MIN_OFFSET, "t", 0), 60);
    simulation.restart();
    simulation.advance(240 * SECOND);
    let mut link = simulation.connect();
    assert_eq!(link.drain("audit", 0, 0), [(0, "entry".into())]);
    simulation.advance(50 * SECOND);
    assert_eq!(link.offset(MIN_OFFSET, "audit", 0), 1);
    assert!(simulation.log().start.get().0 > 0);
}

#[test]
fn a_segment_goes_as_soon_as_its_last_topic_lets_it() {
    let (simulation, mut link) = with_topic();
    link.ok(&retention("t", 10));
    fill(&mut link, 0, 0..100);
    simulation.advance(20 * SECOND);
    assert!(simulation.files(".index").len() <= 2, "{:?}", simulation.files(".index"));
}

#[test]
fn a_jump_of_the_clock_expires_nothing_early() {
    let (simulation, mut link) = with_topic();
    link.ok(&retention("t", 600));
    let stored = fill(&mut link, 0, 0..3);
    simulation.advance(SECOND);
    simulation.world().now.wall_ms += 86_400_000;
    simulation.advance(500 * SECOND);
    assert_eq!(simulation.connect().drain("t", 0, 0), stored);
    simulation.advance(200 * SECOND);
    assert_eq!(simulation.connect().offset(MIN_OFFSET, "t", 0), 3);
}

#[test]
fn a_topic_that_outlasts_the_brokers_retention_outlasts_a_jump_of_the_clock() {
    let simulation = Simulation::started(|settings| settings.log.retention = 30 * SECOND);
    let mut link = simulation.connect();
    [Request::topic("t", 1), retention("t", 100_000)].iter().for_each(|it| _ = link.ok(it));
    let stored = fill(&mut link, 0, 0..60);
    // The second jump must not make a short retention late.
    for _ in 0..2 {
        simulation.advance(40 * SECOND);
        simulation.world().now.wall_ms += 200_000_000;
    }
    simulation.advance(SECOND);
    link.ok(&Request::send("short", 0, "m"));
    simulation.advance(40 * SECOND);
    assert_eq!((link.drain("t", 0, 0), link.offset(MIN_OFFSET, "short", 0)), (stored, 1));
}

#[test]
fn a_clock_that_steps_back_does_not_hold_up_older_messages() {
    let (simulation, mut link) = with_topic();
    link.ok(&retention("t", 300));
    fill(&mut link, 0, 0..3);
    simulation.advance(250 * SECOND);
    simulation.world().now.wall_ms -= 100_000;
    simulation.advance(5 * SECOND);
    let mut link = simulation.connect();
    let later = fill(&mut link, 0, 3..5);
    simulation.world().now.wall_ms += 100_000;
    simulation.advance(55 * SECOND);
    assert_eq!(link.drain("t", 0, 0), later);
    simulation.advance(200 * SECOND);
    assert_eq!(simulation.connect().drain("t", 0, 0), later);
}

#[test]
fn what_expires_unread_is_counted_once_for_each_group() {
    let (simulation, mut link) = with_topic();
    link.ok(&Request::heartbeat("c", "idle", "t", |_| {}));
    fill(&mut link, 0, 0..30);
    link.ok(&Request::commit("t", 0, 12));
    link.ok(&Request::commit("t", 0, 30).with("consumerGroup", "done"));
    link.ok(&retention("t", 1));
    simulation.advance(10 * SECOND);

    let mut survey = simulation.world().engine.as_ref().unwrap().shared.survey();
    simulation.advance(SECOND);
    let groups = survey.try_recv().unwrap().into_overview().groups;
    let counts =
        groups.iter().map(|it| (&*it.name, it.expired_unread.iter().map(|(_, count)| count).sum::<u64>()));
    assert_eq!(Vec::from_iter(counts), [("done", 0), ("g", 18), ("idle", 30)]);
}

#[test]
fn reserve_time_sets_the_retention_in_hours() {
    let (_simulation, mut link) = with_topic();
    let with = |change: &str| Request::topic("t", 2).with("attributes", change);
    link.ok(&with("+reserve.time=48"));
    link.ok(&Request::topic("t", 2));
    let config: Value = link.ok(&Request::new(TOPIC_CONFIG).with("topic", "t")).json().unwrap();
    assert_eq!(config["attributes"]["reserve.time"], "48");
    assert_eq!(link.status("t").retention.unwrap().ms, 48 * 3_600_000);
    for bad in ["0", "-2", "1.5", "2h", ""] {
        link.refused(&with(&format!("+reserve.time={bad}")), 29, "takes 1 or more");
    }
    link.ok(&with("-reserve.time"));
    assert!(!link.status("t").retention.unwrap().is_own);
}
