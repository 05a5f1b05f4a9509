use kerolox::internals::wire::request::{
    EARLIEST_STORE_TIME, MAX_OFFSET, MIN_OFFSET, QUERY_OFFSET, TOPIC_CONFIG,
};

use super::{SECOND, fill};
use crate::support::link::{Link, Request, number};
use crate::support::simulation::{SEGMENT_BYTES, Simulation};

#[test]
fn by_size_the_oldest_segments_go_and_settings_stay() {
    let simulation =
        Simulation::started(|settings| settings.log.retention_bytes = Some(4 * SEGMENT_BYTES as u64));
    let mut link = simulation.connect();
    link.ok(&Request::topic("t", 2));
    fill(&mut link, 1, 0..3);
    link.ok(&Request::commit("t", 1, 2));
    let stored = fill(&mut link, 0, 0..400);
    simulation.advance(SECOND);
    simulation.world().settings.shards = 2;
    simulation.restart();

    let mut link = simulation.connect();
    let min = link.offset(MIN_OFFSET, "t", 0);
    assert!(
        (400 - 64..400 - 32).contains(&min),
        "three to four segments of 16 blocks are kept, not from {min}"
    );
    assert_eq!(link.drain("t", 0, min), stored[min as usize..]);
    let moved = link.call(&Request::pull("t", 0, 0));
    assert_eq!((moved.header.code, number(&moved, "nextBeginOffset")), (21, min));
    assert_eq!([MIN_OFFSET, MAX_OFFSET, QUERY_OFFSET].map(|code| link.offset(code, "t", 1)), [3, 3, 2]);
    assert_eq!(number(&link.ok(&Request::send("t", 1, "next")), "queueOffset"), 3);
    assert!(simulation.files(".log").len() <= 10 && simulation.files(".index").len() <= 4);
}

#[test]
fn by_time_nothing_goes_early_and_even_a_slow_log_empties() {
    let simulation = Simulation::started(|settings| settings.log.retention = 100 * SECOND);
    let mut link = simulation.connect();
    link.ok(&Request::topic("t", 1));
    fill(&mut link, 0, 0..20);
    simulation.advance(60 * SECOND);
    let later = fill(&mut link, 0, 20..22);
    simulation.advance(35 * SECOND);
    assert_eq!(link.offset(MIN_OFFSET, "t", 0), 0);
    simulation.advance(60 * SECOND);
    let kept = link.drain("t", 0, 0);
    assert!(
        kept.ends_with(&later) && kept.len() < 16,
        "the first segment has gone, and the second is still young"
    );
    simulation.advance(20 * SECOND);
    assert_eq!(link.offset(MIN_OFFSET, "t", 0), 22);
    let earliest = link.ok(&Request::on_queue(EARLIEST_STORE_TIME, "t", 0));
    assert_eq!(earliest.header.fields.field("timestamp").value, Some("-1"));

    let settled = simulation.disk().write_clock();
    simulation.advance(1000 * SECOND);
    assert_eq!(simulation.disk().write_clock(), settled);
    simulation.restart();
    simulation.connect().ok(&Request::new(TOPIC_CONFIG).with("topic", "t"));
}

#[test]
fn removed_segments_give_their_space_back_in_pieces() {
    let simulation = Simulation::started(|settings| {
        (settings.log.segment_bytes, settings.log.memory_bytes) = (Some(4 << 20), 64 << 20);
        settings.log.retention = 100 * SECOND;
    });
    let mut link = simulation.connect();
    (0..24).for_each(|_| _ = link.ok(&Request::send("t", 0, vec![0; 1 << 20])));
    simulation.advance(90 * SECOND);
    link.ok(&Request::send("t", 0, "young"));
    simulation.advance(20 * SECOND);
    let sizes = simulation.disk().truncations();
    assert!(sizes.len() >= 4 && sizes.chunks(2).all(|pair| pair == [2 << 20, 0]), "{sizes:?}");
    simulation.restart();
    let mut link = simulation.connect();
    let min = link.offset(MIN_OFFSET, "t", 0);
    assert_eq!(link.drain("t", 0, min).last(), Some(&(24, b"young".to_vec())));
}
