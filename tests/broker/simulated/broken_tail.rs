//! A start that finds the last frames broken, before the mark has vouched for them.

use std::ops::Range;

use kerolox::internals::log::{LogError, Severity};
use kerolox::internals::runtime::Disk;
use kerolox::internals::wire::request::LOCK_QUEUES;

use super::repair::{flip_at, read_all, segment_of, verify};
use super::{SECOND, fill, with_topic};
use crate::support::history::body;
use crate::support::link::{Link, Messages, Request, bodies, number, position};
use crate::support::simulation::{SEGMENT_BYTES, Simulation};

const HEADER_BYTES: u64 = 48;
const RECORD_BYTES: u64 = 16 + 91 + 1 + 200;

/// A broker that was killed just after it had acknowledged one frame of `count` messages on queue 0. Several segments
/// of messages on queue 1 come before it. Returns the frame's position and both queues' messages.
fn killed(count: u64) -> (Simulation, u64, [Messages; 2]) {
    let (simulation, mut link) = with_topic();
    let earlier = fill(&mut link, 1, 0..50);
    simulation.advance(SECOND);
    let mut mark = Vec::new();
    simulation.disk().tamper("mark", |bytes| mark.clone_from(bytes));
    let frame = simulation.world().engine.as_ref().unwrap().shared.log.durable.get().0;
    let last: Messages = (0..count).map(|offset| (offset, body(offset, 200))).collect();
    link.ok(&Request::batch("t", 0, &last.iter().map(|(_, body)| body.clone()).collect::<Vec<_>>()));
    simulation.kill();
    simulation.disk().tamper("mark", |bytes| *bytes = mark);
    (simulation, frame, [last, earlier])
}

fn zero(simulation: &Simulation, stretch: Range<u64>) {
    let (name, at) = segment_of(stretch.start);
    simulation.disk().tamper(&name, |bytes| bytes[at..][..(stretch.end - stretch.start) as usize].fill(0));
}

fn damage(simulation: &Simulation) -> Vec<String> {
    simulation.disk().health().report().damage.to_vec()
}

/// Only the offsets in `lost` are gone from queue 0, and a consumer that had seen everything gets the next message.
#[track_caller]
fn assert_kept(simulation: &Simulation, stored: &[Messages; 2], lost: Range<u64>) {
    let mut link = simulation.connect();
    let kept: Messages = stored[0].iter().filter(|(offset, _)| !lost.contains(offset)).cloned().collect();
    assert!(read_all(&mut link, "t", 0) == (kept, vec![]), "{lost:?}");
    assert!(read_all(&mut link, "t", 1) == (stored[1].clone(), vec![]));
    link.ok(&Request::send("t", 0, "next"));
    assert_eq!(bodies(link.drain("t", 0, stored[0].len() as u64)), ["next"]);
}

#[test]
fn a_flipped_bit_in_the_last_frame_costs_at_most_its_message_and_is_reported() {
    let record = |offset| HEADER_BYTES + offset * RECORD_BYTES;
    let in_header = (0..HEADER_BYTES).step_by(4).map(|byte| (byte, 0..0));
    let in_records =
        [0, 24, 49].map(|offset| [6, 150].map(|byte| (record(offset) + byte, offset..offset + 1)));
    let in_padding = (record(50) + 1, 0..0);
    for (byte, lost) in in_header.chain(in_records.into_iter().flatten()).chain([in_padding]) {
        println!("byte {byte}");
        let (simulation, frame, stored) = killed(50);
        flip_at(&simulation, frame + byte);
        let findings = verify(&simulation);
        assert!(findings.iter().any(|it| it.detail.contains("were damaged")), "{findings:?}");
        simulation.start().unwrap();
        assert_kept(&simulation, &stored, lost);

        simulation.advance(SECOND);
        simulation.restart();
        assert!(matches!(&damage(&simulation)[..], [it] if it.contains(&format!("position {frame}"))));
        assert!(verify(&simulation).iter().all(|it| it.severity != Severity::Damage));
    }
}

#[test]
fn a_lost_block_of_the_last_frame_costs_only_the_messages_in_it() {
    for (block, lost) in [(0, 0..14), (1, 13..27), (3, 39..50)] {
        let (simulation, frame, stored) = killed(50);
        zero(&simulation, frame + block * 4096..frame + (block + 1) * 4096);
        simulation.start().unwrap();
        assert_kept(&simulation, &stored, lost);
    }
}

#[test]
fn a_lone_message_gives_up_its_offset_though_its_header_is_damaged_too_and_the_mark_is_gone() {
    let (simulation, frame, stored) = killed(1);
    [frame + 13, frame + 200].into_iter().for_each(|at| flip_at(&simulation, at));
    simulation.disk().remove("mark").unwrap();
    simulation.start().unwrap();
    assert_kept(&simulation, &stored, 0..1);
}

#[test]
fn a_frame_that_left_no_trace_is_no_damage_and_skips_no_offset() {
    let (simulation, frame, _) = killed(1);
    zero(&simulation, frame..frame + 4096);
    simulation.start().unwrap();
    simulation.advance(SECOND);
    assert_eq!(damage(&simulation), [""; 0]);
    assert_eq!(number(&simulation.connect().ok(&Request::send("t", 1, "next")), "queueOffset"), 50);
}

#[test]
fn the_repair_at_a_start_leaves_older_damage_alone() {
    let (simulation, frame, _) = killed(50);
    [frame + 200, 5 * 4096 + 200].into_iter().for_each(|at| flip_at(&simulation, at));
    simulation.start().unwrap();
    let (served, errors) = read_all(&mut simulation.connect(), "t", 1);
    assert_eq!((served.len(), errors.len()), (49, 1));
}

#[test]
fn a_power_cut_at_any_call_of_that_start_loses_nothing_more_and_needs_nobody() {
    let is_finished = |calls| {
        println!("{calls} calls");
        let (simulation, frame, stored) = killed(50);
        flip_at(&simulation, frame + HEADER_BYTES + 24 * RECORD_BYTES + 150);
        simulation.disk().set_faults(|faults| faults.calls_until_death = Some(calls));
        let is_finished = simulation.start().is_ok();
        simulation.restart();
        assert_kept(&simulation, &stored, 24..25);
        assert!(!damage(&simulation).is_empty());
        is_finished
    };
    assert!((0..).find(|&calls| is_finished(calls)) > Some(50));
}

#[test]
fn the_report_ends_when_the_file_is_deleted_or_retention_passes_it() {
    for is_deleted in [true, false] {
        let (simulation, frame, _) = killed(50);
        flip_at(&simulation, frame + 200);
        simulation.world().settings.log.retention_bytes = Some(6 * SEGMENT_BYTES as u64);
        simulation.start().unwrap();
        simulation.advance(2 * SECOND);
        assert_eq!(damage(&simulation).len(), 1);
        if is_deleted {
            simulation.disk().remove(&simulation.files(".suspect")[0]).unwrap();
        } else {
            fill(&mut simulation.connect(), 1, 0..120);
        }
        simulation.advance(3 * SECOND);
        assert_eq!((damage(&simulation), simulation.files(".suspect")), (vec![], vec![]));
    }
}

#[test]
fn with_no_room_for_a_repair_the_broker_starts_and_reports_what_it_has_cut() {
    let (simulation, frame, stored) = killed(50);
    flip_at(&simulation, frame + 200);
    simulation.disk().set_faults(|faults| faults.capacity_bytes = Some(0));
    for _ in 0..2 {
        simulation.restart();
        assert_eq!(damage(&simulation).len(), 1);
        assert!(simulation.connect().drain("t", 1, 0) == stored[1]);
    }
}

/// Removes the segments after the one that holds `frame`, and leaves the disk `free_bytes`.
fn tighten(simulation: &Simulation, frame: u64, free_bytes: usize) {
    let disk = simulation.disk();
    for spare in simulation.files(".log").iter().filter(|name| **name > segment_of(frame).0) {
        disk.remove(spare).unwrap();
    }
    disk.sync_names().unwrap();
    let used_bytes = u64::MAX - disk.free_bytes().unwrap();
    disk.set_faults(|faults| faults.capacity_bytes = Some(used_bytes + free_bytes as u64));
}

#[test]
fn power_cuts_at_any_call_of_a_repair_that_only_just_has_room_lose_nothing_more() {
    let is_finished = |calls| {
        println!("{calls} calls");
        let (simulation, frame, stored) = killed(50);
        flip_at(&simulation, frame + HEADER_BYTES + 24 * RECORD_BYTES + 150);
        tighten(&simulation, frame, 3 * SEGMENT_BYTES + 6 * 4096);
        let [is_finished, _] = [(); 2].map(|()| {
            simulation.disk().set_faults(|faults| faults.calls_until_death = Some(calls));
            let is_finished = simulation.start().is_ok();
            simulation.cut_power();
            is_finished
        });
        simulation.start().unwrap();
        simulation.disk().set_faults(|faults| faults.capacity_bytes = None);
        simulation.advance(SECOND);
        assert_kept(&simulation, &stored, 24..25);
        let findings = verify(&simulation);
        assert!(findings.iter().all(|it| it.severity != Severity::Damage), "{findings:?}");
        is_finished
    };
    assert!((0..).find(|&calls| is_finished(calls)) > Some(50));
}

#[test]
fn a_cut_for_lack_of_room_does_not_let_a_later_start_repair_what_is_vouched_for() {
    // The first frame after the cut is at the suspect file's own position.
    for (is_at_cut, has_mark) in [(true, true), (false, true), (false, false)] {
        let (simulation, frame, _) = killed(1);
        flip_at(&simulation, frame + 200);
        simulation.disk().set_faults(|faults| faults.capacity_bytes = Some(0));
        simulation.start().unwrap();
        simulation.disk().set_faults(|faults| faults.capacity_bytes = None);
        simulation.advance(SECOND);
        let mut link = simulation.connect();
        let [first, _] = ["a", "b"].map(|body| position(&link.ok(&Request::send("t", 0, body))));
        simulation.advance(SECOND);
        simulation.kill();
        flip_at(&simulation, if is_at_cut { frame + 13 } else { first + 20 });
        if !has_mark {
            simulation.disk().remove("mark").unwrap();
        }
        assert!(matches!(simulation.start(), Err(LogError::NeedsRepair { .. })), "{is_at_cut} {has_mark}");
    }
}

#[test]
fn a_broken_switch_never_lets_an_orderly_group_read_a_newer_message_first() {
    let simulation = Simulation::started(|_| {});
    let mut link = simulation.connect();
    link.ok(&Request::ordered_topic("t", 2, 8));
    fill(&mut link, 1, 0..1);
    link.ok(&Request::lock(LOCK_QUEUES, "c", "g", "t", 0));
    [0, 1].iter().for_each(|&queue| _ = link.ok(&Request::commit("t", queue, 0)));
    link.ok(&Request::resize("t", 1));
    simulation.advance(5 * SECOND);

    // The next send moves from queue 1 to queue 0. The broker dies as soon as the switch is on the disk.
    let log = simulation.world().engine.as_ref().unwrap().shared.log.clone();
    let (frame, mut mark) = (log.durable.get(), Vec::new());
    simulation.disk().tamper("mark", |bytes| mark.clone_from(bytes));
    link.write(&Request::send("t", 1, "unanswered").encode());
    while log.durable.get() == frame {
        simulation.step();
    }
    simulation.kill();
    simulation.disk().tamper("mark", |bytes| *bytes = mark);
    flip_at(&simulation, frame.0 + HEADER_BYTES + 18);
    simulation.start().unwrap();

    let mut link = simulation.connect();
    link.ok(&Request::send("t", 1, "newer"));
    let early = link.call(&Request::pull("t", 0, 0).held());
    assert_ne!(early.header.code, 0, "the older message on queue 1 has not been consumed");
    link.ok(&Request::commit("t", 1, 1));
    assert_eq!(bodies(link.drain("t", 0, 0)), ["newer"]);
}
