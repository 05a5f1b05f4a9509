//! Pending messages keep neither a full disk full nor other messages out for good.

use kerolox::internals::wire::request::MAX_OFFSET;

use crate::simulated::SECOND;
use crate::support::link::{Link, Request, position};
use crate::support::simulation::{SimulatedLink, Simulation};

const SEGMENT_BYTES: usize = 1 << 20;
const BODY_BYTES: usize = 16_000;
const TIMERS_MAX: usize = 1258;

/// A disk of ten segments, whose messages expire after 100 s.
fn with_small_disk() -> (Simulation, SimulatedLink) {
    let simulation = Simulation::started(|settings| {
        (settings.log.segment_bytes, settings.log.memory_bytes) = (Some(SEGMENT_BYTES), 16 << 20);
        settings.log.retention = 100 * SECOND;
    });
    let mut link = simulation.connect();
    link.ok(&Request::topic("t", 2));
    simulation.disk().set_faults(|faults| faults.capacity_bytes = Some(10 * SEGMENT_BYTES as u64));
    (simulation, link)
}

/// Repeats a send until the disk is full, uses up the offsets' reserve, and returns how many were stored.
fn fill_up(link: &mut impl Link, send: &Request) -> u64 {
    let stored = (0..).take_while(|_| link.call(send).header.code == 0).count() as u64;
    assert!((0..2000).any(|offset| link.call(&Request::commit("t", 0, offset % 2)).header.code == 14));
    stored
}

fn wait(simulation: &Simulation, seconds: u32) {
    (0..seconds / 10).for_each(|_| simulation.advance(10 * SECOND));
}

#[test]
fn a_full_disk_frees_itself_however_many_timers_its_oldest_segments_hold() {
    for quarters in [1, 4, 12] {
        let (simulation, mut link) = with_small_disk();
        let timers = (quarters * SEGMENT_BYTES / 4 / BODY_BYTES) as u64;
        (0..timers).for_each(|_| _ = link.ok(&Request::send("t", 1, vec![1; BODY_BYTES]).after_ms(400_000)));
        let plain = Request::send("t", 0, vec![7; BODY_BYTES]);
        fill_up(&mut link, &plain);
        // All expires at once.
        simulation.freeze(150 * SECOND);
        wait(&simulation, 30);
        simulation.connect().ok(&plain);
        simulation.restart();
        wait(&simulation, 250);
        assert_eq!(simulation.connect().offset(MAX_OFFSET, "t", 1), timers, "{quarters} quarters");
    }
}

#[test]
fn a_disk_that_is_full_of_timers_delivers_them_and_frees_itself() {
    let (simulation, mut link) = with_small_disk();
    link.ok(&Request::send("t", 0, "plain"));
    let timers = fill_up(&mut link, &Request::send("t", 1, vec![1; BODY_BYTES]).after_ms(150_000));
    wait(&simulation, 500);
    let mut link = simulation.connect();
    assert_eq!(link.offset(MAX_OFFSET, "t", 1), timers);
    link.ok(&Request::send("t", 0, vec![7; BODY_BYTES]));
}

/// A broker at its limit on timers, of which all but one are of the topic `flood`.
fn flooded() -> (Simulation, SimulatedLink) {
    let simulation = Simulation::started(|settings| settings.log.memory_bytes = 256 << 10);
    let mut link = simulation.connect();
    link.ok(&Request::topic("t", 1));
    for index in 0..TIMERS_MAX {
        let topic = if index == 500 { "t" } else { "flood" };
        link.ok(&Request::send(topic, 0, "m").after_ms(3_600_000));
    }
    link.refused(&Request::send("t", 0, "m").after_ms(1000), 14, "the limit of 1258 pending timers");
    (simulation, link)
}

#[test]
fn retries_have_room_of_their_own_beyond_the_limit_on_timers() {
    let (_simulation, mut link) = flooded();
    let send_back =
        Request::send_back(position(&link.ok(&Request::send("t", 0, "m")))).with("delayLevel", 18);
    link.ok(&Request::send("%RETRY%g", 0, "m").property("DELAY", 18));
    (1..209).for_each(|_| _ = link.ok(&send_back));
    link.refused(&send_back, 14, "the limit of 1467 pending retries and timers");
}

#[test]
fn a_deleted_topic_gives_up_its_room_even_if_a_restart_comes_between() {
    for restarts in [false, true] {
        let (simulation, mut link) = flooded();
        link.ok(&Request::send("flood", 0, "m").half().property("CHECK_IMMUNITY_TIME_IN_SECONDS", 3600));
        link.ok(&Request::delete_topic("flood"));
        if restarts {
            simulation.restart();
        }
        wait(&simulation, 150);
        let mut link = simulation.connect();
        assert_eq!(["timerCongestNum", "halfMessageNum"].map(|key| link.figure(key)), ["1", "0"]);
        link.ok(&Request::send("t", 0, "m").after_ms(1000));
    }
}
