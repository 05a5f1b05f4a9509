//! What waits for a slow disk, and what must not.

use kerolox::internals::wire::request::BROKER_STATUS;

use super::{SECOND, fill, with_topic};
use crate::support::link::{Link, Request, bodies, messages};
use crate::support::simulation::Simulation;

const ROUNDS: usize = 30;

/// A restarted broker with about one message of the key `k` in each segment, and the times just before those.
fn with_many_segments() -> (Simulation, Vec<i64>) {
    let (simulation, mut link) = with_topic();
    let mut times = Vec::new();
    for round in 0..ROUNDS {
        simulation.tick(SECOND, 100);
        times.push(simulation.world().now.wall_ms);
        link.ok(&Request::send("t", 0, round.to_string()).property("KEYS", "k"));
        fill(&mut link, 1, 0..15);
    }
    simulation.advance(SECOND);
    simulation.world().settings.log.memory_bytes = 128 << 20;
    simulation.restart();
    simulation.advance(SECOND);
    (simulation, times)
}

#[test]
fn a_lookup_reads_no_segment_outside_its_time_range() {
    let (simulation, times) = with_many_segments();
    for round in [ROUNDS - 2, 3] {
        let before = simulation.disk().read_count();
        let lookup = Request::find("t", "k")
            .with("beginTimestamp", times[round])
            .with("endTimestamp", times[round + 1] - 1);
        assert_eq!(bodies(messages(&simulation.connect().ok(&lookup))), [round.to_string()]);
        let reads = simulation.disk().read_count() - before;
        assert!(reads <= 6, "{reads} reads");
    }
}

#[test]
fn a_lookup_reads_the_segments_in_its_range_in_parallel() {
    let (simulation, _) = with_many_segments();
    let mut link = simulation.connect();
    link.write(&Request::find("t", "k").encode());
    // The disk stalls again and again, and the reads that the lookup has started pile up meanwhile.
    let mut most_at_once = 0;
    let answer = loop {
        simulation.disk().set_faults(|faults| faults.stalled = true);
        simulation.tick(SECOND / 100, 500);
        most_at_once = most_at_once.max(simulation.disk().reads_in_flight());
        simulation.disk().set_faults(|faults| faults.stalled = false);
        simulation.tick(SECOND / 100, 20);
        if let Some(answer) = link.try_read() {
            break answer;
        }
    };
    let newest_first: Vec<_> = (0..ROUNDS).rev().map(|round| round.to_string()).collect();
    assert_eq!(bodies(messages(&answer)), newest_first);
    assert!(most_at_once >= 16, "{most_at_once} reads at once");
}

#[test]
fn no_shard_makes_a_blocking_call() {
    let (simulation, _) = with_many_segments();
    for request in [Request::pull("t", 1, 0), Request::find("t", "k"), Request::new(BROKER_STATUS)] {
        let mut link = simulation.connect();
        link.write(&request.encode());
        let answer = loop {
            // The other threads may block, so only what happens in the shards' turns is counted.
            let before = simulation.disk().blocking_calls();
            for _ in 0..50 {
                let world = &mut *simulation.world();
                world.engine.as_mut().unwrap().shards.iter_mut().for_each(|shard| shard.turn(world.now));
            }
            assert_eq!(simulation.disk().blocking_calls(), before);
            simulation.step();
            if let Some(answer) = link.try_read() {
                break answer;
            }
        };
        assert_eq!(answer.header.code, 0, "{}", answer.header.remark);
    }
}

#[test]
fn each_send_in_a_frame_has_its_own_deadline() {
    let (simulation, mut old) = with_topic();
    let (mut first, mut young) = (simulation.connect(), simulation.connect());
    let log = simulation.world().engine.as_ref().unwrap().shared.log.clone();
    // The first send holds the other two back, so that they share the next frame.
    simulation.disk().set_faults(|faults| faults.stalled = true);
    for (link, pause) in [(&mut first, SECOND), (&mut old, 6 * SECOND), (&mut young, SECOND)] {
        link.write(&Request::send("t", 0, "m").encode());
        simulation.advance(pause);
    }
    let committed = log.committed.get();
    simulation.disk().set_faults(|faults| faults.stalled = false);
    while log.committed.get() == committed {
        simulation.step();
    }
    simulation.disk().set_faults(|faults| faults.stalled = true);
    assert_eq!([&mut first, &mut old].map(|link| link.read().unwrap().header.code), [0, 1]);
    simulation.advance(3 * SECOND);
    simulation.disk().set_faults(|faults| faults.stalled = false);
    assert_eq!(young.read().unwrap().header.code, 0);
}
