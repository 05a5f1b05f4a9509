//! The scrub finds damage that nobody has read, and puts right what can be derived.

use kerolox::internals::runtime::{Disk, HealthReport};

use super::damage::stopped;
use super::repair::{HARMS, flip_at, harm, verify};
use super::{SECOND, fill};
use crate::support::link::{Link, Request};
use crate::support::simulation::{SEGMENT_BYTES, Simulation};

fn health(simulation: &Simulation) -> HealthReport {
    simulation.disk().health().report()
}

#[test]
fn it_waits_a_minute_keeps_its_pace_writes_nothing_and_then_rests() {
    let simulation =
        Simulation::started(|it| (it.log.segment_bytes, it.log.memory_bytes) = (Some(4 << 20), 64 << 20));
    let (mut link, disk) = (simulation.connect(), simulation.disk());
    (0..16).for_each(|_| _ = link.ok(&Request::send("t", 0, vec![1; 1_000_000])));
    simulation.advance(SECOND);
    simulation.restart();
    simulation.advance(5 * SECOND);
    let (read, written) = (disk.bytes_read(), disk.write_clock());
    simulation.advance(54 * SECOND);
    assert_eq!(disk.bytes_read(), read);
    simulation.advance(3 * SECOND);
    let early = health(&simulation);
    assert!((1 << 20..10 << 20).contains(&early.scrubbed_bytes) && early.passes == 0, "{early:?}");
    simulation.advance(20 * SECOND);
    let (whole, read) = (health(&simulation), disk.bytes_read());
    assert!((16_000_000..16_200_000).contains(&whole.scrubbed_bytes) && whole.passes == 1, "{whole:?}");
    simulation.advance(5 * 3600 * SECOND);
    assert_eq!(disk.bytes_read(), read);
    simulation.advance(2 * 3600 * SECOND);
    assert_eq!((health(&simulation).passes, disk.write_clock()), (2, written));
}

#[test]
fn it_finds_every_harm_to_a_running_brokers_files_and_mends_all_but_segments() {
    let files = [(".log", 2), (".log", 5), (".index", 2), (".checkpoint", 0), (".checkpoint", 1)];
    for (kind, index) in files.into_iter().chain([("mark", 0), ("identity", 0)]) {
        for how in HARMS {
            println!("{kind} {index}: {how}");
            let (simulation, _) = stopped();
            simulation.start().unwrap();
            simulation.advance(SECOND);
            let name = simulation.files(kind).remove(index);
            harm(&simulation, &name, how);
            simulation.advance(58 * SECOND);
            assert!(health(&simulation).damage.is_empty());
            simulation.advance(20 * SECOND);
            let HealthReport { damage, mended_files, passes, .. } = health(&simulation);
            if kind == ".log" {
                assert!(
                    matches!(&damage[..], [it] if it.contains(&name) && it.contains("log repair")),
                    "{damage:?}"
                );
            } else {
                assert_eq!((damage.len(), mended_files, passes), (0, 1, 1));
                simulation.kill();
                assert_eq!(verify(&simulation).len(), 0);
            }
        }
    }
}

#[test]
fn a_pass_after_a_restart_does_not_always_begin_at_the_oldest_segment() {
    let (simulation, _) = stopped();
    (0..5).for_each(|segment| flip_at(&simulation, (segment * SEGMENT_BYTES + 10) as u64));
    let first_found = |_| {
        simulation.restart();
        simulation.advance(59 * SECOND);
        loop {
            simulation.step();
            if let Some(first) = health(&simulation).damage.first() {
                return first.clone();
            }
        }
    };
    assert!((0..6).map(first_found).collect::<std::collections::BTreeSet<_>>().len() > 1);
}

#[test]
fn what_a_reader_meets_is_reported_at_once_and_a_file_put_back_is_noticed() {
    let (simulation, [stored, _]) = stopped();
    let name = simulation.files(".log").remove(2);
    harm(&simulation, &name, "flipped");
    simulation.start().unwrap();
    assert!(simulation.connect().try_drain("t", 0, 0).is_err());
    simulation.advance(SECOND);
    assert!(health(&simulation).damage[0].contains(&name));
    harm(&simulation, &name, "flipped");
    simulation.advance(70 * SECOND);
    assert!(health(&simulation).damage.is_empty() && simulation.connect().drain("t", 0, 0) == stored);
}

#[test]
fn retention_gets_past_a_segment_that_has_gone_missing() {
    let simulation = Simulation::started(|it| it.log.retention_bytes = Some(4 * SEGMENT_BYTES as u64));
    let mut link = simulation.connect();
    fill(&mut link, 0, 0..40);
    simulation.disk().remove(&simulation.files(".log")[0]).unwrap();
    fill(&mut link, 0, 40..300);
    assert!(simulation.files(".log").len() <= 10);
}
