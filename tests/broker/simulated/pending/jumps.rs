//! When the wall clock jumps, delays, retries and transaction checks keep their length, and times follow the clock.

use kerolox::internals::wire::request::{CHECK_TRANSACTION, MAX_OFFSET};

use crate::simulated::{SECOND, fill, with_topic};
use crate::support::link::{Link, Request, bodies, position};
use crate::support::simulation::Simulation;

pub const TEN_DAYS_MS: i64 = 10 * 86_400_000;

/// What else happens at a jump.
#[derive(Clone, Copy, Debug)]
enum With {
    Nothing,
    RestartDuring,
    RestartAfter,
    CheckpointAndRestartAfter,
}

pub fn jump(simulation: &Simulation, ms: i64) {
    simulation.world().now.wall_ms += ms;
}

fn reboot(simulation: &Simulation) {
    simulation.world().settings.boot.as_mut().unwrap().id += 1;
    simulation.restart();
}

/// Lets time pass until `seconds` after `start`.
pub fn advance_to(simulation: &Simulation, start: std::time::Instant, seconds: u32) {
    let left = start + seconds * SECOND - simulation.world().now.instant;
    simulation.advance(left);
}

pub fn delivered(simulation: &Simulation) -> Vec<String> {
    bodies(simulation.connect().drain("t", 0, 0))
}

#[test]
fn a_clock_that_is_wrong_for_two_seconds_changes_no_delay() {
    for ms in [TEN_DAYS_MS, -TEN_DAYS_MS] {
        let (simulation, mut link) = with_topic();
        let start = simulation.world().now.instant;
        link.ok(&Request::send("t", 0, "30 min").property("DELAY", 16));
        link.ok(&Request::send("t", 0, "2 h").property("TIMER_DELAY_SEC", 7200));
        jump(&simulation, ms);
        link.ok(&Request::send("t", 0, "1 s").property("DELAY", 1));
        link.ok(&Request::send("t", 0, "5 s").after_ms(5000));
        advance_to(&simulation, start, 2);
        jump(&simulation, -ms);
        for (seconds, count) in [(4, 1), (6, 2), (1790, 2), (1801, 3), (7100, 3), (7199, 3), (7201, 4)] {
            advance_to(&simulation, start, seconds);
            assert_eq!(delivered(&simulation), ["1 s", "5 s", "30 min", "2 h"][..count], "{ms}, {seconds} s");
        }
    }
}

#[test]
fn a_jump_that_lasts_moves_no_delay_retry_or_check_even_across_a_restart() {
    let withs = [With::Nothing, With::RestartDuring, With::RestartAfter, With::CheckpointAndRestartAfter];
    for (ms, with) in [TEN_DAYS_MS, -TEN_DAYS_MS].into_iter().flat_map(|ms| withs.map(|with| (ms, with))) {
        let (simulation, mut link) = with_topic();
        let start = simulation.world().now.instant;
        let failed = position(&link.ok(&Request::send("t", 1, "failed")));
        link.ok(&Request::send_back(failed).with("delayLevel", 4));
        link.ok(&Request::send("t", 0, "delayed").after_ms(30_000));
        link.ok(&Request::send("t", 0, "half").half().property("CHECK_IMMUNITY_TIME_IN_SECONDS", 30));
        // Into a checkpoint.
        fill(&mut link, 1, 1..40);
        if let With::RestartDuring = with {
            simulation.kill();
            simulation.freeze(5 * SECOND);
        }
        jump(&simulation, ms);
        if let With::CheckpointAndRestartAfter = with {
            fill(&mut link, 1, 40..80);
        }
        simulation.advance(SECOND);
        if !matches!(with, With::Nothing) {
            simulation.restart();
        }
        let mut producer = simulation.connect();
        producer.ok(&Request::producer_heartbeat("p"));
        for (seconds, count) in [(29, 0), (31, 1)] {
            advance_to(&simulation, start, seconds);
            let checks =
                std::iter::from_fn(|| producer.try_read()).filter(|it| it.header.code == CHECK_TRANSACTION);
            let checks = checks.count() as u64;
            let [timers, retries] =
                ["t", "%RETRY%g"].map(|it| simulation.connect().offset(MAX_OFFSET, it, 0));
            assert_eq!([timers, retries, checks], [count; 3], "{ms}, {with:?}, {seconds} s");
        }
    }
}

#[test]
fn a_timer_that_names_a_time_follows_the_clock() {
    let (simulation, mut link) = with_topic();
    let now_ms = simulation.world().now.wall_ms;
    link.ok(&Request::send("t", 0, "at").property("TIMER_DELIVER_MS", now_ms + 5000));
    link.ok(&Request::send("t", 0, "after").after_ms(60_000));
    fill(&mut link, 1, 0..40);
    simulation.restart();
    jump(&simulation, -TEN_DAYS_MS);
    simulation.advance(10 * SECOND);
    assert!(delivered(&simulation).is_empty());
    jump(&simulation, TEN_DAYS_MS);
    simulation.advance(2 * SECOND);
    assert_eq!(delivered(&simulation), ["at"]);
}

#[test]
fn a_send_that_is_on_its_way_at_the_jump_keeps_its_delay_and_its_recall_handle() {
    for ms in [TEN_DAYS_MS, -TEN_DAYS_MS] {
        let (simulation, mut link) = with_topic();
        let start = simulation.world().now.instant;
        // The first has its place in the log at the jump, and the others wait for theirs.
        simulation.disk().set_faults(|faults| faults.stalled = true);
        for body in ["placed", "waiting", "recalled"] {
            link.write(&Request::send("t", 0, body).after_ms(10_000).encode());
            simulation.tick(SECOND / 10, 500);
        }
        jump(&simulation, ms);
        simulation.disk().set_faults(|faults| faults.stalled = false);
        let receipts = [(); 3].map(|()| link.read().unwrap());
        link.ok(&Request::recall("t", &receipts[2]));
        advance_to(&simulation, start, 9);
        assert!(delivered(&simulation).is_empty());
        advance_to(&simulation, start, 11);
        assert_eq!(delivered(&simulation), ["placed", "waiting"]);
    }
}

#[test]
fn after_a_reboot_the_time_that_the_host_was_down_counts_and_what_is_known_of_a_jump_does_not() {
    // The jump before the reboot, during it and after it.
    let cases = [
        [0, 0, 0],
        [TEN_DAYS_MS, 0, 0],
        [TEN_DAYS_MS, -TEN_DAYS_MS, 0],
        [-TEN_DAYS_MS, TEN_DAYS_MS, 0],
        [0, -TEN_DAYS_MS, TEN_DAYS_MS],
        [0, -TEN_DAYS_MS, 0],
    ];
    for jumps @ [before_ms, during_ms, after_ms] in cases {
        let (simulation, mut link) = with_topic();
        let start = simulation.world().now.instant;
        link.ok(&Request::send("t", 0, "m").after_ms(60_000));
        jump(&simulation, before_ms);
        simulation.advance(SECOND);
        simulation.kill();
        simulation.freeze(20 * SECOND);
        jump(&simulation, during_ms);
        reboot(&simulation);
        simulation.advance(SECOND);
        jump(&simulation, after_ms);
        // A clock that stays behind hides how long the host was down.
        let due = if jumps == [0, -TEN_DAYS_MS, 0] { 81 } else { 60 };
        for (seconds, count) in [(due - 1, 0), (due + 1, 1)] {
            advance_to(&simulation, start, seconds);
            assert_eq!(delivered(&simulation).len(), count, "{jumps:?}, {seconds} s");
        }
    }
}

#[test]
fn a_jump_does_not_make_a_transaction_old_enough_to_be_given_up() {
    let (simulation, _) = with_topic();
    simulation.advance(200 * SECOND);
    let mut link = simulation.connect();
    let id = position(&link.ok(&Request::send("t", 0, "m").half()));
    jump(&simulation, TEN_DAYS_MS);
    simulation.advance(100 * SECOND);
    link.ok(&Request::verdict(id, 8));
    assert_eq!(delivered(&simulation), ["m"]);
}
