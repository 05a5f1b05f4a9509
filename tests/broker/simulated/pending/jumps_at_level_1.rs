//! The wall clock jumps while an old node keeps the log at format level 1, or just after an upgrade.

use std::sync::Arc;

use kerolox::internals::flush::{Assignment, Member, ReplicationState};
use kerolox::internals::log::Position;
use kerolox::internals::runtime::Now;
use kerolox::internals::wire::request::CHECK_TRANSACTION;

use super::jumps::{TEN_DAYS_MS, advance_to, delivered, jump};
use crate::simulated::{SECOND, fill};
use crate::support::link::{Link, Request};
use crate::support::simulation::{SimulatedLink, Simulation};

/// Starts the only in-sync member of a group, whose other node knows format levels up to `level`.
fn lead(simulation: &Simulation, epoch: u64, level: u32) -> Arc<ReplicationState> {
    let primary = Member { address: "primary".into(), node: 1, incarnation: epoch };
    let in_sync = vec![primary.clone()];
    let assignment = Assignment { version: epoch, epoch, log_id: 0, primary, in_sync, floor: Position(0) };
    let exchange = ReplicationState::new(assignment, 1);
    exchange.levels.expect([("other".into(), level)].into());
    simulation.start_in(Some(exchange.clone())).unwrap();
    exchange
}

fn at_level_1() -> (Simulation, Arc<ReplicationState>, SimulatedLink) {
    let simulation = Simulation::new(1);
    let exchange = lead(&simulation, 1, 1);
    let mut link = simulation.connect();
    link.ok(&Request::topic("t", 2));
    (simulation, exchange, link)
}

fn format_level(simulation: &Simulation) -> u32 {
    simulation.world().engine.as_ref().unwrap().shared.format_level()
}

fn checks(producer: &mut SimulatedLink) -> usize {
    std::iter::from_fn(|| producer.try_read()).filter(|it| it.header.code == CHECK_TRANSACTION).count()
}

/// What follows once the level has been raised.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Then {
    Nothing,
    /// A host whose clock never jumped replays the log, as a replica has done.
    Failover,
    /// It starts from a checkpoint that the primary wrote between the jump and the first clock record.
    FailoverFromCheckpoint,
}

#[test]
fn the_first_clock_record_brings_earlier_jumps_to_every_node_once() {
    let thens = [Then::Nothing, Then::Failover, Then::FailoverFromCheckpoint];
    for (ms, then) in [TEN_DAYS_MS, -TEN_DAYS_MS].into_iter().flat_map(|ms| thens.map(|then| (ms, then))) {
        let (simulation, exchange, mut link) = at_level_1();
        let start = simulation.world().now.instant;
        link.ok(&Request::producer_heartbeat("p"));
        link.ok(&Request::send("t", 0, "before").after_ms(33_000));
        link.ok(&Request::send("t", 0, "half").half().property("CHECK_IMMUNITY_TIME_IN_SECONDS", 3));
        jump(&simulation, ms);
        link.ok(&Request::send("t", 0, "after").after_ms(34_000));
        advance_to(&simulation, start, 4);
        assert_eq!(checks(&mut link), 1, "{ms}");
        if then == Then::FailoverFromCheckpoint {
            fill(&mut link, 1, 0..40);
            simulation.advance(SECOND);
            assert!(!simulation.files(".checkpoint").is_empty());
        }
        assert_eq!(format_level(&simulation), 1);
        exchange.levels.expect([("other".into(), 2)].into());
        simulation.advance(3 * SECOND);
        assert_eq!(format_level(&simulation), 2);
        if then != Then::Nothing {
            simulation.cut_power();
            jump(&simulation, -ms);
            simulation.world().settings.boot.as_mut().unwrap().id += 1;
            lead(&simulation, 2, 2);
        }
        let mut producer = simulation.connect();
        drop(link);
        producer.ok(&Request::producer_heartbeat("p"));
        for (seconds, bodies, count) in [(32, &[][..], 0), (36, &["before", "after"][..], 1)] {
            advance_to(&simulation, start, seconds);
            assert_eq!(delivered(&simulation), bodies, "{ms}, {then:?}, {seconds} s");
            assert_eq!(checks(&mut producer), count, "{ms}, {then:?}, {seconds} s");
        }
    }
}

#[test]
fn a_jump_in_memory_reaches_a_delay_that_is_written_but_not_committed() {
    for ms in [TEN_DAYS_MS, -TEN_DAYS_MS] {
        let (simulation, _, mut link) = at_level_1();
        let start = simulation.world().now.instant;
        simulation.disk().set_faults(|faults| faults.stalled = true);
        link.write(&Request::send("t", 0, "placed").after_ms(10_000).encode());
        simulation.tick(SECOND / 10, 500);
        jump(&simulation, ms);
        simulation.tick(SECOND / 10, 500);
        simulation.disk().set_faults(|faults| faults.stalled = false);
        for (seconds, count) in [(9, 0), (11, 1)] {
            advance_to(&simulation, start, seconds);
            assert_eq!(delivered(&simulation).len(), count, "{ms}, {seconds} s");
        }
        assert_eq!(format_level(&simulation), 1);
    }
}

#[test]
fn timers_from_a_level_1_checkpoint_keep_their_kind() {
    // The jump comes before the timers have been read back, or after.
    for (ms, wait) in [(TEN_DAYS_MS, 0), (TEN_DAYS_MS, 1), (-TEN_DAYS_MS, 0), (-TEN_DAYS_MS, 1)] {
        let (simulation, _, mut link) = at_level_1();
        let Now { instant: start, wall_ms: now_ms } = simulation.world().now;
        link.ok(&Request::send("t", 0, "at").property("TIMER_DELIVER_MS", now_ms + 20_000));
        link.ok(&Request::send("t", 0, "after").after_ms(30_000));
        fill(&mut link, 1, 0..40);
        simulation.advance(SECOND);
        assert!(!simulation.files(".checkpoint").is_empty());
        simulation.cut_power();
        lead(&simulation, 2, 2);
        if wait > 0 {
            simulation.advance(wait * SECOND);
        }
        jump(&simulation, ms);
        let mut expected = if ms > 0 { vec!["at"] } else { Vec::new() };
        for seconds in [10, 29] {
            advance_to(&simulation, start, seconds);
            assert_eq!(delivered(&simulation), expected, "{ms}, {wait}, {seconds} s");
        }
        expected.push("after");
        advance_to(&simulation, start, 31);
        assert_eq!(delivered(&simulation), expected, "{ms}, {wait}");
    }
}
