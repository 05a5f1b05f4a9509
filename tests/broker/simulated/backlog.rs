use super::SECOND;
use crate::support::history::body;
use crate::support::link::{Link, Messages, Request, messages};
use crate::support::simulation::Simulation;

const QUEUES: u32 = 8;
const MESSAGES: u64 = 2400;
const BODY_BYTES: usize = 1000;

/// A log with its queues' messages in turn, 30 at a time, and none of them in memory.
fn cold_backlog() -> Simulation {
    let simulation = Simulation::started(|settings| {
        (settings.log.segment_bytes, settings.log.memory_bytes) = (Some(4 << 20), 64 << 20);
        settings.shards = 1;
    });
    let mut link = simulation.connect();
    link.ok(&Request::topic("t", QUEUES));
    for first in (0..MESSAGES).step_by(30) {
        for queue in 0..QUEUES {
            let bodies: Vec<_> = (first..first + 30).map(|offset| stored(queue, offset).1).collect();
            link.ok(&Request::batch("t", queue, &bodies));
        }
    }
    simulation.advance(SECOND);
    simulation.restart();
    simulation
}

fn stored(queue: u32, offset: u64) -> (u64, Vec<u8>) {
    (offset, body(u64::from(queue) * MESSAGES + offset, BODY_BYTES))
}

/// Pulls the queues in turn to their ends, and returns how many reads and bytes that took from the disk.
fn drain(simulation: &Simulation, queues: u32) -> (u64, u64) {
    let (disk, mut link) = (simulation.disk(), simulation.connect());
    let before = (disk.read_count(), disk.bytes_read());
    let mut found = vec![Messages::new(); queues as usize];
    while found.iter().any(|found| found.len() < MESSAGES as usize) {
        for (queue, found) in (0..).zip(&mut found).filter(|(_, found)| found.len() < MESSAGES as usize) {
            found.extend(messages(&link.ok(&Request::pull("t", queue, found.len() as u64))));
        }
    }
    for (queue, found) in (0..).zip(found) {
        assert!(found.into_iter().eq((0..MESSAGES).map(|offset| stored(queue, offset))), "queue {queue}");
    }
    (disk.read_count() - before.0, disk.bytes_read() - before.1)
}

#[test]
fn a_lone_queue_reads_little_but_its_own_messages() {
    let (_, bytes) = drain(&cold_backlog(), 1);
    assert!(bytes < 3 * MESSAGES * BODY_BYTES as u64 / 2, "{bytes}");
}

#[test]
fn queues_that_drain_together_share_large_reads() {
    let simulation = cold_backlog();
    let (reads, bytes) = drain(&simulation, QUEUES);
    let batches = u64::from(QUEUES) * MESSAGES / 30;
    assert!(reads < 3 * batches / 4, "{reads} reads for {batches} batches");
    assert!(bytes < 2 * u64::from(QUEUES) * MESSAGES * BODY_BYTES as u64, "{bytes}");
}
