//! A wall clock that jumps deletes nothing early, holds nothing for ever, and leaves searches by time exact.

use kerolox::internals::wire::request::{MIN_OFFSET, SEARCH_OFFSET};

use super::{SECOND, fill};
use crate::support::link::{Link, Request, number};
use crate::support::simulation::Simulation;

const YEAR_MS: i64 = 365 * 86_400_000;

fn started() -> Simulation {
    let simulation = Simulation::started(|settings| settings.log.retention = 1000 * SECOND);
    simulation.connect().ok(&Request::topic("t", 2));
    simulation
}

fn jump(simulation: &Simulation, ms: i64, across_a_restart: bool) {
    simulation.advance(SECOND);
    simulation.world().now.wall_ms += ms;
    across_a_restart.then(|| simulation.restart());
    simulation.advance(SECOND);
}

fn first(simulation: &Simulation, queue: u32) -> u64 {
    simulation.connect().offset(MIN_OFFSET, "t", queue)
}

#[test]
fn a_jump_forwards_counts_only_once_it_has_lasted_a_retention_period() {
    for across_a_restart in [false, true] {
        let simulation = started();
        fill(&mut simulation.connect(), 0, 0..40);
        jump(&simulation, YEAR_MS, across_a_restart);
        simulation.advance(400 * SECOND);
        fill(&mut simulation.connect(), 0, 40..80);
        // The newest message now bears the new time, and that proves nothing.
        jump(&simulation, 0, across_a_restart);
        simulation.advance(550 * SECOND);
        assert_eq!(first(&simulation, 0), 0);
        simulation.advance(100 * SECOND);
        assert_eq!(first(&simulation, 0), 40);
        simulation.advance(400 * SECOND);
        assert_eq!(first(&simulation, 0), 80);
    }
}

#[test]
fn what_was_stored_while_the_clock_was_wrong_stays_its_time_and_then_goes() {
    let cases = [(YEAR_MS, 40), (-YEAR_MS, 3)].into_iter();
    for (ms, count, across_a_restart) in cases.flat_map(|(ms, count)| [(ms, count, false), (ms, count, true)])
    {
        let simulation = started();
        jump(&simulation, ms, across_a_restart);
        fill(&mut simulation.connect(), 1, 0..count);
        jump(&simulation, -ms, across_a_restart);
        fill(&mut simulation.connect(), 0, 0..40);
        simulation.advance(950 * SECOND);
        assert_eq!([0, 1].map(|queue| first(&simulation, queue)), [0, 0], "{ms}");
        simulation.advance(100 * SECOND);
        assert_eq!([0, 1].map(|queue| first(&simulation, queue)), [40, count], "{ms}");
    }
}

#[test]
fn a_search_by_time_is_exact_on_both_sides_of_a_clock_that_was_wrong() {
    let cases = [YEAR_MS, -YEAR_MS].into_iter().flat_map(|ms| [(ms, false), (ms, true)]);
    for ((ms, across_a_restart), wrong_rounds) in cases.flat_map(|case| [(case, 1..3), (case, 2..7)]) {
        let (simulation, mut times) = (started(), Vec::new());
        for round in 0..9 {
            let step = i64::from(round == wrong_rounds.start) - i64::from(round == wrong_rounds.end);
            jump(&simulation, step * ms, across_a_restart && step != 0);
            times.push(simulation.world().now.wall_ms);
            fill(&mut simulation.connect(), 0, round * 5..round * 5 + 5);
        }
        let mut link = simulation.connect();
        for (round, time) in (0..).zip(times).filter(|(round, _)| !wrong_rounds.contains(round)) {
            let search = Request::on_queue(SEARCH_OFFSET, "t", 0).with("timestamp", time);
            let found = number(&link.ok(&search), "offset");
            // Nothing tells on which side of this time the wrong ones were stored, and none may be passed over.
            let earliest = if round == wrong_rounds.end { wrong_rounds.start } else { round };
            assert!([earliest * 5, round * 5].contains(&found), "{found} in round {round} of {ms}");
        }
    }
}
