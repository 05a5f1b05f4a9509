//! Damage is reported, never served and never cut away; what is derived is rebuilt.

use kerolox::internals::log::{Builder, LogError, Position, Stamp, TopicId, files, record};
use kerolox::internals::model::QueueOffset;
use kerolox::internals::runtime::Disk;
use kerolox::internals::state::{CatalogChange, Lost, QueueChange, Target, Topic};

use super::{SECOND, fill, with_topic};
use crate::support::link::{Link, Messages, Request, messages, number};
use crate::support::simulation::{SEGMENT_BYTES, Simulation};

/// A stopped broker with several segments of messages on queue 0, and a few early ones on queue 1.
pub fn stopped() -> (Simulation, [Messages; 2]) {
    let (simulation, mut link) = with_topic();
    let early = fill(&mut link, 1, 0..20);
    let stored = fill(&mut link, 0, 0..65);
    simulation.advance(SECOND);
    simulation.kill();
    (simulation, [stored, early])
}

/// Flips a bit in the body of the last message that is like `message`.
fn flip(simulation: &Simulation, message: &(u64, Vec<u8>)) {
    let mut is_done = false;
    for name in simulation.files(".log").iter().rev() {
        simulation.disk().tamper(name, |bytes| {
            if let Some(at) = memchr::memmem::rfind(bytes, &message.1).filter(|_| !is_done) {
                (bytes[at + 100], is_done) = (bytes[at + 100] ^ 4, true);
            }
        });
    }
    assert!(is_done);
}

pub fn contents(simulation: &Simulation) -> Vec<Vec<u8>> {
    let (disk, mut all) = (simulation.disk(), Vec::new());
    simulation.files("").iter().for_each(|name| disk.tamper(name, |bytes| all.push(bytes.clone())));
    all
}

#[track_caller]
fn assert_whole(simulation: &Simulation, stored: &[Messages; 2]) {
    simulation.start().unwrap();
    let mut link = simulation.connect();
    assert_eq!([0, 1].map(|queue| link.drain("t", queue, 0)), *stored);
}

#[test]
fn missing_flipped_short_or_misplaced_indexes_are_rebuilt_to_give_the_same_reads() {
    let harms: [fn(&Simulation, &str); 4] = [
        |simulation, name| simulation.disk().remove(name).unwrap(),
        |simulation, name| simulation.disk().tamper(name, |bytes| bytes[70] ^= 1),
        |simulation, name| simulation.disk().tamper(name, Vec::clear),
        |simulation, name| simulation.disk().rename(&simulation.files(".index")[0], name).unwrap(),
    ];
    for (harm, every) in harms.iter().flat_map(|harm| [(harm, 1), (harm, 3)]) {
        let (simulation, stored) = stopped();
        simulation.files(".index").iter().rev().step_by(every).for_each(|name| harm(&simulation, name));
        assert_whole(&simulation, &stored);
    }
}

#[test]
fn a_damaged_checkpoint_gives_way_to_the_older_one_or_to_the_log() {
    for damaged in 1..=2 {
        let (simulation, stored) = stopped();
        let checkpoints = simulation.files(".checkpoint");
        assert_eq!(checkpoints.len(), 2);
        checkpoints
            .iter()
            .rev()
            .take(damaged)
            .for_each(|name| simulation.disk().tamper(name, |bytes| bytes[50] ^= 1));
        assert_whole(&simulation, &stored);
    }
}

#[test]
fn a_damaged_record_is_an_error_and_its_neighbours_are_served_even_with_no_index() {
    for keeps_indexes in [true, false] {
        let (simulation, [stored, _]) = stopped();
        flip(&simulation, &stored[20]);
        simulation
            .files(".index")
            .iter()
            .filter(|_| !keeps_indexes)
            .for_each(|name| simulation.disk().remove(name).unwrap());
        simulation.start().unwrap();
        let mut link = simulation.connect();
        assert_eq!(messages(&link.ok(&Request::pull("t", 0, 17))), stored[17..20]);
        link.refused(&Request::pull("t", 0, 20), 1, ".log is damaged");
        assert_eq!(link.drain("t", 0, 21), stored[21..]);
    }
}

#[test]
fn an_index_that_cannot_be_rebuilt_is_not_tried_without_pause() {
    let (simulation, _) = stopped();
    simulation.disk().remove(&simulation.files(".index")[0]).unwrap();
    simulation.disk().set_faults(|faults| faults.capacity_bytes = Some(0));
    simulation.start().unwrap();
    simulation.advance(SECOND);
    let world = &mut *simulation.world();
    assert!(!world.engine.as_mut().unwrap().archiver.step(world.now).is_zero());
}

#[test]
fn damage_in_the_tail_stops_the_start_and_changes_nothing() {
    // The mark vouches for the last frame, and the frames after it for any other.
    for (offset, keeps_mark) in [(64, true), (62, false)] {
        let (simulation, [stored, _]) = stopped();
        flip(&simulation, &stored[offset]);
        if !keeps_mark {
            simulation.disk().remove("mark").unwrap();
        }
        let before = contents(&simulation);
        let error = simulation.start().unwrap_err().to_string();
        assert!(error.contains(".log is damaged") && error.contains("was synced up to"), "{error}");
        assert!(contents(&simulation) == before);
    }
}

#[test]
fn an_identity_that_no_other_file_bears_out_stops_the_start() {
    let (simulation, _) = stopped();
    let names =
        simulation.files(".checkpoint").into_iter().chain([files::MARK, files::IDENTITY].map(String::from));
    names.for_each(|name| simulation.disk().remove(&name).unwrap());
    assert!(matches!(simulation.start(), Err(LogError::NeedsRepair { file, .. }) if file == files::IDENTITY));
}

/// Writes a frame with one record of `kind` at `blocks` blocks past the log's end, and kills the broker.
fn plant(simulation: &Simulation, blocks: usize, kind: u8) {
    let mut records = Vec::new();
    record::build(&mut records, kind, TopicId::NONE, |out| out.push(1));
    plant_records(simulation, blocks, &records);
}

fn plant_records(simulation: &Simulation, blocks: usize, records: &[u8]) {
    simulation.advance(SECOND);
    let log = simulation.world().engine.as_ref().unwrap().shared.log.clone();
    let durable = log.durable.get();
    let position = durable + blocks * 4096;
    let mut frame =
        Builder::new(log.geometry, Stamp { position, epoch: log.epoch(), durable }, records.len());
    frame.push_all(records);
    let segment = log.geometry.segment(position);
    log.disk.write(&log.writable(segment), segment.offset_of(position), &frame.finish().bytes).unwrap();
    simulation.kill();
}

#[test]
fn a_frame_beyond_a_gap_is_saved_and_never_comes_back() {
    let (simulation, mut link) = with_topic();
    let stored = fill(&mut link, 0, 0..2);
    plant(&simulation, 1, 200);
    // The new epoch's frame fills the gap exactly, and replaying the planted frame would stop the second start.
    for _ in 0..2 {
        simulation.kill();
        simulation.start().unwrap();
        assert_eq!(simulation.connect().drain("t", 0, 0), stored);
    }
    assert_eq!(simulation.files(".cut").len(), 1);
}

#[test]
fn an_unknown_kind_of_record_stops_the_start() {
    let (simulation, _) = with_topic();
    plant(&simulation, 0, 200);
    let error = simulation.start().unwrap_err().to_string();
    assert!(error.contains("newer release") && error.contains("kind 200"), "{error}");
}

#[test]
fn a_young_segment_that_has_gone_with_its_index_does_not_pass_for_expired() {
    let (simulation, _) = stopped();
    for suffix in [".log", ".index"] {
        simulation.disk().remove(&simulation.files(suffix)[0]).unwrap();
    }
    simulation.start().unwrap();
    simulation.advance(30 * SECOND);
    let mut link = simulation.connect();
    assert_eq!(simulation.world().engine.as_ref().unwrap().shared.log.start.get().0, 0);
    link.refused(&Request::pull("t", 1, 0), 1, "damaged");
}

#[test]
fn a_checkpoint_that_the_disk_will_not_read_gives_way_to_the_other() {
    let (simulation, stored) = stopped();
    let newest = simulation.files(".checkpoint").pop().unwrap();
    simulation.disk().set_faults(|faults| faults.bad_sector = Some((newest, 0)));
    simulation.start().unwrap();
    assert!(simulation.connect().drain("t", 0, 0) == stored[0]);
}

#[test]
fn segments_of_unknown_age_expire_a_retention_period_later_though_nothing_follows_them() {
    let (simulation, _) = stopped();
    simulation.disk().remove(&simulation.files(".log")[0]).unwrap();
    simulation.files(".index").iter().for_each(|name| simulation.disk().remove(name).unwrap());
    simulation.world().settings.log.retention = 100 * SECOND;
    simulation.start().unwrap();
    simulation.advance(90 * SECOND);
    simulation.connect().refused(&Request::pull("t", 1, 0), 1, "damaged");
    simulation.advance(300 * SECOND);
    let moved = simulation.connect().call(&Request::pull("t", 1, 0));
    assert_eq!((moved.header.code, number(&moved, "nextBeginOffset")), (21, 20));
}

#[test]
fn a_missing_segment_that_expires_moves_the_queues_that_go_on_after_it() {
    let (simulation, [_, early]) = stopped();
    for suffix in [".log", ".index"] {
        simulation.disk().remove(&simulation.files(suffix)[0]).unwrap();
    }
    simulation.world().settings.log.retention_bytes = Some(5 * SEGMENT_BYTES as u64);
    simulation.start().unwrap();
    simulation.advance(30 * SECOND);
    let mut link = simulation.connect();
    let moved = link.call(&Request::pull("t", 1, 0));
    assert_eq!(moved.header.code, 21, "{}", moved.header.remark);
    let kept = link.drain("t", 1, number(&moved, "nextBeginOffset"));
    assert!(!kept.is_empty() && early.ends_with(&kept));
}

#[test]
fn a_record_with_a_right_checksum_and_impossible_numbers_stops_the_start() {
    let (id, sound) = (TopicId(99), Topic::new("x".into(), 6, Target::of(2), None));
    let changes = [
        CatalogChange::Topic(Topic { active_queues: 0, ..sound.clone() }),
        CatalogChange::Topic(Topic { read_queues: 116, ..sound.clone() }),
        CatalogChange::Topic(Topic { opened_queues: u32::MAX, ..sound.clone() }),
        CatalogChange::Topic(Topic { target: Target::of(1), ..sound.clone() }),
        CatalogChange::Topic(Topic { target: Target::of(u32::MAX), ..sound.clone() }),
        CatalogChange::LogStart(Position(1)),
        CatalogChange::LogStart(Position(1 << 40)),
    ];
    let mut cases = vec![Vec::new(); changes.len() + 2];
    QueueChange::Lost(Lost { queue: 0, from: QueueOffset::ZERO, to: QueueOffset::MAX, store_ms: 0 })
        .encode(id, &mut cases[0]);
    CatalogChange::Topic(sound).encode(TopicId::NONE, &mut cases[1]);
    changes.iter().zip(&mut cases[2..]).for_each(|(change, out)| change.encode(id, out));
    for records in cases {
        let (simulation, _) = with_topic();
        plant_records(&simulation, 0, &records);
        assert!(matches!(simulation.start(), Err(LogError::NeedsRepair { .. })), "{records:?}");
    }
}
