//! Settings that change while the broker runs.

use kerolox::internals::wire::request::{BROKER_CONFIG, EDIT_TOPIC, MIN_OFFSET, UPDATE_BROKER_CONFIG};

use super::{SECOND, fill, with_topic};
use crate::support::link::{Link, Request};
use crate::support::simulation::Simulation;

fn update(lines: &str) -> Request {
    Request::new(UPDATE_BROKER_CONFIG).body(lines)
}

fn routed_perm(simulation: &Simulation) -> u8 {
    let route = simulation.world().routes.as_ref().unwrap().route("t", [127, 0, 0, 1].into());
    route.unwrap().queue_datas[0].queues.perm
}

#[test]
fn a_longer_retention_outlasts_a_restart_and_a_shorter_one_acts_at_once() {
    let simulation = Simulation::started(|settings| settings.log.retention = 100 * SECOND);
    let mut link = simulation.connect();
    link.ok(&Request::topic("t", 1));
    link.ok(&update("fileReservedTime=1"));
    fill(&mut link, 0, 0..40);
    simulation.restart();
    simulation.advance(600 * SECOND);
    let mut link = simulation.connect();
    assert_eq!(link.offset(MIN_OFFSET, "t", 0), 0);

    link.ok(&update("retentionMs=default"));
    simulation.advance(10 * SECOND);
    assert_eq!(link.offset(MIN_OFFSET, "t", 0), 40);
}

#[test]
fn a_change_with_any_other_setting_is_refused_whole() {
    let (_simulation, mut link) = with_topic();
    link.refused(&update("fileReservedTime=5\nstorePathRootDir=/tmp"), 16, "storePathRootDir");
    link.refused(&update("fileReservedTime=0"), 29, "1 or more");
    assert!(
        String::from_utf8(link.ok(&Request::new(BROKER_CONFIG)).body)
            .unwrap()
            .contains("fileReservedTime=72\n")
    );
}

#[test]
fn a_drained_broker_leaves_the_producers_routes_and_still_stores_what_comes() {
    let (simulation, mut link) = with_topic();
    link.ok(&update("brokerPermission=4"));
    simulation.restart();
    simulation.advance(SECOND);
    assert_eq!(routed_perm(&simulation), 4);
    let mut link = simulation.connect();
    link.ok(&Request::send("t", 0, "by an old route"));
    link.ok(&update("brokerPermission=6"));
    assert_eq!(routed_perm(&simulation), 6);
}

#[test]
fn a_topics_permission_changes_without_disturbing_its_resize() {
    let (simulation, mut link) = with_topic();
    link.ok(&Request::heartbeat("c", "g", "t", |_| {}));
    link.ok(&Request::send("t", 1, "unread"));
    link.ok(&Request::resize("t", 1));
    let set = Request::new(EDIT_TOPIC).with("topic", "t").with("perm", 4);
    link.ok(&set);
    assert_eq!((routed_perm(&simulation), link.status("t").target_read_queues), (4, 1));
    link.refused(&set.with("topic", "none"), 17, "does not exist");
}
